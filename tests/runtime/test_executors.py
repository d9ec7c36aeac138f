"""The two executors of a launch plan must agree: on the verdict, the argument pack and the variant."""

import array
import collections
import contextlib
import dataclasses
import enum
import gc
import importlib.util
import itertools
import math
import random
import sys
import typing
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import quadrants as qd
from quadrants._devices import dlpack
from quadrants._devices.base import argument_pack
from quadrants._runtime import loader, steps
from quadrants._runtime.specialisation import Specialisation
from quadrants._storage import pytorch
from quadrants_codegen.abi import Contiguity
from quadrants_codegen.ir.attributes import Word

torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None

on_cpu = pytest.mark.backends("cpu")
Array = qd.types.ndarray()


class Executors:
    """Both executors of the plan that a kernel makes for some arguments. Neither runs the kernel."""

    made: typing.ClassVar = weakref.WeakKeyDictionary()

    def __init__(self, kernel, arguments):
        _, (self.specialisation, _) = kernel._specialise(arguments)
        if self.specialisation not in self.made:
            seen = []
            self.specialisation.launch_stub = lambda variant: lambda pack, _: seen.append((pack, variant))
            self.made[self.specialisation] = loader.make_launcher(self.specialisation), seen
        self.launcher, self.seen = self.made[self.specialisation]

    def in_python(self, arguments):
        """None where the native executor has to decline: at a mismatch, at an error, where an array is copied, and
        where an output is still to get its `.grad`."""
        specialisation = self.specialisation
        try:
            bound = specialisation.plan.bind(arguments)
            usable = bound and specialisation.usable(bound.arrays)
        except qd.QuadrantsRuntimeError:
            return None
        if not bound or any(a is not b for a, b in zip(usable, bound.arrays)):
            return None
        if any(pytorch.has_lazy_negation(pytorch.tensor_behind(each)) for each in bound.arrays):
            return None
        outputs = itertools.compress(specialisation.plan.owners(bound), specialisation.written)
        if any(map(pytorch.awaits_gradient, outputs)):
            return None
        pack = argument_pack(specialisation.kernel, (0, 0, 0, 0), bound.scalars, bound.arrays)
        return pack, specialisation.variant(bound.arrays)

    def natively(self, arguments):
        if self.launcher(arguments) is NotImplemented:
            return None
        pack, variant = self.seen.pop()
        return memoryview(pack).cast("Q").tolist(), variant

    def compare(self, arguments):
        """Returns whether they accept the arguments."""
        outcomes = self.in_python(arguments), self.natively(arguments)
        words = self.specialisation.interface.words
        for pack, _ in filter(None, outcomes):  # An empty tensor has no address, so each launch makes one up.
            for word, number in words.items():
                if word.role == "extent" and pack[number] == 0:
                    pack[words[Word("address", word.buffer)]] = 0
        assert outcomes[0] == outcomes[1], "\n".join(map(str, outcomes))
        return outcomes[0] is not None


# ---------------------------------------------------------------- arrays

MEMORY = np.zeros(1 << 12, np.uint8)


class Subclass(np.ndarray):
    pass


def read_only(view):
    view.flags.writeable = False
    return view


def tensor_of(view):
    fits = view.dtype.isnative and view.flags.aligned and min(view.strides, default=0) >= 0
    return torch.from_numpy(view) if torch and fits else view


def wrapped(thing):
    with contextlib.suppress(ValueError, TypeError):
        return qd.wrap(thing)
    return thing


def derived_tensor(derive):
    return lambda view: tensor if isinstance(tensor := tensor_of(view), np.ndarray) else derive(tensor)


AS_NUMPY = [lambda view: view, read_only, lambda view: view.view(Subclass), memoryview, wrapped, np.copy]
AS_PYTORCH = [
    tensor_of,
    lambda view: wrapped(tensor_of(view)),
    derived_tensor(lambda tensor: torch.nn.Parameter(tensor, tensor.is_floating_point())),
    derived_tensor(lambda tensor: torch._neg_view(tensor)),
    derived_tensor(lambda tensor: tensor.as_subclass(type("Subclass", (torch.Tensor,), {}))),
    derived_tensor(lambda tensor: dlpack.borrow_on_host(tensor)[...]),
]


