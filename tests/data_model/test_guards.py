"""A kernel that has run before must do what a fresh one would, whatever has changed about its arguments."""

import collections
import dataclasses
import functools
import gc
import types
import weakref

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import quadrants as qd

pytestmark = [pytest.mark.backends("cpu"), pytest.mark.usefixtures("backend")]

NATIVE = 40  # Enough launches for the native launcher to take over.


def holding(value, dtype=qd.i32):
    made = qd.ndarray(dtype, 4)
    made.from_numpy(value + np.arange(4))
    return made


class Box:
    def __init__(self, *items):
        self.items = list(items)

    def __getitem__(self, number):
        return self.items[number]

    def __setitem__(self, number, value):
        self.items[number] = value

    def __call__(self):
        return self.items[0]


class Slotted:
    __slots__ = ("__hidden",)

    def __init__(self, item):
        self.__hidden = item

    def __getitem__(self, _):
        return self.__hidden


def object_array(item):
    made = np.empty(1, object)
    made[0] = item
    return made


def closure(item):
    return lambda: item


# How to put an array in a container, and how plain Python takes it out again.
CONTAINERS = {
    "list": (lambda x: [x], lambda c: c[0]),
    "nested": (lambda x: {"k": (x,)}, lambda c: c["k"][0]),
    "deque": (lambda x: collections.deque([x]), lambda c: c[-1]),
    "set": (lambda x: {x}, lambda c: next(iter(c))),
    "dict key": (lambda x: {x: 1}, lambda c: next(iter(c))),
    "proxy": (lambda x: types.MappingProxyType({"k": x}), lambda c: c["k"]),
    "namespace": (lambda x: types.SimpleNamespace(k=x), lambda c: c.k),
    "object array": (object_array, lambda c: c[0]),
    "callable object": (Box, lambda c: c()),
    "private slot": (Slotted, lambda c: c[0]),
    "closure": (closure, lambda c: c()),
    "partial": (lambda x: functools.partial(lambda y: y, x), lambda c: c()),
    "weak reference": (weakref.ref, lambda c: c()),
    "class attribute": (lambda x: type("Shared", (), {"k": x})(), lambda c: c.k),
}


@pytest.mark.parametrize("changed", ["member", "container"])
@pytest.mark.parametrize(("put", "take"), CONTAINERS.values(), ids=CONTAINERS)
def test_an_array_in_any_container_is_not_mistaken_for_a_member(put, take, changed):
    @qd.data_oriented
    class Owner:
        @qd.kernel
        def read(self) -> int:
            return take(self.container)[0]

    owner, first, second = Owner(), holding(1), holding(2)
    owner.member, owner.container = first, put(first)
    assert {owner.read() for _ in range(NATIVE)} == {1}
    if changed == "member":
        owner.member = second
    else:
        owner.container = put(second)
    assert owner.read() == take(owner.container)[0]


REGISTRY = {}


def registered():
    return REGISTRY["array"]


@pytest.mark.parametrize("through_function", [False, True])
def test_an_array_in_a_global_container_is_not_mistaken_for_a_member(through_function, monkeypatch):
    @qd.data_oriented
    class Owner:
        @qd.kernel
        def read(self) -> int:
            return registered()[0] if qd.static(through_function) else REGISTRY["array"][0]

    owner = Owner()
    owner.member = holding(1)
    monkeypatch.setitem(REGISTRY, "array", owner.member)
    assert {owner.read() for _ in range(NATIVE)} == {1}
    owner.member = holding(2)
    with pytest.raises(qd.QuadrantsCompilationError, match="cannot capture"):
        owner.read()


def test_arrays_in_a_list_may_be_replaced_without_a_new_translation():
    translations = []

    @qd.data_oriented
    class Owner:
        @qd.kernel
        def total(self) -> int:
            translations.append(1)
            return sum([x[0] for x in self.arrays]) + self.views[0][0]

    owner = Owner()
    for n in range(NATIVE):
        owner.arrays, owner.views = [holding(n), holding(100)], [holding(0)[n % 4 :]]
        assert owner.total() == n + 100 + n % 4
    assert len(translations) == 1


def test_the_size_of_a_view_in_a_list_is_a_constant_that_is_checked():
    @qd.data_oriented
    class Owner:
        @qd.kernel
        def total(self) -> int:
            return sum([self.views[0][k] for k in qd.static(range(self.views[0].size))])

    owner, cells = Owner(), holding(1)
    for begin, end in (0, 2), (1, 3), (1, 4):
        owner.views = [cells[begin:end]]
        assert {owner.total() for _ in range(NATIVE)} == {sum(range(begin + 1, end + 1))}


