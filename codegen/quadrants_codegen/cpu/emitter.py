"""Emits a scalar task as an LLVM function, which the pool calls in each worker. `lanes/emitter.py` adds the vector ops.

The emitter also places safepoints. Each task has a counter of *fuel*, and every long loop *burns* fuel in proportion to
its cost. When the fuel runs out, the loop calls the pool's safepoint. There Ctrl-C stops the launch, and a loop that
has turned out to be slow wakes the helpers.
"""

import sys

from quadrants_codegen.analysis.control import exits_of
from quadrants_codegen.cpu.conventions import ENTRY
from quadrants_codegen.cpu.costs import Costs
from quadrants_codegen.cpu.ops import ALLOCATE, FORK, WAIT, is_row
from quadrants_codegen.cpu.processor import Processor
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space, Word
from quadrants_codegen.ir.nodes import FIRST_MESSAGE, Hint, Kernel, Node, Region, const, walk, writes
from quadrants_codegen.ir.types import i64, void
from quadrants_codegen.llvm.emitter import LlvmEmitter, llvm_type
from quadrants_codegen.target import Lowering

METADATA = """!0 = !{!"branch_weights", i32 1, i32 100000}
!1 = !{!"branch_weights", i32 100, i32 1}
!2 = !{!"llvm.loop.unroll.disable"}
!3 = distinct !{!3, !2, !{!"llvm.loop.isvectorized", i32 1}}
!4 = distinct !{!4, !2, !{!"llvm.loop.interleave.count", i32 1}}
!5 = distinct !{!5, !{!"llvm.loop.isvectorized", i32 1}}"""
AS_WRITTEN, _NOT_UNROLLED, _NOT_VECTORISED = ", !llvm.loop !3", ", !llvm.loop !4", ", !llvm.loop !5"

_FIRST_FUEL = 1 << 14  # A task starts with little fuel, so that a slow loop soon wakes the helpers.
_FUEL = 1 << 20  # Each safepoint refills the fuel to this.
_LONGEST_BASIC_BLOCK = 1000  # In lines of LLVM IR.
_OPAQUE = "load volatile ptr, ptr %worker"  # LLVM can neither remove this load nor predict its value.
_SMALL_BYTES = 512  # An array up to this size, such as a spilled vector, always goes on the stack and is not counted.
_STACK_BYTES = 32 << 10  # Arrays beyond this total go on the heap, so that the stack of any thread is large enough.


