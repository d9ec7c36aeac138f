# mypy: disable-error-code="assignment, misc, overload-cannot-match, overload-overlap, override"
from collections.abc import Iterator, Sequence
from typing import Any, Generic, Protocol, SupportsIndex, TypeAlias, TypedDict, overload, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self, TypeVar, Unpack

from quadrants._api import annotations
from quadrants._api.matrices import Matrix, Vector, _Entries, _OpaqueDtype, _Scalar
from quadrants._api.structs import Struct, _StructType
from quadrants._storage import field as fields
from quadrants._storage import layout_mapping, struct_ndarray, views
from quadrants._storage import ndarray as ndarrays
from quadrants._storage import tensor as tensors
from quadrants._storage.layouts import StorageLayout
from quadrants.simt import Tile16x16, Tile32x32

__all__ = [
    "BufferView", "Field", "MatrixField", "MatrixNdarray", "MatrixTensor", "Ndarray", "ScalarField", "ScalarNdarray",
    "StructField", "StructNdarray", "Tensor", "VectorNdarray", "VectorTensor", "field", "local_array", "ndarray",
    "rescale_index", "tensor", "wrap",
]  # fmt: skip

_Element = TypeVar("_Element", covariant=True, default=Any)
_T = TypeVar("_T", default=Any)
_Number = TypeVar("_Number", bound=float)
_Vector = TypeVar("_Vector", bound=Vector)
_Matrix = TypeVar("_Matrix", bound=Matrix)

_Shape: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | Vector[int] | NDArray[Any]
_Indices: TypeAlias = SupportsIndex | Vector[int] | NDArray[Any] | list[Any] | tuple[_Indices | slice, ...]
_Key: TypeAlias = _Indices | None
# The values that can be stored as an element. Register tiles are stored to slices.
_Convertible: TypeAlias = _Scalar | _Entries | Struct | dict[str, Any] | Tile16x16 | Tile32x32

class _NdarrayOptions(TypedDict, total=False):
    needs_grad: bool
    needs_dual: bool

class _FieldOptions(_NdarrayOptions, total=False):
    order: str | None
    name: str
    offset: _Shape | None
    layout: fields.Layout

class _TensorOptions(_NdarrayOptions, total=False):
    backend: tensors.Backend
    layout: Sequence[int] | StorageLayout | None

