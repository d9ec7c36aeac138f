"""The rules of the SPIR-V target: the instruction for each op, and the feature of a Vulkan device that it needs.

Vulkan's own exp, log, sin and the like are not used. They lack f64, and near zero they bound only the absolute error.
"""

from collections.abc import Callable, Iterable

from quadrants_codegen.gpu.grid import BLOCK_COUNT, BLOCK_INDEX
from quadrants_codegen.gpu.shuffles import SHUFFLE_IN_WORDS
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Space
from quadrants_codegen.ir.nodes import Node
from quadrants_codegen.ir.ops import Op
from quadrants_codegen.ir.types import (
    ALL,
    FLOATS,
    INTEGERS,
    NUMBERS,
    Type,
    f16,
    f32,
    f64,
    i8,
    i16,
    i32,
    i64,
    u1,
    u8,
    u16,
    u32,
    u64,
    void,
)
from quadrants_codegen.spirv.division import CORRECTED_DIVISION, ROUGH_DIV
from quadrants_codegen.spirv.emitter import SpirvEmitter
from quadrants_codegen.spirv.words import WORD_ATOMICS
from quadrants_codegen.target import Key, Rule

SIGNED, UNSIGNED, WIDE_FLOATS = (i8, i16, i32, i64), (u8, u16, u32, u64), (f32, f64)

# The device feature that arithmetic on each type needs, and the one that each width needs in global memory.
TYPE_FEATURES = {
    **dict.fromkeys((i8, u8), "shaderInt8"),
    **dict.fromkeys((i16, u16), "shaderInt16"),
    f16: "shaderFloat16",
    f64: "shaderFloat64",
}
STORAGE_FEATURES = {8: "storageBuffer8BitAccess", 16: "storageBuffer16BitAccess"}


def core(opcode: str) -> Rule:
    """Returns a rule that emits one core instruction."""
    return Rule(opcode, lambda e, node, args: e.assign(opcode, node.type, *args))


def glsl(name: str) -> Rule:
    """Returns a rule that emits one instruction of the extended set GLSL.std.450."""
    return Rule(name, lambda e, node, args: e.assign("OpExtInst", node.type, "%glsl", name, *args))


def _signed_comparison(relation: str) -> Rule:
    return Rule(f"OpS{relation}", lambda e, node, args: e.compare(relation, node.args[0].type, *args))


def _clz(e: SpirvEmitter, node: Node, args: list[str]) -> str:
    highest = e.assign("OpExtInst", i32, "%glsl", "FindUMsb", *args)  # -1 for zero.
    return e.assign("OpISub", i32, e.constant(i32, 31), highest)


# ---------------------------------------------------------------- conversions


def _cast_rule(source: Type, result: Type) -> Rule:
    """Returns the rule for a cast. SPIR-V cannot convert a bool, so a u1 needs a comparison or a select."""
    if result is u1:
        test = "OpFUnordNotEqual" if source.is_float else "OpINotEqual"
        return Rule(test, lambda e, node, args: e.assign(test, u1, *args, e.constant(source, source.convert(0))))
    if source is u1:
        choices = result.convert(1), result.convert(0)
        return Rule(
            "OpSelect",
            lambda e, node, args: e.assign("OpSelect", result, *args, *(e.constant(result, x) for x in choices)),
        )
    if result.is_float:
        return core("OpFConvert" if source.is_float else "OpConvertSToF" if source.is_signed else "OpConvertUToF")
    if source.is_float:
        whole = i32 if result.bits < 32 else result
        opcode = "OpConvertFToS" if whole.is_signed else "OpConvertFToU"
        return Rule(opcode, lambda e, node, args: e.convert(e.assign(opcode, whole, *args), whole, result))
    resize = "OpBitcast" if source.bits == result.bits else "OpSConvert" if source.is_signed else "OpUConvert"
    return Rule(resize, lambda e, node, args: e.convert(args[0], source, result))


# ---------------------------------------------------------------- atomics


