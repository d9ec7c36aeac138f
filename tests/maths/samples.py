"""Inputs for the transcendental functions, and the error of a result. benchmarks/ulp.py uses them too."""

import numpy as np


def erf(x):
    """NumPy has none. The terms of this series are all of one sign, so it keeps the precision of its type."""
    x = np.clip(x, -6.5, 6.5)
    term = total = x
    for n in range(1, 160):
        term = term * (2 * x * x) / (2 * n + 1)
        total = total + term
    return total * np.exp(-x * x) * (2 / np.sqrt(np.arccos(np.asarray(-1, x.dtype))))


REFERENCES = {
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "tanh": np.tanh,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan2": np.arctan2,
    "pow": np.power,
    **{name: getattr(np, name) for name in ("exp2", "expm1", "log10", "log1p", "sinh", "cosh", "cbrt", "hypot")},
    "erf": erf,
}
BINARY = ("atan2", "pow", "hypot")
HALF_PI = np.arccos(np.longdouble(0))
HARDEST = {np.float32: 16367173 * 2.0**72, np.float64: 6381956970095103 * 2.0**797}  # Nearest to a multiple of pi/2.


def special_values(dtype):
    info = np.finfo(dtype)
    odd = 2.0 ** (info.nmant + 1) - 1
    sizes = [0, info.smallest_subnormal, info.tiny / 2, info.tiny, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 1.5, 2, 3]
    sizes = np.array([*sizes, odd, odd + 1, info.max, np.inf], dtype)
    return np.concatenate([sizes, -sizes, [dtype(np.nan)]])


def inputs(name, dtype, count, seed=0):
    """The special values, then about `count` others: any bit pattern, the function's usual range, its hard places."""
    rng, info, n = np.random.default_rng(seed), np.finfo(dtype), count // 4
    special = special_values(dtype)
    logs = np.log(float(info.smallest_subnormal)) - 1, np.log(float(info.max)) + 1

    def anything():
        return rng.integers(256, size=n * info.bits // 8, dtype=np.uint8).view(dtype)

    def between(low, high):
        return rng.uniform(low, high, n).astype(dtype)

    def small():
        return between(-1, 1) * 2 ** between(-info.nmant, 0)

    if name in BINARY:
        columns = [(np.repeat(special, special.size), np.tile(special, special.size)), (anything(), anything())]
        if name != "pow":
            columns += [(between(-2, 2), between(-2, 2)), (between(0.5, 2), between(0.5, 2)), (small(), small())]
        else:  # The error grows with the size of the result's exponent, so reach all of them.
            columns += [(x, between(*logs) / np.log(x + (x == 1))) for x in (between(0.5, 2), 1 + small())]
            columns += [(between(-30, 30), np.round(between(-40, 40)) / 2)]
        return [np.concatenate(column) for column in zip(*columns)]
    if name in ("sin", "cos", "tan"):
        multiples = (np.round(2 ** rng.uniform(0, 27 if dtype is np.float64 else 16, n)) * HALF_PI).astype(dtype)
        usual = [between(-7, 7), between(-2e4, 2e4), multiples, np.array([HARDEST[dtype]], dtype)]
    elif name in ("exp", "exp2", "expm1", "sinh", "cosh"):
        usual = [between(-2, 2), between(*logs) * (1.45 if name == "exp2" else 1), small()]
    elif name == "erf":
        usual = [between(-1.5, 1.5), between(-7, 7), small()]
    elif name == "log1p":
        usual = [between(-1, 3), abs(small()) - 1, small()]
    elif name in ("log", "log10", "cbrt"):
        usual = [between(0, 4), 1 + small(), between(0, 2) * info.tiny]
    elif name == "tanh":
        usual = [between(-1, 1), between(-22, 22), small()]
    else:
        usual = [between(-1, 1), 1 - abs(small()), small()]
    return [np.concatenate([special, anything(), *usual])]


def ulp_errors(name, result, *args):
    """Against `longdouble`. A wrong sign, even of zero, and a wrong NaN or infinity count as an infinite error."""
    info = np.finfo(result.dtype)
    with np.errstate(all="ignore"):
        exact = REFERENCES[name](*(arg.astype(np.float64 if info.bits < 64 else np.longdouble) for arg in args))
        nearest = exact.astype(result.dtype)
        spacing = np.ldexp(np.ones_like(exact), np.frexp(np.maximum(abs(exact), info.tiny))[1] - 1 - info.nmant)
        errors = np.where(np.isinf(nearest) & (result == nearest), 0, abs(result - exact) / spacing)
        errors[(np.signbit(result) != np.signbit(nearest)) | np.isnan(errors)] = np.inf
        errors[np.isnan(result) & np.isnan(nearest)] = 0
        return errors.astype(np.float64)


def involves_subnormals(name, *args):
    """Where an argument or the true result is subnormal. Vulkan may flush those to zero."""
    tiny = np.finfo(args[0].dtype).tiny
    with np.errstate(all="ignore"):
        exact = REFERENCES[name](*(arg.astype(np.longdouble) for arg in args))
    return np.any([(x != 0) & (abs(x) < tiny) for x in (*args, exact)], axis=0)
