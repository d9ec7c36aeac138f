"""Moves repeated singular values and eigenvalues slightly apart, where a derivative needs that.

The derivative of `U @ diag(g(s)) @ V.T` has the terms (g(s_j) - g(s_i)) / (s_j - s_i), which tend to g' as two values
meet. The rule of `svd` knows nothing of g, and so cannot take that limit. With a gap of about the square root of the
precision, the quotient is within about that much of the limit. A kernel that uses only the values, or only the vectors,
has an exact derivative, and gets no gaps.

`U @ S @ V.T` needs no gaps either. At repeated values, the rule gives tangents to the zeros beside the diagonal of S,
which make up for what U and V cannot express. Those tangents are right only in a product with the whole of S, so this
pass replaces the zeros by constants in all other arithmetic.
"""

import functools
import math
from dataclasses import replace

import numpy as np

from quadrants_codegen.autodiff.activity import ValueOrBuffer, forward_edges, reached
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Call, Function, Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Node, Region, const, walk
from quadrants_codegen.ir.term import Term

# For each decomposition: which of its results, all square matrices, is the diagonal one, and whether its values rise.
_DIAGONALS = {"svd": (1, False), "sym_eig": (0, True)}
# The first two operands of each of these ops are its factors.
_PRODUCTS = (ops.MUL, ops.MUL_ADD, ops.DIV)
_SEPARATED = "separated_"
# This suffix marks a call in an adjoint that differentiates the vectors, and so divides by gaps.
_WITH_VECTORS = "_with_vectors"


def separate_spectra(body: Region, active: set[ValueOrBuffer], is_reverse: bool) -> None:
    """Redirects each `svd` and `sym_eig` that needs gaps to a version that has them. This changes the IR in place."""
    calls = [node for node in walk(body) if node.op is ops.CALL and _kind(node.attr.function) in _DIAGONALS]
    if not calls:
        return
    edges = forward_edges(body)
    products = [node for node in walk(body) if node.op in _PRODUCTS and node in active]
    if is_reverse:  # An adjoint loads from an array what the real launch has stored, which no gap here can change.
        edges = {source: goals for source, goals in edges.items() if not _is_array(source)}
    for call in calls:
        spectrum, function = _Spectrum(call, edges, products), call.attr.function
        if spectrum.needs_gaps():
            function = _separated(function)
        if is_reverse and spectrum.of_vectors & active:
            function = _with_vectors(function)
        call.attr = Call(function)
        # Only the whole products, and stores to the user's arrays, keep the tangents of the zeros.
        for node in walk(body):
            if node not in spectrum.whole and not _is_array(node.attr):
                node.args = tuple(const(arg.type, 0) if arg in spectrum.zeros else arg for arg in node.args)


def _is_array(holder: object) -> bool:
    return isinstance(holder, Buffer) and holder.space is Space.GLOBAL


class _Spectrum:
    """How a kernel uses the results of one call of `svd` or `sym_eig`.

    `values` are the results on the diagonal, and `zeros` are those beside it. `of_vectors` is all that depends on the
    vectors. A *whole product* is a matrix product such as `U @ S`, which uses every entry of the diagonal matrix
    equally often, and `whole` holds its multiplications.
    """

    def __init__(self, call: Node, edges: dict[ValueOrBuffer, list[ValueOrBuffer]], products: list[Node]) -> None:
        self.edges, self.products = edges, products
        matrix, diagonal = _cells(call.attr.function)
        # The attribute of each result is its number.
        results = [node for node in edges.get(call, ()) if isinstance(node, Node)]
        self.values = {node for node in results if node.attr in diagonal}
        self.zeros = {node for node in results if node.attr in matrix} - self.values
        self.of_vectors = reached((node for node in results if node.attr not in matrix), edges)
        by_entry = [self.products_with_vectors(entry) for entry in (*self.values, *self.zeros)]
        uses_every_entry = len(by_entry) == len(matrix)
        self.whole: set[Node] = set()
        if uses_every_entry and len(set(map(len, by_entry))) == 1:
            self.whole.update(*by_entry)

    def products_with_vectors(self, entry: Node) -> list[Node]:
        """Returns the multiplications of an entry of the diagonal matrix by a value that depends on the vectors."""
        users = (user for user in self.edges.get(entry, ()) if isinstance(user, Node))
        return [user for user in users if user.op is ops.MUL and not self.of_vectors.isdisjoint(user.args)]

    def multiplies(self, first: set[ValueOrBuffer], second: set[ValueOrBuffer]) -> bool:
        """Returns whether an active product outside `whole` has one factor in each set."""
        factors = (product.args[:2] for product in self.products if product not in self.whole)
        return any((a in first and b in second) or (a in second and b in first) for a, b in factors)

    def needs_gaps(self) -> bool:
        """Returns whether the kernel multiplies a function of the values by the vectors, or whole products together."""
        edges = self.edges
        other_users = (user for value in self.values for user in edges.get(value, ()) if user not in self.whole)
        of_values = reached(other_users, edges) | self.values
        of_whole = reached(self.whole, edges)
        return self.multiplies(of_values, self.of_vectors) or self.multiplies(of_whole, of_whole)


def _kind(function: Function) -> str:
    """Returns the name of a decomposition, without the marks that this pass adds."""
    return function.name.removeprefix(_SEPARATED).removesuffix(_WITH_VECTORS)


@functools.cache
def _with_vectors(function: Function) -> Function:
    """Returns a copy of the function whose name tells forward mode that an adjoint differentiates its vectors."""
    return replace(function, name=function.name + _WITH_VECTORS)


def _cells(function: Function) -> tuple[range, range]:
    """Returns the numbers of the results that form the diagonal matrix, and the numbers of those on its diagonal."""
    cells = len(function.parameters)
    first = _DIAGONALS[_kind(function)][0] * cells
    return range(first, first + cells), range(first, first + cells, math.isqrt(cells) + 1)


@functools.cache
def _separated(function: Function) -> Function:
    """Returns a function that calls the decomposition, and then moves its values at least a small gap apart.

    The gap is `factor * epsilon**power` times the largest magnitude among the values.
    """
    # The derivative of a quotient by a gap divides rounding errors by the gap's square, so it needs a wider one.
    factor, power = (1, 1 / 3) if function.name.endswith(_WITH_VECTORS) else (3, 1 / 2)
    b = Builder()
    parameters = [b.emit(ops.PARAMETER, type, attr=number) for number, type in enumerate(function.parameters)]
    results = b.call(Call(function), parameters)
    _, diagonal = _cells(function)
    _, is_rising = _DIAGONALS[_kind(function)]
    numbers = diagonal if is_rising else diagonal[::-1]
    rising = [Term(b, results[number]) for number in numbers]
    scale = rising[0].apply(ops.MAX, abs(rising[0]), abs(rising[-1]))
    gap = scale.eq(0).select(1, scale) * (factor * float(np.finfo(scale.type.dtype).eps) ** power)
    # One pass pushes values up, and one down. Their mean leaves each cluster centred, with half that gap.
    up, down = rising[:1], rising[-1:]
    for lower, higher in zip(rising[-2::-1], rising[1:]):
        up.append(higher.apply(ops.MAX, higher, up[-1] + gap))
        down.insert(0, lower.apply(ops.MIN, lower, down[0] - gap))
    for number, high, low in zip(numbers, up, down):
        results[number] = (low + (high - low) * 0.5).node
    b.emit(ops.RETURN, args=tuple(results))
    return replace(function, name=_SEPARATED + _kind(function), body=b.region)
