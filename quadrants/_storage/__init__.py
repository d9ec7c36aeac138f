"""Fields, ndarrays and tensors. Each is one strided array, and a mapping from logical indices to that array's.

*Logical* indices and shapes are those that the user sees, and *physical* ones are those of the array. Several classes
have to do with the difference. Users choose an arrangement with the first two:

- `qd.Layout` is an enum. It says whether a field keeps the entries of an element together (AOS) or apart (SOA). That
  changes only the array's strides, and needs no mapping.
- `qd.layouts.StorageLayout` is the base class of a tensor's layouts. It is a formula for any shape.

An `IndexMapping` is the private formula of one array, from logical to physical indices. Row-major storage has none.

- `NestedMapping` permutes axes, or splits them into digits. It serves `order=`, `StridedLayout` and dense trees.
- `LayoutMapping` applies any other `StorageLayout` to one logical shape.
- `SparseMapping` looks each cell up in the tables of a sparse tree.

An `ArrayForm` is all that a translation assumes about an array: its dtype, its rank or shape, and its mapping.
"""
