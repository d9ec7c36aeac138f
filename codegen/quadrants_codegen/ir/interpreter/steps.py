"""Makes the interpreter's *steps*: closures that each do the work of one node on a thread's registers.

The integers that these functions take, such as `result` and `operands`, are the numbers of registers.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Message, Space
from quadrants_codegen.ir.interpreter.global_races import Observer
from quadrants_codegen.ir.interpreter.shared_races import CellIndex
from quadrants_codegen.ir.interpreter.threads import (
    ITERATION,
    SHARED_DETECTOR,
    SUBGROUP_SIZE,
    THREAD,
    Fault,
    Registers,
    Step,
)
from quadrants_codegen.ir.nodes import Node

# This lock makes atomics atomic when launches from several Python threads share an array. A plain store takes it too,
# since an atomic could otherwise overwrite the store with a value computed from the old one. The lock is reentrant
# because a signal handler may launch a kernel in a thread that holds it.
_writing = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_writing.acquire, after_in_parent=_writing.release, after_in_child=_writing.release)


class Fields(NamedTuple):
    """A message, with the register that holds each of its fields."""

    message: Message
    registers: Sequence[int]

    def render(self, r: Registers) -> str:
        return self.message.render_values([r[number] for number in self.registers])


def apply(function: Callable[..., Any], result: int, *operands: int) -> Step:
    """Returns a step that calls `function` on the operands, and puts its value in `result`."""
    first, last = operands[0], operands[-1]

    def unary(r: Registers) -> None:
        r[result] = function(r[first])

    def binary(r: Registers) -> None:
        r[result] = function(r[first], r[last])

    def general(r: Registers) -> None:
        r[result] = function(*[r[operand] for operand in operands])

    return {1: unary, 2: binary}.get(len(operands), general)


def move(result: int, source: int) -> Step:
    def step(r: Registers) -> None:
        r[result] = r[source]

    return step


def access(
    node: Node, result: int, array: int, operands: Sequence[int], observe: Observer | None, notes: Fields
) -> Step:
    """Returns the step for a load, a store or an atomic on the array in the register `array`.

    `observe` is called with the cell before it is accessed. `notes` are added to the error for an index out of bounds.
    """
    rank = len(node.indices)
    locate = _locator(node, array, operands[:rank], observe, notes)
    values = operands[rank:]
    evaluate = node.op.evaluate

    def load(r: Registers) -> None:
        r[result] = r[array][locate(r)]

    def store(r: Registers) -> None:
        r[array][locate(r)] = r[values[0]]

    def update(r: Registers) -> None:
        assert evaluate
        cell = locate(r)
        old = r[result] = r[array][cell]
        r[array][cell] = evaluate(old, *[r[value] for value in values])

    if not values:
        return load
    write = update if evaluate else store

    def write_exclusively(r: Registers) -> None:
        with _writing:
            write(r)

    return write_exclusively if node.attr.space is Space.GLOBAL else write


def _locator(
    node: Node, array: int, indices: Sequence[int], observe: Observer | None, notes: Fields
) -> Callable[[Registers], CellIndex]:
    """Returns a function that reads an access's indices, checks their bounds, calls `observe`, and returns them."""

    def locate(r: Registers) -> CellIndex:
        cell = tuple([int(r[index]) for index in indices])
        shape = r[array].shape
        for index, extent in zip(cell, shape):
            if not 0 <= index < extent:
                cause = f"index {list(cell)} is out of bounds for `{node.attr.name}`, whose shape is {shape}."
                raise Fault(cause + notes.render(r), node.position)
        if observe:
            observe(r, cell)
        return cell

    def locate_quickly(r: Registers) -> CellIndex:
        index = int(r[indices[0]])
        if not 0 <= index < len(r[array]):
            return locate(r)  # This raises the error.
        if observe:
            observe(r, (index,))
        return (index,)

    return locate_quickly if len(indices) == 1 else locate


def observe_shared(node: Node) -> Observer:
    """Returns the callback that reports an access of shared memory to the block's race detector."""
    return lambda r, cell: r[SHARED_DETECTOR].note(node, cell, r[THREAD])


def message(node: Node, fields: Fields, notes: Fields) -> Step:
    """Returns the step for a `print` or a `fail`."""

    def step(r: Registers) -> None:
        if node.op is ops.FAIL:
            raise Fault(fields.render(r) + notes.render(r), node.attr.position)
        sys.stdout.write(fields.render(r))

    return step


def name_iteration(note: Fields) -> Step:
    """Returns a step that records the loop's variables, by which the report of a race names the iteration."""

    def step(r: Registers) -> None:
        r[ITERATION].note = note.message
        r[ITERATION].fields = [r[number] for number in note.registers]

    return step


def lane_number(thread: int) -> np.int32:
    return np.int32(thread % SUBGROUP_SIZE)


def fence(r: Registers) -> None:
    """Tells the race detector of a fence. Threads run one at a time, so a fence has nothing else to do."""
    r[SHARED_DETECTOR].fences[r[THREAD]] += 1


def grid_fence(r: Registers) -> None:
    fence(r)
    r[SHARED_DETECTOR].grid_fences += 1


def exchange(node: Node, result: int, operands: Sequence[int]) -> Callable[[dict[int, Registers]], None]:
    """Returns the function that does a subgroup op, given the registers of the threads that reach it together."""

    def shuffle(lanes: dict[int, Registers]) -> None:
        source, value = operands
        for r in lanes.values():  # The value from an absent lane is unspecified, so the thread keeps its own.
            r[result] = lanes.get(int(r[source]) % SUBGROUP_SIZE, r)[value]

    def ballot(lanes: dict[int, Registers]) -> None:
        share(lanes, np.uint64(sum(1 << number for number, r in lanes.items() if r[operands[0]])))

    def reduce(lanes: dict[int, Registers]) -> None:
        share(lanes, functools.reduce(node.attr.evaluate, [r[operands[0]] for r in lanes.values()]))

    def barrier(lanes: dict[int, Registers]) -> None:
        for r in lanes.values():
            r[SHARED_DETECTOR].subgroup_barriers[r[THREAD]] += 1

    def share(lanes: dict[int, Registers], value: Any) -> None:
        for r in lanes.values():
            r[result] = value

    return {ops.SHUFFLE: shuffle, ops.BALLOT: ballot, ops.LANE_REDUCE: reduce, ops.SUBGROUP_BARRIER: barrier}[node.op]
