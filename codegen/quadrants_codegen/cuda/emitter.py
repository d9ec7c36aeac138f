"""Emits a task as an LLVM module for NVPTX. The module holds none of the user's text, not even a name."""

from quadrants_codegen.gpu.grid import padded_words
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Kernel, Node, word_of, writes
from quadrants_codegen.llvm.emitter import LlvmEmitter
from quadrants_codegen.target import Lowering

ENTRY = "task"

_ADDRESS_SPACES = {Space.GLOBAL: 1, Space.SCRATCH: 1, Space.SHARED: 3, Space.LOCAL: 0}


class PtxEmitter(LlvmEmitter):
    """The shared LLVM emitter, with NVPTX's address spaces, memory scopes and kernel entry point."""

    members: str  # The member mask of the next warp op, as a typed LLVM operand.

    def __init__(self, task: Kernel, block_dim: int, lowering: Lowering) -> None:
        super().__init__(lowering)
        self.task, self.block_dim = task, block_dim
        self.aliased = lowering.variant.aliased(task)
        # The buffers whose contents may change while the task runs.
        self.changing = self.aliased | {node.attr for node in task.nodes() if writes(node)}
        if any(node.op is ops.GRID_FENCE for node in task.nodes()):  # A launch on another stream may publish data.
            self.changing = set(task.buffers)

    def module(self) -> str:
        """Returns the text of the LLVM module.

        The task's words are the only parameter, passed by value, so they come with the launch and lie in constant
        memory.
        """
        self.region(self.task.body)
        parameter = f"ptr byval([{len(self.lowering.words)} x i64]) align 8 %words"
        attributes = f'convergent nounwind "nvvm.maxntid"="{self.block_dim}"'
        function = f"define ptx_kernel void @{ENTRY}({parameter}) {attributes} {{\n{self.body()}\n  ret void\n}}"
        return "\n".join([function, *self.declarations.values()])

    def word(self, number: int) -> str:
        """Emits a load of one of the task's words."""
        return self.assign(f"load i64, ptr {self.assign(f'getelementptr i64, ptr %words, i32 {number}')}")

    def base_address(self, buffer: Buffer) -> str:
        if buffer.space is Space.SHARED:
            name = f"shared{len(self.declarations)}"
            self.declarations[name] = f"@{name} = internal addrspace(3) global [{padded_words(buffer)} x i64] undef"
            return f"@{name}"
        return self.assign(f"inttoptr i64 {self.value(word_of('address', buffer))} to ptr addrspace(1)")

    def pointer_type(self, buffer: Buffer) -> str:
        return f"ptr addrspace({_ADDRESS_SPACES[buffer.space]})"

    def ordering(self, buffer: Buffer) -> str:
        return f'syncscope("{"block" if buffer.space is Space.SHARED else "device"}") monotonic'

    def metadata(self, buffer: Buffer, is_load: bool) -> str:
        """Returns an access's alias tag, and a mark that lets a load of an unchanging array use the read-only cache."""
        if buffer.space is not Space.GLOBAL:
            return ""
        tag = self.alias_tag(None if buffer in self.aliased else buffer)
        return f"{tag}, !invariant.load !{{}}" if is_load and buffer not in self.changing else tag

    def emit_member_mask(self, node: Node, args: list[str]) -> None:
        self.members = f"i32 {args[0]}"

    def emit_block_dim(self, node: Node, args: list[str]) -> str:
        return str(self.block_dim)
