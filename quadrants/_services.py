"""The one way in which a layer calls by name what a higher layer defines (dependency injection).

Each layer imports only those below it. But the language's public names force a few calls upwards: `qd.Vector.field`
allocates a field, although vectors are defined below storage. Each such call is an attribute of `Services`. The lower
layer calls the attribute, and `_wiring.py`, which is above the layers concerned, assigns it during `import quadrants`.

So this file is the complete list of upward dependencies, which `lint-imports` cannot see. Add to it, rather than reach
a higher layer through `importlib` or `sys.modules`.
"""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any


class Services:
    """The namespace of the services. It is never instantiated."""

    # Values have Python's operators, but the modules that implement those import the values' classes.
    operators: Mapping[str, Callable[..., Any]]  # The keys are special methods' names, such as "add" for `__add__`.
    to_matrix: Callable[[Any], Any]

    # Vectors, matrices, structs and their types have methods that allocate. Each service takes the type first.
    field: Callable[..., Any]
    ndarray: Callable[..., Any]
    tensor: Callable[..., Any]
    matrix_type: Callable[[tuple[Any, ...], Any], Any]  # It takes a shape and a dtype.

    # A node of a tree can have a child that packs quantised cells. The service takes that node first.
    quant_array: Callable[..., Any]

    # Storage on a GPU is copied by a kernel. The service takes the target and the source, and returns whether it has
    # succeeded.
    copy_on_device: Callable[[Any, Any], bool]

    # Large storage on the host is copied by a kernel too. The service takes the cells that the target and the source
    # span, and the axes of the copy.
    copy_on_host: Callable[[Any, Any, Any], None]

    # `kernel.grad` launches the kernel's adjoint. The service takes the specialisation and its bound arguments.
    launch_adjoint: Callable[[Any, Any], None]

    # A node makes a sparse child. The service takes the node, the method's name, the child's levels and its chunk size.
    sparse_node: Callable[[Any, str, Any, Any], Any]

    # A pickle may hold the first sparse node that the program meets. The service registers the readers for such
    # pickles.
    add_sparse_kinds: Callable[[], None]

    # Python accesses sparse and quantised fields through kernels that no dump shows. The service takes a function and
    # its arguments.
    launch_unobserved: Callable[..., None]

    # An option of `qd.init` starts a dump. The service takes the options and returns the recorder.
    start_dump: Callable[[Any], Any]

    # The package `quadrants` itself. The frontend looks at its public names in order to word some errors.
    package: ModuleType
