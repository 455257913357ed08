"""Paged attention for CPUs: vectorised, threaded, and reading the pages in place."""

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
    at_least,
    hookimpl,
)

CAPABILITIES = Capabilities(
    supports=(
        Support(
            device_type="cpu",
            dtypes=("float32", "bfloat16", "float16"),
            head_dims=ANY,
            group_sizes=ANY,
            page_sizes=at_least(32, step=32),
            features=tuple(feature for feature in Feature if feature != Feature.FP8_CACHE),
        ),
    ),
    requires=(Library("numba", ">=0.62"),),
    cpu_graphs=True,
    # Both products then run along rows of the cache: keys are [head dim, slots], values [slots, head dim].
    key_order=(0, 2, 3, 1),
    value_order=(0, 2, 1, 3),
)


def _create(spec: AttentionSpec, limits: KernelLimits) -> AttentionKernel:
    from mortice_attention_numba.kernel import NumbaKernel

    return NumbaKernel(spec, limits)


@hookimpl
def mortice_attention_backends() -> list[AttentionBackend]:
    return [
        AttentionBackend(
            name="numba",
            contract_version=1,
            capabilities=CAPABILITIES,
            priority=lambda _: 100,
            factory=_create,
        )
    ]
