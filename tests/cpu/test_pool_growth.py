"""The pool's work grows in proportion to its threads. These tests count, so they need no more cores than one."""

import ast
import ctypes
import random

import pytest

from tests.cpu.counted_pool import CountedPool, take_counts
from tests.programs import printed_by

THREADS = (16, 33, 64)


@pytest.fixture(scope="module")
def pool():
    return CountedPool()


@pytest.mark.parametrize("is_ordered", [False, True])
@pytest.mark.parametrize("pace", ["even", "random", "one is fast"])
@pytest.mark.parametrize(("threads", "iterations"), [(16, 16), (16, 999), (33, 100), (64, 65), (64, 1000), (256, 1024)])
def test_claiming_takes_one_update_for_each_chunk_and_range(pool, threads, iterations, pace, is_ordered):
    workers, rng, pieces = pool.fork(threads, iterations, is_ordered), random.Random(0), []
    while workers:
        worker = workers.pop(rng.randrange(len(workers)) if pace == "random" else 0)
        if (first := pool.qd_claim(worker)) >= 0:
            pieces.append(range(first, pool.qd_piece_end(worker)))
            workers.insert(0 if pace == "one is fast" else len(workers), worker)
    claimed = [iteration for piece in pieces for iteration in piece]
    assert (claimed if is_ordered else sorted(claimed)) == list(range(iterations))
    counts = take_counts()
    assert len(pieces) <= sum(count for _, kind, _, count in counts if kind != "peek") <= len(pieces) + threads
    assert sum(count for *_, count in counts) <= 4 * (len(pieces) + threads)


@pytest.mark.parametrize("threads", THREADS)
@pytest.mark.parametrize("stripes", [64, 100, 1024, 4096])
def test_workers_that_merge_at_one_pace_rarely_want_the_same_lock(pool, threads, stripes):
    """Each worker is played to its end, and the locks that they took are then compared turn by turn."""
    locks = []
    for worker in pool.fork(threads, 1000):
        turns = [(pool.qd_next_stripe(worker, turn, stripes), worker.stripe_lock) for turn in range(stripes)]
        assert pool.qd_next_stripe(worker, stripes, stripes) == -1
        assert not ctypes.c_uint8.from_address(worker.stripe_lock).value
        assert sorted(stripe for stripe, _ in turns) == list(range(stripes))
        locks.append(turns)
    assert len({turn for turns in locks for turn in turns}) == stripes  # A stripe always has the same lock.
    for turn in zip(*locks):
        wanted = [lock for _, lock in turn]
        assert max(map(wanted.count, wanted)) <= 2
    assert sum(count for *_, count in take_counts()) == 2 * threads * stripes


def test_waking_touches_the_shared_state_a_few_times_for_each_helper(tmp_path):
    launches = 20
    program = f"""
        from quadrants._devices.cpu.pool import build
        from tests.cpu.counted_pool import instrumented_source, take_counts

        text = instrumented_source()
        build.source = lambda processor: text

        @qd.kernel
        def tally(keys: qd.types.ndarray(), bins: qd.types.ndarray()):
            for i in keys:
                bins[keys[i]] += 1

        keys = np.random.default_rng(0).integers(0, 10_000, 2_000_000, np.int32)
        for threads in {THREADS}:
            qd.init(arch=qd.cpu, cpu_max_num_threads=threads, offline_cache=False)
            bins = np.zeros(10_000, np.int32)
            for _ in range({launches}):
                tally(keys, bins)
            assert (bins == {launches} * np.bincount(keys)).all()
            print(take_counts())
    """
    for threads, line in zip(THREADS, printed_by(tmp_path, program).splitlines()[-len(THREADS) :], strict=True):
        counts, invitations = ast.literal_eval(line), launches * (threads - 1)
        assert sum(n for function, *_, n in counts if function == "open_job") in range(invitations, 2 * invitations)
        # A helper of the previous round may still owe an answer.
        by_helpers = sum(n for function, _, name, n in counts if function == "helper_main" and name == "job_state")
        assert 0 < by_helpers <= 3 * (invitations + threads)
        assert not any(n for _, kind, _, n in counts if kind == "compare_exchange")
