"""Traces expressions, including the targets of assignments.

An expression evaluates to a Python object, a runtime value or a place. `reference` returns the place where there is
one, such as a variable or an array's element. `value` loads that place.
"""

import ast
import operator
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial, reduce
from types import MethodType, ModuleType
from typing import Any, NoReturn

import numpy as np

from quadrants._errors import (
    QuadrantsCompilationError,
    QuadrantsSyntaxError,
    QuadrantsTypeError,
    QuadrantsUnsupportedError,
)
from quadrants._frontend.instrumentation import expect_to_fit, is_arithmetic
from quadrants._frontend.mistakes import (
    not_assignable,
    refusal,
    warn_of_hidden_field,
    warn_of_negative_index,
    warn_of_operands,
)
from quadrants._frontend.names import UNBOUND, Names
from quadrants._frontend.protocols import attribute_target, element_of, item_target, special_method, truth
from quadrants._frontend.purity import may_have_effects
from quadrants._frontend.python_builtins import is_python_random, substitute
from quadrants._frontend.source import Source
from quadrants._frontend.static import evaluate_static
from quadrants._lang import arithmetic
from quadrants._lang.arrays import ArrayView, index_list
from quadrants._lang.atomics import atomic_add, atomic_mul, atomic_sub
from quadrants._lang.choice import choose
from quadrants._lang.iteration import static
from quadrants._lang.lists import item_at, needs_choosing
from quadrants._lang.matrix import Matrix
from quadrants._lang.places import Cell, declare, load
from quadrants._lang.promotion import to_condition
from quadrants._lang.references import reference_test
from quadrants._lang.text import Text, format_percent
from quadrants._lang.trace import MAX_UNROLL, Trace
from quadrants._lang.values import NUMBERS, Container, Place, Scalar, Value, advice_for, constant, describe, is_array
from quadrants._storage import pytorch
from quadrants._storage.ndarray import CAPTURED_NDARRAY, Ndarray
from quadrants._storage.sparsity import LIST_METHODS, list_at
from quadrants._storage.struct_field import StructField
from quadrants._storage.tensor import unwrap

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: lambda a, b: format_percent(a, b) if isinstance(a, str) else a % b,
    ast.Pow: lambda a, b: (
        a**b if special_method(a, "__pow__") or special_method(b, "__rpow__") else arithmetic.power(a, b)
    ),
    ast.MatMult: operator.matmul,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Not: lambda a: arithmetic.logical_not(truth(a)),
}

# Debug mode checks these functions for integer overflow, as it does the operators.
_ARITHMETIC_CALLS = (sum, atomic_add, atomic_sub, atomic_mul, Matrix.sum, Matrix.dot, Matrix.cross, Matrix.norm_sqr)


def _store(place: Place, value: Any) -> None:
    place.store(value)


