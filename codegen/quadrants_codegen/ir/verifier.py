"""The verifier, which checks that IR is well formed, and that a kernel has the properties that it claims.

With QD_VERIFY_IR set, it runs after every pass, so that a faulty pass is caught at once. Each check is a generator of
problems. A problem is the end of a sentence whose subject is the node, such as "has the wrong number of operands".
"""

from collections.abc import Callable, Iterator, Sequence

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Function, Message, Space
from quadrants_codegen.ir.nodes import WORD_TYPES, Kernel, Node, Property, Region, axes, walk, writes
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.printer import to_text
from quadrants_codegen.ir.types import Type, u1, void

# The ops that each property rules out.
_FORBIDDEN = {
    Property.NO_RANDOM: (ops.RANDOM,),
    Property.NO_FAIL: (ops.FAIL,),
    Property.NO_LEAVE: (ops.LABELLED, ops.LEAVE),
    Property.NO_PARALLEL: (ops.PARALLEL, ops.INDEX, ops.ITERATION),
}

Problems = Iterator[str]


class InvalidIR(Exception):
    """Raised for malformed IR. It always means a fault in the compiler, and never one in the user's program."""


def verify(kernel: Kernel, after: str, has_rule: Callable[[Node], bool] = lambda node: True) -> None:
    """Raises `InvalidIR` for the first problem in a kernel or in the functions that it calls.

    `after` names the pass that made the kernel, and `has_rule` tells whether the target can emit a node.
    """
    functions: dict[Function | None, None] = {None: None}  # Those found so far. None stands for the kernel itself.
    pending: list[Function | None] = [None]
    for function in pending:  # The list grows.
        body = function.body if function else kernel.body
        for node, problem in _problems(kernel, function, has_rule):
            subject = f"`{node.op}`" if node else f"the function `{(function or kernel).name}`"
            raise InvalidIR(f"after {after}, {subject} {problem}:\n{to_text(kernel, marked=node)}")
        if Property.TASK not in kernel.properties:  # A task's callees are tasks too, and are verified as such.
            callees = dict.fromkeys(node.attr.function for node in walk(body) if node.op is ops.CALL)
            pending += [callee for callee in callees if callee not in functions]
            functions |= callees


def _problems(
    kernel: Kernel, function: Function | None, has_rule: Callable[[Node], bool]
) -> Iterator[tuple[Node | None, str]]:
    """Yields the problems in the body of `function`, or in that of the kernel if `function` is None.

    The caller stops at the first problem, so each check may assume that the checks before it have passed.
    """
    body = function.body if function else kernel.body
    for node in walk(body):
        if not isinstance(node.attr, node.op.attribute):
            yield node, f"has an attribute of the wrong class, {type(node.attr).__name__}"
    yield from _Verifier(kernel, function, has_rule).problems(body)
    if (function or Property.FUNCTION in kernel.properties) and not (body and body[-1].op is ops.RETURN):
        yield None, "does not end with a `return`"


def _nth(types: Sequence[Type], number: int) -> Type | None:
    return types[number] if 0 <= number < len(types) else None


