"""Compiles and launches a kernel's adjoint and its recording kernel, and allocates their workspaces."""

import copy
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from quadrants._ad.launches import Operands, workspace_input
from quadrants._ad.variables import ArrayVariable, SavedBox, adjoint_variable, allocate
from quadrants._runtime.plan import BoundArguments
from quadrants._runtime.prebound import CallValues
from quadrants._runtime.specialisation import Specialisation
from quadrants._storage import memory
from quadrants._storage.memory import Shape
from quadrants_codegen.autodiff.footprints import Box, Intervals
from quadrants_codegen.autodiff.gradient import gradient_of
from quadrants_codegen.autodiff.reverse import ReverseOptions
from quadrants_codegen.autodiff.workspaces import InitialContents
from quadrants_codegen.ir.attributes import Buffer

Grads = Sequence[ArrayVariable | None]  # The gradient of each array of a launch, or None for an array that has none.
Logs = Mapping[Buffer, ArrayVariable]  # The workspaces that a recording kernel has filled for its adjoint.


class _GradientSizes(NamedTuple):
    """What follows from one launch's integer arguments: the adjoint's footprint, and the shapes of the workspaces."""

    needed: list[tuple[int, Box]]  # The number of each array that the adjoint reads, with a box around those cells.
    logs: dict[Buffer, Shape]
    temporaries: dict[Buffer, Shape]  # The workspaces that only the adjoint uses.


class _CompiledGradient:
    """The recording kernel and the adjoint of one kernel, for one choice of the arrays that have gradients."""

    def __init__(self, operands: Operands, grads: Grads, aliases: tuple[tuple[int, int], ...], is_taped: bool) -> None:
        session = operands.specialisation.session
        added = operands.companion_buffers(grads, "grad")
        options = ReverseOptions(
            session.config.fast_math, session.config.checks_derivatives, session.device.target.subgroup_size
        )
        adjoints = {buffer: adjoint for buffer, (adjoint, _) in added.items()}
        buffers = operands.kernel.buffers
        # The position of each buffer in the list of a launch's variables followed by their gradients.
        self.numbers = {each: number for number, each in enumerate((*buffers, *map(adjoints.get, buffers)))}
        kernel = operands.kernel
        if body_for_gradient := operands.specialisation.translation.body_for_gradient:
            kernel = replace(kernel, body=body_for_gradient(is_taped))
        gradient = self.gradient = gradient_of(kernel, adjoints, operands.renaming(aliases), is_taped, options)
        self.workspaces = {each.buffer: each for each in (*gradient.workspaces, gradient.sizes) if each}
        self.inputs = dict(added.values()) | {buffer: workspace_input(buffer) for buffer in self.workspaces}
        self.recording = operands.specialise(gradient.recording, self.inputs) if gradient.recording else None
        self.adjoint = operands.specialise(gradient.adjoint, self.inputs) if gradient.adjoint else None
        # The shape to try next, for each log whose shape only running the kernel can tell.
        self.measured = {each.buffer: (1, 1) for each in gradient.workspaces if each.shape is None}
        # The temporaries of the latest backward launch, which the next one can reuse.
        self.leftovers: dict[Buffer, ArrayVariable] = {}
        # The cache of `Adjoint._sizes`, by a launch's integer arguments.
        self.memo: dict[Hashable, _GradientSizes] = {}


class _DerivedKernel(NamedTuple):
    """A recording kernel or an adjoint, with the arrays that each of its launches has. Its workspaces follow those."""

    operands: Operands
    workspaces: list[Buffer]


