"""Workspaces: the buffers that differentiation adds to a kernel, and for which the host finds memory."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Node, extent
from quadrants_codegen.ir.types import Type


class InitialContents(enum.Enum):
    """What a workspace must hold when its first kernel begins."""

    ANYTHING = enum.auto()
    ZEROS = enum.auto()
    # Zeros, or what an earlier launch of the adjoint has left in a workspace of the same shape.
    LEFTOVERS = enum.auto()


@dataclass(frozen=True)
class Workspace:
    """A global buffer that the host must allocate for a derived kernel, with its shape and its initial contents."""

    buffer: Buffer
    shape: tuple[Node, ...] | None  # Values that are known at launch. None if only running the kernel can tell.
    contents: InitialContents

    @staticmethod
    def of(name: str, type: Type, shape: Iterable[Node], contents: InitialContents) -> "Workspace":
        """Returns a workspace with a new buffer, whose extents are fixed wherever `shape` has constants."""
        shape = tuple(shape)
        known = tuple(int(size.attr) if size.op is ops.CONST else None for size in shape)
        return Workspace(Buffer(name, type, Space.GLOBAL, known), shape, contents)

    @staticmethod
    def like(array: Buffer, role: str, type: Type, contents: InitialContents) -> "Workspace":
        """Returns a workspace with the shape of an array. Its name is the array's, followed by `role`."""
        shape = (extent(array, axis) for axis in range(len(array.shape)))
        return Workspace.of(f"{array.name}.{role}", type, shape, contents)
