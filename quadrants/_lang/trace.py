"""The state of tracing: the kernel whose IR this thread is building.

Operators on runtime values have no other way to reach the IR's builder, so the current `Trace` is kept in the
thread-local `state`, and `tracing()` returns it.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from quadrants import _hooks
from quadrants._config import Config
from quadrants._errors import QuadrantsSyntaxError, QuadrantsUnsupportedError, also
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Message, Position
from quadrants_codegen.ir.builder import Builder, Hints
from quadrants_codegen.ir.nodes import Kernel, Node, Region
from quadrants_codegen.ir.types import Type, void
from quadrants_codegen.target import Target

# These limits are far above what real programs need, and low enough to refuse a runaway program quickly.
MAX_NESTING = 128
MAX_INLINE_DEPTH = 200
MAX_UNROLL = 100_000
MAX_STATEMENTS = 500_000
MAX_OPERATIONS = 2_000_000
MAX_MATRIX_ENTRIES = 16_384
MAX_LOCAL_BYTES = 256 << 10


@dataclass
class LoopOptions:
    """The options that `qd.loop_config` has set for the next loop."""

    block_dim: int | None = None
    threads: int | None = None
    serial: bool = False
    vectorise: bool | None = None
    bit_vectorise: bool = False


@dataclass(eq=False, repr=False)
class ParallelLoopState:
    """What tracing has learnt about the parallel loop that is open."""

    block_dim: int  # This applies only if the loop turns out to use blocks.
    # Whether the bounds are constants that give at most one iteration.
    runs_once: bool
    uses_blocks: bool = False
    # The cells that every iteration reads, for the warning about lost updates.
    cells_read: set[Any] = field(default_factory=set)


class Extension:
    """State that a library keeps while one kernel is traced, with hooks that run at the end. See `Trace.extension`."""

    def __init__(self, trace: "Trace") -> None:
        self.trace = trace

    def finish(self) -> None:
        """Runs once the whole kernel has been traced. It may rewrite the IR."""

    def restructure(self) -> None:
        """Runs last, after every `finish` and `check_kernel`'s checks, which need the kernel as it was written."""


_Extension = TypeVar("_Extension", bound=Extension)


class _LimitedBuilder(Builder):
    """An IR builder that refuses to emit too many operations.

    Counting statements would not bound the work, since one statement on large matrices can be millions of operations.
    """

    operations = 0

    def count_operation(self, count: int = 1) -> None:
        self.operations += count
        if self.operations > MAX_OPERATIONS:
            raise QuadrantsUnsupportedError(
                "With its funcs inlined, its static loops unrolled and its vectors and matrices split into scalars, "
                f"this kernel exceeds the limit of {MAX_OPERATIONS:,} operations. Use loops without qd.static, and "
                "keep large vectors and matrices in a field or an ndarray."
            )

    def emit(
        self, op: ops.Op, type: Type = void, args: tuple[Node, ...] = (), attr: Any = None, hints: Hints = ()
    ) -> Node:
        self.operations += 1  # An op that folds to a constant counts too, since folding takes as long.
        if self.operations > MAX_OPERATIONS:
            self.count_operation()
        return Builder.emit(self, op, type, args, attr, hints)


