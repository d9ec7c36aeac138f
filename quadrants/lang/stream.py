"""Another path to streams and events."""

from quadrants._lang.graphs import stream_parallel
from quadrants._runtime.streams import Event, Stream, create_event, create_stream

__all__ = ["Event", "Stream", "create_event", "create_stream", "stream_parallel"]
