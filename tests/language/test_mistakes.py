"""Each mistake gets its exception class, the user's line, and a message with the cause or the way out."""

import re
import textwrap
import traceback

import numpy as np
import pytest

import quadrants as qd
from quadrants import QuadrantsCompilationError as Compilation
from quadrants import QuadrantsIndexError as Index
from quadrants import QuadrantsNameError as Name
from quadrants import QuadrantsSyntaxError as Syntax
from quadrants import QuadrantsTypeError as Type
from quadrants import QuadrantsUnsupportedError as Unsupported

pytestmark = pytest.mark.backends("python")

PREAMBLE = """
import math, random
import numpy as np
grid, cell, stray = qd.field(qd.f32, (4, 4)), qd.field(qd.i32, ()), qd.ndarray(qd.f32, 4)
table, kept, SIZE, ORIGIN = np.arange(4), [], 4, qd.Vector([1, 2])

class Typo:
    def __getattr__(self, name):
        return self.valeus[name]

@qd.func
def twice(v):
    return 2 * v

@qd.func
def sometimes(v):
    if v > 0:
        return v

@qd.func
def factorial(v):
    if v < 2:
        return 1
    return v * factorial(v - 1)

@qd.kernel
def other():
    pass

def plain(v):
    return v if v > 0 else 0

@qd.kernel
def run(x: qd.types.ndarray(), n: int):
"""

