"""Vectors, matrices and their types."""

from quadrants._lang.matrix import Matrix, Vector
from quadrants._lang.matrix_type import matrix, vector

__all__ = ["Matrix", "Vector", "matrix", "vector"]
