"""The specialisations of a kernel for one set of templates, and their native launchers."""

from functools import partial
from typing import Any

from quadrants._frontend.frozen import FrozenConstants
from quadrants._runtime import loader
from quadrants._runtime.loader import Launcher
from quadrants._runtime.plan import BoundArguments
from quadrants._runtime.specialisation import Specialisation

# A program whose kernels run fewer times never loads the native executor. One that goes on waits for it once, since a
# thread that compiled it meanwhile would compete with the launches for the GIL, and slow down many of them.
_LAUNCHES_BEFORE_LOADING = 4

Match = tuple[Specialisation, BoundArguments]


def _launch_and_compare(launcher: Launcher, frozen: FrozenConstants, arguments: tuple[Any, ...]) -> Any:
    """Only a launch that the launcher has accepted uses those constants."""
    if (result := launcher(arguments)) is not NotImplemented:
        frozen.warn_of_changes(arguments)
    return result


class Family:
    """Its members differ in the forms of their arrays, and in what they assume about dataclasses."""

    def __init__(self, watchers: list[Any]) -> None:
        self.launchers: tuple[Launcher, ...] = ()
        self._launchers: dict[Specialisation, Launcher] = {}
        self._members: tuple[Specialisation, ...] = ()
        self._watchers = watchers  # They watch the objects that the family's key knows by identity.

    def add(self, specialisation: Specialisation) -> None:
        self._members = (specialisation, *self._members)
        specialisation.caches.add(self)

    def discard(self, specialisation: Specialisation) -> None:
        self._members = tuple(member for member in self._members if member is not specialisation)
        self._launchers.pop(specialisation, None)
        self._list_launchers()

    def match(self, arguments: tuple[Any, ...]) -> Match | None:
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
                native, driver = loader.make_launcher(specialisation), specialisation.translation.driver
                launcher = (lambda args: driver(partial(native, args))) if driver else native
                frozen = specialisation.translation.frozen
                self._launchers[specialisation] = partial(_launch_and_compare, launcher, frozen) if frozen else launcher
                self._list_launchers()
        return result

    def _list_launchers(self) -> None:
        members = None
        while members is not self._members:  # The garbage collector, or another thread, may discard one meanwhile.
            members = self._members
            self.launchers = tuple(launcher for member in members if (launcher := self._launchers.get(member)))
