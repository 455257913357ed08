"""The last resort: attention in plain torch, on any device, with every feature of the contract."""

from dataclasses import replace

from mortice.plugin import (
    ANY,
    AttentionBackend,
    AttentionKernel,
    AttentionSpec,
    Capabilities,
    Feature,
    KernelLimits,
    Support,
    at_least,
    hookimpl,
)

_EVERYWHERE = Support(
    device_type="cpu",
    dtypes=("float32", "bfloat16", "float16"),
    head_dims=ANY,
    group_sizes=ANY,
    page_sizes=ANY,
    features=tuple(Feature),
)
CAPABILITIES = Capabilities(
    supports=(
        _EVERYWHERE,
        replace(_EVERYWHERE, device_type="cuda", compute_capabilities=at_least(80)),
        replace(
            _EVERYWHERE, device_type="cuda", compute_capabilities=range(50, 80), dtypes=("float32", "float16")
        ),
    ),
    workspace_bytes=512 * 2**20,
)


def _create(spec: AttentionSpec, limits: KernelLimits) -> AttentionKernel:
    from mortice_attention_sdpa.kernel import SdpaKernel

    return SdpaKernel(spec)


@hookimpl
def mortice_attention_backends() -> list[AttentionBackend]:
    return [
        AttentionBackend(
            name="sdpa", contract_version=1, capabilities=CAPABILITIES, priority=lambda _: 0, factory=_create
        )
    ]
