"""Runs the lanes of one block together.

Each lane runs alone until it stops. In a subgroup, the lanes that are furthest behind in the text go on first, so
lanes that part at a branch meet again after it. Subgroups take turns, and meet only at barriers.
"""

from dataclasses import dataclass

from quadrants_codegen.ir.interpreter.lanes import (
    RACES,
    SUBGROUP_SIZE,
    THREAD,
    Fault,
    Reason,
    Registers,
    Stop,
    Stretch,
    advance,
)
from quadrants_codegen.ir.interpreter.races import Races


@dataclass(slots=True)
class _Lane:
    registers: Registers
    stop: Stop
    resumes_at: Stretch

    def go_on(self) -> None:
        self.stop, self.resumes_at = advance(self.resumes_at, self.registers)


def run_block(start: Stretch, threads: list[Registers]) -> None:
    races = Races(len(threads))
    for number, registers in enumerate(threads):
        registers[THREAD], registers[RACES] = number, races
    lanes = [_Lane(registers, *advance(start, registers)) for registers in threads]
    subgroups = [lanes[first : first + SUBGROUP_SIZE] for first in range(0, len(lanes), SUBGROUP_SIZE)]
    while True:
        while sum(map(_take_turn, subgroups)):
            pass
        waiting = [lane for lane in lanes if lane.stop.reason is Reason.BARRIER]
        if not waiting:
            return
        _check_all_arrived(min((lane.stop for lane in waiting), key=lambda stop: stop.order), lanes)
        races.pass_barrier()
        for lane in waiting:
            lane.go_on()


def _take_turn(subgroup: list[_Lane]) -> bool:
    """Whether any lane could move."""
    live = [lane for lane in subgroup if lane.stop.reason not in (Reason.END, Reason.QUIT)]
    moving = [lane for lane in live if lane.stop.reason is Reason.SPIN]
    hindmost = min((lane.stop for lane in live), key=lambda stop: stop.order, default=None)
    if hindmost and hindmost.reason is Reason.SUBGROUP:
        met = {number: lane for number, lane in enumerate(subgroup) if lane.stop is hindmost}
        if hindmost.exchange:
            hindmost.exchange({number: lane.registers for number, lane in met.items()})
        moving += met.values()
    for lane in moving:
        lane.go_on()
    return bool(moving)


def _check_all_arrived(barrier: Stop, lanes: list[_Lane]) -> None:
    expected = {number: lane for number, lane in enumerate(lanes) if lane.stop.reason is not Reason.QUIT}
    if missing := [number for number, lane in expected.items() if lane.stop is not barrier]:
        cause = (
            f"only {len(expected) - len(missing)} of the block's {len(expected)} threads reach this barrier: thread "
            f"{missing[0]} passes it by. Move the barrier out of the branch or loop in which the threads differ."
        )
        raise Fault(cause, barrier.node.position if barrier.node else None)
