"""Statements that can stand anywhere: assignments, atomics, branches, exits and serial loops."""

import math

from tests.fuzz.generator.writer import I32, Index, Store, Type
from tests.fuzz.gradients.places import REAL, ROW_INDEX, plus, spelt

_TRIPS = (2, 3, 1, 5, 9, 23, 70, 450, 2500)  # The last two exceed the room for a parallel and a serial loop's states.


class Statements:
    def body(self):
        for _ in range(self.pick([1, 2, 2, 3, 4])):
            self.statement()

    def statement(self):
        has, scope = self.features.__contains__, self.scope
        self.statements_left -= 1
        may_nest = scope.nesting < 4 and self.statements_left > 0
        weights = {
            self.assignment: 5,
            self.accumulation: 5,
            self.declaration: 3,
            self.local_array: 3 * has("local_arrays"),
            self.integer_update: 2 * (has("counters") or has("scatters")),
            self.old_value: has("atomics"),
            self.draw: 2 * (has("random") and bool(self.arrays)),
            self.branch: 3 * (has("branches") and may_nest),
            self.threshold: has("branches") and has("in_place") and bool(self.arrays),
            self.guard: has("stencils") and may_nest and bool(scope.indices),
            self.exit: 3 * (has("exits") and bool(scope.exits)),
            self.serial_loop: 4 * (has("loops") and may_nest),
        }
        self.weighted(weights | (self.parallel_statements() if scope.loop else {}))()

    def declaration(self):
        type = self.pick(self.types)
        if self.one_in(5):
            self.declare(I32, f"{self.integer()} % 11")
        else:
            self.declare(type, self.expression(type))

    def local_array(self):
        if self.scope.repeats <= 5 and self.one_in(8):  # It is too large to be saved in each trip of a loop.
            return self.declare(Type("real", (5,)), "qd.Vector.zero(real, 260)")
        if not self.one_in(3):
            return self.array_of_values()
        type = Type("real", (self.pick([4, 5, 7]),))
        self.declare(
            type, f"qd.Vector([{self.leaf(REAL)} * (0.3 * k - 0.8) for k in qd.static(range({type.shape[0]}))])"
        )

    def array_of_values(self):
        """A local array or a list, of vectors or structs. Each use of it chooses an element anew."""
        name, type, extent = self.name("x"), self.pick(self.types), self.pick([3, 4, 18])
        kind = self.pick(["plain", "structs"] + ["list"] * (extent < 9))
        if kind == "list":
            self.line(f"{name} = [{', '.join(self.expression(type) for _ in range(extent))}]")
        else:
            dtype = f"qd.types.struct(n=qd.i32, m={spelt(type)})" if kind == "structs" else spelt(type)
            self.line(f"{name} = qd.local_array({dtype}, ({extent},))")

        def element(_):
            return f"{name}[{self.index(min(extent, 4), depth=0)}]" + ".m" * (kind == "structs")

        for _ in range(3 * (kind != "list")):
            self.line(f"{element(())} = {self.expression(type)}")
        self.scope.variables.append(Store(type, (extent,), [element], self.scope.loop))

    def assignment(self):
        type = self.pick(self.types)
        if not (place := self.place(type, "write")):
            return self.accumulation()
        is_variable = place[0] == "x" or "in_place" in self.features
        recurrence = f"{place} + {self.small(type)} / (1.0 + {place} ** 2)"  # It does not forget its first trips.
        self.line(f"{place} = {recurrence if is_variable and self.one_in(3) else self.expression(type)}")

    def accumulation(self, among=None):
        use = self.pick(["add"] + ["add", "max", "min", "mul"] * ("atomics" in self.features))
        type = self.pick(self.types) if use == "add" else REAL
        if not (place := self.place(type, use, among=among)):
            self.declare(type, self.expression(type))
        elif use == "add":
            self.line(f"{place} {self.pick('++-')}= {self.small(type)}")
        elif use == "mul":
            self.line(f"{place} *= 1.0 + {self.small()}")
        else:
            self.line(f"qd.atomic_{use}({place}, {self.expression()} + {self.pick([0.0171, -0.0233])})")

    def old_value(self):
        if place := self.place(REAL, "write"):
            op = self.pick(["add", "sub", "exchange", "max", "min"])
            self.declare(REAL, f"qd.atomic_{op}({place}, {self.small()} + 0.0013)")

    def integer_update(self):
        match self.pick(["store", "count", "old"]):
            case "store" if place := self.place(type := self.pick([ROW_INDEX, I32]), "write"):
                self.line(f"{place} = ({self.integer()} + 1) % {self.row if type == ROW_INDEX else 13}")
            case "count" if place := self.place(I32, "add"):
                self.line(f"{place} += 1")
            case "old" if place := self.place(I32, "write"):
                self.declare(I32, f"qd.atomic_add({place}, 1)")

    def draw(self):
        """Each number is also stored in a cell of its own, from which plain Python takes it."""
        indices = self.scope.indices
        array = self.allocate(self.name("d"), REAL, (self.most_launches, math.prod(index.span for index in indices)))
        flat = "0"
        for index in indices:
            flat = f"({flat}) * {index.span} + {index.from_zero}"
        self.line(f"{array.name}[launch, {flat}] = {self.declare(REAL, 'qd.random(real)')}")

    def branch(self):
        for header in [f"if {self.condition()}", "else"][: self.pick([1, 2])]:
            with self.nested(header):
                self.body()

    def threshold(self):
        """A store can erase the reason why it has happened."""
        among = [self.pick(self.arrays[1:5])]
        if (goal := self.place(REAL, "write", among=among)) and (tested := self.place(REAL, "read", among=among)):
            if self.one_in(2) and "None" not in goal:
                tested = f"{goal[:-1]} + zero]"  # Only the launch can tell that it is the same cell.
            with self.nested(f"if {tested} > 0.0713"):
                self.line(f"{goal} = 0.1 * {self.leaf(REAL)} - 0.5")

    def guard(self):
        """Inside it, a neighbour needs no clamping."""
        index = self.scope.indices[number := self.pick(range(len(self.scope.indices)))]
        if index.span > 1:
            low = index.low + self.pick([0, 1])
            test = f"{index.text} >= {low}" if low > index.low else f"{index.text} < {low + index.span - 1}"
            with self.nested(f"if {test}") as inside:
                inside.indices[number] = Index(index.text, low, index.span - 1)
                self.body()

    def exit(self):
        kind, condition = self.pick(self.scope.exits), self.condition()
        if self.scope.repeats > 20 and kind != "continue" and self.scope.indices:  # A long loop should stay long.
            index = self.scope.indices[-1]
            condition += f" and {index.text} >= {index.low + index.span // 2}"
        with self.nested(f"if {condition}"):
            if self.one_in(3):
                self.assignment()
            self.line(f"return {self.expression()}" if kind == "return" and self.scope.results else kind)

    def end(self, low, span):
        """At most `low + span`. It is known when compiling, at the launch, or only when the loop begins."""
        match self.pick(["constant", "argument", "shape", "float", "computed", "computed"]):
            case "argument":
                return f"zero + {low + span}"
            case "shape" if self.arrays:
                array = self.pick(self.arrays[1:3])
                return plus(f"{self.pick(array.spellings)}.shape[{int(array.is_timed)}]", low + span - self.row)
            case "float" if self.arrays:
                return f"{low + span} - qd.i32(abs(scale))"
            case "computed":
                return f"{low + span} - {self.integer(0)} % 3"
        return str(low + span)

    def serial_loop(self):
        scope = self.scope
        fitting = [trips for trips in _TRIPS if trips * scope.repeats <= self.most_repeats] or [2]
        index = Index(self.name("j"), self.pick([0, 0, 1]), self.pick(fitting + fitting[-2:]))
        if self.one_in(2):
            self.declaration()
        carried = [store for store in scope.variables if store.home is scope.loop and not store.roles][-1:]
        exits = ("break", "continue", *(kind for kind in scope.exits if kind == "return"))
        changes = {"indices": [*scope.indices, index], "repeats": scope.repeats * index.span, "exits": exits}
        end = self.end(index.low, index.span)
        if is_while := self.one_in(3):
            self.line(f"{index.text} = {index.low - 1}")
        elif scope.is_outermost:
            self.line("qd.loop_config(serialize=True)")
        header = (
            f"while {plus(index.text, 1)} < {end}" if is_while else f"for {index.text} in range({index.low}, {end})"
        )
        with self.nested(header, **changes):
            if is_while:
                self.line(f"{index.text} += 1")
            self.body()
            if "exits" in self.features and self.one_in(2):
                self.exit()
            if carried and (place := self.place(REAL, "write", among=carried)):
                self.line(f"{place} = {place} + {self.small()} / (1.0 + {place} ** 2)")
        self.publish(carried)

    def publish(self, variables):
        """Makes the last few variables matter."""
        for store in variables[-3:]:
            if not store.roles and (value := self.place(REAL, "read", among=[store])):
                if place := self.place(REAL, "add", among=self.arrays or None):
                    factor = f"{1 / self.scope.repeats:.2g}" if "linear" in self.features else self.small()
                    self.line(f"{place} += {factor} * {value}")
