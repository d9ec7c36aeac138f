"""Single loops in the shapes that are hard for a vectoriser: recurrences, searches, windows and wide structs.

Each function gives what runs the loop, and a field of its result, as in `programs.py`.
"""

import numpy as np

import quadrants as qd

from .programs import field, vec3


def clusters(rng):
    """The nearest of 32 centres, for points whose 16 coordinates lie side by side."""
    points, centres, nearest = field(rng.random((20_000, 16))), field(rng.random((32, 16))), field(np.zeros(20_000))

    @qd.kernel
    def assign():
        for i in nearest:
            least = 1e30
            for centre in range(32):
                distance = 0.0
                for axis in range(16):
                    distance += (points[i, axis] - centres[centre, axis]) ** 2
                least = qd.min(least, distance)
            nearest[i] = least

    return assign, nearest


def cholesky(rng):
    """A batch of small factorisations, with the batch as the first axis."""
    count, n = 512, 18
    roots = rng.random((count, n, n))
    matrices, factors = field(roots @ roots.swapaxes(1, 2) + np.eye(n)), field(np.zeros((count, n, n)))

    @qd.kernel
    def factorise():
        for k in range(count):
            for i in range(n):
                for j in range(i + 1):
                    rest = matrices[k, i, j]
                    for t in range(j):
                        rest -= factors[k, i, t] * factors[k, j, t]
                    factors[k, i, j] = qd.sqrt(rest) if i == j else rest / factors[k, j, j]

    return factorise, factors


def alignments(rng):
    """A batch of tables of edit distances, in which each cell waits for the one before."""
    count, n = 256, 64
    first, second = (field(rng.integers(0, 4, (count, n))) for _ in range(2))
    table = field(np.tile(np.add.outer(range(n + 1), range(n + 1)), (count, 1, 1)))

    @qd.kernel
    def align():
        for k in range(count):
            for i, j in qd.ndrange(n, n):
                replaced = table[k, i, j] + (first[k, i] != second[k, j])
                table[k, i + 1, j + 1] = qd.min(table[k, i, j + 1] + 1, table[k, i + 1, j] + 1, replaced)

    return align, table


def searches(rng):
    """Binary searches in a sorted table."""
    table, keys, places = field(np.sort(rng.random(4096))), field(rng.random(200_000)), field(np.zeros(200_000, int))

    @qd.kernel
    def search():
        for i in keys:
            low, high = 0, 4096
            while low < high:
                middle = (low + high) // 2
                if table[middle] < keys[i]:
                    low = middle + 1
                else:
                    high = middle
            places[i] = low

    return search, places


def ancestors(rng):
    """Each node of a forest follows its parents to the root."""
    parent, depths = field((np.arange(100_000) * rng.random(100_000) - 9).clip(0).astype(int)), field(np.zeros(100_000))

    @qd.kernel
    def climb():
        for i in depths:
            node, depth = i, 0
            while parent[node] != node:
                node, depth = parent[node], depth + 1
            depths[i] = depth

    return climb, depths


def windows(rng):
    """An edge-preserving blur, whose radius is an argument and whose window is clamped to the picture."""
    n = 256
    picture, blurred = (field(rng.random((n, n, 3)), vectors=True) for _ in range(2))

    @qd.kernel
    def blur(radius: qd.i32):
        for i, j in picture:
            total, weights = vec3(0), 0.0
            for a in range(qd.max(0, i - radius), qd.min(n, i + radius + 1)):
                for b in range(qd.max(0, j - radius), qd.min(n, j + radius + 1)):
                    weight = 1 / (1 + (picture[a, b] - picture[i, j]).norm_sqr())
                    total, weights = total + weight * picture[a, b], weights + weight
            blurred[i, j] = total / weights

    return lambda: blur(2), blurred


def bodies(rng):
    """One step for rigid bodies, each of which is a struct of 14 numbers."""
    count = 50_000
    body = qd.types.struct(x=vec3, v=vec3, turn=qd.math.vec4, spin=vec3, is_awake=qd.i32).field(shape=count)
    for member, width in ((body.x, 3), (body.v, 3), (body.turn, 4), (body.spin, 3)):
        member.from_numpy(rng.normal(size=(count, width)).astype(np.float32))
    body.is_awake.from_numpy((rng.random(count) < 0.9).astype(np.int32))

    @qd.kernel
    def step():
        for i in body:
            if body[i].is_awake:
                own = body[i]
                own.x += 0.01 * own.v
                if own.x.z < 0:
                    own.x.z, own.v.z = 0, -0.5 * own.v.z
                change = qd.math.vec4(own.spin * own.turn.w + own.spin.cross(own.turn.xyz), -own.spin.dot(own.turn.xyz))
                own.turn = (own.turn + 0.005 * change).normalized()
                body[i] = own

    return step, body.turn


def rollouts(rng):
    """Each pendulum follows its own controls for 100 steps, with the batch as the first axis."""
    controls, angles = field(rng.normal(size=(1024, 100))), field(np.zeros((1024, 100)))

    @qd.kernel
    def roll():
        for k in range(1024):
            angle, speed = 0.1, 0.0
            for t in range(100):
                speed += 0.02 * (controls[k, t] * qd.cos(angle) - 9.8 * qd.sin(angle))
                angle += 0.02 * speed
                angles[k, t] = angle

    return roll, angles


PROGRAMS = (clusters, cholesky, alignments, searches, ancestors, windows, bodies, rollouts)
