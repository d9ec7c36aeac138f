"""Blocks on the CPU against the interpreter, on random programs in which lanes part and meet in every way."""

import random

import numpy as np
import pytest

from quadrants._config import HOST, Config
from quadrants._devices import cpu
from quadrants._devices.python import PythonDevice
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Label, ParallelOptions, Space
from quadrants_codegen.ir.nodes import const
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, u64
from tests.vulkan.kernels import Sketch


class RandomProgram(Sketch):
    """Block barriers stand only under conditions that the whole block agrees on, unknown to the compiler."""

    def __init__(self, seed, waits):
        super().__init__()
        self.rng = rng = random.Random(seed)
        self.block_dim, rows, columns = rng.choice([(32, 1, 64), (64, 3, 50), (40, 1, 100), (48, 6, 16), (7, 1, 20)])
        self.tile = Buffer("tile", i32, Space.SHARED, (self.block_dim,))
        self.table = Buffer("table", i32, Space.LOCAL, (2,))
        self.out = np.zeros((rows, columns), np.int32)
        self.limit = Term(self, self.scalar(i32, 3))
        bounds = tuple(const(i32, n) for n in (2, 2 + rows, 0, columns))
        with self.nested(ops.PARALLEL, bounds, ParallelOptions(self.block_dim)):
            row, column = (Term(self, self.emit(ops.INDEX, i32, attr=axis)) for axis in (0, 1))
            number = (row - 2) * columns + column
            self.thread = number.apply(ops.FLOOR_MOD, number, self.block_dim)
            self.group = number.apply(ops.FLOOR_DIV, number, self.block_dim)
            self.total = self.variable("total", number.node)
            self.cell = [(row - 2).node, column.node]
            self.result = self.array(self.out)
            for cell in range(2):
                self.store(self.table, number.node, [const(i32, cell)])
            self.store(self.tile, 0, [self.thread.node])
            self.emit(ops.BLOCK_BARRIER)
            if waits:
                self.wait_for_the_last_lane(min(self.block_dim, rows * columns % self.block_dim or self.block_dim) - 1)
            self.statements(3, True, [(ops.CONTINUE, None, True)], [self.limit])

    def wait_for_the_last_lane(self, last):
        with self.when(self.thread.eq(last).node):
            self.access(ops.ATOMIC_ADD, self.tile, [const(i32, 0)], 1)
        with self.loop():
            self.exit_if(self(ops.NE, self.access(ops.VOLATILE_LOAD, self.tile, [const(i32, 0)]), 0))
        self.emit(ops.BLOCK_BARRIER)

    def mix(self, value):
        self.store(self.total, (Term(self, self.load(self.total)) * 31 + value).node)
        self.store(self.result, self.load(self.total), self.cell)

    def number(self, agreed, common):
        """From 0 to 3."""
        sources = [*common, *common, self.group]
        if not agreed:
            sources = [self.thread, self.thread >> 3, Term(self, self.load(self.total)) >> 2]
        return self.rng.choice(sources) + self.rng.randrange(4) & 3

    def statements(self, depth, whole, exits, common):
        """`whole` says that all lanes are here; an exit's flag says that only all of them may take it."""
        for _ in range(self.rng.randint(2, 3)):
            kinds = [self.exchange, self.vote, self.look_up, self.jump] + [self.rotate] * 2 * whole
            kinds += [self.branch, self.count_up, self.halve, self.call] * 2 * bool(depth)
            self.rng.choice(kinds)(depth - 1, whole, exits, common)

    def exchange(self, *_):
        lane, value = Term(self, self.emit(ops.LANE, i32)), self.load(self.total)
        present = Term(self, self.emit(ops.BALLOT, u64, (lane.eq(lane).node,)))
        partner = lane ^ self.rng.choice([1, 4, 19])
        theirs = Term(self, self.emit(ops.SHUFFLE, i32, (partner.node, value)))
        self.mix((present >> partner.cast(u64) & 1).eq(1).select(theirs, 5))

    def vote(self, *_):
        self.mix(Term(self, self.emit(ops.BALLOT, u64, ((self.number(False, []) < 2).node,))).cast(i32))

    def look_up(self, *_):
        self.store(self.table, self.load(self.total), [(self.number(False, []) & 1).node])
        self.mix(Term(self, self.load(self.table, [(self.number(False, []) & 1).node])))

    def rotate(self, *_):
        self.store(self.tile, self.load(self.total), [self.thread.node])
        self.emit(ops.BLOCK_BARRIER)
        self.mix(Term(self, self.load(self.tile, [(self.thread >> 1).node])))
        self.emit(ops.BLOCK_BARRIER)

    def jump(self, depth, whole, exits, common):
        op, label, needs_all = self.rng.choice(exits)
        quits = op is ops.CONTINUE and len(exits) == 1
        if whole or not needs_all or quits:
            self.exit_if(self.number(needs_all and not quits, common).eq(0).node, op, label)

    def branch(self, depth, whole, exits, common):
        agreed = self.rng.random() < 0.5
        with self.when((self.number(agreed, common) < 2).node) as branch:
            self.statements(depth, whole and agreed, exits, common)
        if self.rng.random() < 0.5:
            with self.otherwise(branch):
                self.statements(depth, whole and agreed, exits, common)

    def loop_exits(self, exits, whole):
        return [exit for exit in exits if exit[0] is ops.LEAVE] + [
            (op, None, whole) for op in (ops.BREAK, ops.CONTINUE)
        ]

    def count_up(self, depth, whole, exits, common):
        agreed = self.rng.random() < 0.7
        with self.count(const(i32, 0), self.number(agreed, common).node) as index:
            whole &= agreed and self.rng.random() < 0.7
            self.mix(Term(self, index))
            self.statements(depth, whole, self.loop_exits(exits, whole), [*common, Term(self, index)])

    def halve(self, depth, whole, exits, common):
        step = self.variable("step", self.limit.node)
        with self.loop():
            now = Term(self, self.load(step))
            self.exit_if(now.eq(0).node)
            self.store(step, (now >> 1).node)
            whole &= self.rng.random() < 0.7
            self.statements(depth, whole, self.loop_exits(exits, whole), [*common, now])
        self.mix(Term(self, self.load(step)))

    def call(self, depth, whole, exits, common):
        whole &= self.rng.random() < 0.5
        with self.labelled(label := Label()):
            outer = [exit for exit in exits if exit[0] is ops.LEAVE]
            self.statements(depth, whole, [*outer, (ops.LEAVE, label, whole)], common)


@pytest.mark.parametrize("waits", [False, True], ids=["stretches", "turns"])
@pytest.mark.parametrize("seed", [1, 2, 3, 5])
def test_random_programs(seed, waits):
    program = RandomProgram(seed, waits)
    program.run(PythonDevice())
    expected = program.out.copy()
    program.out[:] = 0
    program.run(cpu.open_device(Config(HOST)))
    np.testing.assert_array_equal(program.out, expected)
