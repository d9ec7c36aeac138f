"""Sparse matrices that kernels assemble, their solvers, and solvers that need only a kernel which multiplies."""

from quadrants._unsupported import stand_ins as _stand_ins
from quadrants.linalg._builder import SparseMatrixBuilder
from quadrants.linalg._direct import SparseSolver
from quadrants.linalg._iterative import SparseCG
from quadrants.linalg._matrix import SparseMatrix
from quadrants.linalg._matrix_free import LinearOperator, MatrixFreeBICGSTAB, MatrixFreeCG

__all__ = [
    "LinearOperator", "MatrixFreeBICGSTAB", "MatrixFreeCG", "SparseCG", "SparseMatrix", "SparseMatrixBuilder",
    "SparseSolver",
]  # fmt: skip
globals().update(_stand_ins("linalg"))
