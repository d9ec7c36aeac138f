"""The rules that every LLVM target shares: how each op on each type becomes instructions.

Most rules are templates of one instruction, such as "fadd {fast}{t} {0}, {1}", which serve for scalars and for vectors
alike. Any other rule is a function of the emitter, the node and its operands. A template may use these fields:

    {0}, {1}, {2}   the operands
    {t}, {r}        the type of the last operand, and the type of the result
    {condition}     the type of the first operand
    {ones}          a constant with all bits set, for `not`
    {fast}, {wrap}  the fast-math flags and the no-wrap flag, if the node allows them
"""

from collections.abc import Iterable

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Space
from quadrants_codegen.ir.nodes import Node
from quadrants_codegen.ir.ops import Op
from quadrants_codegen.ir.types import ALL, BITS, FLOATS, INTEGERS, NUMBERS, Type, f16, f32, f64, i32, u1
from quadrants_codegen.llvm.emitter import LlvmEmitter, llvm_type, suffix
from quadrants_codegen.target import Key, Rule

SIGNED = tuple(type for type in INTEGERS if type.is_signed)
UNSIGNED = tuple(type for type in INTEGERS if not type.is_signed)
WIDE_FLOATS = (f32, f64)


def rules_for(
    op: Op, types: Iterable[Type], rule: Rule | str, spaces: Iterable[Space | None] = (None,)
) -> dict[Key, Rule]:
    """Returns the entries of a rule table that give an op the same rule on each type, and in each space."""
    if isinstance(rule, str):
        rule = Rule(rule.partition(" {")[0], rule)  # A template is named by the text before its first field.
    return {(op, type, space): rule for type in types for space in spaces}


def intrinsic(name: str, *extra: str, flags: str = "") -> Rule:
    """Returns a rule that calls the overloaded intrinsic `llvm.<name>` on the operands, followed by `extra`."""

    def emit(e: LlvmEmitter, node: Node, args: list[str]) -> str:
        type = llvm_type(node.args[0].type)
        function = f"llvm.{name}.{suffix(node.args[0].type)}"
        result = e.call(type, function, *(f"{type} {arg}" for arg in args), *extra, flags=flags)
        # LLVM's bit counts have their operand's type, but the IR's are always i32.
        return result if node.type is node.args[0].type else _resize(e, result, node.args[0].type, node.type, "zext")

    return Rule(f"llvm.{name}", emit)


def _resize(e: LlvmEmitter, value: str, source: Type, result: Type, extend: str) -> str:
    """Converts an integer to another width. `extend` is the instruction that widens it: "zext" or "sext"."""
    if source.bits == result.bits:
        return value
    return e.assign(
        f"{extend if source.bits < result.bits else 'trunc'} {llvm_type(source)} {value} to {llvm_type(result)}"
    )


def _cast(e: LlvmEmitter, node: Node, args: list[str]) -> str:
    source, result = node.args[0].type, node.type
    operand = f"{llvm_type(source)} {args[0]}"
    if result.element is u1:
        return e.assign(f"{'fcmp une' if source.is_float else 'icmp ne'} {operand}, zeroinitializer")
    if not source.is_float and not result.is_float:
        return _resize(e, args[0], source, result, "sext" if source.is_signed else "zext")
    if source.is_float and result.is_float:
        return e.assign(f"{'fpext' if source.bits < result.bits else 'fptrunc'} {operand} to {llvm_type(result)}")
    if result.is_float:
        return e.assign(f"{'sitofp' if source.is_signed else 'uitofp'} {operand} to {llvm_type(result)}")
    # For a float that is out of range, LLVM gives poison. `freeze` turns that into an unspecified value. A narrow
    # integer is reached by way of i32.
    whole = i32.shaped_as(result) if result.bits < 32 else result
    converted = e.assign(f"{'fptosi' if whole.is_signed else 'fptoui'} {operand} to {llvm_type(whole)}")
    return _resize(e, e.assign(f"freeze {llvm_type(whole)} {converted}"), whole, result, "zext")


def atomic_rmw(operation: str, instruction: str | None = None) -> Rule:
    """Returns a rule that emits an `atomicrmw`. `instruction` overrides its name in the support matrix."""

    def emit(e: LlvmEmitter, node: Node, args: list[str]) -> str:
        operands = f"{e.pointer(node, args)}, {llvm_type(node.type)} {args[-1]}"
        return e.assign(f"atomicrmw {operation} {operands} {e.ordering(node.attr)}, align {node.type.size}")

    return Rule(instruction or f"atomicrmw {operation}", emit)


def compare_exchange(e: LlvmEmitter, node: Node, args: list[str]) -> str:
    """Emits a `cmpxchg`. That takes no floats, so the values are cast to integers and back."""
    type, bits = llvm_type(node.type), f"i{node.type.bits}"
    operands = ", ".join(f"{bits} {e.assign(f'bitcast {type} {value} to {bits}')}" for value in args[-2:])
    ordering = f"{e.ordering(node.attr)} monotonic, align {node.type.size}"
    pair = e.assign(f"cmpxchg {e.pointer(node, args)}, {operands} {ordering}")
    return e.assign(f"bitcast {bits} {e.assign(f'extractvalue {{{bits}, i1}} {pair}, 0')} to {type}")


