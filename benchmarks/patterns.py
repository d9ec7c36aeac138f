"""Times the programs of `suite/patterns.py` on several implementations of the language, and compares their states.

    python benchmarks/patterns.py ours=.venv/bin/python upstream=UPSTREAM/bin/python

It works as `programs.py` does.
"""

import functools

from contenders import report, take_turns
from programs import TOLERANCE, simulate

if __name__ == "__main__":
    work = functools.partial(simulate, suite="patterns")
    report(take_turns(__doc__, work), {"first": "First frame", "frame": "Median frame"}, TOLERANCE)
