"""The interpreter on IR that is built by hand, so that nothing here depends on the frontend."""

from contextlib import contextmanager

import numpy as np
import pytest

from quadrants._devices.python import PythonDevice
from quadrants._errors import QuadrantsAssertionError
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Label, Message, ParallelOptions, Position, Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Kernel, const, extent, scalar
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import f32, i32, i64, u64
from quadrants_codegen.target import Unsupported
from tests.vulkan.kernels import launch


class Program(Builder):
    """A kernel with one parameter: `out`, an array of i64."""

    def __init__(self, rank=1):
        super().__init__()
        self.out = Buffer("out", i64, Space.GLOBAL, (None,) * rank)
        self.kernel = Kernel("test", self.region, buffers=[self.out])

    def line(self, number):
        self.position = Position("test.py", "test", number, 0, number, 0)

    @contextmanager
    def parallel(self, count, block_dim=None):
        with self.nested(ops.PARALLEL, (const(i32, 0), const(i32, count)), ParallelOptions(block_dim)):
            yield Term(self, self.emit(ops.INDEX, i32, attr=0))

    def put(self, index, value):
        self.store(self.out, self.cast(value, i64), (index.node,))

    def run(self, shape, scalars=(), seed=0):
        out = np.zeros(shape, np.int64)
        self.results = launch(self.kernel, PythonDevice(), scalars, [out], seed)
        return out


def shared(size):
    return Buffer("tile", i32, Space.SHARED, (size,))


def test_loops_exits_and_results():
    b, result = Program(), Buffer("result", f32, Space.SCRATCH)
    b.kernel.scalars, b.kernel.results = [scalar(0, i32)], [result]
    total = b.variable("total", const(i32, 0))
    with b.labelled(found := Label()), b.loop(), b.count(scalar(0, i32), const(i32, 99)) as k:
        b.exit_if(b(ops.EQ, b(ops.AND, k, 1), 0), ops.CONTINUE)
        b.exit_if(b(ops.EQ, k, 9))
        b.exit_if(b(ops.LT, 40, b.access(ops.ATOMIC_ADD, total, (), k)), ops.LEAVE, found)
    b.store(result, b.cast(b.load(total), f32))
    b.run(1, [2**32 - 3])
    sums = np.cumsum([-3, -1, 1, 3, 5, 7] * 5)
    assert b.results == [sums[np.argmax(sums > 40) + 1]]


def test_nesting_is_deeper_than_python_allows():
    b = Program()

    def nest(depth):
        with b.count(const(i32, 0), const(i32, 1)):
            nest(depth - 1) if depth else b.store(b.out, 7, (const(i32, 0),))

    nest(110)
    assert b.run(1) == [7]


def test_indices_are_row_major():
    b = Program(rank=2)
    with b.nested(ops.PARALLEL, (const(i64, 1), extent(b.out, 0), const(i32, 0), const(i32, 3)), ParallelOptions()):
        cell = b.emit(ops.INDEX, i64, attr=0), b.emit(ops.INDEX, i32, attr=1)
        b.store(b.out, b.emit(ops.ITERATION, i64), cell)
    assert b.run((3, 3)).tolist() == [[0, 0, 0], [0, 1, 2], [3, 4, 5]]


def test_lanes_share_outer_locals_and_keep_their_own():
    b = Program()
    total, own = b.variable("total", const(i32, 0)), Buffer("own", i32, Space.LOCAL, (2,))
    with b.parallel(70, 64) as i:
        b.store(own, i.node, (const(i32, 1),))
        b.access(ops.ATOMIC_ADD, total, (), 1)
        b.emit(ops.BLOCK_BARRIER)
        b.put(i, (Term(b, b.load(total)) * 100 + Term(b, b.load(own, (const(i32, 1),)))).node)
    assert b.run(70).tolist() == [(6400 if i < 64 else 7000) + i for i in range(70)]


@pytest.mark.parametrize("index", [-1, 4])
def test_index_out_of_range(index):
    b = Program()
    b.line(12)
    b.store(b.out, 1, (const(i32, index),))
    with pytest.raises(QuadrantsAssertionError, match=rf"(?s)test.py:12.*\[{index}\].*`out`.*\(4,\)"):
        b.run(4)


