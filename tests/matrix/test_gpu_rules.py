"""The rewrites that make GPU code fast give the right answers, and on the simulator do as little as they promise."""

import contextlib
import re

import numpy as np
import pytest

import quadrants as qd

pytestmark = pytest.mark.backends("vulkan", "cuda")
Array = qd.types.ndarray()
RNG = np.random.default_rng(0)


@contextlib.contextmanager
def at_most(backend, counter, limit):
    """Only the PTX simulator counts. Elsewhere the values alone are checked."""
    simulator = None
    if backend == "cuda":
        from tests import ptxsim

        simulator = ptxsim.installed()
    with simulator.counting() if simulator else contextlib.nullcontext() as done:
        yield
    assert not simulator or 0 < done[counter] <= limit


def remarks(kernel, *arguments):
    return "\n".join(kernel.lower(*arguments).remarks)


@qd.kernel
def stencil(u: Array, out: Array):
    for i, j in qd.ndrange((1, u.shape[0] - 1), (1, u.shape[1] - 1)):
        out[i, j] += u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]


@pytest.mark.parametrize("shape", [(2, 9), (9, 2), (3, 3), (40, 131), (700, 70), (5, 20_000)])
def test_a_stencil_reaches_each_cell_once(backend, shape):
    """The simulator starts 16,384 threads, which is fewer than the last two shapes have cells or columns."""
    u, out = RNG.integers(0, 100, shape, np.int32), np.zeros(shape, np.int32)
    stencil(u, out)
    assert (out == np.pad(u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:], 1)).all()


@pytest.mark.backends("cuda")
def test_the_loop_of_a_stencil_is_short_and_has_no_division(backend):
    (ptx,) = stencil.lower(np.zeros((9, 9), np.float32), np.zeros((9, 9), np.float32)).modules
    (loop,) = [body for _, body in re.findall(r"^(\$\w+):\n([^$]*)\1;", ptx, re.MULTILINE) if "st.global" in body]
    assert not re.search(r"div|rem|mul\.(lo|wide)", loop) and loop.count(";") < 25


def test_rows_may_end_at_the_largest_integer(backend):
    @qd.kernel
    def visit(seen: Array, first: int):
        for i, j in qd.ndrange((first, first + seen.shape[0]), seen.shape[1]):
            seen[i - first, j] += 1

    visit(seen := np.zeros((300, 100), np.int32), 2**31 - 301)
    assert (seen == 1).all()


@qd.kernel
def dot(x: Array, y: Array, block_dim: qd.Template) -> qd.f32:
    total = 0.0
    qd.loop_config(block_dim=block_dim)
    for i in x:
        total += x[i] * y[i]
    return total


