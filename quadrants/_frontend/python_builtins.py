"""Replacements for Python's built-in functions and those of `math`, so that they accept runtime values.

For example, `math.sqrt(x)` in a kernel calls `qd.sqrt(x)` if `x` is a runtime value, and `print` emits a `print` node.
"""

import functools
import math
from collections.abc import Callable
from types import BuiltinMethodType
from typing import Any, NoReturn

from quadrants._errors import QuadrantsTypeError
from quadrants._frontend.protocols import special_method, truth
from quadrants._lang import arithmetic, functions, text
from quadrants._lang.iteration import IndexSpace, Loopable, range_space
from quadrants._lang.matrix import Matrix
from quadrants._lang.promotion import type_of
from quadrants._lang.struct import StructType
from quadrants._lang.trace import tracing
from quadrants._lang.values import Value, is_array
from quadrants_codegen.ir.types import f64, i64


class _RuntimeRange(Loopable):
    """A `range` whose bounds are known only at run time. Only a `for` statement can use it."""

    def __init__(self, *args: Any, is_reversed: bool = False) -> None:
        self._args, self._is_reversed = args, is_reversed

    def _index_space(self) -> IndexSpace:
        return range_space(*self._args, is_reversed=self._is_reversed)

    def __reversed__(self) -> "_RuntimeRange":
        return _RuntimeRange(*self._args, is_reversed=not self._is_reversed)

    def __iter__(self) -> NoReturn:
        raise QuadrantsTypeError("This range is only known when the kernel runs, so only a `for` can loop over it.")


def _range(*args: Any) -> Any:
    """Returns Python's own `range` for valid constant bounds.

    Otherwise `_RuntimeRange` leaves the checks to the loop.
    """
    is_plain = 1 <= len(args) <= 3 and all(hasattr(arg, "__index__") and not isinstance(arg, Value) for arg in args)
    # Python's `range` would raise its own error for a step of 0.
    return range(*args) if is_plain and args[2:] != (0,) else _RuntimeRange(*args)


def _len(thing: Any) -> Any:
    return thing.shape[0] if is_array(thing) else len(thing)


def _super(owner: Any, receiver: Any) -> Any:
    """Implements `super`. A struct type is not a class, so it is replaced by the class that stands behind it."""
    owner = owner._class if isinstance(owner, StructType) else owner
    return super(owner, receiver._value_class if isinstance(receiver, StructType) else receiver)


def _getattr(owner: Any, name: str, *default: Any) -> Any:
    try:
        return tracing().attribute(owner, name)
    except AttributeError:
        if default:
            return default[0]
        raise


