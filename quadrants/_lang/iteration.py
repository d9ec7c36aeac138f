"""The iterables of a kernel's `for` loops, and the compile-time directives, such as `qd.static`."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from quadrants import _progress
from quadrants._errors import QuadrantsCompilationError, QuadrantsSyntaxError, QuadrantsTypeError
from quadrants._lang.matrix import Matrix, make
from quadrants._lang.promotion import to_node, type_of
from quadrants._lang.ranges import range_axis
from quadrants._lang.trace import LoopOptions, tracing
from quadrants._lang.values import NUMBERS, SCALARS, Scalar, constant, describe, is_array
from quadrants_codegen.ir.nodes import Node
from quadrants_codegen.ir.types import i32


@dataclass(eq=False, repr=False)
class IndexSpace:
    """The iterations of a loop.

    `bounds` holds the begin and the end of each counter, outermost first. `indices` turns the counters into the indices
    that the program sees. If `is_grouped`, it sees them as one vector.
    """

    bounds: list[tuple[Node, Node]]
    indices: Callable[[list[Scalar]], Sequence[Any]] = lambda counters: counters
    is_grouped: bool = False
    is_ndrange: bool = False  # Unlike an array, an ndrange may have too many iterations to count.
    # For iterations that are not one box, as in a sparse field, this opens the loops and yields the indices. `bounds`
    # then only gives the number of axes.
    opener: Callable[[], AbstractContextManager[Sequence[Any]]] | None = None


class Loopable:
    """The base class of the objects that a `for` in a kernel can run over."""

    __slots__ = ()

    def _index_space(self) -> IndexSpace:
        raise NotImplementedError

    if TYPE_CHECKING:  # In a kernel, the frontend serves this through `_index_space`.

        def __iter__(self) -> Iterator[Any]: ...


_RANGE_ITERATORS = type(iter(range(0))), type(iter(range(1 << 64)))


def index_space(iterable: Any) -> IndexSpace:
    """Returns the iterations of `for ... in iterable`, or raises if a kernel cannot loop over that object."""
    if isinstance(iterable, _RANGE_ITERATORS):  # `reversed` makes one of a range with constant bounds.
        # An iterator shows its range, and how far it has got, only in its pickled form.
        reduced: Any = iterable.__reduce__()
        _, (whole,), consumed = reduced
        iterable = whole[consumed:]
    if isinstance(iterable, range):
        return range_space(iterable.start, iterable.stop, iterable.step)
    if not isinstance(iterable, Loopable):
        advice = "To unroll a loop over Python objects or the entries of a vector, wrap them in qd.static(...)."
        raise QuadrantsTypeError(
            f"A loop runs over range(...), qd.ndrange(...) or an array, not over {describe(iterable)}. "
            + ("To count up to a number, wrap it in range(...)." if isinstance(iterable, SCALARS) else advice)
        )
    return iterable._index_space()


def range_space(*args: Any, is_reversed: bool = False) -> IndexSpace:
    """Returns the iterations of `range(*args)`, whose arguments may be runtime values."""
    if not 1 <= len(args) <= 3:
        raise QuadrantsSyntaxError(f"range takes 1 to 3 arguments, not {len(args)}.")
    for arg in args:
        if is_array(arg) or isinstance(arg, tuple):
            raise QuadrantsTypeError(
                f"range needs numbers, not {describe(arg)}. Write `for i in x` or range(x.shape[0]) for an array `x`."
            )
    if any(type_of(arg).is_float for arg in args):
        tracing().warn("A bound of this range is a float, and is truncated. Use // to divide, or int(...).")
        args = tuple(Scalar(to_node(arg, i32)) if type_of(arg).is_float else arg for arg in args)
    begin, end, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    if not isinstance(step, Scalar) and step == 0:
        raise QuadrantsSyntaxError("The step of a range cannot be zero.")
    bounds, index = range_axis(begin, end, step, is_reversed)
    return IndexSpace([bounds], lambda counters: [index(counters[0])])


class ndrange(Loopable):
    """Iterates over every combination of several ranges, each of which is an end or a `(begin, end)` pair.

    `axes` lists the ranges from the outermost to the innermost. It changes the order of the iterations, never the
    indices.
    """

    def __init__(self, *args: Any, axes: Sequence[int] | None = None) -> None:
        self.bounds = [_pair(arg) for arg in args]
        self._axes = tuple(range(len(args)) if axes is None else map(constant, axes))
        if any(type(axis) is not int for axis in self._axes) or sorted(self._axes) != list(range(len(args))):
            raise QuadrantsSyntaxError(f"axes must be a permutation of range({len(args)}), not {axes!r}.")

    def _reorder(self, counters: Sequence[Any]) -> tuple[Any, ...]:
        """Puts counters, which are in the order of the loop nest, into the order of the arguments."""
        return tuple(counters[self._axes.index(number)] for number in range(len(counters)))

    def _index_space(self) -> IndexSpace:
        axes = [range_axis(*self.bounds[number]) for number in self._axes]

        def indices(counters: list[Scalar]) -> tuple[Any, ...]:
            return self._reorder([axis.index_of(counter) for axis, counter in zip(axes, counters)])

        return IndexSpace([axis.bounds for axis in axes], indices, is_ndrange=True)

    def __len__(self) -> int:
        return math.prod(len(range(*pair)) for pair in self.bounds)

    def __iter__(self) -> Iterator[tuple[int, ...]]:
        return map(self._reorder, itertools.product(*(range(*self.bounds[number]) for number in self._axes)))


def _pair(arg: Any) -> tuple[Any, Any]:
    pair = tuple(arg) if isinstance(arg, (tuple, list, Matrix, np.ndarray)) else (0, arg)
    if len(pair) != 2:
        raise QuadrantsSyntaxError(
            f"Each range of an ndrange is an end or a (begin, end) pair, not {len(pair)} values."
        )
    for bound in pair:
        if not isinstance(bound, (Scalar, *NUMBERS)) or type_of(bound).is_float:
            raise QuadrantsTypeError(f"The bounds of an ndrange must be integers, not {describe(bound)}.")
    return pair


class grouped(Loopable):
    """Runs over an array or an `ndrange` with all the indices in one vector."""

    def __init__(self, x: Any) -> None:
        self._inner = x

    def _index_space(self) -> IndexSpace:
        return replace(index_space(self._inner), is_grouped=True)

    def __len__(self) -> int:
        return len(self._inner)

    def __iter__(self) -> Iterator[Matrix]:
        return (make(list(index), (len(index),)) for index in self._inner)


def loop_config(
    *,
    block_dim: int | None = None,
    serialize: bool = False,
    parallelize: int | None = None,
    block_dim_adaptive: bool = True,
    bit_vectorize: bool = False,
    name: str | None = None,
    vectorize: bool | None = None,
) -> None:
    """Sets options for the next loop.

    `block_dim` is the number of iterations in a block. `serialize` runs the iterations in order, and allows `break`.
    `parallelize` is the most CPU threads to use. `vectorize` overrules the CPU's cost model on whether a parallel loop
    is vectorised, and False also keeps a serial loop scalar. `bit_vectorize` runs a loop over a quant array of bits for
    a whole word at once. The other options have no effect.
    """
    trace = tracing("qd.loop_config")
    for option, value in (("block_dim", block_dim), ("parallelize", parallelize)):
        if value is not None and not (isinstance(constant(value), int) and constant(value) > 0):
            raise QuadrantsTypeError(f"{option} must be a positive integer constant, not {describe(value)}.")
    earlier = trace.loop_options
    trace.loop_options = LoopOptions(
        constant(block_dim) or earlier.block_dim,
        constant(parallelize) or earlier.threads,
        bool(serialize) or constant(parallelize) == 1 or earlier.serial,
        earlier.vectorise if vectorize is None else bool(static(vectorize)),
        bool(static(bit_vectorize)) or earlier.bit_vectorise,
    )


def static(x: Any, *xs: Any) -> Any:
    """Evaluates Python while the kernel compiles. As the test of an `if` it picks a branch; in a `for` it unrolls."""
    if xs:
        return [static(value) for value in (x, *xs)]
    if not isinstance(x, Scalar):
        return x
    x = constant(x)
    if isinstance(x, Scalar):
        raise QuadrantsSyntaxError(
            f"qd.static needs a compile-time constant, but this is {describe(x)}. "
            "Variables and parameters are runtime values, unless they are bound with qd.static or qd.template()."
        )
    return x


def static_assert(cond: Any, msg: str | None = None) -> None:
    """Refuses to compile unless `cond` holds."""
    if isinstance(constant(cond), Scalar):
        raise QuadrantsTypeError("static_assert needs a compile-time condition. For a runtime one, use `assert`.")
    if not cond:
        raise QuadrantsCompilationError(f"static_assert failed{f': {msg}' if msg else '.'}")


def static_print(*args: Any, **kwargs: Any) -> None:
    """Prints while the kernel compiles."""
    _progress.erase()
    print(*args, **kwargs)
