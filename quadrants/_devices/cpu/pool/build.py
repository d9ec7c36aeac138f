"""Builds the pool's module from its host functions, and compiles it."""

import importlib
from collections.abc import Iterator
from typing import Any

from quadrants._devices.cpu import jit
from quadrants._devices.cpu.pool import (
    allocation,
    callbacks,
    chunks,
    crashes,
    launch,
    private_copies,
    routines,
    safepoints,
    workers,
    yielding,
)
from quadrants._devices.programs import compile_on_threads
from quadrants_codegen.cpu.host import HostDefinition, module_text
from quadrants_codegen.cpu.processor import Processor


def source(processor: Processor) -> str:
    """Returns the pool as an LLVM module."""
    exports: list[HostDefinition[..., Any]] = [
        launch.qd_launch,
        launch.qd_call,
        chunks.qd_fork,
        chunks.qd_claim,
        chunks.qd_piece_end,
        safepoints.qd_safepoint,
        yielding.qd_wait,
        callbacks.qd_tell_host,
        allocation.qd_allocate,
        private_copies.qd_allocate_copy,
        private_copies.qd_next_stripe,
        workers.helper_main,
        crashes.report_crash,
        *routines.for_processor(processor),
    ]
    return module_text(exports, processor)


def object_file(processor: Processor) -> bytes:
    """Compiles the pool on a thread, and meanwhile imports the passes: a cache that lacks the pool has no kernels."""

    def texts() -> Iterator[str]:
        yield source(processor)
        importlib.import_module("quadrants_codegen.cpu.pipeline")

    return compile_on_threads(lambda text: jit.compile(text, processor), texts(), len)[0]
