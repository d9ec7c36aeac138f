"""The command line, `python -m quadrants`.

Each command is a module here with the functions `add_arguments(parser)` and `run(options)`. The module's docstring is
the command's help.
"""

import argparse
import importlib
from collections.abc import Sequence

_COMMANDS = ("info", "support", "example", "dump", "cache")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m quadrants")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _COMMANDS:
        module = importlib.import_module(f"quadrants._cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    return int(options.run(options))
