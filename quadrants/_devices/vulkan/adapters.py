"""Finds the machine's physical Vulkan devices, which we call *adapters*, asks what each can do, and chooses one."""

from __future__ import annotations

import ctypes
import os
import sys
from ctypes import byref, c_void_p
from typing import Any

from . import api

# Without these features, no kernel can address memory, reduce, or be waited for.
REQUIRED_FEATURES = ("shaderInt64", "bufferDeviceAddress", "timelineSemaphore", "subgroupShuffle", "subgroupBallot")

# Each struct of features that we read and enable, and the extension that brings it.
_FEATURE_STRUCTS = {
    api.PhysicalDeviceVulkan11Features: None,
    api.PhysicalDeviceVulkan12Features: None,
    api.PhysicalDeviceShaderAtomicFloatFeaturesEXT: "VK_EXT_shader_atomic_float",
    api.PhysicalDeviceShaderAtomicFloat2FeaturesEXT: "VK_EXT_shader_atomic_float2",
    api.PhysicalDeviceShaderClockFeaturesKHR: "VK_KHR_shader_clock",
    api.PhysicalDeviceSubgroupSizeControlFeatures: "VK_EXT_subgroup_size_control",
}
_SUBGROUP_FEATURES = {
    "subgroupShuffle": api.VK_SUBGROUP_FEATURE_BASIC_BIT | api.VK_SUBGROUP_FEATURE_SHUFFLE_BIT,
    "subgroupBallot": api.VK_SUBGROUP_FEATURE_BASIC_BIT | api.VK_SUBGROUP_FEATURE_BALLOT_BIT,
}
# The kinds of device, in order of preference.
KINDS = {
    api.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete GPU",
    api.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated GPU",
    api.VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU: "virtual GPU",
    api.VK_PHYSICAL_DEVICE_TYPE_OTHER: "other",
    api.VK_PHYSICAL_DEVICE_TYPE_CPU: "software",
}
# For each degree of independence, the groups of float widths for which a module must set the same mode.
_TIED_WIDTHS: dict[int, list[tuple[int, ...]]] = {
    api.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL: [(16,), (32,), (64,)],
    api.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY: [(32,), (16, 64)],
    api.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE: [(16, 32, 64)],
}
# The most bytes of push constants that we use, whatever the device allows.
_MOST_PUSHED_BYTES = 256
_NO_DRIVER = "no Vulkan driver found a device. Install your GPU's driver, or Mesa's lavapipe to run in software"


def _flags(struct: Any) -> list[str]:
    """Returns the names of the feature flags in a struct of features."""
    return [name for name, _ in struct._fields_ if not name.startswith("_") and name not in ("sType", "pNext")]


def _chain(first: Any, *others: Any) -> Any:
    """Links structs through their `pNext` fields, and returns the first."""
    for struct, following in zip((first, *others), others, strict=False):
        struct.set("pNext", following)
    return first


def float_modes(controls: Any, features: set[str]) -> set[str]:
    """Returns the names of the float modes that any shader may set, whichever of the device's float widths it uses."""
    independences = {
        "SignedZeroInfNanPreserve": api.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL,
        "DenormPreserve": controls.denormBehaviorIndependence,
        "RoundingModeRTE": controls.roundingModeIndependence,
    }
    modes: set[str] = set()
    for mode, independence in independences.items():
        for widths in _TIED_WIDTHS[independence]:
            # Every device has f32. A width that the device lacks cannot occur in a shader, so its mode does not matter.
            names = [f"shader{mode}Float{bits}" for bits in widths if bits == 32 or f"shaderFloat{bits}" in features]
            if all(getattr(controls, name) for name in names):
                modes.update(names)
    return modes


