"""Formats the numbers in messages, by a format specification of Python or by one of C's `printf` without the `%`."""

import math
import re

_C_FORMAT = re.compile(
    r"(?P<flags>[-+ #0]*)(?P<width>\d*)(?:\.(?P<precision>\d*))?(?:hh?|ll?|[jztL])?(?P<kind>[diuxXoeEfFgGaA]?)"
)
_HEXADECIMAL_DIGITS = 13  # In the fraction of an f64.


def format_number(value: float, specification: str) -> str:
    """Returns a number as text. Raises `ValueError` if the specification does not suit the number.

    A specification that is valid in both languages has C's meaning, with two exceptions that follow Python: a negative
    integer has a sign in every base, and `#o` writes the prefix `0o`.
    """
    is_float = isinstance(value, float)
    if not (parts := _C_FORMAT.fullmatch(specification)):  # Only Python has this specification.
        if not is_float and specification.endswith(tuple("eEfFgG")):
            raise ValueError("an integer cannot be formatted as a float")
        # A precision without a kind counts decimal places, as it does below. Python would count significant digits.
        needs_kind = is_float and re.search(r"\.\d+$", specification)
        return format(value, specification + "f" if needs_kind else specification)
    flags, kind = parts["flags"], parts["kind"] or ("f" if is_float else "d")
    precision = None if parts["precision"] is None else int(parts["precision"] or 0)
    if is_float == (kind in "diuxXo"):
        raise ValueError(f"`{kind}` is not for this kind of number")
    prefix, digits = _magnitude(abs(value), kind, precision, "#" if "#" in flags else "")
    if math.copysign(1, value) < 0 and not math.isnan(value):
        prefix = "-" + prefix
    elif "+" in flags:
        prefix = "+" + prefix
    elif " " in flags:
        prefix = " " + prefix
    width = int(parts["width"] or 0)
    if "-" in flags:
        return (prefix + digits).ljust(width)
    # C ignores the flag `0` for an infinity or NaN, and for an integer that has a precision.
    if "0" in flags and (math.isfinite(value) if is_float else precision is None):
        digits = digits.zfill(width - len(prefix))
    return (prefix + digits).rjust(width)


def _magnitude(value: float, kind: str, precision: int | None, alternative: str) -> tuple[str, str]:
    """Returns the prefix for the base, such as `0x`, and the digits. Any padding with zeros goes between the two.

    `alternative` is "#" if the specification has that flag, and is otherwise empty.
    """
    if kind in "diuxXo":
        # C writes no digits for a zero whose precision is 0.
        digits = "" if precision == value == 0 else format(value, "d" if kind in "iu" else kind)
        return f"0{kind}" if alternative and kind in "xXo" else "", digits.zfill(precision or 0)
    if kind not in "aA":
        return "", format(value, f"{alternative}.{6 if precision is None else precision}{kind}")
    prefix, digits = ("0x", _hexadecimal(value, precision, alternative)) if math.isfinite(value) else ("", str(value))
    return (prefix.upper(), digits.upper()) if kind == "A" else (prefix, digits)


def _hexadecimal(value: float, precision: int | None, alternative: str) -> str:
    """Returns a finite, non-negative float as C's `%a` writes it, but without the `0x`."""
    exponent = int(value.hex().split("p")[1])
    places = _HEXADECIMAL_DIGITS if precision is None else min(precision, _HEXADECIMAL_DIGITS)
    # Scaling moves `places` digits of 4 bits each in front of the point, so that `round` drops the others.
    digits = format(round(math.ldexp(value, 4 * places - exponent)), f"0{places + 1}x")
    fraction = digits[1:].rstrip("0") if precision is None else digits[1:].ljust(precision, "0")
    return f"{digits[0]}{'.' if fraction or alternative else ''}{fraction}p{exponent:+d}"
