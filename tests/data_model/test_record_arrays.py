"""NumPy's record arrays as arguments. Each kernel has a twin in NumPy."""

import ctypes

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import quadrants as qd
from quadrants._runtime import specialisation
from tests.data_model.test_struct_ndarrays import specialisations
from tests.dumps.common import manifest
from tests.dumps.test_recording import contents

on_cpu = pytest.mark.backends("cpu")
on_host = pytest.mark.backends("cpu", "python")

MEMBERS = [("flag", "?"), ("x", "f4", 3), ("inner", [("id", "i2"), ("m", "f8", (2, 2))]), ("count", "u8"), ("h", "i4")]
ALIGNED, PACKED = np.dtype(MEMBERS, align=True), np.dtype(MEMBERS)
SWAPPED = ALIGNED.newbyteorder()
DTYPES = pytest.mark.parametrize("dtype", [ALIGNED, PACKED], ids=["aligned", "packed"])
Array = qd.types.ndarray()


def records(dtype, *shape, offset=0):
    memory = np.zeros(offset + dtype.itemsize * int(np.prod(shape)), np.uint8)
    made, rng = np.ndarray(shape, dtype, memory, offset), np.random.default_rng(0)
    for member in (made["flag"], made["x"], made["inner"]["id"], made["inner"]["m"], made["h"]):
        member[...] = rng.integers(-3, 4, member.shape)
    made["count"] = rng.integers(0, 2**63, shape)
    return made


@qd.kernel
def step(a: Array):
    for i in qd.grouped(a):
        if a[i].flag:
            a[i].x += a[i].inner.id
        a[i].inner.m[0, 1] = a[i].x.z * 0.5
        a[i].count ^= qd.u64(0x0123456789ABCDEF)
        a[i].h = -a[i].h - 1


def step_in_numpy(a):
    a = np.asarray(a)
    a["x"] += (a["flag"] * a["inner"]["id"])[..., None]
    a["inner"]["m"][..., 0, 1] = a["x"][..., 2] * 0.5
    a["count"] ^= np.uint64(0x0123456789ABCDEF)
    a["h"] = -a["h"] - 1


def check_step(dtype, shape, view=lambda a: a, offset=0):
    got, expected = (records(dtype, *shape, offset=offset) for _ in range(2))
    for _ in range(2):  # The second launch is native.
        step(view(got))
        step_in_numpy(view(expected))
    assert got.tobytes() == expected.tobytes()


@DTYPES
def test_whole_arrays_and_views(backend, dtype):
    for n in (41, 1, 0):
        check_step(dtype, [n])
    check_step(dtype, [41], lambda a: a[5:30])
    check_step(dtype, [41], lambda a: a[::-3])
    check_step(dtype, [4, 5], lambda a: a[:, 2])
    if backend == "cpu" and dtype is ALIGNED:  # The outer stride follows from the pitch.
        check_step(dtype, [4, 5])


@pytest.mark.backends("python")
@DTYPES
def test_more_ranks_and_classes(backend, dtype):
    check_step(dtype, [4, 5])
    check_step(dtype, [4, 5], lambda a: a.T[1:])
    check_step(dtype, [])
    check_step(dtype, [7], lambda a: a.view(np.recarray))


@on_cpu
def test_a_foreign_byte_order_or_a_misaligned_start(backend):
    check_step(SWAPPED, [9])
    for offset in (0, 1):  # The first translation took the records to be aligned.
        check_step(ALIGNED, [9], offset=offset)


@on_cpu
@DTYPES
def test_no_member_is_copied_and_one_program_serves_every_size(backend, dtype, monkeypatch):
    monkeypatch.delattr(specialisation, "_aligned_copy")
    for n in (50, 0, 1, 7):
        check_step(np.dtype(dtype.descr) if dtype is PACKED else dtype, [n])  # Equal dtypes need not be one object.
    (only,) = specialisations(step)
    assert (len(only._programs), only.launches) == (1, 1)
    assert not any(variant.overlapping for variant in only._programs)


@on_host
@DTYPES
def test_true_atomics_lose_no_update(backend, dtype):
    @qd.kernel
    def tally(a: Array, b: Array, n: int):
        for i in range(n):
            a[i % 3].h += 1
            qd.atomic_max(b[0].inner.m[1, 1], i)
        qd.atomic_exchange(b[1].count, 5)

    a, n = records(dtype, 3), 300_000 if backend == "cpu" else 30
    expected = a["h"] + n // 3
    tally(a, a, n)
    assert (a["h"].tolist(), a["inner"]["m"][0, 1, 1], a["count"][1]) == (expected.tolist(), n - 1, 5)


@qd.dataclass
class Inner:
    m: qd.types.matrix(2, 2, qd.f64)
    id: qd.i16

    @qd.func
    def score(self):
        return self.m.trace() + self.id


@qd.func
def best(inner: qd.types.ndarray(Inner)):
    return max(inner[0].score(), inner[1].score())


