"""Early exits from a func or a loop, such as `return`, or `break` in an unrolled loop.

An exit that is decided while compiling only stops the tracing. An exit under a runtime condition needs a jump, so the
code that it skips is wrapped in a labelled region:

    if x < 0:               labelled L:
        return         ->       if x < 0: leave L
    a[i] = x                    store a[i], x
"""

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
    """A context manager around code that may be left early. `take` jumps to the end of that code.

    Afterwards, `is_labelled` says whether a jump remained, so that the code had to be wrapped in a labelled region.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace, self._b, self._label = trace, trace.b, Label()
        self._leaves: list[Node] = []
        self.is_labelled = False

    def __enter__(self) -> "EarlyExit":
        self._start = len(self._b.region)
        return self

    def take(self) -> None:
        """Emits a jump to the end of the `with` statement. The caller must then raise `Unreachable`."""
        self._leaves.append(self._b.emit(ops.LEAVE, attr=self._label))
        self._trace.open_exits += 1

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> bool:
        self._trace.open_exits -= len(self._leaves)
        if not self._leaves or kind not in (None, Unreachable):
            return False
        region = self._b.region
        if region[-1] is self._leaves[-1]:  # A jump from the very end to the end is not needed.
            region.pop()
            self._leaves.pop()
        if self._leaves:
            self.is_labelled = True
            body = region[self._start :]
            region[self._start :] = [Node(ops.LABELLED, void, (), self._label, (body,), self._b.position)]
        # This swallows `Unreachable`, since a jump reaches the code that follows.
        return True
