"""The public names whose types differ between a user's program and the compiler.

To the compiler, `qd.f32` is an object and `x[i]` is a node of the IR. To a program, they are a type and a number. Each
module here only re-exports such names from the implementation, and the stub (`.pyi`) beside it tells type checkers and
editors what a program sees. The compiler imports the originals, so it is checked against their real types.
"""
