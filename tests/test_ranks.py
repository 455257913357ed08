"""Tensor parallelism on CPU ranks: the same answers as one rank, and a group that lives and dies together."""

import ipaddress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

import tiny
import tiny_quantized
import tiny_vision
from live import install, refusal, serving, wait_until
from mortice import LLM, SamplingParams
from mortice.server import metrics

SCORED = SamplingParams(max_tokens=12, temperature=1, seed=1, logprobs=0, prompt_logprobs=0, ignore_eos=True)
PROMPTS = [tiny.prompt(length, seed=length) for length in (1, 17, 75)]
SMALL = {"device": "cpu", "max_batch_tokens": 64, "kv_cache_tokens": 1024, "max_sequences": 8}
EIGHT_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 16, "num_hidden_layers": 2}
slow = pytest.mark.slow


def restarts():
    return int(metrics.registry.get_sample_value("mortice_engine_restarts_total"))


def split(folder, size, **settings):
    with LLM(folder, tensor_parallel_size=size, prefix_cache=False, **SMALL, **settings) as llm:
        assert llm.plan.graphs
        assert not [note for note in llm.plan.notes if "Running without" in note]
        before = restarts()
        scored = llm.generate(PROMPTS, SCORED)
        # A prompt that is not scored is replayed from a recording.
        replayed = llm.generate(PROMPTS, replace(SCORED, prompt_logprobs=None))
        assert [one.token_ids for one in replayed] == [one.token_ids for one in scored]
        assert restarts() == before
        return scored


def worst_error(model, completions):
    return max(tiny.logprob_errors(model, completion).max() for completion in completions)


MODELS = {
    "grouped": ("llama-biased", EIGHT_HEADS),
    "one KV head": ("qwen3", EIGHT_HEADS | {"num_key_value_heads": 1}),
    "gemma2": ("gemma2", EIGHT_HEADS),
    "bloom": ("bloom", {"n_head": 12}),
    "gptq": ("qwen2", EIGHT_HEADS | {"hidden_size": 128}),
    "awq": ("llama", EIGHT_HEADS | {"hidden_size": 128, "intermediate_size": 160}),
    "phi3": ("phi3-long", {"num_attention_heads": 8, "hidden_size": 128}),
    "gpt2": ("gpt2", {"n_head": 4}),
}
IN_CI = {("grouped", 2), ("one KV head", 2), ("gemma2", 2), ("bloom", 4), ("gptq", 4), ("phi3", 2)}


@pytest.mark.parametrize(
    ("name", "size"),
    [pytest.param(n, size, marks=() if (n, size) in IN_CI else slow) for n in MODELS for size in (2, 4)],
)
def test_ranks_give_what_one_does(tmp_path, name, size):
    family, shape = MODELS[name]
    model = tiny.make(tmp_path, family, **shape)
    if name in ("gptq", "awq"):
        tiny_quantized.quantize(tmp_path, model, name, act_order=name == "gptq")
    assert worst_error(model, split(tmp_path, size)) < 1e-4


def stand_in(heads, kv_heads, **more):
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 128}
    return shape | {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2} | more


@slow
@pytest.mark.parametrize(
    ("family", "shape", "size"),
    [
        ("qwen2", stand_in(64, 8), 4),
        ("gemma2", stand_in(32, 16, query_pre_attn_scalar=144, attn_logit_softcapping=50.0), 2),
    ],
)
def test_stand_ins_for_gptq_deployments(tmp_path, family, shape, size):
    model = tiny_quantized.quantize(tmp_path, tiny.make(tmp_path, family, **shape), group=128)
    assert worst_error(model, split(tmp_path, size)) < 1e-4


@slow
def test_a_stand_in_for_llama_70b_quantised_as_it_loads(tmp_path):
    model = tiny.make(tmp_path, **stand_in(64, 8))
    one, four = (split(tmp_path, size, quantization="bitsandbytes") for size in (1, 4))
    assert 1e-4 < worst_error(model, four) < 0.1
    for ours, theirs in zip(four, one, strict=True):
        expected = [entry.logprob for entry in theirs.prompt_logprobs + theirs.logprobs]
        assert [e.logprob for e in ours.prompt_logprobs + ours.logprobs] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("shape", "size"),
    [(EIGHT_HEADS, 2), pytest.param(stand_in(56, 8, hidden_size=112), 8, marks=slow)],
    ids=["2", "llava-34b"],
)
def test_an_image_model_s_decoder(tmp_path, monkeypatch, shape, size):
    monkeypatch.setitem(tiny.CONFIGS, "llama", ("llama", tiny.CONFIGS["llama"][1] | shape))
    model, processor = tiny_vision.make(tmp_path, "llava_next")
    content = "What is this?", tiny_vision.picture()
    with LLM(tmp_path, tensor_parallel_size=size, **SMALL) as llm:
        (reply,) = llm.chat(tiny_vision.chat(*content), SCORED)
    expected = tiny_vision.logprobs_after(model, tiny_vision.inputs(processor, *content), reply.token_ids)
    chosen = expected[-len(reply.token_ids) - 1 : -1].gather(1, torch.tensor(reply.token_ids)[:, None])[:, 0]
    assert [entry.logprob for entry in reply.logprobs] == pytest.approx(chosen.tolist(), abs=1e-4)


def test_a_group_restarts_as_one_and_does_not_outlive_the_server(tmp_path, tiny_llama):
    install(tmp_path / "site", "faulty", dawdler="faulty_plugins:dawdler")
    env = {"PYTHONPATH": f"{tmp_path / 'site'}:{Path(__file__).parent}"}
    with serving(
        tmp_path, tiny_llama[0], "--tensor-parallel-size", 2, "--hang-timeout", 3, env=env
    ) as server:
        front, port = psutil.Process(server.process.pid), int(server.url.rpartition(":")[2])
        for connection in (one for rank in front.children() for one in rank.net_connections()):
            address = ipaddress.ip_address(connection.laddr.ip)
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback
            assert connection.laddr.port != port

        def stream():
            more = {"temperature": 1, "seed": 3, "stream": True, "extra_body": {"ignore_eos": True}}
            return server.client.completions.create(model="tiny", prompt=[5] * 9, max_tokens=90, **more)

        expected, text = "".join(chunk.choices[0].text for chunk in stream()), ""
        for number, chunk in enumerate(stream()):
            text += chunk.choices[0].text
            if number in (10, 50):
                (follower,) = set(front.children()) - {server.engine}
                follower.kill() if number == 10 else follower.suspend()
        assert text == expected
        assert "lost: rank 1 was ended by SIGKILL" in server.log
        assert "lost: it hung, with no progress for 3 s" in server.log
        ranks = front.children()
        assert len(ranks) == 2
        front.kill()
        wait_until(lambda: all(not rank.is_running() or rank.status() == "zombie" for rank in ranks), 10)


def test_a_size_that_does_not_divide_is_refused_with_those_that_would(tiny_llama):
    assert "these would: 1, 2." in refusal("plan", tiny_llama[0], "--tensor-parallel-size", 3)
