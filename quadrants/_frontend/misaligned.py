"""Rewrites accesses to the misaligned members of a packed record array, so that a kernel can use them without a copy.

A member is traced as an array of its own type. After tracing, it becomes an array of the largest words that are
aligned, and each load and store is split into one for each word. For an f32 at an offset of 2 bytes:

    load x[i]    ->    bitcast(load x[i, 0] | load x[i, 1] << 16)

No processor has atomics across words. So a member that needs a true atomic keeps its type, and the launch works on an
aligned copy of that one member.
"""

import functools
import operator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from quadrants._frontend.instrumentation import expect_to_fit
from quadrants._frontend.paths import Apply, Path
from quadrants._lang import arithmetic
from quadrants._lang.trace import Extension, Trace
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Hint, Node, Region, accesses, const, walk_with_callees
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.types import Type, i32, unsigned
from quadrants_codegen.target import Lowering


class RecordMember(NamedTuple):
    """The position of a scalar, vector or matrix member in a NumPy record array."""

    # The path of the record array in the arguments.
    records: Path
    # The names that lead from the record to the member, through nested structs.
    names: tuple[str, ...]
    offset: int  # In bytes, as are the next two.
    word_size: int | None  # The size of the aligned words if the member is misaligned, and otherwise None.
    record_size: int | None  # Set if the records are row-major.


class MisalignedMembers(Extension):
    """The extension that collects the record members that a kernel uses, and rewrites the misaligned ones."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.members: dict[Buffer, RecordMember] = {}

    @staticmethod
    def of(trace: Trace) -> "MisalignedMembers":
        """Returns the trace's instance of this extension."""
        # `trace.extension` would keep the funcs that are being traced from being outlined.
        return trace.extensions.setdefault(MisalignedMembers, MisalignedMembers(trace))  # type: ignore[no-any-return]

    def restructure(self) -> None:
        split = {buffer: buffer.type for buffer, member in self.members.items() if member.word_size}
        if not split:
            return
        nodes = list(walk_with_callees(self.trace.kernel.body))
        for buffer in self._needing_atomics(nodes, set(split)):
            del split[buffer]
        for buffer in split:
            self._retype(buffer)
        for loop in (node for node in nodes if node.op in (ops.PARALLEL, ops.FOR)):
            if any(node.op.effect in ops.ACCESSES and node.attr in split for node in walk_with_callees([loop])):
                _disable_vectorisation(loop)
        functions = {node.attr.function for node in nodes if node.op is ops.CALL}
        inner = (region for node in nodes for region in node.regions)
        for region in (self.trace.kernel.body, *inner, *(function.body for function in functions)):
            self._split_accesses(region, split)

    def _needing_atomics(self, nodes: list[Node], misaligned: set[Buffer]) -> set[Buffer]:
        """Returns the misaligned buffers that need true atomics, and so cannot be split.

        An atomic update can become a load and a store if it is in serial code, or if its iteration owns the cell.
        """
        used = [node for node in nodes if node.op.effect in ops.ACCESSES and node.op not in (ops.LOAD, ops.STORE)]
        updated = {node.attr for node in used if node.attr in self.members}
        # An exchange, a compare-and-swap or a volatile load is never split.
        found = {node.attr for node in used if not node.op.combines} & misaligned
        # Strided records may overlap each other, and two arguments may be the same array.
        for buffer in updated & misaligned:
            member = self.members[buffer]
            if not member.record_size or sum(self.members[other].names == member.names for other in updated) > 1:
                found.add(buffer)
        if undecided := (updated & misaligned) - found:
            found |= self._shared_by_iterations(undecided)
        return found

    def _shared_by_iterations(self, buffers: set[Buffer]) -> set[Buffer]:
        """Returns those of `buffers` in which a parallel loop updates a cell that the iteration does not own."""
        from quadrants_codegen.passes.pipeline import KERNEL_PASSES  # A warm start of other kernels imports no pass.

        kernel = self.trace.kernel
        if self.trace.virtual:
            kernel = replace(kernel, buffers=[*kernel.buffers, *self.trace.virtual.meanings])
        lowering, found = Lowering(self.trace.target), set[Buffer]()
        for loop in (node for node in lowering.run(kernel, *KERNEL_PASSES).nodes() if node.op is ops.PARALLEL):
            sharing = lowering.sharing(kernel, loop)
            for buffer, nodes in accesses([loop]).items():
                if buffer in buffers and any(n.op.effect is Effect.UPDATE and not sharing.owns(n) for n in nodes):
                    found.add(buffer)
        return found

    def _retype(self, buffer: Buffer) -> None:
        """Gives the buffer a last axis over the words of each scalar, and makes the launch pass those words."""
        member, arrays = self.members[buffer], self.trace.translation.arrays  # type: ignore[attr-defined]
        number = self.trace.kernel.buffers.index(buffer)
        assert member.word_size
        word = unsigned(8 * member.word_size)
        count = buffer.type.size // member.word_size
        form = arrays[number].form
        element = (*form.element_shape, count)
        view = Apply(operator.methodcaller("getfield", np.dtype((word.dtype, element)), member.offset))
        arrays[number] = arrays[number]._replace(
            path=member.records.then(view)._replace(name=buffer.name),
            form=form._replace(type=word, shape=(*form.shape, count), element_shape=element),
            element_rank=len(element),
            whole_type=buffer.type,
        )
        buffer.type, buffer.shape = word, (*buffer.shape, count)
        buffer.pitch = member.record_size // word.size if member.record_size and None in buffer.shape else None

    def _split_accesses(self, region: Region, types: dict[Buffer, Type]) -> None:
        """Replaces the region's accesses to the buffers in `types` by loads and stores of words."""
        nodes, b = region[:], self.trace.b
        if not any(node.op.effect in ops.ACCESSES and node.attr in types for node in nodes):
            return
        region.clear()
        with b.into(region):
            for node in nodes:
                if node.op.effect not in ops.ACCESSES or node.attr not in types:
                    region.append(node)
                    continue
                b.position = node.position
                buffer, indices, values = node.attr, node.indices, node.values
                # Later nodes use this node's value, so it is changed in place into the last step of the load. An atomic
                # then goes on to store the combined value.
                if node.op is not ops.STORE:
                    bits = _load_bits(b, buffer, indices, unsigned(node.type.bits))
                    combines, type = node.op.combines, node.type
                    if bits.type is type:
                        made = bits
                        region.pop()
                    else:
                        made = Node(ops.BITCAST, type, (bits,))
                    should_fit = Hint.SHOULD_FIT in node.hints
                    node.op, node.args, node.attr, node.hints = made.op, made.args, made.attr, ()
                    region.append(node)
                    values = (arithmetic.emit(combines, node, *values),) if combines else ()
                    if should_fit:
                        expect_to_fit(values)
                for value in values:
                    _store(b, buffer, indices, value)


