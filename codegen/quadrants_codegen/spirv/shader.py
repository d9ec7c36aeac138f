"""The parts of a SPIR-V shader outside its function: capabilities, types, constants and global variables."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from quadrants_codegen.ir.types import Type, u1, u32, u64

GLOBAL_MEMORY = "PhysicalStorageBuffer"

_SHORT_NAMES = {GLOBAL_MEMORY: "global", "Workgroup": "shared", "Function": "local", "PushConstant": "push"}
_INTEGER_CAPABILITIES = {8: "Int8", 16: "Int16", 64: "Int64"}
_FLOAT_CAPABILITIES = {16: "Float16", 64: "Float64"}
_STORAGE_CAPABILITIES = {8: "StorageBuffer8BitAccess", 16: "StorageBuffer16BitAccess"}
# Without these modes, a driver may assume that NaN and infinity are absent, flush subnormals, and round towards zero.
FLOAT_MODES = ("SignedZeroInfNanPreserve", "DenormPreserve", "RoundingModeRTE")
# Scopes, and memory semantics: the last is AcquireRelease | UniformMemory | WorkgroupMemory.
_NAMED_CONSTANTS = {"Device": 1, "Workgroup": 2, "Subgroup": 3, "Relaxed": 0, "AcquireRelease": 0x148}


def identifier(text: str) -> str:
    """Returns a short, safe name. This is the only form in which the user's text reaches a shader."""
    return re.sub(r"[^A-Za-z0-9_]", "_", text[:64])


def literal(type: Type, value: Any) -> str:
    """Returns a number as SPIR-V assembly writes it."""
    if not type.is_float:
        return str(int(value))
    limits = np.finfo(type.dtype)
    number = float(value) if value == value else float("nan")
    if number == 0 or float(limits.tiny) <= abs(number) <= float(limits.max):
        return repr(number)
    # A subnormal number is written in hexadecimal, without trailing zeros.
    if np.isfinite(number):
        return re.sub(r"\.?0*p", "p", number.hex())
    # Infinity and NaN are hexadecimal floats whose exponent is one more than the format can hold.
    bits = type.to_bits(value)
    # The fraction is aligned to the 52 bits, or 13 hexadecimal digits, of an f64.
    fraction = f"{bits % (1 << limits.nmant) << 52 - limits.nmant:013x}".rstrip("0")
    sign = "-" if bits >> (type.bits - 1) else ""
    significand = f"1.{fraction}" if fraction else "1"
    return f"{sign}0x{significand}p+{limits.maxexp}"


