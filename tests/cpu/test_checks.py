"""Checks keep a loop's vectors, and a lane that fails takes no other lane with it."""

import numpy as np
import pytest

import quadrants as qd
from tests.cpu.processors import PROCESSORS, running_as

Array = qd.types.ndarray()


@qd.kernel
def gather(keys: Array, table: Array, begun: Array, out: Array, later: Array):
    assert keys.shape[0] == out.shape[0]
    for i in keys:
        begun[i] = 1
        total = 0
        for k in range(keys[i] % 3 + 1):
            total += table[keys[i] + k]
        out[i] = total
    for i in later:
        later[i] = 1


@qd.kernel
def shift(x: Array, out: Array):
    for i in out:
        out[i] = x[i + 1]


@pytest.mark.parametrize("processor", sorted(PROCESSORS))
def test_a_failing_lane_ends_alone(processor):
    table, keys = np.arange(50, dtype=np.int32) ** 2, np.arange(203, dtype=np.int32) % 45
    keys[[7, 100, 202]] = 49
    begun, out, later = (np.zeros(203, np.int32) for _ in range(3))
    with running_as(processor, check_out_of_bound=True):
        assert "vectorised, " in gather.lower(keys, table, begun, out, later).remarks[0]
        with pytest.raises(qd.QuadrantsAssertionError, match=r"Index \(50\) is out of bounds for `table`"):
            gather(keys, table, begun, out, later)
        assert begun.all() and not later.any()
        assert out.tolist() == [0 if key == 49 else table[key : key + key % 3 + 1].sum() for key in keys]

        # Here full steps fail together.
        x, out = np.arange(1, 71, dtype=np.int32), np.zeros(300, np.int32)
        with pytest.raises(qd.QuadrantsAssertionError, match=r"Index \(70\) is out of bounds for `x`"):
            shift(x, out)
        assert out.tolist() == [*x[1:], *[0] * 231]


@pytest.mark.backends("cpu")
def test_an_assertion_before_a_loop_leaves_its_code_as_it_is(backend, define):
    source = "@qd.kernel\ndef wave(x: qd.types.ndarray()):\n    {}\n    for i in x:\n        x[i] = qd.sin(x[i])\n"
    plain, checked = (define(source.format(first)).wave for first in ("pass", "assert x.shape[0] > 1"))
    x = np.zeros(9, np.float32)
    assert checked.lower(x).modules[1:] == plain.lower(x).modules
