"""Calls of composites: functions such as `frexp` and the matrix inverse, which stay whole in the IR.

The differentiator has a rule for each composite, and so need not differentiate its body.
"""

from typing import Any

from quadrants._lang.trace import tracing
from quadrants_codegen.ir import ops
from quadrants_codegen.maths.composites.base import Composite, leaves


def call(composite: Composite, *arguments: Any) -> Any:
    """Emits a call of a composite.

    With constant arguments no derivative is needed, so its body is traced, and may fold.
    """
    if all(term.node.op is ops.CONST for term in leaves(arguments)):
        return composite.body(*arguments)
    tracing().b.count_operation(composite.instance(*arguments).size)  # It will be inlined.
    return composite(*arguments)
