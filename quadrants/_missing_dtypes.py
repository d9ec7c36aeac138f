"""Advice for error messages about dtypes that other libraries have and kernels lack, such as bfloat16."""

import re
from typing import NamedTuple


class _Advice(NamedTuple):
    """What a user can do instead, for one group of dtypes. An empty text means that there is no advice."""

    names: str  # A regular expression that matches the names of the dtypes.
    for_pytorch: str  # What to do with a PyTorch tensor.
    for_numpy: str  # What to do with an array of NumPy, or of a library like it.
    for_type: str  # What to write in place of the dtype itself.


_ADVICE = [
    _Advice(
        r"bfloat16|bf16|float[468]_\w+",
        "Pass t.float(), which holds the same values, and copy any results back with t.copy_(...)",
        "Pass a.astype(np.float32), which holds the same values, and assign any results back",
        "Use qd.f32, which holds all its values, or qd.f16 if its range is enough",
    ),
    _Advice(
        r"complex\d*|clongdouble",
        "Pass torch.view_as_real(t), which shares its memory and has a last axis of the real and the imaginary part",
        "Pass a.real and a.imag, which share its memory",
        "Use a vector of 2, for which qd.math has cmul and its kin",
    ),
    _Advice(
        r"qu?int\w+",
        "Pass t.dequantize() for its values, or t.int_repr() for its integers",
        "",
        "Use qd.f32, or a type of qd.types.quant in a field",
    ),
    _Advice(
        r"u?int[1-7]|bits\w+",
        "Pass t.view(torch.uint8), and unpack the bits in the kernel",
        "Pass a.astype(np.int8)",
        "Use qd.i8 or qd.u8, or a type of qd.types.quant in a field",
    ),
    _Advice(r"float(96|128)|longdouble", "", "Pass a.astype(np.float64), which rounds", "Use qd.f64"),
    _Advice(r"(datetime|timedelta)64.*", "", "Pass a.view(np.int64), which counts its unit of time", "Use qd.i64"),
    _Advice(r"object_?", "", "If it holds numbers, pass a.astype(np.float32) or the like", "Use a struct type"),
    _Advice(r"str(_|\d+)", "", "Pass a.view(np.uint32), which has the codes of its characters", "Use qd.u32"),
    _Advice(r"bytes(_|\d+)", "", "Pass a.view(np.uint8)", "Use qd.u8"),
]


def _find(dtype: object) -> tuple[str, _Advice | None]:
    """Returns the name of any library's dtype, and the advice for it or None."""
    name = getattr(dtype, "__name__" if isinstance(dtype, type) else "name", None)
    name = name if isinstance(name, str) else str(dtype).removeprefix("torch.")
    return name, next((advice for advice in _ADVICE if re.fullmatch(advice.names, name)), None)


def for_array(dtype: object) -> str:
    """Returns the sentences that end an error about an array of `dtype`, with a space in front, or ""."""
    name, advice = _find(dtype)
    way_out = advice and (advice.for_pytorch if str(dtype).startswith("torch.") else advice.for_numpy)
    return f" Kernels have no {name}. {way_out}." if way_out else ""


def for_type(dtype: object) -> str:
    """Returns the sentences that end an error about `dtype` used as a type, with a space in front, or ""."""
    name, advice = _find(dtype)
    return f" Kernels have no {name}. {advice.for_type}." if advice else ""


def for_value(value: object) -> str:
    """Returns advice for an error about another library's value where Python's numbers are needed, or ""."""
    is_foreign = not type(value).__module__.startswith("quadrants") and hasattr(value, "tolist")
    return " Its method tolist() gives Python's numbers." if is_foreign else ""
