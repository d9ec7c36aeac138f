"""Large fills and copies from Python, by each way that they can take: rearranged for NumPy, or by a kernel."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import quadrants as qd
from quadrants._services import Services
from quadrants._storage import copying

SHAPE = (24, 37)
ELEMENTS = {(): qd.f32, (3,): qd.types.vector(3, qd.f32), (2, 2): qd.types.matrix(2, 2, qd.f32)}
ELEMENTS |= {(3, 3): qd.types.matrix(3, 3, qd.f32)}


@pytest.fixture
def launches(monkeypatch):
    """Every copy counts as large. The list gains an item for each one that a kernel does."""
    qd.init(arch=qd.cpu, cpu_max_num_threads=4)
    seen, launch = [], Services.copy_on_host
    monkeypatch.setattr(Services, "copy_on_host", lambda *args: (seen.append(args[2]), launch(*args)))
    monkeypatch.setattr(copying, "LEAST_REARRANGED", 2)
    monkeypatch.setattr(copying, "LEAST_FOR_KERNEL", 2)
    yield seen
    qd.reset()


@pytest.fixture(params=["numpy", "kernel"])
def way(request, launches, monkeypatch):
    monkeypatch.setattr(copying, "KERNEL_AFTER", 0 if request.param == "kernel" else np.inf)
    yield
    assert bool(launches) == (request.param == "kernel")


def placed(node, dtype, **options):
    """A field, and the one whose elements alternate with its own."""
    node.place(x := qd.field(dtype), neighbour := qd.field(qd.i32), **options)
    return x, neighbour


LAYOUTS = {
    "aos": lambda dtype: (qd.field(dtype, SHAPE), None),
    "soa": lambda dtype: (qd.field(dtype, SHAPE, layout=qd.Layout.SOA), None),
    "transposed": lambda dtype: (qd.field(dtype, SHAPE, order="ji"), None),
    "interleaved": lambda dtype: placed(qd.root.dense(qd.ij, SHAPE), dtype),
    "blocks": lambda dtype: placed(qd.root.dense(qd.i, 2).dense(qd.j, 37).dense(qd.i, 12), dtype),
}


@pytest.mark.parametrize("element", ELEMENTS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_method_in_each_layout(way, layout, element):
    (x, neighbour), (same, _), (plain, _) = (LAYOUTS[name](ELEMENTS[element]) for name in (layout, layout, "aos"))
    values = np.random.default_rng(0).random(SHAPE + element, np.float32)
    if neighbour is not None:
        neighbour.fill(7)
    x.from_numpy(values)
    for index in [(0, 1), (13, 5), (23, 36)]:
        assert_array_equal(x[index].to_numpy() if element else x[index], values[index])
    same.copy_from(x)
    plain.copy_from(same)
    x.fill(values[1, 2].tolist())
    assert_array_equal(plain.to_numpy(), values, strict=True)
    assert_array_equal(found := same.to_numpy(), values, strict=True)
    assert found.flags.c_contiguous
    assert_array_equal(x.to_numpy(), np.broadcast_to(values[1, 2], values.shape), strict=True)
    assert neighbour is None or (neighbour.to_numpy() == 7).all()


@pytest.mark.parametrize(
    ("given", "held"), [("f8", "f4"), ("f4", "f8"), ("i8", "u1"), ("i1", "u4"), ("u4", "i8"), ("f2", "f2"), ("?", "?")]
)
def test_conversions_are_numpys(way, given, held):
    values = np.random.default_rng(0).integers(-(2**40), 2**40, (50, 3))
    values = (values / 3e9 if given[0] == "f" else values % 2 if given == "?" else values).astype(given)
    copying.copy(target := np.zeros((3, 50), held).T, values)
    assert_array_equal(target, values.astype(held), strict=True)


def test_the_bits_of_a_nan_are_kept(way):
    bits = np.arange(0x7F800001, 0x7F800001 + 60, dtype=np.uint32).reshape(20, 3)
    copying.copy(target := np.zeros((3, 20), np.float32).T, bits.view(np.float32))
    assert_array_equal(target.view(np.uint32), bits)


def test_a_source_that_overlaps_is_read_first(way):
    x, values = qd.Vector.field(3, qd.i32, (20, 20)), np.arange(1200, dtype=np.int32).reshape(20, 20, 3)
    x.from_numpy(values)
    x.from_numpy(x.to_numpy(copy=False).transpose(1, 0, 2)[..., ::-1])
    assert_array_equal(x.to_numpy(), values.transpose(1, 0, 2)[..., ::-1])


def test_sources_that_no_kernel_takes(launches, monkeypatch):
    monkeypatch.setattr(copying, "KERNEL_AFTER", 0)
    values = np.arange(60, dtype=np.int32).reshape(20, 3)
    misaligned = np.ndarray(values.shape, np.int32, bytearray(241), 1)
    misaligned[...] = values
    for source in (values.astype(">i4"), misaligned, values[::-1].copy()[::-1], values + 0.5):
        copying.copy(target := np.zeros((3, 20), np.int32).T, source)
        assert_array_equal(target, values)
    target.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        copying.copy(target, values)
    assert not launches


@pytest.mark.parametrize("entries", [1, 3, 5000])
def test_a_fill_of_more_than_one_tile(launches, entries):
    element = np.arange(1, entries + 1, dtype=np.float32)
    whole = np.zeros((30_011 // entries + 2, entries), np.float32)
    copying.copy(whole[1:-1], element)
    assert (whole[1:-1] == element).all() and not whole[[0, -1]].any()
    copying.copy(whole[2:], element * 0)
    assert (whole[1] == element).all() and not whole[2:].any()


@st.composite
def views(draw, shape):
    """An array of numbers that all differ, and a function that gives a view of this shape in such an array."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    extents = [shape[axis] * abs(steps[axis]) + draw(st.sampled_from([0, 0, 1])) for axis in order]
    whole = np.arange(np.prod(extents)).reshape(extents).astype(draw(st.sampled_from(["f4", "f4", "i2"])))
    stepped, cut = tuple(slice(None, None, step) for step in steps), tuple(map(slice, shape))
    return whole, lambda array: array.transpose(np.argsort(order))[stepped][cut]


