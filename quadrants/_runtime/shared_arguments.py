"""The protocol by which a kernel tells an argument that other processes share, such as a pipe, of a failed call."""


class SharedArgument:
    """The base class of arguments on which other processes may be waiting."""

    def _abandon(self, error: BaseException) -> None:
        """Tells the other processes to stop waiting, because a kernel call with this argument has raised `error`."""
        raise NotImplementedError
