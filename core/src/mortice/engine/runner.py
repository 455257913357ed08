"""Launches a step on the device without waiting for it, and reads its results later."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mortice.engine.batch import Batch, BatchBuilder
from mortice.engine.cache import CachedAttention
from mortice.engine.graphs import CpuGraphs, CudaGraphs, Graphs
from mortice.engine.sampler import Sampler, Scores, download, upload
from mortice.engine.sequence import Chunk
from mortice.planning.memory import LOGIT_ROWS
from mortice.plugin import Device, Model


@dataclass
class Launched:
    step: list[Chunk]
    tokens: Tensor
    done: torch.cuda.Event | None = None
    scored_chunks: list[int] = field(default_factory=list)
    scores: Scores | None = None
    prompt_scores: list[tuple[int, Scores]] = field(default_factory=list)
    """With the place in the step of the chunk that they belong to."""

    def wait(self) -> list[int]:
        if self.done is not None:
            self.done.synchronize()
        tokens: list[int] = self.tokens.tolist()
        return tokens


class Runner:
    def __init__(
        self, model: Model, attention: CachedAttention, builder: BatchBuilder, sampler: Sampler
    ) -> None:
        self.attention = attention
        self.graphs: Graphs | None = None
        self._model, self._builder, self._sampler = model, builder, sampler

    def capture(self, device: Device, max_sequences: int) -> None:
        if device.type == "cpu":
            self.graphs = CpuGraphs(self._forward)
        else:
            self.graphs = CudaGraphs(max_sequences, lambda size: self._prepare([], size), self._forward)

    def run_without_attention(self, row_counts: Iterable[int], width: int) -> None:
        for count in row_counts:
            zeros = self._builder.token_store.new_zeros(count)
            hidden = self._model.forward(zeros, zeros, lambda layer, qkv: qkv[:, :width].contiguous(), None)
            self._model.logits(hidden).cpu()

    def _prepare(self, step: list[Chunk], graph_size: int | None) -> Batch:
        batch = self._builder.build(step, graph_size)
        self.attention.plan(batch)
        return batch

    def _forward(self, batch: Batch, every_row: bool = False) -> Tensor:
        rows = None if every_row else batch.last_rows
        return self._model.forward(batch.tokens, batch.positions, self.attention, rows)

    def launch(self, step: list[Chunk]) -> Launched:
        scoring, wanted, decoding = [], {}, True
        for index, chunk in enumerate(step):
            request = chunk.sequence.request
            decoding &= chunk.size == 1
            if chunk.admitted:
                self._sampler.admit(chunk)
            if request.prompt_logprobs is not None and chunk.sequence.unscored:
                scoring.append(index)
            if request.logprobs is not None and chunk.samples:
                wanted[index] = request.logprobs

        size = self.graphs.size_for(len(step)) if self.graphs and decoding else None
        batch = self._prepare(step, size)
        hidden = (
            self.graphs.forward(batch)[: len(step)]
            if self.graphs and size
            else self._forward(batch, bool(scoring))
        )
        prompt_scores = [
            (i, scores) for i in scoring for scores in self._score_prompt(step, i, batch, hidden)
        ]
        if scoring and batch.last_rows is not None:
            hidden = hidden.index_select(0, batch.last_rows)

        logits, device = self._model.logits(hidden), str(hidden.device)
        places = upload([*wanted], device) if wanted else None
        logprobs = None if places is None else logits[places].log_softmax(dim=1)
        tokens = self._sampler.sample(logits, batch)
        usable = torch.clamp(tokens, min=0, out=self._builder.token_store[: len(step)])
        launched = Launched(step, download(tokens), prompt_scores=prompt_scores, scored_chunks=[*wanted])
        if logprobs is not None:
            launched.scores = Scores.of(logprobs, usable[places], max(wanted.values()))
        if hidden.is_cuda:
            launched.done = torch.cuda.Event()
            launched.done.record()
        return launched

    def _score_prompt(self, step: list[Chunk], index: int, batch: Batch, hidden: Tensor) -> list[Scores]:
        """Each position predicts the prompt's next token. Logits are made a few rows at a time."""
        sequence, start, size, _, _ = step[index]
        request, offset = sequence.request, int(batch.attention.host_query_offsets[index]) - start
        end, scores = min(start + size, len(request.prompt) - 1), []
        for first in range(max(start, sequence.scored), end, LOGIT_ROWS):
            last = min(first + LOGIT_ROWS, end)
            logprobs = self._model.logits(hidden[offset + first : offset + last]).log_softmax(dim=1)
            targets = upload(request.prompt[first + 1 : last + 1], str(hidden.device))
            scores.append(Scores.of(logprobs, targets, request.prompt_logprobs or 0))
        sequence.scored = max(sequence.scored, end)
        return scores
