"""Shared memory: the arrays that users declare, and those that the library's own functions work in."""

from typing import Any
from weakref import WeakKeyDictionary

from quadrants._errors import QuadrantsSyntaxError, QuadrantsTypeError
from quadrants._lang.arrays import ArrayView
from quadrants._lang.dtypes import ValueType, scalar_type
from quadrants._lang.matrix_type import MatrixType
from quadrants._lang.trace import ParallelLoopState, tracing
from quadrants._lang.values import Place, Scalar, constant
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import const
from quadrants_codegen.ir.types import i32, i64, u64

_NAME = "qd.simt.block.SharedArray"


class SharedArray(ArrayView):
    """An array that the threads of a block share. It lasts as long as the block, and starts with unspecified contents.

    `shape` is an int or a tuple of ints, known while compiling. `dtype` is a scalar, vector or matrix type.
    """

    _kind = "shared array"

    def __init__(self, shape: Any, dtype: Any) -> None:
        tracing(_NAME)
        extents = tuple(map(constant, shape if isinstance(shape, (tuple, list)) else [shape]))
        if not all(isinstance(extent, int) and extent > 0 for extent in extents):
            raise QuadrantsTypeError(
                f"{_NAME}: shape must be an integer or a tuple of integers, positive and known while compiling, but "
                f"got {shape}."
            )
        if isinstance(dtype, MatrixType):
            type, element = dtype._leaves()[0], dtype._shape
        else:
            type, element = scalar_type(dtype), ()
        super().__init__(Buffer("shared", type, Space.SHARED, extents + element), element)
        self._unshared = ArrayView(Buffer("shared", type, Space.LOCAL, extents + element), element)
        # Whether serial code has indexed the array. It is None until any code has.
        self._is_serial: bool | None = None

    def _subscript(self, key: Any) -> Place:
        """Returns the place of an element. Serial code is a block of one thread, so there the array is a local one."""
        trace = tracing()
        trace.blocks()  # This marks the parallel loop as one that uses blocks.
        is_serial = trace.parallel is None
        if self._is_serial not in (None, is_serial):
            raise QuadrantsSyntaxError(
                "This SharedArray is indexed both inside and outside a parallel loop, but its contents do not pass "
                "from one to the other. Fill it in the loop, and call qd.simt.block.sync()."
            )
        self._is_serial = is_serial
        return self._unshared._subscript(key) if is_serial else super()._subscript(key)


_workspaces: WeakKeyDictionary[ParallelLoopState, dict[Any, SharedArray]] = WeakKeyDictionary()


def workspace(purpose: Any, shape: Any, dtype: Any) -> Any:
    """Returns a shared array for the library's own use.

    Shared memory is scarce, so all calls in one parallel loop with equal arguments get the same array.
    """
    arrays = _workspaces.setdefault(tracing(_NAME).blocks(), {})
    if (purpose, shape, dtype) not in arrays:
        arrays[purpose, shape, dtype] = SharedArray(shape, dtype)
    return arrays[purpose, shape, dtype]


class SharedValues:
    """A workspace of `count` values of any type, which has an array for each scalar of that type."""

    def __init__(self, purpose: str, count: int, type: ValueType) -> None:
        self.type = type
        self.columns = [workspace((purpose, number), count, leaf) for number, leaf in enumerate(type._leaves())]

    def __getitem__(self, index: Any) -> Any:
        return self.type._convert(self.type._assemble(column[index] for column in self.columns))

    def __setitem__(self, index: Any, value: Any) -> None:
        for column, leaf in zip(self.columns, self.type._flatten(self.type._convert(value))):
            column[index] = leaf


def thread_number(user: str) -> Any:
    """Returns the thread's number in its block, as an i32. `user` names the public function, for error messages."""
    trace = tracing(user)
    b, block_dim = trace.b, trace.blocks().block_dim
    if trace.parallel is None:
        return Scalar(const(i32, 0))
    return Scalar(b.cast(b(ops.FLOOR_MOD, b.cast(b.emit(ops.ITERATION, i64), u64), block_dim), i32))
