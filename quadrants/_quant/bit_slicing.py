"""Bit slicing, for `loop_config(bit_vectorize=True)`: one word-wide operation serves all one-bit elements of a word.

The loop over a word's elements is first traced like any other. Its body is then interpreted symbolically, with a *lane*
for each bit of the word. An integer that differs between lanes becomes a list of *planes*: words, of which the k-th
holds bit k of every lane's value. Arithmetic on planes is a circuit of `and`, `or` and `xor`:

    for each bit j of the word:              sum_0 = a_word ^ b_word
        sum = a[j] + b[j]              =>    sum_1 = a_word & b_word

Branches are if-converted: both arms run, each under a mask of its lanes. A body that cannot be sliced stays as it was
traced, so results never depend on this optimisation.
"""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import Any

from quadrants._lang.trace import Trace, tracing
from quadrants._lang.values import Scalar
from quadrants._quant import planes
from quadrants._quant.accesses import BitAccess, accesses_of, is_row_of_bits
from quadrants._quant.packing import Packing
from quadrants._quant.planes import Planes
from quadrants._quant.terms import maximum, minimum
from quadrants._quant.words import update_atomically
from quadrants_codegen.analysis.linear import LinearForms
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Node, Region, const, is_const, walk_with_callees
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, i64, unsigned

_MOST_UNROLLED = 64  # A loop in the body is unrolled, and may have at most this many trips.


class _NoSlicedForm(Exception):
    """Raised when a loop cannot be bit-sliced. Its argument is the cause, which the warning shows."""


def slice_last_loop(packing: Packing, first_serial: int) -> None:
    """Replaces the loop over a word's elements, which was just emitted, by its bit-sliced form, or else warns.

    The variables that the loop's body declares have serial numbers above `first_serial`.
    """
    trace = tracing()
    b, loop = trace.b, trace.b.region[-1]
    try:
        if not is_row_of_bits(packing):
            b.position = loop.position
            raise _NoSlicedForm("its quant array does not hold one-bit integers along one axis")
        with b.into([]) as sliced:
            _BitSlicer(trace, packing, first_serial).run_loop(loop)
    except _NoSlicedForm as cause:
        if not trace.config.checks_bounds:  # A bounds check always prevents slicing, which is not worth a warning.
            trace.warn(f"bit_vectorize has no effect on this loop: {cause}.")
    else:
        b.region[-1:] = sliced
    b.position = loop.position


@dataclass
class _Ramp:
    """A linear value with a stride of 1: it is `first` in lane 0, and one more in each next lane."""

    first: Term


_Value = Term | _Ramp | Planes  # A uniform, a linear or a varying value.


