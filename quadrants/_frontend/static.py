"""Evaluates the arguments of `qd.static`.

Python itself runs them, so they may use any expression, such as `is` or `in`.
"""

import ast
from types import CodeType
from typing import Any

from quadrants._frontend.names import UNBOUND, Names
from quadrants._frontend.purity import may_have_effects
from quadrants._lang.iteration import static
from quadrants._lang.places import load
from quadrants._lang.trace import Trace

_NOWHERE: dict[str, Any] = {"lineno": 1, "col_offset": 0}


class _HookInserter(ast.NodeTransformer):
    """Rewrites an expression so that the trace sees its attributes, items and calls, and collects its names.

    For example, `self.n` becomes `__attribute(self, "n")`. The trace must see that read, since a launch may supply the
    attribute.
    """

    def __init__(self) -> None:
        self.names: set[str] = set()

    def visit_Name(self, node: ast.Name) -> ast.AST:
        self.names.add(node.id)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return _call("__attribute", self.visit(node.value), ast.Constant(node.attr, **_NOWHERE))

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        return _call("__item", self.visit(node.value), self.visit(node.slice))

    def visit_Slice(self, node: ast.Slice) -> ast.AST:
        bounds = (node.lower, node.upper, node.step)
        return _call("__slice", *(self.visit(bound or ast.Constant(None, **_NOWHERE)) for bound in bounds))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _call("__callee", node.func)
        return node


def _call(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load(), **_NOWHERE), list(args), [], **_NOWHERE)


def _compile(call: ast.Call) -> tuple[CodeType, list[str]]:
    """Returns code that evaluates the arguments of a call as a tuple, and the names that the code uses."""
    rewriter = _HookInserter()
    arguments = ast.Tuple(list(map(rewriter.visit, call.args)), ast.Load(), **_NOWHERE)
    # Loading a variable emits IR, so the order of the names must not depend on their hashes.
    return compile(ast.Expression(arguments), __file__, "eval"), sorted(rewriter.names)


def _is_path(node: ast.expr) -> bool:
    """Returns whether an expression is a dotted name, such as `self.config.size`."""
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and _is_path(node.value))


def _follow(path: ast.expr, names: Names, trace: Trace) -> Any:
    if isinstance(path, ast.Attribute):
        return trace.attribute(_follow(path.value, names, trace), path.attr)
    assert isinstance(path, ast.Name)
    if (thing := names.find(path.id)) is UNBOUND:
        raise names.missing(path.id)
    return load(thing)


def evaluate_static(call: ast.Call, names: Names, trace: Trace) -> Any:
    """Returns the result of a call of `qd.static`."""
    if all(map(_is_path, call.args)):  # Dotted names are the commonest case, and are quicker to follow than to compile.
        return static(*[_follow(arg, names, trace) for arg in call.args])
    # The code is cached on the AST node, for unrolled loops and for funcs that are traced again.
    if "compiled" not in vars(call):
        vars(call)["compiled"] = _compile(call)
    code, used = vars(call)["compiled"]
    scope = {name: load(thing) for name in used if (thing := names.find(name)) is not UNBOUND}

    def note(callee: Any) -> Any:
        trace.python_calls += may_have_effects(callee)
        return callee

    def item(container: Any, key: Any) -> Any:
        value = container[key]
        trace.note_item(container, key, value)
        return value

    try:
        hooks = {"__attribute": trace.attribute, "__callee": note, "__item": item, "__slice": slice}
        return static(*eval(code, scope | hooks))
    except NameError as error:
        raise (names.missing(str(error.name)) if error.name in used else error) from None
