"""Warnings about what a kernel takes from outside: constants that have changed, purity, and deprecated names."""

import gc
import runpy
import warnings
import weakref

import numpy as np
import pytest

import quadrants as qd

pytestmark = [pytest.mark.options(debug=True), pytest.mark.backends("python")]


def warnings_of(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args)
    return caught


def texts_of(function, *args):
    return [str(warning.message) for warning in warnings_of(function, *args)]


@qd.data_oriented
class Simulation:
    def __init__(self):
        self.dt, self.frame = 0.5, 0
        self.old, self.new = qd.field(float, ()), qd.field(float, ())

    @qd.kernel
    def step(self):
        self.new[None] = self.old[None] + self.dt


@pytest.mark.backends("python", "cpu", "vulkan", "cuda")
def test_a_member_that_has_changed_warns_once_at_its_line(backend):
    simulation = Simulation()
    for simulation.frame in range(6):  # The later launches are native.
        assert not warnings_of(simulation.step)
    simulation.dt = 0.25
    (warning,) = warnings_of(simulation.step)
    assert str(warning.message).startswith("`self.dt` has changed from 0.5 to 0.25 since the kernel `step`")
    assert (warning.filename, warning.lineno) == (__file__, Simulation.step.__wrapped__.__code__.co_firstlineno + 2)
    assert simulation.new[None] == 0.5 and not warnings_of(simulation.step)
    simulation.old, simulation.new = simulation.new, simulation.old
    assert [text.partition(" since")[0] for text in texts_of(simulation.step)] == [
        "`self.old` has become another field",
        "`self.new` has become another field",
    ]


def test_the_record_keeps_no_template_alive(backend):
    simulation = Simulation()
    simulation.step()
    reference = weakref.ref(simulation)
    del simulation
    gc.collect()
    assert reference() is None


PROGRAM = """
import enum, math, types
import numpy as np
N, settings, weights, table = 3, {"gain": 2, "frame": 0}, [1, 2], np.arange(4)
gravity, a, b = qd.Vector([0, -9]), qd.field(int, ()), qd.field(int, ())
offset, scale, unused = 1, 1, 0

class Mode(enum.IntEnum):
    ON = 1

class Body:
    density = 7
    def __init__(self):
        self.mass, self.side, self.age = 2, 1, 0
    @property
    def volume(self):
        return self.side**3

body, bodies = Body(), [Body()]

def plain(v):
    return v * scale

@qd.func
def helper(v):
    return v + offset

@qd.kernel
def run() -> int:
    total = N + qd.static(settings["gain"]) + table[1] + gravity[1] + a[None] + Mode.ON + math.floor(math.pi)
    for weight in qd.static(weights):
        total += weight
    for each in qd.static(bodies):
        total += each.mass
    return total + helper(plain(body.mass + body.volume + Body.density))
"""


@pytest.mark.parametrize(
    ("change", "names"),
    [
        ("N = 4", "N"),
        ("N = 3.0", "N"),
        ("offset = 2", "offset"),
        ("scale = 2", "scale"),
        ("settings['gain'] = 3", "settings['gain']"),
        ("weights.append(3)", "weights"),
        ("table[1] = 9", "table[1]"),
        ("gravity[1] = 0", "gravity"),
        ("a, b = b, a", "a"),
        ("body.mass = 3; body.side = 2; Body.density = 1", "body.mass body.side Body.density"),
        ("bodies[0].mass = 3", "bodies[0].mass"),
        ("def plain(v):\n    return v", "plain"),
        ("unused = settings['frame'] = body.age = table[2] = a[None] = 5; b = None", ""),
        ("body = Body(); weights = [1, 2]; gravity = qd.Vector([0, -9]); del N", ""),
    ],
)
def test_only_what_the_kernel_used_counts(backend, define, change, names):
    module = define(PROGRAM)
    assert not warnings_of(module.run)
    exec(change, vars(module))
    assert [text.split("`")[1] for text in texts_of(module.run)] == names.split()


