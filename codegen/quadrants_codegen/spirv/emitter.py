"""Emits one task as the assembly text of a SPIR-V shader.

Slots become function variables, which the driver turns into registers. Global memory is reached by address, so a shader
has no descriptors. Its push constants are the task's words or, if those are too many, their address.

Requires: the GPU pipeline has run.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from quadrants_codegen.analysis.control import exits_of
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Position, Space, Word
from quadrants_codegen.ir.nodes import FIRST_MESSAGE, Kernel, Node, Region, is_const, walk, word_of, writes
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.types import Type, f32, i64, u1, u8, u32, u64, unsigned
from quadrants_codegen.spirv.division import ROUGH_DIV
from quadrants_codegen.spirv.shader import GLOBAL_MEMORY, Shader, identifier
from quadrants_codegen.target import Lowering, key_of

_STORAGE_CLASSES = {Space.SHARED: "Workgroup", Space.LOCAL: "Function"}
_ORDERING = {ops.SUBGROUP_BARRIER, ops.BLOCK_BARRIER, ops.BLOCK_FENCE, ops.GRID_FENCE}
_ARITHMETIC = {ops.ADD, ops.SUB, ops.MUL, ROUGH_DIV, ops.NEG, ops.MUL_ADD}
# With 64 bits and a constant operand, a driver may compute these ops on the two 32-bit halves separately.
_SPLIT_BY_DRIVERS = {ops.AND, ops.OR, ops.XOR, ops.RAW_SHL, ops.RAW_SHR, ops.QUOTIENT}
# How many exits of each region get no opaque branch. The first is often a loop's own test, which drivers should see.
_PLAIN_EXITS = 1


def stored_type(buffer: Buffer) -> Type:
    """Returns the type that a buffer's cells have in memory.

    A u1 takes a byte in memory that other threads can see. A flag between tasks has room for a whole word, which needs
    no optional feature of the device.
    """
    if buffer.type is not u1 or buffer.space is Space.LOCAL:
        return buffer.type
    return u32 if buffer.space is Space.SCRATCH and not buffer.shape else u8


def _must_stay_as_written(node: Node) -> bool:
    """Returns whether a node needs the `NoContraction` decoration.

    Without it, drivers fuse and reassociate arithmetic, and cancel pairs of casts and even `x - x`.
    """
    if not node.type.is_float:
        return False
    if node.op is ops.CAST:
        return node.args[0].type is not u1
    # An attribute of True marks `fast_math`. All that a sum gains from that on a GPU is to be fused with a product.
    if node.op in (ops.ADD, ops.SUB) and node.attr is True:
        return node.args[0] is node.args[1] or all(arg.op is not ops.MUL for arg in node.args)
    return node.op in _ARITHMETIC and node.attr is not True


def _origin(buffer: Buffer) -> Buffer:
    """Returns the buffer of which this one is a view as words, or else the buffer itself."""
    return buffer.of or buffer


class VulkanProperties(Protocol):
    """What the emitter needs to know about the device. `SpirvTarget` describes each member."""

    features: frozenset[str]
    pushed_words: int
    subgroup_size: int
    hides_wide_constants: bool
    is_mesa: bool
    is_lavapipe: bool
    is_translated: bool


class SpirvEmitter:
    """Emits the function of one task, and adds the declarations that it needs to a `Shader`.

    An op with types is emitted by its rule, and any other op by the method `emit_<op>`.
    """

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
        # The function's `OpVariable` instructions, which must come first.
        self.variables: list[str] = []
        # The instructions that `once` puts in the entry block.
        self.entry: list[str] = []
        self.lines: list[str] = []
        # The id of each node, and of each key of `once`.
        self.names: dict[Any, str] = {}
        self.loops: list[tuple[str, str]] = []  # For each open loop, the labels that `continue` and `break` go to.
        # The latest number that was given to a result or to a group of labels.
        self.count = 0
        # The source line of the latest comment.
        self.line: int | None = None

    def text(self, name: str) -> str:
        """Emits the task, and returns the whole shader."""
        self.region(self.task)
        return self.shader.text(name, self.block_dim, self.target.features, self.variables + self.entry + self.lines)

    # ------------------------------------------------------------ instructions

    def do(self, *words: str) -> None:
        """Appends one instruction, as it is given."""
        self.lines.append("  " + " ".join(words))

    def assign(self, opcode: str, type: Type | str, *operands: str, name: str = "") -> str:
        """Appends an instruction that has a result, and returns the result's id."""
        self.count += 1
        result = self.shader.fresh(name) if name else f"%{self.count}"
        self.do(result, "=", opcode, type if isinstance(type, str) else self.type(type), *operands)
        return result

    def convert(self, value: str, source: Type, result: Type) -> str:
        """Extends or truncates an integer to the width of `result`, and reinterprets its bits as that type."""
        if source.bits != result.bits:
            if source.is_signed:
                return self.assign("OpSConvert", result, value)
            source = unsigned(result.bits)
            value = self.assign("OpUConvert", source, value)
        return value if source is result else self.assign("OpBitcast", result, value)

    def label(self, name: str) -> None:
        self.lines.append(f"{name} = OpLabel")

    def labels(self, *hints: str) -> list[str]:
        """Returns a new label for each name. The labels share a number, which shows that they belong together."""
        self.count += 1
        return [self.shader.fresh(f"{hint}_{self.count}") for hint in hints]

    def comment(self, position: Position) -> None:
        """Appends a comment that names the source line of the instructions that follow."""
        self.line = position.line
        self.do(f"; {identifier(position.function)}:{position.line}")

    def once(self, key: Any, make: Callable[[], str]) -> str:
        """Returns the id that `make` gives, and calls `make` only the first time for each key.

        Its instructions go to the function's entry basic block, so that the id is valid everywhere.
        """
        if key not in self.names:
            lines, self.lines = self.lines, self.entry
            self.names[key] = make()
            self.lines = lines
        return self.names[key]

    def variable(self, name: str, type: str) -> str:
        """Declares a variable of the function, and returns the id of the pointer to it."""
        pointer, name = self.shader.pointer("Function", type), self.shader.fresh(name)
        self.variables.append(f"  {name} = OpVariable {pointer} Function")
        return name

    def builtin(self, name: str, is_vector: bool = False) -> str:
        """Returns the u32 value of a built-in variable, such as `WorkgroupId`, or the first entry of a vector."""

        def load() -> str:
            type = self.shader.vector(3) if is_vector else self.type(u32)
            variable = self.shader.variable(name, "Input", type)
            self.shader.annotations.append(f"OpDecorate {variable} BuiltIn {name}")
            value = self.assign("OpLoad", type, variable)
            return self.assign("OpCompositeExtract", u32, value, "0") if is_vector else value

        return self.once(name, load)

    # ------------------------------------------------------------ arguments

    def value(self, node: Node) -> str:
        """Returns the id of an operand. Constants and arguments are emitted on first use."""
        if node.op is ops.CONST:
            return self.names.get(node) or self.names.setdefault(node, self.constant(node.type, node.attr))
        return self.argument(node.attr, node.type) if node.op is ops.ARGUMENT else self.names[node]

    def opaque_value(self, node: Node) -> str:
        """Returns the id of an operand, but disguises a constant so that the driver cannot fold it.

        The constant must be an integer or a zero. It is added to the top bit of the number of blocks, which is always
        0.
        """
        if node.op is not ops.CONST:
            return self.value(node)
        zero = self.assign("OpShiftRightLogical", u32, self.builtin("NumWorkgroups", True), self.constant(u32, 31))
        if not node.type.is_float:
            return self.assign("OpIAdd", node.type, self.value(node), self.convert(zero, u32, node.type))
        bits = self.assign("OpIAdd", u32, self.constant(u32, f32.to_bits(f32.convert(node.attr))), zero)
        single = self.assign("OpBitcast", f32, bits)
        return single if node.type is f32 else self.assign("OpFConvert", node.type, single)

    def compare(self, relation: str, type: Type, left: str, right: str) -> str:
        """Emits a comparison of two integers. `relation` is "LessThan" or "LessThanEqual".

        Mesa 22.3 gets a signed 64-bit comparison wrong if it finds that one operand is a constant and the other a
        widened i32. Adding 2**63 to both gives an unsigned comparison with the same result, which it gets right.
        """
        if type is i64 and self.target.is_mesa:
            left, right = (self.assign("OpIAdd", u64, value, self.constant(u64, 1 << 63)) for value in (left, right))
            type = u64
        return self.assign(f"OpS{relation}" if type.is_signed else f"OpU{relation}", u1, left, right)

    def must_hide(self, node: Node, operand: Node) -> bool:
        """Returns whether a driver would miscompile `node` if it could see that this operand is a constant."""
        if node.type.is_float:  # Drivers fold a product or a quotient with zero as if there were no NaN.
            return node.op in (ops.MUL, ROUGH_DIV) and is_const(operand, 0)
        return self.target.hides_wide_constants and node.op in _SPLIT_BY_DRIVERS and node.type.bits == 64

    def word(self, word: Word) -> str:
        """Emits a load of one of the task's words, as a u64."""
        name = f"{word.buffer.name}_{word.role}" if word.buffer else word.role
        if word.role in ("scalar", "extent", "stride"):
            name += f"_{word.position}"
        number, count = self.words[word], len(self.words)
        if count <= self.target.pushed_words:
            return self.pushed(number, count, name)
        address = self.add_bytes(self.once("arguments", lambda: self.pushed(0, 1, "arguments")), 8 * number)
        pointer = self.assign("OpConvertUToPtr", self.shader.global_pointer(u64), address)
        return self.assign("OpLoad", u64, pointer, "Aligned 8", name=name)

    def pushed(self, number: int, count: int, name: str) -> str:
        """Emits a load of one of the `count` words in the push constants."""
        variable = self.once("pushed", lambda: self.shader.push_constants(count))
        type = self.shader.pointer("PushConstant", self.type(u64))
        pointer = self.assign("OpAccessChain", type, variable, self.zero(), self.constant(u32, number))
        return self.assign("OpLoad", u64, pointer, name=name)

    def argument(self, word: Word, type: Type) -> str:
        """Returns the id of an argument, which is one of the task's words narrowed to `type`."""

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
        """Declares and returns the variable of a local or shared buffer. Returns the address of any other buffer."""
        if buffer.space in _STORAGE_CLASSES:
            element = stored_type(buffer)
            type = self.shader.array(element, buffer.cells) if buffer.shape else self.type(element)
            if buffer.space is Space.LOCAL:
                return self.variable(buffer.name, type)
            return self.shader.variable(buffer.name, "Workgroup", type)
        # A view as words begins at the word that holds the first cell.
        if whole := buffer.of:
            address = self.once(whole, lambda: self.base(whole))
            return self.assign("OpBitwiseAnd", u64, address, self.constant(u64, u64.convert(-4)))
        return self.value(word_of("address", buffer))

    def pointer(self, access: Node, args: list[str]) -> str:
        """Returns a pointer to the cell of an access, whose operands have the ids `args`."""
        buffer, shader = access.attr, self.shader
        base, type = self.once(buffer, lambda: self.base(buffer)), stored_type(buffer)
        # Layouts have been lowered, so an access has at most one index, which counts cells.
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
            coherent = shader.block_struct(f"coherent_{type}", self.type(type), "Coherent")
            struct = self.assign("OpConvertUToPtr", shader.pointer(GLOBAL_MEMORY, coherent), base)
            return self.assign("OpAccessChain", shader.global_pointer(type), struct, self.zero())
        return self.assign("OpConvertUToPtr", shader.global_pointer(type), base)

    def memory_operands(self, access: Node) -> list[str]:
        """Returns the last operands of a load or a store. An access by address must state its alignment."""
        flags = ["Volatile"] if access.op is ops.VOLATILE_LOAD else []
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
        """Stores a loaded value in a variable at once, and returns a load of that variable.

        SPIRV-Cross, which translates SPIR-V to Metal, moves a load from an address to where its value is used, even
        past a store. This makes the load's only use come straight after it.
        """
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
        """Emits a region, and then a branch to the label `then`, unless the region ends with an exit of its own."""
        wrapped = self.needing_opaque_branches(region) if self.target.is_lavapipe else ()
        for node in region:
            if node.position and node.position.line != self.line:
                self.comment(node.position)
            args = [self.opaque_value(arg) if self.must_hide(node, arg) else self.value(arg) for arg in node.args]
            emit = self.rules[key_of(node)].emit if node.op.types else getattr(SpirvEmitter, f"emit_{node.op.name}")
            if node in wrapped:
                with self.opaque_branch(node):
                    result = emit(self, node, args)
            else:
                result = emit(self, node, args)
            self.names[node] = result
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
        """Opens a selection and begins its first arm. Yields the labels of the second arm and of the merge point."""
        yes, no, end = self.labels("then", "else", "join")
        self.do("OpSelectionMerge", end, "None")
        self.do("OpBranchConditional", condition, yes, no if has_else else end)
        self.label(yes)
        yield no, end
        self.label(end)

    def needing_opaque_branches(self, region: Region) -> set[Node]:
        """Returns the nodes of a region that lavapipe miscompiles, unless they stand in an `opaque_branch`.

        Inner loops are one kind. lavapipe finishes an outer loop's body with no lane active, and would then load from
        an address that an inner loop has left null. Conditional exits are the other kind. lavapipe moves what follows
        each `if ...: break` into an `else`, and so may nest too deeply.
        """
        exits = [node for node in region if node.op is ops.IF and exits_of([node])]
        loops = [node for node in region if node.op in ops.LOOPS and self.loops]
        return {*loops, *exits[_PLAIN_EXITS:]}

    @contextlib.contextmanager
    def opaque_branch(self, node: Node) -> Iterator[None]:
        """Opens a branch that is always taken, although the driver cannot prove it."""
        # Each branch compares with another constant, since the driver would merge branches on one condition.
        never = self.constant(u32, u32.highest - self.count)
        # Any argument would do whose value is known to be small. The driver cannot see that value.
        always = self.assign("OpINotEqual", u1, self.value(FIRST_MESSAGE), never)
        with self.branch(always, has_else=node.op is ops.IF) as (no, end):
            yield
            self.do("OpBranch", end)
            # Without an effect in the `else`, the driver would merge this branch with the `if` inside it. The atomic
            # never runs. A fence would be simpler, but Mesa 22.3 miscompiles the loop around a conditional fence.
            if node.op is ops.IF:
                self.label(no)
                address = self.convert(self.value(FIRST_MESSAGE), u32, u64)
                pointer = self.assign("OpConvertUToPtr", self.shader.global_pointer(u32), address)
                self.assign("OpAtomicIAdd", u32, pointer, *map(self.shader.named, ("Device", "Relaxed")), never)
                self.do("OpBranch", end)

    def emit_loop(self, node: Node, args: list[str]) -> None:
        """Emits a `loop`, or a `for`, whose bounds are `args`."""
        top, body, again, end = self.labels("loop", "body", "again", "done")
        if args:
            counter = self.variable("counter", self.type(node.type))
            self.do("OpStore", counter, args[0])
        self.do("OpBranch", top)
        self.label(top)
        entering: tuple[str, ...] = ("OpBranch", body)
        if args:
            index = self.names[node] = self.assign("OpLoad", node.type, counter, name="index")
            more = self.compare("LessThan", node.type, index, args[1])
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
