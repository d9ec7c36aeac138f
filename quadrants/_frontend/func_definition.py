"""`@qd.func` and its variants, and the tracing of a call: how a func receives its arguments and returns its result.

A func's body is traced where it is called. `func_outlining.py` then moves that code into a function of the IR if it
can, so that later calls with the same signature need not be traced.
"""

import ast
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext
from functools import partial
from types import MethodType
from typing import Any, TypeVar, cast, overload

from quadrants._errors import QuadrantsSyntaxError, QuadrantsTypeError, QuadrantsUnsupportedError
from quadrants._frontend.binding import check_array
from quadrants._frontend.func_outlining import TracedFunc, emit_call, note_caller, reuse, trace_function
from quadrants._frontend.signatures import NoSignature, Signature
from quadrants._frontend.source import Source, is_library
from quadrants._frontend.statements import Statements
from quadrants._lang.annotations import NDArray, annotations_of, is_template, resolved_annotations
from quadrants._lang.arrays import ArrayView
from quadrants._lang.choice import common_type, merge
from quadrants._lang.dtypes import DataType, TupleType, ValueType, value_type
from quadrants._lang.functions import as_annotated
from quadrants._lang.matrix import Matrix
from quadrants._lang.matrix_type import MatrixType
from quadrants._lang.places import Cell, declare, load
from quadrants._lang.promotion import to_node
from quadrants._lang.references import TakesReferences
from quadrants._lang.struct import Struct, StructType
from quadrants._lang.struct_arrays import StructArrayView, checked_type
from quadrants._lang.trace import MAX_INLINE_DEPTH, MAX_NESTING, LoopOptions, OutsideKernel, Trace, state
from quadrants._lang.values import NUMBERS, Container, Scalar, describe, is_array, place_of
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Space
from quadrants_codegen.ir.nodes import Node, Region, const
from quadrants_codegen.ir.types import u1

_Function = TypeVar("_Function", bound=Callable[..., Any])  # To a type checker, a func is its plain function.

_RECURSION = (
    "A @qd.func's recursion must end while compiling, under `if qd.static(...)`. To recurse to a depth that is known "
    "only at run time, use @qd.real_func."
)
_PASSED_ON = (
    "A reference that a func passes on to itself must refer to a scalar element of an array or to a variable of the "
    "current iteration, and not to a variable from outside the parallel loop. Pass other runtime values by value."
)
_REAL_RECURSION = (
    "A real func is compiled again for each new template argument, and for each reference that is not to a scalar "
    "element or to a variable of this iteration. So these must not keep changing as it recurses."
)