class _Verifier:
    """Checks the body of a kernel, or of one of its functions. Each `of_...` method yields the problems of one node."""

    def __init__(self, kernel: Kernel, function: Function | None, has_rule: Callable[[Node], bool]) -> None:
        self.kernel, self.function, self.has_rule = kernel, function, has_rule
        self.body = function.body if function else kernel.body
        self.parameters = {*kernel.scalars, *kernel.buffers, *kernel.results}
        self.forbidden = {op: each for each in kernel.properties for op in _FORBIDDEN.get(each, ())}
        # The buffers that something may write: the body itself, a callee by reference, or the function's caller.
        self.initialised = {node.attr for node in walk(self.body) if writes(node)}
        self.initialised.update(b for node in walk(self.body) if node.op is ops.CALL for b in node.attr.references)
        self.initialised.update(function.references if function else ())
        self.seen: set[Node] = set()  # All the nodes that have been checked.
        self.visible: set[Node] = set()  # The values that the current node may use.
        self.enclosing: list[Node] = []  # The nodes around the current node, outermost first.

    def problems(self, region: Region) -> Iterator[tuple[Node, str]]:
        """Yields each problem within a region, with its node, and keeps track of which values are visible."""
        for previous, node in zip([None, *region], region):
            if previous and previous.op.effect is Effect.EXIT:
                yield node, f"follows a `{previous.op}`, and can never run"
            yield from ((node, problem) for problem in self.of_node(node))
            self.visible.add(node)
            self.enclosing.append(node)
            for inner in node.regions:
                yield from self.problems(inner)
            self.enclosing.pop()
            if node.regions:  # The index of a `for` is visible only inside the loop.
                self.visible.remove(node)
        self.visible.difference_update(region)

    def of_node(self, node: Node) -> Problems:
        """Makes the checks that apply to all ops, and then those for this node's op."""
        op = node.op
        if op.effect is Effect.LEAF:
            yield "stands in a region, although it can only be an operand"
        if node in self.seen:
            yield "is in the IR twice"
        self.seen.add(node)
        if len(node.regions) != op.regions:
            yield "has the wrong number of regions"
        if op.arity is not None and len(node.args) != op.arity and op.effect not in ops.ACCESSES:
            yield "has the wrong number of operands"
        if op.result is not None and node.type.element is not op.result:
            yield "has a result of the wrong type"
        if op.result is None and node.type is void:
            yield "lacks the type of its result"
        if op in self.forbidden:
            yield f"is here although the kernel has the property {self.forbidden[op].name}"
        for arg in node.args:
            yield from self.of_operand(node, arg)
        if op.fits:
            if not op.fits(node):
                yield "has operands or a result of the wrong type"
        elif check := _BY_OP.get(op) or _BY_EFFECT.get(op.effect):
            yield from check(self, node)
        if isinstance(node.attr, Message) and node.attr.types != [arg.type for arg in node.args]:
            yield "has operands that do not fit its message"
        if Property.LEGAL in self.kernel.properties and op.types and not self.has_rule(node):
            yield "has no rule in the target"

    def of_operand(self, node: Node, arg: Node) -> Problems:
        if arg.op.effect is not Effect.LEAF and arg not in self.visible:
            yield "uses a value that is not visible"
        if arg.type is void and node.op is not ops.RESULT:
            yield f"uses the result of a `{arg.op}`, which has none"
        if arg.op is ops.ARGUMENT:
            role, buffer, axis = arg.attr
            is_known = arg in self.parameters if role == "scalar" else WORD_TYPES.get(role) is arg.type
            if not is_known or (buffer and buffer not in self.parameters):
                yield "uses an argument that the kernel does not have"
            if role in ("extent", "stride") and not (buffer.is_dynamic and 0 <= axis < len(buffer.shape)):
                yield f"uses the {role} of an axis for which the launch gives none"
        if arg.op is ops.CONST and arg.attr.dtype != arg.type.dtype:
            yield "uses a constant whose value has another type"

    def of_pure(self, node: Node) -> Problems:
        op, args, operand = node.op, node.args, node.args[-1].type
        if op is ops.SELECT:
            yield from self.of_condition(node)
        if any(value.type.lanes != operand.lanes for value in (node, *args)):
            yield "has operands or a result with different numbers of lanes"
        values = args[1:] if op is ops.SELECT else args
        if operand.element not in op.types or any(value.type is not operand for value in values):
            yield "has operands of the wrong type"
        if op is ops.BITCAST and operand.bits != node.type.bits:
            yield "changes the width"
        if op not in ops.CONVERSIONS and node.type is not (op.result or operand).shaped_as(operand):
            yield "has a result of the wrong type"

    def of_exchange(self, node: Node) -> Problems:
        """Checks a shuffle, a ballot or a reduction over the lanes."""
        op, operand = node.op, node.args[-1].type
        if operand not in op.types or (op is ops.SHUFFLE and not node.args[0].type.is_integer):
            yield "has operands of the wrong type"
        if node.type is not (op.result or operand):
            yield "has a result of the wrong type"
        if op is ops.LANE_REDUCE and (node.attr not in ops.ATOMIC_OF or operand not in node.attr.types):
            yield f"cannot combine values of {operand} with `{node.attr}`"

    def of_condition(self, node: Node) -> Problems:
        if node.args[0].type is not u1.shaped_as(node.type):
            yield "has a condition that is not u1"

    def of_access(self, node: Node) -> Problems:
        buffer: Buffer = node.attr
        indices = len(buffer.shape) if Property.LOGICAL in self.kernel.properties else min(len(buffer.shape), 1)
        if len(node.args) != indices + (node.op.arity or 0):
            yield "has the wrong number of indices"
        if not all(index.type.is_integer and not index.type.lanes for index in node.indices):
            yield "has an index that is not an integer"
        if any(value.type is not buffer.type for value in (node, *node.values) if value.type is not void):
            yield f"has a value of another type than the buffer's, {buffer.type}"
        if node.op.types and buffer.type not in node.op.types:
            yield f"does not take a buffer of {buffer.type}"
        if buffer.space is Space.LOCAL and None in buffer.shape:
            yield "accesses a local whose size is not known"
        origin = buffer.of or buffer
        # A global buffer must always be a parameter, and a scratch buffer must be one once tasks are split.
        needs_address = Space.SCRATCH if Property.TASK in self.kernel.properties else Space.GLOBAL
        if origin.space in (Space.GLOBAL, needs_address) and origin not in self.parameters:
            yield "accesses a buffer that is no parameter"
        if buffer.is_slot and buffer not in self.initialised:
            yield "reads a slot that is never written"

    def of_loop(self, node: Node) -> Problems:
        if len(node.args) % 2 or any(a.type is not b.type or not a.type.is_integer for a, b in axes(node)):
            yield "has bounds of the wrong type"
        if node.op is ops.FOR and node.type is not node.args[0].type:
            yield "has an index of another type than its bounds"
        if node.op is ops.PARALLEL and Property.TASK in self.kernel.properties:
            if self.enclosing or sum(other.op is ops.PARALLEL for other in self.body) > 1:
                yield "is not the one outermost loop of its task"
            if Property.FUNCTION in self.kernel.properties and node.attr.threads != 1:
                yield "has several threads, although it is in a function"
        elif node.op is ops.PARALLEL and any(outer.op not in (ops.LABELLED, ops.LOOP) for outer in self.enclosing):
            yield "is not at the top level"

    def of_position(self, node: Node) -> Problems:
        """Checks an `index` or an `iteration`."""
        loop = next((outer for outer in self.enclosing if outer.op is ops.PARALLEL), None)
        if loop is None and not self.function:
            yield "is outside a parallel loop"
        elif loop and node.op is ops.INDEX:
            index_types = [begin.type for begin, _ in axes(loop)]
            if _nth(index_types, node.attr) is not node.type:
                yield "does not fit an axis of its loop"

    def of_exit(self, node: Node) -> Problems:
        """Searches outwards for the loop or the label that an exit belongs to, and checks what it crosses."""
        for outer in reversed(self.enclosing):
            if node.op is ops.LEAVE and outer.attr is node.attr:
                return
            if outer.op is ops.PARALLEL and node.op is not ops.CONTINUE:
                yield "crosses the `parallel` around it"
            if node.op is not ops.LEAVE and outer.op is not ops.IF:
                if outer.op not in (*ops.LOOPS, ops.PARALLEL):
                    yield f"crosses the `{outer.op}` around it"
                return
        yield "has nothing to exit"

    def of_labelled(self, node: Node) -> Problems:
        if any(outer.attr is node.attr for outer in self.enclosing):
            yield "has the label of a region around it"

    def of_quit(self, node: Node) -> Problems:
        if any(outer.op is ops.PARALLEL for outer in self.enclosing):
            yield "is in a parallel loop"

    def of_call(self, node: Node) -> Problems:
        function, references = node.attr
        if tuple(arg.type for arg in node.args) != function.parameters:
            yield "has operands that do not fit the function's parameters"
        given = [(buffer.type, buffer.space, buffer.shape) for buffer in references]
        wanted = [(buffer.type, buffer.space, buffer.shape) for buffer in function.references]
        if given != wanted or len(set(references)) != len(references):
            yield "has buffers that do not fit the function's references"

    def of_result(self, node: Node) -> Problems:
        (call,) = node.args
        if call.op is not ops.CALL or _nth(call.attr.function.results, node.attr) is not node.type:
            yield "is no result of its operand"

    def of_parameter_or_return(self, node: Node) -> Problems:
        function = self.function
        if self.enclosing or not (function or Property.FUNCTION in self.kernel.properties):
            yield "is not at the top level of a function"
        if node.op is ops.RETURN and node is not self.body[-1]:
            yield "is not the function's last node"
        if function and node.op is ops.RETURN and tuple(arg.type for arg in node.args) != function.results:
            yield "has operands that do not fit the function's results"
        if function and node.op is ops.PARAMETER and _nth(function.parameters, node.attr) is not node.type:
            yield "is no parameter of its function"


_Check = Callable[[_Verifier, Node], Problems]
_BY_EFFECT: dict[Effect, _Check] = {
    Effect.PURE: _Verifier.of_pure,
    Effect.EXIT: _Verifier.of_exit,
    **dict.fromkeys(ops.ACCESSES, _Verifier.of_access),
}
_BY_OP: dict[ops.Op, _Check] = {
    ops.IF: _Verifier.of_condition,
    ops.LABELLED: _Verifier.of_labelled,
    ops.QUIT: _Verifier.of_quit,
    **dict.fromkeys((ops.SHUFFLE, ops.BALLOT, ops.LANE_REDUCE), _Verifier.of_exchange),
    ops.CALL: _Verifier.of_call,
    ops.RESULT: _Verifier.of_result,
    **dict.fromkeys((ops.FOR, ops.PARALLEL), _Verifier.of_loop),
    **dict.fromkeys((ops.INDEX, ops.ITERATION), _Verifier.of_position),
    **dict.fromkeys((ops.PARAMETER, ops.RETURN), _Verifier.of_parameter_or_return),
}