@pytest.mark.parametrize("block_dim", [128, 70, 1024])
def test_a_dot_product_is_one_launch_with_one_atomic_for_each_block(backend, block_dim):
    x, y = RNG.integers(1, 9, (2, 3000)).astype(np.float32)
    assert len(dot.lower(x, y, block_dim).modules) == 1
    assert "applied once for each block" in remarks(dot, x, y, block_dim)
    arrays = [qd.ndarray(qd.f32, 3000) for _ in range(2)]
    for array, values in zip(arrays, (x, y)):
        array.from_numpy(values)
    for _ in range(6):  # No launch may see the sum of the one before, nor may one that native code makes.
        with at_most(backend, "global atomics", -(-3000 // block_dim)), at_most(backend, "cuLaunchKernel", 1):
            assert dot(*arrays, block_dim) == x @ y


def test_returned_variables_keep_their_meaning(backend):
    @qd.kernel
    def several(x: Array) -> tuple[int, int, int, int, qd.f32]:
        total, least, count, zero = 0, 99, 0, -0.0
        for i in x:
            total += x[i]
            qd.atomic_min(least, x[i])
            count += 1
            zero += -0.0
        early = count
        for _ in x:
            count += 2
        return total, total, least, early, zero

    *integers, zero = several(np.arange(5, 305, dtype=np.int32))
    assert integers == [sum(range(5, 305))] * 2 + [5, 300] and np.signbit(zero)


def test_a_sum_leaves_a_loop_all_of_its_shared_memory(backend):
    cells = (32 if backend == "vulkan" else 48) * 256

    @qd.kernel
    def full(x: Array, bins: Array) -> int:
        total = 0
        for i in x:
            own = qd.simt.block.SharedArray((cells,), qd.i32)
            own[i] = x[i]
            total += own[i]
            bins[x[i] % 2] += 1
        return total

    assert full(np.arange(100, dtype=np.int32), bins := np.zeros(2, np.int32)) == 4950 and bins.tolist() == [50, 50]


def test_a_block_that_takes_several_rounds_keeps_their_shared_cells_apart(backend, monkeypatch):
    monkeypatch.setattr(qd._session.current().device, "filling_blocks", 2)

    @qd.kernel
    def reverse(x: Array, count: Array):
        for i in range(count[0]):  # The host cannot count these iterations.
            own = qd.simt.block.SharedArray((128,), qd.i32)
            own[i % 128] = x[i]
            qd.simt.block.sync()
            x[i] = own[127 - i % 128]

    reverse(x := np.arange(768, dtype=np.int32), np.array([768], np.int32))
    assert (x == np.arange(768).reshape(6, 128)[:, ::-1].ravel()).all()


@qd.kernel
def histogram(keys: Array, bins: Array):
    for i in keys:
        bins[keys[i]] += 1


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
@pytest.mark.parametrize("size", [8, 1024, 1025])
def test_a_small_histogram_accumulates_in_shared_memory(backend, dtype, size):
    keys, bins = size - 1 - RNG.integers(0, 8, 4096, np.int32), np.ones(size, dtype)
    assert "goes to a copy in shared memory" in remarks(histogram, keys, bins)
    with at_most(backend, "global atomics", 8 * 4096 // 128 if size <= 1024 else 4096):
        histogram(keys, bins)
    assert (bins == 1 + np.bincount(keys)).all()


def test_a_histogram_that_the_loop_reads_keeps_its_atomics(backend):
    @qd.kernel
    def rank(keys: Array, bins: Array, ranks: Array):
        for i in keys:
            ranks[i] = qd.atomic_add(bins[keys[i]], 1)

    arguments = keys, _, ranks = np.zeros(500, np.int32), np.zeros(4, np.int32), np.zeros(500, np.int32)
    rank(*arguments)
    assert sorted(ranks) == list(range(len(keys))) and "shared memory" not in remarks(rank, *arguments)


@qd.kernel
def row_sums(m: Array, out: Array):
    for i, j in m:
        if m[i, j] != 0:
            out[i] += m[i, j]


@pytest.mark.parametrize("dtype", [np.int32, np.float32, np.int64])
@pytest.mark.parametrize(("rows", "columns"), [(20, 64), (33, 45), (50, 1)])
def test_row_sums_make_one_atomic_for_each_row_in_a_warp(backend, dtype, rows, columns):
    m, out = RNG.integers(0, 3, (rows, columns)).astype(dtype), np.zeros(rows, dtype)
    assert "is combined within each subgroup" in remarks(row_sums, m, out)
    with at_most(backend, "global atomics", len({(n // 32, n // columns) for n in range(m.size)})):
        row_sums(m, out)
    assert (out == m.sum(1)).all()


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_a_warp_within_one_row_takes_six_shuffles(backend, dtype):
    m, out = RNG.integers(1, 9, (5, 128)).astype(dtype), np.zeros(5, dtype)
    with at_most(backend, "shuffles", 6 * m.size):
        row_sums(m, out)
    assert (out == m.sum(1)).all()


@pytest.mark.parametrize("counts_on_host", [True, False])
def test_large_arrays_of_a_thread_are_not_in_its_stack_frame(backend, counts_on_host, monkeypatch):
    monkeypatch.setattr("quadrants_codegen.gpu.frames._KERNEL_BYTES", 1 << 20)  # Room for 256 threads.

    @qd.kernel
    def reverse(x: Array, count: Array):
        for i in range(x.shape[0] if qd.static(counts_on_host) else count[0]):
            row = qd.tile.load(x, (i, 0), (1, 1000))
            x[i, 0] = -1
            for j in range(3):
                x[i, 1 + j] = row[0, (i + j) % 1000]

    x, count = RNG.integers(0, 1000, (600, 1000), np.int32), np.array([600], np.int32)
    expected = np.take_along_axis(x, (np.arange(600)[:, None] + range(3)) % 1000, 1)
    assert "with room for 256 threads" in remarks(reverse, x, count)
    assert not any(re.search(r"\.local|OpVariable %local_\w+_array", code) for code in reverse.lower(x, count).modules)
    reverse(x, count)
    assert (x[:, 1:4] == expected).all()


@pytest.mark.backends("cuda")
@pytest.mark.options(unrolling_limit=0)
@pytest.mark.parametrize("terms", [400, 900])
def test_a_large_kernel_is_optimised(backend, terms):
    """Both have thousands of lines of LLVM IR, and the second is too large for LLVM's full pipeline."""

    @qd.kernel
    def mix(x: Array, out: Array):
        for i in out:
            value = i
            for k in qd.static(range(terms)):
                value = value * 3 + x[(i + k) & 7]
            out[i] = value

    x, out, expected = RNG.integers(0, 99, 8, np.int32), np.zeros(40, np.int32), np.arange(40, dtype=np.int32)
    (ptx,) = mix.lower(x, out).modules
    assert "ld.global.nc" in ptx and ptx.count("ld.global") <= 16 and ptx.count(";") < 2 * terms
    mix(x, out)
    for k in range(terms):
        expected = expected * 3 + x[(np.arange(40) + k) & 7]
    assert (out == expected).all()
