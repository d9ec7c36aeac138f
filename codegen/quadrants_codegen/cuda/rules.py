"""The rules of the CUDA target: the ops that PTX has natively, and the LLVM code for each.

A rule that the support matrix shows is named after its PTX instruction or its libdevice routine.
"""

from quadrants_codegen.cuda.emitter import PtxEmitter
from quadrants_codegen.gpu.grid import BLOCK_COUNT, BLOCK_INDEX
from quadrants_codegen.gpu.shuffles import SHUFFLE_IN_WORDS
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Space
from quadrants_codegen.ir.nodes import Node
from quadrants_codegen.ir.ops import Effect, Op
from quadrants_codegen.ir.types import FLOATS, INTEGERS, NUMBERS, Type, f16, f32, f64, i8, i32, u8, u32
from quadrants_codegen.llvm import rules as llvm
from quadrants_codegen.llvm.emitter import llvm_type, suffix
from quadrants_codegen.passes.decompositions import Decomposition
from quadrants_codegen.target import Key, Rule

_SCOPES = {Space.GLOBAL: "gpu", Space.SHARED: "cta"}


def _ptx_type(type: Type) -> str:
    return type.name.replace("i", "s")


# ---------------------------------------------------------------- atomics

# PTX has no atomic on a byte. LLVM turns this op into a loop on the word around the byte, so allocations are padded.
BYTE_CAS = ops.access("byte_cas", Effect.UPDATE, 2, (i8, u8))
_CAS_IN_WORD = Decomposition(
    [ops.ATOMIC_CAS],
    lambda b, node: b.emit(BYTE_CAS, node.type, node.args, node.attr),
    lambda node: node.attr.space is not Space.LOCAL,
    "CAS loop",
)


def _halfword_cas(instruction: str) -> Rule:
    """Returns the rule for a 16-bit compare-and-swap, as inline assembly, since LLVM would loop on the whole word."""

    def emit(e: PtxEmitter, node: Node, args: list[str]) -> str:
        type = llvm_type(node.type)
        values = ", ".join(f"i16 {e.assign(f'bitcast {type} {value} to i16')}" for value in args[-2:])
        assembly = f'"{instruction} $0, [$1], $2, $3;", "=h,l,h,h,~{{memory}}"'
        old = e.assign(f"call i16 asm sideeffect {assembly}({e.pointer(node, args)}, {values})")
        return e.assign(f"bitcast i16 {old} to {type}")

    return Rule(instruction, emit)


def _relaxed_load(e: PtxEmitter, node: Node, args: list[str]) -> str:
    """Emits an atomic load. It is not marked `volatile`, since NVPTX takes a volatile atomic for a device register."""
    operands = f"{llvm_type(node.type)}, {e.pointer(node, args)}"
    return e.assign(f"load atomic {operands} {e.ordering(node.attr)}, align {node.type.size}")


def _atomic_rules(space: Space, type: Type) -> dict[Op, Rule]:
    """Returns the rules for the atomics that PTX has on one type in one memory space."""
    atom, relaxed, bits = f"atom.{space.value}", f"relaxed.{_SCOPES[space]}.{space.value}", type.bits
    rules = {ops.VOLATILE_LOAD: Rule(f"ld.{relaxed}.b{bits}", _relaxed_load)}
    if bits == 8:
        return rules | {BYTE_CAS: Rule(f"atom.{relaxed}.cas.b32", llvm.compare_exchange)}
    if type.is_float:
        add = "add.noftz" if type is f16 else "add"
        rules[ops.ATOMIC_ADD] = llvm.atomic_rmw("fadd", f"{atom}.{add}.{type}")
    if bits == 16:
        return rules | {ops.ATOMIC_CAS: _halfword_cas(f"atom.{relaxed}.cas.b16")}
    rules[ops.ATOMIC_CAS] = Rule(f"atom.{relaxed}.cas.b{bits}", llvm.compare_exchange)
    rules[ops.ATOMIC_EXCHANGE] = llvm.atomic_rmw("xchg", f"{atom}.exch.b{bits}")
    if type.is_integer:
        rules[ops.ATOMIC_ADD] = llvm.atomic_rmw("add", f"{atom}.add.u{bits}")
        for op, name in ((ops.ATOMIC_MIN, "min"), (ops.ATOMIC_MAX, "max")):
            rules[op] = llvm.atomic_rmw(name if type.is_signed else f"u{name}", f"{atom}.{name}.{_ptx_type(type)}")
        for op, name in ((ops.ATOMIC_AND, "and"), (ops.ATOMIC_OR, "or"), (ops.ATOMIC_XOR, "xor")):
            rules[op] = llvm.atomic_rmw(name, f"{atom}.{name}.b{bits}")
    return rules


# ---------------------------------------------------------------- threads and warps


def _register(name: str) -> Rule:
    """Returns a rule that reads one of PTX's special registers."""
    return Rule(f"%{name}", lambda e, node, args: e.call("i32", f"llvm.nvvm.read.ptx.sreg.{name}"))


def _fence(instruction: str, scope: str) -> Rule:
    return Rule(instruction, lambda e, node, args: e.do(f'fence syncscope("{scope}") seq_cst'))


