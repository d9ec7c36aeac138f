"""Tiles as values: arithmetic, parts, variables, and the memory that they take."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quadrants as qd

Array = qd.types.ndarray()
tile = qd.tile
X = np.random.default_rng(0).integers(-9, 10, (4, 4)).astype(np.float32)


def results_of(program):
    """The tiles that a func makes from X, each in the corner of a 4 x 4 array of NaN."""

    @qd.kernel
    def run(x: Array, out: Array):
        for i in range(1):
            results = program(tile.load(x, (0, 0), (4, 4)), i + 1)
            for number in qd.static(range(len(results))):
                tile.store(out, (number, 0, 0), results[number])

    out = np.full((24, 4, 4), np.nan, np.float32)
    run(X, out)
    return out


def check(program, expected):
    for number, (got, wanted) in enumerate(zip(results_of(program), expected)):
        padded, wanted = np.full((4, 4), np.nan), np.atleast_2d(wanted)
        padded[: wanted.shape[0], : wanted.shape[1]] = wanted
        assert_allclose(got, padded, rtol=1e-5, atol=1e-6, err_msg=f"result {number}")


def test_arithmetic_and_maths_broadcast(backend):
    @qd.func
    def program(x, one):
        return (
            2 * x - x[0] / (x[:, 1:2] ** 2 + one),
            qd.exp(x * 0.1) + qd.sqrt(abs(x)),
            tile.where((x > 0) & (x < 5), x, -one),
            x if x < 0 else 0.5,
            qd.max(x, x.T),
            qd.cast(x * 0.7, qd.i32) // 2 % 3,
            qd.math.clamp(x, -1, 2),
            qd.bit_cast(qd.bit_cast(x, qd.u32) ^ 0x80000000, qd.f32),
            tile.ci(0, (4,))[:, None] * tile.ci(one, (4,)),
            qd.Vector([1, 2, 3, 4]) + x,
            tile.zeros((2, 3)) + tile.full((3,), one),
            tile.full((2, 4), x[3]),
        )

    a = X
    check(
        program,
        [
            2 * a - a[0] / (a[:, 1:2] ** 2 + 1),
            np.exp(a * 0.1) + np.sqrt(abs(a)),
            np.where((a > 0) & (a < 5), a, -1),
            np.where(a < 0, a, 0.5),
            np.maximum(a, a.T),
            (a * np.float32(0.7)).astype(int) // 2 % 3,
            np.clip(a, -1, 2),
            -a,
            np.outer(range(4), range(1, 5)),
            a + np.arange(1, 5),
            np.ones((2, 3)),
            [a[3], a[3]],
        ],
    )


def test_parts_reductions_and_products(backend):
    @qd.func
    def program(x, one):
        return (
            x[one, ::-1],
            x[1:3, ..., ::2],
            (x + 1).reshape(2, 8)[:, 3:7],
            x.reshape((2, 2, 4)).transpose(1, 2, 0)[one],
            tile.full((1,), x[one, 2] + (x * 2)[3, one] + len(x) + x.size),
            tile.sum(x, axis=1, keepdims=True),
            x.max(0) - x.min(axis=-1),
            tile.full((1,), x.sum() + x[0].prod()),
            x.reshape(2, 2, 4).sum(axis=(0, 2)),
            (x > 0).sum(1) + (x > 7).any(0) + 2 * tile.all(x > -7, 1),
            tile.full((300,), 1, qd.u8).sum(keepdims=True),
            tile.matmul(x[:3], (x * 2)[:, :2]),
            (x * 9).cast(qd.i8) @ (x.T * 9).cast(qd.i8),
            (x * 100).cast(qd.f16) @ (x * 100).cast(qd.f16),
        )

    a = X
    check(
        program,
        [
            a[1, ::-1],
            a[1:3, ::2],
            (a + 1).reshape(2, 8)[:, 3:7],
            a.reshape(2, 2, 4).transpose(1, 2, 0)[1],
            a[1, 2] + 2 * a[3, 1] + 20,
            a.sum(1, keepdims=True),
            a.max(0) - a.min(1),
            a.sum() + a[0].prod(),
            a.reshape(2, 2, 4).sum((0, 2)),
            (a > 0).sum(1) + (a > 7).any(0) + 2 * (a > -7).all(1),
            300,
            a[:3] @ (2 * a)[:, :2],
            81 * a @ a.T,
            1e4 * a @ a,
        ],
    )


def test_tiles_have_value_semantics(backend):
    @qd.func
    def spoil(copy):
        copy[0, 0] = 99
        return copy

    @qd.func
    def double(original: qd.Template):
        original *= 2
        return 0

    @qd.func
    def pick(a, b, n):
        for k in range(3):
            if k == n:
                return a + k, b
        return b, a

    def in_python(t):
        before = t + 0
        t[1] = 7
        return before - t

    @qd.func
    def program(x, one):
        a = b = x
        b[1:] = b[:3]
        spoiled = spoil(a)
        turned = x
        turned = turned.T
        centred = x
        centred -= centred[0]
        p, q = x, x * 2
        for _ in range(3 * one):
            p, q = q, p + q
        early = x
        late = early + double(early) + early
        frozen = qd.static(1)
        moving = x
        total = tile.zeros((4, 4))
        for _ in range(2 * one):
            step = moving
            moving += frozen
            total += step
        counts = tile.zeros((4,), qd.i32)
        for i, j in x:
            counts[i] += x[i, j] > 0
        old = qd.atomic_max(counts, 2)
        chosen = x.T if one > 0 else x + 1
        return (a, b, spoiled, turned, centred, p, q, late, total, counts, old, chosen, *pick(x, -x, one),
                *pick(x, -x, 5 * one), in_python(x * 1))  # fmt: skip

    a, positive = X, (X > 0).sum(1)
    spoiled, seventh = a.copy(), np.zeros((4, 4))
    spoiled[0, 0], seventh[1] = 99, a[1] - 7
    expected = [a, a[[0, 0, 1, 2]], spoiled, a.T, a - a[0], 5 * a, 8 * a, 3 * a, 2 * a + 1, np.maximum(positive, 2)]
    check(program, [*expected, positive, a.T, a + 1, -a, -a, a, seventh])


def test_load_and_store_are_safe_at_every_edge(backend):
    corners = np.array([(0, 0), (2, 3), (-1, -2), (3, 4), (9, 0), (-(2**31), 0), (0, 2**31 - 1)], np.int32)
    source = np.arange(1, 25, dtype=np.int32).reshape(4, 6)

    @qd.kernel
    def move(source: Array, corners: Array, loaded: Array, stored: Array):
        for n in range(corners.shape[0]):
            i, j = corners[n, 0], corners[n, 1]
            tile.store(loaded, (n, 0, 0), tile.load(source, (i, j), (2, 3), fill=-1))
            tile.store(stored, (n, qd.i64(i), j), tile.ci(1, (2, 3)))

    loaded, canvas = np.zeros((len(corners), 2, 3), np.int32), np.zeros((len(corners), 8, 12), np.int32)
    move(source, corners, loaded, canvas[:, 2:6, 3:9])
    expected = np.zeros_like(canvas)
    for n, (i, j) in enumerate(corners.tolist()):
        for di, dj in np.ndindex(2, 3):
            is_inside = 0 <= i + di < 4 and 0 <= j + dj < 6
            assert loaded[n, di, dj] == (source[i + di, j + dj] if is_inside else -1)
            if is_inside:
                expected[n, 2 + i + di, 3 + j + dj] = 1 + 3 * di + dj
    assert_array_equal(canvas, expected)


@pytest.mark.options(debug=True)
def test_fields_tensors_and_tiles_outside_the_parallel_loop(backend):
    shifted, turned = qd.field(qd.i32, 5, offset=-2), qd.tensor(qd.i32, (3, 4), layout=(1, 0))
    shifted.from_numpy(np.arange(1, 6))

    @qd.kernel
    def spread(out: qd.Tensor) -> qd.i32:
        row, total = tile.load(shifted, -3, (1, 4)), tile.zeros((4,), qd.i32)
        for i in range(3):
            own = row
            own *= i + 1
            tile.store(out, (i, 0), own)
            total += own[0]
        return total.sum() + row.sum()

    assert spread(turned) == 42
    assert_array_equal(turned.to_numpy(), np.outer([1, 2, 3], [0, 1, 2, 3]))


@pytest.mark.backends("cpu", "vulkan")
def test_tiles_that_are_not_in_use_together_share_their_memory(backend, monkeypatch):
    """A dozen tiles of 16 KiB, where Vulkan allows 64 KiB if it does not move them to global memory."""
    monkeypatch.setattr("quadrants_codegen.gpu.frames.LARGEST_FRAME", 1 << 30)

    @qd.func
    def turn(t):
        flipped = t[::-1] + 1
        return flipped.T

    @qd.kernel
    def run(x: Array):
        for _ in range(1):
            t = tile.load(x, (0, 0), (64, 64))
            for _ in qd.static(range(4)):
                t = turn(t)
            tile.store(x, (0, 0), t)

    x = np.arange(4096, dtype=np.int32).reshape(64, 64)
    run(x)
    assert_array_equal(x.ravel(), np.arange(4096) + 4)


@pytest.mark.backends("cpu")
def test_code_does_not_grow_with_the_size_of_tiles(backend):
    @qd.kernel
    def run(x: Array, n: qd.Template):
        for i in range(4):
            t = tile.load(x, (i, 0), (16, n))
            values, indices = tile.topk(qd.exp(t) - t.max(1, True), n // 4)
            tile.store(x, (i, 0), values @ values.T + tile.gather(t, tile.sort(indices)[1]).sum())

    small, large = (run.lower(X, n).ir.count("\n") for n in (32, 256))
    assert large <= small


@pytest.mark.backends("python")
def test_a_helper_that_uses_a_tile_twice_does_not_double_the_code(backend):
    def squared_often(t):
        for _ in range(40):
            t = t * t
        return (t,)

    check(lambda x, one: squared_often(qd.math.sign(x)), [X != 0])


@pytest.mark.backends("python")
def test_print(backend, capsys):
    @qd.kernel
    def show():
        print(tile.ci(1, (2, 3)))

    show()
    assert capsys.readouterr().out == "[[1, 2, 3], [4, 5, 6]]\n"


@pytest.mark.options(debug=True)
@pytest.mark.backends("cpu")
def test_debug_mode_checks_indices(backend):
    @qd.kernel
    def pick(i: qd.i32, k: qd.i32) -> qd.i32:
        t = tile.ci(0, (4,))
        return tile.gather(t, tile.full((2,), k))[i]

    assert pick(1, 3) == 3
    with pytest.raises(qd.QuadrantsAssertionError, match="Index 2 is out of bounds for an axis of 2"):
        pick(2, 0)
    with pytest.raises(qd.QuadrantsAssertionError, match="index -1 is out of bounds for an axis of 4"):
        pick(0, -1)


@qd.func
def reassigned(x, t):
    t = t[0]


@qd.func
def branched(x, t):
    if t > 0:
        pass


@qd.func
def mismatched(x, t):
    return t if x[0, 0] > 0 else t[0]


@qd.func
def overfilled(x, t):
    t[0] = t


@qd.func
def crowded(x, t):
    a, b = tile.load(x, (0, 0), (200, 200)), tile.load(x, (1, 0), (200, 200))
    tile.store(x, (0, 0), a + b)


@pytest.mark.backends("python")
@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x, t: t + t[:3], r"shapes \(4, 4\) and \(3, 4\) cannot be broadcast"),
        (lambda x, t: t @ t[:3], r"needs shapes \(m, k\) and \(k, n\)"),
        (lambda x, t: t & 1, "needs integers"),
        (lambda x, t: t[4], "out of bounds"),
        (lambda x, t: t[0, 0, 0], "has 2 axes"),
        (lambda x, t: t[t], "gather"),
        (lambda x, t: t.reshape(3, 5), "Cannot reshape"),
        (lambda x, t: t.transpose(0, 0), "each of the 2 axes once"),
        (lambda x, t: t.sum(2), "from -2 to 1"),
        (lambda x, t: list(t), "cannot be unpacked"),
        (lambda x, t: tile.sum(x), "qd.tile.load"),
        (lambda x, t: tile.zeros(4), "must be a tuple"),
        (lambda x, t: tile.load(x, 0, (4,)), "2 dimensions, but the offset has 1"),
        (lambda x, t: tile.load(x, (0, 0), (2, 2, 2)), "too few"),
        (lambda x, t: tile.load(x, (0.5, 0), (2,)), "must be an integer"),
        (lambda x, t: tile.load(t, (0, 0), (2,)), "needs a field"),
        (lambda x, t: tile.load(x, (0, 0), (512, 512)), "exceeds the limit of 256 KiB"),
        (lambda x, t: tile.store(x, (0, 0), 1.0), "needs a tile"),
        (lambda x, t: tile.topk(t, 5), "from 1 to 4"),
        (lambda x, t: tile.sort32(t, t), "integer indices"),
        (lambda x, t: tile.sort32(t, tile.ci(0, (3,))), "Shapes do not match"),
        (lambda x, t: tile.gather(t, t), "integer indices"),
        (lambda x, t: tile.gather(t, tile.ci(0, (3, 2))), "differ on another axis"),
        (reassigned, "keeps the shape of its first value"),
        (branched, r"any\(\) or all\(\)"),
        (mismatched, "must have one shape"),
        (overfilled, "does not fit"),
        (crowded, "exceed the limit of 256 KiB"),
    ],
)
def test_misuse_is_a_compile_error(backend, use, message):
    @qd.kernel
    def run(x: Array):
        use(x, tile.load(x, (0, 0), (4, 4)))

    with pytest.raises(qd.QuadrantsCompilationError, match=message):
        run(X.copy())


def test_tiles_exist_only_in_kernels():
    with pytest.raises(qd.QuadrantsSyntaxError, match=r"qd.tile.zeros can only be used inside"):
        tile.zeros((2, 2))
