"""Reads a dump: selects and exports its records, finds the first NaN, and compares it with another dump."""

import copy
import fnmatch
import functools
import io
import itertools
import os
import re
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quadrants.dumps._format import (
    AFTER,
    BEFORE,
    INOUT,
    INPUT,
    MANIFEST,
    OUTPUT,
    ROLES,
    STAGES,
    Record,
    printable,
    word,
)
from quadrants.dumps._manifest import error, file_in, read_manifest
from quadrants_codegen.ir.types import BY_NAME

# The stages at which an array is saved, by its role.
_SAVED_AT = {INPUT: [BEFORE], OUTPUT: [AFTER], INOUT: [BEFORE, AFTER]}
_OF_ARGUMENTS = ("stage", "role", "name")  # The filters that choose among the arguments of one launch.


@dataclass(frozen=True)
class Finding:
    """The result of `first_nan` or `diff`. `str` gives it as one line."""

    task_id: str
    kernel: str
    argument: str | None
    """The name of an array or a scalar; None if it is the launch itself that differs."""
    stage: str
    """`before_dispatch` if the kernel was given the value, and `after_completion` if the kernel left it behind."""
    index: tuple[int, ...] | None
    """The index of the first element that was found, counted from 0."""
    detail: str

    def __str__(self) -> str:
        argument = f", argument {self.argument}" if self.argument else ""
        return printable(f"task_id {self.task_id}, kernel {self.kernel}{argument}, {self.stage}: {self.detail}")


class Comparison(NamedTuple):
    """The result of comparing two dumps, with the counts of what was and was not compared."""

    difference: Finding | None
    compared: int = 0  # Scalars and tensors whose values both dumps have.
    unsaved: int = 0  # Tensors that the filters chose, but whose values one dump or both lack.

    def describe_unsaved(self) -> str:
        return f"{self.unsaved} tensors were not compared, because one dump or both did not save them"


def _finding(record: Record, detail: str, index: tuple[int, ...] | None = None) -> Finding:
    return Finding(record["task_id"], record["kernel"], record.get("name"), record["stage"], index, detail)


def _first_marked(marks: Any) -> tuple[tuple[int, ...], str]:
    """Returns the index of the first true element, and a phrase that gives that index and the number of true ones."""
    index = tuple(map(int, np.unravel_index(np.argmax(marks), marks.shape)))
    return index, f" at {list(index)} ({np.count_nonzero(marks)} of {marks.size} elements)" if index else ""


def _chosen(value: str, choices: tuple[str, ...], name: str) -> str:
    """Returns the choice that `value` names, in full or by its first word, as "before" names "before_dispatch"."""
    for choice in choices:
        if value in (choice, choice.split("_")[0]):
            return choice
    raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def _task_id(task: int | str) -> str:
    try:
        return word(int(task, 16 if task[:2].lower() == "0x" else 10) if isinstance(task, str) else task)
    except (TypeError, ValueError):
        raise ValueError(f"task must be a number, in decimal or after 0x, not {task!r}") from None


