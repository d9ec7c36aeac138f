"""The frontend: traces a Python function, by walking its syntax tree once and emitting IR.

The walk is a partial evaluator. Python objects are compile-time constants, and operators on them simply run. A runtime
value is a small object whose operators emit IR, so plain Python helpers are traced without being parsed.

To read this package, begin with `kernel_definition.py`. It binds the arguments (`binding.py`), and then walks the body
(`statements.py` and `expressions.py`). A call of a func leads to `func_definition.py`.
"""
