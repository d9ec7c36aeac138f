"""Emits one task as the body of an LLVM function, one lane at a time.

Requires: failures and layouts lowered, and ops legalised. Locals are allocas, which LLVM turns into registers.
A subclass says where arguments come from, and adds a method `emit_<op>` for each op that only it knows.
"""

import struct
from abc import ABC, abstractmethod
from typing import Any

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space, Word
from quadrants_codegen.ir.nodes import Hint, Node, Region
from quadrants_codegen.ir.types import Type, u1
from quadrants_codegen.target import Lowering, key_of

_FLOAT_NAMES = {16: "half", 32: "float", 64: "double"}
# Never `nnan` or `ninf`: fast math may not assume that NaN and infinity are absent.
_FAST_MATH = "reassoc contract "
_NO_WRAP = ("nuw ", "nsw ")
_FIRST_TAG = 100  # A target may number its own metadata below this.


def llvm_type(type: Type) -> str:
    element = _FLOAT_NAMES[type.bits] if type.is_float else f"i{type.bits}"
    return f"<{type.lanes} x {element}>" if type.lanes else element


def suffix(type: Type) -> str:
    """How the name of an overloaded intrinsic spells a type."""
    return f"v{type.lanes}" * bool(type.lanes) + type.element.name.replace("u", "i")


def stored_type(type: Type) -> str:
    """A u1 takes a byte in memory."""
    return "i8" if type is u1 else llvm_type(type)


def literal(type: Type, value: Any) -> str:
    if type.lanes:
        return f"splat ({llvm_type(type.element)} {literal(type.element, value)})"
    if not type.is_float:
        return str(int(value))
    if type.bits == 16:
        return f"0xH{type.to_bits(value):04X}"
    if value != value and type.bits == 32:  # Converting would quieten a signalling NaN.
        return f"bitcast (i32 {type.to_bits(value)} to float)"
    return f"0x{struct.pack('>d', value).hex().upper()}"


class LlvmEmitter(ABC):
    def __init__(
        self,
        lowering: Lowering,
    ) -> None:
        self.lowering, self.rules = lowering, lowering.target.rules
        self.declarations: dict[str, str] = {}  # By name.
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.names: dict[Any, str] = {}
        self.loops: list[tuple[str, str]] = []  # Where `continue` and `break` go.
        self.counter = 0

    # ------------------------------------------------------------ what a target decides

    @abstractmethod
    def word(self, number: int) -> str:
        """One of the task's words, as an i64."""

    @abstractmethod
    def base_address(self, buffer: Buffer) -> str:
        """A pointer to a global, scratch or shared buffer. Called once for each, with the entry block current."""

    def pointer_type(self, buffer: Buffer) -> str:
        return "ptr"

    def metadata(self, buffer: Buffer, is_load: bool) -> str:
        """What follows a plain load or store."""
        return ""

    def ordering(self, buffer: Buffer) -> str:
        """The scope and ordering of an atomic."""
        return "monotonic"

    def weights(self, branch: Node) -> str:
        """Metadata that says how likely the first arm of an `if` is."""
        return ""

    def back_edge(self, loop: Node) -> str:
        """Metadata for the branch that repeats a loop."""
        return ""

    # ------------------------------------------------------------ text

    def body(self) -> str:
        return "\n".join(["entry:", *self.entry, *self.lines])

    def fresh(self, hint: str = "v") -> str:
        self.counter += 1
        return f"{hint}{self.counter}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def assign(self, instruction: str) -> str:
        self.counter += 1
        self.lines.append(f"  %v{self.counter} = {instruction}")
        return f"%v{self.counter}"

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")

    def jump(self, label: str, then: str | None = None) -> None:
        """Ends the basic block, and begins `then`, or one that nothing reaches."""
        self.do(f"br label %{label}")
        self.label(then or self.fresh("unreached"))

    def branch(self, condition: str, yes: str, no: str, then: str, weights: str = "") -> None:
        self.do(f"br i1 {condition}, label %{yes}, label %{no}{weights}")
        self.label(then)

    def call(self, result: str, function: str, *args: str, flags: str = "") -> str:
        """Each argument is a type and a value. The function is declared on first use."""
        if function not in self.declarations:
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

    def once(self, key: Any, make: Any) -> str:
        """A value that is computed in the entry block, where everything can see it."""
        if key not in self.names:
            lines, self.lines = self.lines, self.entry
            self.names[key] = make()
            self.lines = lines
        return self.names[key]

    # ------------------------------------------------------------ values and memory

    def value(self, node: Node) -> str:
        if node.op is ops.CONST:
            return literal(node.type, node.attr)
        if node.op is ops.ARGUMENT:
            return self.once((node.attr, node.type), lambda: self.argument(node.attr, node.type))
        return self.names[node]

    def argument(self, word: Word, type: Type) -> str:
        bits = self.word(self.lowering.words[word])
        if type.bits < 64:
            bits = self.assign(f"trunc i64 {bits} to i{type.bits}")
        return self.assign(f"bitcast i{type.bits} {bits} to {llvm_type(type)}") if type.is_float else bits

    def base(self, buffer: Buffer) -> str:
        if buffer.space is not Space.LOCAL:
            return self.once(buffer, lambda: self.base_address(buffer))
        type = f"[{buffer.cells} x {stored_type(buffer.type)}]" if buffer.shape else llvm_type(buffer.type)
        return self.once(buffer, lambda: self.alloca(type))

    def pointer(self, access: Node, args: list[str]) -> str:
        """The typed pointer to the cell of an access whose operands are `args`."""
        buffer: Buffer = access.attr
        pointer = f"{self.pointer_type(buffer)} {self.base(buffer)}"
        if not buffer.shape:
            return pointer
        offset = f"{llvm_type(access.args[0].type)} {args[0]}"
        cell = self.assign(f"getelementptr {stored_type(buffer.type)}, {pointer}, {offset}")
        return f"{self.pointer_type(buffer)} {cell}"

    def alias_tag(self, buffer: Buffer | None) -> str:
        """To LLVM each buffer is a type of its own, so that it knows them apart. None is for all that may overlap."""
        if (buffer, "tag") not in self.names:
            number = _FIRST_TAG + 2 * len(self.declarations)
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
        if not node.op.types:
            return getattr(self, f"emit_{node.op.name}")(node, args) or ""
        emit = self.rules[key_of(node)].emit
        if not isinstance(emit, str):
            return emit(self, node, args) or ""
        return self.assign(
            emit.format(
                *args,
                t=llvm_type(node.args[-1].type),
                r=llvm_type(node.type),
                condition=llvm_type(node.args[0].type),
                ones=literal(node.type, -1) if node.op is ops.NOT else "",
                wrap=_NO_WRAP[node.type.is_signed] if node.hints and Hint.NO_WRAP in node.hints else "",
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
        top, body, step, end = (self.fresh(hint) for hint in ("for", "body", "step", "done"))
        type, sign = llvm_type(node.type), "s" if node.type.is_signed else "u"
        counter = self.alloca(type)
        self.do(f"store {type} {args[0]}, ptr {counter}")
        self.jump(top, then=top)
        index = self.names[node] = self.assign(f"load {type}, ptr {counter}")
        self.branch(self.assign(f"icmp {sign}lt {type} {index}, {args[1]}"), body, end, then=body)
        self.loop_body(node, step, end)
        self.jump(step, then=step)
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