def test_any_strides(way, request):
    @settings(max_examples=40 if "kernel" in request.node.name else 400, deadline=None, derandomize=True)
    @given(st.data(), st.lists(st.sampled_from([1, 2, 3, 4, 5, 19]), min_size=1, max_size=3))
    def check(data, shape):
        (whole, view), (other, other_view) = data.draw(views(shape)), data.draw(views(shape))
        source = other_view(-other)[(0,) * data.draw(st.integers(0, len(shape))) + (...,)]
        expected = whole.copy()
        view(expected)[...] = source
        copying.copy(view(whole), source)
        assert_array_equal(whole, expected)

    check()


def test_only_a_copy_that_is_repeated_gets_a_kernel(launches, monkeypatch):
    monkeypatch.setattr(copying, "KERNEL_AFTER", 3 * 150)
    for _ in range(2):  # A new session has lost the kernel, so it counts from the start.
        qd.init(arch=qd.cpu)
        launches.clear()
        x = qd.Vector.field(3, qd.i32, 50, layout=qd.Layout.SOA)
        for call in range(1, 6):
            x.from_numpy(values := np.arange(150, dtype=np.int32).reshape(50, 3) * call)
            assert_array_equal(x.to_numpy(copy=False), values)
            assert len(launches) == max(0, call - 3)


INNER = qd.types.struct(a=qd.i16, b=qd.i16)
STRUCTS = {
    "packed": qd.types.struct(mass=qd.f32, inner=INNER, v=qd.types.vector(3, qd.f32)),
    "padded": qd.types.struct(mass=qd.f64, inner=qd.types.struct(a=qd.i8, b=qd.i32), v=qd.types.vector(3, qd.f32)),
    "reordered": qd.types.struct(mass=qd.f32, inner=qd.types.struct(b=qd.i16, a=qd.i16), v=qd.types.vector(3, qd.f32)),
    "retyped": qd.types.struct(mass=qd.i32, inner=INNER, v=qd.types.vector(3, qd.f32)),
}


