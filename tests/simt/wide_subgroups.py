"""A pytest plugin that gives `qd.python` subgroups of 64 lanes, as AMD's GPUs have. No software driver has so many.

QD_TEST_BACKENDS=python python -m pytest -p tests.simt.wide_subgroups tests/simt tests/algorithms
"""

from quadrants._devices.python import PythonTarget
from quadrants_codegen.ir.interpreter import blocks, shared_races, steps

PythonTarget.subgroup_size = blocks.SUBGROUP_SIZE = shared_races.SUBGROUP_SIZE = steps.SUBGROUP_SIZE = 64
