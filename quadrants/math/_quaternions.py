"""Quaternions for rotations. A quaternion is a vector (x, y, z, w), whose last entry is the real part."""

from typing import Any

from quadrants._errors import QuadrantsTypeError
from quadrants._lang.functions import atan2, cos, select, sin, sqrt
from quadrants._lang.matrix import Matrix, Vector
from quadrants._lang.values import describe
from quadrants.math._elementwise import real
from quadrants.math._geometry import entries

# Between unit quaternions that are closer than this, linear interpolation is as accurate as spherical, even in f64.
_SHORT_CHORD = 1e-8


def _vector(value: Any, count: int, function: str) -> Any:
    return Vector([real(entry) for entry in entries(value, count, function)])


def _parts(q: Any, function: str) -> tuple[Any, Any]:
    """Returns the imaginary part of a quaternion as a vector, and its real part."""
    *imaginary, w = _vector(q, 4, function)
    return Vector(imaginary), w


def quat_from_axis_angle(axis: Any, angle: Any) -> Any:
    """Returns the quaternion (x, y, z, w) that rotates by `angle` radians about `axis`, by the right-hand rule.

    The axis may have any length but 0.
    """
    return Vector([*(_vector(axis, 3, "quat_from_axis_angle").normalized() * sin(angle / 2)), cos(angle / 2)])


def quat_conj(q: Any) -> Any:
    """Returns the conjugate of a quaternion, which for a unit quaternion is the inverse rotation."""
    u, w = _parts(q, "quat_conj")
    return Vector([*-u, w])


def quat_mul(q1: Any, q2: Any) -> Any:
    """Returns the Hamilton product of two quaternions, which rotates by `q2` and then by `q1`."""
    (u, a), (v, b) = _parts(q1, "quat_mul"), _parts(q2, "quat_mul")
    return Vector([*(a * v + b * u + u.cross(v)), a * b - u.dot(v)])


def quat_rotate(q: Any, v: Any) -> Any:
    """Returns the vector `v`, rotated by the unit quaternion `q`."""
    (u, w), v = _parts(q, "quat_rotate"), _vector(v, 3, "quat_rotate")
    across = 2 * u.cross(v)
    return v + w * across + u.cross(across)


def quat_slerp(q1: Any, q2: Any, t: Any) -> Any:
    """Interpolates between two unit quaternions along the shorter arc, from `q1` at `t` = 0 to `q2` at `t` = 1."""
    start, end = _vector(q1, 4, "quat_slerp"), _vector(q2, 4, "quat_slerp")
    end = select(start.dot(end) < 0, -end, end)
    chord_squared = (end - start).norm_sqr()
    is_short = chord_squared < _SHORT_CHORD**2
    # The arc cosine of the dot product would lose half the digits of a small angle.
    angle = 2 * atan2(sqrt(select(is_short, 1, chord_squared)), (end + start).norm())
    return sum(select(is_short, share, sin(share * angle) / sin(angle)) * q for share, q in ((1 - t, start), (t, end)))


def quat_to_matrix(q: Any) -> Any:
    """Returns the 3x3 matrix for which `matrix @ v` is `quat_rotate(q, v)`."""
    (x, y, z), w = _parts(q, "quat_to_matrix")
    return Matrix(
        [
            [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
            [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
            [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
        ]
    )


def quat_from_matrix(m: Any) -> Any:
    """Returns the unit quaternion of a 3x3 rotation matrix. Its real part is never negative."""
    if not isinstance(m, Matrix) or (m.n, m.m) != (3, 3):
        raise QuadrantsTypeError(f"`quat_from_matrix` needs a 3x3 matrix, not {describe(m)}.")
    (a, b, c), (d, e, f), (g, h, i) = ([real(entry) for entry in row] for row in m._rows())
    # Row k is the quaternion times four times its entry k. The row with the largest diagonal entry cancels least.
    rows = [
        Vector([1 + a - e - i, b + d, c + g, h - f]),
        Vector([b + d, 1 - a + e - i, f + h, c - g]),
        Vector([c + g, f + h, 1 - a - e + i, d - b]),
        Vector([h - f, c - g, d - b, 1 + a + e + i]),
    ]
    best, largest = rows[0], rows[0][0]
    for k, row in enumerate(rows[1:], 1):
        best, largest = select(row[k] > largest, row, best), select(row[k] > largest, row[k], largest)
    return select(best[3] < 0, -best, best).normalized()
