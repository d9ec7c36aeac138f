"""Intercepts one thread's launches and its accesses from Python, and passes them to its open tape or forward mode."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

from quadrants import _hooks
from quadrants._ad.launches import Operands
from quadrants._ad.prepared import PreparedLaunch, prepared_launch
from quadrants._ad.variables import ArrayVariable, variable_of
from quadrants._lang.functions import cast
from quadrants._lang.iteration import grouped
from quadrants._runtime.kernel import Kernel
from quadrants._runtime.plan import BoundArguments
from quadrants._runtime.prebound import CallValues
from quadrants._runtime.specialisation import Specialisation
from quadrants._storage.base import Storage
from quadrants._storage.tensor import Tensor
from quadrants_codegen.autodiff.footprints import Box


class OpenForwardMode(Protocol):
    """The part of `FwdMode` that a context calls. `FwdMode` itself imports this module."""

    def _before_launch(self, operands: Operands, call: CallValues) -> None: ...

    def _before_write(self, variable: ArrayVariable, box: Box) -> None: ...


@dataclass(eq=False)
class AdContext:
    """The tape and the forward mode that are open in a thread. It is the interceptor that `_hooks` calls."""

    tape: Any = None  # The open `Tape`. Its class is not named here, since its module imports this one.
    forward_mode: OpenForwardMode | None = None
    # False under `no_grad` and `grad_replaced`, where the tape only keeps what is overwritten.
    is_recorded: bool = True
    has_tangents: bool = True  # False under `no_grad`, where forward mode leaves the duals as they are.

    def launch(self, specialisation: Specialisation, bound: BoundArguments) -> Any:
        """Launches a kernel under the tape, or else with tangents, and returns its result."""
        if self.tape:
            return self.tape._launch(self, specialisation, bound)

        def make(holder: Specialisation) -> PreparedLaunch:
            return PreparedLaunch(self.operands(holder, bound), (), is_differentiated=False)

        assert self.forward_mode
        operands = prepared_launch(specialisation, bound, self.has_tangents, make, "dual").operands
        call = CallValues(bound.scalars, bound.arguments, specialisation.new_seed(bound))
        self.forward_mode._before_launch(operands, call)
        return operands.run(call)

    def operands(self, specialisation: Specialisation, bound: BoundArguments) -> Operands:
        operands = Operands.of(specialisation, bound, self.forward_mode is not None)
        operands.has_tangents = self.has_tangents
        return operands

    def before_read(self, container: object, key: Hashable) -> None:
        if self.tape:
            self.tape._before_read(container, key)

    def assign(self, container: object, key: Hashable, store: Callable[[], None]) -> None:
        if self.tape:
            self.tape._assign(container, key, store)
        else:
            store()

    def before_write(self, storage: Storage, index: tuple[int, ...]) -> None:
        """Tells the tape and the forward mode that Python will write the cells whose indices begin with `index`."""
        variable, box = variable_of(storage, self.forward_mode is not None).cells(index)
        if self.tape:
            # If Python writes a `.grad`, the tape must clear that array now, or its first launch would clear what was
            # written.
            if (primal := storage._primal and storage._primal()) and primal._companion("grad") is storage:
                self.tape._clear_once(variable)
            has_grad = self.is_recorded and storage.has_grad()
            grad = variable_of(storage.grad, bool(variable.dual)).cells(index)[0] if has_grad else None
            self.tape._before_write(variable, grad, box)
        if self.forward_mode and self.has_tangents:
            self.forward_mode._before_write(variable, box)

    def copy(self, target: Storage, source: Storage) -> bool:
        """Copies an array that has derivatives by launching a kernel, so that the copy is differentiated.

        Returns False, and copies nothing, if there is nothing to differentiate. The caller then makes the copy.
        """
        if not (source.has_grad() or source.has_dual()) or not target._type.is_float:
            return False
        target_offset, source_offset = (each._offset or (0,) * len(each.shape) for each in (target, source))
        shift = tuple(b - a for a, b in zip(target_offset, source_offset))
        _copy_kernel(shift)(target, source)
        return True


@functools.cache
def _copy_kernel(shift: tuple[int, ...]) -> Kernel:
    """Returns a kernel that copies between two arrays whose index offsets differ by `shift`."""

    def copy_from(target: Tensor, source: Tensor) -> None:
        for index in grouped(target):
            target[index] = cast(source[[index[axis] + by for axis, by in enumerate(shift)]], target.dtype)

    return Kernel(copy_from)


_OUTSIDE = AdContext()


def current() -> AdContext:
    """Returns the thread's context. Outside any tape and forward mode, that is an empty one."""
    found = _hooks.interceptor.get()
    return found if isinstance(found, AdContext) else _OUTSIDE


class within:
    """Makes a context the thread's own for the length of a `with` statement."""

    def __init__(self, context: AdContext) -> None:
        self._active = context if context.tape or context.forward_mode else None

    def __enter__(self) -> None:
        self._token = _hooks.interceptor.set(self._active)
        if self._active:
            _hooks.intercepting.append(self._active)

    def __exit__(self, *error: object) -> None:
        _hooks.interceptor.reset(self._token)
        if self._active:
            _hooks.intercepting.remove(self._active)
