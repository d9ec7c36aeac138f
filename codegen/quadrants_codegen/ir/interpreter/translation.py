"""Turns a kernel's regions into a graph of stretches, once, and runs it for each launch.

Requires: the frontend's kernel, with `random` lowered.
"""

import functools
import itertools
import operator
import time
from collections.abc import Collection, Container, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Label, Space, noted
from quadrants_codegen.ir.interpreter import steps
from quadrants_codegen.ir.interpreter.blocks import run_block
from quadrants_codegen.ir.interpreter.global_races import Observer, Race, observer, watched_buffers
from quadrants_codegen.ir.interpreter.lanes import FOUND_RACES, THREAD, Reason, Registers, Stop, Stretch
from quadrants_codegen.ir.interpreter.loops import ParallelLoop, allocate
from quadrants_codegen.ir.nodes import Kernel, Node, Region, accesses, axes, const, used_values, walk, writes
from quadrants_codegen.ir.ops import Effect

_FENCES = (ops.BLOCK_FENCE, ops.GRID_FENCE)


class Interpreter:
    """Holds nothing of a launch, so several threads may run it at once."""

    def __init__(self, kernel: Kernel, aliased: Container[Buffer] = (), unwatched: Collection[Buffer] = ()) -> None:
        """`aliased` has the buffers that share written memory with another, and `unwatched` those that may race."""
        self.kernel = kernel
        self.program = _Translator(kernel.body, aliased, unwatched)

    def run(
        self, scalars: Sequence[int], arrays: Sequence[NDArray[Any]], seed: int = 0, races: list[Race] | None = None
    ) -> list[Any]:
        """Takes each scalar's bits and an array for each buffer. Returns the results, or raises `Fault`.

        A race on shared memory is a fault. Other races are added to `races`.
        """
        program, given = self.program, dict(zip(self.kernel.buffers, arrays))
        memory = {cell: allocate(cell) for cell in self.kernel.results} | given
        r = program.initial.copy()
        r[FOUND_RACES] = [] if races is None else races
        for number, buffer in program.arrays.items():
            r[number] = memory[buffer] if buffer in memory else allocate(buffer)
        for number, node in program.arguments.items():
            role, buffer, position = node.attr
            if buffer:
                bits = given[buffer].ctypes.data if role == "address" else given[buffer].shape[position]
            else:
                bits = seed if role == "seed" else scalars[position]
            r[number] = node.type.from_bits(bits)
        with np.errstate(all="ignore"):
            run_block(program.start, [r])
        return [memory[cell][()] for cell in self.kernel.results]


def _polling_loads(body: Region) -> set[Node]:
    """Loads that expect other threads to be writing: volatile ones, and those of a loop that only looks and fences."""
    found = {node for node in walk(body) if node.op is ops.VOLATILE_LOAD}
    for loop in (node for node in walk(body) if node.op is ops.LOOP):
        inside = loop.regions[0]
        if any(node.op in _FENCES for node in inside) and not any(map(writes, inside)):
            found.update(node for node in inside if node.op is ops.LOAD)
    return found


