"""Ndarrays of structs. The expected values come from NumPy."""

import copy
import dataclasses
import gc
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import quadrants as qd
from quadrants.math import vec3
from tests.dumps.common import column, manifest
from tests.dumps.test_recording import contents

host = pytest.mark.backends("python")
on_cpu = pytest.mark.backends("cpu")
SAMPLE = Path(__file__).with_name("version_3.pickle")

Box = qd.types.struct(low=vec3, high=vec3)


@qd.dataclass
class Node:
    kind: qd.i8
    box: Box
    mass: qd.f64
    turn: qd.types.matrix(2, 2, qd.f32)
    left: qd.i32

    @qd.func
    def volume(self):
        size = self.box.high - self.box.low
        return size.x * size.y * size.z

    @qd.func
    def grow(self, by):
        self.box.high += by


Nodes = qd.types.ndarray(Node)


def members(*shape):
    rng = np.random.default_rng(len(shape))

    def numbers(dtype, *element):
        return rng.integers(-8, 9, shape + element).astype(dtype)

    box = {"low": numbers("f4", 3), "high": numbers("f4", 3)}
    return {
        "kind": numbers("i1"),
        "box": box,
        "mass": numbers("f8"),
        "turn": numbers("f4", 2, 2),
        "left": numbers("i4"),
    }


def nodes_of(values, **options):
    nodes = qd.ndarray(Node, values["mass"].shape, **options)
    nodes.from_numpy(values)
    return nodes


@qd.kernel
def update(nodes: Nodes, out: Nodes):
    for index in qd.grouped(nodes):
        nodes[index].grow(1)
        out[index] = nodes[index]
        out[index].mass += nodes[index].volume()
        out.turn[index][1, 0] = nodes.box.low[index].y
        out[index].kind += 1


@pytest.mark.parametrize("shapes", [[(1,), (37,)], [(3, 5)], [()]], ids=str)
def test_kernels_read_and_write(backend, shapes):
    for shape in shapes:
        expected = members(*shape)
        nodes, out = nodes_of(expected), Node.ndarray(shape)
        for _ in range(2):  # The second launch is native.
            update(nodes, out)
        expected["box"]["high"] += 2
        assert_equal(nodes.to_numpy(), expected)
        expected["mass"] += (expected["box"]["high"] - expected["box"]["low"]).prod(-1)
        expected["turn"][..., 1, 0] = expected["box"]["low"][..., 1]
        expected["kind"] += 1
        assert_equal(out.to_numpy(), expected)


@qd.kernel
def total_mass(nodes: qd.types.ndarray()) -> qd.f64:
    total = qd.f64(0)
    for i in range(len(nodes)):
        total += nodes[i].mass * nodes.left[i]
    return total


def specialisations(kernel):
    return [member for family in kernel._families.values() for member in family._members]


@pytest.mark.backends("cpu", "vulkan", "cuda")
def test_one_program_serves_every_size_and_later_launches_are_native(backend):
    for n in (1, 2, 9, 300):
        values = members(n)
        assert total_mass(nodes_of(values)) == values["mass"] @ values["left"]
    (only,) = specialisations(total_mass)
    assert (len(only._programs), only.launches) == (1, 1)
    assert [(buffer.name, buffer.pitch) for buffer in only.kernel.buffers if buffer.name == "nodes.mass"] == [
        ("nodes.mass", 8)
    ]
    assert "nodes.turn" not in [buffer.name for buffer in only.kernel.buffers]


@on_cpu
def test_arrays_of_other_types_get_their_own_translation(backend):
    def weighing(factor):
        @qd.dataclass
        class Body:
            mass: qd.f32

            @qd.func
            def weight(self):
                return self.mass * factor

        return Body

    @qd.kernel
    def weight(bodies: qd.types.ndarray()) -> float:
        return bodies[1].weight()

    for factor in (2, 3, 4):
        bodies = qd.ndarray(weighing(factor), 2)
        bodies.fill(5)
        assert [weight(bodies), weight(bodies)] == [5 * factor] * 2
        gc.collect()
    for order in (["mass", "left"], ["left", "mass"], ["other", "left", "mass"], ["mass", "left"]):
        nodes = qd.ndarray(qd.types.struct(**dict.fromkeys(order, qd.f32)), 3)
        nodes.mass.fill(2), nodes.left.fill(len(order))
        assert [total_mass(nodes), total_mass(nodes)] == [6 * len(order)] * 2
    assert len(specialisations(total_mass)) == 3