# ---------------------------------------------------------------- keys


class Settings(dict):
    pass


def settings_with(scale):
    made = Settings(a=1)
    made.scale = scale
    return (made,)


@pytest.mark.parametrize(
    ("read", "first", "second"),
    [
        (lambda r: r.start, range(0, 0), range(5, 5)),
        (lambda s: isinstance(next(iter(s)), float), frozenset({1}), frozenset({1.0})),
        (lambda t: t[0].itemsize, (np.int8(1),), (np.int64(1),)),
        (lambda t: t[0].scale, settings_with(1), settings_with(2)),
    ],
)
def test_templates_that_python_takes_for_equal_are_told_apart(read, first, second):
    @qd.kernel
    def run(template: qd.template()) -> int:
        return qd.static(int(read(template)))

    assert [run(first), run(second)] == [read(first), read(second)]


def test_structs_of_two_types_with_equal_members_are_told_apart():
    def shape(factor):
        @qd.dataclass
        class Shape:
            size: qd.f32

            @qd.func
            def area(self):
                return factor * self.size**2

        return Shape(2)

    @qd.kernel
    def area(template: qd.template()) -> float:
        return template.area()

    assert [area(shape(3)), area(shape(1))] == [12, 4]


def test_tensors_in_a_tuple_are_told_apart_by_all_that_a_kernel_can_ask():
    def describe(tensors):
        x = tensors[0]
        return [getattr(x, "n", 0), x.dtype == qd.f64, x.has_grad(), x.layout is not None, type(x) is qd.Tensor]

    @qd.kernel
    def described(tensors: qd.template()) -> qd.types.vector(5, int):
        return describe(tensors)

    field = qd.field(qd.f32, 4)
    for x in (
        *(qd.Vector.tensor(n, qd.f32, (4,)) for n in (2, 3)),
        *(qd.tensor(dtype, (2, 2)) for dtype in (qd.f32, qd.f64)),
        qd.tensor(qd.f32, (2, 2), needs_grad=True),
        qd.tensor(qd.f32, (2, 2), layout=(1, 0)),
        field,
        qd.wrap(field),
    ):
        assert described((x,)).to_list() == describe((x,))


# ---------------------------------------------------------------- numbers that come with each launch


@qd.data_oriented(template_primitives=False)
class Live:
    def __init__(self):
        self.plain = Box(Box())
        self.plain.gain = self.plain[0].gain = 1
        self.gains, self.direction = [1, 1], qd.Vector([1, 1])

    @qd.kernel
    def digits(self) -> int:
        parts = [self.plain.gain, self.plain.items[0].gain, self.gains[1], self.direction[0]]
        return sum([part * 10**k for k, part in enumerate(parts)])

    @qd.kernel
    def unrolled(self) -> int:
        return sum([1 for _ in qd.static(range(self.plain.gain))])


def test_an_object_that_plain_python_fetches_may_change_its_class():
    @qd.data_oriented(template_primitives=False)
    class Doubling:
        def __init__(self):
            self.gain = 3

        @qd.func
        def apply(self):
            return 2 * self.gain

    class Negating(Doubling):
        @qd.func
        def apply(self):
            return -self.gain

    @qd.data_oriented
    class Chain:
        def last(self):
            return self.parts[-1]

        @qd.kernel
        def run(self) -> int:
            return self.last().apply()

    chain = Chain()
    for part, expected in ((Doubling(), 6), (Negating(), -3)):
        chain.parts = [part]
        assert {chain.run() for _ in range(NATIVE)} == {expected}


def test_numbers_in_nested_objects_are_never_stale():
    live = Live()
    assert {live.digits() for _ in range(NATIVE)} == {1111}
    live.plain.gain = 2
    assert live.digits() == 1112
    live.plain[0].gain = 3
    assert live.digits() == 1132
    live.gains[1] = 4
    assert live.digits() == 1432
    live.direction = qd.Vector([5, 1])
    assert live.digits() == 5432


def test_a_number_in_a_plain_object_may_still_be_used_as_a_constant():
    live = Live()
    for live.plain.gain in (2, 3, 2):
        assert {live.unrolled() for _ in range(NATIVE)} == {live.plain.gain}


# ---------------------------------------------------------------- lifetimes


