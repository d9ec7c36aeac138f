"""`SparseMatrixBuilder`, to which kernels append triplets: a row, a column and a value.

The builder has three arrays and a counter on the device. `A[i, j] += v` reserves an index with an atomic add on the
counter, and stores its triplet there.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from numpy.typing import NDArray

from quadrants._errors import QuadrantsIndexError, QuadrantsRuntimeError, QuadrantsSyntaxError, QuadrantsTypeError
from quadrants._lang import arithmetic
from quadrants._lang.arrays import index_list
from quadrants._lang.atomics import AtomicUpdate, atomic_add
from quadrants._lang.dtypes import f32, i32, u32
from quadrants._lang.functions import cast
from quadrants._lang.iteration import Loopable
from quadrants._lang.promotion import to_index, to_node
from quadrants._lang.trace import state, tracing
from quadrants._lang.values import SCALARS, Described, Indexable, Place, Scalar, describe
from quadrants._storage import memory
from quadrants._storage.ndarray import ScalarNdarray
from quadrants.linalg._arguments import LARGEST_INDEX, checked_count, checked_dtype, checked_format
from quadrants.linalg._matrix import SparseMatrix
from quadrants.linalg._pattern import Assembler
from quadrants.linalg._scipy import scipy
from quadrants_codegen.ir import ops

# The cells of `_status`. The count may wrap around, so an overflow has its own flag.
_COUNT, _HAS_OVERFLOWED = range(2)


# As a dataclass, it reaches a kernel member by member, so one compiled kernel serves every builder of a dtype.
@dataclass(init=False, repr=False, eq=False)
class SparseMatrixBuilder(Indexable, Loopable, Described):
    """Collects the entries of a sparse matrix. In a kernel, each `A[i, j] += v` or `A[i, j] -= v` adds one triplet.

    The builder has room for `max_num_triplets` triplets of a row, a column and a value, and `build` sums them into a
    matrix. Annotate a kernel's parameter for it with this class, or with `qd.types.sparse_matrix_builder()`.
    """

    _kind = "SparseMatrixBuilder"

    num_rows: int
    num_cols: int
    _capacity: int
    _status: Any
    _rows: Any
    _columns: Any
    _values: Any

    def __init__(
        self,
        num_rows: Any = None,
        num_cols: Any = None,
        max_num_triplets: int = 0,
        dtype: Any = f32,
        storage_format: str = "col_major",
    ) -> None:
        self.num_rows = checked_count(num_rows, "num_rows")
        self.num_cols = checked_count(num_rows if num_cols is None else num_cols, "num_cols")
        self.dtype = checked_dtype(dtype, "a SparseMatrixBuilder")
        self._assembler = Assembler((self.num_rows, self.num_cols), checked_format(storage_format))
        self._capacity = checked_count(max_num_triplets, "max_num_triplets")
        self._status = ScalarNdarray(u32, 2)
        self._rows, self._columns, self._values = (
            ScalarNdarray(type, max(self._capacity, 1)) for type in (i32, i32, self.dtype)
        )

    def build(self, dtype: Any = f32, _format: str = "CSR") -> SparseMatrix:
        """Sums the triplets into a matrix, which has the builder's own dtype and format. The arguments have no effect.

        This empties the builder, even when it raises because of too many triplets or an index out of range.
        """
        _refuse_in_kernel("build")
        count, has_overflowed = self._status.to_numpy(copy=None).tolist()
        scipy("sparse")  # If SciPy is missing, this raises before the triplets are lost.
        self._status.fill(0)
        if has_overflowed:
            raise QuadrantsRuntimeError(
                f"This SparseMatrixBuilder was given {count} triplets, but has max_num_triplets={self._capacity}. "
                "Each += or -= takes one triplet, also for an entry that already has one."
            )
        return SparseMatrix._of(*self._assembler.assemble(*self._triplets(count)))

    def print_triplets(self) -> None:
        """Prints the triplets that the builder holds, in the order of their arrival."""
        _refuse_in_kernel("print_triplets")
        count = self._status[_COUNT]
        print(f"n={self.num_rows}, m={self.num_cols}, num_triplets={count} (max={self._capacity})")
        for row, column, value in zip(*self._triplets(min(count, self._capacity))):
            print(f"[{row}, {column}] = {str(float(str(value))).removesuffix('.0')}")

    def _triplets(self, count: int) -> list[NDArray[Any]]:
        arrays = self._rows, self._columns, self._values
        return [memory.read(memory.window(array._live(), [(0, count)])) for array in arrays]

    # ------------------------------------------------------------ in kernels

    def _subscript(self, key: Any) -> Place:
        if len(indices := index_list(key)) != 2:
            raise QuadrantsIndexError(f"A SparseMatrixBuilder has 2 dimensions, but got {len(indices)} indices.")
        return _BuilderEntry(self, *(Scalar(to_index(index)) for index in indices))

    def _index_space(self) -> NoReturn:
        _refuse("be looped over")

    def _append(self, row: Scalar, column: Scalar, value: Any) -> None:
        """Emits the code that appends one triplet.

        A check that can fail would keep the CPU from batching the atomic adds, so outside debug mode the checks are
        left to `build`.
        """
        trace = tracing()
        if trace.config.checks_bounds:
            self._check(row, column)
        slot = atomic_add(self._status[_COUNT], 1)
        fits = slot < cast(self._capacity, u32)
        with trace.b.when(to_node(fits)):
            self._rows[slot], self._columns[slot], self._values[slot] = _narrowed(row), _narrowed(column), value
        with trace.b.when(to_node(fits == 0)):
            self._status[_HAS_OVERFLOWED] = 1

    def _check(self, row: Scalar, column: Scalar) -> None:
        fits = (row >= 0) & (row < self.num_rows) & (column >= 0) & (column < self.num_cols)
        shape = to_index(self.num_rows), ", ", to_index(self.num_cols)
        where = ") is out of bounds for a sparse matrix of shape (", *shape, ")."
        tracing().check(to_node(fits), "Index (", row.node, ", ", column.node, *where)


class _BuilderEntry(Place):
    """The place `A[i, j]` of a builder in a kernel, which supports only `+=` and `-=`."""

    def __init__(self, builder: SparseMatrixBuilder, row: Scalar, column: Scalar) -> None:
        self.builder, self.row, self.column = builder, row, column

    def load(self) -> NoReturn:
        _refuse("be read")

    def store(self, value: Any) -> NoReturn:
        _refuse("be assigned to")

    def update(self, change: Callable[..., Any], *operands: Any) -> None:
        if not (
            isinstance(change, AtomicUpdate) and change.is_assignment and change.op in (ops.ATOMIC_ADD, ops.ATOMIC_SUB)
        ):
            _refuse("be updated in this way")
        if not isinstance(operands[0], SCALARS):
            raise QuadrantsTypeError(f"An entry of a sparse matrix is a scalar, not {describe(operands[0])}.")
        value = cast(operands[0], self.builder._values.dtype)
        self.builder._append(self.row, self.column, -value if change.op is ops.ATOMIC_SUB else value)


def _refuse(use: str) -> NoReturn:
    raise QuadrantsSyntaxError(
        f"A SparseMatrixBuilder cannot {use}. Only operations '+=' and '-=' are supported on sparse matrices."
    )


def _refuse_in_kernel(method: str) -> None:
    if state.trace:
        raise QuadrantsSyntaxError(f"`{method}` cannot be called inside a kernel. Call it after the launch.")


def _narrowed(index: Scalar) -> Any:
    """Converts an index to i32. A 64-bit index is clamped first, so that it cannot wrap around into the valid range."""
    if index.node.type.bits == 64:
        index = arithmetic.minimum(index, LARGEST_INDEX)
        index = arithmetic.maximum(index, -LARGEST_INDEX) if index.node.type.is_signed else index
    return cast(index, i32)