@pytest.mark.backends("python")
@DTYPES
def test_an_annotation_gives_the_methods_and_members_match_by_name(backend, dtype):
    @qd.kernel
    def scores(a: Array, inner: qd.types.ndarray(Inner, 1), one: Inner) -> tuple[qd.f64, qd.f64, qd.f64]:
        return best(a.inner), inner[2].score(), one.score()

    a = records(dtype, 4)
    a.flags.writeable = False
    expected = a["inner"]["m"].trace(0, 1, 2) + a["inner"]["id"]
    assert scores(a, a["inner"], a[3]["inner"]) == (expected[:2].max(), expected[2], expected[3])


@on_cpu
def test_one_kernel_takes_plain_arrays_records_and_c_structures_in_turn(backend):
    @qd.kernel
    def shift(a: Array):
        qd.loop_config(serialize=True)
        for i in range(a.shape[0] - 1):
            a[i] = a[i + 1]

    class Pair(ctypes.Structure):
        _fields_ = (("a", ctypes.c_int32), ("b", ctypes.c_float))

    pairs, whole = (Pair * 3)((1, 2), (3, 4), (5, 6)), records(ALIGNED, 3)
    arrays = [np.arange(3.0), records(PACKED, 3), whole[["h", "x"]], pairs, np.arange(3)]
    expected = [np.asarray(a)[[2, 2, 2]] for a in arrays]
    for a in arrays * 2:
        shift(a)
    for a, last in zip(arrays, expected):
        assert_array_equal(np.asarray(a), last)
    assert_array_equal(whole["count"], records(ALIGNED, 3)["count"])


@pytest.mark.backends("python")
def test_a_dtype_annotates_and_algorithms_move_records(backend):
    @qd.kernel
    def last(a: qd.types.ndarray(ALIGNED)) -> int:
        return a[a.shape[0] - 1].h

    a, chosen = records(PACKED, 9), records(PACKED, 9)
    expected = a[a["h"].argsort(kind="stable")]
    qd.algorithms.sort(a["h"], a)
    assert a.tobytes() == expected.tobytes() and last(a) == expected["h"].max()
    count = qd.algorithms.select(a, a["flag"].astype(np.int32), chosen)
    assert chosen[:count].tobytes() == expected[expected["flag"]].tobytes()
    with pytest.raises(TypeError, match="must hold scalars, not structs"):
        qd.algorithms.reduce_add(a)
    with pytest.raises(TypeError, match="but this array holds f64"):
        last(np.zeros(2))


@on_host
def test_packed_records_are_constants_under_a_tape_and_whole_in_a_dump(backend, tmp_path):
    @qd.kernel
    def weigh(a: Array, w: Array, loss: Array):
        for i in a:
            loss[None] += w[i] * a[i].x.y
            a[i].inner.m[0, 0] = w[i]

    a, w, loss = records(PACKED, 5), qd.ndarray(qd.f32, 5, True), qd.ndarray(qd.f32, (), True)
    with qd.ad.Tape(loss):
        weigh(a, w, loss)
    assert_array_equal(w.grad.to_numpy(), a["x"][:, 1])
    with qd.dump(tmp_path):
        weigh(a, w, loss)
    (record,) = (record for record in manifest(tmp_path)["tensors"] if record["name"] == "a.x")
    assert_array_equal(contents(tmp_path, record), a["x"], strict=True)


@pytest.mark.backends("python")
@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("m", "f8", (2, 2))], "lacks the member `id`, and has m"),
        ([("m", "f8", 4), ("id", "i2")], r"the member `m` of this array is vector\(4, f64\), not matrix\(2, 2, f64\)"),
        ([("m", "f8", (2, 2)), ("id", "i2"), ("more", "i2")], "the extra member `more`"),
        ([("name", "U5")], "The member `name` of `a` holds <U5.*Pass a view of the other members"),
        ([("in", [("z", "c8")])], "The member `in.z` of `a` holds complex64"),
        ([("cube", "f4", (2, 2, 2))], r"`cube` of `a` holds an array of shape \(2, 2, 2\)"),
        ([], "records without members"),
    ],
)
def test_a_mismatch_names_the_member(backend, members, message):
    @qd.kernel
    def takes(a: qd.types.ndarray(Inner)):
        pass

    with pytest.raises(qd.QuadrantsRuntimeTypeError, match=message):
        takes(np.zeros(2, members))


@pytest.mark.backends("python")
@DTYPES
def test_a_read_only_array_is_not_written(backend, dtype):
    step(a := records(dtype, 2))
    a.flags.writeable = False
    with pytest.raises(ValueError, match=r"writes to `a\.x`, which is read-only"):
        step(a)


@on_host
@pytest.mark.parametrize("dtype", [PACKED, SWAPPED], ids=["packed", "swapped"])
def test_a_member_that_overlaps_itself_is_not_copied(backend, dtype):
    @qd.kernel
    def count(a: Array):
        for i in a:
            a[i].h += 1

    with pytest.raises(qd.QuadrantsRuntimeError, match=r"`a\.h` overlaps itself"):
        count(np.lib.stride_tricks.as_strided(np.zeros(1, dtype), (5,), (0,)))
