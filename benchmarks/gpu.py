"""Checks and times `qd.cuda` on a real GPU, within eight minutes, and writes the tables for the guide.

It runs the support matrix, fences and atomics under contention, and each benchmark kernel beside hand-written CUDA and
the card's copy bandwidth. It runs from a checkout, and needs only llvmlite beyond PyTorch and CUDA 13. The status is 1
if any result is wrong or missing. On the simulator no time is reported:

    python -m tests.ptxsim benchmarks/gpu.py --small
"""

import argparse
import faulthandler
import functools
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[1:1] = [str(ROOT), str(ROOT / "codegen")]

from suite import gpu_checks  # noqa: E402
from suite.gpu_reference import Reference  # noqa: E402
from suite.gpu_workloads import on_device, workloads  # noqa: E402

import quadrants as qd  # noqa: E402

GUIDE_TABLE = ROOT / "docs/source/user_guide/measured/gpu.md"
GOAL = 1.2  # Our time over that of the hand-written CUDA.
LAST_START, HARD_LIMIT = (
    420,
    475,
)  # In seconds. Nothing starts after the first, and the second ends a kernel that hangs.


class Report:
    """The file is written again after each row, so that a hang loses nothing."""

    def __init__(self, path):
        self.path, self.lines, self.is_right, self.start = path, [], True, time.monotonic()

    def line(self, text=""):
        print(text, flush=True)
        self.lines.append(text)
        if self.path:
            self.path.write_text("\n".join(self.lines) + "\n", "utf-8")

    def row(self, *cells):
        self.line(f"| {' | '.join(cells)} |")

    def table(self, *headings):
        self.line()
        self.row(*headings)
        self.row(*["---"] * len(headings))

    def verdict(self, check):
        if time.monotonic() - self.start > LAST_START:
            verdict = "not run"
        else:
            try:
                verdict = "right" if check() else "WRONG"
            except (RuntimeError, qd.QuadrantsUnsupportedError) as error:
                print(error, file=sys.stderr)
                verdict = "ERROR"
        self.is_right &= verdict == "right"
        return verdict


def seconds_each(launch, wait, repeats):
    """The best of three batches. A batch is queued without waiting, so the GPU's time hides the host's."""
    times = []
    for _ in range(min(3, repeats)):
        wait()
        start = time.perf_counter()
        for _ in range(repeats):
            launch()
        wait()
        times.append((time.perf_counter() - start) / repeats)
    return min(times)


def race(name, workload, reference, n, repeats, times):
    """Says whether both versions are right, and puts their seconds in `times`. CUDA gets the better of two grids."""
    arrays = [on_device(array) for array in workload.arguments()]
    pointers = [reference.upload(array) for array in workload.arguments()]
    ours = functools.partial(workload.kernel, *arrays)
    theirs = [reference.launcher(name, pointers, n, waves) for waves in (1, 8)]
    ours()
    theirs[0]()
    outputs = arrays[-1].to_numpy(), reference.download(pointers[-1], workload.expected)
    times += seconds_each(ours, qd.sync, repeats), min(seconds_each(each, reference.wait, repeats) for each in theirs)
    reference.free(pointers)
    return all(map(workload.agrees, outputs))


def copy_bandwidth(reference, array, repeats):
    """In bytes a second, counting those read and those written."""
    pointers = [reference.upload(array) for _ in range(2)]
    seconds = seconds_each(lambda: reference.copy(*pointers, array.nbytes), reference.wait, repeats)
    reference.free(pointers)
    return 2 * array.nbytes / seconds


def report_speed(report, reference, n, repeats, is_timed):
    chosen = workloads(n)
    bandwidth = copy_bandwidth(reference, chosen["saxpy"].expected, repeats)
    speed = f"It copies {bandwidth / 1e9:,.0f} GB/s." if is_timed else "It is no GPU, so nothing is timed."
    report.line(f"Run by `python benchmarks/gpu.py` on: {reference.name}. {speed} Arrays have {n}² elements.")
    report.table("Kernel", "Results", "Ours, µs", "CUDA, µs", f"Ratio (goal {GOAL})", "Ours, of the copy bandwidth")
    for name, workload in chosen.items():
        times = []
        verdict = report.verdict(functools.partial(race, name, workload, reference, n, repeats, times))
        figures = ["-"] * 4
        if is_timed and verdict == "right":
            (ours, theirs), moved = times, sum(array.nbytes for array in (*workload.inputs, workload.expected))
            figures = (
                f"{1e6 * ours:,.0f}",
                f"{1e6 * theirs:,.0f}",
                f"{ours / theirs:.2f}",
                f"{moved / ours / bandwidth:.0%}",
            )
        report.row(name, verdict, *figures)


def report_checks(report, threads, rounds, types):
    report.table(f"{threads:,} threads, {rounds} times", "Results")
    for about, check in gpu_checks.CONTENTION.items():
        report.row(about, report.verdict(lambda check=check: all(check(threads) for _ in range(rounds))))
    report.table("Support matrix", *types)
    for name, checks in gpu_checks.matrix(types):
        cells = {type: report.verdict(functools.partial(check, threads)) for type, check in checks.items()}
        report.row(name, *(cells.get(type, "") for type in types))


def main():
    every_type = gpu_checks.INTEGERS + gpu_checks.FLOATS
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="use sizes that the simulator can run")
    parser.add_argument("--types", nargs="+", choices=every_type, default=every_type, help="of the support matrix")
    parser.add_argument("--output", type=Path, help="by default the guide's table, for a full-sized run on a GPU")
    options = parser.parse_args()
    faulthandler.dump_traceback_later(HARD_LIMIT, exit=True)
    qd.init(arch=qd.cuda, enable_fallback=False, offline_cache=False)
    reference = Reference()
    is_timed = "simulator" not in reference.name
    report = Report(options.output or (GUIDE_TABLE if is_timed and not options.small else None))
    n, repeats, threads, rounds = (48, 1, 512, 2) if options.small else (8192, 20, 1 << 18, 20)
    report_speed(report, reference, n, repeats, is_timed)
    report_checks(report, threads, rounds, options.types)
    return int(not report.is_right)


if __name__ == "__main__":
    sys.exit(main())
