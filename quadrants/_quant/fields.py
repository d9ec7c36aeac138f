"""Fields of quantised scalars, vectors and matrices.

They have the interface of ordinary fields, but no memory of their own: each scalar entry is a member of a `Packing`.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from quadrants._errors import QuadrantsRuntimeError, also
from quadrants._lang.arrays import ArrayView, index_list
from quadrants._lang.dtypes import DataType
from quadrants._lang.iteration import IndexSpace, Loopable
from quadrants._lang.loops import open_loop
from quadrants._lang.matrix import broadcast
from quadrants._lang.promotion import to_index
from quadrants._lang.trace import state, tracing
from quadrants._lang.values import Described, Indexable, Place, Scalar, describe
from quadrants._quant import host, transfers
from quadrants._quant.formats import QuantFormat
from quadrants._quant.members import PackedMember
from quadrants._quant.nodes import PackedNode
from quadrants._quant.packing import Location, Packing
from quadrants._quant.places import QuantCell, QuantMatrixPlace
from quadrants._services import Services
from quadrants._storage.base import HostCell, MatrixElements, Storage, check_same_shapes, checked_array, checked_indices
from quadrants._storage.companions import Companions
from quadrants._storage.exchange import InteropMethods
from quadrants._storage.field import MatrixField, ScalarField, checked_entry
from quadrants._storage.memory import Shape
from quadrants._storage.sparsity import list_at
from quadrants._storage.trees import Placeable
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.types import Type, i32, i64

_WAYS_TO_PLACE = "place it in a quant_array, or in a qd.BitpackedFields that is then placed in a node"


class QuantField(Companions, InteropMethods, Placeable, Indexable, Loopable, Described):
    """The base class of fields of quantised scalars, vectors and matrices."""

    _kind = "quantised field"
    _is_fixed = True
    _element_shape: Shape = ()
    _name: str
    layout = None

    @property
    def _entries(self) -> "list[QuantScalarField]":
        """A field for each scalar of an element, row by row."""
        raise NotImplementedError

    def _locations(self) -> list[Location]:
        """Returns the packing and the member that store each entry, and raises unless all have been placed."""
        packed = [entry._location for entry in self._entries if entry._location]
        locations = [(packing, member) for packing, member in packed if packing.words._shape is not None]
        if len(locations) < len(self._entries):
            raise QuadrantsRuntimeError(f"This {self._kind} has no shape yet: {_WAYS_TO_PLACE}.")
        if self._element_shape and len({(packing.shape, packing.offset) for packing, _ in locations}) > 1:
            raise QuadrantsRuntimeError("All entries of a vector or matrix field need the same shape and offset.")
        return locations

    @property
    def _packing(self) -> Packing:
        """The packing of the first entry. Those of the others have the same shape and offset."""
        return self._locations()[0][0]

    @property
    def name(self) -> str:
        return self._name

    @property
    def dtype(self) -> Any:
        """The quantised type of the first entry."""
        return self._entries[0]._dtype

    @property
    def shape(self) -> Shape:
        return self._packing.shape

    @property
    def _offset(self) -> Shape | None:
        return self._packing.offset

    @property
    def _type(self) -> Type:
        """The compute type."""
        return self._entries[0]._format.compute

    @property
    def _sparse(self) -> Any:
        """The sparse mapping of the field's words, or None unless some of them lie in a sparse node."""
        return next((packing.words._sparse for packing, _ in self._locations() if packing.words._sparse), None)

    @property
    def _array(self) -> Any:
        """The physical array of the first entry's words, or None if the field has no memory."""
        location = self._entries[0]._location
        return location and location[0].words._array

    @property
    def snode(self) -> PackedNode:
        """This field's place in its tree. The node above that stands for the word."""
        packing = self._packing
        return PackedNode(packing, PackedNode(packing, packing.node or packing.words.parent()), packing.offset)

    def parent(self, n: int = 1) -> Any:
        """Returns the node `n` levels above this field."""
        return self.snode.parent(n)

    def __repr__(self) -> str:
        element = f"{'x'.join(map(str, self._element_shape))} " if self._element_shape else ""
        return f"<{self._kind} of {element}{self.dtype}, shape {None if self._array is None else self.shape}>"

    def __str__(self) -> str:
        return repr(self) if state.trace or self._array is None else str(self.to_numpy())

    def __copy__(self) -> "QuantField":
        return self

    def __iter__(self) -> NoReturn:
        raise NotImplementedError(f"A {self._kind} is looped over by a `for` in a kernel. In Python, use to_numpy().")

    def _member_fields(self) -> list["QuantField"]:
        return [self]

    def _to_place(self, node: Any, offset: Shape | None) -> NoReturn:
        raise QuadrantsRuntimeError(f"A node cannot hold a field of {self.dtype} directly: {_WAYS_TO_PLACE}.")

    # ------------------------------------------------------------ in kernels

    def _subscript(self, key: Any) -> Place:
        if found := list_at(self, key):
            return found
        locations, name = self._locations(), tracing().storage_names.get(id(self)) or self._name or "field"
        packing = locations[0][0]
        # A view of the same shape checks the indices, as for any field. Its buffer is never accessed.
        outline = Buffer(name, packing.words._type, Space.GLOBAL, packing.shape)
        ArrayView(outline, (), None, packing.offset)._subscript(key)
        nodes = [to_index(index) for index in index_list(key)]
        indices = [Scalar(tracing().b.cast(node, i64 if node.type.bits == 64 else i32)) for node in nodes]
        cells = [QuantCell(packing, member, indices, name) for packing, member in locations]
        return QuantMatrixPlace(self._element_shape, cells) if self._element_shape else cells[0]

    def _index_space(self) -> IndexSpace:
        return self.snode._index_space()

    # ------------------------------------------------------------ one element

    def _physical_index(self, key: Any) -> Shape:
        """Returns the checked logical indices of an element. A tape tells a struct field's elements apart by them."""
        packing = self._packing
        return tuple(checked_indices(key, "field", packing.shape, packing.offset))

    def _host_place(self, key: Any) -> Place:
        indices = self._physical_index(key)
        return host.HostQuantMatrix(self, indices) if self._element_shape else HostCell(self, indices)

    def __getitem__(self, key: Any) -> Any:
        return (self._subscript(key) if state.trace else self._host_place(key)).load()

    def __setitem__(self, key: Any, value: Any) -> None:
        (self._subscript(key) if state.trace else self._host_place(key)).store(value)

    # ------------------------------------------------------------ all elements

    _refuse_in_kernel: Any = Storage._refuse_in_kernel

    def _write_entries(self, entries: Sequence[NDArray[Any]]) -> None:
        """Writes all elements with NumPy. `entries` has an array, or one number, for each entry of an element."""
        by_packing: dict[Packing, dict[PackedMember, NDArray[Any]]] = {}
        for (packing, member), values in zip(self._locations(), entries):
            by_packing.setdefault(packing, {})[member] = values
        for packing, members in by_packing.items():
            host.write_all(packing, members)

    def fill(self, val: Any) -> None:
        """Sets every element to `val`. A scalar stands for each entry of a vector or matrix."""
        if state.trace:
            with open_loop(self._index_space()) as indices:
                self._subscript(indices).store(val)
            return
        numbers = self._converted(val, self._element_shape)
        # If the words hold no other field, they are all set to one number, and need not be read.
        packings = {packing for packing, _ in self._locations()}
        fills_words = sum(len(packing.members) for packing in packings) == len(numbers)
        if not fills_words and (self._sparse or transfers.is_large(self)):
            Services.launch_unobserved(transfers.fill_elements, self, np.array(numbers))
        else:
            self._write_entries(numbers)

    def _converted(self, value: Any, shape: Shape) -> list[NDArray[Any]]:
        """Returns each entry of one element, converted to its compute type."""
        entries = broadcast(value.item() if isinstance(value, np.ndarray) and not value.ndim else value, shape)
        return [host.number_for(member, entry) for (_, member), entry in zip(self._locations(), entries)]

    def _logical_view(self) -> None:
        """Returns None, since strides cannot describe parts of a word."""

    def _values(self, dtype: Any, copy: bool | None) -> NDArray[Any]:
        self._refuse_in_kernel("to_numpy")
        if copy is False:
            raise ValueError("to_numpy(copy=False) cannot give a view of a quantised field, whose values are packed.")
        if transfers.is_large(self):
            values = np.zeros((*self.shape, len(self._entries)), self._type.dtype)
            Services.launch_unobserved(transfers.decode_elements, self, values)
        else:
            values = np.stack([host.read_all(packing, member) for packing, member in self._locations()], -1)
        values = values.reshape(self.shape + self._element_shape)
        wanted = dtype._type.dtype if isinstance(dtype, DataType) else dtype
        return values if wanted is None else values.astype(wanted, copy=False)

    def to_numpy(self, dtype: Any = None, *, copy: bool | None = True) -> NDArray[Any]:
        """Returns a copy of the values, by default in the compute type."""
        return self._values(dtype, copy)

    def from_numpy(self, arr: NDArray[Any]) -> None:
        """Copies in an array of the same shape, rounding each value as a kernel's store would."""
        self._refuse_in_kernel("from_numpy")
        arr = checked_array(arr, self._kind, self.shape, self._element_shape)
        values = host.converted(np.asarray(arr).reshape((*self.shape, -1)), self._type)
        if transfers.is_large(self):
            Services.launch_unobserved(transfers.encode_elements, self, values)
        else:
            self._write_entries([values[..., number] for number in range(values.shape[-1])])

    def copy_from(self, other: Any) -> None:
        """Copies in another field of the same shape, quantised or not."""
        if not isinstance(other, (ScalarField, MatrixField)):
            raise also(TypeError, AssertionError)(f"A field copies from a field, not from {describe(other)}.")
        check_same_shapes(self, other)
        self._copy(self, other)

    @staticmethod
    def _copy(target: Any, source: Any) -> None:
        """Copies between two fields of which at least one is quantised. The source's active cells become active."""
        if not (target._sparse or source._sparse):
            target.from_numpy(source._values(None, None))
        elif target is not source:
            target.fill(0)
            Services.launch_unobserved(transfers.copy_elements, target, source)


