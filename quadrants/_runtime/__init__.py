"""The runtime: starts a backend, and takes each call of a kernel to the compiled code that fits its arguments.

A call passes through these modules, in this order:

- `kernel` makes a key from the templates, and finds the `family` for that key.
- `family` finds the `specialisation` whose guards hold. If there is none, the frontend translates the kernel.
- `plan` and `steps` check the guards, and extract the scalars and arrays from the arguments.
- `variants` examines the arrays, and the specialisation launches the program that was compiled for their variant.

The native executor is a fast path for the last two stages. `loader` loads it, and `native` encodes a plan for it.
"""
