"""How long kernels take to compile and to run. Switch it on with `qd.init(kernel_profiler=True)`."""

import json
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from quadrants import _hooks, _session
from quadrants._errors import QuadrantsRuntimeError, QuadrantsUnsupportedError
from quadrants._runtime import observers
from quadrants._runtime.timeline import Timeline, TimeSpan
from quadrants._storage.base import Storage
from quadrants._unsupported import stand_ins as _stand_ins
from quadrants.dumps._format import word

__all__ = [
    "CuptiMetric",
    "clear_kernel_profiler_info",
    "clear_scoped_profiler_info",
    "collect_kernel_profiler_metrics",
    "export_chrome_trace",
    "get_kernel_profiler_total_time",
    "get_predefined_cupti_metrics",
    "print_kernel_profiler_info",
    "print_memory_profiler_info",
    "print_scoped_profiler_info",
    "query_kernel_profiler_info",
    "set_kernel_profiler_metrics",
    "set_kernel_profiler_toolkit",
]
globals().update(_stand_ins("profiler"))
# In Taichi this module is a package. With a `__path__`, an import of a submodule reaches `ImportRefuser`, which
# explains it.
__path__: list[str] = []

_IS_OFF = "The profiler is off. Switch it on with qd.init(kernel_profiler=True)."


@dataclass(frozen=True)
class KernelProfilerQueryResult:
    """The number of a kernel's launches, and their shortest, longest and mean time in milliseconds."""

    counter: int
    min: float
    max: float
    avg: float


def _running() -> Timeline | None:
    """Returns the profiler's observer, or None if the profiler is off."""
    return next((observer for observer in observers.active if isinstance(observer, Timeline)), None)


def _running_or_warn() -> Timeline | None:
    if not (timeline := _running()):
        _hooks.warn(_IS_OFF, RuntimeWarning, stacklevel=3)
    return timeline


def _summary(spans: Iterable[TimeSpan]) -> KernelProfilerQueryResult:
    times = [1e3 * span.seconds for span in spans]
    low, high = min(times, default=0.0), max(times, default=0.0)
    mean = sum(times) / len(times) if times else 0.0
    return KernelProfilerQueryResult(len(times), low, high, min(max(mean, low), high))  # Rounding may leave the range.


def _print_totals(title: str, spans: Iterable[tuple[str, TimeSpan]]) -> None:
    """Prints a table with a line for each name in `spans`, starting with the name that took longest."""
    groups: dict[str, list[TimeSpan]] = {}
    for name, span in spans:
        groups.setdefault(name, []).append(span)
    totals = {name: sum(span.seconds for span in group) for name, group in groups.items()}
    total = sum(totals.values())
    print(f"{title} on {_session.config().arch.name}")
    print(f"{'share':>7} {'total s':>9} {'count':>8} {'min ms':>10} {'avg ms':>10} {'max ms':>10}  kernel")
    for name in sorted(totals, key=totals.__getitem__, reverse=True):
        found = _summary(groups[name])
        times = " ".join(f"{time:10.3f}" for time in (found.min, found.avg, found.max))
        print(f"{totals[name] / (total or 1):7.1%} {totals[name]:9.3f} {found.counter:8} {times}  {name}")
    print(f"Total execution time: {total:.3f} s")


def print_kernel_profiler_info(mode: str = "count") -> None:
    """Prints the times of launches: a line for each kernel in the mode "count", or for each launch in "trace"."""
    if mode not in ("count", "trace"):
        raise ValueError(f'mode must be "count" or "trace", not {mode!r}')
    if not (timeline := _running_or_warn()):
        return
    if mode == "count":
        _print_totals("Kernel Profiler", ((span.kernel, span) for span in timeline.launches))
        return
    print(f"Kernel Profiler on {_session.config().arch.name}\n{'task_id':18} {'start ms':>12} {'time ms':>10}  kernel")
    for span in timeline.launches:
        print(f"{word(span.task_id or 0)} {1e3 * span.begin:12.3f} {1e3 * span.seconds:10.3f}  {span.kernel}")
    print(f"Number of records: {len(timeline.launches)}")


