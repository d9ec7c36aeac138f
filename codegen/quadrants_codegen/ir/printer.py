"""Prints the IR as text, which `parser` reads back.

The *canonical* text numbers all names, and leaves out source positions and the text of messages. Kernels that differ
only in those have the same canonical text, which makes it the key of the kernel cache.
"""

import dataclasses
import re
from collections import Counter
from typing import Any

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Call, Function, Label, Message, Word
from quadrants_codegen.ir.nodes import Kernel, Node, Property, Region
from quadrants_codegen.ir.types import void

_COMMENT_COLUMN = 60


def to_text(kernel: Kernel, canonical: bool = False, marked: Node | None = None) -> str:
    """Returns the text of a kernel. If `marked` is given, a comment points at that node, unless the text is canonical.

    A task is printed without the bodies of the functions that it calls, since those are tasks of their own.
    """
    return _Printer(canonical, marked).kernel(kernel)


def _stem(source_name: str) -> str:
    """Returns a name from the source, with only the characters that the grammar allows."""
    stem = re.sub(r"[^\w.]+", "_", source_name).strip("_.")
    return f"_{stem}" if stem.isdecimal() else stem  # Plain numbers are reserved for things without a name.


class _Printer:
    """Prints one kernel. It names each value, buffer, label, function and message at its first appearance."""

    def __init__(self, canonical: bool, marked: Node | None) -> None:
        self.canonical, self.marked = canonical, marked
        self.names: dict[Any, str] = {}
        self.counts: Counter[str] = Counter()  # How many names have been made from each stem.
        self.declarations: list[str] = []
        self.functions: list[Function] = []
        self.lines: list[str] = []

    def kernel(self, kernel: Kernel) -> str:
        self.names |= {node: f"${number}" for number, node in enumerate(kernel.scalars)}
        parameters = [f"{self.names[node]}: {node.type}" for node in kernel.scalars]
        parameters += map(self.buffer, kernel.buffers)
        results = ", ".join(map(self.buffer, kernel.results))
        properties = ", ".join(each.name.lower() for each in Property if each in kernel.properties)
        name = "_" if self.canonical else re.sub(r"\W", "_", kernel.name) or "_"
        self.lines.append(f"kernel {name}({', '.join(parameters)}) -> ({results}) [{properties}]")
        self.region(kernel.body, "  ")
        for function in self.functions:  # The list grows as calls are printed.
            signature = [*map(str, function.parameters), *map(self.buffer, function.references)]
            results = ", ".join(map(str, function.results))
            self.lines.append(f"function {self.names[function]}({', '.join(signature)}) -> ({results})")
            if Property.TASK not in kernel.properties:
                self.region(function.body, "  ")
        return "\n".join([*self.declarations, *self.lines, ""])

    def name(self, thing: object, sigil: str, source_name: str = "") -> str:
        """Gives `thing` a unique name, and returns that name.

        A thing without a name in the source is numbered, as in `%3`. Others keep that name, as in `@x`, and get a
        number if it is taken, as in `@x'1`.
        """
        stem = sigil + _stem(source_name) if source_name and not self.canonical else sigil
        number = self.counts[stem]
        self.counts[stem] += 1
        if stem == sigil:
            self.names[thing] = f"{stem}{number}"
        else:
            self.names[thing] = f"{stem}'{number}" if number else stem
        return self.names[thing]

    def buffer(self, buffer: Buffer) -> str:
        """Returns the name of a buffer, and declares the buffer at its first use."""
        if buffer not in self.names:
            shape = ", ".join("?" if extent is None else str(extent) for extent in buffer.shape)
            details = f" strides {list(buffer.strides)}" if buffer.strides is not None else ""
            details += f" pitch {buffer.pitch}" if buffer.pitch else ""
            details += f" of {self.buffer(buffer.of)}" if buffer.of else ""
            name = self.name(buffer, "@", buffer.name)
            self.declarations.append(f"{buffer.space.value} {name}: {buffer.type}[{shape}]{details}")
        return self.names[buffer]

    def leaf(self, node: Node) -> str:
        """Returns the text of an operand that has no name yet, which in valid IR is a constant or an argument."""
        if node.op is ops.CONST:
            is_nan = node.attr != node.attr  # A NaN is printed with its bits, since NaNs differ in sign and payload.
            value = f"nan {node.type.to_bits(node.attr):#x}" if is_nan else node.attr.item()
            text = f"{node.type}({value})"
        elif node.op is not ops.ARGUMENT:
            return self.name(node, "%")  # The verifier is showing a value that is used before it is made.
        else:
            role, buffer, axis = node.attr
            text = f"{role}({self.buffer(buffer)}, {axis})" if buffer else f"{role}()"
        self.names[node] = text
        return text

    def attribute(self, attr: Any) -> str:
        """Returns the text of an attribute, which is a Python expression apart from the sigils."""
        if isinstance(attr, Buffer):
            return self.buffer(attr)
        if isinstance(attr, Label):
            return self.names.get(attr) or self.name(attr, "^")
        if isinstance(attr, Call):
            if attr.function not in self.names:
                self.name(attr.function, "&", attr.function.name)
                self.functions.append(attr.function)
            return ", ".join([self.names[attr.function], *map(self.buffer, attr.references)])
        if isinstance(attr, Message):  # Code depends only on which nodes share a message, and not on its text.
            if attr in self.names or self.canonical:
                return self.names.get(attr) or self.name(attr, "message")
            return f"{self.name(attr, 'message')}({', '.join(map(repr, attr.parts))})"
        if dataclasses.is_dataclass(attr) and not isinstance(attr, ops.Op):
            given = [each.name for each in dataclasses.fields(attr) if getattr(attr, each.name) != each.default]
            members = ", ".join(f"{name}={self.attribute(getattr(attr, name))}" for name in given)
            return f"{type(attr).__name__}({members})"
        if isinstance(attr, tuple):
            items = ", ".join(map(self.attribute, attr))
            if len(attr) == 1:
                items += ","
            return f"Word({items})" if isinstance(attr, Word) else f"({items})"
        return repr(attr)

    def region(self, region: Region, indent: str) -> None:
        """Appends a line for each node. Every kernel is printed for its cache key, so common lookups are inlined."""
        names = self.names
        line = None  # The source line that the latest comment has named.
        for node in region:
            op, attr = node.op, node.attr
            args = [names.get(arg) or self.leaf(arg) for arg in node.args]
            if type(attr) is Buffer and op.effect in ops.ACCESSES:
                rank = len(args) - (op.arity or 0)
                args[:rank] = [f"{names.get(attr) or self.buffer(attr)}[{', '.join(args[:rank])}]"]
                text = f"{op.name} {', '.join(args)}"
            else:
                text = f"{op.name} {', '.join(args)}" if args else op.name
                if attr is True:
                    text += " {fast}"
                elif attr is not None and attr is not False:
                    text += f" {{{self.attribute(attr)}}}"
            for hint in node.hints:
                text += f" !{hint.name.lower()}"
            if node.type is not void or op is ops.CALL:
                text = f"{names.get(node) or self.name(node, '%')}: {node.type.name} = {text}"
            if not self.canonical:
                comment = "<-- here" if node is self.marked else ""
                if node.position and node.position.line != line:
                    line = node.position.line
                    comment = f"{node.position.function}:{line} {comment}".rstrip()
                text = f"{text:{max(0, _COMMENT_COLUMN - len(indent))}}  # {comment}" if comment else text
            self.lines.append(indent + text)
            if node.regions:
                for number, inner in enumerate(node.regions):
                    if number and inner:
                        self.lines.append(f"{indent}else")
                    self.region(inner, indent + "  ")