# The line at fault is the last, unless another ends with `#!`.
ERRORS = [
    ("x[0] = np.sqrt(x[0])", Type, "NumPy cannot run inside a kernel"),
    ("x[0] = np.sum(x)", Type, "NumPy cannot run inside a kernel"),
    ("x[0] = np.array([n, 2])[0]", Type, "NumPy cannot run inside a kernel"),
    ("x[0] = table[n]", Type, "Pass it to a parameter"),
    ("x[0] = x.sum()", Compilation, "has `shape`, `dtype` and indexing"),
    ("x[0] = math.gamma(x[0])", Type, "qd's own functions"),
    ("x[n / 2] = 0", Type, "Use // to divide"),
    ("x[1:3] = 0", Type, "cannot be sliced"),
    ("y = x * 2", Type, "Index it first"),
    ("y = cell + 1", Type, "Index it first"),
    ("x += 1", Syntax, "whole array"),
    ("grid[0] = 1", Index, "has 2 dimensions, but got 1"),
    ("grid[0][1] = 1", Index, "has 2 dimensions, but got 1"),
    ("cell[0] = 1", Index, r"cell\[None\]"),
    ("stray[0] = 1", Compilation, "Pass it as an argument"),
    ("if n > 0:\n    y = 1\nelse:\n    y = 2\nx[0] = y", Name, "Give it a value before that block"),
    ("for i in x:\n    pass\nx[0] = i", Name, "ended with it"),
    ("x[0] = undefined", Name, '"undefined" is not defined'),
    ("n = 3", Syntax, "Copy it to a new variable"),
    ("SIZE += 1", Syntax, "Keep what changes in a field"),
    ("global SIZE", Syntax, "field of shape"),
    ("i = 0\nfor i in x:  #!\n    pass", Syntax, "another name"),
    ("for i in x:\n    break", Syntax, "serialize=True"),
    ("for i in x:\n    return", Syntax, "serialize=True"),
    ("for i in grid:  #!\n    pass", Syntax, "qd.grouped"),
    ("for v in [1, 2]:  #!\n    pass", Type, "qd.static"),
    ("for i, v in enumerate(x):  #!\n    pass", Type, "Loop over it with `for`"),
    ("for i in qd.static(range(n)):  #!\n    pass", Type, "only known when the kernel runs"),
    ("for i in qd.ndrange(2.5):  #!\n    pass", Type, "must be integers"),
    ("while n:  #!\n    pass\nelse:\n    pass", Syntax, "Set a flag"),
    ("if x[0]:  #!\n    pass", Type, "Compare it"),
    ("if qd.Vector([n, n]) > 0:  #!\n    pass", Type, r"any\(\) or all\(\)"),
    ("if n in (1, 2):  #!\n    pass", Syntax, "qd.static"),
    ("if qd.static(n):  #!\n    pass", Compilation, "compile-time constant"),
    ("w = [1, 2]\nx[0] = w[n:][0]", Type, "a constant is needed here"),
    ("w = []\nfor i in x:\n    w.append(i)", Syntax, "fixed while compiling"),
    ("for i in x:\n    kept.append(x[i])\nx[0] = kept[0]", Syntax, "out of its branch"),
    ("y = 0.0\ny = qd.Vector([1, 2])", Type, "cannot be given a vector of 2"),
    ("y = qd.Vector([1, 2]) + qd.Vector([1, 2, 3])", Type, "Shapes do not match"),
    ("y = qd.Vector([1, 2])[2]", Index, "out of bounds"),
    ("y = qd.Vector(1, 2)", Type, "made from a list"),
    ("y = 2**40", Type, r"qd\.i64"),
    ("y = qd.u8(300)", Type, "qd.cast"),
    ("y = 1 // 0", Compilation, "ZeroDivisionError"),
    ("y = x[0] << 1", Type, "needs integers"),
    ("y = 'text'", Type, "cannot hold text"),
    ("y = None\ny = 1", Syntax, "Python object"),
    ("y: int", Syntax, "first value"),
    ("y = 1\ny: float = 2", Syntax, "another type"),
    ("a, b = n", Syntax, "2 targets"),
    ("qd.atomic_or(x[0], 1)", Type, "qd.bit_cast"),
    ("qd.atomic_add(1, 1)", Syntax, "a variable or an array's element"),
    ("a, b = qd.Matrix([[n, n], [n, n]])", Syntax, "Take its rows"),
    ("y = 1 if qd.Vector([n, n]) else 2", Syntax, "qd.select"),
    ("y = qd.floor(n)", Type, "already whole"),
    ("y = qd.static(1)\ny = qd.static(2)", Syntax, "already exists"),
    ("print(f'{n:.2f}')", Type, "not a format for a value of type i32"),
    ("print('{}'.format(n, n))", Syntax, "is given 2 values"),
    ("with open('missing') as file:  #!\n    pass", Syntax, "'with' requires a call"),
    (
        "seen = False\nfor i in x:\n    if not qd.atomic_or(seen, True):  #!\n        pass",
        Type,
        "store flags as qd.i32",
    ),
    ("ORIGIN.fill(n)", Syntax, "Copy it to a variable"),
    ("y = Typo().x", Unsupported, "recurses without end"),
    ("y = {1: 10}.get(n, 0)", Type, "keys of dicts and sets must be constants"),
    ("d = {1: n}\nd.update({1: 2})", Syntax, "has no `update`"),
    ("w = []\nfor k in qd.static(range(2)):\n    if n == k: continue\n    w.append(k)", Syntax, "fixed while"),
    ("y = max(x)", Type, "qd.atomic_max"),
    ("print(n, file=1)", Syntax, "takes no `file`"),
    ("y = twice()", Syntax, "missing a required argument"),
    ("other()", Syntax, "Make that a @qd.func"),
    ("y = plain(n)", Type, "`plain` is plain Python.* Put @qd.func above its `def`"),
    ("y = next(filter(bool, [n]))", Type, "Put the test in a @qd.func"),
    ("y = qd.field(qd.f32, 4)", Syntax, "cannot allocate"),
    ("y = lambda: 1", Syntax, "@qd.func"),
    ("raise ValueError", Syntax, "assert"),
    ("return n", Syntax, "needs an annotation"),
    ("qd.static_assert(SIZE > 4, 'too small')", Compilation, "too small"),
    ("for i in qd.static(range(10**7)):  #!\n    pass", Unsupported, "limit of 100,000"),
    ("y = [[0 for i in range(1000)] for j in range(1000)]", Unsupported, "limit of 100,000"),
    ("x.shape[0] = 3", Syntax, "a shape cannot change"),
    ("twice(qd.Vector([n, n]))[0] = 1", Syntax, "a result that is in no variable"),
    ("for k in qd.static(range(2)):\n    k += 1", Syntax, "it is a constant, from qd.static"),
    ("cell += 1", Syntax, r"Index it first, as in cell\[None\]"),
    ("x[0] = cell", Type, r"a field. Index it first, with \[None\]"),
    ("qd.atomic_add(grid, 1)", Syntax, "Index it first"),
    ("x[0] = qd.random", Type, "add parentheses"),
    ("x[0] = twice(n).x", Compilation, "is one number, and has no `x`"),
    ("x[0] = n.astype(float)", Compilation, "use qd.cast"),
    ("x[0] = grid.sum()", Compilation, "a field as a whole, which has no `sum`"),
    ("x[0] = grid(0, 0)", Type, r"'field' object is not callable. Index it"),
    ("x[0] = qd.Vector([n, n]).nrom()", Compilation, "Did you mean `norm`"),
    ("x[0] = qd.sqr(2)", Compilation, "Did you mean `sqrt`"),
    ("x[0] = sqrt(2)", Name, "Did you mean `qd.sqrt`"),
    ("x[0] = SIZ", Name, "Did you mean `SIZE`"),
    ("for p in x:\n    y = p.x", Type, r"gives indices, and not elements.* x\[p\]"),
    ("for i in n:  #!\n    pass", Type, r"wrap it in range"),
    ("for i in range(x.shape):  #!\n    pass", Type, r"range\(x.shape\[0\]\)"),
    ("for i, j in x:  #!\n    pass", Syntax, "has 1 index, but names 2. .*qd.ndrange"),
    ("y = x[0] > 0 & x[1] > 0", Type, "`&` needs integers.* put each in parentheses"),
    ("y = x[0] ^ 2", Type, r"For a power, use `\*\*`"),
    ("print('n = ' + n)", Type, "f-string"),
    ("y = np.zeros(n)", Type, "take only constants"),
    ("del n", Syntax, "no `del`"),
    ("y = (n > 1)[0]", Type, "type bool"),
    ("y = {True: 1}[n > 1]", Type, "This bool"),
    ("y = qd.floor(n > 1)", Type, "this bool"),
    ("y = qd.static(n > 1)", Syntax, "a runtime bool"),
    ("print(f'{n > 1:.2f}')", Type, "type bool"),
    ("seen = False\nfor i in x:\n    seen += x[i] > 0", Type, "holds bool"),
    ("y = qd.Matrix.zero(int, 2048, 2048)", Unsupported, "limit of 16,384 entries"),
]

