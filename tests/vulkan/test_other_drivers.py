"""What AMD's, Intel's and Apple's drivers do differently from lavapipe, as far as it can be shown without them."""

import copy
import ctypes
import dataclasses
import shutil
import subprocess
import sys
import types

import numpy as np
import pytest

from quadrants._devices.vulkan import api
from quadrants._devices.vulkan.adapters import float_modes
from quadrants_codegen.abi import Variant
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import const
from quadrants_codegen.ir.types import f32, f64, i32
from quadrants_codegen.module import Module
from quadrants_codegen.spirv.division import ROUGH_DIV
from quadrants_codegen.spirv.encoder import encode
from quadrants_codegen.spirv.target import SpirvTarget
from quadrants_codegen.target import Rule
from tests.optional import unavailable
from tests.vulkan.kernels import Sketch

# ---------------------------------------------------------------- division


def dividing_roughly(device, type, error):
    """The device, multiplying by the reciprocal as AMD's does. That is too large by `error` times epsilon."""

    def emit(e, node, args):
        inverse = e.assign("OpFDiv", type, e.constant(type, 1 + error * float(np.finfo(type.dtype).eps)), args[1])
        e.shader.annotations.append(f"OpDecorate {inverse} NoContraction")
        return e.assign("OpFMul", type, args[0], inverse)

    rough = copy.copy(device)
    rough.target = dataclasses.replace(device.target)
    rough.target.rules[ROUGH_DIV, type, None] = Rule("OpFMul", emit)
    return rough


def quotients(device, x, y, is_fast=None):
    k = Sketch()
    with k.parallel(len(x)) as i:
        out = k.record(k(ops.DIV, k.read(x, i), k.read(y, i), attr=is_fast), i, len(x))
    k.run(device)
    return out


@pytest.mark.parametrize("error", [0, 1, -1])
@pytest.mark.parametrize("type", [f32, f64], ids=str)
def test_division_is_corrected_unless_it_is_fast(device, type, error):
    rng, rough = np.random.default_rng(0), dividing_roughly(device, type, error)
    divisors, factors = (grid.ravel() for grid in np.meshgrid(np.arange(1, 1001), np.arange(-20, 21)))
    scattered = rng.normal(size=(2, 20_000)) * 2.0 ** rng.integers(-20, 20, (2, 20_000))
    x, y = np.hstack([[divisors * factors, divisors], scattered]).astype(type.dtype)
    np.testing.assert_array_equal(quotients(rough, x, y), x / y)
    assert (np.floor(quotients(rough, x, y, is_fast=True)) != np.floor(x / y)).any() or error > 0


@pytest.mark.parametrize("type", [f32, f64], ids=str)
def test_a_correct_division_stays_correct_at_every_size(device, type):
    rng, limits = np.random.default_rng(0), np.finfo(type.dtype)
    fractions = rng.choice([1, 1 + limits.eps, 2 - limits.eps, *rng.uniform(1, 2, 20)], (2, 100_000)).astype(type.dtype)
    x, y = np.ldexp(fractions, rng.integers(limits.minexp, limits.maxexp, fractions.shape))
    with np.errstate(all="ignore"):
        expected = x / y
    is_normal = expected > limits.tiny
    np.testing.assert_array_equal(quotients(device, x, y)[is_normal], expected[is_normal])


# ---------------------------------------------------------------- Metal

# Metal is C++ with address spaces, so a serial task can run on the host.
_METAL_AS_CPP = """
#define kernel extern "C"
#define device
#define constant const
#define coherent
typedef unsigned int uint;
typedef unsigned long ulong;
namespace metal {}
"""


