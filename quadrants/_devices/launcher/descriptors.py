"""Descriptors, which describe an array to the native executor in one format, whatever its library or device."""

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
    """What a kernel may do with an array without copying it. Each level includes the lower ones."""

    NOTHING = 0  # The launch has to make a copy.
    READ = 1
    WRITE = 2


class ArrayInfo(NamedTuple):
    """What the executor knows about one array. Each field is one word, and the first three are objects' identities."""

    form: int
    array: int
    tensor: int  # The PyTorch tensor that owns the memory, or 0.
    permission: Permission
    is_on_device: bool
    is_borrowed: bool  # Whether the memory is on a GPU and belongs to another library.
    begin: int  # `begin` and `end` are the range of addresses that the array spans.
    end: int
    contiguity: int
    overlaps_itself: bool


class Descriptor(bytes):
    """The bytes of an array's `ArrayInfo` and of its words in the argument pack. Each field and ndarray keeps one."""

    objects: tuple[Any, ...]  # This keeps alive the objects whose identities are in the bytes.

    @staticmethod
    def of(array: Array, form: object, tensor: object, permission: Permission) -> "Descriptor":
        """Returns the descriptor of `array`. `tensor` is the PyTorch tensor that owns its memory, or None."""
        words, (begin, end), contiguity = array_words(array), byte_span(array), contiguity_of(array)
        info = ArrayInfo(
            id(form),
            id(array),
            0 if tensor is None else id(tensor),
            permission,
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