def query_kernel_profiler_info(name: str) -> KernelProfilerQueryResult | None:
    """Returns `counter`, and `min`, `max` and `avg` in milliseconds, for the launches of the kernel with this name."""
    name = getattr(name, "__name__", name)
    timeline = _running_or_warn()
    return _summary(span for span in timeline.launches if span.kernel == name) if timeline else None


def get_kernel_profiler_total_time() -> float:
    """Returns the time that all launches took, in seconds."""
    timeline = _running_or_warn()
    return math.fsum(span.seconds for span in timeline.launches) if timeline else 0.0


def clear_kernel_profiler_info() -> None:
    """Forgets the launches and compilations so far."""
    if timeline := _running_or_warn():
        timeline.launches.clear()
        timeline.compilations.clear()


def print_scoped_profiler_info() -> None:
    """Prints the time that each kernel took to translate to IR, and to compile or to load from the cache."""
    if timeline := _running_or_warn():
        _print_totals("Compilation", ((f"{span.kernel} ({span.phase})", span) for span in timeline.compilations))


def clear_scoped_profiler_info() -> None:
    """Forgets the compilations so far."""
    if timeline := _running():
        timeline.compilations.clear()


def print_memory_profiler_info() -> None:
    """Prints the size of each field and ndarray that is alive. This works even if the profiler is off."""
    held = list(_session.current()._resources.values())
    arrays = [(each, each._array) for each in held if isinstance(each, Storage) and each._array is not None]
    sizes = []
    for each, array in arrays:
        # On the host, only the sparse blocks that have been used take memory.
        is_reserved = each._sparse and isinstance(array, np.ndarray)
        shape = (each._sparse.rows(), *array.shape[1:]) if each._sparse and is_reserved else array.shape
        sizes.append((math.prod(shape) * array.dtype.itemsize, f"{each!r} {each._name}"))
    print("Memory Profiler")
    for size, name in sorted(sizes, reverse=True):
        print(f"{size:15,} B  {name}".rstrip())
    print(f"{sum(size for size, _ in sizes):15,} B  in all")


def export_chrome_trace(path: str | os.PathLike[str]) -> None:
    """Writes the compilations and launches to a file for Perfetto or chrome://tracing. Its task ids match a dump's."""
    if not (timeline := _running()):
        raise QuadrantsRuntimeError(_IS_OFF)
    events = [
        {
            "name": span.kernel if span.phase == "launch" else f"{span.phase} {span.kernel}",
            "cat": "launch" if span.phase == "launch" else "compile",
            "ph": "X",
            "ts": 1e6 * span.begin,
            "dur": 1e6 * span.seconds,
            "pid": os.getpid(),
            "tid": span.thread,
            "args": {"kernel": span.kernel, "task_id": None if span.task_id is None else word(span.task_id)},
        }
        for span in sorted(timeline.compilations + timeline.launches, key=lambda span: span.begin)
    ]
    with open(path, "w", encoding="ascii") as file:
        json.dump({"traceEvents": events, "displayTimeUnit": "ms"}, file)


def _needs_cupti(name: str) -> NoReturn:
    raise QuadrantsUnsupportedError(
        f"qd.profiler.{name} needs CUPTI's hardware counters, which are not supported. Use NVIDIA Nsight Compute."
    )


class CuptiMetric:
    """Not supported."""

    def __init__(
        self, name: str = "", header: str = "unnamed_header", val_format: str = "     {:8.0f} ", scale: float = 1.0
    ) -> None:
        _needs_cupti("CuptiMetric")


def get_predefined_cupti_metrics(name: str = "") -> NoReturn:
    """Not supported."""
    _needs_cupti("get_predefined_cupti_metrics")


def set_kernel_profiler_metrics(metric_list: Any = ()) -> NoReturn:
    """Not supported."""
    _needs_cupti("set_kernel_profiler_metrics")


def collect_kernel_profiler_metrics(metric_list: Any = ()) -> NoReturn:
    """Not supported."""
    _needs_cupti("collect_kernel_profiler_metrics")


def set_kernel_profiler_toolkit(toolkit_name: str = "default") -> bool:
    """Returns whether the named toolkit is now in use. The only toolkit is "default"."""
    if toolkit_name == "cupti":
        _needs_cupti('set_kernel_profiler_toolkit("cupti")')
    return toolkit_name == "default"
