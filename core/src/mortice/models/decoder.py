"""The one decoder: pre-norm attention and MLP blocks, shaped by a family's description."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mortice.ops.layers import Linear, Norm
from mortice.ops.reference import TorchOps
from mortice.plugin import Activation, ModelDescription, PagedAttention, Weights


@dataclass(frozen=True, slots=True)
class _Block:
    attention_norm: Norm
    qkv: Linear
    attention_out: Linear
    attention_out_norm: Norm | None
    mlp_norm: Norm
    mlp_in: Linear
    mlp_out: Linear
    mlp_out_norm: Norm | None


class Decoder:
    def __init__(self, model: ModelDescription, weights: Weights, ops: TorchOps) -> None:
        self._model, self._ops = model, ops
        names, reader = model.names, LayerReader(model, weights, ops)
        self._embedding_norm = reader.norm(names.embedding_norm) if names.embedding_norm else None
        self._blocks = [reader.block(names.layer.format(i)) for i in range(model.num_layers)]
        self._final_norm = reader.norm(names.final_norm)
        self._embedding, self._head = reader.tables()

    def forward(
        self, tokens: Tensor, positions: Tensor, attention: PagedAttention, rows: Tensor | None
    ) -> Tensor:
        ops = self._ops
        residual = ops.embed(tokens, self._embedding, self._model.embedding_scale)  # float32 [tokens, hidden]
        if self._embedding_norm is not None:
            residual = ops.norm(residual, self._embedding_norm)
        for index, block in enumerate(self._blocks):
            attended = attention(index, ops.linear(residual, block.qkv, block.attention_norm))
            if rows is not None and index == len(self._blocks) - 1:
                # The last keys and values are stored, so the other rows have nothing more to give.
                residual, attended = residual.index_select(0, rows), attended.index_select(0, rows)
            self._add(attended, block.attention_out, block.attention_out_norm, residual)
            activated = ops.linear(residual, block.mlp_in, block.mlp_norm)
            self._add(activated, block.mlp_out, block.mlp_out_norm, residual)
        return residual

    def _add(self, x: Tensor, layer: Linear, norm: Norm | None, residual: Tensor) -> None:
        if norm is None:
            self._ops.linear_add(x, layer, residual)
        else:
            self._ops.norm_add(self._ops.linear(x, layer), norm, residual)

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self._ops.logits(hidden, self._head, self._final_norm), self._model.logit_soft_cap
        return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)


class LayerReader:
    """Reads a description's parts, merging the matrices that take the same input."""

    def __init__(self, model: ModelDescription, weights: Weights, ops: TorchOps) -> None:
        self._model, self._weights, self._ops = model, weights, ops

    def norm(self, name: str, size: int | None = None) -> Norm:
        model = self._model

        def read(part: str) -> Tensor:
            stored = self._weights.read(f"{name}.{part}", size or model.hidden_size)
            return stored.to(self._ops.device, torch.float32, copy=True)

        return Norm(
            read("weight") + model.norm_offset,
            model.norm_eps,
            read("bias") if model.norm == "layer" else None,
        )

    def head_norms(self, layer: int) -> tuple[Norm, Norm] | None:
        names, size = self._model.names, self._model.head_dim
        if not names.query_norm:
            return None
        prefix = names.layer.format(layer)
        return self.norm(f"{prefix}.{names.query_norm}", size), self.norm(f"{prefix}.{names.key_norm}", size)

    def tables(self) -> tuple[Linear, Linear]:
        """The embedding and the output head, which are one object if tied."""
        model, shape = self._model, (self._model.vocab_size, self._model.hidden_size)
        embedding = self._weights.read(f"{model.names.embedding}.weight", *shape)
        packed, head_name = self._ops.pack(embedding), f"{model.names.head}.weight"
        if model.tied_head and head_name not in self._weights:
            return packed, packed
        # As in transformers, a stored head that differs wins over the config's word that it is tied.
        head = self._weights.read(head_name, *shape)
        return packed, packed if model.tied_head and torch.equal(head, embedding) else self._ops.pack(head)

    def block(self, prefix: str) -> _Block:
        model, names, hidden = self._model, self._model.names, self._model.hidden_size
        q_size, kv_size = model.num_heads * model.head_dim, model.num_kv_heads * model.head_dim

        def linear(
            parts: dict[str, int], inputs: int, kind: str, activation: Activation | None = None
        ) -> Linear:
            def merged(suffix: str, *more: int) -> Tensor:
                read = [
                    self._weights.read(f"{prefix}.{name}.{suffix}", size, *more)
                    for name, size in parts.items()
                ]
                if kind == "qkv" and len(read) == 1:
                    return torch.unflatten(read[0], 0, (model.num_heads, 3, -1)).transpose(0, 1).flatten(0, 2)
                return torch.cat([part.to(self._ops.device) for part in read]) if len(read) > 1 else read[0]

            bias = merged("bias") if kind in model.biases else None
            return self._ops.pack(merged("weight", inputs), bias, activation, bool(activation and names.gate))

        def optional_norm(name: str | None) -> Norm | None:
            return self.norm(f"{prefix}.{name}") if name else None

        qkv_sizes = (q_size, kv_size, kv_size) if len(names.qkv) == 3 else (q_size + 2 * kv_size,)
        mlp_in = {name: model.mlp_size for name in (names.gate, names.up) if name}
        return _Block(
            self.norm(f"{prefix}.{names.attention_norm}"),
            linear(dict(zip(names.qkv, qkv_sizes, strict=True)), hidden, "qkv"),
            linear({names.attention_out: hidden}, q_size, "attention_out"),
            optional_norm(names.attention_out_norm),
            self.norm(f"{prefix}.{names.mlp_norm}"),
            linear(mlp_in, hidden, "mlp", model.activation),
            linear({names.down: hidden}, model.mlp_size, "mlp"),
            optional_norm(names.mlp_out_norm),
        )
