"""Barriers and shuffles in random nests of branches, loops and jumps, against lanes that are Python generators.

A condition around a barrier is the same in a whole block, but only the data says so. Pairs of lanes may end early.
"""

import itertools
import random

import numpy as np
import pytest

from quadrants import _session
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Label, Space
from quadrants_codegen.ir.nodes import const
from quadrants_codegen.ir.types import i32, u32
from tests.vulkan.kernels import Sketch

ITERATIONS, COLUMNS = 150, 16


def statements(rng, depth, exits, by):
    """(kind, who shares its entry of the table, the entry's column, regions). Only a block can share a barrier."""
    kinds = (
        ["step", "shuffle"] + ["swap", "swap"] * (by == "block") + ["if", "if", "for", "while", "func"] * bool(depth)
    )
    made = []
    for kind in rng.choices(kinds, k=rng.randint(1, 3)):
        inner, regions = rng.choice([by, by, "pair"]), []
        if kind == "if":
            regions = [statements(rng, depth - 1, exits * (inner == by), inner) for _ in range(2)]
            if rng.random() < 0.6:
                exit = rng.choice(exits) if exits and inner == by else "end"
                rng.choice(regions).append((exit, inner, 0, []))
        elif kind in ("for", "while"):
            kept = ["return"] * ("return" in exits and inner == by)
            regions = [statements(rng, depth - 1, ["break", "continue", *kept], inner)]
        elif kind == "func":
            regions = [statements(rng, depth - 1, ["return"], inner)]
        made.append((kind, inner, rng.randrange(COLUMNS), regions))
    return made


def build(program, table, block_dim):
    k, tile, end = Sketch(), Buffer("tile", u32, Space.SHARED, (block_dim,)), Label()
    entries = k.array(table)

    def mix(other):
        k.store(value, k(ops.ADD, k(ops.MUL, k.load(value), 31), other))

    def emit(region, func):
        for kind, by, column, regions in region:
            row = k(ops.FLOOR_DIV, i, block_dim if by == "block" else 2)
            entry = k.load(entries, [row, const(i32, column)])
            if kind == "step":
                mix(const(u32, column))
            elif kind == "shuffle":
                mix(k.emit(ops.SHUFFLE, u32, (k(ops.XOR, k.emit(ops.LANE, i32), 1), k.load(value))))
            elif kind == "swap":
                k.store(tile, k.load(value), [thread])
                k.emit(ops.BLOCK_BARRIER)
                mix(k.load(tile, [k(ops.FLOOR_MOD, k(ops.ADD, thread, column), live)]))
                k.emit(ops.BLOCK_BARRIER)
            elif kind == "if":
                with k.when(k(ops.LT, entry, 2)) as branch:
                    emit(regions[0], func)
                with k.otherwise(branch):
                    emit(regions[1], func)
            elif kind == "for":
                with k.count(const(i32, 0), entry if column % 3 else const(i32, 2)) as trip:
                    mix(k.cast(trip, u32))
                    emit(regions[0], func)
            elif kind == "while":
                trips = k.variable("trips", const(i32, 0))
                with k.loop():
                    k.exit_if(k(ops.LE, entry if column % 3 else const(i32, 2), k.load(trips)))
                    mix(k.cast(k.access(ops.ATOMIC_ADD, trips, (), 1), u32))
                    emit(regions[0], func)
            elif kind == "func":
                with k.labelled(label := Label()):
                    emit(regions[0], label)
            elif kind in ("end", "return"):
                k.emit(ops.LEAVE, attr=end if kind == "end" else func)
            else:
                k.emit(ops.BREAK if kind == "break" else ops.CONTINUE)

    with k.parallel(ITERATIONS, block_dim) as i:
        thread, value = k(ops.FLOOR_MOD, i, block_dim), k.variable("value", k.cast(i, u32))
        live = k(ops.MIN, k(ops.SUB, ITERATIONS, k(ops.SUB, i, thread)), block_dim)
        k.store(tile, 0, [thread])
        with k.labelled(end):
            emit(program, None)
        return k, k.record(k.load(value), i, ITERATIONS)


def expected(program, table, block_dim):
    values, tiles = list(range(ITERATIONS)), [0] * ITERATIONS

    def run(region, pair):
        """The two lanes of a pair always go the same way. Yields at barriers, and returns the exit that it took."""

        def mix(*others):
            for lane, other in zip(pair, itertools.cycle(others)):
                values[lane] = (values[lane] * 31 + other) % 2**32

        first = pair[0] - pair[0] % block_dim
        for kind, by, column, regions in region:
            entry, exit = table[pair[0] // (block_dim if by == "block" else 2), column], None
            if kind == "step":
                mix(column)
            elif kind == "shuffle":
                mix(values[pair[1]], values[pair[0]])
            elif kind == "swap":
                tiles[pair[0]], tiles[pair[1]] = values[pair[0]], values[pair[1]]
                yield
                mix(*(tiles[first + (lane - first + column) % min(block_dim, ITERATIONS - first)] for lane in pair))
                yield
            elif kind == "if":
                exit = yield from run(regions[int(entry >= 2)], pair)
            elif kind == "func":
                exit = "end" if (yield from run(regions[0], pair)) == "end" else None
            elif regions:
                for trip in range(entry if column % 3 else 2):
                    mix(trip)
                    if (taken := (yield from run(regions[0], pair))) not in (None, "continue"):
                        exit = None if taken == "break" else taken
                        break
            else:
                exit = kind
            if exit:
                return exit

    for _ in itertools.zip_longest(*(run(program, (lane, lane + 1)) for lane in range(0, ITERATIONS, 2))):
        pass
    return values


@pytest.mark.backends("vulkan", "cuda")
@pytest.mark.parametrize("seed", range(6))
def test_lanes_meet_at_every_barrier(backend, seed, monkeypatch):
    rng, block_dim, device = random.Random(seed), (64, 40, 6)[seed % 3], _session.current().device
    monkeypatch.setattr(device, "max_blocks", 2)
    program = [*statements(rng, 3, [], "block"), ("swap", "block", 3, [])]
    table = np.random.default_rng(seed).integers(0, 4, (ITERATIONS, COLUMNS), np.int32)
    k, values = build(program, table, block_dim)
    k.run(device)
    assert values.tolist() == expected(program, table, block_dim)
