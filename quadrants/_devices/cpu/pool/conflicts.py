"""Decides whether two launches *conflict*: both write some bytes, and one of them has plain updates there.

The compiler turns an atomic into a plain update when no other iteration of the same loop reaches its cell. That is
right only while no other launch writes the cell.
"""

from quadrants._devices.cpu.pool.common import maximum, minimum
from quadrants._devices.cpu.pool.structures import RunningLaunch
from quadrants_codegen.cpu.host import HostFunction, Record, WordTable, host_function
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import u1


@host_function(RunningLaunch, RunningLaunch, result=u1)
def conflict(f: HostFunction, first: Record, second: Record) -> Term:
    _find_intervals(f, first)
    _find_intervals(f, second)
    with (
        f.count(0, first.follow("program")["written_count"]) as i,
        f.count(0, second.follow("program")["written_count"]) as j,
    ):
        a, b = first.follow("intervals", i), second.follow("intervals", j)
        overlap = maximum(a["begin"], b["begin"]) < minimum(a["end"], b["end"])
        f.return_if(overlap & (a["has_plain_updates"] | b["has_plain_updates"]), True)
    return f.term(False, u1)


@host_function(RunningLaunch)
def _find_intervals(f: HostFunction, launch: Record) -> None:
    """Finds, once, the interval of bytes that each written array covers. A launch that is alone never needs them."""
    f.return_if(launch["has_intervals"])
    launch["has_intervals"] = True
    program, pack = launch.follow("program"), WordTable(f, launch["pack"])
    with f.count(0, program["written_count"]) as number:
        array, interval = program.follow("written", number), launch.follow("intervals", number)
        address = pack[array["address_word"]]
        begin, end = f.variable(address + array["begin"]), f.variable(address + array["end"])
        contiguous_stride = f.variable(1)
        with f.count(0, array["rank"]) as axes_done:
            axis = array["rank"] - 1 - axes_done
            extent = pack[array["first_extent_word"] + axis]
            stride = f.variable(contiguous_stride)
            with f.when(array["first_stride_word"].ne(0)):
                stride.set(pack[array["first_stride_word"] + axis])
            reach = maximum(extent - 1, 0) * stride * array["itemsize"]  # This is negative along a reversed axis.
            begin.set(begin + minimum(reach, 0))
            end.set(end + maximum(reach, 0))
            contiguous_stride.set(contiguous_stride * extent)
        interval["begin"], interval["end"] = begin, end
        interval["has_plain_updates"] = array["has_plain_updates"]
