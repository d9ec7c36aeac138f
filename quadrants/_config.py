"""The options of `qd.init`: their defaults, and how they are read from keywords and `QD_*` environment variables."""

import enum
import os
import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from quadrants._errors import suggestion, with_article
from quadrants_codegen.ir.types import BY_NAME, Type, f32, i32


class Arch(enum.Enum):
    """A backend."""

    x64 = "x64"
    arm64 = "arm64"
    python = "python"
    cuda = "cuda"
    vulkan = "vulkan"
    metal = "metal"
    amdgpu = "amdgpu"
    opengl = "opengl"
    gles = "gles"
    dx11 = "dx11"
    dx12 = "dx12"

    def __repr__(self) -> str:
        return str(self)


HOST = Arch.arm64 if platform.machine().lower() in ("arm64", "aarch64") else Arch.x64
GPUS = [Arch.cuda, Arch.metal, Arch.vulkan, Arch.amdgpu]
LOG_LEVELS = ("trace", "debug", "info", "warn", "error", "critical")

# Upstream's tuning knobs, with its defaults. They are accepted, and can be read back, but mean nothing here.
IGNORED: dict[str, Any] = {
    **dict.fromkeys(
        """advanced_optimization cache_loop_invariant_global_vars cfg_optimization demote_dense_struct_fors
        demote_no_access_mesh_fors detect_read_only make_block_local make_cpu_multithreading_loop make_mesh_block_local
        make_thread_local mesh_localize_to_end_mapping optimize_mesh_reordered_mapping quant_opt_atomic_demotion
        quant_opt_store_fusion real_matrix_scalarize short_circuit_operators src_ll_cache""".split(),  # noqa: SIM905
        True,
    ),
    **dict.fromkeys(
        """_test_mode ad_stack_experimental_enabled experimental_auto_mesh_local flatten_if force_scalarize_matrix
        external_metal_command_queue_is_torch_queue gdb_trigger half2_vectorization mesh_localize_all_attr_mappings
        mesh_localize_from_end_mapping move_loop_invariant_outside_if print_accessor_ir print_ir_dbg_info
        print_kernel_amdgcn print_kernel_asm print_kernel_llvm_ir print_kernel_llvm_ir_optimized print_non_pure
        print_preprocessed_ir print_struct_llvm_ir timeline""".split(),  # noqa: SIM905
        False,
    ),
    "ad_stack_size": 0,
    "ad_stack_sparse_threshold_bytes": 100 << 20,
    "auto_mesh_local_default_occupacy": 4,
    "cuda_stack_limit": 0,
    "debug_dump_path": "",
    "default_cpu_block_dim": 32,
    "device_memory_fraction": 0.0,
    "external_metal_command_queue": 0,
    "max_block_dim": 1024,
    "num_compile_threads": 4,
    "offline_cache_cleaning_factor": 0.25,
    "offline_cache_cleaning_policy": "lru",
    "opt_level": 1,
    "saturating_grid_dim": 0,
    "vk_api_version": "",
}


@dataclass
class Config:
    """The options of one session. `ignored` holds the values of the options in `IGNORED`."""

    arch: Arch
    default_fp: Type = f32
    default_ip: Type = i32
    fast_math: bool = True
    debug: bool = False
    check_out_of_bound: bool = False
    check_finite: bool = False
    random_seed: int = 0
    cpu_max_num_threads: int = 0  # 0 means one for each core.
    offline_cache: bool = True
    offline_cache_file_path: str = ""
    offline_cache_max_size_of_files: int = 100 << 20
    unrolling_limit: int = 32
    default_gpu_block_dim: int = 128
    raise_on_templated_floats: bool = False
    print_ir: bool = False
    print_full_traceback: bool = False
    log_level: str = "info"
    kernel_profiler: bool = False
    dump_tensor: str = ""
    dump_kernels: str = ""
    dump_launches: str = ""
    dump_metadata_only: bool = False
    dump_max_bytes: int = 0  # 0 means no limit.
    device_memory_GB: float = 1.0
    ignored: dict[str, Any] = field(default_factory=IGNORED.copy)

    @property
    def checks_bounds(self) -> bool:
        return self.debug or self.check_out_of_bound

    @property
    def checks_derivatives(self) -> bool:
        return self.debug or self.check_finite


_DEFAULTS = {name: value for name, value in vars(Config(HOST)).items() if name not in ("arch", "ignored")}
_CHOICES: dict[str, tuple[Any, ...]] = {
    "default_fp": tuple(BY_NAME[name] for name in ("f16", "f32", "f64")),
    "default_ip": tuple(BY_NAME[name] for name in ("i32", "i64")),
    "log_level": LOG_LEVELS,
}


def make_config(keywords: Mapping[str, Any], warn: Callable[[str], None]) -> Config:
    """Returns the options that keywords and environment variables give. The caller chooses the arch.

    A keyword overrides its variable, and `warn` is then given a message.
    """
    known = _DEFAULTS | IGNORED
    if unknown := [name for name in keywords if name not in known]:
        raise KeyError(f"qd.init has no option {', '.join(unknown)}.{suggestion(unknown[0], ['arch', *known])}")
    given = {name: value for name, value in keywords.items() if value is not None}
    variables = {name: text for name in known if (text := os.environ.get(f"QD_{name.upper()}"))}
    for name, text in variables.items():
        if name in given:
            warn(f"QD_{name.upper()} is overridden by the argument `{name}` of qd.init")
        else:
            given[name] = _parse(name, text, known[name])
    config = Config(HOST)
    for name, value in given.items():
        set_option(config, name, value)
    return config


def set_option(config: Config, name: str, value: Any) -> None:
    """Checks a value, converts it to the option's type, and stores it in `config`."""
    if name in IGNORED:
        config.ignored[name] = value
        return
    if name not in _DEFAULTS:
        raise AttributeError(f"there is no option `{name}` that can be set")
    kind = type(_DEFAULTS[name])
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif kind in (bool, int, float) and hasattr(value, "__float__" if kind is float else "__index__"):
        value = kind(value)
    if name in _CHOICES and value not in _CHOICES[name]:
        raise ValueError(f"{name} must be one of {', '.join(map(str, _CHOICES[name]))}, not {value!r}")
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {with_article(kind.__name__)}, not {value!r}")
    if isinstance(value, int) and value < 0 and name != "random_seed":
        raise ValueError(f"{name} cannot be negative")
    setattr(config, name, value)


def _parse(name: str, text: str, default: Any) -> Any:
    """Converts the text of an environment variable to the type of the option's default."""
    try:
        if isinstance(default, Type):
            # The text is a number of bits, so QD_DEFAULT_FP=64 gives "f64".
            return BY_NAME[default.name[0] + text]
        return bool(int(text)) if isinstance(default, bool) else type(default)(text)
    except (KeyError, ValueError):
        if isinstance(default, Type):
            wanted = "32 or 64"
        else:
            wanted = "0 or 1" if isinstance(default, bool) else "a number"
        raise ValueError(f"QD_{name.upper()} must be {wanted}, not {text!r}") from None


def parse_arch(name: str) -> list[Arch]:
    """Returns the backends that a name stands for. "gpu" stands for several, in order of preference."""
    names = {"cpu": [HOST], "gpu": GPUS, "x86_64": [Arch.x64]} | {arch.name: [arch] for arch in Arch}
    if name not in names:
        raise ValueError(f"{name!r} is no backend; choose from {', '.join(names)}")
    return names[name]
