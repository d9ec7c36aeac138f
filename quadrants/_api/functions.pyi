# mypy: disable-error-code="misc, overload-cannot-match, overload-overlap"
from typing import Any, Protocol, TypeAlias, TypeVar, overload

from quadrants._api.arrays import _Key
from quadrants._api.matrices import _M, _N, _U, Matrix, Vector, _Dtype, _Operand, _Scalar
from quadrants.tile import Tile

__all__ = [
    "abs", "acos", "asin", "atan", "atan2", "atomic_add", "atomic_and", "atomic_cas", "atomic_exchange", "atomic_max",
    "atomic_min", "atomic_mul", "atomic_or", "atomic_sub", "atomic_xor", "bit_cast", "bit_shr", "cast", "cbrt", "ceil",
    "clock_counter", "cos", "cosh", "erf", "exp", "exp2", "expm1", "floor", "frexp", "get_addr", "global_thread_idx",
    "hypot", "log", "log10", "log1p", "max", "min", "one", "pow", "randn", "random", "raw_div", "raw_mod", "round",
    "rsqrt", "select", "sin", "sinh", "sqrt", "tan", "tanh", "volatile_load", "zero",
]  # fmt: skip

_Value = TypeVar("_Value", bound=_Operand | Tile)
_Compound = TypeVar("_Compound", bound=Matrix)

# A function that works element by element has four overloads: for scalars, vectors, matrices, and everything else.
_OrVector: TypeAlias = Vector[_U, _N] | _U
_OrMatrix: TypeAlias = Matrix[_U, _N, _M] | _U
_Other: TypeAlias = _Operand | Tile

class _ToFloat(Protocol):
    @overload
    def __call__(self, x: _Scalar) -> float: ...
    @overload
    def __call__(self, x: Vector[Any, _N]) -> Vector[float, _N]: ...
    @overload
    def __call__(self, x: Matrix[Any, _N, _M]) -> Matrix[float, _N, _M]: ...
    @overload
    def __call__(self, x: _Other) -> Any: ...

class _TwoToFloat(Protocol):
    @overload
    def __call__(self, x1: _Scalar, x2: _Scalar) -> float: ...
    @overload
    def __call__(self, x1: _OrVector[float, _N], x2: _OrVector[float, _N]) -> Vector[float, _N]: ...
    @overload
    def __call__(self, x1: _OrMatrix[float, _N, _M], x2: _OrMatrix[float, _N, _M]) -> Matrix[float, _N, _M]: ...
    @overload
    def __call__(self, x1: _Other, x2: _Other) -> Any: ...

class _TwoToCommon(Protocol):
    @overload
    def __call__(self, x1: _U, x2: _U) -> _U: ...
    @overload
    def __call__(self, x1: _OrVector[_U, _N], x2: _OrVector[_U, _N]) -> Vector[_U, _N]: ...
    @overload
    def __call__(self, x1: _OrMatrix[_U, _N, _M], x2: _OrMatrix[_U, _N, _M]) -> Matrix[_U, _N, _M]: ...
    @overload
    def __call__(self, x1: _Other, x2: _Other) -> Any: ...

class _Extreme(Protocol):
    @overload
    def __call__(self, *args: _U) -> _U: ...
    @overload
    def __call__(self, *args: _OrVector[_U, _N]) -> Vector[_U, _N]: ...
    @overload
    def __call__(self, *args: _OrMatrix[_U, _N, _M]) -> Matrix[_U, _N, _M]: ...
    @overload
    def __call__(self, *args: _Other) -> Any: ...

class _Cast(Protocol):
    @overload
    def __call__(self, obj: _Scalar, dtype: _Dtype[_U]) -> _U: ...
    @overload
    def __call__(self, obj: Vector[Any, _N], dtype: _Dtype[_U]) -> Vector[_U, _N]: ...
    @overload
    def __call__(self, obj: Matrix[Any, _N, _M], dtype: _Dtype[_U]) -> Matrix[_U, _N, _M]: ...
    @overload
    def __call__(self, obj: _Other, dtype: type[_Compound]) -> _Compound: ...
    @overload
    def __call__(self, obj: object, dtype: _Dtype | type) -> Any: ...

class _Rounding(Protocol):
    @overload
    def __call__(self, x: _Value, dtype: None = None) -> _Value: ...
    @overload
    def __call__(self, x: _Scalar, dtype: _Dtype[_U]) -> _U: ...
    @overload
    def __call__(self, x: Vector[Any, _N], dtype: _Dtype[_U]) -> Vector[_U, _N]: ...
    @overload
    def __call__(self, x: Matrix[Any, _N, _M], dtype: _Dtype[_U]) -> Matrix[_U, _N, _M]: ...
    @overload
    def __call__(self, x: _Other, dtype: _Dtype) -> Any: ...

class _Atomic(Protocol):
    def __call__(self, x: _Value, y: _Other) -> _Value: ...

acos: _ToFloat
asin: _ToFloat
atan: _ToFloat
cbrt: _ToFloat
cos: _ToFloat
cosh: _ToFloat
erf: _ToFloat
exp: _ToFloat
exp2: _ToFloat
expm1: _ToFloat
log: _ToFloat
log10: _ToFloat
log1p: _ToFloat
rsqrt: _ToFloat
sin: _ToFloat
sinh: _ToFloat
sqrt: _ToFloat
tan: _ToFloat
tanh: _ToFloat
atan2: _TwoToFloat
hypot: _TwoToFloat
bit_shr: _TwoToCommon
raw_div: _TwoToCommon
raw_mod: _TwoToCommon
max: _Extreme
min: _Extreme
bit_cast: _Cast
cast: _Cast
ceil: _Rounding
floor: _Rounding
round: _Rounding
atomic_add: _Atomic
atomic_and: _Atomic
atomic_exchange: _Atomic
atomic_max: _Atomic
atomic_min: _Atomic
atomic_mul: _Atomic
atomic_or: _Atomic
atomic_sub: _Atomic
atomic_xor: _Atomic

def atomic_cas(x: _Value, expected: _Other, desired: _Other) -> _Value: ...
def volatile_load(target: _Value) -> _Value: ...
def abs(x: _Value) -> _Value: ...
def zero(x: _Value) -> _Value: ...
def one(x: _Value) -> _Value: ...
def frexp(x: _Scalar) -> tuple[float, int]: ...
def randn(dt: _Dtype[float] | None = None) -> float: ...
def clock_counter() -> int: ...
def global_thread_idx() -> int: ...
def get_addr(f: Any, indices: _Key) -> int: ...
@overload
def random() -> float: ...
@overload
def random(dtype: _Dtype[_U]) -> _U: ...
@overload
def pow(base: _U, exponent: _U) -> _U: ...
@overload
def pow(base: _OrVector[_U, _N], exponent: _OrVector[_U, _N]) -> Vector[_U, _N]: ...
@overload
def pow(base: _OrMatrix[_U, _N, _M], exponent: _OrMatrix[_U, _N, _M]) -> Matrix[_U, _N, _M]: ...
@overload
def pow(base: _Other, exponent: _Other) -> Any: ...
@overload
def select(cond: _Scalar, x1: _U, x2: _U) -> _U: ...
@overload
def select(cond: _OrVector[float, _N], x1: _OrVector[_U, _N], x2: _OrVector[_U, _N]) -> Vector[_U, _N]: ...
@overload
def select(
    cond: _OrMatrix[float, _N, _M], x1: _OrMatrix[_U, _N, _M], x2: _OrMatrix[_U, _N, _M]
) -> Matrix[_U, _N, _M]: ...
@overload
def select(cond: _Other, x1: object, x2: object) -> Any: ...