def test_from_python(backend):
    nodes = qd.ndarray(Node, (2, 3))
    assert isinstance(nodes, qd.Ndarray) and isinstance(nodes.box, qd.StructNdarray)
    assert (nodes.shape, nodes.dtype, nodes.keys[1], nodes.box.low.n) == ((2, 3), Node, "box", 3)
    nodes.fill(Node(mass=2, box=Box(high=[1, 2, 3])))
    nodes[0, 1] = Node(kind=-3, left=7)
    nodes[1, 2].box.low.y = 4
    nodes.turn[1, 0] = [[1, 2], [3, 4]]
    assert (nodes[0, 1].kind, nodes["left"][0, 1], nodes[1, 0].turn[1, 0], nodes[1, 2].box.high.z) == (-3, 7, 3, 3)
    values = nodes.to_numpy()
    assert values["mass"].tolist() == [[2, 0, 2], [2, 2, 2]] and values["box"]["low"].sum() == 4

    records, other = np.array(nodes), qd.ndarray(Node, (2, 3))
    assert records.dtype.names == tuple(nodes.keys) and records["box"]["low"][1, 2].tolist() == [0, 4, 0]
    other.copy_from(nodes)
    assert_equal(other.to_numpy(), values)
    like_records = qd.ndarray(records.dtype, (2, 3))
    like_records.from_numpy(records)
    like_records[0, 0] = records[1, 2]
    assert like_records[0, 0].box.low.y == like_records[1, 2].box.low.y == 4
    with pytest.raises(IndexError, match="out of bounds"):
        nodes[2, 0]


@host
def test_numpy_views_the_records_and_keeps_them_alive(backend):
    nodes = nodes_of(expected := members(4))
    view = np.asarray(nodes)
    view["box"]["high"][3] = expected["box"]["high"][3] = 9
    nodes.to_numpy(copy=False)["left"][0] = expected["left"][0] = 11
    assert_equal(nodes.to_numpy(), expected)
    del nodes
    assert_array_equal(view["turn"], expected["turn"])


@on_cpu
def test_a_kernel_does_not_keep_its_argument(backend):
    nodes = nodes_of(members(4))
    update(nodes, qd.ndarray(Node, 4))
    reference = weakref.ref(nodes.mass)
    del nodes
    gc.collect()
    assert reference() is None


@qd.func
def heaviest(nodes: qd.types.ndarray(Node, 1)):
    found = nodes[0]
    for i in range(nodes.shape[0]):
        if nodes[i].mass > found.mass:
            found = nodes[i]
    return found


@dataclasses.dataclass
class Scene:
    nodes: Nodes


@qd.data_oriented
class Forest:
    def __init__(self, nodes, more):
        self.nodes, self.trees = nodes, [more]

    @qd.kernel
    def measure(self, scene: Scene, part: qd.BufferView[Node], alone: qd.Tensor, out: qd.types.ndarray()):
        for _ in range(1):
            out[0] = heaviest(self.nodes).mass
            out[1] = self.trees[0][2].left + self.trees[0].mass[3] + self.trees[0].shape[0]
            out[2] = scene.nodes[1].volume()
            out[3] = part[1].box.low.z + part.size
            out[4] = alone[2].y


@pytest.mark.backends("cpu", "python")
def test_as_members_views_and_arguments_of_funcs(backend):
    forest, out = Forest(None, None), np.zeros(5)
    for n in (5, 8, 6):
        v = members(n)
        forest.nodes, forest.trees[0] = nodes_of(v), nodes_of(v)
        forest.measure(Scene(forest.nodes), forest.nodes[2:5], forest.nodes.box.high, out)
        low, high = v["box"]["low"], v["box"]["high"]
        expected = v["mass"].max(), v["left"][2] + v["mass"][3] + n, (high - low)[1].prod(), low[3, 2] + 3, high[2, 1]
        assert_array_equal(out, expected)
    assert len(specialisations(Forest.measure)) == 1


@host
def test_members_may_have_the_names_of_attributes(backend):
    @qd.kernel
    def number(a: qd.types.ndarray(boundary="clamp")):
        a.fill(2)
        for i in a:
            a[i].shape = a.size[i + 1] + a["grad"][i] + i

    a = qd.ndarray(qd.types.struct(shape=int, size=int, grad=int), 3)
    number(a)
    assert a.shape.to_numpy().tolist() == [4, 5, 6]


@on_cpu
def test_one_array_may_be_passed_twice(backend):
    @qd.kernel
    def smear(a: Nodes, b: Nodes):
        qd.loop_config(serialize=True)
        for i in range(1, a.shape[0]):
            a[i].mass += b[i - 1].mass

    values = members(100)
    for is_same in (False, True, False, True):
        nodes = nodes_of(values)
        smear(nodes, nodes if is_same else nodes_of(values))
        mass = values["mass"]
        assert_array_equal(nodes.mass.to_numpy(), mass.cumsum() if is_same else mass + np.r_[0, mass[:-1]])


