"""The memory of pools, and their allocator under contention."""

import subprocess
import sys
import threading

import numpy as np
import pytest

import quadrants as qd
from quadrants._sparse import allocator
from quadrants._storage import pages

HUGE_FIELD = """
import resource
import quadrants as qd

qd.init(arch=qd.cpu, offline_cache=False)
x = qd.field(qd.f32)
top = qd.root.pointer(qd.ijk, 32)
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
before = peak()
top.pointer(qd.ijk, 32).dense(qd.ijk, 8).place(x)

@qd.kernel
def fill(step: int) -> float:
    for i in range(100):
        x[(i * 81 + step * 7) % 8192, i * 80, (step * 131) % 8192] += 1
    total = 0.0
    for index in qd.grouped(x):
        total += x[index]
    return total

for step in range(1000):
    assert fill(step) == 100
    top.deactivate_all()
    early = peak() if step < 100 else early
print(early - before, peak() - early)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's count of resident memory")
def test_a_huge_field_takes_little_memory_however_often_it_is_filled(tmp_path):
    (script := tmp_path / "huge.py").write_text(HUGE_FIELD)
    first, later = map(int, subprocess.run([sys.executable, script], capture_output=True, check=True).stdout.split())
    assert first < 100 and later <= 2  # In MB, with the compiler's own.


@pytest.mark.backends("vulkan", "cuda")
def test_a_huge_field_starts_small_on_a_gpu(backend):
    x = qd.field(qd.f32)
    qd.root.pointer(qd.ijk, 32).pointer(qd.ijk, 32).dense(qd.ijk, 8).place(x)
    x[8191, 5, 4000] = 3
    assert x[8191, 5, 4000] == 3 and x[8191, 5, 3000] == 0
    assert sum(each.array.memory.nbytes for each in x._sparse.tree.tree_arrays) < 100e6


@pytest.mark.backends("python", "vulkan")
@pytest.mark.options(device_memory_GB=2**-13)
def test_a_pool_that_cannot_reserve_grows_between_launches_and_loses_nothing(backend, monkeypatch):
    monkeypatch.setattr(pages, "CAN_RESERVE", False)
    x = qd.Vector.field(2, qd.i32)
    qd.root.pointer(qd.i, 2000).dense(qd.i, 16).place(x)
    second = x.get_scalar_field(1)

    @qd.kernel
    def fill(blocks: int):
        for block in range(blocks):
            x[block * 16] = [block, 1]

    fill(10)  # The first 4 KiB hold 27 slots of 148 bytes, two of which are not for blocks.
    with pytest.raises(qd.QuadrantsAssertionError, match=r"shape \(2000,\) has run out of blocks: its pool holds 25"):
        fill(40)
    stored = x.to_numpy()[::16]
    assert second.to_numpy().sum() == 25 and stored[:10].tolist() == [[block, 1] for block in range(10)]
    assert x[1999 * 16].to_list() == [0, 0]
    fill(40)
    x[1999 * 16] = [5, 1]
    assert x.to_numpy()[: 40 * 16 : 16].tolist() == [[block, 1] for block in range(40)]
    assert second.to_numpy().sum() == 41


def contended(rounds, threads, blocks):
    """All iterations want the same few blocks and lists at the same time."""
    x, members = qd.field(qd.i32), qd.field(qd.i32)
    top = qd.root.pointer(qd.i, blocks // 4)
    inner = top.pointer(qd.i, 4)
    inner.dense(qd.i, 4).place(x)
    inner.dynamic(qd.j, threads, chunk_size=2).place(members)

    @qd.kernel
    def scatter():
        qd.loop_config(block_dim=32)
        for n in range(threads * blocks):
            x[n % blocks * 4 + n // blocks % 4] += 1
            members[n % blocks].append(n // blocks)

    for _ in range(rounds):
        top.deactivate_all()
        scatter()
        assert (x.to_numpy() == threads // 4).all()
        assert (np.sort(members.to_numpy()) == np.arange(threads)).all()
    return inner


@pytest.mark.backends("cpu", "vulkan", "cuda")
@pytest.mark.options(cpu_max_num_threads=8)
def test_many_threads_activate_the_same_blocks(backend):
    rounds, threads, blocks = {"cpu": (20, 16, 4096), "vulkan": (3, 256, 8), "cuda": (1, 32, 4)}[backend]
    assert contended(rounds, threads, blocks)._num_dynamically_allocated <= blocks + 32


@pytest.mark.backends("cpu")
@pytest.mark.options(cpu_max_num_threads=8)
def test_threads_that_take_over_each_others_claims_agree_on_the_block(backend, monkeypatch):
    monkeypatch.setattr(allocator, "_ROUNDS_BEFORE_TAKEOVER", 2)
    contended(20, 16, 4096)


def test_a_claim_whose_thread_never_comes_back_is_taken_over(backend, monkeypatch):
    monkeypatch.setattr(allocator, "_ROUNDS_BEFORE_TAKEOVER", 8)
    x = qd.field(qd.i32)
    blocks = qd.root.pointer(qd.i, 2)
    blocks.dense(qd.i, 4).place(x)
    qd._storage.memory.write(blocks._level.table.array, np.array([[-1, 0, 0]], np.int32))

    @qd.kernel
    def add():
        for n in range(64):
            x[n % 4] += 1

    add()
    assert x.to_numpy().tolist() == [16] * 4 + [0] * 4


@pytest.mark.backends("cpu")
def test_launches_from_several_python_threads_share_blocks(backend):
    x = qd.field(qd.i32)
    blocks = qd.root.pointer(qd.i, 50_000)
    blocks.dense(qd.i, 2).place(x)

    @qd.kernel
    def add(which: int):
        for block in range(50_000):
            x[2 * block + which % 2] += 1

    for _ in range(10):
        blocks.deactivate_all()
        threads = [threading.Thread(target=add, args=(which,)) for which in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert (x.to_numpy() == 2).all()
