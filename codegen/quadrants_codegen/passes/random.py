"""Lowers `random` to arithmetic: the SplitMix64 generator, with its own stream for each launch, loop and iteration.

    parallel for i:                 parallel for i:
        x[i] = random()       =>        state = hash(the launch's seed, the loop's number, the iteration)
                                        state += GOLDEN_RATIO
                                        x[i] = mix(state)

Iterations share no state, so the numbers depend neither on the target nor on how threads are scheduled.

Requires: the functions that draw numbers are inlined.
Ensures: no `random` remains.
"""

from dataclasses import replace

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import SEED, Kernel, Node, Property, const, walk
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i64, u64
from quadrants_codegen.target import Lowering, compiler_pass

_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # SplitMix64's increment: 2 ** 64 divided by the golden ratio.


@compiler_pass(ensures=[Property.NO_RANDOM])
def lower_random(kernel: Kernel, lowering: Lowering) -> Kernel:
    if not any(node.op is ops.RANDOM for node in kernel.nodes()):
        return kernel
    rewriter = _RandomLowerer()
    rewriter.state = rewriter.start(const(i64, 0))
    rewriter.inline(kernel.body)
    return replace(kernel, body=rewriter.b.region)


def _mix(z: Term) -> Term:
    """Emits SplitMix64's finaliser, which scrambles the bits of a u64."""
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


class _RandomLowerer(Rewriter):
    """Starts a stream in each iteration of a parallel loop. All of the kernel's serial code shares one stream."""

    state: Buffer  # The slot for the state of the current stream.
    loops = 0  # The number of parallel loops so far that draw numbers.
    # Inside a loop that the schedule repeats, this slot counts the trips, so that each draws different numbers.
    rounds: Buffer | None = None

    def start(self, iteration: Node) -> Buffer:
        """Emits the start of a stream, and returns the slot that holds its state."""
        stream = _mix(_mix(Term(self.b, SEED) + _GOLDEN_RATIO) + self.loops)
        if self.rounds:
            stream = _mix(stream + Term(self.b, self.b.load(self.rounds)))
        return self.b.variable("random", _mix(stream + Term(self.b, iteration).cast(u64) * _GOLDEN_RATIO).node)

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        b = self.b
        if node.op is ops.RANDOM:
            state = Term(b, b.load(self.state)) + _GOLDEN_RATIO
            b.store(self.state, state.node)
            return _mix(state).node
        if node.op is ops.LOOP and any(inner.op is ops.PARALLEL for inner in walk([node])):
            outer = self.rounds
            self.rounds = outer or b.variable("rounds", const(u64, 0))
            with b.loop():
                b.store(self.rounds, b(ops.ADD, b.load(self.rounds), 1))
                self.inline(node.regions[0])
            self.rounds = outer
            return None
        if node.op is not ops.PARALLEL or not any(inner.op is ops.RANDOM for inner in walk([node])):
            return self.copy(node, args)
        serial_state = self.state
        self.loops += 1
        with b.nested(ops.PARALLEL, args, node.attr):
            self.state = self.start(b.emit(ops.ITERATION, i64))
            self.inline(node.regions[0])
        self.state = serial_state
        return None