def random_view(draw, dtype, rank, element=()):
    """A view of one small memory, so that views often overlap or interleave. A few are misaligned."""
    shape, size = (*draw.choices([0, 1, 2, 3, 4], [1, 6, 9, 9, 3], k=rank), *element), np.dtype(dtype).itemsize
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if draw.random() < 0.6:
        strides = [draw.choice([s, s, 2 * s, s + 1, 1, 0, -s]) for s in strides]
    start = 2048 + size * draw.randrange(40) + (draw.random() < 0.02)
    return np.ndarray(shape, dtype, MEMORY, start, [stride * size for stride in strides])


def similar_array(draw, disguises, dtype, rank, element=()):
    return draw.choice(disguises[:1] * 20 + disguises)(random_view(draw, dtype, rank, element))


def any_array(draw, dtype, rank):
    if draw.random() < 0.2:
        own = qd.ndarray(qd.f32, (2,) * rank), qd.Vector.ndarray(2, qd.f32, (2,) * rank)
        return draw.choice([*own, None, array.array("f", [1])])
    dtype = draw.choice([dtype] * 6 + ["f4", ">f4", "i4", "u1", "f2", "c8"])
    return draw.choice(AS_NUMPY + AS_PYTORCH)(random_view(draw, dtype, rank + draw.randrange(2)))


@qd.kernel
def touch(written: Array, read: Array, also_written: Array, vectors: qd.types.ndarray(qd.math.vec2)):
    for each in qd.static([written, also_written]):
        each[(0,) * len(each.shape)] = 1


@on_cpu
@pytest.mark.parametrize("disguises", [AS_NUMPY, AS_PYTORCH], ids=["numpy", "pytorch"])
def test_arrays(backend, disguises):
    """Each plan is made for random arguments, which then change one at a time."""
    draw, seen = random.Random(0), collections.Counter()
    for _ in range(60):
        kinds = [(draw.choice(["f4", "i1", "f8", "?"]), draw.randrange(4))] * 3 + [("f4", draw.randrange(3), (2,))]
        accepted = [similar_array(draw, disguises, *kind) for kind in kinds[:3]]
        accepted.append(disguises[0](random_view(draw, *kinds[3])))
        executors = Executors(touch, tuple(accepted))
        for position in draw.choices(range(4), k=60):
            changed, kind = list(accepted), kinds[position]
            is_similar = draw.random() < 0.7
            changed[position] = similar_array(draw, disguises, *kind) if is_similar else any_array(draw, *kind[:2])
            if executors.compare(tuple(changed)):
                accepted, (_, variant) = changed, executors.natively(tuple(changed))
                seen.update({*variant.contiguity, len(variant.overlapping)})
            else:
                seen["declined"] += 1
    assert min(seen[outcome] for outcome in ("declined", *Contiguity, 0, 1, 2, 3, 4)) >= 10, seen


@on_cpu
def test_members_of_records(backend):
    """Two views of one memory, whose records may be shifted against each other by a part of one."""

    @qd.kernel
    def move(a: Array, b: Array):
        a[0].x, a[0].n = b[0].x, b[0].n

    draw, seen = random.Random(0), collections.Counter()
    dtypes = [np.dtype([*before, ("x", "f4", 2), ("n", "i2"), ("rest", "i2", 3)]) for before in ([], [("k", "i2")])]

    def view():
        whole = np.ndarray(draw.choice([0, 1, 2, 5, 5, 5]), draw.choice(dtypes), MEMORY, draw.randrange(0, 64, 4))
        return whole[:: draw.choice([1] * 6 + [2, -1])]

    for _ in range(8):
        executors = Executors(move, arguments := (view(), view()))
        assert executors.compare(arguments)
        for _ in range(150):
            if executors.compare(arguments := (view(), view())):
                seen[len(executors.natively(arguments)[1].overlapping)] += 1
    assert min(seen[0], seen[2], seen[4]) >= 3, seen


