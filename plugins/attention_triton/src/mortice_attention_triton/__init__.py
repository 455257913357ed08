"""Paged attention in Triton, with every feature of the contract."""

import os
from dataclasses import replace

from mortice.plugin import (
    ANY,
    AttentionBackend,
    AttentionKernel,
    AttentionSpec,
    Capabilities,
    Device,
    Feature,
    KernelLimits,
    Library,
    Support,
    at_least,
    hookimpl,
)

_EVERYTHING = Support(
    device_type="cuda",
    compute_capabilities=at_least(89),
    dtypes=("float32", "bfloat16", "float16"),
    head_dims=range(1, 513),
    group_sizes=ANY,
    page_sizes=ANY,
    features=tuple(Feature),
)
# Triton has the e4m3 type only from sm89 on.
_AMPERE = replace(
    _EVERYTHING,
    compute_capabilities=range(80, 89),
    features=tuple(feature for feature in Feature if feature != Feature.FP8_CACHE),
)
CAPABILITIES = Capabilities(
    supports=(
        _EVERYTHING,
        _AMPERE,
        replace(_AMPERE, compute_capabilities=range(70, 80), dtypes=("float32", "float16")),
    ),
    requires=(Library("triton", ">=3.6"),),
    cuda_graphs=True,
    workspace_bytes=64 * 2**20,
    # A program reads one KV head, so that head's share of a page is kept in one piece.
    key_order=(0, 2, 1, 3),
    value_order=(0, 2, 1, 3),
)
_INTERPRETED = replace(
    CAPABILITIES, supports=(*CAPABILITIES.supports, replace(_EVERYTHING, device_type="cpu"))
)


def _priority(device: Device) -> int | None:
    if device.type == "cpu":
        return None
    # Before sm80, Triton's matrix products do not use the tensor cores.
    return 100 if device.compute_capability >= 80 else 10


def _create(spec: AttentionSpec, limits: KernelLimits) -> AttentionKernel:
    if limits.options:
        raise ValueError(f"triton has no options, but was given {', '.join(limits.options)}")
    from mortice_attention_triton.kernel import TritonKernel

    return TritonKernel(spec, limits)


@hookimpl
def mortice_attention_backends() -> list[AttentionBackend]:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return [
        AttentionBackend(
            name="triton",
            contract_version=1,
            capabilities=_INTERPRETED if interpreted else CAPABILITIES,
            priority=_priority,
            factory=_create,
        )
    ]
