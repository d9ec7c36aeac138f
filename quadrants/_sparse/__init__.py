"""Sparse fields: pointer, bitmasked and dynamic nodes, built from plain arrays and the IR's ordinary ops.

While a kernel is traced, a sparse field is a dense *virtual* buffer (`virtual.py`). Once the whole kernel is traced,
`lowering.py` rewrites the accesses to those buffers into look-ups in the tree's arrays. Start with `levels.py`, which
describes those arrays and defines the words *digit*, *table* and *pool*.

In this package, a variable named `slot` is a *pool slot*, and not the IR's variable. One named `block` is a sparse
block, and a `row` is the axis of a parallel loop that the CPU vectorises.
"""
