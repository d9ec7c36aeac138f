"""Whole programs: a line of settings, arrays, funcs, one kernel, and `launch`."""

import functools
import random

from hypothesis import strategies as st

from tests.fuzz.data import RESUMES
from tests.fuzz.generator.arrays import Arrays
from tests.fuzz.generator.atomics import Atomics
from tests.fuzz.generator.blocks import Blocks
from tests.fuzz.generator.expressions import HELPERS, Expressions
from tests.fuzz.generator.funcs import Funcs
from tests.fuzz.generator.graphs import Graphs
from tests.fuzz.generator.loops import Loops
from tests.fuzz.generator.places import Places
from tests.fuzz.generator.statements import Statements
from tests.fuzz.generator.tiles import Tiles
from tests.fuzz.generator.writer import I32, Type, Writer
from tests.fuzz.values import DTYPES, FLOATS, edge_values

# A program has each feature with this chance, in sixths. One that has few goes deeper into them, and is not kept from
# the vectoriser by the others.
FEATURES = {
    "branches": 5,
    "loops": 4,
    "exits": 4,
    "funcs": 2,
    "shared": 3,  # Funcs with many calls.
    "recursion": 3,  # Some of those are real funcs.
    "serial": 2,  # Much code outside the parallel loops.
    "graphs": 2,
    "checkpoints": 1,
    "static": 2,
    "atomics": 3,
    "queues": 2,  # Slots reserved from a counter.
    "vectors": 2,
    "structs": 2,  # And local arrays, and lists with runtime indices.
    "tiles": 1,
    "edges": 1,  # Long rows, with indices that clamp and wrap.
    "elementwise": 1,  # Loops that only walk arrays of their own shape.
    "in_place": 2,  # Many reads and writes of the same cells.
    "maths": 2,
    "references": 1,  # Funcs that change their callers' variables.
    "strides": 3,
    "aliases": 1,
    "neighbours": 2,  # Cells with different roles in one array.
    "scatters": 2,
    "blocks": 1,
    "threads": 1,  # Loops that are long enough for them.
    "batches": 1,  # The loops that would be parallel are serial, over the last axis of their arrays.
    "ordered": 1,  # Loops on one thread, whose iterations depend on earlier ones.
    "bytes": 1,
    "crossed": 1,  # Loops whose axes are in another order than those of their arrays.
    "entries": 1,  # Chains of ops on small vectors, in loops that have no lanes.
    "lists": 1,  # Inner loops that only sum, in parallel loops that get no lanes.
}
# Each program has two kinds of statement far more often than the others.
_FAVOURITES = ("assignment", "swap", "guard", "exit", "call", "for_loop", "while_loop", "accumulation", "reservation")
_SHAPES = [(3,), (2,), (4,), (2, 2), (2, 3)]


