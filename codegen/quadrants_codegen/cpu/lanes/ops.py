"""The ops that only vector code has. The ordinary pure ops also take vectors, and then work lane by lane.

In memory a u1 is a byte, so the accesses here load and store u8 for an array of u1.
"""

from collections.abc import Callable
from dataclasses import dataclass

from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Node
from quadrants_codegen.ir.ops import Effect, Op
from quadrants_codegen.ir.types import Type, i64, u1, u8, u64, vector, void


def in_memory(type: Type) -> Type:
    """Returns the type in which values of a type are stored."""
    return u8.shaped_as(type) if type.element is u1 else type


def _types(node: Node) -> list[Type]:
    return [arg.type for arg in node.args]


def _pure(name: str, arity: int | None, fits: Callable[..., bool]) -> Op:
    """Defines a pure op. `fits` checks a node, given the type of its result and then those of its operands."""
    return Op(name, Effect.PURE, arity, fits=lambda node: fits(node.type, *_types(node)))


def _access(name: str, effect: Effect, others: Callable[[int], list[Type]]) -> Op:
    """Defines a vector load or store.

    Its operands are an offset, then those whose types `others` returns for a number of lanes, and last, for a store,
    the value.
    """
    is_store = effect is Effect.WRITE

    def fits(node: Node) -> bool:
        offset, *rest = _types(node)
        if is_store and not rest:
            return False
        cells = rest.pop() if is_store else node.type
        is_whole = cells.lanes > 0 and cells.element is in_memory(node.attr.type)
        lanes = rest[0].lanes if rest else cells.lanes
        return is_whole and offset.is_integer and not offset.lanes and rest == others(lanes)

    arity = len(others(1)) + (1 if is_store else 0)
    return Op(name, effect, arity, result=void if is_store else None, attribute=(Buffer,), fits=fits)


def _permutes(node: Node) -> bool:
    first = node.args[0].type
    is_alike = (
        len(node.args) <= 2 and set(_types(node)) == {first} and node.type is vector(first.element, len(node.attr))
    )
    return is_alike and all(0 <= lane < first.lanes * len(node.args) for lane in node.attr)


# Gives the integers in the attribute, one in each lane.
INTEGERS = Op("integers", Effect.POSITION, 0, attribute=(tuple,), fits=lambda node: node.type.lanes == len(node.attr))
SPLAT = _pure("splat", 1, lambda result, x: result.lanes > 0 and result.element is x)
EXTRACT = _pure("extract", 2, lambda result, x, lane: x.lanes > 0 and x.element is result and not lane.lanes)
INSERT = _pure("insert", 3, lambda result, x, lane, value: result is x and x.lanes > 0 and x.element is value)
# Gives the lanes that the attribute lists. The lanes of a second operand are numbered after those of the first.
PERMUTE = Op("permute", Effect.PURE, attribute=(tuple,), fits=_permutes)
# compress(x, condition) gives first the lanes of x in which the condition holds. The other lanes have any value.
COMPRESS = _pure("compress", 2, lambda result, x, condition: result is x and condition is u1.shaped_as(x))
FREEZE = _pure("freeze", 1, lambda result, x: result is x)  # Fixes each undefined lane at some value, as in LLVM.
# Gives -1 for true and 0 for false.
MASK = _pure("mask", 1, lambda result, x: result.is_signed and x is u1.shaped_as(result))
BITS = _pure("bits", 1, lambda result, x: result is u64 and x.lanes > 0 and x.element is u1)  # Lane k becomes bit k.
# Gives the position of the lowest set bit. The operand is never 0.
LOWEST_BIT = _pure("lowest_bit", 1, lambda result, x: result is i64 and x is u64)


def _condition(lanes: int) -> list[Type]:
    return [vector(u1, lanes)]


# These access consecutive cells.
WIDE_LOAD = _access("wide_load", Effect.READ, lambda lanes: [])
WIDE_STORE = _access("wide_store", Effect.WRITE, lambda lanes: [])
MASKED_LOAD = _access("masked_load", Effect.READ, _condition)  # The lanes without the condition give 0.
MASKED_STORE = _access("masked_store", Effect.WRITE, _condition)

# gather(offset, offsets, condition) loads each lane's cell from `offset + offsets[lane]`. A lane without the condition
# gives any value.
GATHER = _access("gather", Effect.READ, lambda lanes: [vector(i64, lanes), vector(u1, lanes)])


def _runs_fit(node: Node) -> bool:
    offset, offsets = _types(node)
    is_whole = node.type is vector(in_memory(node.attr.type), RUN * offsets.lanes)
    return is_whole and offset is i64 and offsets.element is i64


# gather_runs_n(offset, offsets) is like `gather`, but loads a *run* of n consecutive cells for each offset. The runs
# follow each other in the result, where each is padded to RUN lanes.
RUN = 4
GATHER_RUNS = {n: Op(f"gather_runs_{n}", Effect.READ, 1, attribute=(Buffer,), fits=_runs_fit) for n in (2, 3, 4)}


@dataclass(frozen=True)
class RunTransfer:
    """The attribute of `move_runs`, which copies a run of cells for each lane between `array` and a staging buffer.

    In the staging buffer `copy`, the runs begin `stride` cells apart, and the lowest begins at cell 0.
    """

    array: Buffer
    copy: Buffer
    shift: int  # The distance from a lane's offset to the start of its run.
    length: int
    stride: int
    is_store: bool  # Whether the runs move to the array. Otherwise they move from it.


# move_runs(offsets, condition) moves the runs of the lanes in which the condition holds.
MOVE_RUNS = Op(
    "move_runs",
    Effect.ACTION,
    2,
    result=void,
    attribute=(RunTransfer,),
    fits=lambda node: _types(node) == [vector(each, node.args[0].type.lanes) for each in (i64, u1)],
)
