"""Writes a dump so that its manifest is complete JSON at every moment, in time that is linear in its size.

Each of the manifest's two lists ends in spare *room*, which is filled with spaces, and new records overwrite that room
in place. When the room runs out, the manifest is replaced by one with about twice the size. The counts are on a line of
fixed width, so they are overwritten in place too.
"""

import contextlib
import json
import os
import zlib
from io import FileIO
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from quadrants._errors import also
from quadrants.dumps._format import BYTES, FORMAT, LISTS, MANIFEST, VERSION, DumpError, Record

_LEAST_ROOM = 2048
# The bytes of the line that holds `DumpWriter.state`.
_STATE_WIDTH = 192

_Exists = also(DumpError, FileExistsError, pickles_whole=True)


def _write(file: FileIO, position: int, data: Any) -> None:
    """Writes all of `data` at `position`. An unbuffered write may take only a part at a time."""
    file.seek(position)
    remaining = memoryview(data)
    while remaining:
        remaining = remaining[file.write(remaining) :]


class DumpWriter:
    """The open files of one dump. Once they are open, a failure is an `OSError`, and leaves the dump readable."""

    def __init__(self, folder: Path, rank: int | None, has_bytes: bool) -> None:
        self.path, self.nbytes = folder / MANIFEST, 0
        constants = {
            "format": FORMAT,
            "format_version": VERSION,
            "rank": rank,
            "bin_file": BYTES if has_bytes else None,
        }
        # The manifest's first line is this JSON object without its closing brace.
        self._head = f"{json.dumps(constants)[:-1]},\n".encode()
        self.state = {"finished": False, "total_args": 0, "total_tensors": 0, "dropped_tensors": 0, "dropped_bytes": 0}
        # For each list: the offsets at which its records begin and end, and at which its room ends.
        self._spans = dict.fromkeys(LISTS, (0, 0, 0))
        if any(os.path.lexists(folder / name) for name in (MANIFEST, BYTES)):
            raise _Exists(f"{self.path}: there is a dump here already. Remove it, or choose another folder.")
        try:
            with contextlib.ExitStack() as undo:
                folder.mkdir(parents=True, exist_ok=True)
                self._file = self._create(self.path, undo)
                self._bytes = self._create(folder / BYTES, undo) if has_bytes else None
                self._replace(dict.fromkeys(LISTS, _LEAST_ROOM))
                undo.pop_all()
        except OSError as error:
            cause = "a file is in the way" if folder.is_file() else error.strerror
            raise DumpError(f"{self.path}: cannot start a dump: {cause}.") from None

    @staticmethod
    def _create(path: Path, undo: contextlib.ExitStack) -> FileIO:
        """Creates a file that must not exist yet, and has `undo` close and remove it."""
        file = FileIO(path, "x+")
        undo.callback(path.unlink)
        return undo.enter_context(file)

    def _state_line(self) -> bytes:
        return f"{json.dumps(self.state)[1:-1]},".ljust(_STATE_WIDTH).encode()

    def _replace(self, room: dict[str, int]) -> None:
        """Replaces the manifest atomically by a copy that has `room[name]` spare bytes after each list."""
        old = self.path.read_bytes()
        new = bytearray(self._head + self._state_line())
        spans = {}
        for name, (begin, end, _) in self._spans.items():
            new += f'\n"{name}": ['.encode()
            spans[name] = len(new), len(new) + end - begin, len(new) + end - begin + room[name]
            new += old[begin:end] + b" " * room[name] + (b"\n]}\n" if name == LISTS[-1] else b"\n],")
        draft = self.path.with_suffix(f".{os.getpid()}.tmp")
        try:
            draft.write_bytes(new)
            self._file.close()  # Windows cannot replace a file that is open.
            try:
                os.replace(draft, self.path)
                self._spans = spans
            finally:
                self._file = FileIO(self.path, "r+")
        finally:
            draft.unlink(missing_ok=True)

    def append(self, name: str, record: Record) -> None:
        """Adds a record to the list `name`."""
        separator = "," if self.state[f"total_{name}"] else ""
        text = f"{separator}\n{json.dumps(record, allow_nan=False)}".encode()
        if self._spans[name][1] + len(text) > self._spans[name][2]:
            # Each list gets as much room as it already fills, so the cost of all replacements is linear.
            self._replace({key: end - begin + len(text) + _LEAST_ROOM for key, (begin, end, _) in self._spans.items()})
        begin, end, limit = self._spans[name]
        _write(self._file, end, text)
        self._spans[name] = begin, end + len(text), limit
        self.count(**{f"total_{name}": 1})

    def count(self, **amounts: int) -> None:
        """Adds `amounts` to the counters of those names, and rewrites their line in the manifest."""
        for name, amount in amounts.items():
            self.state[name] += amount
        _write(self._file, len(self._head), self._state_line())

    def append_tensor(self, record: Record, values: NDArray[Any]) -> None:
        """Saves an array's contents, and only then its record, so that no record points past the end of the file."""
        assert self._bytes
        data = values.astype(values.dtype.newbyteorder("<"), "C", copy=False).reshape(-1).view("u1")
        place = {"bin_offset": self.nbytes, "bin_size": data.size, "bin_crc32": zlib.crc32(data.data)}
        try:
            _write(self._bytes, self.nbytes, data)
            self.append("tensors", record | place)
        except OSError:
            self._bytes.truncate(self.nbytes)
            raise
        self.nbytes += data.size

    def close(self, is_finished: bool) -> None:
        """Closes the files. If `is_finished`, the manifest says so and loses its room, unless the disk is too full."""
        if is_finished:
            self.state["finished"] = True
            with contextlib.suppress(OSError):
                self.count()
                self._replace(dict.fromkeys(LISTS, 0))
        for file in filter(None, (self._file, self._bytes)):
            file.close()
