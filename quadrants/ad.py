"""Automatic differentiation: tapes, forward mode and custom gradients. See also a kernel's method `grad`."""

from quadrants._ad.custom import grad_for, grad_replaced, no_grad
from quadrants._ad.forward_mode import FwdMode
from quadrants._ad.pytorch import to_torch
from quadrants._ad.tape import Tape, clear_all_gradients

__all__ = ["FwdMode", "Tape", "clear_all_gradients", "grad_for", "grad_replaced", "no_grad", "to_torch"]
