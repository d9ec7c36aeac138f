"""Colours, which the drawing calls take as integers of the form 0xRRGGBB."""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

_Levels = NDArray[np.float64]


@overload
def rgb_to_hex(c: Sequence[float]) -> int: ...  # type: ignore[overload-overlap]
@overload
def rgb_to_hex(c: Sequence[NDArray[Any] | float]) -> NDArray[np.int32]: ...
@overload
def rgb_to_hex(c: ArrayLike) -> Any: ...
def rgb_to_hex(c: Any) -> Any:
    """Converts red, green and blue between 0 and 1 to a colour 0xRRGGBB. If any is an array, so is the result."""
    if len(c) not in (3, 4):
        raise ValueError(f"rgb_to_hex takes red, green and blue, but was given {len(c)} values. Transpose an array.")
    red, green, blue = (to_levels(np.asarray(c[channel])).astype(np.int32) for channel in range(3))
    colour = red << 16 | green << 8 | blue
    return colour if colour.ndim else int(colour)


@overload
def hex_to_rgb(color: int | np.integer[Any]) -> tuple[float, float, float]: ...
@overload
def hex_to_rgb(color: NDArray[np.integer[Any]]) -> tuple[_Levels, _Levels, _Levels]: ...
def hex_to_rgb(color: Any) -> Any:
    """Converts a colour 0xRRGGBB, or an array of colours, to a tuple of red, green and blue between 0 and 1."""
    return tuple((color >> shift & 0xFF) / 255 for shift in (16, 8, 0))


def to_levels(fractions: NDArray[Any]) -> NDArray[np.uint8]:
    """Converts fractions from 0 to 1 to bytes from 0 to 255, rounding down. NaN gives 0."""
    levels: NDArray[np.uint8] = (np.fmin(np.fmax(fractions, 0), 1) * np.float32(255)).astype(np.uint8)
    return levels
