"""`qd.field`, `qd.ndarray` and `qd.tensor`: the functions with which users allocate storage."""

from collections.abc import Sequence
from typing import Any

from quadrants._errors import QuadrantsRuntimeError, QuadrantsSyntaxError, QuadrantsTypeError, also
from quadrants._lang.dtypes import PackedType, scalar_type
from quadrants._lang.matrix_type import MatrixType
from quadrants._lang.record_dtypes import is_record_dtype, struct_type_of
from quadrants._lang.struct import StructType
from quadrants._lang.struct_arrays import float_members
from quadrants._lang.trace import state
from quadrants._storage.base import checked_extents
from quadrants._storage.companions import asked_for
from quadrants._storage.field import Layout, lay_out, make_field, order_of
from quadrants._storage.layout_mapping import allocate_for
from quadrants._storage.layouts import StorageLayout
from quadrants._storage.ndarray import Ndarray, make_ndarray
from quadrants._storage.struct_field import StructField
from quadrants._storage.struct_ndarray import make_struct_ndarray
from quadrants._storage.tensor import Backend, Tensor, wrap


def _refuse_in_kernel() -> None:
    if state.trace:
        raise QuadrantsSyntaxError("A kernel cannot allocate. Make the array in Python, or use a qd.Vector.")


def _unplaced(dtype: Any, name: str, companions: tuple[str, ...], shape: Any) -> Any:
    """Returns a field of any dtype, without memory. `shape` is passed so that a quantised type can refuse it."""
    if isinstance(dtype, PackedType):
        return dtype._field(name, companions, shape)
    if isinstance(dtype, MatrixType):
        return make_field(dtype._leaves()[0], dtype._shape, name, companions)
    if not isinstance(dtype, StructType):
        return make_field(dtype, (), name, companions)
    # Only floats have derivatives. If there are none, each member is given `companions`, so that one raises the error.
    floats = float_members(dtype)
    members = {
        key: _unplaced(type, f"{name}.{key}", companions if not floats or key in floats.members else (), shape)
        for key, type in dtype.members.items()
    }
    return StructField(members, dtype, name)


def field(
    dtype: Any,
    shape: Any = None,
    order: str | None = None,
    name: str = "",
    offset: Any = None,
    needs_grad: bool = False,
    needs_dual: bool = False,
    layout: Layout = Layout.AOS,
) -> Any:
    """Returns a zeroed field of scalars, vectors, matrices or structs.

    `order` names the axes from the outermost in memory to the innermost, as in "ji". `offset` is the first index.
    `layout` says whether the entries of an element lie together. `needs_grad` allocates another field, `.grad`, and
    `needs_dual` allocates `.dual`. A field without a `shape` must be placed in a tree.
    """
    _refuse_in_kernel()
    companions = asked_for(needs_grad, needs_dual)
    made = _unplaced(dtype, name, companions, shape)
    leaves = made._member_fields()
    for fields in (leaves, *(made._companion(companion)._member_fields() for companion in companions)):
        lay_out(fields, shape, order, offset, layout)
        for each in fields:
            each._was_asked_for = fields is not leaves
    return made


def ndarray(dtype: Any, shape: Any, needs_grad: bool = False, needs_dual: bool = False) -> Any:
    """Returns a zeroed ndarray of scalars, vectors, matrices or structs.

    A structured NumPy dtype stands for a struct type. `needs_grad` adds `.grad`, and `needs_dual` adds `.dual`.
    """
    _refuse_in_kernel()
    if is_record_dtype(dtype):
        dtype = struct_type_of(dtype, "this dtype")
    if isinstance(dtype, StructType):
        return make_struct_ndarray(dtype, shape, asked_for(needs_grad, needs_dual))
    return _ndarray(dtype, shape, asked_for(needs_grad, needs_dual), None)


def _ndarray(dtype: Any, shape: Any, companions: tuple[str, ...], axes: Sequence[int] | None) -> Ndarray:
    """Returns an ndarray of scalars, vectors or matrices. `axes` is their order in memory, from the outermost."""
    _refuse_in_kernel()
    if isinstance(dtype, StructType):
        raise QuadrantsRuntimeError("A tensor cannot hold structs. Use qd.ndarray or qd.field, which can.")
    if isinstance(dtype, MatrixType):
        return make_ndarray(dtype._leaves()[0], dtype._shape, shape, companions, axes)
    try:
        type = scalar_type(dtype)
    except QuadrantsTypeError as error:
        raise also(QuadrantsRuntimeError, TypeError)(str(error)) from None
    return make_ndarray(type, (), shape, companions, axes)


def tensor(
    dtype: Any,
    shape: Any,
    *,
    backend: Backend = Backend.NDARRAY,
    layout: Sequence[int] | StorageLayout | None = None,
    needs_grad: bool = False,
    needs_dual: bool = False,
) -> Tensor:
    """Returns a zeroed tensor, whose elements are held by an ndarray or by a field, as `backend` says.

    `layout` is one of `qd.layouts`, or lists the axes from the outermost in memory. It changes neither the shape nor
    the meaning of an index.
    """
    rank, companions = len(checked_extents(shape)), asked_for(needs_grad, needs_dual)
    if isinstance(layout, StorageLayout):
        _refuse_in_kernel()
        return wrap(allocate_for(dtype, checked_extents(shape), layout, Backend(backend) is Backend.FIELD, companions))
    if layout is not None and sorted(layout) != list(range(rank)):
        raise ValueError(f"layout must be a permutation of range({rank}), not {layout!r}.")
    if Backend(backend) is Backend.NDARRAY:
        return wrap(_ndarray(dtype, shape, companions, layout))
    order = None if layout is None else order_of(layout)
    return wrap(field(dtype, shape, order, needs_grad=needs_grad, needs_dual=needs_dual))