class _Elements(Generic[_Element]):
    """The members that every kind of array has in a kernel."""

    # No array of ours has `itemsize`. This declaration makes each of them match the protocol `Tensor`, and none match
    # `NDArray` except as a subclass, for which checkers also compare the types of the elements.
    itemsize: None
    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis, without those of an element."""
    @property
    def dtype(self) -> type[Any]:
        """The type of each scalar."""
    @property
    def grad(self) -> Self:
        """The adjoints, which `needs_grad=True` allocates."""
    @property
    def dual(self) -> Self:
        """The tangents, which `needs_dual=True` allocates."""
    # An overload for slices would make the result `Any` wherever the index is `Any`, as it is in `for i in x`.
    def __getitem__(self, key: _Key | slice, /) -> _Element: ...
    def __setitem__(self, key: _Key | slice, value: _Element | _Convertible, /) -> None: ...
    def __iter__(self) -> Iterator[Any]: ...
    def fill(self, val: _Element | _Convertible) -> None:
        """Sets every element. For vector or matrix elements, a single scalar sets each of their entries."""

class Field(_Elements[_Element], fields.Field): ...
class ScalarField(Field[_Element], fields.ScalarField): ...

class MatrixField(Field[_Element], fields.MatrixField):
    def get_scalar_field(self: MatrixField[Matrix[_Number]], *indices: int) -> ScalarField[_Number]: ...

class StructField(Field[_Element]):
    keys: list[str]
    def __getattr__(self, name: str) -> Any: ...  # The field of one member.
    def get_member_field(self, key: str) -> Field: ...
    def to_numpy(self, *, copy: bool | None = True) -> dict[str, Any]: ...
    def to_torch(self, device: Any = None, *, copy: bool | None = True) -> dict[str, Any]: ...
    def from_numpy(self, array_dict: Any) -> None: ...
    def from_torch(self, array_dict: Any) -> None: ...

class _Argument(annotations.NDArray[_Element]):
    itemsize: None

class Ndarray(_Argument[_Element], ndarrays.Ndarray):
    @overload
    def __getitem__(self, key: _Key, /) -> _Element: ...
    @overload
    def __getitem__(self, key: slice, /) -> BufferView[_Element]: ...

class ScalarNdarray(Ndarray[_Element], ndarrays.ScalarNdarray): ...
class VectorNdarray(Ndarray[_Element], ndarrays.VectorNdarray): ...
class MatrixNdarray(Ndarray[_Element], ndarrays.MatrixNdarray): ...
class StructNdarray(_Argument[_Element], struct_ndarray.StructNdarray): ...

class _LocalArray(_Argument[_Element]):
    def __len__(self) -> int: ...

class _LocalStructArray(_LocalArray[_Element]):
    def __getattr__(self, name: str) -> Any: ...  # The array of one member.

class _TensorStorage(layout_mapping.TensorStorage):
    data: Ndarray

class _Tensor(_Elements[_Element], tensors.Tensor):
    @property
    def storage(self) -> _TensorStorage: ...
    def fill(self, value: _Element | _Convertible) -> None: ...

# As an annotation it takes any array, so it is a protocol. annotations.pyi says what the ordinary base class does.
@runtime_checkable
class Tensor(_Tensor[_Element], Protocol[_Element]):
    @property
    def itemsize(self) -> Any: ...

class VectorTensor(Tensor[_Element], tensors.VectorTensor): ...
class MatrixTensor(Tensor[_Element], tensors.MatrixTensor): ...

class BufferView(views.BufferView, Generic[_Element]):
    @property
    def offset(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def shape(self) -> tuple[int]: ...
    def subview(self, offset: int, size: int) -> Self: ...
    def __iter__(self) -> Iterator[int]: ...
    @overload
    def __getitem__(self, key: _Key, /) -> _Element: ...
    @overload
    def __getitem__(self, key: slice, /) -> Self: ...
    def __setitem__(self, key: _Key, value: _Element | _Convertible, /) -> None: ...

@overload
def field(
    dtype: type[_Number], shape: _Shape | None = None, **options: Unpack[_FieldOptions]
) -> ScalarField[_Number]: ...
@overload
def field(
    dtype: type[_Matrix], shape: _Shape | None = None, **options: Unpack[_FieldOptions]
) -> MatrixField[_Matrix]: ...
@overload
def field(dtype: _StructType, shape: _Shape | None = None, **options: Unpack[_FieldOptions]) -> StructField[Struct]: ...
@overload
def field(dtype: _OpaqueDtype, shape: _Shape | None = None, **options: Unpack[_FieldOptions]) -> ScalarField: ...
@overload
def field(dtype: type[_T], shape: _Shape | None = None, **options: Unpack[_FieldOptions]) -> StructField[_T]: ...
@overload
def ndarray(dtype: type[_Number], shape: _Shape, **options: Unpack[_NdarrayOptions]) -> ScalarNdarray[_Number]: ...
@overload
def ndarray(dtype: type[_Vector], shape: _Shape, **options: Unpack[_NdarrayOptions]) -> VectorNdarray[_Vector]: ...
@overload
def ndarray(dtype: type[_Matrix], shape: _Shape, **options: Unpack[_NdarrayOptions]) -> MatrixNdarray[_Matrix]: ...
@overload
def ndarray(
    dtype: _StructType | np.dtype[np.void], shape: _Shape, **options: Unpack[_NdarrayOptions]
) -> StructNdarray: ...
@overload
def ndarray(dtype: _OpaqueDtype, shape: _Shape, **options: Unpack[_NdarrayOptions]) -> Ndarray: ...
@overload
def ndarray(dtype: type[_T], shape: _Shape, **options: Unpack[_NdarrayOptions]) -> StructNdarray[_T]: ...
@overload
def local_array(dtype: type[_Number], shape: int | Sequence[int]) -> _LocalArray[_Number]: ...
@overload
def local_array(dtype: type[_Matrix], shape: int | Sequence[int]) -> _LocalArray[_Matrix]: ...
@overload
def local_array(dtype: _StructType, shape: int | Sequence[int]) -> _LocalStructArray[Struct]: ...
@overload
def local_array(dtype: _OpaqueDtype, shape: int | Sequence[int]) -> _LocalArray: ...
@overload
def local_array(dtype: type[_T], shape: int | Sequence[int]) -> _LocalStructArray[_T]: ...
@overload
def tensor(dtype: _OpaqueDtype, shape: _Shape, **options: Unpack[_TensorOptions]) -> Tensor: ...
@overload
def tensor(dtype: type[_T], shape: _Shape, **options: Unpack[_TensorOptions]) -> Tensor[_T]: ...
@overload
def wrap(impl: _Elements[_T]) -> Tensor[_T]: ...
@overload
def wrap(impl: object) -> Tensor: ...
def rescale_index(a: Any, b: Any, I: Matrix[int] | Sequence[int]) -> Vector[int]: ...
