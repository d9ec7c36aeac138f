"""`qd.ad.Tape`, which records launches and then runs their adjoints in reverse order."""

import contextlib
import math
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import TracebackType
from typing import Any

import numpy as np

from quadrants import _hooks, _session
from quadrants._ad import context
from quadrants._ad.adjoints import grads_of
from quadrants._ad.checks import AccessRuleValidator, check_gradients
from quadrants._ad.events import CellUses, CustomEvent, LaunchEvent, Segment, TapeEvent, WriteEvent
from quadrants._ad.history import CellSet, ForeignCopies, OriginalContents, TapeHistory
from quadrants._ad.prepared import PreparedLaunch, prepared_launch
from quadrants._ad.sparse_trees import RecordedTrees, as_recorded
from quadrants._ad.variables import ArrayVariable, adjoint_variable, foreign_variable, variable_of
from quadrants._ad.versions import TensorVersions
from quadrants._errors import QuadrantsRuntimeError, also
from quadrants._lang.values import describe
from quadrants._runtime.plan import BoundArguments
from quadrants._runtime.prebound import CallValues
from quadrants._runtime.specialisation import Specialisation
from quadrants._storage import memory, pytorch
from quadrants._storage.base import Storage
from quadrants._storage.companions import companions_in_use
from quadrants._storage.struct_storage import StructStorage
from quadrants._storage.tensor import unwrap
from quadrants_codegen.autodiff.footprints import Box

_Misuse = also(QuadrantsRuntimeError, AssertionError)  # Upstream raises an AssertionError for these mistakes.
_ONE = np.ones(())


def clear_all_gradients() -> None:
    """Sets the `.grad` of every field to zero. The gradients of ndarrays and of PyTorch's tensors are not changed."""
    for grad in companions_in_use("grad"):
        variable_of(grad, with_dual=True).clear()


