"""The host's side: plans a step's jobs, and launches the program once for decodes and once for the rest."""

from typing import Any

import torch
import triton
from torch import Tensor

from mortice.plugin import AttentionBatch, AttentionLayer, AttentionSpec, Device, KernelLimits
from mortice.plugin.memory import torch_dtype
from mortice_attention_triton.program import Variant, attend
from mortice_attention_triton.schedule import Integers, Jobs, most_jobs, schedule
from mortice_attention_triton.tiles import Card, Tile, decode_tile, prefill_tile

INTERPRETER = Card(capability=80, shared_bytes=163 * 1024, multiprocessors=8)
"""A small A100, so that the interpreter runs a real card's tiles and splits them."""


def card_of(device: Device) -> Card:
    if device.type == "cpu":
        return INTERPRETER
    card = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Card(device.compute_capability, card["max_shared_mem"], card["multiprocessor_count"])


class Launcher:
    """The program at one tile size, with its job list and the memory in which split tiles meet."""

    def __init__(
        self, spec: AttentionSpec, limits: KernelLimits, card: Card, tile: Tile, queries: int
    ) -> None:
        """`queries` is the most that a step will give it."""
        self.spec, self.tile = spec, tile
        self.slots = max(1, card.multiprocessors * tile.resident // spec.num_kv_heads)
        self.programs = 0

        tiles = queries * spec.group_size // tile.rows + limits.max_sequences
        device, programs = limits.device.torch_name, self.slots * spec.num_kv_heads
        self.jobs = torch.zeros(
            most_jobs(tiles, self.slots), len(Jobs._fields), dtype=torch.int32, device=device
        )
        self.partials = torch.empty(programs, tile.rows, tile.dims + 4, dtype=torch.float32, device=device)
        self.arrivals = torch.zeros(programs, dtype=torch.int32, device=device)
        self.table = self.jobs  # stands in until the first plan
        self.variant = Variant(
            kv_heads=spec.num_kv_heads,
            group=spec.group_size,
            head_dim=spec.head_dim,
            page_size=spec.page_size,
            window=spec.window and min(spec.window, 2**30),
            soft_cap=spec.soft_cap,
            causal=spec.causal,
            rows=tile.rows,
            keys=tile.keys,
            dims=tile.dims,
            merged=tile.merged,
            masks_every_block=tile.masks_every_block,
            overlapped=card.capability >= 90,
        )
        self.options = {
            "num_warps": tile.warps,
            "num_stages": tile.stages,
            "launch_pdl": self.variant.overlapped,
            "enable_fp_fusion": True,
        }

    def plan(self, batch: AttentionBatch, sequences: Integers) -> None:
        self.table, self.programs = batch.page_table, 0
        if not len(sequences):
            return
        jobs = schedule(
            self.spec, self.tile, self.slots, sequences, batch.host_query_offsets, batch.host_kv_lengths
        )
        count = len(jobs)
        if batch.graphed:
            count = most_jobs(len(sequences) * -(-self.spec.group_size // self.tile.rows), self.slots)
        # torch does not hand pinned memory out again until the copy from it has run.
        staged = torch.empty(count, jobs.shape[1], dtype=torch.int32, pin_memory=self.jobs.is_cuda)
        rows = staged.numpy()
        rows[: len(jobs)], rows[len(jobs) :] = jobs, 0
        self.jobs[:count].copy_(staged, non_blocking=True)
        self.programs = count * self.spec.num_kv_heads

    def arguments(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        layer: AttentionLayer,
        out: Tensor,
        lse: Tensor | None,
    ) -> tuple[Any, ...]:
        page_stride, _, head_stride, _ = k_cache.stride()
        return (
            *(q, k_cache, v_cache, out, lse, layer.alibi_slopes, layer.sinks),
            *(self.table, self.jobs, self.partials, self.arrivals),
            *(q.stride(0), self.table.stride(0)),
            *(float(self.spec.scale * layer.key_scale), float(layer.value_scale)),
            *(page_stride, head_stride, self.variant),
        )

    def example_arguments(self) -> tuple[Any, ...]:
        """Arguments of the types and alignments that serving will bring, to compile with."""
        spec, device = self.spec, self.jobs.device
        q = torch.empty(1, spec.num_heads, spec.head_dim, dtype=torch_dtype(spec.dtype), device=device)
        page = (1, spec.num_kv_heads, spec.page_size, spec.head_dim)
        cache = torch.empty(page, dtype=torch_dtype(spec.kv_dtype), device=device).transpose(1, 2)
        floats = self.partials
        layer = AttentionLayer(
            alibi_slopes=floats if spec.alibi else None, sinks=floats if spec.sinks else None
        )
        return self.arguments(q, cache, cache, layer, q, floats if spec.lse else None)


class TritonKernel:
    def __init__(self, spec: AttentionSpec, limits: KernelLimits) -> None:
        card = card_of(limits.device)
        self.decode = Launcher(spec, limits, card, decode_tile(spec, card), limits.max_sequences)
        self.prefill = Launcher(spec, limits, card, prefill_tile(spec, card), limits.max_tokens)
        for one in (self.decode, self.prefill):
            # The job list is still empty, so this only compiles and loads.
            attend[(1,)](*one.example_arguments(), **one.options)

    def plan(self, batch: AttentionBatch) -> None:
        single = batch.host_query_offsets[1:] - batch.host_query_offsets[:-1] == 1
        self.decode.plan(batch, single.nonzero()[0])
        self.prefill.plan(batch, (~single).nonzero()[0])

    def run(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        layer: AttentionLayer,
        out: Tensor,
        lse: Tensor | None = None,
    ) -> None:
        for one in (self.prefill, self.decode):
            if one.programs:
                attend[(one.programs,)](*one.arguments(q, k_cache, v_cache, layer, out, lse), **one.options)
