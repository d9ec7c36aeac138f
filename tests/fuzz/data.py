"""The arrays that a program allocates, as `data.numpy(...)`, `data.ndarray(...)` and `data.field(...)`."""

import functools
import math
from typing import NamedTuple

import numpy as np

from tests.fuzz.values import DTYPES, FLOATS, SMALLEST, edge_values

RESUMES = 2
_MARGIN = 64  # Cells on each side of a NumPy array, which no kernel may change.


def contents(dtype, shape, fill, floats, rng):
    """Long runs of one value make whole vectors of lanes agree, which takes other paths than divergence does."""
    size, scalar = math.prod(shape), DTYPES[dtype]
    if fill == "zeros":
        return np.zeros(shape, scalar)
    if fill == "permutation":
        return rng.permutation(size).astype(scalar)
    if fill == "small" or (dtype in FLOATS and floats == "whole"):
        values = rng.integers(-4 * (dtype[0] != "u"), 2 if dtype == "u1" else 9, size).astype(scalar)
    elif dtype in FLOATS:
        values = (rng.standard_normal(size) * 10.0 ** rng.integers(0, 3, size)).astype(scalar)
        values[abs(values) < SMALLEST[dtype]] = 0
    else:
        values = rng.integers(0, 2 if dtype == "u1" else 1 << 64, size, np.uint64).astype(scalar)
    if fill in ("edges", "runs"):
        edges = np.array(edge_values(dtype, floats), scalar)
        values = np.where(rng.random(size) < 0.7, rng.choice(edges, size), values)
    if fill == "runs":
        values = values[np.cumsum(rng.random(size) < 0.04) % size]
    return values.reshape(shape)


def _strided(dtype, shape, element, layout):
    """A view with that layout, and all the memory around it."""
    rank, steps, sizes = len(shape), [1] * len(shape), list(shape)
    if rank and layout in ("strided", "reversed", "flipped"):
        axis = 0 if layout == "flipped" else -1
        steps[axis] = 3 if layout == "strided" else -1
        sizes[axis] *= abs(steps[axis])
    elif rank and layout == "padded":
        sizes[-1] += 3
    memory = np.full(math.prod([*sizes, *element]) + 2 * _MARGIN, 1, DTYPES.get(dtype, dtype))
    view = memory[_MARGIN:-_MARGIN].reshape([*sizes, *element], order="F" if layout == "fortran" else "C")
    view = view[(*(slice(None, None, step) for step in steps), ...)]
    return view[(*map(slice, shape), ...)], memory


class Cells(NamedTuple):
    values: np.ndarray
    is_rough: bool

    def mismatches(self, values):
        """The indices at which `values` are not these."""
        if self.is_rough:
            limits = np.finfo(values.dtype)
            return np.argwhere(~np.isclose(values, self.values, 8 * limits.eps, 8 * limits.tiny, equal_nan=True))
        return np.argwhere(values.view(f"u{values.itemsize}") != self.values.view(f"u{values.itemsize}"))


class Data:
    """`qd` is Quadrants or its stand-in. `compare` is "exactly", "unordered" along the last axis, or "roughly"."""

    def __init__(self, qd, floats):
        self._qd, self._floats = qd, floats
        self._fills, self._reads = [], {}

    def _contents(self, dtype, shape, fill):
        return contents(dtype, shape, fill, self._floats, np.random.default_rng([len(self._fills), *shape]))

    def _type(self, dtype, element):
        scalar, types = getattr(self._qd, dtype), self._qd.types
        return (types.vector if len(element) == 1 else types.matrix)(*element, scalar) if element else scalar

    def numpy(self, name, dtype, shape, element, fill, layout, compare="exactly"):
        view, memory = _strided(dtype, shape, element, layout)
        first = self._contents(dtype, view.shape, fill)
        self._fills.append(lambda: np.copyto(view, first))
        self._reads[name] = lambda: self.comparable(view, compare)
        if compare == "exactly":
            self._reads[f"the memory around {name}"] = lambda: self.comparable(memory)
        return view

    def ndarray(self, name, dtype, shape, element, fill, compare="exactly"):
        made = self._qd.ndarray(self._type(dtype, element), shape)
        return self._keep(name, made, self._contents(dtype, shape + element, fill), compare)

    def repeated(self, array, count):
        return np.lib.stride_tricks.as_strided(array, (count, *array.shape), (0, *array.strides))

    def field(self, name, dtype, shape, element, fill, compare="exactly", block=None, **options):
        qd, type = self._qd, self._type(dtype, element)
        if block and hasattr(qd, "root"):
            made, axes = qd.field(type), qd.axes(*range(len(shape)))
            qd.root.dense(axes, [extent // block for extent in shape]).dense(axes, block).place(made)
        else:
            made = qd.field(type, shape, **options)
        return self._keep(name, made, self._contents(dtype, shape + element, fill), compare)

    def structs(self, name, members, shape, fill, kind="field", **options):
        type = self._qd.types.struct(**{member: self._type(*type) for member, type in members.items()})
        made = getattr(self._qd, kind)(type, shape, **options)
        for member, (dtype, element) in members.items():
            self._keep(
                f"{name}.{member}", getattr(made, member), self._contents(dtype, shape + element, fill), "exactly"
            )
        return made

    def records(self, name, members, shape, fill, layout, padding):
        """They are packed, with `padding` bytes before their members, or aligned if that is None."""
        fields = [(member, DTYPES[dtype], element) for member, (dtype, element) in members.items()]
        dtype = np.dtype([("padding", "u1", (padding or 0,)), *fields], align=padding is None)
        whole, memory = _strided(dtype, shape, (), layout)
        for member, (type, element) in members.items():
            first = self._contents(type, shape + element, fill)
            self._fills.append(functools.partial(np.copyto, whole[member], first))
        for member in dtype.names:
            self._reads[f"{name}.{member}, with the memory around it"] = lambda m=member: self.comparable(memory[m])
        return whole[list(members)]

    def _keep(self, name, made, first, compare):
        self._fills.append(lambda: made.from_numpy(first))
        self._reads[name] = lambda: self.comparable(made.to_numpy(), compare)
        return made

    def resumed(self, kernel, label, *arguments):
        """Launches a kernel, and resumes it where it has yielded, or else at `label`. Gives where each launch ended."""
        statuses = [kernel(*arguments)]
        for _ in range(RESUMES):
            start = statuses[-1].checkpoint if statuses[-1].yielded else label
            statuses.append(kernel.resume(*arguments, from_checkpoint=start))
        return np.array([status.checkpoint if status.yielded else 99 for status in statuses])

    def fill(self):
        for fill in self._fills:
            fill()

    def read(self):
        return {name: read() for name, read in self._reads.items()}

    def comparable(self, values, compare="exactly"):
        """One NaN is as good as another, and under fast math one zero too."""
        values = np.array(values, order="C", ndmin=1)
        if values.dtype.kind == "f":
            values[np.isnan(values)] = np.nan
            if self._floats == "whole":
                values[values == 0] = 0
        if compare == "unordered":
            values.view(f"u{values.itemsize}").sort()
        return Cells(values, compare == "roughly")