def _atomic_rule(opcode: str, needs: str = "", capability: str | None = None, extension: str | None = None) -> Rule:
    """Returns a rule that emits a relaxed atomic. `needs` is the device feature that it needs, if any."""

    def emit(e: SpirvEmitter, node: Node, args: list[str]) -> str:
        e.shader.require(capability, extension)
        scope = e.shader.named("Workgroup" if node.attr.space is Space.SHARED else "Device")
        values = args[len(node.indices) :][::-1]  # A compare-exchange takes the new value first, and two semantics.
        semantics = [e.shader.named("Relaxed")] * len(values)
        return e.assign(opcode, node.type, e.pointer(node, args), scope, *semantics, *values, name=node.attr.name)

    return Rule(opcode, emit, needs)


_INTEGER_ATOMICS = {
    ops.ATOMIC_ADD: "OpAtomicIAdd",
    ops.ATOMIC_SUB: "OpAtomicISub",
    ops.ATOMIC_MIN: "OpAtomic{sign}Min",
    ops.ATOMIC_MAX: "OpAtomic{sign}Max",
    ops.ATOMIC_AND: "OpAtomicAnd",
    ops.ATOMIC_OR: "OpAtomicOr",
    ops.ATOMIC_XOR: "OpAtomicXor",
    ops.ATOMIC_EXCHANGE: "OpAtomicExchange",
    ops.ATOMIC_CAS: "OpAtomicCompareExchange",
}
# For each op: its opcode, the end of its feature's name, and the end of its extension's name.
_FLOAT_ATOMICS = {
    ops.ATOMIC_ADD: ("OpAtomicFAddEXT", "Add", "add"),
    ops.ATOMIC_MIN: ("OpAtomicFMinEXT", "MinMax", "min_max"),
    ops.ATOMIC_MAX: ("OpAtomicFMaxEXT", "MinMax", "min_max"),
}


def _atomic_rules(space: Space, memory: str) -> Iterable[tuple[Key, Rule]]:
    """Yields the rules for the atomics in one space. `memory` is what Vulkan's features call that space."""
    for op, opcode in _INTEGER_ATOMICS.items():
        for type in (i32, u32, i64, u64):
            wide = (f"shader{memory}Int64Atomics", "Int64Atomics") if type.bits == 64 else ()
            yield (op, type, space), _atomic_rule(opcode.format(sign="S" if type.is_signed else "U"), *wide)
    for op, (opcode, kind, extension) in _FLOAT_ATOMICS.items():
        for type in WIDE_FLOATS:
            feature, capability = f"shader{memory}Float{type.bits}Atomic{kind}", f"AtomicFloat{type.bits}{kind}EXT"
            yield (
                (op, type, space),
                _atomic_rule(opcode, feature, capability, f"SPV_EXT_shader_atomic_float_{extension}"),
            )
    for type in NUMBERS:
        yield (ops.VOLATILE_LOAD, type, space), Rule("Volatile", SpirvEmitter.emit_load)


# ---------------------------------------------------------------- threads and subgroups


def _barrier(opcode: str, *scopes: str) -> Rule:
    """Returns a rule that emits a barrier or a fence. A barrier has two scopes: of execution, and of memory."""

    def emit(e: SpirvEmitter, node: Node, args: list[str]) -> None:
        if "Subgroup" in scopes:  # This capability is what makes the device pin the subgroup size.
            e.shader.require("GroupNonUniform")
        e.do(opcode, *map(e.shader.named, (*scopes, "AcquireRelease")))

    return Rule(f"{opcode} %{scopes[0]}", emit)


def _position(name: str, read: Callable[[SpirvEmitter], str] | None = None) -> Rule:
    """Returns a rule that reads the built-in vector `name`, or that calls `read` if it is given."""
    return Rule(name, lambda e, node, args: e.convert(read(e) if read else e.builtin(name, is_vector=True), u32, i32))


def _lane(e: SpirvEmitter) -> str:
    e.shader.require("GroupNonUniform")
    return e.builtin("SubgroupLocalInvocationId")


def _thread(e: SpirvEmitter) -> str:
    """Emits the thread's number in its block.

    Vulkan does not promise that a subgroup consists of consecutive invocations. A task that uses subgroups therefore
    computes the number from its subgroup and its lane, if the device guarantees full subgroups.
    """
    uses_subgroups = e.used_ops & {ops.LANE, ops.SHUFFLE, ops.BALLOT, ops.SUBGROUP_BARRIER}
    if not uses_subgroups or "computeFullSubgroups" not in e.target.features or e.block_dim % e.target.subgroup_size:
        return e.builtin("LocalInvocationIndex")
    first = e.assign("OpIMul", u32, e.builtin("SubgroupId"), e.constant(u32, e.target.subgroup_size))
    return e.assign("OpIAdd", u32, first, _lane(e), name="thread")


