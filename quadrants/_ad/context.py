"""What intercepts launches and writes in one thread: its open tape, and its open forward mode."""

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
    def _before_launch(self, operands: Operands, call: CallValues) -> None: ...

    def _before_write(self, variable: ArrayVariable, box: Box) -> None: ...


@dataclass(eq=False)
class AdContext:
    tape: Any = None  # The open `Tape`, which is a layer above.
    forward_mode: OpenForwardMode | None = None
    is_recorded: bool = True  # Under `no_grad` and `grad_replaced`, the tape only keeps what is overwritten.
    has_tangents: bool = True  # Under `no_grad`, forward mode leaves the duals as they are.

    def launch(self, specialisation: Specialisation, bound: BoundArguments) -> Any:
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
        variable, box = variable_of(storage, self.forward_mode is not None).cells(index)
        if self.tape:
            if (primal := storage._primal and storage._primal()) and primal._companion("grad") is storage:
                self.tape._clear_once(variable)
            has_grad = self.is_recorded and storage.has_grad()
            grad = variable_of(storage.grad, bool(variable.dual)).cells(index)[0] if has_grad else None
            self.tape._before_write(variable, grad, box)
        if self.forward_mode and self.has_tangents:
            self.forward_mode._before_write(variable, box)

    def copy(self, target: Storage, source: Storage) -> bool:
        if not (source.has_grad() or source.has_dual()) or not target._type.is_float:
            return False
        shift = tuple(b - a for a, b in zip(*(each._offset or (0,) * len(each.shape) for each in (target, source))))
        _copy_kernel(shift)(target, source)
        return True


@functools.cache
def _copy_kernel(shift: tuple[int, ...]) -> Kernel:
    def copy_from(target: Tensor, source: Tensor) -> None:
        for index in grouped(target):
            target[index] = cast(source[[index[axis] + by for axis, by in enumerate(shift)]], target.dtype)

    return Kernel(copy_from)


_OUTSIDE = AdContext()


def current() -> AdContext:
    found = _hooks.interceptor.get()
    return found if isinstance(found, AdContext) else _OUTSIDE


class within:
    """Makes a context the thread's own, for a `with` block."""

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
