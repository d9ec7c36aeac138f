"""`qd.perf_dispatch`: an autotuner, which calls whichever of several implementations has proved fastest."""

import collections
import functools
import inspect
import os
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from quadrants import _hooks
from quadrants._errors import QuadrantsRuntimeError, QuadrantsSyntaxError
from quadrants._runtime.lifecycle import sync

_DEFAULT_REPEAT_COUNT = 300


@dataclass(eq=False)
class Implementation:
    """One implementation of a prototype, as `register` returns it.

    It is deliberately not a function, so that `@qd.kernel` above `@op.register` is refused.
    """

    function: Callable[..., Any]
    is_compatible: Callable[..., bool] | None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


@dataclass
class _TrialRound:
    """One round of trials for one *geometry*, which is a value of the user's `get_geometry_hash`.

    It has each implementation's number of calls and best time, and in the end the winner. `calls_since` counts the
    calls after the winner was chosen.
    """

    warmup: int
    calls: collections.Counter[Implementation] = field(default_factory=collections.Counter)
    seconds: dict[Implementation, float] = field(default_factory=dict)
    winner: Implementation | None = None
    chosen_at: float = 0.0
    calls_since: int = 0


@dataclass(eq=False)
class Dispatcher:
    """A prototype under `qd.perf_dispatch`. Calling it runs one of the implementations that `register` has added."""

    prototype: Callable[..., Any]
    get_geometry_hash: Callable[..., Hashable]
    first_warmup: int
    warmup: int
    active: int
    repeat_after_count: int
    repeat_after_seconds: float

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self.prototype)
        self._implementations: list[Implementation] = []
        self._rounds: dict[Hashable, _TrialRound] = {}
        # The variable has the form "prototype:implementation,prototype:implementation".
        choices = (entry.strip().partition(":") for entry in os.environ.get("QD_PERFDISPATCH_FORCE", "").split(","))
        self._forced = next((choice for name, _, choice in choices if name == self.prototype.__name__), None)

    def register(self, implementation: Any = None, *, is_compatible: Callable[..., bool] | None = None) -> Any:
        """Adds a kernel or a Python function as an implementation.

        `is_compatible` is given the arguments of each call, and says whether this implementation can take them.
        """
        if implementation is None:
            return functools.partial(self.register, is_compatible=is_compatible)
        got, wanted = (list(inspect.signature(function).parameters) for function in (implementation, self.prototype))
        if got != wanted:
            raise QuadrantsSyntaxError(
                f"`{implementation.__name__}` must have the parameters of `{self.prototype.__name__}`, "
                f"({', '.join(wanted)}), but it has ({', '.join(got)})."
            )
        made = Implementation(implementation, is_compatible)
        self._implementations.append(made)
        return made

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._forced and (forced := self._find_forced()):
            return forced(*args, **kwargs)
        geometry = self.get_geometry_hash(*args, **kwargs)
        trials = self._rounds.get(geometry)
        if trials is None or self._is_stale(trials):
            trials = self._rounds[geometry] = _TrialRound(self.warmup if trials else self.first_warmup)
        winner = trials.winner
        if winner and (not winner.is_compatible or winner.is_compatible(*args, **kwargs)):
            return winner.function(*args, **kwargs)
        compatible = [
            one for one in self._implementations if not one.is_compatible or one.is_compatible(*args, **kwargs)
        ]
        if not compatible:
            raise QuadrantsRuntimeError(f"No implementation of `{self.prototype.__name__}` can take these arguments.")
        return (
            compatible[0](*args, **kwargs) if len(compatible) == 1 else self._try_next(trials, compatible, args, kwargs)
        )

    def _find_forced(self) -> Implementation | None:
        """Returns the implementation that QD_PERFDISPATCH_FORCE names, or else warns once and returns None."""
        named = {one.function.__name__: one for one in self._implementations}
        if self._forced not in named:
            _hooks.warn(
                f"QD_PERFDISPATCH_FORCE names `{self._forced}`, but the implementations of "
                f"`{self.prototype.__name__}` are {', '.join(named)}. They will be timed.",
                RuntimeWarning,
                stacklevel=3,
            )
            self._forced = None
        return named.get(self._forced or "")

    def _is_stale(self, trials: _TrialRound) -> bool:
        """Counts a call of the winner, and returns whether it is time for a new round of trials."""
        if not trials.winner:
            return False
        trials.calls_since += 1
        is_old = 0 < self.repeat_after_seconds <= time.perf_counter() - trials.chosen_at
        return is_old or 0 < self.repeat_after_count <= trials.calls_since

    def _try_next(self, trials: _TrialRound, compatible: list[Implementation], args: Any, kwargs: Any) -> Any:
        """Runs the implementation with the fewest trials, and picks the winner once each has had enough."""
        chosen = min(compatible, key=lambda one: trials.calls[one])
        if trials.calls[chosen] < trials.warmup:
            result = chosen(*args, **kwargs)
        else:
            sync()
            start = time.perf_counter()
            result = chosen(*args, **kwargs)
            sync()
            trials.seconds[chosen] = min(time.perf_counter() - start, trials.seconds.get(chosen, float("inf")))
        trials.calls[chosen] += 1
        if all(trials.calls[one] >= trials.warmup + self.active for one in compatible):
            trials.winner, trials.chosen_at = min(compatible, key=trials.seconds.__getitem__), time.perf_counter()
        return result


def perf_dispatch(
    *,
    get_geometry_hash: Callable[..., Hashable],
    first_warmup: int = 1,
    warmup: int = 0,
    active: int = 1,
    repeat_after_count: int | None = None,
    repeat_after_seconds: float | None = None,
) -> Callable[[Callable[..., Any]], Dispatcher]:
    """Marks a prototype, whose method `register` adds implementations. Each call runs exactly one of them.

    For each value of `get_geometry_hash(*arguments)`, the implementations take turns. Each gets `first_warmup` untimed
    calls, and then `active` timed ones. The fastest then serves until `repeat_after_count` calls or
    `repeat_after_seconds` have passed, when the trials start again with `warmup` untimed calls. A limit of 0 means
    never. If neither limit is given, the trials are repeated every 300 calls.
    """
    if active < 1 or min(first_warmup, warmup) < 0:
        raise ValueError("active must be at least 1, and first_warmup and warmup cannot be negative.")
    if repeat_after_count is None and repeat_after_seconds is None:
        repeat_after_count = _DEFAULT_REPEAT_COUNT
    repeats = repeat_after_count or 0, repeat_after_seconds or 0
    return lambda prototype: Dispatcher(prototype, get_geometry_hash, first_warmup, warmup, active, *repeats)
