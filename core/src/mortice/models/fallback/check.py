"""Proves at load that a model, run our way, computes what its own plain forward pass does.

Comparing logits alone would need a tolerance as wide as 16-bit rounding over all layers. So the proof has
two halves, each of which is tight in any dtype. In the plain pass, each layer's eager attention must
equal the contract's, in float32. Then the tokens are run apart and in reverse, with those results played
back, and must give the same queries, keys, values and logits.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.masking_utils import eager_mask

from mortice.errors import MorticeError, one_line
from mortice.models.fallback.interface import attending
from mortice.models.fallback.model import TransformersModel, pack
from mortice.plugin import AttentionLayer, AttentionSpec, ModelDescription
from mortice.plugin.reference import attend

TOKENS = 32
OUTLIERS = 3
"""Tokens that may differ, because rounding can send a token to another expert."""


@dataclass(frozen=True)
class _Call:
    module: str
    qkv: Tensor
    out: Tensor


def _differ(found: Tensor, expected: Tensor, rounding: float) -> bool:
    """Both are [tokens, width]. `rounding` is the relative error that the arithmetic explains."""
    found, expected = found.float(), expected.float()
    if not expected.isfinite().all():
        raise ValueError("its own forward pass gives values that are not finite: try a wider --dtype")
    allowed = max(1e-4, rounding) * expected.norm(dim=1)
    return int(((found - expected).norm(dim=1) <= allowed).sum()) < len(expected) - OUTLIERS


def checked(model: Any, description: ModelDescription, dtype: torch.dtype, device: str) -> TransformersModel:
    size = min(TOKENS, description.max_positions or TOKENS)
    tokens = torch.randint(description.vocab_size, (size,), generator=torch.Generator().manual_seed(0))
    try:
        with torch.no_grad():
            return _compare(model, description, dtype, tokens.to(device))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = error if isinstance(error, ValueError) else f"it failed when tried ({one_line(error)})"
        raise MorticeError(f"This {model.config.model_type} model cannot be served: {reason}.") from error


def _compare(
    model: Any, description: ModelDescription, dtype: torch.dtype, tokens: Tensor
) -> TransformersModel:
    calls, logits, body, wrap = _plain_pass(model, description, tokens)
    if len(calls) != description.num_layers:
        raise ValueError(f"it attends {len(calls)} times, where its config implies {description.num_layers}")
    rounding = 2 * torch.finfo(dtype).eps
    fault = "it mixes tokens outside attention, or takes positions from something but position_ids"

    def play_back(layer: int, qkv: Tensor, sinks: Tensor | None = None) -> Tensor:
        if _differ(qkv.flip(0), calls[layer].qkv, rounding):
            raise ValueError(f"{fault}, before layer {layer}'s {calls[layer].module}")
        return calls[layer].out.flip(0)

    ours = TransformersModel(model, body, wrap, dtype)
    positions = torch.arange(len(tokens), device=tokens.device)
    hidden = ours.forward(tokens.flip(0), positions.flip(0), play_back, None)
    # Some models rule tokens out with the lowest float, which would swamp a norm.
    if _differ(ours.logits(hidden).flip(0).clamp(min=-1e3), logits.clamp(min=-1e3), rounding):
        raise ValueError(f"{fault}, after its last attention")
    return ours


def _plain_pass(
    model: Any, description: ModelDescription, tokens: Tensor
) -> tuple[list[_Call], Tensor, Any, type]:
    """One sequence with the model's own positions, masks and cache. It also finds the model's body."""
    calls: list[_Call] = []
    bodies: list[tuple[Any, type]] = []

    def eager(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, **arguments: Any) -> Tensor:
        name, wide = type(module).__name__, [x.float() for x in (q, k, v)]
        own = inspect.unwrap(type(module).forward).__globals__.get("eager_attention_forward")
        if own is None:
            raise ValueError(f"{name} has no eager_attention_forward to be checked against")
        out: Tensor = own(module, *wide, mask.float(), **arguments)[0]
        sinks = arguments["s_aux"].float() if description.sinks else None
        spec = _spec(description, len(calls))
        queries, keys, values = (x[0].transpose(0, 1) for x in wide)
        expected, _ = attend(queries, keys, values, spec, AttentionLayer(sinks=sinks))
        # Scores reach tens of thousands in some models, and the softmax feels their absolute error.
        largest = spec.scale * float(queries.norm(dim=2).max() * keys.norm(dim=2).max())
        if _differ(expected.flatten(1), out[0].flatten(1), 2 * torch.finfo(torch.float32).eps * largest):
            raise ValueError(f"the eager attention of {name} does something that its arguments do not say")
        out = out.to(q.dtype).contiguous()
        calls.append(_Call(name, pack(q, k, v), out[0].flatten(1).clone()))
        return out

    def note_body(module: Any, _: Any, output: Any) -> None:
        if module is not model and getattr(output, "last_hidden_state", None) is not None:
            bodies.append((module, type(output)))

    hooks = [
        one.register_forward_hook(note_body) for one in model.modules() if isinstance(one, PreTrainedModel)
    ]
    with attending(eager, eager_mask):
        logits = model(tokens[None], use_cache=True).logits[0]
    for hook in hooks:
        hook.remove()
    if not bodies:
        raise ValueError("it has no body that ends before its output head")
    return calls, logits, *bodies[-1]


def _spec(model: ModelDescription, layer: int) -> AttentionSpec:
    return AttentionSpec(
        num_heads=model.num_heads,
        num_kv_heads=model.num_kv_heads,
        head_dim=model.head_dim,
        dtype="float32",
        kv_dtype="float32",
        page_size=1,
        scale=model.scale,
        window=model.windows[layer],
        soft_cap=model.soft_cap,
    )
