"""The part of the Vulkan 1.2 C interface that we call, declared for ctypes.

Every name is that of `vulkan_core.h`, against which a test checks each size, offset and constant.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from ctypes import POINTER, c_char, c_char_p, c_float, c_int32, c_size_t, c_uint8
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from ctypes import c_void_p as pointer
from typing import Any

from quadrants._devices.gpu import AFTER_A_FAULT
from quadrants._errors import QuadrantsRuntimeError, show_as_base

handle = u64

VK_API_VERSION_1_2 = 1 << 22 | 2 << 12
VK_TIMEOUT = 2
VK_ERROR_OUT_OF_HOST_MEMORY = -1
VK_ERROR_OUT_OF_DEVICE_MEMORY = -2
VK_ERROR_INITIALIZATION_FAILED = -3
VK_ERROR_DEVICE_LOST = -4
VK_ERROR_MEMORY_MAP_FAILED = -5
VK_ERROR_LAYER_NOT_PRESENT = -6
VK_ERROR_EXTENSION_NOT_PRESENT = -7
VK_ERROR_FEATURE_NOT_PRESENT = -8
VK_ERROR_INCOMPATIBLE_DRIVER = -9
VK_ERROR_TOO_MANY_OBJECTS = -10
VK_ERROR_UNKNOWN = -13
VK_ACCESS_MEMORY_READ_BIT = 0x8000
VK_ACCESS_MEMORY_WRITE_BIT = 0x10000
VK_ACCESS_HOST_READ_BIT = 0x2000
VK_BUFFER_USAGE_TRANSFER_SRC_BIT = 0x1
VK_BUFFER_USAGE_TRANSFER_DST_BIT = 0x2
VK_BUFFER_USAGE_STORAGE_BUFFER_BIT = 0x20
VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT = 0x20000
VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT = 0x1
VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT = 0x2
VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT = 0x100
VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT = 0x1000
VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT = 0x2
VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR = 0x1
VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT = 0x2
VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT = 0x1
VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT = 0x2
VK_MEMORY_PROPERTY_HOST_COHERENT_BIT = 0x4
VK_MEMORY_PROPERTY_HOST_CACHED_BIT = 0x8
VK_PHYSICAL_DEVICE_TYPE_OTHER = 0
VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU = 1
VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU = 2
VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU = 3
VK_PHYSICAL_DEVICE_TYPE_CPU = 4
VK_PIPELINE_BIND_POINT_COMPUTE = 1
VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT = 0x2
VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT = 0x800
VK_PIPELINE_STAGE_TRANSFER_BIT = 0x1000
VK_PIPELINE_STAGE_HOST_BIT = 0x4000
VK_QUEUE_COMPUTE_BIT = 0x2
VK_SEMAPHORE_TYPE_TIMELINE = 1
VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY = 0
VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL = 1
VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE = 2
VK_SHADER_STAGE_COMPUTE_BIT = 0x20
VK_SUBGROUP_FEATURE_BASIC_BIT = 0x1
VK_SUBGROUP_FEATURE_BALLOT_BIT = 0x8
VK_SUBGROUP_FEATURE_SHUFFLE_BIT = 0x10


class VulkanStruct(ctypes.Structure):
    """A C struct that fills in its own `sType`, and keeps alive the structs that its fields point to."""

    structure_type: int | None = None

    def __init__(self, **fields: Any) -> None:
        super().__init__()
        if self.structure_type is not None:
            self.sType = self.structure_type
        self._pointees: list[Any] = []
        for name, value in fields.items():
            self.set(name, value)

    def set(self, name: str, value: Any) -> None:
        """Sets a field. A ctypes object that is given for a pointer is kept alive, and its address is stored."""
        # ctypes reads a pointer field as an int or as None.
        if isinstance(getattr(self, name), int | None) and not isinstance(value, int | bytes | None):
            self._pointees.append(value)
            value = ctypes.addressof(value)
        setattr(self, name, value)


def _struct(name: str, structure_type: int | None = None, /, **fields: Any) -> Any:
    """Declares the struct `Vk<name>`. Fields that start with `_` stand for runs of members that we never touch."""
    header = [] if structure_type is None else [("sType", u32), ("pNext", pointer)]
    members = {"_fields_": header + list(fields.items()), "structure_type": structure_type}
    return type("Vk" + name, (VulkanStruct,), members)


def strings(names: list[str]) -> Any:
    return (c_char_p * len(names))(*(name.encode() for name in names))


# fmt: off
ApplicationInfo = _struct(
    "ApplicationInfo", 0, pApplicationName=c_char_p, applicationVersion=u32, pEngineName=c_char_p, engineVersion=u32,
    apiVersion=u32)
InstanceCreateInfo = _struct(
    "InstanceCreateInfo", 1, flags=u32, pApplicationInfo=pointer, enabledLayerCount=u32, ppEnabledLayerNames=pointer,
    enabledExtensionCount=u32, ppEnabledExtensionNames=pointer)
ExtensionProperties = _struct("ExtensionProperties", extensionName=c_char * 256, specVersion=u32)
DebugUtilsMessengerCreateInfoEXT = _struct(
    "DebugUtilsMessengerCreateInfoEXT", 1000128004, flags=u32, messageSeverity=u32, messageType=u32,
    pfnUserCallback=pointer, pUserData=pointer)
DebugUtilsMessengerCallbackDataEXT = _struct(
    "DebugUtilsMessengerCallbackDataEXT", 1000128003, flags=u32, pMessageIdName=c_char_p, messageIdNumber=c_int32,
    pMessage=c_char_p, _0=u64 * 6)
DebugCallback = ctypes.CFUNCTYPE(u32, u32, u32, POINTER(DebugUtilsMessengerCallbackDataEXT), pointer)

PhysicalDeviceLimits = _struct(
    "PhysicalDeviceLimits", _0=u32 * 8, maxPushConstantsSize=u32, _1=u32 * 45,
    maxComputeSharedMemorySize=u32, maxComputeWorkGroupCount=u32 * 3, maxComputeWorkGroupInvocations=u32,
    maxComputeWorkGroupSize=u32 * 3, _2=u64 * 32)
PhysicalDeviceProperties = _struct(
    "PhysicalDeviceProperties", apiVersion=u32, driverVersion=u32, vendorID=u32, deviceID=u32, deviceType=u32,
    deviceName=c_char * 256, pipelineCacheUUID=c_uint8 * 16, limits=PhysicalDeviceLimits, _0=u32 * 5)
PhysicalDeviceProperties2 = _struct("PhysicalDeviceProperties2", 1000059001, properties=PhysicalDeviceProperties)
PhysicalDeviceVulkan11Properties = _struct(
    "PhysicalDeviceVulkan11Properties", 50, _0=u32 * 12, subgroupSize=u32, subgroupSupportedStages=u32,
    subgroupSupportedOperations=u32, _1=u32 * 6, maxMemoryAllocationSize=u64)
PhysicalDeviceDriverProperties = _struct(
    "PhysicalDeviceDriverProperties", 1000196000, driverID=u32, driverName=c_char * 256, driverInfo=c_char * 256,
    _0=u32)
PhysicalDeviceFloatControlsProperties = _struct(
    "PhysicalDeviceFloatControlsProperties", 1000197000, denormBehaviorIndependence=u32, roundingModeIndependence=u32,
    shaderSignedZeroInfNanPreserveFloat16=u32, shaderSignedZeroInfNanPreserveFloat32=u32,
    shaderSignedZeroInfNanPreserveFloat64=u32, shaderDenormPreserveFloat16=u32, shaderDenormPreserveFloat32=u32,
    shaderDenormPreserveFloat64=u32, _0=u32 * 3, shaderRoundingModeRTEFloat16=u32, shaderRoundingModeRTEFloat32=u32,
    shaderRoundingModeRTEFloat64=u32, _1=u32 * 3)
PhysicalDeviceSubgroupSizeControlProperties = _struct(
    "PhysicalDeviceSubgroupSizeControlProperties", 1000225000, _0=u32 * 2, maxComputeWorkgroupSubgroups=u32,
    requiredSubgroupSizeStages=u32)
QueueFamilyProperties = _struct("QueueFamilyProperties", queueFlags=u32, queueCount=u32, _0=u32 * 4)
MemoryType = _struct("MemoryType", propertyFlags=u32, heapIndex=u32)
MemoryHeap = _struct("MemoryHeap", size=u64, flags=u32)
PhysicalDeviceMemoryProperties = _struct(
    "PhysicalDeviceMemoryProperties", memoryTypeCount=u32, memoryTypes=MemoryType * 32, memoryHeapCount=u32,
    memoryHeaps=MemoryHeap * 16)

PhysicalDeviceFeatures = _struct(
    "PhysicalDeviceFeatures", _0=u32 * 39, shaderFloat64=u32, shaderInt64=u32, shaderInt16=u32, _1=u32 * 13)
PhysicalDeviceFeatures2 = _struct("PhysicalDeviceFeatures2", 1000059000, features=PhysicalDeviceFeatures)
PhysicalDeviceVulkan11Features = _struct(
    "PhysicalDeviceVulkan11Features", 49, storageBuffer16BitAccess=u32, _0=u32 * 11)
PhysicalDeviceVulkan12Features = _struct(
    "PhysicalDeviceVulkan12Features", 51, _0=u32 * 2, storageBuffer8BitAccess=u32, _1=u32 * 2,
    shaderBufferInt64Atomics=u32, shaderSharedInt64Atomics=u32, shaderFloat16=u32, shaderInt8=u32, _2=u32 * 28,
    timelineSemaphore=u32, bufferDeviceAddress=u32, _3=u32 * 8)
PhysicalDeviceShaderAtomicFloatFeaturesEXT = _struct(
    "PhysicalDeviceShaderAtomicFloatFeaturesEXT", 1000260000, _0=u32, shaderBufferFloat32AtomicAdd=u32, _1=u32,
    shaderBufferFloat64AtomicAdd=u32, _2=u32, shaderSharedFloat32AtomicAdd=u32, _3=u32,
    shaderSharedFloat64AtomicAdd=u32, _4=u32 * 4)
PhysicalDeviceShaderAtomicFloat2FeaturesEXT = _struct(
    "PhysicalDeviceShaderAtomicFloat2FeaturesEXT", 1000273000, _0=u32 * 3, shaderBufferFloat32AtomicMinMax=u32,
    shaderBufferFloat64AtomicMinMax=u32, _1=u32 * 3, shaderSharedFloat32AtomicMinMax=u32,
    shaderSharedFloat64AtomicMinMax=u32, _2=u32 * 2)
PhysicalDeviceShaderClockFeaturesKHR = _struct(
    "PhysicalDeviceShaderClockFeaturesKHR", 1000181000, shaderSubgroupClock=u32, _0=u32)
PhysicalDeviceSubgroupSizeControlFeatures = _struct(
    "PhysicalDeviceSubgroupSizeControlFeatures", 1000225002, subgroupSizeControl=u32, computeFullSubgroups=u32)

DeviceQueueCreateInfo = _struct(
    "DeviceQueueCreateInfo", 2, flags=u32, queueFamilyIndex=u32, queueCount=u32, pQueuePriorities=pointer)
DeviceCreateInfo = _struct(
    "DeviceCreateInfo", 3, flags=u32, queueCreateInfoCount=u32, pQueueCreateInfos=pointer, enabledLayerCount=u32,
    ppEnabledLayerNames=pointer, enabledExtensionCount=u32, ppEnabledExtensionNames=pointer, pEnabledFeatures=pointer)

BufferCreateInfo = _struct(
    "BufferCreateInfo", 12, flags=u32, size=u64, usage=u32, sharingMode=u32, queueFamilyIndexCount=u32,
    pQueueFamilyIndices=pointer)
MemoryRequirements = _struct("MemoryRequirements", size=u64, alignment=u64, memoryTypeBits=u32)
MemoryAllocateInfo = _struct("MemoryAllocateInfo", 5, allocationSize=u64, memoryTypeIndex=u32)
MemoryAllocateFlagsInfo = _struct("MemoryAllocateFlagsInfo", 1000060000, flags=u32, deviceMask=u32)
BufferDeviceAddressInfo = _struct("BufferDeviceAddressInfo", 1000244001, buffer=handle)
BufferCopy = _struct("BufferCopy", srcOffset=u64, dstOffset=u64, size=u64)

ShaderModuleCreateInfo = _struct("ShaderModuleCreateInfo", 16, flags=u32, codeSize=c_size_t, pCode=c_char_p)
PushConstantRange = _struct("PushConstantRange", stageFlags=u32, offset=u32, size=u32)
PipelineLayoutCreateInfo = _struct(
    "PipelineLayoutCreateInfo", 30, flags=u32, setLayoutCount=u32, pSetLayouts=pointer, pushConstantRangeCount=u32,
    pPushConstantRanges=pointer)
PipelineShaderStageCreateInfo = _struct(
    "PipelineShaderStageCreateInfo", 18, flags=u32, stage=u32, module=handle, pName=c_char_p,
    pSpecializationInfo=pointer)
PipelineShaderStageRequiredSubgroupSizeCreateInfo = _struct(
    "PipelineShaderStageRequiredSubgroupSizeCreateInfo", 1000225001, requiredSubgroupSize=u32)
ComputePipelineCreateInfo = _struct(
    "ComputePipelineCreateInfo", 29, flags=u32, stage=PipelineShaderStageCreateInfo, layout=handle,
    basePipelineHandle=handle, basePipelineIndex=c_int32)

CommandPoolCreateInfo = _struct("CommandPoolCreateInfo", 39, flags=u32, queueFamilyIndex=u32)
CommandBufferAllocateInfo = _struct(
    "CommandBufferAllocateInfo", 40, commandPool=handle, level=u32, commandBufferCount=u32)
CommandBufferBeginInfo = _struct("CommandBufferBeginInfo", 42, flags=u32, pInheritanceInfo=pointer)
MemoryBarrier = _struct("MemoryBarrier", 46, srcAccessMask=u32, dstAccessMask=u32)
SubmitInfo = _struct(
    "SubmitInfo", 4, waitSemaphoreCount=u32, pWaitSemaphores=pointer, pWaitDstStageMask=pointer, commandBufferCount=u32,
    pCommandBuffers=pointer, signalSemaphoreCount=u32, pSignalSemaphores=pointer)
SemaphoreCreateInfo = _struct("SemaphoreCreateInfo", 9, flags=u32)
SemaphoreTypeCreateInfo = _struct("SemaphoreTypeCreateInfo", 1000207002, semaphoreType=u32, initialValue=u64)
TimelineSemaphoreSubmitInfo = _struct(
    "TimelineSemaphoreSubmitInfo", 1000207003, waitSemaphoreValueCount=u32, pWaitSemaphoreValues=pointer,
    signalSemaphoreValueCount=u32, pSignalSemaphoreValues=pointer)
SemaphoreWaitInfo = _struct(
    "SemaphoreWaitInfo", 1000207004, flags=u32, semaphoreCount=u32, pSemaphores=pointer, pValues=pointer)
# fmt: on

QueuePriorities = c_float * 1

# Result and parameters of each function. r: VkResult, v: void, i: 32 bits, l: 64 bits or a handle, p: a pointer.
FUNCTIONS = {
    "vkAllocateCommandBuffers": "r lpp",
    "vkAllocateMemory": "r lppp",
    "vkBeginCommandBuffer": "r lp",
    "vkBindBufferMemory": "r llll",
    "vkCmdBindPipeline": "v lil",
    "vkCmdCopyBuffer": "v lllip",
    "vkCmdDispatch": "v liii",
    "vkCmdFillBuffer": "v lllli",
    "vkCmdPipelineBarrier": "v liiiipipip",
    "vkCmdPushConstants": "v lliiip",
    "vkCmdUpdateBuffer": "v llllp",
    "vkCreateBuffer": "r lppp",
    "vkCreateCommandPool": "r lppp",
    "vkCreateComputePipelines": "r llippp",
    "vkCreateDevice": "r lppp",
    "vkCreateInstance": "r ppp",
    "vkCreatePipelineLayout": "r lppp",
    "vkCreateSemaphore": "r lppp",
    "vkCreateShaderModule": "r lppp",
    "vkDestroyBuffer": "v llp",
    "vkDestroyPipeline": "v llp",
    "vkDestroyShaderModule": "v llp",
    "vkEndCommandBuffer": "r l",
    "vkEnumerateDeviceExtensionProperties": "r lppp",
    "vkEnumerateInstanceExtensionProperties": "r ppp",
    "vkEnumeratePhysicalDevices": "r lpp",
    "vkFreeMemory": "v llp",
    "vkGetBufferDeviceAddress": "l lp",
    "vkGetBufferMemoryRequirements": "v llp",
    "vkGetDeviceQueue": "v liip",
    "vkGetInstanceProcAddr": "p lp",
    "vkGetPhysicalDeviceFeatures2": "v lp",
    "vkGetPhysicalDeviceMemoryProperties": "v lp",
    "vkGetPhysicalDeviceProperties": "v lp",
    "vkGetPhysicalDeviceProperties2": "v lp",
    "vkGetPhysicalDeviceQueueFamilyProperties": "v lpp",
    "vkGetSemaphoreCounterValue": "r llp",
    "vkMapMemory": "r llllip",
    "vkQueueSubmit": "r lipl",
    "vkWaitSemaphores": "r lpl",
}
_C_TYPES: dict[str, Any] = {"r": c_int32, "v": None, "i": u32, "l": u64, "p": pointer}

# For each system: the loader's file, the folders that installers use but the system does not search, and how to get it.
_LOADERS: dict[str, tuple[str, tuple[str, ...], str]] = {
    "linux": ("libvulkan.so.1", (), "your GPU's driver, and on Debian libvulkan1"),
    "win32": ("vulkan-1.dll", (), "your GPU's driver"),
    "darwin": (
        "libvulkan.1.dylib",
        ("$VULKAN_SDK/lib", "/usr/local/lib", "/opt/homebrew/lib"),
        "LunarG's Vulkan SDK, or Homebrew's vulkan-loader and molten-vk",
    ),
}


class VulkanError(QuadrantsRuntimeError):
    """Vulkan is missing, or one of its calls failed with the status `result`."""

    def __init__(self, message: str, result: int = VK_ERROR_UNKNOWN) -> None:
        super().__init__(message)
        self.result = result


show_as_base(VulkanError)


def check(result: int, function: Any, arguments: object = None) -> int:
    """Raises `VulkanError` if a function has returned an error status. ctypes calls this after each such function."""
    if result < 0:
        errors = {value: name for name, value in globals().items() if name.startswith("VK_ERROR_")}
        advice = f". {AFTER_A_FAULT}" if result == VK_ERROR_DEVICE_LOST else ""
        raise VulkanError(f"{function.__name__} failed with {errors.get(result, f'status {result}')}{advice}", result)
    return result


def check_process(opener: int) -> None:
    """Raises an error in a forked child, where the driver's threads are gone and a call would never return."""
    if os.getpid() != opener:
        raise VulkanError(
            "Vulkan does not survive fork(). Start child processes with multiprocessing.get_context('spawn'), "
            "or fork before qd.init"
        )


