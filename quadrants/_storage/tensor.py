"""Tensors: wrappers that give fields and ndarrays one interface, so that a program can switch between the two."""

import enum
import functools
from copy import deepcopy
from typing import Any

from numpy.typing import NDArray

from quadrants._devices.base import Array
from quadrants._lang.dtypes import DataType
from quadrants._lang.iteration import IndexSpace, Loopable
from quadrants._lang.values import Indexable, Place, describe
from quadrants._storage.base import MatrixElements, Storage
from quadrants._storage.exchange import InteropMethods
from quadrants._storage.layout_mapping import TensorStorage
from quadrants._storage.memory import Shape


class Backend(enum.IntEnum):
    """The kind of storage that holds a tensor's elements."""

    FIELD = 0
    NDARRAY = 1


class Tensor(InteropMethods, Indexable, Loopable):
    """A field or an ndarray behind one interface. As an annotation, it takes either. Make one with `qd.tensor`."""

    __slots__ = ("_impl",)  # The native executor reads it by its offset.

    def __init__(self, impl: Any) -> None:
        if not isinstance(impl, Storage):
            raise TypeError(f"A tensor wraps a field or a qd.ndarray, not {describe(impl)}.")
        self._impl = impl

    def _unwrap(self) -> Storage:
        return self._impl

    @property
    def shape(self) -> Any:
        """The logical extent of each axis, whatever the layout."""
        return self._impl.shape

    @property
    def dtype(self) -> DataType:
        return self._impl.dtype

    @property
    def layout(self) -> Any:
        """The order of the axes in memory from the outermost, or the layout object. It is None for row-major order."""
        return self._impl.layout

    @property
    def storage(self) -> TensorStorage:
        """The physical side of the tensor: `storage.layout` is its layout, and `storage.data` is its array."""
        self._impl._live()
        return self._storage

    @functools.cached_property
    def _storage(self) -> TensorStorage:
        return TensorStorage._of(self._impl)

    @property
    def grad(self) -> "Tensor | None":
        """The adjoints, as a tensor."""
        return self._companion("grad")

    @property
    def dual(self) -> "Tensor | None":
        """The tangents, as a tensor."""
        return self._companion("dual")

    def _companion(self, name: str) -> "Tensor | None":
        """Returns the wrapped storage's companion as a tensor, which is the same object at each call."""
        if (impl := self._impl._companion(name)) is not None and f"_{name}" not in vars(self):
            vars(self)[f"_{name}"] = wrap(impl)
        return vars(self).get(f"_{name}")

    def __repr__(self) -> str:
        backend = Backend.FIELD if self._impl._is_fixed else Backend.NDARRAY
        layout = f", layout={self.layout}" if self.layout else ""
        return f"{type(self).__name__}(shape={self._impl._shape}, dtype={self.dtype}, backend={backend.name}{layout})"

    def __copy__(self) -> "Tensor":
        """Returns a copy that has elements of its own, as the copy of an ndarray has."""
        return deepcopy(self)

    def __getitem__(self, key: Any) -> Any:
        return self._impl[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._impl[key] = value

    def __iter__(self) -> Any:
        return iter(self._impl)

    def _subscript(self, key: Any) -> Place:
        return self._impl._subscript(key)

    def _index_space(self) -> IndexSpace:
        return self._impl._index_space()

    def fill(self, value: Any) -> None:
        """Sets every element."""
        self._impl.fill(value)

    def to_numpy(self, dtype: Any = None, *, copy: bool | None = True) -> NDArray[Any]:
        """Returns a copy of the contents, in logical order. `copy=False` asks for a view."""
        return self._impl.to_numpy(dtype=dtype, copy=copy)

    def to_torch(self, device: Any = None, *, copy: bool | None = True) -> Any:
        """Returns the contents as a PyTorch tensor: a copy on `device`, or with `copy=False` a view."""
        return self._impl.to_torch(device, copy=copy)

    def _values(self, dtype: Any, copy: bool | None) -> NDArray[Any]:
        return self._impl._values(dtype, copy)

    def _logical_view(self) -> Array | None:
        return self._impl._logical_view()

    def copy_from(self, other: Any) -> None:
        """Copies in a tensor of the same shape and backend."""
        self._impl.copy_from(unwrap(other))

    def has_grad(self) -> bool:
        """Returns whether `.grad` has memory."""
        return self._impl.has_grad()

    def has_dual(self) -> bool:
        """Returns whether `.dual` has memory."""
        return self._impl.has_dual()

    def from_numpy(self, arr: NDArray[Any]) -> None:
        """Copies in an array of the same shape, converting its dtype."""
        self._impl.from_numpy(arr)


class _CompoundTensor(MatrixElements, Tensor):
    """A tensor whose elements are vectors or matrices."""

    def __init__(self, impl: Any) -> None:
        super().__init__(impl)
        self._element_shape = impl._element_shape
        if _CLASS_BY_RANK[len(self._element_shape)] is not type(self):
            raise TypeError(f"A {type(self).__name__} cannot wrap {impl!r}.")

    @property
    def element_shape(self) -> Shape:
        return self._element_shape


class VectorTensor(_CompoundTensor):
    """A tensor of vectors."""


class MatrixTensor(_CompoundTensor):
    """A tensor of matrices."""


_CLASS_BY_RANK = (Tensor, VectorTensor, MatrixTensor)


def wrap(impl: Any) -> Tensor:
    """Returns a tensor that shares the elements of a field or an ndarray."""
    return _CLASS_BY_RANK[len(impl._element_shape) if isinstance(impl, Storage) else 0](impl)


def unwrap(value: Any) -> Any:
    """Returns the storage inside a tensor, and any other value as it is."""
    return value._impl if isinstance(value, Tensor) else value
