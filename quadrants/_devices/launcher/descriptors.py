"""Descriptors: arrays in the one form that the native executor reads, whatever their library or device."""

import enum
import struct
from typing import Any, NamedTuple

from quadrants._devices.base import (
    Array,
    Borrowed,
    DeviceArray,
    array_words,
    byte_span,
    contiguity_of,
    may_overlap_itself,
)
from quadrants_codegen.abi import Contiguity

CONTIGUITIES = list(Contiguity)  # Native code knows a contiguity by its position here.


class Access(enum.IntEnum):
    """What a kernel can do with an array as it is."""

    NOTHING = 0  # The launch has to make a copy.
    READ = 1
    WRITE = 2


class Facts(NamedTuple):
    """Each is one word. The first three are the identities of objects."""

    form: int
    array: int
    tensor: int  # The PyTorch tensor whose memory it is, or 0.
    access: Access
    is_on_device: bool
    is_borrowed: bool  # Whether it is another library's memory on a GPU.
    begin: int  # With `end`, the addresses that it spans.
    end: int
    contiguity: int
    overlaps_itself: bool


class Descriptor(bytes):
    """An array's `Facts`, and then its words of the argument pack. Fields and ndarrays each keep one."""

    objects: tuple[Any, ...]  # Those that the facts know by identity.

    @staticmethod
    def of(array: Array, form: object, tensor: object, access: Access) -> "Descriptor":
        words, (begin, end), contiguity = array_words(array), byte_span(array), contiguity_of(array)
        facts = Facts(
            id(form),
            id(array),
            0 if tensor is None else id(tensor),
            access,
            isinstance(array, DeviceArray),
            isinstance(array, DeviceArray) and isinstance(array.memory, Borrowed),
            (words[0] + begin) % 2**64,
            (words[0] + end) % 2**64,
            CONTIGUITIES.index(contiguity),
            contiguity is not Contiguity.CONTIGUOUS and may_overlap_itself(array),
        )
        made = Descriptor(struct.pack(f"={len(facts) + len(words)}Q", *facts, *words))
        made.objects = form, array, tensor
        return made
