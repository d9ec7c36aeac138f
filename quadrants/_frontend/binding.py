"""How arguments, and the storage that a kernel captures, become the IR's scalars and buffers."""

import dataclasses
import enum
import functools
import typing
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from types import CellType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from quadrants._config import Config
from quadrants._errors import QuadrantsCompilationError, QuadrantsRuntimeTypeError
from quadrants._frontend.frozen import ConstantReads
from quadrants._frontend.guards import HasType, guards_of_constant
from quadrants._frontend.inputs import ArrayInput, Translation, ValueInput
from quadrants._frontend.introspection import is_users
from quadrants._frontend.object_graph import ArgumentObject, ObjectGraph
from quadrants._frontend.paths import Apply, Item, Path
from quadrants._frontend.purity import hook_may_have_effects
from quadrants._frontend.snapshot import Snapshot
from quadrants._frontend.struct_arguments import WrongArray, bind_structs
from quadrants._lang.annotations import NDArray, annotations_of, is_template, required
from quadrants._lang.arrays import ArrayView, ElementShape
from quadrants._lang.dtypes import PUBLIC, ValueType, scalar_type, value_type
from quadrants._lang.matrix import Matrix
from quadrants._lang.matrix_type import MatrixType
from quadrants._lang.promotion import type_to_hold
from quadrants._lang.record_dtypes import is_record_dtype
from quadrants._lang.struct import StructType
from quadrants._lang.struct_arrays import StructArrayView
from quadrants._lang.trace import Trace
from quadrants._lang.values import NUMBERS, Described, Scalar, Value, describe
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
    """A member of an argument is bindted when it is first used, so a launch passes nothing that the kernel ignores."""

    def __init__(
        self, name: str, config: Config, target: Target, snapshot: Snapshot | None, fixes_nested_numbers: bool
    ) -> None:
        super().__init__(name, config, target)
        self.translation = Translation(self.kernel)
        self.has_nested_numbers = False  # Whether a number in a plain object comes with each launch.
        self.reads: ConstantReads | None = None  # Only if there may be a warning about them.
        self._snapshot, self._fixes_nested_numbers = snapshot, fixes_nested_numbers
        self._bound: dict[Path, Any] = {}
        self._views: dict[int, tuple[Storage, ArrayView]] = {}
        self._routes = ObjectGraph()
        self._globals: dict[int, Any] = {}  # By identity, the objects that the kernel read from outside its arguments.
        self._members: dict[tuple[int, str], tuple[Any, Any, Any]] = {}  # An owner, its attribute, and how it is seen.
        self._live: dict[
            ArgumentObject, bool
        ] = {}  # The objects whose numbers are read at each launch, and which are plain.

    def bind(self, path: Path, annotation: Any, value: Any) -> Any:
        """What the kernel sees of a parameter, or of a member of one."""
        if path not in self._bound:
            self._bound[path] = self._bind(path, annotation, value)
        return self._bound[path]

    def _bind(self, path: Path, annotation: Any, value: Any) -> Any:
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
        is_constant = is_template(annotation) and not path.steps  # It is part of the kernel's key.
        is_array = isinstance(unwrap(value), Ndarray if is_constant else (Storage, Ndarray, np.ndarray))
        is_sparse = isinstance(field := unwrap(value), Storage) and field._sparse  # It has more than one array.
        if not is_sparse and (is_array or (annotation is Tensor and not isinstance(value, Field))):
            return self.bind_array(path, None, value)
        if not is_constant:
            if is_dataclass_instance(value) and not is_template(annotation):
                self.guard_type(path, value)
                return DataclassView(self, path, value)
            self.guard_value(path, value)
        if self.config.raise_on_templated_floats and isinstance(value, float):
            raise ValueError(f"`{path.name}` is a float template, which raise_on_templated_floats forbids.")
        self._routes.add(value, path)
        if self.reads:
            self.reads.note_argument(path, value)
        return value

    def finish(self) -> Translation:
        """Lets go of the arguments, whose memory would otherwise wait for the cycle collector."""
        self.translation.guards += self._routes.guards(self._globals.values(), self.translation.watched)
        self._bound, self._views, self._routes = {}, {}, ObjectGraph()
        self._globals, self._members, self._live, self.reads = {}, {}, {}, None
        return vars(self).pop("translation")  # type: ignore[no-any-return]

    def guard_value(self, path: Path, value: Any) -> None:
        self.translation.guards += guards_of_constant(path, value, self.translation.watched)

    def guard_type(self, path: Path, value: Any) -> None:
        self.translation.guards.append(HasType(path, type(value)))

    def _bind_scalars(self, path: Path, type: ValueType, is_inferred: bool = False) -> Any:
        first, leaves = len(self.kernel.scalars), type._leaves()
        self.kernel.scalars += (scalar(number, leaf) for number, leaf in enumerate(leaves, first))
        self.translation.values.append(ValueInput(path, type, is_inferred))
        return type._assemble(map(Scalar, self.kernel.scalars[first:]))

    def bind_array(self, path: Path, annotation: NDArray | None, value: Any, pitch: int | None = None) -> Any:
        """Without an annotation, a field will do too. Other guards must vouch for a `pitch`."""
        if structs := bind_structs(self, path, annotation or NDArray(), value):
            return structs
        rank = annotation.dtype.ndim if annotation and isinstance(annotation.dtype, MatrixType) else 0
        try:
            found = array_and_form(value, rank)
        except QuadrantsRuntimeTypeError as error:
            raise QuadrantsRuntimeTypeError(f"For `{path.name}`: {error}") from None
        if found is None or (annotation and found[1].strides is not None and not isinstance(value, Tensor)):
            hint = " A field is passed to a parameter that is annotated with qd.template()." * isinstance(value, Field)
            raise QuadrantsRuntimeTypeError(
                f"`{path.name}` must be an array, such as a qd.ndarray or a NumPy array, not {describe(value)}.{hint}"
            )
        if isinstance(found[1].mapping, SparseMapping):
            raise QuadrantsRuntimeTypeError(f"`{path.name}` is a sparse field, which needs qd.template() or qd.Tensor.")
        is_constant = annotation is not None and annotation.needs_grad is False
        view = self._view(path.name, ArrayInput(path, found[1], rank, is_constant=is_constant))
        view._buffer.pitch = pitch or view._buffer.pitch

        def find_companion(name: str) -> Any:
            route = path.then(name)
            if name == "grad" and pytorch.is_tensor(value):
                route, companion = route._replace(steps=(*path.steps, Apply(pytorch.gradient))), pytorch.gradient(value)
            else:
                companion = getattr(value, name, None)
            if companion is None or not getattr(value, f"has_{name}", lambda: True)():
                raise WrongArray(f"`{path.name}` has no {NOUNS[name]}. Allocate it with needs_{name}=True.")
            plain = annotation and dataclasses.replace(annotation, needs_grad=None)
            return self.bind(route, plain, companion)

        def bind_part(name: str, steps: Sequence[Any], annotation: Any) -> Any:
            steps = ["_impl"] * isinstance(value, Tensor) + ["_mapping", steps[0], *map(Item, steps[1:])]
            part = Path(f"{path.name}.{name}", path.parameter, (*path.steps, *steps))
            return self.bind(part, annotation, Path(name, 0, tuple(steps)).follow([value]))

        view._find_companion, view._mapping = find_companion, view._mapping and view._mapping.in_kernel(bind_part)
        if annotation:
            view._clamps = annotation.boundary == "clamp"
            check_array(path.name, annotation, view._buffer.type, view.element_shape, view.ndim, WrongArray)
            if annotation.needs_grad and isinstance(unwrap(value), Storage):
                find_companion("grad")
        return view

    def _view(self, name: str, source: ArrayInput) -> ArrayView:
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
        known = self._members.get((id(owner), name))
        if known is None or known[1] is not value:
            known = self._members[id(owner), name] = owner, value, self._member(owner, name, value)
        if self.reads and known[2] is value:
            self.reads.note_attribute(owner, name, self.b.position)
        return known[2]

    def _member(self, owner: Any, name: str, value: Any) -> Any:
        """What the kernel sees of an attribute whose value in Python is `value`."""
        if isinstance(storage := unwrap(owner), Ndarray):
            with suppress(QuadrantsCompilationError):  # Unless it is a global, its form must be guarded.
                view = self.view_of(storage)
                if isinstance(view, StructArrayView) and (isinstance(value, Ndarray) or name == "shape"):
                    return getattr(view, name)
        route = self._routes.known(owner)
        if getattr(type(owner), "_has_runtime_numbers", False) and (route := route or self._routes.find(owner)):
            self._live[route] = False
        if route is None:
            self._globals[id(value)] = value
        elif isinstance(unwrap(value), (Ndarray, BufferView)):
            self._routes.use(route)
            return self.bind(route.path.then(name), BufferView if isinstance(value, BufferView) else None, value)
        elif route in self._live and not _is_final_member(owner, name):
            if (seen := self._live_member(route, name, value)) is not value:
                return seen
        elif not isinstance(value, (*NUMBERS, Value, ArrayView, MethodType)):
            self._routes.add_step(route, name, value)
        if self._snapshot and not isinstance(storage, Storage):
            self._snapshot.note_attribute(owner, route.path if route else None, name)
        return value

    def _live_member(self, owner: ArgumentObject, step: str | Item, value: Any) -> Any:
        """A member of an object under `template_primitives=False`, or of an object inside one."""
        path, is_in_plain_object = owner.path.then(step), self._live[owner]
        if isinstance(value, (enum.Enum, MethodType, ArrayView)) or _is_traced(value):
            return value
        is_fixed = is_in_plain_object and (self._fixes_nested_numbers or isinstance(step, Item))
        if isinstance(value, NUMBERS) and not is_fixed:
            self.has_nested_numbers |= is_in_plain_object
            if path not in self._bound:
                self._routes.use(owner)
                self.guard_type(path, value)
                self._bound[path] = self._bind_scalars(path, PUBLIC[type_to_hold(value)], is_inferred=True)
            return self._bound[path]
        if _is_numeric(value):
            self._routes.use(owner)
            self.guard_value(path, value)
            return value
        route = self._routes.add_step(owner, step, value)
        if route not in self._live and _may_hold_parameters(value):
            is_declared = is_dataclass_instance(value) or hasattr(value, "_is_data_oriented")
            self._live[route] = is_in_plain_object or not is_declared
            if isinstance(value, (list, tuple, dict)):  # Python iterates over these out of the frontend's sight.
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    self._live_member(route, Item(key), item)
        return value

    def note_item(self, container: Any, key: Any, value: Any) -> None:
        self.python_calls += hook_may_have_effects(container, "__getitem__")
        if self.reads:
            self.reads.note_item(container, key, value, self.b.position)
        if (route := self._routes.known(container)) and isinstance(key, (int, str, enum.Enum)):
            if not isinstance(value, (*NUMBERS, Value)):
                self._routes.add_step(route, Item(key), value)

    def guard_attribute(self, owner: Any, name: str) -> None:
        if route := self._routes.find(owner):
            self.guard_value(route.path.then(name), getattr(owner, name))

    def current_view(self, view: BufferView) -> BufferView:
        route = self._routes.find(view)
        return self.bind(route.path, BufferView, view) if route else view

    def view_of(self, storage: Storage) -> ArrayView:
        if id(storage) not in self._views:
            self._views[id(storage)] = (
                storage,
                self._find(storage) if isinstance(storage, Ndarray) else self._capture(storage),
            )
        return self._views[id(storage)][1]

    def _capture(self, field: Storage) -> ArrayView:
        array = field._live()
        assert field._form
        if isinstance(field, Field) and (node := field._snode):  # Destroying its tree must free it.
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
        if not (route := self._routes.find(ndarray)):
            raise QuadrantsCompilationError(CAPTURED_NDARRAY)
        return self.bind(route.path, None, ndarray)  # type: ignore[no-any-return]


