"""The calls to FlashInfer's three kinds of compiled module, whose arguments are all positional.

FlashInfer's Python wrappers are passed over: each holds 16 MiB, a CUDA graph needs one for each
batch size, and in 0.6.18 their `plan` loops over requests and overwrites a pinned buffer in flight.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from mortice.plugin import AttentionSpec, KernelLimits
from mortice_attention_flashinfer import modules
from mortice_attention_flashinfer.choice import Kind, Variant
from mortice_attention_flashinfer.tables import Ints, Stager, Tables, window_left

NHD = 0
"""FlashInfer's name for [pages, page size, KV heads, head dim]."""
NO_ROPE = (1.0, 1.0)


class Launcher(ABC):
    """Plans and runs some of a step's sequences with one module."""

    def __init__(
        self, variant: Variant, module: Any, spec: AttentionSpec, limits: KernelLimits, scratch: Tensor
    ) -> None:
        self.module, self.spec, self.scratch = module, spec, scratch
        self.stager = Stager(spec, limits)
        self.mask_mode = modules.mask_mode(variant)
        self.window_left = window_left(spec)
        self.soft_cap = float(spec.soft_cap or 0)
        self.dependent_launch = limits.device.compute_capability >= 90
        self.multiprocessors = torch.cuda.get_device_properties(limits.device.index).multi_processor_count

    def plan(self, query_offsets: Ints, kv_lengths: Ints, page_table: Ints, graphed: bool) -> None:
        queries = int(query_offsets[-1] - query_offsets[0])
        with self.stager.stage(query_offsets, kv_lengths, page_table) as (host, self.tables):
            self.workspaces = (self.scratch, self.tables.schedule)
            self.plan_info = self._schedule(host, queries, len(kv_lengths), graphed)

    @abstractmethod
    def _schedule(self, host: Tables, queries: int, sequences: int, graphed: bool) -> Any:
        """Have the planner fill the schedule and start its copy. Returns where its parts lie."""

    @abstractmethod
    def run(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None, scale: float) -> None:
        """`lse` is filled in base 2."""

    def _pages(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.tables.page_offsets, self.tables.pages, self.tables.last_page_lengths


class _TensorCores(Launcher):
    """What fa2 and fa3 have in common."""

    def _problem(self, host: Tables, queries: int, sequences: int, graphed: bool) -> tuple[object, ...]:
        spec = self.spec
        tables = (host.query_offsets, host.page_offsets, host.kv_lengths)
        sizes = (queries, sequences, spec.num_heads, spec.num_kv_heads, spec.page_size)
        return *tables, *sizes, graphed, spec.head_dim, spec.head_dim, spec.causal, self.window_left

    def run(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None, scale: float) -> None:
        tensors = (q, k, v, self.tables.query_offsets, *self._pages(), out, lse)
        modes = (self.mask_mode, NHD, self.window_left, self.dependent_launch)
        self.module.paged_run(*self.workspaces, self.plan_info, *tensors, *modes, *self._scoring(scale))

    @abstractmethod
    def _scoring(self, scale: float) -> tuple[object, ...]:
        """The last arguments: optional tensors, none of which is used, then scalars."""


class Fa2(_TensorCores):
    """For any card. It packs a KV head's query heads into one tile, so it also suits decode."""

    def _schedule(self, host: Tables, queries: int, sequences: int, graphed: bool) -> Any:
        def problem(split: bool) -> tuple[object, ...]:
            # Unsplit, a decode's schedule depends on its batch size alone and is fit for a graph as it is.
            # Asking for the graph form would pad it with blocks that 0.6.18 then fails to mask.
            common = self._problem(host, queries, sequences, graphed and split)
            fixed_split_size, colocated_blocks, uniform_q_len = -1, 0, int(graphed and split)
            newer = (False,) if modules.takes_fixed_uniform_q_len() else ()
            return *common, fixed_split_size, not split, colocated_blocks, uniform_q_len, *newer

        # Splitting keys among blocks helps only while the card has idle ones. The planner reserves
        # far more scratch than it uses, which for a large GQA group may be more than there is.
        split = sequences * self.spec.num_kv_heads < 2 * self.multiprocessors and self.module.workspace_size(
            self.scratch, *problem(split=True)
        )[0] <= len(self.scratch)
        return self.module.plan(*self.workspaces, host.schedule, *problem(split))

    def _scoring(self, scale: float) -> tuple[object, ...]:
        items = 0
        return *[None] * 8, self.soft_cap, scale, *NO_ROPE, items


class Fa3(_TensorCores):
    """For sm90. It gives each query head a tile of its own and never splits keys, so it only prefills."""

    def _schedule(self, host: Tables, queries: int, sequences: int, graphed: bool) -> Any:
        problem = self._problem(host, queries, sequences, graphed)
        return self.module.plan(*self.workspaces, host.schedule, *problem)

    def _scoring(self, scale: float) -> tuple[object, ...]:
        value_scale, items = 1.0, 0
        return *[None] * 4, self.soft_cap, scale, value_scale, items


class Plain(Launcher):
    """Decode without tensor cores."""

    def _schedule(self, host: Tables, queries: int, sequences: int, graphed: bool) -> Any:
        spec, unread = self.spec, host.kv_lengths
        sizes = (sequences, spec.num_heads, spec.num_kv_heads, spec.page_size)
        modes = (graphed, self.window_left, self.soft_cap, spec.head_dim, spec.head_dim)
        return self.module.plan(
            *self.workspaces, host.schedule, host.page_offsets, *sizes, *modes, unread, unread
        )

    def run(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None, scale: float) -> None:
        tensors, slopes = (q, k, v, *self._pages(), out, lse), None
        modes = (NHD, self.window_left, self.dependent_launch)
        self.module.run(
            *self.workspaces, self.plan_info, *tensors, *modes, slopes, self.soft_cap, scale, *NO_ROPE
        )


LAUNCHERS: dict[Kind, type[Launcher]] = {"fa2": Fa2, "fa3": Fa3, "plain": Plain}
