"""Each drawing call, against a painter in NumPy that visits every pixel for every shape."""

import numpy as np
import pytest
from matplotlib import colormaps
from scipy.ndimage import zoom

import quadrants as qd

SIZE = W, H = 53, 38
BACKGROUND = 0x112F41
CORNERS = np.stack(np.mgrid[:W, :H], axis=-1)
ROUNDING = 3  # In levels. Each blend rounds to 8 bits, and the painter does not.


def rgb(colour):
    return np.array(list(int(colour).to_bytes(3, "big")), float)


class Painter:
    def __init__(self):
        self.levels = np.tile(rgb(BACKGROUND), (W, H, 1))

    def paint(self, coverage, colour):
        self.levels += (rgb(colour) - self.levels) * np.clip(coverage, 0, 1)[..., None]

    def circle(self, centre, radius, colour):
        self.paint(radius - np.linalg.norm(CORNERS - np.multiply(centre, SIZE), axis=-1), colour)

    def line(self, begin, end, radius, colour):
        offset, along = CORNERS + 0.5 - np.multiply(begin, SIZE), np.subtract(end, begin) * SIZE
        nearest = np.clip(offset @ along / (along @ along or 1), 0, 1)[..., None] * along
        self.paint(radius - np.linalg.norm(offset - nearest, axis=-1), colour)

    def triangle(self, corners, colour):
        to_weights = np.linalg.inv(np.column_stack([np.multiply(corners, SIZE), np.ones(3)]))
        self.paint((np.dstack([CORNERS + 0.5, np.ones(SIZE)]) @ to_weights >= 0).all(axis=-1), colour)

    def arrow(self, origin, direction, radius=1, colour=0xFFFFFF, scale=0.2, degrees=45):
        tip, back = np.add(origin, direction), -complex(*direction) * scale
        self.line(origin, tip, radius, colour)
        for turn in (degrees, -degrees):
            barb = back * np.exp(1j * np.radians(turn))
            self.line(tip, tip + [barb.real, barb.imag], radius, colour)


@pytest.fixture
def gui():
    return qd.GUI("test", SIZE, BACKGROUND, show_gui=False)


@pytest.fixture
def painter():
    return Painter()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def levels(gui):
    return np.rint(gui.get_image()[..., :3] * 255)


def assert_same(gui, painter):
    np.testing.assert_allclose(levels(gui), painter.levels, atol=ROUNDING)


def scatter(rng, count):
    """Some are outside the picture."""
    return rng.uniform(-0.2, 1.2, (count, 2))


def test_a_new_picture_is_the_background(gui):
    image = gui.get_image()
    assert (image.shape, image.dtype, gui.res) == ((W, H, 4), np.float32, SIZE)
    np.testing.assert_allclose(image, np.broadcast_to([*rgb(BACKGROUND) / 255, 1], image.shape), rtol=1e-6)
    assert qd.GUI(res=7, show_gui=False).res == (7, 7)


def test_circles_cover_each_other_in_order(gui, painter, rng):
    centres, radii, colours = scatter(rng, 150), rng.uniform(0, 9, 150), rng.integers(0, 1 << 24, 150)
    gui.circles(centres, radii, colours)
    for circle in zip(centres, radii, colours):
        painter.circle(*circle)
    assert_same(gui, painter)


def test_a_palette_and_fields_on_each_backend(backend, gui, painter, rng):
    centres, kinds, palette = scatter(rng, 40), rng.integers(0, 3, 40), [0xFF0000, 0x00FF00, 0x0000FF]
    x, material = qd.Vector.field(2, qd.f32, 40), qd.field(qd.i32, 40)
    x.from_numpy(centres.astype(np.float32))
    material.from_numpy(kinds.astype(np.int32))
    gui.circles(x, radius=3, palette=palette, palette_indices=material)
    gui.circle(x[0], radius=5)
    for centre, kind in zip(centres, kinds):
        painter.circle(centre, 3, palette[kind])
    painter.circle(centres[0], 5, 0xFFFFFF)
    assert_same(gui, painter)

    image, values = qd.Vector.field(3, qd.f32, SIZE), rng.random((W, H, 3), np.float32)
    image.from_numpy(values)
    gui.set_image(image)
    assert (levels(gui) == np.floor(values * 255)).all()


def test_lines_of_any_slope_and_length(gui, painter, rng):
    begins, ends, radii = scatter(rng, 40), scatter(rng, 40), rng.uniform(0, 4, 40)
    ends[-12:-8, 0], ends[-8:-4, 1], ends[-4:] = begins[-12:-8, 0], begins[-8:-4, 1], begins[-4:]
    colours = rng.integers(0, 1 << 24, 40)
    gui.lines(begins, ends, radii, colours)
    for line in zip(begins, ends, radii, colours):
        painter.line(*line)
    assert_same(gui, painter)


