"""Puts a packed step on the device, in one copy and at fixed addresses."""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mortice.engine.packing import Packed, Words
from mortice.ops.reference import CONTROLS
from mortice.planning.groups import CacheGroup
from mortice.plugin import AttentionBatch, KernelLimits
from mortice.plugin.memory import lazy_zeros

ALIGNMENT = 16


@dataclass(frozen=True, slots=True)
class GroupBatch:
    slots: Tensor
    attention: AttentionBatch
    prefixes: AttentionBatch | None = None
    """One sequence for each run, with all of its queries. `attention` then has only the keys after these."""


@dataclass(frozen=True, slots=True)
class Batch:
    tokens: Tensor
    positions: Tensor
    last_rows: Tensor | None
    """Each sequence's last token, or `None` if that is every token."""
    groups: list[GroupBatch]
    sharing: int
    """The queries of the runs, which come first."""
    controls: Tensor | None
    adjusted: Tensor | None


class BatchBuffers:
    def __init__(self, limits: KernelLimits, page_size: int, groups: list[CacheGroup]) -> None:
        sequences, tokens, device = limits.max_sequences, limits.max_tokens, limits.device.torch_name
        self._page_size, self._sharing = page_size, [i for i, g in enumerate(groups) if g.shares_prefixes]
        table_shape = len(groups) + len(self._sharing), sequences, limits.max_pages
        sizes = {
            "sampled": sequences,  # written on the device, and so not uploaded
            "known": tokens,
            "sources": tokens,  # where in the buffer each token is: among the sampled, or the known
            "tokens": tokens,
            "positions": tokens,
            **{f"slots {group}": tokens for group in range(len(groups))},
            "offsets": sequences + 1,
            "lengths": sequences,
            "run offsets": sequences + 1,
            "run lengths": sequences,
            "own lengths": sequences,
            "last rows": sequences,
            "controls": sequences * CONTROLS,
            "adjusted": sequences * 2,
            "tables": math.prod(table_shape),  # last, since only its start is in use
        }
        *starts, total = accumulate((-(-size // ALIGNMENT) * ALIGNMENT for size in sizes.values()), initial=0)
        self._starts = dict(zip(sizes, starts, strict=True))
        self._store = lazy_zeros((total,), torch.int32, device)
        self.sampled = self._store[:sequences]
        """The last step's tokens, which feed the next without visiting the host."""
        self._on_cpu = device == "cpu"
        # The device may not yet have read the last step's copy when the next is written.
        staging = [self._store] if self._on_cpu else [torch.zeros(total).int().pin_memory() for _ in "ab"]
        self._staging = cycle([(tensor, tensor.numpy()) for tensor in staging])
        self._known_places = np.arange(tokens, dtype=np.int32) + self._starts["known"]
        self._graph_tables = lazy_zeros(table_shape, torch.int32, device)
        self._table_room: Any = self._graph_tables.numpy() if self._on_cpu else self._graph_tables
        # Making views costs more than filling them.
        self._on_device, self._graph_table = lru_cache(1024)(self._view), lru_cache(256)(self._graph_view)

    def _view(self, name: str, shape: tuple[int, ...]) -> Tensor:
        start = self._starts[name]
        words = self._store[start : start + math.prod(shape)].view(shape)
        return words.view(torch.float32) if name == "controls" else words

    def _graph_view(self, table: int, sequences: int) -> Tensor:
        return self._graph_tables[table, :sequences]

    def upload(self, step: Packed) -> Batch:
        staged, host = next(self._staging)

        def put(name: str, words: Words) -> Tensor:
            start = self._starts[name]
            host[start : start + words.size] = words.ravel()
            return self._on_device(name, words.shape)

        tokens, tables, groups = step.tokens, step.tables, len(step.tables)
        inputs = put("tokens", tokens)
        if step.fed_back:
            put("known", tokens)
            sources = put("sources", np.where(tokens < 0, ~tokens, self._known_places[: len(tokens)]))
        positions, slots = (
            put("positions", step.positions),
            [put(f"slots {g}", step.slots[g]) for g in range(groups)],
        )
        last_rows = None if len(tokens) == len(step.lengths) else put("last rows", step.offsets[1:] - 1)
        controls = None if step.controls is None else put("controls", step.controls.view(np.int32))
        adjusted = None if step.adjusted is None else put("adjusted", step.adjusted)
        offsets = put("offsets", step.offsets), step.offsets
        lengths = put("lengths", step.lengths), step.lengths
        if step.runs:
            tables, *split = self._split(step)
            run_offsets, run_lengths, own_lengths = (
                (put(f, words), words)
                for f, words in zip(("run offsets", "run lengths", "own lengths"), split, strict=True)
            )
        device_tables = put("tables", tables)

        if not self._on_cpu:
            used = slice(self._starts["known"], self._starts["tables"] + tables.size)
            self._store[used].copy_(staged[used], non_blocking=True)
        if step.graphed:
            count, sequences, pages = tables.shape
            self._table_room[:count, :sequences, :pages] = tables if self._on_cpu else device_tables
        if step.fed_back:
            torch.index_select(self._store[: self._starts["sources"]], 0, sources, out=inputs)

        def attention(
            table: int, offsets: tuple[Tensor, Words], lengths: tuple[Tensor, Words]
        ) -> AttentionBatch:
            count = len(lengths[1])
            return AttentionBatch(
                query_offsets=offsets[0],
                kv_lengths=lengths[0],
                page_table=self._graph_table(table, count) if step.graphed else device_tables[table, :count],
                host_query_offsets=offsets[1],
                host_kv_lengths=lengths[1],
                host_page_table=tables[table, :count],
                graphed=step.graphed,
            )

        batches = [GroupBatch(slots[group], attention(group, offsets, lengths)) for group in range(groups)]
        for extra, group in enumerate(self._sharing if step.runs else (), groups):
            own, shared = attention(group, offsets, own_lengths), attention(extra, run_offsets, run_lengths)
            batches[group] = GroupBatch(slots[group], own, shared)
        sharing = sum(run.chunks for run in step.runs)
        return Batch(inputs, positions, last_rows, batches, sharing, controls, adjusted)

    def _split(self, step: Packed) -> tuple[Words, Words, Words, Words]:
        """Cut each run's prefix off its sequences, into further tables.

        Gives all the tables, the runs' query offsets and lengths, and the lengths that are left.
        """
        sizes, pages = np.array(step.runs, np.int32).T
        offsets, own_lengths = np.array([0, *accumulate(sizes)], np.int32), step.lengths.copy()
        own_lengths[: offsets[-1]] -= pages.repeat(sizes) * self._page_size
        tables = np.concatenate([step.tables, step.tables[self._sharing]])
        for extra, group in enumerate(self._sharing, len(step.tables)):
            tables[extra, : len(sizes)] = step.tables[group, offsets[:-1]]
            for start, end, shared in zip(offsets, offsets[1:], pages, strict=False):
                tables[group, start:end, :-shared] = step.tables[group, start:end, shared:]
        return tables, offsets, pages * self._page_size, own_lengths
