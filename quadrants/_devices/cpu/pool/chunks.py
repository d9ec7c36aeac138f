"""Deals out the iterations of a parallel loop, with work stealing.

The iterations are cut into chunks, and the chunks are divided into *ranges*, usually one for each thread. A worker
starts on its own range, whose data is still in its cache at the next launch, and then steals chunks from the other
ranges. It is given each chunk in pieces, so that it passes safepoints. A compiled task does this:

    qd_fork(worker, iterations, ...)
    while (begin := qd_claim(worker)) >= 0:
        for iteration in range(begin, qd_piece_end(worker)):
            ...
"""

from quadrants._devices.cpu.pool.common import divide, divide_up, is_stopped, lowest_bit, minimum, pool_state
from quadrants._devices.cpu.pool.helpers import open_job
from quadrants._devices.cpu.pool.safepoints import qd_safepoint
from quadrants._devices.cpu.pool.structures import MOST_RANGES, STRIPE_LOCKS, Worker
from quadrants._devices.cpu.pool.yielding import rest
from quadrants_codegen.cpu.host import HostFunction, Order, Record, host_function
from quadrants_codegen.ir.extents import MOST_ITERATIONS
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, i64, u1, u64

LEAST_SHARE = 1 << 14  # The least work, in instructions, that is worth a thread or a chunk.
LONG_LOOP = 1 << 10  # A loop with more grains than this gets helpers at once, even if its cost is unknown.

_MOST_COUNTED_GRAINS = 1 << 32  # This limit keeps the estimate of a loop's work from overflowing.
_CHUNKS_PER_THREAD = 16  # Several chunks for each thread even out the load.
_CHUNKS_PER_THREAD_AT_UNKNOWN_COST = 64
_PIECES_PER_SAFEPOINT = 16


@host_function(Worker, u64, i64, i64, i64, i64, u1, result=i64)
def qd_fork(
    f: HostFunction,
    worker: Record,
    iterations: Term,
    grain: Term,
    cost: Term,
    piece_size: Term,
    most_threads: Term,
    is_ordered: Term,
) -> Term:
    """Begins a parallel loop, and returns its number of threads. Every worker calls this, but only worker 0 decides.

    A *grain* is the number of iterations that should stay together, and `cost` is the estimated number of instructions
    in one grain, or 0 if unknown. An ordered loop starts its grains in order, as they may wait for each other.
    """
    launch = worker.follow("launch")
    f.return_if(worker["number"].ne(0), launch["threads"])
    total = minimum(iterations, MOST_ITERATIONS).cast(i64)
    launch["iterations"] = launch["chunk_size"] = total
    launch["piece_size"] = piece_size

    grains, is_cost_known = divide_up(total, grain), cost.ne(0)
    work = (minimum(grains, _MOST_COUNTED_GRAINS) * cost).cast(u64)
    shares = is_cost_known.select(divide(work, LEAST_SHARE).cast(i64), total)
    threads = minimum(minimum(pool_state(f).atomic("thread_limit").load(Order.RELAXED), most_threads), shares)
    f.return_if(threads <= 1, 1)

    # A chunk is a whole number of grains, unless that would leave some thread without one.
    per_thread = is_cost_known.select(f.term(_CHUNKS_PER_THREAD), _CHUNKS_PER_THREAD_AT_UNKNOWN_COST)
    whole_grains = divide_up(grains, minimum(threads * per_thread, shares)) * grain
    chunk_size = is_ordered.select(grain, minimum(whole_grains, divide_up(total, threads)))
    chunks = divide_up(total, chunk_size)
    ranges = is_ordered.select(1, minimum(minimum(threads, chunks), MOST_RANGES))

    launch["threads"], launch["chunk_size"] = threads, chunk_size
    launch["nonempty_ranges"] = f.term(-1, u64) >> (64 - ranges).cast(u64)
    with f.count(0, ranges) as number:
        chunk_range = launch.follow("ranges", number)
        chunk_range["next"] = divide(number * chunks, ranges)
        chunk_range["end"] = divide((number + 1) * chunks, ranges)
    f.call("memset", launch.address_of("stripe_locks"), f.term(0, i32), STRIPE_LOCKS)

    # A short loop of unknown cost gets its helpers at its first safepoint, if it lasts that long.
    with f.when(is_cost_known | (grains > LONG_LOOP)):
        open_job(f, launch)
    return threads


@host_function(Worker, result=i64)
def qd_claim(f: HostFunction, worker: Record) -> Term:
    """Returns the first iteration of the worker's next piece, or -1 if there is none or the launch has been stopped."""
    launch = worker.follow("launch")
    with f.when(worker["position"].eq(worker["chunk_end"])):
        with f.when(worker["time_lost"].ne(0)):
            rest(f, worker)
        chunk = _claim_chunk(f, worker)
        f.return_if((chunk < 0) | launch["iterations"].eq(0), -1)
        first = chunk * launch["chunk_size"]
        worker["position"] = first
        worker["chunk_end"] = first + minimum(launch["chunk_size"], launch["iterations"] - first)

    begin = worker["position"]
    length = minimum(launch["piece_size"], worker["chunk_end"] - begin)
    worker["position"] = begin + length
    worker["since_safepoint"] += length
    with f.when(worker["since_safepoint"] > launch["piece_size"] * _PIECES_PER_SAFEPOINT):
        worker["since_safepoint"] = 0
        f.return_if(qd_safepoint(f, worker), -1)
    return begin


@host_function(Worker, result=i64)
def qd_piece_end(f: HostFunction, worker: Record) -> Term:
    """Returns the iteration after the last one of the piece that the worker has just claimed."""
    return worker["position"]


@host_function(Worker, result=i64)
def _claim_chunk(f: HostFunction, worker: Record) -> Term:
    """Returns the number of a chunk that no other worker has taken, or -1 if there is none.

    The launch's `nonempty_ranges` spares each worker from trying every range before it ends. A range's bit is cleared
    a moment after its last chunk has gone, so a worker also keeps its own record of the ranges that it found empty.
    """
    launch = worker.follow("launch")
    with f.when(launch["threads"].eq(1)):  # The whole loop is chunk 0 of range 0.
        f.return_if(worker["empty_ranges"].ne(0), -1)
        worker["empty_ranges"] = 1
        f.return_(0)

    nonempty = launch.atomic("nonempty_ranges")
    with f.loop():
        candidates = nonempty.load(Order.RELAXED) & ~worker["empty_ranges"]
        f.break_if(candidates.eq(0) | is_stopped(launch))
        # The search starts at the worker's own range, and wraps around.
        from_own_range = candidates & (f.term(-1) << (worker["number"] & (MOST_RANGES - 1)))
        number = lowest_bit(from_own_range.ne(0).select(from_own_range, candidates))
        bit, chunk_range = f.term(1) << number, launch.follow("ranges", number)

        chunk, end = chunk_range.atomic("next").add(1, Order.RELAXED), chunk_range["end"]
        with f.when(chunk.eq(end - 1)):
            nonempty.clear_bits(bit, Order.RELAXED)
        f.return_if(chunk < end, chunk)
        worker["empty_ranges"] |= bit
    return f.term(-1)
