"""Other decoders run on transformers' layers and give its log-probabilities, or are refused by name."""

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.olmo2 import modeling_olmo2

import tiny
from inprocess import complete, engine_for, scored
from mortice import LLM, SamplingParams
from mortice.errors import MorticeError
from mortice.models import fallback
from mortice.models.weights import StoredWeights
from mortice.planning.facts import ModelFacts
from mortice.registry import Registry

SHAPE = {"hidden_size": 96, "intermediate_size": 48, "num_hidden_layers": 2, "max_position_embeddings": 512}
SHAPE |= {"num_attention_heads": 6, "num_key_value_heads": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ALTERNATING = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "mixtral": {"num_local_experts": 4, "sliding_window": 21, "output_router_logits": True},
    "qwen3_moe": EXPERTS | {"head_dim": 32},
    "gpt_oss": ALTERNATING | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32},
    "olmo2": {},
    "granite": {"attention_multiplier": 0.1, "logits_scaling": 3.0, "tie_word_embeddings": True},
    "cohere2": ALTERNATING | {"logit_scale": 0.5},
    "vaultgemma": ALTERNATING
    | {"head_dim": 16, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 5.0},
    "phimoe": {"num_local_experts": 4, "sliding_window": 21},  # only its mask knows of the window
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 64},
    "llama": {"hidden_act": "relu2", "attention_bias": True},  # which the native family declines
}


@pytest.fixture
def make(tmp_path, monkeypatch):
    def make(name, **changes):
        monkeypatch.setitem(tiny.CONFIGS, "other", (name, SHAPE | CONFIGS.get(name, {})))
        return tiny.make(tmp_path, "other", **changes)

    return make


def read(folder):
    return ModelFacts.read(transformers.AutoConfig.from_pretrained(folder), Registry())


def build(folder, dtype=torch.float32):
    description, files = read(folder).description, [str(folder / "model.safetensors")]
    weights = StoredWeights(files, description.names, lambda size: None)
    return fallback.FAMILY.build(description, weights, dtype, "cpu")


PROMPTS = [tiny.prompt(length, seed=length) for length in (1, 17, 100)]


@pytest.mark.parametrize(
    ("name", "plugin"), [*((name, "numba") for name in CONFIGS), ("gpt_oss", "sdpa"), ("vaultgemma", "sdpa")]
)
def test_logprobs_are_transformers(tmp_path, make, name, plugin):
    model = make(name, shard_size="200KB")
    engine = engine_for(tmp_path, attention_plugin=plugin)
    assert engine.plan.facts.family == "transformers" and not engine.plan.graphs
    assert ("declines it: the activation 'relu2'" if name == "llama" else repr(name)) in engine.plan.notes[0]
    assert engine.plan.facts.description.parameters == model.num_parameters()
    assert max(tiny.logprob_errors(model, one).max() for one in complete(engine, scored(PROMPTS))) < 1e-3


def test_bfloat16_from_a_bin_file_in_a_real_engine(tmp_path, make):
    model = make("granite", dtype=torch.bfloat16)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    params = SamplingParams(max_tokens=8, temperature=1, seed=1, logprobs=0, prompt_logprobs=0)
    with LLM(tmp_path, device="cpu", attention_plugin="sdpa", tuned_ops=False, kv_cache_tokens=1024) as llm:
        assert llm.plan.dtype == "bfloat16"
        assert 1e-5 < tiny.logprob_errors(model, llm.generate(PROMPTS[2], params)[0]).max() < 0.08


def test_random_weights_need_only_the_config(tmp_path):
    transformers.AutoConfig.for_model(
        "gpt_oss", vocab_size=523, **SHAPE | CONFIGS["gpt_oss"]
    ).save_pretrained(tmp_path)
    first, second = (
        complete(engine_for(tmp_path, load_format="dummy"), scored(PROMPTS[:1], 4)) for _ in "12"
    )
    assert len(first[0].token_ids) == 4 and first == second


def test_no_weight_stays_mapped_to_its_file(tmp_path, make):
    make("mixtral")
    model = build(tmp_path)
    assert not [one for one in psutil.Process().memory_maps() if one.path.startswith(str(tmp_path))], model


def test_the_config_alone_describes_a_large_model():
    facts = ModelFacts.read(transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32), Registry())
    model = facts.description
    assert (model.num_heads, model.num_kv_heads, model.head_dim, model.scale) == (64, 8, 64, 0.125)
    assert model.sinks and model.windows == (128, None) * 12
    assert round(model.parameters / 1e9, 1) == 20.9  # gpt-oss-20b
    assert facts.notes == (
        "The model runs on transformers' own layers, because no model family takes 'gpt_oss'.",
    )


