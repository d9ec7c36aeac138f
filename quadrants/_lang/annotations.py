"""The annotations for template and array parameters, and the evaluation of postponed annotations."""

import inspect
import sys
import typing
from collections.abc import Collection
from dataclasses import dataclass
from types import FrameType, NoneType, UnionType
from typing import Any

from quadrants._errors import QuadrantsSyntaxError
from quadrants._lang.matrix_type import MatrixType
from quadrants._lang.typing_forms import normalised, type_arguments


class _Annotation:
    """The base of annotations that are instances.

    It lets them stand where `typing` expects a class, as in `a | None`.
    """

    def __or__(self, other: Any) -> Any:
        return typing.Union[self, other]  # noqa: UP007

    __ror__ = __or__

    def __call__(self) -> None:
        """Raises an error. This method exists because `typing` accepts only a callable object as a type."""
        raise TypeError("this annotates a parameter; to allocate an array, call qd.ndarray(dtype, shape)")


class Template(_Annotation):
    """Annotates a parameter whose value is compiled into the kernel, so that each new value compiles the kernel again.

    A func receives such a parameter by reference. `Template[T]` means the same, and tells a type checker that the value
    is a `T`.
    """

    def __init__(self, element_type: Any = None, ndim: int | None = None) -> None:
        pass

    def __class_getitem__(cls, item: Any) -> "Template":
        return cls()

    def __repr__(self) -> str:
        return "qd.template()"


def ref(dtype: Any) -> Template:
    """Annotates a func's parameter that is passed by reference."""
    return Template()


@dataclass(frozen=True)
class NDArray(_Annotation):
    """Annotates a parameter that takes a `qd.ndarray`, a NumPy array or a tensor.

    An option that is None matches any array.

    `NDArray[qd.f32, Literal[2]]` is `NDArray(qd.f32, 2)` in the form that type checkers accept. With
    `boundary="clamp"`, an index that is out of range names the nearest element.
    """

    dtype: Any = None
    ndim: int | None = None
    element_dim: int | None = None  # These two are an older way to write a vector or matrix dtype.
    element_shape: tuple[int, ...] | None = None
    # This is the old name of `ndim`, and is kept only to give a clear error.
    field_dim: None = None
    needs_grad: bool | None = None
    boundary: str = "unsafe"

    def __post_init__(self) -> None:
        if self.field_dim is not None:
            raise ValueError("field_dim is now called ndim")
        if shape := tuple(self.element_shape or (None,) * (self.element_dim or 0)):
            if len(shape) > 2 or self.element_dim not in (None, len(shape)) or isinstance(self.dtype, MatrixType):
                raise ValueError("element_dim and element_shape must describe one vector or matrix, of a scalar dtype")
            vars(self).update(dtype=MatrixType(shape, self.dtype), element_dim=None, element_shape=None)
        if self.boundary not in ("unsafe", "clamp"):
            raise ValueError(f"boundary must be 'unsafe' or 'clamp', not {self.boundary!r}")

    def __class_getitem__(cls, item: Any) -> "NDArray":
        return cls(*type_arguments(item))


def required(annotation: Any) -> Any:
    """Returns `T` for `T | None`, and any other annotation unchanged."""
    if typing.get_origin(annotation) in (typing.Union, UnionType):
        if len(others := [option for option in annotation.__args__ if option is not NoneType]) == 1:
            return others[0]
    return annotation


def is_template(annotation: Any) -> bool:
    annotation = required(annotation)
    return annotation is Template or isinstance(annotation, Template)


def annotations_of(owner: Any, strict: bool = True, only: Collection[str] | None = None) -> dict[str, Any]:
    """Returns the annotations of a function or a class, or only those named in `only`, with postponed ones evaluated.

    A postponed annotation may also name a local of the code that is defining `owner`. Unless `strict`, an annotation
    that cannot be evaluated yet stays a string.
    """
    annotations = {name: value for name, value in inspect.get_annotations(owner).items() if not only or name in only}
    if postponed := [name for name, annotation in annotations.items() if isinstance(annotation, str)]:
        _evaluate(owner, annotations, postponed, strict)
    return {name: normalised(annotation) for name, annotation in annotations.items()}


def resolved_annotations(function: Any, early: dict[str, Any]) -> dict[str, Any]:
    """Returns `early`, the annotations as read at the definition, with those that were still strings then evaluated."""
    pending = [name for name, annotation in early.items() if isinstance(annotation, str)]
    return early | annotations_of(function, only=pending) if pending else early


def _evaluate(owner: Any, annotations: dict[str, Any], postponed: list[str], strict: bool) -> None:
    """Replaces the `postponed` items of `annotations` by their values.

    They are evaluated with the globals of `owner`, and with the locals of the running frames that are defining it.
    """
    module = getattr(owner, "__globals__", None) or getattr(sys.modules.get(owner.__module__), "__dict__", {})
    local: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_globals is module and frame.f_code.co_name in owner.__qualname__.split("."):
            local = {**frame.f_locals, **local}
        frame = frame.f_back
    for name in postponed:
        try:
            # A quoted annotation under `from __future__ import annotations` is quoted twice.
            while isinstance(annotations[name], str):
                annotations[name] = eval(annotations[name], module, local)
        except Exception as error:
            if strict:
                raise QuadrantsSyntaxError(
                    f"The annotation of `{name}` in `{owner.__name__}` cannot be evaluated: {error}"
                ) from None


# The package's own kernels use this, since a type checker would take `Template` for the value's type.
Static: Any = Template
