"""What the threads of a block do together: barriers, shared arrays, reductions, scans and register tiles."""

from tests.fuzz.generator.arrays import subscript
from tests.fuzz.generator.writer import I32, Index, Store, Type

_BLOCK, _SUBGROUP = "qd.simt.block", "qd.simt.subgroup"
_SCANS = [f"{kind}_{op}" for kind in ("inclusive", "exclusive", "reduce_all") for op in ("add", "min", "max")]
_SUBGROUP_SCANS = _SCANS + [f"{kind}_{op}" for kind in ("inclusive", "exclusive") for op in ("mul", "and", "or", "xor")]


class Blocks:
    def block_header(self, block_dim, absence):
        self.not_on.add("plain")
        room = max(self.most_work - self.work, 0) // (30 * self.scope.repeats * block_dim)
        blocks = self.pick([n for n in (1, 2, 3, 20) if n <= max(room, 2)])
        index = Index(self.name("i"), 0, block_dim * blocks - (self.pick([1, 13, 31]) if absence else 0))
        self.line(f"qd.loop_config(block_dim={block_dim})")
        return f"for {index.text} in range({self.bound(index.span)})", [index]

    def collective(self):
        absence = self.scope.loop.absence
        kinds = {self._vote: 2, self._together: 4 * (self.scope.nesting < 4), self._shared: 4 * (not absence)}
        kinds[self._register_tile] = 2 * (not absence and self.scope.loop.block_dim % 16 == 0)
        self.weighted(kinds | ({} if absence == "anywhere" else {self._block_scan: 2, self._subgroup_op: 4}))()

    def _block_scan(self):
        type = self.integer_type()
        self.declare(
            type, f"{_BLOCK}.{self.pick(_SCANS)}({self.expression(type)}, {self.scope.loop.block_dim}, {type})"
        )

    def _vote(self):
        return self.declare(I32, f"{_BLOCK}.sync_{self.pick(['count', 'any', 'all'])}_nonzero({self.condition()})")

    def _subgroup_op(self):
        """Within four lanes, which every subgroup has, or within 32, which those of Vulkan need not have."""
        log2_size, type, any_type = self.pick([2, 2, 1, 5]), self.integer_type(), Type(self.pick(self.dtypes))
        self.not_on |= {"vulkan"} if log2_size > 2 else set()
        lane = f"{_SUBGROUP}.invocation_id() ^ ({self.expression(I32, 1)} & {(1 << log2_size) - 1})"
        match self.pick(["scan", "scan", "vote", "segments"] + ["shuffle"] * 2 * (not self.scope.loop.absence)):
            case "scan":
                call = f"{self.pick(_SUBGROUP_SCANS)}_tiled({self.expression(type)}, {log2_size})"
            case "shuffle":
                type, call = any_type, f"shuffle({self.expression(any_type)}, {lane})"
            case "vote":
                type, call = I32, f"{self.pick(['any', 'all'])}_true_tiled({self.condition()}, {log2_size})"
            case _:
                call = f"segmented_reduce_add_tiled({self.expression(type)}, {self.condition()}, {log2_size})"
        self.declare(type, f"{_SUBGROUP}.{call}")

    def _register_tile(self):
        """Of integers, which round in no order. It goes through a narrow shared array, whose edges clip its slices."""
        tile, array, block_dim = self.name("t"), self.name("s"), self.scope.loop.block_dim
        top = f"{_BLOCK}.thread_idx() // 16 * 16"

        def bounds(extent):
            return ":".join(f"({self.expression(I32, 1)}) % {extent + 2}" for _ in range(2))

        self.line(f"{tile} = qd.simt.Tile16x16.{self.pick(['eye', 'zeros'])}(qd.i32)")
        self.line(f"{tile}.r[{self.pick(range(4))}] = {self.expression(I32)}")
        self.line(f"{tile} -= qd.outer({self.expression(I32)}, {self.expression(I32)})")
        if self.one_in(2):
            self.line(f"{array} = {_BLOCK}.SharedArray(({block_dim}, 3), qd.i32)")
            self.line(f"{_BLOCK}.sync()")  # In a loop, some may still be reading what the last round wrote.
            self.line(f"{array}[{top}:{block_dim}, 0:16] = {tile}")
            self.line(f"{_BLOCK}.sync()")
            self.line(f"{tile}[:] = {array}[{bounds(block_dim)}, {bounds(3)}]")
            self.line(f"{tile} -= qd.outer(1, {array}[{bounds(block_dim)}, {self.pick(range(3))}])")
        self.declare(I32, f"{tile}.r[{self.pick(range(4))}] ^ {tile}.r[{self.index(16, 1)}]")

    def _shared(self):
        """Each thread writes a cell, and perhaps accumulates into any; after a barrier, all may read all."""
        type, name, loop = self.any_type(), self.name("s"), self.scope.loop
        self.line(f"{name} = {_BLOCK}.SharedArray({loop.block_dim}, {type})")
        self.line(f"{_BLOCK}.sync()")  # In a loop, some may still be reading what the last round wrote.
        thread = Index(f"{_BLOCK}.thread_idx()", 0, loop.block_dim)
        self.line(f"{name}[{self.affine(thread, loop.block_dim)}] = {self.expression(type)}")
        self.line(f"{_BLOCK}.sync()")
        if type.is_integer and self.one_in(2):
            op = self.pick(["add", "max", "xor", "mul"])
            with self.nested(f"if {self.condition()}"):
                self.accumulate(f"{name}[{self.index(loop.block_dim, 1)}]", type, op)
            self.line(f"{_BLOCK}.sync()")
        self.scope.indices.append(thread)
        shared = Store(type, (loop.block_dim,), [lambda indices: subscript(name, indices)], loop, ("read",))
        self.scope.variables.append(shared)
        self.declare(type, self.cell(shared, type, "read"))

    def _together(self):
        """A branch or a loop that the whole block takes."""
        loop, trips = self.scope.loop, self.pick([2, 3])
        block = f"{loop.axes[0].text} // {loop.block_dim}"
        common = self._vote() if self.one_in(2) else f"({block} + {self.pick([1, 2])})"
        if self.one_in(2):
            for header in [f"if {common} % 2 == 1", "else"][: self.pick([1, 2])]:
                with self.nested(header, is_together=True):
                    self.body()
            return
        index = Index(self.name("i"), 0, trips)
        changes = {"indices": [*self.scope.indices, index], "repeats": self.scope.repeats * trips}
        with self.nested(f"for {index.text} in range({common} % {trips} + 1)", is_together=True, exits=(), **changes):
            self.body()
            if self.one_in(3):
                with self.nested(f"if {self._vote()} % 2 == 1"):
                    self.line(self.pick(["break", "continue"]))
                self.body()
