"""`qd.simt.block`, and whole programs that were written for a GPU. No size is a multiple of its block."""

import numpy as np
import pytest

import quadrants as qd
from quadrants.simt import block, grid, subgroup

Array = qd.types.ndarray()
RNG = np.random.default_rng(0)


def test_indices_and_voting_barriers(backend):
    @qd.kernel
    def kernel(flags: Array, out: Array):
        qd.loop_config(block_dim=12)
        for i in range(5, flags.shape[0] + 5):
            n = block.global_thread_idx()
            out[n, 0], out[n, 1] = i, block.thread_idx()
            for _ in range(2):
                out[n, 2] += block.sync_count_nonzero(flags[n])
            out[n, 3] = block.sync_all_nonzero(flags[n])
            out[n, 4] = block.sync_any_nonzero(predicate=flags[n])

    flags, out = np.array([0] * 12 + [0, -3, 5] * 4 + [2] * 7, np.int32), np.zeros((31, 5), np.int32)
    kernel(flags, out)
    votes = [(0, 0, 0)] * 12 + [(16, 0, 1)] * 12 + [(14, 1, 1)] * 7
    assert out.tolist() == [[n + 5, n % 12, *votes[n]] for n in range(31)]


def test_shared_arrays_of_any_shape_and_element(backend):
    @qd.kernel
    def kernel(out: Array):
        flags = block.SharedArray([2, 3], qd.u1)
        qd.loop_config(block_dim=6)
        for i in range(12):
            matrices, vectors = (
                block.SharedArray((2, 3), qd.types.matrix(2, 2, qd.i16)),
                block.SharedArray(6, qd.math.vec3),
            )
            total = block.SharedArray((), qd.f64)
            qd.static_assert(matrices.shape == (2, 3))
            t = block.thread_idx()
            matrices[t // 3, t % 3] = qd.Matrix([[i, 1], [2, 3]])
            vectors[t], flags[t // 3, t % 3] = qd.Vector([i, 0.5, 0]), i % 2 == 1
            if t == 0:
                total[None] = 0
            block.sync()
            total[None] += i
            block.sync()
            u = 5 - t
            out[i] = (
                matrices[u // 3, u % 3].trace() + vectors[u].sum() + 100 * flags[u // 3, u % 3] + 1000 * total[None]
            )

    out = np.zeros(12)
    kernel(out)
    mirrored = np.arange(12).reshape(2, 6)[:, ::-1]
    assert out.tolist() == (2 * mirrored + 3.5 + 100 * (mirrored % 2) + [[15000], [51000]]).ravel().tolist()


@qd.func
def compose(f, g):
    """Of the maps `x -> a * x + b`, which do not commute."""
    return qd.Vector([g[0] * f[0], g[0] * f[1] + g[1]])


@pytest.mark.parametrize("subgroups", [1, 3])
def test_reductions_and_scans(backend, subgroups):
    size, pair = subgroups * subgroup.group_size(), qd.types.vector(2, qd.i32)
    families = ["reduce", "reduce_all", "inclusive", "exclusive"]
    names = [f"{family}_{suffix}" for suffix in ("add", "min", "max") for family in families]
    names = names if subgroups > 1 else names[:4]

    @qd.kernel
    def kernel(x: Array, out: Array, composed: qd.types.ndarray(pair)):
        qd.loop_config(block_dim=size)
        for i in x:
            for row, name in qd.static(enumerate(names)):
                out[row, i] = getattr(block, name)(x[i], block_dim=size, dtype=qd.f32)
            if qd.static(subgroups > 1):
                step = qd.Vector([1 - 2 * (i % 3 == 0), i])
                composed[0, i] = block.reduce(step, size, compose, pair)
                composed[1, i] = block.reduce_all(step, size, op=compose, dtype=pair)
                composed[2, i] = block.inclusive_scan(step, size, compose, pair)
                composed[3, i] = block.exclusive_scan(step, size, compose, identity=qd.Vector([1, 0]), dtype=pair)

    count = size + size // 2 + 1
    x = RNG.integers(-50, 50, count).astype(np.float32)
    out, composed = np.zeros((len(names), count), np.float32), np.zeros((4, count, 2), np.int32)
    kernel(x, out, composed)

    def check(rows, scan, identity):
        assert rows[0][0] == scan[-1]
        assert rows[1:] == [[scan[-1]] * len(scan), scan, [identity, *scan[:-1]]]

    for group in slice(0, size), slice(size, count):
        for rows, ufunc, identity in zip(out.reshape(-1, 4, count), (np.add, np.fmin, np.fmax), (0, np.inf, -np.inf)):
            check(rows[:, group].tolist(), ufunc.accumulate(x[group]).tolist(), identity)
        scan = [[1, 0]]
        for i in range(count)[group]:
            sign = -1 if i % 3 == 0 else 1
            scan.append([sign * scan[-1][0], sign * scan[-1][1] + i])
        if subgroups > 1:
            check(composed[:, group].tolist(), scan[1:], [1, 0])


def test_radix_rank(backend):
    @qd.kernel
    def kernel(keys: Array, out: Array):
        qd.loop_config(block_dim=64)
        for i in keys:
            bins, before = block.SharedArray((64,), qd.i32), block.SharedArray((64,), qd.i32)
            out[0, i] = block.radix_rank_match_atomic_or(keys[i], 64, 6, 27, 5, bins, before)
            out[1, i], out[2, i] = bins[i], before[i]

    keys, out = RNG.integers(0, 2**32, 64, np.uint32), np.zeros((3, 64), np.int32)
    kernel(keys, out)
    counts = np.bincount(keys >> 27, minlength=64)
    np.testing.assert_array_equal(
        out, [np.argsort(np.argsort(keys >> 27, kind="stable")), counts, counts.cumsum() - counts]
    )


def test_a_tiled_matrix_product(backend):
    tile = 8

    @qd.kernel
    def product(a: Array, b: Array, c: Array):
        across = (c.shape[1] + tile - 1) // tile
        qd.loop_config(block_dim=tile * tile)
        for i in range((c.shape[0] + tile - 1) // tile * across * tile * tile):
            left, right = block.SharedArray((tile, tile), qd.f32), block.SharedArray((tile, tile), qd.f32)
            y, x = block.thread_idx() // tile, block.thread_idx() % tile
            row, column = i // tile**2 // across * tile + y, i // tile**2 % across * tile + x
            total = 0.0
            for start in range(0, a.shape[1], tile):
                left[y, x] = a[row, start + x] if row < a.shape[0] and start + x < a.shape[1] else 0.0
                right[y, x] = b[start + y, column] if start + y < b.shape[0] and column < b.shape[1] else 0.0
                block.sync()
                for k in range(tile):
                    total += left[y, k] * right[k, x]
                block.sync()
            if row < c.shape[0] and column < c.shape[1]:
                c[row, column] = total

    a, b = (RNG.integers(-9, 9, shape).astype(np.float32) for shape in [(11, 13), (13, 9)])
    c = np.zeros((11, 9), np.float32)
    product(a, b, c)
    np.testing.assert_array_equal(c, a @ b)


def test_a_histogram_in_shared_memory(backend):
    @qd.kernel
    def histogram(samples: Array, counts: Array):
        qd.loop_config(block_dim=64)
        for i in samples:
            own, t = block.SharedArray(10, qd.i32), block.thread_idx()
            if t < 10:
                own[t] = 0
            block.sync()
            own[samples[i]] += 1
            block.sync()
            if t < 10:
                counts[t] += own[t]

    samples, counts = RNG.integers(0, 10, 300, np.int32), np.zeros(10, np.int32)
    histogram(samples, counts)
    np.testing.assert_array_equal(counts, np.bincount(samples))


def test_a_scan_with_barriers_in_a_loop_in_a_func(backend):
    @qd.func
    def scan(cells, t):
        step = 1
        while step < cells.shape[0]:
            below = cells[t - step] if t >= step else 0
            block.sync()
            cells[t] += below
            block.sync()
            step *= 2

    @qd.kernel
    def kernel(x: Array):
        qd.loop_config(block_dim=48)
        for i in range(3 * 48):
            if i >= x.shape[0]:
                continue
            cells = block.SharedArray(48, qd.i32)
            cells[i % 48] = x[i]
            block.sync()
            scan(cells, i % 48)
            x[i] = cells[i % 48]

    x = RNG.integers(-9, 9, 110, np.int32)
    expected = np.concatenate([part.cumsum() for part in np.split(x, [48, 96])])
    kernel(x)
    np.testing.assert_array_equal(x, expected)


def test_the_last_block_sums_what_the_others_published(backend):
    @qd.kernel
    def total(x: Array, parts: Array, tickets: Array, out: Array):
        qd.loop_config(block_dim=64)
        for i in range(parts.shape[0] * 64):
            is_last, t = block.SharedArray(1, qd.i32), block.thread_idx()
            part = block.reduce_add(x[i] if i < x.shape[0] else 0, 64, qd.i32)
            if t == 0:
                parts[i // 64] = part
                grid.mem_fence()
                is_last[0] = qd.atomic_add(tickets[0], 1) == parts.shape[0] - 1
            block.sync()
            if is_last[0]:
                grid.mem_fence()
                everything = block.reduce_add(parts[t] if t < parts.shape[0] else 0, 64, qd.i32)
                if t == 0:
                    out[0] = everything

    x, out = RNG.integers(0, 1000, 410, np.int32), np.zeros(1, np.int32)
    total(x, np.zeros(7, np.int32), np.zeros(1, np.int32), out)
    assert out[0] == x.sum()


@pytest.mark.backends("cpu", "python")
def test_waiting_for_a_later_thread_of_the_block_and_for_an_earlier_block(backend):
    lanes = subgroup.group_size()  # A block is two subgroups, of which the first waits.

    @qd.kernel
    def chain(x: Array, sums: Array):
        qd.loop_config(block_dim=2 * lanes)
        for i in x:
            ready, before, number = block.SharedArray(1, qd.i32), block.SharedArray(1, qd.i32), i // (2 * lanes)
            if block.thread_idx() == 0:
                ready[0] = 0
            block.sync()
            if block.thread_idx() < lanes:
                while qd.volatile_load(ready[0]) == 0:
                    pass
                x[i] = before[0]
            else:
                own = subgroup.reduce_add(x[i])
                if subgroup.elect():
                    while qd.volatile_load(sums[number]) < 0:
                        pass
                    before[0] = sums[number]
                    qd.atomic_exchange(sums[number + 1], before[0] + own)
                    block.mem_fence()
                    ready[0] = 1

    blocks = 3000 if backend == "cpu" else 4
    x, sums = RNG.integers(0, 9, (blocks, 2 * lanes), np.int32), np.array([0] + [-1] * blocks, np.int32)
    expected = np.append(0, x[:, lanes:].sum(axis=1).cumsum())
    chain(x.reshape(-1), sums)
    np.testing.assert_array_equal(sums, expected)
    np.testing.assert_array_equal(x[:, :lanes].T, np.tile(expected[:-1], (lanes, 1)))


@pytest.mark.backends("cpu", "python")
def test_polling_with_a_fence_in_place_of_a_volatile_load(backend):
    @qd.kernel
    def kernel(out: Array):
        qd.loop_config(block_dim=64)
        for i in out:
            cells = block.SharedArray(2, qd.i32)
            if i == 0:
                cells[0] = 0
            block.sync()
            if i == 40:
                cells[1] = 42
                block.mem_fence()
                cells[0] = 1
            while cells[0] == 0:
                block.mem_fence()
            out[i] = cells[1]

    out = np.zeros(64, np.int32)
    kernel(out)
    assert out.tolist() == [42] * 64


@pytest.mark.backends("cpu")
def test_random_numbers_and_outer_variables_cross_barriers(backend):
    @qd.kernel
    def kernel(out: Array, synchronises: qd.template()) -> qd.i64:
        total = qd.i64(0)
        qd.loop_config(block_dim=96)
        for i, j in out:
            first = qd.random(qd.u8)
            if qd.static(synchronises):
                block.sync()
            out[i, j] = first ^ qd.random(qd.u8)
            total += out[i, j]
        return total

    outs = np.zeros((2, 301, 77), np.uint8)
    for out, synchronises in zip(outs, (False, True)):
        qd.init(arch=qd.cpu, random_seed=3)
        assert kernel(out, synchronises) == out.sum() > 0
    np.testing.assert_array_equal(*outs)


def test_serial_code_is_a_block_of_one_thread(backend):
    @qd.kernel
    def kernel(out: Array):
        cells = block.SharedArray(4, qd.i32)
        qd.loop_config(serialize=True)
        for i in range(4):
            cells[i] = out[i] + block.thread_idx() + subgroup.invocation_id()
            block.sync()
        subgroup.sync()
        block.mem_fence()
        out[0] = qd.atomic_add(cells[3], subgroup.elect())
        out[1] = subgroup.reduce_all_add(cells[3]) + subgroup.exclusive_add_tiled(cells[3], 6)
        out[2] = block.reduce_all_max(cells[1], 64, qd.i32)
        out[3] = block.sync_count_nonzero(cells[2]) + qd.i32(subgroup.ballot(True))

    out = np.array([10, 20, 30, 40], np.int32)
    kernel(out)
    assert out.tolist() == [40, 41, 20, 2]


def test_a_short_loop_over_shared_memory_may_have_runtime_bounds(backend):
    @qd.kernel
    def add_neighbours(out: qd.types.ndarray()):
        qd.loop_config(block_dim=32)
        for t in range(32):
            shared = qd.simt.block.SharedArray((32,), qd.i32)
            shared[t] = t * t
            qd.simt.block.sync()
            total = 0
            for k in range(t // 2, t // 2 + 2):
                total += shared[k]
            for k in range(max(t - 1, 0), min(t + 2, 32)):
                total += shared[k]
            out[t] = total

    out, squares = np.zeros(32, np.int32), np.arange(32) ** 2
    add_neighbours(out)
    assert out.tolist() == [squares[t // 2 :][:2].sum() + squares[max(t - 1, 0) : t + 2].sum() for t in range(32)]
