"""The tree nodes that `x.snode` and `x.parent()` give for a quantised field."""

from typing import Any

from quadrants._lang.iteration import IndexSpace, Loopable
from quadrants._lang.values import Described
from quadrants._quant.loops import elements_of
from quadrants._quant.packing import Packing
from quadrants._storage.memory import Shape


class PackedNode(Loopable, Described):
    """A node that stands for a word, or for a quantised field within the word. A loop over it starts at `offset`."""

    _kind = "packed node of a tree"

    def __init__(self, packing: Packing, parent: Any, offset: Shape | None = None) -> None:
        self._packing, self._parent, self._offset = packing, parent, offset

    def __repr__(self) -> str:
        return f"<packed node of shape {self.shape}>"

    @property
    def shape(self) -> Shape:
        """The number of elements along each axis."""
        return self._packing.shape

    def parent(self, n: int = 1) -> Any:
        """Returns the node `n` levels up, or None if that is above the root."""
        return self._parent.parent(n - 1) if n else self

    def deactivate_all(self) -> None:
        """Has no effect, since the elements of a word are active while it is."""

    def _index_space(self) -> IndexSpace:
        packing = self._packing
        if packing.word_shape:
            return elements_of(packing, self._offset)
        return (packing.words if self._offset == packing.offset else packing.words.parent())._index_space()  # type: ignore[no-any-return]
