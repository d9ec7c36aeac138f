"""Decompositions of small matrices inside kernels. Each thread decomposes its own matrix.

In each function, `dt` is the type of the computation and of the results. By default, that is f64 if an argument has f64
entries, and otherwise `float`.
"""

from collections.abc import Collection
from typing import Any

from quadrants._errors import QuadrantsTypeError, QuadrantsUnsupportedError
from quadrants._lang import composites
from quadrants._lang.dtypes import scalar_type
from quadrants._lang.matrix import Matrix, make
from quadrants._lang.matrix_algebra import to_scalars, to_terms
from quadrants._lang.promotion import type_of
from quadrants._lang.tile_operands import OuterProduct, Slice
from quadrants._lang.trace import state, tracing
from quadrants._lang.values import SCALARS, describe
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.types import f64
from quadrants_codegen.maths.composites.eigen import EIG, MAKE_SPD, SYM_EIG
from quadrants_codegen.maths.composites.inverses import CHOLESKY, SOLVE
from quadrants_codegen.maths.composites.singular import POLAR, SVD
from quadrants_codegen.maths.matrices.terms import Row, Rows

_ALL_SIZES = range(2, 13)


class _DecompositionCall:
    """One call of a decomposition, which checks the arguments and converts between matrices and IR terms."""

    def __init__(self, name: str, dt: Any, *arguments: Any) -> None:
        self.name, self.trace = f"qd.{name}", tracing(f"qd.{name}")
        if dt is None:
            entries = (entry for argument in arguments if isinstance(argument, Matrix) for entry in argument._entries)
            dt = f64 if f64 in map(type_of, entries) else float
        self.type = scalar_type(dt)
        if not self.type.is_float:
            raise QuadrantsTypeError(f"{self.name} computes with floats, so `dt` cannot be {self.type}.")

    def terms(self, matrix: Matrix) -> Rows:
        return to_terms(matrix._rows(), self.type)

    def square(self, matrix: Any, sizes: Collection[int]) -> Rows:
        """Returns the rows of `matrix` as terms, or refuses it unless it is square and has one of `sizes`."""
        if not isinstance(matrix, Matrix) or matrix.ndim != 2 or matrix.n != matrix.m or matrix.n not in sizes:
            least, most = min(sizes), max(sizes)
            wanted = "a 2x2 matrix" if least == most else f"a square matrix from {least}x{least} to {most}x{most}"
            raise QuadrantsTypeError(f"{self.name} needs {wanted}, not {describe(matrix)}.")
        return self.terms(matrix)

    def vector(self, row: Row) -> Matrix:
        return make(to_scalars([row], self.type)[0], (len(row),))

    def matrix(self, rows: Rows) -> Matrix:
        return make([entry for row in rows for entry in self.vector(row)], (len(rows), len(rows[0])))


def svd(A: Any, dt: Any = None) -> tuple[Matrix, ...]:
    """Returns the singular value decomposition (U, S, V) of a 2x2 or 3x3 matrix: `A` is `U @ S @ V.transpose()`.

    The diagonal of S falls in magnitude, and V is a rotation. If the determinant is negative, U is a reflection for
    2x2, and the last value of S is negative for 3x3.
    """
    call = _DecompositionCall("svd", dt, A)
    return tuple(map(call.matrix, composites.call(SVD, call.square(A, (2, 3)))))


def polar_decompose(A: Any, dt: Any = None) -> tuple[Matrix, ...]:
    """Returns the polar decomposition (R, S) of a 2x2 or 3x3 matrix: `A` is `R @ S`.

    R is `U @ V.transpose()` for the U and V of `svd`, and S is symmetric.
    """
    call = _DecompositionCall("polar_decompose", dt, A)
    return tuple(map(call.matrix, composites.call(POLAR, call.square(A, (2, 3)))))


def eig(A: Any, dt: Any = None) -> tuple[Matrix, ...]:
    """Returns the complex eigenvalues and unit eigenvectors of a 2x2 matrix, with the greater eigenvalue first.

    Row k of the first result is the real and the imaginary part of eigenvalue k. The second result is 4x2, and its
    column k is eigenvector k: the real and the imaginary part of x, and then those of y.
    """
    call = _DecompositionCall("eig", dt, A)
    return tuple(map(call.matrix, composites.call(EIG, call.square(A, (2,)))))


def sym_eig(A: Any, dt: Any = None) -> tuple[Matrix, Matrix]:
    """Returns the eigenvalues and eigenvectors of a symmetric matrix of up to 12x12.

    The eigenvalues are in ascending order, and the columns of the second result are their unit eigenvectors.
    """
    call = _DecompositionCall("sym_eig", dt, A)
    values, vectors = composites.call(SYM_EIG, call.square(A, _ALL_SIZES))
    return call.vector([row[k] for k, row in enumerate(values)]), call.matrix(vectors)


def make_spd(A: Any, dt: Any = None) -> Matrix:
    """Returns the positive semi-definite matrix that is nearest to a symmetric matrix of up to 12x12.

    The result has the same eigenvectors, and 0 in place of each negative eigenvalue.
    """
    call = _DecompositionCall("make_spd", dt, A)
    return call.matrix(composites.call(MAKE_SPD, call.square(A, _ALL_SIZES)))


def cholesky(A: Any, dt: Any = None) -> Matrix:
    """Returns the lower triangular L such that `A` is `L @ L.transpose()`, for a matrix of up to 12x12.

    Only the lower triangle of `A` is read. A matrix that is not positive definite gives NaN, or fails under
    `debug=True`.
    """
    call = _DecompositionCall("cholesky", dt, A)
    factor = composites.call(CHOLESKY, call.square(A, _ALL_SIZES))
    if call.trace.config.debug:  # Only the last pivot needs a check, since a NaN spreads to it.
        call.trace.check((factor[-1][-1] > 0).node, "qd.cholesky was given a matrix that is not positive definite.")
    return call.matrix(factor)


def solve(A: Any, b: Any, dt: Any = None) -> Matrix:
    """Returns the vector x such that `A @ x` is `b`, for a matrix of up to 12x12.

    A singular `A` gives infinities or NaN, or fails under `debug=True`.
    """
    call = _DecompositionCall("solve", dt, A, b)
    rows = call.square(A, _ALL_SIZES)
    if not isinstance(b, Matrix) or (b.n, b.m) != (len(rows), 1):
        raise QuadrantsTypeError(f"qd.solve needs a vector of {len(rows)} beside {describe(A)}, not {describe(b)}.")
    solution, pivots = composites.call(SOLVE, rows, call.terms(b))
    if call.trace.config.debug:
        for pivot in pivots:
            call.trace.check(call.trace.b(ops.NE, pivot.node, 0), "qd.solve was given a singular matrix.")
    return call.vector([row[0] for row in solution])


def outer(a: Any, b: Any) -> Any:
    """Returns the outer product of two vectors.

    In `t -= qd.outer(a, b)` on a register tile, `a` and `b` are each either a scalar in every lane, or a column such as
    `x[r0:r1, c]`.
    """
    if isinstance(a, Matrix) and isinstance(b, Matrix):
        return a.outer_product(b)
    if state.trace and all(isinstance(x, SCALARS) or (isinstance(x, Slice) and x.is_column) for x in (a, b)):
        return OuterProduct((a, b))
    raise QuadrantsUnsupportedError(
        "qd.outer needs two vectors, or for a register tile two scalars or columns such as x[r0:r1, c], not "
        f"{describe(a)} and {describe(b)}."
    )
