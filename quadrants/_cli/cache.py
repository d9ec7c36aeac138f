"""Show the disk cache of compiled kernels, or clear it."""

import argparse
import sys

from quadrants._config import make_config
from quadrants._devices.cache import DiskCache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    parser.add_argument("--clear", dest="clear", action="store_true", help="the same as `clear`")
    parser.add_argument("--path", help="a folder that was given to qd.init as offline_cache_file_path")


def run(options: argparse.Namespace) -> int:
    config = make_config({"offline_cache": True, "offline_cache_file_path": options.path}, lambda note: None)
    cache = DiskCache.for_config(config)
    clears = options.clear or options.action == "clear"
    if clears:
        cache.trim(0)
    entries = cache.entries()
    size = sum(nbytes for _, nbytes, _ in entries)
    print(f"{cache.folder}: {len(entries)} entries, {size / 2**20:.1f} MiB of at most {cache.limit / 2**20:.0f} MiB")
    if clears and entries:
        print("Some entries could not be removed. Is the folder read-only?", file=sys.stderr)
        return 1
    return 0
