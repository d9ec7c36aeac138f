"""Dumps, which record what kernels were given and what they wrote. `qd.dump` makes one, and `load` opens it."""

from quadrants.dumps._format import DumpError
from quadrants.dumps._reader import Dump, Finding, load
from quadrants.dumps._recorder import dump

__all__ = ["Dump", "DumpError", "Finding", "dump", "load"]
