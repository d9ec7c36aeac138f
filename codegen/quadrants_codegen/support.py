"""Generates the support matrices of the docs, which say how each target runs each op.

Each entry is found by legalising a sample of the op for the target, so the tables cannot drift from the compiler.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from quadrants_codegen.autodiff.formulas import derivatives_as_text
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Kernel, Node, scalar, walk, walk_with_callees
from quadrants_codegen.ir.ops import Effect, Op
from quadrants_codegen.ir.types import FLOATS, Type, i32, i64, u1, void
from quadrants_codegen.passes.legalize import Legalizer
from quadrants_codegen.spirv.rules import STORAGE_FEATURES, TYPE_FEATURES
from quadrants_codegen.spirv.target import SpirvTarget, type_features
from quadrants_codegen.target import Target, Unsupported, key_of

NATIVE, CAS_LOOP, EMULATED, UNSUPPORTED = "native", "CAS loop", "emulated", "unsupported"


class Section(NamedTuple):
    """One table of the support matrix."""

    title: str
    ops: Mapping[Op, str]  # Each op has the name by which users know it.
    spaces: tuple[Space | None, ...] = (None,)
    # If this is set, the table lists no other types.
    only: tuple[Type, ...] | None = None
    has_derivatives: bool = False

    def types(self, op: Op) -> list[Type]:
        return [type for type in op.types if self.only is None or type in self.only]


def _named(*members: Op) -> dict[Op, str]:
    return {op: op.name for op in members}


_LANE_OPS = {
    ops.BLOCK_FENCE: "block.mem_fence",
    ops.GRID_FENCE: "grid.mem_fence",
    ops.BLOCK_BARRIER: "block.sync",
    ops.SUBGROUP_BARRIER: "subgroup.sync",
    ops.BALLOT: "subgroup.ballot",
    ops.SHUFFLE: "subgroup.shuffle",
}
_MATHS = ops.ABS, ops.MIN, ops.MAX, ops.FLOOR, ops.CEIL, ops.ROUND, ops.SQRT, ops.RSQRT, *ops.TRANSCENDENTALS

SECTIONS = {
    "atomics": Section("Atomics", _named(*ops.ATOMICS, ops.VOLATILE_LOAD), (Space.GLOBAL, Space.SHARED)),
    "bits": Section("Bit counts", _named(ops.POPCNT, ops.CLZ)),
    "fences": Section("Fences, barriers and subgroups", _LANE_OPS),
    "maths": Section("Maths", _named(*_MATHS), only=FLOATS, has_derivatives=True),
}


class SupportEntry(NamedTuple):
    """How one target runs one op on one type."""

    status: str
    # The instructions that do the op's own work. An op that becomes a formula has none.
    instructions: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()  # The device features that it needs, besides the feature for the type itself.
    fallback: "SupportEntry | None" = None  # How a device that lacks one of those features runs the op, if it can.


def entry_of(target: Target, op: Op, type: Type, space: Space | None = None) -> SupportEntry:
    """Legalises a sample of the op, and returns what became of it."""
    node = _sample(op, type, space)
    legalizer = Legalizer(target)
    try:
        lowered = [inner for inner in walk(legalizer.region([node])) if inner.op.types]
    except Unsupported:
        return SupportEntry(UNSUPPORTED)
    statuses = {way.status for way in legalizer.used}
    if CAS_LOOP in statuses:
        status = CAS_LOOP
    else:
        status = EMULATED if statuses else NATIVE
    rules = {inner: target.rules[key_of(inner)] for inner in lowered}
    own = [rule for inner, rule in rules.items() if inner.op is op or inner.op.effect is Effect.UPDATE]
    needs = tuple(sorted({rule.needs for rule in rules.values()} - {"", TYPE_FEATURES.get(type)}))
    # Legalising again without each feature shows whether a device that lacks it has another way.
    poorer = (entry_of(_lacking(target, feature), op, type, space) for feature in needs)
    fallback = next((entry for entry in poorer if entry.status != UNSUPPORTED), None)
    instructions = tuple(dict.fromkeys(rule.instruction for rule in own))
    if fallback and (fallback.status, fallback.instructions) == (status, instructions):
        return fallback  # The feature makes no difference that the table would show, so it is not listed.
    return SupportEntry(status, instructions, needs, fallback)


def library_entry(target: Target, kernels: Collection[Kernel]) -> SupportEntry:
    """Returns the entry for a library function, given the kernels that it launches.

    The entry's `needs` include the features of every type that the kernels use.
    """
    nodes = [
        node
        for kernel in kernels
        for node in walk_with_callees(kernel.body)
        if node.op.types or node.op.effect in ops.ACCESSES
    ]
    different = {key_of(node): node for node in nodes}  # Nodes with the same key are legalised alike.
    try:
        lowered = list(walk(Legalizer(target).region(list(different.values()))))
    except Unsupported:
        return SupportEntry(UNSUPPORTED)
    used = {target.rules[key_of(node)].needs for node in lowered if node.op.types} - {""}
    needs = {feature for feature in used if library_entry(_lacking(target, feature), kernels).status == UNSUPPORTED}
    if isinstance(target, SpirvTarget):
        needs.update(feature or "" for node in lowered for _, feature in type_features(node))
    return SupportEntry(EMULATED, needs=tuple(sorted(needs - {""})))


def _sample(op: Op, type: Type, space: Space | None) -> Node:
    """Returns a node of the op whose operands are kernel arguments, so that nothing about it can be folded."""
    types = [i32, type] if op is ops.SHUFFLE else [type] * (op.arity or 0)
    if space:
        types.insert(0, i64)  # The index of the access.
    args = tuple(scalar(number, type) for number, type in enumerate(types))
    return Node(op, op.result or type, args, Buffer("cells", type, space, (64,)) if space else None)


def _lacking(target: Target, feature: str) -> Target:
    """Returns a copy of the target without the rules that need a feature."""
    poorer = copy.copy(target)
    poorer.rules = {key: rule for key, rule in target.rules.items() if rule.needs != feature}
    return poorer


# ---------------------------------------------------------------- Markdown


def backend_tables(target: Target) -> str:
    """Returns all tables for one target, with the instructions and the features of each entry."""
    parts = [_type_table()] if isinstance(target, SpirvTarget) else []
    for section in SECTIONS.values():
        columns = {
            f"{space.value.title()} memory" if space else "Lowering": (target, space) for space in section.spaces
        }
        parts.append(f"### {section.title}\n\n{_table(section, columns, _in_full)}")
    return "\n".join(parts)


def _type_table() -> str:
    """Returns the table of the Vulkan features that each type needs."""
    rows = [["Type", "To compute with it", "To keep it in global memory"]]
    for type, feature in TYPE_FEATURES.items():
        storage = STORAGE_FEATURES.get(type.bits)
        rows.append([type.name, f"`{feature}`", f"`{storage}`" if storage else "nothing more"])
    return f"### Types\n\nAn op needs the features of its type, besides those that its cell names.\n\n{_markdown(rows)}"


def comparison(section: Section, targets: Iterable[Target]) -> str:
    """Returns one table with the targets side by side."""
    columns = {
        f"{target.name}, {space.value}" if space else target.name: (target, space)
        for target in targets
        for space in section.spaces
    }
    return _table(section, columns, _in_short)


def library_table(samples: Mapping[tuple[str, str], list[Kernel]], targets: Collection[Target]) -> str:
    """Returns the table of library functions. `samples` gives the kernels that each launches for each type."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for (name, type), kernels in samples.items():
        groups.setdefault((name, *(_in_full(library_entry(target, kernels)) for target in targets)), []).append(type)
    rows = [[f"`{name}`", " ".join(types), *texts] for (name, *texts), types in groups.items()]
    return _markdown([["Function", "Types", *(target.name for target in targets)], *rows])


