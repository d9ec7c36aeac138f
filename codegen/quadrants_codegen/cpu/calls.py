"""Emits LLVM IR for a serial task that calls other tasks, or that is itself called.

Parameters and results travel in a *frame*, which belongs to the caller and has eight bytes for each of them.
"""

from quadrants_codegen.cpu.emitter import TaskEmitter
from quadrants_codegen.cpu.processor import Processor
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space, Word
from quadrants_codegen.ir.nodes import Kernel, Node, Property, Region, parallel_loop
from quadrants_codegen.llvm.emitter import llvm_type
from quadrants_codegen.target import Lowering

_SHORT_BODY = 100  # A loop whose body costs more than this can run for long, and a safepoint adds little to its code.
_MANY_LOOPS = 24  # LLVM's full pipeline spends about 25 ms on each loop, so a task with more loops counts as large.


def is_large(task: Kernel, lowering: Lowering) -> bool:
    """Returns whether a task is part of a large serial program.

    Having callees is not enough, since a small task may call the vector version of a loop.
    """
    if Property.FUNCTION in task.properties or any(not parallel_loop(callee.body) for callee in lowering.callees):
        return True
    return bool(lowering.callees) and sum(node.op in ops.LOOPS for node in task.nodes()) > _MANY_LOOPS


class CallEmitter(TaskEmitter):
    """The emitter for tasks that take part in calls.

    It tells LLVM that arrays are disjoint by alias tags, since a `noalias` parameter would let LLVM assume that no
    callee touches the array. It loads each argument word in the region that uses it, since one call may run only a
    small part of the function.
    """

    def __init__(self, kernel: Kernel, lowering: Lowering, processor: Processor) -> None:
        super().__init__(kernel, lowering, processor)
        self.is_large = is_large(kernel, lowering)
        # Vector code keeps its safepoints, since one vector step stands for many iterations, each of which would have
        # passed one.
        self.saves_safepoints = self.is_large and not any(node.type.lanes > 1 for node in kernel.nodes())
        self.loaded: dict[Word, str] = {}  # The words that the current region, or one around it, has loaded.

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
        """Returns whether a loop needs safepoints of its own."""
        return super().burns(loop) and not self.pays_afterwards(loop)

    def is_strip_mined(self, loop: Node) -> bool:
        """Strip mining only serves LLVM's vectoriser, which does not run on a large program."""
        return not self.is_large and super().is_strip_mined(loop)

    def pays_afterwards(self, loop: Node) -> bool:
        """Returns whether a loop has no safepoint, and subtracts the fuel for all of its trips once it has ended.

        Large programs have many short innermost loops, whose safepoints would double the time to compile them. If the
        fuel has run out, the enclosing loop or the function's end notices.
        """
        cost = self.costs.long_loops.get(loop)
        is_short = cost is not None and cost.is_bounded and cost.straight < _SHORT_BODY
        return self.saves_safepoints and loop.op is ops.FOR and loop.type.bits <= 32 and is_short

    def emit_for(self, node: Node, args: list[str]) -> None:
        if self.pays_afterwards(node):
            self.load_words(node.regions[0])
        super().emit_for(node, args)
        if self.pays_afterwards(node):
            extend = "sext" if node.type.is_signed else "zext"
            begin, end = (self.assign(f"{extend} i{node.type.bits} {bound} to i64") for bound in args)
            trips = self.call("i64", "llvm.smax.i64", f"i64 {self.assign(f'sub i64 {end}, {begin}')}", "i64 0")
            self.spend(self.assign(f"mul i64 {trips}, {self.fuel_of(node)}"))

    def load_words(self, body: Region) -> None:
        """Loads a loop body's words before the loop, so that LLVM can step pointers and not recompute addresses."""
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
        """Stores the operands of a call or a return in a frame."""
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
        # The caller does not learn how much fuel this call has used, so the call checks its own.
        if self.costs.long_loops:
            self.burn("0")
