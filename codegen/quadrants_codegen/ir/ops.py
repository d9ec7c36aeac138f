"""The ops that all targets share.

Each op is defined once, with the types that it accepts, its effect, and its reference semantics on NumPy scalars. The
verifier checks the types, the passes decide by the effect what they may move or drop, and both constant folding and the
interpreter use the reference semantics.
"""

import enum
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from types import NoneType
from typing import Any

import numpy as np

from quadrants_codegen.ir.attributes import Buffer, Call, Label, LoopPlan, Message, ParallelOptions, Word
from quadrants_codegen.ir.enums import fast_enum
from quadrants_codegen.ir.types import ALL, BITS, FLOATS, INTEGERS, NUMBERS, Type, i32, i64, u1, u64, unsigned, void


@fast_enum
class Effect(enum.Enum):
    """What an op does besides giving a value. This decides whether a pass may move, merge or drop its nodes."""

    LEAF = enum.auto()  # A constant or an argument. It has one value for the whole launch, and is in no region.
    PURE = enum.auto()  # The value depends on the operands alone, and is safe to compute even if it is not needed.
    POSITION = enum.auto()  # The op has no effect, but its value depends on the iteration, the thread or the call.
    READ = enum.auto()  # The op reads the buffer in `attr`.
    WRITE = enum.auto()  # The op writes the buffer in `attr`.
    UPDATE = enum.auto()  # The op is an atomic, which reads and writes the buffer in `attr`.
    SYNC = enum.auto()  # The op orders memory accesses, or involves other threads.
    ACTION = enum.auto()  # The op has some other effect, such as printing, and must run exactly where it stands.
    REGION = enum.auto()  # The op is control flow, and has the effects of the nodes in its regions.
    EXIT = enum.auto()  # The op jumps out of its region, of which it is the last node.


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """A kind of operation, such as `add`.

    An op that lists `types` is emitted by a rule of the target, or else is replaced by a decomposition. The other ops,
    such as `if` and `load`, are built into the emitters, or are lowered by a pass.
    """

    name: str
    effect: Effect
    arity: int | None = None  # The number of operands, without the indices of an access. None allows any number.
    # The types that the last operand may have or, for an access, that the buffer may hold.
    types: tuple[Type, ...] = ()
    # The result's type. It is None if that follows from the operands or the attribute, or if each node chooses it.
    result: Type | None = None
    # The reference semantics, as a function of NumPy scalars.
    evaluate: Callable[..., Any] | None = None
    # For an atomic, the op that computes the new value from the old value and the operand.
    combines: "Op | None" = None
    attribute: tuple[type, ...] = (NoneType,)  # The classes that `Node.attr` may have.
    # The number of regions that a node holds.
    regions: int = 0
    # If this is set, the verifier checks a node's types by it, and not by its own rules.
    fits: Callable[[Any], bool] | None = None

    def __post_init__(self) -> None:
        assert BY_NAME.setdefault(self.name, self) is self, f"two ops are called {self.name}"

    def __repr__(self) -> str:
        return self.name


BY_NAME: dict[str, Op] = {}  # A target's own ops are here too, once its modules have been imported.


def pure(
    name: str, arity: int, types: tuple[Type, ...], evaluate: Callable[..., Any], result: Type | None = None
) -> Op:
    """Defines an op whose value depends on its operands alone."""
    return Op(name, Effect.PURE, arity, types, result, evaluate, attribute=(NoneType, bool))


def access(name: str, effect: Effect, arity: int, types: tuple[Type, ...] = (), **details: Any) -> Op:
    """Defines an op that reads or writes one cell of a buffer."""
    return Op(name, effect, arity, types, attribute=(Buffer,), **details)


def _truncated_quotient(a: Any, b: Any) -> Any:
    """Divides towards zero. NumPy rounds down, which gives 1 less if the quotient is negative and not whole."""
    return a // b + type(a)(a % b != 0 and (a < 0) != (b < 0))


def _round_half_away(x: Any) -> Any:
    whole = np.trunc(x)
    return whole + np.copysign(type(x)(abs(x - whole) >= 0.5), x)


