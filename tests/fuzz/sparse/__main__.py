"""`python -m tests.fuzz.sparse BACKEND FIRST_SEED COUNT` searches for a program that disagrees with the model."""

import argparse
import importlib
import os
import runpy
import tempfile
import types
from pathlib import Path

import quadrants as qd
from tests.fuzz.sparse.compare import check

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("backend", choices=("cpu", "python", "vulkan", "cuda"))
parser.add_argument("first_seed", type=int)
parser.add_argument("count", type=int)
options = parser.parse_args()
os.environ["QD_VERIFY_IR"] = "1"
if options.backend in ("vulkan", "cuda"):
    importlib.import_module(f"tests.{options.backend}.hooks").install()

with tempfile.TemporaryDirectory() as folder:
    for seed in range(options.first_seed, options.first_seed + options.count):
        path = Path(folder, f"program{seed}.py")

        def define(source, path=path):
            path.write_text(f"import quadrants as qd\n{source}\n")
            return types.SimpleNamespace(**runpy.run_path(str(path)))

        qd.init(arch=getattr(qd, options.backend), enable_fallback=False, offline_cache=False, debug=seed % 5 == 0)
        check(seed, define)
print(f"{options.count} programs agree with the model.")