@pytest.mark.parametrize(
    ("name", "settings", "said"),
    [
        ("mamba", {}, "layers of type 'linear_attention'"),
        ("llama4_text", {}, "layers of type 'chunked_attention'"),
        ("llama4_text", {"layer_types": ["full_attention"] * 4}, "Llama4TextAttention takes positions from"),
        ("deepseek_v3", {}, "a value head dim of 128 and a key head dim of 192"),
        ("mpt", {}, "none of its layers goes through transformers' attention interface"),
        ("doge", {}, "mask, or one of the model's own making"),
        ("bert", {}, "mask is neither causal nor a sliding window"),
        ("mimo_v2_flash", {"v_head_dim": 192}, "layers differ in num_kv_heads"),
        ("olmo2", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic' depends on"),
        (
            "olmo2",
            {"quantization_config": {"quant_method": "gptq"}},
            "quantised weights need a native family",
        ),
        ("bart", {}, "an encoder-decoder model"),
        ("vit", {}, "no causal language model of this type"),
    ],
)
def test_what_is_not_understood_is_refused_from_the_config(name, settings, said):
    config = transformers.AutoConfig.for_model(name, num_hidden_layers=4, **settings)
    with pytest.raises(MorticeError, match=f"^This {name} model cannot be served: .*{said}"):
        ModelFacts.read(config, Registry())


def _before_mlp(change):
    def alter(patch):
        plain = modeling_olmo2.Olmo2MLP.forward
        patch.setattr(modeling_olmo2.Olmo2MLP, "forward", lambda self, x: plain(self, change(x)))

    return alter


def _positions(change):
    def alter(patch):
        kind = modeling_olmo2.Olmo2RotaryEmbedding
        plain = kind.forward
        patch.setattr(kind, "forward", lambda self, x, position_ids: plain(self, x, change(position_ids)))

    return alter


def _argument(**more):
    def alter(patch):
        plain = modeling_olmo2.Olmo2Attention.forward
        patch.setattr(modeling_olmo2.Olmo2Attention, "forward", lambda *a, **k: plain(*a, **k | more))

    return alter


def _hidden_scale(patch):
    plain = modeling_olmo2.eager_attention_forward
    patch.setattr(
        modeling_olmo2, "eager_attention_forward", lambda m, q, *a, **k: plain(m, q * 1.01, *a, **k)
    )


@pytest.mark.parametrize(
    ("alter", "said"),
    [
        (_argument(position_bias=1.0), "the attention argument 'position_bias' of Olmo2Attention"),
        (_argument(sliding_window=300), "a window of 300, but its mask has none"),
        (_argument(is_causal=False), "Olmo2Attention is not causal"),
        # These three would show only in a sequence longer than the one that is tried at load.
        (_positions(lambda p: p / (1 + (p.max() > 300))), r"Olmo2RotaryEmbedding mixes tokens .*\(by max\)"),
        (_positions(lambda p: p / 2 if p.max() > 300 else p), "depends on its inputs' values"),
        (_positions(lambda p: p + torch.arange(p.shape[1], device=p.device) // 300), "takes positions from"),
        (_before_mlp(lambda x: x - x.mean(1, keepdim=True)), r"Olmo2MLP mixes tokens .*\(by mean\)"),
        # These keep every shape, so only the values give them away.
        (_before_mlp(lambda x: x + 0.1 * x.roll(1, 1)), "mixes tokens .* before layer 1's Olmo2Attention"),
        (_before_mlp(lambda x: x + 0.05 * x.flatten(0, 1).cumsum(0).view_as(x)), "mixes tokens"),
        (_hidden_scale, "the eager attention of Olmo2Attention does something that its arguments do not say"),
    ],
)
def test_a_model_that_would_be_served_wrongly_is_refused(tmp_path, make, monkeypatch, alter, said):
    make("olmo2")
    alter(monkeypatch)
    for dtype in torch.float32, torch.bfloat16:
        with pytest.raises(MorticeError, match=said):
            build(tmp_path, dtype)


def test_positions_that_start_elsewhere_are_refused(tmp_path, make):
    make("roberta", is_decoder=True)
    with pytest.raises(MorticeError, match=r"takes positions from .* before layer 0"):
        build(tmp_path)


EXPERT = "model.layers.0.block_sparse_moe.experts.1.w1.weight"


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"model.norm.weight": None}, "lacks the weight model.norm.weight"),
        ({"lm_head.weight": None}, "lacks the weight lm_head.weight"),
        ({"extra": torch.ones(1)}, "has the weight extra"),
        ({"model.norm.weight": torch.ones(3)}, r"model.norm.weight is \[3\], but the config implies \[96\]"),
        (
            {"model.norm.weight": torch.ones(96, dtype=torch.int8)},
            "model.norm.weight is stored as torch.int8",
        ),
        ({EXPERT: torch.ones(48, 96).to(torch.float8_e4m3fn)}, "w1.weight is stored as torch.float8_e4m3fn"),
        ({EXPERT: None}, "model.layers.0.mlp.experts.gate_up_proj"),
        ({EXPERT: torch.ones(3, 96)}, "model.layers.0.mlp.experts.gate_up_proj"),
    ],
)
def test_a_bad_weight_is_named(tmp_path, make, changes, said):
    make("mixtral")
    tensors = load_file(tmp_path / "model.safetensors") | changes
    save_file({name: one for name, one in tensors.items() if one is not None}, tmp_path / "changed")
    (tmp_path / "changed").replace(tmp_path / "model.safetensors")
    with pytest.raises(MorticeError, match=said):
        build(tmp_path)


def test_rounding_of_huge_scores_is_no_reason_to_refuse(tmp_path, make):
    model = make("qwen2_moe", **EXPERTS, shared_expert_intermediate_size=32)
    with torch.no_grad():
        for bias in model.model.layers[0].self_attn.q_proj.bias, model.model.layers[0].self_attn.k_proj.bias:
            bias[7::8] = 300  # as Qwen2's first layer has, where RoPE turns slowest
    model.config.rope_parameters["rope_theta"] = 1e9
    model.save_pretrained(tmp_path)
    assert build(tmp_path).logits(torch.ones(1, 96)).shape == (1, tiny.VOCABULARY)