class Func(TakesReferences):
    """A function that is decorated with `@qd.func`, `@qd.real_func` or `@qd.pyfunc`. Calling it in a kernel traces it.

    `is_real` marks a real func, whose loops are serial and which may recurse. `runs_in_python` marks a pyfunc.
    """

    __name__: str

    def __init__(
        self, function: Any, runs_in_python: bool = False, is_real: bool = False, requires_top_level: bool = False
    ) -> None:
        self._source = source = Source(function)
        functools.update_wrapper(self, function)
        self._runs_in_python, self._is_real, self._requires_top_level = runs_in_python, is_real, requires_top_level
        self._is_library = is_library(source.file)
        self._early_annotations = annotations_of(source.function, strict=False)

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self._source.function)

    @functools.cached_property
    def _annotations(self) -> dict[str, Any]:
        return resolved_annotations(self._source.function, self._early_annotations)

    @functools.cached_property
    def _references(self) -> set[int | str]:
        """The names and the positions of the parameters that are passed by reference."""
        found: set[int | str] = set()
        for number, name in enumerate(self._signature.parameters):
            if is_template(self._annotations.get(name)) or (name == "self" and name not in self._annotations):
                found |= {number, name}
        return found

    def by_reference(self, parameter: int | str) -> bool:
        return parameter in self._references

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<func {self.__name__}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Traces a call: reuses the code of an earlier call with the same signature, or else traces the body."""
        trace = state.trace
        if trace is None:
            if self._runs_in_python:
                return self._source.function(*args, **kwargs)
            raise OutsideKernel(
                f"`{self.__name__}` is a @qd.func, which only a kernel or another func can call. "
                "To call it from Python too, make it a @qd.pyfunc."
            )
        # A recursion under runtime branches would reach the general limit on nesting first. It is stopped a few levels
        # earlier, so that the message can name recursion as the cause.
        if len(trace.calls) >= MAX_INLINE_DEPTH or (trace.depth >= MAX_NESTING - 8 and self._is_being_traced(trace)):
            raise QuadrantsUnsupportedError(self._explain_depth(trace, args, kwargs))
        if self._requires_top_level and trace.depth:
            raise QuadrantsSyntaxError(
                f"`{self.__name__}` has parallel loops of its own, so it must be called at the top level of a kernel, "
                "outside every runtime loop and branch."
            )
        given = self._arrange(args, kwargs)
        start = len(trace.b.region)
        parameters = {name: self._receive(name, value) for name, value in given}
        signature = Signature(trace.b.region[start:])
        try:
            key = self._key(trace, signature, parameters)
        except NoSignature:
            start = len(trace.b.region)
            result = self._trace(trace, parameters)
            note_caller(trace.b.region[start:], trace.b.position)
            return result
        traced: TracedFunc | None = trace.functions.get(key)
        if traced and traced.is_open and self._is_real:
            self._begin_recursion(traced)
            trace.can_fail = True  # The stack may be too small.
            return emit_call(trace, traced, signature, start)
        if traced and traced.is_reusable(trace):
            return reuse(trace, traced, signature, start)
        # A plain func has called itself, and a real func between the two calls may yet end the recursion. So the func
        # is traced again, under a key that leaves the open entry alone.
        if traced and traced.is_open:
            key = key, len(trace.calls)
        return trace_function(
            trace, self.__name__, key, signature, start, partial(self._trace, trace, parameters), self._is_library
        )

    def _explain_depth(self, trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """Returns the message for a call that is nested too deeply, which names the argument at fault if one is."""
        limit = f"Calls are nested deeper than the limit of {MAX_INLINE_DEPTH} calls or {MAX_NESTING} branches."
        if not self._is_real:
            return f"{limit} {_RECURSION}"
        for name, value in self._arrange(args, kwargs):
            if name in self._references and self._is_being_traced(trace):
                start = len(trace.b.region)
                received = self._receive(name, value)
                try:
                    Signature(trace.b.region[start:]).key_of_reference(received)
                except NoSignature:
                    return f"`{self.__name__}` is recursive, so it cannot take this argument for `{name}`. {_PASSED_ON}"
        return f"{limit} {_REAL_RECURSION}"

    def _arrange(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterable[tuple[str, Any]]:
        """Returns the name of each parameter with its argument, with keywords and defaults resolved."""
        code = self._source.function.__code__
        if not kwargs and len(args) == code.co_argcount == len(self._signature.parameters):
            return zip(self._signature.parameters, args)
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise QuadrantsSyntaxError(f"In this call of `{self.__name__}`: {error}.") from None
        bound.apply_defaults()
        return bound.arguments.items()

    def _key(self, trace: Trace, signature: Signature, parameters: dict[str, Any]) -> Hashable:
        """Returns the key that calls must share in order to share code.

        Raises `NoSignature` if this call cannot share.
        """
        if trace.loop_options != LoopOptions():  # A pending `qd.loop_config` applies to the func's first loop.
            raise NoSignature
        # The code depends on whether a parallel loop is open, and on whether the func's own loops are serial.
        context = trace.parallel is None, self._is_real or trace.depth > 0
        keys = (
            signature.key_of_reference(thing) if name in self._references else signature.key_of(thing)
            for name, thing in parameters.items()
        )
        return self, *context, *keys

    def _trace(self, trace: Trace, parameters: dict[str, Any], traced: TracedFunc | None = None) -> Any:
        """Emits the func's body at the current position, and returns its result."""
        trace.calls.append(trace.b.position)
        # One more level of depth makes a real func's loops serial.
        with trace.inside(trace.b.region) if self._is_real else nullcontext():
            result = self._run(trace, parameters)
        if traced and traced.is_recursive and (type := value_type(self._annotations.get("return"))):
            trace.b.position = self._source.header
            # The recursive calls already expect a runtime value for each leaf of the annotated type. Passing each leaf
            # through a variable makes even a constant into one.
            leaves = [declare("result", Scalar(to_node(x, t))) for x, t in zip(type._flatten(result), type._leaves())]
            result = type._assemble(Scalar(load(leaf).node) for leaf in leaves)
        trace.b.position = trace.calls.pop()
        return result

    def _begin_recursion(self, traced: TracedFunc) -> None:
        """Prepares a real func for a call of itself.

        Its body is unfinished, so the annotation must give the result's type.
        """
        type = value_type(self._annotations.get("return"))
        if type is None and any(isinstance(node, ast.Return) and node.value for node in ast.walk(self._source.tree)):
            raise QuadrantsSyntaxError(
                f"`{self.__name__}` is recursive, so it needs an annotation for its result, such as `-> qd.f32`."
            )
        traced.is_recursive = True
        traced.function.results = tuple(type._leaves() if type else ())
        # These nodes are only placeholders, which `emit_call` replaces by the call's results.
        traced.result = type and type._assemble(Scalar(Node(ops.RESULT, leaf)) for leaf in type._leaves())

    def _is_being_traced(self, trace: Trace) -> bool:
        """Returns whether a call inside this func's own body is being traced, which means that it recurses."""
        return any(
            call and (call.file, call.function) == (self._source.file, self._source.name) for call in trace.calls
        )

    def _receive(self, name: str, value: Any) -> Any:
        """Returns what the body sees of an argument: the caller's place for a reference, and otherwise a copy."""
        if name in self._references:
            place = place_of(value)
            if self._is_real and isinstance(place, Cell) and place.buffer.space is not Space.SHARED:
                # With its indices passed by value, any element of the array gives the same signature.
                indices = tuple(load(declare("index", Scalar(k))).node for k in place.indices)
                return Cell(place.buffer, indices, place.loop)
            return place or (declare(name, value) if isinstance(value, Struct) else value)
        annotation = self._annotations.get(name)
        if self._signature.parameters[name].kind in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD):
            return value
        if isinstance(annotation, NDArray):
            if not is_array(value):
                raise QuadrantsSyntaxError(f"`{name}` of `{self.__name__}` must be an array, not {describe(value)}.")
            if isinstance(value, ArrayView):
                # Upstream leaves the rank unchecked in a func, so the annotation is compared with itself.
                ndim = annotation.ndim or 0
                check_array(name, annotation, value._buffer.type, value.element_shape, ndim, QuadrantsTypeError)
                value = value._clamped(annotation.boundary == "clamp")
            elif isinstance(value, StructArrayView):
                type = checked_type(name, annotation, value._struct_type, annotation.ndim or 0, QuadrantsTypeError)
                value = value._as(type, annotation.boundary == "clamp")
        value, wanted = load(value), value_type(annotation)
        if isinstance(wanted, StructType) and isinstance(value, wanted._class):
            wanted = None  # A struct of a derived type keeps its members and its methods.
        value = _as_parameter(name, value, wanted)
        return declare(name, as_annotated(value, wanted) if wanted and self._is_real else value)

    def _run(self, trace: Trace, parameters: dict[str, Any]) -> Any:
        """Walks the func's body, and returns one result that merges the values of its `return` statements."""
        b = trace.b
        outcomes: list[tuple[Region, Any]] = []

        def on_return(value: Any) -> None:
            value = _as_result(value, value_type(self._annotations.get("return")))
            # The type of the result is known only after the last `return`. So an `if True` leaves an empty region here,
            # into which `merge` later emits the stores.
            with b.when(const(u1, True)):
                outcomes.append((b.region, value))

        def on_end() -> bool:
            """Makes a real func fail the launch if it ends without its result.

            Returns whether the end is still reachable.
            """
            results = [value for _, value in outcomes]
            if not (self._is_real and results and (type := common_type(results))):
                return True
            b.position = self._source.header
            trace.check(const(u1, False), f"`{self.__name__}` reached its end without returning a value.")
            on_return(type._filled(0))
            return False

        body = Statements(self._source, trace, on_return, self._is_library)
        for name, thing in parameters.items():
            body.names.define(name, thing)
        reaches_end, has_branches = body.run_function(on_end)
        if all(value is None for _, value in outcomes):
            if reaches_end and not outcomes and value_type(self._annotations.get("return")):
                b.position = self._source.header
                raise QuadrantsSyntaxError(f"`{self.__name__}` is annotated with a result, but has no `return`.")
            return None
        if reaches_end or any(value is None for _, value in outcomes):
            b.position = self._source.header
            raise QuadrantsSyntaxError(f"`{self.__name__}` returns a value on some paths only. Return one on each.")
        if has_branches:
            return merge(outcomes)()
        # The only `return` is the last statement, so its value needs no merging, and its region is dropped.
        assert b.region[-1].op is ops.IF
        b.region.pop()
        return outcomes[0][1]


