"""Steps a rigid scene with the kernels that Genesis uses on a GPU, and compares it with the same scene on `gs.cpu`.

    python -m tests.genesis.on_cuda [ndarrays | fields]

`ptxas` assembles every module. Without a GPU, the PTX runs on the simulator. It is too slow for the suite.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import quadrants as qd
from quadrants._runtime import observers
from tests.cuda import hooks

STEPS, WATCHED_STEPS = 8, 4
QUANTITIES = "position", "velocity", "contact force"
TOLERANCE = 1e-4  # As a share of a quantity's largest magnitude.

# For each kind of storage, the side of the register tiles that Genesis chooses here, and its solvers' kernels.
EXPECTED = {
    "ndarrays": (32, {"_kernel_solve_graph"}),
    "fields": (16, {"_kernel_solve_graph", "_kernel_solve_monolith"}),
}

ARM = """
<mujoco><worldbody><body pos="0 2 1">
  <joint axis="0 1 0" range="-0.5 0.5"/><geom type="capsule" size="0.03" fromto="0 0 0 0.3 0 0"/>
  <body pos="0.3 0 0">
    <joint axis="0 0 1"/><geom type="capsule" size="0.03" fromto="0 0 0 0 0.3 0"/>
    <body pos="0 0.3 0"><joint axis="1 0 0"/><geom type="capsule" size="0.03" fromto="0 0 0 0 0.2 0.1"/></body>
  </body>
</body></worldbody></mujoco>
"""


class KernelNames(observers.Observer):
    def __init__(self):
        self.names = set()

    def launching(self, launch):
        self.names.add(launch.translation.kernel.name)
        return contextlib.nullcontext()


def start_on_cuda(gs):
    import torch

    if obstacle := hooks.install():
        raise RuntimeError(obstacle)
    os.environ["QD_OFFLINE_CACHE"] = "0"  # A kernel that came from the disk would not pass through `ptxas`.
    if not torch.cuda.is_available():  # Genesis asks PyTorch whether there is a GPU. Its tensors can stay on the CPU.
        *host, _ = gs.get_device(gs.cpu)
        gs.get_device = lambda backend: (*host, backend)


def build(gs):
    """A box with two balls on it, a tilted box, a ball, and an arm with three joints: 33 degrees of freedom.

    The first three bodies form one system of 18 equations, which takes more than one 16x16 tile.
    """
    scene = gs.Scene(sim_options=gs.options.SimOptions(dt=0.01))
    for shape in (
        gs.morphs.Plane(),
        gs.morphs.Box(size=(0.6, 0.3, 0.2), pos=(0, 0, 0.099)),
        gs.morphs.Sphere(radius=0.1, pos=(0.15, 0.01, 0.297)),
        gs.morphs.Sphere(radius=0.08, pos=(-0.15, 0.02, 0.278)),
        gs.morphs.Box(size=(0.4, 0.3, 0.2), pos=(1, 0, 0.11), euler=(3, 2, 10)),
        gs.morphs.Sphere(radius=0.1, pos=(2, 0, 0.11)),
        gs.morphs.MJCF(file=ARM),
    ):
        scene.add_entity(shape)
    scene.build(n_envs=2)
    scene.rigid_solver.set_dofs_velocity(np.random.default_rng(0).uniform(-0.1, 0.1, (2, 33)))
    return scene


def simulate(backend, storage):
    """The state after each step, and what was compiled. It needs a new process, since Genesis replaces our hooks."""
    import genesis as gs

    if backend == "cuda":
        start_on_cuda(gs)
    gs.init(backend=getattr(gs, backend), logging_level="error", performance_mode=storage == "fields", seed=0)
    assert qd.cfg.arch == getattr(qd, backend)
    observers.add(kernels := KernelNames())
    scene, states = build(gs), []
    solver = scene.rigid_solver
    for step in range(STEPS):
        if step == WATCHED_STEPS:
            observers.remove(kernels)  # No launch is native while it watches.
        scene.step(update_visualizer=False)
        state = solver.get_qpos(), solver.get_dofs_velocity(), scene.entities[1].get_links_net_contact_force()
        states.append([np.array(tensor.tolist()) for tensor in state])
    tile = solver.rigid_config.cholesky_tile_size
    return dict(zip(QUANTITIES, map(np.array, zip(*states)))), kernels.names, tile, hooks.assemble.cache_info().misses


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(simulate, *arguments).result()


def agrees(storage, reference):
    states, kernels, tile, modules = in_new_process("cuda", storage)
    print(f"With {storage}: {len(kernels)} kernels, tiles of {tile}x{tile}, and {modules} modules that ptxas accepts")
    errors = {name: np.abs(states[name] - right).max() / np.abs(right).max() for name, right in reference.items()}
    for name, error in errors.items():
        print(f"  {name}: differs by {error:.1e} of its largest magnitude, where {TOLERANCE:.0e} is allowed")
    expected_tile, solvers = EXPECTED[storage]
    assert modules, "ptxas is missing: install nvidia-cuda-nvcc"
    assert tile == expected_tile and solvers <= kernels, f"Genesis took other paths: {sorted(kernels)}"
    return all(error <= TOLERANCE for error in errors.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("storage", nargs="?", choices=EXPECTED, help="by default, both")
    chosen = parser.parse_args().storage
    reference, *_ = in_new_process("cpu", "ndarrays")
    verdicts = [agrees(storage, reference) for storage in ([chosen] if chosen else EXPECTED)]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