def _disable_vectorisation(loop: Node) -> None:
    """Keeps a loop scalar.

    LLVM joins the words of scalar code into one access, but vector code would gather each word.
    """
    if loop.op is ops.FOR:
        if Hint.AS_WRITTEN not in loop.hints:
            loop.hints += (Hint.AS_WRITTEN,)
    elif loop.attr.vectorise is None:
        loop.attr = replace(loop.attr, vectorise=False)


def _words(buffer: Buffer, indices: tuple[Node, ...]) -> list[tuple[int, Any]]:
    """Returns the bit offset and the indices of each word of one scalar. Every backend is little-endian."""
    return [(k * buffer.type.bits, (*indices, const(i32, k))) for k in range(buffer.shape[-1] or 0)]


def _load_bits(b: Builder, buffer: Buffer, indices: tuple[Node, ...], type: Type) -> Node:
    parts = [b(ops.RAW_SHL, b.cast(b.load(buffer, at), type), shift) for shift, at in _words(buffer, indices)]
    return functools.reduce(functools.partial(b, ops.OR), parts)


def _store(b: Builder, buffer: Buffer, indices: tuple[Node, ...], value: Node) -> None:
    bits = b.emit(ops.BITCAST, unsigned(value.type.bits), (value,), hints=(Hint.NO_GRADIENT,))
    for shift, at in _words(buffer, indices):
        b.store(buffer, b.cast(b(ops.RAW_SHR, bits, shift), buffer.type), at)
