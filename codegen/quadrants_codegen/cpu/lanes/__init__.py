"""The loop vectoriser: its analyses, its cost model, its rewrite of rows as vector IR, and the emitter of that IR.

Read `divergence.py` first, then `widen.py`, which is the pass, and then `steps.py`, which vectorises a row's body.
Throughout, `b` is the IR's `Builder`, `v` is a `VectorBuilder`, and `vec` is a node of a vector type.
"""
