"""Subgroups, barriers and fences, at every width that lavapipe can take."""

import os
import subprocess
import sys

import numpy as np
import pytest

from quadrants._errors import QuadrantsAssertionError
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Label, Message, Space
from quadrants_codegen.ir.nodes import const
from quadrants_codegen.ir.types import NUMBERS, f32, i32, i64
from quadrants_codegen.spirv.encoder import encode, has_capability
from quadrants_codegen.spirv.target import SpirvTarget
from tests.vulkan.kernels import Sketch, without


def test_the_width_is_the_one_that_was_asked_for(device):
    k = Sketch()
    with k.parallel(256, block_dim=128) as i:
        lanes = k.record(k.emit(ops.LANE, i32), i, 256)
    k.run(device)
    assert lanes.tolist() == [i % device.target.subgroup_size for i in range(256)]
    if bits := os.environ.get("LP_NATIVE_VECTOR_WIDTH"):
        assert device.target.subgroup_size == int(bits) // 32


def test_a_subgroup_barrier_alone_pins_the_width():
    """Left to itself, an Intel GPU runs narrower subgroups than it reports, and the barrier would hold fewer lanes."""
    k = Sketch()
    with k.parallel(64, block_dim=64):
        k.emit(ops.SUBGROUP_BARRIER)
    text = k.text(SpirvTarget())
    assert has_capability(encode(text), "GroupNonUniform") and "BuiltIn SubgroupId" in text


