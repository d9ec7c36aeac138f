"""Hides the IR that a kernel keeps from Python's cycle collector, to shorten the collector's pauses.

A large program keeps hundreds of thousands of nodes. The collector would scan them again and again, and their number
would also set off full collections, each of which takes most of a second in a process that has imported PyTorch.

Only the search for cycles is affected: reference counts work as ever. The IR does have cycles, such as a loop and the
uses of its index, so it is handed back to the collector when its owner dies.
"""

import ctypes
import gc
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from quadrants_codegen.ir.attributes import Buffer, Call, Function, Position, Word
from quadrants_codegen.ir.nodes import Node, Region

_KINDS = frozenset({Node, Buffer, Call, Function, Position, Word, tuple, list})

_TakesObject = ctypes.PYFUNCTYPE(None, ctypes.py_object)
_track = _TakesObject(("PyObject_GC_Track", ctypes.pythonapi))
_untrack = _TakesObject(("PyObject_GC_UnTrack", ctypes.pythonapi))


def untrack(regions: Sequence[Region], owner: object) -> None:
    """Hides all the IR that `regions` reach from the collector, until `owner` dies.

    The IR must not refer to `owner`, which would then never die. The caller holds the compiler's lock.
    """
    hidden: list[Any] = []
    weakref.finalize(owner, _restore, hidden).atexit = False
    # The collector would otherwise scan this long list in place of the IR.
    _untrack(hidden)
    # This is a breadth-first search. An object that is untracked counts as visited.
    level: Sequence[Any] = regions
    while level:
        start = len(hidden)
        for thing in filter(gc.is_tracked, gc.get_referents(*level)):
            if type(thing) in _KINDS:
                _untrack(thing)
                hidden.append(thing)
        level = hidden[start:]


def _restore(hidden: list[Any]) -> None:
    for thing in itertools.filterfalse(gc.is_tracked, hidden):  # Tracking an object twice is a fatal error.
        _track(thing)
