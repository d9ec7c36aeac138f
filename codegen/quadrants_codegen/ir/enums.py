"""Makes enumerations fast enough for the inner loops of the passes."""

import enum
from typing import TypeVar

_Enum = TypeVar("_Enum", bound=type[enum.Enum])


def fast_enum(enumeration: _Enum) -> _Enum:
    """Decorates an enumeration, so that its members are fetched and hashed without running Python code.

    Otherwise Python 3.11 calls a Python function to fetch a member, and every version calls one to hash it.
    """
    for member in enumeration:
        type.__setattr__(enumeration, member.name, member)
    type.__setattr__(enumeration, "__hash__", object.__hash__)
    return enumeration
