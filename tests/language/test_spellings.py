"""The annotations that type checkers accept mean what the call forms mean."""

import dataclasses
from typing import Annotated, Any, Literal

import numpy as np
import pytest

import quadrants as qd
from quadrants.types import NDArray

vec3 = qd.Vector[qd.f32, Literal[3]]


@pytest.fixture(autouse=True)
def interpreter():
    qd.init(qd.python)
    yield
    qd.reset()


def test_brackets_give_the_types_of_the_call_forms():
    assert NDArray[qd.f32] == qd.types.ndarray(qd.f32)
    assert NDArray[qd.f32, Literal[2]] == NDArray[qd.f32, 2] == qd.types.ndarray(qd.f32, 2)
    assert NDArray[Any, Literal[0]] == qd.types.ndarray(ndim=0)
    assert NDArray[vec3, Any] == qd.types.ndarray(qd.types.vector(3, qd.f32))
    assert NDArray[Annotated[float, qd.f64]] == qd.types.ndarray(qd.f64)
    assert qd.Vector[qd.i8] == qd.types.vector(dtype=qd.i8)
    assert qd.Vector[Any, Literal[4]] == qd.types.vector(4)
    assert qd.Matrix[qd.f64, Literal[2], Literal[3]] == qd.types.matrix(2, 3, qd.f64)
    assert qd.Matrix[qd.f64] == qd.types.matrix(dtype=qd.f64)
    assert qd.BufferView[Any] == qd.types.BufferViewType()


@pytest.mark.parametrize("item", [(3, qd.f32), (Literal[3],), (qd.f32, Literal[3], Literal[3]), (qd.f32, qd.f32)])
def test_brackets_in_the_wrong_order_show_the_right_one(item):
    with pytest.raises(qd.QuadrantsTypeError, match=r"as in qd.Vector\[qd.f32, Literal\[3\]\]"):
        qd.Vector[item]


def test_a_size_is_one_number():
    with pytest.raises(qd.QuadrantsTypeError, match="A size is one number"):
        NDArray[qd.f32, Literal[1, 2]]


def test_the_brackets_are_enforced():
    @qd.kernel
    def first(a: NDArray[vec3, Literal[1]], shift: vec3) -> vec3:
        moved: qd.Vector[qd.i32, Literal[3]] = a[0] + shift
        return moved

    assert first(np.full((2, 3), 1.5, np.float32), vec3(1, 2, 3)).to_list() == [2, 3, 4]
    with pytest.raises(qd.QuadrantsRuntimeTypeError, match="must have 1 dimensions"):
        first(np.ones((2, 2, 3), np.float32), vec3(0))


def test_annotated_gives_the_compiler_its_own_type():
    byte = Annotated[int, qd.u8]

    @qd.dataclass
    class Pair:
        low: byte
        length: Annotated[float, "metres"]

    @dataclasses.dataclass
    class Bundle:
        a: Annotated[NDArray[qd.i32], qd.types.ndarray(qd.i32, boundary="clamp")]

    @qd.kernel
    def read(
        bundle: Bundle, n: "Annotated[int, qd.template()]", unused: Annotated[Any, NDArray] | None
    ) -> tuple[byte, float]:
        qd.static_assert(n == 9)
        wrapped: byte = bundle.a[n]
        return bundle.a[n] + 256, Pair(bundle.a[n], 0.5).low + Pair(0, 0.5).length + wrapped

    assert read(Bundle(np.array([1, 300], np.int32)), 9, None) == (44, 88.5)


def test_templates_and_tensors_take_the_type_of_their_value():
    @qd.func
    def double(cell: qd.Template[float]):
        cell *= 2

    @qd.kernel
    def run(x: qd.Template[qd.Field[float]], y: qd.Tensor[float], factor: qd.Template[int] | None):
        double(x[None])
        if qd.static(factor is not None):
            y[0] = factor * x[None]

    x, y = qd.field(float, ()), np.zeros(1, np.float32)
    x[None] = 1
    run(x, y, None)
    run(x, y, 3)
    assert (x[None], y[0]) == (4, 12)
