"""Describes a model by running it on the meta device, where tensors have shapes and no values."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mortice.errors import one_line
from mortice.models.fallback.flow import TOKENS, Flow
from mortice.models.fallback.interface import attending
from mortice.models.fallback.loading import instantiate
from mortice.models.modules import count_parameters
from mortice.plugin import ModelDescription, WeightNames

LAYER_TYPES = ("full_attention", "sliding_attention")
NO_BEARING = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}
NO_BEARING |= {"output_attentions", "output_hidden_states", "output_router_logits"}
"""What models pass down to every layer, and no attention function reads."""
LONGEST_PROBE = 2**21


@dataclass(frozen=True)
class _Layer:
    """What all layers must share."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    soft_cap: float | None
    sinks: bool


def describe(config: Any) -> ModelDescription:
    text = config.get_text_config(decoder=True)
    _check_config(config, text)
    limit = getattr(text, "max_position_embeddings", None)
    tokens, positions = (torch.zeros(1, TOKENS, dtype=torch.int64, device="meta") for _ in range(2))
    tracer = _Tracer(Flow(tokens, positions), limit)
    with torch.device("meta"):
        model = instantiate(copy.deepcopy(config), torch.float32)
    model.set_experts_implementation("batched_mm")  # the one whose shapes do not depend on the routing
    try:
        with torch.no_grad(), attending(tracer.attend, tracer.make_mask), tracer.flow:
            # With a padding mask, transformers does not search the positions for packed sequences.
            padding = torch.ones(1, TOKENS, dtype=torch.int64, device="meta")
            logits = model(tokens, position_ids=positions, attention_mask=padding, use_cache=False).logits
    except ValueError:
        raise
    except Exception as error:
        raise ValueError(f"its forward pass cannot be followed ({one_line(error)})") from error
    if not tracer.layers:
        raise ValueError("none of its layers goes through transformers' attention interface")
    tracer.flow.use(logits)
    for field in fields(_Layer):
        if len(found := {getattr(layer, field.name) for layer in tracer.layers}) > 1:
            raise ValueError(f"its layers differ in {field.name} ({', '.join(sorted(map(str, found)))})")
    table = model.get_input_embeddings().weight
    if logits.shape[:2] != tokens.shape or logits.dim() != 3 or logits.shape[2] > len(table):
        raise ValueError("its logits are not one row over its own vocabulary for each token")
    mlp_size = getattr(text, "intermediate_size", None)
    return ModelDescription(
        vocab_size=logits.shape[2],
        hidden_size=table.shape[1],
        mlp_size=mlp_size if isinstance(mlp_size, int) and mlp_size > 0 else 4 * table.shape[1],
        max_positions=limit,
        **vars(tracer.layers[0]),
        windows=tuple(tracer.windows()),
        names=WeightNames(unused=("*",)),  # the loader finds extra weights by transformers' own rules
        float16_overflows="sometimes",
        parameters=count_parameters(model),
        config=json.dumps(
            {"folder": str(Path(config.name_or_path).absolute()), "own_code": hasattr(config, "auto_map")}
        ),
    )


def _check_config(config: Any, text: Any) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise ValueError("it is an encoder-decoder model")
    for kind in getattr(text, "layer_types", None) or ():
        if kind not in LAYER_TYPES:
            raise ValueError(f"layers of type {kind!r} are not supported")
    rope = getattr(text, "rope_parameters", None) or {}
    for parameters in rope, *rope.values():
        if isinstance(parameters, dict) and (kind := parameters.get("rope_type")) in ("dynamic", "longrope"):
            raise ValueError(f"RoPE scaling of type {kind!r} depends on the sequence's length")


class _Tracer:
    def __init__(self, flow: Flow, limit: int | None) -> None:
        self.flow, self._reach = flow, min(limit or LONGEST_PROBE, LONGEST_PROBE)
        self.layers: list[_Layer] = []
        self._masks: list[tuple[Tensor, Callable[..., Tensor]]] = []
        self._used: list[tuple[Callable[..., Tensor], int | None]] = []
        """Each layer's mask, and the window that it says it has."""

    def make_mask(self, mask_function: Callable[..., Tensor], **_: Any) -> Tensor:
        self._masks.append((torch.empty(1, 1, TOKENS, TOKENS, device="meta"), mask_function))
        return self._masks[-1][0]

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **arguments: Any) -> Tensor:
        name = type(module).__name__
        given = {
            key: value for key, value in arguments.items() if value is not None and key not in NO_BEARING
        }
        if not given.pop("is_causal", True):
            raise ValueError(f"{name} is not causal")
        if given.pop("dropout", 0):
            raise ValueError(f"{name} asks for dropout")
        scale, window = given.pop("scaling", q.shape[3] ** -0.5), given.pop("sliding_window", None)
        soft_cap, sinks = given.pop("softcap", None), given.pop("s_aux", None)
        if given:
            raise ValueError(f"the attention argument {min(given)!r} of {name} is not supported")
        if not isinstance(scale, int | float) or (sinks is not None and sinks.shape != q.shape[1:2]):
            raise ValueError(f"{name} has a scale or sinks that vary with the token")
        if v.shape[3] != q.shape[3]:
            raise ValueError(
                f"{name} has a value head dim of {v.shape[3]} and a key head dim of {q.shape[3]}"
            )
        if k.shape != v.shape or any((x.shape[0], x.shape[2]) != (1, TOKENS) for x in (q, k)):
            raise ValueError(f"{name} does not have one query, key and value for each token")
        function = next((function for made, function in self._masks if made is mask), None)
        if function is None:
            raise ValueError(f"{name} is given no causal mask, or one of the model's own making")
        self.flow.use(q, k, v)
        self.layers.append(
            _Layer(q.shape[1], k.shape[1], q.shape[3], float(scale), soft_cap, sinks is not None)
        )
        self._used.append((function, window))
        return q.transpose(1, 2).contiguous()

    def windows(self) -> list[int | None]:
        """The mask decides, as it does in transformers' eager attention."""
        found = {function: self._window_of(function) for function in {function for function, _ in self._used}}
        for function, said in self._used:
            if said is not None and min(said, self._reach) != (found[function] or self._reach):
                raise ValueError(
                    f"a layer has a window of {said}, but its mask has {found[function] or 'none'}"
                )
        return [found[function] for function, _ in self._used]

    def _window_of(self, function: Callable[..., Tensor]) -> int | None:
        keys, zero = torch.arange(self._reach), torch.tensor(0)
        last = self._reach - 1
        fault = ValueError("its attention mask is neither causal nor a sliding window")
        try:
            rows = {q: function(zero, zero, keys[q], keys) for q in (0, last // 3, last // 2, last - 1, last)}
        except Exception as error:
            raise fault from error
        width = None if rows[last].is_meta else int(rows[last].sum())
        if not width or any(
            not torch.equal(row, (keys <= q) & (keys > q - width)) for q, row in rows.items()
        ):
            raise fault
        return width if width < self._reach else None
