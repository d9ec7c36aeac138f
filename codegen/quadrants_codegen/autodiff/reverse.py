"""The reverse sweep: visits each region from its last node to its first, and propagates the adjoints.

A load adds to the adjoint of its cell. A store takes the adjoint of its cell, and leaves zero:

    v = x[i]          dw = y.grad[i]; y.grad[i] = 0
    w = sin(v)   ->   dv = cos(v) * dw
    y[i] = w          x.grad[i] += dv

The primal values, such as `v`, come from `Recomputer`. They do not outlive a trip of their loop, so each trip is
recomputed just before its own reverse sweep.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from quadrants_codegen.autodiff.checkpoints import copy_cells, each_cell
from quadrants_codegen.autodiff.liveness import BARRIERS, AdjointLiveness
from quadrants_codegen.autodiff.recomputation import Recomputer
from quadrants_codegen.autodiff.rules import Calculus, differentiable_operands, zero
from quadrants_codegen.autodiff.structure import Path
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.extents import count_iterations, extents_of
from quadrants_codegen.ir.nodes import Hint, Node, Region, accesses, const
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, i64, u1, u64
from quadrants_codegen.target import Unsupported


class ReverseOptions(NamedTuple):
    """The settings of the session and of the target that an adjoint depends on."""

    is_fast: bool  # Whether the arithmetic may be fused and reassociated.
    checks_nan: bool
    subgroup_size: int


class Candidate(NamedTuple):
    """The record of one value that was offered to an `atomic_min` or `atomic_max`.

    The candidate has won, and gets the gradient, if its key is not zero and equals its cell of `highest`.
    """

    key: Node
    highest: Buffer


@dataclass
class _Sweep:
    """The reverse sweep of one region, while it is being emitted."""

    # The region into which the sweep is emitted.
    code: Region
    # The primal's parallel loop around the region, if any.
    parallel: Node | None
    sums: dict[Node, Node] = field(default_factory=dict)  # What this region has added to the adjoints of its values.
    slots: dict[Node, Buffer] = field(default_factory=dict)  # The slots in which inner regions add to those adjoints.


class Reverser:
    """Emits the body of an adjoint kernel."""

    def __init__(
        self,
        liveness: AdjointLiveness,
        adjoints: Mapping[Buffer, Buffer],
        substitutes: Mapping[Node, Node],
        candidates: Mapping[Node, Candidate],
        options: ReverseOptions,
    ) -> None:
        self.liveness, self.structure, self.active = liveness, liveness.structure, liveness.active
        self.adjoints, self.candidates, self.options = dict(adjoints), candidates, options
        self.recomputer = Recomputer(
            liveness, substitutes, {node: candidate.key for node, candidate in candidates.items()}
        )
        self.b, self.value = self.recomputer.b, self.recomputer.value
        self.calculus = Calculus(self.b, options.is_fast, options.checks_nan)
        self.sweeps: list[_Sweep] = []  # One for each open region, from the outermost.
        self.of_results: dict[Node, dict[int, Node]] = {}  # The adjoints of the results of each call.

    def reverse(self, seeded: list[Buffer]) -> Region:
        """Returns the adjoint's body. `seeded` lists the kernel's results whose adjoints start as 1."""
        self.adjoints |= {result: self.b.variable("result.grad", const(result.type, 1)) for result in seeded}
        self.recomputer.run(None, is_for_reverse=True)
        self.sweep(self.structure.body, ())
        return self.b.region

    def sweep(self, region: Region, path: Path) -> None:
        """Emits the reverse of a region, whose primal values have just been recomputed."""
        b = self.b
        for local in self.recomputer.declared.get(path, ()):
            if local in self.active:
                self.adjoints[local] = replace(local, name=f"{local.name}.grad")
                with each_cell(b, local) as indices:
                    b.store(self.adjoints[local], zero(local.type), indices)
        self.sweeps.append(_Sweep(b.region, next((owner for owner, _ in path if owner.op is ops.PARALLEL), None)))
        for node in filter(self.liveness.swept.__contains__, reversed(region)):
            b.position = node.position
            if node.regions:
                # The construct is emitted aside, so that the slots that it adds to are cleared before it.
                with b.into([]) as code:
                    _CONSTRUCTS[node.op](self, node, path)
                b.region += code
            elif node.op.effect in ops.ACCESSES:
                self.access(node)
            elif node.op in BARRIERS:
                b.emit(node.op)
            elif node.op is ops.CALL:
                self.call(node)
            elif adjoint := self.adjoint_of(node):
                self.operation(node, adjoint)
        self.sweeps.pop()

    # ------------------------------------------------------------ values

    def adjoint_of(self, value: Node) -> Node | None:
        """Returns the finished adjoint of a value of the current region, or None if nothing has added to it."""
        sweep = self.sweeps[-1]
        total, slot = sweep.sums.pop(value, None), sweep.slots.pop(value, None)
        return self.calculus.add(total, self.b.load(slot)) if slot else total

    def accumulate(self, value: Node, part: Node) -> None:
        """Adds `part` to the adjoint of a value. For a value of an outer region, the sum goes through a slot."""
        if value not in self.active:
            return
        # `home` is the sweep of the region that defines the value. A region's depth is its position in `sweeps`.
        b, home = self.b, self.sweeps[len(self.structure.paths[value])]
        part = b.cast(part, value.type)
        if home is self.sweeps[-1]:
            home.sums[value] = self.calculus.add(home.sums.get(value), part)
            return
        if value not in home.slots:
            with b.into(home.code):
                home.slots[value] = b.variable("grad", zero(value.type))
        self.add_to_cell(home.slots[value], [], part, home.parallel is not self.sweeps[-1].parallel)

    def operation(self, node: Node, adjoint: Node) -> None:
        """Passes a node's adjoint on to its operands."""
        if node.op.effect is Effect.PURE:
            operands = list(map(self.value, node.args))
            for position in differentiable_operands(node):
                if node.args[position] in self.active:
                    part = self.calculus.chain(node.op, position, self.value(node), operands, adjoint)
                    self.accumulate(node.args[position], part)
        elif node.op is ops.RESULT:
            parts = self.of_results.setdefault(node.args[0], {})
            parts[node.attr] = self.calculus.add(parts.get(node.attr), adjoint)
        elif node.op is ops.SHUFFLE:
            self.accumulate(node.args[1], self.unshuffle(self.value(node.args[0]), adjoint))
        else:
            raise Unsupported(f"{node.op} has no derivative.", node.position)

    def unshuffle(self, source: Node, adjoint: Node) -> Node:
        """Emits the reverse of a shuffle: the sum of the adjoints of all lanes that have read this lane's value."""
        b = self.b
        present, own = Term(b, b.emit(ops.BALLOT, u64, (const(u1, True),))), Term(b, b.emit(ops.LANE, i32))
        total = b.variable("grad", zero(adjoint.type))
        with b.count(const(i32, 0), const(i32, self.options.subgroup_size)) as lane:
            is_present = ((present >> Term(b, lane).cast(u64)) & 1).ne(0)
            with b.when(is_present.node):
                read, part = (Term(b, b.emit(ops.SHUFFLE, x.type, (lane, x))) for x in (b.cast(source, i32), adjoint))
                self.add_to_cell(total, [], read.eq(own).select(part, 0).node, False)
        return b.load(total)

    def call(self, node: Node) -> None:
        """Emits the reverse of a call of a composite function.

        The function's rule is linear in the tangents. Its coefficients are emitted as they are, and its linear part is
        transposed, by sweeping it backwards.
        """
        b, function, rule = self.b, node.attr.function, Builder(node.position)
        arguments = list(map(self.value, node.args))
        results = self.recomputer.results[node]
        tangents = [Node(ops.PARAMETER, arg.type) if arg in self.active else const(arg.type, 0) for arg in node.args]
        terms = function.derivative(*([Term(rule, value) for value in each] for each in (arguments, results, tangents)))
        linear = {tangent for tangent in tangents if tangent.op is ops.PARAMETER}
        # A step that depends on a tangent is in the linear part. Any other computes a coefficient, and is emitted now.
        for step in rule.region:
            if linear.isdisjoint(step.args):
                b.region.append(step)
            else:
                linear.add(step)
        sums: dict[Node, Node] = {}
        for number, adjoint in self.of_results.pop(node, {}).items():
            if terms[number]:
                sums[terms[number].node] = self.calculus.add(sums.get(terms[number].node), adjoint)
        for step in reversed(rule.region):
            if step not in sums:
                continue
            for position, operand in enumerate(step.args):
                if operand in linear:
                    part = b.cast(self.calculus.chain(step.op, position, step, step.args, sums[step]), operand.type)
                    sums[operand] = self.calculus.add(sums.get(operand), part)
        for arg, tangent in zip(node.args, tangents):
            if tangent in sums:
                self.accumulate(arg, sums[tangent])

    # ------------------------------------------------------------ cells

    def add_to_cell(self, adjoint: Buffer, indices: list[Node], part: Node, is_shared: bool) -> None:
        """Emits an addition to a cell of adjoints. It is atomic if other threads may share the cell."""
        b = self.b
        if is_shared:
            b.access(ops.ATOMIC_ADD, adjoint, indices, part)
        else:
            b.store(adjoint, self.calculus.add(b.load(adjoint, indices), part), indices)

    def take(self, adjoint: Buffer, indices: list[Node]) -> Node:
        """Emits an exchange that gives a cell's adjoint to just one of the threads that ask for it, and leaves zero."""
        args = (*indices, const(adjoint.type, 0))
        return self.b.emit(ops.ATOMIC_EXCHANGE, adjoint.type, args, adjoint, (Hint.ANY_ORDER,))

    def access(self, node: Node) -> None:
        """Emits the reverse of a load, a store or an atomic."""
        b, adjoint, indices = self.b, self.adjoints[node.attr], list(map(self.value, node.indices))
        is_shared = adjoint.space is not Space.LOCAL or self.structure.is_contended(node)
        if node.op.effect is Effect.READ:
            if part := self.adjoint_of(node):
                self.add_to_cell(adjoint, indices, part, is_shared)
        elif node.op in (ops.ATOMIC_ADD, ops.ATOMIC_SUB):
            # A sum passes its cell's adjoint on to the operand, and also keeps it for the cell's earlier value.
            part = b.load(adjoint, indices)
            self.accumulate(node.args[-1], part if node.op is ops.ATOMIC_ADD else b(ops.NEG, part))
        elif node in self.candidates:
            key, highest = self.value(self.candidates[node].key), self.candidates[node].highest
            taken = b.variable("grad", zero(adjoint.type))
            with b.when(b(ops.AND, b(ops.NE, key, 0), b(ops.EQ, key, b.load(highest, indices)))):
                b.store(taken, self.take(adjoint, indices))
            self.accumulate(node.args[-1], b.load(taken))
        # If several iterations store to a cell, only one may take its adjoint.
        elif is_shared and node.args[-1] in self.active:
            self.accumulate(node.args[-1], self.take(adjoint, indices))
        else:
            self.accumulate(node.args[-1], b.load(adjoint, indices))
            # Only a local adjoint is cleared to -0.0 (see `zero`), since users would see that sign in a `.grad`.
            b.store(adjoint, zero(adjoint.type) if adjoint.space is Space.LOCAL else 0, indices)

    # ------------------------------------------------------------ constructs

    def branch(self, node: Node, path: Path) -> None:
        """Emits the reverse of an `if`, which takes the same arm as the primal."""
        loop = next((owner for owner, _ in reversed(path) if owner.op is not ops.IF), None)
        with self.b.when(self.value(node.args[0])) as made:
            for arm, region in enumerate(node.regions):
                with self.b.into(made.regions[arm]):
                    self.recomputer.restore_values(region, loop)
                    self.sweep(region, (*path, (node, arm)))

    def restore_arrays(self, loop: Node) -> None:
        """Restores the variables that a loop only reads to the values that they had when the loop ran."""
        for local, copy in self.recomputer.runs[loop].arrays.items():
            copy_cells(self.b, copy, self.recomputer.variables[local])

    def loop(self, node: Node, path: Path) -> None:
        """Emits the reverse of a serial loop. From the last trip to the first, each is recomputed and then swept."""
        b, recomputer, bounds = self.b, self.recomputer, list(map(self.value, node.args))
        run = recomputer.runs[node]
        self.restore_arrays(node)
        total = b.load(run.trips) if run.trips else extents_of(b, bounds)[0]

        def run_trip(trip: Node, is_for_reverse: bool = False) -> None:
            if bounds:
                recomputer.values[node] = b(ops.ADD, bounds[0], b.cast(trip, node.type))
            recomputer.run(node, is_for_reverse)

        if run.checkpoints:
            run.checkpoints.begin_reverse()
        with b.count(const(i64, 0), total) as step:
            trip = b(ops.SUB, b(ops.SUB, total, 1), step)
            if run.checkpoints:
                run.checkpoints.go_to(trip, total, run_trip)
            run_trip(trip, is_for_reverse=True)
            self.sweep(node.regions[0], (*path, (node, 0)))

    def parallel(self, node: Node, path: Path) -> None:
        """Emits the reverse of a parallel loop, in which each iteration is recomputed and then swept."""
        b, bounds = self.b, tuple(map(self.value, node.args))
        self.restore_arrays(node)
        with b.nested(ops.PARALLEL, bounds, replace(node.attr, checked=False)):
            if shared := [each for each in accesses([node]) if each.space is Space.SHARED and each in self.active]:
                self.clear_shared(shared, bounds, node.attr.block_dim)
            self.recomputer.run(node, is_for_reverse=True)
            self.sweep(node.regions[0], (*path, (node, 0)))

    def clear_shared(self, arrays: list[Buffer], bounds: tuple[Node, ...], block_dim: int) -> None:
        """Creates the adjoints of shared arrays, and emits code that zeroes them.

        The threads of a block share that work. The last block may have fewer than `block_dim` threads.
        """
        b = self.b
        iteration, total = Term(b, b.emit(ops.ITERATION, i64)), count_iterations(b, bounds, extents_of(b, bounds))
        thread = iteration.apply(ops.FLOOR_MOD, iteration, block_dim)
        threads = thread.apply(ops.MIN, Term(b, total) - (iteration - thread), block_dim).cast(i32)
        for array in arrays:
            self.adjoints[array] = replace(array, name=f"{array.name}.grad")
            # Thread t clears the cells t, t + threads, t + 2 * threads, and so on, counted in row-major order.
            turns = thread.apply(ops.FLOOR_DIV, array.cells - 1 - thread.cast(i32), threads) + 1
            with b.nested(ops.FOR, (const(i32, 0), turns.node), hints=(Hint.BOOKKEEPING,)) as turn:
                cell, indices = Term(b, turn) * threads + thread.cast(i32), list[Node]()
                for size in reversed(array.shape):
                    indices.insert(0, b(ops.FLOOR_MOD, cell.node, size or 1))
                    cell = cell.apply(ops.FLOOR_DIV, cell, size or 1)
                b.store(self.adjoints[array], 0, indices)
        b.emit(ops.BLOCK_BARRIER)


_CONSTRUCTS = {
    ops.IF: Reverser.branch,
    ops.FOR: Reverser.loop,
    ops.LOOP: Reverser.loop,
    ops.PARALLEL: Reverser.parallel,
}
