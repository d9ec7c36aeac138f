"""Writes quadrants_codegen/maths/coefficients.py. Needs mpmath.

Each polynomial is a weighted least-squares fit on Chebyshev points, which is close to minimax. Its coefficients are
rounded one at a time, lowest power first, and the rest are fitted again to make up for that.
"""

from pathlib import Path

import mpmath as mp

mp.mp.prec = 400
OUTPUT = Path(__file__).parents[1] / "codegen/quadrants_codegen/maths/coefficients.py"
PRECISION = {"f32": 24, "f64": 53}
QUARTER = mp.pi / 4 * 1.002  # The nearest multiple of pi/2 is found in working precision, so it can be a little off.
HALF_LN2 = mp.ln2 / 2 * 1.001
ROOT_2 = mp.sqrt(2)
ATANH_END = (ROOT_2 - 1) / (ROOT_2 + 1) * 1.005

# An error in the logarithm of erfc counts in proportion to erfc. The fit divides by its function, which is the weight.
ERFC_WEIGHT = lambda x: 1 / mp.erfc(x + 1)  # noqa: E731
LOG_ERFC = ("log erfc(x + 1) = P(x)", ERFC_WEIGHT, lambda x: ERFC_WEIGHT(x) - mp.log(mp.erfc(x + 1)), 0, 1)

# name: (formula, function, leading terms, the power of x that multiplies P, P's variable, interval, terms by type)
FITS = {
    "EXP": ("expm1(x) = x + x^2 P(x)", mp.expm1, lambda x: x, 2, 1, (-HALF_LN2, HALF_LN2), (5, 11)),
    "LOG": ("log1p(x) = x + x^2 P(x)", mp.log1p, lambda x: x, 2, 1, (1 / ROOT_2 - 1, ROOT_2 - 1), (8, 0)),
    "ATANH": ("2 atanh(x) = 2x + x^3 P(x^2)", lambda x: 2 * mp.atanh(x), lambda x: 2 * x, 3, 2, (0, ATANH_END), (0, 7)),
    "ATANH_TAIL": (
        "3 atanh(x) = 3x + x^3 + x^5 P(x^2)",
        lambda x: 3 * mp.atanh(x),
        lambda x: 3 * x + x**3,
        5,
        2,
        (0, ATANH_END),
        (3, 8),
    ),
    "SIN": ("sin(x) = x + x^3 P(x^2)", mp.sin, lambda x: x, 3, 2, (0, QUARTER), (3, 6)),
    "COS": ("cos(x) = 1 + x^2 P(x^2)", mp.cos, lambda x: 1, 2, 2, (0, QUARTER), (4, 7)),
    "COT": ("x cot(x) = 1 + x^2 P(x^2)", lambda x: x * mp.cot(x), lambda x: 1, 2, 2, (0, QUARTER), (4, 9)),
    "ASIN": ("asin(x) = x + x^3 P(x^2)", mp.asin, lambda x: x, 3, 2, (0, 0.5), (5, 12)),
    "ATAN": ("atan(x) = x + x^3 P(x^2)", mp.atan, lambda x: x, 3, 2, (0, 1), (8, 20)),
    "SINH": ("sinh(x) = x + x^3 P(x^2)", mp.sinh, lambda x: x, 3, 2, (0, 1), (3, 7)),
    "ERF": ("erf(x) = x + x P(x^2)", mp.erf, lambda x: x, 1, 2, (0, 1), (7, 12)),
    "LOG_ERFC_F32": (*LOG_ERFC, (0, 3), (7, 0)),
    "LOG_ERFC_F64": (*LOG_ERFC, (0, 5), (0, 19)),
}


def rounded(value, bits):
    with mp.workprec(bits):
        return +value


def fit(function, leading, power, step, interval, terms, bits):
    """The coefficients, and the largest relative error in units of 2**-bits."""
    low, high = interval
    points = [low + (high - low) * (1 + mp.cospi((k + mp.mpf(0.5)) / 100)) / 2 for k in range(100)]
    rest = mp.matrix([1 - leading(x) / function(x) for x in points])
    basis = mp.matrix([[x ** (power + step * k) / function(x) for k in range(terms)] for x in points])
    coefficients = []
    for k in range(terms):
        free = basis[:, k:]
        coefficients.append(rounded(mp.lu_solve(free.T * free, free.T * rest)[0], bits))
        rest -= basis[:, k] * coefficients[-1]
    return coefficients, mp.norm(rest, mp.inf) * 2**bits


def pieces(value, *widths):
    """Numbers of so many bits each, whose sum is close to `value`."""
    found = []
    for bits in widths:
        found.append(rounded(value - sum(found), bits))
    return found


def table(name, comment, rows):
    lines = [f"# {comment}", f"{name} = {{"]
    for type, values in rows.items():
        texts = [f"{float(value):.9g}" if type == "f32" else repr(float(value)) for value in values]
        lines += [f"    {type}: ("] + [f"        {', '.join(texts[k : k + 4])}," for k in range(0, len(texts), 4)]
        lines.append("    ),")
    return "\n".join([*lines, "}"])


def sections():
    yield '"""Written by benchmarks/fit_coefficients.py. Polynomials start from their lowest power."""'
    yield "from quadrants_codegen.ir.types import f32, f64"
    yield "# fmt: off"
    for name, (formula, *problem, terms) in FITS.items():
        fits = {type: fit(*problem, n, bits) for (type, bits), n in zip(PRECISION.items(), terms) if n}
        errors = " and ".join(f"{float(error):.2g}" for _, error in fits.values())
        yield table(name, f"{formula}, within {errors} ulp", {type: found for type, (found, _) in fits.items()})
    for name, comment, value, widths in [
        ("LN2", "The first piece times any exponent is exact.", mp.ln2, [(15, 24), (40, 53)]),
        ("TWO_THIRDS", "The first piece has half the precision.", mp.mpf(2) / 3, [(11, 24), (25, 53)]),
        ("LOG10_E", "The first piece has half the precision.", 1 / mp.ln10, [(11, 24), (25, 53)]),
        ("HALF_PI", "The nearest number, and what it misses.", mp.pi / 2, [(24, 24), (53, 53)]),
        (
            "HALF_PI_PIECES",
            "All but the last, times a whole number up to 2**13 (f32) or 2**24 (f64), are exact.",
            mp.pi / 2,
            [(11, 11, 11, 24), (29, 29, 29, 53)],
        ),
    ]:
        yield table(name, comment, {type: pieces(value, *bits) for type, bits in zip(PRECISION, widths)})
    with mp.workprec(1400):
        digits = f"{int(mp.ldexp(2 / mp.pi, 1280)):X}"
    lines = "\n".join(f'    "{digits[k : k + 80]}"' for k in range(0, len(digits), 80))
    yield f"# The first 1280 bits of 2/pi.\nTWO_OVER_PI = int(\n{lines},\n    16,\n)"


if __name__ == "__main__":
    OUTPUT.write_text("\n\n".join(sections()) + "\n")
