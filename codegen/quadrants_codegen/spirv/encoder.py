"""Assembles SPIR-V text into the binary words that a driver reads, so that users need no `spirv-as`.

The assembler knows only the instructions and enumerants that our emitter writes. Its output equals that of `spirv-as`,
except for the header's generator word.
"""

from __future__ import annotations

import re
import struct


def _table(text: str) -> dict[str, int]:
    return {name: int(number) for name, number in (entry.split("=") for entry in text.split())}


OPCODES = _table("""
    Name=5 Extension=10 ExtInstImport=11 ExtInst=12 MemoryModel=14 EntryPoint=15 ExecutionMode=16 Capability=17
    TypeVoid=19 TypeBool=20 TypeInt=21 TypeFloat=22 TypeVector=23 TypeArray=28 TypeStruct=30 TypePointer=32
    TypeFunction=33 ConstantTrue=41 ConstantFalse=42 Constant=43 Function=54 FunctionEnd=56 Variable=59
    Load=61 Store=62 AccessChain=65 Decorate=71 MemberDecorate=72 CompositeConstruct=80 CompositeExtract=81
    CopyObject=83 ConvertFToU=109 ConvertFToS=110 ConvertSToF=111 ConvertUToF=112 UConvert=113 SConvert=114 FConvert=115
    ConvertUToPtr=120 Bitcast=124 SNegate=126 FNegate=127 IAdd=128 FAdd=129 ISub=130 FSub=131 IMul=132 FMul=133
    UDiv=134 SDiv=135 FDiv=136 UMod=137 IsNan=156 IsInf=157 LogicalEqual=164 LogicalNotEqual=165 LogicalOr=166
    LogicalAnd=167 LogicalNot=168 Select=169 IEqual=170 INotEqual=171 UGreaterThan=172 SGreaterThan=173
    UGreaterThanEqual=174 SGreaterThanEqual=175 ULessThan=176 SLessThan=177 ULessThanEqual=178 SLessThanEqual=179
    FOrdEqual=180 FUnordNotEqual=183 FOrdLessThan=184 FOrdGreaterThan=186 FOrdLessThanEqual=188
    FOrdGreaterThanEqual=190 ShiftRightLogical=194 ShiftRightArithmetic=195 ShiftLeftLogical=196 BitwiseOr=197
    BitwiseXor=198 BitwiseAnd=199 Not=200 BitCount=205 ControlBarrier=224 MemoryBarrier=225
    AtomicExchange=229 AtomicCompareExchange=230 AtomicIAdd=234 AtomicISub=235 AtomicSMin=236 AtomicUMin=237
    AtomicSMax=238 AtomicUMax=239 AtomicAnd=240 AtomicOr=241 AtomicXor=242 LoopMerge=246 SelectionMerge=247 Label=248
    Branch=249 BranchConditional=250 Return=253 Unreachable=255 GroupNonUniformBallot=339 GroupNonUniformShuffle=345
    ReadClockKHR=5056 AtomicFMinEXT=5614 AtomicFMaxEXT=5615 AtomicFAddEXT=6035
""")

_STORAGE_CLASSES = "Input=1 Workgroup=4 Function=7 PushConstant=9 PhysicalStorageBuffer=5349"
_MEMORY_ACCESS = "Volatile=1 Aligned=2"
# One name can stand for several numbers, so enumerants are listed by the instruction in which they appear.
ENUMERANTS = {
    "Capability": _table("""
        Shader=1 Float16=9 Float64=10 Int64=11 Int64Atomics=12 Int16=22 Int8=39 GroupNonUniform=61
        GroupNonUniformBallot=64 GroupNonUniformShuffle=65 StorageBuffer16BitAccess=4433 StorageBuffer8BitAccess=4448
        DenormPreserve=4464 SignedZeroInfNanPreserve=4466 RoundingModeRTE=4467 PhysicalStorageBufferAddresses=5347
        AtomicFloat32MinMaxEXT=5612 AtomicFloat64MinMaxEXT=5613 AtomicFloat32AddEXT=6033 AtomicFloat64AddEXT=6034
        ShaderClockKHR=5055
    """),
    "MemoryModel": _table("PhysicalStorageBuffer64=5348 GLSL450=1"),
    "EntryPoint": _table("GLCompute=5"),
    "ExecutionMode": _table("LocalSize=17 DenormPreserve=4459 SignedZeroInfNanPreserve=4461 RoundingModeRTE=4462"),
    "Decorate": _table("""
        Block=2 ArrayStride=6 BuiltIn=11 NoContraction=42
        NumWorkgroups=24 WorkgroupId=26 LocalInvocationIndex=29 SubgroupId=40 SubgroupLocalInvocationId=41
    """),
    "MemberDecorate": _table("Coherent=23 Offset=35"),
    "TypePointer": _table(_STORAGE_CLASSES),
    "Variable": _table(_STORAGE_CLASSES),
    "Load": _table(_MEMORY_ACCESS),
    "Store": _table(_MEMORY_ACCESS),
    "Function": _table("None=0"),
    "LoopMerge": _table("None=0"),
    "SelectionMerge": _table("None=0"),
    "ExtInst": _table("""
        RoundEven=2 Trunc=3 FAbs=4 SAbs=5 Floor=8 Ceil=9 Sqrt=31 InverseSqrt=32 UMin=38 SMin=39 UMax=41 SMax=42 Fma=50
        FindILsb=73 FindUMsb=75 NMin=79 NMax=80
    """),
}