def test_triangles_that_turn_either_way(gui, painter, rng):
    corners, colours = scatter(rng, 60).reshape(20, 3, 2), rng.integers(0, 1 << 24, 20)
    gui.triangles(corners[:, 0], corners[:, 1], corners[:, 2], colours)
    for triangle in zip(corners, colours):
        painter.triangle(*triangle)
    assert (levels(gui) == painter.levels).all()


def test_triangles_that_share_an_edge_leave_no_crack():
    gui = qd.GUI(res=24, show_gui=False)
    gui.triangle((0, 0), (1, 0), (1, 1))
    gui.triangle((0, 0), (0, 1), (1, 1))
    assert (gui.get_image() == 1).all()


def test_single_shapes_and_batches_keep_the_order_of_their_calls(gui, painter, rng):
    gui.circle((0.5, 0.5), 0xFFFFFF, 30)
    gui.clear()
    for kind, colour in zip(rng.integers(0, 4, 40), rng.integers(0, 1 << 24, 40)):
        a, b, c = scatter(rng, 3)
        if kind == 0:
            gui.circle(a, colour, 9)
        elif kind == 1:
            gui.circles([a], 9, colour)
        elif kind == 2:
            gui.line(a, b, 3, colour)
            painter.line(a, b, 3, colour)
        else:
            gui.triangle(a, b, c, colour)
            painter.triangle([a, b, c], colour)
        if kind < 2:
            painter.circle(a, 9, colour)
    assert_same(gui, painter)


def test_a_rectangle_is_four_lines(gui, painter):
    gui.rect((0.2, 0.9), (0.7, 0.3), 2, 0xFFAA00)
    corners = np.array([(0.2, 0.9), (0.7, 0.9), (0.7, 0.3), (0.2, 0.3)])
    for begin, end in zip(corners, np.roll(corners, 1, axis=0)):
        painter.line(begin, end, 2, 0xFFAA00)
    assert_same(gui, painter)


def test_arrows(gui, painter):
    gui.arrow((0.1, 0.2), (0.5, 0.6), 2, 0xFF0000, tip_scale=0.4, angle=20)
    gui.arrows([(0.9, 0.1), (0.2, 0.9)], [(0, 0.7), (0.6, 0)])
    painter.arrow((0.1, 0.2), (0.5, 0.6), 2, 0xFF0000, 0.4, 20)
    painter.arrow((0.9, 0.1), (0, 0.7))
    painter.arrow((0.2, 0.9), (0.6, 0))
    assert_same(gui, painter)


def test_fields_of_arrows_and_points(gui, painter, rng):
    directions, radii = rng.uniform(-0.2, 0.2, (3, 2, 2)), rng.uniform(1, 4, (2, 3))
    gui.arrow_field(directions)
    gui.point_field(radii, 0xFF0000, bound=0.25)
    for i, j in np.ndindex(3, 2):
        painter.arrow(((i + 0.5) / 3, (j + 0.5) / 2), directions[i, j])
    for i, j in np.ndindex(2, 3):
        painter.circle(([1 / 8, 7 / 8][i], [1 / 12, 1 / 2, 11 / 12][j]), radii[i, j], 0xFF0000)
    assert_same(gui, painter)


def test_a_vector_field_is_sampled_and_scaled(gui, painter, rng):
    vectors = rng.uniform(-30, 30, (8, 6, 2))
    vectors[1, 1] = 30, 40
    gui.vector_field(vectors, arrow_spacing=3)
    for i, j in np.ndindex(3, 2):
        painter.arrow((3 * i / 8, 3 * j / 6), vectors[3 * i, 3 * j] / 500)
    assert_same(gui, painter)


@pytest.mark.parametrize("normalize", [False, True])
def test_a_contour_is_interpolated_and_coloured(gui, rng, normalize):
    values = rng.uniform(-0.5, 1.5, (7, 5))
    gui.contour(values, normalize)
    values = (values - values.min()) / np.ptp(values) if normalize else values
    expected = colormaps["plasma"](zoom(values, (W / 7, H / 5), order=1, mode="nearest"))
    np.testing.assert_allclose(gui.get_image(), expected, atol=0.012)


def test_a_contour_of_equal_values_or_of_nan(gui):
    gui.contour(np.full((2, 2), 7), normalize=True)
    assert (levels(gui) == colormaps["plasma"](0, bytes=True)[:3]).all()
    gui.contour(np.full((2, 2), np.nan), normalize=True)
    assert not levels(gui).any()


