"""The conventions that the CPU's compiler shares with the device, which runs LLVM on its modules and loads them."""

ENTRY = "task"  # The name of the function that each module defines.

# A module starts with one of these lines if LLVM's full pipeline is not worth its time.
FEW_PASSES = "; Few passes.\n"  # Our own passes have done the work, or there is no loop to optimise.
SCALAR_PASSES = "; Scalar passes.\n"  # The task is part of a large serial program, whose many loops tend to be short.
