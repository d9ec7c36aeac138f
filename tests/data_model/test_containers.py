"""Python dataclasses and data-oriented objects as arguments."""

import dataclasses
import enum
from typing import Final

import numpy as np
import pytest

import quadrants as qd
from quadrants import _session

pytestmark = [pytest.mark.backends("cpu", "python"), pytest.mark.usefixtures("backend")]
host = pytest.mark.backends("cpu")
everywhere = pytest.mark.backends("cpu", "python", "vulkan", "cuda")

Floats = qd.types.NDArray[qd.f32, 1]
MAKERS = {
    "field": qd.field,
    "ndarray": qd.ndarray,
    "tensor": qd.tensor,
    "field tensor": lambda dtype, shape: qd.tensor(dtype, shape, backend=qd.Backend.FIELD),
}


@dataclasses.dataclass(frozen=True)
class Links:
    position: qd.Tensor
    velocity: qd.Tensor
    unused: Floats | None = None


@dataclasses.dataclass(frozen=True)
class Options:
    substeps: Final[int]
    has_gravity: Final[bool]
    dt: qd.f32
    gravity: qd.math.vec2


@dataclasses.dataclass(frozen=True)
class World:
    links: Links
    options: Options


@qd.func
def accelerate(i, links: Links, options: Options):
    if qd.static(options.has_gravity):
        links.velocity[i] += options.dt * options.gravity


@qd.func
def substep(world: World, i):
    accelerate(options=world.options, links=world.links, i=i)
    world.links.position[i] += world.options.dt * world.links.velocity[i]


@qd.kernel(fastcache=True)
def step(world: World):
    for i in range(world.links.position.shape[0]):
        for _ in qd.static(range(world.options.substeps)):
            substep(world, i=i)


@pytest.fixture
def compilations(backend, monkeypatch):
    device, calls = _session.current().device, []
    compile = device.compile
    monkeypatch.setattr(device, "compile", lambda *args: calls.append(1) or compile(*args))
    return calls


@everywhere
def test_nested_dataclasses_go_through_funcs():
    for first, second in ("field", "tensor"), ("ndarray", "field tensor"):
        links = Links(MAKERS[first](qd.math.vec2, 3), MAKERS[second](qd.math.vec2, 3))
        step(World(links, Options(2, True, 0.5, qd.Vector([0, -4]))))
        step(world=World(links, Options(1, False, 2, [9, 9])))
        assert links.position.to_numpy().tolist() == [[0, -1 - 2 - 8]] * 3


@host
def test_only_final_members_and_kinds_of_array_compile_anew(compilations):
    def run(size, substeps, dt):
        links = Links(qd.ndarray(qd.math.vec2, size), qd.ndarray(qd.math.vec2, size))
        step(World(links, Options(substeps, True, dt, [1, 1])))
        return links.velocity[size - 1].x, len(compilations)

    assert [run(2, 1, 1), run(5, 1, 3), run(5, 2, 3), run(1, 1, 4)] == [(1, 1), (3, 1), (6, 2), (4, 2)]


@dataclasses.dataclass
class Counter:
    counts: Floats
    amount: int

    @property
    def twice(self):
        return 2 * self.amount

    @qd.func
    def add(self, i):
        self.counts[i] += self.twice


@qd.kernel
def count(counter: Counter):
    for i in counter.counts:
        counter.add(i)


def test_a_mutable_dataclass_is_read_at_each_launch():
    @dataclasses.dataclass
    class Named(Counter):
        name: str

    first, second = qd.ndarray(qd.f32, 1), np.zeros(2, np.float32)
    counter = Named(first, 0, "a")
    for n in range(40):
        counter.counts, counter.amount = first if n < 30 else second, n
        count(counter)
    assert (first[0], second.tolist()) == (2 * sum(range(30)), [2 * sum(range(30, 40))] * 2)


def test_an_array_may_be_optional():
    @qd.kernel
    def size(a: qd.Tensor, b: Floats | None, c: qd.Template | None) -> int:
        total = 0
        for x in qd.static((a, b, c)):
            if qd.static(x is not None):
                total = 10 * total + x.shape[0]
        return total

    a, b, c = qd.tensor(qd.f32, 1), np.zeros(2, np.float32), qd.field(qd.f32, 3)
    assert [size(a, b, c), size(None, b, None), size(a, None, None), size(c, b, None)] == [123, 2, 1, 32]


