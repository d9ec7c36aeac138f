"""Interval analysis on the host: bounds a launch's integers, and so the cells that it may touch, from its arguments.

A tape uses these *footprints* to save only what later launches overwrite. With the argument `t = 5`:

    parallel i in 0..100: u[t + 1, i] = u[t, i]     reads u[5:6, 0:100], and writes u[6:7, 0:100]
"""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from quadrants_codegen.autodiff.prepare import flattened
from quadrants_codegen.autodiff.structure import Structure
from quadrants_codegen.autodiff.to_be_recorded import is_unrepeatable
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Kernel, Node, axes, extent, used_values, walk, writes
from quadrants_codegen.ir.ops import Effect, Op

Interval = tuple[int, int]  # The least and the greatest value.
Box = tuple[Interval, ...]  # For each axis, the first index and the one after the last.


def _product(a: Interval, b: Interval) -> Interval:
    corners = [x * y for x in a for y in b]
    return min(corners), max(corners)


# Interval arithmetic: the bounds on an op's result, given those on its operands. None means that nothing is known.
_ARITHMETIC: dict[Op, Callable[..., Interval | None]] = {
    ops.ADD: lambda a, b: (a[0] + b[0], a[1] + b[1]),
    ops.SUB: lambda a, b: (a[0] - b[1], a[1] - b[0]),
    ops.MUL: _product,
    ops.MIN: lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    ops.MAX: lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    ops.CAST: lambda a: a,
    ops.SELECT: lambda condition, a, b: (min(a[0], b[0]), max(a[1], b[1])),
    ops.FLOOR_MOD: lambda a, b: (0, b[1] - 1) if b[0] > 0 else None,
    ops.FLOOR_DIV: lambda a, b: (a[0] // b[0], a[1] // b[0]) if 0 < b[0] == b[1] else None,
}


class Intervals(dict[Node, Interval]):
    """Maps each integer value of one launch to its bounds, on demand. An unknown value has the range of its type."""

    def __init__(self, arguments: Mapping[Node, int], loop_bounds: Mapping[Node, tuple[Node, Node]]) -> None:
        super().__init__({word: (value, value) for word, value in arguments.items()})
        self.loop_bounds = loop_bounds

    def __missing__(self, value: Node) -> Interval:
        found, type = self._bound(value), value.type
        # A value that may leave its type's range wraps around, and so could be anything.
        fits = found and type.lowest <= found[0] and found[1] <= type.highest
        return self.setdefault(value, found if found and fits else (type.lowest, type.highest))

    def _bound(self, value: Node) -> Interval | None:
        """Returns the bounds on a value as if integers never overflowed, or None if nothing is known."""
        op = value.op
        if op is ops.CONST:
            return int(value.attr), int(value.attr)
        if value in self.loop_bounds:
            begin, end = (self[bound] for bound in self.loop_bounds[value])
            return begin[0], max(begin[0], end[1] - 1)
        if op.effect is not Effect.PURE or any(arg.type.is_float for arg in value.args):
            return None
        operands = [self[arg] for arg in value.args]
        if op.evaluate and all(low == high for low, high in operands):
            given = [arg.type.convert(low) for arg, (low, _) in zip(value.args, operands)]
            with np.errstate(all="ignore"):
                exact = int(op.evaluate(*given, *([value.type] if op in ops.CONVERSIONS else [])))
            return exact, exact
        return _ARITHMETIC[op](*operands) if op in _ARITHMETIC else None


class Footprint:
    """The indices of a set of accesses to global buffers, from which each launch gets a box for each buffer."""

    def __init__(self, accesses: Iterable[Node]) -> None:
        # For each buffer and each of its axes, the indices that are used along it.
        self.columns: dict[Buffer, list[dict[Node, None]]] = {}
        for access in accesses:
            if access.attr.space is Space.GLOBAL:
                columns = self.columns.setdefault(access.attr, [{} for _ in access.attr.shape])
                for column, index in zip(columns, access.indices):
                    column[index] = None

    def boxes(self, intervals: Intervals) -> dict[Buffer, Box]:
        """Returns, for each buffer, a box around the cells that the accesses may reach. Empty boxes are left out."""
        found = {}
        for buffer, columns in self.columns.items():
            box = []
            for axis, column in enumerate(columns):
                lows, highs = zip(*map(intervals.__getitem__, column))
                # Clip the box to the array. An extent is known exactly, so both of its bounds are equal.
                box.append((max(min(lows), 0), min(max(highs) + 1, intervals[extent(buffer, axis)][0])))
            if all(begin < end for begin, end in box):
                found[buffer] = tuple(box)
        return found


def loop_bounds(structure: Structure) -> dict[Node, tuple[Node, Node]]:
    """Maps the index of each `for` and of each parallel axis to its begin and its end."""
    found = {}
    for node in walk(structure.body):
        if node.op is ops.FOR:
            found[node] = axes(node)[0]
        elif node.op is ops.INDEX and (loop := structure.parallel(node)):
            found[node] = axes(loop)[node.attr]
    return found


class KernelFootprint:
    """The footprints of all of a kernel's reads and of all of its writes."""

    def __init__(self, kernel: Kernel) -> None:
        structure = Structure(flattened(kernel, {}))
        accesses = [access for nodes in structure.accesses.values() for access in nodes]
        self.reads = Footprint(access for access in accesses if access.op is not ops.STORE)
        self.writes = Footprint(filter(writes, accesses))
        self.loop_bounds = loop_bounds(structure)
        # Whether a second launch from the same state gives the same result, apart from rounding.
        self.is_repeatable = not any(
            node.op is ops.CLOCK or (is_unrepeatable(node) and structure.is_contended(node))
            for node in used_values(structure.body)
        )
