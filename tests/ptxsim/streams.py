"""Streams, which run their work as late as the rules allow, so that a missing ordering gives a wrong answer.

Work runs only when the host waits for it, or for other work that comes after it. Where there is a choice, the stream
that was given work last runs first.
"""

import collections
import itertools

_QUEUE_DEPTH = 256
_DEEPEST_LOOK_AHEAD = 8  # Two streams that take turns would otherwise exhaust the stack.


class Stream:
    def __init__(self, streams):
        self.streams, self.pending, self.finished, self.latest = streams, collections.deque(), 0, 0

    def enqueue(self, action, after=None):
        """`after` is a stream and a position in it, up to which that stream must have run before the action does."""
        streams = self.streams
        earlier = [(other, other.position()) for other in streams.implicitly_before(self)]
        self.pending.append((earlier + [after] * bool(after), action))
        self.latest = next(streams.clock)
        if len(self.pending) > _QUEUE_DEPTH and not streams.running:
            self.finish(self.finished + 1)

    def position(self):
        return self.finished + len(self.pending)

    def finish(self, position=None):
        self.streams.running += 1
        try:
            if self.streams.running <= _DEEPEST_LOOK_AHEAD:
                self._run_other_streams_first(position)
            while self.pending and (position is None or self.finished < position):
                earlier, action = self.pending.popleft()
                self.finished += 1
                for stream, reached in earlier:
                    stream.finish(reached)
                action()
        except BaseException:
            self.finished += len(self.pending)
            self.pending.clear()  # A later copy would go to host memory that its caller has given up.
            raise
        finally:
            self.streams.running -= 1

    def _run_other_streams_first(self, position):
        """What a later action waits for may overtake this stream's earlier actions, unless it waits for them too."""
        count = None if position is None else max(0, position - self.finished)
        for earlier, _ in reversed(list(self.pending)[:count]):
            for stream, reached in earlier:
                stream.finish(reached)


class Streams:
    """The legacy default stream waits for the blocking streams, and they wait for it, but not for each other."""

    def __init__(self):
        self.clock = itertools.count(1)
        self.running = 0  # The garbage collector may call the driver in the middle of a kernel.
        self.legacy = Stream(self)
        self._all, self._blocking = [self.legacy], []

    def create(self, is_blocking):
        self._all.append(stream := Stream(self))
        self._blocking += [stream] * is_blocking
        return stream

    def destroy(self, stream):
        """Its work still runs, but the driver no longer promises that the legacy stream waits for it."""
        self._blocking = [other for other in self._blocking if other is not stream]
        self._all = [other for other in self._all if other is not stream or stream.pending]

    def implicitly_before(self, stream):
        return _latest_first(self._blocking if stream is self.legacy else [self.legacy] * (stream in self._blocking))

    def finish(self):
        for stream in _latest_first(self._all):
            stream.finish()


def _latest_first(streams):
    return sorted((stream for stream in streams if stream.pending), key=lambda stream: -stream.latest)
