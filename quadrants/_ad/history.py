"""A history: the steps of a backward pass, with the contents of memory that they need and later steps destroy."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable

from quadrants._ad.launches import Parts
from quadrants._ad.variables import ArrayVariable, SavedBox
from quadrants_codegen.autodiff.footprints import Box


def _intersection(first: Box, second: Box) -> Box | None:
    for (a, b), (c, d) in zip(first, second):
        if b <= c or d <= a:
            return None
    return tuple([(max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second)])


def _hull(first: Box, second: Box) -> Box:
    return tuple([(min(a, c), max(b, d)) for (a, b), (c, d) in zip(first, second)])


class CellSet:
    """A set of the cells of one array, as a union of boxes."""

    def __init__(self) -> None:
        self.boxes: dict[Box, None] = {}
        self.hull: Box | None = None  # A simulation that keeps every step writes beyond it, which is quick to see.

    def add(self, box: Box) -> None:
        if box not in self.boxes:
            self.boxes[box], self.hull = None, box if self.hull is None else _hull(self.hull, box)

    def within(self, box: Box) -> Box | None:
        """The smallest box around those of the cells that are in `box`."""
        if self.hull is None or _intersection(self.hull, box) is None:
            return None
        found = None
        for own in self.boxes:
            if (part := _intersection(own, box)) is not None:
                found = part if found is None else _hull(found, part)
        return found

    def remove_boxes_within(self, box: Box) -> None:
        self.boxes = {own: None for own in self.boxes if _intersection(own, box) != own}


class OriginalContents:
    """What boxes held before they were first changed."""

    def __init__(self) -> None:
        self.saved: dict[tuple[Hashable, Box], SavedBox] = {}
        self.nbytes = 0

    def save(self, variable: ArrayVariable, box: Box) -> None:
        if (key := (variable.view_id, box)) not in self.saved:
            self.saved[key] = SavedBox(variable, box)
            self.nbytes += self.saved[key].nbytes

    def replace(self, saved: SavedBox) -> None:
        """Restores `saved`, and keeps what that overwrites."""
        if not (saved.variable.is_foreign and saved.is_current()):
            self.save(saved.variable, saved.box)
            saved.restore()

    def restore(self, through: "OriginalContents | None" = None) -> None:
        """Boxes may overlap, so the oldest comes last."""
        for saved in reversed(self.saved.values()):
            if through:
                through.replace(saved)
            elif not (saved.variable.is_foreign and saved.is_current()):
                saved.restore()


class ForeignCopies:
    """Another library's array may change unseen, so it is copied for each use. Equal copies are shared."""

    nbytes = 0

    @functools.cached_property
    def latest(self) -> "weakref.WeakValueDictionary[Hashable, SavedBox]":
        return weakref.WeakValueDictionary()

    def copy(self, variable: ArrayVariable, box: Box) -> SavedBox:
        key = variable.view_id, box
        if not (saved := self.latest.get(key)) or not saved.is_current():
            saved = self.latest[key] = SavedBox(variable, box)
            self.nbytes += saved.nbytes
        return saved


class TapeHistory:
    def __init__(self) -> None:
        self._steps: list[SavedBox | Callable[[], object]] = []
        self._needed: dict[Hashable, CellSet] = defaultdict(CellSet)  # By the place of the array.
        self._foreign, self.nbytes = ForeignCopies(), 0

    def before_write(self, written: Parts) -> None:
        for variable, box in written:
            if (cells := self._needed.get(variable.view_id)) and (part := cells.within(box)) is not None:
                self._steps.append(saved := SavedBox(variable, part))
                self.nbytes += saved.nbytes
                cells.remove_boxes_within(part)

    def add(self, step: Callable[[], object], needed: Parts, nbytes: int = 0) -> None:
        """The backward pass will run `step`, which holds `nbytes`, with the cells that are `needed` as they are now."""
        self._steps.append(step)
        self.nbytes += nbytes
        for variable, box in needed:
            if variable.is_foreign:
                before = self._foreign.nbytes
                self._steps.append(self._foreign.copy(variable, box))
                self.nbytes += self._foreign.nbytes - before
            else:
                self._needed[variable.view_id].add(box)

    def run_backward(self, final: OriginalContents) -> None:
        """`final` gets the contents that this overwrites."""
        while self._steps:
            if isinstance(step := self._steps.pop(), SavedBox):
                final.replace(step)
            else:
                step()
