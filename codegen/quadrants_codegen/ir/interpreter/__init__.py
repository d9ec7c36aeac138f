"""The interpreter, which runs IR on NumPy scalars, one thread at a time.

It is the backend `qd.python`, and the oracle against which the other backends are tested. It uses none of the shared
analyses, so that it can check them. It also detects out-of-bounds accesses, data races, and barriers that only some
threads reach.

`graph` turns a kernel into a control-flow graph of basic blocks, each of which lists Python closures from `steps`. A
thread (`threads`) is only a list of registers and a basic block, so it can be suspended at a barrier and resumed.
`loops` runs a parallel loop, and `blocks` schedules the threads of one block. `launch` is the entry point.
"""

from quadrants_codegen.ir.interpreter.global_races import Race
from quadrants_codegen.ir.interpreter.launch import Interpreter
from quadrants_codegen.ir.interpreter.threads import SUBGROUP_SIZE, Fault

__all__ = ["SUBGROUP_SIZE", "Fault", "Interpreter", "Race"]
