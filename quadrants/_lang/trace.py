"""The kernel that this thread is translating to IR."""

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

# Far above real programs, and low enough to refuse a runaway one quickly.
MAX_NESTING = 128
MAX_INLINE_DEPTH = 200
MAX_UNROLL = 100_000
MAX_STATEMENTS = 500_000
MAX_OPERATIONS = 2_000_000
MAX_MATRIX_ENTRIES = 16_384
MAX_LOCAL_BYTES = 256 << 10


@dataclass
class LoopOptions:
    """What `qd.loop_config` asks of the next loop."""

    block_dim: int | None = None
    threads: int | None = None
    serial: bool = False
    vectorise: bool | None = None
    bit_vectorise: bool = False


@dataclass(eq=False, repr=False)
class ParallelLoopState:
    block_dim: int  # As it will be if the loop uses blocks.
    runs_once: bool
    uses_blocks: bool = False
    cells_read: set[Any] = field(default_factory=set)  # Those that all iterations have in common.


class Extension:
    """What a library keeps while one kernel is translated."""

    def __init__(self, trace: "Trace") -> None:
        self.trace = trace

    def finish(self) -> None:
        """Called once the kernel is whole. It may rewrite the IR."""

    def restructure(self) -> None:
        """Called after every `finish` and every check, which need the kernel in the shape in which it was written."""


_Extension = TypeVar("_Extension", bound=Extension)


class _LimitedBuilder(Builder):
    """One statement on large matrices is millions of operations, so counting statements does not bound the work."""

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
        self.operations += 1  # Also for one that folds to a constant, since folding takes as long.
        if self.operations > MAX_OPERATIONS:
            self.count_operation()
        return Builder.emit(self, op, type, args, attr, hints)


class Trace(ABC):
    def __init__(self, name: str, config: Config, target: Target) -> None:
        self.config, self.target = config, target
        self.module = ""  # The name of the one that defines the kernel.
        self.b = _LimitedBuilder()
        self.kernel = Kernel(name, self.b.region)
        self.depth = 0  # How many runtime branches and loops are open.
        self.deepest_nesting = 0  # The most that this and the number of calls have added up to.
        self.open_exits = 0  # How many ways there are to have skipped this point, with `break` and its kin.
        self.parallel: ParallelLoopState | None = None
        self.loop_options = LoopOptions()
        self.calls: list[Position | None] = []  # Where each func that is being traced was called.
        self.storage_names: dict[int, str] = {}  # By identity.
        self.statements = 0
        self.variable_bytes = 0  # In all the vectors and matrices that have been declared.
        self.func_nesting = 0  # As `deepest`, but only since the innermost open func began.
        self.python_calls = 0  # How often the program's own Python has run, which may have changed anything.
        self.context_uses = 0  # How often code has depended on its parallel loop's blocks, or on an extension.
        self.functions: dict[Hashable, Any] = {}  # What each func has become, by signature.
        self.unrolled = 1  # How often the static loops that are open repeat their body.
        self.extensions: dict[type[Extension], Any] = {}
        self.virtual: Any = None  # Its `_sparse.virtual.VirtualBuffers`, once the kernel has used a sparse tree.
        self.can_fail = False  # Whether there is a check, an `assert` or a recursion.
        # For each loop: its body, where its variables are set, their names and values, and the func that holds it.
        self.notes: list[tuple[Region, int, list[tuple[str, Any]], str]] = []
        self._lone_block = ParallelLoopState(1, runs_once=True)
        self._warned: set[tuple[Position | None, str]] = set()

    def extension(self, kind: type[_Extension]) -> _Extension:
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
        """The `ArrayView` through which this kernel reaches a field or an ndarray."""

    @abstractmethod
    def capture(self, name: str, array: Any, form: Any, field: Any) -> Buffer:
        """A buffer for an array that is the same at every launch. `field` is None for a sparse tree's bookkeeping."""

    @abstractmethod
    def use_sparse_trees(self, trees: list[Any], body_for_gradient: Callable[[bool], Region]) -> None:
        """See the members of `Translation`."""

    @abstractmethod
    def attribute(self, owner: Any, name: str) -> Any:
        """An attribute of a Python object: a constant, unless the launch supplies it."""

    @abstractmethod
    def note_global(self, home: Any, name: str, value: Any, is_ours: bool) -> None:
        """Told of each global that the kernel reads, or that one of our own funcs does.

        `home` is the module's namespace, or a cell of a closure.
        """

    @abstractmethod
    def note_item(self, container: Any, key: Any, value: Any) -> None:
        """Told of each item that the kernel takes from a Python object."""

    @abstractmethod
    def guard_attribute(self, owner: Any, name: str) -> None:
        """Has the kernel translated again if this attribute changes, provided that the arguments hold `owner`."""

    @abstractmethod
    def current_view(self, view: Any) -> Any:
        """A `BufferView` that was made in Python, with the bounds of each launch if the arguments hold it."""

    @contextmanager
    def inside(self, region: Region) -> Iterator[Region]:
        """Goes on in a region that may run any number of times."""
        if self.depth >= MAX_NESTING:
            raise QuadrantsUnsupportedError(f"Branches and loops are nested deeper than the limit of {MAX_NESTING}.")
        self.depth += 1
        try:
            with self.b.into(region):
                yield region
        finally:
            self.depth -= 1

    def check(self, condition: Node, *parts: str | Node) -> None:
        """Fails the launch with a message where `condition` does not hold."""
        b = self.b
        if condition.op is not ops.CONST or not condition.attr:
            fields = tuple(part for part in parts if isinstance(part, Node))
            message = Message(tuple(part if isinstance(part, str) else (part.type, "") for part in parts), b.position)
            self.can_fail = True
            with b.when(b(ops.NOT, condition)):
                b.emit(ops.FAIL, args=fields, attr=message)

    def blocks(self) -> ParallelLoopState:
        """The parallel loop, whose iterations from now on form blocks. Serial code is one block of one thread."""
        loop = self.parallel or self._lone_block
        loop.uses_blocks = True
        self.context_uses += 1
        return loop

    def barrier(self) -> None:
        if self.parallel is None:
            return
        self.blocks()
        message = Message(("Only some threads of the block reached this barrier.",), self.b.position)
        self.b.emit(ops.BLOCK_BARRIER, attr=message if self.config.debug else None)

    def warn(self, text: str, category: type[Warning] = UserWarning) -> None:
        position = self.b.position
        if (position, text) not in self._warned:
            self._warned.add((position, text))
            _hooks.warn_at(position, text, category, self.module)


class _ThreadState(threading.local):
    trace: Trace | None = None


state = _ThreadState()


OutsideKernel = also(QuadrantsSyntaxError, AssertionError)  # Upstream raises an AssertionError.


def tracing(user: str = "A kernel's value") -> Trace:
    trace = state.trace
    if trace is None:
        raise OutsideKernel(f"{user} can only be used inside a @qd.kernel or a @qd.func.")
    return trace


def current_region() -> Region | None:
    return state.trace.b.region if state.trace else None


def check_changeable(made_in: Region | None) -> None:
    """A value that is in no variable changes while compiling, which is right only where it was made."""
    if made_in is not current_region() and state.trace:
        raise QuadrantsSyntaxError(
            "This is a parameter, a global or a temporary, and cannot change here. Copy it to a variable."
        )
