"""The public names that mean one thing in a program, and another in the compiler.

To the compiler `qd.f32` is an object, and `x[i]` is a node of the IR. To a program they are a type and a number. Each
module here only gathers such names from the implementation, and the stub beside it tells type checkers and editors what
a program sees. The compiler imports the originals, so it is checked against what they really are.
"""