class Dump:
    """An opened dump, or a selection from one. `load` creates it. Its records are dicts, as the manifest has them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self._filters: tuple[tuple[str, str], ...] = ()

    def select(
        self,
        *,
        task: int | str | None = None,
        kernel: str | None = None,
        stage: str | None = None,
        role: str | None = None,
        name: str | None = None,
    ) -> "Dump":
        """Returns the part of this dump that matches every given filter.

        `kernel` and `name` may be patterns, such as "s.*".
        """
        filters = {
            "task_id": None if task is None else _task_id(task),
            "kernel": kernel,
            "stage": stage and _chosen(stage, STAGES, "stage"),
            "role": role and _chosen(role, ROLES, "role"),
            "name": name,
        }
        part = copy.copy(self)
        part._filters += tuple((key, value) for key, value in filters.items() if value is not None)
        return part

    def _keeps(self, record: Record, *keys: str) -> bool:
        """Returns whether a record passes the filters. If `keys` are given, only the filters on those keys apply."""
        filters = [(record[key], wanted) for key, wanted in self._filters if key in keys or not keys]
        return all(value == wanted or fnmatch.fnmatchcase(value, wanted) for value, wanted in filters)

    @property
    def tensors(self) -> list[Record]:
        """The records of the saved arrays. Each is for the contents of one array, before or after one launch."""
        return list(filter(self._keeps, self.manifest["tensors"]))

    @property
    def args(self) -> list[Record]:
        """The records of the launches. Each describes the arguments of one launch."""
        by_argument = any(key in ("role", "name") for key, _ in self._filters)
        return [
            launch
            for launch in self.manifest["args"]
            if self._keeps(launch, "task_id", "kernel", "stage")
            and (not by_argument or any(map(self._keeps, _arguments(launch, "tensors", "scalars"))))
        ]

    @functools.cached_property
    def _bin_file(self) -> Path:
        return file_in(self.folder, self.manifest["bin_file"])

    @functools.cached_property
    def _bin_length(self) -> int:
        return max((int(record["bin_offset"] + record["bin_size"]) for record in self.manifest["tensors"]), default=0)

    def _bytes_of(self, record: Record) -> NDArray[np.uint8]:
        """Returns the saved bytes of a tensor, after checking the file's length and the tensor's checksum."""
        path, begin, size = self._bin_file, record["bin_offset"], record["bin_size"]
        try:
            length = path.stat().st_size
            data = np.fromfile(path, np.uint8, size, offset=begin) if begin + size <= length else None
        except OSError as problem:
            raise error(path, f"{problem.strerror}.") from None
        # An unfinished dump may have bytes whose record was never written.
        if self.manifest["finished"] and length != self._bin_length:
            fault = "too short" if length < self._bin_length else "too long"
            raise error(path, f"it is {fault}: it has {length} bytes, but {MANIFEST} accounts for {self._bin_length}.")
        if data is None or data.size != size:
            raise error(path, f"it is too short: {MANIFEST} has `{record['name']}` end at byte {begin + size}.")
        if "bin_crc32" in record and zlib.crc32(data.data) != record["bin_crc32"]:
            tensor = f"`{record['name']}` of task {int(record['task_id'], 16)}, {record['stage']},"
            raise error(path, f"it is damaged: the bytes of {tensor} do not have the checksum that {MANIFEST} gives.")
        return data

    def read(self, record: Record) -> NDArray[Any]:
        """Returns the values of a record in `tensors`, or of a scalar in a record of `args`."""
        type = BY_NAME[record["dtype"]]
        if _is_scalar(record):
            return np.asarray(type.from_bits(int(record["bits"], 16)))
        if "bin_offset" not in record:
            raise ValueError("This record only describes an array. Its values are read with one of `tensors`.")
        return self._bytes_of(record).view(type.dtype.newbyteorder("<")).reshape(record["shape"])

    def statistics(self, record: Record) -> dict[str, Any]:
        """Returns a record's `min`, `max` and `mean`, and its counts `nan` and `inf`.

        The first three are taken over the finite elements, and are None if there are no such elements.
        """
        values = self.read(record)
        finite, nan = values[np.isfinite(values)], np.count_nonzero(np.isnan(values))
        low = high = mean = None
        if finite.size:  # Dividing first keeps the sum from overflowing.
            low, high, mean = finite.min().item(), finite.max().item(), np.divide(finite, finite.size, dtype="f8").sum()
        counts = {"nan": int(nan), "inf": int(values.size - finite.size - nan)}
        return {"min": low, "max": high, "mean": None if mean is None else float(mean), **counts}

    def export(self, folder: str | os.PathLike[str] | None = None) -> list[Path]:
        """Saves each of `tensors` as a .npy file, and returns the paths. No file is ever replaced.

        The default `folder` is `npy` inside the dump's folder. For a single tensor, `folder` may be the name of the
        file.
        """
        target = self.folder / "npy" if folder is None else Path(folder)
        records = self.tensors
        if folder is None and target.is_symlink():
            raise error(target, "it is a link, which may lead out of the dump's folder.")
        if target.suffix == ".npy" and len(records) != 1:
            raise error(target, f"one file holds one tensor, but {len(records)} are selected. Name a folder.")
        paths = [target] if target.suffix == ".npy" else [target / name for name in _file_names(records)]
        for record, path in zip(records, paths):
            contents = io.BytesIO()
            np.save(contents, self.read(record), allow_pickle=False)
            _save(path, contents.getvalue())
        return paths

    def _launches(self) -> Iterator[tuple[Record, list[Record]]]:
        """Yields each launch of the selected kernels, in order, with the records of its scalars and saved tensors."""
        by_task: dict[str, list[Record]] = {}
        for record in self.manifest["tensors"]:
            by_task.setdefault(record["task_id"], []).append(record)
        for launch in self.manifest["args"]:
            if self._keeps(launch, "kernel"):
                yield launch, [*_arguments(launch, "scalars"), *by_task.get(launch["task_id"], ())]

    def first_nan(self) -> Finding | None:
        """Returns the place where a NaN or an infinity first appears, in an array or a scalar, or None."""
        for _, records in self._launches():
            for record in filter(self._keeps, records):
                if not BY_NAME[record["dtype"]].is_float:
                    continue
                values = self.read(record)
                marks = ~np.isfinite(values)
                if marks.any():
                    index, place = _first_marked(marks)
                    return _finding(record, f"{values[index]}{place}", index)
        return None

    def diff(self, other: "Dump | str | os.PathLike[str]", *, rtol: float = 1e-5, atol: float = 1e-6) -> Finding | None:
        """Returns the first difference between two dumps, or None if they agree.

        Launches are paired in order, and the result has the task id of this dump. Floats agree within `atol + rtol *
        abs(other)`, and NaN agrees with NaN. Integers must be equal.

        If there is nothing to compare, this raises `ValueError`. If what was saved agrees, but some tensors were not
        saved, it warns.
        """
        comparison = self._compare(other, rtol, atol)
        if comparison.unsaved:
            warnings.warn(f"{comparison.describe_unsaved()}.", stacklevel=2)
        return comparison.difference

    def _compare(self, other: "Dump | str | os.PathLike[str]", rtol: float, atol: float) -> Comparison:
        """Compares the dumps as `diff` describes, and also counts what it has compared."""
        if not (rtol >= 0 and atol >= 0):
            raise ValueError(f"rtol and atol cannot be negative, but they are {rtol} and {atol}")
        other = copy.copy(other) if isinstance(other, Dump) else load(other)
        other._filters += self._filters
        launches = compared = unsaved = 0
        for ours, theirs in itertools.zip_longest(self._launches(), other._launches()):
            if not self._keeps((ours or theirs)[0], "task_id"):
                continue
            if not (ours and theirs):
                detail = f"only {(self if ours else other).folder} has this launch"
                return Comparison(_finding((ours or theirs)[0], detail))
            if found := _call_difference(ours[0], theirs[0]):
                return Comparison(found)
            launches += 1
            our_records, their_records = dict(_keyed(ours[1])), dict(_keyed(theirs[1]))
            # The roles may differ, as when only one of the two kernels writes to an array.
            expected = dict(_keyed([*_expected_tensors(theirs[0]), *_expected_tensors(ours[0])]))
            both = {key: record for key, record in our_records.items() if key in their_records}
            for key, record in both.items():
                if self._keeps(record):
                    compared += 1
                    if found := _value_difference(
                        record, self.read(record), other.read(their_records[key]), rtol, atol
                    ):
                        return Comparison(found)
            unsaved += sum(self._keeps(record, *_OF_ARGUMENTS) for key, record in expected.items() if key not in both)
        # Filters that match nothing are an error, since "no difference" would mislead. A filter on arguments must match
        # some argument, and any other must match some launch.
        chooses_arguments = any(key in _OF_ARGUMENTS for key, _ in self._filters)
        if not (compared + unsaved if chooses_arguments else launches):
            raise ValueError(f"Nothing was compared: {self._why_nothing()}.")
        return Comparison(None, compared, unsaved)

    def _why_nothing(self) -> str:
        """Returns the reason why a search has found no record."""
        if not (self.manifest["args"] and self._filters):
            return f"{self.folder} has no launch"
        return f"nothing saved in {self.folder} has " + " and ".join(f"{key} {value!r}" for key, value in self._filters)


def _expected_tensors(launch: Record) -> list[Record]:
    """Returns the records of the tensors that a dump would have for this launch if it saved everything."""
    return [array | {"stage": stage} for array in _arguments(launch, "tensors") for stage in _SAVED_AT[array["role"]]]


def _arguments(launch: Record, *kinds: str) -> list[Record]:
    """Returns a launch's "tensors" or "scalars" as records with every key that a filter may test."""
    head = {"task_id": launch["task_id"], "kernel": launch["kernel"], "stage": BEFORE}
    return [{"role": INPUT} | argument | head for kind in kinds for argument in launch[kind]]


