"""Specialisations: one translation of a kernel, with its launch plan and a program for each variant of its arrays."""

import functools
import itertools
import math
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from quadrants import _progress
from quadrants._devices.base import Array, LaunchStub, Program, address_of, may_overlap_itself, read_reply
from quadrants._devices.streams import current_stream
from quadrants._errors import QuadrantsRuntimeError, also
from quadrants._frontend.inputs import Translation
from quadrants._runtime import observers, weakrefs
from quadrants._runtime.compiling import in_backend, run_in_backend
from quadrants._runtime.plan import BoundArguments, LaunchPlan
from quadrants._runtime.variants import overlapping_arrays, variant_of
from quadrants._session import Session
from quadrants._storage import pytorch
from quadrants._storage.base import Storage
from quadrants._storage.sparsity import SparseMapping
from quadrants._storage.tensor import unwrap
from quadrants_codegen.abi import Variant
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.module import Module

_ReadOnly = also(QuadrantsRuntimeError, ValueError)
# A specialisation keeps the seeds of this many launches for `kernel.grad`.
_KEPT_SEEDS = 1 << 16
_MOST_RECENT_PROGRAMS = 16


def seed_key(bound: BoundArguments) -> Hashable:
    """Returns the key under which a launch's seed is kept, so that `kernel.grad` with the same arguments finds it."""
    return *bound.scalars, *map(address_of, bound.arrays)


class SpecialisationCache(Protocol):
    """A collection that holds specialisations: a `Family` or an `EqualTemplateCache`."""

    def discard(self, specialisation: "Specialisation") -> None:
        """Removes a specialisation, because an object that its guards know by identity has died."""


def _evict(reference: "weakref.ref[Specialisation]", dead: object) -> None:
    """Removes a specialisation from every cache that holds it."""
    if specialisation := reference():
        for cache in list(specialisation.caches):
            cache.discard(specialisation)


