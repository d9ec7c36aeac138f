"""Summaries of what code reads, writes and calls, and the call graph."""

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
    """The summary of one region. It does not include the bodies of the functions that the region calls.

    Dicts serve as sets that keep program order, so that the generated code is the same in every run.
    """

    size: int = 0  # The number of nodes.
    ops: set[Op] = field(default_factory=set)
    # The buffers that it accesses, or whose address, extent or stride it uses.
    buffers: dict[Buffer, None] = field(default_factory=dict)
    read: set[Buffer] = field(default_factory=set)
    written: set[Buffer] = field(default_factory=set)
    # The buffers with atomics. These also count as read and as written.
    updated: set[Buffer] = field(default_factory=set)
    # The scalar arguments that it uses.
    scalars: dict[Node, None] = field(default_factory=dict)
    messages: dict[Message, None] = field(default_factory=dict)
    # The number of call sites of each function.
    calls: Counter[Function] = field(default_factory=Counter)


def effects_of(region: Region) -> Effects:
    """Returns the summary of a region, including the regions within it."""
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
    """The functions that a region can reach, each with the summary of its own body.

    Iterating over the graph gives the region's summary, and then those of the functions.
    """

    def __init__(self, region: Region) -> None:
        self.root = effects_of(region)
        self.functions: dict[Function, Effects] = {}
        pending = list(self.root.calls)
        for function in pending:  # The list grows.
            if function not in self.functions:
                self.functions[function] = effects_of(function.body)
                pending += self.functions[function].calls
        self._reached: dict[Function, dict[Function, None]] = {}

    def __iter__(self) -> Iterator[Effects]:
        return iter((self.root, *self.functions.values()))

    def reached(self, function: Function) -> dict[Function, None]:
        """Returns the functions that `function` calls, directly or through others."""
        if function not in self._reached:
            pending = list(self.functions[function].calls)
            found = self._reached[function] = dict.fromkeys(pending)
            for callee in pending:  # The list grows.
                new = [other for other in self.functions[callee].calls if other not in found]
                found.update(dict.fromkeys(new))
                pending += new
        return self._reached[function]

    def inlined_size(self) -> int:
        """Returns about how many nodes inlining would add to the region.

        Calls of a recursive function from inside other functions are not expanded.
        """

        @functools.cache
        def size(function: Function) -> int:
            code = self.functions[function]
            calls = (n * size(callee) for callee, n in code.calls.items() if callee not in self.reached(callee))
            return code.size + sum(calls)

        return sum(count * size(function) for function, count in self.root.calls.items())

    def cycle(self, function: Function) -> tuple[Function, ...]:
        """Returns the functions that are mutually recursive with `function`, itself included, in a fixed order.

        They are its strongly connected component. The result is empty if the function is not recursive.
        """
        reached = self.reached(function)
        if function not in reached:
            return ()
        return tuple(other for other in self.functions if other in reached and function in self.reached(other))