@host
def test_the_older_ways_to_describe_elements():
    @qd.kernel
    def shapes(a: qd.types.ndarray(element_dim=1), b: qd.types.ndarray(qd.f64, element_shape=(2, 3))) -> qd.math.ivec3:
        return [len(a.shape), a.element_shape()[0], len(b.shape)]

    assert shapes(np.zeros((4, 5, 6)), np.zeros((4, 2, 3))).to_list() == [2, 6, 1]


@host
def test_the_shape_of_an_element_equals_a_list_or_a_tuple():
    @qd.kernel
    def compare(a: qd.types.ndarray()) -> qd.math.ivec4:
        return qd.static(
            [a.element_shape() == [2], a.element_shape() == (2,), a.element_shape() != [2], a.element_shape() == []]
        )

    assert compare(qd.ndarray(qd.math.vec2, 3)).to_list() == [1, 1, 0, 0]
    assert compare(qd.ndarray(qd.f32, 3)).to_list() == [0, 0, 1, 1]


@host
def test_misuse_of_a_dataclass_is_refused_with_its_cause():
    @qd.kernel
    def assign(counter: Counter):
        counter.amount = 1

    @qd.kernel
    def unroll(counter: Counter) -> int:
        return qd.static(counter.amount)

    counts = qd.ndarray(qd.f32, 1)
    for attempt, error, cause in [
        (lambda: count(None), qd.QuadrantsRuntimeTypeError, "must be a Counter"),
        (lambda: count(Counter(qd.ndarray(qd.i32, 1), 1)), TypeError, "`counter.counts` must hold f32"),
        (lambda: count(Counter(qd.field(qd.f32, 1), 1)), qd.QuadrantsRuntimeTypeError, "not a field"),
        (lambda: count(Counter(counts, 1.5)), qd.QuadrantsRuntimeTypeError, "`counter.amount` must be i32"),
        (lambda: assign(Counter(counts, 1)), qd.QuadrantsSyntaxError, "cannot be assigned"),
        (lambda: unroll(Counter(counts, 1)), qd.QuadrantsSyntaxError, "compile-time constant"),
    ]:
        with pytest.raises(error, match=cause):
            attempt()


@qd.data_oriented
class Grid:
    SCALE = 2

    def __init__(self, make, n):
        self.n, self.x, self.history = n, make(qd.i32, n), [make(qd.i32, n) for _ in range(2)]

    @property
    def last(self):
        return self.n - 1

    @staticmethod
    @qd.func
    def square(i):
        return i * i

    @classmethod
    @qd.func
    def scaled(cls, i):
        return cls.SCALE * i

    @qd.func
    def value(self, i):
        return self.scaled(self.square(i)) + self.last

    @qd.kernel
    def fill(self, shift: int):
        for i in self.x:
            self.x[i] = self.value(i) + shift
            self.history[1][i] += 1

    @property
    @qd.kernel
    def total(self) -> int:
        total = 0
        for i in self.x:
            total += self.x[i]
        return total


class Negated(Grid):
    SCALE = 3

    @qd.func
    def value(self, i):
        return -super().value(i)


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_methods_of_every_kind_and_inheritance(make):
    grid, negated = Grid(make, 3), Negated(make, 4)
    grid.fill(shift=10)
    Grid.fill(negated, 0)
    assert (grid.x.to_numpy().tolist(), negated.total) == ([12, 14, 20], -(3 * 14 + 4 * 3))
    assert [x[2] for x in grid.history] == [0, 1]


@host
@pytest.mark.parametrize("make", [qd.field, qd.ndarray])
def test_a_second_object_of_the_same_shapes_compiles_nothing(make, compilations):
    grids = [Grid(make, 3) for _ in range(3)]
    for shift, grid in enumerate(grids):
        grid.fill(shift)
    assert ([grid.x[0] for grid in grids], len(compilations)) == ([2, 3, 4], 1)