def run_as_metal(sketch, target, folder):
    if not (shutil.which("spirv-cross") and shutil.which("g++")):
        unavailable("spirv-cross or g++ is not installed (source .ci/install-vulkan)")
    module = Module(sketch.kernel, target)
    (task,) = module.schedule.tasks
    code = module.lower(task, Variant.plain(sketch.kernel))
    translate = ["spirv-cross", "--msl", "--msl-version", "30000", "-"]
    metal = subprocess.run(translate, input=encode(code.text), capture_output=True, check=True).stdout.decode()
    source = _METAL_AS_CPP + "\n".join(line for line in metal.splitlines() if not line.startswith("#include"))
    library = folder / "task.so"
    subprocess.run(["g++", "-w", "-shared", "-fPIC", "-xc++", "-o", library, "-"], input=source.encode(), check=True)
    (array,) = sketch.arrays
    words = [array.ctypes.data if word.role == "address" else 0 for word in code.lowering.words]
    ctypes.CDLL(str(library)).main0((ctypes.c_uint64 * len(words))(*words))


def test_loads_stay_before_stores_in_metal(tmp_path):
    k, numbers = Sketch(), np.array([1, 2, 3], np.int32)
    array, places = k.array(numbers), [[const(i32, index)] for index in range(3)]
    loaded = [k.load(array, place) for place in places]
    for value, place in zip(loaded, places[1:] + places[:1]):
        k.store(array, value, place)
    run_as_metal(k, SpirvTarget(is_translated=True), tmp_path)
    assert numbers.tolist() == [3, 1, 2]


def test_the_module_for_a_translator_is_valid_and_right(device):
    translating = copy.copy(device)
    translating.target = dataclasses.replace(device.target, is_translated=True)
    assert translating.identity != device.identity
    k, flags, numbers = Sketch(), np.array([True, False]), np.array([1.5, 2.5], np.float32)
    with k.parallel(2) as i:
        out = k.record(k(ops.SELECT, k.read(flags, i), k.read(numbers, i), const(f32, 7)), i, 2)
    k.run(translating)
    assert out.tolist() == [1.5, 7]


# ---------------------------------------------------------------- float modes

ALL, ONLY_32, NONE = (
    getattr(api, f"VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_{name}") for name in ("ALL", "32_BIT_ONLY", "NONE")
)


@pytest.mark.parametrize(
    ("independence", "types_", "offered", "kept"),
    [
        (ONLY_32, {16, 64}, {16, 32, 64}, {16, 32, 64}),
        (ONLY_32, {16, 64}, {32, 64}, {32}),
        (NONE, {16, 64}, {16, 32, 64}, {16, 32, 64}),
        (NONE, {16, 64}, {16, 32}, set()),
        (NONE, {16}, {16, 32}, {16, 32}),
        (ALL, {16, 64}, {64}, {64}),
    ],
)
@pytest.mark.parametrize("mode", ["DenormPreserve", "RoundingModeRTE"])
def test_a_float_mode_is_set_if_all_the_widths_that_must_agree_offer_it(mode, independence, types_, offered, kept):
    controls = api.PhysicalDeviceFloatControlsProperties(denormBehaviorIndependence=NONE, roundingModeIndependence=NONE)
    field = "denormBehaviorIndependence" if mode == "DenormPreserve" else "roundingModeIndependence"
    setattr(controls, field, independence)
    for bits in offered:
        setattr(controls, f"shader{mode}Float{bits}", True)
    controls.shaderSignedZeroInfNanPreserveFloat32 = True
    expected = {"shaderSignedZeroInfNanPreserveFloat32", *(f"shader{mode}Float{bits}" for bits in kept)}
    assert float_modes(controls, {f"shaderFloat{bits}" for bits in types_}) == expected


# ---------------------------------------------------------------- the loader


@pytest.mark.skipif(sys.platform != "linux", reason="it stands in for macOS")
def test_the_loader_is_sought_where_macos_installers_put_it(monkeypatch, tmp_path):
    monkeypatch.setattr(api, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setenv("VULKAN_SDK", str(tmp_path))
    with pytest.raises(api.VulkanError, match="Install LunarG's Vulkan SDK"):
        api.load()
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libvulkan.1.dylib").write_text("This is no library.")
    with pytest.raises(api.VulkanError, match=f"{tmp_path}/lib/libvulkan.1.dylib"):
        api.load()
