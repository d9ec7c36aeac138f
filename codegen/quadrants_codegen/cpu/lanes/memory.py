"""Vectorises the accesses of one vector step to arrays.

A span (see `spans.py`) becomes a wide access. If that is not safe in some step, its active lanes are moved one by one.
Any other load becomes a gather, and any other store is scalarised.

An inactive lane never writes, and it reads only inside its array.
"""

from collections.abc import Mapping

from quadrants_codegen.abi import Contiguity
from quadrants_codegen.cpu.lanes.emitter import PACKED_LANES
from quadrants_codegen.cpu.lanes.interleaving import interleaved, side_by_side
from quadrants_codegen.cpu.lanes.ops import (
    COMPRESS,
    FREEZE,
    GATHER,
    GATHER_RUNS,
    MASKED_LOAD,
    MASKED_STORE,
    MOVE_RUNS,
    RUN,
    WIDE_LOAD,
    WIDE_STORE,
    RunTransfer,
    in_memory,
)
from quadrants_codegen.cpu.lanes.scalarisation import scalarise
from quadrants_codegen.cpu.lanes.spans import AccessSpan, expand_offset, find_runs, find_spans, is_evenly_spaced
from quadrants_codegen.cpu.lanes.values import StepValues
from quadrants_codegen.cpu.lanes.vectors import Mask
from quadrants_codegen.cpu.offsets import offset_range
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Node, const
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.types import Type, i64

_LINEAR = (ops.ADD, ops.SUB, ops.MUL, ops.CAST)
# The most linear ops that `usual_first_lane` looks through.
_DEEPEST_GUESS = 8


