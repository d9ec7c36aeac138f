"""Emits a serial task that calls other tasks, or that is called.

Parameters and results travel in a *frame*, which has eight bytes for each and belongs to the caller.
"""

from quadrants_codegen.cpu.emitter import TaskEmitter
from quadrants_codegen.cpu.processor import Processor
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space, Word
from quadrants_codegen.ir.nodes import Kernel, Node, Property, Region, parallel_loop
from quadrants_codegen.llvm.emitter import llvm_type
from quadrants_codegen.target import Lowering

_SHORT_BODY = 100  # A loop whose body costs more can run for long, and a safepoint adds little to its code.
_MANY_LOOPS = 24  # LLVM's full pipeline spends about 25 ms on each.


def is_large(task: Kernel, lowering: Lowering) -> bool:
    """Whether a task is part of a large serial program. A small task may still call the vector version of a loop."""
    if Property.FUNCTION in task.properties or any(not parallel_loop(callee.body) for callee in lowering.callees):
        return True
    return bool(lowering.callees) and sum(node.op in ops.LOOPS for node in task.nodes()) > _MANY_LOOPS


class CallEmitter(TaskEmitter):
    """A `noalias` parameter would let LLVM assume that no callee touches the array, so this uses alias tags instead.

    Each word is loaded in the region that uses it, since a call may run only a small part of the function.
    """

    def __init__(self, kernel: Kernel, lowering: Lowering, processor: Processor) -> None:
        super().__init__(kernel, lowering, processor)
        self.is_large = is_large(kernel, lowering)
        # One vector step stands for many iterations, each of which would have passed a safepoint.
        self.saves_safepoints = self.is_large and not any(node.type.lanes > 1 for node in kernel.nodes())
        self.loaded: dict[Word, str] = {}  # The words that this region, or one around it, has loaded.

    def region(self, region: Region) -> None:
        outer = dict(self.loaded)
        super().region(region)
        self.loaded = outer

    def value(self, node: Node) -> str:
        if node.op is not ops.ARGUMENT:
            return super().value(node)
        if node.attr not in self.loaded:
            self.loaded[node.attr] = self.argument(node.attr, node.type)
        return self.loaded[node.attr]

    def word(self, number: int, type: str = "i64") -> str:
        place = self.assign(f"getelementptr inbounds i64, ptr %words, i64 {number}")
        return self.assign(f"load {type}, ptr {place}, !invariant.load !{{}}")

    def base(self, buffer: Buffer) -> str:
        if buffer.space is Space.LOCAL:
            return super().base(buffer)
        if (pointer := Word("pointer", buffer)) not in self.loaded:
            self.loaded[pointer] = self.word(self.lowering.words[Word("address", buffer)], "ptr")
        return self.loaded[pointer]

    def burns(self, loop: Node) -> bool:
        """Large programs have many short innermost loops, whose safepoints would double the time to compile them."""
        return super().burns(loop) and not self.pays_afterwards(loop)

    def is_strip_mined(self, loop: Node) -> bool:
        """Strips serve LLVM's vectoriser, which does not run on a large program."""
        return not self.is_large and super().is_strip_mined(loop)

    def pays_afterwards(self, loop: Node) -> bool:
        cost = self.costs.long_loops.get(loop)
        is_short = cost is not None and cost.is_bounded and cost.straight < _SHORT_BODY
        return self.saves_safepoints and loop.op is ops.FOR and loop.type.bits <= 32 and is_short

    def emit_for(self, node: Node, args: list[str]) -> None:
        """If a loop pays afterwards, the loop around it or the function's end notices that no fuel is left."""
        if self.pays_afterwards(node):
            self.load_words(node.regions[0])
        super().emit_for(node, args)
        if self.pays_afterwards(node):
            begin, end = (
                self.assign(f"{'s' if node.type.is_signed else 'z'}ext i{node.type.bits} {x} to i64") for x in args
            )
            trips = self.call("i64", "llvm.smax.i64", f"i64 {self.assign(f'sub i64 {end}, {begin}')}", "i64 0")
            self.spend(self.assign(f"mul i64 {trips}, {self.fuel_of(node)}"))

    def load_words(self, body: Region) -> None:
        """Before a short loop, so that LLVM can step its pointers instead of computing each address afresh."""
        for node in body:
            if node.op.effect in ops.ACCESSES and node.attr.space is not Space.LOCAL:
                self.base(node.attr)
            for arg in node.args:
                if arg.op is ops.ARGUMENT:
                    self.value(arg)

    def metadata(self, buffer: Buffer, is_load: bool) -> str:
        return "" if buffer.space is Space.LOCAL else self.alias_tag(None if buffer in self.aliased else buffer)

    def frame_address(self, frame: str, number: int) -> str:
        return self.assign(f"getelementptr inbounds i64, ptr {frame}, i64 {number}")

    def fill(self, frame: str, node: Node, args: list[str]) -> None:
        for number, (operand, value) in enumerate(zip(node.args, args)):
            self.do(f"store {llvm_type(operand.type)} {value}, ptr {self.frame_address(frame, number)}")

    def emit_call(self, node: Node, args: list[str]) -> str:
        function = node.attr.function
        frame = self.alloca(f"[{max(len(function.parameters), len(function.results))} x i64]")
        self.fill(frame, node, args)
        callee = self.word(self.lowering.words[Word("callee", None, self.lowering.callees.index(function))])
        self.stop_if(self.call("i1", "qd_call", "ptr %worker", f"i64 {callee}", f"ptr {frame}"))
        return frame

    def emit_result(self, node: Node, args: list[str]) -> str:
        return self.assign(f"load {llvm_type(node.type)}, ptr {self.frame_address(args[0], node.attr)}")

    def emit_parameter(self, node: Node, args: list[str]) -> str:
        return self.assign(f"load {llvm_type(node.type)}, ptr {self.frame_address('%frame', node.attr)}")

    def emit_return(self, node: Node, args: list[str]) -> None:
        self.fill("%frame", node, args)
        if self.costs.long_loops:  # The caller does not learn how much fuel this call has used.
            self.burn("0")
