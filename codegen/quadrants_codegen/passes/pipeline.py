"""The passes that every target runs on a whole kernel, before the kernel is split into tasks."""

from quadrants_codegen.passes.inline import inline_calls
from quadrants_codegen.passes.notes import attach_notes
from quadrants_codegen.passes.random import lower_random
from quadrants_codegen.passes.simplify import simplify

KERNEL_PASSES = (inline_calls, attach_notes, lower_random, simplify)
