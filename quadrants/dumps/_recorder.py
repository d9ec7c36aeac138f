"""The observer that records a dump. `qd.dump`, an argument of `qd.init` or the variable QD_DUMP_TENSOR starts one."""

import atexit
import contextlib
import fnmatch
import itertools
import operator
import os
import sys
import threading
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from quadrants import _session
from quadrants._config import Config
from quadrants._runtime import observers
from quadrants._runtime.kernel import Kernel, _BoundKernel
from quadrants.dumps import _arguments
from quadrants.dumps._format import AFTER, BEFORE, OUTPUT, DumpError, Record, word
from quadrants.dumps._last_writers import LastWriters
from quadrants.dumps._writer import DumpWriter

# The environment variables in which each MPI launcher gives the rank and the number of ranks.
_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
)
# A sparse field is saved with all its inactive cells, which may take terabytes, so a larger one is dropped.
_MOST_SPARSE_BYTES = 1 << 30


def _mpi_rank() -> int | None:
    """Returns this process's MPI rank, or None if it runs alone. This never starts MPI."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.Get_size() > 1:
        return int(mpi.COMM_WORLD.Get_rank())
    for rank, size in _MPI_VARIABLES:
        if os.environ.get(rank, "").isdecimal():
            return None if os.environ.get(size) == "1" else int(os.environ[rank])
    return None


def _patterns(kernels: Any) -> list[str]:
    """Converts the option `kernels` to a list of patterns for kernels' names."""
    if kernels is None:
        return ["*"]
    if isinstance(kernels, str):
        return [name.strip() for name in kernels.split(",")]
    if isinstance(kernels, Iterable):
        return [name for kernel in kernels for name in _patterns(kernel)]
    if not isinstance(kernels, (Kernel, _BoundKernel)):
        raise TypeError(f"kernels must be kernels or their names, not {kernels!r}.")
    return [kernels._definition.name]


def _numbers(launches: Any) -> Container[int]:
    """Converts the option `launches` to the set or the range of the launches to record."""
    try:
        chosen: Any = slice(None) if launches is None else launches
        if isinstance(chosen, str):
            parts = [int(part) if part.strip() else None for part in chosen.split(":")]
            chosen = slice(*parts) if len(parts) > 1 else parts
        if isinstance(chosen, slice):
            start, stop, step = chosen.start or 0, sys.maxsize if chosen.stop is None else chosen.stop, chosen.step
            chosen = range(start, stop, 1 if step is None else step)
        if not isinstance(chosen, range):
            chosen = set(map(operator.index, chosen if isinstance(chosen, Iterable) else [chosen]))
        if min((chosen.start, chosen.stop, chosen.step) if isinstance(chosen, range) else chosen, default=0) >= 0:
            return chosen  # type: ignore[no-any-return]
    except (TypeError, ValueError):
        pass
    raise ValueError(f"launches must be numbers from 0, as in range(10, 20), [3, 5] or '10:20', not {launches!r}.")


