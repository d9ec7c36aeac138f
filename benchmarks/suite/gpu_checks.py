"""Checks of a GPU that need no test runner: the support matrix, and fences and atomics under contention.

Each check is a function of the number of threads, which says whether the result is the one that NumPy gives.
"""

import functools

import numpy as np

import quadrants as qd

Array = qd.types.ndarray()
INTEGERS = ("i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64")
FLOATS = ("f16", "f32", "f64")
BLOCK = 128

_COMBINING = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
_BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_MATHS = {name: getattr(np, name) for name in ("sqrt", "exp", "log", "sin", "cos", "tan", "tanh", "floor", "ceil")}
_MATHS |= {"asin": np.arcsin, "acos": np.arccos, "rsqrt": lambda x: x**-0.5, "round": np.round, "abs": np.abs}
_MATHS |= {"atan2": lambda x: np.arctan2(x, x[::-1]), "pow": lambda x: x ** x[::-1]}
_BIT_COUNTS = {"popcnt": int.bit_count, "clz": int.bit_length}


def _dtype(type):
    return np.dtype(f"{type[0]}{int(type[1:]) // 8}")


@qd.kernel
def _update(op: qd.Template, type: qd.Template, is_shared: qd.Template, values: Array, cells: Array, old: Array):
    """Each block has four cells. The old values are kept, so that the compiler must keep each atomic."""
    qd.loop_config(block_dim=BLOCK)
    for i in values:
        if qd.static(is_shared):
            own = qd.simt.block.SharedArray((4,), type)
            if i % BLOCK < 4:
                own[i % 4] = cells[i // BLOCK, i % 4]
            qd.simt.block.sync()
            old[i] = op(own[i % 4], values[i])
            qd.simt.block.sync()
            if i % BLOCK < 4:
                cells[i // BLOCK, i % 4] = own[i % 4]
        else:
            old[i] = op(cells[i // BLOCK, i % 4], values[i])


@qd.func
def _replace_three(cell: qd.template(), value):
    return qd.atomic_cas(cell, 3, value)


def atomic(name, type, is_shared, threads):
    rng, dtype = np.random.default_rng(0), _dtype(type)
    values = (rng.choice([1, -1], threads) if name == "mul" else rng.integers(4, 60, threads)).astype(dtype)
    cells, old = np.full((threads // BLOCK, 4), 3, dtype), np.zeros_like(values)
    op = _replace_three if name == "cas" else getattr(qd, f"atomic_{name}")
    _update(op, getattr(qd, type), is_shared, values, cells, old)
    values, old = (array.reshape(len(cells), -1, 4) for array in (values, old))
    if name == "cas":  # One thread of each cell wins.
        return ((old == 3).sum(1) == 1).all() and (np.where(old == 3, values, 0).sum(1) == cells).all()
    if name == "exchange":  # No value is lost or repeated.
        before, after = np.hstack([values, np.full_like(values[:, :1], 3)]), np.hstack([old, cells[:, None]])
        return (np.sort(before, 1) == np.sort(after, 1)).all()
    return (cells == (_COMBINING | _BITWISE)[name].reduce(values, 1, dtype, initial=3)).all()


@qd.kernel
def _apply(function: qd.Template, is_binary: qd.Template, x: Array, out: Array):
    for i in x:
        if qd.static(is_binary):
            out[i] = function(x[i], x[x.shape[0] - 1 - i])
        else:
            out[i] = function(x[i])


def maths(name, type, threads):
    x = np.linspace(0.05, 0.95, threads).astype(_dtype(type))
    x = x[x != 0.5]  # NumPy rounds a half to even.
    _apply(getattr(qd, name), name in ("atan2", "pow"), x, out := np.zeros_like(x))
    return np.allclose(out, _MATHS[name](x.astype(np.float64)), rtol=8 * np.finfo(x.dtype).eps, atol=0)


def bit_count(name, type, threads):
    dtype, rng = _dtype(type), np.random.default_rng(0)
    bits = np.frombuffer(rng.bytes(1024 * dtype.itemsize), f"u{dtype.itemsize}")
    bits = bits >> rng.integers(0, 8 * dtype.itemsize, 1024).astype(bits.dtype)
    _apply(getattr(qd.math, name), False, bits.view(dtype), out := np.zeros(1024, np.int32))
    counts = np.array([_BIT_COUNTS[name](value) for value in bits.tolist()])
    return (out == (8 * dtype.itemsize - counts if name == "clz" else counts)).all()


def matrix(types):
    """For each row of the support matrix, its check for each of these types that it has."""
    integers, floats = ([type for type in kind if type in types] for kind in (INTEGERS, FLOATS))
    for name in (*_COMBINING, *_BITWISE, "exchange", "cas"):
        for space in ("global", "shared"):
            chosen = integers if name in _BITWISE else integers + floats
            yield f"atomic_{name}, {space}", {t: functools.partial(atomic, name, t, space == "shared") for t in chosen}
    for names, check, chosen in ((_BIT_COUNTS, bit_count, integers), (_MATHS, maths, floats)):
        for name in names:
            yield name, {type: functools.partial(check, name, type) for type in chosen}


@qd.kernel
def _take_tickets(counter: Array, tickets: Array):
    for i in tickets:
        tickets[i] = qd.atomic_add(counter[0], 1)


def tickets(threads):
    _take_tickets(np.zeros(1, np.int32), taken := np.zeros(threads, np.int32))
    return (np.sort(taken) == np.arange(threads)).all()


@qd.kernel
def _publish(data: Array, flags: Array, seen: Array):
    """A thread never waits: it looks once at a thread of another block, which may or may not have published."""
    for i in data:
        data[i] = i + 1
        qd.simt.grid.mem_fence()
        qd.atomic_exchange(flags[i], 1)
        other = (i + data.shape[0] - BLOCK) % data.shape[0]
        seen[other] = -1
        if qd.volatile_load(flags[other]) == 1:
            qd.simt.grid.mem_fence()
            seen[other] = data[other]


def message_passing(threads):
    data, flags, seen = (np.zeros(threads, np.int32) for _ in range(3))
    _publish(data, flags, seen)
    return (seen != -1).any() and ((seen == -1) | (seen == np.arange(1, threads + 1))).all()


@qd.kernel
def _count_under_lock(lock: Array, count: Array, threads: int):
    for i in range(threads):
        is_done = i % BLOCK != 0
        while not is_done:
            if qd.atomic_cas(lock[0], 0, 1) == 0:
                qd.simt.grid.mem_fence()
                count[0] = count[0] + 1
                qd.simt.grid.mem_fence()
                qd.atomic_exchange(lock[0], 0)
                is_done = True


def spin_lock(threads):
    _count_under_lock(np.zeros(1, np.int32), count := np.zeros(1, np.int32), threads)
    return count[0] == threads // BLOCK


@qd.kernel
def _rotate(x: Array):
    qd.loop_config(block_dim=BLOCK)
    for i in x:
        own = qd.simt.block.SharedArray((BLOCK,), qd.i32)
        value = x[i]
        for _ in range(5):
            own[i % BLOCK] = value
            qd.simt.block.sync()
            value = own[(i + 33) % BLOCK]
            qd.simt.block.sync()
        x[i] = qd.simt.subgroup.shuffle(value, qd.u32((i + 1) % 32))


def barriers_and_shuffles(threads):
    _rotate(x := np.arange(threads, dtype=np.int32))
    rotated = np.roll(np.arange(threads).reshape(-1, BLOCK), -5 * 33, 1)
    return (x == np.roll(rotated.reshape(-1, 32), -1, 1).ravel()).all()


@qd.kernel
def _count(cells: Array):
    for i in cells:
        cells[i] += 1


def updates_from_streams(threads):
    """Each launch is too small to fill the GPU, so the streams overlap."""
    cells, streams = qd.ndarray(qd.i32, BLOCK), [qd.create_stream() for _ in range(4)]
    for stream in streams * (rounds := max(2, threads >> 10)):
        _count(cells, qd_stream=stream)
    return (cells.to_numpy() == rounds * len(streams)).all()


CONTENTION = {
    "Every thread takes a ticket from one counter": tickets,
    "Data that is published before a fence is seen after one": message_passing,
    "A spin lock protects a plain counter": spin_lock,
    "Values pass through shared memory, barriers and a shuffle": barriers_and_shuffles,
    "Launches on four streams update the same cells": updates_from_streams,
}
