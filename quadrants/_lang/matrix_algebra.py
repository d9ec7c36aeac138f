"""Determinants and inverses. A matrix is given as a list of rows, whose entries are numbers or runtime scalars."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from quadrants._lang.arithmetic import add
from quadrants._lang.composites import call
from quadrants._lang.dtypes import default_float
from quadrants._lang.promotion import promote, to_node
from quadrants._lang.trace import tracing
from quadrants._lang.values import Scalar
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import Type, f16, f32
from quadrants_codegen.maths.composites.inverses import DETERMINANT, INVERSE
from quadrants_codegen.maths.matrices import inverses

Rows = list[list[Any]]


def inner(a: Sequence[Any], b: Sequence[Any]) -> Any:
    """Returns the dot product of two sequences of scalars."""
    return functools.reduce(add, [x * y for x, y in zip(a, b)])


def to_terms(rows: Rows, type: Type) -> list[list[Term]]:
    """Converts the entries to terms of the IR, in the type in which `type` is computed. That is f32 for f16."""
    b, working = tracing().b, f32 if type is f16 else type
    return [[Term(b, to_node(entry, working)) for entry in row] for row in rows]


def to_scalars(rows: list[list[Term]], type: Type) -> Rows:
    return [[Scalar(term.cast(type).node) for term in row] for row in rows]


def _runtime_float(rows: Rows) -> Type | None:
    """Returns the float type to compute in, or None if every entry is a Python number."""
    entries = [entry for row in rows for entry in row]
    if not any(isinstance(entry, Scalar) for entry in entries):
        return None
    return common if (common := promote(*entries)).is_float else default_float()


def determinant(rows: Rows) -> Any:
    """Returns the determinant: by cofactor expansion for a small matrix, and otherwise by a composite or by NumPy."""
    if len(rows) <= inverses.LARGEST_EXPANSION:
        return inverses.expansion(rows)
    if type := _runtime_float(rows):
        return Scalar(call(DETERMINANT, to_terms(rows, type)).cast(type).node)
    return float(np.linalg.det(rows))


def inverse(rows: Rows) -> Rows:
    """Returns the inverse. A singular matrix gives infinities or NaN and no error, in Python too."""
    if type := _runtime_float(rows):
        return to_scalars(call(INVERSE, to_terms(rows, type)), type)
    try:
        return np.linalg.inv(rows).tolist()  # type: ignore[no-any-return]
    except np.linalg.LinAlgError:
        return np.full_like(rows, np.nan, float).tolist()  # type: ignore[no-any-return]
