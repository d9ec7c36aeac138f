"""What each rank runs under `mpiexec`: `python -m tests.pipes.ranks BACKEND SCENE...`."""

import contextlib
import hashlib
import importlib
import sys
import types

import numpy as np
from mpi4py import MPI

import quadrants as qd
from quadrants._cli import main
from tests.pipes import programs
from tests.pipes.programs import EAST, NORTH, SHAPE, WEST

world = MPI.COMM_WORLD
rank, last = world.rank, world.size - 1
TILE = np.zeros(SHAPE, np.int32)


def say(text):
    sys.stdout.write(f"{text}\n")
    sys.stdout.flush()


@contextlib.contextmanager
def raises(kind, match=""):
    """Importing pytest would take each rank longer than most scenes do."""
    caught = types.SimpleNamespace()
    try:
        yield caught
    except kind as error:
        caught.value = error
        assert match in str(error), error
    else:
        raise AssertionError(f"rank {rank} raised no {kind.__name__}")


def chain(**options):
    return qd.GridPipe((1, world.size), qd.i32, SHAPE, slots=2, comm=world, **options)


def pass_east(pipe, count=7):
    for n in range(count):
        tile = pipe.pop(EAST) if rank else TILE + n
        assert (tile == n + rank).all()
        if rank < last:
            pipe.push(EAST, tile + 1)


def sweeps():
    x, digests = programs.sweep_input((3, 4), np.float32), set()
    for slots in (1, 3):
        pipe, out = qd.GridPipe((3, 4), qd.f32, SHAPE, slots=slots, comm=world), np.zeros((3, 4, 2), np.float32)
        programs.sweep(pipe, x, out)
        assert [cell for cell in np.ndindex(3, 4) if out[cell].any()] == pipe.cells()
        whole = world.allreduce(out)
        np.testing.assert_allclose(whole, programs.swept(x), rtol=1e-4)
        digests.add(hashlib.sha256(whole).hexdigest()[:16])
    if not rank:
        say(f"digest {digests}")


def examples():
    assert main(["example", "feed_forward", "--tokens", "90", "--slots", str(world.size)]) == 0
    assert main(["example", "heat", "--size", "37", "--steps", "30"]) == 0
    sys.stdout.flush()


def compile_ahead():
    """So that the ranks of later runs find the code in the cache."""
    programs.check_is_as_new(qd.GridPipe((2, 2), qd.i32, SHAPE))


def faults():
    pipe = qd.GridPipe((2, 2), qd.i32, SHAPE, slots=2, comm=world)
    for fault in programs.FAULTS:
        with raises(qd.GridPipeError) as caught:
            programs.run_orders(pipe, fault[0])
        programs.check_error(caught.value, *fault)
        programs.check_is_as_new(pipe)

    orders = {(0, 0): [(programs.PUSH, EAST)], (0, 1): [(programs.POP, NORTH)], (1, 1): [(programs.ASSERT, 0)]}
    with raises(qd.QuadrantsAssertionError if rank == last else qd.GridPipeError, match="as ordered"):
        programs.run_orders(pipe, orders)
    programs.check_is_as_new(pipe)

    with raises(qd.GridPipeError if rank else TypeError, match="must be an array"):
        programs.run_orders(pipe, {}) if rank else programs.obey(pipe, "no array", None)
    programs.check_is_as_new(pipe)


def from_python():
    pipe, patient, hasty = chain(), chain(), chain(timeout=0.2)
    pass_east(pipe)

    with raises(qd.GridPipeError, match="deadlock") as caught:  # It spans two pipes.
        pipe.pop(EAST) if rank else patient.pop(WEST)
    assert (caught.value.code, caught.value.cell) == (0x301, (0, 0))
    assert all(f"cell (0, {n}) waits" in str(caught.value) for n in range(world.size))
    pass_east(pipe)

    for code, misuse in ((0x103, lambda: pipe.push(WEST, TILE)), (0x205, lambda: pipe.pop(EAST, cell=(0, 1)))):
        with raises(qd.GridPipeError) as caught:
            pipe.pop(EAST) if rank else misuse()
        assert (caught.value.code, caught.value.filename) == (code, __file__)
        pass_east(pipe)

    with raises(qd.GridPipeError if rank else ZeroDivisionError, match="division by zero"), pipe:
        pipe.pop(EAST) if rank else 1 / 0
    world.barrier()
    pass_east(pipe)

    world.barrier()
    if rank:
        with raises(qd.GridPipeError, match="timeout"):
            hasty.pop(EAST)
    world.barrier()
    if not rank:
        with raises(qd.GridPipeError, match="timeout"):
            pipe.pop(WEST)
    pass_east(pipe)

    with raises(qd.GridPipeError, match="same pipe"):
        qd.GridPipe((2, 2), qd.i32, SHAPE, slots=1 + rank, comm=world)
    with raises(qd.GridPipeError if rank else ValueError, match="slots must be"):
        qd.GridPipe((2, 2), qd.i32, SHAPE, slots=min(rank, 1), comm=world)
    with raises(ValueError, match="cannot give a cell to each"):
        qd.GridPipe((1, 1), qd.i32, SHAPE, comm=world)


def _outlive(ending):
    pipe = chain()
    if not rank:
        pipe.push(EAST, TILE)
        return ending()
    pipe.pop(EAST)
    try:
        pipe.pop(EAST)
    except qd.GridPipeError as error:
        say(f"caught {error}")


def early_exit():
    _outlive(sys.exit)


def early_finalize():
    _outlive(MPI.Finalize)


def crash():
    _outlive(lambda: 1 / 0)


def crash_before_a_barrier():
    chain()
    sys.modules["quadrants._pipe.mpi"]._ABORT_AFTER = 0.2
    world.barrier() if rank else 1 / 0


if __name__ == "__main__":
    for scene in sys.argv[2:]:
        if sys.argv[1] in ("vulkan", "cuda"):
            importlib.import_module(f"tests.{sys.argv[1]}.hooks").install()
        qd.init(arch=getattr(qd, sys.argv[1]), enable_fallback=False)
        globals()[scene]()
    say("done")