def test_a_cell_that_is_run_again(backend, define):
    module = define(PROGRAM)
    module.run()
    module.helper = define("@qd.func\ndef helper(v):\n    return v + offset").helper
    module.Mode = define(PROGRAM).Mode
    assert not warnings_of(module.run)
    module.helper = define("@qd.func\ndef helper(v):\n    return v - offset").helper
    (text,) = texts_of(module.run)
    assert text.startswith("`helper` has been redefined") and text.endswith("Define the kernel again.")


@pytest.mark.parametrize("definition", ["@qd.dataclass\nclass Pair:\n    a: qd.{}", "Pair = qd.types.vector(2, qd.{})"])
def test_a_type_that_is_defined_again(backend, define, definition):
    module = define(definition.format("i32") + "\n@qd.kernel\ndef run():\n    pair = Pair(1)")
    module.run()
    module.Pair = define(definition.format("f32")).Pair
    (text,) = texts_of(module.run)
    assert text.startswith("`Pair` has been redefined") and text.endswith("the old type. Define the kernel again.")


def test_a_variable_of_an_enclosing_function(backend):
    size = 1

    @qd.kernel
    def run() -> int:
        return size

    run()
    size = 2
    assert texts_of(run)[0].startswith("`size` has changed from 1 to 2")


def test_what_each_launch_reads_gets_no_warning(backend):
    @qd.data_oriented(template_primitives=False)
    class Live:
        def __init__(self):
            self.dt, self.sizes, self.x = 0.5, [1], qd.ndarray(float, 2)
            self.builder = qd.linalg.SparseMatrixBuilder(1, 1, 1)

        @qd.kernel
        def step(self) -> float:
            self.builder[0, 0] += 1
            return self.dt + self.sizes[0] + self.x.shape[0]

    live = Live()
    live.step()
    live.builder = qd.linalg.SparseMatrixBuilder(1, 1, 1)
    live.dt, live.sizes, live.x = 1.5, [2], qd.ndarray(float, 3)
    assert not warnings_of(live.step) and live.step() == 6.5


@pytest.mark.options(debug=False)
def test_without_debug_nothing_is_compared(backend):
    (simulation := Simulation()).step()
    simulation.dt = 0.25
    assert not warnings_of(simulation.step)


@pytest.mark.options(debug=False)
@pytest.mark.parametrize("decorator", ["@qd.kernel(fastcache=True)", "@qd.kernel(pure=True)", "@qd.pure\n@qd.kernel"])
def test_a_pure_kernel_that_reads_globals_gets_one_warning(backend, define, decorator):
    source = PROGRAM + f"\n{decorator}\ndef pure(x: qd.types.ndarray()):\n    x[0] = helper(N + a[None] + Body.density)"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module = define(source)
    assert [warning.category for warning in caught] == [DeprecationWarning] * ("pure" in decorator)
    assert all(warning.filename == module.__file__ for warning in caught)
    (text,) = texts_of(module.pure, x := np.zeros(1, np.int32))
    assert "reads `N`, `a`, `Body.density`, `offset` from outside" in text and x[0] == 11
    assert not warnings_of(module.pure, np.zeros(1, np.int64))


@pytest.mark.options(debug=False)
def test_a_pure_kernel_may_read_enums_libraries_and_its_arguments(backend, define):
    module = define(
        PROGRAM + "\n@qd.kernel(fastcache=True)\ndef pure(given: qd.template()) -> float:\n"
        "    return Mode.ON + math.pi + np.e + qd.math.pi + given.mass + qd.math.smoothstep(0, 1, 0.5)"
    )
    assert not warnings_of(module.pure, module.body)


def test_a_script_sees_deprecations_under_pythons_default_filters(backend, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import quadrants as qd\n@qd.experimental.real_func\ndef f():\n    qd.simt.grid.memfence()\n"
        "@qd.kernel(pure=True)\ndef run():\n    f()\nrun()\n"
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.filterwarnings("default", category=DeprecationWarning, module="__main__")
        runpy.run_path(str(script), run_name="__main__")
    assert [(warning.filename, warning.lineno) for warning in caught] == [(str(script), line) for line in (2, 5, 4)]
