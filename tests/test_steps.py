"""Shared-prefix attention, speculation and grammars, in the real loop."""

import re

import pytest
import torch
from llguidance import LLMatcher

import tiny
from inprocess import complete, engine_for, scored
from mortice.engine.messages import Request, Vocabulary
from mortice.engine.sequence import Sequence
from mortice.engine.sharing import PrefixFinder
from mortice.engine.speculation import Guesser, Speculator

GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="not run: needs a GPU")
ON_A_GPU = pytest.param("cuda", True, id="_on_a_gpu", marks=GPU)
WAYS = pytest.mark.parametrize(("device", "overlap"), [("cpu", False), ("cpu", True), ON_A_GPU])


def watch(engine):
    """A list that gets each step and its runs."""
    steps, forward = [], engine.runner.forward
    engine.runner.forward = lambda step, runs: steps.append((step, runs)) or forward(step, runs)
    return steps


def output_errors(model, completion):
    tokens = [*completion.prompt_token_ids, *completion.token_ids]
    expected = tiny.logprobs_after(model, tokens)[len(completion.prompt_token_ids) - 1 : -1]
    chosen = expected.gather(1, torch.tensor(completion.token_ids)[:, None])[:, 0]
    return (torch.tensor([entry.logprob for entry in completion.logprobs]) - chosen).abs()


@pytest.mark.parametrize(
    ("family", "plugin"),
    [
        ("llama", "numba"),
        ("gemma2", "numba"),
        ("qwen2", "sdpa"),
        pytest.param("gemma2", "triton", id="_on_a_gpu", marks=GPU),
    ],
)
def test_shared_prefixes_are_read_once(tmp_path, family, plugin):
    model = tiny.make(tmp_path, family)
    device = "cuda" if plugin == "triton" else "cpu"
    engine = engine_for(tmp_path, device=device, attention_plugin=plugin, kv_cache_tokens=4096)
    page = engine.plan.context.page_size
    if device == "cuda":  # a model this small would never save enough
        engine.prefixes = PrefixFinder(page, 1024)
    stems = [tiny.prompt(300, seed=1), tiny.prompt(20, seed=1) + tiny.prompt(230, seed=2), []]
    prompts = [stems[i % 3] + tiny.prompt(1 + 7 * i, seed=10 + i) for i in range(13)]
    steps, completions = watch(engine), complete(engine, scored(prompts, 30, prompt_logprobs=None))
    assert ((5, 300 // page), (4, 250 // page)) in {tuple(runs) for _, runs in steps}
    assert max(output_errors(model, completion).max() for completion in completions) < 1e-4


@pytest.mark.parametrize("family", ["llama", "mistral"])
@WAYS
def test_guesses_change_nothing(tmp_path, family, device, overlap):
    model = tiny.make(tmp_path, family)
    engine = engine_for(tmp_path, device=device)
    # With few tokens to choose from, a sampled text repeats itself now and then.
    requests = (
        scored([tiny.prompt(40)], 200, top_k=2, temperature=0.05)
        + scored([[], [5]], 200, temperature=0.0)[1:]
    )
    requests[0].repetition_penalty, requests[1].repetition_penalty, requests[1].logit_bias = (
        1.1,
        1.02,
        {9: 1.0},
    )
    speculator, engine.speculator = engine.speculator, None
    plain = complete(engine, requests)
    engine.speculator, engine.overlap, steps = speculator, overlap, watch(engine)
    guessed = complete(engine, requests)
    assert [one.token_ids for one in guessed] == [one.token_ids for one in plain]
    assert max(tiny.logprob_errors(model, one).max() for one in guessed) < 1e-4
    guesses = [(chunk.guess, chunk.sequence.tokens[chunk.start]) for step, _ in steps for chunk in step]
    assert {guess == token for guess, token in guesses if guess is not None} == {True, False}
    assert sum(guess is None for guess, _ in guesses) < 2 * 200


def test_guesses_are_fewer_where_arithmetic_is_dearer(tiny_llama):
    def guesses(dtype, flops_per_byte):
        engine = engine_for(tiny_llama[0], dtype=dtype)
        sequence = Sequence(Request(id=0, seed=0, prompt=[1, 2, 3] * 8, max_tokens=20), 0, None, None)
        sequence.computed = sequence.length - 1
        return len(Speculator.for_plan(engine.plan, flops_per_byte).guess([sequence]).get(sequence, []))

    assert guesses("bfloat16", 12) > guesses("bfloat16", 3) > guesses("bfloat16", 0.5) == 0
    # A CPU may read no more for float32 weights than for bfloat16 ones.
    assert guesses("float32", 6) <= guesses("bfloat16", 6)


def test_a_guesser_follows_the_longest_match_and_learns():
    tokens = [1, 2, 3, 4, 9, 3, 4, 8, 1, 2, 3, 4]
    guesser = Guesser(tokens)
    (first, chance), (second, _), *_ = guesser.guesses()
    assert (first, second) == (9, 3)
    for token in range(100, 120):
        for known in token, 1, 2, 3, 4:
            tokens.append(known)
            guesses = list(guesser.guesses())
    assert guesses[0][1] < chance / 4


@WAYS
def test_a_grammar_holds_beside_free_requests_and_after_a_restart(tiny_llama, device, overlap):
    engine, tokenizer, pattern = (
        engine_for(tiny_llama[0], device=device),
        tiny.tokenizer(),
        r"(yes|no): [a-z]{20}!",
    )
    engine.overlap = overlap
    vocabulary = Vocabulary(tokenizer.backend_tokenizer.to_str(), tiny.VOCABULARY, [2])
    fields = {"grammar": LLMatcher.grammar_from_regex(pattern), "stop_token_ids": frozenset([2])}
    requests = scored([tiny.prompt(5 + 30 * i) for i in range(4)], 40, **fields)
    free = Request(id=8, prompt=[7], max_tokens=40)
    broken = Request(id=9, prompt=[7], max_tokens=40, grammar=LLMatcher.grammar_from_regex("("))
    *held, beside, failed = complete(engine, [*requests, free, broken], vocabulary)
    assert all(re.fullmatch(pattern, tokenizer.decode(one.token_ids[:-1])) for one in held)
    assert {one.finish_reason for one in held} == {"stop"}
    assert (failed.finish_reason, failed.token_ids) == ("grammar failed", [])
    assert beside.token_ids == complete(engine, [free])[0].token_ids
    requests[1].output = held[1].token_ids[:6]
    assert complete(engine, requests[1:2])[0].token_ids == held[1].token_ids[6:]
