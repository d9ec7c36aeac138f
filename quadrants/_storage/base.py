"""`Storage`, the base class of fields and ndarrays: indexing, filling and copying, from Python and in kernels."""

import functools
import math
import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from quadrants import _hooks, _missing_dtypes, _session
from quadrants._devices.base import Array
from quadrants._errors import QuadrantsIndexError, QuadrantsRuntimeError, QuadrantsTypeError, also, wrong_index_count
from quadrants._lang.arrays import IndexMapping, index_list
from quadrants._lang.dtypes import PUBLIC, DataType
from quadrants._lang.iteration import IndexSpace, Loopable
from quadrants._lang.loops import open_loop
from quadrants._lang.matrix import MatrixPlace, broadcast, make
from quadrants._lang.trace import check_changeable, state, tracing
from quadrants._lang.values import NUMBERS, Described, Indexable, Place, describe
from quadrants._storage import memory
from quadrants._storage.companions import Companions
from quadrants._storage.exchange import InteropMethods
from quadrants._storage.forms import ArrayForm, descriptor_of, form_of
from quadrants._storage.memory import Shape
from quadrants._storage.nested_mapping import NestedMapping
from quadrants._storage.sparsity import SparseMapping
from quadrants_codegen.ir.types import Type

_BadIndex = also(QuadrantsIndexError, AssertionError)
_LARGEST_FLOAT = {16: 65504.0, 32: float(np.finfo(np.float32).max), 64: sys.float_info.max}
_LEAST_TILED = 1 << 17  # For fewer scalars, NumPy's `fill` is as fast as repeating a tile.
_ADDED_BY_A_LIBRARY = 2  # The value of `dtype.isbuiltin` for a dtype that is not NumPy's own.
_LARGEST_EXACT = 2**24  # Every integer up to this is an f32.

# What the fast path of `_physical_index` needs. The first list has the indices that each logical axis allows. The
# second describes each physical axis as a digit of an index, by its logical axis, that axis's first index, the digit's
# unit and its extent. It is empty if logical indices are physical ones, or if only the mapping can convert them.
_Indexing = tuple[list[range], list[tuple[int, int, int, int]]]