def _shuffle(e: PtxEmitter, node: Node, args: list[str]) -> str:
    type, lane = llvm_type(node.type), f"{llvm_type(node.args[0].type)} {args[0]}"
    if (bits := node.args[0].type.bits) != 32:
        lane = "i32 " + e.assign(f"{'zext' if bits < 32 else 'trunc'} {lane} to i32")
    function = f"llvm.nvvm.shfl.sync.idx.{suffix(node.type)}"
    # The last operand is the highest lane that may be named, which lets the shuffle span the whole warp.
    return e.call(type, function, e.members, f"{type} {args[1]}", lane, "i32 31")


def _ballot(e: PtxEmitter, node: Node, args: list[str]) -> str:
    return e.assign(f"zext i32 {e.call('i32', 'llvm.nvvm.vote.ballot.sync', e.members, f'i1 {args[0]}')} to i64")


_THREAD_RULES = {
    ops.THREAD: _register("tid.x"),
    BLOCK_INDEX: _register("ctaid.x"),
    BLOCK_COUNT: _register("nctaid.x"),
    ops.LANE: _register("laneid"),
    ops.CLOCK: Rule("%clock64", lambda e, *_: e.call("i64", "llvm.nvvm.read.ptx.sreg.clock64")),
    ops.BALLOT: Rule("vote.sync.ballot.b32", _ballot),
    ops.SUBGROUP_BARRIER: Rule("bar.warp.sync", lambda e, *_: e.call("void", "llvm.nvvm.bar.warp.sync", e.members)),
    ops.BLOCK_BARRIER: Rule(
        "bar.sync", lambda e, *_: e.call("void", "llvm.nvvm.barrier.cta.sync.aligned.all", "i32 0")
    ),
    ops.BLOCK_FENCE: _fence("fence.sc.cta", "block"),
    ops.GRID_FENCE: _fence("fence.sc.gpu", "device"),
}

# ---------------------------------------------------------------- maths


def _function(name: str, instruction: str | None = None) -> Rule:
    """Returns a rule that calls a function whose operands and result have one type."""

    def emit(e: PtxEmitter, node: Node, args: list[str]) -> str:
        type = llvm_type(node.type)
        return e.call(type, name, *(f"{type} {arg}" for arg in args))

    return Rule(instruction or name, emit)


# These call libdevice, since LLVM ends the process if it meets `llvm.sin` or a similar intrinsic on this target.
LIBDEVICE: dict[Key, Rule] = {
    (op, type, None): _function(f"__nv_{op}{suffix}")
    for op in ops.TRANSCENDENTALS
    if op is not ops.HYPOT  # libdevice's overflows beside the largest float, and our formula is as short.
    for type, suffix in ((f32, "f"), (f64, ""))
}

# The PTX instruction that each shared LLVM rule compiles to. `{t}` is the PTX type, and `{b}` is its width. PTX counts
# bits only in integers of 32 or 64 bits, which are `INTEGERS[4:]`, so the narrower ones are decomposed.
_MNEMONICS: list[tuple[Op, tuple[Type, ...], str]] = [
    (ops.POPCNT, INTEGERS[4:], "popc.b{b}"),
    (ops.CLZ, INTEGERS[4:], "clz.b{b}"),
    (ops.DIV, (f32, f64), "div.rn.{t}"),
    (ops.SQRT, (f32, f64), "sqrt.rn.{t}"),
    (ops.ABS, FLOATS, "abs.{t}"),
    (ops.MIN, FLOATS, "min.{t}"),
    (ops.MAX, FLOATS, "max.{t}"),
    (ops.MUL_ADD, (f32, f64), "fma.rn.{t}"),
    (ops.FLOOR, FLOATS, "cvt.rmi.{t}.{t}"),
    (ops.CEIL, FLOATS, "cvt.rpi.{t}.{t}"),
    (ops.TRUNC, FLOATS, "cvt.rzi.{t}.{t}"),
]


def _renamed(op: Op, type: Type, mnemonic: str) -> Rule:
    """Returns the shared LLVM rule for an op, under the name of its PTX instruction."""
    emit = llvm.ARITHMETIC[op, f32 if type is f16 else type, None].emit  # The shared rules suit any float.
    needs = "sm_80" if type is f16 and op in (ops.MIN, ops.MAX) else ""
    return Rule(mnemonic.format(t=type, b=type.bits), emit, needs)


RULES: dict[Key, Rule] = {
    **{key: rule for key, rule in llvm.ARITHMETIC.items() if key[0] not in (ops.POPCNT, ops.CLZ)},
    **{(op, type, None): _renamed(op, type, mnemonic) for op, types, mnemonic in _MNEMONICS for type in types},
    (ops.RSQRT, f32, None): _function("llvm.nvvm.rsqrt.approx.f", "rsqrt.approx.f32"),
    **LIBDEVICE,
    **{(op, op.types[0], None): rule for op, rule in _THREAD_RULES.items()},
    **{(ops.SHUFFLE, type, None): Rule("shfl.sync.idx.b32", _shuffle) for type in (i32, u32, f32)},
    **{
        (op, type, space): rule
        for space in _SCOPES
        for type in NUMBERS
        for op, rule in _atomic_rules(space, type).items()
    },
}
DECOMPOSITIONS = (_CAS_IN_WORD, SHUFFLE_IN_WORDS)
