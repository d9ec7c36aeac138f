"""`qd.algorithms` against NumPy, from Python and from kernels."""

import numpy as np
import pytest

import quadrants as qd
from quadrants import algorithms
from quadrants.algorithms import _sections

Array = qd.types.ndarray()
RNG = np.random.default_rng(0)
N = 601  # With short sections: two of them on a GPU, the first of two batches and the second of part of one.


@pytest.fixture(autouse=True)
def short_sections(monkeypatch):
    monkeypatch.setattr(_sections, "_MIN_LENGTH", 256)


def exclusive(ufunc, x, identity):
    return np.append(x.dtype.type(identity), ufunc.accumulate(x, dtype=x.dtype)[:-1])[: len(x)]


def runs_of(keys, values):
    heads = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    return keys[heads], np.add.reduceat(values, heads)


def test_a_pipeline_in_one_kernel_with_its_count_on_the_device(backend):
    @qd.kernel
    def pipeline(x: Array, flags: Array, kept: Array, counts: Array, sums: Array, least: Array, scratch: Array):
        algorithms.select(x, flags, kept, counts, scratch, counts[1], 2)
        algorithms.exclusive_scan_add(kept, sums, scratch, counts[0], qd.i32, 2)
        algorithms.reduce_min(arr=sums, out=least, scratch=scratch, n=counts[0], dtype=qd.i32, log256_max_n=2)

    x, flags = RNG.integers(-99, 99, N + 99, np.int32), (RNG.random(N + 99) < 0.9).astype(np.int32)
    for n in N, 1, 0:
        kept, sums, least = np.full_like(x, 1000), np.full_like(x, 1000), np.zeros(1, np.int32)
        counts, scratch = np.array([-1, n], np.int32), np.full(algorithms.select_scratch_slots(n), 77, np.uint32)
        pipeline(x, flags, kept, counts, sums, least, scratch)
        wanted = x[:n][flags[:n] == 1]
        untouched = [1000] * (len(x) - len(wanted))
        assert (counts[0], kept.tolist()) == (len(wanted), [*wanted, *untouched])
        assert sums.tolist() == [*exclusive(np.add, wanted, 0), *untouched]
        assert least[0] == exclusive(np.add, wanted, 0).min(initial=2**31 - 1)


def test_sorting_and_summing_by_key_in_one_kernel(backend):
    """One pass is an odd number, and the bits above `end_bit` are ignored."""
    keys, tmp_keys = qd.field(qd.u32, N), qd.field(qd.u32, N)
    values, tmp_values, count, runs = (
        qd.field(qd.f64, N),
        qd.field(qd.f64, N),
        qd.field(qd.i32, ()),
        qd.field(qd.i32, 1),
    )
    scratch = qd.field(qd.u32, max(algorithms.sort_scratch_slots(N, 2), algorithms.reduce_by_key_scratch_slots(N)))

    @qd.kernel
    def tally():
        algorithms.sort(keys, tmp_keys, values, tmp_values, scratch, count, qd.u32, True, 3, 2)
        for i in keys:
            keys[i] &= 7
        algorithms.reduce_by_key_add(keys, values, tmp_keys, tmp_values, runs, scratch, count[None], qd.f64, 2)

    given, weights = RNG.integers(0, 99, N, np.uint32), RNG.integers(-99, 99, N) / 4
    keys.from_numpy(given)
    values.from_numpy(weights)
    count[None] = N
    tally()
    np.testing.assert_array_equal(values.to_numpy(), weights[np.argsort(given & 7, kind="stable")])
    assert (runs[0], tmp_keys.to_numpy()[:8].tolist()) == (8, list(range(8)))
    np.testing.assert_array_equal(tmp_values.to_numpy()[:8], np.bincount(given & 7, weights))


