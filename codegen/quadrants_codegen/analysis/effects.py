"""What code does, in summary, and which functions it can reach."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Function, Message
from quadrants_codegen.ir.nodes import Node, Region, walk
from quadrants_codegen.ir.ops import Effect, Op


@dataclass(eq=False, repr=False)
class Effects:
    """The summary of one region, without the functions that it calls. Dicts serve as sets that keep their order."""

    size: int = 0  # In nodes.
    ops: set[Op] = field(default_factory=set)
    buffers: dict[Buffer, None] = field(default_factory=dict)  # Those that it accesses, or takes a word of.
    read: set[Buffer] = field(default_factory=set)
    written: set[Buffer] = field(default_factory=set)
    updated: set[Buffer] = field(default_factory=set)  # Those on which it does atomics.
    scalars: dict[Node, None] = field(default_factory=dict)
    messages: dict[Message, None] = field(default_factory=dict)
    calls: Counter[Function] = field(default_factory=Counter)


def effects_of(region: Region) -> Effects:
    found = Effects()
    by_effect = {Effect.READ: found.read, Effect.WRITE: found.written, Effect.UPDATE: found.updated}
    for node in walk(region):
        found.size += 1
        found.ops.add(node.op)
        for arg in node.args:
            if arg.op is ops.ARGUMENT and arg.attr.role == "scalar":
                found.scalars[arg] = None
            elif arg.op is ops.ARGUMENT and arg.attr.buffer:
                found.buffers[arg.attr.buffer] = None
        if node.op.effect in by_effect:
            found.buffers[node.attr] = None
            by_effect[node.op.effect].add(node.attr)
        elif node.op is ops.CALL:
            found.calls[node.attr.function] += 1
        elif type(node.attr) is Message:
            found.messages[node.attr] = None
    found.read |= found.updated
    found.written |= found.updated
    return found


class CallGraph:
    """The functions that a region can reach, each with the summary of its own body."""

    def __init__(self, region: Region) -> None:
        self.root = effects_of(region)
        self.functions: dict[Function, Effects] = {}
        pending = list(self.root.calls)
        for function in pending:
            if function not in self.functions:
                self.functions[function] = effects_of(function.body)
                pending += self.functions[function].calls
        self._reached: dict[Function, dict[Function, None]] = {}

    def __iter__(self) -> Iterator[Effects]:
        return iter((self.root, *self.functions.values()))

    def reached(self, function: Function) -> dict[Function, None]:
        """The functions that `function` calls, directly or through others."""
        if function not in self._reached:
            found = self._reached[function] = dict.fromkeys(pending := list(self.functions[function].calls))
            for callee in pending:
                new = [other for other in self.functions[callee].calls if other not in found]
                found.update(dict.fromkeys(new))
                pending += new
        return self._reached[function]

    def inlined_size(self) -> int:
        """How many nodes the region's calls would become if they were inlined. A recursive function counts once."""

        @functools.cache
        def size(function: Function) -> int:
            code = self.functions[function]
            calls = (n * size(callee) for callee, n in code.calls.items() if callee not in self.reached(callee))
            return code.size + sum(calls)

        return sum(count * size(function) for function, count in self.root.calls.items())

    def cycle(self, function: Function) -> tuple[Function, ...]:
        """The functions that recurse together with `function`, in a fixed order. Empty if it does not recurse."""
        if function not in (reached := self.reached(function)):
            return ()
        return tuple(other for other in self.functions if other in reached and function in self.reached(other))
