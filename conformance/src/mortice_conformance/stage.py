"""Buffers at fixed addresses on the device, into which each step is loaded as the engine would."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mortice.plugin import AttentionBatch, AttentionKernel, AttentionLayer, Capabilities, KernelLimits
from mortice.plugin.memory import allocate_cache, torch_dtype
from mortice.plugin.trial import PagedTrial
from mortice_conformance.case import Case, Twist

GUARD_ROWS = 4


class NoRoom(Exception):
    """The device cannot hold the case's cache."""


@dataclass(frozen=True)
class _Layer:
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    settings: AttentionLayer
    out: Tensor
    lse: Tensor | None


class Stage:
    def __init__(
        self,
        case: Case,
        capabilities: Capabilities,
        limits: KernelLimits,
        steps: Sequence[Sequence[PagedTrial]],
    ) -> None:
        """Make room for the largest of `steps`, each of which has a trial for every layer."""
        spec, device = case.spec, limits.device.torch_name
        page_elements = spec.page_size * spec.num_kv_heads * spec.head_dim
        self._first_page = 2**31 // page_elements + 1 if case.twist is Twist.FAR_PAGES else 0
        pages = self._first_page + max(len(step[0].k_cache) for step in steps)
        # Queries are usually the leading heads of the projection that also gives keys and values.
        heads = spec.num_heads + (0 if case.twist is Twist.DENSE_QUERIES else 2 * spec.num_kv_heads)

        def poisoned(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.full((limits.max_tokens + GUARD_ROWS, *shape), math.nan, dtype=dtype, device=device)

        def layer(settings: AttentionLayer) -> _Layer:
            try:
                k_cache, v_cache = allocate_cache(spec, capabilities, pages, limits.device)
            except (torch.OutOfMemoryError, OSError) as error:
                raise NoRoom(f"{limits.device.name} has no room for a cache of {pages:,} pages") from error
            slopes, sinks = (
                x if x is None else x.to(device) for x in (settings.alibi_slopes, settings.sinks)
            )
            return _Layer(
                poisoned(heads, spec.head_dim, dtype=torch_dtype(spec.dtype))[:, : spec.num_heads],
                k_cache,
                v_cache,
                replace(settings, alibi_slopes=slopes, sinks=sinks),
                poisoned(spec.num_heads, spec.head_dim, dtype=torch_dtype(spec.dtype)),
                poisoned(spec.num_heads) if spec.lse else None,
            )

        def integers(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self._layers = [layer(trial.layer) for trial in steps[0]]
        self._offsets, self._lengths = integers(limits.max_sequences + 1), integers(limits.max_sequences)
        # Its rows lie further apart than they are long.
        self._table = integers(limits.max_sequences, limits.max_pages + 3)[:, : limits.max_pages]
        self._step = steps[0]

    @property
    def _tokens(self) -> int:
        return len(self._step[0].q)

    def _pages(self, cache: Tensor) -> Tensor:
        return cache[self._first_page : self._first_page + len(self._step[0].k_cache)]

    def load(self, step: Sequence[PagedTrial], graphed: bool = False) -> AttentionBatch:
        self._step, source = step, step[0].batch
        for layer, trial in zip(self._layers, step, strict=True):
            layer.q[: self._tokens] = trial.q
            self._pages(layer.k_cache).copy_(trial.k_cache)
            self._pages(layer.v_cache).copy_(trial.v_cache)
        self.poison_outputs()
        sequences, pages = source.page_table.shape
        self._table.fill_(self._first_page)
        self._table[:sequences, :pages] = source.page_table + self._first_page
        return AttentionBatch(
            query_offsets=self._offsets[: sequences + 1].copy_(source.query_offsets),
            kv_lengths=self._lengths[:sequences].copy_(source.kv_lengths),
            page_table=self._table[:sequences],
            host_query_offsets=source.host_query_offsets.copy(),
            host_kv_lengths=source.host_kv_lengths.copy(),
            host_page_table=source.host_page_table + self._first_page,
            graphed=graphed,
        )

    def poison_outputs(self) -> None:
        for layer in self._layers:
            layer.out.fill_(math.nan)
            if layer.lse is not None:
                layer.lse.fill_(math.nan)

    def run(self, kernel: AttentionKernel, all_rows: bool = False) -> None:
        rows = slice(None if all_rows else self._tokens)
        for layer in self._layers:
            lse = None if layer.lse is None else layer.lse[rows]
            kernel.run(layer.q[rows], layer.k_cache, layer.v_cache, layer.settings, layer.out[rows], lse)

    def results(self) -> list[tuple[Tensor, Tensor | None]]:
        """Each layer's output and log-sum-exp, on the CPU."""
        rows = slice(self._tokens)
        return [(x.out[rows].cpu(), None if x.lse is None else x.lse[rows].cpu()) for x in self._layers]

    def damage(self) -> str | None:
        """What the kernel wrote that was not its to write."""
        for layer, trial in zip(self._layers, self._step, strict=True):
            for cache, loaded in ((layer.k_cache, trial.k_cache), (layer.v_cache, trial.v_cache)):
                if not torch.equal(_bits(self._pages(cache).cpu()), _bits(loaded)):
                    return "it wrote to the cache"
            if any(x is not None and not x[self._tokens :].isnan().all() for x in (layer.out, layer.lse)):
                return "it wrote past the end of its output"
        return None


def _bits(x: Tensor) -> Tensor:
    """As integers, since NaN does not equal itself."""
    return x.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[x.dtype.itemsize])
