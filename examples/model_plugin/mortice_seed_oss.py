"""A model plugin: ByteDance's Seed-OSS, described to Mortice's decoder."""

from typing import Any

from mortice.plugin import ModelDescription, ModelFamily, Rope, hookimpl


def describe(config: Any) -> ModelDescription:
    rope, head_dim = config.rope_parameters, config.head_dim
    # Refuse what the description would get wrong.
    if rope["rope_type"] != "default" or config.hidden_act != "silu":
        raise ValueError("only plain RoPE and SiLU are supported")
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
        rope=Rope(tuple(rope["rope_theta"] ** (-i / head_dim) for i in range(0, head_dim, 2))),
        norm_eps=config.rms_norm_eps,
        biases=(
            *(("qkv",) if config.attention_bias else ()),
            *(("attention_out",) if config.attention_out_bias else ()),
            *(("mlp",) if config.mlp_bias else ()),
        ),
        tied_head=config.tie_word_embeddings,
    )


@hookimpl
def mortice_model_families() -> list[ModelFamily]:
    return [ModelFamily(name="seed_oss", describe=describe)]
