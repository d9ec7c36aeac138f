"""Upstream's and Taichi's names for features that we lack.

Each name exists, and any use of it raises an error that says what is missing and what to do instead.
"""

from typing import Any, NoReturn

from quadrants._errors import QuadrantsUnsupportedError, also

# Each key is a message, and its value lists the names under `qd` that give that message.
FEATURES = {
    "Meshes are not supported. Keep the relations in fields of indices": "Mesh MeshInstance mesh_patch_idx",
    "Metal's queues are not supported. Use qd.vulkan": "interop.get_mps_command_queue",
    "Textures are not supported. Keep the texels in a field or an ndarray, and interpolate them in a func": """
        Format Texture types.rw_texture types.texture""",
    "Taichi's GGUI is not supported. Use qd.GUI for 2-D pictures and their keys, such as qd.GUI.ESCAPE. For 3-D, "
    "project the points and call gui.circles, or write them with qd.tools.PLYWriter": "ui",
    "Ahead-of-time modules are not supported. Call the kernels from Python, which caches their code on disk": """
        DeviceCapability aot""",
    "Argument packs are not supported. Annotate the parameter with a Python dataclass": "ArgPack argpack types.argpack",
    "This reduction is not supported. Combine the lanes with qd.simt.subgroup.shuffle_xor": """
        simt.subgroup.reduce_and simt.subgroup.reduce_mul simt.subgroup.reduce_or simt.subgroup.reduce_xor""",
    "The inner parts of Taichi's GUI are not supported. Use set_image, get_image, is_pressed and the drawing calls": """
        GUI.canvas GUI.cook_image GUI.core GUI.get_bool_environ GUI.img GUI.key_pressed""",
    "PaddlePaddle is not supported. Use to_numpy and from_numpy": """
        Field.from_paddle Field.to_paddle StructField.from_paddle StructField.to_paddle""",
    "Taichi's diagnosis is not supported. Run `python -m quadrants info`": "tools.diagnose",
    "Taichi's inner modules are not supported. What we have of them is in the module above": """
        linalg.matrixfree_cg linalg.sparse_cg linalg.sparse_matrix linalg.sparse_solver profiler.kernel_metrics
        profiler.kernel_profiler profiler.memory_profiler profiler.scoped_profiler tools.image tools.np2ply tools.video
        tools.vtk types.compound_types types.ndarray_type types.texture_type types.utils""",
}
_CAUSES = {name: cause for cause, names in FEATURES.items() for name in names.split()}


def refuse(name: str, error: type[Exception] = QuadrantsUnsupportedError) -> NoReturn:
    """Raises the error for one of the names in `FEATURES`."""
    raise error(f"qd.{name}: {_CAUSES[name]}.")


def refuse_in_lang(name: str, error: type = AttributeError) -> NoReturn:
    """Raises the error for a name that `qd.lang` lacks, as an instance of `error` too.

    Taichi's `lang` has its compiler's modules and a copy of most public names.
    """
    raise also(QuadrantsUnsupportedError, error)(
        f"qd.lang.{name}: Taichi's inner modules are not supported. Whatever is public is directly under `qd`."
    )


class ImportRefuser:
    """A finder in `sys.meta_path`, which gives an import such as `import quadrants.ui` the same message as `qd.ui`."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        package, _, inner = name.partition(".")
        if package == "quadrants" and inner in _CAUSES:
            refuse(inner, also(QuadrantsUnsupportedError, ModuleNotFoundError))
        if name.startswith("quadrants.lang."):  # This finder comes last, so the modules that exist never reach it.
            refuse_in_lang(name.removeprefix("quadrants.lang."), ModuleNotFoundError)


class UnsupportedName:
    """A stand-in for a function or a class that we lack. Calling, indexing or subclassing it raises an error."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"<qd.{self._name}, which is not supported>"

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(self._name)

    __getitem__ = __mro_entries__ = __call__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Tools such as `inspect` probe for these names, and expect an `AttributeError`.
            raise AttributeError(name)
        refuse(self._name)

    def __instancecheck__(self, value: Any) -> bool:
        return False


def stand_ins(owner: str = "") -> dict[str, Any]:
    """Returns the stand-ins, by name, for the namespace `qd.<owner>`, or for `qd` itself if `owner` is empty."""
    return {name.rpartition(".")[2]: UnsupportedName(name) for name in _CAUSES if name.rpartition(".")[0] == owner}


def add_stand_ins(kind: type) -> None:
    """Adds to a public class the stand-ins for its unsupported methods."""
    for name, stand_in in stand_ins(kind.__name__).items():
        setattr(kind, name, stand_in)
