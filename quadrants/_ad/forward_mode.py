"""`qd.ad.FwdMode`, under which each launch computes tangents along with its values."""

import contextlib
import itertools
import math
from collections.abc import Hashable
from dataclasses import replace
from types import TracebackType
from typing import Any

import numpy as np

from quadrants._ad import context
from quadrants._ad.history import CellSet
from quadrants._ad.launches import Operands
from quadrants._ad.variables import ArrayVariable, variable_of
from quadrants._errors import QuadrantsRuntimeError, also
from quadrants._lang.values import describe
from quadrants._runtime.prebound import CallValues
from quadrants._storage.base import Storage
from quadrants._storage.companions import companions_in_use
from quadrants._storage.tensor import unwrap
from quadrants_codegen.autodiff.footprints import Box

_Misuse = also(QuadrantsRuntimeError, AssertionError)  # Upstream raises an AssertionError for these mistakes.


def _with_dual(given: Any, role: str) -> Storage:
    """Returns the storage of an argument of `FwdMode`, after checking that it has a dual."""
    if not isinstance(storage := unwrap(given), Storage):
        raise _Misuse(f"FwdMode's {role} must be a field, an ndarray or a qd.Tensor, not {describe(given)}.")
    if not storage.has_dual():
        raise _Misuse(f"FwdMode's {role} has no dual. Allocate it with needs_dual=True, or call lazy_dual().")
    return storage


class FwdMode:
    """A context manager for forward-mode differentiation.

    Inside `with FwdMode(loss, param, seed):`, each launch also gives the `.dual` of each array the derivative of that
    array with respect to `param`, in the direction `seed`.

    `seed` has a number for each scalar of `param`, and may be left out if there is only one. `loss` is an array or a
    list of arrays. With `clear_gradients`, all duals other than that of `param` are set to zero first.
    """

    def __init__(self, loss: Any, param: Any, seed: Any = None, clear_gradients: bool = True) -> None:
        self.loss, self.param, self.seed, self.clear_gradients = loss, param, seed, clear_gradients
        self._stack = contextlib.ExitStack()
        # The duals that have been cleared, by their `view_id`.
        self._cleared: dict[Hashable, ArrayVariable] = {}

    def __enter__(self) -> None:
        """Checks the arguments, clears the duals, and sets the dual of `param` to the seed."""
        outer = context.current()
        if outer.tape or outer.forward_mode:
            raise QuadrantsRuntimeError("FwdMode cannot be opened inside a tape or itself. Open the tape inside it.")
        losses = [
            _with_dual(each, "loss") for each in (self.loss if isinstance(self.loss, (list, tuple)) else [self.loss])
        ]
        param = _with_dual(self.param, "param")
        shape = (*param.shape, *param._element_shape)
        if self.seed is None and math.prod(shape) != 1:
            raise QuadrantsRuntimeError(f"FwdMode needs a seed for a param of shape {shape}.")
        seed = np.asarray(1.0 if self.seed is None else self.seed, np.float64)
        if seed.size != math.prod(shape):
            raise _Misuse(f"FwdMode's seed has {seed.size} numbers, but its param has {math.prod(shape)}.")
        cleared = [*companions_in_use("dual"), *(each.dual for each in losses)] if self.clear_gradients else []
        self._cleared = {variable.view_id: variable for variable in map(variable_of, (*cleared, param.dual))}
        for variable in self._cleared.values():
            variable.clear()
        param.dual.from_numpy(seed.reshape(shape))
        self._param = param
        self._param_view_id = variable_of(param).part(())[0].view_id
        self._used_cells = CellSet()  # The cells of `param` that launches have used.
        # A state that is stepped in place is both the param and a loss, and keeps its dual.
        self._clears_param = not any(each is param for each in losses)
        self._stack.enter_context(context.within(replace(outer, forward_mode=self)))

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._stack.close()
        self._cleared = {}
        if self._clears_param and self._param.has_dual():  # `qd.reset` may have freed it.
            variable_of(self._param.dual).clear()

    def _before_launch(self, operands: Operands, call: CallValues) -> None:
        """Clears the duals that this launch is the first to use, and notes which cells of `param` it uses.

        Duals are cleared on first use because no list of all ndarrays exists.
        """
        for number, variable in enumerate(operands.variables):
            if not (dual := variable.dual):
                continue
            if self.clear_gradients and dual.view_id not in self._cleared:
                self._cleared[dual.view_id] = dual
                dual.clear()
            if operands.has_tangents and variable.part(())[0].view_id == self._param_view_id:
                for other, box in itertools.chain(*operands.boxes(call)):
                    if other == number:
                        # On the CPU, the index of a sparse cell may count through two axes, so its box says little.
                        self._used_cells.add(variable.part(variable.whole if variable.sparse else box)[1])

    def _before_write(self, variable: ArrayVariable, box: Box) -> None:
        """Clears the tangents of the cells that Python writes, since those values are constants.

        A cell of `param` that no launch has used yet keeps its seed. As under a tape, that write counts as setting an
        input.
        """
        if variable.dual and (variable.view_id != self._param_view_id or self._used_cells.within(box) is not None):
            variable.dual.clear(box)