@pytest.mark.parametrize(
    ("suffix", "ufunc", "dtype", "identity"),
    [
        ("add", np.add, np.float32, 0),
        ("min", np.minimum, np.uint64, 2**64 - 1),
        ("max", np.maximum, np.float64, -np.inf),
    ],
)
def test_reductions_and_scans_from_python(backend, suffix, ufunc, dtype, identity):
    x = (RNG.integers(0, 999, N) + np.arange(N) * (-1 if suffix == "min" else 1) + N).astype(dtype)
    assert getattr(algorithms, f"reduce_{suffix}")(x) == ufunc.reduce(x)
    expected = exclusive(ufunc, x, identity)
    getattr(algorithms, f"exclusive_scan_{suffix}")(x)
    np.testing.assert_array_equal(x, expected)


def test_a_key_value_sort_from_python(backend):
    keys = RNG.integers(-40, 40, N).astype(np.float32) * 1e-3 ** RNG.integers(-2, 2, N).astype(np.float32)
    keys[:4] = np.nan, -np.nan, np.inf, -np.inf
    order, sorted_keys, values = np.argsort(keys, kind="stable"), keys.copy(), np.arange(N)
    algorithms.sort(sorted_keys, values)
    assert (values.tolist(), sorted_keys.tobytes()) == (order.tolist(), keys[order].tobytes())
    keys, values = np.array([2, -1, 0], np.float32), np.arange(3)
    with pytest.warns(DeprecationWarning, match="Use qd.algorithms.sort"):
        algorithms.parallel_sort(keys, values)
    assert (keys.tolist(), values.tolist()) == ([-1, 0, 2], [1, 2, 0])


@pytest.mark.backends("cpu")
@pytest.mark.options(debug=True, default_ip=qd.i64)
@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.float16])
def test_sorting_other_keys_at_many_sizes(backend, dtype):
    for n in 0, 1, 2, 257, 100_003:
        keys = (RNG.normal(size=n) if dtype is np.float16 else RNG.integers(-(2**62), 2**62, n)).astype(dtype)
        expected = np.sort(keys)
        algorithms.sort(keys)
        np.testing.assert_array_equal(keys, expected)


@pytest.mark.backends("cpu", "python")
def test_selecting_structs_from_python(backend):
    particle = qd.types.struct(mass=qd.f32, cell=qd.math.ivec2)
    particles, kept = particle.field(shape=N), particle.field(shape=N)
    given = {"mass": RNG.random(N, np.float32), "cell": RNG.integers(1, 9, (N, 2), np.int32)}
    particles.from_numpy(given)
    flags = (given["mass"] > 0.7) * np.int32(5)
    count = algorithms.select(particles, flags, kept)
    for name, member in kept.to_numpy().items():
        np.testing.assert_array_equal(member[:count], given[name][flags != 0])
        assert not member[count:].any()


@pytest.mark.backends("cpu", "python")
def test_runs_from_python(backend):
    """One run covers a whole section's border, and each NaN is a run of its own."""
    keys, values = RNG.integers(0, 2, N).astype(np.float32), RNG.integers(-9, 9, N, np.int32)
    keys[200:560], keys[5:8] = 3, np.nan
    keys_out, values_out = np.zeros_like(keys), np.zeros_like(values)
    count = algorithms.reduce_by_key_add(keys, values, keys_out, values_out)
    for out, expected in zip((keys_out, values_out), runs_of(keys, values)):
        np.testing.assert_array_equal(out[:count], expected)
        assert not out[count:].any()


