"""The native form of `variant_of`: finds which arrays overlap, and writes the key of the variant.

The arrays are sorted by address, starting from their order at the last launch, so the usual cost is linear. If the
address ranges of two arrays intersect but their elements may interleave, the executor calls the Python function
`PlanRecord.share`. That function's argument is a `bytes` of words: for each of the two arrays, its number and then its
words of the argument pack.
"""

from quadrants._devices.launcher.arrays import ANY, CONTIGUOUS
from quadrants._devices.launcher.descriptors import Permission
from quadrants._devices.launcher.machine import Machine
from quadrants._devices.launcher.records import CONTENDED, OVERLAPS, SHORT_EXTENT
from quadrants_codegen.abi import FEWEST_ROWS, LONGEST_SHORT_AXIS
from quadrants_codegen.cpu.host import Record, WordTable
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, u8


def write_key(m: Machine) -> None:
    """Emits code that writes the variant's key to `m.key`, in the format that `records.py` describes."""
    f, count = m.f, m.plan["array_count"]
    with f.count(0, count) as number:
        wanted, info = m.array_record(number), m.info_of(number)
        overlaps = info["overlaps_itself"].ne(0) & wanted["permission"].eq(Permission.WRITE)
        # A member of a record array always has the contiguity ANY, as in `variants._contiguity`.
        contiguity = wanted["pitch_bytes"].ne(0).select(count.constant(ANY), info["contiguity"])
        key = f.variable(contiguity + overlaps.select(count.constant(OVERLAPS), 0))
        with f.when(wanted["short_word"].ne(0)):
            extent, outer_extent = m.pack[wanted["short_word"]], m.pack[wanted["short_word"] - 1]
            is_short = (extent <= LONGEST_SHORT_AXIS) & (outer_extent >= FEWEST_ROWS)
            key.set(key + is_short.select(extent * SHORT_EXTENT, 0))
        # An array with only one word is a field, whose shape and strides are compiled in, so it has nothing to record.
        f.poke(m.key + number, (wanted["word_count"] > 1).select(key, CONTIGUOUS).cast(u8))
    with f.when(m.plan["order"].ne(0)):
        _sort(m, count)
        # Each array is compared with the later ones that begin before it ends.
        with f.count(0, count) as position:
            first = m.order[position]
            end = m.info_of(first)["end"]
            with f.count(position + 1, count) as later:
                second = m.order[later]
                f.break_if(m.info_of(second)["begin"] >= end)
                _mark_if_shared(m, first, second)
    # The context variable has a value only on a created stream.
    with f.when(m.plan["current_stream"].ne(0)):
        found = WordTable(f, f.reserve(8))
        m.require(f.call("PyContextVar_Get", m.plan["current_stream"], 0, found.address, result=i32).eq(0))
        with f.when(found[0].ne(0)):
            m.release(found[0])
            f.poke(m.key, f.peek(m.key, u8) | CONTENDED)


def _sort(m: Machine, count: Term) -> None:
    """Emits an insertion sort of the arrays' numbers by address, into `m.order` and into the plan.

    The sort runs no Python code, so the GIL, or the critical section of the launch, protects the plan's copy.
    """
    f, kept = m.f, WordTable(m.f, m.plan["order"])
    with f.count(0, count) as position:
        number, gap = kept[position], f.variable(position)
        begin = m.info_of(number)["begin"]
        with f.loop():
            f.break_if(gap.eq(0))
            f.break_if(m.info_of(m.order[gap - 1])["begin"] <= begin)
            m.order[gap] = kept[gap] = m.order[gap - 1]
            gap.set(gap - 1)
        m.order[gap] = kept[gap] = number


def _mark_if_shared(m: Machine, first: Term, second: Term) -> None:
    """Emits code that marks two arrays as overlapping if they share an element and either of them is written.

    The second array is known to begin within the address range of the first.
    """
    f = m.f
    records = m.array_record(first), m.array_record(second)
    one, other = m.info_of(first), m.info_of(second)
    is_written = records[0]["permission"].eq(Permission.WRITE) | records[1]["permission"].eq(Permission.WRITE)
    with f.when(is_written & one["is_on_device"].eq(other["is_on_device"]) & (other["begin"] < other["end"])):
        have_no_gaps = one["contiguity"].eq(CONTIGUOUS) & other["contiguity"].eq(CONTIGUOUS)
        # Intersecting ranges certainly share an element if neither array has gaps, or if both have the same first
        # element.
        shares = f.variable(have_no_gaps | m.pack[records[0]["word"]].eq(m.pack[records[1]["word"]]))
        # Two captured fields may interleave, but they never share an element.
        may_share = records[0]["captured"].eq(0) | records[1]["captured"].eq(0)
        with f.when(~shares & may_share & ~_are_disjoint_members(m, *records)):
            shares.set(_ask_python(m, first, second))
        with f.when(shares):
            for number in (first, second):
                f.poke(m.key + number, f.peek(m.key + number, u8) | OVERLAPS)


def _are_disjoint_members(m: Machine, first: Record, second: Record) -> Term:
    """Emits a test of whether two arrays occupy disjoint bytes of records of one size, as members of one array do."""
    # A size is never negative, so `are_apart` starts as false.
    size, are_apart = first["pitch_bytes"], m.f.variable(first["pitch_bytes"] < 0)
    with m.f.when(size.ne(0) & size.eq(second["pitch_bytes"])):
        distance = m.pack[second["word"]] - m.pack[first["word"]]  # After the sort, this is not negative.
        # The remainder is the second member's offset from the first, within one record.
        distance -= size * size.apply(ops.QUOTIENT, distance, size)
        are_apart.set((distance >= first["member_bytes"]) & (distance + second["member_bytes"] <= size))
    return are_apart


def _ask_python(m: Machine, first: Term, second: Term) -> Term:
    """Emits a call of `PlanRecord.share`, which does the exact test of whether two arrays share an element."""
    f, records = m.f, (m.array_record(first), m.array_record(second))
    question = f.call("PyBytes_FromStringAndSize", 0, (records[0]["word_count"] + records[1]["word_count"] + 2) * 8)
    m.require(question.ne(0))
    place = f.call("PyBytes_AsString", question)
    for number, record in zip((first, second), records):
        f.poke(place, number)
        f.call("memcpy", place + 8, m.pack.address_of(record["word"]), record["word_count"] * 8)
        place += (record["word_count"] + 1) * 8
    answer = m.call(m.plan["share"], question)
    m.release(question)
    return m.truth(answer)
