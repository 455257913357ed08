"""The attention contract: what a kernel is given and what it must compute.

- A sequence's queries are its last positions, and their keys and values are already in the cache.
- Query head `h` reads KV head `h // group_size`.
- A window of W sees W keys, the query's own included. No window is `None`.
- A score is scaled, soft-capped (`cap * tanh(score / cap)`), given its ALiBi bias
  (`slope * (key position - query position)`) and masked, in that order.
- A sink is one more logit for its head, which joins only the softmax's denominator.
- Log-sum-exp is the natural logarithm of that denominator, in float32.
- Slots past a sequence's length, or behind the window of its first query, may hold anything, NaN
  included. Page-table entries that hold no visible key may point at any page.
- A kernel only reads the cache.

`mortice.plugin.reference` says the same in code.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Literal, Protocol

from mortice.plugin.device import Device

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

CONTRACT_VERSION = 1

DType = Literal["float32", "bfloat16", "float16"]
KVDType = Literal["float32", "bfloat16", "float16", "float8_e4m3fn"]
DTYPE_BYTES: dict[KVDType, int] = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1}


class Feature(StrEnum):
    """What a spec may need beyond plain causal attention."""

    WINDOW = "sliding window"
    SOFT_CAP = "soft cap"
    ALIBI = "ALiBi"
    SINKS = "sinks"
    FP8_CACHE = "fp8 cache"
    LSE = "log-sum-exp"
    NON_CAUSAL = "non-causal"


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """One kind of attention layer, as one rank sees it."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    dtype: DType
    kv_dtype: KVDType
    """Equal to `dtype`, or fp8."""
    page_size: int
    scale: float
    window: int | None = None
    soft_cap: float | None = None
    alibi: bool = False
    sinks: bool = False
    lse: bool = False
    """Whether `run` is given a tensor to fill with log-sum-exp."""
    causal: bool = True
    """If false, every query sees all of its sequence's keys, and may outnumber them."""

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ValueError(f"{self.num_kv_heads} KV heads do not divide {self.num_heads} query heads")
        if not self.causal and (self.window is not None or self.alibi):
            raise ValueError("non-causal queries have no positions, so no window and no ALiBi")

    @property
    def group_size(self) -> int:
        return self.num_heads // self.num_kv_heads

    @property
    def features(self) -> frozenset[Feature]:
        needed = {
            Feature.WINDOW: self.window is not None,
            Feature.SOFT_CAP: self.soft_cap is not None,
            Feature.ALIBI: self.alibi,
            Feature.SINKS: self.sinks,
            Feature.FP8_CACHE: self.kv_dtype == "float8_e4m3fn",
            Feature.LSE: self.lse,
            Feature.NON_CAUSAL: not self.causal,
        }
        return frozenset(feature for feature, used in needed.items() if used)


@dataclass(frozen=True, kw_only=True)
class KernelLimits:
    """Where a kernel will run, and the largest batch that it will be given."""

    device: Device
    max_sequences: int
    max_tokens: int
    """Queries in one batch."""
    max_pages: int
    """Pages of one sequence."""
    options: Mapping[str, str] = field(default_factory=dict)
    """What the operator passed with `--plugin-options`."""


@dataclass(frozen=True, kw_only=True)
class AttentionBatch:
    """One step's sequences. There is no prefill or decode phase: decode is a query of length one.

    All are int32. The host copies are valid only during `plan`.
    """

    query_offsets: Tensor
    """[sequences + 1]: sequence `i` owns queries `query_offsets[i]` up to `query_offsets[i + 1]`."""
    kv_lengths: Tensor
    """[sequences]: keys in the cache, this step's included. No sequence lacks keys or queries."""
    page_table: Tensor
    """[sequences, pages], with any row stride."""
    host_query_offsets: NDArray[np.int32]
    host_kv_lengths: NDArray[np.int32]
    host_page_table: NDArray[np.int32]
    """May be narrower than `page_table`, but covers the longest sequence."""
    graphed: bool = False
    """`run` is captured in a graph. Later steps call only `plan` and replay the graph, so whatever `run`
    reads must keep its address, as the three device tensors here do, and its launches must suit any lengths.
    On a GPU every query has length one, and there is a graph for each number of sequences. On a CPU one
    serves steps of every shape, and its `q`, `out` and `lse` have more rows than the step."""


@dataclass(frozen=True, kw_only=True)
class AttentionLayer:
    """What differs between layers that share a spec. Tensors are float32 [heads on this rank]."""

    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    key_scale: float = 1.0
    """An fp8 cache holds `key / key_scale`."""
    value_scale: float = 1.0


class AttentionKernel(Protocol):
    def plan(self, batch: AttentionBatch) -> None:
        """Prepare for a step, outside any graph. The device may still be running the last one."""

    def run(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        layer: AttentionLayer,
        out: Tensor,
        lse: Tensor | None = None,
    ) -> None:
        """Attend for one layer of the planned step, without synchronising.

        q: [queries, heads, head dim], dense within a query but with any stride between queries.
        k_cache, v_cache: [pages, page size, KV heads, head dim], in the declared stride orders.
        out: contiguous, and shaped like `q`.
        lse: contiguous float32 [queries, heads], given when `spec.lse` is set.
        """
