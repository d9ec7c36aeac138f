"""Reads a dump's manifest. The file is not trusted, so every field that the reader uses is validated here."""

import glob
import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from quadrants.dumps._format import FORMAT, LISTS, MANIFEST, ROLES, STAGES, VERSION, DumpError, Record, printable
from quadrants_codegen.ir.types import BY_NAME

_MOST_AXES = 64  # NumPy's limit.


def error(path: Path, cause: str) -> DumpError:
    return DumpError(printable(f"{path}: {cause}"))


def file_in(folder: Path, name: str) -> Path:
    """Returns the path of a regular file in `folder`. Refuses a device, a pipe, and a path that leads elsewhere."""
    path = folder / name
    try:
        if path.resolve().parent != folder.resolve():
            raise error(folder / MANIFEST, f"{name} leads out of the dump's folder.")
        if not path.is_file():
            raise error(path, "it is not a regular file." if path.exists() else "there is no such file.")
    except DumpError:
        raise
    except (OSError, ValueError, RuntimeError) as problem:
        raise error(folder / MANIFEST, f"{name} cannot be opened: {problem}.") from None
    return path


def read_manifest(folder: Path) -> Record:
    """Returns the checked manifest of the dump in `folder`, or raises `DumpError`."""
    ranks = sorted(glob.glob(os.path.join(glob.escape(str(folder)), "rank_*", MANIFEST)))
    if ranks and not os.path.exists(folder / MANIFEST):
        raise error(folder / MANIFEST, f"each MPI rank has its own dump. Choose one, such as {Path(ranks[0]).parent}.")
    path = file_in(folder, MANIFEST)
    try:
        manifest = _parse(path.read_bytes())
    except OSError as problem:
        raise error(path, f"{problem.strerror}.") from None
    except (ValueError, RecursionError) as problem:
        raise error(path, f"it is damaged, or is not JSON: {problem}.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise error(path, f'it is not a Quadrants dump: it lacks "format": "{FORMAT}".')
    if _is_count(version := manifest.get("format_version", 0)) and version > VERSION:
        raise error(path, f"its format version is {version}, newer than this release's {VERSION}. Upgrade Quadrants.")
    if problem_found := _mismatch(manifest, _MANIFEST, "") or _inconsistency(manifest):
        raise error(path, f"it is damaged: {problem_found}.")
    return manifest


def _parse(text: bytes) -> Any:
    """Parses a manifest. If an unfinished one is not valid JSON, the half-written last record of each list is dropped.

    `json` detects a byte order mark and the encoding.
    """
    try:
        return _loads(text)
    except ValueError:
        if not re.match(rb'[^\n]*\n"finished": false', text):
            raise
    # The writer ends each list with a "]" at the start of a line, and a record never contains a line break.
    return _loads(b"\n]".join(map(_without_torn_record, text.split(b"\n]"))))


def _loads(text: bytes) -> Any:
    return json.loads(text, parse_float=_number, parse_constant=_refuse_constant)


def _number(text: str) -> float:
    """Parses a number with a fraction or an exponent. A whole one becomes an int, since some tools write 3 as 3.0."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 and text[0] != "-" else value


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no JSON value")


def _without_torn_record(part: bytes) -> bytes:
    """Removes the last line of a list if it is incomplete, as it is when a process dies while writing it."""
    earlier, _, last = part.rstrip(b" ,").rpartition(b"\n")
    if last.startswith(b"{") or (earlier and not last):
        try:
            json.loads(last)
        except ValueError:
            return earlier.removesuffix(b",")
    return part.rstrip(b" ,")


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**62


def _is_shape(value: Any) -> bool:
    is_list = isinstance(value, list) and len(value) <= _MOST_AXES and all(map(_is_count, value))
    # At 8 bytes a cell, the size must stay below 2**62. NumPy checks the other extents even if one of them is 0.
    return is_list and math.prod(filter(None, value)) < 2**59


# A rule is a description of the valid values, for a message, and the function that tests a value.
_Rule = tuple[str, Callable[[Any], Any]]


def _one_of(*choices: str) -> _Rule:
    return f"one of {', '.join(choices)}", lambda value: value in choices


_COUNT: _Rule = "a count", _is_count
_TEXT: _Rule = "text", lambda value: isinstance(value, str)
_WORD: _Rule = "16 hex digits", lambda value: isinstance(value, str) and re.fullmatch("0x[0-9a-f]{16}", value)
_NAMED = {"arg_index": _COUNT, "name": _TEXT, "dtype": _one_of(*BY_NAME)}
_ARRAY = {**_NAMED, "role": _one_of(*ROLES), "shape": ("a shape", _is_shape)}
_LAUNCH = {"task_id": _WORD, "kernel": _TEXT, "stage": _one_of(*STAGES)}
_MANIFEST = {
    "format_version": ("a version", lambda value: _is_count(value) and value),
    "bin_file": ("a file's name or null", lambda value: value is None or isinstance(value, str)),
    "finished": ("true or false", lambda value: isinstance(value, bool)),
    **dict.fromkeys(("total_args", "total_tensors", "dropped_tensors"), _COUNT),
    "args": [
        {
            **_LAUNCH,
            "source": {"file": _TEXT, "line": _COUNT},
            "tensors": [{**_ARRAY, "buffer_addr": _WORD, "owner_task_id": _WORD}],
            "scalars": [{**_NAMED, "bits": _WORD}],
        }
    ],
    "tensors": [{**_LAUNCH, **_ARRAY, "bin_offset": _COUNT, "bin_size": _COUNT}],
}


def _mismatch(value: Any, schema: Any, place: str) -> str | None:
    """Returns a message about the first part of `value` that does not fit `schema`, or None.

    A schema is a rule, a dict of schemas, or a list that holds the schema of every item. Keys that a schema lacks are
    ignored. `place` is the path to `value`, for the message.
    """
    if isinstance(schema, tuple):
        return None if schema[1](value) else f"{place} must be {schema[0]}, not {repr(value)[:40]}"
    if not isinstance(value, type(schema)):
        return f"{place} must be {'a list' if isinstance(schema, list) else 'an object'}"
    if isinstance(schema, list):
        found = (_mismatch(item, schema[0], f"{place}[{number}]") for number, item in enumerate(value))
    else:
        places = ((key, f"{place}.{key}".lstrip(".")) for key in schema)
        found = (_mismatch(value[key], schema[key], at) if key in value else f"{at} is missing" for key, at in places)
    return next(filter(None, found), None)


def _inconsistency(manifest: Record) -> str | None:
    """Returns a message if fields of the manifest contradict each other, or None."""
    for name in LISTS:
        if manifest["finished"] and manifest[f"total_{name}"] != len(manifest[name]):
            return f"total_{name} is {manifest[f'total_{name}']}, but there are {len(manifest[name])}"
    if manifest["tensors"] and not manifest["bin_file"]:
        return "it has tensors, but no bin_file"
    if any("shape" in scalar or "role" in scalar for launch in manifest["args"] for scalar in launch["scalars"]):
        return "a scalar has the shape or the role of a tensor"
    for number, tensor in enumerate(manifest["tensors"]):
        if tensor["bin_size"] != math.prod(tensor["shape"]) * BY_NAME[tensor["dtype"]].size:
            return f"tensors[{number}].bin_size does not agree with its shape and dtype"
        # The checksum is optional.
        if problem := _mismatch(tensor.get("bin_crc32", 0), _COUNT, f"tensors[{number}].bin_crc32"):
            return problem
    return None
