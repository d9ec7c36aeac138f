"""The passes that every target may use, each of which rewrites IR into IR.

`pipeline` lists the first ones that every kernel goes through. Most passes have examples of real IR, before and after,
in `tests/passes/common`. The examples in the docstrings here are in a Python-like shorthand.
"""