class Tape:
    """A context manager for reverse-mode differentiation.

    `with Tape(loss):` records the launches inside it. When it ends, it adds the gradient of `loss` to the `.grad` of
    each array that those kernels have used.

    `loss` has one element, and is set to zero first. With `clear_gradients`, the `.grad` of every field is set to zero
    too, as is that of any other array when a launch first uses it. With `validation`, which needs
    `qd.init(debug=True)`, a launch fails if it writes a cell that has been read. `grad_check` lists arrays whose
    gradients are compared with finite differences.

    With `checkpoint_every=n`, the tape keeps only the state before every n-th launch, and the backward pass runs the
    launches between two such states again. `peak_bytes` is the most memory that the tape has held at one time.
    """

    def __init__(
        self,
        loss: Any = None,
        clear_gradients: bool = True,
        validation: bool = False,
        grad_check: Sequence[Any] | None = None,
        *,
        checkpoint_every: int | None = None,
    ) -> None:
        if checkpoint_every is not None and operator.index(checkpoint_every) < 1:
            raise ValueError(f"checkpoint_every is a number of launches, so it cannot be {checkpoint_every}.")
        if grad_check is not None and not isinstance(grad_check, (list, tuple)):
            raise _Misuse(f"grad_check takes a list of arrays, not {describe(grad_check)}.")
        if validation and not _session.config().debug:
            _hooks.warn("Tape(validation=True) has no effect without qd.init(debug=True).", UserWarning, 2)
        self.loss, self.clear_gradients, self.peak_bytes = loss, clear_gradients, 0
        self._checked_arrays = list(grad_check or ())
        # `grad_check` must run the launches again, which only segments allow, so it gets one endless segment.
        self._segment_length = checkpoint_every or (sys.maxsize if grad_check else None)
        self._validator = AccessRuleValidator() if validation and _session.config().debug else None
        # The tape's context, while its `with` statement is open.
        self._scope: context.within | None = None
        self._has_run = False
        # The name of the kernel whose launch has failed and left its arrays half written, if any.
        self._failed_kernel: str | None = None
        self._forget()

    def _forget(self) -> None:
        """Resets all that the tape records, which also frees the memory that it holds."""
        self._history, self._foreign = TapeHistory(), ForeignCopies()
        self._segments: list[Segment] = []
        self._earlier_bytes = 0  # The bytes that the segments before the last one hold.
        # The gradients that have been cleared. Holding each keeps its address from passing to another array.
        self._cleared: dict[Hashable, ArrayVariable] = {}
        self._versions = TensorVersions()
        self._trees = RecordedTrees()
        self._just_read: dict[Hashable, object] = {}  # What Python has read since the latest launch without a result.
        self._is_updating = False  # Whether Python is assigning to an element that it has just read, as `+=` does.
        # The gradients that the backward pass will change.
        self._grad_view_ids: set[Hashable] = set()
        self._prepared: dict[Hashable, PreparedLaunch] = {}
        # These are kept alive here, since a `PreparedLaunch` refers to its kernel only weakly.
        self._kernels: set[Specialisation] = set()
        # The cells that recorded launches have used. Few programs ever need them, so launches wait in `_pending_uses`
        # until a write from Python does.
        self._used_cells: dict[Hashable, CellSet] = defaultdict(CellSet)
        self._pending_uses: list[LaunchEvent | CellUses] = []
        # The cells that the running `grad_replaced` function has used so far.
        self._custom_uses: CellUses | None = None
        # For each `.grad` that a recorded kernel needs as an input: the kernel's name, and the array's.
        self._read_grads: dict[Hashable, tuple[str, str]] = {}

    def _loss_variables(self) -> tuple[ArrayVariable, ArrayVariable]:
        """Checks the loss, and returns it and its gradient as variables."""
        loss, with_duals = unwrap(self.loss), context.current().forward_mode is not None
        is_ours = isinstance(loss, Storage)
        if not is_ours and not pytorch.is_tensor(loss):
            raise QuadrantsRuntimeError(f"A tape's loss must be a field, an ndarray or a tensor, not {describe(loss)}.")
        if math.prod(loss.shape) != 1:
            raise QuadrantsRuntimeError(f"A tape's loss must have one element, but its shape is {tuple(loss.shape)}.")
        value = variable_of(loss, with_duals) if is_ours else foreign_variable(loss, 0)
        if not (loss.has_grad() if is_ours else loss.requires_grad):
            remedy = "Allocate it with needs_grad=True" if is_ours else "Make it with requires_grad=True"
            raise QuadrantsRuntimeError(f"The tape's loss has no gradient. {remedy}.")
        return value, adjoint_variable(loss.grad if is_ours else loss, 0, with_duals)

    def __enter__(self) -> "Tape":
        if self._scope or self._has_run:
            raise _Misuse("A tape can be entered only once. Make another one.")
        if context.current().tape:
            raise QuadrantsRuntimeError("A tape cannot be opened inside another. For second derivatives, use FwdMode.")
        self._loss, self._loss_grad = self._loss_variables()
        self._session = _session.current()
        if self.clear_gradients:
            clear_all_gradients()
        self._loss.clear()
        self._outer = outer = context.current()
        self._scope = context.within(context.AdContext(self, outer.forward_mode, True, outer.has_tangents))
        self._scope.__enter__()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        assert self._scope
        self._scope.__exit__()
        try:
            if kind is None and not self._has_run:
                self.grad()
        finally:
            self._has_run, self._scope = True, None
            self._trees.release()
            self._forget()

    def grad(self) -> None:
        """Runs the backward pass now, and not at the end of the `with` statement, where an exception skips it."""
        if self._has_run or not self._scope:
            raise _Misuse("A tape's backward pass runs once, at the end of its `with` block.")
        self._has_run = True
        final = OriginalContents()  # The backward pass rewinds the arrays, and this puts them back afterwards.
        self._check_recording()
        if not self.clear_gradients:
            self._trees.clear_lost_gradients()
        self._loss_grad.clear()
        memory.write(self._loss_grad.value, _ONE)
        with context.within(self._outer):
            try:
                self._run_backward(final)
                if self._checked_arrays:
                    check_gradients(self._checked_arrays, self._loss, self._segments, final)
            finally:
                final.restore()

    def _check_recording(self) -> None:
        """Raises an error if what has been recorded cannot give a right gradient."""
        if self._session is not _session.active:
            raise QuadrantsRuntimeError("qd.reset() or qd.init() has freed the arrays that this tape has recorded.")
        if self._failed_kernel:
            raise QuadrantsRuntimeError(
                f"A launch of `{self._failed_kernel}` has failed, so this tape has no gradient."
            )
        for view_id, (kernel, name) in self._read_grads.items():
            if view_id in self._grad_view_ids:
                raise QuadrantsRuntimeError(
                    f"The gradient of `{kernel}` needs the values of `{name}`, a `.grad` that this tape's backward "
                    "pass changes. Copy it to another array before the tape."
                )
        if any(view_id in self._grad_view_ids for segment in self._segments for view_id, _ in segment.start.saved):
            raise QuadrantsRuntimeError(
                "The tape's block writes to a `.grad`, and checkpoint_every and grad_check would repeat that during "
                "the backward pass. A tape clears gradients itself, so leave the write out."
            )

    def _run_backward(self, final: OriginalContents) -> None:
        """Runs the history or, with checkpoints, each segment's from the last. `final` gets what this overwrites."""
        self._history.run_backward(final)
        for segment in reversed(self._segments):
            segment.finish_write()
            history = segment.replay(final)
            self._note_bytes(history.nbytes)
            history.run_backward(final)
            segment.rewind(final)

    # ------------------------------------------------------------ recording

    def _note_bytes(self, more: int = 0) -> None:
        """Updates `peak_bytes` from the segments and `more` further bytes."""
        in_segments = self._earlier_bytes + self._segments[-1].nbytes + self._foreign.nbytes
        self.peak_bytes = max(self.peak_bytes, in_segments + more)

    def _add(self, event: TapeEvent) -> Any:
        """Makes an event happen, records it in the history or in a segment, and returns its result."""
        if self._segment_length is None:
            result = event.play(self._history, False)
            self.peak_bytes = self._history.nbytes
            return result
        # A new segment never begins inside a `grad_replaced` function.
        if not self._segments or (self._segments[-1].launches >= self._segment_length and self._custom_uses is None):
            if self._segments:
                last = self._segments[-1]
                last.finish_write()
                self._earlier_bytes += last.nbytes
            self._segments.append(Segment(self._foreign))
        result = self._segments[-1].add(event)
        self._note_bytes()
        return result

    def _prepare(
        self, where: context.AdContext, specialisation: Specialisation, bound: BoundArguments
    ) -> PreparedLaunch:
        """Returns the prepared launch, from the kernel's cache unless it has duals or a validator's marks."""

        def make(holder: Specialisation) -> PreparedLaunch:
            operands, grads = where.operands(holder, bound), grads_of(holder, bound, where.forward_mode is not None)
            if where.is_recorded and self._validator:
                operands, grads = self._validator.watch(operands, grads)
            return PreparedLaunch(operands, grads, where.is_recorded)

        if where.forward_mode or self._validator:
            return make(specialisation)
        return prepared_launch(specialisation, bound, where.is_recorded, make)

    def _launch(self, where: context.AdContext, specialisation: Specialisation, bound: BoundArguments) -> Any:
        """Records and runs a launch, and returns its result."""
        specialisation = as_recorded(specialisation)
        # Simulations repeat launches that differ only in their scalars. An entry keeps its arrays alive, so their ids
        # stay valid.
        key = specialisation, where.is_recorded, where.has_tangents, *map(id, bound.arrays)
        if not (prepared := self._prepared.get(key)):
            prepared = self._prepare(where, specialisation, bound)
            self._kernels.add(specialisation)
            self._trees.add(specialisation.translation.sparse_trees)
            for grad in filter(None, prepared.grads):
                self._clear_once(grad)
                self._grad_view_ids.add(grad.view_id)
            for variable, name in prepared.needed_companions:
                self._read_grads[variable.view_id] = specialisation.kernel.name, name
            if not prepared.has_foreign:
                self._prepared[key] = prepared
        if prepared.has_foreign and prepared.adjoint:
            self._versions.check(prepared.operands, prepared.grads)
        event = LaunchEvent(prepared, CallValues(bound.scalars, bound.arguments, specialisation.new_seed(bound)))
        if where.forward_mode:
            where.forward_mode._before_launch(event.operands, event.call)
        if not specialisation.translation.result:  # A launch with a result may be the middle of `x[i] += kernel()`.
            self._just_read.clear()
        if event.adjoint:
            self._pending_uses.append(event)
        elif self._custom_uses is not None:
            self._custom_uses.read.extend(event.read)
            self._custom_uses.written.extend(event.written)
        try:
            result = self._add(event)
        except BaseException:
            self._failed_kernel = specialisation.kernel.name
            raise
        if prepared.has_foreign:
            self._versions.note(prepared.operands, prepared.grads)
        return result

    def _clear_once(self, grad: ArrayVariable) -> None:
        """Clears the gradient of an ndarray or a tensor on its first use, since no list of all such arrays exists."""
        # Only a field's form has strides, and the fields' gradients were all cleared when the tape began.
        if self.clear_gradients and grad.form.strides is None and grad.view_id not in self._cleared:
            self._cleared[grad.view_id] = grad
            grad.clear()

    def _before_write(self, variable: ArrayVariable, grad: ArrayVariable | None, box: Box) -> None:
        """Records a write from Python.

        If no launch has used the cells yet, the write counts as setting an input, and the cells keep their gradient.
        """
        if variable.sparse:
            self._trees.add([variable.sparse.tree])
        while self._pending_uses:
            event = self._pending_uses.pop()
            for other, part in (*event.read, *event.written):
                self._used_cells[other.view_id].add(part)
        is_used = variable.view_id in self._used_cells and self._used_cells[variable.view_id].within(box) is not None
        if grad and is_used and self._is_updating:
            raise QuadrantsRuntimeError(
                "Python reads this element and then writes it, as `+=` does, and a tape cannot differentiate that. "
                "Update it in a kernel."
            )
        if self._custom_uses is not None:
            self._custom_uses.written.append((variable, box))
        self._add(WriteEvent(variable, grad if is_used else None, box))

    def _before_read(self, container: object, key: Hashable) -> None:
        """Notes a read from Python, in order to notice `+=`, and to know the inputs of a `grad_replaced` function."""
        # Holding the container keeps its id from passing to another object.
        self._just_read[id(container), key] = container
        if self._custom_uses is not None and isinstance(container, (Storage, StructStorage)):
            for storage in container._member_fields() if isinstance(container, StructStorage) else [container]:
                index: Any = key if storage is container and key else ()
                if isinstance(storage, Storage):  # A quantised member reports the read of its word itself.
                    self._custom_uses.read.append(variable_of(storage).cells(storage._located(index)))

    def _assign(self, container: object, key: Hashable, store: Callable[[], None]) -> None:
        """Runs Python's store to an element, and notes meanwhile whether that element has just been read."""
        self._is_updating = (id(container), key) in self._just_read
        try:
            store()
        finally:
            self._is_updating = False

    @contextlib.contextmanager
    def _replacing(self, backward: Callable[[], object]) -> Iterator[None]:
        """Collects the cells that a `grad_replaced` function uses, and then records `backward` as its gradient."""
        uses = self._custom_uses = CellUses([], [])
        try:
            yield
            self._add(CustomEvent(backward, uses))
            self._pending_uses.append(uses)
        finally:
            self._custom_uses = None
