"""The kinds of thing that an expression can be: a Python object, a runtime value, or a place that holds one."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from quadrants._errors import NotConstant, QuadrantsTypeError
from quadrants._services import Services
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Node, Region
from quadrants_codegen.ir.types import Type, u1

NUMBERS = (int, float, np.integer, np.floating, np.bool_)
_Operator = Callable[..., Any]


class Place:
    """Something that can be assigned to: a variable, an array's element, or a part of one."""

    __slots__ = ()
    is_in_array = False  # Whether it is one scalar of an array, as opposed to a variable or something made of parts.

    def load(self) -> Any:
        """The value, which remembers this place."""
        raise NotImplementedError

    def store(self, value: Any) -> None:
        raise NotImplementedError

    def check(self, value: Any) -> None:
        """Raises if `store` would refuse the value. In Python, a place with parts asks each before it changes any."""

    def update(self, change: Callable[..., Any], *operands: Any) -> Any:
        """Calls `change` on each scalar cell, with its share of the operands, and gathers the results."""
        raise QuadrantsTypeError(f"{describe(self.load())} cannot be updated in place.")

    def subscript(self, key: Any) -> Any:
        return self.load()[key]

    def member(self, name: str) -> Any:
        return getattr(self.load(), name)


class Indexable:
    """An array: storage, or a kernel's view of it. Each is also an `iteration.Loopable`.

    Like the other protocols here, it is a plain class, because `isinstance` is several times slower on an ABC.
    """

    __slots__ = ()

    def __class_getitem__(cls, item: Any) -> Any:
        """In `qd.Tensor[qd.f32]` or `qd.Field[vec3]`, the type of the elements is for type checkers alone."""
        return cls

    def _subscript(self, key: Any) -> Place:
        """The element that `key` names inside a kernel."""
        raise NotImplementedError

    def _name_after(self, variable: str) -> None:
        """Told of each variable that it is assigned to, so that messages can name an array that has no name yet."""

    if TYPE_CHECKING:  # In a kernel, the frontend serves these through `_subscript`.

        def __getitem__(self, key: Any) -> Any: ...
        def __setitem__(self, key: Any, value: Any) -> None: ...


class Described:
    """An object that messages call by a word of its own, instead of the name of its class."""

    __slots__ = ()
    _kind: str


class Value:
    """What a variable can hold."""

    __slots__ = ()
    _place: Place | None  # Where it was loaded from, so that plain Python helpers can use atomics too.

    @property
    def _is_from_host(self) -> bool:
        """Whether it holds Python's numbers. Its place, if it has one, is then none that a kernel can use."""
        return False

    def _typed(self) -> "Value":
        """With Python's numbers turned into constants of the types that were declared for them."""
        return self

    def _declare(self, name: str) -> Place:
        """A new variable that starts with this value. `places.declare` makes a scalar's itself."""
        raise NotImplementedError

    def _merge(self, outcomes: Sequence[tuple[Region, Any]]) -> Callable[[], Any] | None:
        """Does the work of `choice.merge` for values that have no `ValueType`. None means that it cannot be done."""
        return None

    def _describe(self) -> str:
        raise NotImplementedError


def _unary(name: str) -> _Operator:
    return lambda self: Services.operators[name](self)


def _binary(name: str, is_reflected: bool = False) -> _Operator:
    def method(self: "Operand", other: Any) -> Any:
        if not isinstance(other, _NUMERIC):
            if not isinstance(other, (list, tuple, np.ndarray)):
                return NotImplemented
            if isinstance(self, Scalar):
                other = Services.to_matrix(other)
        function = Services.operators[name]
        return function(other, self) if is_reflected else function(self, other)

    return method


def _both_ways(name: str) -> tuple[_Operator, _Operator]:
    return _binary(name), _binary(name, is_reflected=True)