class VectorMemory:
    """The emitter of one vector step's loads, stores and pushes."""

    def __init__(self, values: StepValues, contiguity: Mapping[Buffer, Contiguity], row_mask: Mask) -> None:
        """`row_mask` has the lanes that lie within the row. No other lane will ever read its locals."""
        self.values, self.b, self.v, self.stride = values, values.b, values.v, values.stride
        self.contiguity, self.row_mask, self.processor = contiguity, row_mask, values.v.processor
        self.spans = find_spans(values.divergence.row, values.divergence)
        self.runs = find_runs(values.divergence.row, values.divergence, self.spans)
        self.loaded: dict[AccessSpan, list[Node]] = {}  # The vectors that each span or run has loaded.
        self.scattered: list[Node] = []  # The scattered stores that have yet to be emitted.
        self.private = values.divergence.arrays  # Each lane has its own copy of these local arrays.

    def differs(self, access: Node) -> bool:
        """Returns whether an access to an array differs between lanes."""
        return access.attr in self.private or any(self.stride(arg) != 0 for arg in access.args)

    def cells(self, access: Node) -> Type:
        """Returns the type of a vector of the cells that an access reaches, as they are in memory."""
        return self.v.type(in_memory(access.attr.type))

    def load(self, node: Node, mask: Mask) -> Node:
        """Emits a load that differs between lanes, in the cheapest way that its offsets allow."""
        if span := self.spans.get(node):
            found = self.load_span(node, span, mask)
        elif (run := self.runs.get(node)) and self.v.width >= RUN:
            found = self.gather_run(node, run, mask)
        elif self.stride(node.args[0]) != 0:
            found = self.gather(node, mask)
        else:
            found = self.load_local(node)
        # Without the freeze, a guard against a zero divisor could fail in a lane that was never written.
        if node.attr.space is Space.LOCAL:
            found = self.b.emit(FREEZE, found.type, (found,))
        return self.v.cast(found, node.type)

    def store(self, node: Node, mask: Mask) -> None:
        """Emits a store that differs between lanes. A span waits for its last member, and a scatter for a flush."""
        b, v, values = self.b, self.v, self.values
        if span := self.spans.get(node):
            if node is next(reversed(span.members)):
                self.store_span(node, span, mask)
        elif node.attr in self.private and self.stride(node.args[0]) == 0:
            vec = v.to_memory(values.vector(node.args[1]))
            # This blends with the old value, since a masked store is slow on some processors.
            if mask is not self.row_mask:
                vec = v.where(mask, vec, lambda: self.load_local(node))
            b.emit(WIDE_STORE, args=(self.local_offset(node), vec), attr=values.array(node.attr))
        else:
            self.scattered.append(node)

    def flush_before(self, node: Node | None, mask: Mask) -> None:
        """Emits the pending scattered stores, unless they can also wait until after `node`. None ends a region.

        The stores are collected so that one loop over the lanes serves many of them.
        """
        if not self.scattered or (node and node.op.effect is Effect.PURE):
            return
        if node and node.op in (ops.LOAD, ops.STORE):
            # The pending stores can wait if this node is a scattered store that joins them, or if it uses another
            # array.
            joins = node.op is ops.STORE and node not in self.spans and node.indices and self.stride(node.args[0]) != 0
            if joins or all(store.attr is not node.attr for store in self.scattered):
                return
        stores = self.scattered
        self.scattered = []
        scalarise(self.values, stores, None, mask)

    def local_offset(self, access: Node) -> Node:
        """Emits the offset of lane 0's copy of a cell of a local array. The other lanes' copies follow it."""
        return self.b(ops.MUL, self.values[access.args[0]], self.v.width)

    def load_local(self, access: Node) -> Node:
        """Loads one cell of a local array, at a uniform index, from every lane's copy."""
        return self.b.emit(WIDE_LOAD, self.cells(access), (self.local_offset(access),), self.values.array(access.attr))

    def address(self, load: Node) -> tuple[Buffer, Node, Node]:
        """Returns the array of a gather, the scalar part of its offset, and the vector that each lane adds to that."""
        b, v, values = self.b, self.v, self.values
        if load.attr in self.private:
            rows = b(ops.MUL, values.vector(load.args[0]), v.width)
            cells = b(ops.ADD, rows, v.integers(load.args[0].type, range(v.width)))
            return values.array(load.attr), const(i64, 0), v.cast(cells, i64)
        if load.attr.space is Space.LOCAL:
            return load.attr, const(i64, 0), v.cast(values.vector(load.args[0]), i64)
        constant, terms = expand_offset(load.args[0])
        base, offsets = const(i64, constant), const(v.type(i64), 0)
        step = const(i64, 0)  # The distance between lanes that the evenly spaced terms make.
        for term, factor in terms.items():
            if not is_evenly_spaced(term, values.divergence):
                offsets = b(ops.ADD, offsets, b(ops.MUL, values.vector(term), factor))
                continue
            if (stride := self.stride(term)) is None:
                # The term is a linear value times a uniform one, so its stride is known only at run time.
                moving, fixed = term.args if self.stride(term.args[0]) else term.args[::-1]
                first, gap = (b(ops.MUL, values[fixed], x) for x in (values[moving], self.stride(moving) or 0))
            else:
                first = values[term]
                gap = const(i64, stride)
            base, step = b(ops.ADD, b(ops.MUL, first, factor), base), b(ops.ADD, b(ops.MUL, gap, factor), step)
        if step.op is ops.CONST and not step.attr:
            return load.attr, base, offsets
        if offsets.op is ops.CONST:
            return load.attr, base, v.multiples(step)
        return load.attr, base, b(ops.ADD, offsets, v.multiples(step))

    def safe_offsets(self, offsets: Node, mask: Mask) -> Node:
        """Gives each inactive lane the offset of the first active lane, so that a load without a mask cannot fault."""
        v = self.v
        return v.where(mask, offsets, lambda: v.splat(v.extract(offsets, v.first_active(v.bits(mask)))))

    def gather(self, load: Node, mask: Mask) -> Node:
        array, base, offsets = self.address(load)
        if not self.processor.has_mask_registers:
            offsets = self.safe_offsets(offsets, mask)
            mask = None
        return self.b.emit(GATHER, self.cells(load), (base, offsets, self.v.condition(mask)), array)

    def gather_run(self, load: Node, run: AccessSpan, mask: Mask) -> Node:
        """Returns the value of one member of a run. The first member loads the whole run.

        One short load for each lane, followed by a transposition, is faster than a gather for each member.
        """
        b, v = self.b, self.v
        if load is next(iter(run.members)):
            array, base, offsets = self.address(load)
            base = b(ops.ADD, base, run.lowest - run.members[load])
            offsets = self.safe_offsets(offsets, mask)
            # Quarter q loads the runs of lanes q, q + 4, and so on. The transposition then gives one vector for each
            # cell of the run, with the lanes in order.
            quarters = [v.permute(range(first, v.width, RUN), offsets) for first in range(RUN)]
            rows = [b.emit(GATHER_RUNS[run.length], self.cells(load), (base, each), array) for each in quarters]
            self.loaded[run] = v.transposed(rows)
        return self.loaded[run][run.members[load] - run.lowest]

    # ------------------------------------------------------------ spans

    def usual_first_lane(self, value: Node, mask: Mask, tests: list[Node], depth: int = 0) -> Node:
        """Returns lane 0 of a value, and adds to `tests` the conditions under which the value has its usual stride.

        Linear ops are redone on scalars, so that only the varying values beneath them are tested as vectors.
        """
        b, v, values, divergence = self.b, self.v, self.values, self.values.divergence
        if self.stride(value) is not None:
            return values[value]
        stride = divergence.usual[value] or 0
        if value.op in _LINEAR and depth < _DEEPEST_GUESS and divergence.linear(value, divergence.usual):
            operands = [self.usual_first_lane(arg, mask, tests, depth + 1) for arg in value.args]
            return values.first_lane(value, operands, stride)
        first = v.extract(values[value])
        misses = v.mask(b(ops.NE, values[value], v.splat(first, stride)))
        tests.append(b(ops.NOT, v.any(v.both(mask, misses))))
        return first

    def position(self, span: AccessSpan, lane: int) -> int:
        """Returns where a lane's cells begin within the wide access."""
        lowest_lane = self.v.width - 1 if span.stride < 0 else 0
        return (lane - lowest_lane) * span.stride

    def start(self, access: Node, span: AccessSpan, mask: Mask, tests: list[Node]) -> Node:
        """Returns the lowest offset that any member of a span has in any lane.

        The offset is right only under the conditions that this adds to `tests`.
        """
        first = self.usual_first_lane(access.args[0], mask, tests)
        return self.b(ops.ADD, first, span.lowest - span.members[access] - self.position(span, 0))

    def is_maskable(self, access: Node, span: AccessSpan) -> bool:
        """Returns whether a span should use the processor's masked loads or stores.

        Without mask registers, an interleaved span is worth masking only if it stores, since a load can do without.
        """
        is_certain = self.stride(access.args[0]) is not None and self.processor.masks_accesses_of(access.attr.type.size)
        is_worth_it = self.processor.has_mask_registers or access.op is ops.STORE
        return is_certain and (span.stride == 1 or (is_worth_it and span.length == span.stride))

    def parts(self, span: AccessSpan) -> list[int]:
        """Returns where each vector of a wide access begins.

        The last vector may overlap the one before it, so that it does not pass the end of the span.
        """
        width = self.v.width
        cells = (width - 1) * abs(span.stride) + span.length
        return [min(first, cells - width) for first in range(0, cells, width)]

    def conditions(self, span: AccessSpan, mask: Node) -> list[Node]:
        """Returns, for each vector of a wide access, which of its cells belong to active lanes."""
        v = self.v
        condition = self.v.condition(mask)
        return [
            v.permute(((first + k) // span.stride for k in range(v.width)), condition) for first in self.parts(span)
        ]

    def staging_buffer(self, access: Node, span: AccessSpan) -> Buffer:
        """Returns a local array that stands in for a span's cells when a wide access to the real array is not safe."""
        return Buffer("copy", in_memory(access.attr.type), Space.LOCAL, (self.parts(span)[-1] + self.v.width,))

    def move_runs(self, access: Node, span: AccessSpan, mask: Mask, copy: Buffer) -> None:
        """Moves the active lanes' cells between a span's array and the staging buffer `copy`."""
        shift = span.lowest - span.members[access]
        runs = RunTransfer(access.attr, copy, shift, span.length, span.stride, is_store=access.op is ops.STORE)
        self.b.emit(MOVE_RUNS, args=(self.values.vector(access.args[0]), self.v.condition(mask)), attr=runs)

    def load_span(self, load: Node, span: AccessSpan, mask: Mask) -> Node:
        """Returns the value of one member of a span. The first member loads the whole span."""
        if load is next(iter(span.members)):
            self.loaded[span] = self.load_parts(load, span, mask)
        width = self.v.width
        parts = self.parts(span)
        loaded = self.loaded[span]
        cells = (self.position(span, lane) + span.members[load] - span.lowest for lane in range(width))
        # The lane is counted from the start of its part, since the last part may overlap the one before it.
        return self.v.pick((loaded[cell // width], cell - parts[cell // width]) for cell in cells)

    def load_parts(self, load: Node, span: AccessSpan, mask: Mask) -> list[Node]:
        """Loads the vectors that cover a span.

        The loads are masked if they can be. Otherwise they are plain wide loads if run-time tests show that the lanes
        have their usual stride and stay inside the array, and they go through a staging buffer if not.
        """
        b, v, array = self.b, self.v, load.attr
        tests: list[Node] = []
        cells = self.cells(load)
        parts = self.parts(span)
        start = self.start(load, span, mask, tests)
        if mask and self.is_maskable(load, span):
            masked_parts = zip(parts, self.conditions(span, mask))
            return [b.emit(MASKED_LOAD, cells, (b(ops.ADD, start, first), each), array) for first, each in masked_parts]
        # A plain load also reads the inactive lanes' cells, which is harmless only inside the array.
        if mask and array.space is Space.GLOBAL:
            begin, end = offset_range(b, array, self.contiguity[array])
            tests += b(ops.LE, begin, start), b(ops.LE, start, b(ops.SUB, end, parts[-1] + v.width))
        elif mask:
            tests.append(v.all(mask))

        def read(source: Buffer, offset: Node) -> list[Node]:
            return [b.emit(WIDE_LOAD, cells, (b(ops.ADD, offset, first),), source) for first in parts]

        def through_copy() -> list[Node]:
            copy = self.staging_buffer(load, span)
            self.move_runs(load, span, mask, copy)
            return [b.emit(FREEZE, cells, (part,)) for part in read(copy, const(i64, 0))]

        return v.either(tests, lambda: read(array, start), through_copy)

    def store_span(self, store: Node, span: AccessSpan, mask: Mask) -> None:
        """Stores all members of a span.

        Plain wide stores are used if every lane is active and has the usual stride. Otherwise only the active lanes'
        cells are written: by masked stores, lane by lane, or through a staging buffer.
        """
        b, v, array = self.b, self.v, store.attr
        vecs = side_by_side(self.values, span, self.spans, self.loaded)
        if vecs:
            self.share_stored(span, vecs)
        else:
            vecs = interleaved(self.values, span)
        tests: list[Node] = []
        start = self.start(store, span, mask, tests)

        def write(destination: Buffer, offset: Node) -> list[Node]:
            for first, vec in zip(self.parts(span), vecs):
                b.emit(WIDE_STORE, args=(b(ops.ADD, offset, first), vec), attr=destination)
            return []

        def partly() -> list[Node]:
            if mask and self.is_maskable(store, span):
                for first, condition, vec in zip(self.parts(span), self.conditions(span, mask), vecs):
                    b.emit(MASKED_STORE, args=(b(ops.ADD, start, first), condition, vec), attr=array)
            elif span.length == 1:
                scalarise(self.values, [store], None, mask)
            else:
                copy = self.staging_buffer(store, span)
                write(copy, const(i64, 0))
                self.move_runs(store, span, mask, copy)
            return []

        if mask and self.is_maskable(store, span) and self.processor.has_mask_registers:
            partly()
        else:
            v.either([*tests, v.all(mask)] if mask else tests, lambda: write(array, start), partly)

    def share_stored(self, span: AccessSpan, vecs: list[Node]) -> None:
        """Makes later code extract the stored components from `vecs`, so that they are not computed a second time."""
        v, made = self.v, self.values.made
        for member, cell in span.members.items():
            value = member.args[1]
            # A value from an enclosing region is left alone, since `vecs` cannot be used outside this one.
            if value.op.effect is Effect.PURE and self.stride(value) is None and made[value] in self.b.region:
                cells = (divmod(lane * span.stride + cell - span.lowest, v.width) for lane in range(v.width))
                made[value] = v.pick((vecs[part], lane) for part, lane in cells)

    # ------------------------------------------------------------ queues

    def push(self, node: Node, mask: Mask) -> None:
        """Appends the active lanes' values to a queue.

        It stores whole vectors with the active lanes compressed to the front, and the next push overwrites the rest.
        """
        b, v, processor, queue = self.b, self.v, self.processor, node.attr
        vecs = [v.to_memory(self.values.vector(value)) for value in node.args]
        # Each part must fit in one register: LLVM compresses a longer vector with a misaligned store, which faults.
        fitting = processor.vector_bits // (8 * max([4, *(column.type.size for column in queue.columns)]))
        step = min(v.width, fitting if processor.has_mask_registers else PACKED_LANES)
        length = b.load(queue.length)
        for start in range(0, v.width, step):
            lanes = range(start, start + step)
            part = v.permute(lanes, v.active(mask))
            for column, vec in zip(queue.columns, vecs):
                operands = v.permute(lanes, vec), v.condition(part)
                b.emit(WIDE_STORE, args=(length, b.emit(COMPRESS, operands[0].type, operands)), attr=column)
            length = b(ops.ADD, length, b.cast(b(ops.POPCNT, v.bits(part)), i64))
        b.store(queue.length, length)
