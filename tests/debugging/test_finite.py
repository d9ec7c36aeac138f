"""Under `check_finite=True`, the first NaN or infinity raises, and one that the program wrote does not."""

import math
import textwrap

import numpy as np
import pytest

import quadrants as qd

pytestmark = pytest.mark.options(check_finite=True)
Array = qd.types.ndarray()


@qd.func
def slope(rise, run):
    return rise / run


@qd.kernel
def slopes(x: Array, out: Array):
    for i in out:
        out[i] = qd.sqrt(slope(x[i], x[i] - 3)) + 1


def test_the_line_the_operands_and_the_iteration(backend):
    x, out = np.full(70, 4, np.float32), np.zeros(70, np.float32)
    slopes(x, out)
    assert out.tolist() == [3] * 70
    for value, span, formula in ((3, "rise / run", "3 / 0 = inf"), (2, "qd.sqrt(slope", "sqrt(-2) = nan")):
        x[41] = value
        with pytest.raises(qd.QuadrantsAssertionError) as raised:
            slopes(x, out)
        place, source, underline, cause, iteration, *_ = str(raised.value).splitlines()
        assert place.startswith(__file__) and source[underline.index("^") :].startswith(span)
        assert cause.endswith(f": {formula}.") and iteration.endswith("i = 41.")


@qd.kernel
def nearest(x: Array, out: Array) -> float:
    least = math.inf
    for i in x:
        best = math.inf
        for k in range(2):
            best = min(best + 1, abs(x[i] * k))
        guarded = (1 / x[i] if x[i] != 0 else 0) + qd.select(x[i] > 0, qd.log(x[i]) * 2, -math.inf)
        out[i] = best + guarded
        qd.atomic_min(least, x[i])
    return least


def test_infinities_on_purpose_and_arms_that_are_not_chosen(backend):
    x, out = np.array([0, 1, -2], np.float32), np.zeros(3, np.float32)
    assert nearest(x, out) == -2
    assert out.tolist() == [-math.inf, 2, -math.inf]


def define_kernel(define, body):
    header = "import math\n@qd.kernel\ndef run(x: qd.types.ndarray(), zero: float, big: float):\n"
    return define(header + textwrap.indent(body, "    ")).run


@pytest.mark.backends("python", "cpu")
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x[0] = big * big", r"3e\+38 \* 3e\+38 = inf"),
        ("z = 0.0\nx[0] = z / z", "0 / 0 = nan"),
        ("x[0] = x[1] * 2", r"nan \* 2 = nan"),
        ("x[0] = math.inf * zero", r"inf \* 0 = nan"),
        ("x[0] = max(qd.log(zero), 1)", r"log\(0\) = -inf"),
        ("x[0] = qd.select(big > 0, qd.select(zero == 0, 1 / zero, 0), qd.sqrt(-big))", "1 / 0 = inf"),
        ("x[0] = qd.f32(qd.f64(big) * 2)", r"f32\(6e\+38\) = inf"),
        ("x[0] = qd.Vector([zero, zero]).normalized()[0]", "not finite"),
        ("x[0] = qd.Matrix([[zero, 0], [0, 1]]).inverse()[0, 0]", "not finite"),
        ("for i in range(2):\n    x[0] += big", r"3e\+38 \+ 3e\+38 = inf"),
        ("s = 0.0\nfor i in range(2):\n    s -= big", r"-3e\+38 - 3e\+38 = -inf"),
    ],
)
def test_what_raises(backend, define, body, message):
    with pytest.raises(qd.QuadrantsAssertionError, match=f"(?s):{5 + body.count(chr(10))}, in `run`.*{message}"):
        define_kernel(define, body)(np.array([0, np.nan], np.float32), 0, 3e38)


@pytest.mark.backends("python", "cpu")
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("x[0] = 5 if math.isnan(x[1]) else x[1] * 2", 5),
        ("x[0] = big ** int(zero + 1) / big", 1),
        ("x[0] = qd.select(zero > 0, qd.select(big > 0, 1 / zero, 0), 7)", 7),
        ("x[0] = zero != 0 and 1 / zero > 2", 0),
        ("x[0] = qd.svd(qd.Matrix.zero(float, 3, 3) * zero)[1][0, 0] + 2", 2),
    ],
)
def test_what_does_not(backend, define, body, expected):
    x = np.array([-1, np.nan], np.float32)
    define_kernel(define, body)(x, 0, 3e38)
    assert x[0] == expected


@pytest.mark.backends("cpu")
def test_gradients_are_right_and_are_checked_too(backend):
    x, loss = qd.field(float, 3, needs_grad=True), qd.field(float, (), needs_grad=True)

    @qd.kernel
    def roots():
        for i in x:
            loss[None] += qd.sqrt(x[i] * x[i])

    x.from_numpy(np.array([1, -2, 3], np.float32))
    with qd.ad.Tape(loss):
        roots()
    assert x.grad.to_numpy().tolist() == [1, -1, 1]
    x[1] = 0
    with pytest.raises(qd.QuadrantsAssertionError, match=r"derivative .* is NaN"), qd.ad.Tape(loss):
        roots()


@pytest.mark.backends("cpu")
def test_a_checked_loop_keeps_its_lanes_and_an_unchecked_one_has_no_check(backend):
    x = np.zeros(99, np.float32)
    assert "is vectorised" in slopes.lower(x, x.copy()).remarks[0]
    qd.cfg.check_finite = False
    assert "fail" not in slopes.lower(x, x.copy()).ir


@qd.kernel
def halvings(x: Array, y: Array, out: Array):
    for i in x:
        size, count = x[i], 0
        while not size < 1:  # A NaN would never end this loop.
            size = (size * y[i] + 0.25) / (2 * y[i])
            count += 1
        out[i] = count


def test_a_failure_among_checks_that_wait_ends_its_iteration_and_names_the_first(backend):
    x, y, out = 2 ** np.arange(40, dtype=np.float32), np.full(40, 2**20, np.float32), np.zeros(40, np.int32)
    halvings(x, y, out)
    assert out.tolist() == list(range(1, 41))
    y[21], out[21] = 0, -1
    with pytest.raises(
        qd.QuadrantsAssertionError, match=r"0\.25 / 0 = inf\.\nThis happened in the iteration with i = 21"
    ):
        halvings(x, y, out)
    assert out[21] == -1
    y[21] = 3e38
    with pytest.raises(qd.QuadrantsAssertionError, match=r"2\.09715e\+06 \* 3e\+38 = inf"):
        halvings(x, y, out)


@pytest.mark.backends("python")
def test_only_a_quantised_float_takes_an_infinity(backend):
    types = qd.types.quant.float(exp=8, frac=12), qd.types.quant.fixed(bits=12, max_value=1.0)
    floating, fixed = map(qd.field, types)
    word = qd.BitpackedFields(max_num_bits=32)
    word.place(floating, fixed)
    qd.root.dense(qd.i, 1).place(word)

    @qd.kernel
    def store(x: qd.template(), value: float):
        x[0] = value

    store(floating, math.inf)
    assert floating[0] == math.inf
    with pytest.raises(qd.QuadrantsAssertionError, match="inf - inf"):
        store(fixed, math.inf)