def test_shuffles_and_ballots(device):
    width, rng, k = device.target.subgroup_size, np.random.default_rng(0), Sketch()
    given = {type: rng.integers(0, 120, 128 * type.size, np.uint8).view(type.dtype) for type in NUMBERS}
    sources, votes = rng.integers(0, width, 128, np.int32), rng.random(128) < 0.5
    with k.parallel(128, block_dim=64) as i:
        source = k.read(sources, i)
        moved = {t: k.record(k.emit(ops.SHUFFLE, t, (source, k.read(x, i))), i, 128) for t, x in given.items()}
        k.emit(ops.SUBGROUP_BARRIER)
        with k.when(k(ops.NE, k(ops.AND, i, 3), 0)):
            ballots = k.record(k.emit(ops.BALLOT, ops.BALLOT.result, (k.read(votes, i),)), i, 128)
    k.run(device)
    for type, x in given.items():
        assert moved[type].tobytes() == x[np.arange(128) // width * width + sources].tobytes(), type
    for i in range(1, 128, 4):
        assert ballots[i] == sum(1 << lane for lane in range(width) if lane % 4 and votes[i - i % width + lane])


@pytest.mark.parametrize("block_dim", [1, 6, 37, 128])
def test_reductions_whatever_the_block(device, block_dim):
    x, k = np.random.default_rng(0).integers(-1000, 1000, 5003), Sketch()
    total, lowest = np.zeros((), np.int64), np.zeros((), np.float32)
    with k.parallel(len(x), block_dim) as i:
        value = k.cast(k.read(x, i), i64)
        k.access(ops.ATOMIC_ADD, k.array(total), [], value)
        k.access(ops.ATOMIC_MIN, k.array(lowest), [], k.cast(value, f32))
    k.run(without(device, "Float32Atomic"))
    assert (total, lowest) == (x.sum(), x.min())


@pytest.mark.parametrize("block_dim", [128, 18])
def test_a_reduction_makes_one_global_atomic_for_each_block(device, block_dim):
    """The device is given an atomic that adds 1 whatever its operand, and so counts itself."""
    counting, key = without(device), (ops.ATOMIC_ADD, i32, Space.GLOBAL)
    rule = counting.target.rules[key]
    counting.target.rules[key] = rule._replace(emit=lambda e, node, args: rule.emit(e, node, [e.constant(i32, 1)]))
    k, atomics = Sketch(), np.zeros((), np.int32)
    with k.parallel(10 * block_dim, block_dim) as i:
        k.access(ops.ATOMIC_ADD, k.array(atomics), [], k(ops.ADD, i, 1))
    k.run(counting)
    assert atomics == 10


def test_a_scan_in_blocks_that_go_round_several_times(device, monkeypatch):
    """The last block is short, and the loop's length is not known to be the same in all lanes."""
    monkeypatch.setattr(device, "max_blocks", 2)
    x, k, tile = np.arange(200, dtype=np.int32) % 11, Sketch(), Buffer("tile", i32, Space.SHARED, (32,))
    with k.parallel(len(x), block_dim=32) as i:
        thread, total, step = k(ops.AND, i, 31), k.variable("total", k.read(x, i)), k.variable("step", const(i32, 1))
        with k.loop():
            k.exit_if(k(ops.LE, 32, k.load(step)))
            k.store(tile, k.load(total), [thread])
            k.emit(ops.BLOCK_BARRIER)
            with k.when(k(ops.LE, k.load(step), thread)):
                k.store(total, k(ops.ADD, k.load(total), k.load(tile, [k(ops.SUB, thread, k.load(step))])))
            k.emit(ops.BLOCK_BARRIER)
            k.store(step, k(ops.MUL, k.load(step), 2))
        out = k.record(k.load(total), i, len(x))
    k.run(device)
    assert out.tolist() == [x[i - i % 32 : i + 1].sum() for i in range(len(x))]


def test_lanes_that_leave_or_fail_do_not_hold_up_a_barrier(device):
    k, tile = Sketch(), Buffer("tile", i32, Space.SHARED, (64,))
    with k.parallel(64, block_dim=64) as i:
        k.store(tile, i, [i])
        with k.when(k(ops.EQ, i, 41)):
            k.emit(ops.FAIL, args=(i,), attr=Message(("lane ", (i32, ""))))
        with k.labelled(end := Label()):
            k.exit_if(k(ops.LT, i, 20), ops.LEAVE, end)
            k.emit(ops.BLOCK_BARRIER)
            out = k.record(k.load(tile, [k(ops.SUB, 63, i)]), i, 64)
    with pytest.raises(QuadrantsAssertionError, match="lane 41"):
        k.run(device)
    assert out.tolist() == [0 if i < 20 or i == 41 else 63 - i for i in range(64)]


def test_barriers_under_conditions_that_only_the_data_makes_uniform(device):
    """Each block has its own number of rounds, skips the second, and swaps in even rounds but reverses in odd ones."""
    rounds, k, tile = np.array([0, 1, 3, 4, 9], np.int32), Sketch(), Buffer("tile", i32, Space.SHARED, (16,))
    with k.parallel(80, block_dim=16) as i:
        thread, value = k(ops.AND, i, 15), k.variable("value", i)

        def take_from(mask):
            k.store(tile, k.load(value), [thread])
            k.emit(ops.BLOCK_BARRIER)
            k.store(value, k(ops.ADD, k.load(tile, [k(ops.XOR, thread, mask)]), thread))
            k.emit(ops.BLOCK_BARRIER)

        with k.count(const(i32, 0), k.read(rounds, k(ops.SHR, i, 4))) as round:
            k.exit_if(k(ops.EQ, round, 1), ops.CONTINUE)
            k.exit_if(k(ops.EQ, round, 6))
            with k.when(k(ops.EQ, k(ops.AND, round, 1), 0)) as is_even:
                take_from(1)
            with k.otherwise(is_even):
                take_from(15)
        out = k.record(k.load(value), i, 80)
    k.run(device)
    expected, threads = np.arange(80).reshape(5, 16), np.arange(16)
    for block, count in zip(expected, rounds):
        for round in (round for round in range(min(count, 6)) if round != 1):
            block[:] = block[threads ^ (15 if round % 2 else 1)] + threads
    assert out.tolist() == expected.ravel().tolist()


def test_the_last_block_sums_what_the_others_published(device):
    k, published, tickets, total = Sketch(), np.zeros(50, np.int32), np.zeros((), np.int32), np.zeros((), np.int32)
    with k.parallel(50 * 16, block_dim=16) as i, k.when(k(ops.EQ, k(ops.AND, i, 15), 0)):
        k.store(parts := k.array(published), i, [k(ops.SHR, i, 4)])
        k.emit(ops.GRID_FENCE)
        with k.when(k(ops.EQ, k.access(ops.ATOMIC_ADD, k.array(tickets), [], 1), 49)):
            k.emit(ops.GRID_FENCE)
            with k.count(const(i32, 0), const(i32, 50)) as block:
                k.access(ops.ATOMIC_ADD, k.array(total), [], k.load(parts, [block]))
    k.run(device)
    assert total == sum(range(0, 800, 16))
    assert "Coherent" in k.text(device.target)  # Without which a real GPU may read from a stale cache.


@pytest.mark.parametrize("bits", [128, 512], ids=["4 lanes", "16 lanes"])
def test_at_other_widths(device, bits):
    if "llvmpipe" not in device.description:
        pytest.skip("only lavapipe's subgroup size can be chosen")
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", __file__, "-k", "not other_widths"]
    done = subprocess.run(command, env={**os.environ, "LP_NATIVE_VECTOR_WIDTH": str(bits)}, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()