def test_print_and_fail(capsys):
    b = Program()
    with b.parallel(4) as i:
        with b.when(i.eq(2).node):
            b.emit(ops.FAIL, args=(i.node,), attr=Message(("bad ", (i32, ""))))
        b.emit(ops.PRINT, args=(i.node,), attr=Message(((i32, "02d"), "\n")))
    with pytest.raises(QuadrantsAssertionError, match="bad 2"):
        b.run(1)
    assert capsys.readouterr().out == "00\n01\n"


def test_random_depends_on_seed_and_iteration():
    b = Program()
    with b.parallel(50) as i:
        b.put(i, b.emit(ops.RANDOM, u64))
    assert len({*b.run(50, seed=1), *b.run(50, seed=1), *b.run(50, seed=2)}) == 100


def test_lanes_meet_again_in_each_round_of_a_loop():
    b = Program()
    with b.parallel(40, 64) as i, b.count(const(i32, 0), const(i32, 2)):
        everyone = b.emit(ops.BALLOT, u64, (i.eq(i).node,))
        with b.when((i & 1).eq(1).node):
            odd = b.emit(ops.BALLOT, u64, (i.eq(i).node,))
            b.access(ops.ATOMIC_ADD, b.out, (i.node,), b.cast(b(ops.XOR, everyone, odd), i64))
    assert b.run(40).tolist() == [0, 2 * 0x55555555] * 16 + [0, 2 * 0x55] * 4


def test_shuffle_stays_in_its_subgroup():
    b = Program()
    with b.parallel(96, 48) as i:
        b.put(i, b.emit(ops.SHUFFLE, i32, (b(ops.AND, b.emit(ops.LANE, i32), 8), i.node)))
    assert b.run(96).tolist() == [i - i % 48 % 32 + (i % 48 & 8) for i in range(96)]


@pytest.mark.parametrize("load", [ops.VOLATILE_LOAD, ops.LOAD])
def test_spinning_on_a_later_lane_makes_progress(load):
    b = Program()
    with b.parallel(40) as i:
        with b.loop():
            following = b.access(load, b.out, ((i + 1).node,))
            b.exit_if(b(ops.OR, b(ops.NE, following, 0), i.eq(39).node))
        b.put(i, b(ops.ADD, b.load(b.out, ((i + 1).node,)), 1))
    assert b.run(41).tolist() == list(range(40, -1, -1))


def test_a_barrier_that_some_pass_by():
    b = Program()
    with b.parallel(64, 64) as i, b.when((i < 32).node):
        b.line(5)
        b.emit(ops.BLOCK_BARRIER)
    with pytest.raises(QuadrantsAssertionError, match=r"(?s)test.py:5.*only 32 of the block's 64 threads"):
        b.run(1)


def test_lanes_that_have_ended_take_no_part():
    b, tile = Program(), shared(64)
    with b.parallel(64, 64) as i:
        b.store(tile, i.node, (i.node,))
        b.exit_if((i >= 10).node, ops.CONTINUE)
        b.emit(ops.BLOCK_BARRIER)
        b.put(i, b.load(tile, ((63 - i).node,)))
    assert b.run(10).tolist() == list(range(63, 53, -1))


@pytest.mark.parametrize(
    ("between", "distance", "races"),
    [
        (None, 1, True),
        (ops.BLOCK_BARRIER, 32, False),
        (ops.SUBGROUP_BARRIER, 1, False),
        (ops.SUBGROUP_BARRIER, 32, True),
    ],
)
def test_races(between, distance, races):
    b, tile = Program(), shared(64)
    with b.parallel(64, 64) as i:
        b.line(3)
        b.store(tile, i.node, (i.node,))
        if between:
            b.emit(between)
        b.line(8)
        b.put(i, b.load(tile, ((i ^ distance).node,)))
    if races:
        with pytest.raises(QuadrantsAssertionError, match="race on shared memory at `tile") as caught:
            b.run(64)
        assert "writes it at test.py:3" in str(caught.value) and "reads it at test.py:8" in str(caught.value)
    else:
        assert b.run(64).tolist() == [i ^ distance for i in range(64)]


@pytest.mark.parametrize(("block_dim", "cells", "limit"), [(2048, 1, "1024"), (32, 20000, "49,152")])
def test_limits(block_dim, cells, limit):
    b = Program()
    with b.parallel(1, block_dim) as i:
        b.store(shared(cells), 0, (i.node,))
    with pytest.raises(Unsupported, match=limit):
        b.run(1)
