"""`qd.mx.quantize` and `qd.mx.dequantize`, each of which converts a whole tensor with one kernel."""

from typing import Any

from quadrants._api.arrays import Tensor, wrap
from quadrants._errors import QuadrantsSyntaxError
from quadrants._lang.annotations import Static
from quadrants._lang.dtypes import f32, i32, scalar_type, u8
from quadrants._lang.functions import bit_cast, cast, max, min
from quadrants._lang.iteration import grouped, static
from quadrants._lang.trace import state
from quadrants._runtime.kernel import kernel
from quadrants._storage.layout_mapping import allocate
from quadrants._storage.layouts import StridedLayout, ceil_div, integer, normalised, replaced
from quadrants._storage.wrapping import as_tensor
from quadrants.mx._formats import FORMATS, MAGNITUDE, MXFormat, decode, encode, scale_of

# The number of elements that share a scale.
_GROUP = 32


def quantize(x: Any, format: str, axis: int = -1, *, rounding: str = "up") -> tuple[Tensor, Tensor]:
    """Quantises an array of floats, and returns `(values, scales)` as tensors of `u8`.

    `format` is "e2m1" (or "mxfp4"), "e4m3" (or "mxfp8") or "e5m2". Two e2m1 values share a byte. Each 32 elements along
    `axis` share a scale. That is their largest magnitude divided by the format's largest value, and rounded "up" or
    "down" to a power of two.
    """
    source, kind = _scalars(x, "x"), _format(format)
    shape = source.shape
    axis = normalised(integer(axis, "axis"), len(shape), "axis")
    if not source._impl._type.is_float:
        raise TypeError(f"qd.mx.quantize takes floats, but x holds {source.dtype}.")
    if rounding not in ("up", "down"):
        raise ValueError(f'rounding must be "up" or "down", not {rounding!r}.')
    if shape[axis] * kind.bits % 8:
        raise ValueError(f"Two e2m1 values share a byte, so the extent along `axis` must be even, not {shape[axis]}.")
    values = _empty(u8, replaced(shape, {axis: shape[axis] * kind.bits // 8}), axis)
    scales = _empty(u8, _scales_shape(shape, axis), axis)
    _quantize(source, values, scales, kind, axis, rounding == "up")
    return values, scales


def dequantize(values: Any, scales: Any, format: str, axis: int = -1, *, dtype: Any = f32) -> Tensor:
    """Returns the floats that the two results of `quantize`, in any layouts, stand for. They are computed as `f32`."""
    values, scales, kind = _scalars(values, "values"), _scalars(scales, "scales"), _format(format)
    axis = normalised(integer(axis, "axis"), len(values.shape), "axis")
    for name, given in (("values", values), ("scales", scales)):
        if given.dtype is not u8:
            raise TypeError(f"`{name}` must hold u8, not {given.dtype}.")
    if not scalar_type(dtype).is_float:
        raise TypeError(f"dtype must be a float type, not {dtype}.")
    shape = replaced(values.shape, {axis: values.shape[axis] * 8 // kind.bits})
    if scales.shape != _scales_shape(shape, axis):
        raise ValueError(
            f"{format} values of shape {values.shape} along axis {axis} need scales of shape "
            f"{_scales_shape(shape, axis)}, not {scales.shape}."
        )
    result = _empty(dtype, shape, axis)
    _dequantize(values, scales, result, kind, axis)
    return result


def _scalars(array: Any, name: str) -> Any:
    """Returns an argument as a tensor, which must hold scalars and have no offset."""
    if state.trace:
        raise QuadrantsSyntaxError("qd.mx allocates, so it cannot be used inside a kernel.")
    tensor = as_tensor(array)
    if tensor._impl._element_shape or tensor._impl._offset:
        raise ValueError(f"`{name}` must be an array of scalars whose indices start at 0.")
    return tensor


def _format(name: Any) -> MXFormat:
    if not isinstance(name, str) or name.lower() not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(map(repr, FORMATS))}, not {name!r}.")
    return FORMATS[name.lower()]


def _scales_shape(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return replaced(shape, {axis: ceil_div(shape[axis], _GROUP)})


def _empty(dtype: Any, shape: tuple[int, ...], axis: int) -> Tensor:
    """Returns a zeroed tensor in which `axis` is contiguous."""
    return wrap(allocate(scalar_type(dtype), (), shape, StridedLayout(axis - len(shape))))


def _bits(x: Any, index: Any, axis: int, k: Any) -> Any:
    """Loads the element of `x` at `index`, but at `k` along `axis`, and returns its bits as an f32."""
    return bit_cast(cast(x[replaced(index, {axis: k})], f32), i32)


@kernel
def _quantize(x: Tensor, values: Tensor, scales: Tensor, format: Static, axis: Static, rounds_up: Static) -> None:
    per_byte = static(8 // format.bits)
    for group in grouped(scales):
        begin = group[axis] * _GROUP
        end = begin + min(_GROUP, x.shape[axis] - begin)
        largest = i32(0)
        for k in range(begin, end):
            largest = max(largest, _bits(x, group, axis, k) & MAGNITUDE)
        scale = scale_of(largest, format, rounds_up)
        scales[group] = cast(scale, u8)
        for k in range(begin // per_byte, end // per_byte):
            byte = i32(0)
            for part in static(range(per_byte)):
                byte |= encode(_bits(x, group, axis, k * per_byte + part), scale, format) << (format.bits * part)
            values[replaced(group, {axis: k})] = cast(byte, u8)


@kernel
def _dequantize(values: Tensor, scales: Tensor, result: Tensor, format: Static, axis: Static) -> None:
    per_byte = static(8 // format.bits)
    for index in grouped(values):
        byte = cast(values[index], i32)
        scale = cast(scales[replaced(index, {axis: index[axis] // (_GROUP // per_byte)})], i32)
        for part in static(range(per_byte)):
            code = (byte >> (format.bits * part)) & ((1 << format.bits) - 1)
            value = cast(decode(code, scale, format), result.dtype)
            result[replaced(index, {axis: index[axis] * per_byte + part})] = value
