"""Show how each backend does each atomic, bit count, fence, maths function and library."""

import argparse
from pathlib import Path

from quadrants._cli._libraries import samples
from quadrants_codegen.cpu.processor import Processor
from quadrants_codegen.cpu.target import CpuTarget
from quadrants_codegen.cuda.target import CudaTarget
from quadrants_codegen.spirv.target import SpirvTarget
from quadrants_codegen.support import SECTIONS, backend_tables, comparison, library_table

# These targets are for fixed devices, so that the tables are the same on every machine.
_TARGETS = {
    "cpu": CpuTarget(Processor("x86_64-unknown-linux-gnu", "x86-64-v3", "+avx2,+f16c,+fma")),
    "cuda": CudaTarget(capability=90),
    "vulkan": SpirvTarget(),
}
_NOTICE = "% Generated from the compiler's rule tables by `python -m quadrants support --write FOLDER`.\n\n"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("backend", nargs="?", choices=_TARGETS, help="one backend, with instructions and features")
    choice.add_argument("--write", type=Path, metavar="FOLDER", help="write every table there, as the guide has them")


def run(options: argparse.Namespace) -> int:
    if options.backend:
        target = _TARGETS[options.backend]
        print(_aligned(f"{backend_tables(target)}\n### Libraries\n\n{library_table(samples(), [target])}"), end="")
        return 0
    comparisons = {name: comparison(section, _TARGETS.values()) for name, section in SECTIONS.items()}
    comparisons["libraries"] = library_table(samples(), _TARGETS.values())
    if options.write:
        options.write.mkdir(parents=True, exist_ok=True)
        for name, text in (comparisons | {name: backend_tables(target) for name, target in _TARGETS.items()}).items():
            (options.write / f"{name}.md").write_text(_NOTICE + text, newline="\n")
    else:
        titles = [*(section.title for section in SECTIONS.values()), "Libraries"]
        sections = [f"### {title}\n\n{text}" for title, text in zip(titles, comparisons.values())]
        print(_aligned("\n".join(sections)), end="")
    return 0


def _aligned(markdown: str) -> str:
    """Converts Markdown tables to plain text with aligned columns, for a terminal."""
    paragraphs = []
    for paragraph in markdown.replace("`", "").replace("### ", "").split("\n\n"):
        rows = [line.strip("| ").split(" | ") for line in paragraph.splitlines() if not line.startswith("| ---")]
        widths = [max(map(len, column)) for column in zip(*rows)]
        paragraphs.append("".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows))
    return "\n".join(paragraphs)
