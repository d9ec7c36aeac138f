"""Launches, their arguments and their limits; threads, forks and exits."""

import dataclasses
import gc
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from quadrants._config import Arch, Config
from quadrants._devices import vulkan
from quadrants._devices.base import DeviceArray, address_of
from quadrants._devices.vulkan import memory as memory_module
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Message, Position, Space
from quadrants_codegen.ir.nodes import const
from quadrants_codegen.ir.types import f16, f32, f64, i32, i64, u1, u8
from quadrants_codegen.target import Unsupported
from tests.vulkan.kernels import Sketch, without


def on_device(device, size):
    return DeviceArray(device.allocate(4 * size), 0, np.dtype(np.int32), (size,), (4,))


def contents(array):
    return array.memory.read(0, 4 * array.shape[0]).view(np.int32).tolist()


def adding(target, source):
    k = Sketch()
    with k.parallel(target.shape[0]) as i:
        k.access(ops.ATOMIC_ADD, k.array(target), [i], k.read(source, i))
    return k


def run_script(body, **environment):
    prelude = """
        import os, sys, threading, numpy as np
        from quadrants._devices import vulkan
        from tests.vulkan.test_device import *
    """
    script = textwrap.dedent(prelude) + f"os.environ.update({environment})\n" + textwrap.dedent(body)
    command = [sys.executable, "-W", "ignore", "-c", script]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_launches_do_not_wait_and_run_in_order(device, monkeypatch):
    a, b = on_device(device, 300), on_device(device, 300)
    device.sync()
    with monkeypatch.context() as patch:
        patch.setattr(device.queue, "_wait", lambda ticket: pytest.fail("a launch waited"))
        adding(a, np.ones(300, np.int32)).run(device)
        for _ in range(5):
            adding(b, a).run(device)
            adding(a, b).run(device)
    assert (contents(a), contents(b)) == ([89] * 300, [55] * 300)


def test_only_small_launches_on_a_busy_device_share_a_submission(device, monkeypatch):
    small, large = (adding(on_device(device, n), on_device(device, n)) for n in (1, 1 << 13))
    device.sync()
    submit, tickets = device.queue.submit, []
    monkeypatch.setattr(device.queue, "submit", lambda: tickets.append(submit()) or tickets[-1])
    monkeypatch.setattr(device.queue, "_retire_finished", lambda: None)  # The device never catches up.
    counts = []
    for k in (small, small, small, large):
        k.run(device)
        counts.append(len(tickets))
    assert counts == [1, 1, 1, 2]


def test_the_device_never_sees_a_host_address(device, monkeypatch):
    """On lavapipe that would work by accident."""
    pushed, dispatch = [], device.queue.dispatch
    monkeypatch.setattr(device.queue, "dispatch", lambda *args: (pushed.append(args), dispatch(*args)))
    target, source = np.zeros(9, np.int32), np.arange(9, dtype=np.int32)
    adding(target, source).run(device)
    [(_, _, words, in_use)] = pushed
    addresses = {word for word in memoryview(words).cast("Q") if word > 9}
    assert len(addresses) == 2 and addresses.isdisjoint(map(address_of, (target, source)))
    assert all(any(0 <= address - m.address < m.nbytes for m in in_use) for address in addresses)
    assert {type(memory.range) for memory in in_use} == {memory_module.BufferRange}
    assert target.tolist() == source.tolist()


@pytest.mark.parametrize("beyond", [0, 1, 600])
def test_arguments_that_do_and_do_not_fit_in_push_constants(device, beyond):
    k, count = Sketch(), device.target.pushed_words - 4 + beyond
    total = k.cast(k.scalar(u1, True), i64)
    for number in range(count):
        total = k(ops.ADD, total, k.scalar(i64, 2**40 - number))
    k.kernel.results.append(Buffer("result", i64, Space.SCRATCH))
    k.store(k.kernel.results[0], total)
    assert k.run(device) == [1 + sum(2**40 - number for number in range(count))]


def test_equal_code_shares_a_pipeline(device):
    first, second = (adding(np.zeros(77, np.int32), np.zeros(77, np.int32)).load_on(device) for _ in range(2))
    assert first.tasks[0].code[0] is second.tasks[0].code[0]


def test_any_thread_may_compile_and_launch(device):
    total = on_device(device, 50)

    def work(step):
        own = np.zeros(50 + step, np.int32)
        for _ in range(10):
            adding(total, np.full(50, step, np.int32)).run(device)
            adding(own, np.full(50 + step, step, np.int32)).run(device)
        return set(own.tolist())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(1, 5))) == [{10}, {20}, {30}, {40}]
    assert contents(total) == [100] * 50


def test_launches_leak_nothing(device):
    k = adding(np.zeros(300_000, np.int32), np.ones(300_000, np.int32))

    def census():
        k.run(device)
        device.sync()
        return sum(
            isinstance(thing, memory_module.BufferRange | memory_module.BufferAllocation) for thing in gc.get_objects()
        )

    gc.collect()
    before = census()
    for _ in range(10):
        k.run(device)
    assert census() <= before


def test_the_users_text_stays_text(device, capsys):
    nasty = 'é" %main\n; OpKill \\ \u2028'
    k, x = Sketch(nasty), np.array([1.5], np.float16)
    k.position = Position("file", nasty, 1, 0, 1, 0)
    for name in (nasty, "main", "1", "f16", "", "loop_1"):
        tile = Buffer(name, f16, Space.LOCAL, (2,))
        with k.count(const(i32, 0), const(i32, 2)) as j:
            k.store(tile, k.load(k.array(x, name), [const(i32, 0)]), [j])
        value = k.load(tile, [k.scalar(i32, 1)])
        k.emit(ops.PRINT, args=(value,), attr=Message((nasty, (f16, ".1f"))))
    k.run(device)
    assert capsys.readouterr().out == f"{nasty}1.5" * 6


