"""Solvers that know the matrix only through a kernel that multiplies by it."""

import math
import weakref
from collections.abc import Callable
from typing import Any

from quadrants._ad import context
from quadrants._errors import QuadrantsRuntimeTypeError, QuadrantsUnsupportedError
from quadrants._lang.matrix_type import MatrixType
from quadrants._lang.values import describe
from quadrants._storage.base import Storage
from quadrants._storage.factories import field, ndarray
from quadrants._storage.tensor import Tensor, unwrap, wrap
from quadrants.linalg import _krylov
from quadrants.linalg._arguments import BadDtype, BadShape, BadValue, checked_dtype

# A kernel is compiled again for each field that it takes as a template, so a solve reuses the work vectors of the last
# solve into the same `x`. They are freed with `x`. Since each `x` has its own, an operator can run a nested solve.
_workspaces: weakref.WeakKeyDictionary[Storage, list[Any]] = weakref.WeakKeyDictionary()


class LinearOperator:
    """A matrix that is given by its product with a vector.

    `matvec_kernel(v, out)` is a kernel or a Python function that stores the product of the matrix and `v` in `out`.
    """

    def __init__(self, matvec_kernel: Callable[[Any, Any], object]) -> None:
        self._matvec = matvec_kernel

    def matvec(self, x: Any, Ax: Any) -> None:
        """Stores the product of the matrix and `x` in `Ax`."""
        if x.shape != Ax.shape:
            raise BadShape(f"Dimension mismatch x.shape{x.shape} != Ax.shape{Ax.shape}.")
        self._matvec(x, Ax)


def MatrixFreeCG(A: LinearOperator, b: Any, x: Any, tol: float = 1e-6, maxiter: int = 5000, quiet: bool = True) -> bool:
    """Solves `A x = b` for a symmetric positive definite A, by conjugate gradients. Returns whether it converged.

    `b` and `x` are fields, ndarrays or tensors of one shape. `x` holds the first guess, and receives the solution.
    `tol` bounds the norm of the residual, `b - A x`, and is not relative to b.
    """
    state, residual, direction, product = _start(A, b, x, vectors=3)

    def iterate() -> None:
        A.matvec(direction, product)
        _krylov.cg_step(x, residual, direction, product, state)

    return _converge("Conjugate Gradient", iterate, state, tol, maxiter, quiet)


def MatrixFreeBICGSTAB(
    A: LinearOperator, b: Any, x: Any, tol: float = 1e-6, maxiter: int = 5000, quiet: bool = True
) -> bool:
    """Solves `A x = b` by the stabilised biconjugate gradient method. Returns whether it converged.

    The matrix need not be symmetric. The arguments are those of `MatrixFreeCG`.
    """
    state, residual, direction, product, shadow, correction = _start(A, b, x, vectors=5)
    shadow.copy_from(residual)
    correction.fill(0)

    def iterate() -> None:
        A.matvec(direction, product)
        _krylov.bicg_step(residual, shadow, product, state)
        A.matvec(residual, correction)
        _krylov.stabilising_step(x, residual, shadow, direction, product, correction, state)

    return _converge("BICGSTAB", iterate, state, tol, maxiter, quiet)


def _start(A: LinearOperator, b: Any, x: Any, vectors: int) -> list[Any]:
    """Checks the arguments and computes the first residual. Returns the state array, followed by the work vectors.

    The first two vectors are the residual and the search direction, which start out equal.
    """
    _check(A, unwrap(b), unwrap(x))
    state, residual, direction, product, *others = _workspace(x, vectors)
    product.fill(0)  # An operator may leave some cells alone, such as those on a boundary.
    A.matvec(x, product)
    _krylov.start(b, product, residual, direction, state)
    return [state, residual, direction, product, *others]


def _check(A: Any, b: Any, x: Any) -> None:
    """Raises unless `A` is an operator, `b` and `x` are alike, and no derivative of the solution is needed."""
    if not hasattr(A, "matvec"):
        raise QuadrantsRuntimeTypeError(f"`A` must be a LinearOperator, such as LinearOperator(kernel), not {A!r}.")
    for name, vector in (("b", b), ("x", x)):
        if not isinstance(vector, Storage):
            raise QuadrantsRuntimeTypeError(f"`{name}` must be a plain field or a qd.ndarray, not {describe(vector)}.")
    if b.dtype != x.dtype:
        raise BadDtype(f"Dtype mismatch b.dtype({b.dtype}) != x.dtype({x.dtype}).")
    checked_dtype(x.dtype, "b and x")
    if b.shape != x.shape:
        raise BadShape(f"Dimension mismatch b.shape{b.shape} != x.shape{x.shape}.")
    if b._element_shape != x._element_shape:
        raise BadShape(f"The elements of b have the shape {b._element_shape}, but those of x {x._element_shape}.")
    if b._offset != x._offset:
        raise BadValue(f"b has the offset {b._offset}, but x has the offset {x._offset}.")
    now = context.current()
    if (now.tape and now.is_recorded and x.has_grad()) or (now.forward_mode and now.has_tangents and x.has_dual()):
        raise QuadrantsUnsupportedError(
            "A matrix-free solver has no derivative. Call it in a function under qd.ad.no_grad, or for a tape, give it "
            "a gradient with qd.ad.grad_replaced."
        )


def _workspace(x: Any, vectors: int) -> list[Any]:
    """Returns the state array and `vectors` work vectors.

    The work vectors are of the same kind as `x`, so that the operator takes them.
    """
    like = unwrap(x)
    if like not in _workspaces:
        _workspaces[like] = [ndarray(like.dtype, len(_krylov.ENTRIES))]
    arrays = _workspaces[like]
    element = MatrixType(like._element_shape, like.dtype) if like._element_shape else like.dtype
    while len(arrays) <= vectors:
        arrays.append(
            field(element, like.shape, offset=like._offset) if like._is_fixed else ndarray(element, like.shape)
        )
    return [wrap(array) if isinstance(x, Tensor) else array for array in arrays[: vectors + 1]]


def _converge(method: str, iterate: Callable[[], None], state: Any, tol: float, maxiter: int, quiet: bool) -> bool:
    """Calls `iterate` until the method converges, breaks down or reaches `maxiter`. Returns whether it converged."""
    count = 0
    while True:
        numbers = state.to_numpy(copy=None).tolist()
        norm = math.sqrt(numbers[_krylov.SQUARES])
        if not quiet:
            print(f">>> Iter = {count:4}, Residual = {norm:e}" if count else f">>> Initial residual = {norm:e}")
        if norm <= tol or count >= maxiter or not (numbers[_krylov.CAN_GO_ON] and math.isfinite(norm)):
            break
        iterate()
        count += 1
    if not quiet and norm <= tol:
        print(f">>> {method} method converged.\n>>> #iterations {count}")
    elif not quiet:
        print(f">>> {method} method failed to converge in {count} iterations: Residual = {norm:e}")
    return bool(norm <= tol)
