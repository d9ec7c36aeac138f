# mypy: disable-error-code="misc, overload-overlap, type-var"
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, Generic, Literal, ParamSpec, SupportsIndex, TypeAlias, TypedDict, overload

from numpy.typing import NDArray
from typing_extensions import Self, TypeVar, TypeVarTuple, Unpack

from quadrants._api.matrices import Vector
from quadrants._api.options import _Arch
from quadrants._lang.graphs import GraphStatus
from quadrants._lang.iteration import Loopable
from quadrants._runtime.lowered import Lowered
from quadrants._runtime.streams import Stream

__all__ = ["grouped", "kernel", "ndrange", "static"]

_P = ParamSpec("_P")
_Callable = TypeVar("_Callable", bound=Callable[..., Any])
_Function = TypeVar("_Function", covariant=True)
_Overridable = TypeVar("_Overridable", contravariant=True)
_Index = TypeVar("_Index", covariant=True, default=Any)
_T = TypeVar("_T")
_U = TypeVar("_U")
_Ts = TypeVarTuple("_Ts")

class _Launcher(Generic[_Function]):
    __name__: str
    # A keyword cannot be added to a ParamSpec, so `qd_stream` and `arch` leave the other arguments unchecked.
    @overload
    def __call__(self: _Launcher[Callable[_P, _T]], *args: _P.args, **kwargs: _P.kwargs) -> _T: ...
    @overload
    def __call__(self: _Launcher[Callable[..., _T]], *args: Any, qd_stream: Stream | None, **kwargs: Any) -> _T: ...
    @overload
    def lower(self: _Launcher[Callable[_P, Any]], *args: _P.args, **kwargs: _P.kwargs) -> Lowered: ...
    @overload
    def lower(self, *args: Any, arch: _Arch | None, **kwargs: Any) -> Lowered: ...
    def grad(self: _Launcher[Callable[_P, Any]], *args: _P.args, **kwargs: _P.kwargs) -> None: ...
    def resume(self, *args: Any, from_checkpoint: int | None, **kwargs: Any) -> GraphStatus: ...

# A subclass's kernel has a narrower `self` than the one that it overrides. Pyright allows that only if this class is
# contravariant, while a call needs the covariance of its base.
class Kernel(_Launcher[_Overridable]):
    @overload
    def __get__(self, instance: None, owner: Any = None, /) -> Self: ...
    @overload
    def __get__(
        self: _Launcher[Callable[Concatenate[_U, _P], _T]], instance: _U, owner: Any = None, /
    ) -> _Launcher[Callable[_P, _T]]: ...

class _Options(TypedDict, total=False):
    pure: bool | None
    fastcache: bool
    graph: bool

@overload
def kernel(_fn: _Callable, *, checkpoints: bool = False, **options: Unpack[_Options]) -> Kernel[_Callable]: ...
@overload
def kernel(
    *, checkpoints: Literal[True], **options: Unpack[_Options]
) -> Callable[[Callable[_P, object]], Kernel[Callable[_P, GraphStatus]]]: ...
@overload
def kernel(*, checkpoints: bool = False, **options: Unpack[_Options]) -> Callable[[_Callable], Kernel[_Callable]]: ...
@overload
def static(x: _T) -> _T: ...
@overload
def static(x: _T, y: _U, /, *xs: Unpack[_Ts]) -> tuple[_T, _U, Unpack[_Ts]]: ...

_Range: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | Vector[int] | NDArray[Any]
_Axes: TypeAlias = Sequence[int] | None

class ndrange(Loopable, Generic[_Index]):
    bounds: list[tuple[int, int]]
    @overload
    def __init__(self: ndrange[tuple[int, int]], i: _Range, j: _Range, /, *, axes: _Axes = None) -> None: ...
    @overload
    def __init__(
        self: ndrange[tuple[int, int, int]], i: _Range, j: _Range, k: _Range, /, *, axes: _Axes = None
    ) -> None: ...
    @overload
    def __init__(self: ndrange[Any], *args: _Range, axes: _Axes = None) -> None: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[_Index]: ...

class grouped(Loopable):
    def __init__(self, x: Any) -> None: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Vector[int]]: ...
