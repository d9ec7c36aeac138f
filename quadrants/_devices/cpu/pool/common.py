"""What all parts of the pool use: its global variable, the state of a launch, and names that differ between systems."""

import ctypes
from typing import NamedTuple

from quadrants._devices.cpu.pool.structures import PoolState
from quadrants_codegen.abi import HEAD
from quadrants_codegen.cpu.host import HostFunction, Order, Record, Value, WordTable
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Word
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import Type, i32, i64


class CLibrary(NamedTuple):
    """What differs between the C libraries: the type `long`, and the names of some functions."""

    long: Type
    yield_core: str
    get_time: str
    write: str


def c_library(f: HostFunction) -> CLibrary:
    if "windows" in f.processor.triple:
        return CLibrary(i32, "SwitchToThread", "_timespec64_get", "_write")
    return CLibrary(i64, "sched_yield", "timespec_get", "write")


def pool_state(f: HostFunction) -> Record:
    return Record(f, PoolState, f.global_variable("pool", ctypes.sizeof(PoolState)))


def head_word(f: HostFunction, pack: Term, role: str) -> Term:
    """Loads one of the words with which every argument pack begins."""
    return WordTable(f, pack)[HEAD.index(Word(role))]


def is_stopped(launch: Record) -> Term:
    """Returns whether an exception or a lack of memory has stopped the launch."""
    return launch.atomic("stop_reason").load(Order.RELAXED).ne(0)


def minimum(first: Term, second: Value) -> Term:
    return first.apply(ops.MIN, first, second)


def maximum(first: Term, second: Value) -> Term:
    return first.apply(ops.MAX, first, second)


def divide(dividend: Term, divisor: Value) -> Term:
    """Divides, rounding down. The dividend must not be negative, and the divisor must be positive."""
    return dividend.apply(ops.QUOTIENT, dividend, divisor)


def divide_up(dividend: Term, divisor: Value) -> Term:
    return divide(dividend + (divisor - 1), divisor)


def lowest_bit(bits: Term) -> Term:
    """Returns the position of the lowest set bit of a word that is not 0."""
    return 63 - bits.apply(ops.CLZ, bits & -bits).cast(i64)
