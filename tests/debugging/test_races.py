"""`qd.python` warns of a race between the iterations of a parallel loop, with both lines, and of nothing else."""

import textwrap
import warnings

import numpy as np
import pytest

pytestmark = pytest.mark.backends("python")

HEADER = """
from quadrants.simt import block, grid, subgroup
@qd.kernel
def run(x: qd.types.ndarray(), y: qd.types.ndarray()):
    common = 0
    qd.loop_config(block_dim=4)
    for i in range(1, 9):
"""


def races_of(define, body, is_aliased=False):
    run, x = define(HEADER + textwrap.indent(body, " " * 8)).run, np.arange(10, dtype=np.int32) * 2
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            run(x, x if is_aliased else np.zeros_like(x))
    return [warning for warning in caught if warning.category is RuntimeWarning], x


def test_both_lines_and_both_iterations_once_and_the_program_goes_on(backend, define):
    (warning,), x = races_of(define, "left = x[i - 1]\nx[i] = left + 1")
    file = warning.filename
    assert warning.lineno == 9
    assert str(warning.message).startswith(
        f"A race on `x[1]`: the iteration with i = 1 writes it at {file}:10, "
        f"and the iteration with i = 2 reads it at {file}:9."
    )
    assert x.tolist() == [*range(9), 18]


PASSED_ON = (
    "if i == 1:\n    x[0] = 7\n    {}\n    qd.atomic_exchange(y[0], 1)\n"
    "if i == 8:\n    while qd.volatile_load(y[0]) == 0:\n        pass\n    grid.mem_fence()\n    x[9] = x[0]"
)
IN_BLOCK = "x[i] = i\n{}\ny[i] = x[1 + ((i - 1) ^ {})]"


@pytest.mark.parametrize(
    ("body", "verbs"),
    [
        ("x[i] = x[i + 1]", "reads writes"),
        ("k = i\nk = k // 2\ny[k] = i", "writes writes"),
        ("y[0] = i", "writes writes"),
        ("y[0] = i > 4", "writes writes"),
        ("y[x[i] % 3] = y[x[i] % 3] + 1", "writes reads"),
        ("common = x[i]\ny[i] = common", "writes writes"),
        (IN_BLOCK.format("pass", 1), "reads writes"),
        (IN_BLOCK.format("block.sync()", 4), "reads writes"),  # The barrier does not reach the other block.
        (PASSED_ON.format("pass"), "writes reads"),
        (PASSED_ON.format("block.mem_fence()"), "writes reads"),
    ],
)
def test_a_race(backend, define, body, verbs):
    (warning,), _ = races_of(define, body)
    assert [word for word in str(warning.message).split() if word in ("reads", "writes")] == verbs.split()


def test_a_race_through_two_names_of_one_array(backend, define):
    (warning,), _ = races_of(define, "y[i] = x[i - 1] + 1", is_aliased=True)
    assert "`x[1]`, which is the memory of `y` too" in str(warning.message)
    assert races_of(define, "y[i] = x[i] + 1", is_aliased=True)[0] == []


@pytest.mark.parametrize(
    "body",
    [
        "y[i] = x[i - 1] + x[i + 1]\ny[i] = y[i] * 2",
        "y[0] += i\nqd.atomic_max(y[1], i)\ncommon += 1",
        "x[i] = qd.volatile_load(x[i - 1]) + 1",
        "y[0] = 1\nx[i] = y[0]",
        "if x[i] > 4:\n    common = 1",
        "x[i] = x[i]\ny[i] = x[i - 1]",
        IN_BLOCK.format("block.sync()", 1),
        IN_BLOCK.format("subgroup.sync()", 1),
        PASSED_ON.format("grid.mem_fence()"),
        "is_done = False\nwhile not is_done:\n    if qd.atomic_cas(y[0], 0, 1) == 0:\n        grid.mem_fence()\n"
        "        x[0] = x[0] + i\n        grid.mem_fence()\n        y[0] = 0\n        is_done = True",
    ],
)
def test_no_race(backend, define, body):
    assert races_of(define, body)[0] == []
