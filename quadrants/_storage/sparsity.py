"""What a field needs from its mapping if it lies in a sparse node. `quadrants._sparse` implements it."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from quadrants._devices.base import Array
from quadrants._lang.arrays import ArrayView, FieldGroup, IndexMapping
from quadrants._lang.iteration import IndexSpace
from quadrants._lang.values import Place
from quadrants._storage.memory import Shape

LIST_METHODS = ("append", "length", "deactivate")


class SparseMapping(IndexMapping):
    """The field's array has a first axis over blocks, and where a cell lies in it changes while the program runs."""

    tree: Any  # The `SparseTree`.

    def physical(self, indices: Sequence[Any]) -> list[Any]:
        """Python keeps the logical index of an element, and locates it at each access."""
        return list(indices)

    @abstractmethod
    def locate(self, index: Shape, activates: bool) -> Shape:
        """The present index in the array of an element, or of one of its entries."""

    @abstractmethod
    def rows(self) -> int:
        """How much of the array's first axis has ever been in use. The rest may be only address space."""

    @abstractmethod
    def values(self, array: Array) -> NDArray[Any]:
        """The logical array, with zeros for inactive cells."""

    @abstractmethod
    def assign(self, array: Array, values: NDArray[Any]) -> None:
        """Writes the active cells. `values` is a logical array, or one element."""

    @abstractmethod
    def copy(self, target: Any, source: Any) -> None:
        """Writes the active cells of the field `target` from a sparse field of the same shape."""

    @abstractmethod
    def clear_inactive(self, array: Array) -> None:
        """Zeroes all that is no active cell, in an array with the field's blocks."""

    @abstractmethod
    def activate(self, source: "SparseMapping | None") -> None:
        """Activates the cells that are active in another field of the same shape. None stands for a dense field."""

    @abstractmethod
    def view(self, field: Any) -> ArrayView:
        """The field inside the kernel that is being traced."""

    @abstractmethod
    def index_space(self, field: Any) -> IndexSpace:
        """The field's active cells."""

    @abstractmethod
    def list_at(self, field: Any, key: Any) -> Place | None:
        """The list that `field[key]` names, if the field lies in a dynamic node and the key lacks that node's index."""


def list_at(field: Any, key: Any) -> Place | None:
    """As `SparseMapping.list_at`, for any array."""
    first = field._first_field() if isinstance(field, FieldGroup) else field
    sparse: SparseMapping | None = getattr(first, "_sparse", None)
    return sparse.list_at(field, key) if sparse else None
