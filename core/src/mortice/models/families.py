"""The built-in model families. Each reads a transformers config into a description for the decoder."""

from collections.abc import Callable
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


def _activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ValueError(f"the activation {name!r} is not supported")
    return _ACTIVATIONS[name]


def _rope(config: Any, head_dim: int, layer_type: str | None = None) -> Rope:
    import numpy as np
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, turned = (
        parameters.get("rope_type", "default"),
        int(head_dim * parameters.get("partial_rotary_factor", 1)),
    )
    if turned != head_dim and config.model_type != "phi3":
        raise ValueError("RoPE over part of a head is not supported")
    if kind == "default":
        # In float32 at each step, as the model was trained.
        powers = float(parameters["rope_theta"]) ** (
            np.arange(0, turned, 2, dtype=np.float32) / turned
        ).astype(float)
        return Rope(tuple((1 / powers.astype(np.float32)).tolist()))
    if kind not in ("linear", "llama3", "yarn", "longrope"):
        raise ValueError(f"RoPE scaling of type {kind!r} is not supported")
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    rope = Rope(tuple(frequencies.tolist()), float(magnitude))
    if kind != "longrope":
        return rope
    short = parameters["original_max_position_embeddings"]
    long, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=short + 1, layer_type=layer_type)
    return replace(rope, long_after=short, long_frequencies=tuple(long.tolist()))


def _windows(config: Any) -> tuple[int | None, ...]:
    kinds = {"full_attention": None, "sliding_attention": config.sliding_window}
    if unknown := set(config.layer_types) - set(kinds):
        raise ValueError(f"layers of type {unknown.pop()!r} are not supported")
    return tuple(kinds[kind] for kind in config.layer_types)


def _llama(config: Any, activation: str | None = None, layer_type: str | None = None) -> ModelDescription:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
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
        rope=_rope(config, head_dim, layer_type),
        norm_eps=config.rms_norm_eps,
        activation=_activation(activation or config.hidden_act),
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


def _gemma2(config: Any, layer_type: str | None = None) -> ModelDescription:
    if getattr(config, "use_bidirectional_attention", None):
        raise ValueError("bidirectional attention cannot generate")
    return replace(
        _llama(config, config.hidden_activation, layer_type),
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


def _gemma3_text(config: Any) -> ModelDescription:
    gemma2 = _gemma2(config, "full_attention")
    window_rope = _rope(config, gemma2.head_dim, "sliding_attention")
    if window_rope.long_after or (gemma2.rope and gemma2.rope.long_after):
        raise ValueError("RoPE scaling of type 'longrope' is not supported")
    names = replace(gemma2.names, query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
    # transformers does not apply attn_logit_softcapping in this family.
    return replace(gemma2, window_rope=window_rope, soft_cap=None, names=names, float16_overflows="yes")


def _gemma3(config: Any) -> ModelDescription:
    """The text decoder of a checkpoint that also takes images."""
    text = _gemma3_text(config.text_config)
    parts = {
        part: f"language_model.{getattr(text.names, part)}"
        for part in ("embedding", "final_norm", "head", "layer")
    }
    names = replace(text.names, **parts, unused=("vision_tower.*", "multi_modal_projector.*"))  # type: ignore[arg-type]
    return replace(text, names=names, logit_soft_cap=None)


def _phi3(config: Any) -> ModelDescription:
    names = WeightNames(
        qkv=("self_attn.qkv_proj",), qkv_by_head=False, gate="mlp.gate_up_proj", up="mlp.gate_up_proj"
    )
    return replace(_mistral(config), names=names, biases=())


def _gpt2(config: Any) -> ModelDescription:
    if config.scale_attn_by_inverse_layer_idx or config.add_cross_attention:
        raise ValueError("scale_attn_by_inverse_layer_idx and add_cross_attention are not supported")
    head_dim = config.n_embd // config.n_head
    return ModelDescription(
        vocab_size=config.vocab_size,
        hidden_size=config.n_embd,
        mlp_size=config.n_inner or 4 * config.n_embd,
        max_positions=config.n_positions,
        num_heads=config.n_head,
        num_kv_heads=config.n_head,
        head_dim=head_dim,
        scale=head_dim**-0.5 if config.scale_attn_weights else 1.0,
        windows=(None,) * config.n_layer,
        norm="layer",
        norm_eps=config.layer_norm_epsilon,
        activation=_activation(config.activation_function),
        biases=("qkv", "attention_out", "mlp"),
        tied_head=config.tie_word_embeddings,
        names=WeightNames(
            embedding="transformer.wte",
            position_embedding="transformer.wpe",
            final_norm="transformer.ln_f",
            layer="transformer.h.{}",
            attention_norm="ln_1",
            qkv=("attn.c_attn",),
            qkv_by_head=False,
            attention_out="attn.c_proj",
            mlp_norm="ln_2",
            gate=None,
            up="mlp.c_fc",
            down="mlp.c_proj",
            optional_prefix="transformer.",
            transposed=True,
            unused=("*.attn.bias", "*.attn.masked_bias"),  # the causal mask
        ),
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


_NATIVE: dict[str, Callable[[Any], ModelDescription]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3_text,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "bloom": _bloom,
    "gpt2": _gpt2,
}


def describe_text(config: Any) -> ModelDescription:
    """The decoder inside a larger model."""
    if config.model_type not in _NATIVE:
        raise ValueError(f"its text model, {config.model_type!r}, is not of a native family")
    return _NATIVE[config.model_type](config)


@hookimpl
def mortice_model_families() -> list[ModelFamily]:
    native = (ModelFamily(name=name, describe=describe) for name, describe in _NATIVE.items())
    return [*native, *vision.FAMILIES, fallback.FAMILY]
