"""Runs a program in each mode of differentiation, and compares the modes with each other and with differences."""

import contextlib
import itertools
import linecache
import re
import warnings
from unittest import mock

import numpy as np

import quadrants as qd
from quadrants import _session
from quadrants._ad.launches import Refusal
from quadrants_codegen.autodiff import recomputation
from tests.fuzz.compare import PLANNED_FOR, backend_of, settings_of, started
from tests.fuzz.gradients import plain
from tests.fuzz.gradients.differences import derivative

RUNNERS = ("python", "cpu", *PLANNED_FOR, "vulkan", "cuda")
_FILE = "<fuzzed program>"
# Relative errors that are allowed: between two runs of a backend, and against differences.
_ROUNDING, _TRUNCATION = {"f64": 1e-10, "f32": 1e-3}, {"f64": 1e-6, "f32": 1e-3}
_STEP = {"f64": 1e-6, "f32": 1e-5}  # Rounding to f32 can cross a kink that the smaller step would not reach.
_DIRECTIONS = 2  # That are tried, until one meets no kink.


class WrongDerivative(AssertionError):
    def __init__(self, runner, text):
        super().__init__(f"On {runner}, {text}")
        self.runners = [runner]


class _Run:
    """A program's arrays and some of its steps. A *vector* has the cells of all arrays with derivatives in one row."""

    def __init__(self, names, chosen, settings):
        self.steps, self.loss = names["steps"][chosen], names["loss"]
        self.arrays = {name: array for name, array in names.items() if re.fullmatch(r"loss|[acdmnq]\d+", name)}
        self.start, random = {}, np.random.default_rng(0)
        for name, array in self.arrays.items():
            shape = array.to_numpy().shape
            floats = random.uniform(-1, 1, shape) * (name != "loss") * (random.random(shape) > 0.4 * settings["zeros"])
            self.start[name] = random.integers(settings["row"], size=shape) if name[0] in "mn" else np.float32(floats)
        self.active = [name for name in self.arrays if name[0] in "alq"]
        self.owners = np.concatenate([np.full(self.start[name].size, name) for name in self.active])
        self.point = np.concatenate([self.start[name].ravel() for name in self.active]).astype(float)
        self.is_ordered = ~np.char.startswith(self.owners, "q")
        self.weights = np.where(self.owners == "loss", 1, np.float32(random.uniform(-1, 1, len(self.point))))
        self.weights = self.weights * self.is_ordered
        self.directions = np.float32(random.uniform(-1, 1, (_DIRECTIONS, len(self.point)))) * (self.owners != "loss")
        self.directions = self.directions.astype(float)

    def write(self, vector, part=lambda array: array):
        for name in self.active:
            _fill(part(self.arrays[name]), vector[self.owners == name])

    def read(self, part=lambda array: array):
        return np.concatenate([part(self.arrays[name]).to_numpy().ravel() for name in self.active]).astype(float)

    def state(self):
        return {name: array.to_numpy().copy() for name, array in self.arrays.items()}

    def begin(self, point):
        for name, array in self.arrays.items():
            _fill(array, self.start[name])
        self.write(point)

    def play(self):
        for function, *arguments in self.steps:
            function(*arguments)

    def outputs(self, point):
        self.begin(point)
        self.play()
        return self.read() * self.is_ordered


def _fill(array, values):
    old = array.to_numpy()
    array.from_numpy(np.array(values, old.dtype).reshape(old.shape))


class _Expected:
    """What plain Python makes of some steps. `tangent` is None if every direction meets a kink."""

    def __init__(self, program, chosen, drawn, tally):
        settings = settings_of(program)
        run = _Run(plain.define(program), chosen, settings)
        run.start |= drawn
        run.outputs(run.point)
        self.state, self.gradient_tangent = run.state(), None
        for self.direction in run.directions:
            self.tangent = derivative(lambda h: run.outputs(run.point + h * self.direction), _STEP[settings["real"]])
            tally.append("directions discarded" if self.tangent is None else "directions used")
            if self.tangent is not None:
                break


