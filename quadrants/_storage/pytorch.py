"""Handles the state that a PyTorch tensor has beside its memory, which DLPack does not carry.

- Autograd notices that a saved tensor was overwritten by its *version counter*, so each write of ours must raise it.
- A view such as `z.conj().imag` has a *lazy negation*: its memory holds the values with the opposite sign.
  A lazy conjugation needs no code here, since only complex tensors have one, and kernels do not take those.

This module never imports PyTorch, since a program that holds a tensor has done so already.
"""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from quadrants import _session
from quadrants._devices import dlpack
from quadrants._devices.aliasing import are_same_view, share_memory
from quadrants._devices.base import Array
from quadrants._errors import QuadrantsRuntimeError


def is_tensor(value: Any) -> bool:
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor_class is not None and isinstance(value, tensor_class)


def has_lazy_negation(value: Any) -> bool:
    return is_tensor(value) and value.is_neg()


def awaits_gradient(value: Any) -> bool:
    """Returns whether `value` is a leaf tensor that requires a gradient, and has elements but no `.grad` yet."""
    return getattr(value, "requires_grad", False) and value.is_leaf and value.grad is None and value.numel() > 0


def gradient(tensor: Any) -> Any:
    """Returns a tensor's `.grad`, with memory for each cell so that kernels can add to it. It is made if required."""
    if tensor.is_leaf:
        grad = tensor.grad
    else:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not a leaf Tensor")
            grad = tensor.grad
    if grad is None and tensor.requires_grad:
        tensor.grad = grad = tensor.new_zeros(tensor.shape)
    # The gradient of `sum()` is one cell, broadcast.
    elif grad is not None and not grad.is_contiguous() and 0 in grad.stride():
        tensor.grad = grad = grad.contiguous()
    return grad


def tensor_behind(array: Array) -> Any:
    """Returns the PyTorch tensor whose memory `array` borrows, directly or as a view, or None."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    borrowed = owner if isinstance(array, np.ndarray) else getattr(array.memory, "borrowed", None)
    return borrowed.producer if isinstance(borrowed, dlpack.BorrowedArray) and is_tensor(borrowed.producer) else None


def mark_written(array: Array) -> None:
    """Tells autograd of a write to `array`, if its memory is a tensor's."""
    if (tensor := tensor_behind(array)) is not None:
        _increment_versions([tensor])


def _increment_versions(tensors: list[Any]) -> None:
    for tensor in tensors:
        if not tensor.is_inference():  # An inference tensor has no version counter.
            sys.modules["torch"].autograd.graph.increment_version(tensor)


def version_incrementer() -> Callable[[list[Any]], None]:
    """Returns the fastest function that tells autograd of writes to a list of tensors."""
    torch = sys.modules["torch"]
    # In a PyTorch that has the exchange API, its own function takes a list and skips inference tensors.
    return torch.autograd.graph.increment_version if dlpack.tensor_reader(torch.Tensor) else _increment_versions


@contextlib.contextmanager
def launching(arrays: Sequence[Array], written: Sequence[bool], names: Sequence[str]) -> Iterator[list[Array]]:
    """Surrounds a launch that has tensors among its arrays, and yields the arrays that the kernel is to use.

    A tensor with a lazy negation is replaced by a copy of its values, which is copied back if the kernel writes it. At
    the end, autograd is told of each tensor that is `written`.
    """
    usable = list(arrays)
    copies_back = []
    for number, array in enumerate(arrays):
        # An array that has been replaced already is the twin of an earlier one.
        if usable[number] is array and has_lazy_negation(tensor := tensor_behind(array)):
            twins = _twins_of_negated(number, arrays, written, names)
            values = tensor.resolve_neg()
            copy = _session.current().device.adopt(values) or dlpack.borrow_on_host(values)
            for twin in twins:
                usable[twin] = copy
            if any(written[twin] for twin in twins):
                copies_back.append((tensor, values))
    try:
        yield usable
    finally:  # A kernel that fails may have written already.
        for tensor, values in copies_back:
            with sys.modules["torch"].inference_mode(tensor.is_inference()):
                tensor.copy_(values)
        for array, is_written in zip(arrays, written):
            if is_written:
                mark_written(array)


def _twins_of_negated(number: int, arrays: Sequence[Array], written: Sequence[bool], names: Sequence[str]) -> list[int]:
    """Returns the numbers of the arrays that are the same negated view as `arrays[number]`, and can share its copy.

    Raises if any other array overlaps that view and either is written, since the copy would hide the write.
    """
    negated = arrays[number]
    twins = [
        other
        for other, array in enumerate(arrays)
        if are_same_view(array, negated) and has_lazy_negation(tensor_behind(array))
    ]
    is_written = any(written[twin] for twin in twins)
    for other, array in enumerate(arrays):
        if other not in twins and (is_written or written[other]) and share_memory(array, negated):
            raise QuadrantsRuntimeError(
                f"`{names[number]}` has a lazy negation and shares memory with `{names[other]}`, and the kernel writes "
                "to one of them. Pass the copy that resolve_neg() gives."
            )
    return twins
