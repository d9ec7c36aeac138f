"""Turns a kernel's regions into the control-flow graph that the interpreter runs.

This happens once for each kernel. Each value, slot and array gets a register, and each node becomes a closure in a
basic block, so a launch does not dispatch on ops.
"""

import functools
import itertools
import operator
import time
from collections.abc import Collection, Container, Hashable
from typing import Any

import numpy as np

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Label, Space, iteration_line
from quadrants_codegen.ir.interpreter import steps
from quadrants_codegen.ir.interpreter.global_races import Observer, observer, watched_buffers
from quadrants_codegen.ir.interpreter.loops import ParallelStep
from quadrants_codegen.ir.interpreter.threads import THREAD, BasicBlock, Registers, StopKind, StopPoint
from quadrants_codegen.ir.nodes import Node, Region, accesses, axes, const, used_values, walk, writes
from quadrants_codegen.ir.ops import Effect

_FENCES = (ops.BLOCK_FENCE, ops.GRID_FENCE)


def _polling_loads(body: Region) -> set[Node]:
    """Returns the loads that are meant to race with other threads' writes.

    Those are the volatile loads, and the loads of a `loop` whose own region has a fence and no write.
    """
    found = {node for node in walk(body) if node.op is ops.VOLATILE_LOAD}
    for loop in (node for node in walk(body) if node.op is ops.LOOP):
        inside = loop.regions[0]
        if any(node.op in _FENCES for node in inside) and not any(map(writes, inside)):
            found.update(node for node in inside if node.op is ops.LOAD)
    return found


