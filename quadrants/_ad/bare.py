"""A *bare* `kernel.grad`: the adjoint of one launch, without a tape."""

from quadrants._ad import context
from quadrants._ad.adjoints import grads_of
from quadrants._ad.launches import Operands, Refusal
from quadrants._ad.prepared import PreparedLaunch, prepared_launch
from quadrants._runtime.plan import BoundArguments
from quadrants._runtime.prebound import CallValues
from quadrants._runtime.specialisation import Specialisation, seed_key


def launch_bare_adjoint(specialisation: Specialisation, bound: BoundArguments) -> None:
    """Launches the dry run, if the adjoint needs one, and then the adjoint.

    A kernel that draws random numbers gets the seed of its latest launch with the same arguments.
    """
    with_duals = context.current().forward_mode is not None

    def make(holder: Specialisation) -> PreparedLaunch:
        operands, grads = Operands.of(holder, bound, with_duals), grads_of(holder, bound, with_duals)
        return PreparedLaunch(operands, grads, is_differentiated=True, is_taped=False)

    prepared = make(specialisation) if with_duals else prepared_launch(specialisation, bound, "bare", make)
    if not (adjoint := prepared.adjoint):
        return
    seed = 0
    if specialisation.interface.is_random:
        if seed_key(bound) not in specialisation.seeds:
            raise Refusal(
                f"`{specialisation.kernel.name}` draws random numbers, so its gradient needs those of a launch. "
                "Launch it with the same arguments first, or use a qd.ad.Tape."
            )
        seed = specialisation.seeds[seed_key(bound)]
    call = CallValues(bound.scalars, bound.arguments, seed)
    adjoint.backward(call, adjoint.forward(call)[1])
