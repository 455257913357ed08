"""What every rank does. Rank 0 calls these methods, and the others are told to do the same."""

from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor

from mortice.engine.batch import Batch, BatchBuffers
from mortice.engine.cache import CachedAttention
from mortice.engine.graphs import CpuGraphs, CudaGraphs, Graphs
from mortice.engine.packing import Packed, padding_only
from mortice.engine.probe import kernel_limits
from mortice.models.decoder import Decoder
from mortice.models.ranks import Ranks
from mortice.planning.plan import Plan
from mortice.plugin import Model

P = ParamSpec("P")
R = TypeVar("R")
GRAPH_RESERVE = 512 * 2**20


def _on_every_rank(method: Callable[Concatenate["Worker", P], R]) -> Callable[Concatenate["Worker", P], R]:
    """Keyword arguments stay on rank 0."""

    @wraps(method)
    def call(worker: "Worker", /, *arguments: P.args, **own: P.kwargs) -> R:
        worker.ranks.tell((method.__name__, arguments))
        return method(worker, *arguments, **own)

    return call


class Worker:
    def __init__(self, plan: Plan, model: Model, attention: CachedAttention, ranks: Ranks) -> None:
        self.ranks, self.attention, self.device = ranks, attention, plan.device.torch_name
        self.buffers = BatchBuffers(kernel_limits(plan), plan.context.page_size, plan.context.groups)
        self.graphs: Graphs | None = None
        self._plan, self._model = plan, model

    def follow(self) -> NoReturn:
        while True:
            name, arguments = self.ranks.listen()
            getattr(self, name)(*arguments)

    @_on_every_rank
    def allocate(self, pages: int) -> None:
        self.attention.allocate(pages)

    @_on_every_rank
    def wipe(self, pages: list[int]) -> None:
        self.attention.wipe(pages)

    @_on_every_rank
    def capture(self) -> None:
        run, head = self._run, self._model.logits
        if self.device == "cpu":
            self.graphs = CpuGraphs(kernel_limits(self._plan), run, head)
        else:
            groups, most = len(self._plan.context.groups), self._plan.context.max_sequences
            self.graphs = CudaGraphs(most, lambda size: self._prepare(padding_only(size, groups)), run, head)

    @_on_every_rank
    def run_without_attention(self, row_counts: Iterable[int]) -> None:
        spec = self._plan.attention[0].spec

        def queries(layer: int, qkv: Tensor, sinks: Tensor | None = None) -> Tensor:
            return qkv[:, : spec.num_heads * spec.head_dim].contiguous()

        for count in row_counts:
            zeros = self.buffers.sampled.new_zeros(count)
            self._model.logits(self._model.forward(zeros, zeros, queries, None)).cpu()

    @_on_every_rank
    def replay(self, step: Packed) -> tuple[Batch, Tensor]:
        """Compute a step that has a graph, as far as its sequences' logits."""
        assert self.graphs is not None
        batch = self._prepare(step)
        return batch, self.graphs.logits(batch, step.sequences)

    @_on_every_rank
    def forward(
        self, step: Packed, every_row: bool, image_rows: list[int], *, image_values: Tensor | None = None
    ) -> Batch:
        """Compute any other step, and keep the hidden states of its sequences' last tokens, or of all."""
        batch = self._prepare(step)
        if image_rows:
            assert isinstance(self._model, Decoder)
            shape = len(image_rows), self._plan.facts.description.hidden_size
            values = torch.empty(shape, device=self.device) if image_values is None else image_values
            self.ranks.broadcast(values)
            given = torch.tensor(image_rows).to(self.device, non_blocking=True), values
            self._hidden = self._run(batch, every_row, given)
        else:
            self._hidden = self._run(batch, every_row)
        self._last_rows = batch.last_rows if every_row else None
        return batch

    @_on_every_rank
    def logits(self, rows: slice | None = None) -> Tensor:
        """Of these tokens of the step, or else of each sequence's last. Only rank 0 has the whole result."""
        if rows is not None:
            return self._model.logits(self._hidden[rows])
        last = self._last_rows
        return self._model.logits(self._hidden if last is None else self._hidden.index_select(0, last))

    def _prepare(self, step: Packed) -> Batch:
        self.attention.note_slots(step.slots)
        batch = self.buffers.upload(step)
        self.ranks.broadcast(batch.tokens)  # some are still only on rank 0's device
        self.attention.plan(batch)
        return batch

    def _run(self, batch: Batch, every_row: bool = False, *given: Any) -> Tensor:
        rows = None if every_row else batch.last_rows
        attention = partial(self.attention.attend, batch)
        return self._model.forward(batch.tokens, batch.positions, attention, rows, *given)

    @_on_every_rank
    def start_measuring(self) -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    @_on_every_rank
    def measured_workspace(self) -> int:
        """What the neediest GPU has taken beside the weights and the cache, which this frees."""
        transient = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        self.attention.allocate(0)
        torch.cuda.empty_cache()
        held = self._plan.device.memory - torch.cuda.mem_get_info()[0]
        own = max(0, held - self._plan.memory.weights) + transient + GRAPH_RESERVE * self._plan.graphs
        return self.ranks.largest(own)
