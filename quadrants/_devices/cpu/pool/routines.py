"""Small routines that compiled code calls, of the kind that a C compiler finds in its runtime library."""

from typing import Any

from quadrants._devices.cpu.pool.common import lowest_bit, minimum
from quadrants_codegen.cpu.host import HostDefinition, HostFunction, WordTable
from quadrants_codegen.cpu.processor import Processor
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import Type, f16, f32, i8, i16, i32, i64, u1, u16, u32

# The bits of an f16 and of an f32.
_F16_SIGN, _F16_INFINITY, _F16_NAN = 0x8000, 0x7C00, 0x7E00
_F32_SIGN, _F32_INFINITY = 0x8000_0000, 0x7F80_0000
_EXTRA_BITS = 13  # An f32 has this many more bits of mantissa.
_EXTRA_BIAS = 127 - 15  # Its exponent has this much more bias.


def for_processor(processor: Processor) -> list[HostDefinition[..., Any]]:
    routines = [_mover(cell) for cell in (i8, i16, i32, i64)]
    if not processor.converts_f16:  # LLVM then calls functions with these names.
        routines.append(HostDefinition("__extendhfsf2", _f16_to_f32, [f16], f32))
        routines.append(HostDefinition("__truncsfhf2", _f32_to_f16, [f32], f16))
    return routines


def _mover(cell: Type) -> HostDefinition[..., Any]:
    """Defines the slow path of a masked wide access that would not be safe as one instruction."""

    def move(
        f: HostFunction, array: Term, offsets: Term, copy: Term, mask: Term, count: Term, stride: Term, is_store: Term
    ) -> None:
        """For each lane in `mask`, moves `count` cells between `array[offsets[lane]]` and `copy[lane * stride]`."""
        remaining = f.variable(mask)
        with f.loop():
            f.break_if(remaining.eq(0))
            lane = lowest_bit(remaining)
            in_array = array + WordTable(f, offsets)[lane] * cell.size
            in_copy = copy + lane * stride * cell.size
            source, target = is_store.select(in_copy, in_array), is_store.select(in_array, in_copy)
            with f.count(0, count) as index:
                f.poke(target + index * cell.size, f.peek(source + index * cell.size, cell))
            remaining.set(remaining & (remaining - 1))

    return HostDefinition(f"qd_move_{cell}", move, [i64, i64, i64, i64, i64, i64, u1], saves_registers=True)


def _f16_to_f32(f: HostFunction, x: Term) -> Term:
    bits = x.bitcast(u16).cast(u32)
    sign, magnitude = bits & _F16_SIGN, bits & (_F16_SIGN - 1)
    shifted = magnitude << _EXTRA_BITS
    # A multiplication corrects the exponent's bias, and also normalises a subnormal number.
    finite = (shifted.bitcast(f32) * 2.0**_EXTRA_BIAS).bitcast(u32)
    unsigned = (magnitude < _F16_INFINITY).select(finite, shifted | _F32_INFINITY)
    return (unsigned | sign << 16).bitcast(f32)


def _f32_to_f16(f: HostFunction, x: Term) -> Term:
    bits = x.bitcast(u32)
    sign, magnitude = bits & _F32_SIGN, bits & (_F32_SIGN - 1)
    # For a normal result, change the bias, and round the extra bits to nearest, with ties to even.
    is_odd = (magnitude >> _EXTRA_BITS) & 1
    rounded = magnitude - (_EXTRA_BIAS << 23) + ((1 << (_EXTRA_BITS - 1)) - 1) + is_odd
    normal = minimum(rounded >> _EXTRA_BITS, _F16_INFINITY)
    # For a subnormal result, adding 0.5 does the rounding: the sum's last bit is worth that of a subnormal f16.
    one_half = x.constant(0.5)
    subnormal = (magnitude.bitcast(f32) + one_half).bitcast(u32) - one_half.bitcast(u32)

    is_subnormal = magnitude.bitcast(f32) < 2.0**-14
    unsigned = (magnitude > _F32_INFINITY).select(_F16_NAN, is_subnormal.select(subnormal, normal))
    return (unsigned | sign >> 16).cast(u16).bitcast(f16)
