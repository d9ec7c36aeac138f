"""`qd.ad.to_torch`, which wraps a kernel as a function that PyTorch's autograd can differentiate."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from quadrants._ad import context
from quadrants._ad.adjoints import Adjoint
from quadrants._ad.history import ForeignCopies, OriginalContents
from quadrants._ad.launches import Operands
from quadrants._ad.variables import ArrayVariable, foreign_variable
from quadrants._errors import QuadrantsRuntimeError
from quadrants._lang.values import describe
from quadrants._runtime.kernel import Kernel, _BoundKernel
from quadrants._runtime.plan import BoundArguments
from quadrants._runtime.prebound import CallValues
from quadrants._runtime.specialisation import Specialisation
from quadrants._storage import pytorch
from quadrants._storage.base import Storage


def to_torch(kernel: Any) -> Callable[..., Any]:
    """Wraps a kernel as a function that PyTorch's autograd can differentiate.

    The function launches the kernel, and returns the tensors that the kernel writes. One tensor is returned alone, and
    several as a tuple in the order of the parameters. Arrays that are not PyTorch tensors count as constants.
    """
    if not isinstance(kernel, (Kernel, _BoundKernel)):
        raise TypeError(f"to_torch takes a @qd.kernel, not {describe(kernel)}.")
    plain, first = (kernel.func, kernel.args) if isinstance(kernel, _BoundKernel) else (kernel, ())
    copies = ForeignCopies()

    @functools.wraps(plain, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        if (outer := context.current()).tape or outer.forward_mode:
            raise QuadrantsRuntimeError(
                f"PyTorch differentiates `{plain.__name__}`, so it cannot be called inside a tape or FwdMode. "
                "Launch the kernel itself."
            )
        specialisation, bound = plain._match((*first, *args), kwargs)  # type: ignore[attr-defined]
        call = _TorchCall(specialisation, bound, copies)
        outputs = _function_class().apply(call, *call.tensors)
        return outputs[0] if len(outputs) == 1 else outputs

    return function


class _TorchCall:
    """One call of a wrapped kernel, which carries what its forward pass leaves for its backward pass.

    A *number* is an array's index among the kernel's buffers, and a *position* is a tensor's index in `tensors`.
    """

    def __init__(self, specialisation: Specialisation, bound: BoundArguments, copies: ForeignCopies) -> None:
        import torch

        self.operands = Operands.of(specialisation, bound, with_duals=False)
        self.call = CallValues(bound.scalars, bound.arguments, specialisation.new_seed(bound))
        self.copies = copies
        sources, owners = specialisation.translation.arrays, specialisation.plan.owners(bound)
        numbers = [number for number, owner in enumerate(owners) if pytorch.is_tensor(owner)]
        # Written tensors come first. If an output is a view, PyTorch assumes that it is the function's first tensor.
        numbers.sort(key=lambda n: (not specialisation.written[n], sources[n].path.parameter))  # type: ignore[union-attr]
        self.tensors = list({id(owners[number]): owners[number] for number in numbers}.values())
        positions = {id(tensor): position for position, tensor in enumerate(self.tensors)}
        # The position of each array that is a tensor, by its number.
        self.positions = {number: positions[id(owners[number])] for number in numbers}
        self.written = sorted({self.positions[number] for number in numbers if specialisation.written[number]})
        if not self.written:
            raise QuadrantsRuntimeError(
                f"`{specialisation.kernel.name}` writes no PyTorch tensor, so it has no output."
            )
        if any(self.tensors[position].is_leaf and self.tensors[position].requires_grad for position in self.written):
            if torch.is_grad_enabled():
                raise QuadrantsRuntimeError(
                    f"`{specialisation.kernel.name}` writes a leaf tensor that requires a gradient. Pass a clone."
                )
        # The position of each array that gets an adjoint, by its number. An output needs one to receive its seed.
        self.active = {
            number: position
            for number, position in self.positions.items()
            if self.tensors[position].is_floating_point() and not sources[number].is_constant
            if self.tensors[position].requires_grad or position in self.written
        }
        self.is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors)
        if self.is_recorded:
            _refuse_own_gradients(specialisation, bound)

    def forward(self, ctx: Any) -> tuple[Any, ...]:
        """Launches the kernel, records what its adjoint needs if PyTorch wants a gradient, and returns the outputs."""
        operands, tensors = self.operands, self.tensors
        if self.is_recorded:
            # Until the backward pass brings the adjoints, only their forms matter, and which of them are the same
            # array.
            placeholders = [np.empty(1) for _ in tensors]
            grads = [
                ArrayVariable(placeholders[self.active[number]], variable.form) if number in self.active else None
                for number, variable in enumerate(operands.variables)
            ]
            self.adjoint = Adjoint(operands, grads, is_taped=True)
            _, self.logs = self.adjoint.forward(self.call)
            self._keep_what_is_needed(ctx)
        else:
            operands.run(self.call)
        outputs = tuple(tensors[position] for position in self.written)
        ctx.mark_dirty(*outputs)
        self.shapes = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        # The outputs refer to this object, so keeping them here would make a cycle.
        self.tensors, self.call = [], self.call._replace(arguments=())
        return outputs

    def _keep_what_is_needed(self, ctx: Any) -> None:
        """Keeps the arrays that the adjoint reads: as copies, or by having PyTorch watch that they stay unchanged."""
        variables = self.operands.variables
        saved = []
        self.constants = []
        for number, box in self.adjoint.needed(self.call):
            if number not in self.positions:
                self.constants.append(self.copies.copy(variables[number], box))
            # The next launch that updates this tensor in place would overwrite it.
            elif self.positions[number] in self.written:
                rank = self.operands.specialisation.translation.arrays[number].element_rank
                variables[number] = foreign_variable(self.tensors[self.positions[number]].clone(), rank)
            else:
                saved.append(self.tensors[self.positions[number]])
        ctx.save_for_backward(*saved)

    def backward(self, ctx: Any, seeds: tuple[Any, ...]) -> list[Any]:
        """Launches the adjoint, given the gradients of the outputs. Returns a gradient, or None, for each tensor."""
        import torch

        # PyTorch's `once_differentiable` would let `autograd.grad` take the gradient for a constant, with no error.
        if torch.is_grad_enabled():
            raise QuadrantsRuntimeError(
                f"PyTorch cannot differentiate the gradient of `{self.operands.kernel.name}`, which create_graph=True "
                "asks for. For second derivatives, open a qd.ad.Tape inside qd.ad.FwdMode."
            )
        ctx.saved_tensors  # noqa: B018  PyTorch now fails if a tensor that the adjoint reads has been overwritten.
        grads: list[Any] = [None] * len(self.shapes)
        for position in self.active.values():
            shape, dtype, device = self.shapes[position]
            grads[position] = torch.zeros(shape, dtype=dtype, device=device)
            if position in self.written:  # The adjoint consumes a seed, which other steps of the graph may share.
                grads[position].copy_(seeds[self.written.index(position)])
        sources, final = self.operands.specialisation.translation.arrays, OriginalContents()
        adjoints = [
            foreign_variable(grads[self.active[number]], source.element_rank) if number in self.active else None
            for number, source in enumerate(sources)
        ]
        try:
            for saved in self.constants:
                if not saved.is_current():
                    final.replace(saved)
            self.adjoint.on(self.operands.variables, adjoints).backward(self.call, self.logs)
        finally:
            final.restore()
        return grads


def _refuse_own_gradients(specialisation: Specialisation, bound: BoundArguments) -> None:
    """Raises an error if the kernel writes a field or an ndarray that has a gradient, which would be lost."""
    grads = specialisation.companions(bound, "grad")
    for buffer, grad, is_written in zip(specialisation.kernel.buffers, grads, specialisation.written):
        if is_written and isinstance(grad, Storage):
            raise QuadrantsRuntimeError(
                f"`{specialisation.kernel.name}` writes `{buffer.name}`, whose gradient PyTorch cannot reach. "
                "Pass a tensor in its place."
            )


@functools.cache
def _function_class() -> Any:
    """Returns the subclass of `torch.autograd.Function`. It is made on first use, since PyTorch is optional."""
    import torch

    def forward(ctx: Any, call: _TorchCall, *tensors: Any) -> tuple[Any, ...]:
        ctx.call = call
        return call.forward(ctx)

    def backward(ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        return None, *ctx.call.backward(ctx, seeds)

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Kernel", (torch.autograd.Function,), members)
