"""Structs, as values and as the elements of fields."""

import traceback

import numpy as np
import pytest
from numpy.testing import assert_equal

import quadrants as qd

pytestmark = pytest.mark.usefixtures("backend")
host = pytest.mark.backends("cpu")

vec2 = qd.types.vector(2, qd.f32)
Line = qd.types.struct(direction=vec2, length=float)


@qd.dataclass
class Ray:
    line: Line
    hits: qd.u8

    @qd.pyfunc
    def end(self):
        return self.line.direction * self.line.length

    @qd.func
    def hit(self):
        self.hits += 1


@qd.dataclass
class Beam(Ray):
    width: qd.f64


@pytest.mark.parametrize("layout", list(qd.Layout))
def test_a_field_of_nested_structs(layout):
    rays = Ray.field(shape=3, layout=layout, offset=1)
    rays.fill(1)
    rays[2] = {"line": {"direction": [3, 4], "length": 2}, "hits": 255}
    rays[3].line.direction.y = 5

    @qd.kernel
    def advance():
        for i in rays:
            rays[i].hit()
            rays[i].line = Line(rays[i].end(), rays.line.length[i] + i)

    advance()
    expected = {"line": {"direction": [[1, 1], [6, 8], [1, 5]], "length": [2, 4, 4]}, "hits": [2, 0, 2]}
    assert_equal(rays.to_numpy(), expected)
    assert rays[2].end().to_list() == [24, 32]
    first, second = Ray.field(shape=3), Ray.field(shape=3)
    first.from_numpy(rays.to_numpy())
    second.copy_from(first)
    assert_equal(second.to_numpy(), expected)


def test_structs_are_parameters_results_and_local_values():
    @qd.func
    def stretched(ray: Ray, factor) -> Ray:
        ray.line.length *= factor
        return ray

    @qd.kernel
    def choose(ray: Ray, longer: bool) -> tuple[Ray, float]:
        other = stretched(ray, 3)
        other.hit()
        loose = qd.Struct(count=1, scale=0.5)
        loose.count += other.hits
        return other if longer else ray, loose.count * loose.scale

    ray = Ray(Line([1, 2], 1.5), 4)
    result, number = choose(ray, True)
    assert (result.to_dict(), number) == ({"line": {"direction": [1, 2], "length": 4.5}, "hits": 5}, 3)
    assert choose(result, False)[0].end().to_list() == [4.5, 9]


def test_a_struct_parameter_is_the_kernel_s_own_copy():
    @qd.kernel
    def lengths(line: Line, out: qd.types.ndarray()):
        line.direction.x = 3
        for i in out:
            out[i] = line.direction.norm() * i

    lengths(line := Line([0, 4]), out := np.zeros(3, np.float32))
    assert (out.tolist(), line.direction.x) == ([0, 5, 10], 0)


@qd.dataclass
class Hit:
    distance: qd.f32 = np.inf
    normal: vec2 = vec2(0, 1)
    tint: vec2 = 0.5
    index: qd.i32 = -1


@qd.dataclass
class Path:
    first: Hit
    last: Hit = Hit(2, index=7)


@qd.dataclass
class NearHit(Hit):
    distance: qd.f32 = 3
    side: qd.i32


MISS = {"distance": np.inf, "normal": [0, 1], "tint": [0.5, 0.5], "index": -1}


def test_omitted_members_get_their_defaults():
    def make(n):
        changed = Hit()
        changed.normal.x = n  # This must not reach the default.
        return changed, Hit(index=n), Path(), NearHit()

    @qd.kernel
    def in_kernel(n: int) -> tuple[Hit, Hit, Path, NearHit]:
        return make_in_kernel(n)

    make_in_kernel = qd.func(make)
    for made in make(5), in_kernel(5):
        assert [value.to_dict() for value in made] == [
            MISS | {"normal": [5, 1]},
            MISS | {"index": 5},
            {"first": MISS, "last": MISS | {"distance": 2, "index": 7}},
            MISS | {"distance": 3, "side": 0},
        ]


@host
def test_defaults_belong_to_the_constructor_and_not_to_storage():
    assert (Hit.index, Hit.methods) == (-1, {})
    for hits in qd.field(Hit, 2), qd.ndarray(Hit, 2):
        hits[1] = Hit()
        assert (hits[0].index, hits[1].to_dict()) == (0, MISS)


