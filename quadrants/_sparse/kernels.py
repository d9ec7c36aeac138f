"""The kernels through which Python activates, deactivates and copies cells, and the functions that launch them.

The first four functions are written in the kernel language. Using kernels means that there is only one allocator.
"""

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray as HostArray

from quadrants._lang.annotations import NDArray, Template
from quadrants._lang.functions import cast
from quadrants._lang.iteration import grouped, ndrange
from quadrants._lang.matrix import Vector
from quadrants._services import Services
from quadrants._sparse.functions import activate, deactivate
from quadrants._sparse.levels import SparseLevel


def activate_listed(node: Template, cells: NDArray) -> None:
    # The tuple hides the parameters' annotations from the type checker.
    arguments: Any = node, cells
    for row in range(arguments[1].shape[0]):
        activate(node, [arguments[1][row, axis] for axis in range(len(arguments[0].shape))])


def activate_every_cell(node: Template) -> None:
    for index in grouped(ndrange(*node.shape)):  # type: ignore[attr-defined]
        activate(node, index)


def deactivate_all(node: Template, cells: Template) -> None:
    for index in grouped(cells):
        deactivate(node, index)


def copy_active(target: Template, source: Template, shift: Template) -> None:
    arguments: Any = target, source, shift
    for index in grouped(target):
        arguments[0][index] = cast(arguments[1][index + Vector(arguments[2])], arguments[0].dtype)


def _make_room(level: SparseLevel, cells: HostArray[Any] | None) -> None:
    """Grows the pools above `cells` so that all of those can be activated in one launch. None stands for every cell."""
    if not level.tree.may_grow:
        return
    for pooled in level.path.levels:
        if pooled.pool:
            blocks = pooled.pool.most_blocks
            if cells is not None and not pooled.lengths:
                blocks = len(np.unique(pooled.cell.join(level.path.split(cells.T)), axis=1).T)
            elif cells is not None:  # A list needs every chunk up to the cell.
                blocks = int((level.path.split(cells.T)[len(pooled.cell.digits) - 1] + 1).sum())
            level.tree.grow(pooled.pool, blocks)


def activate_cells(level: SparseLevel, cells: HostArray[Any]) -> None:
    """Activates cells of a level. `cells` has a row of indices for each, in the shape of the level's node."""
    if len(cells):
        _make_room(level, cells)
        Services.launch_unobserved(activate_listed, level.node(), np.ascontiguousarray(cells, np.int32))


def activate_all(level: SparseLevel) -> None:
    _make_room(level, None)
    Services.launch_unobserved(activate_every_cell, level.node())


def copy(target: Any, source: Any) -> None:
    """Writes each active cell of the field `target` from the sparse field `source`, whose offset may differ."""
    offsets = (field._offset or (0,) * len(field.shape) for field in (source, target))
    Services.launch_unobserved(copy_active, target, source, tuple(map(operator.sub, *offsets)))


def clear(node: Any) -> None:
    """Deactivates every cell of a sparse node, or empties every list of a dynamic one."""
    Services.launch_unobserved(deactivate_all, node, node._parent if node._level.lengths else node)
