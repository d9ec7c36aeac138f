"""The protocol of an argument that other processes share, such as a pipe."""


class SharedArgument:
    def _abandon(self, error: BaseException) -> None:
        """A kernel calls this on its arguments when a call of it fails, since the other processes may be waiting."""
        raise NotImplementedError