class _Translator:
    def __init__(self, body: Region, aliased: Container[Buffer], unwatched: Collection[Buffer]) -> None:
        self.initial: Registers = [True, 0, None, None, None, None]
        self.aliased, self.unwatched = aliased, unwatched
        self.numbers: dict[Hashable, int] = {}
        self.arguments: dict[int, Node] = {}
        self.arrays: dict[int, Buffer] = {}  # Those that the launch provides.
        self.used = used_values(body)
        self.expect_writers = _polling_loads(body)
        everywhere = accesses(body)
        self.common: set[Buffer] = set()  # Locals that a parallel loop's lanes share with what is outside it.
        for loop in (node for node in walk(body) if node.op is ops.PARALLEL):
            inside = accesses([loop])
            self.common |= {buffer for buffer, nodes in inside.items() if len(nodes) < len(everywhere[buffer])}

        self.order = itertools.count()
        self.loop: ParallelLoop | None = None
        self.notes: tuple[steps.Fields, ...] = ()  # Those that hold here, outermost first.
        self.names_iterations = False  # Whether the next note is that of a parallel loop which may race.
        self.exits: dict[ops.Op | Label, Stretch] = {}
        self.subgroup_ops = self.polls = self.writes = 0  # How many have been translated so far.
        self.start = self.current = Stretch()
        self.region(body)
        self.stop(Reason.END)

    def register(self, thing: Hashable, initial: Any = None) -> int:
        if thing not in self.numbers:
            self.numbers[thing] = len(self.initial)
            self.initial.append(initial)
        return self.numbers[thing]

    def value(self, node: Node) -> int:
        if node.op is ops.ARGUMENT:
            number = self.register((node.attr, node.type))
            self.arguments[number] = node
            return number
        return self.register(node, node.attr if node.op is ops.CONST else None)

    def jump(self, target: Stretch, going_on_at: Stretch) -> None:
        self.current.taken, self.current = target, going_on_at

    def branch(self, condition: int, otherwise: Stretch) -> None:
        self.current.condition, self.current.skipped = condition, otherwise
        self.jump(then := Stretch(), then)

    def stop(self, reason: Reason, node: Node | None = None, exchange: Any = None) -> None:
        self.current.stop = Stop(next(self.order), reason, node, exchange)
        self.jump(following := Stretch(), following)
        if reason not in (Reason.END, Reason.QUIT):
            self.cooperate()

    def cooperate(self) -> None:
        if self.loop:
            self.loop.cooperates = True

    def region(self, region: Region) -> None:
        notes = self.notes
        for node in region:
            op, operands = node.op, [self.value(arg) for arg in node.args]
            if op.effect is Effect.PURE:
                assert op.evaluate
                function = functools.partial(op.evaluate, type=node.type) if op in ops.CONVERSIONS else op.evaluate
                self.current.steps.append(steps.apply(function, self.value(node), *operands))
            elif op.effect in ops.ACCESSES:
                self.access(node, operands)
            elif op.effect is Effect.EXIT:
                self.jump(self.exits[node.attr if op is ops.LEAVE else op], Stretch())
            elif op.effect is Effect.POSITION:
                self.position(node)
            elif op.effect is Effect.SYNC:
                self.synchronise(node, operands)
            elif op is ops.CLOCK:
                self.current.steps.append(steps.apply(lambda _: np.int64(time.perf_counter_ns()), self.value(node), 0))
            elif op in (ops.PRINT, ops.FAIL):
                self.current.steps.append(steps.message(node, steps.Fields(node.attr, operands), self.whereabouts()))
            elif op is ops.NOTE:
                self.note(steps.Fields(node.attr, operands))
            else:
                _CONSTRUCTS[op](self, node, operands)
        self.notes = notes

    def note(self, note: steps.Fields) -> None:
        self.notes += (note,)
        if self.names_iterations:
            self.current.steps.append(steps.name_iteration(note))
            self.names_iterations = False

    def whereabouts(self) -> steps.Fields:
        """What a fault says about the loops around it."""
        registers = [number for note in self.notes for number in note.registers]
        return steps.Fields(noted([note.message for note in self.notes]), registers)

    def access(self, node: Node, operands: list[int]) -> None:
        buffer, emit = node.attr, self.current.steps.append
        self.writes += node.op.effect is not Effect.READ
        is_private = buffer.space is Space.LOCAL and buffer not in self.common
        if is_private and buffer.is_slot:
            held = self.register(buffer, buffer.type.numpy(0))
            if node.op is not ops.STORE:
                emit(steps.move(self.value(node), held))
            if operands:
                evaluate = node.op.evaluate
                emit(steps.apply(evaluate, held, held, *operands) if evaluate else steps.move(held, *operands))
            return
        owner = self.loop if self.loop and (is_private or buffer.space is Space.SHARED) else self
        owner.arrays[self.register(buffer)] = buffer
        observe = self.observer(node, operands)
        emit(steps.access(node, self.value(node), self.register(buffer), operands, observe, self.whereabouts()))
        self.polls += node.op is ops.VOLATILE_LOAD or (node.op.effect is Effect.UPDATE and node in self.used)
        if buffer.space is Space.SHARED:
            self.cooperate()

    def observer(self, node: Node, operands: list[int]) -> Observer | None:
        """What looks for races on the cell of an access."""
        buffer = node.attr
        if buffer.space is Space.SHARED:
            return None if node in self.expect_writers else steps.observe_shared(node)
        if not (self.loop and buffer in self.loop.watched and node.op in (ops.LOAD, ops.STORE)):
            return None
        value = operands[-1] if node.op is ops.STORE else None
        return observer(node, self.register(buffer), value, buffer in self.aliased)

    def position(self, node: Node) -> None:
        if node.op is ops.LANE:
            self.current.steps.append(steps.apply(steps.lane_number, self.value(node), THREAD))
            self.cooperate()
        elif self.loop:
            self.numbers[node] = self.loop.indices[node.attr] if node.op is ops.INDEX else self.loop.iteration
        else:
            self.register(node, node.type.numpy(0))

    def synchronise(self, node: Node, operands: list[int]) -> None:
        if node.op in _FENCES:
            self.current.steps.append(steps.grid_fence if node.op is ops.GRID_FENCE else steps.fence)
            self.polls += 1
            self.cooperate()
        elif node.op is ops.BLOCK_BARRIER:
            self.stop(Reason.BARRIER, node)
        else:
            self.stop(Reason.SUBGROUP, node, steps.exchange(node, self.value(node), operands))
            self.subgroup_ops += 1

    def conditional(self, node: Node, operands: list[int]) -> None:
        otherwise, end = Stretch(), Stretch()
        self.branch(operands[0], otherwise)
        self.region(node.regions[0])
        self.jump(end, otherwise)
        self.region(node.regions[1])
        self.jump(end, end)

    def labelled(self, node: Node, operands: list[int]) -> None:
        end = self.exits[node.attr] = Stretch()
        self.region(node.regions[0])
        self.jump(end, end)

    def repetition(self, node: Node, operands: list[int]) -> None:
        head, again, end, index = Stretch(), Stretch(), Stretch(), self.value(node)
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
        if self.subgroup_ops > subgroup_ops:  # Lest a lane in the next round meet one that is still in this.
            self.stop(Reason.SUBGROUP)
        elif self.polls > polls or (node.op is ops.LOOP and self.writes == written):  # Only another lane can end it.
            self.stop(Reason.SPIN)
        self.jump(head, end)

    def parallel(self, node: Node, operands: list[int]) -> None:
        bounds = [(self.value(begin), self.value(end)) for begin, end in axes(node)]
        indices = [self.register((node, axis)) for axis in range(len(bounds))]
        loop = self.loop = ParallelLoop(node.attr.block_dim, bounds, indices, self.register(node))
        loop.watched = watched_buffers(node, self.common, self.aliased, self.expect_writers).difference(self.unwatched)
        self.names_iterations = bool(loop.watched)
        serial, self.current, early_end = self.current, loop.start, Stretch()
        self.body(node, {ops.CONTINUE: early_end})
        self.stop(Reason.END)
        self.current = early_end
        self.stop(Reason.QUIT)
        self.current, self.loop, self.names_iterations = serial, None, False
        serial.steps.append(loop)

    def body(self, loop: Node, exits: dict[ops.Op | Label, Stretch]) -> None:
        outer = {exit: self.exits[exit] for exit in exits if exit in self.exits}
        self.exits |= exits
        self.region(loop.regions[0])
        self.exits |= outer


_CONSTRUCTS = {
    ops.IF: _Translator.conditional,
    ops.LABELLED: _Translator.labelled,
    ops.LOOP: _Translator.repetition,
    ops.FOR: _Translator.repetition,
    ops.PARALLEL: _Translator.parallel,
}
