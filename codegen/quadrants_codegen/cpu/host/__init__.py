"""Host functions: the runtime's own native code, written with the IR's builder so that no C compiler is needed.

The thread pool, the native executor of launch plans and CUDA's launch stub are made of host functions. Unlike a kernel,
a host function may call C functions and access memory at any address. An address is an `i64`, which every 64-bit
platform passes as it passes a pointer.

A host function is a Python function that runs once, and emits IR through its first parameter:

    @host_function(Counter, i64, result=i64)
    def add_if_positive(f: HostFunction, counter: Record, amount: Term) -> Term:
        f.return_if(amount <= 0, counter["total"])
        return counter.atomic("total").add(amount, Order.RELAXED) + amount

Calling `add_if_positive(f, counter, 1)` from another host function emits a call. A Python function without the
decorator is expanded where it is called, as a macro is. `module_text` gives the LLVM module.
"""

from quadrants_codegen.cpu.host.definitions import HostDefinition, host_function
from quadrants_codegen.cpu.host.emitter import module_text
from quadrants_codegen.cpu.host.functions import HostFunction, MutableTerm, Value
from quadrants_codegen.cpu.host.memory import Atomic, Record, WordTable
from quadrants_codegen.cpu.host.ops import Order

__all__ = [
    "Atomic",
    "HostDefinition",
    "HostFunction",
    "MutableTerm",
    "Order",
    "Record",
    "WordTable",
    "Value",
    "host_function",
    "module_text",
]
