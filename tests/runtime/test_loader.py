"""Loading the native executor. Each test needs a process that has not loaded it yet."""

import textwrap

from tests.optional import needs_posix
from tests.programs import finished, printed_by

# The loader's call of LLVM waits until the program opens the gate.
START = """
import os, signal, threading, time
from quadrants._devices.cpu import jit
from quadrants._runtime import loader
qd.init(arch=qd.cpu, offline_cache=False)

@qd.kernel
def increment(x: qd.types.ndarray()):
    x[0] += 1

x = np.zeros(1, np.int32)
increment(x)
compile, has_arrived, gate = jit.compile, threading.Event(), threading.Event()

def compile_at_gate(text, *processor):
    if processor:  # It is a kernel.
        return compile(text, *processor)
    has_arrived.set()
    gate.wait()
    made = compile(text)
    print("compiled", flush=True)
    return made

jit.compile = compile_at_gate

def launch(times):
    for _ in range(times):
        increment(x)

def through_python():
    return next(iter(increment._families.values()))._members[0].launches

@qd.kernel
def another():
    pass

def start_loading():
    loader._LONG_COMPILE_SECONDS = 1e-9
    another()
    assert has_arrived.wait(60)
"""


def test_a_kernel_that_is_repeated_loads_it_and_is_native_afterwards(tmp_path):
    program = """
    launch(2)
    print(has_arrived.is_set())
    gate.set()
    launch(97)
    print(x[0], through_python(), threading.active_count())
    """
    assert printed_by(tmp_path, START + textwrap.dedent(program)).split() == ["False", "compiled", "100", "4", "1"]


def test_a_program_that_compiles_for_long_gets_it_from_a_thread_before_any_kernel_is_repeated(tmp_path):
    program = """
    start_loading()
    launch(1)
    thread = next(thread for thread in threading.enumerate() if thread.name == "quadrants-loader")
    gate.set()
    thread.join()
    launch(98)
    print(x[0], through_python())
    """
    assert printed_by(tmp_path, START + textwrap.dedent(program)).split() == ["compiled", "100", "3"]


@needs_posix
def test_a_fork_waits_for_it(tmp_path):
    program = """
    start_loading()
    os.register_at_fork(before=gate.set)
    if not (child := os.fork()):
        launch(99)
        print(x[0], through_python(), flush=True)
        os._exit(0)
    print(os.waitpid(child, 0)[1])
    """
    assert printed_by(tmp_path, START + textwrap.dedent(program)).split() == ["compiled", "100", "2", "0"]


@needs_posix
def test_the_interpreter_waits_for_it_even_after_ctrl_c(tmp_path):
    program = """
    start_loading()

    def interrupt_twice():
        os.kill(os.getpid(), signal.SIGINT)
        while signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # Until the exit postpones signals.
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)
        gate.set()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_twice, daemon=True).start()
    time.sleep(60)
    """
    done = finished(tmp_path, START + textwrap.dedent(program))
    assert done.stdout.split() == ["compiled"] and "KeyboardInterrupt" in done.stderr and done.returncode == -2


def test_a_warm_start_does_not_build_it(tmp_path):
    program = f"""
    from quadrants._devices.cache import DiskCache
    from quadrants._runtime import loader
    print("quadrants._runtime.native" in sys.modules)
    loader.load(DiskCache({str(tmp_path / "cache")!r}, 1 << 30))
    print(bool(loader.make_launcher), "quadrants._devices.launcher.executor" in sys.modules)
    """
    outputs = [printed_by(tmp_path, program).split() for _ in range(2)]
    assert outputs == [["False", "True", "True"], ["False", "True", "False"]]
