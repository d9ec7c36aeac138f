"""The entry to the frontend: checks a kernel's parameters, and translates the kernel for one set of arguments."""

import dataclasses
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from quadrants._config import Config
from quadrants._errors import QuadrantsCompilationError, QuadrantsRuntimeTypeError, QuadrantsSyntaxError, with_article
from quadrants._frontend.binding import KernelTrace
from quadrants._frontend.checks import check_kernel
from quadrants._frontend.dataclass_arguments import is_dataclass_instance
from quadrants._frontend.diagnostics import diagnose
from quadrants._frontend.frozen import ConstantReads
from quadrants._frontend.graphs import GraphState
from quadrants._frontend.inputs import Translation
from quadrants._frontend.instrumentation import insert_checks, insert_notes
from quadrants._frontend.paths import Path
from quadrants._frontend.snapshot import Snapshot
from quadrants._frontend.source import Source, forget_trees
from quadrants._frontend.statements import Statements
from quadrants._lang.annotations import NDArray, Template, annotations_of, is_template, required, resolved_annotations
from quadrants._lang.dtypes import PUBLIC, ValueType, value_type
from quadrants._lang.places import declare
from quadrants._lang.promotion import to_node
from quadrants._lang.struct import StructType
from quadrants._lang.trace import state
from quadrants._lang.values import describe
from quadrants._storage.ndarray import Ndarray
from quadrants._storage.tensor import Tensor
from quadrants._storage.views import view_type
from quadrants._untracking import untrack
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.types import i32
from quadrants_codegen.passes.resume import FROM_THE_TOP
from quadrants_codegen.target import Target

_ARRAYS = "qd.types.ndarray(), which takes NumPy's arrays and ours"
_FIELDS = "qd.template(), which takes fields"
# For the name of a wrong annotation, the annotation that the user probably meant.
_LIKELY_MEANT = {
    **dict.fromkeys(("ndarray", "Ndarray", "NDArray", "array", "list"), _ARRAYS),
    **dict.fromkeys(("field", "Field", "ScalarField", "MatrixField"), _FIELDS),
}
_KINDS = "a type such as qd.f32, qd.types.ndarray(), qd.Tensor, a dataclass, or qd.template() for any Python object"