class TaskEmitter(LlvmEmitter):
    """The emitter of one task's LLVM function, for tasks without vectors or calls."""

    def __init__(self, kernel: Kernel, lowering: Lowering, processor: Processor) -> None:
        super().__init__(lowering)
        self.task = task = kernel.body
        self.processor = processor
        self.contiguity = dict(zip(kernel.buffers, lowering.variant.contiguity))
        # An array with a private copy counts as aliased, since the copy may turn out to be the array itself.
        self.aliased = lowering.variant.aliased(kernel) | {node.attr[1] for node in task if node.op is ALLOCATE}
        self.costs = Costs()
        self.costs.of(task)
        # A task that communicates with other threads must see their writes, and its locks must protect their data even
        # without fences. Its atomics are therefore sequentially consistent, and its arrays are not `noalias`.
        self.communicates = any(
            node.op in (WAIT, ops.GRID_FENCE) or (node.op is FORK and node.attr.is_ordered) for node in walk(task)
        )
        # The inner function's extra parameters, each with the argument that the outer function passes.
        self.parameters: list[tuple[str, str]] = []
        self.outer: list[str] = []  # The lines of the outer function.
        self.stack_bytes = self.basic_block_start = 0
        self.fuel = self.alloca("i64")

    def function(self) -> str:
        """Emits the task, and returns the text of its definition.

        LLVM takes `noalias` from parameters alone. A task with arrays is therefore two functions: the outer one loads
        the arrays' addresses, and passes them to the inner one.
        """
        self.do(f"store i64 {_FIRST_FUEL}, ptr {self.fuel}")
        self.region(self.task)
        # Every way out of the task leads to the label `stop`.
        self.jump("stop", then="stop")
        words = f"ptr noalias readonly align 8 dereferenceable({8 * len(self.lowering.words)}) %words"
        parameters = [(words, "ptr %words"), ("ptr %worker", "ptr %worker"), ("ptr noalias %frame", "ptr %frame")]
        declared, passed = (", ".join(column) for column in zip(*parameters, *self.parameters))
        if not self.parameters:
            return f"define void @{ENTRY}({declared}) #0 {{\n{self.body()}\n  ret void\n}}"
        return "\n".join(
            [
                f"define internal void @body({declared}) noinline #0 {{",
                self.body(),
                "  ret void\n}",
                f"define void @{ENTRY}(ptr %words, ptr %worker, ptr %frame) #0 {{",
                *self.outer,
                f"  call void @body({passed})",
                "  br label %stop\nstop:\n  ret void\n}",
            ]
        )

    # ------------------------------------------------------------ memory

    def word(self, number: int) -> str:
        return self.assign(f"load i64, ptr {self.assign(f'getelementptr i64, ptr %words, i64 {number}')}")

    def ordering(self, buffer: Buffer) -> str:
        return "seq_cst" if self.communicates else "monotonic"

    def parameter(self, pointer: str, is_unaliased: bool) -> str:
        """Passes a pointer from the outer function to the inner one, and returns the pointer's name."""
        attribute = "noalias " if is_unaliased else ""
        self.parameters.append((f"ptr {attribute}{pointer}", f"ptr {pointer}"))
        return pointer

    def base(self, buffer: Buffer) -> str:
        return super().base(buffer) if buffer.is_slot else self.once(buffer, lambda: self.base_address(buffer))

    def base_address(self, buffer: Buffer) -> str:
        if buffer.space in (Space.LOCAL, Space.SHARED):
            return self.array(buffer.cells * buffer.type.size)
        word = self.lowering.words[Word("address", buffer)]
        lines, self.lines = self.lines, self.outer
        pointer = self.assign(f"load ptr, ptr {self.assign(f'getelementptr i64, ptr %words, i64 {word}')}")
        self.lines = lines
        return self.parameter(pointer, not self.communicates and buffer not in self.aliased)

    def array(self, size: int) -> str:
        """Returns a pointer to `size` bytes that belong to one worker, and last until the task ends."""
        if size <= _SMALL_BYTES or self.stack_bytes + size <= _STACK_BYTES:
            if size > _SMALL_BYTES:
                self.stack_bytes += size
            alignment = next((each for each in (64, 32) if size >= each), 8)
            return self.alloca(f"[{size} x i8], align {alignment}")
        lines, self.lines = self.lines, self.outer
        pointer = self.allocate("qd_allocate", f"i64 {size}")
        self.lines = lines
        return self.parameter(pointer, True)

    def allocate(self, function: str, *args: str) -> str:
        """Calls one of the pool's allocators, and stops the task if that gives null."""
        pointer = self.call("ptr", function, "ptr %worker", *args)
        self.stop_if(self.assign(f"icmp eq ptr {pointer}, null"))
        return pointer

    def emit_allocate(self, node: Node, args: list[str]) -> str:
        """Emits the allocation of a private copy, whose base is shifted so that it takes the original's offsets."""
        buffer, fallback = node.attr
        begin, end = (self.assign(f"mul i64 {arg}, {buffer.type.size}") for arg in args[:2])
        # The allocator fills the copy with a word that repeats the cells' first value.
        pattern = int.from_bytes(node.args[2].attr.tobytes() * (8 // buffer.type.size), sys.byteorder)
        original = self.assign(f"getelementptr i8, ptr {self.base(fallback)}, i64 {begin}")
        size = self.assign(f"sub i64 {end}, {begin}")
        copy = self.allocate("qd_allocate_copy", f"ptr {original}", f"i64 {size}", f"i64 {pattern}")
        self.names[buffer] = self.assign(f"getelementptr i8, ptr {copy}, i64 {self.assign(f'sub i64 0, {begin}')}")
        return self.assign(f"select i1 {self.assign(f'icmp eq ptr {copy}, {original}')}, i64 {args[0]}, i64 {args[1]}")

    def emit_push(self, node: Node, args: list[str]) -> None:
        counter = self.base(node.attr.length)
        length = self.assign(f"load i64, ptr {counter}")
        for column, value in zip(node.attr.columns, args):
            self.emit_store(Node(ops.STORE, void, (const(i64, 0),), column), [length, value])
        self.do(f"store i64 {self.assign(f'add i64 {length}, 1')}, ptr {counter}")

    # ------------------------------------------------------------ the pool

    def label(self, name: str) -> None:
        super().label(name)
        self.basic_block_start = len(self.lines)

    def region(self, region: Region) -> None:
        """Emits a region, and cuts each long basic block with a branch that LLVM cannot remove.

        LLVM's instruction scheduler takes more than linear time in the length of a basic block.
        """
        for node in region:
            if len(self.lines) - self.basic_block_start > _LONGEST_BASIC_BLOCK and self.lines is not self.entry:
                never, go_on = self.fresh("never"), self.fresh("go_on")
                self.branch(self.assign(f"icmp eq ptr {self.assign(_OPAQUE)}, null"), never, go_on, then=never)
                self.assign(_OPAQUE)
                self.jump(go_on, then=go_on)
            super().region([node])

    def stop_if(self, condition: str) -> None:
        """Emits a rare branch to the end of the task."""
        go_on = self.fresh("go_on")
        self.do(f"br i1 {condition}, label %stop, label %{go_on}, !prof !0")
        self.label(go_on)

    def cold_call(self, result: str, function: str, *args: str, effects: str = "") -> str:
        """Emits a rare call from a hot loop. The callee saves every register that it uses, so the loop spills none."""
        types = ", ".join(arg.rpartition(" ")[0] for arg in args)
        self.declarations[function] = f"declare preserve_allcc {result} @{function}({types}) nounwind {effects}"
        instruction = f"call preserve_allcc {result} @{function}({', '.join(args)})"
        if result != "void":
            return self.assign(instruction)
        self.do(instruction)
        return ""

    def emit_fork(self, node: Node, args: list[str]) -> str:
        plan = node.attr
        numbers = (args[0], plan.grain, plan.cost, plan.longest, plan.threads or i64.highest)
        operands = (*(f"i64 {number}" for number in numbers), f"i1 {int(plan.is_ordered)}")
        return self.call("i64", "qd_fork", "ptr %worker", *operands)

    def emit_pool(self, node: Node, args: list[str]) -> str:
        return self.call("i64", f"qd_{node.attr}", "ptr %worker", *(f"i64 {arg}" for arg in args))

    def emit_wait(self, node: Node, args: list[str]) -> str:
        since = self.call("i64", "qd_wait", "ptr %worker", f"i64 {args[0]}")
        self.stop_if(self.assign(f"icmp eq i64 {since}, 0"))
        return since

    def emit_quit(self, node: Node, args: list[str]) -> None:
        self.jump("stop")

    def emit_print(self, node: Node, args: list[str]) -> None:
        """Sends the host a record that has one word for the message's number, and one for the bits of each field."""
        first = self.assign(f"zext i32 {self.value(FIRST_MESSAGE)} to i64")
        words = [self.assign(f"add i64 {first}, {self.lowering.message_numbers[node.attr]}")]
        for field, value in zip(node.args, args):
            bits = self.assign(f"bitcast {llvm_type(field.type)} {value} to i{field.type.bits}")
            words.append(bits if field.type.bits == 64 else self.assign(f"zext i{field.type.bits} {bits} to i64"))
        record = self.once(("record", len(words)), lambda: self.alloca(f"[{len(words)} x i64]"))
        for number, word in enumerate(words):
            self.do(f"store i64 {word}, ptr {self.assign(f'getelementptr i64, ptr {record}, i64 {number}')}")
        self.stop_if(self.call("i1", "qd_tell_host", "ptr %worker", f"ptr {record}", f"i64 {8 * len(words)}"))

    # ------------------------------------------------------------ loops

    def spend(self, amount: str) -> str:
        """Subtracts from the fuel without checking it, and returns what is left."""
        left = self.assign(f"sub i64 {self.assign(f'load i64, ptr {self.fuel}')}, {amount}")
        self.do(f"store i64 {left}, ptr {self.fuel}")
        return left

    def burn(self, amount: str, after_safepoint: str = "") -> None:
        """Subtracts from the fuel, and calls the safepoint if none is left.

        After a safepoint, the code goes on at the label `after_safepoint`, if one is given.
        """
        left = self.spend(amount)
        empty, go_on = self.fresh("safepoint"), self.fresh("go_on")
        self.do(f"br i1 {self.assign(f'icmp slt i64 {left}, 0')}, label %{empty}, label %{go_on}, !prof !0")
        self.label(empty)
        self.do(f"store i64 {_FUEL}, ptr {self.fuel}")
        self.branch(self.cold_call("i1", "qd_safepoint", "ptr %worker"), "stop", after_safepoint or go_on, go_on)

    def emit_burn(self, node: Node, args: list[str]) -> None:
        self.burn(args[0])

    def fuel_of(self, loop: Node) -> int:
        """Returns the fuel that one trip of a long loop uses."""
        return int(self.costs.long_loops[loop].straight) + 2

    def burns(self, loop: Node) -> bool:
        """Returns whether a loop needs safepoints. A row does not, since the pool has them between the pieces."""
        return loop in self.costs.long_loops and Hint.BOOKKEEPING not in loop.hints and not is_row(loop)

    def loop_body(self, node: Node, again: str, end: str) -> None:
        if self.burns(node) and not self.is_strip_mined(node):
            self.burn(str(self.fuel_of(node)))
        super().loop_body(node, again, end)

    def weights(self, branch: Node) -> str:
        if Hint.RARE in branch.hints:
            return ", !prof !0"
        return ", !prof !1" if Hint.USUAL in branch.hints else ""

    def back_edge(self, loop: Node) -> str:
        """Returns the metadata that tells LLVM whether it may unroll and vectorise a loop."""
        if Hint.AS_WRITTEN in loop.hints:
            return AS_WRITTEN
        if self.may_need_masked_update(loop):
            return AS_WRITTEN if Hint.BOOKKEEPING in loop.hints else _NOT_VECTORISED
        return _NOT_UNROLLED if Hint.BOOKKEEPING in loop.hints else ""

    def may_need_masked_update(self, loop: Node) -> bool:
        """Returns whether a loop branches, and reads memory that it also writes. LLVM 22 would vectorise that wrongly.

        LLVM turns a select of a masked load into a new load at the place of the select, even if a store lies between
        the two.
        """
        nodes = list(walk(loop.regions[0]))
        in_arrays = [node for node in nodes if node.op.effect in ops.ACCESSES and not node.attr.is_slot]
        memory = {node: "aliased" if node.attr in self.aliased else node.attr for node in in_arrays}
        written = {memory[node] for node in in_arrays if writes(node)}
        rereads = any(node.op is ops.LOAD and memory[node] in written for node in in_arrays)
        return rereads and any(node.regions for node in nodes)

    def is_strip_mined(self, loop: Node) -> bool:
        """Returns whether a loop is cut into strips, with a safepoint between them instead of one in each trip.

        This is done to innermost counted loops, whose strips then stay simple enough for LLVM to vectorise. A whole
        strip burns all the fuel, so only the path through the safepoint needs to go on to another strip.
        """
        if loop.op is not ops.FOR or not self.burns(loop) or not self.costs.long_loops[loop].is_bounded:
            return False
        return loop.type.bits >= 32 and ops.BREAK not in exits_of(loop.regions[0])

    def emit_for(self, node: Node, args: list[str]) -> None:
        """Emits a `for` loop, within an outer loop over its strips if it is strip-mined."""
        if not self.is_strip_mined(node):
            return super().emit_for(node, args)
        top, strip, end = self.fresh("strips"), self.fresh("strip"), self.fresh("done")
        type = llvm_type(node.type)
        sign = "s" if node.type.is_signed else "u"
        position = self.alloca(type)
        self.do(f"store {type} {args[0]}, ptr {position}")
        self.jump(top, then=top)
        begin = self.assign(f"load {type}, ptr {position}")
        self.branch(self.assign(f"icmp {sign}lt {type} {begin}, {args[1]}"), strip, end, then=strip)
        rest = self.assign(f"sub {type} {args[1]}, {begin}")
        # This is the next multiple of 64 above the trips that a full load of fuel pays for, so a whole strip empties
        # it.
        longest = (_FUEL // self.fuel_of(node) | 63) + 1
        length = self.call(type, f"llvm.umin.{type}", f"{type} {rest}", f"{type} {longest}")
        stop = self.assign(f"add n{sign}w {type} {begin}, {length}")
        self.do(f"store {type} {stop}, ptr {position}")
        super().emit_for(node, [begin, stop])
        steps = length if type == "i64" else self.assign(f"zext {type} {length} to i64")
        self.burn(self.assign(f"mul i64 {steps}, {self.fuel_of(node)}"), after_safepoint=top)
        self.jump(end, then=end)

    # ------------------------------------------------------------ ops on lanes, of which scalar code has only one

    def emit_each_lane(self, node: Node, args: list[str]) -> None:
        self.region(node.regions[0])

    def emit_lane(self, node: Node, args: list[str]) -> str:
        return "0"

    def emit_lane_reduce(self, node: Node, args: list[str]) -> str:
        return args[0]

    emit_first_active = emit_lane_reduce

    def emit_grid_fence(self, node: Node, args: list[str]) -> None:
        self.do("fence seq_cst")

    def emit_block_fence(self, node: Node, args: list[str]) -> None:
        self.do('fence syncscope("singlethread") seq_cst')