def _to_int(rounding: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Returns a function that rounds with `rounding` and converts to an integer, as `math.floor` does."""

    def convert(x: Any) -> Any:
        return functions.cast(rounding(x), i64 if type_of(x) is f64 else int) if type_of(x).is_float else x

    return lambda x: functions.each(convert, x)


def _round(x: Any, ndigits: Any = None) -> Any:
    return (
        _to_int(_round_half_to_even)(x) if ndigits is None else _round_half_to_even(x * 10.0**ndigits) / 10.0**ndigits
    )


def _log2(x: Any) -> Any:
    """Returns the logarithm to base 2. The exponent is split off first, so that powers of two give exact results."""
    mantissa, exponent = functions.frexp(x * 1.0)
    # A low mantissa is doubled, and its exponent lowered by one. A power of two then has the mantissa 1.
    is_low = mantissa < math.sqrt(0.5)
    return functions.log(functions.select(is_low, 2 * mantissa, mantissa)) * (1 / math.log(2)) + (exponent - is_low)


def _hypot(*sides: Any) -> Any:
    return functools.reduce(functions.hypot, sides[1:], abs(sides[0] * 1.0))


def _round_half_to_even(x: Any) -> Any:
    """Rounds as Python's `round` does. `qd.round` takes halves away from zero instead."""
    nearest = functions.round(x)
    return functions.select(abs(nearest - x) == 0.5, 2 * functions.round(x / 2), nearest)


def _fold(combine: Callable[[Any, Any], Any], identity: bool) -> Callable[[Any], Any]:
    """Returns a replacement for `any` or `all`, which combines all the items without short-circuiting."""

    def fold(items: Any) -> Any:
        entries = items._entries if isinstance(items, Matrix) else items
        return functools.reduce(combine, [entry != 0 for entry in entries], identity)

    return fold


def _extreme(ours: Callable[..., Any], python: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a replacement for `min` or `max`. A call with keywords, such as `key`, goes to Python's function."""

    def choose(*args: Any, **options: Any) -> Any:
        if len(args) == 1 and is_array(args[0]):
            raise QuadrantsTypeError(f"To reduce an array, loop over it with qd.atomic_{python.__name__}.")
        if options:
            return python(*args, **options)
        return ours(*(args[0] if len(args) == 1 and hasattr(args[0], "__len__") else args))

    return choose


# These functions are always replaced in a kernel.
_ALWAYS: dict[Any, Callable[..., Any]] = {
    print: text.print_values,
    range: _range,
    len: _len,
    min: _extreme(functions.min, min),
    max: _extreme(functions.max, max),
    any: _fold(arithmetic.bit_or, False),
    all: _fold(arithmetic.bit_and, True),
    getattr: _getattr,
    super: _super,
}
_AS_IN_MATH = "sqrt cbrt exp exp2 expm1 log10 log1p sin cos tan sinh cosh tanh asin acos atan atan2 erf"
# These functions are replaced only if an argument is a runtime value, a vector, a matrix or a struct. In this file, `x
# * 1.0` turns an integer into a float, and leaves a float as it is.
_ON_VALUES: dict[Any, Callable[..., Any]] = {
    **{kind: functools.partial(functions.cast, dtype=kind) for kind in (int, float, bool)},
    **{value: getattr(functions, name) for name, value in vars(math).items() if name in _AS_IN_MATH.split()},
    **{getattr(math, name): _to_int(getattr(functions, name)) for name in ("floor", "ceil", "trunc")},
    round: _round,
    **dict.fromkeys((str, repr, format), lambda x, specification="": text.Text.of([(x, specification)])),
    math.log: lambda x, base=None: functions.log(x) if base is None else functions.log(x) / functions.log(base),
    math.log2: _log2,
    math.pow: lambda x, y: (x * 1.0) ** y,
    math.fabs: lambda x: abs(x * 1.0),
    math.hypot: _hypot,
    math.radians: lambda x: x * (math.pi / 180),
    math.degrees: lambda x: x * (180 / math.pi),
    math.isnan: lambda x: x != x,
    math.isinf: lambda x: abs(x) == math.inf,
    math.isfinite: lambda x: abs(x) < math.inf,
}
_SPECIAL_METHODS = {len: "__len__", int: "__int__", float: "__float__", round: "__round__"}
_ON_TEXT: dict[str, Callable[..., Any]] = {"format": text.format_braces, "join": text.join}


def substitute(callee: Any, args: list[Any]) -> Any:
    """Returns the function to call in place of `callee`, which is `callee` itself if it needs no replacement."""
    if not isinstance(callee, (BuiltinMethodType, type)):
        return callee
    if callee.__name__ in _ON_TEXT and isinstance(string := getattr(callee, "__self__", None), str):
        return functools.partial(_ON_TEXT[callee.__name__], string)
    if args and callee in _SPECIAL_METHODS and (method := special_method(args[0], _SPECIAL_METHODS[callee])):
        return lambda _, *others: method(*others)
    if callee is bool and args and (test := truth(args[0])) is not args[0]:
        return lambda _: arithmetic.ne(test, 0)
    if callee in _ON_VALUES and any(isinstance(arg, Value) for arg in args):
        return _ON_VALUES[callee]
    return _ALWAYS.get(callee, callee)


def is_python_random(callee: Any) -> bool:
    """Returns whether `callee` is a random number generator of Python's or NumPy's, or a method of one."""
    owner = callee.__self__ if isinstance(callee, BuiltinMethodType) else callee
    return type(owner).__module__.startswith(("numpy.random.", "_random")) or type(owner).__module__ == "random"