class Storage(Companions, InteropMethods, Indexable, Loopable, Described):
    """An array of scalars, vectors or matrices that Quadrants manages: a field or an ndarray.

    `_array` is the physical array, whose last axes are those of an element. It is None before the storage is placed,
    and after it is freed.
    """

    __slots__ = ("_descriptor",)  # The native executor reads a slot many times faster than an attribute.

    _is_fixed: bool  # True for a field, since kernels are compiled for a field's extents.
    _layout: Any = None  # The `StorageLayout` that it was given, if any.
    _indexing: _Indexing | None = None  # The cache of `_find_indexing`, which Python's first indexing fills.
    _sparse: SparseMapping | None = None  # The same as `_mapping`, if the storage lies in a sparse node.
    _variable: Any = None  # Automatic differentiation caches its description of `_array` here.

    def __init__(self, type: Type, element_shape: Shape, name: str = "") -> None:
        if not isinstance(type, Type):
            raise TypeError(f"{self.__class__.__name__} is not called directly. Use qd.field or qd.ndarray.")
        self._type, self._element_shape, self._name = type, element_shape, name
        self._array: Array | None = None
        self._form: ArrayForm | None = None
        self._descriptor: bytes | None = None  # The native executor reads this in place of `_array` and `_form`.
        self._shape: Shape | None = None
        self._mapping: IndexMapping | None = None
        self._offset: Shape | None = None
        self._why_empty = "has no shape yet: give it one, or place it with qd.root.dense(...).place(...)"

    @classmethod
    def _blank(cls, type: Type, element_shape: Shape) -> Any:
        """Returns an instance that has no memory yet, without running the constructor of its class."""
        made = cls.__new__(cls)
        Storage.__init__(made, type, element_shape)
        return made

    def _attach(
        self, array: Array, mapping: IndexMapping | None = None, offset: Shape | None = None, pitch: int | None = None
    ) -> None:
        """Makes `array` this storage's physical array. The session will release it at `qd.reset()`."""
        extents = array.shape[: len(array.shape) - len(self._element_shape)]
        self._array, self._mapping = array, mapping
        self._offset = offset if offset and any(offset) else None
        self._shape = mapping.shape(extents) if mapping else extents
        if isinstance(mapping, SparseMapping):
            self._sparse = mapping
        self._form = form_of(array, len(self._element_shape), self._is_fixed, mapping, self._offset, pitch)
        self._descriptor = descriptor_of(array, self._form)
        self._indexing = self._variable = None
        _session.current().own(self)

    def _release(self, why: str = "was freed by qd.reset() or a later qd.init(): allocate it again") -> None:
        """Drops the memory. `why` completes the message of the error that any later use raises."""
        self._array = self._form = self._descriptor = self._variable = None
        self._why_empty = why

    def _live(self) -> Array:
        """Returns the physical array, or raises if the storage has not been placed or has been freed."""
        if _hooks.listener and self._is_fixed and not state.trace:
            _hooks.listener.before_use()
        if self._array is None:
            raise QuadrantsRuntimeError(f"This {self._kind} {self._why_empty}.")
        return self._array

    @property
    def dtype(self) -> DataType:
        """The type of each scalar."""
        return PUBLIC[self._type]

    @property
    def shape(self) -> Any:
        """The extent of each axis, without the axes of a vector or matrix element."""
        if self._shape is None:
            self._live()
        return self._shape

    @property
    def layout(self) -> Any:
        """The order of the axes in memory from the outermost, or the layout object. It is None for row-major order."""
        return self._mapping and (self._mapping.permutation or self._layout)

    def __repr__(self) -> str:
        element = f"{'x'.join(map(str, self._element_shape))} " if self._element_shape else ""
        return f"<{self._kind} of {element}{self._type}, shape {self._shape}>"

    def __iter__(self) -> NoReturn:
        raise NotImplementedError(
            f"A {self._kind} is looped over by a `for` in a kernel, and by nothing else. If the function lacks "
            "@qd.kernel or @qd.func, add that. In Python, use to_numpy()."
        )

    # ------------------------------------------------------------ in kernels

    def _subscript(self, key: Any) -> Place:
        view = tracing().view_of(self)
        return (self._sparse and self._sparse.list_at(self, key)) or view._subscript(key)

    def _index_space(self) -> IndexSpace:
        view = tracing().view_of(self)
        return self._sparse.index_space(self) if self._sparse else view._index_space()

    # ------------------------------------------------------------ one element

    def __getitem__(self, key: Any) -> Any:
        if state.trace:
            return self._subscript(key).load()
        index, array = self._physical_index(key), self._live()
        if _hooks.intercepting:
            _hooks.before_read(self, index)
        cell = self._sparse.locate(index, False) if self._sparse else index
        element = array[cell] if isinstance(array, np.ndarray) else memory.read(memory.part(array, cell))
        if not self._element_shape:
            return element.item()
        return make(element.ravel().tolist(), self._element_shape, self._type, self._place_at(index))

    def __setitem__(self, key: Any, value: Any) -> None:
        if state.trace:
            self._subscript(key).store(value)
        elif _hooks.intercepting:
            index = self._physical_index(key)
            _hooks.assign(self, index, functools.partial(self._write, index, value, self._element_shape))
        else:
            self._write(self._physical_index(key), value, self._element_shape)

    def _write(self, index: Shape, value: Any, shape: Shape) -> None:
        """Stores `value` at a `_physical_index`, and activates a sparse cell. `shape` is that of the value."""
        array = self._live()
        if self._sparse:
            self._converted(value, shape)  # A value that is refused activates nothing.
            # Activation may grow the pool, which gives the field a new array.
            index, array = self._sparse.locate(index, True), self._live()
        if _hooks.intercepting:
            self._before_write(index)
        if not isinstance(array, np.ndarray) or (self._form and self._form.is_pytorch):
            memory.write(memory.part(array, index), self._converted(value, shape))
        elif _fits(value, self._type):
            array[index] = value
        else:
            array[index] = self._converted(value, shape)

    def _before_write(self, index: Shape = ()) -> None:
        """Tells a tape, or any other interceptor, that Python is about to write at `index`, or everywhere."""
        if interceptor := _hooks.interceptor.get():
            interceptor.before_write(self, index)

    def _located(self, index: Shape) -> Shape:
        """Returns where in `_array` an element lies now, given its `_physical_index`. Only sparse elements move."""
        return self._sparse.locate(index, False) if self._sparse and index else index

    def _load_scalar(self, index: Shape) -> Any:
        return memory.read(memory.part(self._live(), self._located(index))).item()

    def _check_scalar(self, value: Any) -> None:
        """Raises if `value` cannot be stored as one scalar."""
        if not _fits(value, self._type):
            self._converted(value, ())

    def _host_place(self, key: Any) -> Place:
        """Returns the place of the element that `key` names, for use outside kernels."""
        return self._place_at(self._physical_index(key))

    def _place_at(self, index: Shape) -> Place:
        if not self._element_shape:
            return HostCell(self, index)
        return MatrixPlace(self._element_shape, lambda entry: HostCell(self, index + entry), type=self._type)

    def _physical_index(self, key: Any) -> Shape:
        """Returns the index in `_array` of the element that `key` names. A sparse field keeps the logical index.

        Python programs read and write elements in loops, so plain ints that are in bounds take a fast path.
        """
        ranges, digits = self._indexing or self._find_indexing()
        if type(key) is tuple:
            plain = key
        else:
            plain = () if key is None else (key,)
        if len(plain) != len(ranges):
            return self._checked_index(key)
        for k, allowed in zip(plain, ranges):
            if type(k) is not int or k not in allowed:
                return self._checked_index(key)
        if digits:
            return tuple([(plain[axis] - first) // unit % extent for axis, first, unit, extent in digits])
        return tuple(self._mapping.physical(self._from_zero(plain))) if self._mapping else plain

    def _find_indexing(self) -> _Indexing:
        """Computes and caches `_indexing`."""
        shape, mapping = self.shape, self._mapping
        firsts, digits = self._offset or (0,) * len(shape), []
        if isinstance(mapping, NestedMapping) or (self._offset and not mapping):
            axes = mapping.axes if isinstance(mapping, NestedMapping) else range(len(shape))
            levels = list(zip(axes, self._live().shape))
            for position, (axis, extent) in enumerate(levels):
                unit = math.prod(inner for other, inner in levels[position + 1 :] if other == axis)
                digits.append((axis, firsts[axis], unit, extent))
        self._indexing = [range(first, first + extent) for first, extent in zip(firsts, shape)], digits
        return self._indexing

    def _from_zero(self, indices: Sequence[int]) -> Sequence[int]:
        """Returns logical indices with the field's offset subtracted."""
        return list(map(operator.sub, indices, self._offset)) if self._offset else indices

    def _checked_index(self, key: Any) -> Shape:
        """Does the work of `_physical_index` for any kind of key, more slowly, and raises the error for a bad key."""
        indices = self._from_zero(checked_indices(key, self._kind, self._shape or (), self._offset))
        return tuple(self._mapping.physical(indices) if self._mapping else indices)

    def _converted(self, value: Any, shape: Shape) -> NDArray[Any]:
        """Returns one element as a NumPy array, converted as a kernel would, from Python's full precision."""
        if isinstance(value, np.ndarray) and not value.ndim:
            value = value.item()
        kind = self._type
        is_flat = type(value) in (list, tuple) and shape == (len(value),) and all(_fits(each, kind) for each in value)
        if is_flat:
            return np.array(value, kind.dtype)
        entries = [each if _fits(each, kind) else self._converted_entry(each) for each in broadcast(value, shape)]
        return np.array(entries, kind.dtype).reshape(shape)

    def _converted_entry(self, value: Any) -> Any:
        if not isinstance(value, NUMBERS):
            cause = f"This {self._kind} holds {self._type}, and cannot be given {describe(value)}."
            raise QuadrantsTypeError(cause + _missing_dtypes.for_value(value))
        return self._type.convert(value)

    # ------------------------------------------------------------ all elements

    def fill(self, val: Any) -> None:
        """Sets every element to `val`. A scalar stands for each entry of a vector or matrix."""
        if state.trace:
            with open_loop(self._index_space()) as indices:
                self._subscript(indices).store(val)
        elif self._sparse:
            element = self._converted(val, self._element_shape)
            self._before_write()
            self._sparse.assign(self._live(), element)
        elif self._mapping and not self._mapping.is_dense:  # Padding stays zero.
            element = self._converted(val, self._element_shape)
            self.from_numpy(np.broadcast_to(element, self.shape + self._element_shape))
        else:
            array = self._live()
            watched = _hooks.intercepting or (self._form and self._form.is_pytorch)  # By a tape, or by autograd.
            if isinstance(array, np.ndarray) and array.size < _LEAST_TILED and not watched and _fits(val, self._type):
                array.fill(val)
                return
            element = self._converted(val, self._element_shape)
            self._before_write()
            memory.write(array, element)

    def _logical_view(self) -> Array | None:
        return logical_view(self._live(), self._mapping)

    def to_numpy(self, dtype: Any = None, *, copy: bool | None = True) -> NDArray[Any]:
        """Returns a copy of the contents. `copy=False` asks for a view, which needs storage on the host."""
        return self._values(dtype, copy)

    def _values(self, dtype: Any, copy: bool | None) -> NDArray[Any]:
        """Implements `to_numpy`, whose arguments differ between subclasses. `copy=None` copies only if it must."""
        self._refuse_in_kernel("to_numpy")
        if _hooks.intercepting:
            _hooks.before_read(self, None)
        view = self._logical_view()
        if dtype is None:
            wanted = self._type.dtype
        else:
            wanted = dtype._type.dtype if isinstance(dtype, DataType) else np.dtype(dtype)
        if not copy and isinstance(view, np.ndarray) and wanted == view.dtype:
            return view.view()
        if copy is False:
            raise ValueError("to_numpy(copy=False) needs storage on the host, its own dtype, and a strided layout.")
        values = logical_values(self._live(), self._mapping, self._shape or ()) if view is None else memory.read(view)
        # `values` can be returned as it is only if it is already a copy.
        is_ready = values is not view and values.dtype == wanted and values.flags.c_contiguous
        return values if is_ready else memory.packed(values, wanted)

    def from_numpy(self, arr: NDArray[Any]) -> None:
        """Copies in an array of the same shape, converting its dtype.

        If the elements are vectors or matrices, the two shapes may differ in axes of length 1.
        """
        self._refuse_in_kernel("from_numpy")
        view = self._logical_view()
        arr = checked_array(arr, self._kind, self._shape or (), self._element_shape)
        shape = (self._shape or ()) + self._element_shape
        self._before_write()
        if self._sparse:
            self._sparse.assign(self._live(), np.asarray(arr).reshape(shape))
        elif view is None and isinstance(self._mapping, NestedMapping):
            memory.write(self._live(), self._mapping.in_physical_order(np.asarray(arr).reshape(shape)))
        elif view is None:
            # The array is read first, so that its padding is written back unchanged.
            view, physical = self._live(), memory.read(self._live())
            physical[_every_index(self._mapping, self._shape or ())] = arr.reshape(shape)
            memory.write(view, physical)
        else:
            memory.write(view, arr.reshape(shape))

    def copy_from(self, other: Any) -> None:
        """Copies in a field, or for an ndarray another ndarray, of the same shape, converting its dtype."""
        if getattr(other, "_is_fixed", None) is not self._is_fixed:
            raise also(TypeError, AssertionError)(
                f"A {self._kind} copies from a {self._kind}, not from {describe(other)}. Use from_numpy."
            )
        check_same_shapes(self, other)
        if not isinstance(other, Storage):  # The source is a quantised field.
            return other._copy(self, other)  # type: ignore[no-any-return]
        target, source = self._logical_view(), other._logical_view()
        # Equal mappings keep each element at the same place, so the physical arrays can be copied directly.
        if isinstance(self._mapping, NestedMapping) and self._mapping == other._mapping:
            target, source = self._live(), other._live()
        if self._sparse and not state.trace:
            self._sparse.activate(other._sparse)
        if not state.trace and (interceptor := _hooks.interceptor.get()) and interceptor.copy(self, other):
            return
        if self._sparse and other._sparse and not state.trace:
            self._before_write()
            self._sparse.copy(self, other)
        elif target is None or source is None or state.trace:
            self.from_numpy(other._values(None, None))
        else:
            self._before_write()
            memory.write(target, source)

    def _refuse_in_kernel(self, method: str) -> None:
        if state.trace:
            raise QuadrantsTypeError(f"`{method}` cannot be called inside a kernel. Index the {self._kind} instead.")


def checked_indices(key: Any, kind: str, shape: Shape, offset: Shape | None) -> list[int]:
    """Returns the logical indices that a key from Python names, and raises unless they are integers within bounds.

    `kind` is what messages call the storage.
    """
    given = index_list(key.tolist() if isinstance(key, np.ndarray) else key)
    try:
        indices = list(map(operator.index, given))
    except TypeError:
        raise TypeError(f"A {kind} is indexed with integers, not {key!r}. To slice, use to_numpy().") from None
    if len(indices) != len(shape):
        hint = "" if shape else " Its one element has the index None."
        raise _BadIndex(wrong_index_count(f"This {kind}", len(shape), len(indices)) + hint)
    from_zero = list(map(operator.sub, indices, offset)) if offset else indices
    if indices and (min(from_zero) < 0 or any(map(operator.ge, from_zero, shape))):
        first = f", whose first index is {offset}" if offset else ""
        raise _BadIndex(f"Index {tuple(indices)} is out of bounds for a {kind} of shape {shape}{first}.")
    return indices


def check_same_shapes(target: Any, source: Any) -> None:
    """Raises unless the two sides of a `copy_from` have the same shape, and elements of the same shape."""
    if source.shape != target.shape:
        raise also(ValueError, AssertionError)(f"copy_from needs the shape {target.shape}, not {source.shape}.")
    if source._element_shape != target._element_shape:
        raise QuadrantsTypeError(f"The elements of {source!r} do not fit those of {target!r}.")


def checked_array(arr: Any, kind: str, shape: Shape, element_shape: Shape) -> NDArray[Any]:
    """Checks the dtype and the shape of the argument of `from_numpy`, and returns it in one of NumPy's own dtypes.

    `kind` is what messages call the storage.
    """
    if not isinstance(arr, np.ndarray):
        raise TypeError(f"from_numpy needs a NumPy array, not {describe(arr)}.")
    if arr.dtype.isbuiltin == _ADDED_BY_A_LIBRARY and np.can_cast(arr.dtype, np.float32):  # For example, bfloat16.
        arr = arr.astype(np.float32)
    if arr.dtype.kind not in "biuf":
        advice = _missing_dtypes.for_array(arr.dtype)
        raise TypeError(f"from_numpy needs bools, integers or floats, not {arr.dtype}.{advice}")
    shape += element_shape
    if arr.shape != shape and not (element_shape and _without_ones(arr.shape) == _without_ones(shape)):
        raise ValueError(f"This {kind} needs an array of shape {shape}, not {arr.shape}.")
    return arr  # type: ignore[no-any-return]


def _without_ones(shape: Shape) -> list[int]:
    return [extent for extent in shape if extent != 1]


def _fits(value: Any, kind: Type) -> bool:
    """Returns whether `value` is a plain number that NumPy stores as a kernel would, and without a warning."""
    given = type(value)
    if given is float or given is np.float64:
        return kind.is_float and bool(abs(value) <= _LARGEST_FLOAT[kind.bits])
    if given is int:
        return abs(value) <= min(_LARGEST_FLOAT[kind.bits], _LARGEST_EXACT) if kind.is_float else kind.holds(value)
    return given is kind.numpy


def logical_view(array: Array, mapping: IndexMapping | None) -> Array | None:
    """Returns a view of `array` with its axes in logical order, or None if strides cannot express the mapping."""
    if mapping is None:
        return array
    return None if mapping.permutation is None else memory.untransposed(array, mapping.permutation)


def logical_values(array: Array, mapping: IndexMapping | None, shape: Shape) -> NDArray[Any]:
    """Returns a copy in logical order of an array that has no `logical_view`. `shape` is without an element's axes."""
    if isinstance(mapping, SparseMapping):
        return mapping.values(array)
    physical = memory.read(array)
    if not isinstance(mapping, NestedMapping):
        return np.asarray(physical[_every_index(mapping, shape)])
    values = np.empty(shape + physical.shape[len(mapping.axes) :], physical.dtype)
    memory.write(mapping.in_physical_order(values), physical)
    return values


def _every_index(mapping: IndexMapping | None, shape: Shape) -> tuple[Any, ...]:
    """Returns a NumPy index that gathers every element from the physical array, in logical order."""
    assert mapping
    return tuple(np.broadcast_arrays(*mapping.physical(np.indices(shape, sparse=True))))


@dataclass(eq=False)
class HostCell(Place):
    """The place of one scalar of an element in Python, through which `x[i].y = 1` reaches the storage."""

    storage: Any  # A `Storage`, or a field of quantised scalars, which also has the methods that are called below.
    index: Shape

    def load(self) -> Any:
        return self.storage._load_scalar(self.index)

    def store(self, value: Any) -> None:
        check_changeable(None)
        self.storage._write(self.index, value, ())

    def check(self, value: Any) -> None:
        self.storage._check_scalar(value)


class MatrixElements:
    """A mixin that gives `n` and `m` to storage whose elements are vectors or matrices."""

    _element_shape: Shape

    @property
    def n(self) -> int:
        """The number of rows of an element, or its length."""
        return self._element_shape[0]

    @property
    def m(self) -> int:
        """The number of columns of an element."""
        return self._element_shape[1] if len(self._element_shape) == 2 else 1


def integers(values: Any, what: str) -> Shape:
    """Returns an integer, or a sequence of integers, as a tuple. `what` names the argument in the error."""
    try:
        is_one = not isinstance(values, Sequence) and not getattr(values, "ndim", 0)
        return tuple(map(operator.index, [values] if is_one else values))
    except TypeError:
        cause = f"{what} must be an integer or a tuple of integers, not {values!r}."
        raise also(QuadrantsRuntimeError, TypeError)(cause) from None


def checked_extents(shape: Any) -> Shape:
    """Returns a `shape` argument as a tuple of positive integers."""
    extents = integers(shape, "shape")
    if any(extent < 1 for extent in extents):
        raise also(QuadrantsRuntimeError, ValueError)(f"Each extent of a shape must be positive, not {extents}.")
    return extents
