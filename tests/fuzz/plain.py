"""A stand-in for `qd`, with which Python itself runs a kernel on NumPy scalars. It uses nothing of Quadrants."""

import builtins
import contextlib
import copy
import itertools
import operator
from types import SimpleNamespace

import numpy as np

from tests.fuzz.values import DTYPES


class Array:
    """The first `rank` axes of `cells`, whose indices begin at `offset`."""

    def __init__(self, cells, rank, offset=None):
        self.cells, self.shape = cells, tuple(map(np.int32, cells.shape[:rank]))
        self.offset = offset or (0,) * rank

    def _index(self, key):
        indices = () if key is None else key if isinstance(key, (tuple, np.ndarray)) else (key,)
        found = tuple(int(index) - first for index, first in zip(indices, self.offset, strict=True))
        assert all(index >= 0 for index in found)
        return found

    def __getitem__(self, key):
        return self.cells[self._index(key)]

    def __setitem__(self, key, value):
        self.cells[self._index(key)] = value

    def __iter__(self):
        return _ndrange(*((first, first + extent) for first, extent in zip(self.offset, self.shape)))

    def from_numpy(self, values):
        self.cells[...] = values

    def to_numpy(self):
        return self.cells


class Structs:
    def __init__(self, members):
        vars(self).update(members)

    def __getitem__(self, key):
        return _Element(vars(self), key)

    def __setitem__(self, key, value):
        for member, array in vars(self).items():
            array[key] = value[member]


class _Element:
    def __init__(self, arrays, key):
        vars(self).update(arrays=arrays, key=key)

    def __getitem__(self, member):
        return self.arrays[member][self.key]

    def __setitem__(self, member, value):
        self.arrays[member][self.key] = value

    __getattr__, __setattr__ = __getitem__, __setitem__


def _allocate(type, shape, offset=None, **layout):
    if isinstance(type, dict):
        return Structs({name: _allocate(member, shape, offset) for name, member in type.items()})
    scalar, element = type if isinstance(type, tuple) else (type, ())
    return Array(np.zeros(shape + element, scalar), len(shape), offset)


def _argument(array, rank):
    if not isinstance(array, np.ndarray):
        return array
    return (
        Structs({name: Array(array[name], rank) for name in array.dtype.names})
        if array.dtype.names
        else Array(array, rank)
    )


def _range(*bounds):
    is_wide = any(isinstance(bound, np.int64) or not -(2**31) <= bound < 2**31 for bound in bounds)
    return map(np.int64 if is_wide else np.int32, builtins.range(*bounds))


def _ndrange(*bounds, axes=None):
    ranges = [list(_range(*bound) if isinstance(bound, tuple) else _range(bound)) for bound in bounds]
    axes = axes or range(len(ranges))
    for counters in itertools.product(*(ranges[axis] for axis in axes)):
        indices = tuple(counters[axes.index(axis)] for axis in range(len(axes)))
        yield indices if len(indices) > 1 else indices[0]


class _Kernel:
    """A kernel with checkpoints returns the label at which it has yielded."""

    def __init__(self, function, has_checkpoints):
        self.function, self.has_checkpoints = function, has_checkpoints

    def __call__(self, *arguments):
        return self.resume(*arguments, from_checkpoint=None)

    def resume(self, *arguments, from_checkpoint):
        qd.resumes_at = from_checkpoint
        result = self.function(*(convert(x) for convert, x in zip(self.function.__annotations__.values(), arguments)))
        return SimpleNamespace(yielded=result is not None, checkpoint=result) if self.has_checkpoints else result


def _kernel(function=None, graph=False, checkpoints=False):
    return _Kernel(function, checkpoints) if function else lambda function: _Kernel(function, checkpoints)


class _Reference:
    def __init__(self, owner, key):
        self.owner, self.key = owner, key


def _func(function):
    def call(*arguments):
        return _by_value(function(*(np.int32(x) if type(x) is int else _by_value(x) for x in arguments)))

    return call


def _by_value(value):
    if isinstance(value, list):
        return list(map(_by_value, value))
    if isinstance(value, (tuple, SimpleNamespace)):
        return copy.deepcopy(value)
    return value.copy() if isinstance(value, np.ndarray) else value


def _cast(value, scalar):
    return np.asarray(value).astype(scalar)[()]


