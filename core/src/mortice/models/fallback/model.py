"""transformers' model as the engine's `Model`."""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from torch import Tensor

from mortice.models.fallback.interface import attending
from mortice.plugin import PagedAttention


def pack(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """From three of [batch, heads, tokens, head dim] to one row for each token."""
    return torch.cat([x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)], dim=1).flatten(1)


class TransformersModel:
    def __init__(self, model: Any, body: Any, wrap: Callable[..., Any], dtype: torch.dtype) -> None:
        """`body` is the model's part that ends before the head, and `wrap` is the type of its output."""
        self._model, self._body, self._wrap, self._dtype = model, body, wrap, dtype

    def forward(
        self, tokens: Tensor, positions: Tensor, attention: PagedAttention, rows: Tensor | None
    ) -> Tensor:
        layers = count()

        def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **arguments: Any) -> Tensor:
            sinks = arguments.get("s_aux")
            out = attention(
                next(layers), pack(q, k, v).to(self._dtype), None if sinks is None else sinks.float()
            )
            return out.view(len(q), 1, q.shape[1], -1).to(q.dtype)

        with attending(attend):
            output = self._body(**_inputs(tokens, positions))
        hidden: Tensor = output.last_hidden_state[:, 0]
        return hidden if rows is None else hidden.index_select(0, rows)

    def logits(self, hidden: Tensor) -> Tensor:
        # Models scale and cap their logits in their own `forward`, so that runs, without its body.
        zeros = hidden.new_zeros(len(hidden), dtype=torch.int64)
        self._body.forward = lambda *_, **__: self._wrap(last_hidden_state=hidden[:, None])
        try:
            logits: Tensor = self._model(**_inputs(zeros, zeros)).logits
        finally:
            del self._body.forward
        return logits[:, 0].float().contiguous()


def _inputs(tokens: Tensor, positions: Tensor) -> dict[str, Any]:
    ids = tokens.long()[:, None]
    return {"input_ids": ids, "position_ids": positions.long()[:, None], "use_cache": False}
