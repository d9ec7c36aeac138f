"""Parallel loops, and the statements that only they have: stencils, scatters, queues and the work of blocks."""

import math

from tests.fuzz.generator.writer import I32, Index, Loop, Type
from tests.fuzz.gradients.places import REAL, ROW_INDEX, Array

BLOCK_DIM = 32
_BLOCK, _SUBGROUP = "qd.simt.block", "qd.simt.subgroup"


class Parallel:
    def parallel_loop(self):
        has, extents = self.features.__contains__, self.arrays[1].extents
        is_block, axes = has("blocks") and not self.one_in(4), []
        for extent in extents[: self.pick([len(extents), len(extents), 1])]:
            low, span = self.pick([(0, extent)] * 3 + [(1, extent - 2)] * 2 + [(0, extent // 2), (1, extent - 1)])
            axes.append(Index(self.name("i"), low, span))
        if is_block:
            axes = [Index(self.name("i"), 0, self.pick([BLOCK_DIM, 2 * BLOCK_DIM, BLOCK_DIM + 12]))]
        ends = [str(axes[0].span)] if is_block else [self.end(axis.low, axis.span) for axis in axes]
        loop, size = Loop(axes, BLOCK_DIM if is_block else None), math.prod(axis.span for axis in axes)
        if has("counters") and self.one_in(2):
            loop.queues = [self.allocate(self.name("q"), REAL, (size,)), self.allocate(self.name("n"), I32, ())]
            self.line(f"{loop.queues[1].name}[None] = 0")
        if is_block:
            self.line(f"qd.loop_config(block_dim={BLOCK_DIM})")
        bounds = ", ".join(f"({axis.low}, {end})" for axis, end in zip(axes, ends))
        header = f"for {', '.join(axis.text for axis in axes)} in {'qd.ndrange(' if axes[1:] else 'range'}{bounds}"
        changes = {"indices": list(axes), "repeats": size, "exits": ("continue",) * (not is_block)}
        with self.nested(header + ")" * bool(axes[1:]), loop=loop, is_together=is_block, **changes) as inside:
            if is_block:
                self.line(f"thread = {_BLOCK}.thread_idx()")
                self.collective()
            self.body()
            if loop.queues:
                self.enqueue(*loop.queues)
            self.publish([store for store in inside.variables if store.home is loop])
        if loop.queues:
            self.dequeue(*loop.queues)

    def parallel_statements(self):
        has, scope = self.features.__contains__, self.scope
        return {
            self.stencil: 8 * has("stencils"),
            self.scatter: 5 * has("scatters"),
            self.common_store: has("atomics"),
            self.running_sum: has("atomics") and has("counters"),
            self.collective: 10 * scope.is_together,
        }

    def stencil(self):
        array, rank = self.pick(self.arrays[1:5]), len(self.scope.loop.axes)
        offsets = [[self.pick([0, 1, -1, 1, -1, 2]) for _ in range(rank)] for _ in range(self.pick([2, 3, 5]))]
        if cells := list(filter(None, (self.cell(array, "read", offsets=each) for each in offsets))):
            terms = (self.pick(["{0}", "{0}", "0.7 * {0}", "0.5 * {0} ** 2"]).format(cell) for cell in cells)
            value = f"{1 / len(cells):.2g} * ({' + '.join(terms)})"
            place = self.place(array.type, "write", among=self.arrays)
            self.line(f"{place} = {value}") if place else self.declare(array.type, value)

    def scatter(self):
        if row := self.place(ROW_INDEX, "read", among=self.arrays):
            outer, self.scope.indices = self.scope.indices, [Index(row, 0, self.row)]
            place = self.place(type := self.pick(self.types), "add", among=self.arrays)
            source = self.leaf(REAL)
            self.scope.indices = outer
            if place:
                self.line(f"{place} += {self.small(type)} * {source}")

    def common_store(self):
        """Many iterations store one value, so only one of them may pass on the cell's adjoint."""
        outer = [
            store for store in self.scope.variables if store.home is None and store.type == REAL and not store.extents
        ]
        if "same" not in self.scope.loop.roles.values() and (value := self.place(REAL, "read", among=outer)):
            if place := self.place(REAL, "same", among=self.arrays):
                self.line(f"{place} = {value}")

    def running_sum(self):
        """The old values depend on the order of the iterations, but the sum of these terms does not."""
        if not self.scope.loop.block_dim and self.scope.loop.roles.setdefault((self.arrays[0], 0, 0), "add") == "add":
            total = self.allocate(self.name("a"), REAL, ())
            self.line(f"part = {self.small()}")
            self.line(f"old = qd.atomic_add({total.name}[None], part)")
            self.line("loss[None] += part * (old + 0.5 * part)")

    def enqueue(self, queue: Array, counter: Array):
        with self.nested(f"if {self.condition()}"):
            self.line(f"slot = qd.atomic_add({counter.name}[None], 1)")
            self.line(f"{queue.name}[slot] = {self.expression()}")

    def dequeue(self, queue: Array, counter: Array):
        with self.nested(f"for entry in range({counter.name}[None])", repeats=queue.extents[0]):
            self.line(f"loss[None] += {1 / queue.extents[0]:.2g} * {queue.name}[entry] ** 2")

    # ------------------------------------------------------------ blocks

    def collective(self):
        value, scope = self.expression(), self.scope
        match self.pick(["shared", "shared", "shuffle", "scan"] + ["loop"] * (scope.nesting < 3)):
            case "shared":
                self.shared_array(value)
            case "shuffle":  # Within four lanes, which every subgroup has.
                self.declare(
                    REAL, f"{_SUBGROUP}.shuffle({value}, {_SUBGROUP}.invocation_id() ^ ({self.integer()} % 4))"
                )
            case "scan":
                scan = self.pick(["reduce_all_add", "inclusive_add"])
                self.declare(REAL, f"0.1 * {_BLOCK}.{scan}({value}, {BLOCK_DIM}, real)")
            case _:
                index = Index(self.name("j"), 0, self.pick([2, 3, 8]))
                changes = {"indices": [*scope.indices, index], "repeats": scope.repeats * index.span}
                with self.nested(f"for {index.text} in range(zero + {index.span})", is_together=True, **changes):
                    self.collective()
                    self.body()

    def shared_array(self, value):
        """Only the first 12 cells are read by other threads, since the last block may have no more threads."""
        name, sync = self.name("x"), f"{_BLOCK}.sync()"
        lines = [f"{name} = {_BLOCK}.SharedArray({BLOCK_DIM}, real)", sync, f"{name}[thread] = {value}", sync]
        match self.pick(["none", "add", "in_place"]):
            case "add":
                lines += [f"{name}[{self.integer()} % 12] += 0.2 * {self.expression()}", sync]
            case "in_place":
                lines += [f"other = {name}[(thread + 5) % 12]", sync, f"{name}[thread] *= other", sync]
        for line in lines:
            self.line(line)
        self.add_variable(name, Type("real", (12,)), roles=("read",))
        self.declare(REAL, f"{name}[(thread + {self.integer()}) % 12] * {name}[thread]")
