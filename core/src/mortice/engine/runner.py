"""Rank 0's part of a step: launches it on the device without waiting for it, and reads its results later."""

from bisect import bisect_left
from dataclasses import dataclass, field

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor

from mortice.engine.batch import Batch
from mortice.engine.packing import Packer
from mortice.engine.sampler import Sampler, Scores, download, upload
from mortice.engine.sequence import Chunk
from mortice.engine.sharing import Run
from mortice.engine.worker import Worker
from mortice.planning.memory import LOGIT_ROWS
from mortice.plugin import ImageEncoder


@dataclass
class Computed:
    """A step as far as its logits."""

    step: list[Chunk]
    batch: Batch
    logits: Tensor
    all_greedy: bool
    prompt_scores: list[tuple[int, Scores]]
    """With the place in the step of the chunk that they belong to."""
    wanted: dict[int, int]
    """The places that report log-probabilities, and their numbers of alternatives."""
    constrained: list[int]
    guessed: bool


@dataclass
class Launched:
    step: list[Chunk]
    tokens: Tensor
    guessed: bool
    done: torch.cuda.Event | None = None
    scored_chunks: list[int] = field(default_factory=list)
    scores: Scores | None = None
    prompt_scores: list[tuple[int, Scores]] = field(default_factory=list)

    def wait(self) -> list[int]:
        if self.done is not None:
            self.done.synchronize()
        tokens: list[int] = self.tokens.tolist()
        return tokens


class Runner:
    def __init__(
        self, worker: Worker, packer: Packer, sampler: Sampler, encoder: ImageEncoder | None
    ) -> None:
        self.worker, self._packer, self.sampler, self._encoder = worker, packer, sampler, encoder
        self._sampled = torch.empty(0)

    def forward(self, step: list[Chunk], runs: list[Run]) -> Computed:
        scoring, wanted, constrained, decoding, guessed = [], {}, [], True, False
        for index, chunk in enumerate(step):
            sequence, request = chunk.sequence, chunk.sequence.request
            decoding &= chunk.size == 1
            guessed |= chunk.guess is not None
            if chunk.admitted:
                self.sampler.admit(sequence)
            if request.prompt_logprobs is not None and sequence.unscored:
                scoring.append(index)
            if request.logprobs is not None and chunk.samples:
                wanted[index] = request.logprobs
            if sequence.grammar is not None and chunk.samples:
                constrained.append(index)

        worker = self.worker
        image_rows, image_values = self._images(step) if self._encoder else ([], None)
        size = None
        if worker.graphs and not image_rows and not scoring:
            size = worker.graphs.size_for(len(step), decoding and not runs)
        packed, scores = self._packer.pack(step, runs, size), []
        if packed.fed_back:
            torch.clamp(self._sampled, min=0, out=worker.buffers.sampled[: len(self._sampled)])
        if packed.graphed:
            batch, logits = worker.replay(packed)
        else:
            batch = worker.forward(packed, bool(scoring), image_rows, image_values=image_values)
            for i in scoring:
                scores += [(i, one) for one in self._score_prompt(step[i], int(packed.offsets[i]))]
            logits = worker.logits()
        return Computed(step, batch, logits, packed.all_greedy, scores, wanted, constrained, guessed)

    def sample(self, computed: Computed) -> Launched:
        step, logits, wanted = computed.step, computed.logits, computed.wanted
        places = upload([*wanted], self.worker.device) if wanted else None
        logprobs = None if places is None else logits[places].log_softmax(dim=1)
        if computed.constrained:
            self._constrain(step, computed.constrained, logits)
        tokens = self.sampler.sample(logits, computed.batch, computed.all_greedy, not computed.guessed)
        self._sampled = tokens
        launched = Launched(
            step, download(tokens), computed.guessed, None, [*wanted], None, computed.prompt_scores
        )
        if logprobs is not None:
            launched.scores = Scores.of(logprobs, tokens[places].clamp_(min=0), max(wanted.values()))
        if logits.is_cuda:
            launched.done = torch.cuda.Event()
            launched.done.record()
        return launched

    def _constrain(self, step: list[Chunk], places: list[int], logits: Tensor) -> None:
        masks = np.zeros((len(places), -(-logits.shape[1] // 32)), np.int32)
        for mask, place in zip(masks, places, strict=True):
            if (sequence := step[place].sequence).grammar is not None and not sequence.ended:
                sequence.grammar.write_mask(sequence.tokens, mask)
        self.sampler.forbid(logits, places, masks)

    def _images(self, step: list[Chunk]) -> tuple[list[int], Tensor | None]:
        """The step's placeholder tokens and their embeddings. An image is encoded when it is first needed."""
        assert self._encoder is not None
        rows, values, offset = [], [], 0
        for sequence, start, size, *_ in step:
            for number, image in enumerate(sequence.request.images):
                first, end = bisect_left(image.positions, start), bisect_left(image.positions, start + size)
                if first == end:
                    continue
                if (encoded := sequence.encoded_images.pop(number, None)) is None:
                    encoded = self._encoder(load(image.inputs))
                if end < len(image.positions):
                    sequence.encoded_images[number] = encoded
                rows += [offset + position - start for position in image.positions[first:end]]
                values.append(encoded[first:end])
            offset += size
        return rows, torch.cat(values).float() if rows else None

    def _score_prompt(self, chunk: Chunk, first_row: int) -> list[Scores]:
        """Each position predicts the prompt's next token. Logits are made a few rows at a time."""
        sequence, request, offset = chunk.sequence, chunk.sequence.request, first_row - chunk.start
        end, scores = min(chunk.start + chunk.size, len(request.prompt) - 1), []
        for first in range(max(chunk.start, sequence.scored), end, LOGIT_ROWS):
            last = min(first + LOGIT_ROWS, end)
            logprobs = self.worker.logits(slice(offset + first, offset + last)).log_softmax(dim=1)
            targets = upload(request.prompt[first + 1 : last + 1], self.worker.device)
            scores.append(Scores.of(logprobs, targets, request.prompt_logprobs or 0))
        sequence.scored = max(sequence.scored, end)
        return scores