def _subgroup(e: SpirvEmitter, capability: str) -> str:
    """Declares the capabilities of a subgroup op, and returns the id of its scope."""
    e.shader.require("GroupNonUniform")
    e.shader.require(f"GroupNonUniform{capability}")
    return e.shader.named("Subgroup")


def _shuffle(e: SpirvEmitter, node: Node, args: list[str]) -> str:
    lane = e.convert(args[0], node.args[0].type, u32)
    lane = e.assign("OpBitwiseAnd", u32, lane, e.constant(u32, e.target.subgroup_size - 1))
    return e.assign("OpGroupNonUniformShuffle", node.type, _subgroup(e, "Shuffle"), args[1], lane)


def _ballot(e: SpirvEmitter, node: Node, args: list[str]) -> str:
    """Emits a ballot. SPIR-V gives 128 bits of votes, of which the IR's u64 takes the first two words."""
    votes = e.assign("OpGroupNonUniformBallot", e.shader.vector(4), _subgroup(e, "Ballot"), *args)
    halves = [e.assign("OpCompositeExtract", u32, votes, index) for index in "01"]
    return e.assign("OpBitcast", u64, e.assign("OpCompositeConstruct", e.shader.vector(2), *halves))


def _clock(e: SpirvEmitter, node: Node, args: list[str]) -> str:
    """Emits a reading of the clock, after a memory barrier.

    To Mesa a reading has no effect, so without the barrier it would drop a loop that only waits for the clock.
    """
    e.do("OpMemoryBarrier", *map(e.shader.named, ("Workgroup", "AcquireRelease")))
    e.shader.require("ShaderClockKHR", "SPV_KHR_shader_clock")
    return e.convert(e.assign("OpReadClockKHR", u64, e.shader.named("Subgroup")), u64, node.type)


# ---------------------------------------------------------------- the table