class Generator(Writer, Arrays, Places, Expressions, Statements, Funcs, Loops, Graphs, Atomics, Blocks, Tiles):
    def __init__(self, choose, without):
        super().__init__(choose)
        self.features = {name for name, chance in FEATURES.items() if self.pick(range(6)) >= 6 - chance} - without
        if "batches" in self.features:  # These would keep nearly every such loop from lanes.
            self.features -= {"atomics", "queues", "blocks", "elementwise", "tiles", "checkpoints", "lists"}
        self.floats = self.pick(["normal", "normal", "whole", "whole", "any"])
        dtypes = [dtype for dtype in DTYPES if dtype != "f16" or self.floats != "whole"]
        self.dtypes = ["i32", *(self.pick(["i32", "f32", *dtypes]) for _ in range(self.pick([1, 2, 3])))]
        self.dtypes += [self.pick(["f32", "f32", "f64"])] if "entries" in self.features else []
        self.shapes = [(), (), self.pick(_SHAPES)] if "vectors" in self.features else [()]
        self.storage = self.pick([["numpy"], ["field"], ["numpy"], ["numpy", "field", "ndarray"]])
        self.most_work = 150_000 if "threads" in self.features else self.pick([1500, 4000, 10_000])
        self.statements_left = self.pick([6, 10, 16, 24, 32])
        self.favourites = {self.pick(_FAVOURITES) for _ in range(2)}
        self.header, self.funcs, self.parameters, self.arrays = [], [], {}, []
        self.shared, self.labels = [], []
        self.not_on = {"vulkan", "cuda"} if self.floats == "any" and set(FLOATS) & set(self.dtypes) else set()
        self.not_on |= {"cuda"} if "threads" in self.features else set()  # The simulator would take too long.

    def program(self):
        options = self.options = {
            "fast_math": self.floats == "whole",
            "cpu_max_num_threads": self.pick([2, 2, 1, 3, 5]),
        }
        if self.one_in(5):
            options["check_out_of_bound"] = True
        has, scope = self.features.__contains__, self.scope
        result = None if has("checkpoints") else self.pick([None, None, Type(self.pick(self.dtypes))])
        scope.results, scope.exits = [result] * bool(result), ("return",) * self.one_in(3)
        scope.graph_statements = ("loop",) * has("graphs") + ("sections",) * (has("graphs") and not has("checkpoints"))
        for _ in range(self.pick(range(3))):
            self.scalar_parameter()
        if has("checkpoints"):
            scope.repeats = 1 + RESUMES
            self.stages()
            return self.text(options, result)
        if has("serial"):
            with self.nested("if qd.i32(1)") as inside:  # Every loop in it is serial.
                inside.trace = self.declare(I32, "qd.i32(0)")
                for _ in range(2 * has("shared")):  # The CPU keeps only calls that have no references.
                    self.shared_call(is_pure=True)
                self.body(8)
                self.publish(inside.variables)
            self.statements_left += 4
        tally = None  # A GPU keeps a variable that is returned as it is in the result's own cell.
        if has("atomics") and result and result.is_integer and self.one_in(2):
            tally = self.declare(result, f"{result}({self.pick([0, 0, 3])})")
        if self.one_in(3):
            self.body(2)
        self.graph_loop() if has("graphs") and self.one_in(2) else self.parallel_loop()
        self.body()
        self.publish(scope.variables)
        if result:
            self.line(self.returning(tally))
        return self.text(options, result)

    def scalar_parameter(self):
        name, type = self.name("k"), Type(self.pick(self.dtypes))
        value = self.pick(edge_values(type.dtype, self.floats))
        self.parameters[name] = str(type), f"float('{value}')" if type.is_float else str(value)
        self.add_variable(name, type, roles=("read",))

    def text(self, options, result):
        parameters = "".join(f"    {name}: {annotation},\n" for name, (annotation, _) in self.parameters.items())
        flags = "(graph=True, checkpoints=True)" if self.labels else "(graph=True)" * ("graphs" in self.features)
        header = f"@qd.kernel{flags}\ndef main(\n{parameters}){f' -> {result}' if result else ''}:"
        kernel = "\n".join([header, *self.lines])
        start = f"data.resumed(main, {self.pick(self.labels)}, " if self.labels else "main("
        launch = f"def launch():\n    return {start}{', '.join(value for _, value in self.parameters.values())})\n"
        code = "\n\n".join([*self.funcs, kernel, launch])
        helpers = [f"@qd.func\ndef {name}(x):\n    return {body}" for name, body in HELPERS.items() if name in code]
        settings = {"floats": self.floats, "options": options, "not_on": sorted(self.not_on)}
        return "\n\n".join(["\n".join([f"# {settings}", *self.header]), *helpers, code])


@functools.cache
def numbers_below(count):
    return st.sampled_from(range(count))


@st.composite
def programs(draw, without=frozenset()):
    """The source of a program that has none of the features in `without`."""
    return Generator(lambda count: draw(numbers_below(count)), without).program()


def fixed_program(seed, without=frozenset()):
    """Always the same one. What Hypothesis makes of a seed changes with its version and with the modules loaded."""
    return Generator(random.Random(seed).randrange, without).program()
