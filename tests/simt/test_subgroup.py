"""Every function of `qd.simt.subgroup` and `qd.simt.warp`, against NumPy on one group of lanes at a time."""

import functools

import numpy as np
import pytest

import quadrants as qd
from quadrants.simt import subgroup, warp

BLOCK = 64
UFUNCS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
UFUNCS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def identity(suffix, dtype):
    lowest, highest = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array({"mul": 1, "and": -1, "min": highest, "max": lowest}.get(suffix, 0)).astype(dtype)


def mask_of(bits):
    return sum(1 << int(lane) for lane in np.flatnonzero(bits))


def collective(name, x, flags):
    """What the lanes of one group get. Lanes that are left out are unspecified."""
    family, _, suffix = name.rpartition("_")
    if name in ("all_true", "any_true"):
        return [getattr(flags, family)()] * len(x)
    if name == "all_equal":
        return [(flags == flags[0]).all()] * len(x)
    if name == "bitonic_sort_kv":
        return [key * 1000 + value for key, value in sorted(zip(flags, x))]
    scan = functools.partial(UFUNCS[suffix].accumulate, dtype=x.dtype)
    return {
        "reduce": lambda: scan(x)[-1:],
        "reduce_all": lambda: scan(x)[[-1] * len(x)],
        "inclusive": lambda: scan(x),
        "exclusive": lambda: np.append(identity(suffix, x.dtype), scan(x)[:-1]),
        "segmented_reduce": lambda: np.concatenate([scan(part) for part in np.split(x, np.flatnonzero(flags))]),
    }[family]()


def call(name, x, flag, log2_size):
    function = getattr(subgroup, name if log2_size is None else f"{name}_tiled")
    size = {} if log2_size is None else {"log2_size": log2_size}
    if name == "bitonic_sort_kv":
        key, value = function(key=flag, value=x, **size)
        return key * 1000 + value
    if name.startswith("segmented"):
        return function(x, head_flag=flag, **size)
    return function(flag if name.startswith(("all_", "any_")) else x, **size)


def run(cases, x, flags):
    """A row for each function of a value and a flag. The last block is short."""

    @qd.kernel
    def kernel(x: qd.types.ndarray(), flags: qd.types.ndarray(), out: qd.types.ndarray()):
        qd.loop_config(block_dim=BLOCK)
        for i in x:
            for row, case in qd.static(enumerate(cases)):
                out[row, i] = case(x[i], flags[i])

    out = np.zeros((len(cases), len(x)), x.dtype)
    kernel(x, flags, out)
    return out


def sample(dtype, count=BLOCK + 35):
    rng = np.random.default_rng(1)
    flags = rng.choice(np.array([0, 0, 0, 1, 7], np.int32), count)
    flags[:4], flags[32:64] = 0, 7
    values = rng.choice([-2, -1, 1, 0.5, 2], count) if np.dtype(dtype).kind == "f" else rng.integers(-99, 99, count)
    return values.astype(dtype), flags


def check_collectives(names, dtype, log2_size):
    x, flags = sample(dtype)
    out = run([functools.partial(call, name, log2_size=log2_size) for name in names], x, flags)
    size = subgroup.group_size() if log2_size is None else 1 << log2_size
    for name, row in zip(names, out):
        for first in range(0, len(x), size):
            expected = collective(name, x[first : first + size], flags[first : first + size])
            np.testing.assert_array_equal(row[first : first + len(expected)], expected, f"{name} from {first}")


COLLECTIVES = [name.removesuffix("_tiled") for name in subgroup.__all__ if name.endswith("_tiled")]


@pytest.mark.options(unrolling_limit=0)
@pytest.mark.parametrize("log2_size", [None, 1], ids=["whole", "tiled"])
def test_votes_reductions_scans_and_sorting(backend, log2_size):
    check_collectives(COLLECTIVES, np.int32, log2_size)


@pytest.mark.parametrize("dtype", [np.float64, np.uint64])
def test_identities_and_wide_types(backend, dtype):
    check_collectives(["exclusive_min", "exclusive_max", "exclusive_mul", "reduce_all_add"], dtype, 2)


def test_a_tile_may_be_wider_than_the_subgroup(backend):
    check_collectives(["reduce_all_max", "segmented_reduce_add", "any_true"], np.int32, 6)


def test_all_equal_compares_floats_as_numbers(backend):
    x = np.array([0.0, -0.0, np.nan, np.nan, 1, 1, 1, 2], np.float32)
    (out,) = run([lambda x, _: subgroup.all_equal_tiled(x, 1)], x, np.zeros(8, np.int32))
    assert out.tolist() == [1, 1, 0, 0, 1, 1, 0, 0]


def check_cases(cases, size, count):
    """A case is a function for kernels, and one of a group's values, flags and lane numbers."""
    x, flags = sample(np.int64, count)
    out = run([case for case, _ in cases], x, flags)
    for number, (_, reference) in enumerate(cases):
        for first in range(0, count, size):
            group = slice(first, first + size)
            expected = reference(x[group], flags[group], np.arange(len(x[group])))
            np.testing.assert_array_equal(
                out[number, group], np.broadcast_to(expected, x[group].shape), f"case {number}"
            )


