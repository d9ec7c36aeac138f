"""Whole programs: a line of settings, arrays, funcs, kernels, and `steps`, which lists what Python calls."""

import random

from hypothesis import strategies as st

from tests.fuzz.generator.programs import numbers_below
from tests.fuzz.generator.writer import I32, Scope, Type, Writer
from tests.fuzz.gradients.expressions import Expressions
from tests.fuzz.gradients.parallel import Parallel
from tests.fuzz.gradients.places import REAL, STEPS, Places
from tests.fuzz.gradients.statements import Statements

# A program has each feature with this chance, in sixths.
FEATURES = {
    "in_place": 4,  # Without it, a kernel does not both read and write one array, so a bare `.grad` can be right.
    "branches": 4,
    "loops": 4,
    "exits": 3,
    "funcs": 2,
    "serial": 3,  # Code outside the parallel loops.
    "vectors": 2,
    "local_arrays": 2,  # And structs, in those and in the global arrays.
    "linear": 2,  # Most arithmetic is, so that the adjoint needs few of the forward values.
    "maths": 1,
    "kinks": 2,
    "atomics": 3,
    "counters": 2,
    "constants": 2,  # An array of floats that has no derivatives, though kernels write it.
    "time": 2,
    "grids": 2,
    "stencils": 3,
    "scatters": 2,
    "aliases": 2,
    "random": 1,
    "blocks": 1,
    "writes": 1,  # By Python, between launches.
    "zeros": 2,  # Among the inputs. Adjoints are then zero where their own derivatives are not.
    "long": 1,  # Rows or serial loops.
}
_MOST_SIMULATED = 6000  # Statements, on the interpreter and on the simulator of CUDA.


