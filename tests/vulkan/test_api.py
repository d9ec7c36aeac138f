"""Our ctypes declarations agree with Khronos's header, as a C compiler reads it."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from quadrants._devices.vulkan import api
from tests.optional import unavailable

HEADER = Path("/usr/include/vulkan/vulkan_core.h")
STRUCTS = [
    v
    for v in vars(api).values()
    if isinstance(v, type) and issubclass(v, api.VulkanStruct) and v is not api.VulkanStruct
]


@pytest.fixture
def header(tmp_path):
    if not HEADER.exists() or not _can_compile_c(tmp_path):
        unavailable("needs a C compiler and the Vulkan headers (libvulkan-dev)")
    text = HEADER.read_text()
    if absent := [struct.__name__ for struct in STRUCTS if struct.__name__ not in text]:
        unavailable(f"the Vulkan headers are too old to declare {absent[0]}")
    return text


def _can_compile_c(directory):
    """A compiler may be installed without the C library's headers."""
    source = directory / "empty.c"
    source.write_text("#include <stdio.h>\nint main(void) { return 0; }\n")
    command = ["cc", source, "-o", directory / "empty"]
    return shutil.which("cc") and subprocess.run(command, capture_output=True).returncode == 0


def evaluate_in_c(expressions, directory):
    lines = "".join(f'printf("%lld\\n", (long long)({expression}));\n' for expression in expressions)
    source = directory / "probe.c"
    source.write_text(f"#include <stdio.h>\n#include <{HEADER}>\nint main(void) {{\n{lines}}}\n")
    subprocess.run(["cc", source, "-o", directory / "probe"], check=True)
    output = subprocess.run([directory / "probe"], check=True, capture_output=True, text=True).stdout
    return dict(zip(expressions, map(int, output.split()), strict=True))


def test_sizes_offsets_and_constants(header, tmp_path):
    ours = {name: value for name, value in vars(api).items() if name.startswith("VK_")}
    tags = {name.replace("_", ""): name for name in re.findall(r"VK_STRUCTURE_TYPE_\w+", header)}
    for struct in STRUCTS:
        name = struct.__name__
        ours[f"sizeof({name})"] = ctypes.sizeof(struct)
        if struct.structure_type is not None:
            ours[tags["VKSTRUCTURETYPE" + name[2:].upper()]] = struct.structure_type
        for member, _ in struct._fields_:
            if not member.startswith("_"):
                ours[f"offsetof({name}, {member})"] = getattr(struct, member).offset
                ours[f"sizeof((({name} *)0)->{member})"] = getattr(struct, member).size
    assert len(ours) > 400
    assert ours == evaluate_in_c(list(ours), tmp_path)


def test_function_signatures(header, tmp_path):
    ours = {}
    for name, signature in api.FUNCTIONS.items():
        result, parameters = re.search(rf"typedef (\w+) \(VKAPI_PTR \*PFN_{name}\)\((.*)\);", header).groups()
        types = [parameter.rsplit(None, 1)[0] for parameter in parameters.split(",")]
        assert signature[0] == {"VkResult": "r", "void": "v", "VkDeviceAddress": "l"}.get(result, "p"), name
        for position, (letter, c_type) in enumerate(zip(signature[2:], types, strict=True)):
            assert (letter == "p") == ("*" in c_type), (name, position)
            ours[f"sizeof({c_type}) /* {name} {position} */"] = 4 if letter == "i" else 8
    assert ours == evaluate_in_c(list(ours), tmp_path)
