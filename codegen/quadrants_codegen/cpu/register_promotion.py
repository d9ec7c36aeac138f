"""Register promotion: keeps an element in slots while an iteration updates it under branches, and stores it once.

    v[i].y += g                 =>      x, y = v[i]
    if at_wall: v[i].x = 0              y += g
                                        if at_wall: x = 0
                                        v[i] = x, y

The grid update of a simulation is the usual case. A store under a branch is slow in vector code, above all if it writes
only one component of a vector.

The iteration must own the element. It must also be certain to write to the element anyway, or else be certain to read
it and have a separate branch for each of several components. A row of an array with a short last axis, such as one of
shape (n, 3), counts as an element too.

Requires: legality is checked, and indices are logical.
"""

from collections.abc import Iterator
from typing import NamedTuple

from quadrants_codegen.analysis.control import exits_of
from quadrants_codegen.analysis.sharing import Sharing
from quadrants_codegen.cpu.ops import row_of
from quadrants_codegen.cpu.short_extents import Shapes, known_shapes
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Kernel, Node, Property, Region, accesses, slot, walk
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.passes.simplify import simplify
from quadrants_codegen.target import Lowering, compiler_pass


class _PromotedElement(NamedTuple):
    """An element that lives in slots for a run of statements in one region."""

    first: Node  # The first statement that uses the element.
    last: Node  # The last statement that uses it.
    accesses: list[Node]


@compiler_pass(requires=[Property.TASK, Property.LOGICAL, Property.NO_LEAVE])
def promote_elements(kernel: Kernel, lowering: Lowering) -> Kernel:
    row = row_of(kernel.body)
    if not row or row.attr.why_scalar or not any(node.op is ops.IF for node in walk([row])):
        return kernel
    shapes = known_shapes(kernel, lowering)
    elements = list(_find_elements(row.regions[0], lowering.sharing(kernel, row), shapes, set()))
    # A component that the program would have left alone is written back, so no other launch may write it meanwhile.
    lowering.plainly_updated.update(element.accesses[0].attr for element in elements)
    return simplify(_ElementPromoter(elements).kernel(kernel), lowering) if elements else kernel


def _find_elements(region: Region, sharing: Sharing, shapes: Shapes, taken: set[Buffer]) -> Iterator[_PromotedElement]:
    """Yields the elements to promote within a region. `taken` has the arrays that an enclosing region has promoted."""
    # These accesses are under no branch of this region.
    certain = [node for node in region if node.op in (ops.LOAD, ops.STORE) and node.attr.space is Space.GLOBAL]
    constructs = {node: accesses([node]) for node in region if node.regions} if certain else {}
    stored = {node.attr for node in certain if node.op is ops.STORE}
    for array in dict.fromkeys(node.attr for node in certain if node.attr not in taken):
        # `cells` has the cells that each construct stores. `components` has those that are a construct's only one.
        cells = [{_cell(x) for x in found.get(array, ()) if x.op is ops.STORE} for found in constructs.values()]
        components = {cell for each in cells if len(each) == 1 for cell in each}
        if any(cells) and (array in stored or len(components) > 1):
            places = [n for n, node in enumerate(region) if node.attr is array or array in constructs.get(node, ())]
            statements = region[places[0] : places[-1] + 1]
            nodes = accesses(statements)[array]
            if _are_one_element(nodes, statements, sharing, shapes.get(array, array.shape)):
                taken = taken | {array}
                yield _PromotedElement(statements[0], statements[-1], nodes)
    for node in region:
        for inner in node.regions:
            yield from _find_elements(inner, sharing, shapes, taken)


def _are_one_element(nodes: list[Node], statements: Region, sharing: Sharing, shape: tuple[int | None, ...]) -> bool:
    """Returns whether `nodes` are plain accesses to one owned element, whose indices are known before `statements`.

    The statements must also have no exit, which would skip the final stores.
    """
    inside = set(walk(statements))
    columns = zip(shape, *(node.indices for node in nodes))
    # Along each axis, the accesses either pick components by constants, or all have the same index.
    for extent, *indices in columns:
        is_component = extent is not None and all(x.op is ops.CONST and 0 <= x.attr < extent for x in indices)
        if not is_component and (len(set(indices)) > 1 or indices[0] in inside):
            return False
    is_plain = all(node.op in (ops.LOAD, ops.STORE) and not node.hints for node in nodes)
    return is_plain and not exits_of(statements) and all(map(sharing.owns, nodes))


def _cell(access: Node) -> tuple[object, ...]:
    """Returns a key that is equal for accesses with the same indices."""
    return tuple(int(index.attr) if index.op is ops.CONST else index for index in access.indices)


class _ElementPromoter(Rewriter):
    """Loads each element before its first statement, redirects its accesses to slots, and stores it after its last."""

    def __init__(self, elements: list[_PromotedElement]) -> None:
        super().__init__()
        self.elements = elements
        self.slots: dict[Node, Buffer] = {}  # The slot that stands in for each access.

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        for element in self.elements:
            if element.first is node:
                self.load(element)
        if node in self.slots:
            made = self.b.emit(node.op, node.type, args[len(node.indices) :], self.slots[node])
        else:
            made = self.copy(node, args)
        for element in self.elements:
            if element.last is node:
                self.store(element)
        return made

    def load(self, element: _PromotedElement) -> None:
        """Makes a slot for each cell of an element, and loads the cell into it."""
        cells = {_cell(access): access for access in element.accesses}
        variables = {cell: slot(access.attr.name, access.attr.type) for cell, access in cells.items()}
        self.slots |= {access: variables[_cell(access)] for access in element.accesses}
        for access in cells.values():
            self.b.store(self.slots[access], self.b.load(access.attr, self.indices(access)))

    def store(self, element: _PromotedElement) -> None:
        """Writes back each cell of an element that the iteration may have changed."""
        stores = {_cell(access): access for access in element.accesses if access.op is ops.STORE}
        for store in stores.values():
            self.b.store(store.attr, self.b.load(self.slots[store]), self.indices(store))

    def indices(self, access: Node) -> list[Node]:
        return [self.values.get(index, index) for index in access.indices]
