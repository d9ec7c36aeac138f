"""Emits host functions as an LLVM module."""

from collections.abc import Mapping, Sequence
from typing import Any

from quadrants_codegen.cpu.conventions import FEW_PASSES
from quadrants_codegen.cpu.host.definitions import HostDefinition
from quadrants_codegen.cpu.host.ops import GlobalVariable
from quadrants_codegen.cpu.processor import Processor
from quadrants_codegen.cpu.target import CpuTarget
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Kernel, Node, Property
from quadrants_codegen.ir.types import Type, void
from quadrants_codegen.llvm.emitter import LlvmEmitter, llvm_type
from quadrants_codegen.target import Lowering

_AnyDefinition = HostDefinition[..., Any]


def module_text(exports: Sequence[_AnyDefinition], processor: Processor) -> str:
    """Returns an LLVM module that exports these functions. The host functions that they call are private to it."""
    lowering = Lowering(CpuTarget(processor))
    exported = {definition.name for definition in exports}
    pending = list(exports)
    functions: dict[str, str] = {}
    declarations: dict[str, str] = {}
    while pending:
        definition = pending.pop()
        if definition.name in functions:
            continue
        f = definition.build(processor)
        pending += f.callees.values()
        properties = frozenset({Property.FUNCTION, Property.LEGAL})
        lowering.check(Kernel(f.name, f.b.region, properties=properties), "building a host function")

        emitter = _HostEmitter(lowering, processor, f.callees)
        emitter.region(f.b.region)
        declarations |= emitter.declarations
        header = _header(definition, processor, is_exported=f.name in exported)
        functions[f.name] = f"{header} {{\n{emitter.body()}\n}}"
    # A cold start waits for this code, and LLVM's full pipeline would gain little in code that mostly calls and waits.
    return FEW_PASSES + "\n".join((declarations | functions).values())  # A definition replaces its declaration.


def _header(definition: _AnyDefinition, processor: Processor, is_exported: bool) -> str:
    linkage = "" if is_exported else "internal "
    types = definition.parameter_types
    parameters = ", ".join(f"{llvm_type(type)} %parameter{number}" for number, type in enumerate(types))
    signature = f"{_result_type(definition.result)} @{definition.name}({parameters})"
    attributes = processor.keeping_vectors if definition.saves_registers else ""
    return f"define {linkage}{_convention(definition)}{signature} nounwind {attributes}"


def _convention(definition: _AnyDefinition | None) -> str:
    return "preserve_allcc " if definition and definition.saves_registers else ""


def _result_type(type: Type) -> str:
    return "void" if type is void else llvm_type(type)


def _typed(node: Node, args: list[str]) -> list[str]:
    return [f"{llvm_type(operand.type)} {name}" for operand, name in zip(node.args, args)]


class _HostEmitter(LlvmEmitter):
    """Adds the ops of `host/ops.py` to the emitter that the CPU and CUDA share."""

    def __init__(self, lowering: Lowering, processor: Processor, callees: Mapping[str, _AnyDefinition]) -> None:
        super().__init__(lowering)
        self.processor, self.callees = processor, callees

    def word(self, number: int) -> str:
        raise TypeError("A host function has no argument pack.")

    def base_address(self, buffer: Buffer) -> str:
        raise TypeError("A host function has only local buffers.")

    def _pointer(self, address: str) -> str:
        return self.assign(f"inttoptr i64 {address} to ptr")

    def emit_parameter(self, node: Node, args: list[str]) -> str:
        return f"%parameter{node.attr}"

    def emit_return(self, node: Node, args: list[str]) -> None:
        self.do(f"ret {_typed(node, args)[0]}" if args else "ret void")

    def emit_peek(self, node: Node, args: list[str]) -> str:
        operands = f"{llvm_type(node.type)}, ptr {self._pointer(args[0])}"
        if node.attr:
            return self.assign(f"load atomic {operands} {node.attr.value}, align {node.type.size}")
        return self.assign(f"load {operands}")

    def emit_poke(self, node: Node, args: list[str]) -> None:
        operands = f"{_typed(node, args)[1]}, ptr {self._pointer(args[0])}"
        if node.attr:
            self.do(f"store atomic {operands} {node.attr.value}, align {node.args[1].type.size}")
        else:
            self.do(f"store {operands}")

    def emit_modify(self, node: Node, args: list[str]) -> str:
        operation, order = node.attr
        return self.assign(f"atomicrmw {operation} ptr {self._pointer(args[0])}, {_typed(node, args)[1]} {order.value}")

    def emit_compare_exchange(self, node: Node, args: list[str]) -> str:
        _, expected, value = _typed(node, args)
        pair = self.assign(f"cmpxchg ptr {self._pointer(args[0])}, {expected}, {value} seq_cst seq_cst")
        return self.assign(f"extractvalue {{{llvm_type(node.type)}, i1}} {pair}, 0")

    def emit_reserve(self, node: Node, args: list[str]) -> str:
        if node.args[0].op is ops.CONST:
            pointer = self.alloca(f"[{args[0]} x i8], align {node.attr}")
        else:
            pointer = self.assign(f"alloca i8, i64 {args[0]}, align {node.attr}")
        return self.assign(f"ptrtoint ptr {pointer} to i64")

    def emit_address_of(self, node: Node, args: list[str]) -> str:
        name = node.attr
        if isinstance(node.attr, GlobalVariable):
            name, nbytes = node.attr
            self.declarations[name] = f"@{name} = global [{nbytes} x i8] zeroinitializer, align 64"
        return self.assign(f"ptrtoint ptr @{name} to i64")

    def emit_pause(self, node: Node, args: list[str]) -> None:
        self.do(self.processor.pause)

    def emit_extern(self, node: Node, args: list[str]) -> str:
        result, operands = _result_type(node.type), _typed(node, args)
        if node.attr:
            return self.call(result, node.attr, *operands, flags=_convention(self.callees.get(node.attr)))
        instruction = f"call {result} {self._pointer(args[0])}({', '.join(operands[1:])})"
        if node.type is not void:
            return self.assign(instruction)
        self.do(instruction)
        return ""

    emit_extern_void = emit_extern
