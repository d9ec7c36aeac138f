"""The examples check their own results, so these tests run them small, and see that the checks can fail."""

import itertools
import sys

import numpy as np
import pytest
from matplotlib.image import imread

import quadrants as qd
from quadrants._cli import main
from quadrants._examples import _snow, _walker, binning, fractal, splash
from quadrants._examples._display import progress

SMALL = {
    "binning": ["--particles", "60", "--steps", "2"],
    "fractal": ["--width", "12", "--limit", "100"],
    "mpm": ["--particles", "12", "--cells", "12", "--steps", "2"],
    "splash": ["--particles", "12", "--blocks", "3", "--steps", "2"],
    "walker": ["--steps", "25", "--rounds", "2"],
}


@pytest.fixture
def example(backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name, *more: main(["example", name, "--arch", backend, *SMALL[name], *more])


@pytest.fixture
def no_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)


@pytest.mark.parametrize("name", SMALL)
def test_runs_without_matplotlib(example, name, no_matplotlib, tmp_path, capsys):
    assert example(name) == 0
    output = capsys.readouterr()
    assert "install matplotlib" in output.out and "#" * 30 in output.err
    assert not list(tmp_path.iterdir())


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("name", SMALL)
def test_draws_a_picture(example, name):
    assert example(name) == 0
    assert imread(f"{name}.png")[..., :3].std() > 0.1


@pytest.mark.backends("cpu")
@pytest.mark.parametrize(
    ("name", "module", "attribute", "fault"),
    [
        ("binning", binning, "count_neighbours", lambda *_: None),
        ("fractal", fractal, "cmul", lambda a, b: a * b),
        ("mpm", _snow, "MU", np.nan),
        ("splash", splash.Water, "step", splash.Water.transfer),
        ("walker", _walker.Walker, "step", qd.ad.no_grad(_walker.Walker.step)),
    ],
)
def test_notices_a_wrong_result(example, name, module, attribute, fault, monkeypatch, tmp_path):
    monkeypatch.setattr(module, attribute, fault)
    assert example(name) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.backends("python")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--picture", "a.txt"], ".png"), (["--picture", "no/a.png"], "does not exist"), (["--cells", "5"], "at least")],
)
def test_refuses_bad_arguments_before_it_starts(example, arguments, message, capsys):
    with pytest.raises(SystemExit):
        example("mpm", *arguments)
    assert message in capsys.readouterr().err


@pytest.mark.backends("cpu")
def test_the_walker_learns(backend):
    walker = _walker.Walker(steps=500)
    distances = list(walker.train(range(20)))
    assert walker.run() > abs(distances[0]) + 0.1


def test_the_bar_grows_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert list(progress(3, "steps")) == [0, 1, 2]
    assert [state.count("#") for state in capsys.readouterr().err.split("\r")] == [0, 10, 20, 30]


def step_in_numpy(x, v, affine, elastic, plastic, cells, dt):
    """One step of the snow, far from the walls."""
    identity = np.eye(x.shape[1])
    U, trial, Vt = np.linalg.svd((identity + dt * affine) @ elastic)
    stretches = np.clip(trial, _snow.LEAST_STRETCH, _snow.MOST_STRETCH)
    plastic = plastic * (trial / stretches).prod(1)
    volume = stretches.prod(1, keepdims=True)
    principal = 2 * _snow.MU * (stretches - 1) * stretches + _snow.LAMBDA * volume * (volume - 1)
    stress = U * (principal.T * np.minimum(np.exp(_snow.HARDENING * (1 - plastic)), 4)).T[:, None] @ U.mT
    nodes = np.array(list(itertools.product(range(cells), repeat=len(identity)))) / cells
    arms = nodes - x[:, None]
    gap = abs(arms) * cells
    weights = np.where(gap < 0.5, 0.75 - gap**2, 0.5 * np.maximum(1.5 - gap, 0) ** 2).prod(2, keepdims=True)
    momenta = (weights * (v[:, None] + arms @ (affine - 4 * dt * cells**2 * stress).mT)).sum(0)
    shares = weights * (momenta / np.maximum(weights.sum(0), 1e-30) - dt * _snow.GRAVITY * identity[1])
    v = shares.sum(1)
    return x + dt * v, v, 4 * cells**2 * shares.mT @ arms, U * stretches[:, None] @ Vt, plastic


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("dimensions", [2, 3])
def test_snow_matches_numpy(backend, dimensions):
    snow = _snow.Snow(60, 16, dimensions)
    fields = snow.x, snow.v, snow.affine, snow.elastic, snow.plastic
    state = [field.to_numpy().astype(float) for field in fields]
    for _ in range(10):
        snow.step()
        state = step_in_numpy(*state, snow.cells, snow.dt)
    assert abs(state[-1] - 1).max() > 0.01  # The balls have met, and the snow has yielded.
    for field, expected in zip(fields, state):
        np.testing.assert_allclose(field.to_numpy(), expected, atol=1e-4 * abs(expected).max())