def test_an_ndarray_member_may_be_replaced_but_numbers_and_fields_are_read_once():
    grid = Grid(qd.ndarray, 2)
    for _ in range(20):
        grid.fill(0)
    grid.x, grid.n = qd.ndarray(qd.i32, 1), 50
    grid.fill(1)
    assert grid.x[0] == 2
    grid.x = qd.ndarray(qd.i64, 2)
    grid.n = 2
    grid.fill(5)
    assert grid.x.to_numpy().tolist() == [6, 8]
    fixed = Grid(qd.field, 2)
    fixed.fill(0)
    old, fixed.x = fixed.x, qd.field(qd.i32, 2)
    fixed.fill(7)
    assert (old[0], fixed.x[0]) == (8, 0)


def test_what_was_one_object_may_become_two():
    @qd.data_oriented
    class Pair:
        def __init__(self):
            self.first = self.second = Counter(qd.ndarray(qd.f32, 2), 0)
            self.direct = qd.tensor(qd.f32, 2)
            self.listed = [self.direct] * 2

        @qd.kernel
        def bump(self):
            self.first.counts[0] += 1
            self.second.counts[1] += 1
            for number, x in qd.static(enumerate(self.listed)):
                x[number] += 1

    pair = Pair()
    for _ in range(20):
        pair.bump()
    pair.second = Counter(qd.ndarray(qd.f32, 2), 0)
    pair.bump()
    pair.direct = qd.tensor(qd.f32, 2)
    pair.bump()
    pair.listed[1] = qd.tensor(qd.f32, 2)
    pair.bump()
    arrays = pair.first.counts, pair.second.counts, pair.direct, *pair.listed
    assert [x.to_numpy().tolist() for x in arrays] == [[23, 20], [0, 3], [0, 0], [23, 22], [0, 1]]


def test_numbers_can_come_with_each_launch():
    class Mode(enum.IntEnum):
        ON = 1

    @qd.data_oriented(template_primitives=False)
    class Live:
        def __init__(self):
            self.scale, self.flag, self.mode, self.options = 0.5, True, Mode.ON, Options(2, True, 1.0, None)

        @qd.kernel
        def read(self) -> qd.math.vec3:
            qd.static_assert(self.mode == Mode.ON and self.options.substeps == 2)
            return [self.scale, self.flag + self.flag, self.options.dt]

    live = Live()
    assert live.read().to_list() == [0.5, 2, 1]
    live.scale, live.flag, live.options = 4.0, False, Options(2, True, 8.0, None)
    assert live.read().to_list() == [4, 0, 8]

    @qd.kernel
    def scale_of_first(several: qd.template()) -> float:
        return several[0].scale

    for live.scale in (1.0, 2.0):
        assert scale_of_first((live,)) == live.scale


@qd.data_oriented(template_primitives=False)
class LiveCounter:
    count = 0

    @qd.kernel
    def widened(self) -> qd.f64:
        return self.count

    @qd.kernel
    def doubled(self) -> qd.i64:
        return self.count * 2

    @qd.kernel
    def by_name(self) -> int:
        return getattr(self, "count") + getattr(self, "missing", 100)  # noqa: B009


@everywhere
def test_an_integer_that_comes_with_each_launch_keeps_its_value():
    counter = LiveCounter()
    for counter.count in (7, 2**31, 2**32 - 1, -(2**31) - 1, 2**40, 2**63, -5):
        assert {counter.widened() for _ in range(20)} == {counter.count}  # Enough calls to launch natively.
    counter.count = 2**64
    with pytest.raises(qd.QuadrantsRuntimeTypeError, match=r"self\.count.*does not fit"):
        counter.widened()


def test_the_width_of_such_an_integer_does_not_depend_on_earlier_launches():
    counter = LiveCounter()
    for counter.count, expected in ((2**40, 2**41), (2**30, -(2**31))):
        assert {counter.doubled() for _ in range(20)} == {expected}


def test_getattr_reads_a_member_as_a_dot_does():
    counter = LiveCounter()
    for counter.count in (1, 2):
        assert counter.by_name() == counter.count + 100


@host
def test_a_kernel_method_needs_a_data_oriented_class():
    class Plain:
        @qd.kernel
        def run(self):
            pass

    with pytest.raises(qd.QuadrantsSyntaxError, match="data_oriented"):
        Plain().run()
