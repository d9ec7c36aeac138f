"""The values, places, types and built-in functions of the kernel language.

Inside a kernel they emit IR, and most of them also work on plain numbers. To read this package, begin with `values.py`,
and then `trace.py`, `promotion.py` and `arithmetic.py`.
"""
