"""Starts and ends sessions (`qd.init` and `qd.reset`), and gives access to the options of the running one."""

import dataclasses
import enum
import importlib
import os
from types import ModuleType
from typing import Any

from quadrants import _hooks, _session
from quadrants._config import HOST, LOG_LEVELS, Arch, Config, make_config, parse_arch, set_option
from quadrants._devices.base import Device, DeviceUnavailable
from quadrants._errors import QuadrantsRuntimeError
from quadrants._lang.dtypes import PUBLIC, DataType, scalar_type
from quadrants._runtime.compiling import lock
from quadrants._runtime.init_observers import switch_observers
from quadrants_codegen.ir.types import Type, f64

__version__ = (1, 3, 3)  # This is the version of the upstream release whose programs run here.

_BACKENDS = {HOST: "cpu", Arch.python: "python", Arch.cuda: "cuda", Arch.vulkan: "vulkan"}
# Options whose names begin with one of these cannot change during a session.
_READ_AT_START = ("default_fp", "default_ip", "random_seed", "cpu_max", "offline_cache", "kernel_profiler", "dump_")
_ALTERNATIVES = {
    Arch.metal: "Try qd.vulkan, with MoltenVK",
    **dict.fromkeys((Arch.amdgpu, Arch.opengl, Arch.gles, Arch.dx11, Arch.dx12), "Try qd.vulkan"),
}


def backend_module(arch: Arch) -> ModuleType:
    """Imports the module in `quadrants._devices` that implements `arch`, or raises `DeviceUnavailable`."""
    if arch not in _BACKENDS:
        raise DeviceUnavailable(f"it is not supported here. {_ALTERNATIVES.get(arch, 'Use qd.cpu')}.")
    return importlib.import_module(f"quadrants._devices.{_BACKENDS[arch]}")


def candidates(arch: Any) -> list[Arch]:
    """Returns the backends that an `arch` argument stands for, in order of preference."""
    if isinstance(arch, (list, tuple)):
        return [one for item in arch for one in candidates(item)]
    if not isinstance(arch, (Arch, str)):
        raise TypeError(f"arch must be a backend such as qd.cpu, or a list of them, not {arch!r}")
    return parse_arch(arch) if isinstance(arch, str) else [arch]


def _open(wanted: list[Arch], config: Config, enable_fallback: bool, notes: list[str]) -> tuple[Arch, Device]:
    """Opens the first backend in `wanted` that is available, or else the CPU, with a warning added to `notes`."""
    reasons = []
    for arch in wanted:
        try:
            return arch, backend_module(arch).open_device(config)
        except DeviceUnavailable as error:
            reasons.append(f"{arch.name} is unavailable: {error}")
    if not enable_fallback:
        raise QuadrantsRuntimeError("\n".join(reasons) or "The list of backends is empty.")
    notes.append("\n".join(["Falling back to the CPU.", *reasons]))
    return HOST, backend_module(HOST).open_device(config)


def init(
    arch: Any = None,
    default_fp: Any = None,
    default_ip: Any = None,
    _test_mode: bool = False,
    enable_fallback: bool = True,
    require_version: str | None = None,
    **kwargs: Any,
) -> None:
    """Starts a backend, and frees all earlier storage. Every option that is not given takes its default.

    `arch` is a backend, or a list of backends of which the first available one is used. If none is available, the CPU
    is used, with a warning. Under `enable_fallback=False` that is an error instead. The environment variable `QD_ARCH`
    overrides `arch`.
    """
    if require_version is not None:
        _check_version(require_version)
    notes: list[str] = []
    types = {"default_fp": default_fp, "default_ip": default_ip}
    config = make_config(kwargs | {name: _to_internal(value) for name, value in types.items()}, notes.append)
    wanted = candidates(os.environ.get("QD_ARCH") or (HOST if arch is None else arch))
    with lock:
        config.arch, device = _open(wanted, config, enable_fallback, notes)
        with switch_observers(config, is_dump_an_argument=kwargs.get("dump_tensor") is not None):
            reset()
            _session.active = _session.Session(config, device)
    if is_logging_effective("warn"):
        for note in notes:
            _hooks.warn(note, RuntimeWarning, stacklevel=2)


def _check_version(text: str) -> None:
    """Raises an error unless the language has the major version of `text`, and is at least as new."""
    parts = text.split(".")[:3]
    if not all(part.isdigit() for part in parts):
        raise ValueError(f'require_version must be like "1.3.0", not {text!r}')
    wanted = tuple(map(int, parts))
    if wanted[0] != __version__[0] or wanted > __version__:
        have = ".".join(map(str, __version__))
        raise QuadrantsRuntimeError(f"This program needs version {text} of the language, but this is {have}.")


def reset() -> None:
    """Frees all storage and compiled code. Call `qd.init` before using Quadrants again."""
    with lock:
        session, _session.active = _session.active, None
        if session:
            session.close()
        if _hooks.listener:
            _hooks.listener.after_reset()


def sync() -> None:
    """Waits until every kernel that has been launched has finished. Reading a result waits by itself."""
    if _session.active:
        _session.active.device.sync()


def _to_internal(value: Any) -> Any:
    """Converts a public dtype to the IR's type, and returns any other value of an option unchanged."""
    return scalar_type(value) if isinstance(value, DataType) else value


class _LiveOptions:
    """The options in force, as attributes with the names that `qd.init` takes.

    A changed option applies to kernels that are compiled afterwards.
    """

    def __getattr__(self, name: str) -> Any:
        config = _session.config()
        if name not in self.__dir__():
            raise AttributeError(f"there is no option `{name}`")
        value = config.ignored[name] if name in config.ignored else getattr(config, name)
        return PUBLIC[value] if isinstance(value, Type) else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith(_READ_AT_START):
            raise AttributeError(f"`{name}` cannot change while a backend runs. Give it to qd.init.")
        set_option(_session.current().config, name, _to_internal(value))

    def __dir__(self) -> list[str]:
        config = _session.config()
        return [*(option.name for option in dataclasses.fields(config) if option.name != "ignored"), *config.ignored]


cfg = _LiveOptions()


def dump_compile_config() -> None:
    """Prints each option in force, as `name=value`."""
    print("\n".join(f"{name}={getattr(cfg, name)}" for name in dir(cfg) if name[0] != "_"))


def set_logging_level(level: str) -> None:
    """Sets the lowest level of message that is shown. At a level above `qd.WARN`, `qd.init` gives no warnings."""
    set_option(_session.config(), "log_level", level)


def is_logging_effective(level: str) -> bool:
    """Returns whether messages of this level are shown."""
    return LOG_LEVELS.index(level) >= LOG_LEVELS.index(_session.config().log_level)


class extension(enum.Enum):
    """The optional features that upstream names."""

    adstack = enum.auto()
    assertion = enum.auto()
    bls = enum.auto()
    data64 = enum.auto()
    extfunc = enum.auto()
    mesh = enum.auto()
    quant = enum.auto()
    quant_basic = enum.auto()
    sparse = enum.auto()


def is_extension_enabled(ext: extension) -> bool:
    """Returns whether the running backend has an optional feature."""
    if ext is extension.data64:
        # A rule's key is (op, type, memory space), so this asks whether the target has any op on f64.
        return any(type is f64 for _, type, _ in _session.current().device.target.rules)
    return ext in (extension.adstack, extension.assertion, extension.quant, extension.quant_basic, extension.sparse)
