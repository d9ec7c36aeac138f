"""Families: the specialisations of a kernel for one set of templates, with their native launchers."""

from functools import partial
from typing import Any

from quadrants._frontend.frozen import FrozenConstants
from quadrants._runtime import loader
from quadrants._runtime.loader import Launcher
from quadrants._runtime.plan import BoundArguments
from quadrants._runtime.specialisation import Specialisation

# A program whose kernels run fewer times than this never loads the native executor. Any other program waits once for
# the executor to load. A thread that compiled it in the background would compete with the launches for the GIL, and
# would slow down many of them.
_LAUNCHES_BEFORE_LOADING = 4

Match = tuple[Specialisation, BoundArguments]


def _launch_and_check_constants(launcher: Launcher, frozen: FrozenConstants, arguments: tuple[Any, ...]) -> Any:
    """Launches natively, and then warns if a global or a member that became a constant has changed.

    The check comes second, because a launch uses those constants only if the launcher accepts it.
    """
    if (result := launcher(arguments)) is not NotImplemented:
        frozen.warn_of_changes(arguments)
    return result


def _wrap(native: Launcher, specialisation: Specialisation) -> Launcher:
    """Wraps a native launcher in the translation's driver and its check of frozen constants, if it has those.

    A *driver* launches the kernel several times for one call, as the rounds of a pipe need.
    """
    driver, frozen = specialisation.translation.driver, specialisation.translation.frozen
    launcher = (lambda args: driver(partial(native, args))) if driver else native
    return partial(_launch_and_check_constants, launcher, frozen) if frozen else launcher


class Family:
    """The specialisations of one kernel for one set of templates.

    They differ in the forms of their arrays, and in what they assume about dataclasses. `launchers` has the native
    launcher of each specialisation that has one, with the newest specialisation first.
    """

    def __init__(self, watchers: list[Any]) -> None:
        self.launchers: tuple[Launcher, ...] = ()
        self._launchers: dict[Specialisation, Launcher] = {}
        self._members: tuple[Specialisation, ...] = ()
        self._watchers = watchers  # These weak references watch the objects that the family's key knows by identity.

    def add(self, specialisation: Specialisation) -> None:
        self._members = (specialisation, *self._members)
        specialisation.caches.add(self)

    def discard(self, specialisation: Specialisation) -> None:
        self._members = tuple(member for member in self._members if member is not specialisation)
        self._launchers.pop(specialisation, None)
        self._list_launchers()

    def match(self, arguments: tuple[Any, ...]) -> Match | None:
        """Returns the newest specialisation whose guards hold, with the arguments bound to it, or None."""
        for specialisation in self._members:
            if bound := specialisation.plan.bind(arguments):
                return specialisation, bound
        return None

    def launch(self, match: Match) -> Any:
        """Launches through Python, and makes the native launcher for later launches once that is worthwhile."""
        specialisation, bound = match
        specialisation.offer_gradients(bound)
        result = specialisation.launch(bound)
        if specialisation.can_launch_natively and specialisation not in self._launchers:
            if not loader.make_launcher and specialisation.launches % _LAUNCHES_BEFORE_LOADING == 0:
                loader.load(specialisation.session.cache)
            if loader.make_launcher:
                self._launchers[specialisation] = _wrap(loader.make_launcher(specialisation), specialisation)
                self._list_launchers()
        return result

    def _list_launchers(self) -> None:
        """Rebuilds `launchers` from the current members."""
        members = None
        # The garbage collector or another thread may discard a member meanwhile, and then the tuple is built again.
        while members is not self._members:
            members = self._members
            self.launchers = tuple(launcher for member in members if (launcher := self._launchers.get(member)))