@pytest.mark.options(default_ip=qd.i64)  # No literal may widen a mask.
def test_shuffles_ballots_and_masks(backend):
    size = subgroup.group_size()
    assert size == 1 << subgroup.log2_group_size()
    lane = subgroup.invocation_id
    cases = [
        (lambda x, f: lane() + 100 * subgroup.elect(), lambda x, f, i: i + 100 * (i == 0)),
        (lambda x, f: subgroup.shuffle(value=x, index=qd.u32(size - 1 - lane())), lambda x, f, i: x[::-1]),
        (lambda x, f: subgroup.shuffle_down(x, offset=qd.u32(3)), lambda x, f, i: np.append(x[3:], x[-3:])),
        (lambda x, f: subgroup.shuffle_up(x, offset=2), lambda x, f, i: np.append(x[:2], x[:-2])),
        (lambda x, f: subgroup.shuffle_xor(x, mask=3), lambda x, f, i: x[i ^ 3]),
        (lambda x, f: subgroup.broadcast(x, 2) * subgroup.broadcast_first(x), lambda x, f, i: x[2] * x[0]),
        (lambda x, f: subgroup.shuffle_xor(qd.Vector([x, x * x]), 1).sum(), lambda x, f, i: (x + x * x)[i ^ 1]),
        (lambda x, f: subgroup.shuffle_xor(x > 0, 1), lambda x, f, i: x[i ^ 1] > 0),
        (lambda x, f: subgroup.ballot(predicate=f), lambda x, f, i: np.uint64(mask_of(f)).astype(np.int64)),
        (lambda x, f: subgroup.ballot_first_n(x > 0, n=3), lambda x, f, i: mask_of(x[:3] > 0)),
        (lambda x, f: subgroup.lanemask_eq(lane_id=x & 31), lambda x, f, i: 1 << (x & 31)),
        (lambda x, f: subgroup.lanemask_lt(x & 31), lambda x, f, i: (1 << (x & 31)) - 1),
        (lambda x, f: subgroup.lanemask_le(x & 31), lambda x, f, i: (2 << (x & 31)) - 1),
        (lambda x, f: subgroup.lanemask_gt(x & 31), lambda x, f, i: 2**32 - (2 << (x & 31))),
        (lambda x, f: subgroup.lanemask_ge(x & 31), lambda x, f, i: 2**32 - (1 << (x & 31))),
    ]
    check_cases(cases, size, BLOCK + max(size, 32))


def test_a_warp_has_32_lanes_everywhere(backend):
    def every():
        return qd.u32(0xFFFFFFFF)

    def after_sync(x):
        warp.sync(every())
        return x

    cases = [
        (lambda x, f: after_sync(warp.active_mask()), lambda x, f, i: 2**32 - 1),
        (lambda x, f: warp.ballot(f), lambda x, f, i: mask_of(f)),
        (lambda x, f: warp.all_nonzero(every(), f), lambda x, f, i: f.all()),
        (lambda x, f: warp.any_nonzero(0xF, f), lambda x, f, i: f[:4].any()),
        (lambda x, f: warp.unique(every(), f), lambda x, f, i: f.all() or not f.any()),
        (lambda x, f: warp.match_any(every(), f), lambda x, f, i: [mask_of(f == own) for own in f]),
        (lambda x, f: warp.match_all(every(), f), lambda x, f, i: (2**32 - 1) * (f == f[0]).all()),
        (lambda x, f: warp.shfl_sync_i32(every(), x, 20), lambda x, f, i: x[20]),
        (lambda x, f: qd.i64(2 * warp.shfl_sync_f32(every(), x / 2, 9)), lambda x, f, i: x[9]),
        (lambda x, f: warp.shfl_up_i32(every(), x, 9), lambda x, f, i: np.append(x[:9], x[:-9])),
        (lambda x, f: qd.i64(2 * warp.shfl_up_f32(every(), x / 2, 1)), lambda x, f, i: np.append(x[:1], x[:-1])),
        (lambda x, f: warp.shfl_down_i32(every(), x, 9), lambda x, f, i: np.append(x[9:], x[-9:])),
        (lambda x, f: qd.i64(2 * warp.shfl_down_f32(every(), x / 2, 1)), lambda x, f, i: np.append(x[1:], x[-1:])),
        (lambda x, f: warp.shfl_xor_i32(every(), x, 17), lambda x, f, i: x[i ^ 17]),
    ]
    check_cases(cases, 32, BLOCK + 32)


def test_deprecated_names_work_and_warn(backend):
    @qd.kernel
    def kernel(out: qd.types.ndarray()):
        qd.loop_config(block_dim=4)
        for i in range(4):
            cells = qd.simt.block.SharedArray(4, qd.i32)
            cells[i] = i
            subgroup.barrier()
            subgroup.memory_barrier()
            qd.simt.block.mem_sync()
            qd.simt.grid.memfence()
            out[i] = subgroup.ballot_full_subgroup(cells[3 - i] > 1)

    out = np.zeros(4, np.uint64)
    with pytest.warns(DeprecationWarning) as caught:
        kernel(out)
    assert out.tolist() == [0b0011] * 4
    advice = [str(warning.message).split(" use qd.simt.")[1] for warning in caught if warning.filename == __file__]
    new = ["subgroup.sync", "subgroup.mem_fence", "block.mem_fence", "grid.mem_fence", "subgroup.ballot"]
    assert advice == [f"{name}() instead." for name in new]


def test_the_modules_that_upstreams_guide_names():
    from quadrants.lang.simt.sorting import bitonic_sort_kv

    from quadrants.lang.simt import reductions

    assert (reductions.reduce_add, bitonic_sort_kv) == (subgroup.reduce_add, subgroup.bitonic_sort_kv)
