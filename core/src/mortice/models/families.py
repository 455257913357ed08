"""The built-in model families. Each reads a transformers config into a description for the decoder."""

from dataclasses import replace
from typing import Any

from mortice.models import fallback, vision
from mortice.plugin import Activation, ModelDescription, ModelFamily, Rope, WeightNames, hookimpl

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def _rope(config: Any, head_dim: int) -> Rope:
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = config.rope_parameters
    kind = parameters.get("rope_type", "default")
    if kind == "default":
        # In float32, as the model was trained.
        frequencies, magnitude = (
            1 / parameters["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim),
            1.0,
        )
    elif kind in ("linear", "llama3", "yarn"):
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config)
    else:
        raise ValueError(f"RoPE scaling of type {kind!r} is not supported")
    if 2 * len(frequencies) != head_dim:
        raise ValueError("RoPE over part of a head is not supported")
    return Rope(tuple(frequencies.tolist()), float(magnitude))


def _windows(config: Any) -> tuple[int | None, ...]:
    kinds = {"full_attention": None, "sliding_attention": config.sliding_window}
    if unknown := set(config.layer_types) - set(kinds):
        raise ValueError(f"layers of type {unknown.pop()!r} are not supported")
    return tuple(kinds[kind] for kind in config.layer_types)


def _llama(config: Any, activation: str | None = None) -> ModelDescription:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if (activation := activation or config.hidden_act) not in _ACTIVATIONS:
        raise ValueError(f"the activation {activation!r} is not supported")
    return ModelDescription(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        max_positions=config.max_position_embeddings,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        windows=(None,) * config.num_hidden_layers,
        rope=_rope(config, head_dim),
        norm_eps=config.rms_norm_eps,
        activation=_ACTIVATIONS[activation],
        biases=(
            *(("qkv", "attention_out") if getattr(config, "attention_bias", False) else ()),
            *(("mlp",) if getattr(config, "mlp_bias", False) else ()),
        ),
        tied_head=config.tie_word_embeddings,
    )


def _mistral(config: Any) -> ModelDescription:
    return replace(_llama(config), windows=(config.sliding_window,) * config.num_hidden_layers)


def _qwen2(config: Any) -> ModelDescription:
    return replace(_llama(config), windows=_windows(config), biases=("qkv",))


def _qwen3(config: Any) -> ModelDescription:
    names = WeightNames(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
    return replace(_llama(config), windows=_windows(config), names=names)


def _gemma2(config: Any) -> ModelDescription:
    if getattr(config, "use_bidirectional_attention", None):
        raise ValueError("bidirectional attention cannot generate")
    return replace(
        _llama(config, config.hidden_activation),
        scale=config.query_pre_attn_scalar**-0.5,
        windows=_windows(config),
        soft_cap=config.attn_logit_softcapping,
        logit_soft_cap=config.final_logit_softcapping,
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        names=WeightNames(
            attention_out_norm="post_attention_layernorm",
            mlp_norm="pre_feedforward_layernorm",
            mlp_out_norm="post_feedforward_layernorm",
        ),
        float16_overflows="sometimes",
    )


def _bloom(config: Any) -> ModelDescription:
    if config.apply_residual_connection_post_layernorm:
        raise ValueError("apply_residual_connection_post_layernorm is not supported")
    head_dim = config.hidden_size // config.n_head
    return ModelDescription(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=4 * config.hidden_size,
        max_positions=None,
        num_heads=config.n_head,
        num_kv_heads=config.n_head,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        windows=(None,) * config.n_layer,
        alibi=True,
        norm="layer",
        norm_eps=config.layer_norm_epsilon,
        activation="gelu_tanh",
        biases=("qkv", "attention_out", "mlp"),
        tied_head=config.tie_word_embeddings,
        names=WeightNames(
            embedding="transformer.word_embeddings",
            embedding_norm="transformer.word_embeddings_layernorm",
            final_norm="transformer.ln_f",
            layer="transformer.h.{}",
            qkv=("self_attention.query_key_value",),
            attention_out="self_attention.dense",
            gate=None,
            up="mlp.dense_h_to_4h",
            down="mlp.dense_4h_to_h",
            optional_prefix="transformer.",
        ),
    )


def describe_text(config: Any) -> ModelDescription:
    for family in mortice_model_families():
        if family.name == config.model_type:
            return family.describe(config)
    raise ValueError(f"its language model, of type {config.model_type!r}, has no native family")


@hookimpl
def mortice_model_families() -> list[ModelFamily]:
    return [
        *vision.FAMILIES,
        fallback.FAMILY,
        ModelFamily(name="llama", describe=_llama),
        ModelFamily(name="mistral", describe=_mistral),
        ModelFamily(name="qwen2", describe=_qwen2),
        ModelFamily(name="qwen3", describe=_qwen3),
        ModelFamily(name="gemma2", describe=_gemma2),
        ModelFamily(name="bloom", describe=_bloom),
    ]
