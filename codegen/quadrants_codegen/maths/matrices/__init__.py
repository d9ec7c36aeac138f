"""Algorithms on small matrices, written out as IR. Each thread works on a matrix of its own."""
