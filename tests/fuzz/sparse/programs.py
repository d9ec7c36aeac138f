"""Random programs. Each statement is source text and its effect on the model, whatever the order of its iterations."""

import itertools
import math
import random
from typing import NamedTuple

import numpy as np

from tests.fuzz.sparse.model import Field, Node

EXTENTS = (1, 2, 2, 3, 4, 4, 5, 8, 8, 16)
MOST_CELLS = 1200
TALLIES = 64


class Statement(NamedTuple):
    lines: list[str]
    effect: object  # It takes the array `tallies`, to which a statement adds what it has seen.


def listed(items):
    return f"[{', '.join(map(str, items))}]"


def hashed(node, seed):
    """The cell that an integer `n` picks: as source text, and as a function."""
    steps = [(seed + 3 * axis + 1, seed * (axis + 2)) for axis in range(len(node.shape))]
    text = [f"(n * n * {a} + n // 2 + {b}) % {extent}" for (a, b), extent in zip(steps, node.shape)]
    return text, lambda n: tuple((n * n * a + n // 2 + b) % extent for (a, b), extent in zip(steps, node.shape))


class Program:
    def __init__(self, seed, checks_bounds):
        self.random, self.checks_bounds = random.Random(seed), checks_bounds
        self.root, self.nodes, self.fields, self.declarations = Node("qd.root"), [], [], []
        self.rank = self.random.randint(1, 3)
        leaf = self.grid() if self.random.random() < 0.4 else self.branch(self.root)
        for _ in range(2):
            self.place(leaf)
        choice = self.random.random()
        if choice < 0.4:
            self.place(self.branch(self.random.choice([self.root, *self.nodes])))
        else:  # The same blocks in another tree, or the same shape in other blocks.
            self.place(self.twin(leaf, merges=choice < 0.6))

    # ------------------------------------------------------------ trees

    def add_node(self, parent, kind, extents):
        self.nodes.append(node := Node(f"node{len(self.nodes)}", parent, kind, extents))
        sizes = listed(extents.values())
        if kind == "dynamic":
            sizes = f"{sizes[1:-1]}, {self.random.choice([None, 1, 2, 4, 5, 8])}"
        self.declarations.append(f"{node.name} = {parent.name}.{kind}(qd.axes(*{list(extents)}), {sizes})")
        return node

    def branch(self, node):
        choose = self.random
        for _ in range(choose.randint(1, 4)):
            kind = choose.choice(["dense", "dense", "pointer", "pointer", "bitmasked", "dynamic"])
            unused = [axis for axis in range(self.rank + 1) if axis not in node.sizes]
            if kind == "dynamic" and unused:
                extents = {choose.choice(unused): choose.choice([3, 7, 16, 21])}
            else:
                kind = kind.replace("dynamic", "pointer")
                axes = range(self.rank) if choose.random() < 0.7 else [choose.randrange(self.rank)]
                extents = {axis: choose.choice(EXTENTS) for axis in axes}
            if math.prod(node.shape) * math.prod(extents.values()) <= MOST_CELLS:
                node = self.add_node(node, kind, extents)
        return node if node.sparse else self.add_node(node, "pointer", {0: 2})

    def grid(self):
        """The usual tree, whose blocks the CPU runs in vector lanes."""
        choose, node = self.random, self.root
        for _ in range(choose.randint(1, 2) if self.rank < 3 else 1):
            node = self.add_node(node, "pointer", {axis: choose.randint(2, 3) for axis in range(self.rank)})
        block = choose.choice([(2, 4, 4), (2, 2, 8), (1, 2, 4), (1, 4, 2), (1, 2, 16)])[-self.rank :]
        return self.add_node(node, choose.choice(["dense", "dense", "bitmasked"]), dict(enumerate(block)))

    def twin(self, node, merges):
        if node is self.root:
            return node
        if merges and node.parent.parent and "dynamic" not in (node.kind, node.parent.kind):
            above = node.parent
            extents = {axis: above.own.get(axis, 1) * node.own.get(axis, 1) for axis in sorted({*above.own, *node.own})}
            return self.add_node(self.twin(above.parent, False), self.random.choice([node.kind, above.kind]), extents)
        return self.add_node(self.twin(node.parent, merges), node.kind, node.own)

    def place(self, node):
        choose, name = self.random, f"field{len(self.fields)}"
        offset = [choose.choice([0, -3, -8, 5]) for _ in node.shape] if choose.random() < 0.4 else [0] * len(node.shape)
        dtype, entries = choose.choice(["i32", "i32", "f32", "i64"]), choose.choice([0, 0, 0, 2])
        self.fields.append(Field(name, node, dtype, entries, offset))
        made = f"qd.Vector.field({entries}, qd.{dtype})" if entries else f"qd.field(qd.{dtype})"
        self.declarations += [f"{name} = {made}", f"{node.name}.place({name}, offset={offset})"]

    def sparse_node(self, *kinds):
        nodes = [node for node in self.nodes if node.kind in kinds]
        return self.random.choice(nodes) if nodes else None

    # ------------------------------------------------------------ statements

    def element(self, field, index):
        return field.name + listed(f"{k} + {first}" for k, first in zip(index, field.offset))

    def value(self, field, index):
        return f"qd.i32({self.element(field, index)}{'.sum()' * bool(field.entries)})"

    def heading(self, loop):
        option = self.random.choice(["serialize", "vectorize", "vectorize", *[None] * 3])
        return [f"qd.loop_config({option}=True)"] * bool(option) + [loop]

    def scatter(self, may_read=True):
        """Many iterations add to a box of cells each, or read one."""
        field, count = self.random.choice(self.fields), self.random.choice([1, 3, 10, 60])
        text, pick = hashed(field.node, self.random.randrange(9))
        box = [self.random.randint(1, min(3, extent)) for extent in field.node.shape]
        shifts = [each for each in itertools.product(*map(range, box)) if self.random.random() < 0.97][:27]
        most = [extent - size for extent, size in zip(field.node.shape, box)]
        lines = [f"    k{axis} = qd.min({k}, {last})" for axis, (k, last) in enumerate(zip(text, most))]
        only_reads = may_read and self.random.random() < 0.3
        is_looped = not only_reads and len(shifts) == math.prod(box) and self.random.random() < 0.4
        if is_looped:
            index = [f"k{axis} + shift[{axis}]" for axis in range(len(box))]
            lines.append(f"    for shift in qd.grouped(qd.ndrange(*{box})):")
            lines.append(f"        {self.element(field, index)} += n % 3")
        for number, shift in enumerate(shifts if not is_looped else ()):
            index = [f"k{axis} + {by}" for axis, by in enumerate(shift)]
            read = f"    tallies[{number}] += {self.value(field, index)}"
            lines.append(read if only_reads else f"    {self.element(field, index)} += n % 3")

        def effect(tallies):
            for n, (number, shift) in itertools.product(range(count), enumerate(shifts)):
                if only_reads:
                    tallies[number] += field.read(tuple(np.minimum(pick(n), most) + shift))
                else:
                    field.write(tuple(np.minimum(pick(n), most) + shift), n % 3, True)

        return Statement(self.heading(f"for n in range({count}):") + lines, effect)

    def neighbour(self, source, field):
        """A cell of `field` for each of `source`: its index as source text, and as a function."""
        rank, choose = len(source.node.shape), self.random
        is_own = choose.random() < 0.35
        moves = [
            (min(axis, rank - 1), 1, 0) if is_own else (min(axis, rank - 1), choose.choice([1] * 7 + [2]), by)
            for axis in range(len(field.node.shape))
            for by in [choose.choice([0, 0, 1, -1, 1, -1, 2, -3, 4, 8])]
        ]
        own = [f"(I[{axis}] - {source.offset[axis]})" for axis, _, _ in moves]
        text = [f"{k}{f' // {ratio}' * (ratio > 1)} + {by}" for k, (_, ratio, by) in zip(own, moves)]
        test = " and ".join(f"0 <= {k} < {extent}" for k, extent in zip(text, field.node.shape))
        return text, test, lambda index: tuple(index[axis] // ratio + by for axis, ratio, by in moves)

    def stencil(self):
        """A loop over one field reads its neighbours in another, and writes to a third."""
        source, target = self.random.choice(self.fields), self.random.choice(self.fields)
        is_dense = self.random.random() < 0.25  # Whether the loop runs over all cells.
        others = [field for field in self.fields if field is not target]
        reads = [(field, *self.neighbour(source, field)) for field in self.random.choices(others, k=3)]
        text, test, move = self.neighbour(source, target)
        last = source.node.sparse[-1] if source.node.sparse else None
        is_shared = last in target.node.sparse
        if adds := self.random.random() < 0.6:
            if is_shared and last.kind == "bitmasked":  # The loop may or may not see the cells that it activates.
                adds = False
        if not adds:
            target = self.random.choice(source.node.fields)
            reads = [read for read in reads if read[0] is not target]
            text = [f"I[{axis}] - {first}" for axis, first in enumerate(source.offset)]
            test, move = "True", lambda index: index
        lines = ["    total = 1"]
        for field, index, fits, _ in reads:
            # A read beyond the first node gives 0, if that is a pointer with all the axes.
            top = field.node.sparse[0] if field.node.sparse and not self.checks_bounds else self.root
            needs_test = top.kind != "pointer" or top.parent is not self.root or top.axes != field.node.axes
            lines += [f"    if {fits if needs_test else True}:", f"        total += {self.value(field, index)}"]
        element = self.element(target, text)
        kept = f"{element} * 0 + " * (self.random.random() < 0.5)
        lines += [f"    if {test}:", f"        {element} {'+= ' if adds else f'= {kept}'}total % 5"]

        def effect(tallies):
            for index in np.ndindex(source.node.shape) if is_dense else source.node.cells():
                total = 1 + sum(field.read(at(index)) for field, _, _, at in reads if field.holds(at(index)))
                if target.holds(move(index)):
                    target.write(move(index), total % 5, adds)

        ranges = ", ".join(f"({first}, {first + n})" for first, n in zip(source.offset, source.node.shape))
        loop = f"for I in qd.grouped({f'qd.ndrange({ranges})' if is_dense else source.name}):"
        return Statement(([loop] if is_shared and adds else self.heading(loop)) + lines, effect)

    def visit(self):
        """A loop over any node counts its cells."""
        node = self.random.choice(self.nodes)
        factors = [7**axis for axis in range(len(node.shape))]
        code = " + ".join(f"I[{axis}] * {factor}" for axis, factor in enumerate(factors))

        def effect(tallies):
            for index in node.cells():
                tallies[np.dot(index, factors) % TALLIES] += 1

        loop = self.heading(f"for I in qd.grouped({node.name}):")
        return Statement([*loop, f"    tallies[({code}) % {TALLIES}] += 1"], effect)

    def on_cells(self, node, cells, call, change):
        """`call` is made for some cells of the node `cells`, and `change` is its effect on one."""
        count, (text, pick) = self.random.choice([1, 4, 20]), hashed(cells, self.random.randrange(9))

        def effect(tallies):
            for n in range(count):
                change(tallies, n, pick(n))

        lines = self.heading(f"for n in range({count}):")
        return Statement([*lines, "    " + call.format(f"{node.name}, {listed(text)}")], effect)

    def ask(self):
        node = self.sparse_node("pointer", "bitmasked", "dynamic")
        is_list = node.kind == "dynamic"

        def change(tallies, n, index):
            tallies[n] += node.length(index) if is_list else node.active[index]

        call = "tallies[n] += qd.length({})" if is_list else "tallies[n] += qd.is_active({})"
        return self.on_cells(node, node.parent if is_list else node, call, change)

    def activate(self):
        node = self.sparse_node("pointer", "bitmasked", "dynamic")
        return self.on_cells(node, node, "qd.activate({})", lambda tallies, n, index: node.activate(index))

    def deactivate(self):
        node = self.sparse_node("pointer", "bitmasked", "dynamic")
        cells = node.parent if node.kind == "dynamic" else node
        return self.on_cells(node, cells, "qd.deactivate({})", lambda tallies, n, index: node.deactivate(index))

    def thin_out(self):
        """A loop over a node deactivates some of the cells that it visits."""
        if not (node := self.sparse_node("pointer", "bitmasked")):
            return self.deactivate()
        period = self.random.randint(1, 3)

        def effect(tallies):
            for index in node.cells():
                node.active[index] = sum(index) % period != 0
            node.settle()

        loop = self.heading(f"for I in qd.grouped({node.name}):")
        return Statement([*loop, f"    if I.sum() % {period} == 0:", f"        qd.deactivate({node.name}, I)"], effect)

    def append(self):
        """Several iterations append one value to each list, as far as it has room."""
        if not (fields := [field for field in self.fields if field.node.kind == "dynamic"]):
            return self.scatter()
        field, count = self.random.choice(fields), self.random.randint(1, 3)
        node, (text, pick) = field.node, hashed(field.node.parent, self.random.randrange(9))
        firsts = [first for axis, first in enumerate(field.offset) if axis != node.list_axis]
        whole = field.name + (listed(f"{k} + {first}" for k, first in zip(text, firsts)) if text else "")
        n = self.random.randrange(9)

        def effect(tallies):
            for _ in range(min(count, node.shape[node.list_axis] - node.length(pick(n)))):
                cell = list(pick(n))
                cell.insert(node.list_axis, node.length(pick(n)))
                field.write(tuple(cell), 4, False)

        room = f"qd.min({count}, {node.shape[node.list_axis]} - qd.length({node.name}, {listed(text)}))"
        lines = [*self.heading(f"for _ in range({room}):"), f"    {whole}.append(4)"]
        return Statement([line.replace("n * n", f"{n * n}").replace("n // 2", f"{n // 2}") for line in lines], effect)

    def statement(self):
        kinds = [self.scatter, self.stencil, self.visit, self.ask, self.activate, self.deactivate, self.thin_out]
        return self.random.choices([*kinds, self.append], [4, 6, 2, 1, 1, 2, 1, 2])[0]()

    def kernels(self, count):
        """The source of a module, and the statements of each of its kernels."""
        kernels = [[self.statement() for _ in range(self.random.randint(1, 3))] for _ in range(count)]
        kernels[0].insert(0, self.scatter(may_read=False))
        lines = list(self.declarations)
        for number, statements in enumerate(kernels):
            lines += ["@qd.kernel", f"def kernel{number}(tallies: qd.types.ndarray()):"]
            lines += [f"    {line}" for statement in statements for line in statement.lines]
        return "\n".join(lines), kernels
