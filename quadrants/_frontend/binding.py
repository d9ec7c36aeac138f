"""Binding: turns a kernel's arguments, and the storage that it captures, into the IR's scalars and buffers.

Binding records a path to each input, so that a launch can find the input again, and a guard for each assumption. With a
dataclass argument `state`, for example:

    state.mass      becomes a scalar of the kernel, which each launch reads from that path
    state.x         becomes a buffer, whose dtype and rank each launch checks
    state.mode      a string, becomes a constant, with a guard that it stays equal

A member is bound when the kernel first uses it, so a launch passes nothing that the kernel ignores.
"""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from types import CellType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from quadrants._config import Config
from quadrants._errors import QuadrantsCompilationError, QuadrantsRuntimeTypeError
from quadrants._frontend.dataclass_arguments import DataclassView, is_dataclass_instance, is_final_member
from quadrants._frontend.frozen import ConstantReads
from quadrants._frontend.guards import HasType, guards_of_constant
from quadrants._frontend.inputs import ArrayInput, Translation, ValueInput
from quadrants._frontend.introspection import is_users
from quadrants._frontend.object_graph import ArgumentObject, ObjectGraph
from quadrants._frontend.paths import Apply, Item, Path
from quadrants._frontend.purity import hook_may_have_effects
from quadrants._frontend.snapshot import Snapshot
from quadrants._frontend.struct_arguments import WrongArray, bind_structs
from quadrants._lang.annotations import NDArray, is_template, required
from quadrants._lang.arrays import ArrayView, ElementShape
from quadrants._lang.dtypes import PUBLIC, ValueType, scalar_type, value_type
from quadrants._lang.matrix import Matrix
from quadrants._lang.matrix_type import MatrixType
from quadrants._lang.promotion import type_to_hold
from quadrants._lang.record_dtypes import is_record_dtype
from quadrants._lang.struct import StructType
from quadrants._lang.struct_arrays import StructArrayView
from quadrants._lang.trace import Trace
from quadrants._lang.values import NUMBERS, Scalar, Value, describe
from quadrants._storage import pytorch
from quadrants._storage.base import Storage
from quadrants._storage.companions import NOUNS
from quadrants._storage.field import Field
from quadrants._storage.foreign import array_and_form
from quadrants._storage.forms import ArrayForm
from quadrants._storage.ndarray import CAPTURED_NDARRAY, Ndarray
from quadrants._storage.sparsity import SparseMapping
from quadrants._storage.tensor import Tensor, unwrap
from quadrants._storage.views import BufferView, view_type
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Region, scalar
from quadrants_codegen.ir.types import Type
from quadrants_codegen.target import Target


