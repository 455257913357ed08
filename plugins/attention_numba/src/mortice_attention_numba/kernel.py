"""Holds the scratch memory, and divides a step among the threads."""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from mortice.plugin import AttentionBatch, AttentionLayer, AttentionSpec
from mortice.plugin.memory import lazy_zeros, torch_dtype
from mortice.plugin.simd import ELEMENTS, LANES, PANEL, TILE_ROWS, operand_dtype, thread_count
from mortice_attention_numba.flash import FINISHED, KEY_BLOCK, NO_WINDOW, SHARES, Job, attend

BLOCK_ROWS = 96
TASKS_PER_THREAD = 4
"""With fewer tasks than this, threads would wait for each other, so the keys are shared out too."""
MIN_SHARE_KEYS = 64


class NumbaKernel:
    def __init__(self, spec: AttentionSpec) -> None:
        self._spec, self._threads = spec, thread_count()
        dtype = torch_dtype(spec.dtype)
        self._elements = ELEMENTS[dtype], ELEMENTS[operand_dtype(dtype)]
        self._block_queries = TILE_ROWS * max(1, BLOCK_ROWS // (TILE_ROWS * spec.group_size))
        rows, width = self._block_queries * spec.group_size, -(-spec.head_dim // PANEL) * PANEL
        self._max_shares = 2 * TASKS_PER_THREAD * self._threads
        scratch_floats = 2 * TILE_ROWS * KEY_BLOCK + PANEL * PANEL + rows * width
        self._scratch = lazy_zeros((self._threads, scratch_floats), torch.float32, "cpu")
        self._states = lazy_zeros((self._max_shares, rows, width + LANES), torch.float32, "cpu")
        self._counters = np.zeros(FINISHED + self._max_shares, np.int64)
        self._fixed = (
            *self._elements, spec.num_heads, spec.num_kv_heads, spec.head_dim, spec.page_size,
            float(spec.scale), float(spec.soft_cap or 0), spec.window or NO_WINDOW, spec.causal,
            self._block_queries, width,
            self._scratch.data_ptr(), 4 * scratch_floats, self._states.data_ptr(), self._counters.ctypes.data,
        )  # fmt: skip
        # An empty step compiles the kernel, or loads it from the cache.
        self._planned = (*self._fixed, *[0] * (len(Job._fields) + len(self._elements) - len(self._fixed)))
        attend(1, *self._planned)

    def plan(self, batch: AttentionBatch) -> None:
        self._batch = batch  # keeps the tensors alive
        self._counters[SHARES] = self._shares(batch)  # not an argument, since a replay keeps those
        table = batch.page_table
        self._planned = (
            *self._fixed, len(batch.host_kv_lengths), batch.query_offsets.data_ptr(),
            batch.kv_lengths.data_ptr(), table.data_ptr(), table.stride(0),
        )  # fmt: skip

    def _shares(self, batch: AttentionBatch) -> int:
        """Into how many parts each task's keys are cut, so that the parts go evenly into the threads."""
        spec, threads = self._spec, self._threads
        spans = pairwise(batch.host_query_offsets.tolist())
        tasks = spec.num_kv_heads * sum(-((start - end) // self._block_queries) for start, end in spans)
        if tasks >= TASKS_PER_THREAD * threads:
            return 1
        keys = min(max(batch.host_kv_lengths.tolist()), spec.window or NO_WINDOW)
        even = threads // math.gcd(tasks, threads) if len(batch.host_kv_lengths) == 1 else threads
        return max(1, min(even, keys // MIN_SHARE_KEYS, self._max_shares // tasks))

    def run(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        layer: AttentionLayer,
        out: Tensor,
        lse: Tensor | None = None,
    ) -> None:
        slopes, sinks = layer.alibi_slopes, layer.sinks
        attend(
            self._threads, *self._planned, q.data_ptr(), q.stride(0), k_cache.data_ptr(), v_cache.data_ptr(),
            0 if slopes is None else slopes.data_ptr(), 0 if sinks is None else sinks.data_ptr(),
            out.data_ptr(), 0 if lse is None else lse.data_ptr(),
        )  # fmt: skip
