"""The `host_function` decorator, which gives a Python function that emits IR a name and a C signature."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

from quadrants_codegen.cpu.host.functions import HostFunction
from quadrants_codegen.cpu.host.memory import Record, Structure
from quadrants_codegen.cpu.processor import Processor
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import Type, i64, void

_P = ParamSpec("_P")
_R = TypeVar("_R", bound=Term | None)


@dataclass(frozen=True)
class HostDefinition(Generic[_P, _R]):
    """A host function that other host functions can call, and that a module can export."""

    name: str
    body: Callable[Concatenate[HostFunction, _P], _R]
    parameters: Sequence[Type | Structure]  # A structure is passed by its address, and the body gets a `Record`.
    result: Type = void
    saves_registers: bool = False  # If set, a call costs the caller no register, so a hot loop can afford a rare one.

    @property
    def parameter_types(self) -> list[Type]:
        return [parameter if isinstance(parameter, Type) else i64 for parameter in self.parameters]

    def __call__(self, f: HostFunction, /, *arguments: _P.args, **keywords: _P.kwargs) -> _R:
        """Emits a call of this function in `f`."""
        assert not keywords, "A host function takes its arguments by position."
        f.callees[self.name] = self
        operands = [
            argument.address if isinstance(argument, Record) else f.term(cast(Any, argument), type)
            for argument, type in zip(arguments, self.parameter_types, strict=True)
        ]
        assert [operand.type for operand in operands] == self.parameter_types, f"`{f.name}` miscalls `{self.name}`"
        return cast(_R, f.call(self.name, *operands, result=self.result))

    def build(self, processor: Processor) -> HostFunction:
        """Runs the body, and returns the function with its finished IR."""
        f = HostFunction(self.name, self.result, processor)
        arguments: list[Any] = []
        for number, (parameter, type) in enumerate(zip(self.parameters, self.parameter_types)):
            value = f.emit(ops.PARAMETER, type, attr=number)
            arguments.append(value if isinstance(parameter, Type) else Record(f, parameter, value))
        with f.b.labelled(f.end):
            returned = cast(Any, self.body)(f, *arguments)
            if f.result is not None:
                f.result.set(returned)
        results = [] if f.result is None else [f.result]
        f.emit(ops.RETURN, void, *results)
        return f


def host_function(
    *parameters: Type | Structure, result: Type = void, saves_registers: bool = False
) -> Callable[[Callable[Concatenate[HostFunction, _P], _R]], HostDefinition[_P, _R]]:
    """Makes the decorated function a `HostDefinition` with the same name."""
    return lambda body: HostDefinition(body.__name__, body, parameters, result, saves_registers)