WARNINGS = [
    ("s = 0\nfor i in x:\n    s += x[i]", UserWarning, r"Start it as a float \(0.0\)"),
    ("s = 0.0\nfor i in x:\n    s = s + x[i]", UserWarning, r"Use \+="),
    ("for i in x:\n    cell[None] = max(cell[None], i)", UserWarning, "qd.atomic_max"),
    ("for i in x:\n    if i > cell[None]:\n        cell[None] = i", UserWarning, "qd.atomic_max"),
    ("s = 0\nfor i in x:\n    s += qd.i64(i)", UserWarning, r"Start it as qd\.i64"),
    ("if n:\n    SIZE = 1\nx[0] = SIZE", UserWarning, "This is the global `SIZE`"),
    ("if n < 0:\n    x[0] = x[-1]", UserWarning, "do not count from the end"),
    ("for i in range(n / 2):  #!\n    pass", UserWarning, "Use //"),
    ("for i in x:\n    x[i] = random.random()", UserWarning, "qd.random"),
    ("for i in x:\n    x[i] = np.random.rand()", UserWarning, "qd.random"),
    ("cell = 1", UserWarning, r"leaves the field `cell` as it is.* cell\[None\]"),
    ("x[0] = (n > 0) + (n > 1)", UserWarning, r"True \+ True is False"),
    ("count = n > 0\ncount += 1", UserWarning, r"True \+ True is False"),
    ("y = [0] * n", UserWarning, "does not repeat it"),
    ("for i in qd.static(range(40)):  #!\n    pass", SyntaxWarning, "unrolling_limit"),
]


