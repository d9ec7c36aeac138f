"""The interface between a field and its sparse tree. `quadrants._sparse`, in the layer above, implements it."""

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
    """The mapping of a field that lies in a sparse node.

    The first axis of the field's array runs over the slots of a pool, each of which holds a sparse block. A cell's
    place in the array changes as sparse blocks are activated and deactivated.
    """

    tree: Any  # The `SparseTree`.

    def physical(self, indices: Sequence[Any]) -> list[Any]:
        """Returns the indices unchanged. Python keeps an element's logical index, and calls `locate` at each access."""
        return list(indices)

    @abstractmethod
    def locate(self, index: Shape, activates: bool) -> Shape:
        """Returns the present index in the array of an element, or of one of its entries. It may activate the cell."""

    @abstractmethod
    def rows(self) -> int:
        """Returns how much of the array's first axis has ever been in use. The rest may be only address space."""

    @abstractmethod
    def values(self, array: Array) -> NDArray[Any]:
        """Returns the contents of `array` as a logical array, with zeros for inactive cells."""

    @abstractmethod
    def assign(self, array: Array, values: NDArray[Any]) -> None:
        """Writes `values`, which is a logical array or one element, to the active cells of `array`."""

    @abstractmethod
    def copy(self, target: Any, source: Any) -> None:
        """Writes the active cells of the field `target` from a sparse field of the same shape."""

    @abstractmethod
    def clear_inactive(self, array: Array) -> None:
        """Zeroes all but the active cells of `array`, which is arranged as the field's own array is."""

    @abstractmethod
    def activate(self, source: "SparseMapping | None") -> None:
        """Activates the cells that are active in another field of the same shape. None stands for a dense field."""

    @abstractmethod
    def view(self, field: Any) -> ArrayView:
        """Returns the view through which the kernel that is being traced accesses the field."""

    @abstractmethod
    def index_space(self, field: Any) -> IndexSpace:
        """Returns the index space of a loop over the field's active cells."""

    @abstractmethod
    def list_at(self, field: Any, key: Any) -> Place | None:
        """Returns the list that `field[key]` names, if `key` omits the index of the field's dynamic node, or None."""


def list_at(field: Any, key: Any) -> Place | None:
    """Returns the list that `field[key]` names, or None. Unlike `SparseMapping.list_at`, it takes any array."""
    first = field._first_field() if isinstance(field, FieldGroup) else field
    sparse: SparseMapping | None = getattr(first, "_sparse", None)
    return sparse.list_at(field, key) if sparse else None