class Trace(ABC):
    """The state of one kernel while it is traced: the IR's builder `b`, the open control flow, and counts for limits.

    The abstract methods need the kernel's arguments, which this layer does not know. The frontend's `KernelTrace`
    implements them.
    """

    def __init__(self, name: str, config: Config, target: Target) -> None:
        self.config, self.target = config, target
        self.module = ""  # The name of the Python module that defines the kernel.
        self.b = _LimitedBuilder()
        self.kernel = Kernel(name, self.b.region)
        self.depth = 0  # How many runtime branches and loops are open.
        self.deepest_nesting = 0  # The greatest value so far of `depth + len(calls)`.
        self.open_exits = 0  # How many earlier jumps, such as a `return` under an `if`, may skip this position.
        # The parallel loop that is open, if any.
        self.parallel: ParallelLoopState | None = None
        self.loop_options = LoopOptions()
        self.calls: list[Position | None] = []  # Where each func that is being traced was called.
        self.storage_names: dict[int, str] = {}  # The name that messages use for each field, by its id.
        self.statements = 0
        self.variable_bytes = 0  # The size of all the vectors, matrices and local arrays that have been declared.
        self.func_nesting = 0  # As `deepest_nesting`, but only since the innermost open func began.
        self.python_calls = 0  # How many calls of plain Python may have had effects. See `purity.py`.
        self.context_uses = 0  # How often code has used blocks or an extension. A func that does so is not outlined.
        self.functions: dict[Hashable, Any] = {}  # The `TracedFunc` for each func and signature.
        self.unrolled = 1  # How often the static loops that are open repeat their body.
        self.extensions: dict[type[Extension], Any] = {}
        self.virtual: Any = None  # The `VirtualBuffers` of `_sparse`, once the kernel has used a sparse tree.
        self.can_fail = False  # Whether there is a check, an `assert` or a recursion.
        # For each loop: its body, the index in the body at which its variables are set, their names and values, and the
        # name of the func that holds it.
        self.notes: list[tuple[Region, int, list[tuple[str, Any]], str]] = []
        self.may_wrap: set[Node] = set()  # The integer operations that debug mode must not check for overflow.
        # `blocks` returns this for serial code.
        self._lone_block = ParallelLoopState(1, runs_once=True)
        self._warned: set[tuple[Position | None, str]] = set()

    def extension(self, kind: type[_Extension]) -> _Extension:
        """Returns this kernel's instance of an extension, which is made on first use."""
        self.context_uses += 1
        if kind not in self.extensions:
            self.extensions[kind] = kind(self)
        return self.extensions[kind]  # type: ignore[no-any-return]

    def count_statements(self, count: int) -> None:
        self.statements += count
        if self.statements > MAX_STATEMENTS:
            raise QuadrantsUnsupportedError(
                f"With its funcs inlined and its static loops unrolled, this kernel exceeds the limit of "
                f"{MAX_STATEMENTS:,} statements."
            )

    @abstractmethod
    def view_of(self, storage: Any) -> Any:
        """Returns the `ArrayView` through which this kernel reaches a field or an ndarray."""

    @abstractmethod
    def capture(self, name: str, array: Any, form: Any, field: Any) -> Buffer:
        """Returns a buffer for an array that is the same at every launch.

        `field` is None for a sparse tree's bookkeeping.
        """

    @abstractmethod
    def use_sparse_trees(self, trees: list[Any], body_for_gradient: Callable[[bool], Region]) -> None:
        """Records the sparse trees that the kernel uses, and how to get the body that reverse mode differentiates."""

    @abstractmethod
    def attribute(self, owner: Any, name: str) -> Any:
        """Returns what the kernel sees of a Python object's attribute: a constant, unless each launch supplies it."""

    @abstractmethod
    def note_global(self, home: Any, name: str, value: Any, is_ours: bool) -> None:
        """Records that the kernel has read a global. `is_ours` says that one of this package's own funcs read it.

        `home` is the module's namespace, or a cell of a closure.
        """

    @abstractmethod
    def note_item(self, container: Any, key: Any, value: Any) -> None:
        """Records that the kernel has read an item of a Python object."""

    @abstractmethod
    def guard_attribute(self, owner: Any, name: str) -> None:
        """Adds a guard that an attribute keeps its value, provided that `owner` is inside the arguments."""

    @abstractmethod
    def current_view(self, view: Any) -> Any:
        """Returns the kernel's version of a `BufferView` from Python.

        If the arguments hold that view, each launch passes its array and its bounds.
        """

    @contextmanager
    def inside(self, region: Region) -> Iterator[Region]:
        """Emits into `region`, the body of a runtime branch or loop, for the duration of a `with` statement."""
        if self.depth >= MAX_NESTING:
            raise QuadrantsUnsupportedError(f"Branches and loops are nested deeper than the limit of {MAX_NESTING}.")
        self.depth += 1
        try:
            with self.b.into(region):
                yield region
        finally:
            self.depth -= 1

    def check(self, condition: Node, *parts: str | Node) -> None:
        """Emits a check that fails the launch unless `condition` holds.

        `parts` are the text and the values of its message.
        """
        b = self.b
        if condition.op is not ops.CONST or not condition.attr:
            fields = tuple(part for part in parts if isinstance(part, Node))
            message = Message(tuple(part if isinstance(part, str) else (part.type, "") for part in parts), b.position)
            self.can_fail = True
            with b.when(b(ops.NOT, condition)):
                b.emit(ops.FAIL, args=fields, attr=message)

    def blocks(self) -> ParallelLoopState:
        """Marks the open parallel loop as one that uses blocks, and returns it.

        Serial code is one block of one thread.
        """
        loop = self.parallel or self._lone_block
        loop.uses_blocks = True
        self.context_uses += 1
        return loop

    def barrier(self) -> None:
        """Emits a block barrier. Serial code needs none."""
        if self.parallel is None:
            return
        self.blocks()
        message = Message(("Only some threads of the block reached this barrier.",), self.b.position)
        self.b.emit(ops.BLOCK_BARRIER, attr=message if self.config.debug else None)

    def warn(self, text: str, category: type[Warning] = UserWarning) -> None:
        """Gives a warning at the current source position, unless this kernel has already given it there."""
        position = self.b.position
        if (position, text) not in self._warned:
            self._warned.add((position, text))
            _hooks.warn_at(position, text, category, self.module)


class _ThreadState(threading.local):
    """The trace that each thread has open, if any."""

    trace: Trace | None = None


state = _ThreadState()


OutsideKernel = also(QuadrantsSyntaxError, AssertionError)  # Upstream raises an AssertionError.


def tracing(user: str = "A kernel's value") -> Trace:
    """Returns the current trace. Outside a kernel, it raises an error that names `user` as the thing that needs one."""
    trace = state.trace
    if trace is None:
        raise OutsideKernel(f"{user} can only be used inside a @qd.kernel or a @qd.func.")
    return trace


def current_region() -> Region | None:
    return state.trace.b.region if state.trace else None


def check_changeable(made_in: Region | None) -> None:
    """Raises unless a vector or a struct that is in no variable may be changed at the current position.

    Such a value changes while compiling, whether or not the code runs. That is right only in `made_in`, the region in
    which the value was made.
    """
    if made_in is not current_region() and state.trace:
        raise QuadrantsSyntaxError(
            "This is a parameter, a global or a temporary, and cannot change here. Copy it to a variable."
        )