class DumpRecorder(observers.Observer):
    """An observer that writes the arguments of the chosen launches, and their arrays before and after, to a dump."""

    def __init__(self, folder: Any, kernels: Any, launches: Any, metadata_only: bool, max_bytes: int | None) -> None:
        if not isinstance(folder, (str, os.PathLike)) or folder == "":
            raise TypeError(f"A dump needs the path of a folder, not {folder!r}.")
        if max_bytes is not None and not (hasattr(max_bytes, "__index__") and max_bytes >= 0):
            raise ValueError(f"max_bytes must be a whole number of bytes, not {max_bytes!r}.")
        self._patterns, self._numbers = _patterns(kernels), _numbers(launches)
        self._has_bytes = not metadata_only
        self._max_bytes = sys.maxsize if max_bytes is None else max_bytes
        self._counter = itertools.count()  # It numbers the launches of the kernels that match the patterns.
        self._last_writers = LastWriters()
        self._lock = threading.RLock()
        self._process = os.getpid()
        rank = _mpi_rank()
        self.folder = Path(folder).expanduser().absolute() / ("" if rank is None else f"rank_{rank}")
        self._writer: DumpWriter | None = DumpWriter(self.folder, rank, self._has_bytes)
        atexit.register(self.close)

    def close(self, is_finished: bool = True) -> None:
        observers.remove(self)
        atexit.unregister(self.close)
        if os.getpid() == self._process:
            with self._lock:
                writer, self._writer = self._writer, None
                if writer:
                    writer.close(is_finished)

    _release = close

    @contextlib.contextmanager
    def launching(self, launch: observers.ObservedLaunch) -> Iterator[None]:
        """Records a chosen launch's arguments and inputs before it, and its outputs after it.

        The writes of every launch are noted, chosen or not, so that each array's last writer is known.
        """
        if os.getpid() != self._process:  # A forked child would write over its parent's records.
            observers.remove(self)
            yield
            return
        name, arrays = launch.translation.kernel.name, _arguments.arrays(launch)
        is_named = any(fnmatch.fnmatchcase(name, pattern) for pattern in self._patterns)
        is_chosen = is_named and next(self._counter) in self._numbers
        with self._writing(f"before `{name}` was launched") as writer:
            described = self._record_arguments(writer, launch, arrays) if writer and is_chosen else []
            for array in arrays:
                if array.is_written:
                    self._last_writers.note(array.array, array.given, launch.task_id)
        yield
        with self._writing(f"after `{name}` had run") as writer:
            for array, record in zip(arrays, described):
                if writer and array.is_written:
                    self._record_tensor(writer, array, record | {"stage": AFTER, "owner_task_id": word(launch.task_id)})

    @contextlib.contextmanager
    def _writing(self, moment: str) -> Iterator[DumpWriter | None]:
        """Provides the writer under the lock, or None if the dump is closed. An exception leaves the dump unfinished.

        `moment` says, for the error message, when the dump has stopped.
        """
        with self._lock:
            writer = self._writer
            try:
                yield writer
            except OSError as error:
                self.close(is_finished=False)
                raise DumpError(
                    f"{self.folder}: cannot write the dump: {error.strerror or error}. It has stopped {moment}, and "
                    "keeps what was written. Free some disk space, or limit it with kernels, launches or max_bytes."
                ) from None
            except BaseException:  # After an exception such as Ctrl-C, the writer may not know where its lists end.
                self.close(is_finished=False)
                raise

    def _record_arguments(
        self, writer: DumpWriter, launch: observers.ObservedLaunch, arrays: list[Any]
    ) -> list[Record]:
        """Records a launch and the contents of its inputs. Returns each array's record, for saving outputs later."""
        head = _arguments.identity(launch) | {"stage": BEFORE}
        file, line = launch.translation.location
        tensors = [array.describe(self._last_writers.of(array.array)) for array in arrays]
        scalars = list(_arguments.scalars(launch))
        origin = {"source": {"file": file, "line": line}, "backend": _session.config().arch.name}
        counts = {"tensor_count": len(tensors), "scalar_count": len(scalars)}
        writer.append("args", head | origin | counts | {"tensors": tensors, "scalars": scalars})
        records = [head | tensor for tensor in tensors]
        for array, record in zip(arrays, records):
            if record["role"] != OUTPUT:
                self._record_tensor(writer, array, record)
        return records

    def _record_tensor(self, writer: DumpWriter, array: _arguments.ArrayArgument, record: Record) -> None:
        """Saves the contents of an array, or counts it as dropped if it is too large."""
        if not self._has_bytes:
            return
        if writer.nbytes + array.nbytes > self._max_bytes or (array.is_sparse and array.nbytes > _MOST_SPARSE_BYTES):
            writer.count(dropped_tensors=1, dropped_bytes=array.nbytes)
        else:
            writer.append_tensor(record, array.values())


@contextlib.contextmanager
def dump(
    folder: str | os.PathLike[str],
    *,
    kernels: Any = None,
    launches: Any = None,
    metadata_only: bool = False,
    max_bytes: int | None = None,
) -> Iterator[Path]:
    """Records each launch in the `with` block, with its inputs and outputs.

    The `with` statement gives the dump's folder, which under MPI is this rank's own.

    `kernels` is a kernel, a name, a pattern such as "solve_*", or a list of these. `launches` chooses among the
    launches of those kernels, which count from 0. `metadata_only` saves no array's contents, and `max_bytes` limits the
    total size of the contents.
    """
    recorder = DumpRecorder(folder, kernels, launches, metadata_only, max_bytes)
    observers.add(recorder)
    try:
        yield recorder.folder
    finally:
        recorder.close()


def for_init(config: Config) -> DumpRecorder:
    """Returns the recorder that the options of `qd.init` ask for."""
    options = config.dump_kernels or None, config.dump_launches or None, config.dump_metadata_only
    return DumpRecorder(config.dump_tensor, *options, config.dump_max_bytes or None)
