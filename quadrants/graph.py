"""Loops around a kernel's parallel loops, sections that do not depend on each other, and Taichi's compute graphs."""

from quadrants._compute_graph import Arg, ArgKind, Graph, GraphBuilder
from quadrants._lang.graphs import do_while, parallel, parallel_context

__all__ = ["Arg", "ArgKind", "Graph", "GraphBuilder", "do_while", "parallel", "parallel_context"]