class Definition:
    """A function that is decorated with `@qd.kernel`, with its source, its parameters and their annotations."""

    def __init__(self, function: Any, is_graph: bool = False) -> None:
        self.source, self.is_graph = Source(function), is_graph
        self.name = self.source.name
        self.checks_purity = False  # Whether the kernel is declared pure, and has not yet been warned about.
        # The signature is not kept, since most kernels never need it again.
        signature = inspect.signature(self.source.function)
        self.names = list(signature.parameters)
        # The parameters as written, since a subclass may add a hidden one to `names`.
        self._source_names = tuple(self.names)
        # Postponed annotations that cannot be evaluated yet are still strings here.
        self._early_annotations = annotations_of(self.source.function, strict=False)
        # A method stands directly in a class, and its first parameter has no annotation. A function at the top of a
        # module counts here as a local one.
        owner = ["<locals>", *self.source.function.__qualname__.split(".")][-2]
        self.is_method = bool(self.names) and self.names[0] not in self._early_annotations and owner != "<locals>"
        if self.is_method:
            self._early_annotations[self.names[0]] = Template
        self._check(self._early_annotations, signature)

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.source.function)

    def _check(self, annotations: dict[str, Any], signature: inspect.Signature) -> None:
        """Raises unless every parameter, and the result, has an annotation that a kernel supports."""
        for name, parameter in signature.parameters.items():
            annotation = annotations.get(name)
            if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                problem = f"is {parameter.kind.description}. A kernel has only plain parameters"
            elif name not in annotations:
                problem = f"needs an annotation: {_KINDS}"
            elif not isinstance(annotation, str) and not _is_parameter_type(annotation):
                needed = _LIKELY_MEANT.get(getattr(annotation, "__name__", ""), _KINDS)
                shown = f"the function `{annotation.__name__}`" if inspect.isfunction(annotation) else repr(annotation)
                problem = f"is annotated with {shown}, but needs {needed}"
            else:
                continue
            raise QuadrantsSyntaxError(f"The parameter `{name}` of the kernel `{self.name}` {problem}.")
        result = annotations.get("return")
        if result is not None and not isinstance(result, str) and not value_type(result):
            raise QuadrantsSyntaxError(
                f"The kernel `{self.name}` can return scalars, vectors, matrices, structs, or a tuple[...] of them, "
                f"not {result!r}."
            )

    @functools.cached_property
    def annotations(self) -> dict[str, Any]:
        """The annotations of the parameters and the result, with the postponed ones evaluated."""
        if (
            resolved := resolved_annotations(self.source.function, self._early_annotations)
        ) is not self._early_annotations:
            self._check(resolved, self.signature)
        return resolved

    @functools.cached_property
    def templates(self) -> list[int]:
        """The positions of the template parameters."""
        return [number for number, name in enumerate(self.names) if is_template(self.annotations[name])]

    def arrange(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Returns one argument for each parameter, in order, with keywords and defaults resolved."""
        names = self._source_names
        missing = names[len(args) :]
        if len(args) + len(kwargs) == len(names) and all(name in kwargs for name in missing):
            return (*args, *[kwargs[name] for name in missing])
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            lacks_self = not self.is_method and args and getattr(args[0], "_is_data_oriented", False)
            hint = " A method needs `self` as its first parameter." if lacks_self and len(args) > len(names) else ""
            raise QuadrantsSyntaxError(f"In this call of `{self.name}({', '.join(names)})`: {error}.{hint}") from None
        bound.apply_defaults()
        return bound.args

    def translate(
        self, arguments: Sequence[Any], config: Config, target: Target, snapshot: Snapshot | None = None
    ) -> Translation:
        """Traces the kernel for these arguments.

        If `snapshot` is given, it records the Python state that tracing reads.
        """
        if state.trace:
            raise QuadrantsSyntaxError(f"`{self.name}` cannot be compiled while another kernel is.")
        trace = KernelTrace(self.name, config, target, snapshot, fixes_nested_numbers=False)
        try:
            return self._translate(trace, arguments)
        except QuadrantsCompilationError:
            if not trace.has_nested_numbers:
                raise
        # The error may mean that the kernel needs a number inside a plain object as a constant. So trace again, with
        # all such numbers as guarded constants.
        return self._translate(KernelTrace(self.name, config, target, snapshot, fixes_nested_numbers=True), arguments)

    def _translate(self, trace: KernelTrace, arguments: Sequence[Any]) -> Translation:
        """Binds the arguments and traces the body. Any error is turned into one that points at the user's source."""
        state.trace = trace
        try:
            is_debugged = trace.config.debug
            trace.module = self.source.function.__module__
            trace.reads = reads = ConstantReads(is_debugged) if is_debugged or self.checks_purity else None
            trace.b.position = header = self.source.header
            trace.translation.location = header.file, header.line
            trace.translation.parameters = self.names
            parameters = {name: self._bind(trace, number, arguments[number]) for number, name in enumerate(self.names)}
            try:
                self._run(trace, parameters)
            except Exception as error:
                if isinstance(error, (Warning, MemoryError)):
                    raise
                raise diagnose(error, trace) from (error if trace.config.print_full_traceback else None)
            if reads and self.checks_purity:
                self.checks_purity = not reads.warn_of_globals(self.name)
            if reads and is_debugged:
                trace.translation.frozen = reads.finish(self.name, arguments)
        finally:
            state.trace = None  # This comes first, since Ctrl-C may interrupt the next line.
            translation = trace.finish()
            forget_trees()
        untrack([translation.kernel.body], owner=translation.kernel)
        return translation

    def _bind(self, trace: KernelTrace, number: int, value: Any) -> Any:
        """Checks the argument of parameter `number`, and returns what the kernel sees of it."""
        name = self.names[number]
        annotation = self.annotations[name]
        if self.is_method and not number and not getattr(value, "_is_data_oriented", False):
            raise QuadrantsSyntaxError(
                f"The kernel `{self.name}` is a method, so the class {type(value).__name__} needs @qd.data_oriented."
            )
        if is_template(annotation) and isinstance(value, (Ndarray, np.ndarray, list, dict, set)):
            advice = "Pass a tuple" if isinstance(value, (list, dict, set)) else "Annotate it with qd.types.ndarray()"
            raise QuadrantsRuntimeTypeError(f"`{name}` is a template, which cannot be {describe(value)}. {advice}.")
        if _is_dataclass_type(annotation) and not _has_members_of(value, annotation):
            wanted = with_article(annotation.__name__)
            raise QuadrantsRuntimeTypeError(f"`{name}` must be {wanted}, not {describe(value)}.")
        return trace.bind(Path(name, number), annotation, value)

    def _run(self, trace: KernelTrace, parameters: dict[str, Any]) -> None:
        """Traces the kernel's body, and then runs the steps that need the whole kernel."""
        result = trace.translation.result = value_type(self.annotations.get("return"))
        leaves = result._leaves() if result else []
        cells = trace.kernel.results = [Buffer("result", leaf, Space.SCRATCH) for leaf in leaves]

        def on_return(value: Any) -> None:
            if (value is None) != (result is None):
                raise QuadrantsSyntaxError(_wrong_return(result))
            for cell, leaf in zip(cells, result._flatten(value) if result else ()):
                trace.b.store(cell, to_node(leaf, cell.type))

        if self.is_graph:
            trace.extension(GraphState).is_enabled = True
        body = Statements(self.source, trace, on_return)
        for name, thing in parameters.items():
            body.names.define(name, declare(name, thing) if isinstance(self.annotations[name], StructType) else thing)
        reaches_end, _ = body.run_function()
        if reaches_end and result:
            trace.b.position = self.source.header
            raise QuadrantsSyntaxError(_wrong_return(result))
        insert_notes(trace)
        check_kernel(trace)
        insert_checks(trace)
        # The kernel uses a sparse tree, whose accesses are still to be lowered.
        if trace.virtual:
            from quadrants._sparse.linking import lower_kernel  # It imports passes, which a warm start avoids.

            lower_kernel(trace.virtual)


class ResumableDefinition(Definition):
    """A kernel with `checkpoints=True`. It has an extra, hidden parameter: the label of the checkpoint to start at."""

    _LABEL = "<from_checkpoint>"

    def __init__(self, function: Any, is_graph: bool) -> None:
        super().__init__(function, is_graph)
        self.names.append(self._LABEL)
        self._early_annotations[self._LABEL] = PUBLIC[i32]

    def arrange(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return (*super().arrange(args, kwargs), FROM_THE_TOP)

    def _run(self, trace: KernelTrace, parameters: dict[str, Any]) -> None:
        trace.extension(GraphState).resume_label = to_node(parameters[self._LABEL])
        super()._run(trace, parameters)


def _wrong_return(result: ValueType | None) -> str:
    if result is None:
        return "A kernel that returns a value needs an annotation for it, such as `-> qd.f32`."
    return "This kernel is annotated with a result, so each path through it must end with `return` and a value."


def _is_dataclass_type(annotation: Any) -> bool:
    return isinstance(annotation, type) and dataclasses.is_dataclass(annotation) and annotation is not NDArray


def _has_members_of(value: Any, kind: Any) -> bool:
    return is_dataclass_instance(value) and all(hasattr(value, member.name) for member in dataclasses.fields(kind))


def _is_parameter_type(annotation: Any) -> bool:
    """Returns whether a kernel's parameter may have this annotation. A scalar or another value cannot be optional."""
    if annotation is not required(annotation):
        return not value_type(required(annotation)) and _is_parameter_type(required(annotation))
    is_array = annotation is NDArray or annotation is Tensor or isinstance(annotation, NDArray)
    is_compound = _is_dataclass_type(annotation) or view_type(annotation) is not None
    return is_array or is_compound or is_template(annotation) or value_type(annotation) is not None
