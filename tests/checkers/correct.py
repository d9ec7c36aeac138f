"""A correct program in many styles. It runs, and neither checker reports anything. `assert_type` pins what they see."""

import array
import dataclasses
from typing import Annotated, Any, Final, Literal

import numpy as np
from typing_extensions import assert_type

import quadrants as qd
import quadrants.math as qm
from quadrants.math import ivec2, mat2, mat3, vec2, vec3, vec4
from quadrants.types import NDArray

qd.init(qd.cpu, default_fp=qd.f32, debug=False, opt_level=1)
assert_type(qd.cfg.fast_math, bool)

vec5 = qd.Vector[qd.f32, Literal[5]]
Anything = qd.types.NDArray

# ------------------------------------------------------------ storage

n = 4
mass = qd.field(qd.f32, (n, n), needs_grad=True)
owner = qd.field(int, shape=[n, n])
x = qd.Vector.field(2, float, n)
deformation = qd.Matrix.field(2, 2, dtype=qd.f32, shape=n, layout=qd.Layout.SOA)
colour = vec3.field(shape=n)
alike = qd.field(mass.dtype, mass.shape)
assert_type(mass, qd.ScalarField[float])
assert_type(mass.grad[0, 0], float)
assert_type(owner[0, 0], int)
assert_type(x[0], vec2)
assert_type(x[0].norm(), float)
assert_type(deformation[0], mat2)
assert_type(qd.field(vec5, n)[0], vec5)
assert_type(qd.ndarray(ivec2, n)[0], ivec2)
assert_type(qd.ndarray(qd.u8, n)[1:], qd.BufferView[int])
assert_type(qd.tensor(qd.f64, n)[0], float)
assert_type(qd.wrap(x)[0], vec2)
assert_type(x.get_scalar_field(0)[0], float)
assert qd.field(np.float32, ())[None] == 0 and alike.dtype == qd.f32
x[0], x[1], x[2], x[3] = [0.3, 0.4], vec2(0.5), np.array([0.4, 0.3]), qd.Matrix([0.5, 0.4])
mass[np.int64(1), 1] = np.float32(2)
colour[0].rgb = 1, 2, 3


# ------------------------------------------------------------ vectors and matrices


@qd.kernel
def algebra(u: vec3, w: vec2, cell: ivec2, m: mat3) -> vec4:
    assert_type(u.cross(u), vec3)
    assert_type(w.cross(w), float)
    assert_type(qm.cross(u, u), vec3)
    assert_type(m.inverse().transpose() @ m @ u, vec3)
    assert_type(u.outer_product(w), qd.Matrix[float, Literal[3], Literal[2]])
    assert_type(2 * cell + 1, ivec2)
    assert_type(0.5 * cell - w, vec2)
    assert_type(cell / 2, vec2)
    assert_type(cell.dot(cell), int)
    assert_type(w != 0, qd.Vector[bool, Literal[2]])
    assert_type(w >= cell, qd.Vector[bool, Literal[2]])
    assert_type(u.zyx, vec3)
    assert_type(cell.x, int)
    assert_type(m[0, 1], float)
    assert_type(qd.floor(w, qd.i32), ivec2)
    assert_type(qd.cast(cell, float), vec2)
    assert_type(qd.sqrt(cell), vec2)
    assert_type(qd.max(0, u), vec3)
    assert_type(qd.min(1, cell.y), int)
    assert_type(qd.select(w < 0, 0.0, w), vec2)
    assert_type(qm.clamp(qm.mix(u, 1, 0.5), 0, 1), vec3)
    assert_type(qd.svd(m)[1], mat3)
    assert_type(qd.random(), float)
    total = vec4(0)
    total += vec4(abs(u) ** 2 + m[0, :] + [1, 2, 3], 1.0)
    total.xy *= mat2([1, 0], [0, 1]) @ qd.Vector([1, 0.5])
    return total


assert_type(algebra(vec3(1), qd.Vector([1, 2]), ivec2(1, 2), qm.eye(3)), vec4)


@qd.func
def weights_around(position):
    base = (position * n - 0.5).cast(int)
    return base, position * n - base


@qd.kernel
def scatter(dt: qd.f32) -> None:
    for p in x:
        assert_type(x[p], vec2)
        base, offset = weights_around(x[p])
        deformation[p] = (qd.Matrix.identity(float, 2) + dt * deformation[p]) @ qd.Matrix([[1, 0], [0, 1]])
        for i, j in qd.static(qd.ndrange(2, 2)):
            assert_type(i, int)
            mass[base + qd.Vector([i, j])] += offset.x
    for node in qd.grouped(mass):
        owner[node] = node[0] + qd.atomic_max(owner[node], 1)


# ------------------------------------------------------------ structs


@qd.dataclass
class Ray:
    origin: vec3
    direction: vec3
    bounces: qd.i32 = 0
    tint: vec3 = vec3(1)

    @qd.func
    def at(self, t: float) -> vec3:
        return self.origin + t * self.direction


rays = qd.field(Ray, n)
rays[0] = Ray(vec3(0), direction=vec3(0, 0, 1), bounces=2)
rays[1] = Ray(vec3(0), vec3(0, 0, 1))
assert_type(rays[0].origin, vec3)
assert_type(qd.ndarray(Ray, n)[0].bounces, int)


