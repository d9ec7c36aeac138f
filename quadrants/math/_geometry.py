"""Geometric functions of vectors, and the matrices of rotations, translations and scalings."""

from collections.abc import Sequence
from typing import Any

from quadrants._errors import QuadrantsTypeError
from quadrants._lang import functions
from quadrants._lang.functions import cos, select, sin, sqrt
from quadrants._lang.matrix import Matrix, to_matrix
from quadrants._lang.values import NUMBERS, Scalar, describe
from quadrants.math._types import mat2, mat4, vec2


def _operand(value: Any, function: str) -> Matrix:
    if isinstance(value, (Scalar, *NUMBERS)):
        raise QuadrantsTypeError(f"`{function}` needs a vector or a matrix, not {describe(value)}.")
    return to_matrix(value)


def entries(value: Any, count: int, function: str) -> list[Any]:
    """Returns the entries of a vector that must have `count` of them. `function` names the caller in errors."""
    vector = _operand(value, function)
    if (vector.n, vector.m) != (count, 1):
        raise QuadrantsTypeError(f"`{function}` needs a vector of {count}, not {describe(vector)}.")
    return vector._entries


def dot(x: Any, y: Any) -> Any:
    """Returns the dot product of two vectors."""
    return _operand(x, "dot").dot(_operand(y, "dot"))


def cross(x: Any, y: Any) -> Any:
    """Returns the cross product: a vector for two 3-D vectors, and a scalar for two 2-D vectors."""
    return _operand(x, "cross").cross(_operand(y, "cross"))


def length(x: Any) -> Any:
    """Returns the Euclidean length of a vector."""
    return _operand(x, "length").norm()


def distance(x: Any, y: Any) -> Any:
    """Returns the Euclidean distance between two points."""
    return _operand(x - y, "distance").norm()


def normalize(v: Any) -> Any:
    """Returns the vector of length 1 that has the direction of `v`."""
    return _operand(v, "normalize").normalized()


def reflect(x: Any, n: Any) -> Any:
    """Returns the direction `x` after reflection at a surface whose unit normal is `n`."""
    return x - 2.0 * dot(x, n) * n


def refract(x: Any, n: Any, eta: Any) -> Any:
    """Returns the unit direction `x` after refraction at a surface whose unit normal is `n`.

    `eta` is the ratio of the refractive indices. Total internal reflection gives the zero vector.
    """
    along = dot(x, n)
    square = 1.0 - eta * eta * (1.0 - along * along)
    return select(square >= 0, eta * x - (eta * along + sqrt(functions.max(square, 0))) * n, 0)


def determinant(m: Any) -> Any:
    """Returns the determinant of a square matrix, as `m.determinant()` does."""
    return _operand(m, "determinant").determinant()


def inverse(mat: Any) -> Any:
    """Returns the inverse of a square matrix, as `mat.inverse()` does."""
    return _operand(mat, "inverse").inverse()


def eye(n: int) -> Any:
    """Returns the `n` by `n` identity matrix, of the default float type."""
    return Matrix.identity(float, n)


def vdir(ang: Any) -> Any:
    """Returns the unit `vec2` at an angle of `ang` radians from the x axis."""
    return vec2(cos(ang), sin(ang))


def rotation2d(ang: Any) -> Any:
    """Returns the `mat2` for which `matrix @ v` rotates `v` anticlockwise by `ang` radians."""
    c, s = cos(ang), sin(ang)
    return mat2([c, -s], [s, c])


def _affine(rows: Sequence[Sequence[Any]], shift: Sequence[Any] = (0, 0, 0)) -> Matrix:
    """Returns the homogeneous `mat4` that applies the 3x3 matrix `rows`, and then adds `shift`."""
    return mat4(*zip(rows, shift), [0, 0, 0, 1])


def translate(dx: Any, dy: Any, dz: Any) -> Any:
    """Returns the `mat4` for which `matrix @ v` moves the point `v` = (x, y, z, 1) by (dx, dy, dz)."""
    return _affine([[1, 0, 0], [0, 1, 0], [0, 0, 1]], (dx, dy, dz))


def scale(sx: Any, sy: Any, sz: Any) -> Any:
    """Returns the `mat4` that scales the three axes by `sx`, `sy` and `sz`."""
    return _affine([[sx, 0, 0], [0, sy, 0], [0, 0, sz]])


def rot_by_axis(axis: Any, ang: Any) -> Any:
    """Returns the `mat4` for which `v @ matrix` rotates `v` by `ang` radians about `axis`, by the right-hand rule."""
    entries(axis, 3, "rot_by_axis")
    x, y, z = unit = normalize(axis)._entries
    c, s = cos(ang), sin(ang)
    across = [[c, s * z, -s * y], [-s * z, c, s * x], [s * y, -s * x, c]]
    return _affine([[(1 - c) * a * b + rest for b, rest in zip(unit, row)] for a, row in zip(unit, across)])


def rot_yaw_pitch_roll(yaw: Any, pitch: Any, roll: Any) -> Any:
    """Returns the `mat4` for which `v @ matrix` rotates `v` by three angles in turn.

    It rotates by `roll` about z, then by `pitch` about x, and then by `yaw` about y.
    """
    (cy, sy), (cp, sp), (cr, sr) = ((cos(angle), sin(angle)) for angle in (yaw, pitch, roll))
    return _affine(
        [
            [cr * cy + sr * sp * sy, sr * cp, sr * sp * cy - cr * sy],
            [cr * sp * sy - sr * cy, cr * cp, cr * sp * cy + sr * sy],
            [cp * sy, -sp, cp * cy],
        ]
    )


def rotation3d(ang_x: Any, ang_y: Any, ang_z: Any) -> Any:
    """Returns `rot_yaw_pitch_roll(ang_z, ang_x, ang_y)`.

    Despite their names, `ang_y` therefore rotates about z, and `ang_z` about y.
    """
    return rot_yaw_pitch_roll(ang_z, ang_x, ang_y)
