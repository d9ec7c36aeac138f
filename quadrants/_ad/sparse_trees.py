"""What a tape does for the sparse trees that its launches use.

The `.grad` of a sparse field uses the same slots of the tree's pools as the field. The backward pass restores the
tree's earlier tables, so it leaves gradients in the slots as they were assigned at the start of the tape. Some of those
slots have since been given to other cells, and their gradients must be cleared.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants._ad.launches import Operands
from quadrants._runtime.specialisation import Specialisation


def as_recorded(specialisation: Specialisation) -> Specialisation:
    """Returns the specialisation that a tape launches in place of this one, and that takes the same arguments.

    It differs only if the translation has a separate body for gradients.
    """
    translation = specialisation.translation
    if not (body_for_gradient := translation.body_for_gradient):
        return specialisation

    def make() -> Specialisation:
        kernel = replace(translation.kernel, body=body_for_gradient(True))
        return Specialisation(replace(translation, kernel=kernel, body_for_gradient=None), specialisation.session)

    return specialisation.derived.get("recorded") or Operands(specialisation, []).derive("recorded", make)


class RecordedTrees:
    """The sparse trees that one tape has used."""

    def __init__(self) -> None:
        # For each tree and level: how often each slot had been freed when the tape first used the tree.
        self._releases: dict[Any, dict[Any, NDArray[Any]]] = {}

    def add(self, trees: Iterable[Any]) -> None:
        """Notes trees that the tape uses. Until `release` they cannot grow, since the tape keeps their arrays."""
        for tree in trees:
            if tree not in self._releases:
                tree.tapes += 1
                self._releases[tree] = {level: level.releases.contents().copy() for level in tree.pooled_levels}

    def clear_lost_gradients(self) -> None:
        """Zeroes the gradient of each cell that is inactive, or whose sparse block has been released under the tape."""
        for tree, before in self._releases.items():
            if not tree.is_live:
                continue
            for tree_array in (each for each in tree.tree_arrays if each.is_gradient):
                mapping = tree_array.field()._sparse
                if (level := tree_array.path.pooled) in before:
                    now, earlier = level.releases.contents(), before[level]
                    is_released = now != np.pad(earlier, (0, len(now) - len(earlier)))
                    mapping.update(tree_array.array, np.flatnonzero(is_released), 0)
                mapping.clear_inactive(tree_array.array)

    def release(self) -> None:
        """Clears the lost gradients at the end of the tape, and lets the trees grow again."""
        self.clear_lost_gradients()
        for tree in self._releases:
            tree.tapes -= 1
            if tree.is_live:
                tree.grow()
