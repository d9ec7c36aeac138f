"""The decorators `@qd.kernel` and `@qd.data_oriented`, and the object that finds the specialisation for each call."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar, overload

from quadrants import _hooks, _progress, _session
from quadrants._devices.streams import DeviceStream
from quadrants._errors import (
    QuadrantsCompilationError,
    QuadrantsRuntimeError,
    QuadrantsRuntimeTypeError,
    QuadrantsSyntaxError,
    also,
)
from quadrants._frontend.graphs import is_label
from quadrants._frontend.kernel_definition import Definition, ResumableDefinition
from quadrants._frontend.snapshot import Snapshot
from quadrants._frontend.templates import is_comparable, template_key
from quadrants._lang.trace import state
from quadrants._runtime import loader, observers, weakrefs
from quadrants._runtime.compiling import compiling
from quadrants._runtime.equal_templates import EqualTemplateCache, equality_key
from quadrants._runtime.family import Family, Match
from quadrants._runtime.shared_arguments import SharedArgument
from quadrants._runtime.specialisation import Specialisation
from quadrants._runtime.streams import device_stream
from quadrants._services import Services
from quadrants_codegen.ir.printer import to_text

if TYPE_CHECKING:
    from quadrants._runtime.lowered import Lowered

_Class = TypeVar("_Class", bound=type)


class Kernel:
    """A function that is compiled when it is first called, and again for other templates or other kinds of array."""

    __name__: str

    _definition_class: type[Definition] = Definition

    def __init__(self, function: Callable[..., Any], is_graph: bool = False, is_pure: bool = False) -> None:
        self._definition = self._definition_class(function, is_graph)
        self._definition.checks_purity = is_pure
        functools.update_wrapper(self, function)
        self._arity = len(self._definition.names)
        # The positions of the template parameters. They are known at the first call, which resolves the annotations.
        self._templates: list[int] = []
        self._families: dict[Hashable, Family] = {}
        # How often the identity of each live object occurs in the keys of `_families`.
        self._identities: Counter[Hashable] = Counter()
        self._equal_templates = EqualTemplateCache()

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}>"

    def __reduce__(self) -> str:
        return self.__qualname__  # type: ignore[attr-defined, no-any-return]

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _BoundKernel(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Launches the kernel, and returns its result."""
        try:
            if state.trace:
                raise QuadrantsSyntaxError(f"A kernel cannot call the kernel `{self.__name__}`. Make that a @qd.func.")
            if _hooks.listener:
                _hooks.listener.before_use()
            if kwargs or len(args) != self._arity:
                if "qd_stream" in kwargs and (stream := self._take_stream(kwargs)):
                    return stream.run(Kernel.__call__, (self, *args), kwargs)
                args = self._definition.arrange(args, kwargs)
            # Before the first call, `_templates` is empty and so is `_families`, so that call finds no family.
            family = self._families.get(self._known_key(args) if self._templates else ())
            if family and not (observers.active or _hooks.intercepting):
                # This is the fast path. Each native launcher checks its own guards, and declines a call that fails
                # them.
                for launcher in family.launchers:
                    if (result := launcher(args)) is not NotImplemented:
                        return result
            return self._launch(args, family)
        except (QuadrantsCompilationError, QuadrantsRuntimeError) as error:
            for arg in args:
                if isinstance(arg, SharedArgument):
                    arg._abandon(error)
            if _session.config().print_full_traceback:
                raise
            # The traceback is dropped, because the compiler's frames would only hide the message. Every traceback
            # quotes the next line.
            raise error.with_traceback(None) from None

    def _take_stream(self, kwargs: dict[str, Any], is_gradient: bool = False) -> DeviceStream | None:
        """Removes the keyword `qd_stream` from `kwargs`, and returns its stream, or None for the default stream.

        The keyword stays if the kernel has a parameter of that name. A launch that cannot use a stream is refused.
        """
        if "qd_stream" in self._definition.names or (stream := kwargs.pop("qd_stream", None)) is None:
            return None
        if is_gradient:
            conflict = "autodiff kernels"
        elif _hooks.intercepting and _hooks.interceptor.get():
            conflict = "autograd Tape or FwdMode, under which launches are autodiff kernels"
        elif self._definition.is_graph or isinstance(self._definition, ResumableDefinition):
            conflict = "graph=True kernels"
        else:
            return device_stream(stream)
        raise QuadrantsRuntimeError(
            f"qd_stream is not compatible with {conflict}. Launch `{self.__name__}` without it."
        )

    def _key(self, args: tuple[Any, ...], watched: list[Any]) -> tuple[Hashable, ...]:
        """Returns the key of the family for `args`. The objects that it knows by identity are added to `watched`."""
        return tuple([template_key(args[number], watched) for number in self._templates])

    def _known_key(self, args: tuple[Any, ...]) -> Hashable:
        """Returns the same key as `_key`, but more quickly.

        A template whose identity is already part of some family's key is known to count by identity, so it is not
        examined.
        """
        parts: list[Hashable] = []
        known = self._identities
        for number in self._templates:
            identity = id(args[number])
            parts.append(identity if identity in known else template_key(args[number], []))
        return tuple(parts)

    def _launch(self, args: tuple[Any, ...], family: Family | None) -> Any:
        """Launches through the Python executor, after translating the kernel if no specialisation fits `args`."""
        match = family.match(args) if family else None
        if family and match:
            return _launch_match(family, match)
        with loader.load_in_background(_session.current()):
            return _launch_match(*self._specialise(args))

    def _match(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Match:
        """Returns the specialisation for a call, with its bound arguments, and does not launch it.

        This serves callers that launch something else in the kernel's place, such as its adjoint.
        """
        if state.trace:
            raise QuadrantsSyntaxError(f"A kernel cannot call the kernel `{self.__name__}`. Make that a @qd.func.")
        _hooks.before_use()
        args = self._definition.arrange(args, kwargs)
        family = self._families.get(self._known_key(args))
        return (family and family.match(args)) or self._specialise(args)[1]

    @compiling
    def _specialise(self, args: tuple[Any, ...]) -> tuple[Family, Match]:
        """Adds a specialisation for `args` to their family, which is created if necessary, and returns both."""
        session = _session.current()
        self._templates = self._definition.templates
        watched: list[Any] = []
        key = self._key(args, watched)
        family = self._families.get(key)
        if family is None:
            family = Family(weakrefs.watch(watched, functools.partial(_forget, weakref.ref(self), key)))
        if match := family.match(args):  # Another thread has added one while this thread waited for the lock.
            return family, match
        has_comparable_template = any(map(is_comparable, watched))
        family.add(self._share_or_translate(args) if has_comparable_template else self._translate(args))
        # A part of a key that is a plain int is the identity of a template.
        if key not in self._families:
            self._identities.update(part for part in key if isinstance(part, int))
        self._families[key] = family
        session.own(self)
        if (match := family.match(args)) is None:
            raise QuadrantsRuntimeError(f"The arguments of `{self.__name__}` changed while it was being compiled.")
        return family, match

    def _share_or_translate(self, args: tuple[Any, ...]) -> Specialisation:
        """Returns a specialisation that was made for equal templates if one still fits, and otherwise a new one."""
        snapshot = Snapshot()
        key = equality_key([args[number] for number in self._templates], _session.config(), snapshot.watched)
        for specialisation in self._equal_templates.candidates(key, args):
            if specialisation.plan.bind(args):
                return specialisation
        specialisation = self._translate(args, snapshot)
        snapshot.finish(args)
        self._equal_templates.add(key, snapshot, specialisation)
        return specialisation

    def _translate(self, args: tuple[Any, ...], snapshot: Snapshot | None = None) -> Specialisation:
        """Runs the frontend. `snapshot`, if given, records the Python state that the translation reads."""
        session = _session.current()
        _hooks.log("debug", f"Translating the kernel {self.__name__}")
        with observers.compiling(None, self.__name__):
            translate, target = self._definition.translate, session.device.target
            translation = _progress.shown(self.__name__, translate, args, session.config, target, snapshot)
        if session.config.print_ir:
            print(to_text(translation.kernel))
        return Specialisation(translation, session)

    def _release(self) -> None:
        """Drops all specialisations. The session calls this when it ends."""
        self._families, self._identities, self._equal_templates = {}, Counter(), EqualTemplateCache()

    def lower(self, /, *args: Any, arch: Any = None, **kwargs: Any) -> "Lowered":
        """Compiles the kernel for these arguments without running it, and returns its IR, its code and the remarks.

        `arch` chooses the backend, whose hardware and driver need not be present.
        """
        # Few programs need this module, and it would slow down `import quadrants`.
        from quadrants._runtime.lowered import lower

        _hooks.before_use()
        return lower(self._definition, self._definition.arrange(args, kwargs), arch)

    def resume(self, /, *args: Any, from_checkpoint: int, **kwargs: Any) -> Any:
        """Launches the kernel from the top of the `qd.checkpoint` whose label is `from_checkpoint`."""
        raise also(QuadrantsSyntaxError, RuntimeError)(
            f"`{self.__name__}` has no checkpoint to resume from. That needs @qd.kernel(graph=True, checkpoints=True)."
        )

    def grad(self, /, *args: Any, **kwargs: Any) -> None:
        """Propagates gradients backwards through one launch of the kernel.

        The `.grad` of each array that the kernel writes is passed on to the `.grad` of the arrays that it reads. Give
        the arguments of that launch. Memory must be as the launch has left it.
        """
        try:
            self._take_stream(kwargs, is_gradient=True)
            Services.launch_adjoint(*self._match(args, kwargs))
        except (QuadrantsCompilationError, QuadrantsRuntimeError) as error:
            traceback = error.__traceback__ if _session.config().print_full_traceback else None
            raise error.with_traceback(traceback) from None


def _launch_match(family: Family, match: Match) -> Any:
    """Launches a specialisation through Python, or hands the launch to the active tape or forward mode."""
    if frozen := match[0].translation.frozen:
        frozen.warn_of_changes(match[1].arguments)
    interceptor = _hooks.intercepting and _hooks.interceptor.get()
    return interceptor.launch(*match) if interceptor else family.launch(match)


class _ResumableKernel(Kernel):
    """A kernel with `checkpoints=True`. Its last, hidden argument is the checkpoint from which it starts."""

    _definition_class = ResumableDefinition

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # This call only refuses a stream, or removes a `qd_stream` of None.
        self._take_stream(kwargs)
        return super().__call__(*self._definition.arrange(args, kwargs))

    def resume(self, /, *args: Any, from_checkpoint: int, **kwargs: Any) -> Any:
        if not is_label(from_checkpoint):
            raise QuadrantsRuntimeTypeError(
                "from_checkpoint= must be an int or IntEnum value that labels a qd.checkpoint, such as "
                f"`status.checkpoint` after a launch that has yielded; got {from_checkpoint!r}."
            )
        self._take_stream(kwargs)
        # `arrange` ends with the hidden argument, which is replaced here.
        return super().__call__(*self._definition.arrange(args, kwargs)[:-1], int(from_checkpoint))


class _BoundKernel(functools.partial[Any]):
    """A kernel that is a method, bound to its object."""

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func.lower(*self.args, *args, **kwargs)  # type: ignore[attr-defined]

    def grad(self, /, *args: Any, **kwargs: Any) -> None:
        self.func.grad(*self.args, *args, **kwargs)  # type: ignore[attr-defined]

    def resume(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func.resume(*self.args, *args, **kwargs)  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        return self.args[0] if name == "__self__" else getattr(self.func, name)


def _forget(owner: "weakref.ref[Kernel]", key: tuple[Hashable, ...], dead: object) -> None:
    """Drops the family for `key`, because an object that the key knows by identity has died."""
    if (kernel := owner()) and kernel._families.pop(key, None):
        for identity in (part for part in key if isinstance(part, int)):
            kernel._identities[identity] -= 1
            if kernel._identities[identity] <= 0:
                del kernel._identities[identity]


def kernel(
    _fn: Callable[..., Any] | None = None,
    *,
    pure: bool | None = None,
    fastcache: bool = False,
    graph: bool = False,
    checkpoints: bool = False,
) -> Any:
    """Marks a function that Python calls and a backend runs. Its outermost loops are parallel.

    `graph=True` lets the kernel use the constructs of `qd.graph`. With `checkpoints=True` as well, it may use
    `qd.checkpoint`. Every kernel is cached, so `fastcache=True` only asks for a warning if the kernel reads a global.
    `pure` is a deprecated name for `fastcache`.
    """
    if pure is not None:
        _hooks.warn("@qd.kernel(pure=...) is deprecated; use `fastcache` instead.", DeprecationWarning, stacklevel=2)
    kind = _ResumableKernel if checkpoints else Kernel
    make = functools.partial(kind, is_graph=graph, is_pure=bool(pure or fastcache))
    return make if _fn is None else make(_fn)


@overload
def data_oriented(cls: _Class, *, stable_members: bool = False, template_primitives: bool = True) -> _Class: ...
@overload
def data_oriented(*, stable_members: bool = False, template_primitives: bool = True) -> Callable[[_Class], _Class]: ...
def data_oriented(cls: type | None = None, *, stable_members: bool = False, template_primitives: bool = True) -> Any:
    """Lets a class have kernels as methods.

    An object of the class is a template, so its fields and numbers are read once, when a kernel is compiled. A member
    that is an ndarray is read at each launch. Under `template_primitives=False`, so is a member that is a number.
    """

    def mark(marked: Any) -> Any:
        marked._is_data_oriented, marked._has_runtime_numbers = True, not template_primitives
        return marked

    return mark if cls is None else mark(cls)
