"""Compiles Triton kernels for cards that are not here. The kernel must not be an interpreted one.

Triton checks a kernel against the card's memories only when it loads it, so that is done here.
"""

from collections.abc import Iterable
from typing import Any
from unittest import mock

import pytest
import triton
from triton._C.libtriton import ir, nvidia
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

KIB = 1024
SHARED_BYTES = {
    70: 96 * KIB,
    75: 64 * KIB,
    80: 163 * KIB,
    86: 99 * KIB,
    89: 99 * KIB,
    90: 227 * KIB,
    100: 227 * KIB,
    120: 99 * KIB,
}
"""The most shared memory that one program may have, by compute capability."""
FAMILIES = {75: (70, 75), 86: (80, 86, 89), 90: (90,), 100: (100,), 120: (120,)}
"""Cards for which Triton lays a kernel out alike, under the one with the least shared memory."""
TENSOR_MEMORY_COLUMNS = 512
QUICK = 75, 86, 90
"""All the cards would take `make test` past its time."""


def cases(capabilities: Iterable[int]) -> list[Any]:
    return [pytest.param(one, marks=() if one in QUICK else pytest.mark.slow) for one in capabilities]


class _AllocatedError(Exception):
    """Ends a compilation early, and carries the passes that were still to run."""


class Launch:
    """What `kernel[grid](*args, **kwargs)` would compile on a card. Tensors may be on the CPU."""

    def __init__(self, capability: int, kernel: JITFunction, *args: Any, **kwargs: Any) -> None:
        self.name, self.target = kernel.__name__, GPUTarget("cuda", capability, 32)
        self.backend = make_backend(self.target)
        # Triton's own binder, since alignments that it finds in the arguments decide what is pipelined.
        bind = create_function_from_signature(kernel.signature, kernel.params, self.backend)
        self.options, *parts = kernel._pack_args(self.backend, kwargs, *bind(*args, **kwargs))
        self.source = ASTSource(kernel, *parts)

    def compile(self) -> CompiledKernel:
        """All the way to the card's machine code."""
        compiled = triton.compile(self.source, self.target, self.options.__dict__)
        self._check(compiled.metadata.shared, compiled.metadata.tmem_size)
        return compiled

    def allocate(self) -> str:
        """Only until layouts, pipelines and memories are fixed, which is far quicker. Gives Triton's IR."""
        backend, context, stages = self.backend, ir.context(), {}
        ir.load_dialects(context)
        backend.load_dialects(context)
        backend.add_stages(stages, self.options, self.source.language)
        generators = backend.get_codegen_implementation(self.options), backend.get_module_map()
        module = self.source.make_ir(self.target, self.options, *generators, context)
        last_pass = nvidia.passes.ttnvgpuir.add_allocate_tensor_memory

        def stop(passes: Any) -> None:
            last_pass(passes)
            raise _AllocatedError(passes)

        with mock.patch.object(nvidia.passes.ttnvgpuir, "add_allocate_tensor_memory", stop):
            try:
                for stage in stages.values():
                    module = stage(module, {})
            except _AllocatedError as stopped:
                stopped.args[0].run(module, "allocate")
        self._check(module.get_int_attr("ttg.shared"), module.get_int_attr("ttg.tensor_memory_size"))
        return module.str_nodebug()

    def _check(self, shared: int, columns: int | None) -> None:
        card = self.target.arch
        assert shared <= SHARED_BYTES[card], f"{self.name} needs {shared} bytes of shared memory on sm{card}"
        assert (columns or 0) <= TENSOR_MEMORY_COLUMNS, (
            f"{self.name} needs {columns} columns of tensor memory"
        )
