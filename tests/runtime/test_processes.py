"""Threads, forks and the disk cache."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quadrants as qd
from quadrants._cli import main
from quadrants._devices.cpu import CpuDevice
from tests.optional import needs_posix
from tests.programs import printed_by


@qd.kernel
def weigh(a: qd.types.ndarray(), weight: qd.template()) -> int:
    total = 0
    for i in a:
        total += a[i] * weight
    return total


def test_threads_allocate_compile_and_launch_at_once(backend):
    gate, size = threading.Barrier(4), 50_000 if backend == "cpu" else 20

    def work(number):
        gate.wait()
        a = qd.ndarray(qd.i32, size)
        a.fill(number)
        return {weigh(a, number % 2 + 1) for _ in range(40 if backend == "cpu" else 3)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{size * n * (n % 2 + 1)} for n in range(4)]


@needs_posix
def test_a_forked_child_compiles_while_its_parent_was_compiling():
    script = """
import gc, itertools, os, threading, time, quadrants as qd
qd.init()
done = threading.Event()

@qd.kernel
def count(n: int, period: qd.template()) -> int:
    total = 0
    for i in range(n):
        total += i % period
    return total

def keep_compiling():
    for period in itertools.takewhile(lambda _: not done.is_set(), itertools.count(4)):
        count(1, period)
        time.sleep(0.001)

threading.Thread(target=keep_compiling).start()
for _ in range(3):
    time.sleep(0.03)
    if not os.fork():
        print(count(3_000_000, 3), gc.isenabled(), flush=True)
        os._exit(0)
    os.wait()
done.set()
"""
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60).stdout == b"3000000 True\n" * 3
    )


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """`run(weight)` starts afresh, checks the result, and says whether the kernel was compiled."""
    monkeypatch.delenv("QD_OFFLINE_CACHE")
    compile, compiled = CpuDevice.compile, []
    monkeypatch.setattr(CpuDevice, "compile", lambda *args: compiled.append(1) or compile(*args))
    qd.init(offline_cache=False)  # The thread pool's own code stays out of the folder.

    def run(weight, **options):
        compiled.clear()
        qd.init(**{"offline_cache_file_path": run.folder} | options)
        assert weigh(np.ones(5, np.int32), weight) == 5 * weight
        return bool(compiled)

    run.folder = tmp_path / "cache"
    yield run
    qd.reset()


def test_the_cache_serves_only_equal_kernels(cache):
    assert [cache(2), cache(2), cache(3), cache(2, debug=True), cache(2, offline_cache=False)] == [1, 0, 1, 1, 1]


@needs_posix
def test_only_the_user_can_read_the_cache(cache):
    cache(2)
    assert not any(path.stat().st_mode & 0o077 for path in (cache.folder, *cache.folder.iterdir()))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"ELF", b"ELK").replace(b"\xc3", b"\xcc")),
        lambda path: path.write_bytes(b""),
        pytest.param(lambda path: path.chmod(0o666), marks=needs_posix),
    ],
    ids=["cut", "changed", "empty", "writable by others"],
)
def test_a_doubtful_entry_is_replaced(cache, damage):
    cache(2)
    for path in cache.folder.iterdir():
        damage(path)
    assert [cache(2), cache(2)] == [True, False]


def test_an_entry_under_another_name_is_a_miss(cache):
    cache(2), cache(3)
    paths = list(cache.folder.iterdir())
    contents = [path.read_bytes() for path in paths]
    for path, others in zip(paths, contents[1:] + contents[:1]):
        path.write_bytes(others)
    assert cache(2) and cache(3)


def test_a_folder_that_cannot_be_made_is_harmless(cache):
    cache.folder.touch()
    assert cache(2) and cache(2)


def test_the_cache_is_bounded_and_can_be_cleared(cache, capsys):
    cache(2)
    limit = 3 * sum(path.stat().st_size for path in cache.folder.iterdir())
    for weight in range(3, 9):
        cache(weight, offline_cache_max_size_of_files=limit)
    assert 0 < sum(path.stat().st_size for path in cache.folder.iterdir()) <= limit
    count = len(os.listdir(cache.folder))
    (cache.folder / "notes.txt").write_text("not ours")
    assert main(["cache", "--path", str(cache.folder)]) == 0
    assert f"{count} entries" in capsys.readouterr().out
    assert main(["cache", "clear", "--path", str(cache.folder)]) == 0
    assert os.listdir(cache.folder) == ["notes.txt"]


def test_a_warm_start_imports_no_pass_and_no_emitter(tmp_path):
    program = f"""
        import sys
        qd.init(arch=qd.cpu, offline_cache=True, offline_cache_file_path={str(tmp_path / "cache")!r})

        @qd.kernel
        def fill(x: qd.types.ndarray()):
            for i in x:
                x[i] = i

        fill(x := np.zeros(4, np.int32))
        modules = ["passes.simplify", "passes.inline", "analysis.sharing", "llvm.emitter"]
        print(x.sum(), sum(f"quadrants_codegen.{{name}}" in sys.modules for name in modules))
    """
    assert [printed_by(tmp_path, program) for _ in range(2)] == ["6 4", "6 0"]
