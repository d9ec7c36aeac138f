# mypy: disable-error-code="misc, overload-overlap, override"
from collections.abc import Iterator
from typing import Annotated, Any, Generic, Literal, NoReturn, Protocol, TypeAlias, overload

from typing_extensions import TypeVar

from quadrants._api.arrays import _Elements
from quadrants._lang import annotations

__all__ = ["NDArray", "Template", "ndarray", "template"]

_T = TypeVar("_T", default=Any)
_Element = TypeVar("_Element", covariant=True, default=Any)
_Rank = TypeVar("_Rank", bound=int, covariant=True, default=Any)

class _InKernel(_Elements[_Element], Generic[_Element, _Rank]):
    """An array argument, as the body of a kernel sees it."""

    ndim: int
    size: int
    n: int
    m: int
    element_shape: tuple[int, ...]
    element_type: type[_Element]
    # Only an unknown rank matches the first overload.
    @overload
    def __iter__(self: _InKernel[Any, NoReturn]) -> Iterator[Any]: ...
    @overload
    def __iter__(self: _InKernel[Any, Literal[1]]) -> Iterator[int]: ...
    @overload
    def __iter__(self: _InKernel[Any, Literal[2]]) -> Iterator[tuple[int, int]]: ...
    @overload
    def __iter__(self: _InKernel[Any, Literal[3]]) -> Iterator[tuple[int, int, int]]: ...
    @overload
    def __iter__(self) -> Iterator[Any]: ...

# A caller passes a NumPy array, where the body sees an array with `.grad` whose loops give indices. A protocol with an
# ordinary base class describes both: checkers ask of an argument only the members that the protocol itself declares.
class NDArray(_InKernel[_Element, _Rank], Protocol[_Element, _Rank]):
    # The arrays of NumPy, PyTorch and JAX have this, as buffers do. Lists, numbers and fields lack it.
    @property
    def itemsize(self) -> int: ...

Template: TypeAlias = Annotated[_T, "template"]

ndarray = annotations.NDArray
template = annotations.Template
