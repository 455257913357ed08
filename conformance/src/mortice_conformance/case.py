"""What a case is. All of it is plain data, so that listing cases needs no torch."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from mortice.plugin import AttentionSpec, DType, Feature

Lengths = tuple[tuple[int, int], ...]
"""One step's sequences, each as its numbers of queries and of keys."""

FP8 = "float8_e4m3fn"
FEATURE_SETTINGS: dict[Feature, dict[str, Any]] = {
    Feature.WINDOW: {"window": 40},
    # Near the spread of the scores, so that the cap changes every one of them.
    Feature.SOFT_CAP: {"soft_cap": 2.0},
    Feature.ALIBI: {"alibi": True},
    Feature.SINKS: {"sinks": True},
    Feature.FP8_CACHE: {"kv_dtype": FP8},
    Feature.LSE: {"lse": True},
    Feature.NON_CAUSAL: {"causal": False},
}
NEED_POSITIONS = frozenset({Feature.WINDOW, Feature.ALIBI})
"""The features that the contract rules out for non-causal attention."""


def geometry(
    *features: Feature, head_dim: int = 64, group: int = 2, kv_heads: int = 2, **settings: Any
) -> AttentionSpec:
    """A small float32 layer. Each case sets its own dtype and page size."""
    fields: dict[str, Any] = {"dtype": "float32", "kv_dtype": "float32", "scale": head_dim**-0.5}
    for feature in features:
        fields |= FEATURE_SETTINGS[feature]
    return AttentionSpec(
        num_heads=group * kv_heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        page_size=16,
        **fields | settings,
    )


@dataclass(frozen=True)
class Scenario:
    """All that decides the right answer. The dtype and the page size do not."""

    name: str
    spec: AttentionSpec
    steps: tuple[Lengths, ...]
    """One kernel serves them in turn."""
    layers: int = 1
    """Each step is planned once and run for this many layers."""
    shared_prefix: int = 0
    magnitude: int = 1
    """A power of two that multiplies queries and keys."""
    exact_in: DType | None = None
    """Inputs use every bit of this dtype, so the scenario is for it alone. Otherwise they suit all three."""
    has_golden: bool = True


class Twist(Enum):
    """A way to present a scenario that must leave its answer as it is."""

    DENSE_QUERIES = auto()
    RECYCLED_HOST_ARRAYS = auto()
    FAR_PAGES = auto()
    GRAPHS = auto()
    BUSY_DEVICE = auto()
    MEASURED_WORKSPACE = auto()


GPU_TWISTS = frozenset({Twist.BUSY_DEVICE, Twist.MEASURED_WORKSPACE})


@dataclass(frozen=True)
class Case:
    title: str
    """`topic/detail`."""
    scenario: Scenario
    dtype: DType
    page_size: int | None = None
    """`None` until the case is fitted to a plugin, unless the page size is its subject."""
    twist: Twist | None = None

    @property
    def name(self) -> str:
        return f"{self.title}/{self.dtype}"

    @property
    def topic(self) -> str:
        return self.title.partition("/")[0]

    @property
    def spec(self) -> AttentionSpec:
        spec = self.scenario.spec
        return replace(
            spec,
            dtype=self.dtype,
            kv_dtype=spec.kv_dtype if spec.kv_dtype == FP8 else self.dtype,
            page_size=self.page_size or spec.page_size,
        )