class _BitSlicer:
    """A symbolic interpreter that runs a loop's body once, for all lanes, and emits the word-wide code for it."""

    def __init__(self, trace: Trace, packing: Packing, first_serial: int) -> None:
        self.b, self.first_serial, self.accesses = trace.b, first_serial, accesses_of(trace)
        self.lanes = packing.elements_per_word
        self.zero = Term(self.b, const(packing.words._type, 0))
        # `active` is the mask of the lanes that run the current node.
        self.all_lanes = self.active = self.zero.constant((1 << self.lanes) - 1)
        self.values: dict[Node, Any] = {}
        # The value of each cell of the body's own variables.
        self.variables: dict[Any, _Value] = {}
        # For each open labelled region and loop, the lanes that have jumped to its end.
        self.exited: dict[object, Term] = {}
        # The loops and the calls that are being run, the innermost last.
        self.loops: list[Node] = []
        self.calls: list[Node] = []

    # ------------------------------------------------------------ values

    def value(self, node: Node) -> Any:
        """Returns the sliced value of a node. A node from outside the loop is uniform."""
        return self.values[node] if node in self.values else Term(self.b, node)

    def planes(self, value: _Value) -> Planes:
        """Converts any value to planes."""
        if isinstance(value, list):
            return value
        if isinstance(value, _Ramp):
            # These are the planes of the lanes' own numbers: 0b...1010, 0b...1100, and so on.
            numbers = [sum((lane >> k & 1) << lane for lane in range(self.lanes)) for k in range(value.first.type.bits)]
            return planes.add(self.planes(value.first), [*map(self.zero.constant, numbers)])
        if value.type.is_float:
            raise _NoSlicedForm("a float differs between the elements of a word")
        return planes.broadcast(value, self.zero)

    def pure(self, node: Node, args: list[Any]) -> _Value:
        """Emits a pure op. The result stays uniform or linear where it can, since planes cost much more."""
        first, last, op = args[0], args[-1], node.op
        if all(isinstance(arg, Term) for arg in args):
            return Term(self.b, self.b.emit(op, node.type, tuple(arg.node for arg in args), node.attr, node.hints))
        if isinstance(first, _Ramp) and op is ops.CAST and node.type in (first.first.type, i64):
            return _Ramp(first.first.cast(node.type))
        if op is ops.ADD and isinstance(last, _Ramp):
            first, last = last, first
        if op in (ops.ADD, ops.SUB) and isinstance(first, _Ramp) and isinstance(last, Term):
            return _Ramp(last.apply(op, first.first, last))
        if op in (ops.LT, ops.LE) and {type(first), type(last)} == {_Ramp, Term}:
            if isinstance(first, _Ramp):
                return [self.lanes_below(first.first, last, op is ops.LE)]
            return [~self.lanes_below(last.first, first, op is ops.LT)]
        if op not in planes.CIRCUITS or node.type.is_float:
            raise _NoSlicedForm(f"`{op}` to {node.type} cannot be done for a word's elements at once")
        return planes.CIRCUITS[op](node, *map(self.planes, args))

    def lanes_below(self, first: Term, limit: Term, or_equal: bool) -> Term:
        """Returns the mask of the lanes in which `first + lane < limit`, or `<=` if `or_equal`.

        The answer changes at two lanes at most: where the sum reaches the limit, and where it wraps around. So two
        shifts find it, where a circuit would take ten times as long.
        """

        def before(end: Term, is_included: bool) -> Term:
            """Returns the mask of the lanes before the one where `first + lane == end`, which may be included."""
            count = minimum((end - first).cast(unsigned(first.type.bits)), self.lanes).cast(self.zero.type)
            return ~count.apply(ops.SHL, -1, count + (1 if is_included else 0))

        wraps = before(first.constant(first.type.highest), True)
        # The answer flips where each of the two masks ends, and the third term decides which way it starts.
        return before(limit, or_equal) ^ wraps ^ planes.broadcast(first <= limit, self.zero)[0]

    # ------------------------------------------------------------ control

    def run_loop(self, loop: Node) -> None:
        """Emits the sliced form of the loop over a word's elements, whose index is the number of the lane."""
        # The number of accesses to each buffer in the whole loop.
        self.uses = _uses([loop])
        self.values[loop] = _Ramp(self.zero.constant(0, loop.type))
        self.iterate(loop)

    def iterate(self, loop: Node) -> None:
        """Runs a loop's body once."""
        self.loops.append(loop)
        self.run_until_exit(loop, loop.regions[0])
        self.loops.pop()

    def run_until_exit(self, target: object, region: Region) -> None:
        """Runs the region of a loop or a label, `target`, and then reactivates the lanes that jumped to its end."""
        before, others = self.active, dict(self.exited)
        self.exited[target] = self.zero
        self.run(region)
        arrived = self.exited.pop(target)
        # Unless some lanes have jumped further out, the mask is the old one again, which needs no code.
        self.active = before if self.exited == others else self.active | arrived

    def run(self, region: Region) -> None:
        """Runs a region's nodes. A recorded access whose indices differ between lanes is replaced as a whole."""
        number = 0
        while number < len(region):
            node = region[number]
            self.b.position = node.position or self.b.position
            access = self.accesses.get(node)
            if access and not all(isinstance(self.value(index.node), Term) for index in access.indices):
                self.access(access)
                number += access.length
            else:
                self.values[node] = self.step(node)
                number += 1
        # A variable that only this region uses is forgotten, so that the next run does not merge its old value into new
        # ones.
        inside = _uses(region)
        self.variables = {key: value for key, value in self.variables.items() if inside[key[0]] < self.uses[key[0]]}

    def step(self, node: Node) -> Any:
        """Runs one node, and returns its value. Loops are unrolled, and calls are inlined."""
        op, args = node.op, [*map(self.value, node.args)]
        if op.effect is Effect.PURE:
            return self.pure(node, args)
        if op.effect in ops.ACCESSES:
            return self.memory(node, args)
        if op is ops.IF:
            self.branch(node, self.planes(args[0])[0])
        elif op is ops.LABELLED:
            self.run_until_exit(node.attr, node.regions[0])
        elif op in (ops.LEAVE, ops.CONTINUE):
            target = node.attr or self.loops[-1]
            self.exited[target] |= self.active
            self.active = self.zero
        elif op is ops.FOR and (counts := _constant_range(args)) is not None:
            for count in counts:
                self.values[node] = self.zero.constant(count, node.type)
                self.iterate(node)
        elif op is ops.CALL and node.attr.function.body and not node.attr.references and node not in self.calls:
            self.calls.append(node)
            self.run(node.attr.function.body)
            return self.values[self.calls.pop().attr.function.body[-1]]
        elif op is ops.PARAMETER:
            return self.value(self.calls[-1].args[node.attr])
        elif op is ops.RETURN:
            return args
        elif op is ops.RESULT:
            return args[0][node.attr]
        else:
            raise _NoSlicedForm(f"`{op}` cannot be done for a word's elements at once")
        return None

    def branch(self, node: Node, condition: Term) -> None:
        """Runs both arms of an `if`, each under the mask of the lanes that take it."""
        before, exited, ends = self.active, dict(self.exited), self.zero
        for region, lanes in zip(node.regions, (condition, ~condition)):
            self.active = before & lanes
            if not is_const(self.active.node, 0):
                self.run(region)
            ends |= self.active
        # Unless some lanes have jumped out, the mask is the old one again, which needs no code.
        self.active = before if self.exited == exited else ends

    # ------------------------------------------------------------ memory

    def memory(self, node: Node, args: list[Any]) -> Any:
        """Runs an access at uniform indices: to one of the body's variables, a load, or an addition to one integer."""
        b, buffer, indices = self.b, node.attr, args[: len(node.indices)]
        if not all(isinstance(index, Term) for index in indices):
            raise _NoSlicedForm(f"`{buffer.name}` is not a quant array that is packed as the loop's is")
        cell = [index.node for index in indices]
        if self.is_private(buffer):
            return self.variable(node, cell, args)
        # The load is skipped if no lane is active, since a branch may be all that keeps its indices in bounds.
        if node.op is ops.LOAD:
            loaded = b.variable("loaded", const(node.type, 0))
            with b.when(self.active.ne(0).node):
                b.store(loaded, b.load(buffer, cell))
            return Term(b, b.load(loaded))
        if node.op is ops.ATOMIC_ADD and node.type.is_integer and not self.is_used(node):
            with b.when(self.active.ne(0).node):
                b.access(node.op, buffer, cell, planes.total(self.planes(args[-1]), self.active, node.type).node)
            return None
        raise _NoSlicedForm(f"the elements of a word all write one cell of `{buffer.name}`")

    def is_private(self, buffer: Buffer) -> bool:
        """Returns whether a buffer is a variable of the loop's body, of which each lane has its own.

        A func may have been traced before the loop, so its variables count whatever their serial numbers are.
        """
        return buffer.space is Space.LOCAL and (buffer.serial > self.first_serial or bool(self.calls))

    def is_used(self, atomic: Node) -> bool:
        """Returns whether any node uses the result of an atomic."""
        return any(atomic in node.args for node in walk_with_callees(self.loops[:1]))

    def variable(self, node: Node, cell: list[Node], args: list[Any]) -> Any:
        """Runs a load or a store of a private variable. A store keeps the old value in the inactive lanes."""
        if node.op not in (ops.LOAD, ops.STORE) or any(index.op is not ops.CONST for index in cell):
            raise _NoSlicedForm(f"`{node.attr.name}` has an index that is no constant, or an atomic")
        key = node.attr, *(int(index.attr) for index in cell)
        if node.op is ops.LOAD:
            return self.variables.get(key) or self.zero.constant(0, node.type)  # No lane gets here without a store.
        if key in self.variables and self.active.node is not self.all_lanes.node:
            self.variables[key] = planes.select(self.active, self.planes(args[-1]), self.planes(self.variables[key]))
        else:
            self.variables[key] = args[-1]
        return None

    def access(self, access: BitAccess) -> None:
        """Emits an access to the one-bit elements of all lanes, as an access to one word or to two adjacent words."""
        packing, indices = access.packing, [self.value(index.node) for index in access.indices]
        axis, firsts = packing.word_shape.index(packing.elements_per_word), packing.offset or (0,) * len(indices)
        is_alike = packing.elements_per_word == self.lanes and packing.words._type is self.zero.type
        if not is_alike or [type(index) for index in indices] != [_Ramp if n > 1 else Term for n in packing.word_shape]:
            raise _NoSlicedForm("this element is not at a fixed distance in a quant array that is packed as the loop's")
        indices[axis] = indices[axis].first
        indices = [index.cast(i64 if index.type.bits == 64 else i32) - first for index, first in zip(indices, firsts)]
        word, shift = self.divide(indices[axis])
        # The lanes lie in one word from bit `shift` on, and the rest of them at the start of the next.
        parts = [(word, shift, ops.SHR, ops.SHL)]
        if not is_const(shift.node, 0):
            parts.append((word + 1, self.lanes - shift, ops.SHL, ops.SHR))
        loaded = self.zero
        for word, count, to_lanes, to_word in parts:
            indices[axis] = word
            if access.stored is None:
                loaded |= count.apply(to_lanes, self.load_word(packing, indices) & self.all_lanes, count)
            else:
                bits, mask = self.planes(self.value(access.stored))[0], self.active
                self.store_word(packing, indices, *(count.apply(to_word, each, count) for each in (bits, mask)))
        if access.stored is None:
            # The planes above the lowest are the sign extension of the one bit.
            extension = loaded if packing.members[0].format.is_signed else self.zero
            self.values[access.loaded] = [loaded] + [extension] * (access.loaded.type.bits - 1)

    def divide(self, index: Term) -> tuple[Term, Term]:
        """Returns the word and the bit of an index. The bit is known if the index is the loop's plus a constant."""
        terms, rest = LinearForms()[index.node]
        if any(factor % self.lanes for _, factor in terms):
            word, bit = (index.apply(op, index, self.lanes) for op in (ops.FLOOR_DIV, ops.FLOOR_MOD))
            return word, bit.cast(self.zero.type)
        # A sum of several terms would be emitted in the order of a set, which differs between runs.
        if len(terms) != 1:
            return index.apply(ops.FLOOR_DIV, index, self.lanes), self.zero.constant(rest % self.lanes)
        ((node, factor),) = terms
        word = Term(self.b, node).cast(index.type) * (factor // self.lanes) + rest // self.lanes
        return word, self.zero.constant(rest % self.lanes)

    def load_word(self, packing: Packing, indices: list[Term]) -> Term:
        """Emits a load of a word. An inactive lane may name any word, so the indices are clamped to the array."""
        inside = [maximum(minimum(index, count - 1), 0) for index, count in zip(indices, packing.words.shape)]
        return Term(self.b, packing.words._subscript([Scalar(index.node) for index in inside]).load().node)

    def store_word(self, packing: Packing, indices: list[Term], bits: Term, mask: Term) -> None:
        """Emits a store of the `bits` that `mask` selects. It is atomic unless it replaces the whole word."""
        mask &= self.all_lanes
        place = functools.partial(packing.words._subscript, [Scalar(index.node) for index in indices])
        if mask.node is self.all_lanes.node:
            return place().store(Scalar((bits & mask).node))  # type: ignore[no-any-return]
        with self.b.when(mask.eq(self.all_lanes).node) as branch:
            place().store(Scalar((bits & mask).node))
        with self.b.otherwise(branch), self.b.when(mask.ne(0).node):
            update_atomically(place(), lambda old: (old & ~mask) | (bits & mask))


def _uses(region: Region) -> Counter[Buffer]:
    """Counts the accesses to each buffer in a region and in the functions that it calls."""
    return Counter(node.attr for node in walk_with_callees(region) if node.op.effect in ops.ACCESSES)


def _constant_range(bounds: list[Any]) -> range | None:
    """Returns the indices of a loop that can be unrolled, or None if its bounds are unknown or too far apart."""
    if not all(isinstance(bound, Term) and bound.node.op is ops.CONST for bound in bounds):
        return None
    counts = range(*(int(bound.node.attr) for bound in bounds))
    return counts if len(counts) <= _MOST_UNROLLED else None
