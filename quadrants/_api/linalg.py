"""Decompositions of small matrices."""

from quadrants._linalg import cholesky, eig, make_spd, outer, polar_decompose, solve, svd, sym_eig

__all__ = ["cholesky", "eig", "make_spd", "outer", "polar_decompose", "solve", "svd", "sym_eig"]