@on_cpu
def test_fields_that_interleave(backend):
    x, y, z = (qd.field(qd.f32) for _ in range(3))
    qd.root.dense(qd.i, 5).place(x, y, z)

    @qd.kernel
    def add(target: qd.Tensor, source: Array):
        target[0] = source[0] + y[0] + z[0]

    x_view, y_view = x.to_numpy(copy=False), y.to_numpy(copy=False)
    executors = Executors(add, (qd.wrap(x), x_view))
    for target, source, overlapping in [(x, y_view, []), (x, x_view[2:], [0, 1]), (y, x_view, [0, 2]), (x, y_view, [])]:
        assert executors.compare((qd.wrap(target), source))
        assert sorted(executors.natively((qd.wrap(target), source))[1].overlapping) == overlapping


@on_cpu
def test_an_axis_too_long_for_an_i32_needs_its_own_plan(backend):
    @qd.kernel
    def read(x: Array):
        pass

    narrow, wide = (as_strided(MEMORY, (length,), (0,)) for length in (2**31 - 1, 2**31))
    for own, other in [(narrow, wide), (wide, narrow)]:
        assert [Executors(read, (own,)).compare((each,)) for each in (own, other)] == [True, False]


@on_cpu
def test_both_find_the_same_short_axes(backend):
    @qd.kernel
    def clear(x: Array, vectors: qd.types.ndarray(qd.math.vec2)):
        x[0, 0] = vectors[0, 0].x

    def arguments(*shape):
        return np.zeros(shape, np.float32), np.zeros((*shape, 2), np.float32)

    executors = Executors(clear, arguments(1, 1))
    assert all(executors.compare(arguments(rows, columns)) for rows in (1, 255, 256) for columns in range(7))
    assert executors.natively(arguments(256, 3))[1].short_extents == {(0, 3), (1, 3)}


# ---------------------------------------------------------------- numbers and constants


class Colour(enum.IntEnum):
    RED = 1


EDGES = [sign * 2**bits + step for bits in (0, 7, 8, 16, 31, 32, 53, 63, 64) for step in (-1, 0, 1) for sign in (1, -1)]
ODD_NUMBERS = [2**60 + 2**36 + 1, np.int64(2**60 + 2**36 + 1), 10**400, np.uint64(2**64 - 1), np.int8(-1), np.True_]
ODD_NUMBERS += [np.uint32(0x7F800001).view(np.float32), np.float16(0.1), np.longdouble(0.1), Colour.RED]
ODD_NUMBERS += [np.timedelta64(1, "ns"), np.array(1), None, "1", 1j]
NUMBERS = st.one_of(
    st.sampled_from(EDGES),
    st.sampled_from(ODD_NUMBERS),
    st.booleans(),
    st.floats(),
    st.floats().map(np.float64),
    st.floats(width=32).map(np.float32),
    st.integers(-300, 300).map(np.int32),
)
TYPES = (qd.u1, qd.i8, qd.u8, qd.i16, qd.u16, qd.i32, qd.u32, qd.i64, qd.u64, qd.f16, qd.f32, qd.f64)


@on_cpu
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_numbers(backend, dtype):
    Pair = qd.types.struct(first=dtype, second=qd.f32)

    @qd.kernel
    def take(number: dtype, vector: qd.types.vector(2, dtype), pair: Pair):
        pass

    plain = 1, qd.Vector([1, 1]), Pair(1, 1)
    executors = Executors(take, plain)
    assert executors.compare(plain)

    def check(number):
        executors.compare((number, *plain[1:]))
        executors.compare((1, [1, number], {"first": number, "second": number}))

    for number in EDGES + ODD_NUMBERS:
        check(number)
    settings(max_examples=40, deadline=None)(given(NUMBERS)(check))()
    for vector in (qd.Vector([1, 0.5]), qd.Vector([1, 1, 1]), qd.Matrix([[1, 1]]), np.ones(2, int), 1):
        executors.compare((1, vector, plain[2]))


