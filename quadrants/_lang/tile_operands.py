"""The operands of register tiles: a slice of an array, and the outer product of two scalars in each lane.

Neither emits code where it is written, because only the tile that uses it knows how many lanes take part.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

from quadrants._errors import QuadrantsSyntaxError, QuadrantsTypeError, also
from quadrants._lang.places import declare
from quadrants._lang.promotion import to_index
from quadrants._lang.trace import tracing
from quadrants._lang.values import Place, Scalar, Value, constant, describe

_SliceError = also(QuadrantsTypeError, QuadrantsSyntaxError)


class Opaque(Value):
    """A value that refuses all operators and has no text.

    Python's defaults would compare and print the compiler's object.
    """

    _advice: ClassVar[str]

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _SliceError(f"This cannot be done with {describe(self)}. {self._advice}")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __neg__ = _refuse
    __matmul__ = __rmatmul__ = __getitem__ = __iter__ = __bool__ = __str__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __hash__ = object.__hash__  # Defining `__eq__` would take it away.


@dataclass(eq=False)
class TileOperand(Opaque):
    """A slice or an outer product, which only a register tile can use."""

    parts: tuple[Any, ...]  # The operand's runtime values.
    _place = None

    def __post_init__(self) -> None:
        tracing().context_uses += 1  # A function of the IR cannot return this, so a func that makes it is not outlined.

    def _declare(self, name: str) -> Place:
        return _OperandVariable(self, name)

    def _form(self) -> Any:
        """Returns the operand's compile-time part, which must stay the same when its variable is assigned to."""
        return self.__class__


class OuterProduct(TileOperand):
    """The result of `qd.outer(u, v)`. Each of its two parts is a scalar, or the slice of a column."""

    _advice = "It can only be subtracted from a register tile, with -=."

    def _describe(self) -> str:
        return "a register tile's outer product"


@dataclass(eq=False)
class Slice(TileOperand):
    """The result of `a[..., r0:r1, c0:c1]` or `a[..., r0:r1, c]`.

    Its parts are the leading indices, the rows and the columns.
    """

    array: Any  # An `ArrayView`.
    is_column: bool
    _advice = "An array cannot be sliced inside a kernel, except for a register tile. Loop over its indices."

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a slice has no `{name}`. {self._advice}")

    def _form(self) -> Any:
        return self.array._buffer, self.is_column

    def _describe(self) -> str:
        return f"a slice of `{self.array._buffer.name}`"


class Storable(Opaque):
    """A value that can be assigned to a slice."""

    def _store_in(self, target: Slice) -> None:
        raise NotImplementedError


class _OperandVariable(Place):
    """A variable that holds a tile operand.

    Its runtime parts are variables, and its form is fixed by the first value.
    """

    def __init__(self, first: TileOperand, name: str) -> None:
        self.first, self.parts = first, declare(name, first.parts)

    def load(self) -> TileOperand:
        return dataclasses.replace(self.first, parts=self.parts.load())

    def store(self, value: Any) -> None:
        if not isinstance(value, TileOperand) or value._form() != self.first._form():
            raise _SliceError(
                f"This variable holds {describe(self.first)}. It can only be given another of the same form, not "
                f"{describe(value)}."
            )
        self.parts.store(value.parts)


@dataclass(eq=False)
class _SlicePlace(Place):
    """A slice as the target of an assignment, which only a `Storable` value can be given."""

    slice: Slice

    def load(self) -> Slice:
        return self.slice

    def store(self, value: Any) -> None:
        if not isinstance(value, Storable):
            self.slice._refuse()
        value._store_in(self.slice)

    def update(self, change: Any, *operands: Any) -> NoReturn:
        self.slice._refuse()


def slice_of(array: Any, indices: list[Any]) -> Place:
    """Returns the place that `indices` name in an `ArrayView`, given that one of them is a slice or an ellipsis."""
    # A single index is padded so that it unpacks, and is then refused below.
    padded: list[Any] = [None] * (2 - len(indices)) + indices
    *leading, rows, columns = padded
    is_column = not isinstance(columns, slice)
    ranges = [rows] if is_column else [rows, columns]
    if (
        array.element_shape
        or len(indices) != array.ndim
        or any(isinstance(index, slice) or index is ... for index in [*leading, is_column and columns])
        or not all(map(_has_plain_bounds, ranges))
    ):
        raise _SliceError(
            f"`{array._buffer.name}` cannot be sliced inside a kernel. Loop over its indices. Only a register tile "
            "takes a slice of an array of scalars, as a[..., r0:r1, c0:c1] or a[..., r0:r1, c], with no step and no "
            "bound that is missing or negative."
        )
    columns = [columns] if is_column else [columns.start, columns.stop]
    parts = [tuple(Scalar(to_index(index)) for index in group) for group in (leading, [rows.start, rows.stop], columns)]
    return _SlicePlace(Slice(tuple(parts), array, is_column))


def _has_plain_bounds(index: Any) -> bool:
    """Returns whether `index` is a slice with both bounds, no step, and no negative constant."""
    if not isinstance(index, slice) or index.step is not None:
        return False
    bounds = constant(index.start), constant(index.stop)
    return not any(bound is None or (isinstance(bound, int) and bound < 0) for bound in bounds)
