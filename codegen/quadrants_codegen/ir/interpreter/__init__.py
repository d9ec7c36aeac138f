"""Runs the frontend's IR as it is, one lane at a time, on NumPy scalars. It is the oracle for every backend."""

from quadrants_codegen.ir.interpreter.global_races import Race
from quadrants_codegen.ir.interpreter.lanes import SUBGROUP_SIZE, Fault
from quadrants_codegen.ir.interpreter.translation import Interpreter

__all__ = ["SUBGROUP_SIZE", "Fault", "Interpreter", "Race"]