def _in_full(entry: SupportEntry) -> str:
    text = f"{entry.status}: {_code(entry.instructions)}" if entry.instructions else entry.status
    if entry.needs:
        text += f" with {_code(entry.needs)}"
    return f"{text}; else {_in_full(entry.fallback)}" if entry.fallback else text


def _in_short(entry: SupportEntry) -> str:
    statuses = [entry.status, *(_in_short(entry.fallback).split(" or ") if entry.fallback else ())]
    return " or ".join(dict.fromkeys(statuses))


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(
    section: Section, columns: Mapping[str, tuple[Target, Space | None]], show: Callable[[SupportEntry], str]
) -> str:
    """Returns the table of a section. The types for which an op has the same entries share a row.

    `columns` gives the target and the memory space under each heading, and `show` turns an entry into text.
    """
    rows = [["Op", "Types", *columns]]
    if section.has_derivatives:
        rows[0].append("Derivative")
    for op, name in section.ops.items():
        derivative = [_code(derivatives_as_text(op))] if section.has_derivatives else []
        groups: dict[tuple[str, ...], list[str]] = {}
        for type in section.types(op):
            texts = tuple(show(entry_of(target, op, type, space)) for target, space in columns.values())
            groups.setdefault(texts, []).append("" if type in (u1, void) else type.name)
        rows += [[f"`{name}`", " ".join(types), *texts, *derivative] for texts, types in groups.items()]
    return _markdown(rows)


def _markdown(rows: list[list[str]]) -> str:
    head, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *body))