@pytest.mark.parametrize(
    ("element", "channels"), [((), [0, 0, 0]), ((1,), [0, 0, 0]), ((2,), [0, 1]), ((3,), [0, 1, 2]), ((4,), [0, 1, 2])]
)
def test_the_channels_of_an_image(gui, rng, element, channels):
    image = rng.integers(0, 256, (H, W, *element), np.uint8).swapaxes(0, 1)
    gui.set_image(image)
    assert (levels(gui)[..., : len(channels)] == np.atleast_3d(image)[..., channels]).all()
    assert not levels(gui)[..., len(channels) :].any()


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        *[(each, [-1, 0.5, 1, 9, np.nan, np.inf], [0, 127, 255, 255, 0, 255]) for each in ("f2", "f4", "f8", ">f4")],
        ("u2", [0, 0x80FF, 0xFFFF], [0, 128, 255]),
        ("u4", [0, 1 << 31, (1 << 32) - 1], [0, 128, 255]),
        (bool, [False, True], [0, 255]),
    ],
)
def test_the_levels_of_an_image(dtype, values, expected):
    gui, image = qd.GUI(res=(len(values), 1), show_gui=False), np.array(values, dtype)[:, None]
    gui.set_image(image)
    qd.tools.imwrite(image, "levels.png")
    assert levels(gui)[:, 0, 1].tolist() == qd.tools.imread("levels.png").ravel().tolist() == expected


def test_every_level_survives_get_image_and_set_image():
    gui = qd.GUI(res=16, show_gui=False)
    gui.set_image(np.arange(256, dtype=np.uint8).reshape(16, 16))
    gui.set_image(gui.get_image())
    assert levels(gui)[..., 0].ravel().tolist() == list(range(256))


def test_shapes_that_are_nowhere_draw_nothing(gui, painter):
    lost = np.array([(a, b) for bad in (np.nan, np.inf, -np.inf) for a, b in ((bad, 0.5), (0.5, bad), (bad, bad))])
    here = np.full_like(lost, 0.5)
    gui.circles(np.vstack([lost, [(1e30, 0.5), (0.5, -1e30)]]), 5)
    gui.circles(here[:2], [np.nan, -3])
    gui.lines(lost, here, 3)
    gui.lines(here, lost, 3)
    gui.triangles(here, here + [0.3, 0.1], lost)
    gui.triangle((0.5, 0), (0.5, 0.5), (0.5, 1))
    gui.circles([])
    gui.lines(here[:0], here[:0])
    for place in [*lost, (5, 0.5), (-5, 0.5), (0.5, 5), (0.5, -5)]:
        gui.text("lost", place)
    assert (levels(gui) == painter.levels).all()


def test_a_huge_circle_fills_the_picture(gui):
    gui.circle((0.5, 0.5), radius=1e20)
    assert (gui.get_image() == 1).all()


def test_text_hangs_from_its_point_and_is_clipped():
    def ink(content, pos):
        gui = qd.GUI(res=(200, 100), show_gui=False)
        gui.text(content, pos, 20, 0xFF8000)
        return levels(gui)

    whole = ink("Hμg", (0.5, 0.5))
    xs, ys = np.nonzero(whole[..., 0])
    assert 100 <= xs.min() <= 103 and 125 < xs.max() < 140 and 29 <= ys.min() <= 34 and 45 <= ys.max() < 50
    assert whole.max(axis=(0, 1)).tolist() == [255, 128, 0]
    assert (ink("Hμg", (-0.05, 1.1))[:90, 60:] == whole[110:, :40]).all()
    assert (ink("Hμg", (0.95, 0.1))[190:, :10] == whole[100:110, 40:50]).all()
    assert (ink("Hμg\nH", (0.5, 0.5))[:, :29] > 0).any() and not ink("", (0.5, 0.5)).any()


@pytest.mark.backends("cpu")
@pytest.mark.options(default_fp=qd.f16, default_ip=qd.i64, debug=True, kernel_profiler=True)
@pytest.mark.filterwarnings("error")
def test_the_options_and_tapes_of_the_program_do_not_reach_the_drawing(backend, gui, painter, monkeypatch, capsys):
    from quadrants._gui import raster

    for kernel in (raster.circles, raster.lines, raster.triangles, raster.image, raster.fractions):
        monkeypatch.setattr(kernel, "_compiled", {})
    with qd.ad.Tape(qd.field(qd.f32, (), needs_grad=True)):
        gui.set_image((painter.levels + 0.5) / 255)
        gui.triangles([(0, 0)], [(1, 0.3)], [(0.4, 1)], 0x00FF80)
        gui.circles([(0.31, 0.52)], 7.3, 0xFF00FF)
        gui.lines([(0.1, 0.9)], [(0.9, 0.2)], 2.2)
    painter.triangle([(0, 0), (1, 0.3), (0.4, 1)], 0x00FF80)
    painter.circle((0.31, 0.52), 7.3, 0xFF00FF)
    painter.line((0.1, 0.9), (0.9, 0.2), 2.2, 0xFFFFFF)
    assert_same(gui, painter)
    qd.profiler.print_kernel_profiler_info()
    assert "circles" not in capsys.readouterr().out


