"""Error messages name the real cause in good English, and tracebacks name only public classes."""

import dataclasses
import pickle
import traceback

import numpy as np
import pytest

import quadrants as qd
from quadrants._devices.vulkan.api import VulkanError
from quadrants._errors import NotConstant, with_article

pytestmark = pytest.mark.backends("python")


@pytest.mark.parametrize("use", ["n += {}", "n = {} + 1", "x[i] = {}", "n = -{}", "n = int({})", "assert {}"])
def test_each_use_of_a_shared_bools_old_value_gets_the_same_cause(backend, define, use):
    statement = use.format("qd.atomic_or(flag[None], True)")
    module = define(
        "flag, x = qd.field(qd.u1, ()), qd.field(int, 4)\n"
        f"@qd.kernel\ndef run():\n    for i in x:\n        n = 0\n        {statement}\n"
    )
    with pytest.raises(qd.QuadrantsTypeError, match=r"\^\nAn atomic on a bool that threads share returns no old value"):
        module.run()


Body = qd.types.struct(position=qd.math.vec2)


@pytest.mark.parametrize(
    ("annotation", "value", "cause"),
    [
        (qd.math.vec2, [1, 2, 3], r"Expected vector\(2, f32\), but got a vector of 3"),
        (qd.math.vec2, np.zeros(3), "but got a vector of 3"),
        (qd.math.mat2, [[1, 2]] * 8, "but got an 8x2 matrix"),
        (Body, {"position": (1, 2, 3)}, "but got a vector of 3"),
        (Body, {"place": (1, 2)}, r"a struct of position, but got a dict with the keys \['place'\]"),
    ],
)
def test_a_collection_that_does_not_fit_is_not_blamed_for_its_class(backend, annotation, value, cause):
    @qd.kernel
    def take(a: annotation):
        pass

    with pytest.raises(qd.QuadrantsRuntimeTypeError, match=f"`a` does not fit its annotation.*{cause}"):
        take(value)


@pytest.mark.parametrize(
    ("default", "cause"),
    [(dataclasses.field(default=1), r"cannot be a dataclasses\.field"), ([1, 2, 3], "but got a vector of 3")],
)
def test_a_wrong_default_of_a_member(backend, default, cause):
    with pytest.raises(qd.QuadrantsTypeError, match=rf"`Ball\.position` .*{cause}"):

        @qd.dataclass
        class Ball:
            position: qd.math.vec2 = default


def test_a_numpy_array_is_not_called_an_ndarray(backend):
    @qd.kernel
    def take(a: qd.template()):
        pass

    with pytest.raises(qd.QuadrantsRuntimeTypeError, match="cannot be a NumPy array"):
        take(np.zeros(3))


def test_the_article_follows_the_sound():
    phrases = "an int, an NDArray, an f32, an SNode, an 11x2, an Update, an _Item, a uint8, a u8, a UserDict, a 1x8"
    for phrase in phrases.split(", "):
        assert with_article(phrase.split()[1]) == phrase


def last_line(error):
    return traceback.format_exception_only(error)[-1]


def test_a_traceback_names_a_public_class(backend):
    with pytest.raises(ValueError) as caught:
        qd.algorithms.sort(np.zeros((2, 2), np.int32))
    assert last_line(caught.value).startswith("quadrants.QuadrantsRuntimeError: ")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, ValueError) and isinstance(copy, qd.QuadrantsRuntimeError)
    assert str(copy) == str(caught.value)
    for private, public in [(VulkanError, "QuadrantsRuntimeError"), (NotConstant, "QuadrantsTypeError")]:
        error = private("cause")
        assert last_line(error) == last_line(pickle.loads(pickle.dumps(error))) == f"quadrants.{public}: cause\n"