_ROWS: list[tuple[Op, Iterable[Type], Rule]] = [
    (ops.ADD, INTEGERS, core("OpIAdd")),
    (ops.SUB, INTEGERS, core("OpISub")),
    (ops.MUL, INTEGERS, core("OpIMul")),
    (ops.NEG, INTEGERS, core("OpSNegate")),
    (ops.QUOTIENT, SIGNED, core("OpSDiv")),
    (ops.QUOTIENT, UNSIGNED, core("OpUDiv")),
    (ops.ABS, SIGNED, glsl("SAbs")),
    (ops.MIN, SIGNED, glsl("SMin")),
    (ops.MIN, UNSIGNED, glsl("UMin")),
    (ops.MAX, SIGNED, glsl("SMax")),
    (ops.MAX, UNSIGNED, glsl("UMax")),
    (ops.AND, INTEGERS, core("OpBitwiseAnd")),
    (ops.OR, INTEGERS, core("OpBitwiseOr")),
    (ops.XOR, INTEGERS, core("OpBitwiseXor")),
    (ops.NOT, INTEGERS, core("OpNot")),
    (ops.RAW_SHL, INTEGERS, core("OpShiftLeftLogical")),
    (ops.RAW_SHR, SIGNED, core("OpShiftRightArithmetic")),
    (ops.RAW_SHR, UNSIGNED, core("OpShiftRightLogical")),
    (ops.POPCNT, (i32, u32), core("OpBitCount")),
    (ops.CLZ, (i32, u32), Rule("FindUMsb", _clz)),
    (ops.EQ, INTEGERS, core("OpIEqual")),
    (ops.NE, INTEGERS, core("OpINotEqual")),
    (ops.LT, SIGNED, _signed_comparison("LessThan")),
    (ops.LT, UNSIGNED, core("OpULessThan")),
    (ops.LE, SIGNED, _signed_comparison("LessThanEqual")),
    (ops.LE, UNSIGNED, core("OpULessThanEqual")),
    (ops.AND, [u1], core("OpLogicalAnd")),
    (ops.OR, [u1], core("OpLogicalOr")),
    (ops.XOR, [u1], core("OpLogicalNotEqual")),
    (ops.NOT, [u1], core("OpLogicalNot")),
    (ops.EQ, [u1], core("OpLogicalEqual")),
    (ops.NE, [u1], core("OpLogicalNotEqual")),
    (ops.SELECT, ALL, core("OpSelect")),
    (ops.ADD, FLOATS, core("OpFAdd")),
    (ops.SUB, FLOATS, core("OpFSub")),
    (ops.MUL, FLOATS, core("OpFMul")),
    (ROUGH_DIV, WIDE_FLOATS, core("OpFDiv")),
    (ops.NEG, FLOATS, core("OpFNegate")),
    (ops.EQ, FLOATS, core("OpFOrdEqual")),
    (ops.NE, FLOATS, core("OpFUnordNotEqual")),
    (ops.LT, FLOATS, core("OpFOrdLessThan")),
    (ops.LE, FLOATS, core("OpFOrdLessThanEqual")),
    (ops.ABS, FLOATS, glsl("FAbs")),
    (ops.MIN, WIDE_FLOATS, glsl("NMin")),
    (ops.MAX, WIDE_FLOATS, glsl("NMax")),
    (ops.MUL_ADD, WIDE_FLOATS, glsl("Fma")),
    (ops.FLOOR, WIDE_FLOATS, glsl("Floor")),
    (ops.CEIL, WIDE_FLOATS, glsl("Ceil")),
    (ops.TRUNC, [f32], glsl("Trunc")),  # For f64, lavapipe leaves everything above 2**24 as it is.
    (ops.SQRT, WIDE_FLOATS, glsl("Sqrt")),
    (ops.RSQRT, [f32], glsl("InverseSqrt")),
    (ops.THREAD, [void], _position("LocalInvocationIndex", _thread)),
    (BLOCK_INDEX, [void], _position("WorkgroupId")),
    (BLOCK_COUNT, [void], _position("NumWorkgroups")),
    (ops.LANE, [void], _position("SubgroupLocalInvocationId", _lane)),
    (ops.SHUFFLE, (i32, u32, f32), Rule("OpGroupNonUniformShuffle", _shuffle)),
    (ops.BALLOT, [u1], Rule("OpGroupNonUniformBallot", _ballot)),
    (ops.SUBGROUP_BARRIER, [void], _barrier("OpControlBarrier", "Subgroup", "Subgroup")),
    (ops.BLOCK_BARRIER, [void], _barrier("OpControlBarrier", "Workgroup", "Workgroup")),
    (ops.BLOCK_FENCE, [void], _barrier("OpMemoryBarrier", "Workgroup")),
    (ops.GRID_FENCE, [void], _barrier("OpMemoryBarrier", "Device")),
    (ops.CLOCK, [void], Rule("OpReadClockKHR", _clock, needs="shaderSubgroupClock")),
]

_RULES: dict[Key, Rule] = {(op, type, None): rule for op, types, rule in _ROWS for type in types}
# An f16 is cast only to and from f32. Legalisation takes its other casts through f32.
_RULES |= {(ops.CAST, a, b): _cast_rule(a, b) for a in ALL for b in ALL if f16 not in (a, b) or f32 in (a, b)}
_RULES |= {(ops.BITCAST, a, b): core("OpBitcast") for a in NUMBERS for b in NUMBERS if a.bits == b.bits}
_RULES |= {**dict(_atomic_rules(Space.GLOBAL, "Buffer")), **dict(_atomic_rules(Space.SHARED, "Shared"))}


def _with_type_feature(key: Key, rule: Rule) -> Rule:
    """Returns the rule with the feature that its types need, unless it needs a feature already."""
    features = (TYPE_FEATURES[type] for type in key[1:] if isinstance(type, Type) and type in TYPE_FEATURES)
    return rule if rule.needs else rule._replace(needs=next(features, ""))


RULES = {key: _with_type_feature(key, rule) for key, rule in _RULES.items()}
DECOMPOSITIONS = (*WORD_ATOMICS, SHUFFLE_IN_WORDS, CORRECTED_DIVISION)
