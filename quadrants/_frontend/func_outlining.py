"""Traces a func once for each signature.

A call is first traced where it stands. If the code turns out to depend on nothing but its signature, it moves to a
function of the IR, which later calls share. Otherwise it stays, and the next call is traced again.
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
    """The code, or its result, is tied to the place where it was traced."""


@dataclass(eq=False, repr=False)
class TracedFunc:
    """One signature of a func."""

    function: Function
    signature: Signature
    python_calls: int  # The trace's count when it began. Once that has changed, the func could read other values.
    result: Any = None  # As the first call gave it. Each call replaces the runtime values in it.
    is_open: bool = True  # Whether it is still being traced, so that a call is a recursive one.
    is_recursive: bool = False
    cost: tuple[int, int, int] = (0, 0, 0)  # What an inlined copy adds to the statements, operations and nesting.

    def is_reusable(self, trace: Trace) -> bool:
        fits = len(trace.calls) + trace.depth + self.cost[2] < MAX_NESTING  # Otherwise, tracing finds the limit.
        return not self.is_open and fits and trace.python_calls == self.python_calls


def _is_whole_array(thing: Any) -> bool:
    """Other arrays belong to one call: each shared array is a new one, and a view has runtime bounds."""
    return type(thing) in (ArrayView, StructArrayView) or isinstance(thing, (Storage, StructStorage, Tensor))


def _map_values(result: Any, change: Callable[[Scalar], Scalar], has_variable: bool = False) -> Any:
    """A copy of a result, with `change` applied to each scalar. If `has_variable`, values keep having a place."""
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
    """Replaces the stores of the arguments, which stand in the current region from `start` on, by a call."""
    b = trace.b
    b.region[start:] = [node for node in b.region[start:] if not signature.is_in_func(node)]
    arguments = [store.args[-1] for store in signature.stores]
    results = iter(b.call(Call(traced.function, tuple(signature.references)), arguments))

    def take(scalar: Scalar) -> Scalar:
        is_fixed = scalar.node.op.effect is Effect.LEAF
        return Scalar(scalar.node, None, scalar.literal) if is_fixed else Scalar(next(results))

    return _map_values(traced.result, take, has_variable=True)


def reuse(trace: Trace, traced: TracedFunc, signature: Signature, start: int) -> Any:
    trace.count_statements(traced.cost[0])
    trace.b.count_operation(traced.cost[1])
    trace.func_nesting = max(trace.func_nesting, len(trace.calls) + trace.depth + traced.cost[2])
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
    """`run` emits the func's body into the current region, and gives its result."""
    b, site, first_body_node = trace.b, trace.b.position, len(trace.b.region)
    types = tuple(store.attr.type for store in signature.stores)
    function = Function(name, types, (), tuple(signature.references), [])
    traced = trace.functions[key] = TracedFunc(function, signature, trace.python_calls)
    oldest, context_uses, level = slot("", u1).serial, trace.context_uses, len(trace.calls) + trace.depth
    statements, operations, reach, trace.func_nesting = trace.statements, b.operations, trace.func_nesting, level
    traced.result = result = run(traced)
    traced.cost = trace.statements - statements, b.operations - operations, trace.func_nesting - level
    traced.is_open, trace.func_nesting = False, max(reach, trace.func_nesting)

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
    """Fills in the function. A local whose serial number is below `oldest` was made before the func was traced."""
    function, signature, visible, attributes = traced.function, traced.signature, set(entry), set[Any]()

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
    for node in entry:
        is_store = node.op is ops.STORE
        b.region.append(Node(node.op, void, (*node.indices, next(parameters)), node.attr) if is_store else node)
    for node in walk(body) if is_library else ():  # A library's code counts as standing where it is called.
        if node.position is site:
            node.position = None
            if type(node.attr) is Message:
                node.attr.position = None
    b.region += body
    b.emit(ops.RETURN, args=tuple(results))
    function.body, function.results = b.region, tuple(result.type for result in results)


def note_caller(body: Region, site: Position | None) -> None:
    """Adds a call to the positions of code that stays where it was traced, as inlining would."""
    moved = functools.cache(lambda position: position.called_from(site) if position and position != site else site)
    for node in walk(body):
        node.position = moved(node.position)
        if type(node.attr) is Message:
            node.attr.position = moved(node.attr.position)
