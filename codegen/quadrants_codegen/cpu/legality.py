"""Vectorisation legality: decides whether a row may run in vector lanes, and records in its `Row` why not.

    for i {Row()}               =>      for i {Row(why_scalar="one iteration may read what another writes to `x`")}
        x[i] = x[i - 1] + 1                 x[i] = x[i - 1] + 1

If only a small part of the row must be scalar, that part goes into an `each_lane` instead (see `scalar_parts.py`). The
analysis needs logical indices, so this pass runs long before the vectoriser. A row with no `why_scalar` is called
*legal*.

Requires: rows are formed, and indices are logical.
Ensures: every field of the `Row` is set, apart from those that the vectoriser chooses.
"""

from collections.abc import Iterator

from quadrants_codegen.analysis.sharing import Sharing
from quadrants_codegen.analysis.waiting import Peers, waiting_loops
from quadrants_codegen.cpu.blocks.lowering import OverBlocks
from quadrants_codegen.cpu.ops import WAIT, Row, is_row
from quadrants_codegen.cpu.scalar_parts import PartIsolator, ScalarPart, scalar_nodes
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Space, Word
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, Property, walk, writes
from quadrants_codegen.target import Lowering, compiler_pass

_MOST_LOCAL_BYTES = 4096  # The most bytes of local arrays that each lane may have.


@compiler_pass(requires=[Property.TASK, Property.LOGICAL])
def check_legality(kernel: Kernel, lowering: Lowering) -> Kernel:
    return _LegalityChecker(kernel, lowering).kernel(kernel)


class _LegalityChecker(PartIsolator):
    """Copies a task, and fills in the attribute of its row."""

    def __init__(self, kernel: Kernel, lowering: Lowering) -> None:
        super().__init__()
        self.source, self.lowering = kernel, lowering

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        """Copies a node. For the row, it first decides what must stay scalar, and then records that in a new `Row`."""
        if node.op is ops.PARALLEL:
            self.has_blocks = isinstance(node.attr, OverBlocks)
            self.wanted = node.attr.vectorise  # What `loop_config` has asked for: True, False or None.
        if not is_row(node):
            return self.copy(node, args)
        sharing = self.lowering.sharing(self.source, node)
        why_scalar: str | None
        if self.wanted is False:
            why_scalar = "`loop_config` says so"
        elif self.has_blocks:
            why_scalar = "it runs as blocks"
        else:
            why_scalar = _why_scalar(node, sharing)
        if not why_scalar and (scalar := scalar_nodes(node, sharing)):
            part = ScalarPart(node, scalar)
            cause = next(iter(scalar.values()))
            if part.is_promising:
                self.part = part
                self.lowering.remark(part.statements[0], f"part of the loop runs lane by lane from here: {cause}")
            else:
                why_scalar = cause
        # Inner loops may be vectorised even if the row may not, unless threads wait for each other or run as blocks.
        is_free = not (self.has_blocks or sharing.communicates or waiting_loops([node], Peers.LANES))
        # If the vector version of a serial loop gets no lanes, the original loop runs instead.
        is_free &= Property.FUNCTION not in self.source.properties
        made = self.copy(node, args)
        made.attr = Row(
            why_scalar=why_scalar,
            likely_extents=tuple(_likely_extents(sharing)),
            is_forced=bool(self.wanted),
            allows_inner_lanes=is_free and self.wanted is not False,
        )
        return made


def _likely_extents(sharing: Sharing) -> Iterator[tuple[Word, int]]:
    """Yields a guess at the last extent of each array whose last index is always a constant, from 0 without gaps."""
    for buffer, accesses in sharing.accesses.items():
        if len(buffer.shape) > 1 and buffer.shape[-1] is None:
            columns = {node.indices[-1] for node in accesses}
            # An index that is not a constant counts as -1, which fails the test below.
            numbers = {int(column.attr) if column.op is ops.CONST else -1 for column in columns}
            if len(numbers) > 1 and numbers == set(range(len(numbers))):
                yield Word("extent", buffer, len(buffer.shape) - 1), len(numbers)


def _why_scalar(row: Node, sharing: Sharing) -> str | None:
    """Returns the reason why no part of a row may be vectorised, or None."""
    nodes = list(walk([row]))
    rare = {inner for node in nodes if Hint.RARE in node.hints for inner in node.regions[0]}
    if any(node.op is ops.REPORT and node not in rare for node in nodes):
        return "the message of one of its checks has a branch or an effect"
    if sharing.communicates or any(node.op is WAIT for node in nodes) or waiting_loops([row], Peers.LANES):
        return "its iterations may wait for each other"
    arrays = {node.attr for node in nodes if writes(node) and node.attr.space is Space.LOCAL and node.attr.shape}
    if sum(array.cells * array.type.size for array in arrays) > _MOST_LOCAL_BYTES:
        return "its local arrays are too large"
    for buffer, accesses in sharing.accesses.items():
        if buffer in sharing.aliased and any(map(writes, accesses)):
            return f"`{buffer.name}` overlaps another argument"
    return None
