import dataclasses
import re
import struct
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import quadrants as qd
from tests.dumps.common import column, manifest, scale, shift

on_one_backend = pytest.mark.backends("python")
NOBODY = "0x" + "f" * 16


def task(number):
    return f"0x{number:016x}"


def contents(folder, record):
    """By the documented format, without the reader."""
    dtype = "?" if record["dtype"] == "u1" else f"<{record['dtype'][0]}{int(record['dtype'][1:]) // 8}"
    data = (folder / manifest(folder)["bin_file"]).read_bytes()[record["bin_offset"] :][: record["bin_size"]]
    return np.frombuffer(data, dtype).reshape(record["shape"])


@dataclasses.dataclass
class State:
    position: qd.types.ndarray()
    unused: qd.types.ndarray()
    dt: qd.f32


def test_roles_stages_and_bytes(backend, tmp_path):
    gravity, position = qd.field(qd.f32, ()), qd.Vector.ndarray(2, qd.f32, 3)
    gravity[None] = -8
    position.fill(1)

    @qd.kernel
    def step(count: qd.i32, state: State, heights: qd.types.ndarray()):
        for i in range(count):
            state.position[i].y += gravity[None] * state.dt
            heights[i] = state.position[i].y

    heights, folder = np.zeros(3, np.float32), tmp_path / "made" / "here"
    with qd.dump(folder) as given:
        step(2, State(position, heights, 0.5), heights)
    step(2, State(position, heights, 0.5), heights)

    found = manifest(given)
    (launch,) = found["args"]
    assert (given, found["format_version"], found["finished"]) == (folder, 1, True)
    assert column([launch], "kernel", "stage", "tensor_count", "scalar_count") == [("step", "before_dispatch", 3, 2)]
    assert launch["source"] == {"file": __file__, "line": step.__wrapped__.__code__.co_firstlineno + 1}
    assert all(re.fullmatch("0x[0-9a-f]{16}", launch[key]) for key in ("task_id", "subtask_id", "func_id"))
    assert sorted(column(launch["tensors"], "arg_index", "name", "role", "is_captured", "shape")) == [
        (1, "state.position", "inout", False, [3, 2]),
        (2, "heights", "output", False, [3]),
        (3, "gravity", "input", True, []),
    ]
    assert column(launch["scalars"], "arg_index", "name", "value") == [(0, "count", 2), (1, "state.dt", 0.5)]
    assert {(each["name"], each["stage"]): contents(folder, each).tolist() for each in found["tensors"]} == {
        ("gravity", "before_dispatch"): -8,
        ("state.position", "before_dispatch"): [[1, 1]] * 3,
        ("state.position", "after_completion"): [[1, -3], [1, -3], [1, 1]],
        ("heights", "after_completion"): [-3, -3, 0],
    }


@on_one_backend
def test_names_and_positions_of_fields(backend, tmp_path):
    particles = qd.Struct.field({"mass": qd.f32, "speed": qd.f32}, shape=2)
    cleared = qd.field(qd.f32, 2)

    @qd.data_oriented
    class Solver:
        def __init__(self):
            self.levels = [qd.field(qd.f32, 2) for _ in range(2)]

        @qd.kernel
        def gather(self, total: qd.template()):
            for k in qd.static(range(2)):
                total[0] += self.levels[k][0] * particles[0].mass
            cleared.fill(0)

    with qd.dump(tmp_path):
        Solver().gather(qd.field(qd.f32, 1))
    assert sorted(column(manifest(tmp_path)["args"][0]["tensors"], "arg_index", "name", "is_captured")) == [
        (0, "self.levels[k]", False),
        (0, "self.levels[k]#2", False),
        (1, "total", False),
        (2, "particles.mass", True),
        (3, "cleared", True),
    ]


@on_one_backend
def test_scalars_keep_their_bits(backend, tmp_path):
    @qd.kernel
    def take(a: qd.f32, b: qd.f64, c: qd.u64, d: qd.i64, e: qd.i8, f: qd.u1, v: qd.types.vector(3, qd.f16)):
        pass

    with qd.dump(tmp_path):
        take(0.1, float("nan"), 2**64 - 1, -(2**53) - 1, -2, True, qd.Vector([-0.0, -np.inf, 1.5]))
    scalars = manifest(tmp_path)["args"][0]["scalars"]
    values = [0.1, float("nan"), 2**64 - 1, -(2**53) - 1, -2, True, -0.0, -np.inf, 1.5]
    bits = [int.from_bytes(struct.pack(f"<{code}", value), "little") for code, value in zip("fdQqb?eee", values)]
    assert column(scalars, "bits") == list(map(task, bits))
    assert column(scalars, "value") == [0.1, "nan", str(2**64 - 1), str(-(2**53) - 1), -2, True, 0, "-inf", 1.5]
    assert column(scalars[-2:], "name", "dtype", "arg_index") == [("v[1]", "f16", 6), ("v[2]", "f16", 6)]


@qd.kernel
def keep(array: qd.Tensor):
    for index in qd.grouped(array):
        array[index] = array[index]


