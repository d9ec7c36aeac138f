"""A few of the programs that `python -m tests.fuzz.sparse` runs by the thousand."""

import pytest

from tests.fuzz.sparse.compare import check

SEEDS = {"python": range(12), "cpu": range(12, 16), "vulkan": range(18, 19), "cuda": range(20, 21)}


def test_random_programs_agree_with_the_dense_model(backend, define):
    for seed in SEEDS[backend]:
        check(seed, define)


@pytest.mark.backends("python")
def test_a_wrong_program_is_noticed(backend, define):
    with pytest.raises(AssertionError, match="seed 0"):
        check(0, lambda source: define(source.replace("+= n % 3", "+= n % 3 + 1")))
