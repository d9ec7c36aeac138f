"""`qd.local_array`: arrays that are declared inside a kernel, and are private to a thread as its variables are."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from quadrants._errors import QuadrantsIndexError, QuadrantsTypeError, QuadrantsUnsupportedError
from quadrants._lang.arrays import ArrayView, ElementShape
from quadrants._lang.dtypes import scalar_type
from quadrants._lang.matrix_parts import clamped, indices_of
from quadrants._lang.matrix_type import MatrixType
from quadrants._lang.places import Cell
from quadrants._lang.struct import StructType, members_of
from quadrants._lang.struct_arrays import StructArrayView
from quadrants._lang.trace import MAX_LOCAL_BYTES, ParallelLoopState, tracing
from quadrants._lang.values import SCALARS, Scalar, constant
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Node, const
from quadrants_codegen.ir.types import i32

_UNNAMED = "local_array"
# A fill of up to this many scalars is unrolled, so that an array with only constant indices can stay in registers.
_MOST_UNROLLED = 16


@dataclass(eq=False, repr=False)
class LocalArray(ArrayView):
    """A local array of scalars, vectors or matrices."""

    _kind = "local array"

    _loop: ParallelLoopState | None = None  # The parallel loop in which the array was declared.

    def _cell(self, indices: tuple[Node, ...]) -> Cell:
        return Cell(self._buffer, indices, self._loop)

    def _checked(self, given: list[Node], indices: list[Node]) -> list[Node]:
        """Checks the indices as for a vector: a bad constant is an error, and a runtime index is always clamped."""
        trace, shape = tracing(), self.shape
        for index, extent in zip(indices, shape):
            if index.op is ops.CONST and not 0 <= int(index.attr) < extent:
                raise QuadrantsIndexError(
                    f"Index {int(index.attr)} is out of bounds for `{self._buffer.name}`, of shape {shape}."
                )
        if trace.config.checks_bounds or trace.target.name == "python":
            self._check(given, indices)
        return list(map(clamped, indices, shape))

    def _name_after(self, variable: str) -> None:
        first, dot, members = self._buffer.name.partition(".")
        if first == _UNNAMED:
            self._buffer.name = variable + dot + members

    def fill(self, val: Any) -> None:
        """Sets every element, in a loop that is never parallel."""
        if self._buffer.cells <= _MOST_UNROLLED:
            for index in indices_of(self.shape):
                self[index] = val
        else:
            with _serial_loops(self.shape) as counters:
                self[counters] = val


class LocalStructArray(StructArrayView):
    """A local array of structs, which is a local array for each member."""

    _kind = "local array"

    def _name_after(self, variable: str) -> None:
        self._name = variable if self._name == _UNNAMED else self._name
        for name in self._struct_type._annotations:
            self._member(name)._name_after(variable)

    def fill(self, val: Any) -> None:
        """Sets every element to a struct, or every scalar to one number."""
        names = self._struct_type._annotations
        for name, value in zip(names, [val] * len(names) if isinstance(val, SCALARS) else members_of(val, names)):
            type(member := self._member(name)).fill(member, value)  # It may have a member that is called `fill`.


@contextmanager
def _serial_loops(shape: Sequence[int]) -> Iterator[list[Scalar]]:
    b = tracing().b
    with ExitStack() as loops:
        yield [Scalar(loops.enter_context(b.count(const(i32, 0), const(i32, extent)))) for extent in shape]


def local_array(dtype: Any, shape: int | Sequence[int]) -> Any:
    """Returns a zeroed array of scalars, vectors, matrices or structs, inside a kernel or a func.

    The array takes runtime indices, but `shape` must be known while compiling. In a parallel loop, each iteration has
    an array of its own.
    """
    trace = tracing("qd.local_array")
    extents = tuple(map(constant, shape if isinstance(shape, (tuple, list)) else [shape]))
    if not all(type(extent) is int and extent > 0 for extent in extents):
        raise QuadrantsTypeError(
            f"The shape of a local array must be positive integers that are known while compiling, not {extents}. "
            "Choose an upper limit, and keep the count in a variable."
        )
    start = trace.variable_bytes
    made = _allocate(_UNNAMED, dtype, extents)
    if (size := trace.variable_bytes - start) > MAX_LOCAL_BYTES:
        raise QuadrantsUnsupportedError(
            f"This local array has {size:,} bytes, which exceeds the limit of {MAX_LOCAL_BYTES >> 10} KiB for a "
            "kernel. Keep large data in a field or an ndarray."
        )
    # `made.fill` would find a struct's member of that name first.
    type(made).fill(made, 0)
    return made


def _allocate(name: str, dtype: Any, extents: tuple[int, ...]) -> Any:
    """Returns a new local array without setting its elements. For a struct, it allocates an array for each member."""
    if isinstance(dtype, StructType):
        if not dtype.members:
            raise QuadrantsTypeError("A local array cannot hold structs that have no members.")
        members = {key: _allocate(f"{name}.{key}", member, extents) for key, member in dtype.members.items()}
        return LocalStructArray(name, dtype, members.__getitem__)
    trace = tracing()
    type, element = (dtype._leaves()[0], dtype._shape) if isinstance(dtype, MatrixType) else (scalar_type(dtype), ())
    trace.variable_bytes += math.prod(extents + element) * type.size
    return LocalArray(Buffer(name, type, Space.LOCAL, extents + element), ElementShape(element), _loop=trace.parallel)
