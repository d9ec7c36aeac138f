"""What a tape does for the sparse trees that its launches use.

A `.grad` has the slots of its field. The backward pass puts earlier tables back, so it leaves gradients in slots as
they were used at the start of the tape, and some of those have since been given to other cells.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants._ad.launches import Operands
from quadrants._runtime.specialisation import Specialisation


def as_recorded(specialisation: Specialisation) -> Specialisation:
    """What a tape launches in place of a kernel. It takes the same arguments."""
    translation = specialisation.translation
    if not (body_for_gradient := translation.body_for_gradient):
        return specialisation

    def make() -> Specialisation:
        kernel = replace(translation.kernel, body=body_for_gradient(True))
        return Specialisation(replace(translation, kernel=kernel, body_for_gradient=None), specialisation.session)

    return specialisation.derived.get("recorded") or Operands(specialisation, []).derive("recorded", make)


class RecordedTrees:
    def __init__(self) -> None:
        self._releases: dict[Any, dict[Any, NDArray[Any]]] = {}  # By tree and level: how often each slot was freed.

    def add(self, trees: Iterable[Any]) -> None:
        """The tape keeps their arrays, which therefore must not move."""
        for tree in trees:
            if tree not in self._releases:
                tree.tapes += 1
                self._releases[tree] = {level: level.releases.contents().copy() for level in tree.pooled_levels}

    def clear_lost_gradients(self) -> None:
        """A cell that is inactive, or whose block has been released under the tape, is left with no gradient."""
        for tree, before in self._releases.items():
            for tree_array in (
                tree_array for tree_array in tree.tree_arrays if tree.is_live and tree_array.is_gradient
            ):
                mapping = tree_array.field()._sparse
                if (level := tree_array.path.pooled) in before:
                    now, earlier = level.releases.contents(), before[level]
                    is_released = now != np.pad(earlier, (0, len(now) - len(earlier)))
                    mapping.update(tree_array.array, np.flatnonzero(is_released), 0)
                mapping.clear_inactive(tree_array.array)

    def release(self) -> None:
        self.clear_lost_gradients()
        for tree in self._releases:
            tree.tapes -= 1
            if tree.is_live:
                tree.grow()
