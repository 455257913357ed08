"""Sampling parameters through the engine, against transformers and OpenAI's formulas."""

import json
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

import tiny
from mortice import LLM, EngineError, RequestError, SamplingParams

PROMPT = tiny.prompt(70)
BASE = SamplingParams(max_tokens=30, temperature=0, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny_llama):
    # Small enough that the batches below are chunked and preempted.
    with LLM(tiny_llama[0], kv_cache_tokens=320, max_batch_tokens=48) as llm:
        yield llm


def by_the_book(model, prompt, params):
    output = []
    for _ in range(params.max_tokens):
        with torch.inference_mode():
            tokens = torch.tensor([prompt + output])
            logits = RepetitionPenaltyLogitsProcessor(params.repetition_penalty or 1.0)(
                tokens, model(tokens).logits[:, -1]
            )[0]
            for token, count in Counter(output).items():
                logits[token] -= count * params.frequency_penalty + params.presence_penalty
            for token, bias in params.logit_bias.items():
                logits[token] += bias
        output.append(int(logits.argmax()))
    return output


def test_penalties_and_biases_hold_for_each_request_of_a_batch(llm, tiny_llama):
    favoured = {5: 4.0, 6: 3.5, 7: 3}
    each = [
        BASE,
        replace(BASE, repetition_penalty=1.8),
        replace(BASE, repetition_penalty=0.5),
        replace(BASE, logit_bias=favoured),
        replace(BASE, logit_bias=favoured, frequency_penalty=0.4),
        replace(BASE, logit_bias=favoured, presence_penalty=1.5),
        replace(BASE, presence_penalty=-2, frequency_penalty=0.3, repetition_penalty=1.1),
    ]
    outputs = [one.token_ids for one in llm.generate([PROMPT[:30]] * len(each), each)]
    assert outputs == [by_the_book(tiny_llama[1], PROMPT[:30], params) for params in each]
    assert len({tuple(output) for output in outputs}) == len(each)


def test_a_seed_gives_the_same_tokens_in_any_batch(llm):
    seeded = replace(BASE, temperature=1.0, top_p=0.95, seed=7, presence_penalty=0.5, max_tokens=60)
    alone = llm.generate(PROMPT, seeded)[0].token_ids
    others = [tiny.prompt(20 + i, seed=i + 1) for i in range(6)]
    mixed = llm.generate(
        [*others, PROMPT, PROMPT], [replace(seeded, seed=None)] * 6 + [seeded, replace(seeded, seed=8)]
    )
    assert llm._frontend.supervisor.preemptions
    assert mixed[-2].token_ids == alone != mixed[-1].token_ids
    assert len({tuple(one.token_ids) for one in llm.generate([PROMPT] * 3, replace(seeded, seed=None))}) == 3


def test_draws_follow_the_model_s_distribution(llm, tiny_llama):
    draws = 3000
    params = [SamplingParams(max_tokens=1, temperature=0.5, top_k=6, seed=seed) for seed in range(draws)]
    counts = Counter(one.token_ids[0] for one in llm.generate([PROMPT[:3]] * draws, params))
    best = tiny.logprobs_after(tiny_llama[1], PROMPT[:3])[-1].topk(6)
    expected = dict(
        zip(best.indices.tolist(), ((best.values / 0.5).softmax(0) * draws).tolist(), strict=True)
    )
    assert counts.keys() == expected.keys()
    assert (
        sum((counts[token] - mean) ** 2 / mean for token, mean in expected.items()) < 20.5
    )  # chi-squared, p = 0.001


