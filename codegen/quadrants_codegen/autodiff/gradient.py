"""The driver of reverse mode: runs its steps in order, and returns the kernels that compute a kernel's gradient.

y[i] = sin(x[i])   ->   g = y.grad[i]; y.grad[i] = 0; x.grad[i] += cos(x[i]) * g
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from quadrants_codegen.analysis.effects import effects_of
from quadrants_codegen.analysis.uniformity import is_known_at_launch
from quadrants_codegen.autodiff.activity import active_values
from quadrants_codegen.autodiff.atomics import with_simple_atomics
from quadrants_codegen.autodiff.dry_run import DryRunPlan, DryRunRecorder
from quadrants_codegen.autodiff.exits import without_branches_around_parallel_loops, without_exits
from quadrants_codegen.autodiff.footprints import Footprint, loop_bounds
from quadrants_codegen.autodiff.liveness import AdjointLiveness
from quadrants_codegen.autodiff.loads import with_fewer_loads
from quadrants_codegen.autodiff.prepare import flattened
from quadrants_codegen.autodiff.recording import PrimalRecorder
from quadrants_codegen.autodiff.reverse import ReverseOptions, Reverser
from quadrants_codegen.autodiff.scatters import with_gathers, with_sums_in_registers
from quadrants_codegen.autodiff.spectra import separate_spectra
from quadrants_codegen.autodiff.stores import remove_needless_stores
from quadrants_codegen.autodiff.structure import Structure
from quadrants_codegen.autodiff.to_be_recorded import ToBeRecorded
from quadrants_codegen.autodiff.workspaces import Workspace
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Kernel, Node, Region, walk, writes
from quadrants_codegen.passes.simplify import simplified
from quadrants_codegen.target import Unsupported


@dataclass
class Gradient:
    """The kernels of reverse mode for one primal kernel, with the workspaces that they need.

    Each kernel names only the buffers that it uses, among the primal's, their adjoints and the workspaces.
    """

    adjoint: Kernel | None = None  # None if the kernel passes no gradient on.
    # The kernel that records values for the adjoint, or None if none is needed. Under a tape it runs in place of the
    # primal. Otherwise it is a dry run, which runs just before the adjoint.
    recording: Kernel | None = None
    workspaces: list[Workspace] = field(default_factory=list)
    # The recording kernel writes here the shape that each workspace of unknown shape should have had.
    sizes: Workspace | None = None
    needed: Footprint = field(default_factory=lambda: Footprint(()))  # What the adjoint reads of the primal's arrays.
    loop_bounds: dict[Node, tuple[Node, Node]] = field(default_factory=dict)  # `needed` is evaluated with these.


def gradient_of(
    kernel: Kernel,
    adjoints: Mapping[Buffer, Buffer],
    aliases: Mapping[Buffer, Buffer],
    is_taped: bool,
    options: ReverseOptions,
) -> Gradient:
    """Differentiates a kernel in reverse mode, for a launch under a tape or for a bare `kernel.grad`.

    `adjoints` maps each array that has a gradient to the buffer that holds it. `aliases` merges buffers that are the
    same array.
    """
    body = flattened(kernel, aliases)
    is_written = any(writes(node) and node.attr in adjoints for node in walk(body))
    # If a bare `.grad` meets a kernel that only returns a number, that number is the output, and its adjoint starts as
    # 1. Such a kernel would otherwise have no gradient.
    is_seeded = not is_taped and not is_written and len(kernel.results) == 1 and kernel.results[0].type.is_float
    if not is_written and not is_seeded:
        return Gradient()
    seeded = list(kernel.results) if is_seeded else []
    outputs = [*adjoints, *seeded]
    # An `atomic_min` or `atomic_max` stays if threads share its cell. It also stays without a tape, since as a load and
    # a store it would overwrite a value that its gradient needs.
    body = with_simple_atomics(body, outputs, lambda atomic, is_shared: is_shared or not is_taped, is_taped)
    body = with_fewer_loads(simplified(without_exits(body)), adjoints)
    active = active_values(body, adjoints, outputs) | set(outputs)
    liveness = AdjointLiveness(Structure(body), active)
    _check_order(liveness)
    if is_taped:
        recorder = PrimalRecorder(ToBeRecorded(liveness))
    else:
        recorder = DryRunRecorder(DryRunPlan(liveness, adjoints))
    recording = recorder.body() if recorder.is_needed() else None

    separate_spectra(body, active, is_reverse=True)
    structure = Structure(body)  # The recorder has inserted nodes, so the analysis must run again.
    reverser = Reverser(
        AdjointLiveness(structure, active), adjoints, recorder.substitutes, recorder.candidates, options
    )
    adjoint = simplified(reverser.reverse(seeded))
    remove_needless_stores(adjoint)
    adjoint, temporaries = with_gathers(with_sums_in_registers(adjoint, options.is_fast), options.is_fast)

    sizes = recorder.sizes if recorder.measured else None
    workspaces = [*recorder.workspaces, *temporaries]
    buffers = [*kernel.buffers, *adjoints.values(), *(each.buffer for each in (*workspaces, recorder.sizes))]
    gradient = Gradient(_kernel(kernel, ".grad", adjoint, buffers), None, workspaces, sizes)
    if recording is not None:
        gradient.recording = _kernel(kernel, "" if is_taped else ".dry_run", recording, buffers)
        gradient.recording.results = kernel.results if is_taped else []
    # The adjoint loads these from the primal's own arrays, so a tape must protect their cells from later launches.
    reloaded = (node for node in recorder.analysis.needed if node.op is ops.LOAD and node not in recorder.substitutes)
    gradient.needed = Footprint(reloaded)
    gradient.loop_bounds = loop_bounds(structure)
    return gradient


def _kernel(original: Kernel, suffix: str, body: Region, buffers: list[Buffer]) -> Kernel:
    """Returns a kernel with this body and no results, which keeps only those of `buffers` that it uses."""
    body = without_branches_around_parallel_loops(simplified(body))
    used = effects_of(body).buffers
    return replace(
        original, name=original.name + suffix, body=body, buffers=[b for b in buffers if b in used], results=[]
    )


def _check_order(liveness: AdjointLiveness) -> None:
    """Refuses the two kinds of loop whose reverse would run in the wrong order.

    One is a serial loop around a parallel loop. The other is a parallel loop whose iterations read each other's writes.
    """
    structure = liveness.structure
    for node in structure.paths:
        if node.op is ops.PARALLEL and structure.loops(node):
            raise Unsupported(
                "A loop of qd.graph has no gradient. Launch its body from a Python loop under a qd.ad.Tape.",
                structure.loops(node)[0].position,
            )
        if node.op is ops.LOAD and node.attr.space is Space.GLOBAL and node in liveness.swept:
            for write in structure.writes[node.attr]:
                if _is_race(structure, node, write):
                    raise Unsupported(
                        f"This reads a cell of `{node.attr.name}` that another iteration of the parallel loop writes, "
                        "so it has no gradient. Write to another array, or use qd.loop_config(serialize=True).",
                        node.position,
                    )


def _is_race(structure: Structure, load: Node, write: Node) -> bool:
    """Returns whether every iteration writes what a neighbour reads, as in `x[i + 1] = x[i]`."""
    loop = structure.parallel(load)
    if not loop or loop in structure.communicating or structure.paths[load] != structure.paths[write]:
        return False
    # A race is certain only if both accesses stand directly in the loop's body, under no condition.
    if structure.paths[load][-1][0] is not loop:
        return False
    # For each axis, the distance from the iteration that reads a cell to the one that writes it.
    shifts: dict[int, int] = {}
    for first, second in zip(load.indices, write.indices):
        a, b = structure.linear[first], structure.linear[second]
        shift = a.constant - b.constant
        inner = ((term, factor) for term, factor in a.terms if structure.contains(loop, term))
        # Along each axis of the array, both indices must be the same constant for the whole loop, or else one index of
        # the loop plus a constant. For any other form no race can be proved.
        match [(term, factor) for term, factor in inner if not is_known_at_launch(term)]:
            case [] if a == b:
                pass
            case [(term, 1)] if term.op is ops.INDEX and a.terms == b.terms:
                if shifts.setdefault(term.attr, shift) != shift or abs(shift) >= _length(loop, term.attr):
                    return False
            case _:
                return False
    return any(shifts.values())


def _length(loop: Node, axis: int) -> int:
    """Returns the number of iterations along an axis. If that is known only at launch, it is taken to be two."""
    begin, end = loop.args[2 * axis : 2 * axis + 2]
    return int(end.attr) - int(begin.attr) if begin.op is end.op is ops.CONST else 2
