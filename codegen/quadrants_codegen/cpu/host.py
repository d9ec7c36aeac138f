"""Host functions: the runtime's own native code, which is written in the IR and compiled like a task.

A host function takes 64-bit words and returns one. It may call C functions and access memory at any address, which
kernels may not. An address is an `i64`, and every 64-bit platform passes one of those as it passes a pointer.
"""

import ctypes
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from quadrants_codegen.cpu.conventions import FEW_PASSES
from quadrants_codegen.cpu.processor import Processor
from quadrants_codegen.cpu.target import CpuTarget
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Label
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Kernel, Node, Property, const
from quadrants_codegen.ir.ops import Effect, Op
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import Type, i64, signed, unsigned, void
from quadrants_codegen.llvm.emitter import LlvmEmitter, llvm_type
from quadrants_codegen.target import Lowering

# These call the C function that the attribute names. Without a name, the first operand is the function's address.
EXTERN = Op("extern", Effect.ACTION, attribute=(str, type(None)))
EXTERN_VOID = Op("extern_void", Effect.ACTION, result=void, attribute=(str,))
PEEK = Op("peek", Effect.ACTION, 1)  # (address): the value that is stored there.
POKE = Op("poke", Effect.ACTION, 2, result=void)  # (address, value)
RESERVE = Op("reserve", Effect.ACTION, 0, result=i64, attribute=(int,))  # The address of so many bytes on the stack.

Value = Term | int  # A Python number is an `i64`.


class Variable(Term):
    """A term that stands for the current value of a slot."""

    def __init__(self, b: Builder, initial: Node) -> None:
        self.b, self.type, self._slot = b, initial.type, b.variable("variable", initial)

    @property
    def node(self) -> Node:  # type: ignore[override]
        return self.b.load(self._slot)

    def set(self, value: Value) -> None:
        self.b.store(self._slot, value.node if isinstance(value, Term) else value)


class HostFunction:
    """Builds one function, in terms."""

    def __init__(self, name: str, arity: int) -> None:
        self.name, self.b = name, Builder()
        self.parameters = [Term(self.b, self.b.emit(ops.PARAMETER, i64, attr=number)) for number in range(arity)]

    def _emit(self, op: Op, type: Type, operands: tuple[Value, ...], attr: Any = None) -> Term:
        return Term(self.b, self.b.emit(op, type, tuple(map(_node, operands)), attr))

    def call(self, function: str | Term, *arguments: Value, result: Type = i64) -> Term:
        """`function` is a name or an address. It must not be variadic."""
        if isinstance(function, Term):
            return self._emit(EXTERN, result, (function, *arguments))
        return self._emit(EXTERN_VOID if result is void else EXTERN, result, arguments, function)

    def peek(self, address: Term, type: Type = i64) -> Term:
        return self._emit(PEEK, type, (address,))

    def poke(self, address: Term, value: Value) -> None:
        self._emit(POKE, void, (address, value))

    def reserve(self, nbytes: int) -> Term:
        return self._emit(RESERVE, i64, (), nbytes)

    def variable(self, initial: Value) -> Variable:
        return Variable(self.b, _node(initial))

    def when(self, condition: Term) -> AbstractContextManager[Node]:
        return self.b.when(condition.node)

    def otherwise(self, branch: Node) -> AbstractContextManager[object]:
        return self.b.otherwise(branch)

    @contextmanager
    def count(self, begin: Value, end: Value) -> Iterator[Term]:
        with self.b.count(_node(begin), _node(end)) as index:
            yield Term(self.b, index)

    def loop(self) -> AbstractContextManager[object]:
        return self.b.loop()

    def break_if(self, condition: Term) -> None:
        self.b.exit_if(condition.node)

    @contextmanager
    def labelled(self) -> Iterator[Label]:
        with self.b.labelled(label := Label()):
            yield label

    def leave(self, label: Label) -> None:
        self.b.emit(ops.LEAVE, attr=label)

    def leave_if(self, condition: Term, label: Label) -> None:
        self.b.exit_if(condition.node, ops.LEAVE, label)

    def finish(self, result: Term, processor: Processor) -> str:
        """Returns `result` from the function, and gives the LLVM module that defines it."""
        self._emit(ops.RETURN, void, (result,))
        lowering = Lowering(CpuTarget(processor))
        kernel = Kernel(self.name, self.b.region, properties=frozenset({Property.FUNCTION, Property.LEGAL}))
        lowering.check(kernel, "building a host function")
        emitter = _HostEmitter(lowering)
        emitter.region(kernel.body)
        parameters = ", ".join(f"i64 %parameter{number}" for number in range(len(self.parameters)))
        function = f"define i64 @{self.name}({parameters}) nounwind {{\n{emitter.body()}\n}}"
        return FEW_PASSES + "\n".join([function, *emitter.declarations.values()])


def _node(value: Value) -> Node:
    return value.node if isinstance(value, Term) else const(i64, value)


class Record:
    """A C structure at an address that is known at run time. Each field is read and written as an `i64`."""

    def __init__(self, f: HostFunction, layout: type[ctypes.Structure], address: Term) -> None:
        self.f, self.layout, self.address = f, layout, Term(f.b, address.node)

    def place(self, name: str) -> Term:
        """The address of a field."""
        return self.address + int(getattr(self.layout, name).offset)

    def _type(self, name: str) -> Type:
        kind = {field[0]: field[1] for field in self.layout._fields_}[name]
        return (signed if getattr(kind, "_type_", "") in tuple("bhilq") else unsigned)(8 * ctypes.sizeof(kind))

    def __getitem__(self, name: str) -> Term:
        return self.f.peek(self.place(name), self._type(name)).cast(i64)

    def __setitem__(self, name: str, value: Value) -> None:
        self.f.poke(self.place(name), Term(self.f.b, _node(value)).cast(self._type(name)))


class _HostEmitter(LlvmEmitter):
    def word(self, number: int) -> str:
        raise TypeError("A host function has no argument pack.")

    def base_address(self, buffer: Buffer) -> str:
        raise TypeError("A host function has only local buffers.")

    def _pointer(self, address: str) -> str:
        return self.assign(f"inttoptr i64 {address} to ptr")

    def emit_parameter(self, node: Node, args: list[str]) -> str:
        return f"%parameter{node.attr}"

    def emit_return(self, node: Node, args: list[str]) -> None:
        self.do(f"ret i64 {args[0]}")

    def emit_peek(self, node: Node, args: list[str]) -> str:
        return self.assign(f"load {llvm_type(node.type)}, ptr {self._pointer(args[0])}")

    def emit_poke(self, node: Node, args: list[str]) -> None:
        self.do(f"store {llvm_type(node.args[1].type)} {args[1]}, ptr {self._pointer(args[0])}")

    def emit_reserve(self, node: Node, args: list[str]) -> str:
        return self.assign(f"ptrtoint ptr {self.alloca(f'[{node.attr} x i8], align 16')} to i64")

    def emit_extern(self, node: Node, args: list[str]) -> str:
        operands = [f"{llvm_type(operand.type)} {name}" for operand, name in zip(node.args, args)]
        result = "void" if node.type is void else llvm_type(node.type)
        if node.attr:
            return self.call(result, node.attr, *operands)
        return self.assign(f"call {result} {self._pointer(args[0])}({', '.join(operands[1:])})")

    emit_extern_void = emit_extern