@qd.data_oriented(template_primitives=False)
class Live:
    def __init__(self, number):
        self.number = number


@on_cpu
def test_numbers_whose_type_is_inferred(backend):
    @qd.kernel
    def take(holder: qd.template()):
        _ = holder.number

    holder, numbers = Live(0), [*EDGES[:-6], 0.5, True, np.int64(2**40), np.int64(1), np.float32(1)]
    for own in (1, 2**40, 2**63, 0.5, True, np.int64(1)):
        holder.number = own
        executors, accepted = Executors(take, (holder,)), 0
        for holder.number in numbers:
            accepted += executors.compare((holder,))
        assert 0 < accepted < len(numbers)


@dataclasses.dataclass
class Settings:
    constant: typing.Final[object]


@on_cpu
def test_constants(backend):
    @qd.kernel
    def take(settings: Settings):
        qd.static(settings.constant)

    field = qd.field(qd.i32, 1)
    distinct = [None, 0, True, 0.0, -0.0, "1", b"1", np.int32(1), np.float32(0), np.float32(-0.0), np.float32(1)]
    distinct += [Colour.RED, qd.f32, range(2), qd.Vector([1]), {"a": 1}, {"a": 1.0}, (), [], [1], (1.0,), (1, 1)]
    distinct += [(1, [0.0]), (1, [-0.0]), (field,), (qd.wrap(qd.field(qd.i32, 1)),)]
    alike = [[1, np.int64(1)], [1.0, np.float64(1)], [1000, int("1000")], [math.nan, float("nan")]]
    alike += [[(1,), (np.int64(1),)], [(qd.wrap(field),), (qd.wrap(field),)], *([each] for each in distinct)]
    constants = [(group, each) for group, members in enumerate(alike) for each in members]
    for group, own in constants:
        executors = Executors(take, (Settings(own),))
        for other_group, other in constants:
            assert executors.compare((Settings(other),)) == (other_group == group)
        assert not executors.compare((None,))


@on_cpu
def test_two_routes_to_one_array(backend):
    @qd.data_oriented
    class Solver:
        def find(self):
            return self.arrays[0]

    @qd.kernel
    def clear(solver: qd.template()):
        solver.find()[0] = 0

    solver, one, other = Solver(), qd.ndarray(qd.i32, 2), qd.ndarray(qd.i32, 3)
    solver.arrays = [one, one]
    executors = Executors(clear, (solver,))
    assert any(isinstance(step, steps.CheckSame) for step in executors.specialisation.plan.steps)
    for arrays, is_accepted in [([other, other], True), ([one, other], False), ([one], False), (None, False)]:
        solver.arrays = arrays
        assert executors.compare((solver,)) == is_accepted


# ---------------------------------------------------------------- whole launches


@pytest.fixture
def in_python(monkeypatch):
    """A list that gets an item for each launch that goes through Python."""
    launch, seen = Specialisation.launch, []
    monkeypatch.setattr(Specialisation, "launch", lambda *args: seen.append(1) or launch(*args))
    return seen


@qd.kernel
def add(target: Array, source: Array, amount: qd.i32) -> qd.i32:
    assert amount >= 0, "negative"
    for i in target:
        target[i] += source[i] + amount
    return target[0]


@pytest.mark.backends("cpu", "vulkan", "cuda")
def test_every_compiling_device_launches_natively(backend, in_python):
    resident, on_host, source = qd.ndarray(qd.i32, 4), np.zeros(8, np.int32), qd.ndarray(qd.i32, 4)
    source.from_numpy(np.arange(4))
    assert [add(resident, source, amount) for amount in (1, 10, 100)] == [1, 11, 111]
    assert add(on_host[::2], source, 5) == 5 and add(resident, resident, 0) == 222
    with pytest.raises(qd.QuadrantsAssertionError, match="negative"):
        add(resident, source, -1)
    assert resident.to_numpy().tolist() == [222, 228, 234, 240] and on_host.tolist() == [5, 0, 6, 0, 7, 0, 8, 0]
    assert len(in_python) == 1


