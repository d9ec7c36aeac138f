"""Makes the kernel that records values for an adjoint: the primal, with added stores to logs.

    v = x[i]; y[i] = sin(v); x[i] = 0   ->   v = x[i]; log[0, i] = v; y[i] = sin(v); x[i] = 0

The adjoint then reads `log[0, i]` in place of `x[i]`. That load from the log is the *substitute* of the primal's load.
"""

from collections.abc import Sequence

import numpy as np

from quadrants_codegen.autodiff.logs import add_logs, insert_before
from quadrants_codegen.autodiff.reverse import Candidate
from quadrants_codegen.autodiff.to_be_recorded import ToBeRecorded
from quadrants_codegen.autodiff.workspaces import InitialContents, Workspace
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, ParallelOptions, Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.extents import count_iterations, extents_of
from quadrants_codegen.ir.nodes import Node, Region, const, extent
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import Type, f32, f64, i32, i64, signed, u1, u32, u64

_ROUNDING = 64  # In ulps: by how much a candidate may fall short of the extremum that the real launch found for it.


def _key_type(atomic: Node) -> Type:
    """Returns the type of the keys by which the candidates of an `atomic_min` or `atomic_max` are compared."""
    return u64 if atomic.type is f64 else u32


def copy_array(b: Builder, source: Buffer, goal: Buffer) -> None:
    """Emits a parallel loop that copies one global array to another."""
    rank = len(source.shape)
    bounds = [bound for axis in range(rank) for bound in (const(i64, 0), extent(source, axis))]
    with b.nested(ops.PARALLEL, tuple(bounds or (const(i64, 0), const(i64, 1))), ParallelOptions()):
        indices = [b.emit(ops.INDEX, i64, attr=axis) for axis in range(rank)]
        b.store(goal, b.load(source, indices), indices)