class ControlFlowGraph:
    """The basic blocks for a kernel's body, and the registers that they use. The constructor builds them.

    A launch copies `initial`, fills in the registers of `arguments` and `arrays`, and runs from `start`.
    """

    def __init__(self, body: Region, aliased: Container[Buffer], unwatched: Collection[Buffer]) -> None:
        self.initial: Registers = [True, 0, None, None, None, None]  # These are the registers ALWAYS to FOUND_RACES.
        self.aliased, self.unwatched = aliased, unwatched
        # The register of each value, buffer and argument.
        self.numbers: dict[Hashable, int] = {}
        self.arguments: dict[int, Node] = {}  # The leaves whose values come with the launch, by register.
        self.arrays: dict[int, Buffer] = {}  # The arrays that last for the whole launch, by register.
        self.used = used_values(body)
        self.polling_loads = _polling_loads(body)
        everywhere = accesses(body)
        # The locals that both a parallel loop and the code outside it access, which all threads share.
        self.common: set[Buffer] = set()
        for loop in (node for node in walk(body) if node.op is ops.PARALLEL):
            inside = accesses([loop])
            self.common |= {buffer for buffer, nodes in inside.items() if len(nodes) < len(everywhere[buffer])}

        self.order = itertools.count()  # This numbers the stops in program order.
        # The parallel loop around the current node.
        self.loop: ParallelStep | None = None
        self.notes: tuple[steps.Fields, ...] = ()  # The notes that are in scope, outermost first.
        self.names_iterations = False  # Whether the next note is that of a parallel loop which is watched for races.
        # The basic block that `break`, `continue` and each label's `leave` go to.
        self.exits: dict[ops.Op | Label, BasicBlock] = {}
        # How many nodes of each kind have been added so far. A loop compares the counts before and after its body. A
        # poll is a node that can notice another thread: a volatile load, a fence, or an atomic whose value is used.
        self.subgroup_ops = self.polls = self.writes = 0
        self.start = self.current = BasicBlock()
        self.region(body)
        self.stop(StopKind.END)

    def register(self, thing: Hashable, initial: Any = None) -> int:
        """Returns the number of the register for `thing`, which is allocated at its first use."""
        if thing not in self.numbers:
            self.numbers[thing] = len(self.initial)
            self.initial.append(initial)
        return self.numbers[thing]

    def value(self, node: Node) -> int:
        """Returns the number of the register that holds a node's value."""
        if node.op is ops.ARGUMENT:
            number = self.register((node.attr, node.type))
            self.arguments[number] = node
            return number
        return self.register(node, node.attr if node.op is ops.CONST else None)

    def jump(self, target: BasicBlock, following: BasicBlock) -> None:
        """Ends the current basic block with a jump to `target`, and makes `following` the current one."""
        self.current.taken = target
        self.current = following

    def branch(self, condition: int, otherwise: BasicBlock) -> None:
        """Ends the current basic block with a branch, and begins the basic block for a true condition."""
        self.current.condition, self.current.skipped = condition, otherwise
        then = BasicBlock()
        self.jump(then, then)

    def stop(self, reason: StopKind, node: Node | None = None, exchange: Any = None) -> None:
        """Ends the current basic block with a stop, and begins the basic block at which a thread resumes."""
        self.current.stop = StopPoint(next(self.order), reason, node, exchange)
        following = BasicBlock()
        self.jump(following, following)
        if reason not in (StopKind.END, StopKind.QUIT):
            self.cooperate()

    def cooperate(self) -> None:
        """Records that the threads of the current parallel loop must run block by block."""
        if self.loop:
            self.loop.cooperates = True

    def region(self, region: Region) -> None:
        """Adds the steps and the basic blocks for a region's nodes, starting in the current basic block."""
        notes = self.notes
        for node in region:
            op = node.op
            operands = [self.value(arg) for arg in node.args]
            if op.effect is Effect.PURE:
                assert op.evaluate
                function = functools.partial(op.evaluate, type=node.type) if op in ops.CONVERSIONS else op.evaluate
                self.current.steps.append(steps.apply(function, self.value(node), *operands))
            elif op.effect in ops.ACCESSES:
                self.access(node, operands)
            elif op.effect is Effect.EXIT:
                self.jump(self.exits[node.attr if op is ops.LEAVE else op], BasicBlock())
            elif op.effect is Effect.POSITION:
                self.position(node)
            elif op.effect is Effect.SYNC:
                self.synchronise(node, operands)
            elif op is ops.CLOCK:  # `apply` needs an operand, so it is given register 0, which the lambda ignores.
                self.current.steps.append(steps.apply(lambda _: np.int64(time.perf_counter_ns()), self.value(node), 0))
            elif op in (ops.PRINT, ops.FAIL):
                self.current.steps.append(
                    steps.message(node, steps.Fields(node.attr, operands), self.iteration_fields())
                )
            elif op is ops.NOTE:
                self.note(steps.Fields(node.attr, operands))
            else:
                _CONSTRUCTS[op](self, node, operands)
        self.notes = notes

    def note(self, note: steps.Fields) -> None:
        """Brings a `note` into scope. The first in a watched loop also names the iteration in reports of races."""
        self.notes += (note,)
        if self.names_iterations:
            self.current.steps.append(steps.name_iteration(note))
            self.names_iterations = False

    def iteration_fields(self) -> steps.Fields:
        """Returns the line that a fault adds about the loops around the current node."""
        registers = [number for note in self.notes for number in note.registers]
        return steps.Fields(iteration_line([note.message for note in self.notes]), registers)

    def access(self, node: Node, operands: list[int]) -> None:
        """Adds a load, a store or an atomic. A thread's own slot is a register, and any other buffer an array."""
        buffer, emit = node.attr, self.current.steps.append
        if writes(node):
            self.writes += 1
        is_private = buffer.space is Space.LOCAL and buffer not in self.common
        if is_private and buffer.is_slot:
            held = self.register(buffer, buffer.type.numpy(0))
            if node.op is not ops.STORE:
                emit(steps.move(self.value(node), held))
            if operands:
                evaluate = node.op.evaluate
                emit(steps.apply(evaluate, held, held, *operands) if evaluate else steps.move(held, *operands))
            return
        # The parallel loop allocates the arrays of each thread and each block, and the launch provides the others.
        owner = self.loop if self.loop and (is_private or buffer.space is Space.SHARED) else self
        owner.arrays[self.register(buffer)] = buffer
        observe = self.observer(node, operands)
        emit(steps.access(node, self.value(node), self.register(buffer), operands, observe, self.iteration_fields()))
        if node.op is ops.VOLATILE_LOAD or (node.op.effect is Effect.UPDATE and node in self.used):
            self.polls += 1
        if buffer.space is Space.SHARED:
            self.cooperate()

    def observer(self, node: Node, operands: list[int]) -> Observer | None:
        """Returns the race detector's callback for an access, or None if the access is not watched."""
        buffer = node.attr
        if buffer.space is Space.SHARED:
            return None if node in self.polling_loads else steps.observe_shared(node)
        if not (self.loop and buffer in self.loop.watched and node.op in (ops.LOAD, ops.STORE)):
            return None
        value = operands[-1] if node.op is ops.STORE else None
        return observer(node, self.register(buffer), value, buffer in self.aliased)

    def position(self, node: Node) -> None:
        """Provides the value of a `lane`, an `index` or an `iteration`."""
        if node.op is ops.LANE:
            self.current.steps.append(steps.apply(steps.lane_number, self.value(node), THREAD))
            self.cooperate()
        elif self.loop:
            self.numbers[node] = self.loop.indices[node.attr] if node.op is ops.INDEX else self.loop.iteration
        else:
            self.register(node, node.type.numpy(0))

    def synchronise(self, node: Node, operands: list[int]) -> None:
        """Adds a fence, a barrier or a subgroup op."""
        if node.op in _FENCES:
            self.current.steps.append(steps.grid_fence if node.op is ops.GRID_FENCE else steps.fence)
            self.polls += 1
            self.cooperate()
        elif node.op is ops.BLOCK_BARRIER:
            self.stop(StopKind.BARRIER, node)
        else:
            self.stop(StopKind.SUBGROUP, node, steps.exchange(node, self.value(node), operands))
            self.subgroup_ops += 1

    def conditional(self, node: Node, operands: list[int]) -> None:
        otherwise, end = BasicBlock(), BasicBlock()
        self.branch(operands[0], otherwise)
        self.region(node.regions[0])
        self.jump(end, otherwise)
        self.region(node.regions[1])
        self.jump(end, end)

    def labelled(self, node: Node, operands: list[int]) -> None:
        end = self.exits[node.attr] = BasicBlock()
        self.region(node.regions[0])
        self.jump(end, end)

    def serial_loop(self, node: Node, operands: list[int]) -> None:
        """Adds a `loop` or a `for`, with a stop after each trip if other threads need a turn."""
        head, again, end = BasicBlock(), BasicBlock(), BasicBlock()
        index = self.value(node)
        if node.op is ops.FOR:
            goes_on = self.register((node, "goes on"))
            self.current.steps.append(steps.move(index, operands[0]))
            head.steps.append(steps.apply(operator.lt, goes_on, index, operands[1]))
            again.steps.append(steps.apply(operator.add, index, index, self.value(const(node.type, 1))))
        self.jump(head, head)
        if node.op is ops.FOR:
            self.branch(goes_on, end)
        subgroup_ops, polls, written = self.subgroup_ops, self.polls, self.writes
        self.body(node, {ops.BREAK: end, ops.CONTINUE: again})
        self.jump(again, again)
        # The subgroup reconverges after each trip. Otherwise a thread in the next trip could meet, at a subgroup op, a
        # thread that is still in this trip.
        if self.subgroup_ops > subgroup_ops:
            self.stop(StopKind.SUBGROUP)
        # The loop may be waiting for another thread, which must get a turn.
        elif self.polls > polls or (node.op is ops.LOOP and self.writes == written):
            self.stop(StopKind.SPIN)
        self.jump(head, end)

    def parallel(self, node: Node, operands: list[int]) -> None:
        """Builds the basic blocks of a parallel loop's body, and adds the step that runs the loop."""
        bounds = [(self.value(begin), self.value(end)) for begin, end in axes(node)]
        indices = [self.register((node, axis)) for axis in range(len(bounds))]
        loop = self.loop = ParallelStep(node.attr.block_dim, bounds, indices, self.register(node))
        loop.watched = watched_buffers(node, self.common, self.aliased, self.polling_loads).difference(self.unwatched)
        self.names_iterations = bool(loop.watched)
        serial, self.current = self.current, loop.start
        early_end = BasicBlock()
        self.body(node, {ops.CONTINUE: early_end})
        self.stop(StopKind.END)
        self.current = early_end
        self.stop(StopKind.QUIT)
        self.current = serial
        self.loop = None
        self.names_iterations = False
        serial.steps.append(loop)

    def body(self, loop: Node, exits: dict[ops.Op | Label, BasicBlock]) -> None:
        """Adds the body of a loop, in which `break` and `continue` go where `exits` says."""
        outer = {exit: self.exits[exit] for exit in exits if exit in self.exits}
        self.exits |= exits
        self.region(loop.regions[0])
        self.exits |= outer


_CONSTRUCTS = {
    ops.IF: ControlFlowGraph.conditional,
    ops.LABELLED: ControlFlowGraph.labelled,
    ops.LOOP: ControlFlowGraph.serial_loop,
    ops.FOR: ControlFlowGraph.serial_loop,
    ops.PARALLEL: ControlFlowGraph.parallel,
}
