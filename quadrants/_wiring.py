"""Connects the layers during `import quadrants`. Above all, it assigns the services that `_services.py` declares.

A service from a module that few programs need is a wrapper, which imports that module on first use.
"""

import sys
from typing import Any

from quadrants._config import Config
from quadrants._lang.matrix import to_matrix
from quadrants._lang.matrix_type import matrix_type
from quadrants._lang.operators import OPERATORS
from quadrants._quant import pickling as quant_pickling
from quadrants._quant.containers import QuantArray
from quadrants._runtime.transfers import copy_on_device, copy_on_host, launch_unobserved
from quadrants._services import Services
from quadrants._storage.factories import field, ndarray, tensor
from quadrants._storage.field import Field
from quadrants._storage.struct_field import StructField
from quadrants._unsupported import ImportRefuser, add_stand_ins


def _start_dump(config: Config) -> Any:
    from quadrants.dumps._recorder import for_init

    return for_init(config)


def _launch_adjoint(specialisation: Any, bound: Any) -> None:
    from quadrants._ad.bare import launch_bare_adjoint

    launch_bare_adjoint(specialisation, bound)


def _add_sparse_kinds() -> None:
    from quadrants._sparse.pickling import add_kinds

    add_kinds()


def _sparse_node(*description: Any) -> Any:
    from quadrants._sparse.nodes import make_node

    _add_sparse_kinds()
    return make_node(*description)


def provide_services() -> None:
    """Assigns every attribute of `Services`."""
    Services.operators = OPERATORS
    Services.to_matrix = to_matrix
    Services.field = field
    Services.ndarray = ndarray
    Services.tensor = tensor
    Services.matrix_type = matrix_type
    Services.quant_array = QuantArray
    Services.copy_on_device = copy_on_device
    Services.copy_on_host = copy_on_host
    Services.launch_adjoint = _launch_adjoint
    Services.sparse_node = _sparse_node
    Services.add_sparse_kinds = _add_sparse_kinds
    Services.launch_unobserved = launch_unobserved
    Services.start_dump = _start_dump
    Services.package = sys.modules["quadrants"]


def register_extensions() -> None:
    """Registers the pickles of quantised fields, and the errors that explain unsupported methods and imports."""
    quant_pickling.add_kinds()
    add_stand_ins(Field)
    add_stand_ins(StructField)
    sys.meta_path.append(ImportRefuser)
