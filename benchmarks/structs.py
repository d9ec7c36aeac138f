"""Times the same loops over a field of structs, an ndarray of structs and NumPy record arrays, on the CPU.

Usage: python benchmarks/structs.py
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import quadrants as qd

ROUNDS = 40
MEMBERS = [("kind", "i1"), ("x", "f4", 3), ("v", "f4", 3), ("mass", "f4"), ("next", "i4")]
Particle = qd.types.struct(kind=qd.i8, x=qd.math.vec3, v=qd.math.vec3, mass=qd.f32, next=qd.i32)


def move(p: Any) -> None:
    for i in p:
        p[i].v.y -= 0.01 / p[i].mass
        p[i].x += 0.01 * p[i].v


def chase(p: Any) -> None:
    for i in p:
        total, k = 0.0, i
        for _ in range(8):
            total += p[k].x.dot(p[k].v)
            k = p[k].next
        p[i].mass = total


def arrays(n: int) -> dict[str, Any]:
    rng, packed = np.random.default_rng(0), np.zeros(n, MEMBERS)
    packed["x"], packed["v"], packed["mass"], packed["next"] = *rng.random((2, n, 3)), 1, rng.permutation(n)
    field, ndarray = Particle.field(n), Particle.ndarray(n)
    field.from_numpy(packed)
    ndarray.from_numpy(packed)
    return {"field": field, "ndarray": ndarray, "aligned": packed.astype(np.dtype(MEMBERS, True)), "packed": packed}


def compare(function: Callable[[Any], None], n: int, repeats: int) -> dict[str, float]:
    """The least time of a launch on each kind of array. They take turns, so that all meet the same noise."""
    given, launches = arrays(n), {}
    for name, array in given.items():
        function.__annotations__["p"] = qd.template() if name == "field" else qd.types.ndarray()
        launches[name] = partial(qd.kernel(function), array)
    best = dict.fromkeys(launches, float("inf"))
    for _ in range(ROUNDS):
        for name, launch in launches.items():
            start = time.perf_counter()
            for _ in range(repeats):
                launch()
            best[name] = min(best[name], (time.perf_counter() - start) / repeats)
    expected = given.pop("field").to_numpy()
    for array in map(np.asarray, given.values()):
        for member, values in expected.items():
            np.testing.assert_allclose(array[member], values, rtol=1e-3, atol=1e-3)
    return best


def main() -> None:
    qd.init(arch=qd.cpu, cpu_max_num_threads=1)
    for function, n, repeats in ((move, 1, 200), (move, 10_000, 5), (move, 2_000_000, 1), (chase, 10_000, 2)):
        best = compare(function, n, repeats)
        cells = (f"{name} {time * 1e6:8.2f} µs ({time / best['field']:.2f})" for name, time in best.items())
        print(f"{function.__name__:5} {n:9,}:", *cells, sep="  ")


if __name__ == "__main__":
    main()
