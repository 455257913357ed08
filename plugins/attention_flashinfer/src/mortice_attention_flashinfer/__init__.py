"""FlashInfer's paged attention kernels, for 16-bit models on sm75 and newer."""

import os
import sysconfig
from dataclasses import replace

from mortice.plugin import (
    ANY,
    AttentionBackend,
    AttentionKernel,
    AttentionSpec,
    Capabilities,
    Feature,
    KernelLimits,
    Library,
    Support,
    Tool,
    at_least,
    hookimpl,
)

SCRIPTS = sysconfig.get_path("scripts")
"""Where pip puts ninja. It is not on PATH unless the environment was activated."""
_CUDA_HOME = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"

# No ALiBi, which FlashInfer scales twice under a soft cap, and no sinks, which it ignores.
_TURING = Support(
    device_type="cuda",
    compute_capabilities=(75,),
    dtypes=["float16"],  # bfloat16 compiles for sm75, and traps there
    head_dims=(64, 128, 256),  # others, such as 80, compile and give wrong results
    group_sizes=ANY,
    page_sizes=ANY,
    features=(Feature.WINDOW, Feature.SOFT_CAP, Feature.LSE, Feature.NON_CAUSAL),
)
CAPABILITIES = Capabilities(
    supports=(
        replace(
            _TURING,
            compute_capabilities=at_least(80),
            dtypes=("bfloat16", "float16"),
            features=(*_TURING.features, Feature.FP8_CACHE),
        ),
        _TURING,
    ),
    requires=(
        Library("flashinfer-python", ">=0.6.18,<0.8"),
        Tool("nvcc", also_in=(f"{_CUDA_HOME}/bin",)),
        Tool("ninja", also_in=(SCRIPTS,)),
    ),
    cuda_graphs=True,
    workspace_bytes=192 * 2**20,
    needs_finite_cache=True,
)


def _create(spec: AttentionSpec, limits: KernelLimits) -> AttentionKernel:
    from mortice_attention_flashinfer.kernel import FlashInferKernel

    return FlashInferKernel(spec, limits)


@hookimpl
def mortice_attention_backends() -> list[AttentionBackend]:
    return [
        AttentionBackend(
            name="flashinfer",
            contract_version=1,
            capabilities=CAPABILITIES,
            priority=lambda _: 90,
            factory=_create,
        )
    ]