def _is_scalar(record: Record) -> bool:
    return "shape" not in record


def _keyed(records: list[Record]) -> Iterator[tuple[Any, Record]]:
    """Yields each record with the key by which it is paired with a record of another dump."""
    return (((record["stage"], _is_scalar(record), record["name"]), record) for record in records)


def _call_difference(ours: Record, theirs: Record) -> Finding | None:
    """Returns a finding if two launches differ in their kernel, or in their arguments' names, dtypes or shapes."""
    if ours["kernel"] != theirs["kernel"]:
        return _finding(ours, f"the other dump has the kernel {theirs['kernel']} here")
    our_arguments, their_arguments = (dict(_keyed(_arguments(each, "tensors", "scalars"))) for each in (ours, theirs))
    for key, record in (their_arguments | our_arguments).items():
        here, there = (
            f"{each[key]['dtype']} {each[key].get('shape', 'scalar')}" if key in each else "absent"
            for each in (our_arguments, their_arguments)
        )
        if here != there:
            return _finding(record | {"task_id": ours["task_id"]}, f"{here} here, {there} in the other dump")
    return None


def _value_difference(record: Record, ours: Any, theirs: Any, rtol: float, atol: float) -> Finding | None:
    """Returns a finding for the first element at which two arrays differ, or None."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return _finding(record, f"{ours.dtype} {ours.shape} here, {theirs.dtype} {theirs.shape} in the other dump")
    with np.errstate(all="ignore"):
        is_float = ours.dtype.kind == "f"
        marks = ~np.isclose(ours.astype("f8"), theirs.astype("f8"), rtol, atol, True) if is_float else ours != theirs
    if not marks.any():
        return None
    index, place = _first_marked(marks)
    return _finding(record, f"{ours[index]!s} against {theirs[index]!s}{place}", index)


def _safe_for_file_name(name: str) -> str:
    """Replaces unsafe characters in `name`, and shortens it, since a file's whole name may have only 255 bytes."""
    return re.sub(r"[^\w.-]", "_", name).encode()[:80].decode(errors="ignore")


def _file_names(records: list[Record]) -> Iterator[str]:
    """Yields a distinct file name for each record."""
    taken: set[str] = set()  # These are in lower case, since some file systems ignore case.
    for record in records:
        kernel, argument = _safe_for_file_name(record["kernel"]), _safe_for_file_name(record["name"])
        stem = f"{int(record['task_id'], 16):06}-{kernel}-{argument}-{record['stage']}"
        name, number = f"{stem}.npy", 1
        while name.lower() in taken:
            number += 1
            name = f"{stem}-{number}.npy"
        taken.add(name.lower())
        yield name


def _save(path: Path, contents: bytes) -> None:
    """Writes a new file. An existing file with the same contents is accepted, and any other is an error."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink() or not path.is_file() or path.read_bytes() != contents:
            with path.open("xb") as file:
                file.write(contents)
    except OSError as problem:
        raise error(path, f"it cannot be written: {problem.strerror}.") from None


def load(folder: str | os.PathLike[str]) -> Dump:
    """Opens the dump in a folder, or raises `DumpError`.

    This executes nothing from the dump, and reads no file outside its folder.
    """
    path = Path(os.path.expanduser(folder))
    return Dump(path.parent if path.name == MANIFEST and not os.path.isdir(path) else path)
