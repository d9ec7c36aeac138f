"""The conjugate gradient method for a sparse matrix, as a wrapper around SciPy's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants.linalg._arguments import checked_count, read_vector
from quadrants.linalg._matrix import SparseMatrix, checked_square
from quadrants.linalg._scipy import scipy


class SparseCG:
    """Solves `A @ x = b` for a symmetric positive definite A, by conjugate gradients with a Jacobi preconditioner.

    It starts from `x0`, or from zeros. Despite its name, `atol` bounds the norm of the residual relative to that of b.
    """

    def __init__(self, A: SparseMatrix, b: Any, x0: Any = None, max_iter: int = 50, atol: float = 1e-6) -> None:
        self.matrix = checked_square(A, "SparseCG")
        self.dtype, self.b = A.dtype, b
        self._right_side = read_vector(b, A).copy()
        self._start = np.zeros_like(self._right_side) if x0 is None else read_vector(x0, A).copy()
        self._max_iter, self._tolerance = checked_count(max_iter, "max_iter"), atol

    def solve(self) -> tuple[NDArray[Any], bool]:
        """Returns the last iterate as a NumPy array, and whether the method converged."""
        array, b, linalg = self.matrix._array, self._right_side, scipy("sparse.linalg")
        diagonal = array.diagonal()
        scales = 1 / np.where(diagonal == 0, 1, diagonal)
        jacobi = linalg.LinearOperator(array.shape, matvec=lambda residual: scales * residual, dtype=array.dtype)
        least = float(np.sqrt(np.finfo(b.dtype).tiny))  # The square of a smaller residual underflows, and gives NaNs.
        bound = max(self._tolerance * float(np.linalg.norm(b)), least)
        with np.errstate(all="ignore"):  # A matrix that does not suit the method is reported as not converging.
            x, unfinished = linalg.cg(array, b, self._start, rtol=0, atol=bound, maxiter=self._max_iter, M=jacobi)
            # SciPy tests the residual before each iteration, and so never after the last one.
            has_stopped_early = self._max_iter > 0 and not unfinished
            has_converged = has_stopped_early or np.linalg.norm(b - array @ x) <= bound
        return x.copy(), bool(has_converged)
