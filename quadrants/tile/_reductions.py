"""Emits the loops of tile reductions and matrix products."""

from collections.abc import Container

from quadrants._lang.arithmetic import emit
from quadrants.tile._formulas import Formula, Shape, allocate, each, fill, flat, get, put, term
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import const
from quadrants_codegen.ir.ops import Op
from quadrants_codegen.ir.types import Type, f32, i32
from quadrants_codegen.passes.atomics import identity


def widened(type: Type) -> Type:
    """Returns the type in which sums and products accumulate. It has at least 32 bits, since narrow types overflow."""
    if type.bits >= 32:
        return type
    return f32 if type.is_float else i32


def reduce_axes(name: str, op: Op, type: Type, formula: Formula, shape: Shape, axes: Container[int]) -> Buffer:
    """Combines the elements along `axes` with `op`, and returns the array that holds the results."""
    kept = tuple(1 if number in axes else extent for number, extent in enumerate(shape))
    totals = fill(allocate(type, kept, name), kept, Formula(lambda index: identity(op, type)))
    with each(*shape) as index:
        cell = flat(tuple(term(0) if number in axes else k for number, k in enumerate(index)), kept)
        put(totals, cell, emit(op, get(totals, cell).node, formula.at(index)))
    return totals


def multiply(type: Type, left: Formula, right: Formula, rows: int, depth: int, columns: int) -> Buffer:
    """Multiplies a `rows` by `depth` matrix and a `depth` by `columns` matrix, and returns the array of the product.

    The innermost loop runs along a row of the result, so that it can be vectorised.
    """
    product, factors = allocate(type, (rows, columns), "product"), allocate(type, (depth,), "factors")
    row = Buffer("row", type, Space.LOCAL, (columns,))  # It shares memory with no tile, so it can stay in registers.
    with each(rows) as (i,):
        # A separate loop converts the row's type with vector instructions.
        fill(factors, (depth,), Formula(lambda index: left.at((i, *index))))
        fill(row, (columns,), Formula(lambda index: const(type, 0)))
        with each(depth) as (k,):
            factor = get(factors, k).node
            with each(columns) as (j,):
                step = emit(ops.MUL, factor, k.b.cast(right.at((k, j)), type))
                put(row, j, emit(ops.ADD, get(row, j).node, step))
        with each(columns) as (j,):
            put(product, i * columns + j, get(row, j).node)
    return product
