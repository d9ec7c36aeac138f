"""The ops that only host functions have."""

import enum
from typing import NamedTuple

from quadrants_codegen.ir.ops import Effect, Op
from quadrants_codegen.ir.types import i64, void


class Order(enum.Enum):
    """A memory order of C11, with LLVM's name for it."""

    RELAXED = "monotonic"
    ACQUIRE = "acquire"
    RELEASE = "release"
    ACQ_REL = "acq_rel"
    SEQ_CST = "seq_cst"


class ReadModifyWrite(NamedTuple):
    """The attribute of `modify`."""

    operation: str  # As LLVM's `atomicrmw` names it, such as "add" or "xchg".
    order: Order


class GlobalVariable(NamedTuple):
    """Memory that lasts as long as the loaded module. It starts as zeros, and is aligned to a cache line."""

    name: str
    nbytes: int


# These call the function that the attribute names. Without a name, the first operand is the function's address.
EXTERN = Op("extern", Effect.ACTION, attribute=(str, type(None)))
EXTERN_VOID = Op("extern_void", Effect.ACTION, result=void, attribute=(str, type(None)))

# These load from and store to the address in their first operand. With an order, the access is atomic.
PEEK = Op("peek", Effect.ACTION, 1, attribute=(Order, type(None)))
POKE = Op("poke", Effect.ACTION, 2, result=void, attribute=(Order, type(None)))

# These update memory atomically, and give the old value. Their operands are (address, value) and (address, expected,
# value).
MODIFY = Op("modify", Effect.ACTION, 2, attribute=(ReadModifyWrite,))
COMPARE_EXCHANGE = Op("compare_exchange", Effect.ACTION, 3)

# This reserves as many bytes on the stack as its operand says, and gives their address. Its attribute is the alignment.
RESERVE = Op("reserve", Effect.ACTION, 1, result=i64, attribute=(int,))

# This gives the address of a global variable, or that of the module's function with a given name.
ADDRESS_OF = Op("address_of", Effect.ACTION, 0, result=i64, attribute=(GlobalVariable, str))

PAUSE = Op("pause", Effect.ACTION, 0, result=void)  # This tells the processor that the thread is spinning.
