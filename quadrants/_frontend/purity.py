"""Purity analysis of plain Python: decides whether a call may change Python's state.

A func's code can be reused by later calls only if nothing that the func reads has changed. So tracing counts the calls
that may have effects, in `Trace.python_calls`. The analysis is conservative: an unknown function may have effects.
"""

import dis
import functools
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, MethodWrapperType, ModuleType, NoneType
from typing import Any

import numpy as np

_PURE_PACKAGES = frozenset({"quadrants", "builtins", "math", "operator", "_operator", "itertools"})
_WITH_EFFECTS = frozenset({"static_print", "next", "setattr", "delattr", "setitem", "exec", "eval", "open", "input"})
_BOUND_IN_C = (BuiltinMethodType, MethodWrapperType)
_READING_METHODS = frozenset({"items", "keys", "values", "get", "index", "count"})
# The prefixes of the bytecode instructions that only read and compute.
_HARMLESS = (
    *("LOAD_", "STORE_FAST", "BINARY_", "UNARY_", "COMPARE_OP", "IS_OP", "TO_BOOL", "BUILD_TUPLE", "RETURN_VALUE"),
    *("RETURN_CONST", "JUMP_", "POP_", "COPY", "SWAP", "RESUME", "NOP", "NOT_TAKEN", "EXTENDED_ARG"),
)


def may_have_effects(callee: Any) -> bool:
    """Returns whether calling `callee` may change any Python object."""
    callee = callee.func if isinstance(callee, functools.partial) else callee
    callee = callee.__func__ if isinstance(callee, MethodType) else callee
    # This is a method of a built-in object, such as `items.append`.
    if isinstance(callee, _BOUND_IN_C) and not isinstance(callee.__self__, (ModuleType, NoneType)):
        return not isinstance(callee.__self__, (str, int, float, tuple)) and callee.__name__ not in _READING_METHODS
    owner = callee if isinstance(callee, (FunctionType, BuiltinMethodType, type)) else type(callee)
    if (owner.__module__ or "").partition(".")[0] in _PURE_PACKAGES:
        return owner.__name__ in _WITH_EFFECTS
    # Of other classes and callable objects, only NumPy's scalar types and ufuncs are trusted.
    if isinstance(owner, type):
        return not issubclass(owner, (np.generic, np.ufunc))
    return not (isinstance(owner, FunctionType) and _is_formula(owner.__code__))


def hook_may_have_effects(owner: Any, name: str) -> bool:
    """Returns whether the class of `owner` has a property or a special method `name` that may have effects."""
    hook = getattr(owner.__class__, name, None)
    if isinstance(hook, property):
        hook = hook.fget
    elif not name.startswith("__"):
        return False
    return isinstance(hook, FunctionType) and may_have_effects(hook)


@functools.lru_cache(maxsize=1024)
def _is_formula(code: CodeType) -> bool:
    """Returns whether a function only reads and computes.

    It must call nothing, and have no `+=`, which can change a list.
    """
    return all(
        step.opname.startswith(_HARMLESS) and not (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
        for step in dis.get_instructions(code)
    )
