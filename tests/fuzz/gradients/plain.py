"""Runs a program in Python itself, with every float an f64. It uses nothing of Quadrants."""

import ast
import functools
import itertools
import re
from types import SimpleNamespace

import numpy as np

from tests.fuzz import plain
from tests.fuzz.gradients.parallel import BLOCK_DIM
from tests.fuzz.plain_syntax import rewritten


class _Array(plain.Array):
    def _index(self, key):
        return () if key is None else tuple(key) if isinstance(key, np.ndarray) else key

    def fill(self, value):
        self.cells[...] = value


class _Constants(_Array):
    """What passes through an array without derivatives is a constant, so every run stores what the first one did."""

    def __init__(self, cells, rank):
        super().__init__(cells, rank)
        self.first_run, self.stores = {}, itertools.count()

    def from_numpy(self, values):
        self.cells[...], self.stores = values, itertools.count()

    def __setitem__(self, key, value):
        super().__setitem__(key, self.first_run.setdefault(next(self.stores), value))


def _allocate(type, shape, needs_grad=False, needs_dual=False):
    if isinstance(type, dict):
        return plain.Structs({name: _allocate(member, shape, needs_grad) for name, member in type.items()})
    scalar, element = type if isinstance(type, tuple) else (type, ())
    kind = _Constants if scalar is np.float64 and not needs_grad else _Array
    return kind(np.zeros(shape + element, scalar), len(shape))


# What each thread gets, from the arguments of all threads of its block.
_COLLECTIVES = {
    "sync": lambda given: given,
    "thread_idx": lambda given: range(len(given)),
    "invocation_id": lambda given: range(len(given)),
    "SharedArray": lambda given: [_Array(np.full(given[0][0], np.nan), 1)] * len(given),
    "shuffle": lambda given: [given[lane][0] for _, lane in given],
    "inclusive_add": lambda given: np.cumsum([value for value, _, _ in given]),
    "reduce_all_add": lambda given: [sum(value for value, _, _ in given)] * len(given),
}


def _run_blocks(thread, indices):
    """Each thread is a generator, which yields at a collective operation."""
    for first in range(0, len(indices), BLOCK_DIM):
        threads = list(map(thread, indices[first : first + BLOCK_DIM]))
        answers = [None] * len(threads)
        while all(asked := list(map(_resume, threads, answers))):
            answers = _COLLECTIVES[asked[0][0]]([arguments for _, arguments in asked])


def _resume(thread, answer):
    try:
        return thread.send(answer)
    except StopIteration:
        return None


class _Blocks(ast.NodeTransformer):
    def visit_FunctionDef(self, node):
        self.outer = [line.targets[0] for line in node.body if isinstance(line, ast.Assign)]
        return self.generic_visit(node)

    def visit_Call(self, node):
        if not ast.unparse(self.generic_visit(node).func).startswith("qd.simt."):
            return node
        return ast.Yield(ast.Tuple([ast.Constant(node.func.attr), ast.Tuple(node.args)]))

    def visit_For(self, node):
        if "thread_idx" not in ast.unparse(self.generic_visit(node).body[0]):
            return node
        made = ast.parse(f"def run({node.target.id}): pass\nqd.run_blocks(run, {ast.unparse(node.iter)})").body
        outer = [target.id for target in self.outer if isinstance(target, ast.Name)]
        made[0].body = [ast.Nonlocal(outer)] * bool(outer) + node.body
        return made


_QD = SimpleNamespace(
    **vars(plain.qd) | {"f32": np.float64, "field": _allocate, "ndarray": _allocate, "run_blocks": _run_blocks}
)
_QD.Vector = lambda entries: np.array(entries)
_QD.Vector.zero = lambda scalar, size: np.zeros(size)
_QD.local_array = lambda type, shape: _allocate(type, shape, needs_grad=True)
_QD.svd = lambda matrix: (None, np.diag(np.linalg.svd(matrix)[1]), None)
_QD.template = lambda: lambda array: array


@functools.lru_cache(1)
def _compiled(program):
    """A random number is read from the cell in which a backend has stored it."""
    program = re.sub(r"(\w+) = qd\.random\(real\)\n *(.*) = \1\n", r"\1 = \2\n", program)
    return compile(ast.unparse(_Blocks().visit(rewritten(ast.parse(program)))), "<plain program>", "exec")


def define(program):
    """Gives the program's globals."""
    exec(_compiled(program), names := {"qd": _QD})
    return names
