"""The encoder against `spirv-as`. Every module that any test compiles is compared as well."""

import pytest

from quadrants._devices.vulkan.connection import LOOP_PROBE
from quadrants_codegen.spirv.encoder import ENUMERANTS, OPCODES, encode, has_capability
from tests.vulkan.tools import check_module, run_tool

PRELUDE = '%glsl = OpExtInstImport "GLSL.std.450"\n%t = OpTypeInt 32 0\n'
# Where an enumerant goes in an instruction that assembles, valid or not.
USES = {
    "Capability": "OpCapability {}",
    "EntryPoint": 'OpEntryPoint {} %f "main"',
    "TypePointer": "%r# = OpTypePointer {} %t",
    "Variable": "%r# = OpVariable %t {}",
    "Function": "%r# = OpFunction %t {} %f",
    "LoopMerge": "OpLoopMerge %a %b {}",
    "SelectionMerge": "OpSelectionMerge %a {}",
}


def assert_same_as_spirv_as(lines):
    text = PRELUDE + "\n".join(line.replace("#", str(number)) for number, line in enumerate(lines))
    ours, theirs = encode(text), run_tool("spirv-as", text.encode(), "-o", "-")
    assert ours[:8] + ours[12:] == theirs[:8] + theirs[12:]


def test_a_whole_module():
    check_module(LOOP_PROBE, encode(LOOP_PROBE))


def test_capabilities_are_found_in_the_binary():
    found = {name for name in ENUMERANTS["Capability"] if has_capability(encode(LOOP_PROBE), name)}
    assert found == {"Shader", "Int64", "PhysicalStorageBufferAddresses"}


def test_every_opcode():
    lines = [
        *["OpReturn", "OpUnreachable", "OpFunctionEnd", "OpBranch %a", "OpBranchConditional %a %b %c"],
        *['OpName %a "four"', 'OpName %a "a;b é"', 'OpExtension "SPV_EXT_shader_atomic_float_add"'],
        *["OpMemoryBarrier %a %b ; a comment", "OpControlBarrier %a %b %c", "%r# = OpLabel"],
        *["%r# = OpTypeVoid", "%r# = OpTypeBool", "%r# = OpTypeFloat 16", "%r# = OpTypeVector %t 4"],
        *["%r# = OpTypeArray %t %a", "%r# = OpTypeStruct %t", "%r# = OpTypeFunction %t", "%r# = OpConstant %t 7"],
        *["%r# = OpConstantTrue %t", "%r# = OpConstantFalse %t", "%r# = OpCompositeExtract %t %a 1"],
    ]
    covered = {word[2:] for line in [*lines, PRELUDE] for word in line.split()} | set(ENUMERANTS)
    unary = ("Convert", "Bitcast", "Negate", "Is", "LogicalNot", "Not", "BitCount", "CopyObject", "ReadClock")
    for name in OPCODES.keys() - covered:
        if name.startswith("Atomic"):
            count = 6 if name == "AtomicCompareExchange" else 4
        elif name in ("Select", "GroupNonUniformShuffle"):
            count = 3
        else:
            count = 1 if any(part in name for part in unary) and "Equal" not in name else 2
        lines.append(f"%r# = Op{name} %t" + " %a" * count)
    assert_same_as_spirv_as(lines)


def test_every_enumerant():
    lines = [use.format(name) for instruction, use in USES.items() for name in ENUMERANTS[instruction]]
    lines += ["OpMemoryModel PhysicalStorageBuffer64 GLSL450", "OpDecorate %a Block", "OpDecorate %a NoContraction"]
    lines += ["OpMemberDecorate %t 0 Offset 8", "OpMemberDecorate %t 0 Coherent", "OpDecorate %t ArrayStride 8"]
    lines += ["%r# = OpLoad %t %a Volatile|Aligned 4", "OpStore %a %b Volatile", "OpStore %a %b Aligned 8"]
    for name in ENUMERANTS["ExecutionMode"]:
        lines.append(f"OpExecutionMode %f {name} " + ("128 1 1" if name == "LocalSize" else "32"))
    for name in ENUMERANTS["Decorate"].keys() - {"Block", "ArrayStride", "BuiltIn", "NoContraction"}:
        lines.append(f"OpDecorate %a BuiltIn {name}")
    for name in ENUMERANTS["ExtInst"]:
        count = 3 if name == "Fma" else 2 if name.endswith(("Min", "Max")) else 1
        lines.append(f"%r# = OpExtInst %t %glsl {name}" + " %a" * count)
    assert {name for names in ENUMERANTS.values() for name in names} <= set(" ".join(lines).split())
    assert_same_as_spirv_as(lines)


@pytest.mark.parametrize(
    ("declaration", "literals"),
    [
        ("Int 8 1", "-128 -1 127"),
        ("Int 8 0", "0 255"),
        ("Int 16 1", "-32768 5"),
        ("Int 32 1", "-2147483648 2147483647"),
        ("Int 64 1", "-9223372036854775808 -1 4294967296"),
        ("Int 64 0", "18446744073709551615 0x108"),
        ("Float 16", "-0.0 65504.0 0.0999755859375 0x1p-24 0x1p+16 -0x1p+16 0x1.8p+16"),
        ("Float 32", "-0.0 0.10000000149011612 3.4028234663852886e+38 0x1p-149 0x1p+128 -0x1p+128 0x1.8p+128"),
        ("Float 64", "0.1 1.7976931348623157e+308 0x1p-1074 0x1p+1024 -0x1p+1024 0x1.8p+1024"),
    ],
)
def test_constants(declaration, literals):
    assert_same_as_spirv_as([f"%n = OpType{declaration}", *(f"%r# = OpConstant %n {x}" for x in literals.split())])


@pytest.mark.parametrize("line", ["OpKill", "OpCapability Geometry"])
def test_what_is_not_in_the_tables_is_named(line):
    with pytest.raises(ValueError, match=f"does not know .* in `{line}`"):
        encode(line)