@host
def test_a_default_follows_the_default_types():
    @qd.dataclass
    class Step:
        dt: float = 0.1
        count: int = 2**40

    @qd.kernel
    def make() -> Step:
        return Step()

    qd.init(arch=qd.cpu, default_fp=qd.f64, default_ip=qd.i64)
    assert make().to_dict() == {"dt": 0.1, "count": 2**40}


@host
def test_constructing_in_python():
    assert Ray().to_dict() == {"line": {"direction": [0, 0], "length": 0}, "hits": 0}
    assert Ray(3, hits=2.9).to_dict() == {"line": {"direction": [3, 3], "length": 0}, "hits": 2}
    assert Line.filled_with_scalar(2).to_dict() == {"direction": [2, 2], "length": 2}
    assert Beam(Line(1, 2), width=3).end().to_list() == [2, 2] and list(Beam.members) == ["line", "hits", "width"]
    loose = qd.Struct(direction=[1.0, 2.0], length=3)
    assert (loose.keys, len(loose), loose["length"]) == (["direction", "length"], 2, 3)
    assert loose.to_dict(include_ndim=True)["__matrix_ndim"] == {"direction": 1}
    assert qd.Struct(loose.to_dict(include_methods=True)).keys == loose.keys
    candidates = loose, Line.cast(loose), qd.Struct(direction=[1.0, 2.0], length=3.0), Ray(), 3
    assert [isinstance(value, Line) for value in candidates] == [False, True, True, False, False]


@host
def test_misuse_is_refused_with_its_cause():
    class Defaulted:
        a: vec2 = (1, 2, 3)

    class Clashing:
        a: int

        def a(self): ...

    @qd.kernel
    def length(line: Line) -> float:
        return line.length

    lines = Line.field(shape=2)
    for attempt, error, cause in [
        (lambda: qd.Struct(1), qd.QuadrantsSyntaxError, "keywords"),
        (lambda: qd.types.struct(a=qd.types.ndarray()), ValueError, "dataclasses.dataclass"),
        (lambda: qd.dataclass(Defaulted), qd.QuadrantsTypeError, r"`Defaulted.a` .*vector\(2, f32\).*vector of 3"),
        (lambda: qd.dataclass(Clashing), qd.QuadrantsSyntaxError, "default of `Clashing.a` must be a value of i32"),
        (lambda: Line(1, 2, 3), qd.QuadrantsSyntaxError, "It got 3 by position"),
        (lambda: Line(1, direction=2), qd.QuadrantsSyntaxError, "It got `direction` twice"),
        (lambda: Line(size=1), qd.QuadrantsSyntaxError, "at most once"),
        (lambda: Line([1, 2, 3]), qd.QuadrantsTypeError, "vector of 3"),
        (lambda: Line.cast(Ray()), qd.QuadrantsSyntaxError, "direction, length"),
        (lambda: Line().size, AttributeError, "no member `size`"),
        (lambda: length(Ray()), qd.QuadrantsRuntimeTypeError, "`line` .*direction, length, but got a struct of line"),
        (lambda: lines.copy_from(Ray.field(shape=2)), AssertionError, "same members"),
        (lambda: lines.from_numpy({"direction": np.ones((2, 2))}), KeyError, "length"),
    ]:
        with pytest.raises(error, match=cause):
            attempt()
    assert not lines.direction.to_numpy().any()


@host
@pytest.mark.parametrize("make", [qd.field, qd.ndarray])
def test_from_numpy_refuses_a_list_of_structs_under_a_public_name(make):
    lines = make(Line, 2)
    with pytest.raises(qd.QuadrantsRuntimeTypeError) as caught:
        lines.from_numpy([Line(length=1), Line(length=2)])
    (shown,) = traceback.format_exception_only(caught.value)
    assert shown.startswith("quadrants.QuadrantsRuntimeTypeError: <")
    assert "the member `direction`, which a list lacks. Pass a dict with an array for each member" in shown
    assert isinstance(caught.value, KeyError) and isinstance(caught.value, ValueError)
    assert not lines.length.to_numpy().any()
