"""The public names of the graph statements: `do_while` loops, parallel sections, checkpoints and `stream_parallel`.

The frontend recognises these functions in a `while` or a `with`, and does not call them.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from quadrants._errors import QuadrantsSyntaxError
from quadrants._lang.trace import state


@dataclass(frozen=True, repr=False)
class GraphStatus:
    """The result of a kernel with checkpoints, which says whether the launch stopped at one, and at which."""

    yielded: bool
    """Whether a checkpoint has ended the launch."""
    checkpoint: int | None
    """That checkpoint's label, as the kernel wrote it."""

    def __repr__(self) -> str:
        label = f", checkpoint={self.checkpoint!r}" if self.yielded else ""
        return f"GraphStatus(yielded={self.yielded}{label})"


GraphStatus.__module__ = "quadrants"


def _refuse_in_kernel(statement: str) -> None:
    if state.trace:
        raise QuadrantsSyntaxError(f"This call must stand alone in its statement, as in `{statement}:`.")


def do_while(condition: Any) -> bool:
    """`while qd.graph.do_while(flag):` runs its body, and then again for as long as the ndarray `flag` is not 0."""
    _refuse_in_kernel("while qd.graph.do_while(flag)")
    return bool(condition)


def parallel_context() -> AbstractContextManager[None]:
    """`with qd.graph.parallel_context():` holds sections that do not depend on each other."""
    _refuse_in_kernel("with qd.graph.parallel_context()")
    return nullcontext()


def parallel() -> AbstractContextManager[None]:
    """`with qd.graph.parallel():` is one section of a `parallel_context`."""
    _refuse_in_kernel("with qd.graph.parallel()")
    return nullcontext()


def stream_parallel() -> AbstractContextManager[None]:
    """`with qd.stream_parallel():` marks a section that may run at the same time as the kernel's other sections."""
    _refuse_in_kernel("with qd.stream_parallel()")
    return nullcontext()


def checkpoint(cp_id: int, yield_on: Any) -> AbstractContextManager[None]:
    """`with qd.checkpoint(label, yield_on=flag):` ends the launch if the ndarray `flag` is not 0 after its body.

    `kernel.resume(..., from_checkpoint=label)` begins a launch at the top of that body.
    """
    _refuse_in_kernel("with qd.checkpoint(label, yield_on=flag)")
    return nullcontext()


def graph_do_while(condition: Any) -> bool:
    """Does the same as `qd.graph.do_while`. This name is deprecated."""
    return do_while(condition)


def graph_parallel_context() -> AbstractContextManager[None]:
    """Does the same as `qd.graph.parallel_context`. This name is deprecated."""
    return parallel_context()


def graph_parallel() -> AbstractContextManager[None]:
    """Does the same as `qd.graph.parallel`. This name is deprecated."""
    return parallel()


DEPRECATED: dict[Any, Any] = {
    graph_do_while: do_while,
    graph_parallel_context: parallel_context,
    graph_parallel: parallel,
}
