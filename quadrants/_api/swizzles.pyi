from typing import Any, Generic, Literal, TypeVar

from quadrants._api.matrices import Vector, _Entries, _Scalar

_T = TypeVar("_T", bound=float)
_N = TypeVar("_N", bound=int)

class _Entry:
    def __get__(self, vector: Vector[_T, Any], owner: Any = None, /) -> _T: ...
    def __set__(self, vector: Any, value: _Scalar, /) -> None: ...

class _Part(Generic[_N]):
    def __get__(self, vector: Vector[_T, Any], owner: Any = None, /) -> Vector[_T, _N]: ...
    def __set__(self, vector: Any, value: Vector[float, _N] | _Scalar | _Entries, /) -> None: ...

class Swizzles:
    """The swizzles of a vector, such as `v.xy`, each declared by name.

    With a `__getattr__` in place of this list, checkers would accept every misspelt method. The list has all swizzles
    of xyzw, but only the usual ones of rgba and stpq, since the rest would bury the methods in an editor's completions.
    """

    x = y = z = w = r = g = b = a = s = t = p = q = _Entry()
    rg = st = xx = xy = xz = xw = yx = yy = yz = yw = zx = zy = zz = zw = wx = wy = wz = ww = _Part[Literal[2]]()
    rgb = bgr = stp = xxx = xxy = xxz = xxw = xyx = xyy = xyz = xyw = xzx = xzy = xzz = xzw = xwx = _Part[Literal[3]]()
    xwy = xwz = xww = yxx = yxy = yxz = yxw = yyx = yyy = yyz = yyw = yzx = yzy = yzz = yzw = ywx = _Part[Literal[3]]()
    ywy = ywz = yww = zxx = zxy = zxz = zxw = zyx = zyy = zyz = zyw = zzx = zzy = zzz = zzw = zwx = _Part[Literal[3]]()
    zwy = zwz = zww = wxx = wxy = wxz = wxw = wyx = wyy = wyz = wyw = wzx = wzy = wzz = wzw = wwx = _Part[Literal[3]]()
    wwy = wwz = www = _Part[Literal[3]]()
    rgba = bgra = stpq = xxxx = xxxy = xxxz = xxxw = xxyx = xxyy = xxyz = xxyw = xxzx = xxzy = _Part[Literal[4]]()
    xxzz = xxzw = xxwx = xxwy = xxwz = xxww = xyxx = xyxy = xyxz = xyxw = xyyx = xyyy = xyyz = _Part[Literal[4]]()
    xyyw = xyzx = xyzy = xyzz = xyzw = xywx = xywy = xywz = xyww = xzxx = xzxy = xzxz = xzxw = _Part[Literal[4]]()
    xzyx = xzyy = xzyz = xzyw = xzzx = xzzy = xzzz = xzzw = xzwx = xzwy = xzwz = xzww = xwxx = _Part[Literal[4]]()
    xwxy = xwxz = xwxw = xwyx = xwyy = xwyz = xwyw = xwzx = xwzy = xwzz = xwzw = xwwx = xwwy = _Part[Literal[4]]()
    xwwz = xwww = yxxx = yxxy = yxxz = yxxw = yxyx = yxyy = yxyz = yxyw = yxzx = yxzy = yxzz = _Part[Literal[4]]()
    yxzw = yxwx = yxwy = yxwz = yxww = yyxx = yyxy = yyxz = yyxw = yyyx = yyyy = yyyz = yyyw = _Part[Literal[4]]()
    yyzx = yyzy = yyzz = yyzw = yywx = yywy = yywz = yyww = yzxx = yzxy = yzxz = yzxw = yzyx = _Part[Literal[4]]()
    yzyy = yzyz = yzyw = yzzx = yzzy = yzzz = yzzw = yzwx = yzwy = yzwz = yzww = ywxx = ywxy = _Part[Literal[4]]()
    ywxz = ywxw = ywyx = ywyy = ywyz = ywyw = ywzx = ywzy = ywzz = ywzw = ywwx = ywwy = ywwz = _Part[Literal[4]]()
    ywww = zxxx = zxxy = zxxz = zxxw = zxyx = zxyy = zxyz = zxyw = zxzx = zxzy = zxzz = zxzw = _Part[Literal[4]]()
    zxwx = zxwy = zxwz = zxww = zyxx = zyxy = zyxz = zyxw = zyyx = zyyy = zyyz = zyyw = zyzx = _Part[Literal[4]]()
    zyzy = zyzz = zyzw = zywx = zywy = zywz = zyww = zzxx = zzxy = zzxz = zzxw = zzyx = zzyy = _Part[Literal[4]]()
    zzyz = zzyw = zzzx = zzzy = zzzz = zzzw = zzwx = zzwy = zzwz = zzww = zwxx = zwxy = zwxz = _Part[Literal[4]]()
    zwxw = zwyx = zwyy = zwyz = zwyw = zwzx = zwzy = zwzz = zwzw = zwwx = zwwy = zwwz = zwww = _Part[Literal[4]]()
    wxxx = wxxy = wxxz = wxxw = wxyx = wxyy = wxyz = wxyw = wxzx = wxzy = wxzz = wxzw = wxwx = _Part[Literal[4]]()
    wxwy = wxwz = wxww = wyxx = wyxy = wyxz = wyxw = wyyx = wyyy = wyyz = wyyw = wyzx = wyzy = _Part[Literal[4]]()
    wyzz = wyzw = wywx = wywy = wywz = wyww = wzxx = wzxy = wzxz = wzxw = wzyx = wzyy = wzyz = _Part[Literal[4]]()
    wzyw = wzzx = wzzy = wzzz = wzzw = wzwx = wzwy = wzwz = wzww = wwxx = wwxy = wwxz = wwxw = _Part[Literal[4]]()
    wwyx = wwyy = wwyz = wwyw = wwzx = wwzy = wwzz = wwzw = wwwx = wwwy = wwwz = wwww = _Part[Literal[4]]()