class KernelTrace(Trace):
    """The trace of one kernel, which builds the kernel's `Translation` as the walk reads arguments and globals.

    A launch supplies the numbers inside an object under `template_primitives=False`. If `fixes_nested_numbers`, that
    does not extend to the plain objects nested in it, whose numbers become guarded constants. `Definition.translate`
    falls back on that. The methods without a docstring are described in `Trace`.
    """

    def __init__(
        self, name: str, config: Config, target: Target, snapshot: Snapshot | None, fixes_nested_numbers: bool
    ) -> None:
        super().__init__(name, config, target)
        self.translation = Translation(self.kernel)
        self.has_nested_numbers = False  # Whether a number inside a plain object has become a kernel argument.
        self.reads: ConstantReads | None = None  # This is set only in debug mode, or for a pure kernel.
        self._snapshot, self._fixes_nested_numbers = snapshot, fixes_nested_numbers
        # What the kernel sees of each path that has been bound.
        self._bound: dict[Path, Any] = {}
        # The view of each field and ndarray, by its id. The storage is kept too, so that its id is not reused.
        self._views: dict[int, tuple[Storage, ArrayView]] = {}
        self._objects = ObjectGraph()
        self._globals: dict[int, Any] = {}  # By identity, the objects that the kernel read from outside its arguments.
        # For each attribute that was read: its owner, its value in Python, and what the kernel sees of it.
        self._members: dict[tuple[int, str], tuple[Any, Any, Any]] = {}
        # The objects whose numbers are read at each launch, under `template_primitives=False`. True marks a plain
        # object, which is neither a dataclass nor data-oriented, and anything inside one.
        self._runtime_objects: dict[ArgumentObject, bool] = {}

    def bind(self, path: Path, annotation: Any, value: Any) -> Any:
        """Returns what the kernel sees of the argument, or the member of an argument, at `path`.

        Each path is bound once.
        """
        if path not in self._bound:
            self._bound[path] = self._bind(path, annotation, value)
        return self._bound[path]

    def _bind(self, path: Path, annotation: Any, value: Any) -> Any:
        """Binds `value` as scalars, as an array, as a dataclass that binds its members later, or as a constant."""
        # An optional parameter may be given None.
        if value is None and (annotation is Tensor or annotation is not required(annotation)):
            self.guard_type(path, value)
            return None
        annotation = required(annotation)
        if type := value_type(annotation):
            return self._bind_scalars(path, type)
        if view := view_type(annotation):
            return view._bind(self, path, value)
        if annotation is NDArray or isinstance(annotation, NDArray):
            return self.bind_array(path, annotation if isinstance(annotation, NDArray) else NDArray(), value)
        # A template parameter is part of the family's key, so it needs no guard.
        is_in_family_key = is_template(annotation) and not path.steps
        # A field that is a template is captured later, by `view_of`. An ndarray is always passed at each launch.
        is_array = isinstance(unwrap(value), Ndarray if is_in_family_key else (Storage, Ndarray, np.ndarray))
        is_sparse = isinstance(field := unwrap(value), Storage) and field._sparse  # A sparse field has several arrays.
        if not is_sparse and (is_array or (annotation is Tensor and not isinstance(value, Field))):
            return self.bind_array(path, None, value)
        if not is_in_family_key:
            if is_dataclass_instance(value) and not is_template(annotation):
                self.guard_type(path, value)
                return DataclassView(self.bind, path, value)
            self.guard_value(path, value)
        if self.config.raise_on_templated_floats and isinstance(value, float):
            raise ValueError(f"`{path.name}` is a float template, which raise_on_templated_floats forbids.")
        self._objects.add(value, path)
        if self.reads:
            self.reads.note_argument(path, value)
        return value

    def finish(self) -> Translation:
        """Returns the finished translation.

        It drops the arguments, whose memory would otherwise wait for the cycle collector.
        """
        self.translation.guards += self._objects.guards(self._globals.values(), self.translation.watched)
        self._bound, self._views, self._objects = {}, {}, ObjectGraph()
        self._globals, self._members, self._runtime_objects, self.reads = {}, {}, {}, None
        return vars(self).pop("translation")  # type: ignore[no-any-return]

    def guard_value(self, path: Path, value: Any) -> None:
        """Makes each launch check that the object at `path` is the same constant as `value`."""
        self.translation.guards += guards_of_constant(path, value, self.translation.watched)

    def guard_type(self, path: Path, value: Any) -> None:
        """Makes each launch check that the object at `path` has the class of `value`."""
        self.translation.guards.append(HasType(path, type(value)))

    def _bind_scalars(self, path: Path, type: ValueType, is_inferred: bool = False) -> Any:
        """Adds a scalar parameter for each leaf of `type`, and returns the value that those scalars form."""
        first, leaves = len(self.kernel.scalars), type._leaves()
        self.kernel.scalars += (scalar(number, leaf) for number, leaf in enumerate(leaves, first))
        self.translation.values.append(ValueInput(path, type, is_inferred))
        return type._assemble(map(Scalar, self.kernel.scalars[first:]))

    def bind_array(self, path: Path, annotation: NDArray | None, value: Any, pitch: int | None = None) -> Any:
        """Adds a buffer for the array at `path`, checks it against its annotation, and returns the kernel's view.

        Without an annotation, a field is accepted too. A caller that gives a `pitch`, the distance between records,
        must add the guards that keep it true.
        """
        if structs := bind_structs(self, path, annotation or NDArray(), value):
            return structs
        rank = annotation.dtype.ndim if annotation and isinstance(annotation.dtype, MatrixType) else 0
        try:
            found = array_and_form(value, rank)
        except QuadrantsRuntimeTypeError as error:
            raise QuadrantsRuntimeTypeError(f"For `{path.name}`: {error}") from None
        form = found[1] if found else None
        # Only a field's form has strides. `qd.types.ndarray()` takes a field only if a `Tensor` wraps it.
        if form is None or (annotation and form.strides is not None and not isinstance(value, Tensor)):
            hint = ""
            if isinstance(value, Field):
                hint = " A field is passed to a parameter that is annotated with qd.template()."
            raise QuadrantsRuntimeTypeError(
                f"`{path.name}` must be an array, such as a qd.ndarray or a NumPy array, not {describe(value)}.{hint}"
            )
        if isinstance(form.mapping, SparseMapping):
            raise QuadrantsRuntimeTypeError(f"`{path.name}` is a sparse field, which needs qd.template() or qd.Tensor.")
        is_constant = annotation is not None and annotation.needs_grad is False
        view = self._view(path.name, ArrayInput(path, form, rank, is_constant=is_constant))
        view._buffer.pitch = pitch or view._buffer.pitch

        def find_companion(name: str) -> Any:
            """Binds the array's `grad` or `dual`, when the kernel first names it."""
            companion_path = path.then(name)
            if name == "grad" and pytorch.is_tensor(value):
                companion_path = companion_path._replace(steps=(*path.steps, Apply(pytorch.gradient)))
                companion = pytorch.gradient(value)
            else:
                companion = getattr(value, name, None)
            if companion is None or not getattr(value, f"has_{name}", lambda: True)():
                raise WrongArray(f"`{path.name}` has no {NOUNS[name]}. Allocate it with needs_{name}=True.")
            plain = annotation and dataclasses.replace(annotation, needs_grad=None)
            return self.bind(companion_path, plain, companion)

        def bind_part(name: str, steps: Sequence[Any], annotation: Any) -> Any:
            """Binds a part of the array's mapping that differs between launches. See `IndexMapping.in_kernel`."""
            steps = ["_mapping", steps[0], *map(Item, steps[1:])]
            if isinstance(value, Tensor):
                steps = ["_impl", *steps]
            part = Path(f"{path.name}.{name}", path.parameter, (*path.steps, *steps))
            return self.bind(part, annotation, Path(name, 0, tuple(steps)).follow([value]))

        view._find_companion = find_companion
        if view._mapping:
            view._mapping = view._mapping.in_kernel(bind_part)
        if annotation:
            view._clamps = annotation.boundary == "clamp"
            check_array(path.name, annotation, view._buffer.type, view.element_shape, view.ndim, WrongArray)
            if annotation.needs_grad and isinstance(unwrap(value), Storage):
                find_companion("grad")
        return view

    def _view(self, name: str, source: ArrayInput) -> ArrayView:
        """Adds an array to the kernel's buffers and to the translation's inputs, and returns a view of it."""
        form = source.form
        buffer = form.buffer(name)
        self.kernel.buffers.append(buffer)
        self.translation.arrays.append(source)
        return ArrayView(buffer, ElementShape(form.element_shape), form.mapping, form.offset, form.is_wide)

    def note_global(self, home: dict[str, Any] | CellType, name: str, value: Any, is_ours: bool) -> None:
        self._globals[id(value)] = value
        if self.reads and not is_ours:
            self.reads.note_global(home, name, value, self.b.position)
        if self._snapshot and isinstance(home, dict):
            self._snapshot.note_global(home, name)
        elif self._snapshot:
            self._snapshot.note_cell(home)

    def attribute(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name)
        if type(owner) is DataclassView or isinstance(owner, (Value, ArrayView, StructArrayView)):
            return value
        self.python_calls += hook_may_have_effects(owner, name)
        # Each attribute is examined once, unless plain Python has replaced its value since.
        known = self._members.get((id(owner), name))
        if known is None or known[1] is not value:
            known = self._members[id(owner), name] = owner, value, self._member(owner, name, value)
        seen = known[2]
        # Only an attribute that stayed a constant can be out of date at a later launch.
        if self.reads and seen is value:
            self.reads.note_attribute(owner, name, self.b.position)
        return seen

    def _member(self, owner: Any, name: str, value: Any) -> Any:
        """Returns what the kernel sees of the attribute `name` of `owner`, whose value in Python is `value`."""
        if isinstance(storage := unwrap(owner), Ndarray):
            # The kernel may be reading the dtype or the rank, so an ndarray among the arguments is bound, which guards
            # those. For a global ndarray, `view_of` raises.
            with suppress(QuadrantsCompilationError):
                view = self.view_of(storage)
                if isinstance(view, StructArrayView) and (isinstance(value, Ndarray) or name == "shape"):
                    return getattr(view, name)
        obj = self._objects.known(owner)
        # `@qd.data_oriented(template_primitives=False)` sets this attribute.
        if getattr(type(owner), "_has_runtime_numbers", False):
            obj = obj or self._objects.find(owner)
            if obj:
                self._runtime_objects[obj] = False
        # The owner is not known to be inside the arguments, so its attribute counts as a global.
        if obj is None:
            self._globals[id(value)] = value
        elif isinstance(unwrap(value), (Ndarray, BufferView)):
            self._objects.use(obj)
            return self.bind(obj.path.then(name), BufferView if isinstance(value, BufferView) else None, value)
        elif obj in self._runtime_objects and not is_final_member(owner, name):
            if (seen := self._runtime_member(obj, name, value)) is not value:
                return seen
        elif not isinstance(value, (*NUMBERS, Value, ArrayView, MethodType)):
            self._objects.add_step(obj, name, value)
        if self._snapshot and not isinstance(storage, Storage):
            self._snapshot.note_attribute(owner, obj.path if obj else None, name)
        return value

    def _runtime_member(self, owner: ArgumentObject, step: str | Item, value: Any) -> Any:
        """Returns what the kernel sees of a member of an object under `template_primitives=False`.

        A number becomes a kernel argument. A vector or a list of numbers becomes a guarded constant. A nested object is
        recorded in `_runtime_objects`, so that its members are treated in the same way.
        """
        path, is_in_plain_object = owner.path.then(step), self._runtime_objects[owner]
        if isinstance(value, (enum.Enum, MethodType, ArrayView)) or _is_traced(value):
            return value
        # Python itself takes an item from a container, so the kernel could not be given a runtime value in its place.
        is_fixed = is_in_plain_object and (self._fixes_nested_numbers or isinstance(step, Item))
        if isinstance(value, NUMBERS) and not is_fixed:
            self.has_nested_numbers |= is_in_plain_object
            if path not in self._bound:
                self._objects.use(owner)
                self.guard_type(path, value)
                self._bound[path] = self._bind_scalars(path, PUBLIC[type_to_hold(value)], is_inferred=True)
            return self._bound[path]
        if _is_numeric(value):
            self._objects.use(owner)
            self.guard_value(path, value)
            return value
        obj = self._objects.add_step(owner, step, value)
        if obj not in self._runtime_objects and _may_hold_parameters(value):
            is_declared = is_dataclass_instance(value) or hasattr(value, "_is_data_oriented")
            self._runtime_objects[obj] = is_in_plain_object or not is_declared
            # Plain Python may iterate over a container unseen, so its items are registered now.
            if isinstance(value, (list, tuple, dict)):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    self._runtime_member(obj, Item(key), item)
        return value

    def note_item(self, container: Any, key: Any, value: Any) -> None:
        self.python_calls += hook_may_have_effects(container, "__getitem__")
        if self.reads:
            self.reads.note_item(container, key, value, self.b.position)
        if (obj := self._objects.known(container)) and isinstance(key, (int, str, enum.Enum)):
            if not isinstance(value, (*NUMBERS, Value)):
                self._objects.add_step(obj, Item(key), value)

    def guard_attribute(self, owner: Any, name: str) -> None:
        if obj := self._objects.find(owner):
            self.guard_value(obj.path.then(name), getattr(owner, name))

    def current_view(self, view: BufferView) -> BufferView:
        obj = self._objects.find(view)
        return self.bind(obj.path, BufferView, view) if obj else view

    def view_of(self, storage: Storage) -> ArrayView:
        if id(storage) not in self._views:
            view = self._find(storage) if isinstance(storage, Ndarray) else self._capture(storage)
            self._views[id(storage)] = storage, view
        return self._views[id(storage)][1]

    def _capture(self, field: Storage) -> ArrayView:
        """Returns a view of a field, which becomes a hidden parameter that is the same at every launch."""
        array = field._live()
        assert field._form
        # The translation must end when the field's tree is destroyed, so that the memory is freed.
        if isinstance(field, Field) and (node := field._snode):
            self.translation.kept.append(node._tree._lives)
            self.translation.watched += node._tree._lives
        if self._snapshot:
            self._snapshot.watched.append(field)
        if field._sparse:
            return field._sparse.view(field)
        name = self.storage_names.get(id(field)) or field._name or "field"
        return self._view(name, _captured(array, field._form, field))

    def capture(self, name: str, array: Any, form: ArrayForm, field: Storage | None) -> Buffer:
        return self._view(name, _captured(array, form, field))._buffer

    def use_sparse_trees(self, trees: list[Any], body_for_gradient: Callable[[bool], Region]) -> None:
        self.translation.sparse_trees, self.translation.body_for_gradient = trees, body_for_gradient
        versions = [version for tree in trees for version in tree.versions]
        self.translation.watched += versions
        if self._snapshot:
            self._snapshot.watched += versions

    def _find(self, ndarray: Ndarray) -> ArrayView:
        """Binds an ndarray that plain Python has fetched, by searching the arguments for it.

        A global ndarray is refused.
        """
        if not (obj := self._objects.find(ndarray)):
            raise QuadrantsCompilationError(CAPTURED_NDARRAY)
        return self.bind(obj.path, None, ndarray)  # type: ignore[no-any-return]


