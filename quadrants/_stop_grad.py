"""`qd.stop_grad`, which makes automatic differentiation treat the loads of an array as constants.

The statement leaves a marker in the IR, which is an empty `if False`, so that it moves with the code into regions and
shared functions. Once the whole kernel has been traced, the markers are removed, and each load that they cover gets the
hint `NO_GRADIENT`.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from quadrants._errors import QuadrantsCompilationError, QuadrantsRuntimeError
from quadrants._lang.arrays import ArrayView
from quadrants._lang.struct_arrays import StructArrayView, float_members
from quadrants._lang.trace import Extension, Trace, state
from quadrants._storage.base import Storage
from quadrants._storage.field import ComponentField
from quadrants._storage.struct_field import StructField
from quadrants._storage.struct_ndarray import StructNdarray
from quadrants._storage.tensor import unwrap
from quadrants._storage.views import BufferView
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Function
from quadrants_codegen.ir.nodes import Hint, Node, Region, const, is_const, walk_with_callees
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import u1


class _StoppedArray(NamedTuple):
    """An array whose loads give no gradient."""

    buffer: Buffer
    entry: tuple[int, ...] = ()  # For a component field, the entry of each element that is meant.

    def covers(self, node: Node) -> bool:
        """Returns whether `node` is a load from this array."""
        if node.op.effect is not Effect.READ or node.attr is not self.buffer:
            return False
        # The last indices of a load select the entry, and must be the constants in `entry`.
        return all(map(is_const, node.args[::-1], self.entry[::-1]))


_Stops = frozenset[_StoppedArray]


def stop_grad(*args: Any) -> None:
    """Makes loads of these fields or arrays give no gradient, in the whole block of code that holds this statement.

    That includes earlier lines, nested blocks and the funcs that they call. Arguments of other kinds have no effect.
    """
    if (trace := state.trace) and (stops := frozenset(stop for arg in args for stop in _stops_of(arg, trace))):
        # `trace.extension` would tie the open funcs to this call, and then none of them could be recursive.
        marking = trace.extensions.setdefault(_StopGradExtension, _StopGradExtension(trace))
        with trace.b.when(const(u1, False)) as marker:
            marking.markers[marker] = stops


def _stops_of(thing: Any, trace: Trace) -> list[_StoppedArray]:
    """Returns the IR's arrays that an argument of `qd.stop_grad` stands for: one for each member of a struct."""
    thing = unwrap(thing)
    if isinstance(thing, ArrayView):
        return [_StoppedArray(thing._buffer)]
    if isinstance(thing, StructField):
        return [stop for member in thing._member_fields() for stop in _stops_of(member, trace)]
    if isinstance(thing, StructArrayView):
        floats = float_members(thing._struct_type)
        return [stop for name in (floats.members if floats else ()) for stop in _stops_of(thing._member(name), trace)]
    if isinstance(thing, ComponentField):
        return [stop._replace(entry=thing._entry) for stop in _stops_of(thing._whole, trace)]
    if isinstance(thing, BufferView):
        return _stops_of(thing._current()._arr, trace)
    if isinstance(thing, (Storage, StructNdarray)):
        # Storage that the kernel cannot use has no loads to mark.
        with suppress(QuadrantsCompilationError, QuadrantsRuntimeError):
            return _stops_of(trace.view_of(thing), trace)
    return []


class _StopGradExtension(Extension):
    """Collects the markers of one kernel while it is traced, and replaces them by hints at the end."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.markers: dict[Node, _Stops] = {}
        self.clones: dict[tuple[Function, _Stops], Function] = {}

    def finish(self) -> None:
        self.mark(self.trace.kernel.body, frozenset())

    def stated_in(self, region: Region, seen: set[Function]) -> _Stops:
        """Returns the arrays that the markers in `region` stop.

        Only runtime branches and loops are scopes of their own. A marker in a func's body counts for the region of its
        call. The functions that are visited are added to `seen`, so that the search ends at a recursive call.
        """
        found: _Stops = frozenset()
        for node in region:
            if node.op is ops.LABELLED:
                found |= self.stated_in(node.regions[0], seen)
            elif node.op is ops.CALL and node.attr.function not in seen:
                seen.add(node.attr.function)
                found |= self.stated_in(node.attr.function.body, seen)
            else:
                found |= self.markers.get(node, frozenset())
        return found

    def mark(self, region: Region, stops: _Stops) -> None:
        """Removes the markers in `region`, and adds the hint to each load that they or the enclosing `stops` cover."""
        stops |= self.stated_in(region, set())
        region[:] = [node for node in region if node not in self.markers]
        for node in region:
            if any(stop.covers(node) for stop in stops):
                node.hints += (Hint.NO_GRADIENT,)
            elif node.op is ops.CALL:
                node.attr = node.attr._replace(function=self.marked(node.attr.function, stops))
            for inner in node.regions:
                self.mark(inner, stops)

    def marked(self, function: Function, stops: _Stops) -> Function:
        """Returns `function` with `stops` applied, as a clone if anything changes, since other calls share it."""
        key = function, stops
        if key not in self.clones:
            # This entry stays if the function has nothing to mark.
            self.clones[key] = function
            nodes = walk_with_callees(function.body)
            if any(node in self.markers or any(stop.covers(node) for stop in stops) for node in nodes):
                clone = self.clones[key] = replace(function, body=_Cloner(self.markers).region(function.body))
                self.mark(clone.body, stops)
        return self.clones[key]


class _Cloner(Rewriter):
    """Copies a function's body, and records the copy of each marker as a marker."""

    def __init__(self, markers: dict[Node, _Stops]) -> None:
        super().__init__()
        self.markers = markers

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node:
        made = self.copy(node, args)
        if node in self.markers:
            self.markers[made] = self.markers[node]
        return made