class Expressions:
    """A visitor that traces one function's expressions.

    Each class of AST node is handled by the method of that name. `is_library` marks a func of this package.
    """

    def __init__(self, source: Source, trace: Trace, is_library: bool = False) -> None:
        self.source, self.trace, self.b = source, trace, trace.b
        self.names = Names(source.function, trace)
        # For the index variable of each loop over an array, the source text of that array. Messages use it.
        self.indexed_arrays: dict[Place, str] = {}
        self.is_library = is_library  # A library's code keeps the position of the user's call, and gets fewer warnings.

    def at(self, node: ast.AST) -> None:
        """Sets the source position of the nodes that are emitted, and the errors that are raised, from now on."""
        if not self.is_library:
            self.b.position = self.source.position(node)

    def reference(self, node: ast.AST) -> Any:
        """Evaluates an AST node. If the node names a place, the place is returned without being loaded."""
        return getattr(self, node.__class__.__name__, self.refuse)(node)

    def refuse(self, node: ast.AST) -> NoReturn:
        self.at(node)
        raise refusal(node)

    def value(self, node: Any) -> Any:
        """Evaluates an AST node, and loads the result if it is a place."""
        # This inlines `reference`, with a fast path for a local name.
        thing = self.names.locals.get(node.id, UNBOUND) if node.__class__ is ast.Name else UNBOUND
        if thing is UNBOUND:
            thing = getattr(self, node.__class__.__name__, self.refuse)(node)
        if isinstance(thing, Place):
            return thing.load()
        return thing.item() if isinstance(thing, np.generic) else thing

    def is_static(self, node: ast.AST) -> bool:
        """Returns whether an expression is a call of `qd.static`, without evaluating it."""
        if not isinstance(node, ast.Call):
            return False
        # Reading a property may emit code. So `_peek` passes through objects other than modules only if the last
        # attribute is called `static`.
        owners = object if getattr(node.func, "attr", None) == "static" else ModuleType
        return self._peek(node.func, owners) is static

    def _peek(self, node: ast.AST, owners: type = ModuleType) -> Any:
        """Returns the object that a dotted name refers to, if the name leads only through instances of `owners`."""
        if isinstance(node, ast.Attribute) and isinstance(owner := self._peek(node.value, owners), owners):
            with suppress(Exception):  # The error is raised again, with its position, when the name is evaluated.
                return getattr(owner, node.attr)
        return self.names.find(node.id) if isinstance(node, ast.Name) else None

    # ------------------------------------------------------------ names and their parts

    def Constant(self, node: ast.Constant) -> Any:
        return node.value

    def Name(self, node: ast.Name) -> Any:
        if node.id in self.names.locals:
            return self.names.locals[node.id]
        self.at(node)
        thing = self.names.find(node.id)
        if thing is UNBOUND:
            raise self.names.missing(node.id)
        if isinstance(thing, NUMBERS) and self.names.has_ended(node.id):
            self.trace.warn(
                f"This is the global `{node.id}`. The variable of that name was set inside a branch or a loop, and "
                "ended with it. Give it a value before that block."
            )
        return thing

    def Attribute(self, node: ast.Attribute) -> Any:
        return self._attribute(node, self.reference(node.value))

    def _attribute(self, node: ast.Attribute, owner: Any) -> Any:
        self.at(node)
        self._check_is_no_index(owner, node)
        if node.attr == "fill" and is_array(owner):
            self.name_storage(owner, node.value)
        if node.attr in LIST_METHODS and is_array(owner) and not hasattr(owner, node.attr):
            owner = list_at(owner, ()) or owner  # A field whose only axis is a dynamic node's is one list.
        return owner.member(node.attr) if isinstance(owner, Place) else self.trace.attribute(owner, node.attr)

    def Subscript(self, node: ast.Subscript) -> Any:
        return self._item(node, self.reference(node.value), self.value(node.slice))

    def _item(self, node: ast.Subscript, whole: Any, key: Any) -> Any:
        """Evaluates `whole[key]`. For an array or a variable, the result is a place."""
        self.at(node)
        if needs_choosing(whole, key):
            return item_at(whole, key)
        if isinstance(whole, Place):
            self._check_is_no_index(whole, node)
            return whole.subscript(key)
        if is_array(whole):
            self.name_storage(whole, node.value)
            warn_of_negative_index(self.trace, whole, node.slice)
            return whole._subscript(key)
        if isinstance(whole, np.ndarray) or pytorch.is_tensor(whole):
            key = tuple(map(constant, index_list(key)))
            if any(isinstance(index, Scalar) for index in key):
                raise QuadrantsTypeError(
                    "A NumPy array or a PyTorch tensor that is not an argument is a constant, and takes only constant "
                    "indices. Pass it to a parameter that is annotated with qd.types.ndarray()."
                )
        item = whole[key]
        self.trace.note_item(whole, key, item)
        return item

    def _check_is_no_index(self, owner: Any, node: ast.Attribute | ast.Subscript) -> None:
        """Raises if the index of a loop over an array is used as though it were the element."""
        if owner.__class__ is Cell and (array := self.indexed_arrays.get(owner)):
            index = ast.unparse(node.value)
            raise QuadrantsTypeError(
                f"A loop over `{array}` gives indices, and not elements, so `{index}` is one number. The element is "
                f"{array}[{index}]."
            )

    def name_storage(self, storage: Any, node: ast.expr) -> None:
        """Records the expression by which the kernel first named a field, for messages. A global ndarray is refused."""
        if isinstance(storage, ArrayView):  # A view already has a name.
            return
        if isinstance(node, ast.Name) and node.id not in self.names.locals and isinstance(unwrap(storage), Ndarray):
            raise QuadrantsCompilationError(CAPTURED_NDARRAY)
        if not self.is_library and id(storage) not in self.trace.storage_names:
            pending = [(storage, ast.unparse(node))]
            for named, name in pending:
                self.trace.storage_names.setdefault(id(named), name)
                members = named._members if isinstance(named, StructField) else {}
                pending += [(member, f"{name}.{key}") for key, member in members.items()]

    def Slice(self, node: ast.Slice) -> slice:
        return slice(*(bound and self.value(bound) for bound in (node.lower, node.upper, node.step)))

    def NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.assign(node.target, self.value(node.value))
        return self.Name(node.target)

    # ------------------------------------------------------------ assignment

    def targets(self, target: ast.expr, value: Any) -> Iterator[tuple[ast.expr, Any]]:
        """Unpacks an assignment: yields each single target with its part of `value`."""
        self.at(target)
        if not isinstance(target, (ast.Tuple, ast.List)):
            yield target, value
            return
        if not isinstance(value, Iterable) or isinstance(value, Scalar):
            raise QuadrantsSyntaxError(f"There are {len(target.elts)} targets, but {describe(value)} is one value.")
        if isinstance(value, Matrix) and value.ndim == 2:
            raise QuadrantsSyntaxError("A matrix cannot be unpacked. Take its rows, as in m[0, :].")
        items, targets = list(value), list(target.elts)
        for number, inner in enumerate(targets):
            if isinstance(inner, ast.Starred):
                count = len(items) - len(targets) + 1  # The starred target takes what the others leave.
                if count >= 0:
                    targets[number] = inner.value
                    items[number : number + count] = [items[number : number + count]]
        if len(items) != len(targets):
            raise QuadrantsSyntaxError(f"There are {len(targets)} targets, but {len(items)} values.")
        for inner, item in zip(targets, items):
            yield from self.targets(inner, item)

    def assign(self, target: ast.expr, value: Any) -> None:
        """Stores `value` in the target. A name that is not yet a local becomes a new variable."""
        for single, share in self.targets(target, value):
            if not isinstance(single, ast.Name) or single.id in self.names.locals:
                self.compute(_store, self.place(single, self.target(single)), share)
            elif isinstance(share, str):
                raise QuadrantsTypeError("A variable cannot hold text. To name a constant, use qd.static(...).")
            else:
                if (outer := self.source.function.__globals__.get(single.id)) is not None:
                    warn_of_hidden_field(self.trace, single.id, outer, self.source.tree)
                self.names.define(single.id, declare(single.id, share))

    def target(self, node: ast.expr) -> Any:
        """Evaluates the target of an assignment. Unlike `reference`, it may return a place that calls a setter."""
        if isinstance(node, ast.Subscript):
            whole, key = self._container(node.value), self.value(node.slice)
            self.at(node)
            return item_target(whole, key, partial(self._item, node, whole, key))
        if isinstance(node, ast.Attribute):
            owner = self._container(node.value)
            self.at(node)
            return attribute_target(owner, node.attr, partial(self._attribute, node, owner))
        return self.reference(node)

    def _container(self, node: ast.expr) -> Any:
        """Evaluates the `x` of a target `x[i]` or `x.a`.

        If a getter returned an array's element, returns that element's place.
        """
        thing = self.reference(node)
        return (element_of(thing) or thing) if isinstance(thing, Value) else thing

    def place(self, target: ast.expr, thing: Any) -> Place:
        """Returns `thing`, the result of evaluating `target`, if it is a place.

        Otherwise raises an error that says why not.
        """
        if isinstance(thing, Place):
            return thing
        parameters = None if self.trace.calls else [parameter.arg for parameter in self.source.tree.args.args]
        raise not_assignable(target, thing, self.names, parameters)

    def alias(self, target: ast.expr, value: Any) -> None:
        """Makes the target's names refer to `value` itself, without making a variable."""
        for single, share in self.targets(target, value):
            if not isinstance(single, ast.Name):
                raise QuadrantsSyntaxError("Only a plain name can stand for a compile-time value or a loop's index.")
            self.names.define(single.id, constant(share) if isinstance(share, np.generic) else share)

    # ------------------------------------------------------------ operators

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Calls `function`.

        In debug mode, the integer arithmetic that the call emits is marked to be checked for overflow.
        """
        if not self.trace.config.debug or self.is_library or not is_arithmetic(operands):
            return function(*operands)
        start = len(self.b.region)
        result = function(*operands)
        expect_to_fit([node for node in self.b.region[start:] if node not in self.trace.may_wrap])
        return result

    def operate(self, node: ast.AST, op: ast.AST, *operands: Any) -> Any:
        """Applies a unary, binary or comparison operator to operands that have been evaluated."""
        self.at(node)
        if not self.is_library:
            warn_of_operands(self.trace, op, operands[0], operands[-1])
        # This is the fast path, for runtime scalars.
        if operands[0].__class__ is operands[-1].__class__ is Scalar and type(op) in OPERATORS:
            return self.compute(OPERATORS[type(op)], *operands)
        if isinstance(op, (ast.In, ast.NotIn)) and (contains := special_method(operands[1], "__contains__")):
            return (arithmetic.ne if isinstance(op, ast.In) else arithmetic.eq)(contains(operands[0]), 0)
        # Python derives `!=` from `__eq__` with `not`, which cannot take a runtime value.
        if isinstance(op, ast.NotEq) and any(special_method(operand, "__eq__") for operand in operands):
            if not any(special_method(operand, "__ne__") for operand in operands):
                return arithmetic.logical_not(operands[0] == operands[1])
        if type(op) not in OPERATORS:
            raise refusal(op)
        for operand in operands:
            if is_array(operand) and not isinstance(operand, Value):
                # Whole arrays may only be compared with other Python objects, by `==` or `!=`.
                meets_number = any(isinstance(other, (Value, int)) for other in operands)
                if meets_number or not isinstance(op, (ast.Eq, ast.NotEq)):
                    raise QuadrantsTypeError(
                        f"Operators work on the elements of {describe(operand)}.{advice_for(operand)}"
                    )
        # Python would test each pair of items at once, so tuples are compared here.
        if isinstance(op, (ast.Eq, ast.NotEq)) and all(type(operand) is tuple for operand in operands):
            pairs = [self.operate(node, ast.Eq(), a, b) for a, b in zip(*operands)]
            equal = reduce(arithmetic.bit_and, pairs, len(operands[0]) == len(operands[1]))
            return equal if isinstance(op, ast.Eq) else arithmetic.logical_not(equal)
        return self.compute(OPERATORS[type(op)], *operands)

    def BinOp(self, node: ast.BinOp) -> Any:
        chain = [node]  # A long sum is a deep tree on its left side, so it is walked without recursion.
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        result = self.value(chain[-1].left)
        for link in reversed(chain):
            result = self.operate(link, link.op, result, self.value(link.right))
        return result

    def UnaryOp(self, node: ast.UnaryOp) -> Any:
        return self.operate(node, node.op, self.value(node.operand))

    def choose(self, node: ast.AST, test: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        """Evaluates `if_true() if test else if_false()`.

        `test` may be a constant, a runtime scalar, or a container, which chooses entry by entry.
        """
        self.at(node)
        test = truth(test)
        if isinstance(test, Container):
            return arithmetic.select(test, if_true(), if_false())
        if isinstance(test, Scalar):
            return choose(to_condition(test), if_true, if_false)
        return if_true() if test else if_false()

    def IfExp(self, node: ast.IfExp) -> Any:
        test = self.value(node.test)
        if isinstance(test, Matrix):
            self.at(node.test)
            raise QuadrantsSyntaxError("A condition must be one number. To choose entry by entry, use qd.select.")
        return self.choose(node.test, test, lambda: self.value(node.body), lambda: self.value(node.orelse))

    def BoolOp(self, node: ast.BoolOp) -> Any:
        result = self.value(node.values[0])
        for operand in node.values[1:]:
            # As in Python, `a and b` is `b if a else a`, and `a or b` is `a if a else b`.
            left, right = partial(load, result), partial(self.value, operand)
            if isinstance(node.op, ast.And):
                result = self.choose(node, result, right, left)
            else:
                result = self.choose(node, result, left, right)
        return arithmetic.ne(result, 0) if isinstance(result, Matrix) else result

    def Compare(self, node: ast.Compare) -> Any:
        """Evaluates a chain such as `a < b < c` as `a < b and b < c`, with `b` evaluated once."""

        def compare(left: Any, number: int) -> Any:
            right = self.value(node.comparators[number])
            holds = self.operate(node, node.ops[number], left, right)
            if number + 1 == len(node.ops):
                return holds
            return self.choose(node, holds, lambda: compare(right, number + 1), lambda: holds)

        return compare(self.value(node.left), 0)

    # ------------------------------------------------------------ collections and text

    def List(self, node: ast.List | ast.Tuple) -> list[Any]:
        items: list[Any] = []
        for item in node.elts:
            if isinstance(item, ast.Starred):
                items.extend(self.value(item.value))
            else:
                items.append(self.value(item))
        return items

    def Tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(self.List(node))

    def Dict(self, node: ast.Dict) -> dict[Any, Any]:
        made: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values):
            made |= self.value(value) if key is None else {constant(self.value(key)): self.value(value)}
        return made

    def unroll(self, items: Any) -> Generator[Any, None, None]:
        """Yields the items of a compile-time loop, and raises if the open loops together exceed the unrolling limit."""
        trace, outer = self.trace, self.trace.unrolled
        # With a known length, a huge loop is refused before its first trip.
        known = len(items) if hasattr(items, "__len__") else 0
        try:
            for number, item in enumerate(items, 1):
                trace.unrolled = outer * max(known, number)
                trace.b.count_operation()
                if trace.unrolled > MAX_UNROLL:
                    raise QuadrantsUnsupportedError(
                        f"This would unroll a body {trace.unrolled:,} times, which exceeds the limit of "
                        f"{MAX_UNROLL:,}. Use a loop without qd.static."
                    )
                yield item
        finally:
            trace.unrolled = outer

    def _comprehend(self, generators: list[ast.comprehension], make: Callable[[], Any]) -> list[Any]:
        """Unrolls a comprehension, and returns the result of `make()` for each combination of items."""
        if not generators:
            return [make()]
        made, first = [], generators[0]
        for item in self.unroll(self.value(first.iter)):
            with self.names.scope():
                self.alias(first.target, item)
                if all(self.value(test) for test in first.ifs):
                    made += self._comprehend(generators[1:], make)
        return made

    def ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> list[Any]:
        return self._comprehend(node.generators, lambda: self.value(node.elt))

    GeneratorExp = ListComp

    def DictComp(self, node: ast.DictComp) -> dict[Any, Any]:
        return dict(self._comprehend(node.generators, lambda: (self.value(node.key), self.value(node.value))))

    def JoinedStr(self, node: ast.JoinedStr) -> Text:
        pieces = []
        for part in node.values:
            is_field = isinstance(part, ast.FormattedValue)
            value = self.value(part.value if is_field else part)  # type: ignore[attr-defined]
            if getattr(part, "conversion", -1) == ord("r") and isinstance(value, str):
                value = repr(value)
            specification = getattr(part, "format_spec", None)
            text = str(self.value(specification)) if specification else ""
            pieces.append((format(value, text), "") if isinstance(value, float) else (value, text))
        self.at(node)
        return Text.of(pieces)

    # ------------------------------------------------------------ calls

    def Call(self, node: ast.Call) -> Any:
        """Evaluates the callee and its arguments, and makes the call, with a replacement for a Python built-in."""
        callee = self.value(node.func)
        if callee is static:
            self.at(node)
            return evaluate_static(node, self.names, self.trace)
        args: list[Any] = []
        # `super()` looks in its caller's frame, which the traced function does not have.
        if callee is super and not node.args:
            first = [*self.source.tree.args.posonlyargs, *self.source.tree.args.args][0]
            args = [self.names.find("__class__"), load(self.names.find(first.arg))]
        is_method = isinstance(callee, MethodType)
        # The receiver becomes the first argument, so that positions match those of the parameters.
        if is_method:
            args, callee = [callee.__self__], callee.__func__
        by_reference = reference_test(callee)

        def argument(parameter: int | str, expression: ast.expr) -> Any:
            return self.reference(expression) if by_reference and by_reference(parameter) else self.value(expression)

        for arg in node.args:
            if isinstance(arg, ast.Starred):
                args.extend(self.value(arg.value))
            else:
                args.append(argument(len(args), arg))
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            if keyword.arg:
                keywords[keyword.arg] = argument(keyword.arg, keyword.value)
            else:
                keywords |= self.value(keyword.value)
        self.at(node)
        if is_python_random(args[0] if is_method else callee):
            self.trace.warn("This random number is drawn once, while the kernel compiles. Use qd.random().")
        self.trace.python_calls += may_have_effects(callee)
        if self.trace.config.debug and any(callee is function for function in _ARITHMETIC_CALLS):
            return self.compute(partial(callee, **keywords), *args)
        return substitute(callee, args)(*args, **keywords)
