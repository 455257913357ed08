"""Holds the scratch memory, and launches a step's division and its layers."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from mortice.plugin import AttentionBatch, AttentionLayer, AttentionSpec, KernelLimits
from mortice.plugin.memory import torch_dtype
from mortice.plugin.simd import CLAIM_BYTES, ELEMENTS, PANEL, operand_dtype, thread_count
from mortice_attention_numba.flash import Job, attend, scratch_bytes
from mortice_attention_numba.softmax import STATE_EXTRA
from mortice_attention_numba.tasks import FINISHED, NO_WINDOW, TASK_WORDS, divide

BLOCK_ROWS = 192
TASKS_PER_THREAD = 4
"""With fewer tasks than this, threads would wait for each other, so the keys are shared out too."""
MIN_SHARE_KEYS = 128


class NumbaKernel:
    def __init__(self, spec: AttentionSpec, limits: KernelLimits) -> None:
        self._spec, self._threads, group = spec, thread_count(), spec.group_size
        dtype, window = torch_dtype(spec.dtype), spec.window or NO_WINDOW
        self._block_queries = 8 * max(1, BLOCK_ROWS // (8 * group))
        rows, width = self._block_queries * group, -(-spec.head_dim // PANEL) * PANEL
        self._max_shares = 2 * TASKS_PER_THREAD * self._threads
        blocks = limits.max_sequences + limits.max_tokens // self._block_queries
        most_tasks = max(blocks * spec.num_kv_heads, self._max_shares)
        self._memory = scratch, states, tasks, ends, counters, claims = (
            torch.zeros(self._threads, scratch_bytes(rows, width), dtype=torch.uint8),
            torch.empty(self._max_shares, rows, width + STATE_EXTRA),
            torch.empty(most_tasks, TASK_WORDS, dtype=torch.int64),
            torch.zeros(self._threads + 1, dtype=torch.int64),
            torch.zeros(FINISHED + self._max_shares, dtype=torch.int64),
            torch.zeros(self._threads, CLAIM_BYTES, dtype=torch.uint8),
        )
        self._shape = self._threads, spec.num_kv_heads, group, window, spec.causal, self._block_queries
        self._division = tasks.data_ptr(), ends.data_ptr(), counters.data_ptr()
        self._fixed = (
            ELEMENTS[dtype], ELEMENTS[operand_dtype(dtype)], spec.num_heads, spec.num_kv_heads, group,
            spec.head_dim, spec.page_size, float(spec.scale), float(spec.soft_cap or 0), window, spec.causal,
            rows, width, scratch.data_ptr(), scratch.shape[1], states.data_ptr(), *self._division,
            claims.data_ptr(),
        )  # fmt: skip
        # An empty step compiles the kernels, or loads them from the cache.
        divide(1, *self._shape, 0, 0, 0, 1, *self._division)
        attend(1, *self._fixed, *[0] * (2 + len(Job._fields) - len(self._fixed)))

    def plan(self, batch: AttentionBatch) -> None:
        self._table = batch.page_table
        listed = len(batch.host_kv_lengths), batch.query_offsets.data_ptr(), batch.kv_lengths.data_ptr()
        divide(1, *self._shape, *listed, self._shares(batch), *self._division)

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
        slopes, sinks, table = layer.alibi_slopes, layer.sinks, self._table
        attend(
            self._threads, *self._fixed, table.data_ptr(), table.stride(0),
            q.data_ptr(), q.stride(0), k_cache.data_ptr(), v_cache.data_ptr(),
            0 if slopes is None else slopes.data_ptr(), 0 if sinks is None else sinks.data_ptr(),
            out.data_ptr(), 0 if lse is None else lse.data_ptr(),
        )  # fmt: skip
