"""The table of the functions behind the special methods of `Operand`, such as `__add__`."""

from quadrants._lang import arithmetic
from quadrants._lang.arithmetic import Function

OPERATORS: dict[str, Function] = {
    "add": arithmetic.add,
    "sub": arithmetic.sub,
    "mul": arithmetic.mul,
    "truediv": arithmetic.true_divide,
    "floordiv": arithmetic.floor_divide,
    "mod": arithmetic.modulo,
    "pow": arithmetic.power,
    "lshift": arithmetic.shift_left,
    "rshift": arithmetic.shift_right,
    "and": arithmetic.bit_and,
    "or": arithmetic.bit_or,
    "xor": arithmetic.bit_xor,
    "divmod": lambda a, b: (a // b, a % b),
    "eq": arithmetic.eq,
    "ne": arithmetic.ne,
    "lt": arithmetic.lt,
    "le": arithmetic.le,
    "gt": arithmetic.gt,
    "ge": arithmetic.ge,
    "neg": arithmetic.neg,
    "invert": arithmetic.invert,
    "pos": lambda x: x,
    "abs": arithmetic.absolute,
}