class Shader:
    """The declarations of a compute shader, whose entry point is `%main`.

    Most methods return the id of a type or a constant, and declare it on first use.
    """

    def __init__(self) -> None:
        self.capabilities = {"Shader": None, "PhysicalStorageBufferAddresses": None}
        self.extensions: dict[str, None] = {}
        self.annotations: list[str] = []
        self.ids: dict[str, str] = {}  # The id of each type and constant, by its definition.
        self.declarations: list[str] = []
        # The global variables, which the entry point must list.
        self.interface: list[str] = []
        self.float_widths: list[int] = []
        # The names in use, each with the latest suffix that `fresh` has given it.
        self.taken = dict.fromkeys(("main", "glsl", "entry", *_NAMED_CONSTANTS), 0)

    def require(self, capability: str | None, extension: str | None = None) -> None:
        if capability:
            self.capabilities[capability] = None
        if extension:
            self.extensions[extension] = None

    def fresh(self, hint: str) -> str:
        """Returns a new id that resembles `hint`. It is never a plain number, since the emitter counts those itself."""
        name = stem = identifier(hint if hint[:1].isalpha() else f"_{hint}")
        while name in self.taken:
            self.taken[stem] += 1
            name = f"{stem}_{self.taken[stem]}"
        self.taken[name] = 0
        return f"%{name}"

    def declare(self, hint: str, definition: str) -> str:
        """Returns the id of a type or a constant with this definition. A new one is named after `hint`."""
        if definition not in self.ids:
            self.ids[definition] = self.fresh(hint)
            self.declarations.append(f"{self.ids[definition]} = {definition}")
        return self.ids[definition]

    def type(self, type: Type) -> str:
        if type is u1:
            return self.declare("bool", "OpTypeBool")
        definition = f"OpTypeFloat {type.bits}" if type.is_float else f"OpTypeInt {type.bits} {type.is_signed:d}"
        if definition not in self.ids:
            self.require((_FLOAT_CAPABILITIES if type.is_float else _INTEGER_CAPABILITIES).get(type.bits))
            if type.is_float:
                self.float_widths.append(type.bits)
        return self.declare(type.name, definition)

    def vector(self, length: int) -> str:
        return self.declare(f"u32x{length}", f"OpTypeVector {self.type(u32)} {length}")

    def array(self, element: Type, length: int) -> str:
        definition = f"OpTypeArray {self.type(element)} {self.constant(u32, max(length, 1))}"
        return self.declare(f"{element}_array_{length}", definition)

    def pointer(self, storage: str, pointee: str) -> str:
        name = f"{_SHORT_NAMES.get(storage, storage.lower())}_{pointee[1:]}"
        return self.declare(name, f"OpTypePointer {storage} {pointee}")

    def global_pointer(self, type: Type) -> str:
        self.require(_STORAGE_CAPABILITIES.get(type.bits))
        return self.pointer(GLOBAL_MEMORY, self.type(type))

    def block_struct(self, hint: str, member: str, *decorations: str) -> str:
        """Returns a struct type of one member, with SPIR-V's `Block` decoration.

        Push constants must be such a struct, and only a struct's member can be marked as coherent.
        """
        definition = f"OpTypeStruct {member}"
        is_new = definition not in self.ids
        name = self.declare(hint, definition)
        if is_new:
            self.annotations.append(f"OpDecorate {name} Block")
            self.annotations += [f"OpMemberDecorate {name} 0 {text}" for text in ("Offset 0", *decorations)]
        return name

    def push_constants(self, count: int) -> str:
        """Declares `count` words of push constants, and returns their variable.

        Their array type is not shared with other arrays, since it has a stride, which a local array may not have.
        """
        words = self.fresh("words")
        definition = f"OpTypeArray {self.type(u64)} {self.constant(u32, count)}"
        self.declarations.append(f"{words} = {definition}")
        self.annotations.append(f"OpDecorate {words} ArrayStride 8")
        return self.variable("pushed", "PushConstant", self.block_struct("constants", words))

    def constant(self, type: Type, value: Any) -> str:
        if type is u1:
            return self.declare(str(bool(value)).lower(), f"OpConstant{bool(value)} {self.type(u1)}")
        text = literal(type, value)
        return self.declare(f"{type}_{text.replace('-', 'n')}", f"OpConstant {self.type(type)} {text}")

    def named(self, name: str) -> str:
        """Returns the id of a scope or of a memory semantics, which SPIR-V takes as a constant operand."""
        if name not in self.ids:
            self.ids[name] = f"%{name}"
            self.declarations.append(f"%{name} = OpConstant {self.type(u32)} {_NAMED_CONSTANTS[name]}")
        return self.ids[name]

    def variable(self, hint: str, storage: str, pointee: str) -> str:
        pointer, name = self.pointer(storage, pointee), self.fresh(hint)
        self.declarations.append(f"{name} = OpVariable {pointer} {storage}")
        self.interface.append(name)
        return name

    def text(self, name: str, block_dim: int, features: Collection[str], body: Sequence[str]) -> str:
        """Returns the whole shader, with `body` as the instructions of its function."""
        void = self.declare("void", "OpTypeVoid")
        signature = self.declare("signature", f"OpTypeFunction {void}")
        modes = [(m, bits) for m in FLOAT_MODES for bits in self.float_widths if f"shader{m}Float{bits}" in features]
        for mode, _ in modes:
            self.require(mode)
        lines = [
            *(f"OpCapability {capability}" for capability in self.capabilities),
            *(f'OpExtension "{extension}"' for extension in self.extensions),
            '%glsl = OpExtInstImport "GLSL.std.450"',
            "OpMemoryModel PhysicalStorageBuffer64 GLSL450",
            " ".join(['OpEntryPoint GLCompute %main "main"', *self.interface]),
            f"OpExecutionMode %main LocalSize {block_dim} 1 1",
            *(f"OpExecutionMode %main {mode} {bits}" for mode, bits in modes),
            f'OpName %main "{identifier(name)}"',
            *(f'OpName {variable} "{variable[1:]}"' for variable in self.interface),
            *self.annotations,
            "",
            *self.declarations,
            "",
            f"%main = OpFunction {void} None {signature}",
            "%entry = OpLabel",
            *body,
            "  OpReturn",
            "OpFunctionEnd",
            "",
        ]
        return "\n".join(lines)