@pytest.mark.backends("python", "vulkan")
def test_geometry_and_logical_order(backend, tmp_path):
    whole, cube = np.arange(24, dtype=np.int32).reshape(4, 6), np.ones((2, 3, 4), np.uint8)
    shifted = qd.field(qd.i32, (4, 6), order="ji", offset=(-1, 2))
    shifted.from_numpy(whole)
    ragged = qd.convert_layout(whole, qd.layouts.BlackwellActMXScaleLayout([1, 2]))
    cases = [  # With raw_shape, offsets, strides and is_contiguous.
        (whole, [4, 6], [0, 0], [6, 1], True),
        (whole[1:3, 2:5], [4, 6], [1, 2], [6, 1], False),
        (qd.wrap(whole[2:]), [4, 6], [2, 0], [6, 1], True),
        (cube[1, ::-1], [2, 3, 4], [1, 2, 0], [-4, 1], False),
        (whole.astype(">f8"), [4, 6], [0, 0], [6, 1], True),
        (np.ones(3, bool), [3], [0], [1], True),
        (qd.ndarray(qd.u8, 5), [5], [0], [1], True),
        (shifted, [6, 4], [-1, 2], [1, 4], False),
        (ragged, [1, 2, 2, 2, 256], [0] * 5, [2048, 1024, 512, 256, 1], False),
    ]
    with qd.dump(tmp_path):
        for array, *_ in cases:
            keep(array)
        keep(np.zeros((0, 2), np.float32))
    found = manifest(tmp_path)
    results = [record for record in found["tensors"] if record["stage"] == "after_completion"]
    for (array, *expected), record in zip(cases, results[:-1], strict=True):
        assert column([record], "raw_shape", "offsets", "strides", "is_contiguous") == [tuple(expected)]
        assert record["is_all_offset_zero"] is not any(expected[1])
        assert_array_equal(contents(tmp_path, record), array if isinstance(array, np.ndarray) else array.to_numpy())
    assert column(found["tensors"][:1], "buffer_addr", "buffer_size") == [(task(whole.ctypes.data), 96)]
    assert qd.dumps.load(tmp_path).read(found["tensors"][-1]).shape == (0, 2)


@pytest.mark.backends("cpu", "vulkan")
def test_owners_follow_memory_through_launches_that_are_not_recorded(backend, tmp_path):
    x, stored = np.zeros(8, np.float32), qd.ndarray(qd.f32, 8)
    with qd.dump(tmp_path, kernels=scale):
        shift(x[::2])
        shift(stored)
        scale(x[1::2], stored, 1)
        scale(stored, x, 1)
        scale(x[2:4], np.zeros(2, np.float32), 1)
        scale(x[2:4], np.zeros(2, np.float32), 1)  # Most likely at the address of the last, which was freed.
    found = manifest(tmp_path)
    owners = [column(launch["tensors"], "owner_task_id") for launch in found["args"]]
    assert owners == [[NOBODY, task(1)], [task(2), task(0)], [task(3), NOBODY], [task(3), NOBODY]]
    assert column(found["tensors"][:2], "task_id", "owner_task_id") == [(task(2), NOBODY), (task(2), task(2))]


@on_one_backend
def test_a_conversion_is_one_launch_and_keeping_storage_is_none(backend, tmp_path):
    tensor, layout = qd.wrap(np.ones((3, 2), np.uint8)), qd.layouts.BlackwellActMXScaleLayout([1, 2])
    with qd.dump(tmp_path):
        qd.convert_layout(qd.convert_layout(qd.convert_layout(tensor, qd.layouts.StridedLayout(1)), layout), layout)
    assert manifest(tmp_path)["total_args"] == 1


CHOICES = [
    ({}, range(8)),
    ({"kernels": "shift"}, [1, 3, 5, 7]),
    ({"kernels": ["sc*", shift], "launches": [0, 3]}, [0, 3]),
    ({"kernels": scale, "launches": range(1, 3)}, [2, 4]),
    ({"launches": "5:"}, [5, 6, 7]),
    ({"launches": slice(None, None, 3)}, [0, 3, 6]),
    ({"launches": 2}, [2]),
    ({"kernels": "none"}, []),
]


def eight_launches():
    x = np.ones(4, np.float32)
    for _ in range(4):
        scale(x, x, 2)
        shift(x)


@on_one_backend
@pytest.mark.parametrize(("options", "tasks"), CHOICES)
def test_choosing_launches(backend, tmp_path, options, tasks):
    with qd.dump(tmp_path, **options):
        eight_launches()
    launches = manifest(tmp_path)["args"]
    assert column(launches, "task_id") == list(map(task, tasks))
    assert len(set(column(launches, "func_id"))) == len(set(column(launches, "kernel")))


@on_one_backend
def test_metadata_only_and_a_budget(backend, tmp_path):
    with qd.dump(tmp_path / "bare", metadata_only=True), qd.dump(tmp_path / "small", max_bytes=50):
        eight_launches()
    bare, small = manifest(tmp_path / "bare"), manifest(tmp_path / "small")
    assert (bare["total_args"], bare["tensors"], bare["bin_file"]) == (8, [], None)
    assert [path.name for path in (tmp_path / "bare").iterdir()] == ["tensor_dump.json"]
    assert column([small], "total_args", "total_tensors", "dropped_tensors", "dropped_bytes") == [(8, 3, 13, 13 * 16)]
    assert (tmp_path / "small" / small["bin_file"]).stat().st_size == 48


