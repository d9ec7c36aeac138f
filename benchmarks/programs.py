"""Times the programs of `suite/programs.py` on several implementations of the language, and compares their states.

    python benchmarks/programs.py ours=.venv/bin/python upstream=UPSTREAM/bin/python

Each contender is NAME=PYTHON. They take turns, each in its own process, and the best round counts. A frame includes
the program's Python. The first frame also compiles, and the states are compared after it.
"""

import importlib
import timeit

import numpy as np
from contenders import report, take_turns

TOLERANCE = 1e-3  # Of the largest entry of a state.


def simulate(names, suite="programs"):
    import quadrants as qd

    programs = importlib.import_module(f"suite.{suite}")
    for make in (make for make in programs.PROGRAMS if not names or make.__name__ in names):
        qd.init(arch=qd.cpu, offline_cache=False)
        advance, state = make(np.random.default_rng(0))
        timer = timeit.Timer(lambda advance=advance: (advance(), qd.sync()))
        first, values = timer.timeit(1), state.to_numpy()
        np.savez(make.__name__, first=first, frame=np.median(timer.repeat(30, 1)), values=values)


if __name__ == "__main__":
    report(take_turns(__doc__, simulate), {"first": "First frame", "frame": "Median frame"}, TOLERANCE)
