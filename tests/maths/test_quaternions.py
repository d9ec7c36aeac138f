"""Quaternions against rotation matrices from Rodrigues' formula."""

import numpy as np
import pytest

import quadrants as qd
from quadrants import math as qm
from tests.maths.kernels import apply

RNG = np.random.default_rng(0)
AXES = np.concatenate([np.eye(3), np.eye(3), RNG.normal(size=(10, 3))])
ANGLES = np.concatenate([[np.pi] * 3, [0, 1e-9, 1e-4], RNG.uniform(-np.pi, np.pi, 10)])
UNITS = AXES / np.linalg.norm(AXES, axis=1, keepdims=True)
TYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def quaternions(angles):
    return np.concatenate([UNITS * np.sin(angles / 2)[:, None], np.cos(angles / 2)[:, None]], 1)


def rotations(angles):
    crosses, angles = np.cross(np.eye(3), UNITS[:, None]), angles[:, None, None]
    return np.eye(3) + np.sin(angles) * crosses + (1 - np.cos(angles)) * crosses @ crosses


def assert_close(found, wanted, dtype):
    assert found.dtype == dtype
    np.testing.assert_allclose(found, wanted, rtol=0, atol=16 * np.finfo(dtype).eps)


@TYPES
def test_rotations(backend, dtype):
    def everything(axis, angle, other, v):
        q = qm.quat_from_axis_angle(axis, angle)
        both = qm.quat_mul(q, qm.quat_conj(other))
        return q, qm.quat_to_matrix(q), qm.quat_rotate(q, v), qm.quat_to_matrix(both)

    q, R, points = quaternions(ANGLES), rotations(ANGLES), UNITS[::-1]
    found = apply(everything, *(array.astype(dtype) for array in (AXES, ANGLES, q[::-1], points)))
    for result, wanted in zip(found, [q, R, np.einsum("nij,nj->ni", R, points), R @ R[::-1].mT], strict=True):
        assert_close(result, wanted, dtype)


@TYPES
def test_from_matrices(backend, dtype):
    (found,) = apply(qm.quat_from_matrix, rotations(ANGLES).astype(dtype))
    assert_close(found, quaternions(ANGLES), dtype)


@TYPES
@pytest.mark.parametrize("sign", [1, -1])
def test_slerp_takes_the_shorter_arc(backend, dtype, sign):
    turns, t = 0.9 * ANGLES, np.linspace(0, 1, len(ANGLES))
    start = np.full_like(turns, 0.7)
    (found,) = apply(
        qm.quat_slerp, *(x.astype(dtype) for x in (quaternions(start), sign * quaternions(start + turns), t))
    )
    assert_close(found, quaternions(start + t * turns), dtype)


def test_slerp_has_a_derivative_between_equal_rotations():
    qd.init(qd.cpu)
    angles, y = qd.field(qd.f32, 2, needs_grad=True), qd.field(qd.f32, 2, needs_grad=True)

    @qd.kernel
    def quarter_of_the_way():
        for i in angles:
            y[i] = qm.quat_slerp(qm.vec4(0, 0, 0, 1), qm.quat_from_axis_angle(qm.vec3(1, 0, 0), angles[i]), 0.25).x

    angles[1] = 0.5
    y.grad.fill(1)
    quarter_of_the_way.grad()
    np.testing.assert_allclose(angles.grad.to_numpy(), np.cos(angles.to_numpy() / 8) / 8, rtol=1e-5)


def test_outside_kernels():
    quarter = qm.quat_from_axis_angle([0, 0, 2], np.pi / 2)
    np.testing.assert_allclose(qm.quat_rotate(quarter, [1, 0, 0]), [0, 1, 0], atol=1e-6)
    np.testing.assert_allclose(qm.quat_from_matrix(qm.quat_to_matrix(quarter)), quarter, atol=1e-6)
    np.testing.assert_allclose(qm.quat_slerp([0, 0, 0, 1], qm.quat_mul(quarter, quarter), 0.5)[2] ** 2, 0.5, atol=1e-6)


def test_wrong_sizes():
    with pytest.raises(qd.QuadrantsTypeError, match="`quat_mul` needs a vector of 4"):
        qm.quat_mul(qm.vec3(1), qm.vec4(1))
    with pytest.raises(qd.QuadrantsTypeError, match="`quat_from_matrix` needs a 3x3 matrix"):
        qm.quat_from_matrix(qm.mat4(1))
