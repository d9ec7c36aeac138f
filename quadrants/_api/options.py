"""The options of a session."""

from quadrants._runtime.lifecycle import cfg, init

__all__ = ["cfg", "init"]
