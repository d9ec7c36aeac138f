"""What can happen under a tape. An event adds its steps to a history, at once or when its segment is run again."""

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
    written: Parts

    @abstractmethod
    def play(self, history: TapeHistory, is_repeat: bool) -> Any:
        """Makes the event happen, and adds what the backward pass must do for it."""

    @abstractmethod
    def repeat_plainly(self) -> None:
        """Makes it happen again, from memory as it is now and with no backward pass to follow."""


class LaunchEvent(TapeEvent):
    outcome: list[SavedBox] | None = None  # What it wrote, if to launch it again might write something else.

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
        """Launches the kernel so that its adjoint can follow."""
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
    """Python has written a box. `grad` is given if the old contents were used, so that their adjoint differs."""

    def __init__(self, variable: ArrayVariable, grad: ArrayVariable | None, box: Box) -> None:
        self.written, self.grad, self.box = [(variable, box)], grad, box
        self.outcome: SavedBox | None = None  # Only a segment needs it.

    def play(self, history: TapeHistory, is_repeat: bool) -> None:
        history.before_write(self.written)
        self.repeat_plainly()
        if grad := self.grad:
            history.add(lambda: grad.clear(self.box), [])

    def repeat_plainly(self) -> None:
        if self.outcome and not self.outcome.is_current():  # Another library's array may be read-only.
            self.outcome.restore()


class CellUses(NamedTuple):
    read: Parts
    written: Parts


def _apart(parts: Parts, others: Parts) -> Parts:
    """Those of `parts` that meet none of `others`. A `.grad` is left out, since the backward pass must not undo it."""
    cells: dict[Hashable, CellSet] = defaultdict(CellSet)
    for variable, box in others:
        cells[variable.view_id].add(box)
    return [(each, box) for each, box in parts if not each.is_companion and cells[each.view_id].within(box) is None]


class CustomEvent(TapeEvent):
    """The end of a function whose gradient the program supplies."""

    def __init__(self, backward: Callable[[], object], uses: CellUses) -> None:
        """Cells that were both read and written are not kept, since such a function often exists to recompute them."""
        self.backward, self.written = backward, []
        self.needed = [*_apart(uses.read, uses.written), *_apart(uses.written, uses.read)]

    def play(self, history: TapeHistory, is_repeat: bool) -> None:
        history.add(self.backward, self.needed)

    def repeat_plainly(self) -> None:
        """The function's launches are events of their own."""


class Segment:
    """A run of events that keeps only the state before it. The backward pass runs it again to get its history."""

    def __init__(self, foreign: ForeignCopies) -> None:
        self.events: list[TapeEvent] = []
        self.start, self.foreign = OriginalContents(), foreign
        self.launches, self._nbytes = 0, 0

    @property
    def nbytes(self) -> int:
        return self.start.nbytes + self._nbytes

    def add(self, event: TapeEvent) -> Any:
        self.finish_write()
        for variable, box in event.written:
            self.start.save(variable, box)
        if not isinstance(event, LaunchEvent):
            return self.events.append(event)
        for variable, box in event.read:
            if variable.is_foreign:
                self.events.append(write := WriteEvent(variable, None, box))
                write.outcome = self.foreign.copy(variable, box)
        self.events.append(event)
        self.launches += 1
        if event.operands.is_repeatable:
            return event.operands.run(event.call)
        result = event.launch()
        event.outcome = [SavedBox(variable, box) for variable, box in event.written]
        self._nbytes += sum(saved.nbytes for saved in event.outcome) + event.log_bytes
        return result

    def finish_write(self) -> None:
        """The tape is told of a write from Python before it happens, so its outcome is taken at the next event."""
        if self.events and isinstance(write := self.events[-1], WriteEvent) and not write.outcome:
            write.outcome = SavedBox(*write.written[0])
            self._nbytes += write.outcome.nbytes

    def rewind(self, final: OriginalContents) -> None:
        for event in self.events:
            for variable, box in event.written:
                if variable.is_foreign:  # `final` does not know yet that these will be written.
                    final.save(variable, box)
        self.start.restore(through=final)

    def replay(self, final: OriginalContents) -> TapeHistory:
        self.rewind(final)
        history = TapeHistory()
        for event in self.events:
            event.play(history, is_repeat=True)
        return history