def volatile_load(e: LlvmEmitter, node: Node, args: list[str]) -> str:
    operands = f"{llvm_type(node.type)}, {e.pointer(node, args)}"
    return e.assign(f"load atomic volatile {operands} {e.ordering(node.attr)}, align {node.type.size}")


INTEGER_ATOMICS = [
    (ops.ATOMIC_ADD, INTEGERS, "add"),
    (ops.ATOMIC_SUB, INTEGERS, "sub"),
    (ops.ATOMIC_MIN, SIGNED, "min"),
    (ops.ATOMIC_MIN, UNSIGNED, "umin"),
    (ops.ATOMIC_MAX, SIGNED, "max"),
    (ops.ATOMIC_MAX, UNSIGNED, "umax"),
    (ops.ATOMIC_AND, INTEGERS, "and"),
    (ops.ATOMIC_OR, INTEGERS, "or"),
    (ops.ATOMIC_XOR, INTEGERS, "xor"),
    (ops.ATOMIC_EXCHANGE, INTEGERS, "xchg"),
]

_ARITHMETIC: list[tuple[Op, Iterable[Type], Rule | str]] = [
    (ops.ADD, INTEGERS, "add {wrap}{t} {0}, {1}"),
    (ops.SUB, INTEGERS, "sub {wrap}{t} {0}, {1}"),
    (ops.MUL, INTEGERS, "mul {wrap}{t} {0}, {1}"),
    (ops.NEG, INTEGERS, "sub {t} zeroinitializer, {0}"),
    (ops.QUOTIENT, SIGNED, "sdiv {t} {0}, {1}"),
    (ops.QUOTIENT, UNSIGNED, "udiv {t} {0}, {1}"),
    (ops.ABS, SIGNED, intrinsic("abs", "i1 false")),
    (ops.MIN, SIGNED, intrinsic("smin")),
    (ops.MIN, UNSIGNED, intrinsic("umin")),
    (ops.MAX, SIGNED, intrinsic("smax")),
    (ops.MAX, UNSIGNED, intrinsic("umax")),
    (ops.AND, BITS, "and {t} {0}, {1}"),
    (ops.OR, BITS, "or {t} {0}, {1}"),
    (ops.XOR, BITS, "xor {t} {0}, {1}"),
    (ops.NOT, BITS, "xor {t} {0}, {ones}"),
    (ops.RAW_SHL, INTEGERS, "shl {t} {0}, {1}"),
    (ops.RAW_SHR, SIGNED, "ashr {t} {0}, {1}"),
    (ops.RAW_SHR, UNSIGNED, "lshr {t} {0}, {1}"),
    (ops.POPCNT, INTEGERS, intrinsic("ctpop")),
    (ops.CLZ, INTEGERS, intrinsic("ctlz", "i1 false")),
    (ops.EQ, BITS, "icmp eq {t} {0}, {1}"),
    (ops.NE, BITS, "icmp ne {t} {0}, {1}"),
    (ops.LT, SIGNED, "icmp slt {t} {0}, {1}"),
    (ops.LT, UNSIGNED, "icmp ult {t} {0}, {1}"),
    (ops.LE, SIGNED, "icmp sle {t} {0}, {1}"),
    (ops.LE, UNSIGNED, "icmp ule {t} {0}, {1}"),
    (ops.SELECT, ALL, "select {condition} {0}, {t} {1}, {t} {2}"),
    (ops.ADD, FLOATS, "fadd {fast}{t} {0}, {1}"),
    (ops.SUB, FLOATS, "fsub {fast}{t} {0}, {1}"),
    (ops.MUL, FLOATS, "fmul {fast}{t} {0}, {1}"),
    (ops.DIV, WIDE_FLOATS, "fdiv {fast}{t} {0}, {1}"),
    (ops.NEG, FLOATS, "fneg {t} {0}"),
    (ops.EQ, FLOATS, "fcmp oeq {t} {0}, {1}"),
    (ops.NE, FLOATS, "fcmp une {t} {0}, {1}"),
    (ops.LT, FLOATS, "fcmp olt {t} {0}, {1}"),
    (ops.LE, FLOATS, "fcmp ole {t} {0}, {1}"),
    (ops.ABS, FLOATS, intrinsic("fabs")),
    (ops.MIN, WIDE_FLOATS, intrinsic("minnum")),
    (ops.MAX, WIDE_FLOATS, intrinsic("maxnum")),
    (ops.MUL_ADD, WIDE_FLOATS, intrinsic("fmuladd")),
    (ops.FLOOR, WIDE_FLOATS, intrinsic("floor")),
    (ops.CEIL, WIDE_FLOATS, intrinsic("ceil")),
    (ops.TRUNC, WIDE_FLOATS, intrinsic("trunc")),
    (ops.SQRT, WIDE_FLOATS, intrinsic("sqrt")),
]

ARITHMETIC: dict[Key, Rule] = {key: rule for row in _ARITHMETIC for key, rule in rules_for(*row).items()}
# An f16 converts only to and from f32, since its other conversions are library calls on most processors.
ARITHMETIC |= {(ops.CAST, a, b): Rule("cast", _cast) for a in ALL for b in ALL if f16 not in (a, b) or f32 in (a, b)}
ARITHMETIC |= {(ops.BITCAST, a, b): Rule("bitcast", "bitcast {t} {0} to {r}") for a in NUMBERS for b in NUMBERS}