def _captured(array: Any, form: ArrayForm, field: Storage | None) -> ArrayInput:
    if field is None:
        return ArrayInput(None, form, captured=array, is_bookkeeping=True)
    companions = {companion: field._companion(companion) for companion in NOUNS}
    return ArrayInput(None, form, captured=array, companions=companions, is_companion=bool(field._primal))


def _is_traced(value: Any) -> bool:
    """Whether it is or holds a runtime value, as the result of a property may."""
    is_compound = isinstance(value, (Value, list, tuple)) and not isinstance(value, Scalar)
    parts = value._entries if isinstance(value, Matrix) else value if is_compound else ()
    return isinstance(value, Scalar) or (isinstance(parts, Iterable) and any(map(_is_traced, parts)))


def _is_numeric(value: Any) -> bool:
    """Whether it is a number, a vector or the like, or a list or tuple of nothing else."""
    if isinstance(value, (list, tuple)):
        return bool(value) and all(map(_is_numeric, value))
    return isinstance(value, (*NUMBERS, Value))


def _may_hold_parameters(value: Any) -> bool:
    """Whether it is a container or one of the program's own objects, as opposed to a field, a dtype or a module."""
    if isinstance(value, (type, ModuleType)):
        return False
    return isinstance(value, (list, tuple, dict, SimpleNamespace)) or is_users(type(value))