@pytest.mark.backends("cpu")
def test_many_sections_on_many_threads(backend):
    x = RNG.integers(-99, 99, 1_000_003, np.int32)[::-1]
    out, sums = np.zeros(len(x), np.int32), np.zeros(len(x), np.int32)
    algorithms.exclusive_scan_add(x, out)
    np.testing.assert_array_equal(out, exclusive(np.add, x, 0))
    np.testing.assert_array_equal(out[: algorithms.select(x, x > 30, out)], x[x > 30])
    count = algorithms.reduce_by_key_add(x // 90, x, out, sums)
    np.testing.assert_array_equal([out[:count], sums[:count]], runs_of(x // 90, x))


def test_the_deprecated_prefix_sum(backend):
    sums, given = qd.field(qd.i32, 40, offset=3), RNG.integers(-999, 999, 40)
    sums.from_numpy(given)
    with pytest.warns(DeprecationWarning, match="Use qd.algorithms.exclusive_scan_add"):
        executor = algorithms.PrefixSumExecutor(40)
    executor.run(sums)
    np.testing.assert_array_equal(sums.to_numpy(), given.cumsum())
    with pytest.raises(RuntimeError, match="i32 type is supported"):
        executor.run(np.zeros(40))
    with pytest.raises(RuntimeError, match="sums 40 elements, but `input_arr` has 3"):
        executor.run(np.zeros(3, np.int32))


@pytest.mark.backends("python")
def test_sorting_fields_with_an_offset_and_vectors(backend):
    keys, values = qd.field(qd.i16, 40, offset=-7), qd.Vector.field(2, qd.i32, 40, offset=5)
    given = RNG.permutation(80).reshape(40, 2) - 40
    keys.from_numpy(given[:, 0])
    values.from_numpy(given)
    algorithms.sort(keys, values)
    assert values.to_numpy().tolist() == sorted(given.tolist())


@pytest.mark.backends("python")
def test_sorting_structs_and_longer_values(backend):
    bodies, ages = qd.Struct.field({"cell": qd.i32, "at": qd.math.vec2}, shape=5, offset=-2), np.arange(5)
    cells, places = np.array([3, 1, 2, 1, 0], np.int32), RNG.random((5, 2), np.float32)
    bodies.from_numpy({"cell": cells, "at": places})
    algorithms.sort(bodies.cell, bodies)
    assert bodies.cell.to_numpy().tolist() == sorted(cells)
    np.testing.assert_array_equal(bodies.at.to_numpy(), places[cells.argsort(kind="stable")])
    algorithms.sort(cells[:3], ages)
    assert ages.tolist() == [1, 2, 0, 3, 4]


@pytest.mark.backends("python", "cpu")
def test_fields_of_structs_with_an_offset_are_taken_from_their_first_element(backend):
    Body = qd.types.struct(cell=qd.i32, inner=qd.types.struct(mass=qd.f32))
    bodies, chosen = Body.field(shape=5, offset=-2), Body.field(shape=5, offset=1)
    cells = np.array([3, 1, 2, 1, 0], np.int32)
    bodies.from_numpy({"cell": cells, "inner": {"mass": np.arange(5, dtype=np.float32)}})
    assert algorithms.select(bodies, cells > 0, chosen) == 4
    assert chosen.inner.mass.to_numpy().tolist() == [0, 1, 2, 3, 0]
    algorithms.sort(cells, bodies)
    assert bodies.inner.mass.to_numpy().tolist() == [4, 1, 3, 2, 0]


# What upstream's functions return: (n, depth) -> the slots for a reduction or scan, a sort, a selection, and runs.
SLOTS = {
    (0, None): (1, 1, 1, 1),
    (1, 3): (2, 258, 2, 1),
    (256, None): (1, 256, 257, 256),
    (257, None): (2, 514, 259, 259),
    (65537, None): (259, 66051, 65796, 65796),
    (1000000, 4): (3924, 1004116, 1003923, 1003923),
}


def slots(n, depth):
    of_trees = algorithms.reduce_scratch_slots(n, depth), algorithms.sort_scratch_slots(n, depth)
    return *of_trees, algorithms.select_scratch_slots(n), algorithms.reduce_by_key_scratch_slots(n)


def test_scratch_slots_in_python_and_in_a_kernel(backend):
    @qd.kernel
    def on_device(n: qd.i32) -> qd.types.vector(5, qd.i32):
        return qd.Vector([*slots(n, None), algorithms.exclusive_scan_scratch_slots(n, 4)])

    assert {given: slots(*given) for given in SLOTS} == SLOTS
    assert list(on_device(65537)) == [*SLOTS[65537, None], 260]


ROW, FLOATS = np.arange(8, dtype=np.int32), np.zeros(8, np.float32)


@pytest.mark.backends("python")
@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: algorithms.reduce_add([1, 2]), TypeError, "`arr` must be an array, not a list"),
        (lambda: algorithms.reduce_add(ROW.reshape(2, 4)), ValueError, r"one axis.*not shape \(2, 4\)"),
        (lambda: algorithms.reduce_max(ROW > 0), TypeError, "reduce_max: `arr` must hold integers or floats"),
        (lambda: algorithms.reduce_add(ROW, ROW, ROW, 8, qd.i32, 1), TypeError, r"From Python.* reduce_add\(arr\);"),
        (lambda: algorithms.exclusive_scan_add(ROW, FLOATS), TypeError, "`out` must hold i32, not f32"),
        (lambda: algorithms.exclusive_scan_add(ROW[1:], ROW), ValueError, "`out` must not share memory with `arr`"),
        (lambda: algorithms.select(ROW, ROW, ROW[:7].copy()), ValueError, "`arr` has 8 elements, but `out` has 7"),
        (lambda: algorithms.select(ROW, FLOATS, ROW), ValueError, "`out` must not share memory with `arr`"),
        (lambda: algorithms.sort(ROW, FLOATS[:3]), ValueError, "`keys` has 8 elements, but `values` has 3"),
        (
            lambda: algorithms.reduce_min(qd.Struct.field({"a": int}, shape=4)),
            TypeError,
            "reduce_min: `arr` must hold scal",
        ),
        (lambda: algorithms.sort_scratch_slots(8, 5), ValueError, "log256_max_n=5 exceeds the maximum of 4"),
        (lambda: algorithms.reduce_scratch_slots(2**32 + 1), ValueError, "exceeds the maximum of 4"),
        (lambda: algorithms.sort(ROW, end_bit=33), ValueError, "end_bit must be from 1 to 32, not 33"),
    ],
)
def test_bad_calls_from_python(backend, call, error, text):
    with pytest.raises(error, match=text) as caught:
        call()
    assert ".py:" not in str(caught.value)  # The traceback has the caller's line, and ours are of no help.
    assert ROW.tolist() == list(range(8))


