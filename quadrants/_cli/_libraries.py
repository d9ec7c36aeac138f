"""Sample kernels for the support matrix of the libraries.

Each library function is called on the interpreter with each type, and the kernels that it launches are collected.
`support` then legalises those kernels for each target.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import quadrants as qd
from quadrants._runtime import observers
from quadrants_codegen.ir.nodes import Kernel
from quadrants_codegen.ir.types import ALL, FLOATS, INTEGERS, Type, f32, f64, u8, u16, u32, u64

Samples = dict[tuple[str, str], list[Kernel]]  # The keys are pairs of a function's name and a type's name.


def _convert(array: Any) -> None:
    for layout in (
        qd.layouts.StridedLayout(0),
        qd.layouts.BlockedLayout((2, 2)),
        qd.layouts.HopperMXScaleLayout(-1, 1),
        qd.layouts.BlackwellMXScaleLayout(),
        qd.layouts.BlackwellActMXScaleLayout([1]),
    ):
        array = qd.convert_layout(array, layout)


def _quantize(array: NDArray[Any]) -> None:
    for format in ("mxfp4", "mxfp8"):
        qd.mx.quantize(array, format)


def _dequantize(array: NDArray[Any]) -> None:
    for format in ("mxfp4", "mxfp8"):
        qd.mx.dequantize(array.astype(np.uint8), np.zeros((len(array), 1), np.uint8), format, dtype=array.dtype)


@qd.kernel
def _on_tile(array: qd.types.NDArray, use: qd.Template) -> None:
    qd.tile.store(array, (0, 0), qd.cast(use(qd.tile.load(array, (0, 0), (2, 2))), array.dtype))


def _tiles(use: Callable[[Any], Any]) -> Callable[[NDArray[Any]], object]:
    return lambda array: _on_tile(array, use)


@qd.kernel
def _on_register_tile(array: qd.types.NDArray) -> None:
    qd.loop_config(block_dim=16)
    for lane in range(16):
        tile = qd.simt.Tile16x16.eye(array.dtype)
        tile[:] = array[0:2, 0:2]
        tile -= qd.outer(array[0:2, 0], lane)
        tile.cholesky_(1)
        tile.solve_triangular_(tile)
        array[0:2, 0:2] = tile


@qd.kernel
def _pass_east(pipe: qd.Template, array: qd.types.NDArray) -> None:
    for _, col in pipe.cells():
        if col:
            qd.tile.store(array, (0, 0), pipe.pop(qd.Direction.EAST))
        else:
            pipe.push(qd.Direction.EAST, qd.tile.zeros(pipe.shape, pipe.dtype))


@qd.kernel
def _add_triplets(builder: qd.linalg.SparseMatrixBuilder, array: qd.types.NDArray) -> None:
    for row, column in array:
        builder[row, column] += array[row, column]


def _solve(array: NDArray[Any]) -> None:
    b, x = (qd.ndarray(getattr(qd, array.dtype.name), 1) for _ in range(2))
    b.fill(1)
    for solver in (qd.linalg.MatrixFreeCG, qd.linalg.MatrixFreeBICGSTAB):
        solver(qd.linalg.LinearOperator(lambda vector, product: None), b, x, maxiter=1)


def _build(array: NDArray[Any]) -> None:
    _add_triplets(qd.linalg.SparseMatrixBuilder(2, 2, array.size, getattr(qd, array.dtype.name)), array)


@qd.kernel
def _on_packed(field: qd.Template) -> None:
    for i in field:
        field[i] = qd.atomic_max(field[0], field[i])


def _bitpacked(dtype: Any, bits: int) -> None:
    pair, pack = qd.Vector.field(2, dtype), qd.BitpackedFields(bits)
    pack.place(pair, shared_exponent=True)
    qd.root.dense(qd.i, 2).place(pack)
    _on_packed(pair)


def _words(array: NDArray[Any]) -> None:
    """Uses both kinds of quantised container, with words as wide as the cells of `array`."""
    _bitpacked(qd.types.quant.int(4), 8 * array.itemsize)
    field = qd.field(qd.types.quant.int(4))
    qd.root.quant_array(qd.i, 2, 8 * array.itemsize).place(field)
    _on_packed(field)


def _quantised(make: Callable[..., Any], *bits: int) -> Callable[[NDArray[Any]], object]:
    return lambda array: _bitpacked(make(*bits, compute=array.dtype), 32)


@qd.kernel
def _use_cells(field: qd.Template, node: qd.Template) -> None:
    for index in qd.grouped(field):
        field[index + 1] = field[index]
    qd.deactivate(node, [0, 0])


def _sparse(method: str) -> Callable[[NDArray[Any]], object]:
    def use(array: NDArray[Any]) -> None:
        field = qd.field(array.dtype)
        _use_cells(field, getattr(qd.root.dense(qd.i, 2), method)(qd.j, 2).place(field))

    return use


# For each row of the matrix: the types to try, and a function that uses the feature in all its forms, given a small
# array of one of those types.
_USES: dict[str, tuple[Sequence[Type], Callable[[NDArray[Any]], object]]] = {
    "convert_layout": (ALL, _convert),
    "mx.quantize": (FLOATS, _quantize),
    "mx.dequantize": (FLOATS, _dequantize),
    "tile.ci": (INTEGERS, _tiles(lambda t: qd.tile.ci(t[0, 0], t.shape, t.dtype))),
    "tile.load, store, reductions, matmul": (ALL, _tiles(lambda t: t @ t + t.sum() * t.prod() + t.min() - t.max())),
    "tile.sort32, merge, sort, topk, gather": (ALL, _tiles(lambda t: qd.tile.gather(t, qd.tile.topk(t, 1)[1]))),
    "simt.Tile16x16, Tile32x32": (FLOATS, _on_register_tile),
    "GridPipe": (ALL, lambda array: _pass_east(qd.GridPipe((1, 2), array.dtype, array.shape), array)),
    "BitpackedFields, quant_array": ((u8, u16, u32, u64), _words),
    "types.quant.int": (INTEGERS, _quantised(qd.types.quant.int, 4)),
    "types.quant.fixed": (FLOATS, _quantised(qd.types.quant.fixed, 4)),
    "types.quant.float": ((f32,), _quantised(qd.types.quant.float, 4, 4)),
    **{f"SNode.{method}": (ALL, _sparse(method)) for method in ("pointer", "bitmasked", "dynamic")},
    "linalg.SparseMatrixBuilder": ((f32, f64), _build),
    "linalg.MatrixFreeCG, MatrixFreeBICGSTAB": ((f32, f64), _solve),
}


class _KernelCollector(observers.Observer):
    """An observer that collects the IR of each kernel that is launched."""

    def __init__(self) -> None:
        self.kernels: list[Kernel] = []

    @contextlib.contextmanager
    def launching(self, launch: observers.ObservedLaunch) -> Iterator[None]:
        self.kernels.append(launch.translation.kernel)
        yield


def samples() -> Samples:
    """Returns the kernels that each library launches for each type. This ends any running session."""
    found: Samples = {}
    qd.init(qd.python)
    collector = _KernelCollector()
    observers.add(collector)
    try:
        for name, (types, use) in _USES.items():
            for type in types:
                # The collector appends to this same list.
                found[name, type.name] = collector.kernels = []
                use(np.zeros((2, 2), type.dtype))
    finally:
        observers.remove(collector)
        qd.reset()
    return found
