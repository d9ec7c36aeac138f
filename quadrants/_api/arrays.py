"""Fields, ndarrays, tensors and views, and the functions that make them."""

from quadrants._lang.local_arrays import local_array
from quadrants._storage.factories import field, ndarray, tensor
from quadrants._storage.field import Field, MatrixField, ScalarField
from quadrants._storage.ndarray import MatrixNdarray, Ndarray, ScalarNdarray, VectorNdarray
from quadrants._storage.struct_field import StructField
from quadrants._storage.struct_ndarray import StructNdarray
from quadrants._storage.tensor import MatrixTensor, Tensor, VectorTensor
from quadrants._storage.trees import rescale_index
from quadrants._storage.views import BufferView
from quadrants._storage.wrapping import wrap

__all__ = [
    "BufferView", "Field", "MatrixField", "MatrixNdarray", "MatrixTensor", "Ndarray", "ScalarField", "ScalarNdarray",
    "StructField", "StructNdarray", "Tensor", "VectorNdarray", "VectorTensor", "field", "local_array", "ndarray",
    "rescale_index", "tensor", "wrap",
]  # fmt: skip
