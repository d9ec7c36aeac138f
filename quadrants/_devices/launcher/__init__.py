"""The native executor of launch plans: one function, which is compiled once and serves every kernel and device.

It is the fast path of a launch. It checks the guards, fills the argument pack, finds the variant, and calls the
device's launch stub, all without running Python bytecode for common arguments.

`records` and `descriptors` define the data that the executor reads. `executor` builds the function in the compiler's
IR, from the parts in `machine`, `steps`, `arrays` and `overlaps`. Those five modules are imported only if the disk
cache lacks the function. Their code runs once, to emit IR: `f.when(...)` emits a branch, whereas a Python `if` or `for`
acts while the function is being built. In all of them, `f` is the `HostFunction` and `m` is the `Machine`.
"""
