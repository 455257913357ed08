"""Which of FlashInfer's kernels serve a spec on a card."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from mortice.plugin import AttentionSpec, DType, Feature, KVDType, MorticeError

Kind = Literal["fa2", "fa3", "plain"]
OPTIONS: dict[str, tuple[Kind, ...]] = {"prefill": ("fa2", "fa3"), "decode": ("fa2", "plain")}
PLAIN_GROUPS = (1, 2, 3, 4, 6, 8)


@dataclass(frozen=True)
class Variant:
    """All that is compiled into one module. Head counts, sizes and scales are arguments."""

    kind: Kind
    dtype: DType
    kv_dtype: KVDType
    head_dim: int
    window: bool
    soft_cap: bool
    causal: bool


def choose(
    spec: AttentionSpec, compute_capability: int, options: Mapping[str, str]
) -> tuple[Variant, Variant]:
    """The variants for prefill and for decode, which may be the same."""
    obstacles = _obstacles(spec, compute_capability)
    chosen: dict[str, Kind] = {
        "prefill": "fa2" if "fa3" in obstacles else "fa3",
        # On sm75 fa2's smallest tile has 64 rows, of which decode would fill only a group.
        "decode": "plain" if compute_capability < 80 and "plain" not in obstacles else "fa2",
    }
    for name, value in options.items():
        if name not in OPTIONS or value not in OPTIONS[name]:
            known = ", ".join(f"{option}={kind}" for option, kinds in OPTIONS.items() for kind in kinds)
            raise MorticeError(f"flashinfer has no option {name}={value}; it has {known}")
        if value in obstacles:
            raise MorticeError(f"flashinfer's option {name}={value} needs {obstacles[value]}")
        chosen[name] = value

    def variant(kind: Kind) -> Variant:
        window, soft_cap = spec.window is not None, spec.soft_cap is not None
        causal = spec.causal or kind == "plain"  # the plain kernel has one mask for both
        return Variant(kind, spec.dtype, spec.kv_dtype, spec.head_dim, window, soft_cap, causal)

    return variant(chosen["prefill"]), variant(chosen["decode"])


def _obstacles(spec: AttentionSpec, compute_capability: int) -> dict[Kind, str]:
    """What each kernel that cannot serve would need. fa2 serves all that is declared."""
    obstacles: dict[Kind, str] = {}
    if compute_capability != 90:
        obstacles["fa3"] = f"sm90, and this is sm{compute_capability}"
    elif Feature.FP8_CACHE in spec.features:
        obstacles["fa3"] = "a 16-bit cache"
    if spec.group_size not in PLAIN_GROUPS:
        groups = ", ".join(map(str, PLAIN_GROUPS))
        obstacles["plain"] = f"a GQA group among {groups}, and this is {spec.group_size}"
    return obstacles
