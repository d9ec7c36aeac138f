"""Makes a function of the IR from a Python function on terms, and from the rule for its derivative."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Call, Function
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import walk
from quadrants_codegen.ir.term import Term


def leaves(tree: Any) -> list[Any]:
    """Returns the items of nested lists and tuples, in order."""
    return [leaf for branch in tree for leaf in leaves(branch)] if isinstance(tree, (list, tuple)) else [tree]


def _types(tree: Any) -> Any:
    """Returns the types of nested terms, as tuples that nest in the same way."""
    return tuple(map(_types, tree)) if isinstance(tree, (list, tuple)) else tree.type


def _nested(types: Any, items: Iterable[Term]) -> Any:
    """Arranges the items in lists that nest as `types` does. This is the inverse of `leaves`."""
    remaining = iter(items)
    return [_nested(branch, remaining) for branch in types] if isinstance(types, tuple) else next(remaining)


class CompositeInstance(NamedTuple):
    """The IR function of a composite, for arguments of one size and type."""

    function: Function
    result_types: Any
    size: int  # In nodes.


class Composite:
    """A function on terms that is emitted as a call, and that has its own rule for its derivative.

    Arguments and results are terms, or nested lists of them, such as the rows of a matrix.
    `rule(arguments, results, tangents)` returns the tangents of the results, nested as those are. None stands for zero.
    """

    def __init__(self, name: str, body: Callable[..., Any], rule: Callable[[Any, Any, Any], Any]) -> None:
        self.name, self.body, self.rule = name, body, rule
        self._instances: dict[Any, CompositeInstance] = {}

    def __call__(self, *arguments: Any) -> Any:
        """Emits a call, and returns its results."""
        instance, terms = self.instance(*arguments), leaves(arguments)
        b = terms[0].b
        results = b.call(Call(instance.function), [term.node for term in terms])
        return _nested(instance.result_types, (Term(b, node) for node in results))

    def instance(self, *arguments: Any) -> CompositeInstance:
        """Returns the instance for the sizes and types of these arguments.

        All kernels share an instance, so no pass may change its function in place.
        """
        types = _types(arguments)
        return self._instances.get(types) or self._instances.setdefault(types, self._build(types))

    def _build(self, types: Any) -> CompositeInstance:
        b = Builder()
        parameters = [Term(b, b.emit(ops.PARAMETER, type, attr=number)) for number, type in enumerate(leaves(types))]
        found = self.body(*_nested(types, parameters))
        result_types = _types(found)
        b.emit(ops.RETURN, args=tuple(term.node for term in leaves(found)))

        def derivative(arguments: list[Term], results: list[Term], tangents: list[Term]) -> list[Term | None]:
            nested = _nested(types, arguments), _nested(result_types, results), _nested(types, tangents)
            return leaves(self.rule(*nested))

        signature = tuple(leaves(types)), tuple(leaves(result_types))
        function = Function(self.name, *signature, (), b.region, derivative=derivative)
        return CompositeInstance(function, result_types, sum(1 for _ in walk(b.region)))
