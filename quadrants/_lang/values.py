"""The kinds of object that an expression in a kernel evaluates to, besides plain Python objects.

A `Value` is known only at run time: a `Scalar` wraps one node of the IR, and vectors, matrices and structs hold
scalars. A `Place` is something that can be assigned to, and loading it gives a value. An `Indexable` is an array, whose
elements are places.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from quadrants._errors import NotConstant, QuadrantsTypeError, with_article
from quadrants._services import Services
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Node, Region
from quadrants_codegen.ir.types import Type, u1

NUMBERS = (int, float, np.integer, np.floating, np.bool_)
_Operator = Callable[..., Any]


class Place:
    """An lvalue: a variable, an array's element, or a part of one."""

    __slots__ = ()
    is_in_array = False  # Whether it is one scalar of an array, as opposed to a variable or something made of parts.

    def load(self) -> Any:
        """Returns the value in this place. The value remembers where it was loaded from."""
        raise NotImplementedError

    def store(self, value: Any) -> None:
        raise NotImplementedError

    def check(self, value: Any) -> None:
        """Raises if `store` would refuse the value.

        In Python, a place with parts checks them all before it changes any.
        """

    def update(self, change: Callable[..., Any], *operands: Any) -> Any:
        """Applies an atomic, and returns the old value.

        It calls `change` on each scalar cell, with that cell's part of the operands.
        """
        raise QuadrantsTypeError(f"{describe(self.load())} cannot be updated in place.")

    def subscript(self, key: Any) -> Any:
        """Returns `self[key]`, as a place if that can be assigned to."""
        return self.load()[key]

    def member(self, name: str) -> Any:
        """Returns the attribute `name`, as a place if that can be assigned to."""
        return getattr(self.load(), name)


class Indexable:
    """The base class of arrays: storage, and a kernel's views of it. Each array is also an `iteration.Loopable`.

    Like the other protocols here, it is a plain class, because `isinstance` is several times slower on an ABC.
    """

    __slots__ = ()

    def __class_getitem__(cls, item: Any) -> Any:
        """Ignores the element type in `qd.Tensor[qd.f32]` or `qd.Field[vec3]`, which is only for type checkers."""
        return cls

    def _subscript(self, key: Any) -> Place:
        """Returns the place of the element that `key` names, inside a kernel."""
        raise NotImplementedError

    def _name_after(self, variable: str) -> None:
        """Names the array after a variable that it is assigned to, if it has no name yet. Messages use the name."""

    if TYPE_CHECKING:  # In a kernel, the frontend serves these through `_subscript`.

        def __getitem__(self, key: Any) -> Any: ...
        def __setitem__(self, key: Any, value: Any) -> None: ...


class Described:
    """The base class of objects that messages call by the words in `_kind`, instead of by the name of their class."""

    __slots__ = ()
    _kind: str


class Value:
    """The base class of what a variable can hold: scalars, vectors, matrices, structs and tiles."""

    __slots__ = ()
    _place: Place | None  # The place that it was loaded from, so that plain Python helpers can use atomics too.

    @property
    def _is_from_host(self) -> bool:
        """Whether the value holds Python numbers. If it has a place, that is then a place which a kernel cannot use."""
        return False

    def _typed(self) -> "Value":
        """Returns the value with its Python numbers turned into constants of their declared types."""
        return self

    def _declare(self, name: str) -> Place:
        """Returns a new variable that starts with this value. For a scalar, `places.declare` does that itself."""
        raise NotImplementedError

    def _merge(self, outcomes: Sequence[tuple[Region, Any]]) -> Callable[[], Any] | None:
        """Implements `choice.merge` for values that have no `ValueType`. Returns None if they cannot be merged."""
        return None

    def _describe(self) -> str:
        raise NotImplementedError


def _unary(name: str) -> _Operator:
    return lambda self: Services.operators[name](self)


def _binary(name: str, is_reflected: bool = False) -> _Operator:
    """Returns the special method for a binary operator.

    It finds its function in a table, which avoids an import cycle.
    """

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
    __array_priority__ = 1000  # This makes NumPy leave mixed arithmetic to these operators.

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
        """Applies a function of scalars entry by entry to `operands`, which include this container."""
        raise NotImplementedError

    def to_list(self) -> list[Any]:
        raise NotImplementedError


class Scalar(Operand):
    """A number inside a kernel, which wraps one node of the IR.

    A constant that was made from a float literal keeps that `literal`, so that converting it to a wider type loses
    nothing.
    """

    __slots__ = ("_place", "literal", "node")

    def __init__(self, node: Node, place: Place | None = None, literal: float | None = None) -> None:
        self.node, self._place, self.literal = node, place, literal

    def _describe(self) -> str:
        return f"a runtime {noun(self.node.type)}"

    def __repr__(self) -> str:
        return f"<{self._describe()}>"

    def _constant(self, use: str) -> Any:
        """Returns the Python number if the scalar is a constant, and otherwise raises an error that ends with `use`."""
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
    """Returns `value` as a Python number if it is known while compiling, and otherwise unchanged."""
    if isinstance(value, Scalar):
        return value._constant("") if value.node.op is ops.CONST else value
    return value.item() if isinstance(value, np.generic) else value


def place_of(thing: Any) -> Place | None:
    """Returns `thing` if it is a place, the place that it was loaded from if it is a runtime value, or else None."""
    if isinstance(thing, Value):
        return None if thing._is_from_host else thing._place
    return thing if isinstance(thing, Place) else None


def typed(thing: Any) -> Any:
    """Returns `thing._typed()` for a value, and any other object unchanged."""
    return thing._typed() if isinstance(thing, Value) else thing


def noun(type: Type) -> str:
    """Returns the name of a type for messages.

    It calls u1 "bool", which is how users know the result of a comparison.
    """
    return "bool" if type is u1 else type.name


def advice_for(thing: Any, name: str = "") -> str:
    """Returns a sentence of advice for an object that was used where a number belongs, or "" if none fits."""
    if is_array(thing):
        rank = len(getattr(thing, "shape", None) or ())
        if name:
            return f" Index it first, as in {name}[{', '.join('ijklmn'[:rank]) or None}]."
        return " Index it first." if rank else " Index it first, with [None]."
    if thing is None:
        return " A func without a `return` gives None."
    return " To call it, add parentheses." if callable(thing) and not isinstance(thing, type) else ""


# What messages call the classes of other libraries whose bare names would be taken for ours.
_FOREIGN_NAMES = {
    "dataclasses.Field": "dataclasses.Field",
    "numpy.ndarray": "NumPy array",
    "torch.Tensor": "PyTorch tensor",
}


def describe(thing: Any) -> str:
    """Returns a phrase that names an object in a message, such as "a runtime f32" or "a list"."""
    if isinstance(thing, Value):
        return thing._describe()
    if thing is None or isinstance(thing, (*NUMBERS, str)):
        return repr(thing)[:40]
    kind = type(thing)
    if issubclass(kind, Described):
        return with_article(kind._kind)
    return with_article(_FOREIGN_NAMES.get(f"{kind.__module__}.{kind.__name__}", kind.__name__))


def is_array(thing: Any) -> bool:
    return isinstance(thing, Indexable)
