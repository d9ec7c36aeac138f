"""The basic places: a scalar cell, and a list or dict in a variable. `declare` makes a variable for any value."""

from collections.abc import Callable, Iterable
from typing import Any

from quadrants._errors import QuadrantsSyntaxError, QuadrantsTypeError
from quadrants._lang.promotion import to_assigned, to_scalar
from quadrants._lang.trace import ParallelLoopState, state, tracing
from quadrants._lang.values import NUMBERS, SCALARS, Indexable, Place, Scalar, Value, advice_for, describe, noun
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Node, slot
from quadrants_codegen.ir.types import void


class Cell(Place):
    """The place of one scalar in a buffer. For a local buffer, `loop` is the parallel loop in which it was declared."""

    __slots__ = ("buffer", "indices", "loop")

    def __init__(self, buffer: Buffer, indices: tuple[Node, ...] = (), loop: ParallelLoopState | None = None) -> None:
        self.buffer, self.indices, self.loop = buffer, indices, loop

    @property
    def is_private(self) -> bool:
        """Whether no other thread can reach the cell."""
        return self.buffer.space is Space.LOCAL and self.loop is tracing().parallel

    @property
    def is_in_array(self) -> bool:  # type: ignore[override]
        return self.buffer.space is not Space.LOCAL

    def load(self) -> Scalar:
        trace = state.trace or tracing()
        # A read of a cell that all iterations share is recorded, so that `store` can warn of lost updates. A variable
        # that was declared in the open parallel loop is not shared.
        if trace.parallel is not self.loop and trace.parallel and (common := self._uniform_key()):
            # Inside a branch or an inner loop, perhaps only one iteration reads the array.
            if self.buffer.space is Space.LOCAL or trace.depth == 1:
                trace.parallel.cells_read.add(common)
        return Scalar(trace.b.emit(ops.LOAD, self.buffer.type, self.indices, self.buffer), self)

    def store(self, value: Any) -> None:
        trace, buffer = state.trace or tracing(), self.buffer
        if not isinstance(value, SCALARS):
            raise QuadrantsTypeError(
                f"`{buffer.name}` holds {noun(buffer.type)}, and cannot be given {describe(value)}.{advice_for(value)}"
            )
        loop = trace.parallel
        if loop is not self.loop and loop and self._uniform_key() in loop.cells_read:
            if not loop.runs_once and not loop.uses_blocks:
                trace.warn(
                    f"Every iteration of a parallel loop reads and then writes `{buffer.name}`, so updates will be "
                    "lost. Use += or qd.atomic_max and its kin, or qd.loop_config(serialize=True). In a function "
                    "that lacks @qd.func, += is not atomic."
                )
        node = value.node if isinstance(value, Scalar) and value.node.type is buffer.type else self.converted(value)
        trace.b.emit(ops.STORE, void, (*self.indices, node), buffer)

    def converted(self, value: Any) -> Node:
        """Converts a value to the cell's type, with a warning if that may lose precision."""
        type, node = self.buffer.type, value.node if isinstance(value, Scalar) else None
        if node and node.type.bits == 64 > type.bits and self.buffer.space is Space.LOCAL and node.op is not ops.CONST:
            if node.type.is_float == type.is_float:
                tracing().warn(
                    f"Assigning {node.type} to {type} may lose precision: a variable keeps the type of its first "
                    f"value. Start it as qd.{node.type}(...), or say that you mean this with qd.{type}(...)."
                )
        return to_assigned(value, type)

    def update(self, change: Callable[..., Any], *operands: Any) -> Any:
        for operand in operands:
            if not isinstance(operand, (Scalar, *NUMBERS)):
                raise QuadrantsTypeError(
                    f"`{self.buffer.name}` holds a scalar, which {describe(operand)} cannot update."
                )
        return change(self, *operands)

    def _uniform_key(self) -> object:
        """Returns a key for the cell if it is the same cell in every iteration, and otherwise None."""
        if self.buffer.space is Space.SHARED or any(index.op is not ops.CONST for index in self.indices):
            return None
        return self.buffer, self.indices


