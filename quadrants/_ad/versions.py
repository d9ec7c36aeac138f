"""Notices when PyTorch changes a tensor through which a tape's gradient would have to pass."""

from collections.abc import Iterator
from typing import Any

from quadrants._ad.adjoints import Grads
from quadrants._ad.launches import Operands
from quadrants._errors import QuadrantsRuntimeError
from quadrants._storage import pytorch


class TensorVersions:
    """PyTorch's version counter for each tensor with a gradient, as of the latest launch that wrote it."""

    def __init__(self) -> None:
        self._latest: dict[int, int] = {}  # By the address of the storage, since views share a counter.

    def check(self, operands: Operands, grads: Grads) -> None:
        """Raises an error if PyTorch has changed one of a launch's tensors since this tape wrote it."""
        for number, address, tensor in _tensors(operands):
            if grads[number] and self._latest.get(address, tensor._version) != tensor._version:
                raise QuadrantsRuntimeError(
                    f"PyTorch has changed `{operands.kernel.buffers[number].name}` since a launch of this tape wrote "
                    "it, and a tape cannot differentiate that. Change it in a kernel, or use qd.ad.to_torch."
                )

    def note(self, operands: Operands, grads: Grads) -> None:
        """Records the counters of the tensors that a launch has written."""
        for number, address, tensor in _tensors(operands):
            if operands.specialisation.written[number] and (grads[number] or address in self._latest):
                self._latest[address] = tensor._version


def _tensors(operands: Operands) -> Iterator[tuple[int, int, Any]]:
    """Yields the number, the storage's address and the tensor, for each operand that has a version counter."""
    for number, variable in enumerate(operands.variables):
        tensor = pytorch.tensor_behind(variable.value) if variable.is_foreign else None
        if tensor is not None and not tensor.is_inference():
            yield number, tensor.untyped_storage().data_ptr(), tensor
