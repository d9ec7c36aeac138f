"""Outlining of funcs: moves the code of a traced call into a function of the IR, which later calls share.

Tracing is most of a warm start, so a func should be traced once for each signature, and not once for each call. The
first call is traced in place. If its code depends on nothing but the signature, the code becomes a function, and a
`call` takes its place. Otherwise the code stays, and the next call is traced again.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from quadrants._errors import QuadrantsUnsupportedError
from quadrants._frontend.checks import first_unreachable_use
from quadrants._frontend.signatures import Signature
from quadrants._lang.arrays import ArrayView
from quadrants._lang.matrix import Matrix, make
from quadrants._lang.places import Cell, declare, load
from quadrants._lang.struct import Struct, make_struct
from quadrants._lang.struct_arrays import StructArrayView
from quadrants._lang.trace import MAX_NESTING, LoopOptions, Trace
from quadrants._lang.values import NUMBERS, Scalar, Value
from quadrants._storage.base import Storage
from quadrants._storage.struct_storage import StructStorage
from quadrants._storage.tensor import Tensor
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Call, Function, Message, Position, Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Node, Region, slot, walk
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.types import u1, void


class _CannotOutline(Exception):
    """Raised when a func's code or result depends on the call at which it was traced."""


@dataclass(eq=False, repr=False)
class TracedFunc:
    """A func that was traced for one signature: a function of the IR, and what a call needs in order to reuse it."""

    function: Function
    signature: Signature
    # `Trace.python_calls` when tracing began. If more Python has run since, the func might read other values.
    python_calls: int
    result: Any = None  # The first call's result. Each call copies it, and replaces its runtime values.
    is_open: bool = True  # Whether the func is still being traced, so that a call is recursive.
    is_recursive: bool = False
    # What an inlined copy adds to the counts that the trace limits.
    statements: int = 0
    operations: int = 0
    nesting: int = 0

    def is_reusable(self, trace: Trace) -> bool:
        """Returns whether a call at the current position may use this function without tracing the func again."""
        fits = len(trace.calls) + trace.depth + self.nesting < MAX_NESTING  # If not, tracing reports the limit.
        return not self.is_open and fits and trace.python_calls == self.python_calls


def _is_whole_array(thing: Any) -> bool:
    """Returns whether `thing` is an array that all calls can share.

    A shared array or a `BufferView` belongs to one call.
    """
    return type(thing) in (ArrayView, StructArrayView) or isinstance(thing, (Storage, StructStorage, Tensor))


def _map_values(result: Any, change: Callable[[Scalar], Scalar], has_variable: bool = False) -> Any:
    """Returns a copy of a func's result, with `change` applied to each runtime scalar.

    If `has_variable`, each value that was loaded from a place is given a new variable as its place.
    """
    if isinstance(result, Value) and result._is_from_host:
        return result
    if type(result) in (tuple, list):
        return type(result)(_map_values(item, change, has_variable) for item in result)
    if isinstance(result, Scalar):
        made: Value = change(result)
    elif isinstance(result, Matrix):
        made = make([_map_values(entry, change) for entry in result._entries], result._shape, result._type)
    elif isinstance(result, Struct):
        made = make_struct({name: _map_values(x, change) for name, x in result._members.items()}, result._struct_type)
    elif result is None or isinstance(result, NUMBERS) or type(result) is str or _is_whole_array(result):
        return result
    else:
        raise _CannotOutline
    # A result that was read from a variable can be passed by reference.
    return load(declare("result", made)) if has_variable and result._place else made


def emit_call(trace: Trace, traced: TracedFunc, signature: Signature, start: int) -> Any:
    """Emits a `call` of the func's function, and returns its result.

    The call replaces the stores of the arguments, which are in the current region from the index `start` on.
    """
    b = trace.b
    b.region[start:] = [node for node in b.region[start:] if not signature.is_in_func(node)]
    arguments = [store.args[-1] for store in signature.stores]
    results = iter(b.call(Call(traced.function, tuple(signature.references)), arguments))

    def take(scalar: Scalar) -> Scalar:
        """Returns the call's next result. A constant or a kernel argument is not returned, but used as it is."""
        is_fixed = scalar.node.op.effect is Effect.LEAF
        return Scalar(scalar.node, None, scalar.literal) if is_fixed else Scalar(next(results))

    return _map_values(traced.result, take, has_variable=True)


def reuse(trace: Trace, traced: TracedFunc, signature: Signature, start: int) -> Any:
    """Emits a call of a func that was traced earlier, and counts its size towards the kernel's limits."""
    trace.count_statements(traced.statements)
    trace.b.count_operation(traced.operations)
    trace.func_nesting = max(trace.func_nesting, len(trace.calls) + trace.depth + traced.nesting)
    return emit_call(trace, traced, signature, start)