def load() -> Any:
    """Loads the Vulkan loader, declares the types of `FUNCTIONS`, and makes those that return a status check it."""
    name, folders, advice = _LOADERS.get(sys.platform, _LOADERS["linux"])
    paths = (os.path.join(os.path.expandvars(folder), name) for folder in folders)
    try:
        library = ctypes.CDLL(next((path for path in paths if os.path.isabs(path) and os.path.exists(path)), name))
        for function_name, signature in FUNCTIONS.items():
            function = getattr(library, function_name)
            function.restype = _C_TYPES[signature[0]]
            function.argtypes = [_C_TYPES[letter] for letter in signature[2:]]
            if signature[0] == "r":
                function.errcheck = check
    except (OSError, AttributeError) as error:
        raise VulkanError(f"no Vulkan 1.2 loader was found ({error}). Install {advice}") from None
    return library


def create(function: Callable[..., int], *arguments: Any) -> int:
    """Calls a `vkCreate` or `vkAllocate` function, and returns the new handle.

    The last of `arguments` is the function's info struct. The allocator and the pointer to the result are added here.
    """
    result = handle()
    function(*arguments[:-1], ctypes.byref(arguments[-1]), None, ctypes.byref(result))
    return result.value


def enumerate_all(function: Callable[..., object], element: Any, *arguments: Any) -> list[Any]:
    """Returns the list that a function enumerates, by one call for the count and another for the elements."""
    count = u32()
    function(*arguments, ctypes.byref(count), None)
    elements = (element * count.value)()
    function(*arguments, ctypes.byref(count), elements)
    return list(elements[: count.value])
