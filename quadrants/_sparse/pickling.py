"""The pickled records of sparse nodes and fields. The guide's page on storage states their format.

A field's record refers to its node, so fields that share a node share it again when they are loaded.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants._sparse import kernels
from quadrants._sparse.host import ActiveSparseBlocks, find
from quadrants._sparse.levels import NodeKind
from quadrants._sparse.nodes import SparseNode
from quadrants._storage import memory
from quadrants._storage.field import make_field
from quadrants._storage.pickling import Record, add_kind, to_bytes
from quadrants._storage.trees import SNode, root
from quadrants_codegen.ir.types import BY_NAME


def _indices(data: bytes, rank: int) -> NDArray[np.int32]:
    return np.frombuffer(data, "<i4").reshape(-1, rank)


def node_record(node: SparseNode) -> Record:
    """Returns the record of a node, with the indices of its active cells."""
    parent, active = node._parent, b""
    assert parent
    if node._level:
        node._level.tree.check()
        blocks = ActiveSparseBlocks(node._level.path)
        active = to_bytes(blocks.indices(blocks.mask))
    return {
        "type": node._type.value,
        "parent": parent if isinstance(parent, SparseNode) else parent._levels,
        "levels": [tuple(digit) for digit in node._own],
        "chunk_size": node._chunk_size,
        "is_pooled": bool(node._level and node._level.pool),
        "active": active,
    }


def load_node(type: str, parent: Any, levels: Any, chunk_size: Any, is_pooled: bool, active: bytes) -> SparseNode:
    above = parent if isinstance(parent, SparseNode) else SNode(root._tree, root, parent)
    node = SparseNode(above, NodeKind(type), levels, chunk_size)
    if active:
        node._is_pooled = is_pooled
        kernels.activate_cells(node._path().levels[-1], _indices(active, len(node.shape)))
    return node


def field_record(field: Any) -> Record:
    """Returns the record of a sparse field, which lists only the cells whose bits are not all zero."""
    array, mapping = field._live(), field._sparse
    blocks = ActiveSparseBlocks(mapping.path)
    values = memory.read(mapping.in_use(array))[blocks.slots]
    bits = np.ascontiguousarray(values).view(f"u{values.itemsize}")
    is_set = bits.any(tuple(range(blocks.mask.ndim, values.ndim))) & blocks.mask
    return {
        "node": field.snode._parent,
        "name": field._name,
        "dtype": field._type.name,
        "element_shape": field._element_shape,
        "offset": field._offset,
        "indices": to_bytes(blocks.indices(is_set)),
        "data": to_bytes(values[is_set]),
    }


def load_field(node: Any, name: str, dtype: str, element_shape: Any, offset: Any, indices: bytes, data: bytes) -> Any:
    """Makes a field from its record. Its node has been loaded before, and has activated the cells."""
    type = BY_NAME[dtype]
    field: Any = make_field(type, element_shape, name)
    node.place(field, offset=offset)
    path = field._sparse.path
    digits = path.split(_indices(indices, len(node.shape)).T)
    slots = np.broadcast_to(find(path, digits)[0], digits[0].shape)
    values = np.frombuffer(data, type.dtype.newbyteorder("<")).reshape(-1, *element_shape)
    field._sparse.update(field._array, (slots, *digits[path.slot_rank :]), values)
    return field


def add_kinds() -> None:
    add_kind(2, "sparse node", (SparseNode,), node_record, load_node)
    # It has no class of its own, so the kind "storage" passes such fields on.
    add_kind(2, "sparse field", (), field_record, load_field)
