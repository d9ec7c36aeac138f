"""Solvers for large linear systems.

A kernel can assemble a `SparseMatrix` for `SparseSolver` or `SparseCG`, which run on the host through SciPy. The
matrix-free solvers instead run on the device, and need only a kernel that multiplies by the matrix.
"""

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
