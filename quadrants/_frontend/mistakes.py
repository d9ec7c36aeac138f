"""Errors and warnings for mistakes that show in how an expression was written, and not in its values alone."""

import ast
from collections.abc import Container
from typing import Any

from quadrants._errors import QuadrantsSyntaxError
from quadrants._frontend.names import Names
from quadrants._lang.matrix import Matrix
from quadrants._lang.promotion import type_of
from quadrants._lang.trace import Trace
from quadrants._lang.values import SCALARS, Place, Scalar, Value, advice_for, is_array
from quadrants._storage.tensor import unwrap
from quadrants_codegen.ir.types import u1

_COPY = "Copy it to a new variable"
_KEEP = "Keep what changes in a field"
_STATIC_ONLY = "can only be used inside qd.static(...)."
_REFUSALS: dict[type, str] = {
    **dict.fromkeys((ast.Is, ast.IsNot), f"`is` {_STATIC_ONLY}"),
    **dict.fromkeys((ast.In, ast.NotIn), f"`in` {_STATIC_ONLY}"),
    **dict.fromkeys((ast.Set, ast.SetComp), f"A set {_STATIC_ONLY}"),
    **dict.fromkeys((ast.Lambda, ast.FunctionDef), "A kernel cannot define functions. Write a @qd.func outside it."),
    **dict.fromkeys((ast.Import, ast.ImportFrom), "A kernel cannot import. Import at the top of the file."),
    **dict.fromkeys((ast.Global, ast.Nonlocal), "A kernel cannot change Python's variables. Use a field of shape ()."),
    **dict.fromkeys((ast.Try, ast.Raise), "Kernels have no exceptions. To stop with a message, use `assert`."),
    ast.With: (
        "In a kernel, 'with' requires a call expression, and only supports qd.stream_parallel(), qd.checkpoint(), "
        "qd.graph.parallel_context() and qd.graph.parallel()."
    ),
    ast.Match: "Kernels have no `match`. Use `if` and `elif`.",
    ast.Delete: "Kernels have no `del`. A variable ends with the block in which it was first set.",
    **dict.fromkeys((ast.Yield, ast.YieldFrom), "Kernels have no `yield`. Store the values in an array."),
    ast.ClassDef: "A kernel cannot define classes. Write a @qd.dataclass outside it.",
}


def refusal(node: ast.AST) -> QuadrantsSyntaxError:
    """Returns the error for a construct of Python that kernels do not support."""
    return QuadrantsSyntaxError(
        _REFUSALS.get(type(node), f"Python's `{type(node).__name__}` is not part of the language.")
    )


def not_assignable(target: ast.expr, thing: Any, names: Names, parameters: Container[str] | None) -> Exception:
    """Returns the error for an assignment to `target`, which evaluated to `thing` and not to a place.

    `parameters` holds the names of the kernel's parameters, and is None inside a func.
    """
    root, attributes = target, []
    while isinstance(root, (ast.Attribute, ast.Subscript)):
        if isinstance(root, ast.Attribute):
            attributes.append(root.attr)
        root = root.value
    name = root.id if isinstance(root, ast.Name) else None
    is_local = name in names.locals
    if is_array(thing):
        cause = f"it is a whole array.{advice_for(thing, ast.unparse(target))}"
    elif "shape" in attributes:
        cause = "a shape cannot change. Allocate another array, outside the kernel."
    elif callable(thing):
        cause = "it is a function."
    elif name is None:
        cause = "it is part of a result that is in no variable. Put that result in a variable first."
    elif isinstance(thing, Value) and parameters is not None and name in parameters:
        cause = f"a kernel cannot change its parameters. {_KEEP if attributes and name == 'self' else _COPY}."
    elif isinstance(thing, Value) and is_local and not isinstance(names.locals[name], Place):
        cause = f"`{name}` stands for a value, and not for a variable. {_COPY}."
    elif is_local and target is root and thing is not None and isinstance(thing, SCALARS):
        cause = f"it is a constant, from qd.static or qd.template(). {_COPY}."
    else:
        cause = f"it is a Python object, which is fixed when the kernel compiles. {_KEEP}."
    return QuadrantsSyntaxError(f"`{ast.unparse(target)}` cannot be assigned to: {cause}")


def warn_of_operands(trace: Trace, op: ast.AST, left: Any, right: Any) -> None:
    """Warns of `bool + bool` and of `[x] * n` with a runtime `n`, which do not mean what they do in Python."""
    if isinstance(op, ast.Add) and _is_bool(left) and _is_bool(right):
        trace.warn("The sum of two bools is a bool here, so True + True is False. Use `or`, or count with int(...).")
    elif isinstance(op, ast.Mult) and type(left) is list and len(left) == 1 and isinstance(right, Scalar):
        trace.warn(
            "This multiplies the list's item, and does not repeat it: the length of a list is fixed while the kernel "
            "compiles. For a length that varies, use a field or an ndarray."
        )


def warn_of_negative_index(trace: Trace, array: Any, key: ast.expr) -> None:
    """Warns of `a[-1]`, unless the array has an offset or clamps its indices, which makes such an index valid."""
    for index in key.elts if isinstance(key, ast.Tuple) else (key,):
        is_negated = isinstance(index, ast.UnaryOp) and isinstance(index.op, ast.USub)
        if is_negated and isinstance(index.operand, ast.Constant):  # type: ignore[attr-defined]
            if not any(getattr(unwrap(array), name, None) for name in ("_offset", "_clamps")):
                trace.warn("In a kernel, indices do not count from the end. Write a[a.shape[0] - 1].")


def _is_bool(value: Any) -> bool:
    first = value._entries[0] if isinstance(value, Matrix) and value._entries else value
    return isinstance(first, Scalar) and type_of(first) is u1


def warn_of_hidden_field(trace: Trace, name: str, outer: Any, function: ast.FunctionDef) -> None:
    """Warns if a new variable hides the global field `outer` and is never read. The user meant to set the field."""
    uses = (node for node in ast.walk(function) if isinstance(node, ast.Name) and node.id == name)
    if is_array(outer) and not any(isinstance(node.ctx, ast.Load) for node in uses):
        trace.warn(f"This makes a new variable, and leaves the field `{name}` as it is.{advice_for(outer, name)}")
