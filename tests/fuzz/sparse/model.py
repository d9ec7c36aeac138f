"""What sparse trees mean, in dense arrays: a field is its values, and a sparse node is a mask of its active cells."""

import numpy as np


class Node:
    def __init__(self, name, parent=None, kind="dense", extents=None):
        """`extents` is by axis."""
        self.name, self.parent, self.kind, self.own = name, parent, kind, extents or {}
        self.children, self.fields, self.sizes = [], [], dict(parent.sizes if parent else {})
        for axis, extent in self.own.items():
            self.sizes[axis] = self.sizes.get(axis, 1) * extent
        self.axes = sorted(self.sizes)
        self.shape = tuple(self.sizes[axis] for axis in self.axes)
        self.active = np.zeros(self.shape, bool)
        self.sparse = [*(parent.sparse if parent else ()), *[self] * (kind != "dense")]  # From the root down to here.
        if parent:
            parent.children.append(self)

    @property
    def list_axis(self):
        return self.axes.index(*self.own)

    def index_in(self, above, index):
        """The cell of a node above this one in which a cell lies."""
        given = dict(zip(self.axes, index))
        return tuple(given[axis] // (self.sizes[axis] // above.sizes[axis]) for axis in above.axes)

    def mask(self):
        if not self.sparse:
            return np.ones(self.shape, bool)
        last = self.sparse[-1]
        return last.active[self.index_in(last, np.indices(self.shape))]

    def cells(self):
        return list(map(tuple, np.argwhere(self.mask()).tolist()))

    def activate(self, index):
        for node in self.sparse:
            cell = list(self.index_in(node, index))
            if node.kind == "dynamic":
                cell[node.list_axis] = slice(cell[node.list_axis] + 1)
            node.active[tuple(cell)] = True

    def list_at(self, index):
        """The cells of a list, as an index."""
        return (*index[: self.list_axis], slice(None), *index[self.list_axis :])

    def length(self, index):
        return int(self.active[self.list_at(index)].sum())

    def deactivate(self, index):
        self.active[self.list_at(index) if self.kind == "dynamic" else index] = False
        self.settle()

    def deactivate_all(self):
        for node in self.below():
            node.active[...] = False
        self.settle()

    def settle(self):
        """Whatever lies below an inactive cell is inactive and zero."""
        for node in self.below():
            if node is not self and node.kind != "dense":
                node.active &= node.parent.mask()[node.index_in(node.parent, np.indices(node.shape))]
            for field in node.fields:
                field.values[~node.mask()] = 0

    def below(self):
        return [self, *(node for child in self.children for node in child.below())]


class Field:
    """Indices here have no offset."""

    def __init__(self, name, node, dtype, entries, offset):
        self.name, self.node, self.dtype, self.entries, self.offset = name, node, dtype, entries, offset
        self.values = np.zeros(node.shape + (entries,) * bool(entries), np.int64)
        node.fields.append(self)

    def holds(self, index):
        return all(0 <= k < extent for k, extent in zip(index, self.node.shape))

    def read(self, index):
        return int(self.values[index].sum())

    def write(self, index, value, adds):
        self.node.activate(index)
        self.values[index] = value + self.values[index] * adds
