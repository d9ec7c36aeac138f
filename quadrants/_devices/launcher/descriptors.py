"""Descriptors: arrays in the one form that the native executor reads, whatever their library or device."""

import enum
import struct
from typing import Any, NamedTuple

from quadrants._devices.base import (
    Array,
    BorrowedMemory,
    DeviceArray,
    array_words,
    byte_span,
    contiguity_of,
    may_overlap_itself,
)
from quadrants_codegen.abi import Contiguity

CONTIGUITIES = list(Contiguity)  # Native code knows a contiguity by its position here.


class Permission(enum.IntEnum):
    """What a kernel can do with an array as it is."""

    NOTHING = 0  # The launch has to make a copy.
    READ = 1
    WRITE = 2


class ArrayInfo(NamedTuple):
    """Each is one word. The first three are the identities of objects."""

    form: int
    array: int
    tensor: int  # The PyTorch tensor whose memory it is, or 0.
    access: Permission
    is_on_device: bool
    is_borrowed: bool  # Whether it is another library's memory on a GPU.
    begin: int  # With `end`, the addresses that it spans.
    end: int
    contiguity: int
    overlaps_itself: bool


class Descriptor(bytes):
    """An array's `ArrayInfo`, and then its words of the argument pack. Fields and ndarrays each keep one."""

    objects: tuple[Any, ...]  # Those that the info know by identity.

    @staticmethod
    def of(array: Array, form: object, tensor: object, access: Permission) -> "Descriptor":
        words, (begin, end), contiguity = array_words(array), byte_span(array), contiguity_of(array)
        info = ArrayInfo(
            id(form),
            id(array),
            0 if tensor is None else id(tensor),
            access,
            isinstance(array, DeviceArray),
            isinstance(array, DeviceArray) and isinstance(array.memory, BorrowedMemory),
            (words[0] + begin) % 2**64,
            (words[0] + end) % 2**64,
            CONTIGUITIES.index(contiguity),
            contiguity is not Contiguity.CONTIGUOUS and may_overlap_itself(array),
        )
        made = Descriptor(struct.pack(f"={len(info) + len(words)}Q", *info, *words))
        made.objects = form, array, tensor
        return made
