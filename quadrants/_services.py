"""The few things that a layer needs from a layer above it.

The language's public names force these calls upwards: `qd.Vector.field` allocates, although a vector knows nothing of
storage. The lower layer declares and calls the service, and `_wiring.py`, which is above every layer, supplies
it.
"""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any


class Services:
    """A namespace, of which there is no instance."""

    # Values have Python's operators, but the arithmetic behind them makes new values.
    operators: Mapping[str, Callable[..., Any]]  # By the name of the special method, without its underscores.
    to_matrix: Callable[[Any], Any]

    # Vectors, matrices, structs and their types have methods that allocate. Each service takes the type first.
    field: Callable[..., Any]
    ndarray: Callable[..., Any]
    tensor: Callable[..., Any]
    matrix_type: Callable[[tuple[Any, ...], Any], Any]  # It takes a shape and a dtype.

    # A node of a tree can have a child that packs quantised cells. The service takes that node first.
    quant_array: Callable[..., Any]

    # Storage on a GPU is copied by a kernel. The service takes the target and the source, and says if it succeeded.
    copy_on_device: Callable[[Any, Any], bool]

    # So is storage on the host, once that pays. The service takes the cells that each spans, and the copy's axes.
    copy_on_host: Callable[[Any, Any, Any], None]

    # `kernel.grad` launches the kernel's adjoint. The service takes the specialisation and its bound arguments.
    launch_adjoint: Callable[[Any, Any], None]

    # A node makes a sparse child. The service takes the node, the method's name, the child's levels and its chunk size.
    sparse_node: Callable[[Any, str, Any, Any], Any]

    # A pickle may hold the first sparse node that the program meets.
    add_sparse_kinds: Callable[[], None]

    # Python changes a sparse tree by a kernel, which no dump shows. The service takes a function and its arguments.
    launch_unobserved: Callable[..., None]

    # An option of `qd.init` starts a dump. The service takes the options and returns the recorder.
    start_dump: Callable[[Any], Any]

    # The package `quadrants` itself. The frontend looks at its public names in order to word some errors.
    package: ModuleType
