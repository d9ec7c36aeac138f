"""Loops. Each has a known greatest number of iterations."""

import contextlib
import math

from tests.fuzz.generator.writer import I32, Index, Loop, Type

_AROUND_VECTORS = (5, 1, 3, 8, 9, 15, 16, 17, 23, 31, 32, 33, 40, 47, 63, 64, 65, 71, 100, 129)
_GRIDS = ((5, 7), (2, 2), (17, 9), (33, 4), (20, 3), (3, 40), (2, 3, 11), (7, 5, 2))
_FOR_THREADS = (1025, 2048, 3001, 5000)
_FLOAT_TOTALS = ("qd.max({}, {})", "{} + {}", "{} - {}")  # Only the first is exact in any order.
_INTEGER_TOTALS = (*_FLOAT_TOTALS, "qd.min({}, {})", "{} * {}", "{} ^ {}", "{} | {}", "{} & {}")
# These are exact in every mode. `{{x}}` and the like are the operands that expressions.py defines.
_ENTRY_FORMS = ("(qd.min({0}, {1}) + 0)", "(qd.max({0}, {{x}}) + 0)", "(qd.max({{s}}, {0}) + 0)", "abs({0})", "(-{0})")
_CONFIGS = ("block_dim=32", "block_dim=7", "parallelize=2", "vectorize=True", "vectorize=False")