def test_an_object_with_slots_is_freed_and_its_successor_is_translated_anew():
    @qd.data_oriented
    @dataclasses.dataclass(slots=True)
    class Simulation:
        cells: object
        amount: int

        @qd.kernel
        def step(self):
            self.cells[0] += self.amount

    for amount in range(5):
        simulation = Simulation(qd.field(qd.i32, 1), amount)
        for _ in range(NATIVE):
            simulation.step()
        assert simulation.cells[0] == NATIVE * amount
        cells = weakref.ref(simulation.cells)
        del simulation
        gc.collect()
        assert cells() is None


# ---------------------------------------------------------------- the property


@dataclasses.dataclass
class Group:
    array: object
    amount: int
    extra: qd.Template


class Doubler(Box):
    @qd.func
    def value(self, i):
        return 2 * self.items[0][i]


class Negator(Box):
    @qd.func
    def value(self, i):
        return -self.items[0][i]


@qd.data_oriented(template_primitives=False)
class World:
    def __init__(self, arrays):
        self.direct, self.listed, self.named = arrays[0], [arrays[0], arrays[1]], {"a": arrays[1]}
        self.queue, self.boxed, self.part = collections.deque(arrays[:2]), Box(arrays[0]), Doubler(arrays[0])
        self.view, self.views = arrays[0][1:3], [arrays[0][:2], arrays[1][2:]]
        self.gain, self.options = 1, types.SimpleNamespace(gain=1)

    def newest(self):
        return self.queue[-1]


def observe(world: qd.template(), group: Group, pair: qd.template(), out: qd.types.ndarray()):
    seen = [
        world.direct[0],
        world.listed[-1][0],
        sum([x[1] for x in world.listed]),
        sum([x[0] * len(name) for name, x in world.named.items()]),
        world.queue[0][0],
        world.newest()[0],
        world.boxed[0][0],
        world.boxed[0].dtype == qd.i32,
        world.part.value(1),
        world.view[0] + world.view.size,
        world.views[1][0] + world.views[1].size,
        world.gain * 10 + world.options.gain,
        group.array[0] + group.amount,
        qd.static(len(repr(group.extra))),
        pair[0][0] * 100 + pair[1][0],
    ]
    for k in qd.static(range(len(seen))):
        out[k] = seen[k]


CHANGES = {
    "member": lambda s, x, n: setattr(s.world, "direct", x),
    "item": lambda s, x, n: s.world.listed.__setitem__(n % 2, x),
    "append": lambda s, x, n: s.world.listed.append(x),
    "key": lambda s, x, n: s.world.named.__setitem__("k" * n, x),
    "rotate": lambda s, x, n: s.world.queue.rotate(),
    "enqueue": lambda s, x, n: s.world.queue.append(x),
    "box": lambda s, x, n: s.world.boxed.__setitem__(0, x),
    "class": lambda s, x, n: setattr(s.world, "part", (Doubler, Negator)[n % 2](x)),
    "view": lambda s, x, n: setattr(s.world, "view", x[n:]),
    "listed view": lambda s, x, n: s.world.views.__setitem__(1, x[n:]),
    "swap views": lambda s, x, n: s.world.views.reverse(),
    "number": lambda s, x, n: setattr(s.world, "gain", (n, n + 0.5)[n % 2]),
    "nested number": lambda s, x, n: setattr(s.world.options, "gain", n),
    "dataclass array": lambda s, x, n: setattr(s.group, "array", x),
    "dataclass number": lambda s, x, n: setattr(s.group, "amount", n),
    "dataclass constant": lambda s, x, n: setattr(s.group, "extra", (1, 1.0, True, (1,))[n]),
    "tuple": lambda s, x, n: setattr(s, "pair", (s.pair[n % 2], qd.wrap(x))),
}


@settings(max_examples=30, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.sampled_from(list(CHANGES)), st.integers(0, 3), st.integers(0, 3)), max_size=6))
def test_after_any_one_change_a_warm_kernel_agrees_with_a_fresh_one(changes):
    arrays = [holding(10), holding(20), holding(30), holding(40, qd.f32)]
    first = qd.wrap(arrays[0])
    state = types.SimpleNamespace(world=World(arrays), group=Group(arrays[0], 0, 1), pair=(first, first))
    warm = qd.kernel(observe)

    def run(kernel, times):
        for _ in range(times):
            kernel(state.world, state.group, state.pair, out := np.zeros(15))
            yield out.tolist()

    list(run(warm, NATIVE))
    for name, array, number in changes:
        CHANGES[name](state, arrays[array], number)
        assert list(run(warm, NATIVE)) == list(run(qd.kernel(observe), 1)) * NATIVE, name
