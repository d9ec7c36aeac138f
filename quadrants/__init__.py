"""The Quadrants kernel language: parallel kernels for the CPU, CUDA and Vulkan, written in Python."""

import typing as _typing
from importlib import import_module as _import_module

from quadrants import _installation  # noqa: F401 (it must run before any module that upstream also has)

# isort: split
from quadrants import _config, _wiring, types
from quadrants._api.arrays import (
    BufferView,
    Field,
    MatrixField,
    MatrixNdarray,
    MatrixTensor,
    Ndarray,
    ScalarField,
    ScalarNdarray,
    StructField,
    StructNdarray,
    Tensor,
    VectorNdarray,
    VectorTensor,
    field,
    local_array,
    ndarray,
    rescale_index,
    tensor,
    wrap,
)
from quadrants._api.functions import (
    abs,
    acos,
    asin,
    atan,
    atan2,
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_exchange,
    atomic_max,
    atomic_min,
    atomic_mul,
    atomic_or,
    atomic_sub,
    atomic_xor,
    bit_cast,
    bit_shr,
    cast,
    cbrt,
    ceil,
    clock_counter,
    cos,
    cosh,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    frexp,
    get_addr,
    global_thread_idx,
    hypot,
    log,
    log1p,
    log10,
    max,
    min,
    one,
    pow,
    randn,
    random,
    raw_div,
    raw_mod,
    round,
    rsqrt,
    select,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    volatile_load,
    zero,
)
from quadrants._api.kernels import grouped, kernel, ndrange, static
from quadrants._api.matrices import Matrix, Vector
from quadrants._api.options import cfg, init
from quadrants._api.structs import Struct, dataclass
from quadrants._errors import (
    QuadrantsAssertionError,
    QuadrantsCompilationError,
    QuadrantsIndexError,
    QuadrantsNameError,
    QuadrantsRuntimeError,
    QuadrantsRuntimeTypeError,
    QuadrantsSyntaxError,
    QuadrantsTypeError,
    QuadrantsUnsupportedError,
)
from quadrants._frontend.func_definition import func, pyfunc, real_func
from quadrants._lang.graphs import (
    GraphStatus,
    checkpoint,
    graph_do_while,
    graph_parallel,
    graph_parallel_context,
    stream_parallel,
)
from quadrants._lang.iteration import loop_config, static_assert, static_print
from quadrants._missing_dtypes import for_type as _for_missing_type
from quadrants._quant.containers import BitpackedFields
from quadrants._runtime.kernel import data_oriented
from quadrants._runtime.lifecycle import __version__ as __version__
from quadrants._runtime.lifecycle import (
    dump_compile_config,
    extension,
    is_extension_enabled,
    is_logging_effective,
    reset,
    set_logging_level,
    sync,
)
from quadrants._runtime.streams import Event, Stream, clock_freq_hz, create_event, create_stream
from quadrants._storage.field import Layout
from quadrants._storage.pickling import _unpickle as _unpickle
from quadrants._storage.tensor import Backend
from quadrants._storage.trees import FieldsBuilder, SNode, axes, deactivate_all_snodes, root
from quadrants._unsupported import stand_ins as _stand_ins
from quadrants.types import (
    Template,
    f16,
    f32,
    f64,
    float16,
    float32,
    float64,
    i8,
    i16,
    i32,
    i64,
    int8,
    int16,
    int32,
    int64,
    ref,
    sparse_matrix_builder,
    template,
    u1,
    u8,
    u16,
    u32,
    u64,
    uint1,
    uint8,
    uint16,
    uint32,
    uint64,
)

_wiring.provide_services()
_wiring.register_extensions()

__version_str__ = ".".join(map(str, __version__))

