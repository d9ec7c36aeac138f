"""Vector code against the interpreter, at the widths of three processors. Integers keep the comparison exact."""

import ctypes
import mmap
import re

import llvmlite.binding as llvm
import numpy as np
import pytest

import quadrants as qd
from quadrants._devices.cpu import jit
from tests.cpu.processors import PROCESSORS, check_against_interpreter, running_as

Array, Triples = qd.types.ndarray(), qd.types.ndarray(qd.types.vector(3, qd.i32))
on_each = pytest.mark.parametrize("processor", PROCESSORS)
SIZES = (1, 7, 45)  # One lane, a short tail, and full steps with a tail.


def numbers(*shape, type=np.int32):
    return np.random.default_rng(sum(shape)).integers(-40, 40, shape).astype(type)


@qd.func
def first_divisor(n):
    for k in range(2, n):
        if n % k == 0:
            return k
        if k * k > n:
            break
    return -1


@qd.kernel
def diverge(x: Array, out: Array, limit: qd.i32):
    for i in x:
        n, steps, total = abs(x[i]) + 1, 0, 0
        if n % 7 == 0:
            continue
        while n != 1:
            steps += 1
            if steps > limit:  # Uniform but for the lanes that have left.
                break
            if n % 2 == 0:
                n //= 2
                continue
            n = 3 * n + 1
            total += x[n % x.shape[0]]
        out[0, i], out[1, i], out[2, i] = steps, total, first_divisor(abs(x[i]))
        for k in range(x[i] % 3, i % 5):
            for j in range(i, i + 2):
                out[3, i] += k * j
        k = 0
        while k < limit:  # Nothing reads `k` afterwards, so it stays uniform.
            k += 1
            if x[i] < k:
                break
            out[4, i] += k


@on_each
def test_divergent_control_flow(processor):
    check_against_interpreter(diverge, processor, *((numbers(n), numbers(5, n), 9) for n in SIZES))