THREE = np.zeros((3, 2))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda gui: qd.GUI((640, 480)), "is its title"),
        (lambda gui: qd.GUI(res=(0, 5)), "`res` must be a positive integer"),
        (lambda gui: qd.GUI(res=(4, 4, 3)), "`res` must be"),
        (lambda gui: qd.GUI(res=2.5), "`res` must be"),
        (lambda gui: gui.set_image(np.zeros((H, W))), r"size \(38, 53\), but the GUI has \(53, 38\)"),
        (lambda gui: gui.set_image(np.zeros((W, H, 5))), r"not \(53, 38, 5\)"),
        (lambda gui: gui.set_image(np.zeros(SIZE, np.int32)), "int32 has no clear level for white"),
        (lambda gui: gui.circles(np.zeros((4, 3))), r"`pos` has the shape \(4, 3\)"),
        (lambda gui: gui.circles((0.5, 0.5)), r"need the shape \(n, 2\)"),
        (lambda gui: gui.circles(THREE, radius=[1, 2]), r"`radius` must be one value, or have the shape \(3,\)"),
        (lambda gui: gui.circles(THREE, color=(1, 0.5, 0)), "rgb_to_hex"),
        (lambda gui: gui.circles(THREE, color="red"), "rgb_to_hex"),
        (lambda gui: gui.circles(THREE, palette=[1]), "must be given together"),
        (lambda gui: gui.circles(THREE, palette=[1, 2], palette_indices=[0, 1, 2]), "2 colours, but .* 0 to 2"),
        (lambda gui: gui.circles(THREE, palette=[1, 2], palette_indices=[0, 1, -1]), "-1 to 1"),
        (lambda gui: gui.lines(THREE, THREE[:2]), r"`end` has the shape \(2, 2\)"),
        (lambda gui: gui.circle(THREE), "`pos` must be one point"),
        (lambda gui: gui.circles(np.zeros(3, [("x", "f4", 2), ("m", "f4")])), "`pos` holds structs.*: x, m"),
        (lambda gui: gui.circles(THREE, np.zeros(3, [("r", "f4")])), "`radius` holds structs"),
        (lambda gui: gui.circle((0, 0), (1, 0, 0)), "rgb_to_hex"),
        (lambda gui: gui.circle((0, 0), 1.5), "1.5 is no colour"),
        (lambda gui: gui.contour(np.zeros((2, 2, 2))), r"needs the shape \(width, height\)"),
        (lambda gui: gui.vector_field(THREE), r"needs the shape \(width, height, 2\)"),
        (lambda gui: gui.vector_field(np.zeros((2, 2, 2)), 0), "at least 1"),
        (lambda gui: gui.text("a", (0, 0), 0), "must be positive"),
        (lambda gui: gui.slider("a", 2, 1), "above its maximum"),
        (lambda gui: setattr(gui, "fps_limit", 0), "positive or None"),
    ],
)
def test_mistakes(gui, mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(gui)


@pytest.mark.backends("cpu")
def test_a_field_of_structs_is_no_image(backend, gui):
    with pytest.raises(ValueError, match=r"`img` holds structs.*: red"):
        gui.set_image(qd.Struct.field({"red": float}, shape=gui.res))


def test_colours_to_and_from_hex():
    assert qd.rgb_to_hex((1, 0.5, 0)) == 0xFF7F00 and qd.rgb_to_hex(qd.Vector([2.0, -1.0, 0.2])) == 0xFF0033
    assert qd.rgb_to_hex([np.array([0, 1.0]), 0.5, 0]).tolist() == [0x007F00, 0xFF7F00]
    assert qd.hex_to_rgb(0xFF3300) == (1, 0.2, 0)
    greys = np.arange(256) * 0x010101
    assert (qd.rgb_to_hex(qd.hex_to_rgb(greys)) == greys).all()
    with pytest.raises(ValueError, match="given 10 values"):
        qd.rgb_to_hex(np.zeros((10, 3)))
