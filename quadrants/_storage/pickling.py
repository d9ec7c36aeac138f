"""Pickling of storage, values and types, in a format that every later release must load.

Each object is pickled as the call `quadrants._unpickle(version, kind, record)`, where the record is a dict. So a pickle
names no private class. The guide's page on storage states the format. A change to the format needs a new version, and a
reader for the old one.
"""

import copyreg
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants._lang.dtypes import PUBLIC, DataType
from quadrants._lang.matrix import Matrix, Vector, make
from quadrants._lang.matrix_type import MatrixType
from quadrants._lang.struct import Struct, StructType, make_struct
from quadrants._services import Services
from quadrants._storage import layout_mapping
from quadrants._storage.base import Storage
from quadrants._storage.field import ComponentField, Layout, MatrixField, ScalarField, lay_out, make_field, order_of
from quadrants._storage.layouts import StridedLayout
from quadrants._storage.ndarray import CLASS_BY_RANK, make_ndarray
from quadrants._storage.struct_field import StructField
from quadrants._storage.struct_ndarray import StructNdarray, gather
from quadrants._storage.tensor import MatrixTensor, Tensor, VectorTensor, wrap
from quadrants_codegen.ir.types import BY_NAME

VERSION = 3  # The latest version. Each object is written in the first version that had its kind.

Record = dict[str, Any]


def to_bytes(values: NDArray[Any]) -> bytes:
    """Returns an array as pickles hold it: row-major and little-endian."""
    return values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()


def _storage_record(storage: Storage) -> Record:
    values, mapping, layout = storage._values(None, None), storage._mapping, storage._layout
    return {
        "is_field": storage._is_fixed,
        "name": storage._name,
        "dtype": storage._type.name,
        "shape": storage.shape,
        "element_shape": storage._element_shape,
        "offset": storage._offset,
        "order": mapping and mapping.permutation,
        "layout": layout,
        "data": to_bytes(values),
    }


def _storage(
    is_field: bool,
    name: str,
    dtype: str,
    shape: Any,
    element_shape: Any,
    offset: Any,
    order: Any,
    layout: Any,
    data: Any,
) -> Storage:
    """Makes a field or an ndarray from the record of the kind "storage"."""
    type = BY_NAME[dtype]
    made: Storage
    if 0 in shape or (layout and layout.__class__ is not StridedLayout):
        made = layout_mapping.allocate(type, element_shape, shape, layout or StridedLayout(), is_field, offset)
    elif is_field:
        made = make_field(type, element_shape, name)
        lay_out([made], shape, order and order_of(order), offset, Layout.AOS)
    else:
        made = make_ndarray(type, element_shape, shape, axes=order)
    made._layout = layout
    made.from_numpy(np.frombuffer(data, type.dtype.newbyteorder("<")).reshape(shape + element_shape))
    return made


def _matrix_record(matrix: Matrix) -> Record:
    return {"entries": list(matrix._entries), "shape": matrix._shape, "dtype": matrix._type and matrix._type.name}


# For each kind: its classes, the function that gives an object's record, and the function that makes an object from the
# record's items, as keywords.
_KINDS: dict[str, tuple[tuple[type, ...], Callable[[Any], Record], Callable[..., Any]]] = {
    "storage": ((*CLASS_BY_RANK, ScalarField, MatrixField, ComponentField), _storage_record, _storage),
    "tensor": ((Tensor, VectorTensor, MatrixTensor), lambda tensor: {"impl": tensor._impl}, wrap),
    "struct field": (
        (StructField,),
        lambda field: {"members": field._members, "type": field._struct_type, "name": field._name},
        StructField,
    ),
    "matrix": (
        (Matrix, Vector),
        _matrix_record,
        lambda entries, shape, dtype: make(entries, shape, BY_NAME.get(dtype)),
    ),
    "struct": ((Struct,), lambda struct: {"members": dict(struct._members), "type": struct._struct_type}, make_struct),
    "dtype": ((DataType,), lambda dtype: {"name": dtype._type.name}, lambda name: PUBLIC[BY_NAME[name]]),
    "matrix type": ((MatrixType,), lambda type: {"shape": type._shape, "dtype": type._dtype}, MatrixType),
    "struct type": ((StructType,), lambda type: {"members": type._annotations, "methods": type.methods}, StructType),
}


def _unpickle(version: int, kind: str, record: Record) -> Any:
    """Makes an object from its record. Every pickle refers to this function, as `quadrants._unpickle`."""
    if version > VERSION:
        raise pickle.UnpicklingError(
            f"This {kind} has format {version}, from a later release. This one reads {VERSION}."
        )
    if kind not in _KINDS:
        Services.add_sparse_kinds()
    return _KINDS[kind][2](**record)


_unpickle.__module__ = "quadrants"


def add_kind(
    version: int, kind: str, classes: tuple[type, ...], record: Callable[[Any], Record], make: Callable[..., Any]
) -> None:
    """Registers objects of `classes` to be pickled as `kind`. `version` is the first version that had the kind."""

    def reduce(value: Any) -> Any:
        if isinstance(value, StructType) and value._is_dataclass:  # A dataclass is pickled by name, as any class is.
            return value._class.__qualname__
        if kind == "storage" and value._sparse:
            return _unpickle, (2, "sparse field", _KINDS["sparse field"][1](value))
        return _unpickle, (version, kind, record(value))

    _KINDS[kind] = classes, record, make
    for each in classes:
        copyreg.pickle(each, reduce)


for _kind, _row in _KINDS.items():
    add_kind(1, _kind, *_row)
add_kind(3, "struct ndarray", (StructNdarray,), lambda a: {"members": a._members, "type": a._struct_type}, gather)