# The two enumerations are unpacked in the order in which `_config.py` lists their members.
x64, arm64, python, cuda, vulkan, metal, amdgpu, opengl, gles, dx11, dx12 = _config.Arch
x86_64, cpu, gpu = x64, _config.HOST, list(_config.GPUS)
TRACE, DEBUG, INFO, WARN, ERROR, CRITICAL = _config.LOG_LEVELS
# The axes of a tree of fields. Adding axes joins them.
i, j, k, l = axes(0), axes(1), axes(2), axes(3)  # noqa: E741
ij, ik, il, jk, jl, kl = i + j, i + k, i + l, j + k, j + l, k + l
ijk, ijl, ikl, jkl, ijkl = ij + k, ij + l, ik + l, jk + l, ij + kl
TaichiAssertionError = QuadrantsAssertionError
TaichiCompilationError = QuadrantsCompilationError
TaichiIndexError = QuadrantsIndexError
TaichiNameError = QuadrantsNameError
TaichiRuntimeError = QuadrantsRuntimeError
TaichiRuntimeTypeError = QuadrantsRuntimeTypeError
TaichiSyntaxError = QuadrantsSyntaxError
TaichiTypeError = QuadrantsTypeError
globals().update(_stand_ins())

# These names are imported on first use, so that `import quadrants` stays quick. Each maps to the module that defines
# it, or to None if it is a submodule itself.
_LAZY: dict[str, str | None] = {
    "_logging": None,
    "algorithms": None,
    "convert_layout": "layouts",
    "dump": "dumps",
    "dumps": None,
    "layouts": None,
    "profiler": None,
    "math": None,
    "mx": None,
    "simt": None,
    "perf_dispatch": "_dispatch",
    **dict.fromkeys(("ad", "experimental", "graph", "interop", "lang", "linalg", "sparse", "tools")),
    **dict.fromkeys(("assume_in_range", "block_local", "cache_read_only", "mesh_local", "pure"), "_hints"),
    **dict.fromkeys(("activate", "deactivate", "no_activate"), "_sparse.functions"),
    **dict.fromkeys(("append", "is_active", "length"), "_api.sparse"),
    "stop_grad": "_stop_grad",
    "GUI": "_gui.gui",
    **dict.fromkeys(("hex_to_rgb", "rgb_to_hex"), "_gui.colours"),
    "tile": None,
    "arange": "tile",
    **dict.fromkeys(("Direction", "GridPipe", "GridPipeError"), "_pipe"),
    **dict.fromkeys(
        ("cholesky", "eig", "make_spd", "outer", "polar_decompose", "solve", "svd", "sym_eig"), "_api.linalg"
    ),
}

__all__ = [
    "types", "QuadrantsAssertionError", "QuadrantsCompilationError", "QuadrantsIndexError", "QuadrantsNameError",
    "QuadrantsRuntimeError", "QuadrantsRuntimeTypeError", "QuadrantsSyntaxError", "QuadrantsTypeError",
    "QuadrantsUnsupportedError", "func", "pyfunc", "real_func", "atomic_add", "atomic_and", "atomic_cas",
    "atomic_exchange", "atomic_max", "atomic_min", "atomic_mul", "atomic_or", "atomic_sub", "atomic_xor",
    "volatile_load", "abs", "acos", "asin", "atan2", "bit_cast", "bit_shr", "cast", "ceil", "cos", "exp", "floor",
    "frexp", "global_thread_idx", "log", "max", "min", "one", "pow", "randn", "random", "raw_div", "raw_mod", "round",
    "rsqrt", "select", "sin", "sqrt", "tan", "tanh", "zero", "grouped", "loop_config", "ndrange", "static",
    "static_assert", "static_print", "Matrix", "Vector", "Struct", "dataclass", "data_oriented", "kernel", "cfg",
    "extension", "init", "is_extension_enabled", "is_logging_effective", "reset", "set_logging_level", "sync", "field",
    "ndarray", "tensor", "Field", "Layout", "MatrixField", "ScalarField", "MatrixNdarray", "Ndarray", "ScalarNdarray",
    "VectorNdarray", "StructField", "Backend", "MatrixTensor", "Tensor", "VectorTensor", "wrap", "Template", "f16",
    "f32", "f64", "float16", "float32", "float64", "i8", "i16", "i32", "i64", "int8", "int16", "int32", "int64", "ref",
    "sparse_matrix_builder", "atan", "cbrt", "cosh", "erf", "exp2", "expm1", "hypot", "log10", "log1p", "sinh",
    "template", "u1", "u8", "u16", "u32", "u64", "uint1", "uint8", "uint16", "uint32", "uint64", "x64", "arm64",
    "python", "cuda", "vulkan", "metal", "amdgpu", "x86_64", "cpu", "gpu", "TRACE", "DEBUG", "INFO", "WARN", "ERROR",
    "CRITICAL",
    "BufferView", "FieldsBuilder", "SNode", "axes", "clock_counter", "dump_compile_config", "get_addr", "rescale_index",
    "root", "i", "j", "k", "l", "ij", "ik", "il", "jk", "jl", "kl", "ijk", "ijl", "ikl", "jkl", "ijkl",
    "GraphStatus", "checkpoint", "graph_do_while", "graph_parallel", "graph_parallel_context",
    "BitpackedFields",
    "Event", "Stream", "clock_freq_hz", "create_event", "create_stream", "stream_parallel",
    "deactivate_all_snodes",
    "StructNdarray", "local_array",
    "opengl", "gles", "dx11", "dx12", "TaichiAssertionError", "TaichiCompilationError", "TaichiIndexError",
    "TaichiNameError", "TaichiRuntimeError", "TaichiRuntimeTypeError", "TaichiSyntaxError", "TaichiTypeError",
]  # fmt: skip


