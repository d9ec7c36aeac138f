"""Automatic differentiation, from IR to IR. Each result is an ordinary kernel, which any target compiles.

`forward.py` is forward mode, and `gradient.py` runs the steps of reverse mode. The *primal* is the kernel that is being
differentiated, or one of its values. docs/source/architecture_autodiff.md gives an overview.
"""
