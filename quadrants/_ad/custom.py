"""Decorators that keep a function's launches from being differentiated, or that give it a gradient of its own."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

from quadrants._ad import context
from quadrants._errors import QuadrantsRuntimeError, also

_P = ParamSpec("_P")
_Result = TypeVar("_Result")


def no_grad(func: Callable[_P, _Result]) -> Callable[_P, _Result]:
    """Decorates a function or a kernel so that its launches change no gradient and no dual."""

    @functools.wraps(func, updated=())
    def unrecorded(*args: Any, **kwargs: Any) -> Any:
        with context.within(replace(context.current(), is_recorded=False, has_tangents=False)):
            return func(*args, **kwargs)

    unrecorded.grad = lambda *args, **kwargs: None  # type: ignore[attr-defined]
    return unrecorded


def grad_replaced(func: Callable[_P, _Result]) -> Callable[_P, _Result]:
    """Decorates a function whose gradient you supply yourself.

    A tape does not differentiate the function's launches. Its backward pass calls the function that `grad_for` has
    marked.
    """

    @functools.wraps(func, updated=())
    def replaced(*args: Any, **kwargs: Any) -> Any:
        outer, backward = context.current(), replaced.grad  # type: ignore[attr-defined]
        is_recorded = outer.tape and outer.is_recorded
        if is_recorded and backward is None:
            raise also(QuadrantsRuntimeError, TypeError)(
                f"`{func.__name__}` has no gradient. Mark a function with @qd.ad.grad_for({func.__name__})."
            )
        step = outer.tape._replacing(lambda: backward(*args, **kwargs)) if is_recorded else contextlib.nullcontext()
        with step, context.within(replace(outer, is_recorded=False)):
            return func(*args, **kwargs)

    replaced.grad = None  # type: ignore[attr-defined]
    return replaced


def grad_for(primal: Callable[..., Any]) -> Callable[[Callable[_P, _Result]], Callable[_P, _Result]]:
    """Returns a decorator that marks a function as the gradient of `primal`, which must be under `grad_replaced`.

    The backward pass calls the marked function with the arguments that `primal` was called with.
    """

    def mark(func: Callable[_P, _Result]) -> Callable[_P, _Result]:
        name = getattr(primal, "__name__", primal)
        if "grad" not in getattr(primal, "__dict__", ()):
            raise QuadrantsRuntimeError(f"grad_for needs a function under @qd.ad.grad_replaced, which `{name}` is not.")
        if primal.grad is not None:  # type: ignore[attr-defined]
            raise QuadrantsRuntimeError(f"`{name}` has a gradient already.")
        primal.grad = func  # type: ignore[attr-defined]
        return func

    return mark
