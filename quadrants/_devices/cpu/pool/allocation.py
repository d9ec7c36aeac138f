"""Memory that belongs to one worker, and is freed when that worker has finished the task."""

from quadrants._devices.cpu.pool.common import divide
from quadrants._devices.cpu.pool.structures import CACHE_LINE, StopReason, Worker
from quadrants_codegen.cpu.host import HostFunction, Record, host_function
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i64, void

_LEAST_MARGIN = 4096


@host_function(Worker, i64, result=i64)
def allocate(f: HostFunction, worker: Record, size: Term) -> Term:
    """Returns memory that is aligned to a cache line, or 0 if there is none.

    The memory has an unused margin on each side, so that a write which is a little out of bounds spares the heap.
    """
    margin = divide(size, 16) + _LEAST_MARGIN
    allocation = f.call("malloc", size + 2 * margin)
    f.return_if(allocation.eq(0), 0)
    f.poke(allocation, worker["allocations"])  # The first word links to the worker's previous allocation.
    worker["allocations"] = allocation
    return (allocation + margin) & -CACHE_LINE


def free_allocations(f: HostFunction, worker: Record) -> None:
    with f.loop():
        allocation = worker["allocations"]
        f.break_if(allocation.eq(0))
        worker["allocations"] = f.peek(allocation)
        f.call("free", allocation, result=void)


@host_function(Worker, i64, result=i64)
def qd_allocate(f: HostFunction, worker: Record, size: Term) -> Term:
    """Returns memory that the worker cannot do without, such as that of its large local arrays.

    If there is none, the result is 0, and the worker ends before it has claimed any iteration. The launch can go on
    without a helper, but it stops without worker 0.
    """
    memory = allocate(f, worker, size)
    with f.when(memory.eq(0) & worker["number"].eq(0)):
        worker.follow("launch").atomic("stop_reason").compare_exchange(0, StopReason.NO_MEMORY)
    return memory