class PrimalRecorder(Rewriter):
    """Makes the primal kernel that also records what its adjoint needs, for a launch under a tape.

    The constructor inserts the substitutes into the IR, in place, where the adjoint will find them. `body` then returns
    the recording kernel's body, which leaves them out.
    """

    def __init__(self, analysis: ToBeRecorded) -> None:
        super().__init__()
        self.analysis, self.source = analysis, analysis.structure.body
        self.workspaces: list[Workspace] = []
        self.substitutes: dict[Node, Node] = {}
        self.snapshots: dict[Node, dict[Buffer, Buffer]] = {}  # The arrays that are copied before each parallel loop.
        self.add_substitutes()
        sites = {node: node.type for node in analysis.logged if node not in self.substitutes}
        # `cells` has, for each logged node and each extremum, a load from its cell in a log.
        self.logs, self.cells = add_logs(analysis.structure, sites | {n: _key_type(n) for n in analysis.extrema})
        insert_before(analysis.structure, {load: [substitute] for load, substitute in self.substitutes.items()})
        self.substitutes |= {site: self.cells[site] for site in sites}
        self.workspaces += [log.workspace for log in self.logs]
        self.candidates: dict[Node, Candidate] = {}
        # The atomics of one op on one array, in one top-level loop, compete. They share an array of the highest keys.
        highest: dict[object, Buffer] = {}
        for atomic in analysis.extrema:
            if (key := (analysis.structure.top_level(atomic), atomic.op, atomic.attr)) not in highest:
                highest[key] = self.like(atomic.attr, "highest", _key_type(atomic))
            self.candidates[atomic] = Candidate(self.cells[atomic], highest[key])
        # These loads from the logs and the copies are meant for the adjoint alone.
        self.skipped = {*self.substitutes.values(), *self.cells.values()}
        # The logs whose shapes only running the kernel can tell.
        self.measured = [log for log in self.logs if log.workspace.shape is None]
        self.sizes = Workspace.of(
            "log_sizes", i64, (const(i64, len(self.measured)), const(i64, 2)), InitialContents.ZEROS
        )

    def like(self, array: Buffer, role: str, type: Type, contents: InitialContents = InitialContents.ZEROS) -> Buffer:
        """Adds a workspace with the shape of an array, and returns its buffer."""
        self.workspaces.append(Workspace.like(array, role, type, contents))
        return self.workspaces[-1].buffer

    def add_substitutes(self) -> None:
        """Chooses the loads whose substitutes read a copy of the whole array, in place of a log.

        An inner loop may read each cell many times, so there a copy is smaller than a log.
        """
        structure = self.analysis.structure
        for load in self.analysis.logged:
            loop = structure.parallel(load)
            if loop and load.op is ops.LOAD and load.attr.space is Space.GLOBAL and structure.loops(load):
                if not any(structure.contains(loop, write) for write in structure.writes[load.attr]):
                    copies = self.snapshots.setdefault(loop, {})
                    if load.attr not in copies:
                        copies[load.attr] = self.like(load.attr, "before", load.type, InitialContents.ANYTHING)
                    self.substitutes[load] = Node(ops.LOAD, load.type, load.args, copies[load.attr], (), load.position)

    def is_needed(self) -> bool:
        """Returns whether there is anything to record. If not, a tape launches the primal kernel as it is."""
        return bool(self.workspaces)

    def body(self) -> Region:
        self.inline(self.source)
        self.report_sizes(None, ())
        return self.b.region

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        b = self.b
        if node in self.skipped:
            return None
        if node.op is ops.PARALLEL:
            for array, copy in self.snapshots.get(node, {}).items():
                copy_array(b, array, copy)
            with b.into(self.copy(node, args).regions[0]):
                self.report_sizes(node, args)
            return None
        made = self.execute(node, args)
        if node in self.candidates:
            self.log(node, self.candidate_key(node, args, made))
        elif node in self.cells:
            self.log(node, made)
        return made

    def execute(self, node: Node, args: tuple[Node, ...]) -> Node:
        """Emits one of the primal's own nodes."""
        return self.copy(node, args)

    def log(self, site: Node, value: Node) -> None:
        """Emits the store of a value to the site's cell. A log that may be too small gets a check of its bounds."""
        b, log = self.b, self.cells[site].attr
        indices = [self.values.get(index, index) for index in self.cells[site].args]
        fits = [b(ops.LT, index, extent(log, axis)) for axis, index in enumerate(indices)]
        is_measured = any(each.workspace.buffer is log for each in self.measured)
        with b.when(b(ops.AND, *fits) if is_measured else const(u1, True)):
            b.store(log, value, indices)

    def report_sizes(self, loop: Node | None, bounds: Sequence[Node]) -> None:
        """Emits code that reports the shapes that a loop's logs need. The host launches again if one was too small."""
        b = self.b
        for number, log in enumerate(self.measured):
            if log.loop is loop:
                for axis, size in enumerate((b.load(log.rows), count_iterations(b, bounds, extents_of(b, bounds)))):
                    b.access(ops.ATOMIC_MAX, self.sizes.buffer, [const(i32, number), const(i32, axis)], size)

    def candidate_key(self, atomic: Node, args: tuple[Node, ...], old: Node) -> Node:
        """Returns the key of a candidate for an extremum, and emits the update of its cell's highest key.

        A key is an unsigned integer that is higher for a better candidate, and 0 for one that is NaN or worse than
        `old`.
        """
        b = self.b
        type = f64 if atomic.type is f64 else f32
        sign = 1 if atomic.op is ops.ATOMIC_MAX else -1
        # The sign turns a minimum into a maximum, and adding 0.0 turns -0.0 into 0.0, so that the zeros get one key.
        candidate, bar = (Term(b, value).cast(type) * sign + 0.0 for value in (args[-1], old))
        # In a dry run `old` is the final value, and the dry run may round differently from the real launch.
        if old.op is ops.LOAD:
            bar = bar - abs(bar) * (_ROUNDING * float(np.finfo(type.dtype).eps))
        bits = candidate.bitcast(signed(type.bits))
        # Flipping all bits of a negative float, and only the sign bit of any other, gives integers in the floats'
        # order.
        ordered = (bits ^ ((bits >> type.bits - 1) | bits.type.lowest)).bitcast(_key_type(atomic))
        key = ((candidate < bar) | candidate.ne(candidate)).select(0, ordered).node
        b.access(ops.ATOMIC_MAX, self.candidates[atomic].highest, args[:-1], key)
        return key
