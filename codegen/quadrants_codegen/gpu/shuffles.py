"""Decomposes a shuffle of any type into one or two shuffles of 32-bit words, which are all that GPUs have."""

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Node
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import u32, unsigned
from quadrants_codegen.passes.decompositions import Decomposition


def _shuffle_words(b: Builder, node: Node) -> Node:
    bits = Term(b, node.args[1]).bitcast(unsigned(node.type.bits))
    result = bits.constant(0)
    for shift in range(0, node.type.bits, 32):
        word = b.emit(ops.SHUFFLE, u32, (node.args[0], (bits >> shift).cast(u32).node))
        result |= Term(b, word).cast(bits.type) << shift
    return result.bitcast(node.type).node


SHUFFLE_IN_WORDS = Decomposition([ops.SHUFFLE], _shuffle_words)
