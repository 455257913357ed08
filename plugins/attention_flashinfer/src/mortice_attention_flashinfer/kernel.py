"""Gives a step's leading single queries to a decode kernel, and the rest to a prefill kernel."""

import math

import numpy as np
import torch
from torch import Tensor

from mortice.plugin import AttentionBatch, AttentionLayer, AttentionSpec, KernelLimits
from mortice_attention_flashinfer import modules
from mortice_attention_flashinfer.choice import choose
from mortice_attention_flashinfer.launchers import LAUNCHERS, Launcher

SCRATCH_BYTES = 128 * 2**20
"""For partial results, when a sequence's keys are split among blocks."""
SMALLEST_SCALE = 2**-7
"""0.6.18 masks a key by setting its unscaled score to -50,000, which a smaller scale lets through."""


class FlashInferKernel:
    def __init__(self, spec: AttentionSpec, limits: KernelLimits) -> None:
        self.spec = spec
        variants = choose(spec, limits.device.compute_capability, limits.options)
        loaded = modules.load(variants)
        scratch = torch.empty(SCRATCH_BYTES, dtype=torch.uint8, device=limits.device.torch_name)
        self.prefill, self.decode = (
            LAUNCHERS[variant.kind](variant, loaded[variant], spec, limits, scratch) for variant in variants
        )
        self.parts: list[tuple[Launcher, slice]] = []

    def plan(self, batch: AttentionBatch) -> None:
        offsets, sequences = batch.host_query_offsets, len(batch.host_kv_lengths)
        decodes = int(np.count_nonzero(offsets[1:] == np.arange(1, sequences + 1)))
        self.parts = []
        for launcher, start, end in ((self.decode, 0, decodes), (self.prefill, decodes, sequences)):
            if start < end:
                lengths, table = batch.host_kv_lengths[start:end], batch.host_page_table[start:end]
                launcher.plan(offsets[start : end + 1], lengths, table, batch.graphed)
                self.parts.append((launcher, slice(int(offsets[start]), int(offsets[end]))))

    def run(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        layer: AttentionLayer,
        out: Tensor,
        lse: Tensor | None = None,
    ) -> None:
        scale = float(self.spec.scale * layer.key_scale)
        if 0 < scale < SMALLEST_SCALE:
            exact_factor = 2.0 ** math.floor(math.log2(scale / SMALLEST_SCALE))
            q, scale = q * exact_factor, scale / exact_factor
        for launcher, rows in self.parts:
            launcher.run(q[rows], k_cache, v_cache, out[rows], None if lse is None else lse[rows], scale)
        if layer.value_scale != 1:
            out.mul_(layer.value_scale)
        if lse is not None:
            lse.mul_(math.log(2))
