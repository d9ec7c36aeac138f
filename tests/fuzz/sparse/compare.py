"""Runs one random program on the current backend and on the model, with steps from Python between its launches."""

import pickle

import numpy as np

import quadrants as qd
from tests.fuzz.sparse.programs import TALLIES, Program

KERNELS, LAUNCHES = 3, 7


def step_in_python(program, module):
    choose, field = program.random, program.random.choice(program.fields)
    real, index = getattr(module, field.name), tuple(map(choose.randrange, field.node.shape))
    shifted = tuple(k + first for k, first in zip(index, field.offset))
    match choose.choice(["write", "write", "read", "fill", "from_numpy", "clear", "pickle"]):
        case "write":
            real[shifted] = 3
            field.write(index, 3, False)
        case "read":
            assert np.array_equal(list(real[shifted]) if field.entries else real[shifted], field.values[index])
        case "fill":
            real.fill(2)
            field.values[field.node.mask()] = 2
        case "from_numpy":
            values = np.arange(field.values.size).reshape(field.values.shape) % 7
            real.from_numpy(values)
            field.values[field.node.mask()] = values[field.node.mask()]
        case "clear":
            node = choose.choice(program.nodes)
            getattr(module, node.name).deactivate_all()
            for top in node.below():
                if top.kind != "dense":
                    top.deactivate_all()
        case "pickle":
            copy = pickle.loads(pickle.dumps(real))
            assert np.array_equal(copy.to_numpy(), field.values)
            copy.fill(1)
            assert np.array_equal(copy.to_numpy().reshape(*field.node.shape, -1)[..., 0], field.node.mask())


def check(seed, define):
    """`define` makes a module of source text."""
    program = Program(seed, qd.cfg.debug)
    source, kernels = program.kernels(KERNELS)
    module = define(source)
    for launch in range(LAUNCHES):
        number = launch if launch < KERNELS else program.random.randrange(KERNELS)
        got, wanted = np.zeros(TALLIES, np.int32), np.zeros(TALLIES, np.int32)
        getattr(module, f"kernel{number}")(got)
        for statement in kernels[number]:
            statement.effect(wanted)
        where = f"seed {seed}, launch {launch}, of kernel{number} in\n{source}"
        assert np.array_equal(got, wanted), f"the tallies differ at {where}"
        for field in program.fields:
            assert np.array_equal(getattr(module, field.name).to_numpy(), field.values), f"{field.name} at {where}"
        step_in_python(program, module)
