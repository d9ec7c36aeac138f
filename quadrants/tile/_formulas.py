"""`Formula`, the lazy form of a tile's elements, with helpers that emit loops over tiles and check their shapes.

A formula is a Python function from an index to the IR that computes that element. Operations compose formulas without
emitting anything, so `qd.exp(a - b)` needs no temporary array: it is fused into the loop that uses it. Arrays that do
hold tiles are flat, in row-major order.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from quadrants._errors import QuadrantsTypeError, also
from quadrants._lang.trace import tracing
from quadrants._lang.values import Scalar, constant, describe
from quadrants.tile._storage import TileStorage
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Node, const
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import Type, i32

Shape = tuple[int, ...]
Index = tuple[Term, ...]  # The indices of one element. Each is an i32, and in range.


BadValue = also(QuadrantsTypeError, ValueError)


class Formula(NamedTuple):
    """The way to compute a tile's elements. `at(index)` emits the code for one, in the loops that use the tile."""

    at: Callable[[Index], Node]
    reads: frozenset[Buffer] = frozenset()  # The arrays of the tile variables that the formula reads.
    # Those of `reads` in which an element may read another index than its own, as in a transpose.
    permuted: frozenset[Buffer] = frozenset()
    is_cheap: bool = True  # Whether evaluating the formula again is as fast as loading a stored copy.
    array: Buffer | None = None  # The array that holds exactly these elements in row-major order, if any does.

    def reindexed(self, locate: Callable[[Index], Index]) -> "Formula":
        """Returns the formula whose element at `index` is this formula's element at `locate(index)`."""
        return Formula(lambda index: self.at(locate(index)), self.reads, self.reads, self.is_cheap)


def storage() -> TileStorage:
    """Returns the allocator of tile arrays for the kernel that is being traced."""
    return tracing("A tile").extension(TileStorage)


def allocate(type: Type, shape: Sequence[int], name: str = "tile") -> Buffer:
    return storage().allocate(name, type, math.prod(shape))


def term(value: Any) -> Term:
    """Wraps a scalar or a Python int, so that its operators emit IR without the language's promotion rules."""
    if isinstance(value, Term):
        return value
    return Term(tracing().b, value.node if isinstance(value, Scalar) else const(i32, value))


@contextmanager
def each(*shape: int) -> Iterator[Index]:
    """Emits a nest of loops over `shape`, in row-major order, around the body of the `with`, and gives the indices."""
    b = tracing().b
    with ExitStack() as loops:
        yield tuple(
            Term(b, loops.enter_context(b.count(const(i32, 0), const(i32, n)))) if n > 1 else term(0) for n in shape
        )


def flat(index: Index, shape: Sequence[int]) -> Term:
    """Returns the row-major offset of an index."""
    offset = term(0)
    for position, extent in zip(index, shape):
        offset = offset * extent + position
    return offset


def unravel(offset: Term, shape: Shape) -> Index:
    """Returns the index that has a row-major offset. It is the inverse of `flat`."""
    index: Index = ()
    for extent in reversed(shape[1:]):
        rest = offset.apply(ops.QUOTIENT, offset, extent)
        offset, index = rest, (offset - rest * extent, *index)
    return (offset, *index)[: len(shape)]


def get(array: Buffer, offset: Term) -> Term:
    return Term(offset.b, offset.b.load(array, [offset.node]))


def put(array: Buffer, offset: Term, value: Node) -> None:
    offset.b.store(array, value, [offset.node])


def held_in(array: Buffer, shape: Shape) -> Formula:
    """Returns the formula that loads from `array`. It records no `reads`, so the array must not be written again."""
    return Formula(lambda index: get(array, flat(index, shape)).node, array=array)


def fill(array: Buffer, shape: Shape, formula: Formula) -> Buffer:
    """Emits code that evaluates a formula into `array`, and returns the array."""
    if formula.array:
        storage().copy(formula.array, array)
    else:
        with each(*shape) as index:
            put(array, flat(index, shape), formula.at(index))
    return array


def checked_shape(shape: Any, user: str) -> Shape:
    """Returns a user's shape as a tuple of positive Python ints. `user` names the function, for error messages."""
    if not isinstance(shape, (tuple, list)):
        raise BadValue(f"{user}: the shape must be a tuple, such as (1, 32), not {describe(shape)}.")
    extents = tuple(map(constant, shape))
    for extent in extents:
        if isinstance(extent, Scalar):
            raise BadValue(
                f"{user}: the shape must be a compile-time constant, but it holds {describe(extent)}. Use a literal, "
                "a global, a template parameter or qd.static(...)."
            )
        if not isinstance(extent, int) or isinstance(extent, bool):
            raise BadValue(f"{user}: the shape must hold integers, not {describe(extent)}.")
    if not extents or min(extents) < 1:
        raise BadValue(f"{user}: the shape needs at least one extent, and each must be positive, but it is {extents}.")
    return extents


def checked_integer(value: Any, allowed: range, what: str) -> int:
    """Returns a user's constant as a Python int that lies in `allowed`. `what` names it in the error message."""
    known = constant(value)
    if not isinstance(known, int) or isinstance(known, bool) or known not in allowed:
        raise BadValue(
            f"{what} must be a constant integer from {allowed.start} to {allowed.stop - 1}, not {describe(known)}."
        )
    return known


def checked_axis(axis: Any, shape: Shape) -> int:
    """Returns a user's axis, which may count from the end, as a number from 0."""
    return checked_integer(axis, range(-len(shape), len(shape)), f"An axis of a tile of shape {shape}") % len(shape)
