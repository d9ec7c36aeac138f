"""Emits LLVM IR for the vector ops of `lanes/ops.py`."""

from collections.abc import Iterable

from quadrants_codegen.cpu.emitter import TaskEmitter
from quadrants_codegen.cpu.lanes.ops import GATHER_RUNS, RUN
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Node
from quadrants_codegen.ir.types import Type, f32, i32, signed, vector
from quadrants_codegen.llvm.emitter import llvm_type, stored_type, suffix

PACKED_LANES = 8  # The most lanes that `compress` takes on a processor without mask registers.


def _set_bits(mask: int) -> str:
    """Returns the positions of a mask's set bits, padded to eight, as the bytes of an LLVM string."""
    return "".join(f"\\0{bit}" for bit in range(PACKED_LANES) if mask >> bit & 1) + "\\00" * (8 - mask.bit_count())


# This table has, for each mask of eight lanes, the positions of its set bits.
_SET_BITS = f'@set_bits = private constant [2048 x i8] c"{"".join(map(_set_bits, range(256)))}"'


def _integers(type: Type, values: Iterable[int]) -> str:
    return f"<{', '.join(f'i{type.bits} {value}' for value in values)}>"


def _typed(node: Node, args: list[str]) -> list[str]:
    """Returns a node's operands as LLVM writes them, each with its type in front."""
    return [f"{llvm_type(arg.type)} {value}" for arg, value in zip(node.args, args)]