@qd.kernel
def access(x: Array, small: Array, flags: Array, u: Triples, v: Triples, w: Triples, out: Array, wide: Array):
    for i in x:
        last = x.shape[0] - 1
        out[0, last - i] = x[i] + u[last - i][1] + x[x[i] % x.shape[0]] + u[i // 2][2]
        w[i] += v[i] * qd.i32(small[i])
        v[i] = qd.max(v[i] - qd.Vector([1, last, 3]), w[i]) // 3
        table = qd.Vector([1, 2, i, x[i]])
        table[x[i] & 3] += 5
        if flags[i]:
            table[last & 3] = 9
            w[i] = qd.Vector([w[i][2], w[i][0], table[i & 3]])
            small[i] = qd.u8(x[i])
            wide[2 * i + 1] = x[0]
        else:
            v_i = v[i]
            w[i][1] = v_i[x[i] % 3]
        flags[i] = x[i] > table[1]


@on_each
def test_contiguous_strided_gathered_and_local_accesses(processor):
    calls = [
        (numbers(n), numbers(n, type=np.uint8), numbers(n) > 0, *numbers(2, n, 3), -numbers(n, 3), numbers(1, n))
        for n in SIZES
    ]
    calls = [(*call, numbers(2 * len(call[0]), type=np.int64)) for call in calls]
    check_against_interpreter(access, processor, *calls)


@qd.kernel
def edges(x: Array, out: Array, shift: qd.i32, period: qd.i32):
    for row, i in x:
        n = x.shape[1]
        total = x[row, max(i - shift, 0)] + 3 * x[row, (i + shift) % n] + 5 * x[row, 0 if i == n - 1 else i + 1]
        if i < row * 50 or i + 2147483600 < 0:  # The second wraps around in mid-row.
            total += (i - 70) // period + 7 * ((i - 70) % period) + (i + 9 & 63) + (i + 9 >> 6)
        for k in range(shift):
            total += k * x[row, min(i + k, n - 1)]
        out[row, i] = total


@on_each
def test_clamped_and_periodic_indices_near_and_far_from_their_edges(processor):
    shapes = [((2, 110), 2, 50), ((2, 70), 1, -50), ((2, 5), 3, 0)]
    check_against_interpreter(edges, processor, *((numbers(*s), numbers(*s), *rest) for s, *rest in shapes))


@qd.kernel
def narrow_indices(x: Array, out: Array):
    for i in out:
        k = qd.cast(i * 100, qd.i8)  # It wraps around between one lane and the next.
        out[i] = x[k] if k >= 0 else x[qd.cast(i, qd.u8)]


@on_each
def test_an_index_of_a_narrow_type_wraps_within_a_vector(processor):
    x, out, i = numbers(4096), np.zeros(600, np.int32), np.arange(600)
    with running_as(processor):
        narrow_indices(x, out)
    k = (i * 100).astype(np.int8)
    assert (out == np.where(k >= 0, x[k], x[i % 256])).all()


@qd.kernel
def reuse(x: Array, out: Array, trips: qd.i32):
    for i, j in x:
        for k in range(trips):
            out[0, i, j] += x[i, j] * k
        for k in range(x[i, j] % 3):  # With no trips, not even the load may happen.
            out[1, i, j] += x[i + k * 0 + 10**6 * (x[i, j] % 3 == 0), j]
        for k in range(4):
            if k == 1:
                continue
            if x[i, j] < 10 * k:
                break
            out[2, i, j] = out[2, i, j] * 2 + out[0, i, j]
        if x[i, j] > 0:
            out[3, i, j] = out[2, i, j]
        elif x[i, j] < -20:
            out[3, i, j] = out[3, i, j] + 1
        else:
            out[3, i, j] = 2
        out[2, i, j] -= out[3, i, j]
    for j, k in qd.ndrange(x.shape[1], (1, 4)):
        if x[0, j] % 4 == k:
            continue
        out[k, 0, j] += qd.random(qd.i32)


def test_cells_kept_in_registers_and_unrolled_loops():
    check_against_interpreter(reuse, "avx2", *((numbers(2, n), numbers(4, 2, n), n % 7) for n in SIZES))


@qd.kernel
def reshaped(image: Array, scale: Array, out: Array, square: Array, turned: Array, points: Array):
    for i, j, k in image:
        out[i, j, k] += image[i, j, k] + qd.random(qd.i32)
    for i, j, k in image:
        out[i, j, k] *= scale[j, k]
    for i, j in qd.ndrange((1, square.shape[0]), square.shape[1]):
        if square[i, j] < -30:
            continue
        turned[j, i] = square[i, j] + i
    for i in range(points.shape[0]):
        points[i, 0], points[i, 1] = points[i, 1], points[i, 0] + i


def test_loops_whose_axes_are_merged_or_banded_whatever_the_shapes():
    fitting = (numbers(4, 9, 3), numbers(9, 3), numbers(4, 9, 3), numbers(35, 9), numbers(9, 35), numbers(40, 2))
    larger = (numbers(4, 9, 3), numbers(9, 4), numbers(4, 10, 3), numbers(0, 9), numbers(9, 35), numbers(40, 3))
    check_against_interpreter(reshaped, "avx2", fitting, larger)


@pytest.mark.parametrize("rows", [2, 3, 45])
@pytest.mark.parametrize("columns", [3, 4])  # With a fourth, the rows that the loops walk are not back to back.
def test_short_rows_that_read_their_neighbours(rows, columns):
    @qd.kernel
    def neighbours(x: Array, back: Array, curvature: Array, window: Array, picked: Array, mirrored: Array):
        for i, j in qd.ndrange((1, x.shape[0] - 1), 3):
            curvature[i, j] = x[1 + i, j] - 2 * x[i, j] + x[i - 1, j]
        for i, j in qd.ndrange((2, x.shape[0]), window.shape[1]):
            for k in range(3):
                window[i, j] += x[i - k, j]
        for i, j in picked:
            picked[i, j] = x[i - back[i, j], j]
        for i, j in mirrored:
            mirrored[i, j] = x[x.shape[0] - 1 - i, j]

    x = numbers(rows, columns)
    back = numbers(rows, 3) % np.arange(1, rows + 1, dtype=np.int32)[:, None]
    curvature, window, picked, mirrored = np.zeros((4, rows, 3), np.int32)
    with running_as("avx2"):
        neighbours(x, back, curvature, window, picked, mirrored)
    x = x[:, :3]
    np.testing.assert_array_equal(curvature, np.pad(np.diff(x, 2, axis=0), ((1, 1), (0, 0))))
    np.testing.assert_array_equal(window, np.pad(x[2:] + x[1:-1] + x[:-2], ((2, 0), (0, 0))))
    np.testing.assert_array_equal(picked, np.take_along_axis(x, np.arange(rows)[:, None] - back, 0))
    np.testing.assert_array_equal(mirrored, x[::-1])


def test_short_rows_that_depend_on_each_other_stay_in_order():
    @qd.kernel
    def running_sum(x: Array):
        for i, j in qd.ndrange((1, x.shape[0]), x.shape[1]):
            x[i, j] = x[i, j] + x[i - 1, j]

    x = numbers(20, 3)
    with running_as("avx2"):
        running_sum(summed := x.copy())
    np.testing.assert_array_equal(summed, x.cumsum(axis=0))


def test_division_of_every_size_by_one_divisor():
    @qd.kernel
    def divide(x: Array, divisors: Array, out: Array):
        for k, i in qd.ndrange(divisors.shape[0], x.shape[1]):
            out[k, i] = x[k, i] // divisors[k]

    for type in (np.int32, np.uint32):
        limits, random = np.iinfo(type), np.random.default_rng(0)
        divisors = random.integers(limits.min, limits.max, 600, type) >> random.integers(0, 31, 600, type) | 1
        multiples = random.integers(limits.min, limits.max, (600, 64), type) // divisors[:, None] * divisors[:, None]
        x = np.hstack([multiples - 1, multiples, multiples + 1])
        with running_as("avx2"):
            divide(x, divisors, out := np.zeros_like(x))
        np.testing.assert_array_equal(out, x // divisors[:, None])


@qd.kernel
def arithmetic(x: Array, y: Array, out: Array):
    for i in x:
        out[0, i], out[1, i], out[2, i] = x[i] // y[i], x[i] % y[i], qd.max(x[i] * y[i], qd.abs(x[i]))
        if x[i] < y[i]:
            out[3, i] = x[i] - y[i]


@pytest.mark.parametrize("type", ["i1", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])
def test_every_kind_of_number(type):
    x, y = numbers(2, 70).astype(type)
    if type[0] == "f":
        y[y == 0] = 4
    else:
        limits = np.iinfo(type)
        x[:4], y[:4] = (limits.min, limits.max, limits.max, 5), np.array([-1, 1, 3, 0]).astype(type)
    check_against_interpreter(arithmetic, "avx2", (x, y, np.zeros((4, 70), type)))


def test_a_rare_argument_takes_its_own_path_in_one_lane():
    @qd.kernel
    def functions(x: Array, out: Array):
        for i in x:
            if i != 3:
                out[0, i], out[1, i] = qd.sin(x[i]), qd.log(x[i])

    x, out = np.linspace(0.5, 9, 50, dtype=np.float32), np.zeros((2, 50), np.float32)
    x[[3, 4, 20, 49]] = 1e20, 1e30, 1e-42, 3e5
    with running_as("avx2"):
        functions(x, out)
    expected = np.where(np.arange(50) != 3, [np.sin(x.astype(float)), np.log(x.astype(float))], 0)
    np.testing.assert_allclose(out, expected, rtol=1e-6, atol=1e-7)


def between_guard_pages(values, at_end):
    """A copy that touches a page which may be neither read nor written."""
    page, memory = mmap.PAGESIZE, mmap.mmap(-1, 3 * mmap.PAGESIZE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for start in (address, address + 2 * page):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(page), 0) == 0
    array = np.frombuffer(memory, values.dtype, values.size, 2 * page - values.nbytes if at_end else page)
    array[:] = values.ravel()
    return array.reshape(values.shape)


@on_each
def test_inactive_lanes_never_fault(processor):
    @qd.kernel
    def guarded(x: Array, small: Array, v: Triples, where: Array, nothing: Array, out: Array):
        for i in range(-3, x.shape[0] + 3):
            if 0 <= i < x.shape[0]:
                total = x[i] + small[i] + v[i].sum() + x[x.shape[0] - 1 - i]
                if where[i] < x.shape[0]:
                    total += x[where[i]]
                if nothing.shape[0] > 0:
                    total += nothing[0]
                out[i] = qd.u8(total)

    with running_as(processor):
        for n, at_end in [(5, True), (5, False), (77, True), (77, False)]:
            x, small, v = numbers(n), numbers(n, type=np.int8), numbers(n, 3)
            where = np.where(x > 0, 2, 1 << 30).astype(np.int32)
            arrays = [between_guard_pages(a, at_end) for a in (x, small, v, where, x[:0], np.zeros(n, np.uint8))]
            guarded(*arrays)
            expected = x + small + v.sum(1) + x[::-1] + (x > 0) * x[2]
            np.testing.assert_array_equal(arrays[-1], expected.astype(np.uint8))


@pytest.mark.parametrize("processor", ["avx512", "neon"])
def test_llvm_compiles_for_other_processors(processor):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()

    @qd.kernel
    def keep(small: Array, count: Array, out: Array):
        for i in small:
            if small[i] > qd.u8(7):
                out[qd.atomic_add(count[0], 1)] = small[i]

    small = numbers(9, type=np.uint8)
    with running_as(processor):
        modules = [
            diverge.lower(numbers(9), numbers(5, 9), 9).modules,
            keep.lower(small, numbers(1), small.copy()).modules,
        ]
    registers = {"avx512": ("%zmm", "%k"), "neon": (".4s", ".16b")}[processor]
    for module, register in zip(modules, registers):
        assert any(register in jit.assembly(text, PROCESSORS[processor]) for text in module)


def test_remarks_say_why_a_loop_is_not_vectorised():
    @qd.kernel
    def loops(x: Array, y: Array, table: Array):
        for i in x:
            y[i] = x[i] * 2
        for i in range(1, x.shape[0]):
            y[i] = y[i - 1] + x[i]
        for i in x:
            print(x[i])
        for i in x:
            for k in range(table.shape[1]):
                y[i] += table[i, k]
        for i in range(3):
            y[i] = x[i]
        for i in x:
            while qd.atomic_cas(y[0], 0, 1) != 0:
                pass
            y[0] = x[i] * 0

    x = numbers(8)
    with running_as("avx2", always_vectorises=False):
        remarks = loops.lower(x, numbers(8), numbers(8, 8)).remarks
        overlapping = loops.lower(x, x, numbers(8, 8)).remarks
    first_line = loops.__wrapped__.__code__.co_firstlineno + 2
    remarks = [
        re.sub(r"gain of [\d.]+(, with \d+%)?", lambda found: f"gain of N{', with P' * bool(found[1])}", each)
        for each in remarks
    ]
    verdict = "is vectorised, 32 iterations at a time, for an estimated gain of N"
    assert remarks[0] == f"loops:{first_line}: the parallel loop {verdict}"
    assert [remark.partition("not vectorised: ")[2] for remark in remarks if "not vectorised" in remark] == [
        "one iteration may read what another writes to `y`",
        "it prints",
        "lanes would have an estimated gain of N, with P of the work on cells that are not side by side",
        "its last axis is too short",
        "its iterations may wait for each other",
    ]
    assert f"loops:{first_line + 7}: the inner loop is left to LLVM, which vectorises it if it is simple" in remarks
    assert overlapping[0].endswith("not vectorised: `y` overlaps another argument")


def test_an_iteration_may_wait_for_an_earlier_one():
    @qd.kernel
    def relay(turn: Array, out: Array):
        for i in out:
            while turn[0] < i:
                pass
            out[i] = i
            turn[0] += 1

    turn, out = np.zeros(1, np.int32), np.zeros(20, np.int32)
    with running_as("avx2", cpu_max_num_threads=1):
        relay(turn, out)
    assert out.tolist() == list(range(20))


def test_one_thread_gives_a_racy_loop_its_serial_result():
    @qd.kernel
    def racy(x: Array, keys: Array, counts: Array):
        for i in range(1, x.shape[0]):
            x[i] = x[i - 1] + 1
        for i in keys:
            counts[keys[i]] = counts[keys[i]] + 1

    x, keys, counts = np.zeros(100, np.int32), numbers(100) % 3, np.zeros(3, np.int32)
    with running_as("avx2", cpu_max_num_threads=1):
        racy(x, keys, counts)
    assert x.tolist() == list(range(100))
    assert counts.tolist() == np.bincount(keys).tolist()


def test_a_parallel_loop_may_turn_out_to_do_nothing():
    @qd.kernel
    def idle(x: qd.types.ndarray()):
        for i, j in x:
            for k in range(2):
                if k > 5:
                    x[i, j] = 1

    qd.init(arch=qd.cpu)
    idle(x := np.zeros((3, 40), np.int32))
    assert not x.any()


def test_a_last_axis_that_is_short_at_run_time_gives_its_lanes_to_the_axis_before():
    @qd.kernel
    def weigh(x: qd.types.ndarray(), mass: qd.types.ndarray()):
        for i, env in x:
            x[i, env] = x[i, env] * mass[i] + env

    qd.init(arch=qd.cpu)
    for rows, columns in [(300, 1), (300, 3), (301, 3), (255, 3), (256, 4), (300, 5), (300, 0)] * 2:
        x, mass = np.arange(rows * columns, dtype=np.int32).reshape(rows, columns), np.arange(rows, dtype=np.int32)
        expected = x * mass[:, None] + np.arange(columns)
        weigh(x, mass)
        np.testing.assert_array_equal(x, expected)
        shapes = [stage.ir for stage in weigh.lower(x, mass).stages if stage.name == "form_rows"]
        assert ("index {1}" not in shapes[0]) == (rows >= 256 and 0 < columns <= 4)
