"""A made-up step for a kernel, and the judging of its answer: shared by the probe and conformance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mortice.plugin import reference
from mortice.plugin.attention import (
    AttentionBatch,
    AttentionKernel,
    AttentionLayer,
    AttentionSpec,
    DType,
    Feature,
)
from mortice.plugin.capabilities import Capabilities
from mortice.plugin.device import Device
from mortice.plugin.memory import allocate_cache, torch_dtype
from mortice.plugin.noise import uniform

TOLERANCE: dict[DType, float] = {"float32": 3e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
"""The most that one head's output may differ from the reference, relative to its length.

In 16 bits this is four unit roundoffs: kernels round the weights before the second product, and
then the result. In float32 it allows for long sums and a fast `exp`, and not for TF32.
"""


def draw(seed: int, *shape: int) -> Tensor:
    """Values in (-2, 2) with 7 significant bits, which every dtype but fp8 holds exactly."""
    numbers = uniform(np.array([seed], np.uint64), np.arange(math.prod(shape), dtype=np.uint64))
    return torch.from_numpy((np.floor(numbers.astype(np.float64) * 255) - 127) / 64).float().view(shape)


def relative_error(got: Tensor, expected: Tensor) -> float:
    """The worst error of any vector along the last axis, relative to its length. NaN counts as infinite."""
    got, expected = got.double().cpu(), expected.double().cpu()
    errors = (got - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    return float(errors.nan_to_num(nan=math.inf, posinf=math.inf).max())


def batch_of(lengths: Sequence[tuple[int, int]], table: NDArray[np.int32], device: Device) -> AttentionBatch:
    """`lengths` has each sequence's numbers of queries and of keys."""
    queries, keys = zip(*lengths, strict=True)
    offsets, kv_lengths = np.array([0, *accumulate(queries)], np.int32), np.array(keys, np.int32)
    return AttentionBatch(
        query_offsets=torch.tensor(offsets, device=device.torch_name),
        kv_lengths=torch.tensor(kv_lengths, device=device.torch_name),
        page_table=torch.tensor(table, device=device.torch_name),
        host_query_offsets=offsets,
        host_kv_lengths=kv_lengths,
        host_page_table=table,
    )


