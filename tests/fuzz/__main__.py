"""Fuzzes for a given time, or runs saved programs again."""

import argparse
import faulthandler
import sys
import tempfile
from pathlib import Path

from tests.conftest import obstacle
from tests.fuzz import compare, generator, gradients
from tests.fuzz.search import Search


def main():
    writer, judge = (gradients, gradients) if "--gradients" in sys.argv else (generator, compare)
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__, allow_abbrev=False)
    parser.add_argument("--gradients", action="store_true", help="check derivatives, with programs of another kind")
    parser.add_argument("files", nargs="*", type=Path, help="saved programs to run, instead of new ones")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--on", nargs="+", choices=judge.RUNNERS, default=judge.RUNNERS, help="what to check")
    parser.add_argument("--without", nargs="+", choices=writer.FEATURES, default=(), help="features to leave out")
    arguments = parser.parse_args()
    faulthandler.enable()
    for runner in arguments.on:
        if reason := obstacle(compare.backend_of(runner)):
            sys.exit(f"{runner} cannot run here: {reason}\nLeave it out with --on.")
    for file in arguments.files:
        print(f"{file}: passes: {', '.join(judge.check(file.read_text(), arguments.on))}")
    if arguments.files:
        return
    file = Path(tempfile.mkdtemp(prefix="quadrants-fuzz-"), "program.py")
    print(f"The program that is running is in {file}", flush=True)
    search = Search(arguments.on, file, writer.programs, judge.check)
    search.run(arguments.seed, seconds=arguments.seconds, without=frozenset(arguments.without))
    for what, count in sorted(search.counts.items()):
        print(f"{count:7} {what}")
    if search.failures:
        print(f"The shortest one that failed is in {file}.", flush=True)
        search.raise_failure()
    file.unlink()
    file.parent.rmdir()


if __name__ == "__main__":
    main()
