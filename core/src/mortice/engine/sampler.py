"""From logits to tokens: penalties and biases, the draw, and log-probabilities."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mortice.engine.batch import Batch
from mortice.engine.sequence import Sequence
from mortice.ops.reference import TorchOps
from mortice.plugin.memory import lazy_zeros
from mortice.request import Logprobs


def upload(values: list[int] | list[float], device: str) -> Tensor:
    return torch.tensor(values).to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """A host copy, which is whole once the step has finished."""
    return tensor.to("cpu", non_blocking=True)


@dataclass(frozen=True)
class Scores:
    """Log-probabilities on their way to the host."""

    tokens: Tensor
    chosen: Tensor
    top_tokens: Tensor
    top: Tensor

    @classmethod
    def of(cls, logprobs: Tensor, tokens: Tensor, alternatives: int) -> "Scores":
        top, top_tokens = logprobs.topk(min(alternatives, logprobs.shape[1]))
        chosen = logprobs.gather(1, tokens.long()[:, None])[:, 0]
        return cls(*map(download, (tokens, chosen, top_tokens, top)))

    def read(self) -> list[Logprobs]:
        rows = zip(
            self.tokens.tolist(),
            self.chosen.tolist(),
            self.top_tokens.tolist(),
            self.top.tolist(),
            strict=True,
        )
        return [Logprobs(token, chosen, list(zip(ids, top, strict=True))) for token, chosen, ids, top in rows]


class Sampler:
    def __init__(self, ops: TorchOps, rows: int, vocab_size: int) -> None:
        self._ops = ops
        self._seen = lazy_zeros((rows, vocab_size), torch.float32, ops.device)
        self._bias = lazy_zeros((rows, vocab_size), torch.float32, ops.device)
        self._penalties = torch.zeros(rows, 3, device=ops.device)

    def admit(self, sequence: Sequence) -> None:
        if not sequence.adjusted:
            return
        device = self._ops.device
        request, tokens = sequence.request, upload(sequence.tokens, device)
        seen, output = self._seen[sequence.row].zero_(), tokens[len(request.prompt) :]
        seen.index_fill_(0, tokens[: len(request.prompt)], 1).index_add_(
            0, output, seen.new_full(output.shape, 2)
        )
        bias = self._bias[sequence.row].zero_()
        if request.logit_bias:
            bias[upload([*request.logit_bias], device)] = upload([*request.logit_bias.values()], device)
        penalties = [request.repetition_penalty, request.frequency_penalty, request.presence_penalty]
        self._penalties[sequence.row] = upload(penalties, device)

    def forbid(self, logits: Tensor, places: list[int], masks: NDArray[np.int32]) -> None:
        device = self._ops.device
        allowed = torch.from_numpy(masks).to(device, non_blocking=True)
        self._ops.forbid(logits, upload(places, device).int(), allowed)

    def sample(self, logits: Tensor, batch: Batch, all_greedy: bool, count: bool) -> Tensor:
        """Overwrites `logits`. Without `count`, the caller passes the tokens that it keeps to `keep`."""
        assert batch.controls is not None
        if batch.adjusted is not None:
            self._ops.penalise(logits, batch.adjusted, self._seen, self._bias, self._penalties)
        tokens = self._ops.sample(logits, batch.controls, all_greedy)
        if batch.adjusted is not None and count:
            places, rows = batch.adjusted.long().T
            self._seen[rows, tokens[places].clamp(min=0)] += 2
        return tokens

    def keep(self, sequence: Sequence, token: int) -> None:
        if sequence.adjusted and sequence.row >= 0:
            self._seen[sequence.row, token] += 2
