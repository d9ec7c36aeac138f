"""Taichi's compute graphs. A graph is a list of launches whose arguments are names, which get values when it runs."""

import enum
from collections.abc import Callable, Iterator, Mapping

from quadrants._errors import QuadrantsRuntimeError, QuadrantsRuntimeTypeError
from quadrants._unsupported import refuse

# A kernel, and the name of the `Arg` for each of its parameters.
_Launch = tuple[Callable[..., object], list[str]]


class ArgKind(enum.Enum):
    """The kind of value that an `Arg` stands for. Textures are not supported."""

    SCALAR = enum.auto()
    MATRIX = enum.auto()
    NDARRAY = enum.auto()
    TEXTURE = enum.auto()
    RWTEXTURE = enum.auto()


class Arg:
    """A named argument of a compute graph. `dtype` and `ndim` have no effect, since kernels check their arguments."""

    def __init__(self, tag: ArgKind, name: str, dtype: object = None, ndim: int = 0) -> None:
        if tag in (ArgKind.TEXTURE, ArgKind.RWTEXTURE):
            refuse("Texture")
        self._name = name


class Graph:
    """A fixed list of launches, which `GraphBuilder.compile` returns."""

    def __init__(self, launches: list[_Launch]) -> None:
        self._launches = launches
        self._names = {name for _, names in launches for name in names}

    def run(self, args: Mapping[str, object]) -> None:
        """Launches the kernels in order. `args` has a value for the name of each `Arg`."""
        if missing := self._names - args.keys():
            raise QuadrantsRuntimeError(f"The graph needs a value for {', '.join(map(repr, sorted(missing)))}.")
        for kernel, names in self._launches:
            kernel(*[args[name] for name in names])


class GraphBuilder:
    """Gathers the launches of a compute graph."""

    def __init__(self) -> None:
        self._parts: list[_Launch | GraphBuilder] = []

    def dispatch(self, kernel_fn: Callable[..., object], *args: Arg) -> None:
        """Adds a launch of `kernel_fn`, with an `Arg` for each of its parameters."""
        if wrong := [type(arg).__name__ for arg in args if not isinstance(arg, Arg)]:
            raise QuadrantsRuntimeTypeError(f"dispatch takes a qd.graph.Arg for each parameter, not {wrong[0]}.")
        self._parts.append((kernel_fn, [arg._name for arg in args]))

    def create_sequential(self) -> "GraphBuilder":
        """Returns a new, empty list of launches, which may be appended to this one any number of times."""
        return GraphBuilder()

    def append(self, node: "GraphBuilder") -> None:
        """Adds the launches that `node` has when the graph is compiled."""
        self._parts.append(node)

    def compile(self) -> Graph:
        """Returns a graph of the launches that have been added so far."""
        return Graph(list(self._flattened()))

    def _flattened(self) -> Iterator[_Launch]:
        for part in self._parts:
            if isinstance(part, GraphBuilder):
                yield from part._flattened()
            else:
                yield part