@pytest.mark.backends("cpu")
def test_a_hot_kernel_is_seen_and_is_as_fast_again_afterwards(backend, tmp_path):
    x = np.zeros(4, np.float32)

    def launches_natively():
        shift(x)
        ((specialisation,),) = (family._members for family in shift._families.values())
        through_python = specialisation.launches
        for _ in range(39):
            shift(x)
        return specialisation.launches == through_python

    assert launches_natively()
    with qd.dump(tmp_path):
        assert not launches_natively()
    assert launches_natively()
    assert manifest(tmp_path)["total_args"] == 40


@pytest.mark.backends("cpu")
def test_threads(backend, tmp_path):
    def work():
        x = np.zeros(1, np.float32)
        for _ in range(25):
            shift(x)

    threads = [threading.Thread(target=work) for _ in range(4)]
    with qd.dump(tmp_path):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    dump = qd.dumps.load(tmp_path)
    assert sorted(column(dump.args, "task_id")) == list(map(task, range(100)))
    results = [dump.read(record)[0] for record in dump.select(stage="after_completion").tensors]
    assert sorted(results) == sorted([*range(1, 26)] * 4)


@on_one_backend
def test_a_kernel_that_fails_leaves_its_inputs(backend, tmp_path):
    @qd.kernel
    def check(x: qd.types.ndarray()):
        x[0] += 1
        assert x[0] < 0

    qd.cfg.debug = True
    with pytest.raises(qd.QuadrantsAssertionError), qd.dump(tmp_path):
        check(np.ones(1, np.float32))
    assert column(manifest(tmp_path)["tensors"], "stage") == ["before_dispatch"]


MISTAKES = [
    ({"folder": None}, TypeError),
    ({"kernels": 3}, TypeError),
    ({"launches": [-1]}, ValueError),
    ({"launches": "-5:"}, ValueError),
    ({"launches": "last"}, ValueError),
    ({"launches": 1.5}, ValueError),
    ({"max_bytes": -1}, ValueError),
    ({"max_bytes": "1M"}, ValueError),
]


@pytest.mark.parametrize(("options", "error"), MISTAKES)
def test_a_mistake_makes_no_dump(tmp_path, options, error):
    with pytest.raises(error, match=next(iter(options))), qd.dump(**{"folder": tmp_path} | options):
        pass
    assert not list(tmp_path.iterdir())


@pytest.mark.backends("vulkan", "cuda")
def test_a_gpu_has_the_launches_that_the_cpu_has(backend, tmp_path, monkeypatch):
    """It fills and copies with kernels of its own, and transposes in another way."""
    monkeypatch.setattr("quadrants._storage.memory.LEAST_ON_DEVICE", 4)
    for name in (backend, "python"):
        with qd.dump(tmp_path / name):
            x, y = qd.tensor(qd.f32, (2, 3)), qd.tensor(qd.f32, (2, 3))
            x.fill(2)
            y.copy_from(x)
            qd.convert_layout(y, qd.layouts.StridedLayout(0))
        assert column(manifest(tmp_path / name)["args"], "task_id") == [task(0)]
        qd.init(qd.python)
    assert qd.dumps.load(tmp_path / backend).diff(tmp_path / "python") is None


@on_one_backend
def test_the_buffers_of_a_pipe_are_left_out(backend, tmp_path):
    @qd.kernel
    def relay(pipe: qd.Template, x: qd.types.ndarray()):
        for _, col in pipe.cells():
            if col == 0:
                pipe.push(qd.Direction.EAST, qd.tile.load(x, (0,), (2,)))
            else:
                qd.tile.store(x, (2,), pipe.pop(qd.Direction.EAST))

    for slots in (1, 3):
        with qd.dump(tmp_path / str(slots)):
            relay(qd.GridPipe((1, 2), qd.f32, (2,), slots), np.float32([1, 2, 0, 0]))
    dump = qd.dumps.load(tmp_path / "1")
    assert [(record["name"], dump.read(record)[3]) for record in dump.tensors] == [("x", 0), ("x", 2)]
    assert dump.diff(tmp_path / "3") is None


@on_one_backend
def test_the_oldest_owners_are_forgotten_first(backend, tmp_path, monkeypatch):
    monkeypatch.setattr("quadrants.dumps._last_writers._REMEMBERED", 2)
    a, b, c = np.zeros((3, 1), np.float32)
    with qd.dump(tmp_path, metadata_only=True):
        for array in (a, b, a, c, a, b, a, c):
            shift(array)
    owners = [launch["tensors"][0]["owner_task_id"] for launch in manifest(tmp_path)["args"]]
    assert owners == [NOBODY, NOBODY, task(0), NOBODY, task(2), NOBODY, task(4), NOBODY]
