"""`quadrants.lang.impl`: upstream's runtime object, as far as Genesis uses it."""

from quadrants import _session
from quadrants._lang.dtypes import PUBLIC, DataType
from quadrants._runtime.lifecycle import sync


class _GenesisProgram:
    """Upstream's `get_runtime().prog`, of which only `synchronize` is provided."""

    synchronize = staticmethod(sync)


class PyQuadrants:
    """Upstream's runtime object. Genesis replaces `materialize` and `clear`, and the listener then calls them."""

    prog = _GenesisProgram()

    @property
    def default_fp(self) -> DataType:
        return PUBLIC[_session.config().default_fp]

    @property
    def default_ip(self) -> DataType:
        return PUBLIC[_session.config().default_ip]

    def materialize(self) -> None:
        """Runs before fields are used. Upstream allocates them here, whereas ours have memory from the start."""

    def clear(self) -> None:
        """Runs after the runtime has freed all storage and compiled code."""


_runtime = PyQuadrants()


def get_runtime() -> PyQuadrants:
    return _runtime


def get_max_shared_memory_bytes(*, is_lowerbound_ok: bool) -> int:
    """Returns the bytes of shared memory that one block may use. The figure is exact, so it is also a lower bound."""
    return _session.current().device.target.shared_bytes
