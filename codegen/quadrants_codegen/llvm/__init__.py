"""The emitter of LLVM IR and its rules, which the CPU and CUDA targets share."""