class Adjoint:
    """Runs the forward and backward launches of one kernel on one set of arrays."""

    def __init__(self, operands: Operands, grads: Grads, is_taped: bool) -> None:
        self._is_taped = is_taped
        aliases = operands.aliases(grads)
        key = ("grad", is_taped, aliases, *(grad and grad.form for grad in grads))
        self._compiled = operands.derive(key, lambda: _CompiledGradient(operands, grads, aliases, is_taped))
        self.has_work = self._compiled.adjoint is not None
        self._attach(operands, grads)

    def on(self, variables: list[ArrayVariable], grads: Grads) -> "Adjoint":
        """Returns a copy that runs the same kernels on other arrays of the same forms."""
        made = copy.copy(self)
        made._attach(Operands(self._operands.specialisation, variables), grads)
        return made

    def _attach(self, operands: Operands, grads: Grads) -> None:
        """Picks, for the recording kernel and for the adjoint, the arrays and gradients that it takes."""
        self._operands = operands
        compiled = self._compiled
        given: list[Any] = [*operands.variables, *grads]

        def derived(specialisation: Specialisation) -> _DerivedKernel:
            buffers = specialisation.kernel.buffers
            variables = [given[compiled.numbers[each]] for each in buffers if each not in compiled.workspaces]
            return _DerivedKernel(Operands(specialisation, variables), buffers[len(variables) :])

        self._recording = derived(compiled.recording) if compiled.recording else None
        self._adjoint = derived(compiled.adjoint) if compiled.adjoint else None

    def needed(self, call: CallValues) -> list[tuple[int, Box]]:
        """Returns the number of each array that the adjoint of this launch reads, with a box around those cells."""
        return self._sizes(call).needed

    def needed_companions(self) -> Iterator[tuple[ArrayVariable, str]]:
        """Yields each `.grad` or `.dual` that the kernel takes as an input and its adjoint may read, with its name."""
        for buffer, variable in zip(self._operands.kernel.buffers, self._operands.variables):
            if (whole := variable.part(())[0]).is_companion and buffer in self._compiled.gradient.needed.columns:
                yield whole, buffer.name

    def _sizes(self, call: CallValues) -> _GradientSizes:
        compiled = self._compiled
        return self._operands.by_integers(call, compiled.memo, compiled.gradient.loop_bounds, self._find_sizes)

    def _find_sizes(self, intervals: Intervals) -> _GradientSizes:
        sizes = _GradientSizes(self._operands.numbered(self._compiled.gradient.needed.boxes(intervals)), {}, {})
        for buffer, workspace in self._compiled.workspaces.items():
            if workspace.shape is not None:
                shapes = sizes.temporaries if workspace.contents is InitialContents.LEFTOVERS else sizes.logs
                shapes[buffer] = tuple(intervals[size][1] for size in workspace.shape)
        return sizes

    def _allocate(self, buffer: Buffer, shape: Shape) -> ArrayVariable:
        type = buffer.type
        form = self._compiled.inputs[buffer].form
        contents = self._compiled.workspaces[buffer].contents
        dual = ArrayVariable(allocate(type, shape, True), form) if self._operands.has_duals and type.is_float else None
        return ArrayVariable(allocate(type, shape, is_zeroed=contents is not InitialContents.ANYTHING), form, dual)

    def forward(self, call: CallValues, is_silent: bool = False) -> tuple[Any, Logs]:
        """Runs the launch that must come before the adjoint, and returns the kernel's result and the logs.

        Under a tape this is the kernel's own launch. Otherwise it is the dry run, if one is needed. With `is_silent`,
        the kernel prints nothing.
        """
        compiled, operands = self._compiled, self._operands
        if not self._recording:
            if not self._is_taped:
                return None, {}
            return (operands.silent if is_silent else operands).run(call), {}
        recording, workspaces = self._recording
        # If a log turns out to be too small, the launch is undone, and is repeated with a larger one.
        written = operands.boxes(call).written if compiled.measured and self._is_taped else []
        before = [SavedBox(operands.variables[number], box) for number, box in written]
        while True:
            shapes = self._sizes(call).logs | compiled.measured
            logs = {buffer: self._allocate(buffer, shape) for buffer, shape in shapes.items()}
            result = (recording.silent if is_silent else recording).run(call, [logs[each] for each in workspaces])
            if not (sizes := compiled.gradient.sizes):
                return result, logs
            wanted = dict(zip(compiled.measured, map(tuple, memory.read(logs[sizes.buffer].value).tolist())))
            # Some room to spare saves most repeats, when a simulation's loops vary from step to step.
            compiled.measured = {each: (rows + rows // 4 + 1, columns + 1) for each, (rows, columns) in wanted.items()}
            if all(size <= room for each, shape in wanted.items() for size, room in zip(shape, shapes[each])):
                return result, logs
            for saved in before:
                saved.restore()
            # The first attempt has printed already.
            is_silent = True

    def backward(self, call: CallValues, logs: Logs) -> None:
        """Launches the adjoint, with the logs that `forward` has returned for the same call."""
        if not self._adjoint:
            return
        adjoint, workspaces = self._adjoint
        if not workspaces:
            adjoint.run(call)
            return
        leftovers = self._compiled.leftovers
        temporaries = {}
        for buffer, shape in self._sizes(call).temporaries.items():
            old = leftovers.pop(buffer, None)  # It is taken out, so that no other thread can use it meanwhile.
            fits = old and old.value.shape == shape and bool(old.dual) == self._operands.has_duals
            temporaries[buffer] = old if old and fits else self._allocate(buffer, shape)
        adjoint.run(call, [temporaries.get(each) or logs[each] for each in workspaces])
        leftovers |= temporaries


def grads_of(specialisation: Specialisation, bound: BoundArguments, with_duals: bool) -> list[ArrayVariable | None]:
    """Returns the gradient of each of a launch's arrays, or None for an array that has none."""
    companions = zip(specialisation.companions(bound, "grad"), specialisation.translation.arrays)
    return [
        None if companion is None else adjoint_variable(companion, source.element_rank, with_duals)
        for companion, source in companions
    ]
