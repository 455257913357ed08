"""Compiles Triton kernels for cards that are not here. The kernel must not be an interpreted one."""

from typing import Any

import triton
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
TENSOR_MEMORY_COLUMNS = 512


def compile_for(capability: int, kernel: JITFunction, *args: Any, **kwargs: Any) -> CompiledKernel:
    """What `kernel[grid](*args, **kwargs)` would compile on that card. Tensors may be on the CPU.

    Triton checks a kernel against the card's memories only when it loads it, so that is done here.
    """
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    # Triton's own binder, since alignments that it finds in the arguments decide what is pipelined.
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, signature, constants, attributes = kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
    compiled = triton.compile(ASTSource(kernel, signature, constants, attributes), target, options.__dict__)

    needed, offered = compiled.metadata.shared, SHARED_BYTES[capability]
    assert needed <= offered, (
        f"{compiled.name} needs {needed} bytes of shared memory; sm{capability} has {offered}"
    )
    columns = compiled.metadata.tmem_size or 0
    assert columns <= TENSOR_MEMORY_COLUMNS, f"{compiled.name} needs {columns} columns of tensor memory"
    return compiled
