"""Every family gives transformers' log-probabilities, over prompt and decode and past its window."""

from dataclasses import replace

import pytest
import torch
import transformers

import tiny
from inprocess import complete, engine_for, scored
from mortice import LLM, SamplingParams

SCORED = SamplingParams(max_tokens=24, temperature=1, seed=1, logprobs=0, prompt_logprobs=0, ignore_eos=True)
PROMPTS = [tiny.prompt(length, seed=length) for length in (1, 17, 70, 150)]
GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not GPU, reason="not run: needs a GPU")


def worst_error(folder, model, **settings):
    with LLM(folder, max_batch_tokens=64, kv_cache_tokens=2048, max_sequences=8, **settings) as llm:
        # A fall-back would pass too, and prove nothing of the path asked for.
        assert not [note for note in llm.plan.notes if "Running without" in note]
        assert llm.plan.graphs == settings.get("graphs", llm.plan.plugins == ["numba"])
        completions = llm.generate(PROMPTS, SCORED) + llm.generate(PROMPTS[2], SCORED)
    return max(tiny.logprob_errors(model, completion).max() for completion in completions)


@pytest.mark.parametrize("family", tiny.CONFIGS)
@pytest.mark.parametrize(("plugin", "tuned_ops"), [("numba", True), ("sdpa", False)])
def test_float32_on_a_cpu(tmp_path, family, plugin, tuned_ops):
    model = tiny.make(tmp_path, family, shard_size="200KB")
    engine = engine_for(tmp_path, attention_plugin=plugin, tuned_ops=tuned_ops)
    assert (engine.plan.facts.family, engine.plan.graphs) == (tiny.CONFIGS[family][0], tuned_ops)
    first = complete(engine, scored(PROMPTS))
    assert max(tiny.logprob_errors(model, completion).max() for completion in first) < 1e-4
    again = complete(engine, scored(PROMPTS, prompt_logprobs=None))
    assert [one.cached_tokens for one in again] == [0, 0, 64, 128]
    for one, other in zip(again, first, strict=True):
        expected = [entry.logprob for entry in other.logprobs]
        assert [entry.logprob for entry in one.logprobs] == pytest.approx(expected, abs=1e-4)


def test_gemma_3_with_a_vision_tower_serves_its_text(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = tiny.CONFIGS["gemma3"][1] | {"vocab_size": tiny.VOCABULARY}
    config = transformers.Gemma3Config(text_config=text, vision_config=tower)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    tiny.randomise(model).save_pretrained(tmp_path)
    (completion,) = complete(engine_for(tmp_path), scored(PROMPTS[2:3]))
    assert tiny.logprob_errors(model, completion).max() < 1e-4


@pytest.mark.parametrize(("family", "cache"), [("mistral", 128), ("gemma3", 288)])
def test_a_windowed_context_is_longer_than_its_cache(tmp_path, family, cache):
    model = tiny.make(tmp_path, family)
    engine = engine_for(tmp_path, kv_cache_tokens=cache, max_batch_tokens=40)
    assert engine.plan.max_model_len == 512
    (completion,) = complete(engine, scored([tiny.prompt(430)], 82))
    assert tiny.logprob_errors(model, completion).max() < 1e-4
    assert not engine.scheduler.preemptions


@pytest.mark.parametrize(("dtype", "allowed"), [("float16", 0.01), ("bfloat16", 0.08)])
def test_sixteen_bits_on_a_cpu(tmp_path, dtype, allowed):
    model = tiny.make(tmp_path, dtype=getattr(torch, dtype))
    assert 1e-5 < worst_error(tmp_path, model, device="cpu") < allowed


def test_fp8_cache_on_a_cpu(tiny_llama):
    assert 1e-3 < worst_error(*tiny_llama, device="cpu", kv_cache_dtype="fp8") < 0.4


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name == "mistral" else pytest.mark.slow) for name in tiny.CONFIGS],
)
def test_triton_in_its_interpreter(tmp_path, monkeypatch, family):
    if pytest.importorskip("triton").__version__.startswith("3.6"):
        pytest.skip("not run: the interpreter of Triton 3.6 fails with NumPy 2.4")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    model = tiny.make(tmp_path, family)
    with LLM(tmp_path, device="cpu", attention_plugin="triton", max_sequences=2) as llm:
        (completion,) = llm.generate(PROMPTS[2], replace(SCORED, max_tokens=3))
    assert tiny.logprob_errors(model, completion).max() < 1e-4


@needs_gpu
@pytest.mark.parametrize("family", tiny.CONFIGS)
@pytest.mark.parametrize("graphs", [True, False])
def test_float32_on_a_gpu(tmp_path, family, graphs):
    model = tiny.make(tmp_path, family)
    assert worst_error(tmp_path, model, attention_plugin="triton", graphs=graphs) < 1e-4


@needs_gpu
@pytest.mark.parametrize(
    ("family", "dtype", "settings", "allowed"),
    [
        ("llama", "bfloat16", {"attention_plugin": "triton", "graphs": True}, 0.08),
        ("bloom", "float16", {"attention_plugin": "triton", "graphs": True}, 0.01),
        (
            "llama",
            "bfloat16",
            {"attention_plugin": "triton", "graphs": True, "kv_cache_dtype": "fp8"},
            0.4,
        ),
        ("qwen2", "bfloat16", {"attention_plugin": "flashinfer", "graphs": True}, 0.08),
        ("qwen2", "bfloat16", {"attention_plugin": "flashinfer", "graphs": False}, 0.08),
        ("mistral", "float32", {"attention_plugin": "xformers"}, 1e-4),
        ("gemma2", "float32", {"attention_plugin": "sdpa", "tuned_ops": False}, 1e-4),
        ("qwen3", "float16", {"attention_plugin": "sdpa"}, 0.01),
    ],
)
def test_other_paths_on_a_gpu(tmp_path, family, dtype, settings, allowed):
    if dtype == "bfloat16" and torch.cuda.get_device_capability() < (8, 9):
        dtype = "float16"
        settings = {name: value for name, value in settings.items() if name != "kv_cache_dtype"}
    model = tiny.make(tmp_path, family, dtype=getattr(torch, dtype))
    assert worst_error(tmp_path, model, **settings) < allowed
