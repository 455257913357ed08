"""The one decoder: pre-norm attention and MLP blocks, shaped by a family's description.

Each rank has some of the heads, of the MLP's width and of the vocabulary. All have the whole residual stream.
"""

import torch
from torch import Tensor

from mortice.models.ranks import Ranks
from mortice.models.reader import LayerReader
from mortice.ops.layers import Linear, Norm
from mortice.ops.reference import TorchOps
from mortice.plugin import PagedAttention


class Decoder:
    def __init__(self, reader: LayerReader, ops: TorchOps, ranks: Ranks) -> None:
        model = self._model = reader.model
        self._ops, self._ranks, self._first_token, names = (
            ops,
            ranks,
            reader.shard.vocabulary.start,
            model.names,
        )
        self._embedding, self._head = reader.tables()  # the largest first, while there is room to spare
        self._position_table = reader.position_table()
        self._embedding_norm = reader.norm(names.embedding_norm) if names.embedding_norm else None
        self._blocks = [reader.block(names.layer.format(i)) for i in range(model.num_layers)]
        self._final_norm = reader.norm(names.final_norm)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attention: PagedAttention,
        rows: Tensor | None,
        given: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """`given` has places among the tokens, and the embeddings to use there."""
        ops = self._ops
        residual = self._embed(tokens)  # float32 [tokens, hidden]
        if given is not None:
            residual.index_copy_(0, *given)
        if self._position_table is not None:
            ops.in_python(Tensor.add_, residual, ops.embed(positions, self._position_table))
        if self._embedding_norm is not None:
            residual = ops.norm(residual, self._embedding_norm)
        for index, block in enumerate(self._blocks):
            attended = attention(index, ops.linear(residual, block.qkv, block.attention_norm))
            if rows is not None and index == len(self._blocks) - 1:
                # The last keys and values are stored, so the other rows have nothing more to give.
                residual, attended = self._select(residual, rows), self._select(attended, rows)
            self._add(attended, block.attention_out, block.attention_out_norm, residual)
            activated = ops.linear(residual, block.mlp_in, block.mlp_norm)
            self._add(activated, block.mlp_out, block.mlp_out_norm, residual)
        return residual

    def _select(self, x: Tensor, rows: Tensor) -> Tensor:
        selected = x.new_empty(len(rows), x.shape[1])
        self._ops.in_python(lambda x, rows, out: torch.index_select(x, 0, rows, out=out), x, rows, selected)
        return selected

    def _embed(self, tokens: Tensor) -> Tensor:
        if self._ranks.count == 1:
            return self._ops.embed(tokens, self._embedding, self._model.embedding_scale)
        embedded = tokens.new_empty(len(tokens), self._model.hidden_size, dtype=torch.float32)
        self._ops.in_python(self._embed_across_ranks, tokens, embedded)
        return embedded

    def _embed_across_ranks(self, tokens: Tensor, out: Tensor) -> None:
        rows = tokens - self._first_token
        held = rows.clamp(0, self._embedding.outputs - 1)
        own = self._ops.embed(held, self._embedding, self._model.embedding_scale)
        self._ranks.sum(torch.mul(own, (rows == held)[:, None], out=out))

    def _add(self, x: Tensor, layer: Linear, norm: Norm | None, residual: Tensor) -> None:
        ops = self._ops
        if norm is None and self._ranks.count == 1:
            ops.linear_add(x, layer, residual)
        elif norm is None:
            ops.in_python(self._sum_into, ops.linear(x, layer), residual)
        else:
            y = ops.linear(x, layer)
            if self._ranks.count > 1:
                ops.in_python(self._ranks.sum, y)
            ops.norm_add(y, norm, residual)

    def _sum_into(self, part: Tensor, residual: Tensor) -> None:
        self._ranks.sum(part)
        residual += part

    def logits(self, hidden: Tensor) -> Tensor:
        ops, cap = self._ops, self._model.logit_soft_cap
        logits = ops.logits(hidden, self._head, self._final_norm)
        if cap is not None:
            ops.in_python(lambda logits: logits.div_(cap).tanh_().mul_(cap), logits)
        if self._ranks.count == 1:
            return logits
        whole = logits if self._ranks.index else logits.new_empty(len(logits), self._model.vocab_size)
        ops.in_python(lambda own, out: out.copy_(self._ranks.join(own)[:, : out.shape[1]]), logits, whole)
        return whole