class VulkanInstance:
    """The connection to the Vulkan loader. With `validate`, the validation layer's messages collect in `messages`."""

    def __init__(self, validate: bool) -> None:
        self.vk = vk = api.load()
        self.messages: list[str] = []
        offered = api.enumerate_all(vk.vkEnumerateInstanceExtensionProperties, api.ExtensionProperties, None)
        # MoltenVK is listed only for programs that ask for drivers that are not fully conformant.
        portable = any(extension.extensionName == b"VK_KHR_portability_enumeration" for extension in offered)
        extensions, layers = [], []
        if portable:
            extensions.append("VK_KHR_portability_enumeration")
        if validate:
            extensions.append("VK_EXT_debug_utils")
            layers.append("VK_LAYER_KHRONOS_validation")
        info = api.InstanceCreateInfo(
            flags=api.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portable else 0,
            pApplicationInfo=api.ApplicationInfo(pEngineName=b"quadrants", apiVersion=api.VK_API_VERSION_1_2),
            enabledLayerCount=len(layers),
            ppEnabledLayerNames=api.strings(layers),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=api.strings(extensions),
        )
        try:
            self.handle = api.create(vk.vkCreateInstance, info)
        except api.VulkanError as error:
            causes = {
                api.VK_ERROR_INCOMPATIBLE_DRIVER: _NO_DRIVER,
                api.VK_ERROR_LAYER_NOT_PRESENT: "QD_VULKAN_VALIDATE is set, but the validation layer is not installed",
            }
            raise api.VulkanError(causes.get(error.result, str(error)), error.result) from None
        if validate:
            self._listen()

    def _listen(self) -> None:
        """Registers the callback that prints and collects the validation layer's warnings and errors."""

        def record(severity: int, kind: int, data: Any, user: object) -> int:
            self.messages.append(data.contents.pMessage.decode(errors="replace"))
            print(self.messages[-1], file=sys.stderr)
            return 0

        self._callback = api.DebugCallback(record)
        info = api.DebugUtilsMessengerCreateInfoEXT(
            messageSeverity=api.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
            | api.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=api.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
            pfnUserCallback=ctypes.cast(self._callback, c_void_p).value,
        )
        prototype = ctypes.CFUNCTYPE(ctypes.c_int32, api.handle, c_void_p, c_void_p, c_void_p)
        function = prototype(self.vk.vkGetInstanceProcAddr(self.handle, b"vkCreateDebugUtilsMessengerEXT"))
        if not api.create(function, self.handle, info):
            raise api.VulkanError("the validation layer cannot report its messages")

    def adapters(self) -> list[Adapter]:
        """Returns every physical device, in the loader's order."""
        try:
            handles = api.enumerate_all(self.vk.vkEnumeratePhysicalDevices, api.handle, self.handle)
        except api.VulkanError as error:
            if error.result != api.VK_ERROR_INITIALIZATION_FAILED:
                raise
            handles = []  # The loader gives this error if none of the installed drivers has found any hardware.
        return [Adapter(self, handle) for handle in handles]