@host
def test_algorithms_take_them(backend):
    nodes = nodes_of(values := members(20))
    qd.algorithms.sort(nodes.left, nodes)
    assert_array_equal(nodes.turn.to_numpy(), values["turn"][values["left"].argsort(kind="stable")])


# ---------------------------------------------------------------- gradients


@qd.kernel
def energy(nodes: Nodes, loss: qd.types.ndarray()):
    for i in nodes:
        loss[None] += nodes[i].mass * nodes[i].volume() * nodes[i].left


@qd.kernel
def descend(nodes: Nodes):
    for i in nodes:
        nodes[i].box.low -= nodes.grad[i].box.low + nodes.box.high.grad[i]
        nodes[i].mass -= nodes.grad.mass[i]


def test_gradients(backend):
    v = members(6)
    nodes, loss = nodes_of(v, needs_grad=True, needs_dual=True), qd.ndarray(qd.f64, (), True, True)
    assert (nodes.grad.keys, nodes.left.grad, nodes.grad.box.low) == (["box", "mass", "turn"], None, nodes.box.low.grad)
    size = v["box"]["high"] - v["box"]["low"]
    by_size = np.roll(size, 1, 1) * np.roll(size, 2, 1) * (v["mass"] * v["left"])[:, None]
    for _ in range(2):
        with qd.ad.Tape(loss):
            energy(nodes, loss)
    expected = {"box": {"low": -by_size, "high": by_size}, "mass": size.prod(1) * v["left"], "turn": 0 * v["turn"]}
    assert_equal(nodes.grad.to_numpy(), expected)
    with qd.ad.FwdMode(loss, nodes.mass, np.arange(6)):
        energy(nodes, loss)
    assert_allclose(loss.dual[None], expected["mass"] @ np.arange(6))
    descend(nodes)
    assert_array_equal(nodes.mass.to_numpy(), v["mass"] - expected["mass"])


@host
def test_stop_grad_and_grad_check(backend, capsys):
    @qd.kernel
    def product(a: Nodes, b: Nodes, loss: qd.types.ndarray()):
        for i in a:
            qd.stop_grad(b)
            loss[None] += a[i].mass * b[i].mass

    a, b = (nodes_of(members(3), needs_grad=True) for _ in "ab")
    loss = qd.ndarray(qd.f64, (), needs_grad=True)
    with qd.ad.Tape(loss, grad_check=[a]):
        product(a, b, loss)
    assert_array_equal([a.mass.grad.to_numpy(), b.mass.grad.to_numpy()], [members(3)["mass"], [0] * 3])
    assert capsys.readouterr().out.count("agrees") == 4


@host
def test_a_field_of_structs_with_integers_has_gradients_too(backend):
    nodes = Node.field(shape=2, needs_grad=True)
    nodes.grad[1].box.low.x = 3
    assert (nodes.grad.keys, nodes.box.low.grad[1].x) == (["box", "mass", "turn"], 3)


# ---------------------------------------------------------------- stored


def samples():
    plain = qd.types.struct(**Node.members)
    nodes = qd.ndarray(plain, (2, 3))
    nodes.from_numpy(members(2, 3))
    return nodes, nodes.box.low


def test_the_third_format_still_loads(backend):
    nodes, low = pickle.loads(SAMPLE.read_bytes())
    assert_equal(nodes.to_numpy(), members(2, 3))
    assert low is nodes.box.low
    assert np.asarray(nodes).dtype == np.asarray(samples()[0]).dtype


@on_cpu
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))])
def test_a_copy_is_independent_and_needs_no_new_translation(backend, duplicate):
    nodes = nodes_of(values := members(4))
    total_mass(nodes)
    other = duplicate(nodes)
    nodes.fill(0)
    assert (other.dtype, total_mass(other), total_mass(nodes)) == (Node, values["mass"] @ values["left"], 0)
    assert len(specialisations(total_mass)) == 1


@host
def test_a_dump_has_each_member_that_the_kernel_uses(backend, tmp_path):
    values = members(3)
    with qd.dump(tmp_path):
        total_mass(nodes_of(values))
    records = {record["name"]: record for record in manifest(tmp_path)["tensors"]}
    assert column([records["nodes.mass"]], "arg_index", "dtype", "strides") == [(0, "f64", [8])]
    assert_array_equal(contents(tmp_path, records["nodes.left"]), values["left"])


# ---------------------------------------------------------------- mistakes


def changed(**changes):
    return qd.types.struct(**{name: type for name, type in (Node.members | changes).items() if type})


