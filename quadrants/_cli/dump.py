"""Look into a dump: list its tensors or launches, export them, or find the first NaN or difference."""

import argparse
import os
import sys
from collections.abc import Iterator
from typing import Any

from quadrants.dumps import Dump, DumpError, load
from quadrants.dumps._format import NO_TASK, ROLES, STAGES, printable, word


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="the folder that holds tensor_dump.json")
    actions = parser.add_argument_group("instead of listing tensors").add_mutually_exclusive_group()
    actions.add_argument("--args", action="store_true", help="list each launch with its arguments")
    actions.add_argument(
        "-e", "--export", nargs="?", const="", metavar="TO", help="save tensors as .npy files in TO, or in FOLDER/npy"
    )
    actions.add_argument("--first-nan", action="store_true", help="find where NaN or infinity first appears")
    actions.add_argument("--diff", metavar="OTHER", help="find the first launch that differs in another dump")
    filters = parser.add_argument_group("filters")
    filters.add_argument("-t", "--task", help="a task_id, in decimal or after 0x")
    filters.add_argument("-k", "--kernel", help="a kernel's name, or a pattern")
    filters.add_argument("-s", "--stage", help=" or ".join(STAGES))
    filters.add_argument("-r", "--role", help=", ".join(ROLES))
    filters.add_argument("-n", "--name", help="an argument's name, or a pattern")
    tolerances = parser.add_argument_group("tolerances of --diff")
    tolerances.add_argument("--rtol", type=float, default=1e-5, help="relative (default %(default)s)")
    tolerances.add_argument("--atol", type=float, default=1e-6, help="absolute (default %(default)s)")


def run(options: argparse.Namespace) -> int:
    try:
        filters = {name: getattr(options, name) for name in ("task", "kernel", "stage", "role", "name")}
        lines = list(_report(load(options.folder).select(**filters), options))
    except (DumpError, ValueError) as error:
        print(printable(str(error)), file=sys.stderr)
        return 1
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print("\n".join(map(printable, lines)).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    # The reader, such as `head`, has closed the pipe. Without this, Python would complain again when it exits.
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _report(dump: Dump, options: argparse.Namespace) -> Iterator[str]:
    """Yields the lines of the chosen action, followed by notes on anything that the dumps lack."""
    sources = [dump]
    if options.args:
        yield from _launches(dump)
    elif options.export is not None:
        yield from [*map(str, dump.export(options.export or None))] or ["No tensors to export."]
    elif options.first_nan:
        yield _first_nan(dump)
    elif options.diff is not None:
        sources.append(load(options.diff))
        yield _diff(dump, sources[1], options.rtol, options.atol)
        if dump.folder.samefile(sources[1].folder):
            yield f"Note: {dump.folder} was compared with itself."
    else:
        yield from _tensors(dump)
    for source in sources:
        manifest = source.manifest
        if not manifest["finished"]:
            yield f"Note: {source.folder} is unfinished: its process was stopped, ran out of disk, or is still running."
        if manifest["dropped_tensors"]:
            yield f"Note: {source.folder} dropped {manifest['dropped_tensors']} tensors to keep to its byte budget."
        if not manifest["bin_file"] and not options.args:
            yield f"Note: {source.folder} has metadata only, and no array's contents. List it with --args."


def _first_nan(dump: Dump) -> str:
    if not (dump.tensors or dump.args):
        return f"Nothing was searched: {dump._why_nothing()}."
    return str(dump.first_nan() or f"No NaN or infinity in {len(dump.tensors)} tensors, nor in any scalar.")


def _diff(dump: Dump, other: Dump, rtol: float, atol: float) -> str:
    comparison = dump._compare(other, rtol, atol)
    if comparison.unsaved:
        return f"No difference in {comparison.compared} scalars and tensors, but {comparison.describe_unsaved()}."
    return str(comparison.difference or f"The dumps agree within rtol {rtol:g} and atol {atol:g}.")


def _number(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.6g}" if isinstance(value, float) else str(int(value))


def _tensors(dump: Dump) -> Iterator[str]:
    fields = ["task_id", "kernel", "stage", "role", "name", "dtype", "shape"]
    rows = [[*fields, "min", "max", "mean", "nan", "inf"]]
    for record in dump.tensors:
        rows.append([*(str(record[field]) for field in fields), *map(_number, dump.statistics(record).values())])
    widths = [max(map(len, column)) for column in zip(*rows)]
    if len(rows) > 1:
        for row in rows:
            yield "  ".join(map(str.ljust, row, widths)).rstrip()
    yield f"{len(rows) - 1} of {len(dump.manifest['tensors'])} tensors"


def _launches(dump: Dump) -> Iterator[str]:
    launches = dump.args
    for launch in launches:
        place = f"{launch['source']['file']}:{launch['source']['line']}"
        yield f"{launch['task_id']}  {launch['kernel']}  {launch['stage']}  {place}"
        for argument in sorted(launch["tensors"] + launch["scalars"], key=lambda argument: argument["arg_index"]):
            start = f"    {argument['arg_index']}  {argument['name']}: {argument['dtype']}"
            if "shape" not in argument:
                yield f"{start} = {dump.read(argument)[()]!s} (bits {argument['bits']})"
            else:
                owner = argument["owner_task_id"]
                history = "" if owner == word(NO_TASK) else f", last written by task {int(owner, 16)}"
                yield f"{start} {argument['shape']}, {argument['role']}, at {argument['buffer_addr']}{history}"
    yield f"{len(launches)} of {len(dump.manifest['args'])} args records"
