"""Sparse fields in pickles and dumps."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

import quadrants as qd

SAMPLE = Path(__file__).with_name("version_2.pickle")


def sample():
    """What the committed pickle holds."""
    cells, members = qd.Struct.field({"mass": qd.f32, "speed": qd.math.vec2}), qd.field(qd.i16, name="members")
    blocks = qd.root.dense(qd.j, 2).pointer(qd.ij, (3, 2))
    blocks.bitmasked(qd.ij, 2).place(cells, offset=(-2, 0))
    blocks.dynamic(qd.k, 10, chunk_size=4).place(members)
    cells[-1, 7].mass, cells[3, 0].speed, cells[0, 0].mass, members[1, 3, 5] = 1.5, [2, 3], 0, -7
    return cells, members


def check(cells, members):
    assert cells.shape == (6, 8) and members.shape == (3, 4, 10) and members.name == "members"
    assert (cells[-1, 7].mass, cells[3, 0].speed.to_list(), members[1, 3, 5]) == (1.5, [2, 3], -7)
    cells.mass.fill(1)
    members.fill(1)
    assert np.argwhere(cells.mass.to_numpy()).tolist() == [[1, 7], [2, 0], [5, 0]]
    assert np.argwhere(members.to_numpy()).tolist() == [[1, 3, k] for k in range(6)]
    members.parent(2).deactivate_all()
    assert not cells.speed.to_numpy().any()


@pytest.mark.backends("python", "vulkan")
def test_the_committed_pickle_loads(backend):
    check(*pickle.loads(SAMPLE.read_bytes()))


@pytest.mark.backends("python")
def test_a_copy_has_nodes_of_its_own(backend):
    originals = sample()
    check(*copy.deepcopy(originals))
    check(*originals)


@pytest.mark.backends("python", "vulkan")
def test_a_dump_holds_the_logical_arrays(backend, tmp_path):
    x, huge = qd.field(qd.i32), qd.field(qd.f32)
    qd.root.pointer(qd.i, 4).dense(qd.i, 2).place(x)
    qd.root.pointer(qd.ijk, 16).pointer(qd.ijk, 16).dense(qd.ijk, 4).place(huge)

    @qd.kernel
    def shift():
        for i in x:
            x[i + 4] = x[i] + qd.i32(huge[i, 0, 0])

    with qd.dump(tmp_path):
        x[1] = 5
        shift()
    dump = qd.dumps.load(tmp_path)
    assert [(each["name"], each["shape"]) for each in dump.tensors] == [("x", [8])] * 2
    before, after = (dump.read(each).tolist() for each in dump.tensors)
    assert before == [0, 5] + [0] * 6 and after == [0, 5, 0, 0] * 2
    assert dump.manifest["dropped_tensors"] == 1 and dump.args[0]["tensor_count"] == 2