def load(define, body):
    """The kernel, and the number of the line at fault."""
    module = define(source := PREAMBLE + textwrap.indent(body, "    "))
    lines = source.splitlines()
    line = next((number for number, text in enumerate(lines) if text.endswith("#!")), len(lines) - 1)
    return module, line + 2


@pytest.mark.parametrize(("body", "error", "message"), ERRORS, ids=[case[0] for case in ERRORS])
def test_error(backend, define, body, error, message):
    module, line = load(define, body)
    with pytest.raises(error, match=message) as raised:
        module.run(np.zeros(4, np.float32), 2)
    assert f"{module.__file__}:{line}, in `run`" in str(raised.value)
    assert len(str(raised.value)) < 700
    assert not re.search(r"\bu1\b|Scalar", cause := str(raised.value).partition("^\n")[2])
    assert ("its parameters" in cause) == (body == "n = 3")
    assert len(traceback.extract_tb(raised.tb)) <= 2
    module.other()


@pytest.mark.parametrize(("body", "category", "message"), WARNINGS, ids=[case[0] for case in WARNINGS])
def test_warning(backend, define, body, category, message):
    module, line = load(define, body)
    with pytest.warns(category, match=message) as caught:
        module.run(np.zeros(4, np.float32), 2)
    places = {warning.category: [] for warning in caught}
    for warning in caught:
        places[warning.category].append((warning.filename, warning.lineno))
    # The interpreter then meets the race that the frontend has foreseen.
    expected = [category, *[RuntimeWarning] * (message == "qd.atomic_max")]
    assert places == {each: [(module.__file__, line)] for each in expected}


def test_the_span_is_underlined(backend, define):
    module, _ = load(define, "größe = twice(x[0.5]) + 1")
    with pytest.raises(Type) as raised:
        module.run(np.zeros(4, np.float32), 2)
    assert str(raised.value).splitlines()[1:3] == ["    größe = twice(x[0.5]) + 1", "                  ^^^^^^"]


@pytest.mark.parametrize("line", ["if v > 1:", "while v > 1:", "for k in range(v):", "if max(v, 1):"])
def test_a_helper_that_lacks_its_decorator_is_shown_at_the_line_that_needs_it(backend, define, line):
    helpers = f"def inner(v):\n    {line}\n        v = 0\n    return v\ndef outer(v):\n    return inner(v)\n"
    module = define(helpers + "@qd.kernel\ndef run(n: int):\n    y = outer(n)")
    with pytest.raises(Type) as raised:
        module.run(2)
    place, source, underline, cause, *callers = str(raised.value).splitlines()
    assert (place, source) == (f"{module.__file__}:3, in `inner`", f"    {line}") and set(underline) == {" ", "^"}
    assert cause.endswith(
        "`inner` is plain Python, which runs while the kernel compiles. Put @qd.func above its `def`."
    )
    assert callers == [f"  called from {module.__file__}:{n}, in `{name}`" for n, name in ((7, "outer"), (10, "run"))]


def test_a_template_that_was_given_a_value_is_not_blamed_on_the_kernels_parameters(backend, define):
    module = define("@qd.func\ndef grow(t: qd.template()):\n    t += 1\n@qd.kernel\ndef run(n: int):\n    grow(n + 1)")
    with pytest.raises(Syntax, match="`t` stands for a value, and not for a variable"):
        module.run(2)


def test_a_variable_may_have_the_name_of_a_field_if_it_is_used(backend, define, recwarn):
    module, _ = load(define, "cell = n\nx[0] = cell")
    module.run(x := np.zeros(4, np.float32), 2)
    assert x[0] == 2 and not recwarn