def trace_function(
    trace: Trace,
    name: str,
    key: Hashable,
    signature: Signature,
    start: int,
    run: Callable[[TracedFunc], Any],
    is_library: bool,
) -> Any:
    """Traces a func for a new signature, outlines the code if that is possible, and returns the call's result.

    `run` emits the func's body into the current region, and returns its result. The stores of the arguments are in that
    region from the index `start` on.
    """
    b = trace.b
    site, first_body_node = b.position, len(b.region)
    types = tuple(store.attr.type for store in signature.stores)
    function = Function(name, types, (), tuple(signature.references), [])
    traced = trace.functions[key] = TracedFunc(function, signature, trace.python_calls)
    oldest = slot("", u1).serial  # Buffers are numbered in order, so those of the func will have higher numbers.
    statements, operations, context_uses = trace.statements, b.operations, trace.context_uses
    outer_nesting = trace.func_nesting
    trace.func_nesting = level = len(trace.calls) + trace.depth

    traced.result = result = run(traced)

    traced.is_open = False
    traced.statements = trace.statements - statements
    traced.operations = b.operations - operations
    traced.nesting = trace.func_nesting - level
    trace.func_nesting = max(outer_nesting, trace.func_nesting)

    entry = [node for node in b.region[start:first_body_node] if signature.is_in_func(node)]
    body = b.region[first_body_node:]
    try:
        has_effects = trace.python_calls != traced.python_calls or trace.loop_options != LoopOptions()
        if trace.context_uses != context_uses or (has_effects and not traced.is_recursive):
            raise _CannotOutline
        _outline(traced, entry, body, oldest, site, is_library)
    except _CannotOutline:
        del trace.functions[key]
        if traced.is_recursive:
            raise QuadrantsUnsupportedError(
                f"`{name}` is recursive, so it cannot use blocks, subgroups, tiles or pipes, and runtime values must "
                "reach it through its parameters."
            ) from None
        note_caller(body, site)
        return result
    del b.region[first_body_node:]
    return emit_call(trace, traced, signature, start)


def _outline(
    traced: TracedFunc, entry: Region, body: Region, oldest: int, site: Position | None, is_library: bool
) -> None:
    """Makes `entry` and `body` the body of `traced.function`, or raises `_CannotOutline`.

    The code cannot be outlined if it uses a value of the caller, or a variable of the caller that was not passed by
    reference. `entry` holds the stores of the arguments. A local buffer whose serial number is below `oldest` is the
    caller's. `site` is the position of the call.
    """
    function, signature = traced.function, traced.signature
    visible = set(entry)
    attributes: set[Any] = set()

    def is_own(buffer: Buffer) -> bool:
        return buffer.space is Space.LOCAL and (buffer.serial > oldest or buffer in signature.variables)

    if first_unreachable_use(body, visible, attributes):
        raise _CannotOutline
    buffers = [attr for attr in attributes if type(attr) is Buffer]
    buffers += (buffer for attr in attributes if type(attr) is Call for buffer in attr.references)
    if not all(buffer.space is Space.GLOBAL or is_own(buffer) or buffer in signature.references for buffer in buffers):
        raise _CannotOutline
    results: list[Node] = []

    def collect(scalar: Scalar) -> Scalar:
        place = scalar._place
        if place and not (isinstance(place, Cell) and is_own(place.buffer)):
            raise _CannotOutline  # The caller could assign to that place through the result.
        if scalar.node.op.effect is not Effect.LEAF:
            if scalar.node not in visible:
                raise _CannotOutline
            results.append(scalar.node)
        return scalar

    _map_values(traced.result, collect)
    b = Builder()
    parameters = iter([b.emit(ops.PARAMETER, type, attr=number) for number, type in enumerate(function.parameters)])
    # Each store of an argument now stores the function's next parameter.
    for node in entry:
        is_store = node.op is ops.STORE
        b.region.append(Node(node.op, void, (*node.indices, next(parameters)), node.attr) if is_store else node)
    if is_library:  # A library's code has its caller's position, which inlining fills in for each call.
        for node in walk(body):
            if node.position is site:
                node.position = None
                if type(node.attr) is Message:
                    node.attr.position = None
    b.region += body
    b.emit(ops.RETURN, args=tuple(results))
    function.body, function.results = b.region, tuple(result.type for result in results)


def note_caller(body: Region, site: Position | None) -> None:
    """Adds the call at `site` to the source positions of code that was not outlined, as inlining would."""
    moved = functools.cache(lambda position: position.called_from(site) if position and position != site else site)
    for node in walk(body):
        node.position = moved(node.position)
        if type(node.attr) is Message:
            node.attr.position = moved(node.attr.position)
