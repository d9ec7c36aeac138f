"""The events that a tape records: launches, writes from Python, and calls of functions with their own gradients.

An event adds its steps to a history. It does so at once or, under `checkpoint_every`, when its segment is run again.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from quadrants._ad.adjoints import Logs
from quadrants._ad.history import CellSet, ForeignCopies, OriginalContents, TapeHistory
from quadrants._ad.launches import Parts
from quadrants._ad.prepared import PreparedLaunch
from quadrants._ad.variables import ArrayVariable, SavedBox, bytes_in
from quadrants._runtime.prebound import CallValues
from quadrants_codegen.autodiff.footprints import Box


class TapeEvent(ABC):
    """Something that has happened under a tape, and that can be repeated. `written` is what it may write."""

    written: Parts

    @abstractmethod
    def play(self, history: TapeHistory, is_repeat: bool) -> Any:
        """Makes the event happen, and adds to the history what the backward pass must do for it."""

    @abstractmethod
    def repeat_plainly(self) -> None:
        """Makes the event happen again, from memory as it is now, and with no backward pass to follow."""


class LaunchEvent(TapeEvent):
    """One launch of a kernel."""

    # What the launch wrote. It is kept only if launching again might write something else.
    outcome: list[SavedBox] | None = None

    def __init__(self, prepared: PreparedLaunch, call: CallValues) -> None:
        self.operands, self.adjoint, self.call = prepared.operands, prepared.adjoint, call
        self.written, self.needed = prepared.footprint(call)
        self.logs: Logs = {}

    @property
    def read(self) -> Parts:
        return self.operands.parts(self.operands.boxes(self.call).read)

    @property
    def log_bytes(self) -> int:
        return sum(map(bytes_in, self.logs.values()))

    def launch(self, is_silent: bool = False) -> Any:
        """Launches the kernel, and keeps the logs that its adjoint needs. With `is_silent`, nothing is printed."""
        if not self.adjoint:
            return (self.operands.silent if is_silent else self.operands).run(self.call)
        result, self.logs = self.adjoint.forward(self.call, is_silent)
        return result

    def play(self, history: TapeHistory, is_repeat: bool) -> Any:
        result = None
        history.before_write(self.written)
        if self.outcome is None:
            result = self.launch(is_silent=is_repeat)
        else:
            for saved in self.outcome:
                saved.restore()
        if self.adjoint and self.adjoint.has_work:
            history.add(self._backward, self.needed, self.log_bytes if self.logs else 0)
        return result

    def _backward(self) -> None:
        assert self.adjoint
        self.adjoint.backward(self.call, self.logs)
        self.logs = {}

    def repeat_plainly(self) -> None:
        self.operands.silent.run(self.call)


class WriteEvent(TapeEvent):
    """A write from Python to a box of an array.

    `grad` is given if a launch has used the old contents. The backward pass then clears that box of the gradient, as
    the reverse of any store does.
    """

    def __init__(self, variable: ArrayVariable, grad: ArrayVariable | None, box: Box) -> None:
        self.written, self.grad, self.box = [(variable, box)], grad, box
        self.outcome: SavedBox | None = None  # What Python wrote. Only a segment needs it.

    def play(self, history: TapeHistory, is_repeat: bool) -> None:
        history.before_write(self.written)
        self.repeat_plainly()
        if grad := self.grad:
            history.add(lambda: grad.clear(self.box), [])

    def repeat_plainly(self) -> None:
        # Equal contents are not written again, since another library's array may be read-only.
        if self.outcome and not self.outcome.is_current():
            self.outcome.restore()


class CellUses(NamedTuple):
    """The cells that a `grad_replaced` function has read and written."""

    read: Parts
    written: Parts


def _apart(parts: Parts, others: Parts) -> Parts:
    """Returns the `parts` that overlap none of `others`, without any `.grad`, which the backward pass must not undo."""
    cells: dict[Hashable, CellSet] = defaultdict(CellSet)
    for variable, box in others:
        cells[variable.view_id].add(box)
    return [(each, box) for each, box in parts if not each.is_companion and cells[each.view_id].within(box) is None]


class CustomEvent(TapeEvent):
    """The end of a call of a `grad_replaced` function.

    The tape keeps the cells that the function has only read or only written. It does not keep those that were both read
    and written, since such a function often exists to recompute them.
    """

    def __init__(self, backward: Callable[[], object], uses: CellUses) -> None:
        self.backward, self.written = backward, []
        self.needed = [*_apart(uses.read, uses.written), *_apart(uses.written, uses.read)]

    def play(self, history: TapeHistory, is_repeat: bool) -> None:
        history.add(self.backward, self.needed)

    def repeat_plainly(self) -> None:
        """Does nothing, since the function's launches are events of their own."""


class Segment:
    """The events between two checkpoints of a tape, with the contents of memory before the first of them.

    A segment keeps no history. The backward pass rewinds it and runs it again to get one.
    """

    def __init__(self, foreign: ForeignCopies) -> None:
        self.events: list[TapeEvent] = []
        self.start, self.foreign = OriginalContents(), foreign
        self.launches, self._nbytes = 0, 0

    @property
    def nbytes(self) -> int:
        return self.start.nbytes + self._nbytes

    def add(self, event: TapeEvent) -> Any:
        """Appends an event, and saves what it will overwrite. A launch is also run, and its result is returned."""
        self.finish_write()
        for variable, box in event.written:
            self.start.save(variable, box)
        if not isinstance(event, LaunchEvent):
            return self.events.append(event)
        for variable, box in event.read:
            # Another library may change its array unseen, so a repeat must first put back what this launch reads.
            if variable.is_foreign:
                self.events.append(write := WriteEvent(variable, None, box))
                write.outcome = self.foreign.copy(variable, box)
        self.events.append(event)
        self.launches += 1
        if event.operands.is_repeatable:
            return event.operands.run(event.call)
        # A repeat might write something else, so the logs and the outcome of this very launch are kept.
        result = event.launch()
        event.outcome = [SavedBox(variable, box) for variable, box in event.written]
        self._nbytes += sum(saved.nbytes for saved in event.outcome) + event.log_bytes
        return result

    def finish_write(self) -> None:
        """Saves what the latest event wrote, if that was a write from Python.

        The tape is told of such a write before it happens, so the outcome can be taken only at the next event.
        """
        if self.events and isinstance(write := self.events[-1], WriteEvent) and not write.outcome:
            write.outcome = SavedBox(*write.written[0])
            self._nbytes += write.outcome.nbytes

    def rewind(self, final: OriginalContents) -> None:
        """Restores memory to its state before the segment. `final` gets the contents that this overwrites."""
        for event in self.events:
            for variable, box in event.written:
                if variable.is_foreign:  # `final` does not know yet that these will be written.
                    final.save(variable, box)
        self.start.restore(through=final)

    def replay(self, final: OriginalContents) -> TapeHistory:
        """Rewinds the segment and runs its events again. Returns their history."""
        self.rewind(final)
        history = TapeHistory()
        for event in self.events:
            event.play(history, is_repeat=True)
        return history
