"""Runs a formula's IR on whole NumPy arrays, with `mul_add` rounded twice as on a processor without FMA."""

import numpy as np

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import scalar
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import BY_DTYPE
from quadrants_codegen.maths import FUNCTIONS

FORMULAS = {op.name: function for op, function in FUNCTIONS.items()}
ON_ARRAYS = {ops.SELECT: np.where, ops.MUL_ADD: lambda a, b, c: a * b + c}


def expand(name, type, arity):
    """The region, its inputs and its result."""
    b = Builder()
    inputs = [scalar(k, type) for k in range(arity)]
    return b.region, inputs, FORMULAS[name](*(Term(b, node) for node in inputs)).node


def evaluate(name, *arrays):
    region, inputs, result = expand(name, BY_DTYPE[arrays[0].dtype], len(arrays))
    values = dict(zip(inputs, arrays))

    def run(region, active):
        for node in region:
            args = [arg.attr if arg.op is ops.CONST else values[arg] for arg in node.args]
            if node.op is ops.IF:
                if (taken := args[0] if active is None else args[0] & active).any():
                    run(node.regions[0], taken)
            elif node.op is ops.STORE:
                values[node.attr] = np.where(
                    True if active is None else active, args[0], values.get(node.attr, args[0])
                )
            elif node.op is ops.LOAD:
                values[node] = values[node.attr]
            elif node.op in ops.CONVERSIONS:
                values[node] = node.op.evaluate(*args, node.type)
            else:
                values[node] = ON_ARRAYS.get(node.op, node.op.evaluate)(*args)

    with np.errstate(all="ignore"):
        run(region, None)
    return values[result]