def _round(x):
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)[()]


def _count_bits(count):
    def on_scalar(x):
        width = 8 * x.itemsize
        return count(int(x) % (1 << width), width)

    return lambda x: np.reshape([np.int32(on_scalar(entry)) for entry in np.ravel(x)], np.shape(x))[()]


def _logical_shift(x, count):
    unsigned = f"u{x.itemsize}"
    return (x.view(unsigned) >> _cast(count, unsigned)).view(x.dtype)


def _window(array, corner, shape):
    """The indices of a tile that lie within the array, each with the array's."""
    for index in np.ndindex(shape):
        position = np.add(corner, (0,) * (len(corner) - len(index)) + index)
        if ((position >= 0) & (position < array.shape)).all():
            yield index, position


def _load_tile(array, corner, shape, fill):
    tile = np.full(shape, fill)
    for index, position in _window(array, corner, shape):
        tile[index] = array[position]
    return tile


def _store_tile(array, corner, tile):
    for index, position in _window(array, corner, tile.shape):
        array[position] = tile[index]


def _update(op, owner, key, operands):
    old = _by_value(owner[key])
    owner[key] = _COMBINE[op](old, *operands)
    return old


_COMBINE = {
    **{f"atomic_{name}": getattr(operator, f"__{name}__") for name in ("add", "sub", "mul", "and", "or", "xor")},
    "atomic_min": np.fmin,
    "atomic_max": np.fmax,
    "atomic_exchange": lambda old, new: new,
    "atomic_cas": lambda old, expected, new: np.where(old == expected, new, old)[()],
}

qd = SimpleNamespace(
    **{name: dtype.type for name, dtype in DTYPES.items()},
    kernel=_kernel,
    func=_func,
    real_func=_func,
    ref=lambda type: None,
    graph=SimpleNamespace(parallel_context=contextlib.nullcontext, parallel=contextlib.nullcontext),
    field=_allocate,
    ndarray=_allocate,
    local_array=_allocate,
    Layout=SimpleNamespace(SOA=None),
    types=SimpleNamespace(
        vector=lambda n, scalar: (scalar, (n,)),
        matrix=lambda n, m, scalar: (scalar, (n, m)),
        struct=dict,
        ndarray=lambda type, rank: lambda array: _argument(array, rank),
    ),
    template=lambda: None,
    static=lambda value: value,
    loop_config=lambda **options: None,
    ndrange=_ndrange,
    grouped=lambda indices: (np.array(index, ndmin=1) for index in indices),
    Vector=np.array,
    Matrix=np.array,
    Struct=SimpleNamespace,
    cast=_cast,
    bit_cast=lambda x, scalar: x.view(scalar),
    zero=lambda x: np.zeros_like(x)[()],
    one=lambda x: np.ones_like(x)[()],
    select=lambda condition, a, b: np.where(condition, a, b)[()],
    min=np.fmin,
    max=np.fmax,
    floor=np.floor,
    ceil=np.ceil,
    round=_round,
    sqrt=np.sqrt,
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "exp", "log", "tanh", "asin", "acos")},
    **{name: getattr(np, name) for name in ("atan", "sinh", "cosh", "exp2", "expm1", "log10", "log1p", "cbrt")},
    raw_mod=np.fmod,
    raw_div=lambda a, b: (a - np.fmod(a, b)) // b,
    bit_shr=_logical_shift,
    volatile_load=_by_value,
    math=SimpleNamespace(
        popcnt=_count_bits(lambda x, width: x.bit_count()),
        clz=_count_bits(lambda x, width: width - x.bit_length()),
        ffs=_count_bits(lambda x, width: (x & -x).bit_length()),
    ),
    tile=SimpleNamespace(
        full=np.full,
        arange=lambda start, shape, scalar: start + np.arange(np.prod(shape), dtype=scalar).reshape(shape),
        load=_load_tile,
        store=_store_tile,
        sort=lambda tile: (np.sort(tile)[..., ::-1], None),
        gather=lambda tile, indices: np.take_along_axis(tile, indices, -1),
    ),
    by_value=_by_value,
    Reference=_Reference,
    combine=_COMBINE,
    update=_update,
    members=lambda struct: struct if isinstance(struct, _Element) else vars(struct),
)
GLOBALS = {"qd": qd, "range": _range}