@pytest.mark.backends("cpu", "vulkan", "cuda")
def test_prints_and_random_numbers_are_the_same_natively(backend, in_python, capsys):
    @qd.kernel
    def draw(x: Array):
        print(qd.random(qd.i32))

    lines = []
    for dtypes in (["i4"] * 3, ["i4", "f4", "u4"]):  # The first launch for each dtype goes through Python.
        qd.init(arch=getattr(qd, backend), random_seed=3)
        for dtype in dtypes:
            draw(np.zeros(1, dtype))
        lines.append(capsys.readouterr().out.splitlines()[-3:])
    assert lines[0] == lines[1] and len(set(lines[0])) == 3 and len(in_python) == 1 + 3


@on_cpu
def test_much_scratch_memory_keeps_a_launch_native(backend, in_python):
    @qd.kernel
    def total(x: Array) -> qd.i32:
        return x[0]

    total(x := np.ones(1, np.int32))
    (family,) = total._families.values()
    (program,) = family._members[0]._programs.values()
    program.tables.scratch_bytes = 1 << 28  # More than any stack has.
    assert total(x) == 1 and len(in_python) == 1


@on_cpu
@pytest.mark.skipif(torch is None, reason="PyTorch is not installed")
def test_tensors_launch_natively(backend, in_python):
    target, source = torch.zeros(6, dtype=torch.int32), torch.ones(3, dtype=torch.int32)
    clone = target._lazy_clone()  # It shares the memory until one of the two is written.
    add(torch.zeros(3, dtype=torch.int32), source, 0)
    for view in (target[:3], target[1::2], qd.wrap(target[3:]), torch.nn.Parameter(target[:3], False)):
        version = target._version
        add(view, source, 1)
        assert (target._version, source._version) == (version + 1, 0)
    with pytest.raises(qd.QuadrantsAssertionError):
        add(target[:3], source, -1)
    with torch.inference_mode():
        assert add(torch.zeros(3, dtype=torch.int32), source, 1) == 2
    assert target.tolist() == [4, 6, 4, 4, 2, 4] and target._version == version + 2 and not clone.any()
    assert len(in_python) == 1
    assert add(target[:3], torch._neg_view(source), 0) == 3 and len(in_python) == 2


@on_cpu
def test_no_reference_is_lost_or_gained(backend):
    holder = dataclasses.make_dataclass("Holder", [("x", object), ("v", qd.math.ivec2)])

    @qd.kernel
    def run(held: holder, a: Array, b: Array, amount: qd.i32):
        assert amount >= 0
        a[0] = held.x[0] + held.v[0] + b[0]

    target, strided = np.zeros(8, np.int32), qd.tensor(qd.i32, 4)
    held = holder(strided, qd.Vector([1, 2]))
    arrays = [target[::2], memoryview(target), *([torch.from_numpy(target)] if torch else [])]
    things = [held, held.v, held.v._entries, strided, strided._impl, strided._impl._descriptor, target, *arrays]

    def counts():
        for _ in range(60):
            for each in arrays:
                for amount in (0, -1, "no number"):
                    with contextlib.suppress(qd.QuadrantsRuntimeError, qd.QuadrantsAssertionError):
                        run(held, each, target[1::2], amount)
        gc.collect()
        return [sys.getrefcount(thing) for thing in things], sys.getallocatedblocks()

    counts()
    (before, blocks_before), (after, blocks_after) = counts(), counts()
    assert before == after and blocks_after - blocks_before < 50


@on_cpu
def test_an_interrupt_in_a_step_is_not_lost(backend):
    @dataclasses.dataclass
    class State:
        x: Array

        def __getattribute__(self, name):
            if pending and name == "x":
                raise pending.pop()
            return object.__getattribute__(self, name)

    @qd.kernel
    def increment(state: State):
        state.x[0] += 1

    pending, state = [], State(np.zeros(1, np.int32))
    increment(state)
    pending.append(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        increment(state)
    assert state.x[0] == 1