@pytest.mark.parametrize(
    ("type", "feature"),
    [(f64, "shaderFloat64"), (f16, "shaderFloat16"), (u8, "storageBuffer8BitAccess"), (u1, "shaderInt8")],
    ids=str,
)
def test_a_type_that_the_device_lacks_is_refused(device, type, feature):
    k = Sketch()
    k.position = Position("file", "kernel", 7, 0, 7, 0)
    k.record(const(type, 1), const(i32, 0), 1)
    with pytest.raises(Unsupported, match=f"lacks the feature {feature}") as caught:
        k.run(without(device, feature))
    assert caught.value.position.line == 7


def test_wide_atomics_need_their_feature(device):
    k = Sketch()
    with k.parallel(4) as i:
        k.record(k.access(ops.ATOMIC_MUL, k.array(np.zeros(())), [], 2), i, 4)
    with pytest.raises(Unsupported, match="does not support atomic_mul on f64 in global memory"):
        k.run(without(device, "Int64Atomics"))


def test_the_limits_are_the_devices_own(device):
    def sketch(block_dim, cells):
        k, tile = Sketch(), Buffer("tile", f32, Space.SHARED, (cells,))
        with k.parallel(1, block_dim) as i:
            k.store(tile, 3, [const(i32, cells - 1)])
            return k, k.record(k.load(tile, [const(i32, cells - 1)]), i, 1)

    threads, cells = device.queue.adapter.max_block_dim, device.queue.adapter.max_shared_bytes // 4
    k, out = sketch(threads, cells)
    k.run(device)
    assert out == 3
    with pytest.raises(Unsupported, match=f"allows {threads} threads"):
        sketch(threads + 1, 1)[0].run(device)
    with pytest.raises(Unsupported, match=f"allows {4 * cells:,}"):
        sketch(1, cells + 1)[0].run(device)


def test_a_local_array_that_would_crash_the_driver_is_refused_where_it_cannot_move(device):
    k, table = Sketch(), Buffer("table", i32, Space.LOCAL, (1 << 16,))
    k.store(table, 1, [k.scalar(i32, 0)])
    k.record(k.load(table, [k.scalar(i32, 0)]), const(i32, 0), 1)
    with pytest.raises(Unsupported, match="each thread needs 262,144 bytes of local memory, but vulkan allows 65,536"):
        k.run(without(device, "storageBuffer8BitAccess"))


def test_the_identity_covers_all_that_the_compiler_is_told(device):
    other = without(device, "shaderFloat16")
    identities = {device.identity, other.identity}
    numbers = [field.name for field in dataclasses.fields(device.target) if field.type is int]
    for name in numbers:
        other.target = dataclasses.replace(device.target, **{name: 2})
        identities.add(other.identity)
    assert len(identities) == len(numbers) + 2 > 2


def test_a_driver_that_caps_loops_is_warned_about(device, monkeypatch):
    monkeypatch.setattr(vulkan, "loop_cap", lambda queue: 65535)
    with pytest.warns(RuntimeWarning, match="ends a thread's loops after 65,535 iterations"):
        assert vulkan.open_device(Config(Arch.vulkan)) is device


def test_a_forked_child_gets_an_error_and_the_parent_exits_with_work_queued(device):
    output = run_script("""
        device = vulkan.open_device(None)
        k = adding(on_device(device, 1 << 20), on_device(device, 1 << 20))
        k.run(device)
        holder = threading.Thread(target=device.launching.acquire)  # As if it were in the middle of a launch.
        holder.start(), holder.join()
        if os.fork() == 0:
            device.sync()
            for step in (lambda: k.run(device), lambda: device.allocate(8), lambda: vulkan.open_device(None)):
                try:
                    step()
                except Exception as error:
                    print(error)
            sys.exit()
        assert os.wait()[1] == 0
        device.launching = threading.RLock()
        for _ in range(5):
            k.run(device)
    """)
    assert output.count("Vulkan does not survive fork()") == 3


def test_a_forked_child_exits_with_its_own_status_and_output(device, tmp_path):
    """With an empty shader cache, Mesa has a thread that writes to it."""
    output = run_script(
        """
        adding(*[on_device(vulkan.open_device(None), 1 << 20) for _ in range(2)]).run(vulkan.open_device(None))
        if os.fork() == 0:
            print("child")
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        """,
        MESA_SHADER_CACHE_DIR=str(tmp_path),
        QD_VULKAN_VALIDATE="0",
    )
    assert output == "child\n7\n"


def test_without_a_driver_there_is_a_reason_and_still_a_compiler():
    output = run_script(
        """
        print(adding(np.zeros(1, np.int32), np.zeros(1, np.int32)).text(vulkan.offline_target()))
        try:
            vulkan.open_device(None)
        except vulkan.DeviceUnavailable as error:
            print(error)
        """,
        VK_ICD_FILENAMES="/nonexistent.json",
        VK_DRIVER_FILES="/nonexistent.json",
        QD_VULKAN_VALIDATE="0",
    )
    assert "OpEntryPoint GLCompute" in output and "Install your GPU's driver" in output