def _as_parameter(name: str, value: Any, type: ValueType | None) -> Any:
    """Converts an argument to its annotated type.

    As in upstream, a matrix has its shape checked but keeps its dtype.
    """
    if isinstance(type, MatrixType) and not isinstance(value, (list, tuple)):
        if not isinstance(value, Matrix) or not type._matches(value.shape):
            raise QuadrantsSyntaxError(f"`{name}` must be {type}, not {describe(value)}.")
        return value
    return as_annotated(value, type) if type else value


def _as_result(value: Any, type: ValueType | None) -> Any:
    """Casts a result to its annotated scalar type. Upstream ignores other annotations, so programs have wrong ones."""
    if isinstance(type, TupleType) and isinstance(value, (tuple, list)) and len(value) == len(type.items):
        return tuple(map(_as_result, value, type.items))
    fits = isinstance(type, DataType) and isinstance(value, (Scalar, Container, *NUMBERS))
    return as_annotated(value, type) if type and fits else value


@overload
def func(fn: _Function, *, is_real_function: bool = False, requires_top_level: bool = False) -> _Function: ...
@overload
def func(*, is_real_function: bool = False, requires_top_level: bool = False) -> Callable[[_Function], _Function]: ...
def func(
    fn: Callable[..., Any] | None = None, *, is_real_function: bool = False, requires_top_level: bool = False
) -> Any:
    """Marks a function that kernels and other funcs call.

    Arguments are copied, unless their parameter is annotated with `qd.template()`. With `requires_top_level`, a call
    inside a runtime loop or branch is refused, since the func's own loops would not be parallel there.
    """
    make = functools.partial(Func, is_real=is_real_function, requires_top_level=requires_top_level)
    return make if fn is None else make(fn)


def real_func(fn: _Function) -> _Function:
    """Marks a func whose loops are never parallel, and which may recurse to a depth that is known only at run time."""
    return cast(_Function, Func(fn, is_real=True))


def pyfunc(fn: _Function) -> _Function:
    """Marks a func that Python code can call too. Outside a kernel, it runs as plain Python."""
    return cast(_Function, Func(fn, runs_in_python=True))