@host
@pytest.mark.parametrize(
    ("dtype", "message"),
    [
        (changed(left=None), "lacks the member `left`, and has kind, box, mass, turn"),
        (changed(right=qd.i32), "has the extra member `right`"),
        (changed(mass=qd.f32), "the member `mass` of this array is f32, not f64"),
        (changed(box=qd.types.struct(low=vec3)), "lacks the member `box.high`"),
        (changed(box=qd.types.struct(low=vec3, high=qd.math.vec2)), r"`box.high` of this array is vector\(2, f32\)"),
        (qd.f32, "but this array holds f32"),
    ],
)
def test_a_mismatch_names_the_member(backend, dtype, message):
    with pytest.raises(qd.QuadrantsRuntimeTypeError, match=f"`out` must hold Node.*{message}"):
        update(qd.ndarray(Node, 2), qd.ndarray(dtype, 2))


@host
def test_values_that_do_not_fit_change_nothing(backend):
    nodes = nodes_of(values := members(3))
    zeros = qd.ndarray(Node, 3).to_numpy()
    with pytest.raises(KeyError, match=r"the member `box.high`"):
        nodes.from_numpy(zeros | {"box": {"low": zeros["box"]["low"]}})
    with pytest.raises(ValueError, match=r"the member `left`.*\(3,\), not \(2,\)"):
        nodes.from_numpy(zeros | {"left": np.zeros(2)})
    with pytest.raises(TypeError, match="The member `turn`"):
        nodes.copy_from(qd.ndarray(changed(turn=vec3), 3))
    with pytest.raises(TypeError, match=r"copies from a qd.ndarray of the same members"):
        nodes.copy_from(Node.field(shape=3))
    assert_equal(nodes.to_numpy(), values)


@pytest.mark.backends("cpu")
@pytest.mark.options(debug=True)
def test_other_mistakes(backend):
    nodes = qd.ndarray(Node, 3)

    @qd.kernel
    def captures():
        nodes[0].left = 1

    @qd.kernel
    def reads(a: qd.types.ndarray(ndim=1), i: int) -> int:
        return a[i].left

    @qd.kernel
    def scalars(a: qd.types.ndarray(qd.f32)):
        pass

    for action, error, message in [
        (captures, qd.QuadrantsCompilationError, "cannot capture"),
        (lambda: reads(nodes, 3), qd.QuadrantsAssertionError, r"Index \(3\) is out of bounds for `a.left`"),
        (lambda: reads(qd.ndarray(Node, (2, 2)), 0), ValueError, "must have 1 dimensions"),
        (lambda: reads(qd.ndarray(Box, 2), 0), qd.QuadrantsCompilationError, "has no member `left`"),
        (lambda: scalars(nodes), ValueError, "`a` must hold f32, but this array holds Node"),
        (lambda: descend(nodes), Exception, "`nodes.box.low` has no gradient"),
        (lambda: qd.ndarray(qd.types.struct(n=int), 2, True), qd.QuadrantsRuntimeError, "a member that holds floats"),
        (lambda: qd.tensor(Node, 2), qd.QuadrantsRuntimeError, "A tensor cannot hold structs"),
        (lambda: qd.wrap(nodes), TypeError, "A tensor cannot hold structs"),
    ]:
        with pytest.raises(error, match=message):
            action()
    qd.init(arch=qd.cpu)
    with pytest.raises(qd.QuadrantsRuntimeError, match="was freed"):
        reads(nodes, 0)


@host
@pytest.mark.parametrize("make", [qd.field, qd.ndarray])
def test_an_element_is_assigned_whole_or_not_at_all(backend, make):
    nodes = make(Node, 3)
    nodes.from_numpy(values := members(3))
    good = {"kind": 99, "box": Box(99, 99), "mass": 99, "turn": [[99, 99], [99, 99]], "left": 99}
    for bad in ({"left": "x"}, {"turn": [1, 2, 3]}, {"box": {"low": [99, 99, 99]}}, {"turn": [[99, 99], [99, None]]}):
        with pytest.raises((TypeError, ValueError, qd.QuadrantsCompilationError)):
            nodes[1] = good | bad
        with pytest.raises((TypeError, ValueError, qd.QuadrantsCompilationError)):
            nodes.fill(good | bad)
    with pytest.raises(TypeError):
        nodes[1].box = {"low": [99, 99, 99], "high": [99, 99, "x"]}
    with pytest.raises(TypeError):
        nodes.box.low[1].xy = [99, "x"]
    assert_equal(nodes.to_numpy(), values)
    nodes[1] = good
    assert nodes[1].left == nodes[1].box.high.z == 99


@on_cpu
@pytest.mark.parametrize("make", [qd.field, qd.ndarray])
def test_members_may_be_swapped_through_their_views(backend, make):
    boxes = make(Box, 4)
    boxes.fill(Box(1, 2))
    views = boxes.to_numpy(copy=False)
    boxes.from_numpy({"low": views["high"], "high": views["low"]})
    assert_equal(boxes.to_numpy(), {"low": np.full((4, 3), 2), "high": np.full((4, 3), 1)})