def _captured(array: Any, form: ArrayForm, field: Storage | None) -> ArrayInput:
    """Returns the input for a captured array. `field` is None for a sparse tree's bookkeeping."""
    if field is None:
        return ArrayInput(None, form, captured=array, is_bookkeeping=True)
    companions = {companion: field._companion(companion) for companion in NOUNS}
    return ArrayInput(None, form, captured=array, companions=companions, is_companion=bool(field._primal))


def _is_traced(value: Any) -> bool:
    """Returns whether `value` is a runtime value or holds one, as the result of a property may."""
    if isinstance(value, Scalar):
        return True
    if not isinstance(value, (Value, list, tuple)):
        return False
    parts = value._entries if isinstance(value, Matrix) else value
    return isinstance(parts, Iterable) and any(map(_is_traced, parts))


def _is_numeric(value: Any) -> bool:
    """Returns whether `value` is a number, a vector, a matrix or a struct, or a list or tuple of nothing else."""
    if isinstance(value, (list, tuple)):
        return bool(value) and all(map(_is_numeric, value))
    return isinstance(value, (*NUMBERS, Value))


def _may_hold_parameters(value: Any) -> bool:
    """Returns whether `value` is a container or an object of the user's, as opposed to a field, a dtype or a module."""
    if isinstance(value, (type, ModuleType)):
        return False
    return isinstance(value, (list, tuple, dict, SimpleNamespace)) or is_users(type(value))


def check_array(
    name: str, annotation: NDArray, type: Type, element_shape: Sequence[int], ndim: int, error: type[Exception]
) -> None:
    """Raises `error` unless an array with this scalar type, element shape and rank matches its annotation."""
    wanted = annotation.dtype
    if wanted is not None:
        if isinstance(wanted, MatrixType):
            fits = wanted._matches(tuple(element_shape)) and wanted.dtype in (None, PUBLIC[type])
        elif isinstance(wanted, StructType) or is_record_dtype(wanted):
            fits = False
        else:
            fits = not element_shape and scalar_type(wanted) is type
        if not fits:
            wanted = wanted if isinstance(wanted, ValueType) or is_record_dtype(wanted) else scalar_type(wanted)
            got = MatrixType(tuple(element_shape), type) if element_shape else type
            raise error(f"`{name}` must hold {wanted}, but this array holds {got}. Arrays are never converted.")
    if annotation.ndim not in (None, ndim):
        raise error(f"`{name}` must have {annotation.ndim} dimensions (ndim), but this array has {ndim}.")