def is_dataclass_instance(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


@functools.lru_cache(maxsize=1024)
def _member_annotations(kind: type) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        found |= annotations_of(base, strict=False)
    return {member.name: found.get(member.name) for member in dataclasses.fields(kind)}


class DataclassView(Described):
    """A Python dataclass, as a kernel sees it. Its methods and properties see it that way too."""

    _kind = "dataclass"

    def __init__(self, trace: KernelTrace, path: Path, value: Any) -> None:
        self.__trace, self.__path, self.__value = trace, path, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__value)

    def __getattr__(self, name: str) -> Any:
        kind, path = type(self.__value), self.__path.then(name)
        annotations = _member_annotations(kind)  # type: ignore[arg-type]
        if name not in annotations:
            shared = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
            if hasattr(shared, "__get__") and not isinstance(shared, functools.cached_property):
                return shared.__get__(self, kind)  # type: ignore[union-attr]
        annotation = annotations.get(name)
        member = self.__trace.bind(path, None if _is_final(annotation) else annotation, getattr(self.__value, name))
        vars(self)[name] = member  # Python then finds it without this method.
        return member


def _is_final(annotation: Any) -> bool:
    return annotation is typing.Final or typing.get_origin(annotation) is typing.Final


def _is_final_member(owner: Any, name: str) -> bool:
    return is_dataclass_instance(owner) and _is_final(_member_annotations(owner.__class__).get(name))


def check_array(
    name: str, annotation: NDArray, type: Type, element_shape: Sequence[int], ndim: int, error: type[Exception]
) -> None:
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
