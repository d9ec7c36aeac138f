"""Every public name of upstream's and of Taichi's exists: it works, has no effect, or refuses by name."""

import functools
import pathlib
import pickle
import re

import numpy as np
import pytest

import quadrants as qd
from quadrants._unsupported import FEATURES, UnsupportedName

pytestmark = [pytest.mark.backends("cpu"), pytest.mark.usefixtures("backend")]

GUIDE = pathlib.Path(__file__).parents[2] / "docs/source/user_guide/migrating.md"
UNSUPPORTED = [name for names in FEATURES.values() for name in names.split()]


def upstream_names():
    lists = [pathlib.Path(__file__).with_name(f"{owner}_names.txt").read_text() for owner in ("upstream", "taichi")]
    for word in [word for text in lists for word in text.partition("\n")[2].split()]:
        if word.endswith(":"):
            namespace = word[:-1]
        else:
            yield f"{namespace}.{word}"


def find(name):
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split(".")[1:], qd)


def test_every_name_exists():
    assert [name for name in upstream_names() if find(name) is None] == []


def test_what_is_missing_refuses_by_name_and_is_in_the_guide():
    missing = [name for name in upstream_names() if isinstance(find(name), UnsupportedName)]
    assert {name[3:] for name in missing} == {name for name in UNSUPPORTED if not name.startswith(("SNode.", "field."))}
    for name in missing:
        for use in (lambda thing: thing(1, x=2), lambda thing: thing.member, lambda thing: thing[0]):
            with pytest.raises(qd.QuadrantsUnsupportedError, match=re.escape(name)):
                use(find(name))
        assert not isinstance(3, find(name))
    guide = GUIDE.read_text()
    assert [name for name in UNSUPPORTED if not re.search(rf"\b{name.rpartition('.')[2]}`", guide)] == []


def test_inside_a_kernel_the_refusal_shows_the_line():
    @qd.kernel
    def patches():
        qd.mesh_patch_idx()

    with pytest.raises(qd.QuadrantsUnsupportedError, match=r"(?s)test_names\.py:\d+.*qd\.mesh_patch_idx: Meshes"):
        patches()


def test_the_longer_import_paths():
    from quadrants.lang.simt.block import SharedArray

    from quadrants.lang._fast_caching import FIELD_METADATA_CACHE_VALUE
    from quadrants.lang.exception import QuadrantsIndexError
    from quadrants.lang.simt import block, subgroup
    from quadrants.linalg import SparseSolver

    assert (block, subgroup, SharedArray) == (qd.simt.block, qd.simt.subgroup, qd.simt.block.SharedArray)
    assert QuadrantsIndexError is qd.QuadrantsIndexError and qd.experimental.real_func is qd.real_func
    assert SparseSolver is qd.linalg.SparseSolver and isinstance(FIELD_METADATA_CACHE_VALUE, str)


def test_hints_change_no_result():
    x, y = qd.field(qd.i32, 4), qd.field(qd.i32, 4)
    x.fill(3)

    @qd.pure
    @qd.kernel(fastcache=True, graph=True)
    def hinted():
        qd.block_local(x)
        qd.cache_read_only(x)
        qd.mesh_local(x)
        qd.no_activate(y)
        qd.loop_config(name="sum")
        for i in x:
            qd.stop_grad(x)
            y[i] = x[qd.assume_in_range(i, i, 0, 1)] + i

    hinted()
    qd.deactivate_all_snodes()
    qd.root.deactivate_all()
    assert y.to_numpy().tolist() == [3, 4, 5, 6]


@pytest.mark.backends("cpu", "python", "cuda", "vulkan")
def test_the_clock_advances(backend):
    @qd.kernel
    def ticks(out: qd.types.ndarray()):
        for i in out:
            start = qd.clock_counter()
            while qd.clock_counter() < start + 1000:
                pass
            out[i] = qd.clock_counter() - start

    out = np.zeros(40, np.int64)
    ticks(out)
    assert (out >= 1000).all()


@pytest.mark.options(debug=True, opt_level=3)
def test_the_options_can_be_printed(capsys):
    qd.dump_compile_config()
    assert {"debug=True", "default_fp=f32", "opt_level=3"} <= set(capsys.readouterr().out.splitlines())


def test_an_error_with_several_classes_can_cross_processes():
    with pytest.raises(ValueError) as caught:
        qd.field(qd.f32, 0)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.args) == (qd.QuadrantsRuntimeError, caught.value.args)