class Specialisation:
    """One translation of a kernel, with all that is needed to launch it.

    Its methods are the Python path of a launch after binding: they copy unusable arrays, find the variant, compile its
    program if necessary, run that program, and decode the reply.
    """

    def __init__(self, translation: Translation, session: Session) -> None:
        self.translation, self.session = translation, session
        run = functools.partial(run_in_backend, name=translation.kernel.name)
        self.module = Module(translation.kernel, session.device.target, run)
        self.module.overlaps_tasks = translation.uses_stream_parallel
        # The interpreter does not look for races in a sparse tree. The tree's own code has harmless races, and its
        # cells have no indices that a user would recognise.
        is_sparse = (each.is_bookkeeping or isinstance(each.form.mapping, SparseMapping) for each in translation.arrays)
        self.module.unwatched = set(itertools.compress(translation.kernel.buffers, is_sparse))
        self.kernel, self.interface = translation.kernel, self.module.interface
        self.written = [buffer in self.interface.written for buffer in self.kernel.buffers]
        # A launch on another stream may update these arrays too, so on a created stream their atomics must stay atomic.
        updated = self.interface.updated if session.device.overlaps_streams else ()
        self.contended = frozenset(number for number, buffer in enumerate(self.kernel.buffers) if buffer in updated)
        self.plan = LaunchPlan(translation)
        self.launches = 0  # This counts only the launches that go through Python.
        self.caches: weakref.WeakSet[SpecialisationCache] = weakref.WeakSet()
        self._watchers = weakrefs.watch(translation.watched, functools.partial(_evict, weakref.ref(self)))
        # The list would keep the watched objects alive.
        translation.watched.clear()
        # A driver launches the kernel several times for one call. If those launches draw random numbers they need one
        # seed, whereas the native executor takes a new seed for each launch.
        self._shares_seed = bool(translation.driver and translation.driver.is_random)
        self._growable_trees = [tree for tree in translation.sparse_trees if tree.may_grow and any(self.written)]
        self.can_launch_natively = session.device.has_launch_stubs and not (self._shares_seed or self._growable_trees)
        self._has_tensors = any(source.form.is_pytorch for source in translation.arrays)
        # Whether a launch has nothing to do besides running the program.
        self.only_runs_program = not (self._has_tensors or translation.driver or self._growable_trees)
        self.derived: dict[Hashable, Any] = {}  # Automatic differentiation caches its results for this kernel here.
        self.seeds: dict[Hashable, int] = {}  # See `new_seed`.
        self._programs: dict[Variant, Program] = {}
        # See `_program_for`.
        self._recent_programs: dict[object, Program] = {}
        # Fields never share an element, so a kernel whose arrays are all captured has only one variant.
        self.has_only_fields = all(source.path is None for source in translation.arrays)
        self._only_variant = Variant.plain(self.kernel) if self.has_only_fields else None

    def variant(self, arrays: Sequence[Array]) -> Variant:
        """Returns the variant of a launch with these arrays, on the current stream."""
        variant = self._only_variant or variant_of(self.kernel.buffers, arrays, self.written)
        return replace(variant, contended=self.contended) if self._is_contended() else variant

    def _is_contended(self) -> bool:
        return bool(self.contended and current_stream.get(None))

    def program(self, variant: Variant) -> Program:
        """Returns the program for `variant`, which is compiled or loaded from the disk cache on first use."""
        if variant not in self._programs:
            self._compile(variant)
        return self._programs[variant]

    def launch_stub(self, variant: Variant) -> LaunchStub:
        return self.program(variant).launch_stub(self.module)

    @in_backend
    def _compile(self, variant: Variant) -> None:
        with observers.compiling(self.translation, self.kernel.name):
            if variant not in self._programs:  # Another thread may have compiled it while this one waited for the lock.
                self._programs[variant] = _progress.shown(self.kernel.name, self.session.program, self.module, variant)

    def _program_for(self, arrays: Sequence[Array]) -> Program:
        """Returns the program for these arrays.

        Most launches have the addresses, shapes and strides of a recent launch, and then the variant is not computed
        again.
        """
        views = () if self._only_variant else tuple([(address_of(a), type(a), a.shape, a.strides) for a in arrays])
        key = views, self._is_contended()
        program = self._recent_programs.get(key)
        if program is None:
            if len(self._recent_programs) >= _MOST_RECENT_PROGRAMS:
                self._recent_programs.clear()
            program = self._recent_programs[key] = self.program(self.variant(arrays))
        return program

    def offer_gradients(self, bound: BoundArguments) -> None:
        """Creates the missing `.grad` of each PyTorch tensor that needs one, if the kernel writes to any such tensor.

        A program seeds the `.grad` of an output before it calls `kernel.grad`, so that `.grad` must exist after the
        launch.
        """
        if self._has_tensors:
            owners = self.plan.owners(bound)
            if any(map(pytorch.awaits_gradient, itertools.compress(owners, self.written))):
                for owner in filter(pytorch.awaits_gradient, owners):
                    pytorch.gradient(owner)

    def launch(self, bound: BoundArguments) -> Any:
        """Launches through Python, and returns the kernel's result. The pools of sparse trees may grow afterwards."""
        try:
            if not self._has_tensors:
                return self._launch(bound)
            with pytorch.launching(bound.arrays, self.written, [each.name for each in self.kernel.buffers]) as arrays:
                return self._launch(bound._replace(arrays=arrays))
        finally:
            for tree in self._growable_trees:
                tree.grow()

    def _launch(self, bound: BoundArguments) -> Any:
        """Finds the program for the arrays and runs it, inside the contexts of any observers."""
        arrays = bound.arrays if self._only_variant else self.usable(bound.arrays)
        program = self._program_for(arrays)
        self.launches += 1
        if not (observers.active and observers.is_watching.get()):
            return self._run(program, bound, arrays)
        given = bound.scalars, bound.arrays, self.written, bound.arguments, next(observers.task_ids)
        with observers.launching(observers.ObservedLaunch(self.translation, self.session.device, *given)):
            return self._run(program, bound, arrays)

    def _run(self, program: Program, bound: BoundArguments, arrays: list[Array]) -> Any:
        """Runs `program` on `arrays`, and copies back those of them that are copies of written arrays."""
        driver = self.translation.driver
        seed = self.new_seed(bound) if bound.seed is None else bound.seed

        def launch() -> Any:
            return self.result(program.launch(self.module, bound.scalars, arrays, seed))

        try:
            return driver(launch) if driver else launch()
        finally:
            for given, copy, is_written in zip(bound.arrays, arrays, self.written):
                if copy is not given and is_written:
                    given[...] = copy  # type: ignore[index]

    def new_seed(self, bound: BoundArguments) -> int:
        """Returns the seed for a launch, or 0 if the kernel draws no random numbers.

        `kernel.grad` must draw the same numbers as the launch. So if an array has a gradient, the seed is kept in
        `seeds`, and later launches stay in Python, where their seeds are kept too.
        """
        if not (self.interface.is_random or self._shares_seed):
            return 0
        seed = self.session.next_seed()
        if any(grad is not None for grad in self.companions(bound, "grad", is_needed=False)):
            self.can_launch_natively = False
            key = seed_key(bound)
            self.seeds.pop(key, None)  # The key moves to the end, so the oldest seed stays first.
            self.seeds[key] = seed
            if len(self.seeds) > _KEPT_SEEDS:
                del self.seeds[next(iter(self.seeds))]
        return seed

    def companions(self, bound: BoundArguments, name: str, is_needed: bool = True) -> list[Any]:
        """Returns the `.grad` or the `.dual` of each array, as `name` says, with None for an array that has none.

        A PyTorch tensor stands for its own `.grad`. If `is_needed`, a companion that the user asked for but that has no
        memory is an error.
        """
        found = []
        for buffer, source, owner in zip(self.kernel.buffers, self.translation.arrays, self.plan.owners(bound)):
            if source.path is None:
                companion = source.companions.get(name)
            elif isinstance(owner := unwrap(owner), Storage):
                companion = owner._companion(name)
            else:
                companion = owner if name == "grad" and pytorch.is_tensor(owner) and owner.requires_grad else None
            if isinstance(companion, Storage) and companion._array is None:
                if is_needed and companion._was_asked_for:
                    raise QuadrantsRuntimeError(
                        f"`{buffer.name}` has needs_{name}=True, but its `.{name}` has no memory. Pass that to place() "
                        f"too, or call lazy_{name}()."
                    )
                companion = None
            found.append(None if source.is_constant else companion)
        return found

    def result(self, reply: bytes) -> Any:
        """Returns the kernel's result from a launch's reply, or raises the failure that the reply reports."""
        values = read_reply(self.module, reply) if reply else []
        return self.translation.result._assemble(iter(values)) if self.translation.result else None

    def usable(self, given: list[Array]) -> list[Array]:
        """Returns the arrays in a form that compiled code can use, or refuses them.

        A host array that is misaligned or byte-swapped is replaced by a copy, which lasts for the launch. A read-only
        array is refused if the kernel writes to it.
        """
        arrays = list(given)
        for number, (buffer, array) in enumerate(zip(self.kernel.buffers, given)):
            if not isinstance(array, np.ndarray):
                continue
            if self.written[number] and not array.flags.writeable:
                raise _ReadOnly(f"The kernel `{self.kernel.name}` writes to `{buffer.name}`, which is read-only.")
            if not (array.dtype.isnative and array.flags.aligned):
                overlaps_itself = self.written[number] and may_overlap_itself(array)
                if overlaps_itself or number in overlapping_arrays(given, self.written):
                    other = "itself" if overlaps_itself else "another argument"
                    raise QuadrantsRuntimeError(
                        f"`{buffer.name}` overlaps {other}, and is misaligned or has a foreign byte order. Pass a copy."
                    )
                arrays[number] = _aligned_copy(array, buffer)
        return arrays


def _aligned_copy(array: NDArray[Any], buffer: Buffer) -> NDArray[Any]:
    """Returns an aligned copy in native byte order. A member of a record array keeps the pitch that is compiled in."""
    if not buffer.pitch:
        return array.astype(buffer.type.dtype, "C")
    # The axes whose extents come with the launch index the records, and the remaining axes lie within one record.
    rank = buffer.shape.count(None)
    records = np.empty((*array.shape[:rank], buffer.pitch), buffer.type.dtype)
    copy = records[..., : math.prod(array.shape[rank:])].reshape(array.shape)
    copy[...] = array
    return copy