@pytest.mark.parametrize("change", [{"temperature": 9e-6}, {"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}])
def test_what_leaves_one_token_is_greedy(llm, change):
    sharp = replace(BASE, **{"temperature": 3.0} | change)
    assert llm.generate(PROMPT, sharp)[0].token_ids == llm.generate(PROMPT, BASE)[0].token_ids


def test_logprobs_are_the_model_s_own_with_alternatives(llm, tiny_llama):
    params = replace(BASE, max_tokens=5, temperature=2, logit_bias={9: 50}, logprobs=3, prompt_logprobs=2)
    first, second = llm.generate([PROMPT, PROMPT], [params, replace(params, logprobs=1, prompt_logprobs=0)])
    assert tiny.logprob_errors(tiny_llama[1], first).max() < 1e-4
    best = tiny.logprobs_after(tiny_llama[1], PROMPT + first.token_ids).topk(3).indices.tolist()
    assert [[token for token, _ in entry.top] for entry in first.logprobs] == best[69:74]
    assert [[token for token, _ in entry.top] for entry in first.prompt_logprobs] == [
        row[:2] for row in best[:69]
    ]
    assert {len(entry.top) for entry in second.logprobs} == {1}


def test_a_prompt_is_scored_after_a_prefix_hit_and_with_no_output(llm, tiny_llama):
    llm.generate(PROMPT, BASE)
    assert llm.generate(PROMPT, BASE)[0].cached_tokens == 64
    (scored,) = llm.generate(PROMPT, SamplingParams(max_tokens=0, prompt_logprobs=0))
    assert (scored.token_ids, scored.finish_reason) == ([], "length")
    assert tiny.logprob_errors(tiny_llama[1], scored).max() < 1e-4


def test_prompt_scores_survive_preemption(llm, tiny_llama):
    params = replace(BASE, max_tokens=80, logprobs=0, prompt_logprobs=0)
    for completion in llm.generate([tiny.prompt(60, seed) for seed in range(10, 16)], params):
        assert tiny.logprob_errors(tiny_llama[1], completion).max() < 1e-4


def test_stops(llm):
    (whole,) = llm.generate(
        PROMPT, replace(BASE, logit_bias=dict.fromkeys(range(300, 523), 9), frequency_penalty=1)
    )
    params = replace(BASE, logit_bias=dict.fromkeys(range(300, 523), 9), frequency_penalty=1)
    stop = whole.text[20:27]
    (cut,) = llm.generate(PROMPT, replace(params, stop=["never this", stop]))
    assert (cut.text, cut.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    (cut,) = llm.generate(PROMPT, replace(params, stop_token_ids=[whole.token_ids[0]]))
    assert (cut.text, cut.token_ids, cut.finish_reason) == ("", whole.token_ids[:1], "stop")
    at_once = replace(BASE, logit_bias={2: 100}, max_tokens=3)
    assert llm.generate(PROMPT, at_once)[0].token_ids == [2, 2, 2]
    assert llm.generate(PROMPT, replace(at_once, ignore_eos=False))[0].token_ids == [2]


def test_output_may_fill_the_context_and_no_more(llm):
    (full,) = llm.generate(tiny.prompt(315), replace(BASE, max_tokens=None))
    assert (len(full.token_ids), full.finish_reason) == (5, "length")
    with pytest.raises(RequestError, match="at most 5"):
        llm.generate(tiny.prompt(315), replace(BASE, max_tokens=6))


def test_python_arguments_of_the_wrong_kind_are_named(llm):
    for wrong in {"stop": None}, {"stop": [1]}, {"stop": iter("a")}, {"logit_bias": None}, {"priority": None}:
        with pytest.raises(RequestError, match=next(iter(wrong))):
            SamplingParams(**wrong)
    for call, arguments in (
        (llm.generate, [["a", None]]),
        (llm.generate, ["a", {"top_k": 1}]),
        (llm.chat, ["hi"]),
        (llm.chat, [{"role": "user"}]),
    ):
        with pytest.raises(RequestError, match="must be"):
            call(*arguments)
    expected = llm.generate(PROMPT[:5], BASE)[0].token_ids
    for prompts in torch.tensor(PROMPT[:5]), torch.tensor([PROMPT[:5]]).numpy(), iter([PROMPT[:5]]):
        assert [one.token_ids for one in llm.generate(prompts, BASE)] == [expected]


def test_generation_config_gives_the_defaults(llm, tiny_llama, tmp_path):
    greedy = llm.generate(PROMPT, replace(BASE, repetition_penalty=1.5))[0].token_ids
    shutil.copytree(tiny_llama[0], tmp_path, dirs_exist_ok=True)
    defaults = {
        "do_sample": True,
        "top_k": 1,
        "repetition_penalty": 1.5,
        "eos_token_id": [1, greedy[6]],
        "max_new_tokens": 12,
    }
    (tmp_path / "generation_config.json").write_text(json.dumps(defaults))
    with LLM(tmp_path) as configured:
        assert configured.generate(PROMPT)[0].token_ids == greedy[:7]
        assert configured.generate(PROMPT, SamplingParams(ignore_eos=True))[0].token_ids == greedy[:12]
        assert configured.generate(PROMPT, SamplingParams(top_k=0, seed=0))[0].token_ids != greedy[:7]
    with pytest.raises(EngineError, match="closed"):
        configured.generate(PROMPT)


def test_an_overflow_fails_its_own_request_alone(tmp_path):
    from safetensors.torch import load_file, save_file

    tiny.make(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    weights["model.embed_tokens.weight"][0] = 1e6  # infinite in float16
    save_file(weights, tmp_path / "model.safetensors")
    with LLM(tmp_path, dtype="float16", kv_cache_tokens=128) as llm:
        params = replace(BASE, logit_bias={0: -100})
        before = llm.generate(PROMPT, params)[0].token_ids
        with pytest.raises(EngineError, match=r"not finite in float16.*--dtype float32"):
            llm.generate([*PROMPT[:40], 0, *PROMPT[:40]], params)
        assert llm.generate(PROMPT, params)[0].token_ids == before


def test_the_engine_is_given_long_prompts_a_few_at_a_time(llm, monkeypatch):
    monkeypatch.setattr("mortice.server.supervisor.TOKENS_AT_A_TIME", 100)
    process, sizes = llm._frontend.supervisor.engine.process, []
    send = process.send
    monkeypatch.setattr(process, "send", lambda work: sizes.append(len(work.add)) or send(work))
    completions = llm.generate([tiny.prompt(60)] * 9, SamplingParams(max_tokens=3, ignore_eos=True))
    assert ([len(one.token_ids) for one in completions], max(sizes), sum(sizes)) == ([3] * 9, 2, 9)
