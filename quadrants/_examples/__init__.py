"""The programs that `python -m quadrants example NAME` runs.

Each example is a module with two functions. `add_arguments(parser)` declares its options, and `run(options)` is called
after `qd.init` and returns the exit status. Modules whose names begin with an underscore are helpers.
"""

import argparse


def positive(text: str) -> int:
    """Parses a command-line argument that must be a positive integer."""
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)
