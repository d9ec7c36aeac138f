"""The ops that all targets share, each with its type rule, its effect and its reference semantics on NumPy scalars."""

import enum
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from types import NoneType
from typing import Any

import numpy as np

from quadrants_codegen.ir.attributes import Buffer, Call, Label, LoopPlan, Message, ParallelOptions, Word
from quadrants_codegen.ir.enums import quick
from quadrants_codegen.ir.types import ALL, BITS, FLOATS, INTEGERS, NUMBERS, Type, i32, i64, u1, u64, unsigned, void


@quick
class Effect(enum.Enum):
    LEAF = "has one value for the whole launch, and stands in no region"
    PURE = "depends on its operands alone, and may be speculated"
    POSITION = "tells a lane where it is"
    READ = "reads the buffer in `attr`"
    WRITE = "writes the buffer in `attr`"
    UPDATE = "reads and writes the buffer in `attr`"
    SYNC = "orders memory or involves other lanes"
    ACTION = "does something that must happen where it stands"
    REGION = "holds regions"
    EXIT = "ends its region"


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """An op that has `types` needs a target's rule or a decomposition. Every emitter knows the others."""

    name: str
    effect: Effect
    arity: int | None = None  # The number of operands, without the indices of an access. None allows any.
    types: tuple[Type, ...] = ()  # What the last operand may be. For an access, it is what the buffer may hold.
    result: Type | None = None  # None if it follows from the operands or the attribute, or if the node chooses it.
    evaluate: Callable[..., Any] | None = None
    combines: "Op | None" = None  # For an atomic, the op that gives the new value.
    attribute: tuple[type, ...] = (NoneType,)  # The classes that `Node.attr` may have.
    regions: int = 0
    fits: Callable[[Any], bool] | None = None  # Whether a node's types are right, for an op with a rule of its own.

    def __post_init__(self) -> None:
        assert BY_NAME.setdefault(self.name, self) is self, f"two ops are called {self.name}"

    def __repr__(self) -> str:
        return self.name


BY_NAME: dict[str, Op] = {}  # A target's own ops are here too, once its modules have been imported.


def pure(
    name: str, arity: int, types: tuple[Type, ...], evaluate: Callable[..., Any], result: Type | None = None
) -> Op:
    return Op(name, Effect.PURE, arity, types, result, evaluate, attribute=(NoneType, bool))


def access(name: str, effect: Effect, arity: int, types: tuple[Type, ...] = (), **details: Any) -> Op:
    return Op(name, effect, arity, types, attribute=(Buffer,), **details)


def _truncated_quotient(a: Any, b: Any) -> Any:
    return a // b + type(a)(a % b != 0 and (a < 0) != (b < 0))


def _round_half_away(x: Any) -> Any:
    whole = np.trunc(x)
    return whole + np.copysign(type(x)(abs(x - whole) >= 0.5), x)


def _in_f64(function: Callable[..., Any]) -> Callable[..., Any]:
    """Rounding once from f64 makes a better reference than NumPy's own f32 routines."""
    return lambda *args: type(args[0])(function(*map(np.float64, args)))


def _bits_of(x: Any) -> int:
    return int(x.view(unsigned(8 * x.itemsize).dtype))


