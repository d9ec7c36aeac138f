"""The functions with which kernels test, activate and deactivate cells, and use lists: `qd.activate` and its kin.

Their indices are in the node's own shape, and have no offset.
"""

from typing import Any

from quadrants._errors import QuadrantsIndexError, QuadrantsRuntimeError, QuadrantsTypeError, also
from quadrants._lang.arrays import ArrayView, index_list
from quadrants._lang.trace import state
from quadrants._lang.values import Place, Scalar, describe
from quadrants._sparse import lists
from quadrants._sparse.levels import NodeKind
from quadrants._sparse.virtual import BufferMeaning, Role, VirtualBuffers
from quadrants._storage.trees import SNode

_WrongIndices = also(QuadrantsIndexError, QuadrantsRuntimeError)


def _node(function: str, thing: Any) -> Any:
    """Returns the tree node that is given to `qd.<function>`. A field stands for its leaf, which is dense."""
    if not state.trace:
        raise also(QuadrantsRuntimeError, AssertionError)(f"qd.{function} can only be used inside a kernel or a func.")
    node = thing if isinstance(thing, SNode) else getattr(thing, "snode", None)
    if not isinstance(node, SNode):
        raise QuadrantsTypeError(f"qd.{function} needs a node of a tree, such as x.parent(), not {describe(thing)}.")
    return node


def _activity(node: Any, indices: Any) -> Place:
    """Returns the place in a virtual buffer that stands for whether a node's cell is active."""
    if len(given := index_list(indices)) != len(node.shape):
        raise _WrongIndices(f"This {node._type.value} node has {len(node.shape)} axes, but got {len(given)} indices.")
    path = node._path()
    buffer = VirtualBuffers.current().buffer(BufferMeaning(Role.ACTIVITY, path, path.levels[-1]), str(node), node.shape)
    return ArrayView(buffer)._subscript(given)


def _kind(node: SNode) -> NodeKind:
    return getattr(node, "_type", NodeKind.DENSE)


def _kind_to_change(function: str, node: SNode) -> NodeKind:
    """Returns the kind of a node that is to be activated or deactivated, and refuses a field."""
    if node._is_leaf:
        raise also(QuadrantsTypeError, RuntimeError)(f"qd.{function} needs a node, such as x.parent(), not a field.")
    return _kind(node)


def _list(function: str, thing: Any, indices: Any) -> lists.SparseListPlace:
    """Returns the list that a node and indices name. The indices may include the list's own, which is ignored."""
    node = _node(function, thing)
    node = node._parent if node._is_leaf else node
    if _kind(node) is not NodeKind.LIST:
        raise QuadrantsTypeError(f"qd.{function} only works on dynamic nodes, and this is a {_kind(node).value} one.")
    given, rank = index_list(indices), len(node.shape)
    if len(given) == rank:
        del given[node._list_axis]
    if len(given) != rank - 1:
        raise _WrongIndices(f"A list of this node has {rank - 1} indices, but got {len(given)}.")
    return lists.SparseListPlace(node, given)


def is_active(node: Any, indices: Any) -> Scalar:
    """Returns whether the cell of a pointer or bitmasked node is active."""
    node = _node("is_active", node)
    if _kind(node) not in (NodeKind.POINTER, NodeKind.BITMASKED):
        raise QuadrantsTypeError("qd.is_active only works on pointer, hash or bitmasked nodes. There is no hash node.")
    return Scalar(_activity(node, indices).load().node)


def activate(node: Any, indices: Any) -> None:
    """Activates a cell and those above it, as a store would. It has no effect on a dense node."""
    node = _node("activate", node)
    if _kind_to_change("activate", node) is not NodeKind.DENSE:
        _activity(node, indices).store(True)


def deactivate(node: Any, indices: Any) -> None:
    """Deactivates a cell and all below it, or empties a list. It has no effect on a dense node."""
    node = _node("deactivate", node)
    if _kind_to_change("deactivate", node) is NodeKind.LIST:
        _list("deactivate", node, indices).deactivate()
    elif _kind(node) is not NodeKind.DENSE:
        _activity(node, indices).store(False)


def append(node: Any, indices: Any, val: Any) -> Scalar:
    """Adds an element to a list of a dynamic node, in one step, and returns its index."""
    return _list("append", node, indices).append(val)


def length(node: Any, indices: Any) -> Scalar:
    """Returns the number of elements in a list of a dynamic node."""
    return _list("length", node, indices).length()


def no_activate(*args: Any) -> None:
    """Makes the whole kernel drop each write to an inactive cell of these nodes, instead of activating it."""
    if not state.trace:
        return
    for node in args:
        if isinstance(node, SNode) and _kind(node) is not NodeKind.DENSE:
            VirtualBuffers.current().no_activate.add(node._path().levels[-1])  # type: ignore[attr-defined]
