"""Starts and stops the observers that options of `qd.init` ask for: a dump's recorder, and the profiler's timeline."""

import contextlib
from collections.abc import Iterator
from typing import Any

from quadrants import _session
from quadrants._config import Config
from quadrants._runtime import observers
from quadrants._runtime.timeline import Timeline
from quadrants._services import Services

# The recorder that QD_DUMP_TENSOR has started, by its folder. It spans sessions, since a program may call `qd.init`
# many times.
_process_dumps: dict[str, Any] = {}


@contextlib.contextmanager
def switch_observers(config: Config, is_dump_an_argument: bool) -> Iterator[None]:
    """Surrounds the change from one session to the next, and then adds the observers that `config` asks for.

    The recorder is created first, so that a dump which cannot start is refused before the old session ends. A dump that
    an argument of `qd.init` asks for ends with its session. A dump that QD_DUMP_TENSOR asks for goes on for as long as
    each new session names the same folder.
    """
    folder = config.dump_tensor
    spans_sessions = bool(folder) and not is_dump_an_argument
    is_new = bool(folder) and not (spans_sessions and folder in _process_dumps)
    recorder = Services.start_dump(config) if is_new else None
    for other in [other for other in _process_dumps if not spans_sessions or other != folder]:
        _process_dumps.pop(other).close()
    yield
    if recorder:
        observers.add(recorder)
        if spans_sessions:
            _process_dumps[folder] = recorder
        else:
            _session.current().own(recorder)
    if config.kernel_profiler:
        timeline = Timeline()
        observers.add(timeline)
        _session.current().own(timeline)
