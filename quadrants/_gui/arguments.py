"""Checks the arguments of the drawing calls, and converts them to what the kernels take."""

import os
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quadrants._errors import also
from quadrants._gui.colours import to_levels
from quadrants._storage.struct_storage import StructStorage

BadInput = also(ValueError, AssertionError)
Colour = int | np.integer[Any]
Number = float | np.floating[Any] | np.integer[Any]
Path = str | os.PathLike[str]

_COLOURS = "A colour is an integer such as 0xFF8800, which qd.rgb_to_hex makes from red, green and blue"


class Point(Protocol):
    """Anything whose items 0 and 1 are x and y: a tuple, a list, a NumPy array or a vector."""

    def __getitem__(self, index: int, /) -> Any: ...


def point(name: str, value: Point) -> tuple[float, float]:
    try:
        return float(value[0]), float(value[1])
    except (TypeError, IndexError):
        raise BadInput(f"`{name}` must be one point, (x, y), not {value!r}.") from None


def _numbers(name: str, value: ArrayLike) -> NDArray[Any]:
    """Converts the argument `name` to a NumPy array, and refuses an array of structs."""
    array = np.asarray(value)
    members = value._members if isinstance(value, StructStorage) else array.dtype.names
    if members:
        raise BadInput(f"`{name}` holds structs. Pass the array of one of their members: {', '.join(members)}.")
    return array


def points(**named: ArrayLike) -> list[NDArray[np.float32]]:
    """Converts each argument to a contiguous array of the shape (n, 2). All must have the same n."""
    arrays = {name: np.require(_numbers(name, value), np.float32, ["C", "A"]) for name, value in named.items()}
    arrays = {name: array.reshape(0, 2) if array.shape == (0,) else array for name, array in arrays.items()}
    shapes = {array.shape for array in arrays.values()}
    if len(shapes) > 1 or shapes.pop()[1:] != (2,):
        found = ", ".join(f"`{name}` has the shape {array.shape}" for name, array in arrays.items())
        raise BadInput(f"n points need the shape (n, 2), but {found}.")
    return list(arrays.values())


def colour(value: Any) -> int:
    try:
        if (whole := int(value)) == value:
            return whole & 0xFFFFFF
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadInput(f"{value!r} is no colour. {_COLOURS}.")


def colours(name: str, value: ArrayLike, count: int) -> NDArray[np.int32]:
    """Returns a colour for each of `count` shapes, from one colour or from an array of them."""
    array = _numbers(name, value)
    if array.dtype.kind not in "biuf" or (array.dtype.kind == "f" and (array % 1).any()):
        raise BadInput(f"`{name}` does not hold colours. {_COLOURS}.")
    return _per_shape(name, array.astype(np.int64), count, np.int32, f" {_COLOURS}.")


def from_palette(palette: ArrayLike | None, indices: ArrayLike | None, count: int) -> NDArray[np.int32]:
    """Returns a colour for each of `count` shapes, by looking up its index in the palette."""
    if palette is None or indices is None:
        raise BadInput("`palette` and `palette_indices` must be given together.")
    table = colours("palette", palette, np.size(palette))
    chosen = _per_shape("palette_indices", _numbers("palette_indices", indices), count, np.intp)
    if count and not 0 <= chosen.min() <= chosen.max() < len(table):
        raise BadInput(f"`palette` has {len(table)} colours, but the indices are {chosen.min()} to {chosen.max()}.")
    return table.take(chosen)


def radii(value: ArrayLike, count: int) -> NDArray[np.float32]:
    return _per_shape("radius", _numbers("radius", value), count, np.float32)


def _per_shape(name: str, array: NDArray[Any], count: int, dtype: type, hint: str = "") -> NDArray[Any]:
    """Returns an array with a value for each of `count` shapes. A single value is repeated."""
    if array.shape not in ((), (count,)):
        raise BadInput(f"`{name}` must be one value, or have the shape ({count},), not {array.shape}.{hint}")
    return np.broadcast_to(array, count).astype(dtype)


def grid(name: str, value: ArrayLike, *element: int) -> NDArray[Any]:
    """Returns a non-empty array of the shape `(width, height, *element)`."""
    array = _numbers(name, value)
    if array.ndim < 2 or array.shape[2:] != element or not array.size:
        wanted = ", ".join(["width", "height", *map(str, element)])
        raise BadInput(f"`{name}` needs the shape ({wanted}), not {array.shape}.")
    return array


def image(value: ArrayLike) -> NDArray[Any]:
    """Returns an image as an array of the shape (width, height, channels), of floats from 0 to 1 or of bytes."""
    array = _numbers("img", value)
    if array.shape[2:] not in ((), (1,), (2,), (3,), (4,)) or array.ndim < 2 or not array.size:
        raise BadInput(f"An image has the shape (width, height) or (width, height, 1 to 4), not {array.shape}.")
    if array.dtype.kind not in "fub":
        raise BadInput(
            f"An image of {array.dtype} has no clear level for white. Use floats from 0 to 1, or u8 from 0 to 255."
        )
    if array.dtype.kind == "u" and array.itemsize > 1:
        array = (array >> 8 * (array.itemsize - 1)).astype(np.uint8)
    elif array.dtype not in (np.uint8, np.float32, np.float64):
        array = array.astype(np.float32)
    return np.atleast_3d(array)


def image_of_bytes(value: ArrayLike) -> NDArray[np.uint8]:
    array = image(value)
    return array if array.dtype == np.uint8 else to_levels(array.astype(np.float32, copy=False))
