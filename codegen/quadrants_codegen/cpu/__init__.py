"""The CPU target, which turns each task into LLVM IR. `pipeline.py` lists the passes in order, so start there."""