@pytest.mark.backends("python")
def test_bad_calls_from_a_kernel(backend):
    @qd.kernel
    def nested(x: Array):
        for _ in range(2):
            algorithms.reduce_add(x, x, x, 8, qd.i32, 1)

    @qd.kernel
    def reduce(x: Array, scratch: Array, dtype: qd.template()):
        algorithms.reduce_add(x, x, scratch, 8, dtype, 1)

    @qd.kernel
    def sort(x: Array, scratch: Array, depth: qd.template()):
        algorithms.sort(x, x, x, x, scratch, 8, qd.i32, False, 32, depth)

    @qd.kernel
    def select(x: qd.template(), out: Array):
        algorithms.select(x, out, out, out, out, 8, 1)

    with pytest.raises(qd.QuadrantsTypeError, match="must be other arrays than `keys`"):
        sort(ROW, ROW, 1)
    with pytest.raises(qd.QuadrantsCompilationError, match="log256_max_n=5 exceeds the maximum of 4"):
        sort(ROW, ROW, 5)
    with pytest.raises(qd.QuadrantsTypeError, match=r"^\S*test_algorithms.py:\d+, in `select`"):
        select(qd.Vector.field(2, qd.i32, 8), ROW)
    with pytest.raises(qd.QuadrantsSyntaxError, match="must be called at the top level"):
        nested(ROW)
    with pytest.raises(qd.QuadrantsTypeError, match="`arr` must hold f32, not i32"):
        reduce(ROW, ROW, qd.f32)
    with pytest.raises(qd.QuadrantsTypeError, match="`scratch` must hold u64, not i32"):
        reduce(np.zeros(8), ROW, qd.f64)
