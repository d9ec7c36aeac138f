"""The scheduler for the threads of one block.

Each thread runs alone until it stops. Within a subgroup, the threads that are earliest in program order go on first, so
threads that diverge at a branch reconverge after it. The subgroups take turns, and wait for each other only at block
barriers.
"""

from dataclasses import dataclass

from quadrants_codegen.ir.interpreter.shared_races import SharedRaceDetector
from quadrants_codegen.ir.interpreter.threads import (
    SHARED_DETECTOR,
    SUBGROUP_SIZE,
    THREAD,
    BasicBlock,
    Fault,
    Registers,
    StopKind,
    StopPoint,
    advance,
)


@dataclass(slots=True)
class _Thread:
    """A thread of the block, which is stopped at `stop`."""

    registers: Registers
    stop: StopPoint
    resumes_at: BasicBlock

    def resume(self) -> None:
        self.stop, self.resumes_at = advance(self.resumes_at, self.registers)


def run_block(start: BasicBlock, register_sets: list[Registers]) -> None:
    """Runs the threads of a block from `start` until all have ended, given the registers of each."""
    races = SharedRaceDetector(len(register_sets))
    for number, registers in enumerate(register_sets):
        registers[THREAD], registers[SHARED_DETECTOR] = number, races
    threads = [_Thread(registers, *advance(start, registers)) for registers in register_sets]
    subgroups = [threads[first : first + SUBGROUP_SIZE] for first in range(0, len(threads), SUBGROUP_SIZE)]
    while True:
        moved = [_take_turn(subgroup) for subgroup in subgroups]  # A generator would stop at the first that moves.
        if any(moved):
            continue
        waiting = [thread for thread in threads if thread.stop.reason is StopKind.BARRIER]
        if not waiting:
            return
        _check_all_arrived(min((thread.stop for thread in waiting), key=lambda stop: stop.order), threads)
        races.pass_barrier()
        for thread in waiting:
            thread.resume()


def _take_turn(subgroup: list[_Thread]) -> bool:
    """Resumes each thread of a subgroup that can go on, and returns whether there was any.

    Those are the threads that are spinning, and the threads at the earliest stop if that stop is a subgroup's.
    """
    live = [thread for thread in subgroup if thread.stop.reason not in (StopKind.END, StopKind.QUIT)]
    moving = [thread for thread in live if thread.stop.reason is StopKind.SPIN]
    earliest = min((thread.stop for thread in live), key=lambda stop: stop.order, default=None)
    if earliest and earliest.reason is StopKind.SUBGROUP:
        met = {lane: thread for lane, thread in enumerate(subgroup) if thread.stop is earliest}
        if earliest.exchange:
            earliest.exchange({lane: thread.registers for lane, thread in met.items()})
        moving += met.values()
    for thread in moving:
        thread.resume()
    return bool(moving)


def _check_all_arrived(barrier: StopPoint, threads: list[_Thread]) -> None:
    """Raises `Fault` unless every thread is at `barrier`, apart from the threads that have ended early."""
    expected = {number: thread for number, thread in enumerate(threads) if thread.stop.reason is not StopKind.QUIT}
    if missing := [number for number, thread in expected.items() if thread.stop is not barrier]:
        cause = (
            f"only {len(expected) - len(missing)} of the block's {len(expected)} threads reach this barrier: thread "
            f"{missing[0]} passes it by. Move the barrier out of the branch or loop in which the threads differ."
        )
        raise Fault(cause, barrier.node.position if barrier.node else None)