@pytest.mark.parametrize("kind", STRUCTS)
@pytest.mark.parametrize("layout", ["aos", "soa", "interleaved", "blocks"])
def test_fields_of_structs(launches, layout, kind):
    (x, neighbour), (source, _) = LAYOUTS[layout](STRUCTS[kind]), LAYOUTS[layout](STRUCTS["packed"])
    numbers = np.arange(np.prod(SHAPE)).reshape(SHAPE) % 100
    values = {"mass": numbers, "inner": {"a": numbers + 1, "b": -numbers}, "v": numbers[..., None] + [2, 3, 4]}
    source.from_numpy(values)
    if neighbour is not None:
        neighbour.fill(7)
    x.fill({"mass": 5, "inner": {"a": -6, "b": 8}, "v": [1, 2, 3]})
    found = x.to_numpy()
    assert (found["mass"] == 5).all() and (found["v"] == [1, 2, 3]).all()
    assert (found["inner"]["a"] == -6).all() and (found["inner"]["b"] == 8).all()
    x.copy_from(source)
    np.testing.assert_equal(x.to_numpy(), values)
    assert neighbour is None or (neighbour.to_numpy() == 7).all()


def test_a_tape_sees_a_write_but_not_its_kernel(way):
    x, loss = qd.field(qd.f32, 40, needs_grad=True), qd.field(qd.f32, (), needs_grad=True)

    @qd.kernel
    def squares():
        for i in x:
            loss[None] += x[i] ** 2

    x.from_numpy(values := np.arange(40, dtype=np.float32))
    scratch = qd.Vector.field(3, qd.f32, 40, needs_grad=True)
    with qd.ad.Tape(loss):
        squares()
        scratch.fill([1, 2, 3])
    assert_array_equal(x.grad.to_numpy(), 2 * values)
    assert (scratch.to_numpy() == [1, 2, 3]).all()


@pytest.fixture
def torch():
    """It is listed before `way`, which would fail after a skip."""
    return pytest.importorskip("torch")


def test_a_tensor_from_to_torch_is_its_own(torch, way):
    x, values = qd.Vector.field(3, qd.f32, 50, layout=qd.Layout.SOA), torch.arange(150.0).reshape(50, 3)
    x.from_torch(values)
    tensor = x.to_torch()
    x.fill(0)
    assert torch.equal(tensor, values) and tensor.is_contiguous()
    assert tensor.resize_(200).shape == (200,)


def test_python_and_kernels_agree_on_each_index_of_nested_blocks(launches):
    x, _ = placed(qd.root.dense(qd.j, 2).dense(qd.ij, (3, 2)).dense(qd.ij, (2, 3)), qd.i32, offset=(-4, 5))

    @qd.kernel
    def number():
        for i, j in x:
            x[i, j] = 100 * i + j

    number()
    expected = [[100 * i + j for j in range(5, 17)] for i in range(-4, 2)]
    assert [[x[i, j] for j in range(5, 17)] for i in range(-4, 2)] == expected == x.to_numpy().tolist()
    for index in [(-5, 5), (2, 5), (0, 4), (0, 17)]:
        with pytest.raises(IndexError, match="out of bounds"):
            x[index] = 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [(qd.f32, 1e30, float(np.float32(1e30))), (qd.f32, 1e39, np.inf), (qd.f16, 70_000, np.inf), (qd.u8, 257, 1)]
    + [(qd.i32, np.float64(-2.7), -2), (qd.f64, np.float64(1e300), 1e300), (qd.i8, np.int8(-3), -3)],
)
def test_numbers_beyond_the_plain_ones_convert_as_in_a_kernel(launches, dtype, value, expected):
    x, v = qd.field(dtype, 2), qd.Vector.field(2, dtype, 2)
    x.fill(value)
    v[1] = [value, 1]
    assert (x[1], v[1].to_list()) == (expected, [expected, 1])