def _load(name: str) -> _typing.Any:
    """Imports a name of `_LAZY`, and keeps it in the package. Any other name gets an `AttributeError` with advice."""
    if name not in _LAZY:
        is_in_math = name[:1] != "_" and name in _import_module("quadrants.math").__all__
        advice = f" Did you mean `qd.math.{name}`?" if is_in_math else _for_missing_type(name)
        message = f"module 'quadrants' has no attribute {name!r}"
        raise AttributeError(f"{message}.{advice}" if advice else message)
    module = _import_module(f"quadrants.{_LAZY[name] or name}")
    return globals().setdefault(name, getattr(module, name) if _LAZY[name] else module)


if _typing.TYPE_CHECKING:  # A checker that saw `__getattr__` would accept every misspelt name.
    from quadrants import ad as ad
    from quadrants import algorithms as algorithms
    from quadrants import dumps as dumps
    from quadrants import experimental as experimental
    from quadrants import graph as graph
    from quadrants import interop as interop
    from quadrants import lang as lang
    from quadrants import layouts as layouts
    from quadrants import linalg as linalg
    from quadrants import math as math
    from quadrants import mx as mx
    from quadrants import profiler as profiler
    from quadrants import simt as simt
    from quadrants import sparse as sparse
    from quadrants import tile as tile
    from quadrants import tools as tools
    from quadrants._api.linalg import cholesky as cholesky
    from quadrants._api.linalg import eig as eig
    from quadrants._api.linalg import make_spd as make_spd
    from quadrants._api.linalg import outer as outer
    from quadrants._api.linalg import polar_decompose as polar_decompose
    from quadrants._api.linalg import solve as solve
    from quadrants._api.linalg import svd as svd
    from quadrants._api.linalg import sym_eig as sym_eig
    from quadrants._api.sparse import append as append
    from quadrants._api.sparse import is_active as is_active
    from quadrants._api.sparse import length as length
    from quadrants._dispatch import perf_dispatch as perf_dispatch
    from quadrants._gui.colours import hex_to_rgb as hex_to_rgb
    from quadrants._gui.colours import rgb_to_hex as rgb_to_hex
    from quadrants._gui.gui import GUI as GUI
    from quadrants._hints import assume_in_range as assume_in_range
    from quadrants._hints import block_local as block_local
    from quadrants._hints import cache_read_only as cache_read_only
    from quadrants._hints import mesh_local as mesh_local
    from quadrants._hints import pure as pure
    from quadrants._pipe import Direction as Direction
    from quadrants._pipe import GridPipe as GridPipe
    from quadrants._pipe import GridPipeError as GridPipeError
    from quadrants._sparse.functions import activate as activate
    from quadrants._sparse.functions import deactivate as deactivate
    from quadrants._sparse.functions import no_activate as no_activate
    from quadrants._stop_grad import stop_grad as stop_grad
    from quadrants.dumps import dump as dump
    from quadrants.layouts import convert_layout as convert_layout
    from quadrants.tile import arange as arange
else:
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