class VectorEmitter(TaskEmitter):
    """The emitter for tasks that have vectors."""

    def emit_integers(self, node: Node, args: list[str]) -> str:
        return _integers(node.type, node.attr)

    def emit_splat(self, node: Node, args: list[str]) -> str:
        wide, lanes = llvm_type(node.type), llvm_type(vector(i32, node.type.lanes))
        single = self.assign(f"insertelement {wide} poison, {_typed(node, args)[0]}, i32 0")
        return self.assign(f"shufflevector {wide} {single}, {wide} poison, {lanes} zeroinitializer")

    def emit_extract(self, node: Node, args: list[str]) -> str:
        return self.assign(f"extractelement {', '.join(_typed(node, args))}")

    def emit_insert(self, node: Node, args: list[str]) -> str:
        vec, lane, value = _typed(node, args)
        return self.assign(f"insertelement {vec}, {value}, {lane}")

    def emit_permute(self, node: Node, args: list[str]) -> str:
        type = llvm_type(node.args[0].type)
        first = args[0]
        second = args[1] if len(args) > 1 else "poison"
        lanes = f"{llvm_type(vector(i32, node.type.lanes))} {_integers(i32, node.attr)}"
        return self.assign(f"shufflevector {type} {first}, {type} {second}, {lanes}")

    def emit_freeze(self, node: Node, args: list[str]) -> str:
        return self.assign(f"freeze {_typed(node, args)[0]}")

    def emit_mask(self, node: Node, args: list[str]) -> str:
        """Sign-extends a condition to integers, and hides their origin from LLVM behind a fence that costs nothing.

        LLVM would otherwise turn the integers back into a vector of bits (see `vectors.py`).
        """
        mask = llvm_type(node.type)
        floats = vector(f32, node.type.lanes * node.type.bits // 32)
        integers = self.assign(f"sext {_typed(node, args)[0]} to {mask}")
        operand = f"{llvm_type(floats)} {self.assign(f'bitcast {mask} {integers} to {llvm_type(floats)}')}"
        fenced = self.call(llvm_type(floats), f"llvm.arithmetic.fence.{suffix(floats)}", operand)
        return self.assign(f"bitcast {llvm_type(floats)} {fenced} to {mask}")

    def bits(self, condition: str, lanes: int) -> str:
        """Packs a vector of conditions into the low bits of an i64."""
        packed = self.assign(f"bitcast <{lanes} x i1> {condition} to i{lanes}")
        return self.assign(f"zext i{lanes} {packed} to i64")

    def emit_bits(self, node: Node, args: list[str]) -> str:
        return self.bits(args[0], node.args[0].type.lanes)

    def emit_lowest_bit(self, node: Node, args: list[str]) -> str:
        return self.call("i64", "llvm.cttz.i64", f"i64 {args[0]}", "i1 true")

    def emit_compress(self, node: Node, args: list[str]) -> str:
        """Emits the processor's own instruction if it has mask registers, and otherwise a permutation from a table."""
        wide = llvm_type(node.type)
        lanes = node.type.lanes
        if self.processor.has_mask_registers:
            # LLVM aborts on some vectors that no instruction compresses, so all become integers of 32 bits or more.
            cells, words = (signed(bits).shaped_as(node.type) for bits in (node.type.bits, max(node.type.bits, 32)))
            type = llvm_type(words)
            function = f"llvm.experimental.vector.compress.{suffix(words)}"
            widen, narrow = ("bitcast", "bitcast") if cells is words else ("zext", "trunc")
            value = self.assign(f"bitcast {wide} {args[0]} to {llvm_type(cells)}")
            value = self.assign(f"{widen} {llvm_type(cells)} {value} to {type}")
            packed = self.call(type, function, f"{type} {value}", _typed(node, args)[1], f"{type} zeroinitializer")
            packed = self.assign(f"{narrow} {type} {packed} to {llvm_type(cells)}")
            return self.assign(f"bitcast {llvm_type(cells)} {packed} to {wide}")
        self.declarations["set_bits"] = _SET_BITS
        entry = self.assign(f"getelementptr [{PACKED_LANES} x i8], ptr @set_bits, i64 {self.bits(args[1], lanes)}")
        narrow = self.assign(f"load <{lanes} x i8>, ptr {entry}, align 1")
        sources = self.assign(f"zext <{lanes} x i8> {narrow} to <{lanes} x i32>")
        result = "poison"
        for lane in range(lanes):  # LLVM recognises these moves as one permutation.
            source = self.assign(f"extractelement <{lanes} x i32> {sources}, i32 {lane}")
            value = self.assign(f"extractelement {wide} {args[0]}, i32 {source}")
            result = self.assign(f"insertelement {wide} {result}, {llvm_type(node.type.element)} {value}, i32 {lane}")
        return result

    # ------------------------------------------------------------ memory

    def aligned(self, access: Node, args: list[str]) -> str:
        """Returns an access's pointer operand, with the alignment attribute that a masked intrinsic needs."""
        return self.pointer(access, args).replace("ptr", f"ptr align {access.attr.type.size}", 1)

    def emit_wide_load(self, node: Node, args: list[str]) -> str:
        return self.assign(f"load {llvm_type(node.type)}, {self.pointer(node, args)}, align {node.type.size}")

    def emit_wide_store(self, node: Node, args: list[str]) -> None:
        self.do(f"store {_typed(node, args)[1]}, {self.pointer(node, args)}, align {node.attr.type.size}")

    def emit_masked_load(self, node: Node, args: list[str]) -> str:
        """Emits a masked load and freezes it, since LLVM 22 might otherwise move it past a store, to a select."""
        wide = llvm_type(node.type)
        function = f"llvm.masked.load.{suffix(node.type)}.p0"
        found = self.call(wide, function, self.aligned(node, args), _typed(node, args)[1], f"{wide} zeroinitializer")
        return self.assign(f"freeze {wide} {found}")

    def emit_masked_store(self, node: Node, args: list[str]) -> None:
        _, condition, value = _typed(node, args)
        function = f"llvm.masked.store.{suffix(node.args[-1].type)}.p0"
        self.call("void", function, value, self.aligned(node, args), condition)

    def emit_gather(self, node: Node, args: list[str]) -> str:
        """Emits a masked gather if the processor has mask registers, and otherwise a scalar load for each lane.

        Gathers of neighbouring cells differ only in their first operand, so LLVM shares the work on the second.
        """
        _, offsets, condition = _typed(node, args)
        pointer = self.pointer(node, args)
        lanes = node.type.lanes
        wide, element = llvm_type(node.type), llvm_type(node.type.element)
        if self.processor.has_mask_registers:
            cells = self.assign(f"getelementptr {element}, {pointer}, {offsets}")
            cells = f"<{lanes} x ptr> align {node.type.size} {cells}"
            function = f"llvm.masked.gather.{suffix(node.type)}.v{lanes}p0"
            return self.call(wide, function, cells, condition, f"{wide} zeroinitializer")
        assert node.args[2].op is ops.CONST, "this processor's gathers have no mask"
        gathered = "poison"
        for lane in range(lanes):
            offset = self.assign(f"extractelement {offsets}, i32 {lane}")
            cell = self.assign(f"getelementptr {element}, {pointer}, i64 {offset}")
            value = self.assign(f"load {element}, ptr {cell}")
            gathered = self.assign(f"insertelement {wide} {gathered}, {element} {value}, i32 {lane}")
        return gathered

    def gather_runs(self, node: Node, args: list[str]) -> str:
        """Emits a short vector load for each lane, pads each to RUN cells, and concatenates them."""
        length = next(count for count, op in GATHER_RUNS.items() if op is node.op)
        element = node.type.element
        pointer = self.pointer(node, args)
        offsets = _typed(node, args)[1]
        parts = []
        run = llvm_type(vector(element, length))
        for lane in range(node.args[1].type.lanes):
            offset = self.assign(f"extractelement {offsets}, i32 {lane}")
            cell = self.assign(f"getelementptr {llvm_type(element)}, {pointer}, i64 {offset}")
            loaded = self.assign(f"load {run}, ptr {cell}, align {element.size}")
            padding = ", ".join(f"i32 {k if k < length else 'poison'}" for k in range(RUN))
            parts.append(self.assign(f"shufflevector {run} {loaded}, {run} poison, <{RUN} x i32> <{padding}>"))
        # Each round concatenates neighbouring parts, and so halves their number.
        while len(parts) > 1:
            half = vector(element, node.type.lanes // len(parts))
            both = f"{llvm_type(vector(i32, 2 * half.lanes))} {_integers(i32, range(2 * half.lanes))}"
            pairs = zip(parts[::2], parts[1::2])
            parts = [
                self.assign(f"shufflevector {llvm_type(half)} {a}, {llvm_type(half)} {b}, {both}") for a, b in pairs
            ]
        return parts[0]

    emit_gather_runs_2 = emit_gather_runs_3 = emit_gather_runs_4 = gather_runs

    def emit_move_runs(self, node: Node, args: list[str]) -> None:
        """Emits a call of a function of the pool, since this op is too rare to be worth inline code."""
        runs, lanes = node.attr, node.args[0].type.lanes
        offsets = self.once(("offsets", lanes), lambda: self.alloca(llvm_type(node.args[0].type)))
        self.do(f"store {_typed(node, args)[0]}, ptr {offsets}, align 8")
        # `first` is where lane 0's run lies in the staging buffer. With a negative stride, that run is the highest.
        array, first = (
            self.assign(f"getelementptr {stored_type(runs.array.type)}, ptr {self.base(buffer)}, i64 {cell}")
            for buffer, cell in ((runs.array, runs.shift), (runs.copy, max(0, -runs.stride) * (lanes - 1)))
        )
        pointers = (f"ptr captures(none) {pointer}" for pointer in (array, offsets, first))
        numbers = (f"i64 {number}" for number in (self.bits(args[1], lanes), runs.length, runs.stride))
        operands = *pointers, *numbers, f"i1 {int(runs.is_store)}"
        self.cold_call("void", f"qd_move_i{8 * runs.array.type.size}", *operands, effects="memory(argmem: readwrite)")
