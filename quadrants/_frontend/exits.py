"""Leaving a func or an unrolled loop early. That needs a `labelled` in the IR only if it happens at run time."""

from types import TracebackType

from quadrants._lang.trace import Trace
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Label
from quadrants_codegen.ir.nodes import Node
from quadrants_codegen.ir.types import void


class Unreachable(Exception):
    """Raised to stop tracing dead code, after a `return`, `break` or `continue`.

    Tracing resumes at the end of the enclosing runtime branch or loop, or after an `EarlyExit` that has been taken.
    """


class EarlyExit:
    """A stretch of code, and the point just after it."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._b, self._label = trace, trace.b, Label()
        self._leaves: list[Node] = []
        self.is_labelled = False

    def __enter__(self) -> "EarlyExit":
        self._start = len(self._b.region)
        return self

    def take(self) -> None:
        self._leaves.append(self._b.emit(ops.LEAVE, attr=self._label))
        self._trace.open_exits += 1

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> bool:
        self._trace.open_exits -= len(self._leaves)
        if not self._leaves or kind not in (None, Unreachable):
            return False
        region = self._b.region
        if region[-1] is self._leaves[-1]:
            region.pop()
            self._leaves.pop()
        if self._leaves:
            self.is_labelled = True
            region[self._start :] = [
                Node(ops.LABELLED, void, (), self._label, (region[self._start :],), self._b.position)
            ]
        return True