class Operand(Value):
    """A value with Python's operators. The table in `operators.py` says what each computes."""

    __slots__ = ()
    __array_priority__ = 1000  # NumPy's numbers and arrays leave mixed arithmetic to us.

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("truediv")
    __floordiv__, __rfloordiv__ = _both_ways("floordiv")
    __mod__, __rmod__ = _both_ways("mod")
    __divmod__, __rdivmod__ = _both_ways("divmod")
    __pow__, __rpow__ = _both_ways("pow")
    __lshift__, __rlshift__ = _both_ways("lshift")
    __rshift__, __rrshift__ = _both_ways("rshift")
    __and__, __rand__ = _both_ways("and")
    __or__, __ror__ = _both_ways("or")
    __xor__, __rxor__ = _both_ways("xor")
    __eq__, __ne__ = _binary("eq"), _binary("ne")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __neg__, __pos__, __invert__, __abs__ = _unary("neg"), _unary("pos"), _unary("invert"), _unary("abs")
    __hash__ = object.__hash__  # Defining `__eq__` would take it away.


_NUMERIC = (Operand, *NUMBERS)


class Container(Operand):
    """A value made of scalars, on which operators and functions work element by element."""

    __slots__ = ()

    def _map(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Applies a function of scalars across `operands`, of which this is one."""
        raise NotImplementedError

    def to_list(self) -> list[Any]:
        raise NotImplementedError


class Scalar(Operand):
    """A number inside a kernel. A constant that was made from a literal keeps it, to convert from without loss."""

    __slots__ = ("_place", "literal", "node")

    def __init__(self, node: Node, place: Place | None = None, literal: float | None = None) -> None:
        self.node, self._place, self.literal = node, place, literal

    def _describe(self) -> str:
        return f"a runtime {noun(self.node.type)}"

    def __repr__(self) -> str:
        return f"<{self._describe()}>"

    def _constant(self, use: str) -> Any:
        if self.node.op is not ops.CONST:
            raise NotConstant(f"This {noun(self.node.type)} is only known when the kernel runs, but {use}.")
        return self.node.attr.item() if self.literal is None else self.literal

    def __bool__(self) -> bool:
        return bool(self._constant("Python tests it while the kernel compiles. Put the test in a @qd.func"))

    def __hash__(self) -> int:
        return hash(self._constant("the keys of dicts and sets must be constants. Use a qd.Vector or a field"))

    def __index__(self) -> int:
        use = "a constant is needed here. Unroll the loop with qd.static, or keep the items in a qd.local_array"
        return self._constant(use).__index__()  # type: ignore[no-any-return]

    def __float__(self) -> float:
        return float(self._constant("Python needs its value while the kernel compiles. Use qd's own functions"))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise QuadrantsTypeError("NumPy cannot run inside a kernel. Use qd's own functions, such as qd.sqrt.")

    def __getitem__(self, key: Any) -> NoReturn:
        raise QuadrantsTypeError(f"A scalar of type {noun(self.node.type)} cannot be indexed.")

    def __iter__(self) -> NoReturn:
        raise QuadrantsTypeError(f"A scalar of type {noun(self.node.type)} cannot be unpacked or looped over.")


SCALARS = (Scalar, *NUMBERS)


def constant(value: Any) -> Any:
    """`value` as a Python number if it is known while compiling, else as it is."""
    if isinstance(value, Scalar):
        return value._constant("") if value.node.op is ops.CONST else value
    return value.item() if isinstance(value, np.generic) else value


def place_of(thing: Any) -> Place | None:
    if isinstance(thing, Value):
        return None if thing._is_from_host else thing._place
    return thing if isinstance(thing, Place) else None


def typed(thing: Any) -> Any:
    return thing._typed() if isinstance(thing, Value) else thing


def noun(type: Type) -> str:
    """A type, for messages. Whoever writes a comparison knows its result as a bool."""
    return "bool" if type is u1 else type.name


def advice_for(thing: Any, name: str = "") -> str:
    """A sentence for a message about something that stands where a number belongs, if the mistake is a common one."""
    if is_array(thing):
        rank = len(getattr(thing, "shape", None) or ())
        example = f", as in {name}[{', '.join('ijklmn'[:rank]) or None}]" if name else ", with [None]" * (not rank)
        return f" Index it first{example}."
    if thing is None:
        return " A func without a `return` gives None."
    return " To call it, add parentheses." if callable(thing) and not isinstance(thing, type) else ""


def describe(thing: Any) -> str:
    """For messages."""
    if isinstance(thing, Value):
        return thing._describe()
    if thing is None or isinstance(thing, (*NUMBERS, str)):
        return repr(thing)[:40]
    kind = type(thing)
    name = kind._kind if issubclass(kind, Described) else kind.__name__
    return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"


def is_array(thing: Any) -> bool:
    return isinstance(thing, Indexable)