def test_a_misspelt_option():
    with pytest.raises(KeyError, match="Did you mean `check_finite`"):
        qd.init(check_finit=True)


@pytest.mark.parametrize(
    ("name", "message"), [("sometimes", "on some paths only"), ("factorial", "recursion must end")]
)
def test_an_error_in_a_func_names_its_callers(backend, define, name, message):
    module, line = load(define, f"x[0] = {name}(n)")
    with pytest.raises(Compilation, match=f"(?s)in `{name}`.*{message}.*called from .*:{line}, in `run`") as raised:
        module.run(np.zeros(4, np.float32), 2)
    assert len(str(raised.value)) < 1000


def test_kernel_things_called_from_python(backend, define):
    module, _ = load(define, "pass")
    with pytest.raises(Syntax, match=re.escape("@qd.pyfunc")):
        module.twice(1)
    with pytest.raises(Syntax, match=r"qd\.random can only be used inside"):
        qd.random()


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("(n)", "`n` .* needs an annotation"),
        ("(*n: int)", "variadic"),
        ("(*, n: int)", "keyword-only"),
        ("(n: str)", "is annotated with <class 'str'>"),
        ("(a: qd.ndarray)", r"needs qd\.types\.ndarray\(\), which"),
        ("(a: qd.field)", r"the function `field`, but needs qd\.template\(\)"),
        ("() -> str", "can return"),
    ],
)
def test_bad_signatures_are_refused_at_the_definition(backend, define, header, message):
    with pytest.raises(Syntax, match=message):
        define(f"@qd.kernel\ndef run{header}:\n    pass")


def test_a_missing_return(backend, define):
    module = define("@qd.kernel\ndef run(n: int) -> int:\n    if n:\n        return 1")
    with pytest.raises(Syntax, match="each path"):
        module.run(1)


@pytest.mark.backends("cpu")
def test_lost_updates_in_a_plain_helper_mention_the_decorator(backend):
    def add(total):
        total[0] += 1

    @qd.kernel
    def run(total: qd.types.NDArray):
        for _ in range(4):
            add(total)

    with pytest.warns(UserWarning, match=r"updates will be lost.*lacks @qd\.func, \+= is not atomic"):
        run(np.zeros(1, np.int32))


@pytest.mark.backends("python", "cpu", "vulkan", "cuda")
def test_programs_at_the_limits_compile(backend, define):
    def program(calls, ifs):
        funcs = "".join(f"@qd.func\ndef f{k + 1}(v):\n    return abs(f{k}(v) + 1) * 1\n" for k in range(calls - 1))
        nest = "".join(f"{' ' * (k + 1)}if v > {k}:\n" for k in range(ifs // 2))
        inner = f"@qd.func\ndef f0(v):\n{nest}{' ' * ifs}v = 1000\n return v\n"
        return define(
            f"{inner}{funcs}@qd.kernel\ndef run(v: int) -> int:\n{nest}{' ' * ifs}return f{calls - 1}(v)\n return 0"
        )

    assert program(200, 128).run(100) == 1199
    for calls, ifs in ((201, 2), (2, 130)):
        with pytest.raises(Unsupported, match="deeper than the limit"):
            program(calls, ifs).run(100)


@pytest.mark.parametrize("start", ["n", "1"])  # Operations on constants fold, and count all the same.
def test_the_limit_on_operations_stops_a_single_statement(backend, define, monkeypatch, start):
    monkeypatch.setattr("quadrants._lang.trace.MAX_OPERATIONS", 20_000)  # Reaching the real limit takes seconds.
    module = define(f"@qd.kernel\ndef run(n: int):\n    y = 0\n    y = square({start})")
    module.square = lambda n: ((m := qd.Matrix.one(int, 32, 32) * n) @ m).sum()
    with pytest.raises(Unsupported, match=r"(?s)defined0\.py:5, in `run`.*limit of 20,000 operations"):
        module.run(2)
