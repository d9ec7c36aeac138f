"""Pickles and deep copies. `version_1.pickle` holds `samples()`, and must load in every release: never rewrite it."""

import copy
import pathlib
import pickle
import pickletools

import numpy as np
import pytest
from numpy.testing import assert_equal

import quadrants as qd

pytestmark = pytest.mark.usefixtures("backend")
host = pytest.mark.backends("cpu")

SAMPLE = pathlib.Path(__file__).with_name("version_1.pickle")


@qd.dataclass
class Ball:
    radius: qd.f32

    @qd.pyfunc
    def diameter(self):
        return 2 * self.radius


def samples():
    vec2 = qd.types.vector(2, qd.f64)
    pair = qd.types.struct(n=qd.u8, v=vec2)
    stored = {
        "ndarray": qd.ndarray(qd.i16, (2, 3)),
        "bools": qd.ndarray(qd.u1, 2),
        "matrices": qd.Matrix.ndarray(2, 1, qd.f16, ()),
        "field": qd.field(qd.u64, (2, 3), order="ji", offset=(-1, 4), name="x"),
        "tensor": qd.tensor(qd.f32, (2, 3), layout=(1, 0)),
        "field tensor": qd.Vector.tensor(2, qd.i32, 3, backend=qd.Backend.FIELD),
        "blocked": qd.tensor(qd.i32, (3, 5), layout=qd.layouts.BlockedLayout((2, 2))),
        "struct field": pair.field(shape=2),
    }
    for storage in stored.values():
        for x in (storage.n, storage.v) if isinstance(storage, qd.StructField) else (storage,):
            x.from_numpy(np.arange(np.size(x)).reshape(np.shape(np.asarray(x))))
    return stored | {"vector": vec2(1, 2), "matrix": qd.Matrix([[1, 2]]), "struct": pair(3, [4, 5]), "type": vec2}


def description(value):
    if isinstance(value, qd.Struct):
        return value.to_dict()
    if not hasattr(value, "to_numpy"):
        return value
    storage = value._unwrap() if isinstance(value, qd.Tensor) else value
    details = [str(getattr(storage, name, None)) for name in ("dtype", "shape", "layout", "name", "_offset")]
    return type(value), type(storage), details, value.to_numpy()


def assert_same(got, expected):
    assert_equal(*({name: description(value) for name, value in side.items()} for side in (got, expected)))


def test_the_first_format_still_loads():
    assert_same(pickle.loads(SAMPLE.read_bytes()), samples())


def test_a_deep_copy_is_equal_and_independent():
    originals = samples()
    copies = copy.deepcopy(originals)
    for value in originals.values():
        if hasattr(value, "fill"):
            value.fill(1)
    assert_same(copies, samples())


@host
def test_a_pickle_names_nothing_private_but_its_one_entry():
    names = {arg for op, arg, _ in pickletools.genops(pickle.dumps(samples(), 3)) if op.name == "GLOBAL"}
    assert names == {"quadrants _unpickle", "quadrants.layouts BlockedLayout"}


@host
def test_sharing_and_methods_survive_but_gradients_do_not():
    x = qd.ndarray(qd.f32, 2, needs_grad=True)
    first, second, balls, ball = pickle.loads(pickle.dumps((x, qd.wrap(x), Ball.field(shape=1), Ball(1.5))))
    first[1] = 7
    balls[0] = ball
    assert (second[1], first.grad, balls[0].diameter()) == (7, None, 3)


@host
def test_a_later_format_is_refused():
    with pytest.raises(pickle.UnpicklingError, match="later release"):
        qd._unpickle(4, "storage", {})


@pytest.mark.backends("python")
def test_only_the_shallow_copy_of_a_field_shares_its_elements(backend):
    made = [qd.field(qd.f32, 1), qd.ndarray(qd.f32, 1), *(qd.tensor(qd.f32, 1, backend=kind) for kind in qd.Backend)]
    for original in made:
        copy.copy(original).fill(1)
        copy.deepcopy(original).fill(2)
    assert [original[0] for original in made] == [1, 0, 0, 0]
