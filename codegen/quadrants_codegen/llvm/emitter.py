"""Emits one task as the text of an LLVM function's body.

Structured control flow becomes basic blocks and branches. Each local becomes an `alloca`, so the emitter never builds a
phi: LLVM promotes the allocas to registers. An op that lists types is emitted by the target's rule for it, and any
other op by the method `emit_<op>`.

Requires: failures and layouts are lowered, and ops are legalised.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space, Word
from quadrants_codegen.ir.nodes import Hint, Node, Region
from quadrants_codegen.ir.types import Type, u1
from quadrants_codegen.target import Lowering, key_of

_FLOAT_NAMES = {16: "half", 32: "float", 64: "double"}
# The flags never include `nnan` or `ninf`, since fast math may not assume that NaN and infinity are absent.
_FAST_MATH = "reassoc contract "
_FIRST_TAG = 100  # The number of the first alias tag. A target may number its own metadata below this.


def llvm_type(type: Type) -> str:
    element = _FLOAT_NAMES[type.bits] if type.is_float else f"i{type.bits}"
    return f"<{type.lanes} x {element}>" if type.lanes else element


def suffix(type: Type) -> str:
    """Returns a type as it appears in the name of an overloaded intrinsic, such as `v8f32`."""
    element = type.element.name.replace("u", "i")
    return f"v{type.lanes}{element}" if type.lanes else element


def stored_type(type: Type) -> str:
    """Returns the LLVM type of a cell in an array, where a u1 takes a whole byte."""
    return "i8" if type is u1 else llvm_type(type)


def literal(type: Type, value: Any) -> str:
    """Returns a constant as an LLVM operand, without its type."""
    if type.lanes:
        return f"splat ({llvm_type(type.element)} {literal(type.element, value)})"
    if not type.is_float:
        return str(int(value))
    if type.bits == 16:
        return f"0xH{type.to_bits(value):04X}"
    if value != value and type.bits == 32:  # Converting to a double would turn a signalling NaN into a quiet one.
        return f"bitcast (i32 {type.to_bits(value)} to float)"
    return f"0x{struct.pack('>d', value).hex().upper()}"  # LLVM writes an f32, too, as the bits of a double.


class LlvmEmitter(ABC):
    """The base of the CPU's and CUDA's emitters. It passes LLVM values around as their text, such as "%v3".

    A subclass says where arguments come from, and adds a method `emit_<op>` for each op of its own.
    """

    def __init__(self, lowering: Lowering) -> None:
        self.lowering, self.rules = lowering, lowering.target.rules
        self.declarations: dict[str, str] = {}  # The functions and the metadata that the body refers to, by name.
        # The instructions of the entry basic block.
        self.entry: list[str] = []
        # The instructions and the labels that follow the entry basic block.
        self.lines: list[str] = []
        # The text for each node, buffer and label that has been emitted.
        self.names: dict[Any, str] = {}
        self.loops: list[tuple[str, str]] = []  # For each open loop, the labels that `continue` and `break` jump to.
        self.counter = 0

    # ------------------------------------------------------------ what a target decides

    @abstractmethod
    def word(self, number: int) -> str:
        """Emits a read of the task's word with this number, and returns it as an i64."""

    @abstractmethod
    def base_address(self, buffer: Buffer) -> str:
        """Emits a pointer to a global, scratch or shared buffer, once for each, in the entry basic block."""

    def pointer_type(self, buffer: Buffer) -> str:
        return "ptr"

    def metadata(self, buffer: Buffer, is_load: bool) -> str:
        """Returns the text that follows a plain load or store of a buffer."""
        return ""

    def ordering(self, buffer: Buffer) -> str:
        """Returns the scope and the memory ordering of an atomic on a buffer."""
        return "monotonic"

    def weights(self, branch: Node) -> str:
        """Returns the metadata that says how likely the first arm of an `if` is."""
        return ""

    def back_edge(self, loop: Node) -> str:
        """Returns the metadata for the branch that repeats a loop."""
        return ""

    # ------------------------------------------------------------ text

    def body(self) -> str:
        return "\n".join(["entry:", *self.entry, *self.lines])

    def fresh(self, stem: str = "v") -> str:
        """Returns a new name for a value or a label."""
        self.counter += 1
        return f"{stem}{self.counter}"

    def do(self, instruction: str) -> None:
        """Emits an instruction that has no result."""
        self.lines.append(f"  {instruction}")

    def assign(self, instruction: str) -> str:
        """Emits an instruction, and returns the name of its result."""
        self.counter += 1
        self.lines.append(f"  %v{self.counter} = {instruction}")
        return f"%v{self.counter}"

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")

    def jump(self, label: str, then: str | None = None) -> None:
        """Ends the basic block with a jump, and begins the basic block `then`, or else an unreachable one."""
        self.do(f"br label %{label}")
        self.label(then or self.fresh("unreached"))

    def branch(self, condition: str, yes: str, no: str, then: str, weights: str = "") -> None:
        """Ends the basic block with a conditional branch, and begins the basic block `then`."""
        self.do(f"br i1 {condition}, label %{yes}, label %{no}{weights}")
        self.label(then)

    def call(self, result: str, function: str, *args: str, flags: str = "") -> str:
        """Emits a call, and declares the function at its first use. Each argument has its type, as in "i32 7"."""
        if function not in self.declarations:
            # A vector type, such as "<8 x i32>", has spaces of its own.
            types = (arg[: arg.index(">") + 1] if arg[0] == "<" else arg.split(" ")[0] for arg in args)
            self.declarations[function] = f"declare {result} @{function}({', '.join(types)})"
        instruction = f"call {flags}{result} @{function}({', '.join(args)})"
        if result != "void":
            return self.assign(instruction)
        self.do(instruction)
        return ""

    def alloca(self, type: str) -> str:
        name = f"%{self.fresh('local')}"
        self.entry.append(f"  {name} = alloca {type}")
        return name

    def once(self, key: Any, make: Callable[[], str]) -> str:
        """Returns the value for `key`. `make()` emits it once, in the entry basic block, to dominate all its uses."""
        if key not in self.names:
            lines, self.lines = self.lines, self.entry
            self.names[key] = make()
            self.lines = lines
        return self.names[key]

    # ------------------------------------------------------------ values and memory

    def value(self, node: Node) -> str:
        """Returns the LLVM operand for a leaf, or for a node that has been emitted."""
        if node.op is ops.CONST:
            return literal(node.type, node.attr)
        if node.op is ops.ARGUMENT:
            return self.once((node.attr, node.type), lambda: self.argument(node.attr, node.type))
        return self.names[node]

    def argument(self, word: Word, type: Type) -> str:
        """Emits a read of a word, and converts its bits to `type`."""
        bits = self.word(self.lowering.words[word])
        if type.bits < 64:
            bits = self.assign(f"trunc i64 {bits} to i{type.bits}")
        return self.assign(f"bitcast i{type.bits} {bits} to {llvm_type(type)}") if type.is_float else bits

    def base(self, buffer: Buffer) -> str:
        """Returns the pointer to a buffer's first cell."""
        if buffer.space is not Space.LOCAL:
            return self.once(buffer, lambda: self.base_address(buffer))
        type = f"[{buffer.cells} x {stored_type(buffer.type)}]" if buffer.shape else llvm_type(buffer.type)
        return self.once(buffer, lambda: self.alloca(type))

    def pointer(self, access: Node, args: list[str]) -> str:
        """Emits the address of an access's cell, and returns it with its type. `args` are the access's operands."""
        buffer: Buffer = access.attr
        pointer = f"{self.pointer_type(buffer)} {self.base(buffer)}"
        if not buffer.shape:
            return pointer
        offset = f"{llvm_type(access.args[0].type)} {args[0]}"
        cell = self.assign(f"getelementptr {stored_type(buffer.type)}, {pointer}, {offset}")
        return f"{self.pointer_type(buffer)} {cell}"

    def alias_tag(self, buffer: Buffer | None) -> str:
        """Returns the metadata that tells LLVM that a buffer overlaps no other.

        It uses type-based alias analysis, with a made-up type for each buffer. The buffers that may overlap must all
        pass None, and so share one type.
        """
        if (buffer, "tag") not in self.names:
            number = _FIRST_TAG + 2 * len(self.declarations)  # A buffer takes two numbers: for its type and its tag.
            type = f'!{number} = !{{!"buffer{number}", !{{!"memory"}}, i64 0}}'
            self.declarations[f"!{number}"] = f"{type}\n!{number + 1} = !{{!{number}, !{number}, i64 0}}"
            self.names[buffer, "tag"] = f", !tbaa !{number + 1}"
        return self.names[buffer, "tag"]

    def emit_load(self, node: Node, args: list[str]) -> str:
        is_byte = node.type is u1 and not node.attr.is_slot
        type = "i8" if is_byte else llvm_type(node.type)
        value = self.assign(f"load {type}, {self.pointer(node, args)}{self.metadata(node.attr, True)}")
        return self.assign(f"icmp ne i8 {value}, 0") if is_byte else value

    def emit_store(self, node: Node, args: list[str]) -> None:
        value = f"{llvm_type(node.attr.type)} {args[-1]}"
        if node.attr.type is u1 and not node.attr.is_slot:
            value = f"i8 {self.assign(f'zext {value} to i8')}"
        self.do(f"store {value}, {self.pointer(node, args)}{self.metadata(node.attr, False)}")

    # ------------------------------------------------------------ nodes

    def region(self, region: Region) -> None:
        for node in region:
            self.names[node] = self.node(node, [self.value(arg) for arg in node.args])

    def node(self, node: Node, args: list[str]) -> str:
        """Emits one node, given its operands. Returns its value, or "" if it has none."""
        if not node.op.types:
            return getattr(self, f"emit_{node.op.name}")(node, args) or ""
        emit = self.rules[key_of(node)].emit
        if not isinstance(emit, str):
            return emit(self, node, args) or ""
        no_wrap = ""
        if node.hints and Hint.NO_WRAP in node.hints:
            no_wrap = "nsw " if node.type.is_signed else "nuw "
        return self.assign(
            emit.format(
                *args,
                t=llvm_type(node.args[-1].type),
                r=llvm_type(node.type),
                condition=llvm_type(node.args[0].type),
                ones=literal(node.type, -1) if node.op is ops.NOT else "",
                wrap=no_wrap,
                fast=_FAST_MATH if node.attr is True else "",
            )
        )

    def emit_if(self, node: Node, args: list[str]) -> None:
        yes, no, end = self.fresh("then"), self.fresh("else"), self.fresh("join")
        self.branch(args[0], yes, no if node.regions[1] else end, then=yes, weights=self.weights(node))
        self.region(node.regions[0])
        if node.regions[1]:
            self.jump(end, then=no)
            self.region(node.regions[1])
        self.jump(end, then=end)

    def loop_body(self, node: Node, again: str, end: str) -> None:
        """Emits the region of a loop, in which `continue` jumps to `again` and `break` jumps to `end`."""
        self.loops.append((again, end))
        self.region(node.regions[0])
        self.loops.pop()

    def emit_loop(self, node: Node, args: list[str]) -> None:
        top, end = self.fresh("loop"), self.fresh("done")
        self.jump(top, then=top)
        self.loop_body(node, top, end)
        self.do(f"br label %{top}{self.back_edge(node)}")
        self.label(end)

    def emit_for(self, node: Node, args: list[str]) -> None:
        top, body, step, end = (self.fresh(stem) for stem in ("for", "body", "step", "done"))
        type, sign = llvm_type(node.type), "s" if node.type.is_signed else "u"
        counter = self.alloca(type)
        self.do(f"store {type} {args[0]}, ptr {counter}")
        self.jump(top, then=top)
        index = self.names[node] = self.assign(f"load {type}, ptr {counter}")
        self.branch(self.assign(f"icmp {sign}lt {type} {index}, {args[1]}"), body, end, then=body)
        self.loop_body(node, step, end)
        self.jump(step, then=step)
        # The index is below the end here, so adding 1 cannot wrap.
        self.do(f"store {type} {self.assign(f'add n{sign}w {type} {index}, 1')}, ptr {counter}")
        self.do(f"br label %{top}{self.back_edge(node)}")
        self.label(end)

    def emit_labelled(self, node: Node, args: list[str]) -> None:
        end = self.names[node.attr] = self.fresh("after")
        self.region(node.regions[0])
        self.jump(end, then=end)

    def emit_leave(self, node: Node, args: list[str]) -> None:
        self.jump(self.names[node.attr])

    def emit_break(self, node: Node, args: list[str]) -> None:
        self.jump(self.loops[-1][1])

    def emit_continue(self, node: Node, args: list[str]) -> None:
        self.jump(self.loops[-1][0])
