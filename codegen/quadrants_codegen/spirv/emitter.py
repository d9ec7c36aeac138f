"""Emits one task as the text of a SPIR-V module.

Requires: the GPU pipeline has run. Slots are function variables, which the driver turns into registers. Global memory
is reached by address, so a module has no descriptors: its push constants are the task's words or, if those are too
many, their address.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from quadrants_codegen.analysis.control import exits_of
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Position, Space, Word
from quadrants_codegen.ir.nodes import FIRST_MESSAGE, Kernel, Node, Region, is_const, walk, word_of, writes
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.types import Type, f32, u1, u8, u32, u64, unsigned, void
from quadrants_codegen.spirv.division import ROUGH_DIV
from quadrants_codegen.spirv.shader import GLOBAL_MEMORY, Shader, identifier
from quadrants_codegen.target import Lowering, key_of

_STORAGE_CLASSES = {Space.SHARED: "Workgroup", Space.LOCAL: "Function"}
_ORDERING = {ops.SUBGROUP_BARRIER, ops.BLOCK_BARRIER, ops.BLOCK_FENCE, ops.GRID_FENCE}
_ARITHMETIC = {ops.ADD, ops.SUB, ops.MUL, ROUGH_DIV, ops.NEG, ops.MUL_ADD}
# With 64 bits and a constant operand, a driver may do these on the two halves apart.
_SPLIT_BY_DRIVERS = {ops.AND, ops.OR, ops.XOR, ops.RAW_SHL, ops.RAW_SHR, ops.QUOTIENT}
_PLAIN_EXITS = 1  # In each region. The first is often a loop's own test, which drivers should see.


def stored_type(buffer: Buffer) -> Type:
    """A u1 takes a byte in memory that other lanes can see. A flag between tasks has room for a word, which needs no
    optional feature."""
    if buffer.type is not u1 or buffer.space is Space.LOCAL:
        return buffer.type
    return u32 if buffer.space is Space.SCRATCH and not buffer.shape else u8


def _must_stay_as_written(node: Node) -> bool:
    """Unless an instruction forbids it, drivers fuse, reassociate, and cancel pairs of casts and even `x - x`."""
    if not node.type.is_float:
        return False
    if node.op is ops.CAST:
        return node.args[0].type is not u1
    if node.op in (ops.ADD, ops.SUB) and node.attr is True:  # All that a fast sum gains on a GPU is to be fused.
        return node.args[0] is node.args[1] or all(arg.op is not ops.MUL for arg in node.args)
    return node.op in _ARITHMETIC and node.attr is not True


def _origin(buffer: Buffer) -> Buffer:
    return buffer.of or buffer


class VulkanProperties(Protocol):
    features: frozenset[str]
    pushed_words: int
    subgroup_size: int
    hides_wide_constants: bool
    is_lavapipe: bool
    is_translated: bool


class SpirvEmitter:
    def __init__(self, target: VulkanProperties, kernel: Kernel, block_dim: int, lowering: Lowering) -> None:
        task = kernel.body
        self.target, self.task, self.block_dim, self.words = target, task, block_dim, lowering.words
        self.rules = lowering.target.rules
        self.used_ops = {node.op for node in walk(task)}
        # A fence or barrier orders only those accesses to global memory that are marked coherent.
        self.coherent: set[Buffer] = set()
        if self.used_ops & _ORDERING:
            self.coherent = {_origin(node.attr) for node in walk(task) if writes(node)}
            self.coherent |= lowering.variant.aliased(kernel)
        self.shader = Shader()
        self.type, self.constant = self.shader.type, self.shader.constant
        self.variables: list[str] = []
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.names: dict[Any, str] = {}
        self.loops: list[tuple[str, str]] = []  # Where `continue` and `break` go.
        self.count = 0
        self.line: int | None = None

    def text(self, name: str) -> str:
        self.region(self.task)
        return self.shader.text(name, self.block_dim, self.target.features, self.variables + self.entry + self.lines)

    # ------------------------------------------------------------ instructions

    def do(self, *words: str) -> None:
        self.lines.append("  " + " ".join(words))

    def assign(self, opcode: str, type: Type | str, *operands: str, name: str = "") -> str:
        self.count += 1
        result = self.shader.fresh(name) if name else f"%{self.count}"
        self.do(result, "=", opcode, type if isinstance(type, str) else self.type(type), *operands)
        return result

    def convert(self, value: str, source: Type, result: Type) -> str:
        """Extends or truncates an integer, and takes the bits as `result`."""
        if source.bits != result.bits:
            if source.is_signed:
                return self.assign("OpSConvert", result, value)
            source = unsigned(result.bits)
            value = self.assign("OpUConvert", source, value)
        return value if source is result else self.assign("OpBitcast", result, value)

    def label(self, name: str) -> None:
        self.lines.append(f"{name} = OpLabel")

    def labels(self, *hints: str) -> list[str]:
        self.count += 1
        return [self.shader.fresh(f"{hint}_{self.count}") for hint in hints]

    def comment(self, position: Position) -> None:
        self.line = position.line
        self.do(f"; {identifier(position.function)}:{position.line}")

    def once(self, key: Any, make: Callable[[], str]) -> str:
        """A value that is computed in the entry block, where everything can see it."""
        if key not in self.names:
            lines, self.lines = self.lines, self.entry
            self.names[key] = make()
            self.lines = lines
        return self.names[key]

    def variable(self, name: str, type: str) -> str:
        pointer, name = self.shader.pointer("Function", type), self.shader.fresh(name)
        self.variables.append(f"  {name} = OpVariable {pointer} Function")
        return name

    def builtin(self, name: str, is_vector: bool = False) -> str:
        """A u32 that tells a lane where it is. Of a vector, the first."""

        def load() -> str:
            type = self.shader.vector(3) if is_vector else self.type(u32)
            variable = self.shader.variable(name, "Input", type)
            self.shader.annotations.append(f"OpDecorate {variable} BuiltIn {name}")
            value = self.assign("OpLoad", type, variable)
            return self.assign("OpCompositeExtract", u32, value, "0") if is_vector else value

        return self.once(name, load)

    # ------------------------------------------------------------ arguments

    def value(self, node: Node) -> str:
        if node.op is ops.CONST:
            return self.names.get(node) or self.names.setdefault(node, self.constant(node.type, node.attr))
        return self.argument(node.attr, node.type) if node.op is ops.ARGUMENT else self.names[node]

    def opaque_value(self, node: Node) -> str:
        """As `value`, but an integer or a zero is a constant that the driver cannot see. No grid has 2**31 blocks."""
        if node.op is not ops.CONST:
            return self.value(node)
        zero = self.assign("OpShiftRightLogical", u32, self.builtin("NumWorkgroups", True), self.constant(u32, 31))
        if not node.type.is_float:
            return self.assign("OpIAdd", node.type, self.value(node), self.convert(zero, u32, node.type))
        bits = self.assign("OpIAdd", u32, self.constant(u32, f32.to_bits(f32.convert(node.attr))), zero)
        single = self.assign("OpBitcast", f32, bits)
        return single if node.type is f32 else self.assign("OpFConvert", node.type, single)

    def must_hide(self, node: Node, operand: Node) -> bool:
        if node.type.is_float:  # Drivers fold a product or a quotient with zero as if there were no NaN.
            return node.op in (ops.MUL, ROUGH_DIV) and is_const(operand, 0)
        return self.target.hides_wide_constants and node.op in _SPLIT_BY_DRIVERS and node.type.bits == 64

    def word(self, word: Word) -> str:
        """One of the task's words, as a u64."""
        name = f"{word.buffer.name}_{word.role}" if word.buffer else word.role
        name += f"_{word.position}" * (word.role in ("scalar", "extent", "stride"))
        number, count = self.words[word], len(self.words)
        if count <= self.target.pushed_words:
            return self.pushed(number, count, name)
        address = self.add_bytes(self.once("arguments", lambda: self.pushed(0, 1, "arguments")), 8 * number)
        pointer = self.assign("OpConvertUToPtr", self.shader.global_pointer(u64), address)
        return self.assign("OpLoad", u64, pointer, "Aligned 8", name=name)

    def pushed(self, number: int, count: int, name: str) -> str:
        variable = self.once("pushed", lambda: self.shader.push_constants(count))
        type = self.shader.pointer("PushConstant", self.type(u64))
        pointer = self.assign("OpAccessChain", type, variable, self.zero(), self.constant(u32, number))
        return self.assign("OpLoad", u64, pointer, name=name)

    def argument(self, word: Word, type: Type) -> str:
        def narrow() -> str:
            bits = self.once(word, lambda: self.word(word))
            if type is u1:
                return self.assign("OpINotEqual", u1, bits, self.constant(u64, 0))
            return self.convert(bits, u64, type)

        return self.once((word, type), narrow)

    def zero(self) -> str:
        return self.constant(u32, 0)

    def add_bytes(self, address: str, count: int, name: str = "") -> str:
        return self.assign("OpIAdd", u64, address, self.constant(u64, count), name=name) if count else address

    # ------------------------------------------------------------ memory

    def base(self, buffer: Buffer) -> str:
        """The variable of a local or shared buffer, and the address of any other."""
        if buffer.space in _STORAGE_CLASSES:
            element = stored_type(buffer)
            type = self.shader.array(element, buffer.cells) if buffer.shape else self.type(element)
            if buffer.space is Space.LOCAL:
                return self.variable(buffer.name, type)
            return self.shader.variable(buffer.name, "Workgroup", type)
        if whole := buffer.of:
            address = self.once(whole, lambda: self.base(whole))
            return self.assign("OpBitwiseAnd", u64, address, self.constant(u64, u64.convert(-4)))
        return self.value(word_of("address", buffer))

    def pointer(self, access: Node, args: list[str]) -> str:
        """To the cell of an access whose operands are `args`."""
        buffer, shader = access.attr, self.shader
        base, type = self.once(buffer, lambda: self.base(buffer)), stored_type(buffer)
        if buffer.space in _STORAGE_CLASSES:
            if not buffer.shape:
                return base
            return self.assign(
                "OpAccessChain", shader.pointer(_STORAGE_CLASSES[buffer.space], self.type(type)), base, args[0]
            )
        if buffer.shape and (index := access.args[0]).op is ops.CONST:
            base = self.add_bytes(base, u64.convert(int(index.attr) * type.size))
        elif buffer.shape:
            offset = self.assign("OpIMul", u64, args[0], self.constant(u64, type.size)) if type.size > 1 else args[0]
            base = self.assign("OpIAdd", u64, base, offset)
        is_plain = access.op.effect is not Effect.UPDATE
        if access.op is ops.VOLATILE_LOAD or (is_plain and _origin(buffer) in self.coherent):
            block = shader.pointer(GLOBAL_MEMORY, shader.block_struct(f"coherent_{type}", self.type(type), "Coherent"))
            struct = self.assign("OpConvertUToPtr", block, base)
            return self.assign("OpAccessChain", shader.global_pointer(type), struct, self.zero())
        return self.assign("OpConvertUToPtr", shader.global_pointer(type), base)

    def memory_operands(self, access: Node) -> list[str]:
        flags = ["Volatile"] * (access.op is ops.VOLATILE_LOAD)
        if access.attr.space in _STORAGE_CLASSES:
            return flags
        return ["|".join([*flags, "Aligned"]), str(stored_type(access.attr).size)]

    def emit_load(self, node: Node, args: list[str]) -> str:
        type = stored_type(node.attr)
        value = self.assign("OpLoad", type, self.pointer(node, args), *self.memory_operands(node), name=node.attr.name)
        if self.target.is_translated and node.attr.space not in _STORAGE_CLASSES:
            value = self.through_variable(value, type)
        return value if type is node.type else self.assign("OpINotEqual", u1, value, self.constant(type, 0))

    def through_variable(self, loaded: str, type: Type) -> str:
        """SPIRV-Cross, which translates to Metal, moves a load from an address to where its value is used, even past a
        store. So the load's only use is to set a variable, at once."""
        variable = self.variable("loaded", self.type(type))
        self.do("OpStore", variable, loaded)
        return self.assign("OpLoad", type, variable)

    def emit_store(self, node: Node, args: list[str]) -> None:
        type, value = stored_type(node.attr), args[-1]
        if type is not node.attr.type:
            value = self.assign("OpSelect", type, value, self.constant(type, 1), self.constant(type, 0))
        self.do("OpStore", self.pointer(node, args), value, *self.memory_operands(node))

    # ------------------------------------------------------------ nodes

    def region(self, region: Region, then: str | None = None) -> None:
        """Goes on to the label `then`, unless the region ends with an exit of its own."""
        wrapped = self.needing_opaque_branches(region) if self.target.is_lavapipe else ()
        for node in region:
            if node.position and node.position.line != self.line:
                self.comment(node.position)
            args = [self.opaque_value(arg) if self.must_hide(node, arg) else self.value(arg) for arg in node.args]
            emit = self.rules[key_of(node)].emit if node.op.types else getattr(SpirvEmitter, f"emit_{node.op.name}")
            with self.opaque_branch(node) if node in wrapped else contextlib.nullcontext():
                result = self.names[node] = emit(self, node, args)
            if _must_stay_as_written(node):
                self.shader.annotations.append(f"OpDecorate {result} NoContraction")
        if then and not (region and region[-1].op.effect is Effect.EXIT):
            self.do("OpBranch", then)

    def emit_if(self, node: Node, args: list[str]) -> None:
        with self.branch(args[0], has_else=bool(node.regions[1])) as (no, end):
            self.region(node.regions[0], end)
            if node.regions[1]:
                self.label(no)
                self.region(node.regions[1], end)

    @contextlib.contextmanager
    def branch(self, condition: str, has_else: bool) -> Iterator[tuple[str, str]]:
        """Begins the first arm, and gives the labels of the second and of the end."""
        yes, no, end = self.labels("then", "else", "join")
        self.do("OpSelectionMerge", end, "None")
        self.do("OpBranchConditional", condition, yes, no if has_else else end)
        self.label(yes)
        yield no, end
        self.label(end)

    def needing_opaque_branches(self, region: Region) -> set[Node]:
        """lavapipe gets two things wrong, unless they stand in a branch that it cannot see through.

        It finishes an outer loop's body with no lane active, and would then load from an address that an inner loop
        has left null. It also moves what follows each `if ...: break` into an `else`, and so may nest too deeply.
        """
        exits = [node for node in region if node.op is ops.IF and exits_of([node])]
        loops = [node for node in region if node.op in ops.LOOPS and self.loops]
        return {*loops, *exits[_PLAIN_EXITS:]}

    @contextlib.contextmanager
    def opaque_branch(self, node: Node) -> Iterator[None]:
        never = self.constant(u32, u32.highest - self.count)  # The driver would merge branches on one condition.
        always = self.assign("OpINotEqual", u1, self.value(FIRST_MESSAGE), never)
        with self.branch(always, has_else=node.op is ops.IF) as (no, end):
            yield
            self.do("OpBranch", end)
            if node.op is ops.IF:  # Without an effect in the `else`, it would make one branch of the two.
                self.label(no)
                self.region([Node(ops.GRID_FENCE, void)], end)

    def emit_loop(self, node: Node, args: list[str]) -> None:
        """Also a `for`, which has bounds."""
        top, body, again, end = self.labels("loop", "body", "again", "done")
        if args:
            counter = self.variable("counter", self.type(node.type))
            self.do("OpStore", counter, args[0])
        self.do("OpBranch", top)
        self.label(top)
        entering: tuple[str, ...] = ("OpBranch", body)
        if args:
            index = self.names[node] = self.assign("OpLoad", node.type, counter, name="index")
            more = self.assign("OpSLessThan" if node.type.is_signed else "OpULessThan", u1, index, args[1])
            entering = ("OpBranchConditional", more, body, end)
        self.do("OpLoopMerge", end, again, "None")
        self.do(*entering)
        self.label(body)
        self.loops.append((again, end))
        self.region(node.regions[0], again)
        self.loops.pop()
        self.label(again)
        if args:
            self.do("OpStore", counter, self.assign("OpIAdd", node.type, index, self.constant(node.type, 1)))
        self.do("OpBranch", top)
        self.label(end)

    emit_for = emit_loop

    def emit_break(self, node: Node, args: list[str]) -> None:
        self.do("OpBranch", self.loops[-1][1])

    def emit_continue(self, node: Node, args: list[str]) -> None:
        self.do("OpBranch", self.loops[-1][0])
