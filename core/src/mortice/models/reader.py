"""Reads one rank's part of a described model, merging the matrices that take the same input."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mortice.models.matrices import check_no_bias, is_stored, merge, read_matrix
from mortice.models.positions import head_order
from mortice.models.shard import Shard
from mortice.models.weights import RandomWeights, StoredWeights
from mortice.ops.layers import Linear, Norm
from mortice.ops.quantized import Quantized
from mortice.ops.reference import TorchOps
from mortice.planning.facts import ModelFacts
from mortice.planning.quantization import Quantization
from mortice.plugin import Activation


@dataclass(frozen=True, slots=True)
class Block:
    attention_norm: Norm
    qkv: Linear
    attention_out: Linear
    attention_out_norm: Norm | None
    mlp_norm: Norm
    mlp_in: Linear
    mlp_out: Linear
    mlp_out_norm: Norm | None


class _Rows(NamedTuple):
    """Some rows of a stored matrix that has `outputs` in all."""

    name: str
    outputs: int
    rows: slice


def _scaled(part: slice, factor: int, offset: int = 0) -> slice:
    return slice(offset + part.start * factor, offset + part.stop * factor)


class LayerReader:
    def __init__(
        self,
        facts: ModelFacts,
        quantization: Quantization | None,
        weights: StoredWeights | RandomWeights,
        ops: TorchOps,
        shard: Shard,
    ) -> None:
        self.model, self.shard = facts.description, shard
        self._weights, self._ops = weights, ops
        self._quantization, self._stored_quantization = quantization, facts.quantization

    def norm(self, name: str, size: int | None = None) -> Norm:
        model = self.model

        def read(part: str) -> Tensor:
            stored = self._weights.read(f"{name}.{part}", size or model.hidden_size)
            return stored.to(self._ops.device, torch.float32, copy=True)

        bias = read("bias") if model.norm == "layer" else None
        return Norm(read("weight") + model.norm_offset, model.norm_eps, bias)

    def head_norms(self, layer: int) -> tuple[Norm, Norm] | None:
        model, names = self.model, self.model.names
        if not names.query_norm:
            return None
        order = head_order(model.rope, model.head_dim) if model.rope else torch.arange(model.head_dim)
        query, key = (
            self.norm(f"{names.layer.format(layer)}.{name}", model.head_dim)
            for name in (names.query_norm, names.key_norm)
        )
        return Norm(query.weight[order], query.eps), Norm(key.weight[order], key.eps)

    def position_table(self) -> Linear | None:
        model = self.model
        if not (model.names.position_embedding and model.max_positions):
            return None
        name = f"{model.names.position_embedding}.weight"
        return self._ops.pack(self._weights.read(name, model.max_positions, model.hidden_size))

    def tables(self) -> tuple[Linear, Linear]:
        """The embedding and the output head, which are one object if tied."""
        model, names, weights = self.model, self.model.names, self._weights
        shape, rows = (model.vocab_size, model.hidden_size), self.shard.vocabulary

        def pack(table: Tensor | Quantized) -> Linear:
            if short := rows.stop - rows.start - table.shape[0]:
                table = F.pad(table if isinstance(table, Tensor) else table.dense(), (0, 0, 0, short))
            return self._ops.pack(table)

        def embedding() -> Tensor:
            return weights.read(f"{names.embedding}.weight", *shape)[rows]

        packed = pack(embedding())
        if model.tied_head and not is_stored(weights, names.head):
            return packed, packed
        block = slice(min(rows.start, shape[0]), min(rows.stop, shape[0])), slice(0, shape[1])
        stored = None if weights.folder is None else self._stored_quantization
        head = read_matrix(weights, stored, names.head, shape, block)
        # As in transformers, a stored head that differs wins over the config's word that it is tied.
        same = model.tied_head and isinstance(head, Tensor) and torch.equal(head, embedding())
        return packed, packed if same else pack(head)

    def block(self, prefix: str) -> Block:
        model, names, shard = self.model, self.model.names, self.shard
        hidden, mlp_size = model.hidden_size, model.mlp_size
        whole = slice(0, hidden)

        def linear(
            kind: str,
            parts: list[_Rows],
            inputs: int = hidden,
            columns: slice = whole,
            order: Tensor | None = None,
            activation: Activation | None = None,
        ) -> Linear:
            weights, quantization = self._weights, self._quantization
            matrices, biases = [], []
            for part, outputs, rows in parts:
                name, shape = f"{prefix}.{part}", (outputs, inputs)
                matrices.append(
                    read_matrix(weights, quantization, name, shape, (rows, columns), names.transposed)
                )
                if kind in model.biases:
                    biases.append(weights.read(f"{name}.bias", outputs)[rows])
                else:
                    check_no_bias(weights, quantization, name)
            weight, bias = merge(matrices), torch.cat(biases) if biases else None
            if order is not None:
                weight, bias = weight[order], None if bias is None else bias[order]
            # The ranks' results are summed, so only one adds the bias.
            return self._ops.pack(
                weight, None if columns.start else bias, activation, bool(activation and names.gate)
            )

        def optional_norm(name: str | None) -> Norm | None:
            return self.norm(f"{prefix}.{name}") if name else None

        mlp_in = [_Rows(name, mlp_size, shard.mlp) for name in (names.gate, names.up) if name]
        if names.gate == names.up:
            mlp_in = [_Rows(names.up, 2 * mlp_size, _scaled(shard.mlp, 1, start)) for start in (0, mlp_size)]
        attended = model.num_heads * model.head_dim, _scaled(shard.heads, model.head_dim)
        return Block(
            self.norm(f"{prefix}.{names.attention_norm}"),
            linear("qkv", self._qkv_rows(), order=self._qkv_order()),
            linear("attention_out", [_Rows(names.attention_out, hidden, whole)], *attended),
            optional_norm(names.attention_out_norm),
            self.norm(f"{prefix}.{names.mlp_norm}"),
            linear("mlp", mlp_in, activation=model.activation),
            linear("mlp", [_Rows(names.down, hidden, whole)], mlp_size, shard.mlp),
            optional_norm(names.mlp_out_norm),
        )

    def _qkv_rows(self) -> list[_Rows]:
        model, names, shard, dim = self.model, self.model.names, self.shard, self.model.head_dim
        sizes = [heads * dim for heads in (model.num_heads, model.num_kv_heads, model.num_kv_heads)]
        parts = shard.heads, shard.kv_heads, shard.kv_heads
        if len(names.qkv) == 3:
            return [_Rows(names.qkv[i], sizes[i], _scaled(part, dim)) for i, part in enumerate(parts)]
        if names.qkv_by_head:
            return [_Rows(names.qkv[0], sum(sizes), _scaled(shard.heads, 3 * dim))]
        return [
            _Rows(names.qkv[0], sum(sizes), _scaled(part, dim, sum(sizes[:i])))
            for i, part in enumerate(parts)
        ]

    def _qkv_order(self) -> Tensor | None:
        """The rows as the ops want them, if they are not read so."""
        model, names, dim = self.model, self.model.names, self.model.head_dim
        heads, kv_heads = (part.stop - part.start for part in (self.shard.heads, self.shard.kv_heads))
        order = as_read = torch.arange((heads + 2 * kv_heads) * dim).view(-1, dim)
        if len(names.qkv) == 1 and names.qkv_by_head:
            order = order.view(heads, 3, dim).transpose(0, 1).flatten(0, 1)
        if model.rope:
            order = torch.cat([order[:-kv_heads, head_order(model.rope, dim)], order[-kv_heads:]])
        return None if torch.equal(order, as_read) else order.flatten()
