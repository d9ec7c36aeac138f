"""The disk cache of compiled code.

An entry is named by a hash of everything that its code depends on, including the compiler's own source, so it is never
stale. An entry holds a checksum of its name and contents, so a damaged entry is a miss. A folder that cannot be read or
written only causes misses, and never an error.
"""

import contextlib
import functools
import hashlib
import os
import stat
import time
from collections.abc import Callable
from dataclasses import dataclass

import quadrants_codegen
from quadrants._config import Config

_SUFFIX, _PARTIAL_SUFFIX = ".qdcode", ".qdpart"
_CHECKSUM_BYTES = 32
# A temporary file of this age belongs to a process that died while writing it, so trimming may remove it.
_ABANDONED_SECONDS = 3600
# A full cache is trimmed to this share of its limit, so that it is not trimmed again at every write.
_KEPT_SHARE = 0.75


def default_folder() -> str:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(root, "quadrants-jit")


@functools.cache
def compiler_version() -> bytes:
    """Returns a hash of the source that generates and loads code, since a version number would miss edits to it."""
    digest = hashlib.sha256()
    for root in (os.path.dirname(quadrants_codegen.__file__), os.path.dirname(__file__)):
        for folder, folders, names in os.walk(root):
            folders[:] = sorted(set(folders) - {"__pycache__"})
            for name in sorted(names):
                with contextlib.suppress(OSError), open(os.path.join(folder, name), "rb", buffering=0) as file:
                    digest.update(file.read())
    return digest.digest()


def _is_private(status: os.stat_result) -> bool:
    """Returns whether only the current user can write a file. Whoever can write an entry can have their code run."""
    return not hasattr(os, "geteuid") or (
        status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    )


@dataclass(eq=False, repr=False)
class DiskCache:
    """A folder of entries, from which the least recently used are removed when it holds more than `limit` bytes."""

    folder: str | None  # None if the cache is off.
    limit: int
    _size: int | None = None  # The bytes in the folder. This is an estimate, since other processes write there too.

    @staticmethod
    def for_config(config: Config) -> "DiskCache":
        folder = os.path.abspath(os.path.expanduser(config.offline_cache_file_path or default_folder()))
        return DiskCache(folder if config.offline_cache else None, config.offline_cache_max_size_of_files)

    def fetch(self, key: str, make: Callable[[], bytes]) -> bytes:
        """Returns the data that is stored under `key`. After a miss, it stores and returns the result of `make()`."""
        data = self.read(key)
        if data is None:
            data = make()
            self.write(key, data)
        return data

    def read(self, key: str) -> bytes | None:
        return _read(*self._place(self.folder, key)) if self.folder else None

    def write(self, key: str, data: bytes) -> None:
        if self.folder:
            path, name = self._place(self.folder, key)
            with contextlib.suppress(OSError):
                self._write(path, hashlib.sha256(name + data).digest() + data)

    @staticmethod
    def _place(folder: str, key: str) -> tuple[str, bytes]:
        """Returns the path of the entry for `key`, and the hash that names the entry."""
        name = hashlib.sha256(compiler_version() + key.encode(errors="surrogatepass")).digest()
        return os.path.join(folder, name.hex() + _SUFFIX), name

    def entries(self) -> list[tuple[float, int, str]]:
        """Returns the time of last use, the size and the path of each of the cache's files, oldest first."""
        found = []
        with contextlib.suppress(OSError), os.scandir(self.folder or "") as listing:
            for entry in listing:
                with contextlib.suppress(OSError):
                    status = entry.stat()
                    abandoned = time.time() - status.st_mtime > _ABANDONED_SECONDS
                    if entry.name.endswith(_SUFFIX) or (abandoned and entry.name.endswith(_PARTIAL_SUFFIX)):
                        found.append((status.st_mtime, status.st_size, entry.path))
        return sorted(found)

    def trim(self, size: int) -> None:
        """Removes the least recently used entries until at most `size` bytes are left."""
        entries = self.entries()
        self._size = sum(entry[1] for entry in entries)
        for _, nbytes, path in entries:
            # A size of 0 removes every entry, even an empty file.
            if size and self._size <= size:
                break
            with contextlib.suppress(OSError):
                os.unlink(path)
                self._size -= nbytes

    def _write(self, path: str, contents: bytes) -> None:
        """Writes a file atomically, by renaming a temporary one, and trims the cache if it is then too large."""
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        partial = f"{path}.{os.urandom(8).hex()}{_PARTIAL_SUFFIX}"
        try:
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(contents)
            os.replace(partial, path)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(partial)
        self._size = sum(entry[1] for entry in self.entries()) if self._size is None else self._size + len(contents)
        if self._size > self.limit:
            self.trim(int(self.limit * _KEPT_SHARE))


def _read(path: str, name: bytes) -> bytes | None:
    """Returns the data of an entry and marks it as used, or returns None if it is missing, damaged or not private."""
    try:
        with open(path, "rb", buffering=0) as file:
            contents = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    checksum, data = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
    if checksum != hashlib.sha256(name + data).digest():
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return data
