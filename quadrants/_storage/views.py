"""`qd.BufferView`: a view of consecutive elements in a 1-D array, whose bounds are passed at each launch."""

import operator
from dataclasses import dataclass
from typing import Any

from quadrants._errors import QuadrantsIndexError, QuadrantsRuntimeTypeError, QuadrantsSyntaxError, also
from quadrants._lang import arithmetic
from quadrants._lang.annotations import NDArray
from quadrants._lang.arrays import index_list
from quadrants._lang.dtypes import i32, i64
from quadrants._lang.iteration import IndexSpace, Loopable
from quadrants._lang.matrix import MatrixPlace
from quadrants._lang.promotion import to_index, to_node
from quadrants._lang.ranges import axis
from quadrants._lang.trace import state, tracing
from quadrants._lang.typing_forms import type_arguments
from quadrants._lang.values import Indexable, Scalar, describe
from quadrants._storage.trees import Placeable


@dataclass(frozen=True)
class BufferViewType:
    """The annotation of a parameter that takes a `BufferView`. With `boundary="clamp"`, indices stay in the view."""

    dtype: Any = None
    boundary: str = "unsafe"

    def __post_init__(self) -> None:
        # This raises if the boundary is not a valid one.
        NDArray(boundary=self.boundary)

    def __call__(self) -> None:
        """Raises. The method exists because `typing` accepts only a callable as a type."""
        raise TypeError("this annotates a parameter; to make a view, slice a qd.ndarray")

    def _bind(self, trace: Any, path: Any, value: Any) -> "BufferView":
        """Binds the array and the two bounds of a view argument, and returns the view that the kernel sees."""
        if not isinstance(value, BufferView):
            raise QuadrantsRuntimeTypeError(
                f"`{path.name}` must be a BufferView, such as a[2:8], not {describe(value)}."
            )
        array = trace.bind(path.then("_arr")._replace(name=path.name), NDArray(self.dtype, 1), value._arr)
        offset, size = (trace.bind(path.then(name), i64 if array._is_wide else i32, None) for name in _BOUNDS)
        view = BufferView(array, offset, size)
        view._clamps = self.boundary == "clamp"
        return view


_BOUNDS = ("_offset", "_size")


class BufferView(Indexable, Loopable):
    """A view of the `size` elements of a 1-D array from `offset` on. Slicing an ndarray makes one.

    As an annotation, it is written `BufferView` or `BufferView[dtype]`. One compiled kernel serves every view.
    """

    _clamps = False
    _is_traced = False  # Whether a kernel made it, as opposed to Python.

    def __init__(self, arr: Any, offset: Any, size: Any) -> None:
        if state.trace:
            self._is_traced = True
        else:
            length = _length(arr)
            offset, size = _checked(offset, size, length)
        self._arr, self._offset, self._size = arr, offset, size

    def __class_getitem__(cls, item: Any) -> BufferViewType:
        return BufferViewType(*type_arguments(item))

    @property
    def offset(self) -> Any:
        """The index in the array of the view's first element."""
        return self._constant("_offset")

    @property
    def size(self) -> Any:
        return self._constant("_size")

    @property
    def shape(self) -> tuple[Any]:
        return (self.size,)

    def _constant(self, name: str) -> Any:
        """Returns the attribute `name`, which is `_offset` or `_size`.

        If a kernel found this view in a Python container, the value is compiled in as a constant, so it gets a guard.
        """
        if state.trace and not self._is_traced:
            state.trace.guard_attribute(self, name)
        return getattr(self, name)

    def _current(self) -> "BufferView":
        """Returns the view that the current code should index.

        If a kernel found this view in a Python container, that is a view whose array and bounds come with each launch.
        """
        return state.trace.current_view(self) if state.trace and not self._is_traced else self

    def get_ndarray(self) -> Any:
        """Returns the whole array."""
        return self._arr

    arr = property(get_ndarray)

    def __repr__(self) -> str:
        return f"<view of {self._size} elements from {self._offset} in {self._arr!r}>"

    def subview(self, offset: Any, size: Any) -> "BufferView":
        """Returns a view of a part of this view. `offset` counts from this view's first element."""
        self = self._current()
        if state.trace:
            self._check((offset >= 0) & (size >= 0) & (offset + size <= self._size), "A subview from ", offset)
        else:
            offset, size = _checked(offset, size, self._size)
        view = BufferView(self._arr, self._offset + offset, size)
        view._clamps = self._clamps
        return view

    def __getitem__(self, key: Any) -> Any:
        if state.trace:
            return self._subscript(key) if isinstance(key, slice) else self._subscript(key).load()
        if not isinstance(key, slice):
            raise TypeError("In Python, a BufferView can only be sliced. For an element, index get_ndarray().")
        if key.step not in (None, 1):
            raise ValueError(f"The step of a BufferView's slice must be 1, not {key.step}.")
        chosen = range(self._size)[key]
        return self.subview(chosen.start, len(chosen))

    def _subscript(self, key: Any) -> Any:
        self = self._current()
        if isinstance(key, slice):
            if key.step is not None:
                raise QuadrantsSyntaxError("In a kernel, the slice of a BufferView cannot have a step.")
            start = 0 if key.start is None else key.start
            return self.subview(start, (self._size if key.stop is None else key.stop) - start)
        if len(indices := index_list(key)) != 1:
            raise QuadrantsIndexError(f"A BufferView has 1 dimension, but got {len(indices)} indices.")
        index = Scalar(to_index(indices[0]))
        if self._clamps:
            index = arithmetic.maximum(arithmetic.minimum(index, self._size - 1), 0)
        self._check(arithmetic.ge(index, 0) & arithmetic.lt(index, self._size), "Index ", index)
        place = self._arr._subscript(index + self._offset)
        if self._clamps and isinstance(place, MatrixPlace):
            return MatrixPlace(place.shape, place.at, clamps=True)
        return place

    def _check(self, fits: Any, what: str, value: Any) -> None:
        """Emits a check that fails the launch unless `fits`, if bounds are being checked."""
        if (trace := tracing()).config.checks_bounds:
            value, offset, size = map(to_index, (value, self._offset, self._size))
            where = " is out of range for a BufferView (offset=", offset, ", size=", size, ")."
            trace.check(to_node(fits), what, value, *where)

    def _index_space(self) -> IndexSpace:
        return IndexSpace([axis(0, self._current()._size)])


def view_type(annotation: Any) -> BufferViewType | None:
    """Returns the type of a parameter that takes a view, or None for any other annotation."""
    if isinstance(annotation, BufferViewType):
        return annotation
    return BufferViewType() if type(annotation) is type and issubclass(annotation, BufferView) else None


def _length(array: Any) -> int:
    """Returns the length of the array under a view, and raises unless it is a 1-D array that is no field or view."""
    shape = getattr(array, "shape", None)
    if shape is None or len(shape) != 1 or isinstance(array, (BufferView, Placeable)):
        got = describe(array) + (f" of shape {shape}" if shape is not None else "")
        raise TypeError(f"A BufferView needs a qd.ndarray of 1 dimension, not {got}.")
    return int(shape[0])


def _checked(offset: Any, size: Any, length: int) -> tuple[int, int]:
    offset, size = operator.index(offset), operator.index(size)
    if min(offset, size) < 0 or offset + size > length:
        raise also(ValueError, IndexError)(f"offset={offset} and size={size} are out of range for {length} elements.")
    return offset, size