def _number_over_nan(choose: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: b if a != a else a if b != b else choose(a, b)


CONST = Op("const", Effect.LEAF, 0, attribute=(np.generic,))
ARGUMENT = Op("argument", Effect.LEAF, 0, attribute=(Word,))

# Arithmetic. Integers wrap. On a float op, a true `attr` allows fusing, reassociating and approximating.
ADD = pure("add", 2, NUMBERS, operator.add)
SUB = pure("sub", 2, NUMBERS, operator.sub)
MUL = pure("mul", 2, NUMBERS, operator.mul)
DIV = pure("div", 2, FLOATS, operator.truediv)
NEG = pure("neg", 1, NUMBERS, operator.neg)
ABS = pure("abs", 1, NUMBERS, abs)
MIN = pure("min", 2, NUMBERS, _number_over_nan(min))
MAX = pure("max", 2, NUMBERS, _number_over_nan(max))
MUL_ADD = pure("mul_add", 3, FLOATS, _in_f64(lambda a, b, c: a * b + c))  # Fused or not, as the target likes.

# Integer division gives 0 for a zero divisor, and wraps for the lowest value over -1.
FLOOR_DIV = pure("floor_div", 2, INTEGERS, operator.floordiv)
FLOOR_MOD = pure("floor_mod", 2, INTEGERS, operator.mod)
TRUNC_DIV = pure("trunc_div", 2, INTEGERS, _truncated_quotient)
TRUNC_MOD = pure("trunc_mod", 2, INTEGERS, np.fmod)
QUOTIENT = pure("quotient", 2, INTEGERS, _truncated_quotient)  # The machine's division: never given 0 or -1.

AND = pure("and", 2, BITS, operator.and_)
OR = pure("or", 2, BITS, operator.or_)
XOR = pure("xor", 2, BITS, operator.xor)
NOT = pure("not", 1, BITS, operator.invert)
POPCNT = pure("popcnt", 1, INTEGERS, lambda x: np.int32(_bits_of(x).bit_count()), i32)
CLZ = pure("clz", 1, INTEGERS, lambda x: np.int32(8 * x.itemsize - _bits_of(x).bit_length()), i32)

# A right shift is arithmetic on signed types. A count outside [0, width) shifts every bit out.
SHL = pure("shl", 2, INTEGERS, operator.lshift)
SHR = pure("shr", 2, INTEGERS, operator.rshift)
RAW_SHL = pure("raw_shl", 2, INTEGERS, operator.lshift)  # The machine's shifts: never given such a count.
RAW_SHR = pure("raw_shr", 2, INTEGERS, operator.rshift)

EQ = pure("eq", 2, ALL, operator.eq, u1)
NE = pure("ne", 2, ALL, operator.ne, u1)
LT = pure("lt", 2, NUMBERS, operator.lt, u1)
LE = pure("le", 2, NUMBERS, operator.le, u1)
SELECT = pure("select", 3, ALL, lambda condition, a, b: a if condition else b)

# These two are given their result type. A cast to u1 is `!= 0`; a float out of an integer's range gives any value.
CAST = pure("cast", 1, ALL, lambda x, type: x.astype(type.dtype))
BITCAST = pure("bitcast", 1, NUMBERS, lambda x, type: x.view(type.dtype))
CONVERSIONS = (CAST, BITCAST)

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
POW = pure("pow", 2, FLOATS, _in_f64(np.float_power))  # `np.power` takes 0.5 for `sqrt`, which differs for -0.0.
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

# Memory. `attr` is the Buffer. The operands are its indices, then `arity` values. Once layouts are lowered, a buffer
# of rank 0 still has no index, and any other has one: an offset in elements.
LOAD = access("load", Effect.READ, 0)
STORE = access("store", Effect.WRITE, 1, result=void)
VOLATILE_LOAD = access("volatile_load", Effect.READ, 0, NUMBERS)


def _atomic(name: str, combines: Op) -> Op:
    types = tuple(type for type in combines.types if type is not u1)
    return access(f"atomic_{name}", Effect.UPDATE, 1, types, evaluate=combines.evaluate, combines=combines)


# An atomic returns the old value; `evaluate` gives the new one. It is relaxed, at device scope.
ATOMIC_ADD = _atomic("add", ADD)
ATOMIC_SUB = _atomic("sub", SUB)
ATOMIC_MUL = _atomic("mul", MUL)
ATOMIC_MIN = _atomic("min", MIN)
ATOMIC_MAX = _atomic("max", MAX)
ATOMIC_AND = _atomic("and", AND)
ATOMIC_OR = _atomic("or", OR)
ATOMIC_XOR = _atomic("xor", XOR)
ATOMIC_EXCHANGE = access("atomic_exchange", Effect.UPDATE, 1, NUMBERS, evaluate=lambda old, new: new)
ATOMIC_CAS = access(
    "atomic_cas",
    Effect.UPDATE,
    2,
    NUMBERS,
    evaluate=lambda old, expected, new: new if old.tobytes() == expected.tobytes() else old,
)
ATOMIC_OF = {
    op.combines: op
    for op in (ATOMIC_ADD, ATOMIC_SUB, ATOMIC_MUL, ATOMIC_MIN, ATOMIC_MAX, ATOMIC_AND, ATOMIC_OR, ATOMIC_XOR)
}
ATOMICS = (*ATOMIC_OF.values(), ATOMIC_EXCHANGE, ATOMIC_CAS)

# Control. `break` and `continue` belong to the innermost `loop` or `for`, and never cross a `labelled`.
IF = Op("if", Effect.REGION, 1, result=void, regions=2)
LOOP = Op("loop", Effect.REGION, 0, result=void, regions=1)  # Repeats until an exit.
LABELLED = Op("labelled", Effect.REGION, 0, result=void, attribute=(Label,), regions=1)
BREAK = Op("break", Effect.EXIT, 0, result=void)
CONTINUE = Op("continue", Effect.EXIT, 0, result=void)
LEAVE = Op("leave", Effect.EXIT, 0, result=void, attribute=(Label,))  # Goes on after the block with that label.

# (begin, end): counts over [begin, end). Inside its region, the node stands for the index.
FOR = Op("for", Effect.REGION, 2, attribute=(NoneType, LoopPlan), regions=1)

# Its operands are a (begin, end) pair for each axis. In its region, `continue` ends one iteration.
PARALLEL = Op("parallel", Effect.REGION, result=void, attribute=(ParallelOptions, LoopPlan), regions=1)
INDEX = Op("index", Effect.POSITION, 0, attribute=(int,))  # The index along that axis of the parallel loop.
ITERATION = Op("iteration", Effect.POSITION, 0, result=i64)  # From 0, in row-major order over the axes.

# Functions. The values of a `call` are taken by `result` nodes, and those of a function are given by its last node.
CALL = Op("call", Effect.ACTION, result=void, attribute=(Call,))
RESULT = Op("result", Effect.POSITION, 1, attribute=(int,))  # (call): the result with that number.
PARAMETER = Op("parameter", Effect.POSITION, 0, attribute=(int,))  # The function's parameter with that number.
RETURN = Op("return", Effect.ACTION, result=void)

REPORT = Op("report", Effect.ACTION, result=void, attribute=(Message,))  # As `fail`, but the lane goes on.
QUIT = Op("quit", Effect.ACTION, 0, result=void)  # Ends a serial task, and those that have called it.
RANDOM = Op("random", Effect.ACTION, 0, result=u64)
CLOCK = Op("clock", Effect.ACTION, 0, (void,), i64)  # Ticks of an unspecified length, which never run backwards.
PRINT = Op("print", Effect.ACTION, result=void, attribute=(Message,))  # The operands are the message's fields.
FAIL = Op("fail", Effect.ACTION, result=void, attribute=(Message,))  # Ends the iteration. The launch raises the first.
# A loop's variables, as the program names them. They hold to the end of the region, and a failure there shows them.
NOTE = Op("note", Effect.ACTION, result=void, attribute=(Message,))

# Lanes. A block is `block_dim` consecutive iterations, and a subgroup is `Target.subgroup_size` of them.
THREAD = Op("thread", Effect.POSITION, 0, (void,), i32)  # The lane's number in its block. Only passes emit it.
LANE = Op("lane", Effect.POSITION, 0, (void,), i32)  # The lane's number in its subgroup.
SHUFFLE = Op("shuffle", Effect.SYNC, 2, NUMBERS)  # (lane, value): that lane's value
BALLOT = Op("ballot", Effect.SYNC, 1, (u1,), u64)  # Over the lanes that reach it together.
LANE_REDUCE = Op("lane_reduce", Effect.SYNC, 1, NUMBERS, attribute=(Op,))  # All lanes take part; lane 0 gets it.
SUBGROUP_BARRIER = Op("subgroup_barrier", Effect.SYNC, 0, (void,), void)
BLOCK_BARRIER = Op("block_barrier", Effect.SYNC, 0, (void,), void, attribute=(NoneType, Message))  # If it is checked.
BLOCK_FENCE = Op("block_fence", Effect.SYNC, 0, (void,), void)
GRID_FENCE = Op("grid_fence", Effect.SYNC, 0, (void,), void)

LOOPS = (LOOP, FOR)
ACCESSES = (Effect.READ, Effect.WRITE, Effect.UPDATE)
