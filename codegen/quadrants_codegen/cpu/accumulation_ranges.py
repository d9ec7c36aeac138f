"""Finds the range of an array's first axis that a loop accumulates into, so that only this range is privatised.

    for i in x:                     =>      accumulation_range t, t {force}
        force[t, p[i]] += f                 for i in x:
                                                force[t, p[i]] += f

The loop may use the rest of the array in any way. The analysis needs logical indices, which are gone by the time that
`privatise_arrays` runs, so it leaves its result in a node before the loop.

An array that is filled from the front, as the pool of a sparse field is, may get a *speculative* range, which a few
accumulations exceed.

Requires: indices are logical.
"""

from dataclasses import replace

from quadrants_codegen.analysis.linear import LinearForms
from quadrants_codegen.analysis.uniformity import is_known_at_launch
from quadrants_codegen.cpu.ops import ACCUMULATION_RANGE
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, Property, accesses, const, extent, used_values
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i64
from quadrants_codegen.target import Lowering, compiler_pass


def is_accumulation(access: Node, used: set[Node]) -> bool:
    """Returns whether an access is a commutative atomic whose old value nothing uses."""
    return access.op.combines is not None and access not in used


@compiler_pass(requires=[Property.TASK, Property.LOGICAL])
def find_accumulation_ranges(kernel: Kernel, lowering: Lowering) -> Kernel:
    """Puts an `accumulation_range` before the loop for each array whose range is certain, or can be guessed."""
    if not any(node.op.combines for node in kernel.nodes()):
        return kernel
    b = Builder()
    used = used_values(kernel.body)
    linear = LinearForms()
    for array, nodes in accesses(kernel.body).items():
        if array.space is not Space.GLOBAL or len(array.shape) < 2:
            continue
        inside = [node.args[0] for node in nodes if is_accumulation(node, used)]
        # All first indices must differ only by constants, as `t` and `t + 1` do, so that they can be ordered here.
        if not inside or len({linear[node.args[0]].terms for node in nodes}) > 1 or not is_known_at_launch(inside[0]):
            continue
        first = min(inside, key=lambda index: linear[index].constant)
        last = max(inside, key=lambda index: linear[index].constant)
        outside = (linear[node.args[0]].constant for node in nodes if not is_accumulation(node, used))
        if not any(linear[first].constant <= other <= linear[last].constant for other in outside):
            top = b(ops.SUB, extent(array, 0), 1)
            ends = (b(ops.MAX, b(ops.MIN, b.cast(b.rematerialise(index), i64), top), 0) for index in (first, last))
            b.emit(ACCUMULATION_RANGE, args=tuple(ends), attr=array)
    kernel = replace(kernel, body=[*b.region, *kernel.body])
    return _SpeculativeRanges(kernel, used).kernel(kernel) if any(map(_bound_of, used)) else kernel


def _bound_of(index: Node) -> Node | None:
    """Returns the bound that an index seldom exceeds, if the index has the hint USUAL_BOUND, and otherwise None."""
    # Such an index has the form `min(x, max(x, bound))`.
    return index.args[1].args[1] if Hint.USUAL_BOUND in index.hints else None


class _SpeculativeRanges(Rewriter):
    """Turns the usual bound of an array's first index into a speculative range, and drops the ops that carried it."""

    def __init__(self, kernel: Kernel, used: set[Node]) -> None:
        super().__init__()
        self.bounds: dict[Buffer, Node] = {}
        for array, nodes in accesses(kernel.body).items():
            if not array.shape or not all(is_accumulation(node, used) for node in nodes):
                continue
            bound, *others = {_bound_of(node.args[0]) for node in nodes}
            # All accesses must have the same bound, and it must be computed before the loop.
            if bound and not others and bound in kernel.body:
                self.bounds[array] = bound

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        b = self.b
        if node.op is ops.MIN and Hint.USUAL_BOUND in node.hints:
            return args[0]
        if node.op is ops.PARALLEL:
            for array, bound in self.bounds.items():
                last = b(ops.MIN, b.cast(self.values[bound], i64), b(ops.SUB, extent(array, 0), 1))
                ends = const(i64, 0), b(ops.MAX, last, 0)
                b.emit(ACCUMULATION_RANGE, args=ends, attr=array, hints=(Hint.USUAL_BOUND,))
        return self.copy(node, args)
