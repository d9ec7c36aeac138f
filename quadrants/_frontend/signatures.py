"""The signature of a func call: everything that the func's code can depend on, apart from runtime values.

Calls with equal signatures share one function of the IR. An argument that is passed by value contributes its type, an
array its identity, and a template its `template_key`.
"""

from collections.abc import Hashable, Iterator
from typing import Any

from quadrants._frontend.templates import template_key
from quadrants._lang.local_arrays import LocalArray, LocalStructArray
from quadrants._lang.matrix import MatrixPlace
from quadrants._lang.places import Cell, DictPlace, ListPlace
from quadrants._lang.struct import StructPlace
from quadrants._lang.values import Place, Scalar, Value
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Node, Region
from quadrants_codegen.ir.ops import Effect


class NoSignature(Exception):
    """Raised when an argument ties the func's code to this one call, so that the code cannot be shared."""


class Signature:
    """Computes the key of each argument of one call, and collects what a `call` node must pass.

    `entry` holds the nodes that were emitted while the func received its arguments. Those nodes convert each argument
    that is passed by value, and store it in a variable of the func.
    """

    def __init__(self, entry: Region) -> None:
        self.stores = [node for node in entry if node.op is ops.STORE]
        self.variables = {store.attr for store in self.stores}
        self.references: list[Buffer] = []  # The caller's variables that the func can assign to.
        self.kept: list[Any] = []  # The objects whose ids are in the key, kept so that the ids are not reused.

    def is_in_func(self, node: Node) -> bool:
        """Returns whether a node of the entry accesses a variable of the func.

        The other nodes convert the arguments.
        """
        return node.op.effect in ops.ACCESSES and node.attr in self.variables

    def key_of_reference(self, thing: Any) -> Hashable:
        """Returns the key of an argument that is passed by reference."""
        if isinstance(thing, (ListPlace, DictPlace)):  # The func could append to the caller's own list.
            raise NoSignature
        return self.key_of(thing)

    def key_of(self, thing: Any) -> Hashable:
        """Returns the key of an argument, in the form in which the func's body sees it."""
        if isinstance(thing, Cell) and thing.indices:
            return self._element(thing)
        if isinstance(thing, Cell):
            return self._variable(thing) if thing.buffer.space is Space.LOCAL else thing.buffer
        if isinstance(thing, MatrixPlace) and thing.variable:
            return self._variable(thing.variable)
        if isinstance(thing, StructPlace):
            self.kept.append(thing.type)
            return id(thing.type), *((name, self.key_of(member)) for name, member in thing.members.items())
        if isinstance(thing, LocalArray):
            return self._variable(thing._cell(())), thing.element_shape, thing._clamps
        if isinstance(thing, LocalStructArray):
            type = thing._struct_type
            self.kept.append(type)
            return LocalStructArray, id(type), *(self.key_of(thing._member(name)) for name in type._annotations)
        if isinstance(thing, (ListPlace, DictPlace)):
            return self._container(thing)
        # A constant or a kernel argument is valid in every function, so the node is its own key.
        if isinstance(thing, Scalar) and thing.node.op.effect is Effect.LEAF and not thing._place:
            return thing.node, repr(thing.literal)
        if isinstance(thing, (Place, Iterator)) or (isinstance(thing, Value) and not thing._is_from_host):
            raise NoSignature
        return template_key(thing, self.kept, is_for_func=True)

    def _variable(self, cell: Cell) -> Hashable:
        """Returns the key of a local variable. A variable of the caller is added to `references`."""
        buffer = cell.buffer
        if buffer in self.variables:
            return None, buffer.type, buffer.shape
        if not cell.is_private:
            raise NoSignature
        if buffer not in self.references:  # One variable may be passed twice.
            self.references.append(buffer)
        return self.references.index(buffer), buffer.type, buffer.shape

    def _element(self, cell: Cell) -> Hashable:
        """Returns the key of an array's element or a variable's entry, whose indices must have been passed by value."""
        # An index that was passed by value is a load from one of the func's variables. See `Func._receive`.
        if any(index.attr not in self.variables for index in cell.indices):
            raise NoSignature
        whole = cell.buffer if cell.buffer.space is Space.GLOBAL else self._variable(cell)
        return whole, *(index.type for index in cell.indices)

    def _container(self, container: ListPlace | DictPlace) -> Hashable:
        items = container.items.items() if isinstance(container, DictPlace) else enumerate(container.items)
        return getattr(container, "kind", dict), *((name, self.key_of(item)) for name, item in items)