_MAGIC = 0x07230203
_VERSION_1_5 = 0x00010500
_HEADER_BYTES = 20
_TOKEN = re.compile(r'"[^"]*"|;.*|[^\s;]+')
_FLOAT_FORMATS = {16: ("<e", 10), 32: ("<f", 23), 64: ("<d", 52)}  # The struct code, and the bits of the fraction.


def encode(text: str) -> bytes:
    """Returns the binary module for assembly text. Ids are numbered in order of first appearance."""
    ids: dict[str, int] = {}
    # For the id of each numeric type, the `kind` and the `width` that `_number` needs for a constant.
    number_types: dict[str, tuple[str, int]] = {}
    words: list[int] = []
    for line in text.splitlines():
        tokens = [token for token in _TOKEN.findall(line) if token[0] != ";"]
        if not tokens:
            continue
        if tokens[0][0] == "%":
            name, operands = tokens[2][2:], tokens[3:]
            has_type = not name.startswith("Type") and name not in ("Label", "ExtInstImport")
            operands.insert(1 if has_type else 0, tokens[0])  # In binary, the result's id follows its type.
        else:
            name, operands = tokens[0][2:], tokens[1:]
        if name in ("TypeInt", "TypeFloat"):
            number_types[operands[0]] = (operands[2] if name == "TypeInt" else "float", int(operands[1]))
        literal = _number(operands.pop(), *number_types[operands[0]]) if name == "Constant" else []

        start = len(words)
        words.append(0)
        try:
            for token in operands:
                if token[0] == "%":
                    words.append(ids.setdefault(token, len(ids) + 1))
                elif token[0] == '"':
                    words += _words(token[1:-1].encode() + b"\0")
                elif token[0].isdigit():
                    words.append(int(token, 0))
                else:
                    words.append(sum(ENUMERANTS[name][flag] for flag in token.split("|")))
            words += literal
            # An instruction's first word holds its length in words, and its opcode.
            words[start] = (len(words) - start) << 16 | OPCODES[name]
        except KeyError as unknown:
            raise ValueError(f"the SPIR-V encoder does not know {unknown} in `{line.strip()}`") from None
    # The header's five words: the magic number, the version, the generator, the bound on the ids, and a reserved 0.
    return struct.pack(f"<{len(words) + 5}I", _MAGIC, _VERSION_1_5, 0, len(ids) + 1, 0, *words)


def has_capability(code: bytes, name: str) -> bool:
    """Returns whether a binary module declares a capability. Those are its first instructions, of two words each."""
    at = _HEADER_BYTES
    while True:
        first_word, operand = struct.unpack_from("<2I", code, at)
        if first_word & 0xFFFF != OPCODES["Capability"]:
            return False
        if operand == ENUMERANTS["Capability"][name]:
            return True
        at += 8


def _words(data: bytes) -> list[int]:
    return [int.from_bytes(data[start : start + 4], "little") for start in range(0, len(data), 4)]


def _number(text: str, kind: str, width: int) -> list[int]:
    """Returns the words of a constant. `kind` is "float", or an integer's signedness as `OpTypeInt` writes it."""
    if kind != "float":
        # A narrow signed constant is sign-extended to a word.
        size = max(width, 32)
        return _words((int(text, 0) % (1 << size)).to_bytes(size // 8, "little"))
    code, fraction_bits = _FLOAT_FORMATS[width]
    if "p" not in text:
        return _words(struct.pack(code, float(text)))
    # Infinity and NaN are hexadecimal floats whose exponent is one more than the format can hold.
    significand, exponent = text.split("p")
    exponent_bits = width - 1 - fraction_bits
    if int(exponent) != 1 << (exponent_bits - 1):
        return _words(struct.pack(code, float.fromhex(text)))
    fraction = int((abs(float.fromhex(significand)) - 1) * (1 << fraction_bits))
    bits = ((1 << exponent_bits) - 1) << fraction_bits | fraction
    if text[0] == "-":
        bits |= 1 << (width - 1)
    return _words(bits.to_bytes(width // 8, "little"))
