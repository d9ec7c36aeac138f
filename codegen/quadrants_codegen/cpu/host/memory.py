"""Typed views of memory at addresses that are known at run time: C structures, tables of words, and atomic variables.

A structure is declared once, with `ctypes`, so that Python and host functions agree on its offsets.
"""

import ctypes
import functools
from typing import Any

from quadrants_codegen.cpu.host import ops as host_ops
from quadrants_codegen.cpu.host.functions import HostFunction, Value
from quadrants_codegen.cpu.host.ops import Order, ReadModifyWrite
from quadrants_codegen.ir.ops import Op
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import Type, i64, signed, u1, unsigned

Structure = type[ctypes.Structure]

_SIGNED_CODES = tuple("bhilq")  # `ctypes` names its simple types by the letters of the `struct` module.


@functools.cache
def _stored_type(ctype: Any) -> Type:
    bits = 8 * ctypes.sizeof(ctype)
    return signed(bits) if getattr(ctype, "_type_", "") in _SIGNED_CODES else unsigned(bits)


def _widened(value: Term, ctype: Any) -> Term:
    """Converts a loaded value to the type in which host functions compute: `u1` for a `c_bool`, or else `i64`."""
    return value.cast(u1 if ctype is ctypes.c_bool else i64)


@functools.cache
def _field_types(structure: Structure) -> dict[str, Any]:
    return {field[0]: field[1] for field in structure._fields_}


class Atomic:
    """An atomic variable of a `ctypes` type. Each method that changes it, except `store`, returns the old value."""

    def __init__(self, f: HostFunction, address: Term, ctype: Any) -> None:
        self.f, self.address, self._ctype, self._type = f, address, ctype, _stored_type(ctype)

    def _access(self, op: Op, *values: Value, attr: Any = None) -> Term:
        operands = [self.f.term(value).cast(self._type) for value in values]
        return self.f.emit(op, op.result or self._type, self.address, *operands, attr=attr)

    def _modify(self, operation: str, value: Value, order: Order) -> Term:
        return _widened(self._access(host_ops.MODIFY, value, attr=ReadModifyWrite(operation, order)), self._ctype)

    def load(self, order: Order) -> Term:
        return _widened(self._access(host_ops.PEEK, attr=order), self._ctype)

    def store(self, value: Value, order: Order) -> None:
        self._access(host_ops.POKE, value, attr=order)

    def exchange(self, value: Value, order: Order) -> Term:
        return self._modify("xchg", value, order)

    def add(self, value: Value, order: Order) -> Term:
        return self._modify("add", value, order)

    def set_bits(self, mask: Value, order: Order) -> Term:
        return self._modify("or", mask, order)

    def clear_bits(self, mask: Value, order: Order) -> Term:
        return self._modify("and", ~mask, order)

    def compare_exchange(self, expected: Value, value: Value) -> Term:
        """Stores `value` if the variable holds `expected`. The access is sequentially consistent."""
        return _widened(self._access(host_ops.COMPARE_EXCHANGE, expected, value), self._ctype)


class Record:
    """A C structure. `record["field"]` loads a field, and an assignment to that stores one."""

    def __init__(self, f: HostFunction, structure: Structure, address: Term) -> None:
        # Taking the node reads a variable now, so that the record stays where it is when the variable changes.
        self.f, self.structure, self.address = f, structure, Term(f.b, address.node)

    @classmethod
    def on_stack(cls, f: HostFunction, structure: Structure, alignment: int = 16) -> "Record":
        """Returns an uninitialised structure that lasts until the function returns."""
        return cls(f, structure, f.reserve(ctypes.sizeof(structure), alignment))

    def address_of(self, name: str) -> Term:
        return self.address + int(getattr(self.structure, name).offset)

    def __getitem__(self, name: str) -> Term:
        ctype = _field_types(self.structure)[name]
        return _widened(self.f.peek(self.address_of(name), _stored_type(ctype)), ctype)

    def __setitem__(self, name: str, value: Value) -> None:
        ctype = _field_types(self.structure)[name]
        self.f.poke(self.address_of(name), self.f.term(value).cast(_stored_type(ctype)))

    def atomic(self, name: str) -> Atomic:
        """Returns a field as an atomic variable."""
        return Atomic(self.f, self.address_of(name), _field_types(self.structure)[name])

    def follow(self, name: str, index: Value = 0) -> "Record":
        """Returns the structure `field[index]`, for a field that is an array of structures or a pointer to some."""
        ctype = _field_types(self.structure)[name]
        first = self.address_of(name) if issubclass(ctype, ctypes.Array) else self[name]
        return Record(self.f, ctype._type_, first + index * ctypes.sizeof(ctype._type_))


class WordTable:
    """Consecutive 64-bit words, which are loaded and stored by their index."""

    def __init__(self, f: HostFunction, address: Term) -> None:
        self.f, self.address = f, Term(f.b, address.node)

    def address_of(self, index: Value) -> Term:
        return self.address + index * 8

    def __getitem__(self, index: Value) -> Term:
        return self.f.peek(self.address_of(index))

    def __setitem__(self, index: Value, value: Value) -> None:
        self.f.poke(self.address_of(index), value)
