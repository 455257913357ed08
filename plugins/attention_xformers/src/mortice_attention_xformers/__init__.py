"""xFormers' CUTLASS attention, which also serves float32 and cards as old as sm50."""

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
    MorticeError,
    Support,
    at_least,
    hookimpl,
)

# No operator has a soft cap or sinks, and a bias such as ALiBi cannot join a block-diagonal mask.
_BEFORE_AMPERE = Support(
    device_type="cuda",
    compute_capabilities=range(50, 80),
    dtypes=("float32", "float16"),
    head_dims=at_least(8, step=8),
    group_sizes=ANY,
    page_sizes=ANY,
    features=(Feature.WINDOW, Feature.LSE, Feature.NON_CAUSAL),
)
CAPABILITIES = Capabilities(
    supports=(
        replace(
            _BEFORE_AMPERE, compute_capabilities=range(80, 91), dtypes=("float32", "bfloat16", "float16")
        ),
        _BEFORE_AMPERE,
    ),
    # 0.0.36 imports, but its attention has moved to a package that is published empty.
    requires=(Library("xformers", "==0.0.35"),),
    workspace_bytes=512 * 2**20,
)


def _create(spec: AttentionSpec, limits: KernelLimits) -> AttentionKernel:
    if limits.options:
        raise MorticeError(f"xformers has no options, but was given {', '.join(limits.options)}")
    from mortice_attention_xformers.kernel import XformersKernel

    return XformersKernel(spec)


@hookimpl
def mortice_attention_backends() -> list[AttentionBackend]:
    return [
        AttentionBackend(
            name="xformers",
            contract_version=1,
            capabilities=CAPABILITIES,
            priority=lambda _: 20,
            factory=_create,
        )
    ]
