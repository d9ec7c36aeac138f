"""The host's side of automatic differentiation: it decides what to launch, and finds the memory.

`quadrants_codegen.autodiff` makes the kernels. docs/source/architecture_autodiff.md gives an overview.
"""
