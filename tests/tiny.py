"""Tiny random checkpoints made by transformers, and what transformers computes from them."""

from functools import cache
from pydoc_data.topics import topics

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

VOCABULARY = 523
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_SHAPE = {
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
}
_PHI3 = {name: size for name, size in _SHAPE.items() if name != "head_dim"}
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
CONFIGS = {
    "llama": ("llama", _SHAPE),
    "llama-biased": (
        "llama",
        _SHAPE
        | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 20}
        | {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, **_LLAMA3}},
    ),
    "mistral": (
        "mistral",
        _SHAPE
        | {
            "sliding_window": 21,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0},
        },
    ),
    "qwen2": (
        "qwen2",
        _SHAPE
        | {"num_attention_heads": 7, "num_key_value_heads": 1, "hidden_size": 112}
        | {"sliding_window": 8, "use_sliding_window": False, "max_window_layers": 1},
    ),
    "qwen3": (
        "qwen3",
        _SHAPE
        | {"sliding_window": 40, "use_sliding_window": True, "max_window_layers": 2}
        | {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 4.0,
                "original_max_position_embeddings": 128,
            }
        },
    ),
    "gemma2": (
        "gemma2",
        _SHAPE
        | {
            "sliding_window": 33,
            "query_pre_attn_scalar": 40,
            "attn_logit_softcapping": 3.0,
            "final_logit_softcapping": 5.0,
        },
    ),
    "gemma3": (
        "gemma3_text",
        _SHAPE
        | {"num_hidden_layers": 5, "sliding_window": 33, "query_pre_attn_scalar": 40}
        | {
            "layer_types": ["sliding_attention"] * 2
            + ["full_attention", "sliding_attention", "full_attention"]
        }
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 100.0},
    ),
    "phi3": ("phi3", _PHI3 | {"sliding_window": 50}),
    "phi3-long": (
        "phi3",
        _PHI3
        | {"original_max_position_embeddings": 80, "partial_rotary_factor": 0.75, "tie_word_embeddings": True}
        | {
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [1.0, 1.5] * 3,
                "long_factor": [4.0, 9.0] * 3,
            }
        },
    ),
    "gpt2": ("gpt2", {"n_embd": 96, "n_layer": 3, "n_head": 6, "n_positions": 512}),
    "bloom": ("bloom", {"hidden_size": 96, "n_layer": 3, "n_head": 6}),
}


@cache
def tokenizer():
    trained = ByteLevelBPETokenizer()
    specials = ["<|pad|>", "<|turn|>", "<|end|>"]
    trained.train_from_iterator(topics.values(), VOCABULARY, special_tokens=specials, show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, eos_token="<|end|>", chat_template=TEMPLATE
    )


def randomise(model, dtype=torch.float32):
    """transformers starts norms at one and biases at zero, which would hide their misuse."""
    for parameter in model.parameters():
        spread = 0.2 if parameter.dim() == 1 else parameter.shape[1] ** -0.5
        noise = torch.randn_like(parameter) * spread
        parameter.data = (parameter + noise if parameter.dim() == 1 else noise).to(dtype)
    return model


def make(folder, name="llama", dtype=torch.float32, shard_size="1GB", **changes):
    """Save a checkpoint, and give transformers' model of it in float32."""
    family, shape = CONFIGS[name]
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY, **ids, **shape | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    randomise(model, dtype).save_pretrained(folder, max_shard_size=shard_size)
    tokenizer().save_pretrained(folder)
    return model.float()


def prompt(length, seed=0):
    return torch.randint(3, VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.inference_mode()
def logprobs_after(model, tokens):
    """[tokens, vocabulary]: what follows each token."""
    return model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)


def logprob_errors(model, completion):
    """How far each reported log-probability, of the prompt and of the output, is from transformers'."""
    tokens = [*completion.prompt_token_ids, *completion.token_ids]
    reported = completion.prompt_logprobs + completion.logprobs
    assert [entry.token_id for entry in reported] == tokens[1:]
    expected = logprobs_after(model, tokens)[range(len(tokens) - 1), tokens[1:]]
    short = (getattr(model.config, "rope_parameters", None) or {}).get("original_max_position_embeddings")
    if model.config.model_type == "phi3" and len(completion.prompt_token_ids) <= (short or 0) < len(tokens):
        # Until the text passed this length, it had other frequencies.
        expected[:short] = logprobs_after(model, tokens[:short])[range(short), tokens[1 : short + 1]]
    return (torch.tensor([entry.logprob for entry in reported]) - expected).abs()
