"""The kernels of the matrix-free solvers, conjugate gradients and BiCGSTAB.

Each kernel does all the work between two products with the operator, and takes fields and ndarrays alike. The methods'
scalars stay on the device, in the small array `state`.
"""

from typing import Any

from quadrants._frontend.func_definition import func
from quadrants._lang.annotations import Static
from quadrants._lang.functions import cast
from quadrants._lang.iteration import grouped
from quadrants._lang.matrix import Matrix
from quadrants._runtime.kernel import kernel
from quadrants._storage.tensor import Tensor

Array: Any = Tensor

# The entries of `state`. SQUARES is the squared norm of the residual. CAN_GO_ON is 0 once the method has broken down.
SQUARES, CAN_GO_ON, RHO, ALPHA = ENTRIES = range(4)


def _inner(first: Any, second: Any) -> Any:
    """Returns the inner product of two elements, which are scalars, vectors or matrices."""
    product = first * second
    return product.sum() if isinstance(product, Matrix) else product


@func
def _dot(first: Static, second: Static) -> Any:
    total = cast(0, first.dtype)
    for index in grouped(first):
        total += _inner(first[index], second[index])
    return total


@func
def _ratio(numerator: Any, denominator: Any) -> Any:
    """Divides, but gives 0 for a zero denominator, so that the solution keeps its value if the method breaks down."""
    return numerator / denominator if denominator != 0 else 0


@kernel
def start(b: Array, product: Array, residual: Array, direction: Array, state: Array) -> None:
    """Sets the first residual, search direction and state. `product` is the operator's product with the first guess."""
    squares = cast(0, state.dtype)
    for index in grouped(residual):
        value = b[index] - product[index]
        residual[index] = direction[index] = value
        squares += _inner(value, value)
    state[SQUARES], state[CAN_GO_ON], state[RHO] = squares, 1, squares


@kernel
def cg_step(x: Array, residual: Array, direction: Array, product: Array, state: Array) -> None:
    """Does one iteration of conjugate gradients. `product` is the operator's product with `direction`."""
    alpha = _ratio(state[SQUARES], _dot(direction, product))
    squares = cast(0, state.dtype)
    for index in grouped(residual):
        x[index] = x[index] + alpha * direction[index]
        value = residual[index] - alpha * product[index]
        residual[index] = value
        squares += _inner(value, value)
    beta = _ratio(squares, state[SQUARES])
    for index in grouped(residual):
        direction[index] = residual[index] + beta * direction[index]
    state[SQUARES], state[CAN_GO_ON] = squares, alpha != 0


@kernel
def bicg_step(residual: Array, shadow: Array, product: Array, state: Array) -> None:
    """Does the first half of an iteration of BiCGSTAB. `product` is the operator's product with the direction."""
    alpha = _ratio(state[RHO], _dot(shadow, product))
    for index in grouped(residual):
        residual[index] = residual[index] - alpha * product[index]
    state[ALPHA] = alpha


@kernel
def stabilising_step(
    x: Array, residual: Array, shadow: Array, direction: Array, product: Array, correction: Array, state: Array
) -> None:
    """Does the second half of an iteration of BiCGSTAB.

    `correction` is the operator's product with the residual that the first half left.
    """
    overlap, size = cast(0, state.dtype), cast(0, state.dtype)
    for index in grouped(residual):
        overlap += _inner(correction[index], residual[index])
        size += _inner(correction[index], correction[index])
    alpha, omega = state[ALPHA], _ratio(overlap, size)
    squares, rho = cast(0, state.dtype), cast(0, state.dtype)
    for index in grouped(residual):
        x[index] = x[index] + alpha * direction[index] + omega * residual[index]
        value = residual[index] - omega * correction[index]
        residual[index] = value
        squares += _inner(value, value)
        rho += _inner(shadow[index], value)
    beta = _ratio(rho, state[RHO]) * _ratio(alpha, omega)
    restarts = beta == 0  # The recurrence has broken down, so the method begins again from the present residual.
    for index in grouped(residual):
        direction[index] = residual[index] + beta * (direction[index] - omega * product[index])
        if restarts:
            shadow[index] = residual[index]
    state[SQUARES], state[CAN_GO_ON], state[RHO] = squares, alpha != 0 or omega != 0, squares if restarts else rho