class Adapter:
    """One physical device, with its limits and features.

    `lacks` lists the requirements that the device does not meet. The other attributes are complete only if it is empty.
    """

    def __init__(self, instance: VulkanInstance, handle: int) -> None:
        self.instance, self.handle = instance, handle
        vk = instance.vk
        properties = api.PhysicalDeviceProperties()
        vk.vkGetPhysicalDeviceProperties(handle, byref(properties))
        self.name: str = properties.deviceName.decode(errors="replace")
        self.kind = KINDS.get(properties.deviceType, "other")
        if properties.apiVersion < api.VK_API_VERSION_1_2:
            self.lacks = ["Vulkan 1.2"]
            return

        limits = properties.limits
        self.max_shared_bytes: int = limits.maxComputeSharedMemorySize
        self.max_block_dim: int = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
        self.pushed_words: int = min(limits.maxPushConstantsSize, _MOST_PUSHED_BYTES) // 8
        self.max_blocks: int = limits.maxComputeWorkGroupCount[0]
        core, driver = api.PhysicalDeviceVulkan11Properties(), api.PhysicalDeviceDriverProperties()
        floats = api.PhysicalDeviceFloatControlsProperties()
        vk.vkGetPhysicalDeviceProperties2(handle, byref(_chain(api.PhysicalDeviceProperties2(), core, driver, floats)))
        self.driver: str = (driver.driverName + b" " + driver.driverInfo).decode(errors="replace")
        self.subgroup_size: int = core.subgroupSize
        self.max_allocation: int = core.maxMemoryAllocationSize
        self.memory = api.PhysicalDeviceMemoryProperties()
        vk.vkGetPhysicalDeviceMemoryProperties(handle, byref(self.memory))

        offered = api.enumerate_all(vk.vkEnumerateDeviceExtensionProperties, api.ExtensionProperties, handle, None)
        wanted = {*_FEATURE_STRUCTS.values(), "VK_KHR_portability_subset"}
        self.extensions = sorted({extension.extensionName.decode() for extension in offered} & wanted)
        chain, structs = self._feature_structs()
        vk.vkGetPhysicalDeviceFeatures2(handle, byref(chain))
        features = {name for struct in structs for name in _flags(struct) if getattr(struct, name)}
        features |= {name for name, bits in _SUBGROUP_FEATURES.items() if not bits & ~core.subgroupSupportedOperations}
        self.features = frozenset(features | float_modes(floats, features))
        self.max_pinned_block_dim = self._max_pinned_block_dim() if "subgroupSizeControl" in features else 0

        families = api.enumerate_all(vk.vkGetPhysicalDeviceQueueFamilyProperties, api.QueueFamilyProperties, handle)
        computing = [index for index, family in enumerate(families) if family.queueFlags & api.VK_QUEUE_COMPUTE_BIT]
        self.queue_family = computing[0] if computing else -1
        self.lacks = [name for name in REQUIRED_FEATURES if name not in features]
        if not computing:
            self.lacks.append("a compute queue")

    def _max_pinned_block_dim(self) -> int:
        """Returns the size of the largest block for which a pipeline may require a particular subgroup size."""
        control = api.PhysicalDeviceSubgroupSizeControlProperties()
        chain = _chain(api.PhysicalDeviceProperties2(), control)
        self.instance.vk.vkGetPhysicalDeviceProperties2(self.handle, byref(chain))
        if not control.requiredSubgroupSizeStages & api.VK_SHADER_STAGE_COMPUTE_BIT:
            return 0
        return int(control.maxComputeWorkgroupSubgroups) * self.subgroup_size

    def _feature_structs(self) -> tuple[Any, list[Any]]:
        """Returns a blank chain of the feature structs that this device knows, and those of them that hold flags."""
        first = api.PhysicalDeviceFeatures2()
        others = [struct() for struct, extension in _FEATURE_STRUCTS.items() if extension in (None, *self.extensions)]
        return _chain(first, *others), [first.features, *others]

    def open(self) -> int:
        """Creates a logical device with one queue, and enables each feature that we know and this device has."""
        chain, structs = self._feature_structs()
        for struct in structs:
            for name in _flags(struct):
                setattr(struct, name, name in self.features)
        queue = api.DeviceQueueCreateInfo(
            queueFamilyIndex=self.queue_family, queueCount=1, pQueuePriorities=api.QueuePriorities(1.0)
        )
        info = api.DeviceCreateInfo(
            pNext=chain,
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            enabledExtensionCount=len(self.extensions),
            ppEnabledExtensionNames=api.strings(self.extensions),
        )
        return api.create(self.instance.vk.vkCreateDevice, self.handle, info)

    def __str__(self) -> str:
        return f"{self.name} ({self.kind}; {'lacks ' + ', '.join(self.lacks) if self.lacks else self.driver})"


def choose(adapters: list[Adapter]) -> Adapter:
    """Returns the device whose number is in `QD_VISIBLE_DEVICE`, or else the best one. Software devices come last."""
    if not adapters:
        raise api.VulkanError(_NO_DRIVER)
    listing = "; ".join(f"{index}: {adapter}" for index, adapter in enumerate(adapters))
    if wanted := os.environ.get("QD_VISIBLE_DEVICE"):
        if not wanted.isdecimal() or int(wanted) >= len(adapters):
            raise api.VulkanError(f"QD_VISIBLE_DEVICE is {wanted!r}, but the Vulkan devices are {listing}")
        adapters = [adapters[int(wanted)]]
    usable = [adapter for adapter in adapters if not adapter.lacks]
    if not usable:
        raise api.VulkanError(f"no Vulkan device can run kernels; a newer driver may help. The devices are {listing}")
    return min(usable, key=lambda adapter: list(KINDS.values()).index(adapter.kind))
