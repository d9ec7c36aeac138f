"""A tape's history: the steps of a backward pass, with copies of the cells that those steps need.

A step needs cells as they were at its own launch. If a later launch overwrites them, they are saved first, and the
backward pass puts them back before it reaches the step.
"""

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
    """Returns the smallest box around two boxes."""
    return tuple([(min(a, c), max(b, d)) for (a, b), (c, d) in zip(first, second)])


class CellSet:
    """A set of the cells of one array, as a union of boxes."""

    def __init__(self) -> None:
        self.boxes: dict[Box, None] = {}
        # The box around all the boxes. A simulation that keeps every step writes outside it, which is quick to see.
        self.hull: Box | None = None

    def add(self, box: Box) -> None:
        if box not in self.boxes:
            self.boxes[box] = None
            self.hull = box if self.hull is None else _hull(self.hull, box)

    def within(self, box: Box) -> Box | None:
        """Returns the smallest box around those of the set's cells that lie in `box`, or None if there are none."""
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
    """The contents that boxes of arrays had before they were first changed, which can be put back."""

    def __init__(self) -> None:
        self.saved: dict[tuple[Hashable, Box], SavedBox] = {}
        self.nbytes = 0

    def save(self, variable: ArrayVariable, box: Box) -> None:
        """Copies a box, unless this box has been saved before."""
        if (key := (variable.view_id, box)) not in self.saved:
            self.saved[key] = SavedBox(variable, box)
            self.nbytes += self.saved[key].nbytes

    def replace(self, saved: SavedBox) -> None:
        """Restores `saved`, and first saves what that overwrites."""
        # Another library's array may be read-only, so equal contents are not written to it.
        if not (saved.variable.is_foreign and saved.is_current()):
            self.save(saved.variable, saved.box)
            saved.restore()

    def restore(self, through: "OriginalContents | None" = None) -> None:
        """Puts all the saved contents back. `through`, if given, saves what that overwrites.

        Boxes may overlap, so the oldest is restored last.
        """
        for saved in reversed(self.saved.values()):
            if through:
                through.replace(saved)
            elif not (saved.variable.is_foreign and saved.is_current()):
                saved.restore()


class ForeignCopies:
    """Copies of other libraries' arrays. Such an array may change unseen, so it is copied for each use.

    A use shares the previous copy if the contents are still the same.
    """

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
    """A stack of the steps of a backward pass. A step is a function to call, or a `SavedBox` to restore.

    Cells are copied lazily. `add` only notes which cells a step needs, and `before_write` copies them if a later event
    is about to overwrite them.
    """

    def __init__(self) -> None:
        self._steps: list[SavedBox | Callable[[], object]] = []
        self._needed: dict[Hashable, CellSet] = defaultdict(CellSet)  # By the `view_id` of the array.
        self._foreign = ForeignCopies()
        self.nbytes = 0

    def before_write(self, written: Parts) -> None:
        """Saves the cells that are about to be written, as far as an earlier step needs them."""
        for variable, box in written:
            if (cells := self._needed.get(variable.view_id)) and (part := cells.within(box)) is not None:
                self._steps.append(saved := SavedBox(variable, part))
                self.nbytes += saved.nbytes
                # The copy serves all the earlier steps, so another write to these boxes needs no new one.
                cells.remove_boxes_within(part)

    def add(self, step: Callable[[], object], needed: Parts, nbytes: int = 0) -> None:
        """Adds a step, which will run with the `needed` cells as they are now. The step holds `nbytes` of memory."""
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
        """Runs the steps from the last to the first. `final` gets the contents that their restoring overwrites."""
        while self._steps:
            if isinstance(step := self._steps.pop(), SavedBox):
                final.replace(step)
            else:
                step()