class Generator(Writer, Places, Expressions, Statements, Parallel):
    most_launches = 5

    def __init__(self, choose, without):
        super().__init__(choose)
        self.features = {name for name, chance in FEATURES.items() if self.pick(range(6)) >= 6 - chance} - without
        has = self.features.__contains__
        self.types = [REAL] + [REAL, Type("real", (self.pick([2, 3]),))] * has("vectors")
        self.row = 64 if has("blocks") else self.pick([4, 70, 300] if has("long") else [4, 5, 7, 19])
        self.most_repeats = 2500 if has("long") else 120
        self.header, self.funcs, self.arrays, self.is_input = [], {}, [], {}
        self.kernels = {}  # For each, its text, the arrays that it is passed, and the statements that it runs.

    def program(self):
        has, real = self.features.__contains__, self.pick(["f64"] * 5 + ["f32"])
        for _ in range(self.pick([1, 2]) * has("funcs")):
            self.func()
        self.allocate_arrays()
        for _ in range(self.pick([1, 2, 2, 3])):
            self.kernel()
        names = [*self.kernels, *(self.pick(list(self.kernels)) for _ in range(self.pick([0, 1, 2])))]
        steps = [self.launch(name, number) for number, name in enumerate(names)]
        bare = steps[self.pick(range(len(self.kernels)))]
        if has("writes"):
            self.add_writes(steps)
        work = sum(self.kernels[name][2] for name in names)
        # Differences of gradients would see through an array of constants, and past a tie that is flat on both sides.
        has_hessian = not has("constants") and not (has("zeros") and has("atomics"))
        settings = {
            "real": real,
            "row": self.row,
            "zeros": has("zeros"),
            "options": {"fast_math": self.one_in(2), "debug": self.one_in(5), "cpu_max_num_threads": self.pick([2, 3])},
            "room": self.pick([None, None, 0, 0, 300]),
            "checkpoint_every": self.pick([1, 2, 3]),
            "bare": steps.index(bare),
            "hessian": self.one_in(2) and real == "f64" and has_hessian,
            # A loop with an atomic that is not linear is given an order, which changes the rounding of its sums.
            "keeps_order": not has("atomics"),
            "not_on": ["cuda", "python"] * (work > _MOST_SIMULATED),
        }
        listing = "".join(f"    {step},\n" for step in steps)
        parts = ["\n".join([f"# {settings}", f"real = qd.{real}", *self.header]), *self.funcs.values()]
        return "\n\n".join([*parts, *(text for text, _, _ in self.kernels.values()), f"steps = [\n{listing}]\n"])

    def func(self):
        name, self.statements_left = self.name("f"), 4
        self.lines, self.scope = [], Scope(exits=("return",), results=[REAL], nesting=2, repeats=20)
        for parameter, type in (("xa", REAL), ("xb", REAL), ("xn", I32)):
            self.add_variable(parameter, type, roles=("read",) if type == I32 else None)
        self.line("zero = qd.min(xn, 0)")
        self.serial_loop() if "loops" in self.features and self.one_in(2) else self.body()
        self.line(f"return {self.expression()}")
        self.funcs[name] = "\n".join([f"@qd.func\ndef {name}(xa, xb, xn):", *self.lines])

    def kernel(self):
        """Each array that is not global is a parameter, and under "aliases" it may be two."""
        has, name, passed = self.features.__contains__, self.name("k"), []
        self.lines, self.work, self.is_input, self.statements_left = [], 0, {}, self.pick([4, 7, 12])
        self.scope = scope = Scope(exits=("return",) * self.one_in(3))
        for array in self.arrays:
            if array.passing != "global":
                array.spellings = [
                    f"{array.name}_{number}" for number in range(1 + (has("aliases") and self.one_in(2)))
                ]
                passed += [(spelling, array) for spelling in array.spellings]
        for _ in range(self.pick([1, 1, 2, 2, 3])):
            if has("serial"):
                self.declaration()
                self.body()
            if not (has("serial") and self.one_in(4)):
                self.parallel_loop()
        self.publish(scope.variables)
        parameters = "".join(f", {spelling}: {array.annotation}" for spelling, array in passed)
        header = f"@qd.kernel\ndef {name}(launch: qd.i32, t: qd.i32, zero: qd.i32, scale: real{parameters}):"
        self.kernels[name] = "\n".join([header, *self.lines]), [array for _, array in passed], self.work

    def launch(self, name, number):
        """The first two arrays may change places, as the two buffers of a simulation do."""
        first, second = self.arrays[1:3]
        are_alike = first.passing == second.passing and first.is_timed == second.is_timed
        swap = {first: second, second: first} if are_alike and self.one_in(3) else {}
        time, scale = self.pick([number % (STEPS - 2), 0]), self.pick([0.5, -1.25])
        arrays = "".join(f", {swap.get(array, array).name}" for array in self.kernels[name][1])
        return f"({name}, {number}, {time}, 0, {scale}{arrays})"

    def add_writes(self, steps):
        """A write before the first use of a cell only gives it its input, so a first launch uses every cell."""
        array = self.pick([array for array in self.arrays[1:] if array.type.scalar == REAL])
        indices = [str(self.pick(range(3))) for _ in range(len(array.extents) + array.is_timed)]
        value = str([0.3] * array.type.shape[0] if array.type.shape else 0.3)
        for _ in range(self.pick([1, 2])):
            store = f"({array.name}.__setitem__, {f'({chr(44).join(indices)},)' if indices else None}, {value})"
            steps.insert(self.pick(range(len(steps) + 1)), self.pick([store, f"({array.name}.fill, 0.25)"]))
        steps.insert(0, f"(use, {array.name})")
        cell = f"array[{'index' if indices else None}]"
        lines = [f"@qd.kernel\ndef use(array: {array.annotation}):"]
        lines.append(f"    for index in {'qd.grouped(array)' if indices else 'range(1)'}:")
        lines.append(f"        loss[None] += 0.01 * ({cell} ** 2){'.sum()' * bool(array.type.shape)}")
        self.kernels["use"] = "\n".join(lines), [], 0


@st.composite
def programs(draw, without=frozenset()):
    """The source of a program that has none of the features in `without`."""
    return Generator(lambda count: draw(numbers_below(count)), without).program()


def fixed_program(seed, without=frozenset()):
    return Generator(random.Random(seed).randrange, without).program()
