"""Atomics that are not: what each becomes, and the cases in which that would be wrong. Four threads contend."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import quadrants as qd
from quadrants_codegen.cpu import privatisation
from tests.cpu.processors import PROCESSORS, running_as

Array = qd.types.ndarray()
N = 200_003


@pytest.fixture(autouse=True)
def threads():
    qd.init(arch=qd.cpu, cpu_max_num_threads=4)
    yield
    qd.reset()


def numbers(high, n=N, type=np.int32):
    return np.random.default_rng(high).integers(0, high, n).astype(type)


def verdicts(kernel, *arguments):
    """Runs the kernel, and gives what became of the atomics in its parallel loops."""
    remarks = kernel.lower(*arguments).remarks
    kernel(*arguments)
    return [remark.partition("` ")[2] for remark in remarks if ": atomic_" in remark]


COPIED = "goes to a copy for each thread, unless the array is too large for that"


# ---------------------------------------------------------------- registers


@pytest.mark.parametrize("processor", PROCESSORS)
def test_reductions_in_registers(processor):
    @qd.kernel
    def reduce(x: Array, out: Array, by_row: Array):
        for i, j in x:
            out[0] += x[i, j]
            qd.atomic_max(out[1], -x[i, j] - 1)
            if x[i, j] > 90:
                out[0] -= 1
                out[2] *= x[i, j] | 1
                qd.atomic_min(by_row[i], x[i, j] + j)

    x, out, by_row = numbers(100, (5000, 41)), np.array([7, -999, 1], np.int32), np.full(5000, 999, np.int32)
    with running_as(processor, cpu_max_num_threads=4):
        found = verdicts(reduce, x, out, by_row)
    assert found == ["accumulates in registers"] * 4 + ["accumulates in registers along the last axis"]
    assert out.tolist() == [7 + x.sum() - (x > 90).sum(), -1, (x[x > 90] | 1).prod(dtype=np.int32)]
    assert_array_equal(by_row, np.where(x > 90, x + np.arange(41), 999).min(1))


def test_a_reduction_along_rows_leaves_a_scatter_its_copies():
    @qd.kernel
    def margins(x: Array, rows: Array, columns: Array):
        for i, j in x:
            rows[i] += x[i, j]
            columns[j] += x[i, j]

    x, rows, columns = numbers(100, (5000, 41)), np.zeros(5000, np.int32), np.zeros(41, np.int32)
    assert verdicts(margins, x, rows, columns) == ["accumulates in registers along the last axis", COPIED]
    assert_array_equal([*rows, *columns], [*x.sum(1), *x.sum(0)])


def test_a_reduction_that_nothing_reaches_leaves_its_cell_alone():
    @qd.kernel
    def reduce(x: Array, out: Array, missing: Array):
        for i in x:
            qd.atomic_min(out[0], x[i])
            qd.atomic_max(out[1], x[i])
            if x[i] < 0:
                out[2] += x[i]
                missing[1 << 40] += 1

    out = np.array([np.nan, 5, -0.0], np.float32)
    reduce(np.array([np.nan, np.inf] * 50, np.float32), out, np.zeros(0, np.int32))
    assert out.tobytes() == np.array([np.inf, np.inf, -0.0], np.float32).tobytes()


def test_a_cell_that_the_loop_looks_at_is_updated_at_once():
    @qd.kernel
    def watch(total: Array, seen: Array, alias: Array):
        for i in seen:
            total[0] += 1
            seen[i] = alias[0]

    total, seen = np.zeros(1, np.int32), np.zeros(N, np.int32)
    assert verdicts(watch, total, seen, total) == ["stays atomic: its array overlaps another argument"]
    assert total[0] == N and seen.min() >= 1 and seen.max() == N


# ---------------------------------------------------------------- owned cells


def test_only_cells_that_one_iteration_owns_get_plain_updates():
    @qd.kernel
    def update(own: Array, pairs: Array, neighbours: Array, halves: Array, overlapping_pairs: Array):
        for i in range(N):
            own[i] += 1
            pairs[2 * i] += 1
            pairs[2 * i + 1] += 2
            neighbours[i] += 1
            neighbours[i + 1] += 1
            halves[i // 2] += 1
            overlapping_pairs[2 * i] += 1
            overlapping_pairs[2 * i + 2] += 1

    arrays = [np.zeros(n, np.int32) for n in (N, 2 * N, N + 1, N // 2 + 1, 2 * N + 1)]
    assert verdicts(update, *arrays) == ["is a plain update: one iteration owns the cell"] * 3 + [COPIED] * 5
    i = np.arange(N)
    for array, cells in zip(arrays, ([i], [2 * i, 2 * i + 1, 2 * i + 1], [i, i + 1], [i // 2], [2 * i, 2 * i + 2])):
        assert_array_equal(array, np.bincount(np.concatenate(cells)))


# ---------------------------------------------------------------- copies

UFUNCS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "min": np.fmin, "max": np.fmax}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@pytest.mark.parametrize("type", [np.uint8, np.int64, np.float32])
def test_every_commutative_op_goes_to_copies(type):
    names = {**UFUNCS, **(BITWISE if type is not np.float32 else {})}
    outs = [qd.ndarray(getattr(qd, f"{np.dtype(type).kind}{8 * np.dtype(type).itemsize}"), 9000) for _ in names]

    @qd.kernel
    def scatter(keys: Array, x: Array, outs: qd.template()):
        for i in keys:
            for out, name in qd.static(zip(outs, names)):
                getattr(qd, f"atomic_{name}")(out[keys[i]], x[i])

    keys, x = numbers(8000), np.array([1, 2, 1, 1, 3] if type is not np.float32 else [1, 2, 0.5, -1, 1], type)
    x, start = x[numbers(5)], numbers(7, 9000, type)
    for out in outs:
        out.from_numpy(start)
    assert set(verdicts(scatter, keys, x, tuple(outs))) == {COPIED}
    for out, ufunc in zip(outs, names.values()):
        ufunc.at(expected := start.copy(), keys, x)
        assert_array_equal(out.to_numpy(), expected)


@qd.kernel
def spread(keys: Array, out: Array):
    for i in keys:
        for k in qd.static(range(5)):
            out[keys[i] + k, i & 1] += keys[i] * keys[i] % 7 + k


def spread_by_numpy(keys, out):
    for k in range(5):
        np.add.at(out, (keys + k, np.arange(len(keys)) & 1), keys * keys % 7 + k)


@pytest.mark.parametrize("cells", [50, 400_000], ids=["copied", "too large to copy"])
@pytest.mark.parametrize("limit", [1, 4])
def test_scatter_into_a_view_spares_the_cells_between(cells, limit):
    keys, whole = numbers(40, 50_000), np.full((cells, 4), 3, np.int32)
    expected = whole.copy()
    with running_as("avx2", cpu_max_num_threads=limit):
        assert set(verdicts(spread, keys, whole[::-1, 1::2])) == {COPIED}
    spread_by_numpy(keys, expected[::-1, 1::2])
    assert_array_equal(whole, expected)


def test_copies_are_made_only_within_their_cap_and_when_they_pay(monkeypatch):
    @qd.kernel
    def count(keys: Array, out: Array):
        for i in keys:
            out[keys[i]] += 1.0

    def is_copied(cells, cap):
        """Ones that are added to 2^25 singly are all rounded away."""
        monkeypatch.setattr(privatisation, "MOST_BYTES", cap)
        qd.init(arch=qd.cpu, cpu_max_num_threads=2)
        count(numbers(2), out := np.full(cells, 2**25, np.float32))
        return out[0] > 2**25

    assert is_copied(1000, cap=2 * 4000)
    assert not is_copied(1000, cap=2 * 4000 - 1)
    assert not is_copied(2 * N, cap=1 << 30)


def test_scatters_that_cannot_be_delayed_stay_atomic():
    @qd.kernel
    def scatter(keys: Array, tickets: Array, ranks: Array, mixed: Array, read: Array, seen: Array, last: Array):
        for i in keys:
            key = keys[i]
            ranks[i] = qd.atomic_add(tickets[key], 1)
            mixed[key] += 2
            qd.atomic_or(mixed[key], 1)
            read[key] += 1
            seen[i] = read[key]
            qd.atomic_exchange(last[key], key + 1)

    keys, (tickets, mixed, read, last), (ranks, seen) = (
        numbers(9),
        np.zeros((4, 9), np.int32),
        np.zeros((2, N), np.int32),
    )
    with running_as("avx2", cpu_max_num_threads=4):
        found = verdicts(scatter, keys, tickets, ranks, mixed, read, seen, last)
    assert [verdict.removeprefix("stays atomic: ") for verdict in found] == [
        "its old value is used",
        *["the loop has atomics of another kind on its array"] * 2,
        "the loop also reads or writes its array",
        "its order matters",
    ]
    counts = np.bincount(keys)
    assert_array_equal([tickets, mixed, read, last], [counts, 2 * counts + 1, counts, np.arange(1, 10)])
    assert_array_equal(np.sort(ranks[keys == 4]), np.arange(counts[4]))
    assert (seen > 0).all()


# ---------------------------------------------------------------- reservations

BATCHED = "reserves for many iterations at once"


@pytest.mark.parametrize("processor", PROCESSORS)
def test_compaction_reserves_in_batches(processor):
    @qd.kernel
    def split(x: Array, counts: Array, out: Array, sources: Array):
        for i in x:
            doubled = x[i] > 70
            if x[i] % 3 == 0:
                place = qd.atomic_add(counts[0], 1 + doubled)
                for k in range(1 + doubled):
                    out[0, place + k] = x[i]
                counts[2] += 1
            elif x[i] % 3 == 1:
                place = qd.atomic_sub(counts[1], 1) - 1
                if place >= 0:
                    out[1, place], sources[place] = x[i], qd.i64(i)

    x, counts = numbers(100), np.array([0, 1000, 0], np.int32)
    out, sources = np.full((2, N), -1, np.int32), np.zeros(1000, np.int64)
    with running_as(processor, cpu_max_num_threads=4):
        assert verdicts(split, x, counts, out, sources) == [BATCHED, "accumulates in registers", BATCHED]
    kept = np.repeat(x, (x % 3 == 0) * (1 + (x > 70)))
    assert counts.tolist() == [len(kept), 1000 - (x % 3 == 1).sum(), (x % 3 == 0).sum()]
    assert_array_equal(np.sort(out[0]), [*[-1] * (N - len(kept)), *np.sort(kept)])
    assert_array_equal(out[1, :1000], x[sources])
    assert len(set(sources)) == 1000 and (x[sources] % 3 == 1).all()


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("type", [np.int8, np.float16, np.float32, np.int64, np.float64])
def test_compaction_of_values_of_every_size(processor, type):
    @qd.kernel
    def keep(keys: Array, x: Array, count: Array, out: Array):
        for i in keys:
            value = x[i]
            if keys[i] % 3 == 0:
                out[qd.atomic_add(count[0], 1)] = value

    keys, x, count, out = numbers(100, 999), numbers(90, 999, type), np.zeros(1, np.int32), np.zeros(999, type)
    with running_as(processor, cpu_max_num_threads=1):
        assert verdicts(keep, keys, x, count, out) == [BATCHED]
    assert_array_equal(out[: count[0]], x[keys % 3 == 0])


def test_reservations_that_cannot_wait_are_made_one_by_one():
    @qd.kernel
    def reserve(x: Array, counts: Array, out: Array):
        for i in x:
            out[0, i] = qd.atomic_add(counts[0], 1)
            out[0, i] = -1
        for i in x:
            place = -1
            if x[i] > 1:
                place = qd.atomic_add(counts[1], 1)
            out[1, i] = place
        for i in x:
            place = qd.atomic_add(counts[2], 1)
            if place % 2 == 0:
                continue
            out[2, i] = 1
        for i in x:
            for _ in range(x[i] // 2):
                out[3, qd.atomic_add(counts[3], 1)] = i

    x, counts, out = numbers(4), np.zeros(4, np.int32), np.zeros((4, N), np.int32)
    found = [verdict for verdict in verdicts(reserve, x, counts, out) if verdict.startswith("reserves")]
    assert [verdict.removeprefix("reserves one by one: ") for verdict in found] == [
        "the iteration goes on to use `out`",
        "`place` is shared with the rest of the iteration",
        "the iteration may end before it has used the old value",
        "it is in an inner loop",
    ]
    large = np.flatnonzero(x > 1)
    assert counts.tolist() == [N, len(large), N, len(large)]
    assert (out[0] == -1).all() and out[2].sum() == N // 2
    assert_array_equal(np.sort(out[1, large]), np.arange(len(large)))
    assert_array_equal(np.sort(out[3, : len(large)]), large)


def test_one_thread_compacts_in_order():
    @qd.kernel
    def compact(x: Array, count: Array, out: Array):
        for i, j in x:
            if x[i, j] > 4:
                out[qd.atomic_add(count[0], 1)] = x[i, j]

    qd.init(arch=qd.cpu, cpu_max_num_threads=1)
    x, count, out = numbers(10, (3, 9001)), np.zeros(1, np.int32), np.zeros(30_000, np.int32)
    assert verdicts(compact, x, count, out) == [BATCHED]
    assert_array_equal(out[: count[0]], x[x > 4])


@pytest.mark.parametrize("processor", PROCESSORS)
def test_one_thread_needs_no_atomics(processor):
    @qd.kernel
    def rank(keys: Array, counts: Array, ranks: Array):
        for i in keys:
            ranks[i] = qd.atomic_add(counts[keys[i]], 1)

    keys, counts, ranks = numbers(5, 1003), np.zeros(5, np.int32), np.zeros(1003, np.int32)
    with running_as(processor, cpu_max_num_threads=1):
        assert "atomicrmw" not in "".join(rank.lower(keys, counts, ranks).modules)
        assert verdicts(rank, keys, counts, ranks) == ["is a plain update: it has one thread"]
    assert_array_equal(counts, np.bincount(keys))
    assert ranks.tolist() == [np.count_nonzero(keys[:i] == key) for i, key in enumerate(keys)]


def test_a_request_is_not_held_back_while_its_loop_waits_for_the_answer():
    @qd.kernel
    def exchange(request: Array, answer: Array, was_answered: Array):
        for i in range(2):
            if i == 0:
                for attempt in range(2_000_000_000):
                    if attempt == 0:
                        request[0] += 1
                    if qd.atomic_or(answer[0], 0) != 0:
                        was_answered[0] = 1
                        break
            else:
                while qd.atomic_or(request[0], 0) == 0:
                    pass
                answer[0] += 1

    request, answer, was_answered = (np.zeros(1, np.int32) for _ in range(3))
    exchange(request, answer, was_answered)
    assert was_answered[0] == 1


@pytest.mark.parametrize(("t", "ahead"), [(1, 1), (2**31 - 1, 1), (1, 2**31 - 1), (3, 2**31 - 1)])
def test_a_private_range_whose_end_wraps_around_under_a_branch_that_is_not_taken(t, ahead):
    @qd.kernel
    def spread(rows: Array, places: Array, t: qd.i32):
        for i in places:
            for k in qd.static((0, ahead)):
                if 0 <= t + k < rows.shape[0]:
                    rows[t + k, places[i]] += 1

    rows, places = np.zeros((4, 512), np.int32), np.arange(N, dtype=np.int32) % 512
    spread(rows, places, t)
    assert_array_equal(rows, np.outer([row - t in (0, ahead) for row in range(4)], np.bincount(places)))
