"""Ndarrays of structs. The memory is a row-major array of records, and each member is a strided ndarray over it."""

import sys
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants._devices.base import address_of
from quadrants._devices.dlpack import BorrowedArray
from quadrants._errors import QuadrantsRuntimeError, also
from quadrants._lang.dtypes import ValueType, scalar_type
from quadrants._lang.iteration import IndexSpace
from quadrants._lang.matrix_type import MatrixType
from quadrants._lang.struct import StructType
from quadrants._lang.trace import state, tracing
from quadrants._lang.values import Place
from quadrants._storage import memory
from quadrants._storage.base import checked_extents
from quadrants._storage.memory import Shape
from quadrants._storage.ndarray import CLASS_BY_RANK, Ndarray
from quadrants._storage.struct_storage import StructStorage
from quadrants._storage.views import BufferView


@Ndarray.register
class StructNdarray(StructStorage):
    """An ndarray of structs. Each member is also an ndarray of its own: `nodes.left[i]` is `nodes[i].left`."""

    __slots__ = ("_signature",)  # Arrays with equal signatures share one translation of a kernel.

    _kind, _noun = "qd.ndarray of structs", "qd.ndarray"

    def __init__(self, members: dict[str, Any], type: StructType, name: str = "") -> None:
        super().__init__(members, type, name)
        self._signature = sys.intern(_signature(type))

    @property
    def element_type(self) -> StructType:
        return self._struct_type

    def __repr__(self) -> str:
        return f"<qd.ndarray of {self._struct_type}, shape {self._member_fields()[0]._shape}>"

    def __copy__(self) -> "StructNdarray":
        """Returns a copy that has elements of its own, as the copy of any ndarray has."""
        return deepcopy(self, {id(self._struct_type): self._struct_type})

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self._subscript(key) if state.trace else self.__getattr__(key)
        if isinstance(key, slice) and not state.trace:
            shape = self._member_fields()[0].shape
            return BufferView(self, 0, shape[0] if shape else 0)[key]
        return super().__getitem__(key)

    def _subscript(self, key: Any) -> Place:
        return tracing().view_of(self)._subscript(key)  # type: ignore[no-any-return]

    def _index_space(self) -> IndexSpace:
        return tracing().view_of(self)._index_space()  # type: ignore[no-any-return]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[np.void]:
        """Returns a NumPy record array. For storage on the host it is a view, unless a copy is asked for."""
        leaves = self._member_fields()
        first, shape = leaves[0]._live(), leaves[0].shape
        own = self._record_dtype(first.strides[len(shape) - 1] if shape else None)
        if copy is False and not isinstance(first, np.ndarray):
            raise ValueError("Only storage on the host can be viewed by NumPy.")
        values = [leaf._values(None, None) for leaf in leaves]  # A tape is told of these reads.
        if isinstance(first, np.ndarray) and not copy:
            # The view refers to `values`, and so keeps the memory alive.
            borrowed = BorrowedArray(address_of(first), np.dtype(f"V{own.itemsize}"), shape, None, True, values)
            made = np.asarray(borrowed).view(own)
        else:
            made = np.zeros(shape, own)
            for (_, _, member), value in zip(self._paired(made), values):
                member[...] = value
        return np.asarray(made, dtype)

    def _record_dtype(self, itemsize: int | None) -> np.dtype[np.void]:
        """Returns the NumPy dtype of a record. Without an `itemsize`, the record ends with its last member."""
        start = address_of(self._member_fields()[0]._live())
        formats: list[Any] = []
        offsets: list[int] = []
        for member in self._members.values():
            is_nested = isinstance(member, StructNdarray)
            formats.append(member._record_dtype(None) if is_nested else (member._type.dtype, member._element_shape))
            offsets.append(address_of(member._member_fields()[0]._live()) - start)
        layout: Any = {"names": list(self._members), "formats": formats, "offsets": offsets}
        return np.dtype(layout | ({"itemsize": itemsize} if itemsize else {}))  # type: ignore[no-any-return]


def _signature(type: ValueType) -> str:
    """Returns a text that is equal for two types that behave alike: those without methods, and with equal members."""
    if not isinstance(type, StructType):
        return repr(type)
    members = ", ".join(f"{name!r}: {_signature(member)}" for name, member in type.members.items())
    return f"{id(type) if type.methods or type._is_dataclass else ''}({members})"


def make_struct_ndarray(type: StructType, shape: Any, companions: tuple[str, ...] = ()) -> StructNdarray:
    """Returns a zeroed ndarray of structs, with companions for the members that hold floats."""
    leaves = list(_blank_leaves(type))
    if companions and not any(leaf._type.is_float for leaf in leaves):
        raise QuadrantsRuntimeError(f"needs_{companions[0]} needs a member that holds floats, and {type} has none.")
    _allocate(leaves, checked_extents(shape), companions)
    return _assemble(type, iter(leaves))


def gather(members: dict[str, Any], type: StructType) -> StructNdarray:
    """Moves separate ndarrays of one shape into one array of records, as loading a pickle needs.

    If the members of `type` have changed since the pickle was written, only its methods and its name are kept.
    """
    types = {name: object.__getattribute__(member, "element_type") for name, member in members.items()}
    if repr(types) != repr(type.members):
        type = StructType(types, type.methods, type.__name__)
    made = StructNdarray(members, type)
    leaves = made._member_fields()
    arrays = [leaf._live() for leaf in leaves]
    _allocate(leaves, leaves[0].shape, ())
    for leaf, array in zip(leaves, arrays):
        memory.write(leaf._live(), array)
    return made


def _blank_leaves(type: ValueType) -> Iterator[Ndarray]:
    """Yields an ndarray without memory for each *leaf* of a type: a member, at any depth, that is no struct."""
    if not isinstance(type, StructType):
        scalar, shape = (type._leaves()[0], type._shape) if isinstance(type, MatrixType) else (scalar_type(type), ())
        yield CLASS_BY_RANK[len(shape)]._blank(scalar, shape)
        return
    if not type.members:
        raise also(QuadrantsRuntimeError, ValueError)("An ndarray cannot hold structs that have no members.")
    for member in type.members.values():
        yield from _blank_leaves(member)


def _allocate(leaves: Sequence[Ndarray], shape: Shape, companions: tuple[str, ...]) -> None:
    """Gives the leaves their memory in new records. Each companion gets records of its own, with only the floats."""
    for leaf, array in zip(leaves, memory.allocate(shape, [(leaf._type, leaf._element_shape) for leaf in leaves])):
        has_gaps = bool(shape) and len(leaves) > 1
        leaf._attach(array, pitch=array.strides[len(shape) - 1] // leaf._type.size if has_gaps else None)
    floats = [leaf for leaf in leaves if leaf._type.is_float]
    for number, name in enumerate(companions):
        made = [leaf._blank(leaf._type, leaf._element_shape) for leaf in floats]
        _allocate(made, shape, companions[number + 1 :])  # If "dual" follows "grad", the gradient gets a dual too.
        for leaf, companion in zip(floats, made):
            setattr(leaf, name, leaf._adopt_companion(name, companion))


def _assemble(type: StructType, leaves: Iterator[Ndarray]) -> StructNdarray:
    """Groups the leaves into nested ndarrays of structs, as `type` nests its members."""
    members = {
        name: _assemble(member, leaves) if isinstance(member, StructType) else next(leaves)
        for name, member in type.members.items()
    }
    return StructNdarray(members, type)