@qd.func
def count_bounces(stack: NDArray[Ray], top: int) -> int:
    assert_type(qd.local_array(vec3, (2, 3))[top, 0], vec3)
    assert_type(qd.local_array(Ray, 8)[top].bounces, int)
    return count_bounces(qd.local_array(Ray, len(qd.local_array(int, 8))), 0) if qd.static(False) else stack[0].bounces


pairs = qd.types.struct(low=int, high=int).field(shape=n)
assert pairs[0].low == pairs.high[0] == rays.to_numpy()["bounces"][1]


@qd.kernel
def advance(ray: Ray, t: float) -> tuple[Ray, float]:
    assert_type(ray.at(t), vec3)
    return Ray(ray.at(t), ray.direction, ray.bounces + 1), t


assert_type(advance(rays[0], 1), tuple[Ray, float])


# ------------------------------------------------------------ arguments


@qd.kernel
def arrays(a: NDArray[qd.f32, Literal[2]], b: Anything, c: qd.Tensor[float], d: qd.Tensor | None = None) -> qd.f32:
    for i, j in a:
        assert_type(i, int)
        assert_type(a[i, j], float)
        c[0] += a[i, j] * b[0] * a.shape[1]
    return c[0]


@qd.kernel
def backward(
    a: NDArray[vec2], clamped: Annotated[NDArray, qd.types.ndarray(boundary="clamp")], part: qd.BufferView[int]
):
    for i in a:
        a.grad[i] += a[i].normalized() * clamped[i + 1] * part[0]


grid = np.ones((2, 2), np.float32)
assert_type(arrays(grid, array.array("f", [1]), np.zeros(1, np.float32)), float)
arrays(qd.ndarray(qd.f32, (2, 2)), qd.tensor(int, 1), qd.field(float, 1), d=None)
arrays(qd.convert_layout(grid, qd.layouts.StridedLayout(0)), qd.wrap(np.ones(1)).storage.data, qd.ndarray(float, 1))
backward.lower(qd.Vector.ndarray(2, float, 2, needs_grad=True), np.ones(1), qd.ndarray(int, 2)[1:])


@dataclasses.dataclass(frozen=True)
class State:
    values: qd.Tensor[float]
    steps: Final[int]


@qd.func
def halve(cell: qd.Template[float]) -> None:
    cell *= 0.5


@qd.kernel(fastcache=True)
def relax(state: State, points: qd.Template[qd.Field[vec2]], anything: qd.Template) -> int:
    values, steps = qd.static(state.values, state.steps)
    assert_type(steps, int)
    assert_type(points[0], vec2)
    assert_type(anything, Any)
    for i in values:
        for _ in qd.static(range(steps)):
            halve(values[i])
    return 0


assert_type(relax(State(qd.tensor(float, n), 2), x, anything="label"), int)
with qd.create_stream() as stream:
    assert_type(scatter(0.1, qd_stream=stream), None)


@qd.kernel(graph=True, checkpoints=True)
def resumable(flag: NDArray[qd.i32]):
    with qd.checkpoint(0, yield_on=flag):
        for _ in range(1):
            flag[()] = 0


assert_type(resumable(qd.ndarray(qd.i32, ())), qd.GraphStatus)


# ------------------------------------------------------------ classes


@qd.data_oriented
class Body:
    def __init__(self, dimensions: int) -> None:
        self.x = qd.Vector.field(dimensions, float, n)

    @qd.kernel
    def energy(self, scale: float, extra: qd.Template) -> float:
        return scale * self.x[0].norm_sqr()

    @staticmethod
    @qd.kernel
    def twice(value: int) -> int:
        return 2 * value


@qd.data_oriented(template_primitives=False)
class Spring(Body):
    @qd.kernel
    def energy(self, scale: float, extra: qd.Template) -> float:
        return scale * self.x[0].cross(self.x[1]).norm()


assert_type(Spring(3).energy(1, None), float)
assert_type(Body.twice(1), int)
assert Body(2).energy.lower(1, extra=0, arch=qd.cuda).modules


pixels, points = qd.Vector.field(3, qd.f32, (8, 4)), qd.Vector.field(2, qd.f32, 3)
with qd.GUI("title", pixels.shape, show_gui=False) as gui:
    assert_type(gui, qd.GUI)
    gui.set_image(pixels)
    gui.circles(points, np.ones(3), qd.rgb_to_hex([np.ones(3), 0.5, 0]))
    gui.circles(points, palette=[0xFF0000], palette_indices=qd.field(qd.i32, 3))
    gui.line(points[0], [0.5, 1], color=qd.rgb_to_hex(pixels[0, 0]))
    gui.circle(np.zeros(2), radius=gui.slider("radius", 1, 9).value)
    if gui.get_event(gui.PRESS, (qd.GUI.RELEASE, "a")):
        assert_type(gui.event.key, str)
    for event in gui.get_events():
        assert_type(event.pos, tuple[float, float])
assert_type(qd.rgb_to_hex((1, 0.5, 0)), int)
assert_type(qd.hex_to_rgb(0xFF8800), tuple[float, float, float])
