"""Upstream's names for features that this implementation lacks. Each exists, and any use of it says so by name."""

from typing import Any, NoReturn

from quadrants._errors import QuadrantsUnsupportedError

# What is missing and what to do about it, for each name under `qd`.
FEATURES = {
    "Meshes are not supported. Keep the relations in fields of indices": "Mesh MeshInstance mesh_patch_idx",
    "Textures, Metal's queues and compiling for a list of capabilities are not supported": """
        DeviceCapability Format interop.get_mps_command_queue""",
}
_CAUSES = {name: cause for cause, names in FEATURES.items() for name in names.split()}


def refuse(name: str) -> NoReturn:
    raise QuadrantsUnsupportedError(f"qd.{name}: {_CAUSES[name]}.")


class Unsupported:
    """Stands in for a function or a class."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"<qd.{self._name}, which is not supported>"

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(self._name)

    __getitem__ = __mro_entries__ = __call__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Tools probe for these.
            raise AttributeError(name)
        refuse(self._name)

    def __instancecheck__(self, value: Any) -> bool:
        return False


def stand_ins(owner: str = "") -> dict[str, Any]:
    """For the names in one namespace under `qd`."""
    return {name.rpartition(".")[2]: Unsupported(name) for name in _CAUSES if name.rpartition(".")[0] == owner}