@dataclass(frozen=True)
class Trial:
    """Dense float32 inputs on the CPU, with one tensor for each sequence."""

    spec: AttentionSpec
    queries: list[Tensor]
    keys: list[Tensor]
    values: list[Tensor]
    layer: AttentionLayer
    shared_prefix: int = 0
    """Leading positions that all sequences have in common, whose full pages they share."""

    @classmethod
    def draw(cls, spec: AttentionSpec, lengths: Sequence[tuple[int, int]], seed: int = 0) -> "Trial":
        """`lengths` has each sequence's numbers of queries and of keys."""
        fp8 = Feature.FP8_CACHE in spec.features
        layer = AttentionLayer(
            # The second half of a model twice as wide: a kernel that makes its own slopes gets others.
            alibi_slopes=reference.alibi_slopes(2 * spec.num_heads)[spec.num_heads :] if spec.alibi else None,
            sinks=2 + draw(seed, spec.num_heads) if spec.sinks else None,
            key_scale=0.5 if fp8 else 1.0,
            value_scale=0.25 if fp8 else 1.0,
        )

        def tensor(stream: int, length: int, heads: int) -> Tensor:
            return draw((seed << 20) + stream, length, heads, spec.head_dim)

        def cached(stream: int, length: int, scale: float) -> Tensor:
            return (tensor(stream, length, spec.num_kv_heads) / scale).to(
                torch_dtype(spec.kv_dtype)
            ).float() * scale

        return cls(
            spec,
            [tensor(3 * i + 1, queries, spec.num_heads) for i, (queries, _) in enumerate(lengths)],
            [cached(3 * i + 2, keys, layer.key_scale) for i, (_, keys) in enumerate(lengths)],
            [cached(3 * i + 3, keys, layer.value_scale) for i, (_, keys) in enumerate(lengths)],
            layer,
        )

    def sharing(self, prefix: int) -> "Trial":
        """Begin every sequence with the first one's `prefix` positions, as after a prefix-cache hit."""
        keys, values = (
            [torch.cat([tensors[0][:prefix], own[prefix:]]) for own in tensors]
            for tensors in (self.keys, self.values)
        )
        return replace(self, keys=keys, values=values, shared_prefix=prefix)

    def expected(self) -> tuple[Tensor, Tensor]:
        """The reference's output and log-sum-exp."""
        sequences = zip(self.queries, self.keys, self.values, strict=True)
        outs, lses = zip(*(reference.attend(*one, self.spec, self.layer) for one in sequences), strict=True)
        return torch.cat(outs), torch.cat(lses)

    def paged(self, capabilities: Capabilities, device: Device) -> "PagedTrial":
        """Lay the inputs out on shuffled pages, with poison in every slot that no query may see."""
        spec, target = self.spec, device.torch_name
        counts = [-(-len(keys) // spec.page_size) for keys in self.keys]
        free = 1 + np.argsort(draw(len(counts), sum(counts)).numpy(), kind="stable")
        table = np.zeros((len(counts), max(counts)), np.int32)
        poison = 448.0 if capabilities.needs_finite_cache else math.nan
        shape = (1 + sum(counts), spec.page_size, spec.num_kv_heads, spec.head_dim)
        keys, values = torch.full(shape, poison), torch.full(shape, poison)
        shared = self.shared_prefix // spec.page_size
        for i, (count, end) in enumerate(zip(counts, accumulate(counts), strict=True)):
            length = len(self.keys[i])
            first = 0 if spec.window is None else max(0, length - len(self.queries[i]) + 1 - spec.window)
            table[i, :count] = free[end - count : end]
            table[i, :shared] = free[:shared]
            table[i, : first // spec.page_size] = 0
            positions = np.arange(first, length)
            slots = torch.from_numpy(table[i, positions // spec.page_size]), positions % spec.page_size
            keys[slots] = self.keys[i][first:] / self.layer.key_scale
            values[slots] = self.values[i][first:] / self.layer.value_scale
        k_cache, v_cache = allocate_cache(spec, capabilities, len(keys), device)
        k_cache.copy_(keys.to(k_cache.dtype))
        v_cache.copy_(values.to(v_cache.dtype))

        # As in the engine, queries are the leading heads of a wider projection.
        queries = torch.cat(self.queries)
        wide = torch.full((len(queries), spec.num_heads + 2 * spec.num_kv_heads, spec.head_dim), math.nan)
        wide[:, : spec.num_heads] = queries
        batch = batch_of(
            [(len(q), len(k)) for q, k in zip(self.queries, self.keys, strict=True)], table, device
        )
        slopes, sinks = (
            x if x is None else x.to(target) for x in (self.layer.alibi_slopes, self.layer.sinks)
        )
        layer = replace(self.layer, alibi_slopes=slopes, sinks=sinks)
        q = wide.to(target, torch_dtype(spec.dtype))[:, : spec.num_heads]
        return PagedTrial(spec, batch, q, k_cache, v_cache, layer)


@dataclass(frozen=True)
class PagedTrial:
    """A trial as a kernel takes it."""

    spec: AttentionSpec
    batch: AttentionBatch
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    layer: AttentionLayer

    def outputs(self) -> tuple[Tensor, Tensor | None]:
        """Tensors for the output and log-sum-exp, poisoned so that an element left unwritten shows."""
        out = torch.full(self.q.shape, math.nan, dtype=self.q.dtype, device=self.q.device)
        return out, torch.full(out.shape[:2], math.nan, device=out.device) if self.spec.lse else None

    def run(self, kernel: AttentionKernel) -> tuple[Tensor, Tensor | None]:
        out, lse = self.outputs()
        kernel.plan(self.batch)
        kernel.run(self.q, self.k_cache, self.v_cache, self.layer, out, lse)
        return out, lse


def fault(dtype: DType, got: tuple[Tensor, Tensor | None], expected: tuple[Tensor, Tensor]) -> str | None:
    """What is wrong with an output and its log-sum-exp, or `None`."""
    errors = {"output": relative_error(got[0], expected[0])}
    if got[1] is not None:
        gap = (got[1].double().cpu() - expected[1]).abs() / expected[1].abs().clamp(min=1)
        errors["log-sum-exp"] = float(gap.nan_to_num(nan=math.inf, posinf=math.inf).max())
    for name, error in errors.items():
        if error == math.inf:
            return f"its {name} is not finite"
        if error > TOLERANCE[dtype]:
            return f"its {name} is off by {error:.2g}, where {dtype} allows {TOLERANCE[dtype]:.2g}"
    return None
