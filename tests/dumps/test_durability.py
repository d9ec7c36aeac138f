"""The switches, and what survives a second run, a kill, a fork and a full disk."""

import os
import signal
import sys

import numpy as np
import pytest

import quadrants as qd
from quadrants.dumps import _writer
from tests.dumps.common import column, manifest, refusal, run_program, shift, view

on_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, signals and resource limits")


@pytest.fixture(autouse=True)
def ended():
    yield
    qd.reset()


def test_the_option_of_init_lasts_for_its_session_and_never_overwrites(tmp_path):
    qd.init(qd.python, dump_tensor=tmp_path, dump_launches="1:", dump_max_bytes=4)
    stored = qd.ndarray(qd.f32, 1)
    shift(stored)
    shift(stored)
    with pytest.raises(FileExistsError, match="a dump here already") as caught:
        qd.init(qd.python, dump_tensor=tmp_path)
    assert (caught.type.__module__, caught.type.__name__) == ("quadrants.dumps", "DumpError")
    assert stored[0] == 2
    qd.init(qd.python)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(qd.dumps.DumpError, match=r"tensor_dump\.json"), qd.dump(tmp_path):
        pass
    shift(np.zeros(1))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert column([manifest(tmp_path)], "finished", "total_args", "dropped_tensors") == [(True, 1, 1)]


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").write_text("mine")
    for folder in (tmp_path / "file", tmp_path / "file" / "inside"):
        with pytest.raises(qd.dumps.DumpError, match="cannot start a dump"), qd.dump(folder):
            pass
    assert (tmp_path / "file").read_text() == "mine"


@on_posix
def test_the_variable_covers_a_whole_process_but_no_forked_child(tmp_path):
    program = """
        for _ in range(2):
            qd.init(qd.python)
            shift(np.zeros(1))
            if not os.fork():
                scale(np.zeros(1), np.zeros(1), 1)
                sys.exit()
            os.wait()
            os.chdir("..")
    """
    assert run_program(tmp_path, program, QD_DUMP_TENSOR="out").stderr == ""
    found = manifest(tmp_path / "out")
    assert found["finished"]
    assert [(int(number, 16), name) for number, name in column(found["args"], "task_id", "kernel")] == [
        (0, "shift"),
        (1, "shift"),
    ]


def test_each_rank_has_a_folder(tmp_path, monkeypatch, capsys):
    for variable, rank in [("OMPI_COMM_WORLD_RANK", 0), ("PMI_RANK", 1), ("PMIX_RANK", 2)]:
        with monkeypatch.context() as patch:
            patch.setenv(variable, str(rank))
            with qd.dump(tmp_path) as folder:
                assert folder == tmp_path / f"rank_{rank}"
        assert manifest(folder)["rank"] == rank
    assert "rank_0" in refusal(capsys, tmp_path)


@on_posix
def test_a_process_that_is_killed_in_a_kernel(tmp_path, capsys):
    program = """
        @qd.kernel
        def doomed(x: qd.types.ndarray(), step: qd.i32):
            print(x[0])
            x[0] = 0

        class Fatal:
            def write(self, text):
                os.kill(os.getpid(), 9)

        qd.init(qd.python, dump_tensor="out")
        x, sys.stdout = np.zeros(1, np.float32), Fatal()
        for step in range(30):
            shift(x)
        doomed(x, 30)
    """
    assert run_program(tmp_path, program).returncode == -signal.SIGKILL
    found, dump = manifest(tmp_path / "out"), qd.dumps.load(tmp_path / "out")
    assert (found["finished"], found["total_args"], found["args"][-1]["kernel"]) == (False, 31, "doomed")
    assert dump.read(dump.tensors[-1]).tolist() == [found["args"][-1]["scalars"][0]["value"]] == [30]
    assert "unfinished" in view(capsys, tmp_path / "out", "--args")[-1]


def test_a_process_that_dies_in_the_middle_of_any_write(tmp_path, monkeypatch):
    path, states, write = tmp_path / "live" / "tensor_dump.json", [], _writer._write

    def torn(file, position, data):
        if file.name == path and bytes(data).lstrip(b",").startswith(b"\n"):
            old = path.read_bytes()
            states.extend(old[:position] + data[:n] + old[position + n :] for n in (1, 2, 3, 99, len(data) - 1))
        write(file, position, data)

    monkeypatch.setattr(_writer, "_write", torn)
    qd.init(qd.python, dump_tensor=path.parent)
    for _ in range(2):
        shift(np.zeros(1))
    assert len(states) == 6 * 5
    for number, state in enumerate(states):
        (tmp_path / path.name).write_bytes(state)
        dump = qd.dumps.load(tmp_path)
        assert len(dump.args) + len(dump.tensors) == number // 5


def test_an_interrupt_between_a_record_and_its_count(tmp_path, monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    qd.init(qd.python)
    with pytest.raises(KeyboardInterrupt), qd.dump(tmp_path):
        shift(np.zeros(1))
        monkeypatch.setattr(_writer.DumpWriter, "_state_line", interrupt)
        shift(np.zeros(1))
    assert len(qd.dumps.load(tmp_path).args) == 2


@on_posix
@pytest.mark.parametrize("size", [1, 2000], ids=["manifest", "bytes"])
def test_a_full_disk(tmp_path, size):
    import resource

    qd.init(qd.python)
    x, limits = np.zeros(size, np.float32), resource.getrlimit(resource.RLIMIT_FSIZE)

    @qd.kernel
    def count(x: qd.types.ndarray()):
        x[0] += 1

    with qd.dump(tmp_path):
        resource.setrlimit(resource.RLIMIT_FSIZE, (45_000, limits[1]))
        try:
            with pytest.raises(qd.dumps.DumpError, match=r"cannot write the dump: File too large.*`count`"):
                while x[0] < 1000:
                    count(x)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        launches = x[0]
        count(x)
    dump = qd.dumps.load(tmp_path)
    assert not manifest(tmp_path)["finished"]
    assert 2 * launches - 1 <= len(dump.tensors) <= 2 * launches + 1 and launches > 2
    assert [dump.read(record)[0] for record in dump.tensors] == [(n + 1) // 2 for n in range(len(dump.tensors))]
    assert sorted(os.listdir(tmp_path)) == ["tensor_dump.bin", "tensor_dump.json"]


def test_work_grows_linearly(tmp_path, monkeypatch):
    rewritten, replace = [], os.replace
    monkeypatch.setattr(os, "replace", lambda old, new: (rewritten.append(os.path.getsize(old)), replace(old, new)))
    qd.init(qd.python)
    with qd.dump(tmp_path):
        for _ in range(400):
            shift(np.zeros(1))
    assert manifest(tmp_path)["total_args"] == 400
    assert sum(rewritten) < 6 * (tmp_path / "tensor_dump.json").stat().st_size