class _Trial(_Run):
    """Some steps on one backend. `cache` keeps what is expected of them for the other backends."""

    def __init__(self, program, names, chosen, runner, cache, tally):
        settings = self.settings = settings_of(program)
        super().__init__(names, chosen, settings)
        self.runner, self.tally, self.seed = runner, tally, _session.current().next_seed()
        self.rounding, self.truncation = _ROUNDING[settings["real"]], _TRUNCATION[settings["real"]]
        self.parameter = qd.field(names["real"], (), needs_dual=True)  # The duals of the arrays are set directly.
        self.outputs(self.point)
        self.plain_state = self.state()
        if chosen.start not in cache:
            drawn = {name: cells for name, cells in self.plain_state.items() if name[0] == "d"}
            cache[chosen.start] = _Expected(program, chosen, drawn, tally)
        self.expected = cache[chosen.start]
        self.is_smooth, self.direction = self.expected.tangent is not None, self.expected.direction
        self.compare_states("a plain run and Python", self.plain_state, self.expected.state, self.rounding)

    def begin(self, point):
        super().begin(point)
        _session.current().seeds = itertools.count(self.seed)
        self.write(self.weights, lambda array: array.grad)

    # ------------------------------------------------------------ judging

    def compare(self, what, got, wanted, tolerance, names=None):
        """Rounding can take either side of a kink, so near one only exact comparisons mean anything."""
        if tolerance and not self.is_smooth:
            return
        got, wanted = np.ravel(got), np.ravel(wanted)
        is_right = (
            np.abs(got - wanted) <= tolerance * (1 + np.abs(wanted).max(initial=0)) if tolerance else got == wanted
        )
        for at in np.flatnonzero(~is_right & ~(np.isnan(got) & np.isnan(wanted)))[:1]:
            where = "" if names is None else f" in {names[at]}"
            raise WrongDerivative(self.runner, f"{what} differ{where}: {got[at]!r} and {wanted[at]!r}.")

    def compare_states(self, what, got, wanted, tolerance):
        for name, cells in wanted.items():
            if name[0] != "q" or not tolerance:
                self.compare(f"the values of {name} after {what}", got[name], cells, tolerance)

    def compare_products(self, what, gradient, tangent, tolerance):
        """The dot-product identity: the weights times the tangent are the gradient times the direction."""
        terms = gradient * self.direction, self.weights * tangent
        size = 1 + np.linalg.norm(terms[1])
        self.compare(what, terms[0].sum() / size, terms[1].sum() / size, tolerance)

    @contextlib.contextmanager
    def mode(self, name):
        """It counts a refusal by its message, which must have a line of the program."""
        try:
            yield
        except (Refusal, qd.QuadrantsAssertionError) as error:
            if not isinstance(error, Refusal) and "This overwrites a value" not in str(error):
                if self.is_smooth or "is NaN" not in str(error):
                    raise
            elif not re.search(rf"{_FILE}:\d+", str(error)):
                raise WrongDerivative(self.runner, f"a refusal has no source line: {error}") from error
            message = re.search(r"(The|This|A loop) .*?(?=\.( |$))", str(error))[0]
            self.tally.append(f"{name} refused: {re.sub(r'`[^`]*`', 'X', message)}")
        else:
            self.tally.append(f"{name} {'checked' if self.is_smooth else 'ran near a kink'}")

    # ------------------------------------------------------------ modes

    def forward_mode(self):
        self.write(self.direction, lambda array: array.dual)
        self.write(0 * self.direction, lambda array: array.grad.dual)
        return qd.ad.FwdMode(self.loss, self.parameter, clear_gradients=False)

    def gradient(self, point, around=contextlib.nullcontext, **options):
        self.begin(point)
        with around(), qd.ad.Tape(self.loss, clear_gradients=False, **options):
            self.play()
            state = self.state()
        self.compare_states("the backward pass and before it", self.state(), state, 0)
        return self.read(lambda array: array.grad)

    def check_forward_mode(self):
        self.begin(self.point)
        with self.forward_mode():
            self.play()
        self.compare_states("forward mode and a plain run", self.state(), self.plain_state, self.rounding)
        tangent = self.read(lambda array: array.dual) * self.is_ordered
        self.compare("forward mode and differences", tangent, self.expected.tangent, self.truncation, self.owners)
        return tangent

    def check_gradient(self, mode, gradient, tangent):
        if self.is_smooth:
            self.compare_products(f"{mode} and differences", gradient, self.expected.tangent, self.truncation)
        if tangent is not None:
            self.compare_products(f"{mode} and forward mode", gradient, tangent, self.rounding)

    def check_tape(self, tangent, **options):
        gradient = self.gradient(self.point, **options)
        # Elsewhere the order of atomic sums and the fusing of products vary from launch to launch.
        is_exact = (
            self.runner == "python" and self.settings["keeps_order"] and not self.settings["options"]["fast_math"]
        )
        self.compare_states("a tape and a plain run", self.state(), self.plain_state, 0 if is_exact else self.rounding)
        self.check_gradient(f"Tape({options})", gradient, tangent)
        return gradient

    def check_hessian(self, gradient):
        expected = self.expected
        if expected.gradient_tangent is None:
            expected.gradient_tangent = derivative(lambda h: self.gradient(self.point + h * self.direction), 1e-6)
            self.tally.append("directions discarded" if expected.gradient_tangent is None else "directions used")
        options = {"checkpoint_every": 2} if self.settings["checkpoint_every"] == 2 else {}
        inner = self.gradient(self.point, self.forward_mode, **options)
        self.compare("the gradients with and without forward mode", inner, gradient, self.rounding, self.owners)
        if expected.gradient_tangent is not None:
            product = self.read(lambda array: array.grad.dual)
            self.compare("a Hessian and differences", product, expected.gradient_tangent, self.truncation, self.owners)

    def check_launches(self):
        tangent = gradient = None
        with self.mode("FwdMode"):
            tangent = self.check_forward_mode()
        with self.mode("Tape"):
            gradient = self.check_tape(tangent)
        if gradient is not None:
            with self.mode("Tape with checkpoints"):
                self.check_tape(tangent, checkpoint_every=self.settings["checkpoint_every"])
        if gradient is not None and self.is_smooth and self.settings["hessian"]:
            with self.mode("FwdMode around Tape"):
                self.check_hessian(gradient)

    def check_bare_grad(self):
        ((kernel, *arguments),) = self.steps
        with self.mode("kernel.grad"):
            try:
                kernel.grad(*arguments)
                gradient = self.read(lambda array: array.grad)
            finally:
                self.compare_states("kernel.grad and before it", self.state(), self.plain_state, 0)
            self.check_gradient("kernel.grad", gradient, None)


def check(program, runners):
    """Returns what is worth counting: the runners on which it ran, the modes, the refusals and the discards."""
    settings, tally, cache = settings_of(program), [], {}
    linecache.cache[_FILE] = (0, None, program.splitlines(keepends=True), _FILE)
    options = settings["options"] | {"default_fp": getattr(qd, settings["real"])}
    for runner in runners:
        if backend_of(runner) in settings["not_on"]:
            continue
        with started(runner, **options), contextlib.ExitStack() as stack, np.errstate(all="ignore"):
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            if settings["room"] is not None:
                stack.enter_context(
                    mock.patch.multiple(recomputation, _ROOM=settings["room"], _SERIAL_ROOM=settings["room"])
                )
            exec(compile(program, _FILE, "exec"), names := {"qd": qd})
            _Trial(program, names, slice(None), runner, cache, tally).check_launches()
            one = slice(settings["bare"], settings["bare"] + 1)
            _Trial(program, names, one, runner, cache, tally).check_bare_grad()
        tally.append(runner)
    return tally
