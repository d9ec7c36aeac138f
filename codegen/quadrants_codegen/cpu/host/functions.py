"""The builder of one host function's body: its control flow, variables, calls and accesses to memory."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from quadrants_codegen.cpu.host import ops as host_ops
from quadrants_codegen.cpu.processor import Processor
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Label
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Node, const
from quadrants_codegen.ir.ops import Op
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import Type, i64, void

Value = Term | int  # A Python number is an `i64`, unless the place where it is used has another type.


class MutableTerm(Term):
    """A local variable. Each use of it as a term loads its current value."""

    def __init__(self, b: Builder, initial: Node) -> None:
        self.b, self.type, self._slot = b, initial.type, b.variable("variable", initial)

    @property
    def node(self) -> Node:  # type: ignore[override]
        return self.b.load(self._slot)

    def set(self, value: Value) -> None:
        self.b.store(self._slot, value.node if isinstance(value, Term) else value)


class HostFunction:
    """A host function while its body is being emitted."""

    def __init__(self, name: str, result: Type, processor: Processor) -> None:
        self.name, self.processor, self.b = name, processor, Builder()
        self.callees: dict[str, Any] = {}  # The definitions of the host functions that this one calls, by name.
        # The IR has `return` only as a function's last node, so an early return sets the result and leaves to there.
        self.end = Label()
        self.result = None if result is void else self.variable(self.term(0, result))

    def term(self, value: Value, type: Type = i64) -> Term:
        """Returns a term as it is, and a Python number as a constant of that type."""
        return value if isinstance(value, Term) else Term(self.b, const(type, value))

    def emit(self, op: Op, type: Type, *operands: Value, attr: Any = None) -> Term:
        return Term(self.b, self.b.emit(op, type, tuple(self.term(operand).node for operand in operands), attr))

    def variable(self, initial: Value) -> MutableTerm:
        return MutableTerm(self.b, self.term(initial).node)

    def call(self, function: str | Term, *arguments: Value, result: Type = i64) -> Term:
        """Calls a C function, which is given by its name or its address, and must not be variadic."""
        op = host_ops.EXTERN_VOID if result is void else host_ops.EXTERN
        if isinstance(function, Term):
            return self.emit(op, result, function, *arguments)
        return self.emit(op, result, *arguments, attr=function)

    # ------------------------------------------------------------ memory

    def peek(self, address: Term, type: Type = i64) -> Term:
        """Loads the value at an address."""
        return self.emit(host_ops.PEEK, type, address)

    def poke(self, address: Term, value: Value) -> None:
        """Stores a value at an address."""
        self.emit(host_ops.POKE, void, address, value)

    def reserve(self, nbytes: Value, alignment: int = 16) -> Term:
        """Returns the address of uninitialised memory on the stack, which lasts until the function returns."""
        return self.emit(host_ops.RESERVE, i64, nbytes, attr=alignment)

    def global_variable(self, name: str, nbytes: int) -> Term:
        """Returns the address of the module's variable with this name, which starts as zeros."""
        return self.emit(host_ops.ADDRESS_OF, i64, attr=host_ops.GlobalVariable(name, nbytes))

    def function_address(self, name: str) -> Term:
        """Returns the address of a function that the module exports."""
        return self.emit(host_ops.ADDRESS_OF, i64, attr=name)

    def pause(self) -> None:
        """Tells the processor that this thread is spinning, so that it favours other threads on the same core."""
        self.emit(host_ops.PAUSE, void)

    # ------------------------------------------------------------ control flow

    def when(self, condition: Term) -> AbstractContextManager[Node]:
        return self.b.when(condition.node)

    def otherwise(self, branch: Node) -> AbstractContextManager[object]:
        return self.b.otherwise(branch)

    @contextmanager
    def count(self, begin: Value, end: Value) -> Iterator[Term]:
        """Emits a loop over `range(begin, end)`, and gives its index."""
        with self.b.count(self.term(begin).node, self.term(end).node) as index:
            yield Term(self.b, index)

    def loop(self) -> AbstractContextManager[object]:
        """Emits a loop that repeats until it is left."""
        return self.b.loop()

    def break_if(self, condition: Term) -> None:
        self.b.exit_if(condition.node)

    @contextmanager
    def labelled(self) -> Iterator[Label]:
        """Emits a region that `leave` can end early, and gives its label."""
        with self.b.labelled(label := Label()):
            yield label

    def leave(self, label: Label) -> None:
        self.b.emit(ops.LEAVE, attr=label)

    def leave_if(self, condition: Term, label: Label) -> None:
        self.b.exit_if(condition.node, ops.LEAVE, label)

    def return_(self, value: Value = 0) -> None:
        """Returns from the host function. A function without a result ignores the value."""
        if self.result is not None:
            self.result.set(value)
        self.leave(self.end)

    def return_if(self, condition: Term, value: Value = 0) -> None:
        with self.when(condition):
            self.return_(value)
