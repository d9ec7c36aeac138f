"""The compare-and-swap loop that changes some bits of a word, while other threads may be changing the rest."""

from collections.abc import Callable

from quadrants._lang.places import Cell
from quadrants._lang.trace import tracing
from quadrants._lang.values import Place
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Hint
from quadrants_codegen.ir.term import Term


def update_atomically(word: Place, change: Callable[[Term], Term]) -> Term:
    """Emits code that atomically replaces a word by `change(word)`, and returns the old word.

    The first read is a plain load. A volatile one would keep every atomic in the parallel loop from becoming a plain
    update.
    """
    b = tracing().b

    def retry(cell: Cell) -> Term:
        guess = b.variable("guess", b.load(cell.buffer, cell.indices))
        with b.nested(ops.LOOP, hints=(Hint.RETRY,)):
            old = b.load(guess)
            seen = b.access(ops.ATOMIC_CAS, cell.buffer, cell.indices, old, change(Term(b, old)).node)
            b.exit_if(b(ops.EQ, seen, old))
            b.store(guess, seen)
        return Term(b, b.load(guess))

    return word.update(retry)  # type: ignore[no-any-return]
