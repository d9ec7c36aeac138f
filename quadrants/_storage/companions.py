"""The *companions* of storage: `.grad`, which holds its adjoints, and `.dual`, which holds its tangents.

The storage that has them is the *primal*. A gradient has a dual too, for forward mode over reverse mode. No other
companion has a companion of its own.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from quadrants._errors import QuadrantsRuntimeError
from quadrants_codegen.ir.types import Type

# What messages call each companion.
NOUNS = {"grad": "gradient", "dual": "dual"}

# The live fields that have a companion with memory, by `id`.
_with_companions: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class Companions:
    """A mixin that gives fields, ndarrays and storage of structs their `.grad` and `.dual`."""

    _companion_names: tuple[str, ...] = tuple(NOUNS)  # The companions that this storage may have.
    _primal: "weakref.ref[Any] | None" = None  # The storage of which this is a companion.
    # True for a companion that `needs_grad` or `needs_dual` asked for, which must be placed before its primal is
    # differentiated.
    _was_asked_for = False

    @functools.cached_property
    def grad(self) -> Any:
        """The adjoints, in storage of the same shape.

        It is None unless `needs_grad` was given, except for a field of floats, whose `.grad` exists without memory so
        that it can be placed in a tree.
        """
        return self._first_companion("grad")

    @functools.cached_property
    def dual(self) -> Any:
        """The tangents, in storage of the same shape. It is like `.grad`, but `needs_dual` asks for it."""
        return self._first_companion("dual")

    def has_grad(self) -> bool:
        """Returns whether `.grad` has memory."""
        return self._has_companion("grad")

    def has_dual(self) -> bool:
        """Returns whether `.dual` has memory."""
        return self._has_companion("dual")

    def _first_companion(self, name: str) -> Any:
        """Returns the initial value of the attribute `name`, if no factory has set it."""
        return None

    def _companion(self, name: str) -> Any:
        """Returns the companion `name`. Unlike `getattr`, this never finds a struct's member of that name."""
        return object.__getattribute__(self, name)

    def _has_companion(self, name: str) -> bool:
        companion = self._companion(name)
        return companion is not None and companion._array is not None

    def _adopt_companion(self, name: str, companion: Any) -> Any:
        """Marks `companion` as the companion `name` of this storage, and returns it. The caller sets the attribute."""
        companion._primal = weakref.ref(self)
        companion._companion_names = ("dual",) if name == "grad" else ()
        return companion


_Storage = TypeVar("_Storage", bound=Companions)


def asked_for(needs_grad: bool, needs_dual: bool) -> tuple[str, ...]:
    """Returns the names of the companions that a factory's arguments ask for."""
    return tuple(name for name, is_needed in (("grad", needs_grad), ("dual", needs_dual)) if is_needed)


def check_companions(type: Type, names: tuple[str, ...]) -> None:
    if names and not type.is_float:
        raise QuadrantsRuntimeError(f"needs_{names[0]} needs a float dtype, not {type}.")


def with_companions(allocate: Callable[[], _Storage], names: tuple[str, ...]) -> _Storage:
    """Returns new storage that is in no tree, with the companions `names`. Each comes from a call of `allocate`."""
    made = allocate()
    for name in NOUNS:
        companion = None
        if name in names:  # If "dual" follows "grad" in `names`, the gradient gets a dual too.
            companion = made._adopt_companion(name, with_companions(allocate, names[names.index(name) + 1 :]))
        setattr(made, name, companion)
    note_companions(made)
    return made


def note_companions(storage: Any) -> None:
    """Registers a field for `companions_in_use`. It is called whenever a companion may have got its memory."""
    if storage._is_fixed and (storage.has_grad() or storage.has_dual()):
        _with_companions[id(storage)] = storage


def companions_in_use(name: str) -> list[Any]:
    """Returns the companion `name` of each live field, where it has memory. A struct field counts member by member."""
    return [field._companion(name) for field in list(_with_companions.values()) if field._has_companion(name)]
