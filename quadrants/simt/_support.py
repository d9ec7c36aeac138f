"""Helpers that the modules of `qd.simt` and `qd.algorithms` share.

`qd.simt` is plain Python that emits IR while the user's kernel is traced. It has no funcs of its own, so an error names
the user's own line. A parameter called `user` is the name of the public function, for error messages.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from quadrants._errors import QuadrantsTypeError
from quadrants._lang import arithmetic
from quadrants._lang.choice import common_type
from quadrants._lang.dtypes import ValueType
from quadrants._lang.promotion import to_condition, to_node, to_scalar
from quadrants._lang.trace import tracing
from quadrants._lang.values import NUMBERS, Scalar, constant, describe
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import const
from quadrants_codegen.ir.types import Type, i32

Combine = Callable[[Any, Any], Any]


class Monoid(NamedTuple):
    """An associative operation, with a function that gives its identity element for each scalar type."""

    combine: Combine
    neutral: Callable[[Type], Any]

    def identity(self, like: Any) -> Any:
        """Returns the identity element, with the type and the shape of the value `like`."""
        return each_scalar(lambda x: Scalar(const(x.node.type, self.neutral(x.node.type))), like)


ADD, MUL = Monoid(arithmetic.add, lambda type: 0), Monoid(arithmetic.mul, lambda type: 1)
MIN = Monoid(arithmetic.minimum, lambda type: float("inf") if type.is_float else type.highest)
MAX = Monoid(arithmetic.maximum, lambda type: float("-inf") if type.is_float else type.lowest)
AND = Monoid(arithmetic.bit_and, lambda type: -1)
OR, XOR = Monoid(arithmetic.bit_or, lambda type: 0), Monoid(arithmetic.bit_xor, lambda type: 0)


def type_of_value(value: Any) -> ValueType:
    if (type := common_type([value])) is None:
        raise QuadrantsTypeError(f"Threads can exchange numbers, vectors, matrices and structs, not {describe(value)}.")
    return type


def each_scalar(function: Callable[[Scalar], Any], value: Any) -> Any:
    """Applies `function` to each scalar of a number, vector, matrix or struct, and reassembles the results."""
    type = type_of_value(value)
    return type._assemble(function(to_scalar(x, leaf)) for x, leaf in zip(type._flatten(value), type._leaves()))


def static_int(user: str, name: str, value: Any, lowest: int, highest: int | None = None) -> int:
    """Returns the argument `name` as a Python int, after checking that it is a constant from `lowest` to `highest`."""
    number = constant(value)
    if not isinstance(number, int):
        raise QuadrantsTypeError(
            f"{user}: {name} must be an integer that is known while compiling, not {describe(value)}."
        )
    if number < lowest or (highest is not None and number > highest):
        limits = f"at least {lowest}" if highest is None else f"from {lowest} to {highest}"
        raise QuadrantsTypeError(f"{user}: {name} must be {limits}, not {number}.")
    return number


def is_nonzero(predicate: Any) -> Any:
    if not isinstance(predicate, (Scalar, *NUMBERS)):
        raise QuadrantsTypeError(f"A predicate must be one number, not {describe(predicate)}.")
    return arithmetic.ne(to_scalar(predicate), 0)


@contextmanager
def when(condition: Any) -> Iterator[None]:
    """Emits an `if`, whose body is the code that is emitted inside the `with` statement."""
    trace = tracing()
    with trace.b.when(to_condition(condition)) as branch, trace.inside(branch.regions[0]):
        yield


@contextmanager
def counting(begin: Any, end: Any) -> Iterator[Any]:
    """Emits a serial loop from `begin` up to `end` around the body of the `with` statement, and gives its index."""
    trace = tracing()
    with trace.b.count(to_node(begin, i32), to_node(end, i32)) as index, trace.inside(index.regions[0]):
        yield Scalar(index)


def fence(user: str, op: ops.Op) -> None:
    """Emits the memory fence `op`. A block's fence also marks the parallel loop as one that uses blocks."""
    trace = tracing(user)
    if op is ops.BLOCK_FENCE:
        trace.blocks()
    trace.b.emit(op)


def deprecated(old: str, new: str) -> None:
    tracing(f"qd.simt.{old}").warn(f"qd.simt.{old}() is deprecated; use qd.simt.{new}() instead.", DeprecationWarning)
