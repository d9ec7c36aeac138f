"""Sparse fields: pointer, bitmasked and dynamic nodes, over plain arrays that kernels reach by index.

While a kernel is traced, a sparse field is a dense *virtual* buffer (`virtual.py`). Once the kernel is whole,
`lowering.py` rewrites the accesses to those buffers into look-ups in the arrays that `levels.py` describes.
"""
