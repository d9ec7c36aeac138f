"""Both checkers report each line that ends in `# wrong`, and no other. Nothing here runs."""

from typing import Literal

import numpy as np

import quadrants as qd
from quadrants.math import ivec2, mat2, vec2, vec3
from quadrants.types import NDArray

x, mass = qd.Vector.field(3, qd.f32, 8), qd.field(qd.f32, 8)
a = np.zeros(8, np.float32)


@qd.dataclass
class Ray:
    origin: vec3
    t: qd.f32


rays = qd.field(Ray, 8)


@qd.func
def pull(p: vec3, strength: float) -> vec3:
    return strength * p


@qd.kernel
def scale(values: NDArray[qd.f32], factor: qd.f32, unused: qd.Template = None) -> qd.f32:
    return factor * values[0]


@qd.data_oriented
class Body:
    @qd.kernel
    def step(self, dt: float, unused: qd.Template = None) -> None: ...


def names() -> None:
    qd.atomic_ad(mass[0], 1)  # wrong
    qd.math.normalise(x[0])  # wrong
    qd.simt.block.synchronise()  # wrong
    print(qd.f128)  # wrong
    print(qd.cfg.debgu)  # wrong
    x[0].nrom()  # wrong
    x.to_nunpy()  # wrong
    x.grad[0].nrom()  # wrong
    print(rays[0].orign)  # wrong
    scale.gradient(a, 1)  # wrong
    Body().stpe(1)  # wrong


def keywords() -> None:
    qd.init(arhc=qd.cpu)  # wrong
    qd.init(debug="yes")  # wrong
    qd.init(default_ip=qd.f64)  # wrong
    qd.field(qd.f32, shap=8)  # wrong
    qd.Vector.field(3, qd.f32, 8, need_grad=True)  # wrong
    qd.kernel(grpah=True)  # wrong
    qd.loop_config(blockdim=64)  # wrong
    Ray(orign=1)  # wrong
    Ray(vec3(0), 1, tt=2)  # wrong


def arguments() -> None:
    scale(a)  # wrong
    scale(a, 1, None, 2)  # wrong
    scale(a, facter=1)  # wrong
    scale(a, "1")  # wrong
    scale(1, 1)  # wrong
    scale([1.0], 1)  # wrong
    scale(mass, 1)  # wrong
    scale(qd.ndarray(vec3, 8), 1)  # wrong
    scale.grad(a)  # wrong
    Body().step()  # wrong
    qd.ad.no_grad(scale)(a)  # wrong
    Ray(origin=1, t=1)  # wrong
    qd.field(qd.f32, 8, 8)  # wrong
    qd.field(qd.f32, 8.5)  # wrong
    qd.field("f32", 8)  # wrong
    qd.ndarray(qd.f32)  # wrong


def results() -> None:
    scale(a, 1).norm()  # wrong
    print(Body().step(1) + 1)  # wrong
    pull(x[0], 1).nrom()  # wrong
    qd.math.normalize(x[0]).nrom()  # wrong
    x[0].norm().norm()  # wrong


@qd.kernel
def body(image: NDArray[vec3, Literal[2]], row: NDArray[qd.f32, Literal[1]], w: vec2, m: mat2, cell: ivec2) -> int:
    for p in x:
        x[p].nrom()  # wrong
        mass[p] = x[p]  # wrong
        x[p] = w  # wrong
    for i, j in image:
        image[i, j].nrom()  # wrong
        row[i / 2] = 0  # wrong
    for _r, _c in row:  # wrong
        pass
    for node in qd.grouped(mass):
        node.nrom()  # wrong
    for k in range(w.x):  # wrong
        print(k)
    _u, _s = qd.svd(m)  # wrong
    print(mass[w])  # wrong
    print(x[0] + w)  # wrong
    print(m @ x[0])  # wrong
    print(x[0].dot(w))  # wrong
    print(x[0].cross(w))  # wrong
    print(w << 1)  # wrong
    print(cell.xq)  # wrong
    pull(x[0])  # wrong
    pull(w, 1)  # wrong
    qd.sqrt(1, 2)  # wrong
    qd.atomic_add(mass[0])  # wrong
    qd.cast(w)  # wrong
    return w.norm()  # wrong


gui = qd.GUI(res=512.5)  # wrong
gui.circels(np.zeros((3, 2)))  # wrong
gui.circle((0.5, 0.5), (1, 0, 0))  # wrong
gui.circle(0.5, radius=2)  # wrong
gui.arrow((0, 0), (1, 1), tipscale=1)  # wrong
gui.is_pressed(gui.PRESS)  # wrong
gui.label("x").value = "text"  # wrong
print(gui.event.kye)  # wrong
print(qd.ui)  # wrong
qd.tools.imwrite("a.png", np.zeros((2, 2)))  # wrong
