"""`Operands`: a kernel together with its arrays, which can be launched repeatedly.

A *derived* kernel, such as an adjoint, is one that is made from the user's kernel. An array's *companions* are its
`.grad` and its `.dual`, and its *number* is its index among the kernel's buffers.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from quadrants._ad.variables import ArrayVariable, variable_of
from quadrants._devices.base import Array
from quadrants._errors import QuadrantsRuntimeError, QuadrantsUnsupportedError, also
from quadrants._frontend.inputs import ArrayInput, Translation
from quadrants._runtime import observers
from quadrants._runtime.compiling import run_in_backend
from quadrants._runtime.plan import BoundArguments
from quadrants._runtime.prebound import CallValues, PreboundLauncher
from quadrants._runtime.specialisation import Specialisation
from quadrants._runtime.variants import overlapping_arrays
from quadrants._storage.base import Storage
from quadrants._storage.forms import ArrayForm
from quadrants._storage.tensor import unwrap
from quadrants_codegen.autodiff.footprints import Box, Intervals, KernelFootprint
from quadrants_codegen.autodiff.forward import with_tangents
from quadrants_codegen.autodiff.prepare import without_prints
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Kernel, Node, extent

_T = TypeVar("_T")
KEPT_SHAPES = 1 << 14  # How many results that follow from a kernel's integer arguments are cached for it.

_dual_of = operator.attrgetter("dual")

# Boxes of cells, each with its array.
Parts = list[tuple[ArrayVariable, Box]]

Refusal = also(QuadrantsUnsupportedError, RuntimeError)  # Upstream refuses with a RuntimeError.


class Boxes(NamedTuple):
    """The arrays that a launch may read and write. Each is given by its number, with a box around those cells."""

    read: list[tuple[int, Box]]
    written: list[tuple[int, Box]]


class Operands:
    """A specialisation with its arrays. A launch adds only the scalars, and any workspaces.

    `variables` has an entry for each of the kernel's buffers other than the workspaces. With `has_tangents`, a launch
    also computes the tangents of the variables that have duals.
    """

    def __init__(
        self, specialisation: Specialisation, variables: list[ArrayVariable], has_tangents: bool = True
    ) -> None:
        self.specialisation, self.variables, self.has_tangents = specialisation, variables, has_tangents
        self.has_duals = any(map(_dual_of, variables))
        self._launcher = PreboundLauncher(specialisation, [variable.value for variable in variables])

    @staticmethod
    def of(specialisation: Specialisation, bound: BoundArguments, with_duals: bool) -> "Operands":
        """Returns the operands of a launch whose arguments have been bound."""
        duals = specialisation.companions(bound, "dual") if with_duals else [None] * len(bound.arrays)
        variables = [
            _variable(array, source, dual, unwrap(owner))
            for array, source, dual, owner in zip(
                bound.arrays, specialisation.translation.arrays, duals, specialisation.plan.owners(bound)
            )
        ]
        return Operands(specialisation, variables)

    @property
    def kernel(self) -> Kernel:
        return self.specialisation.kernel

    def derive(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """Returns what `make` derives from the kernel. The specialisation caches the result by `key`."""
        derived = self.specialisation.derived
        if key not in derived:
            with observers.compiling(None, self.kernel.name):
                try:
                    derived[key] = run_in_backend(make, self.kernel.name)
                except QuadrantsUnsupportedError as error:
                    raise Refusal(*error.args) from None
        return derived[key]  # type: ignore[no-any-return]

    def specialise(self, kernel: Kernel, added: Mapping[Buffer, ArrayInput] = {}) -> Specialisation:
        """Returns a specialisation for a derived kernel.

        That kernel has this kernel's scalars. Each of its buffers is one of this kernel's, or is described in `added`.
        """
        old = self.specialisation.translation
        inputs = dict(zip(self.kernel.buffers, old.arrays)) | dict(added)
        arrays, result = [inputs[buffer] for buffer in kernel.buffers], old.result if kernel.results else None
        translation = Translation(
            kernel, old.values, arrays, result=result, location=old.location, parameters=old.parameters
        )
        return Specialisation(translation, self.specialisation.session)

    def companion_buffers(
        self, companions: Sequence[ArrayVariable | None], name: str
    ) -> dict[Buffer, tuple[Buffer, ArrayInput]]:
        """Makes a buffer for each array's `.grad` or `.dual`, as `name` says.

        Returns a map from each buffer that has such a companion to the companion's buffer, and to how that is passed.
        """
        if self.specialisation.translation.driver:
            raise Refusal(f"`{self.kernel.name}` uses a pipe, so it cannot be differentiated.")
        found = {}
        for buffer, source, companion in zip(self.kernel.buffers, self.specialisation.translation.arrays, companions):
            if companion:
                form = companion.form
                if _arrangement(form) != _arrangement(source.form):
                    raise Refusal(f"`{buffer.name}.{name}` must be placed with the axes and blocks of `{buffer.name}`.")
                made = form.buffer(f"{buffer.name}.{name}")
                found[buffer] = made, ArrayInput(source.path and source.path.then(name), form, source.element_rank)
        return found

    def aliases(self, companions: Sequence[ArrayVariable | None]) -> tuple[tuple[int, int], ...]:
        """Returns the number of each array that is the same as an earlier one, paired with the number of that one.

        Raises an error if a written array overlaps another in any other way.
        """
        if self.specialisation.has_only_fields:
            return ()
        view_ids = tuple((each.view_id, other and other.view_id) for each, other in zip(self.variables, companions))
        latest = self.specialisation.derived.get("aliases")
        if not latest or latest[0] != view_ids:
            latest = self.specialisation.derived["aliases"] = view_ids, self._find_aliases(view_ids)
        return latest[1]

    def _find_aliases(self, view_ids: Sequence[Hashable]) -> tuple[tuple[int, int], ...]:
        firsts: dict[Hashable, int] = {}
        originals = [firsts.setdefault(view_id, number) for number, view_id in enumerate(view_ids)]
        written = {original for original, is_written in zip(originals, self.specialisation.written) if is_written}
        distinct = list(firsts.values())
        if shared := overlapping_arrays([self.variables[n].value for n in distinct], [n in written for n in distinct]):
            names = " and ".join(f"`{self.kernel.buffers[distinct[number]].name}`" for number in sorted(shared))
            raise QuadrantsRuntimeError(
                f"{names} overlap in part, or have different derivatives, and `{self.kernel.name}` writes to one of "
                "them. Such a launch cannot be differentiated. Pass a copy."
            )
        return tuple((number, original) for number, original in enumerate(originals) if number != original)

    def renaming(self, aliases: Iterable[tuple[int, int]]) -> dict[Buffer, Buffer]:
        """Returns the pairs of numbers from `aliases` as a map between buffers."""
        return {self.kernel.buffers[number]: self.kernel.buffers[original] for number, original in aliases}

    # ------------------------------------------------------------ running

    @property
    def silent(self) -> "Operands":
        """The same operands, with a kernel that prints nothing."""
        if not self.specialisation.interface.prints:
            return self
        specialisation = self.derive("silent", lambda: self.specialise(without_prints(self.kernel)))
        return Operands(specialisation, self.variables, self.has_tangents)

    def run(self, call: CallValues, workspaces: Sequence[ArrayVariable] = ()) -> Any:
        """Launches the kernel, with tangents if any are due, and returns its result."""
        if workspaces and (self.has_duals or any(map(_dual_of, workspaces))):
            return Operands(self.specialisation, [*self.variables, *workspaces], self.has_tangents).run(call)
        if self.has_duals and self.has_tangents:
            return self._launcher_with_tangents.launch(call)
        return self._launcher.launch(call, [each.value for each in workspaces] if workspaces else ())

    @functools.cached_property
    def _launcher_with_tangents(self) -> PreboundLauncher:
        duals = [variable.dual for variable in self.variables]
        aliases, forms = self.aliases(duals), (dual and dual.form for dual in duals)
        specialisation = self.derive(("dual", aliases, *forms), lambda: self._with_tangents(duals, aliases))
        return PreboundLauncher(specialisation, [each.value for each in (*self.variables, *duals) if each])

    def _with_tangents(
        self, duals: Sequence[ArrayVariable | None], aliases: Iterable[tuple[int, int]]
    ) -> Specialisation:
        config, added = self.specialisation.session.config, self.companion_buffers(duals, "dual")
        buffers = {buffer: dual for buffer, (dual, _) in added.items()}
        kernel = with_tangents(
            self.kernel, buffers, self.renaming(aliases), config.fast_math, config.checks_derivatives
        )
        return self.specialise(kernel, dict(added.values()))

    # ------------------------------------------------------------ what follows from the integers

    @functools.cached_property
    def integers(self) -> Callable[[list[int]], Hashable]:
        """A function that picks the integers from a launch's scalars, as a key for caches."""
        numbers = [number for number, word in enumerate(self.kernel.scalars) if not word.type.is_float]
        return operator.itemgetter(*numbers) if numbers else lambda scalars: None

    @functools.cached_property
    def _shapes(self) -> Hashable:
        return None if self.specialisation.has_only_fields else tuple([each.value.shape for each in self.variables])

    def by_integers(
        self,
        call: CallValues,
        memo: dict[Hashable, _T],
        loop_bounds: Mapping[Node, Any],
        find: Callable[[Intervals], _T],
    ) -> _T:
        """Returns `find(intervals)` for the intervals that follow from a launch's integer arguments and extents.

        The result is cached in `memo`, which is emptied when it is full.
        """
        if (found := memo.get(key := (self.integers(call.scalars), self._shapes))) is None:
            if len(memo) >= KEPT_SHAPES:
                memo.clear()
            kernel = self.kernel
            scalars = (pair for pair in zip(kernel.scalars, call.scalars) if not pair[0].type.is_float)
            known = {word: int(word.type.convert(bits)) for word, bits in scalars}
            for buffer, variable in zip(kernel.buffers, self.variables):
                known |= {extent(buffer, axis): size for axis, size in enumerate(variable.value.shape)}
            found = memo[key] = find(Intervals(known, loop_bounds))
        return found

    def numbered(self, boxes: Mapping[Buffer, Box]) -> list[tuple[int, Box]]:
        """Returns the boxes with each buffer's number in place of the buffer."""
        return [(number, boxes[buffer]) for number, buffer in enumerate(self.kernel.buffers) if buffer in boxes]

    def parts(self, boxes: Iterable[tuple[int, Box]]) -> Parts:
        """Returns the boxes with each array's variable in place of its number."""
        return [self.variables[number].part(box) for number, box in boxes]

    def _footprint(self) -> tuple[KernelFootprint, dict[Hashable, Boxes]]:
        """Returns the kernel's footprint, and the cache in which `boxes` keeps what follows from it."""
        return self.specialisation.derived.get("footprint") or self.derive(
            "footprint", lambda: (KernelFootprint(self.kernel), {})
        )

    @property
    def is_repeatable(self) -> bool:
        """Whether a second launch from the same state gives the same result, apart from rounding."""
        return self._footprint()[0].is_repeatable and not self.specialisation.translation.driver

    def boxes(self, call: CallValues) -> Boxes:
        """Returns the cells that a launch may read and write."""
        footprint, memo = self._footprint()

        def find(intervals: Intervals) -> Boxes:
            return Boxes(
                self.numbered(footprint.reads.boxes(intervals)), self.numbered(footprint.writes.boxes(intervals))
            )

        return self.by_integers(call, memo, footprint.loop_bounds, find)


def _variable(array: Array, source: ArrayInput, dual: Storage | None, owner: Any) -> ArrayVariable:
    """Returns the variable for one array of a launch. `owner` is the Python object that holds the array."""
    if source.path and isinstance(owner, Storage):
        return variable_of(owner, dual is not None)
    return ArrayVariable(
        array, source.form, variable_of(dual) if dual else None, bool(source.path), source.is_companion
    )


def _arrangement(form: ArrayForm) -> object:
    """Returns the part of a form in which an array and its companion must agree, since they share their indices."""
    return form.type, form.shape, form.mapping, form.offset


def workspace_input(buffer: Buffer) -> ArrayInput:
    """Returns the description of how a workspace is passed to a kernel."""
    return ArrayInput(None, ArrayForm(buffer.type, buffer.shape, None, (), None, None, False, False))
