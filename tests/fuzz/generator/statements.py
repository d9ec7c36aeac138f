"""Statements: assignments, branches, exits and calls."""

import contextlib
import re

from tests.fuzz.generator.arrays import member_spellings, subscript
from tests.fuzz.generator.writer import I32, U1, Index, Store, Type
from tests.fuzz.values import FLOATS

_DEEPEST = 5
_FUNCTIONS = "sin cos tan exp log tanh asin acos atan sinh cosh exp2 expm1 log10 log1p cbrt"
_APPROXIMATED = [f"qd.{name}({{x}})" for name in _FUNCTIONS.split()]
_AUGMENTED = ("+=", "-=", "*=", "^=", "|=", "&=", "//=", "%=", "<<=", ">>=")


class Statements:
    def body(self, most=3):
        known = len(self.scope.variables)
        self.statement()
        for _ in range(self.pick(range(most))):
            if self.has_room:
                self.statement()
        if self.scope.trace and (len(self.scope.variables) > known or self.one_in(2)):
            self.leave_trace(self.scope.variables[known:])

    @property
    def has_room(self):
        return self.statements_left > 0 and self.work < self.most_work

    def leave_trace(self, variables):
        """Makes it show that this point was reached, and with which values."""
        parts = [self.cell(v, v.type.scalar, "read", 0) for v in variables]
        parts = [self.converted(part, v.type.scalar, I32) for part, v in zip(parts, variables)]
        self.line(f"{self.scope.trace} = {' + '.join([f'{self.scope.trace} * 31', *parts, self.name('')])}")

    def statement(self):
        scope, has = self.scope, self.features.__contains__
        may_nest, is_parallel = scope.nesting < _DEEPEST and self.has_room, scope.loop is not None
        is_top_level = may_nest and scope.is_outermost and not scope.is_shared
        self.statements_left -= 1
        kinds = {
            self.assignment: 4,
            self.recurrence: 5,
            self.definition: 2,
            self.augmented_assignment: 3,
            self.swap: 1,
            self.sweep: 4 * is_parallel * has("in_place"),
            self.struct: has("structs"),
            self.local_array: 4 * has("structs"),
            self.tile_statement: 8 * has("tiles"),
            self.approximation: 2 * is_parallel * has("maths") * any(dtype in FLOATS for dtype in self.dtypes),
            self.branch: 6 * may_nest * has("branches"),
            self.guard: 2 * may_nest * has("branches"),
            self.exit: 4 * bool(scope.exits) * has("exits"),
            self.call: 2 * may_nest * has("funcs"),
            self.for_loop: 4 * may_nest * has("loops"),
            self.while_loop: 2 * may_nest * has("loops"),
            self.list_loop: 16 * may_nest * is_parallel * has("lists"),
            self.static_loop: may_nest * has("static"),
            self.shared_call: 5 * has("shared") * self.has_room * (bool(self.shared) or not scope.is_shared),
            self.recursive_call: 6 * bool(scope.recursion and scope.recursion.calls + scope.repeats <= 3),
            self.parallel_loop: 12 * is_top_level // (4 if has("serial") else 1),
            self.graph_loop: 8 * is_top_level * ("loop" in scope.graph_statements),
            self.sections: 2 * is_top_level * ("sections" in scope.graph_statements),
            self.private_atomic: 2 * has("atomics"),
            self.accumulation: 6 * is_parallel * has("atomics"),
            self.stencil_scatter: 2 * is_parallel * has("atomics") * (not scope.is_shared),
            self.row_total: 4 * has("atomics") * (is_parallel and len(scope.loop.axes) > 1),
            self.common_store: 2 * is_parallel * has("atomics"),
            self.reservation: 3 * is_parallel * has("queues") * (self.work < self.most_work),
            self.collective: 16 * scope.is_together * self.has_room,
        }
        self.weighted({kind: n * (5 if kind.__name__ in self.favourites else 1) for kind, n in kinds.items()})()

    def definition(self):
        type = self.any_type()
        self.declare(type, self.expression(type, 3))

    def struct(self):
        name, types = self.name("x"), {"p": self.any_type(), "q": self.any_type()}
        self.line(f"{name} = qd.Struct({', '.join(f'{key}={self.expression(type)}' for key, type in types.items())})")
        for key, type in types.items():
            self.add_variable(f"{name}.{key}", type)

    def local_array(self):
        """Some elements get values at once, so that a wrong index shows."""
        name, type, extents = self.name("x"), self.any_type(), self.pick([(3,), (5,), (20,), (2, 3), (1,)])
        spellings = {type: [lambda indices: subscript(name, indices)]}
        # A real func cannot recurse with a reference to a list's item.
        kind = self.pick(["plain", "structs"] + ["list"] * ("recursion" not in self.features and extents[0] < 9))
        if kind == "list":
            extents = extents[:1]
            self.line(f"{name} = [{', '.join(self.expression(type, 1) for _ in range(extents[0]))}]")
        elif kind == "structs":
            self.line(f"{name} = qd.local_array(qd.types.struct(p={type}, q={(other := self.any_type())}), {extents})")
            spellings = {other: member_spellings(name, "q"), type: member_spellings(name, "p")}
        else:
            self.line(f"{name} = qd.local_array({type}, {extents})")
        stores = [Store(held, extents, each, self.scope.loop) for held, each in spellings.items()]
        for store in stores * 2:
            self.line(f"{self.cell(store, store.type, 'own')} = {self.expression(store.type, 1)}")
        if kind == "structs":
            self.line(" = ".join(subscript(name, [self.index(extent, 1) for extent in extents]) for _ in range(2)))
        self.scope.variables += stores

    def assignment(self):
        target, type = self.target()
        self.line(f"{target} = {self.expression(type, 3)}")

    def recurrence(self):
        """Keeps a trace of the old value, so that a step too many or too few shows to the end."""
        target, type = self.target()
        if type.is_integer:
            self.line(f"{target} = {target} * {type.scalar}(3) + {self.expression(type, 1)} + {type.scalar}(1)")
        elif type.is_float:
            self.line(f"{target} = small({self.expression(type, 1)}) - small({target}) + 1")
        else:
            self.line(f"{target} = ~{target}")

    def sweep(self):
        """Reads and writes of adjacent cells, with few branches between, which a vectoriser may reorder."""
        type = self.integer_type(self.pick(self.shapes))
        known = len(self.arrays)
        self.array_for(type, "own")
        stores = [store for store in self.arrays[known:] if store.type == type]

        def cell():
            return self.cell(self.pick(stores), type.scalar, "own", 0)

        for _ in range(self.pick([2, 3, 5, 8])):
            with self.nested(f"if {cell()} > {type.scalar}(1)") if self.one_in(4) else contextlib.nullcontext():
                addend = self.pick([cell, lambda: self.literal(type.scalar)])()
                self.line(f"{cell()} = {cell()} * {type.scalar}(3) + {addend}")

    def swap(self):
        first, type = self.target()
        second = self.cell(self.find(type, "own"), type, "own")
        self.line(f"{first}, {second} = {second}, {first}")

    def augmented_assignment(self):
        target, type = self.target()
        sign = self.pick(_AUGMENTED if type.is_integer else ["+=", "-="] if type.is_float else ["|=", "&="])
        self.line(f"{target} {sign} {self.summand(type)}")

    def approximation(self):
        """Backends may differ in the last bits of these, so no kernel reads them."""
        type, axes = Type(self.pick([dtype for dtype in self.dtypes if dtype in FLOATS])), self.scope.loop.axes
        array = self.allocate(type, tuple(axis.span for axis in axes), "small", compare="'roughly'")
        value = self.fill(self.pick(_APPROXIMATED), type, 1)
        self.line(f"{subscript(array, [axis.from_zero for axis in axes])} = {value}")

    def summand(self, type):
        text = self.expression(type)
        return f"small({text})" if type.is_float and self.floats == "whole" else text

    def publish(self, variables):
        """Stores variables, so that their values matter."""
        for variable in variables:
            if variable.type.is_tile:
                self.publish_tile(self.cell(variable, variable.type, "read"), variable.type)
            elif variable.roles != ("read",):
                value = self.cell(variable, variable.type, "read")
                self.line(f"{self.cell(self.array_for(variable.type, 'own'), variable.type, 'own')} = {value}")

    # ------------------------------------------------------------ control

    def branch(self):
        keywords = self.pick([["if"], ["if", "else"], ["if", "else"], ["if", "elif"], ["if", "elif", "elif", "else"]])
        for keyword in keywords:
            with self.nested(keyword if keyword == "else" else f"{keyword} {self.condition()}"):
                self.body()
                if self.scope.exits and "exits" in self.features and self.one_in(5):
                    self.leave()

    def guard(self):
        """An index that is in bounds only where the branch is taken: other lanes must not touch memory."""
        if self.scope.indices and not self.one_in(3):
            value = f"{self.recent(self.scope.indices).from_zero} * {self.pick([1, 2, -1, 9999991])}"
            value = f"qd.cast({value} + {self.pick([0, -1, 1, -5, 9])}, qd.i32)"
        else:
            value = self.expression(I32)
        extent = self.pick([5, 1, 16, *(extent for store in self.arrays for extent in store.extents)])
        index = Index(self.declare(I32, value, roles=("read",)), 0, extent)
        if self.scope.exits and self.one_in(3):
            with self.nested(f"if {index.text} < 0 or {index.text} >= {extent}"):
                self.leave()
            self.scope.indices.append(index)
        else:
            with self.nested(f"if 0 <= {index.text} < {extent}", indices=[*self.scope.indices, index]):
                self.body()

    def exit(self):
        with self.nested(f"if {self.pick([self.condition, lambda: f'{self.below(3)} == 1'])()}"):
            self.leave()
        self.recurrence()

    def leave(self):
        keyword = self.pick(self.scope.exits)
        self.line(self.returning() if keyword == "return" else keyword)

    def returning(self, first=None):
        values = [first] * bool(first) + [self.expression(type) for type in self.scope.results[bool(first) :]]
        return f"return {', '.join(values)}".strip()

    def call(self):
        """The func is written for this one place, so it may use all that the caller may, and takes it by reference."""
        name, result, is_conditional = self.name("f"), self.pick([self.any_type(), None]), self.one_in(4)
        types = {self.name("x"): self.any_type() for _ in range(self.pick(range(3)))}
        arguments = [self.expression(type) for type in types.values()]
        by_reference = "references" in self.features
        visible = [store for store in self.scope.variables if by_reference or store.roles == ("read",)]
        changes = {"variables": list(visible), "exits": ("return",), "results": [result] * bool(result), "trace": None}
        changes["graph_statements"] = self.scope.graph_statements[:1]
        changes["repeats"] = self.scope.repeats * (count := self.pick([1, 1, 2]))
        changes["is_outermost"] = self.scope.is_outermost and not is_conditional
        with self.elsewhere() as lines, self.nested("def", **changes):
            for parameter, type in types.items():
                self.add_variable(parameter, type)
            self.scope.trace = self.declare(I32, "qd.i32(0)") if result == I32 else None
            self.body(4)
            if result:
                self.line(self.returning(self.scope.trace))
        self.not_on |= {"plain"} if by_reference else set()
        names = dict.fromkeys(re.findall(r"\b[aiksx]\d+\b", "\n".join(lines)))
        indices = self.scope.indices + (self.scope.loop.axes if self.scope.loop else [])
        known = " ".join([*self.parameters, *(i.text for i in indices), *(v.spellings[0]([]) for v in visible)])
        borrowed = [name for name in names if re.search(rf"\b{name}\b", known)]
        parameters = [*types, *(f"{name}: qd.template()" for name in borrowed)]
        self.funcs.append("\n".join(["@qd.func", f"def {name}({', '.join(parameters)}):", *lines[1:]]))
        for _ in range(count):
            self._use(f"{name}({', '.join([*arguments, *borrowed])})", result, is_conditional)

    def _use(self, call, result, is_conditional):
        """A call that is skipped must have no effect."""
        if is_conditional and result:
            self.declare(result, f"{call} if {self.condition()} else {self.expression(result)}")
        elif is_conditional:
            with self.nested(f"if {self.expression(U1)}"):
                self.line(call)
        elif result:
            self.declare(result, call)
        else:
            self.line(call)
