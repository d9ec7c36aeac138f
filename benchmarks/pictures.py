"""Draws the same frames with each contender's GUI, and compares the times and the pictures.

    python benchmarks/pictures.py ours=PYTHON taichi=PYTHON [--window]

A contender that is named `taichi` imports Taichi. A frame is the drawing calls and `show()`, with no limit on the rate.
`--window` shows the frames in a window, and needs a display. The contenders take turns, and the best median counts.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

SIDE, FRAMES, ROUNDS = 1024, 20, 3


def scenes(ti):
    rng = np.random.default_rng(0)
    a = rng.random((50_000, 2), np.float32)
    b, c = (a + rng.uniform(-0.02, 0.02, a.shape).astype(np.float32) for _ in range(2))
    colours, singles = rng.integers(0, 1 << 24, len(a), np.uint32), a[:2000].tolist()
    image = ti.Vector.field(3, ti.f32, (SIDE, SIDE))
    image.from_numpy(rng.random((SIDE, SIDE, 3), np.float32))
    return {
        "An RGB field of f32": lambda gui: gui.set_image(image),
        "The same, with `fast_gui`": lambda gui: gui.set_image(image),
        "50,000 circles of radius 1.5": lambda gui: gui.circles(a, 1.5, 0x66CCFF),
        "50,000 circles of radius 5, each with a colour": lambda gui: gui.circles(a, 5, colours),
        "50,000 short lines": lambda gui: gui.lines(a, b, 1, colours),
        "200 long lines": lambda gui: gui.lines(a[:200], a[200:400], 2, colours[:200]),
        "50,000 small triangles": lambda gui: gui.triangles(a, b, c, colours),
        "2,000 calls of `circle`": lambda gui: [gui.circle(point, 0xFF8800, 3) for point in singles],
    }


def work(package, folder, has_window):
    ti, seconds = importlib.import_module(package), {}
    ti.init(arch=ti.cpu)
    for number, (name, draw) in enumerate(scenes(ti).items()):
        with ti.GUI("pictures", SIDE, show_gui=has_window, fast_gui="fast_gui" in name) as gui:
            gui.fps_limit, times = None, []
            for _ in range(FRAMES):
                began = time.perf_counter()
                draw(gui)
                gui.show()
                times.append(time.perf_counter() - began)
            seconds[name] = statistics.median(times)
        with ti.GUI("pictures", SIDE, show_gui=False) as gui:  # Taichi's `fast_gui` has no `get_image`.
            draw(gui)
            np.save(folder / f"{number}.npy", gui.get_image()[..., :3] * 255)
    (folder / "seconds.json").write_text(json.dumps(seconds))


def compare(contenders, options):
    with tempfile.TemporaryDirectory() as scratch:
        folders, best = [Path(scratch, name) for name in contenders], {}
        for _ in range(ROUNDS):
            for folder, (name, python) in zip(folders, contenders.items()):
                folder.mkdir(exist_ok=True)
                command = [python, __file__, "--work", "taichi" if name == "taichi" else "quadrants", str(folder)]
                variables = os.environ | {"TI_SKIP_VERSION_CHECK": "ON"}
                subprocess.run(command + options, env=variables, check=True, stdout=subprocess.DEVNULL)
                for scene, seconds in json.loads((folder / "seconds.json").read_text()).items():
                    times = best.setdefault(scene, {})
                    times[name] = min(seconds, times.get(name, seconds))
        print(f"| Frame | {' | '.join(f'{name}, ms' for name in contenders)} | Ratio | Largest difference |")
        print("|---|---:|---:|---:|---:|")
        for number, (scene, times) in enumerate(best.items()):
            first, second = times.values()
            ours, theirs = (np.load(folder / f"{number}.npy") for folder in folders)
            levels = abs(ours - theirs).max()
            print(f"| {scene} | {first * 1e3:.1f} | {second * 1e3:.1f} | {second / first:.1f}x | {levels:.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs=2, metavar="NAME=PYTHON")
    parser.add_argument("--window", action="store_true")
    parser.add_argument("--work", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.work:
        work(given.words[0], Path(given.words[1]), given.window)
    else:
        compare(dict(word.split("=", 1) for word in given.words), ["--window"] * given.window)