def declare_scalar(value: Scalar, name: str) -> Cell:
    """Returns a new variable that starts with `value`."""
    trace, variable = tracing(), slot(name, value.node.type)
    trace.b.emit(ops.STORE, void, (value.node,), variable)
    return Cell(variable, (), trace.parallel)


def _level() -> tuple[int, int]:
    """Returns how much runtime control flow encloses the current position. A list may grow only at its own level."""
    return tracing().depth, tracing().open_exits


class ListPlace(Place):
    """A list or a tuple in a variable. Its length is fixed while compiling, and each item is a variable of its own.

    `kind` is `list` or `tuple`.
    """

    def __init__(self, kind: Callable[[Iterable[Any]], Any], items: list[Any]) -> None:
        self.kind, self.items, self.level = kind, items, _level()

    def load(self) -> Any:
        return self.kind(map(load, self.items))

    def store(self, value: Any) -> None:
        if not isinstance(value, (list, tuple)) or len(value) != len(self.items):
            raise QuadrantsTypeError(
                f"This variable holds {len(self.items)} items, and cannot be given {describe(value)}."
            )
        for item, new in zip(self.items, value):
            if not isinstance(item, Place):
                raise QuadrantsSyntaxError(f"This variable holds {describe(item)}, which cannot be replaced.")
            item.store(new)

    def subscript(self, key: Any) -> Any:
        return ListPlace(self.kind, self.items[key]) if isinstance(key, slice) else self.items[key]

    def member(self, name: str) -> Any:
        if name == "append":
            if _level() != self.level:
                raise QuadrantsSyntaxError(
                    "The length of a list is fixed while compiling, so it cannot grow in a runtime loop or branch. "
                    "Fill an array, taking each position from qd.atomic_add."
                )
            return lambda value: self.items.append(declare("item", value))
        if name in ("extend", "insert", "pop", "remove", "clear", "reverse", "sort"):
            raise QuadrantsSyntaxError(f"A list in a kernel has no `{name}`. Build a new one with a comprehension.")
        return super().member(name)


class DictPlace(Place):
    """A dict in a variable. Its keys are fixed while compiling, and each value is a variable of its own."""

    def __init__(self, items: dict[Any, Any]) -> None:
        self.items = items

    def load(self) -> dict[Any, Any]:
        return {key: load(item) for key, item in self.items.items()}

    def store(self, value: Any) -> None:
        if not isinstance(value, dict) or value.keys() != self.items.keys():
            raise QuadrantsTypeError(
                f"This variable holds a dict, and cannot be given {describe(value)} with other keys."
            )
        ListPlace(list, list(self.items.values())).store([value[key] for key in self.items])

    def subscript(self, key: Any) -> Any:
        return self.items[key]

    def member(self, name: str) -> Any:
        if name in ("update", "pop", "popitem", "setdefault", "clear"):
            raise QuadrantsSyntaxError(f"A dict in a kernel has no `{name}`. Assign to the keys that it began with.")
        return super().member(name)


def declare(name: str, value: Any) -> Any:
    """Returns a new variable that starts with `value`.

    An object that cannot change at run time is returned as it is.
    """
    if isinstance(value, Value):
        return declare_scalar(value, name) if isinstance(value, Scalar) else value._declare(name)
    if isinstance(value, NUMBERS):
        return declare_scalar(to_scalar(value), name)
    if type(value) in (list, tuple):
        return ListPlace(type(value), [declare(name, item) for item in value])
    if type(value) is dict:
        return DictPlace({key: declare(name, item) for key, item in value.items()})
    if isinstance(value, Indexable):
        value._name_after(name)
    return value


def load(thing: Any) -> Any:
    """Loads a place, and returns any other object unchanged."""
    return thing.load() if isinstance(thing, Place) else thing
