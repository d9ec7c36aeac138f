"""Finds how many threads this process can keep running at once.

A container usually sees every core of its host, and is limited by a cgroup's quota of CPU time instead. Threads beyond
the quota spend it early, and Linux then stops all of them for the rest of the period.
"""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")

# For each version of cgroups, by the type of its file system: the files that hold the quota and then the period, and
# the name of the controller.
_VERSIONS = {"cgroup": (("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cpu"), "cgroup2": (("cpu.max",), "")}


def usable_cores() -> int:
    """Returns the number of cores in the affinity mask, or the smallest CPU quota if that is less."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *_quotas()])


def _quotas() -> Iterator[int]:
    """Yields the CPU quota of each cgroup that limits this process, in cores, rounded up."""
    for folder, files in _groups():
        with contextlib.suppress(OSError, ValueError):  # A group without a quota lacks the files, or says "max".
            quota, period = (int(word) for file in files for word in (folder / file).read_bytes().split())
            if quota > 0 and period > 0:
                yield math.ceil(quota / period)


def _groups() -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Yields the folder and the quota's files for each cgroup of the process, and for each ancestor of those."""
    with contextlib.suppress(OSError, ValueError):  # Only Linux has these files.
        # A line of `cgroup` is "id:controllers:path". Under cgroup2, the controllers are empty.
        memberships = (line.split(":", 2) for line in _lines("cgroup"))
        paths = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
        for line in _lines("mountinfo"):
            # A line of `mountinfo` is "id parent device root folder ... - type source options". The file system's path
            # `root` is visible at `folder`.
            mount, _, system = line.partition(" - ")
            kind, *_, options = system.split(" ")
            files, controller = _VERSIONS.get(kind, ((), None))
            if controller in paths and (not controller or controller in options.split(",")):
                root, folder = map(_unescaped, mount.split(" ")[3:5])
                path = paths[controller]
                for group in (path, *path.parents):
                    if group.is_relative_to(root) and ".." not in path.parts:
                        yield Path(folder, group.relative_to(root)), files


def _lines(name: str) -> list[str]:
    return os.fsdecode((_PROCESS / name).read_bytes()).splitlines()


def _unescaped(path: str) -> str:
    """Decodes a path from `mountinfo`, which writes a character such as a space as an octal escape."""
    return re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), path)