class Loops:
    def trips(self):
        room = max(self.most_work - self.work, 0) // (10 * self.scope.repeats)
        return self.pick([count for count in (2, 1, 3, 3, 4, 5, 9, 17, 40) if count <= max(room, 3)])

    def below(self, limit):
        """An i32 in range(limit), which more often than not differs from one iteration to the next."""
        loop = self.scope.loop
        axis = (
            f" + qd.cast({loop.axes[-1].text}, qd.i32)" if loop and not loop.is_elementwise and self.one_in(2) else ""
        )
        return f"({self.expression(I32, 1)}{axis}) % {limit}"

    def bound(self, value, type=None):
        """A known number, which the compiler may or may not know."""
        if not self.one_in(2):
            return str(value)
        type = type or (I32 if abs(value) < 2**31 and not self.one_in(8) else Type("i64"))
        self.parameters[name := self.name("k")] = str(type), str(value)
        return name

    def _serial(self, header, indices, trips):
        scope = self.scope
        if scope.is_outermost and header.startswith("for") and "qd.static" not in header:
            self.line("qd.loop_config(serialize=True)")
        exits = tuple(dict.fromkeys(("break", "continue", *scope.exits)))
        return self.nested(header, indices=scope.indices + indices, repeats=scope.repeats * trips, exits=exits)

    def for_loop(self):
        trips, name = self.trips(), self.name("i")
        indices = [Index(name, 0, trips)]
        match self.pick(["fixed", "fixed", "end", "end", "both", "step", "window", "ndrange"]):
            case "fixed":
                over = f"range({self.bound(trips)})"
            case "end":
                over = f"range({self.below(trips + 1)})"
            case "both":
                over = f"range({self.below(trips)}, {self.below(trips + 1)})"
            case "step":
                step = self.pick([-1, -2, 2, 3])
                over = f"range({self.below(trips)}, {trips if step > 0 else -1}, {self.bound(step)})"
            case "window" if self.scope.indices:
                first = self.recent(self.scope.indices)
                over = f"range({first.from_zero}, {first.from_zero} + {self.below(trips + 1)})"
                indices = [Index(name, 0, first.span + trips - 1)]
            case _:
                indices.append(Index(self.name("i"), -1, 2))
                over, trips = f"qd.ndrange({self.below(trips + 1)}, (-1, 1))", 2 * trips
        with self._serial(f"for {', '.join(index.text for index in indices)} in {over}", indices, trips):
            is_padded = self.one_in(6)
            with self.nested(f"if {name} < {self.below(trips + 1)}") if is_padded else contextlib.nullcontext():
                self.body()

    def list_loop(self):
        """A loop that mostly reads, and sums or the like. It may get the lanes that its parallel loop has not got."""
        trips, name, totals = self.pick([4, 7, 9, 17, 40, 70]), self.name("i"), []
        for _ in range(self.pick([1, 2, 3])):
            type = self.pick([I32, self.any_type()])
            ops = _INTEGER_TOTALS if type.is_integer else _FLOAT_TOTALS[: 3 if self.floats == "whole" else 1]
            if type.dtype != "u1":
                self.line(f"{(total := self.name('x'))} = {self.operand('max', type)}")
                totals.append((total, type, self.pick(ops)))
        over = self.pick([self.bound(trips), self.below(trips + 1), f"{self.below(trips)}, {self.below(trips + 1)}"])
        indices, repeats = [*self.scope.indices, Index(name, 0, trips)], self.scope.repeats * trips
        with contextlib.ExitStack() as stack:
            if not self.one_in(3):  # As over neighbouring cells, whose lists often follow each other.
                cell, length, starts = self.name("i"), trips // 3, self.allocate(I32, (4,), "small")
                stack.enter_context(
                    self.nested(f"for {cell} in range({self.pick(['3', 'qd.min(3, 2 + ' + self.below(3) + ')'])})")
                )
                first, last = (
                    f"qd.min({cell} * {length} + ({starts}[{cell}] & 3), {trips})" for cell in (cell, f"({cell} + 1)")
                )
                over = self.pick(
                    [f"{first}, {last}", f"{first}, {last}", f"{first}, qd.max({last} - {self.below(2)}, 0)", over]
                )
            stack.enter_context(self.nested(f"for {name} in range({over})", indices=indices, repeats=repeats))
            if not self.one_in(3):  # A filter.
                stack.enter_context(self.nested(f"if {self.pick([self.condition, self.distance_test])()}"))
            if self.one_in(3) and not self.scope.is_shared:
                self.list_store(indices[-1])
            if self.one_in(3) and not self.scope.is_shared:  # Every iteration adds along the same row.
                cell = f"{self.allocate(I32, (trips,), 'small')}[{name}]"
                self.line(f"qd.atomic_{self.pick(['add', 'min'])}({cell}, {self.expression(I32, 1)})")
            if self.one_in(2) and not self.scope.is_shared:  # A sum in a cell, and not in a variable.
                cell = f"{self.allocate(I32, (5,), 'small')}[{self.scope.loop.axes[0].from_zero} % 5]"
                self.line(f"qd.atomic_{self.pick(['add', 'sub', 'max', 'xor'])}({cell}, {self.expression(I32, 1)})")
            for total, type, form in totals:
                if self.one_in(6):
                    with self.nested(f"if {self.condition()}"):
                        self.line("continue")
                with self.nested(f"if {self.condition()}") if self.one_in(2) else contextlib.nullcontext():
                    operand = self.operand("max" if "qd." in form else "add", type)
                    self.line(f"{total} = {form.format(total, f'({operand})')}")
        for total, type, _ in totals:
            self.add_variable(total, type)

    def list_store(self, trip):
        """A trip writes a cell of this iteration's own row, which another trip may use too."""
        axes, extent = self.scope.loop.axes, 2 * trip.span + 2
        array = self.allocate(I32, (*(axis.span for axis in axes), extent), "small")
        goal, other = (
            f"{array}[{', '.join(axis.from_zero for axis in axes)}, {self.affine(trip, extent)}]" for _ in range(2)
        )
        self.line(f"{goal} = {self.pick([goal, other])} * 3 + {self.expression(I32, 1)}")

    def distance_test(self):
        """A GPU's root may differ in its last bit, and so decide otherwise."""
        self.not_on |= {"vulkan", "cuda"}
        legs = (f"qd.cast({self.below(9)}, qd.f32)" for _ in range(2))
        root, sign = f"qd.sqrt({' + '.join(f'{leg} * {leg}' for leg in legs)})", self.pick(["<", "<=", ">", ">="])
        return f"{root} {sign} {self.pick([5.0, 1.4142135, 2.236068, 3.5])}"

    def while_loop(self):
        trips = self.trips()
        counter = self.declare(I32, self.pick(["qd.i32(0)", f"{self.below(trips)}"]), roles=("read",))
        test = self.pick([f"{counter} < {trips}", f"{counter} < {trips} and {self.condition()}", "True"])
        with self._serial(f"while {test}", [], trips + 1) as scope:
            self.line(f"{counter} += 1")
            if test == "True":
                with self.nested(f"if {counter} > {self.below(trips + 1)}"):
                    self.line("break")
            scope.indices.append(Index(counter, 1, trips))
            self.body()

    def static_loop(self):
        scope, index = self.scope, Index(self.name("i"), 0, self.pick([2, 1, 3]))
        with self._serial(f"for {index.text} in qd.static(range({index.span}))", [index], index.span) as inside:
            inside.is_outermost = scope.is_outermost
            self.statements_left -= 2
            self.body(2)

    # ------------------------------------------------------------ parallel loops

    def parallel_loop(self):
        self.tallies()
        block_dim = self.pick([32, 64]) if "blocks" in self.features and not self.one_in(4) else None
        is_elementwise = "elementwise" in self.features and not block_dim
        absence = self.pick([None, None, "last", "anywhere"]) if block_dim else "anywhere"
        header, axes = self.block_header(block_dim, absence) if block_dim else self._header(self._spans(is_elementwise))
        loop, scope = Loop(axes, block_dim, absence, is_elementwise), self.scope
        is_in_order = "batches" in self.features or ("ordered" in self.features and not block_dim and len(axes) == 1)
        if "batches" in self.features:
            self.line("qd.loop_config(serialize=True)")
        elif is_in_order:
            self.not_on |= {"vulkan", "cuda"}
            self.options["cpu_max_num_threads"] = 1
        elif "entries" in self.features and not block_dim:
            self.line("qd.loop_config(vectorize=False)")
        elif not block_dim and self.one_in(6):
            self.line(f"qd.loop_config({self.pick(_CONFIGS)})")
        changes = {"loop": loop, "indices": scope.indices + axes * (not is_elementwise), "is_together": bool(block_dim)}
        repeats = scope.repeats * math.prod(axis.span for axis in axes)
        with self.nested(header, repeats=repeats, exits=("continue",) * (absence == "anywhere"), **changes) as inside:
            if "crossed" in self.features and not is_elementwise and self.one_in(2):
                return self.crossed_copy()  # Most other statements would keep the axes in their order.
            inside.trace = self.declare(I32, "qd.i32(0)") if not self.one_in(4) else None
            for _ in range(self.pick([1, 0, 2, 3])):
                self.definition()
            for _ in range(self.pick([1, 2, 4, 6])):
                self.statement()
            if is_in_order and self.one_in(4 if "batches" in self.features else 1):
                self.dependence(axes[-1])
                self.statement()
            if "crossed" in self.features and not is_elementwise and not self.one_in(4):
                self.crossed_copy()
            if "vectors" in self.features and not is_elementwise and self.one_in(2):
                self.bounce()
            if "bytes" in self.features and not is_elementwise:
                self.byte_arithmetic()
            if "entries" in self.features and not is_elementwise:
                self.vector_chain()
            self.publish(inside.variables[len(scope.variables) :])

    def dependence(self, axis):
        """In a serial loop, or on one thread of the CPU, one iteration may use what another has written."""
        extent = 2 * axis.span + 2
        array, step = self.allocate(I32, (3, extent), "small"), self.bound(1)
        # A parallel loop takes it that two different expressions that are both fixed name different rows.
        rows = ["0", "1", step, f"{step} + 1"] if "batches" in self.features else ["1"]
        goal, source = (f"{array}[{self.pick(rows)}, {self.affine(axis, extent)}]" for _ in range(2))
        with self.nested(f"if {self.condition()}") if self.one_in(2) else contextlib.nullcontext():
            self.line(f"{goal} = {source} * 3 + {self.expression(I32, 1)}")
        if self.one_in(2):
            self.declare(I32, source)

    def bounce(self):
        """A branch for each component of a vector that is the iteration's own."""
        axes, type = self.scope.loop.axes, Type("i32", (self.pick([2, 3, 4]),))
        arrays = (self.allocate(type, tuple(axis.span for axis in axes), "small") for _ in range(2))
        x, v = (f"{array}[{', '.join(axis.from_zero for axis in axes)}]" for array in arrays)
        self.line(f"{x} += {v} * {self.pick(['2', self.expression(I32, 1)])}")
        joint, limit = self.pick(["or", "and"]), self.pick([-9, 3])
        for k in range(type.shape[0]):
            with self.nested(f"if {x}[{k}] < 0 {joint} {x}[{k}] > {limit}"):
                self.line(f"{v}[{k}] = -{v}[{k}]")

    def crossed_copy(self):
        """Arrays whose axes lie in another order than the loop's."""
        axes = self.shuffled(self.scope.loop.axes)
        goal, source = (self.allocate(I32, tuple(axis.span for axis in axes), "small") for _ in range(2))
        indices = ", ".join(axis.from_zero for axis in axes)
        self.line(f"{goal}[{indices}] += {source}[{indices}] * {self.expression(I32, 1)}")

    def byte_arithmetic(self):
        """Widened bytes, in sums and products that may or may not fit in 16 bits."""
        wide = self.pick(["i32", "i32", "u32", "i64"])

        def term(depth):
            if not depth:
                return f"qd.cast({self.load(Type(self.pick(['u8', 'u8', 'i8'])), 0)}, qd.{wide})"
            number = f"qd.{wide}({self.pick([2, 9, 1, 128, 255, 257, 40000])})"
            forms = ["({} + {})", "({} - {})", "({} * {})", "qd.min({}, {})", "qd.max({}, {})"]
            forms += [f"({{}} {sign} {number})" for sign in ("*", "//", "+", "-")] + [f"({{}} >> qd.{wide}(3))"]
            return self.pick(forms).format(term(depth - 1), term(self.pick(range(depth))))

        self.declare(I32, f"qd.cast({term(3)}, qd.i32)")

    def vector_chain(self):
        """Small vectors or matrices from arrays that are only read, and ops on them with other statements between."""
        type = Type(self.dtypes[-1], self.pick([(3,), (3,), (4,), (2, 3), (7,)]))
        values = [self.declare(type, f"{self.allocate(type, (5,), 'small')}[{self.below(5)}]") for _ in range(2)]
        for _ in range(self.pick([2, 4, 6])):
            inexact = () if self.floats == "whole" else ("({0} - {1})", "normal({0} * {{x}})", "normal({{x}} / {0})")
            form = self.pick([*_ENTRY_FORMS, *inexact]).format(*(self.recent(values) for _ in range(2)))
            values.append(self.declare(type, self.fill(form, type, 1)))
            if self.one_in(4):
                self.statement()

    def _spans(self, is_elementwise):
        room = max(self.most_work - self.work, 0) // (20 * self.scope.repeats)
        if room > 20 and is_elementwise:
            return list(self.pick(_GRIDS))
        if room > 20 and "crossed" in self.features:
            return self.pick([[9, 8], [17, 3], [8, 2, 9]])
        if "batches" in self.features:
            return [*self.pick([[], [], [2]]), self.pick([17, 8, 24, 7, 33])]
        if "lists" in self.features:  # The last axis is too short for lanes.
            return [self.pick([5, 9]), self.pick([2, 3])]
        if room > 20 and "edges" in self.features:
            return [self.pick([140, 200, 257])]
        spans = [self.pick([n for n in _FOR_THREADS if n <= room] or [n for n in _AROUND_VECTORS if n <= max(room, 5)])]
        for _ in range(self.pick([0, 0, 0, 1, 1, 2])):
            span = self.pick([2, 1, 3, 5, 8, 17])
            if spans[-1] * span * math.prod(spans[:-1]) > room:
                span = 2 if spans[-1] <= 129 else span
                spans[-1] //= 1 if spans[-1] <= 129 else span
            spans.insert(len(spans) if self.one_in(8) else 0, span)
        return spans

    def _header(self, spans):
        lows = [self.pick([0] * 12 + [1, -3, 250, 2**31 - 1 - span, -(2**31), 2**32 - 2]) for span in spans]
        names = [self.name("i") for _ in spans]
        if self.one_in(4):
            lows, over = [0] * len(spans), self.iterable_array(tuple(spans))
        else:
            ends = [low - 1 if low >= 0 and self.one_in(40) else low + span for low, span in zip(lows, spans)]
            ranges = [f"{self.bound(low)}, " * bool(low) + self.bound(end) for low, end in zip(lows, ends)]
            if len(spans) == 1 and not self.one_in(6):
                step = self.pick([1] * 8 + [2, 3])
                over = f"range({ranges[0]})" if step == 1 else f"range({lows[0]}, {self.bound(ends[0])}, {step})"
            else:
                order = f", axes={self.shuffled(range(len(spans)))}" if self.one_in(5) else ""
                over = f"qd.ndrange({', '.join(f'({both})' for both in ranges)}{order})"
        if not over.startswith("range") and max(lows) < 2**31 and self.one_in(4):
            target, over, names = names[0], f"qd.grouped({over})", [f"{names[0]}[{n}]" for n in range(len(spans))]
        else:
            target = ", ".join(names)
        return f"for {target} in {over}", [Index(*axis) for axis in zip(names, lows, spans)]