@ScalarField.register
class QuantScalarField(QuantField):
    """A field of quantised scalars. Its `_location` is None until it is placed in a container."""

    def __init__(self, dtype: Any, format: QuantFormat, name: str) -> None:
        self._dtype, self._format, self._name = dtype, format, name
        self._location: Location | None = None

    def _load_scalar(self, indices: Shape) -> Any:
        assert self._location
        return host.load(self._location, indices)

    def _write(self, indices: Shape, value: Any, shape: Shape) -> None:
        assert self._location
        host.store([self._location], indices, [value])

    def _check_scalar(self, value: Any) -> None:
        assert self._location
        host.number_for(self._location[1], value)

    @property
    def _entries(self) -> list["QuantScalarField"]:
        return [self]


@MatrixField.register
class QuantMatrixField(MatrixElements, QuantField):
    """A field of quantised vectors or matrices, which consists of a scalar field for each entry."""

    def __init__(self, entries: list[QuantScalarField], element_shape: Shape, name: str) -> None:
        self._scalars, self._element_shape, self._name = entries, element_shape, name

    @property
    def _entries(self) -> list[QuantScalarField]:
        return self._scalars

    @property
    def ndim(self) -> int:
        """The number of axes of an element."""
        return len(self._element_shape)

    def get_scalar_field(self, *indices: int) -> QuantScalarField:
        """Returns one entry of every element, as a field. Entries can be placed one by one, also in different words."""
        row, column = checked_entry(self, indices)
        return self._scalars[row * self.m + column]  # type: ignore[no-any-return]

    _reshaped: Any = MatrixField._reshaped

    def to_numpy(self, keep_dims: bool = False, dtype: Any = None, *, copy: bool | None = True) -> NDArray[Any]:  # type: ignore[override]
        """Returns a copy of the values. An element of one column has a single axis, unless `keep_dims` is set."""
        return self._reshaped(self._values(dtype, copy), keep_dims)  # type: ignore[no-any-return]

    def to_torch(self, device: Any = None, keep_dims: bool = False, *, copy: bool | None = True) -> Any:
        """Returns the values as a PyTorch tensor, with the shape that `to_numpy` gives."""
        return self._reshaped(super().to_torch(device, copy=copy), keep_dims)