def _in_f64(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function so that it computes in f64 and rounds once, which is more exact than NumPy's f32 routines."""
    return lambda *args: type(args[0])(function(*map(np.float64, args)))


def _bits_of(x: Any) -> int:
    return int(x.view(unsigned(8 * x.itemsize).dtype))


def _number_over_nan(choose: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Wraps `min` or `max` so that it returns the other operand if one is NaN."""

    def evaluate(a: Any, b: Any) -> Any:
        if a != a:
            return b
        return a if b != b else choose(a, b)

    return evaluate


# Leaves. A comment such as "(begin, end): ..." below lists an op's operands.
CONST = Op("const", Effect.LEAF, 0, attribute=(np.generic,))  # A constant, whose value is `attr`.
ARGUMENT = Op("argument", Effect.LEAF, 0, attribute=(Word,))  # The word of the launch that `attr` names.

# Arithmetic. Integers wrap around. On a float op, `attr=True` is fast math: it allows fusing, reassociating and
# approximating. `min` and `max` return the other operand if one is NaN.
ADD = pure("add", 2, NUMBERS, operator.add)
SUB = pure("sub", 2, NUMBERS, operator.sub)
MUL = pure("mul", 2, NUMBERS, operator.mul)
DIV = pure("div", 2, FLOATS, operator.truediv)
NEG = pure("neg", 1, NUMBERS, operator.neg)
ABS = pure("abs", 1, NUMBERS, abs)
MIN = pure("min", 2, NUMBERS, _number_over_nan(min))
MAX = pure("max", 2, NUMBERS, _number_over_nan(max))
MUL_ADD = pure("mul_add", 3, FLOATS, _in_f64(lambda a, b, c: a * b + c))  # The target may fuse it or not.

# Integer division, which rounds down as in Python, or towards zero as in C. A zero divisor gives 0, and the lowest
# value divided by -1 wraps around.
FLOOR_DIV = pure("floor_div", 2, INTEGERS, operator.floordiv)
FLOOR_MOD = pure("floor_mod", 2, INTEGERS, operator.mod)
TRUNC_DIV = pure("trunc_div", 2, INTEGERS, _truncated_quotient)
TRUNC_MOD = pure("trunc_mod", 2, INTEGERS, np.fmod)
# The hardware's division, which rounds towards zero. Its divisor must be neither 0 nor -1.
QUOTIENT = pure("quotient", 2, INTEGERS, _truncated_quotient)

# Bitwise ops, which are also the logical ops on u1. `popcnt` counts the set bits, and `clz` the leading zeros.
AND = pure("and", 2, BITS, operator.and_)
OR = pure("or", 2, BITS, operator.or_)
XOR = pure("xor", 2, BITS, operator.xor)
NOT = pure("not", 1, BITS, operator.invert)
POPCNT = pure("popcnt", 1, INTEGERS, lambda x: np.int32(_bits_of(x).bit_count()), i32)
CLZ = pure("clz", 1, INTEGERS, lambda x: np.int32(8 * x.itemsize - _bits_of(x).bit_length()), i32)

# Shifts. A right shift is arithmetic on signed types. A count outside [0, width) shifts every bit out.
SHL = pure("shl", 2, INTEGERS, operator.lshift)
SHR = pure("shr", 2, INTEGERS, operator.rshift)
RAW_SHL = pure("raw_shl", 2, INTEGERS, operator.lshift)  # The hardware's shifts, whose count must be within [0, width).
RAW_SHR = pure("raw_shr", 2, INTEGERS, operator.rshift)

# Comparisons. `a > b` and `a >= b` are written with their operands swapped.
EQ = pure("eq", 2, ALL, operator.eq, u1)
NE = pure("ne", 2, ALL, operator.ne, u1)
LT = pure("lt", 2, NUMBERS, operator.lt, u1)
LE = pure("le", 2, NUMBERS, operator.le, u1)
SELECT = pure("select", 3, ALL, lambda condition, a, b: a if condition else b)  # Both values are computed.

# Conversions to the node's own type. `cast` converts the value, and `bitcast` keeps the bits. A cast to u1 tests
# for non-zero, and a float that is outside an integer type's range gives an unspecified value.
CAST = pure("cast", 1, ALL, lambda x, type: x.astype(type.dtype))
BITCAST = pure("bitcast", 1, NUMBERS, lambda x, type: x.view(type.dtype))
CONVERSIONS = (CAST, BITCAST)

# Functions of floats. `round` takes a tie away from zero.
FLOOR = pure("floor", 1, FLOATS, np.floor)
CEIL = pure("ceil", 1, FLOATS, np.ceil)
TRUNC = pure("trunc", 1, FLOATS, np.trunc)
ROUND = pure("round", 1, FLOATS, _round_half_away)
SQRT = pure("sqrt", 1, FLOATS, np.sqrt)
RSQRT = pure("rsqrt", 1, FLOATS, _in_f64(lambda x: 1 / np.sqrt(x)))
EXP = pure("exp", 1, FLOATS, _in_f64(np.exp))
LOG = pure("log", 1, FLOATS, _in_f64(np.log))
SIN = pure("sin", 1, FLOATS, _in_f64(np.sin))
COS = pure("cos", 1, FLOATS, _in_f64(np.cos))
TAN = pure("tan", 1, FLOATS, _in_f64(np.tan))
TANH = pure("tanh", 1, FLOATS, _in_f64(np.tanh))
ASIN = pure("asin", 1, FLOATS, _in_f64(np.arcsin))
ACOS = pure("acos", 1, FLOATS, _in_f64(np.arccos))
ATAN2 = pure("atan2", 2, FLOATS, _in_f64(np.arctan2))
# `np.power` computes a power of 0.5 as `sqrt`, which gives another result for -0.0.
POW = pure("pow", 2, FLOATS, _in_f64(np.float_power))
EXP2 = pure("exp2", 1, FLOATS, _in_f64(np.exp2))
EXPM1 = pure("expm1", 1, FLOATS, _in_f64(np.expm1))
LOG10 = pure("log10", 1, FLOATS, _in_f64(np.log10))
LOG1P = pure("log1p", 1, FLOATS, _in_f64(np.log1p))
SINH = pure("sinh", 1, FLOATS, _in_f64(np.sinh))
COSH = pure("cosh", 1, FLOATS, _in_f64(np.cosh))
CBRT = pure("cbrt", 1, FLOATS, _in_f64(np.cbrt))
HYPOT = pure("hypot", 2, FLOATS, _in_f64(np.hypot))
ERF = pure("erf", 1, FLOATS, _in_f64(math.erf))
# The functions that are approximated, by a formula of `maths` or by a target's library.
TRANSCENDENTALS: tuple[Op, ...] = (EXP, LOG, SIN, COS, TAN, TANH, ASIN, ACOS, ATAN2, POW)
TRANSCENDENTALS += (EXP2, EXPM1, LOG10, LOG1P, SINH, COSH, CBRT, HYPOT, ERF)

# Memory accesses. `attr` is the buffer, and the operands are the indices followed by `arity` values. Once layouts are
# lowered, a slot or other buffer of rank 0 still has no index, and any other buffer has one: an offset in elements.
LOAD = access("load", Effect.READ, 0)
STORE = access("store", Effect.WRITE, 1, result=void)
# A load that reads memory afresh each time, so that it can see another thread's write.
VOLATILE_LOAD = access("volatile_load", Effect.READ, 0, NUMBERS)


def _atomic(name: str, combines: Op) -> Op:
    types = tuple(type for type in combines.types if type is not u1)
    return access(f"atomic_{name}", Effect.UPDATE, 1, types, evaluate=combines.evaluate, combines=combines)


# Atomics. Each gives the cell's old value, and its `evaluate` computes the new one. They are atomic against every
# thread of the device, but their memory order is relaxed: they are not fences.
ATOMIC_ADD = _atomic("add", ADD)
ATOMIC_SUB = _atomic("sub", SUB)
ATOMIC_MUL = _atomic("mul", MUL)
ATOMIC_MIN = _atomic("min", MIN)
ATOMIC_MAX = _atomic("max", MAX)
ATOMIC_AND = _atomic("and", AND)
ATOMIC_OR = _atomic("or", OR)
ATOMIC_XOR = _atomic("xor", XOR)
ATOMIC_EXCHANGE = access("atomic_exchange", Effect.UPDATE, 1, NUMBERS, evaluate=lambda old, new: new)
# Compare-and-swap, with the values (expected, new). It compares bits, so a NaN can match.
ATOMIC_CAS = access(
    "atomic_cas",
    Effect.UPDATE,
    2,
    NUMBERS,
    evaluate=lambda old, expected, new: new if old.tobytes() == expected.tobytes() else old,
)
# The atomic for each combining op, such as ATOMIC_ADD for ADD.
ATOMIC_OF = {
    op.combines: op
    for op in (ATOMIC_ADD, ATOMIC_SUB, ATOMIC_MUL, ATOMIC_MIN, ATOMIC_MAX, ATOMIC_AND, ATOMIC_OR, ATOMIC_XOR)
}
ATOMICS = (*ATOMIC_OF.values(), ATOMIC_EXCHANGE, ATOMIC_CAS)

# Control flow. `break` and `continue` belong to the innermost `loop` or `for`, and must not cross a `labelled`.
IF = Op("if", Effect.REGION, 1, result=void, regions=2)  # (condition): runs its first region or its second.
LOOP = Op("loop", Effect.REGION, 0, result=void, regions=1)  # Repeats its region until an exit ends it.
# Runs its region once. A `leave` with the same label ends the region early.
LABELLED = Op("labelled", Effect.REGION, 0, result=void, attribute=(Label,), regions=1)
BREAK = Op("break", Effect.EXIT, 0, result=void)
CONTINUE = Op("continue", Effect.EXIT, 0, result=void)
# Jumps to the end of the `labelled` region that has this label.
LEAVE = Op("leave", Effect.EXIT, 0, result=void, attribute=(Label,))

# (begin, end): a serial loop over [begin, end). Inside its region, the value of the node is the loop's index.
FOR = Op("for", Effect.REGION, 2, attribute=(NoneType, LoopPlan), regions=1)

# A parallel loop, whose iterations may run in any order and at the same time. Its operands are a (begin, end) pair for
# each axis. In its region, `continue` ends one iteration.
PARALLEL = Op("parallel", Effect.REGION, result=void, attribute=(ParallelOptions, LoopPlan), regions=1)
INDEX = Op("index", Effect.POSITION, 0, attribute=(int,))  # The iteration's index along the axis `attr`.
ITERATION = Op("iteration", Effect.POSITION, 0, result=i64)  # The iteration's number, from 0 in row-major order.

# Functions. A `call` has no value itself: each of the function's results is taken by a `result` node.
CALL = Op("call", Effect.ACTION, result=void, attribute=(Call,))
RESULT = Op("result", Effect.POSITION, 1, attribute=(int,))  # (call): the call's result with the number `attr`.
PARAMETER = Op("parameter", Effect.POSITION, 0, attribute=(int,))  # The function's parameter with the number `attr`.
RETURN = Op("return", Effect.ACTION, result=void)  # A function's last node, whose operands are its results.

# Other actions. The operands of an op that has a message are the fields of that message.
REPORT = Op("report", Effect.ACTION, result=void, attribute=(Message,))  # Records a failure, but does not jump.
QUIT = Op("quit", Effect.ACTION, 0, result=void)  # Ends a serial task, and the tasks that have called it.
RANDOM = Op("random", Effect.ACTION, 0, result=u64)  # Gives 64 random bits.
CLOCK = Op("clock", Effect.ACTION, 0, (void,), i64)  # Gives a monotonic time, in ticks of an unspecified length.
PRINT = Op("print", Effect.ACTION, result=void, attribute=(Message,))  # Writes its message to standard output.
# Records its message, and ends the iteration. The launch raises the first message that was recorded.
FAIL = Op("fail", Effect.ACTION, result=void, attribute=(Message,))
# Records a loop's variables under their names in the source. A failure in the rest of the region shows their values.
NOTE = Op("note", Effect.ACTION, result=void, attribute=(Message,))

# Cooperation between threads. A block is `block_dim` consecutive iterations, and a subgroup is `Target.subgroup_size`
# consecutive threads of a block.
THREAD = Op("thread", Effect.POSITION, 0, (void,), i32)  # The thread's number in its block. Only passes emit it.
LANE = Op("lane", Effect.POSITION, 0, (void,), i32)  # The thread's position in its subgroup.
SHUFFLE = Op("shuffle", Effect.SYNC, 2, NUMBERS)  # (lane, value): gives the value that the thread in that lane has.
# (condition): gives a bit for each lane that reaches the op together with this one, and whose condition holds.
BALLOT = Op("ballot", Effect.SYNC, 1, (u1,), u64)
# (value): combines the values of all lanes by the op in `attr`. Every lane must take part, and only lane 0 is sure to
# get the result.
LANE_REDUCE = Op("lane_reduce", Effect.SYNC, 1, NUMBERS, attribute=(Op,))
# A barrier waits for the other threads of the subgroup or the block. A block barrier that has a message is checked: it
# fails with that message if only some threads reach it.
SUBGROUP_BARRIER = Op("subgroup_barrier", Effect.SYNC, 0, (void,), void)
BLOCK_BARRIER = Op("block_barrier", Effect.SYNC, 0, (void,), void, attribute=(NoneType, Message))
# A fence orders this thread's accesses before it and after it, as the block or the whole device sees them.
BLOCK_FENCE = Op("block_fence", Effect.SYNC, 0, (void,), void)
GRID_FENCE = Op("grid_fence", Effect.SYNC, 0, (void,), void)

LOOPS = (LOOP, FOR)
ACCESSES = (Effect.READ, Effect.WRITE, Effect.UPDATE)
