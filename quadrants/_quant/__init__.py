"""Quantised fields, which keep each element in a few bits of a *word*: an element of a hidden integer field.

`types.py` has the types that users see, and `formats.py` says how each encodes a value. `containers.py` gives a field
its bits, which a `Packing` records. `fields.py` has the fields themselves, whose elements are reached through
`places.py` in kernels and through `host.py` in Python. The IR sees only shifts, masks and accesses to the words.
"""
