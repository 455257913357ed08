"""A real checkpoint against transformers."""

from functools import cache
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiny
from mortice import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY = SamplingParams(max_tokens=64, temperature=0, ignore_eos=True)
PROMPTS = [
    "The",
    "Once upon a time, in a village by the sea,",
    "def quicksort(items):\n",
    "SELECT name, COUNT(*) FROM",
    "1, 1, 2, 3, 5, 8, 13,",
    "La capitale de la France est",
    "日本の首都は",
    "🙂🙂🙂 what a day",
    '{"name": "Ada", "born": 1815, "known_for":',
    "Q: Why is the sky blue?\nA:",
    "Dear Sir or Madam,\n\nI am writing to complain",
    "<|im_start|>user\nName three rivers.<|im_end|>\n<|im_start|>assistant\n",
    "\\begin{theorem} Let $G$ be a finite group",
    "   \n\t\n",
    "buffalo " * 40,
    topics["assert"][:400],
    topics["assert"][:400] + " In other words,",
    topics["while"][:600],
    topics["lambda"][:250],
    topics["for"][:1100],
]


@cache
def reference(dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).eval()


@cache
def greedy_choices(tokens, prompt_length):
    """transformers' choice at each step after these tokens, up to the first near tie."""
    best = tiny.logprobs_after(reference(), list(tokens[:-1]))[prompt_length - 1 :].topk(2)
    ties = (best.values[:, 0] - best.values[:, 1] < 1e-4).nonzero()
    return best.indices[: ties[0] if len(ties) else None, 0].tolist()


def assert_greedy(completions):
    """Had an output left transformers' path, its first wrong token would differ from the choice there."""
    compared = 0
    for completion in completions:
        prompt = completion.prompt_token_ids
        expected = greedy_choices((*prompt, *completion.token_ids), len(prompt))
        assert len(completion.token_ids) == 64
        assert completion.token_ids[: len(expected)] == expected
        compared += len(expected)
    assert compared > 0.9 * 64 * len(PROMPTS)


def serve(plugin, **settings):
    return LLM(MODEL, device="cpu", dtype="float32", attention_plugin=plugin, **settings)


@pytest.mark.parametrize("plugin", ["numba", pytest.param("sdpa", marks=pytest.mark.slow)])
class TestGreedyFloat32:
    def test_alone_and_batched(self, plugin):
        with serve(plugin, prefix_cache=False, max_batch_tokens=4096) as llm:
            assert_greedy([llm.generate(prompt, GREEDY)[0] for prompt in PROMPTS])
            assert_greedy(llm.generate(PROMPTS, GREEDY))

    def test_chunked_and_from_the_prefix_cache(self, plugin):
        with serve(plugin, max_batch_tokens=37) as llm:
            assert_greedy(llm.generate(PROMPTS, GREEDY))
            again = llm.generate(PROMPTS, GREEDY)
        assert_greedy(again)
        assert [one.cached_tokens for one in again] == [
            (len(one.prompt_token_ids) - 1) // 32 * 32 for one in again
        ]

    def test_after_preemption(self, plugin):
        with serve(plugin, kv_cache_tokens=640) as llm:
            assert_greedy(llm.generate(PROMPTS, GREEDY))
            assert llm._frontend.supervisor.preemptions >= 5


@pytest.mark.parametrize("plugin", ["numba", pytest.param("sdpa", marks=pytest.mark.slow)])
def test_bfloat16_is_as_close_to_float32_as_transformers(plugin):
    params = SamplingParams(max_tokens=24, seed=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    with LLM(MODEL, device="cpu", dtype="bfloat16", attention_plugin=plugin) as llm:
        completions = llm.generate(PROMPTS, params)
    ours, theirs = [], []
    for completion in completions:
        tokens = [*completion.prompt_token_ids, *completion.token_ids]
        exact, narrow = (
            tiny.logprobs_after(reference(dtype), tokens)[range(len(tokens) - 1), tokens[1:]]
            for dtype in (torch.float32, torch.bfloat16)
        )
        reported = torch.tensor([entry.logprob for entry in completion.prompt_logprobs + completion.logprobs])
        ours.append((reported - exact).abs())
        theirs.append((narrow - exact).abs())
    ours, theirs = torch.cat(ours).mean(), torch.cat(theirs).mean()
    print(f"mean error {ours:.4f}, transformers' {theirs:.4f}")
    assert ours <= 1.25 * theirs


def test_tokens_and_text_are_transformers():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with LLM(MODEL, device="cpu") as llm:
        (reply,) = llm.chat(messages, SamplingParams(temperature=0))
        completions = llm.generate(PROMPTS, SamplingParams(max_tokens=16, temperature=2, seed=0))
    assert (
        reply.prompt_token_ids
        == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    assert (reply.text, reply.finish_reason) == ("The capital of France is Paris.", "stop")
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        assert completion.prompt_token_ids == tokenizer.encode(prompt)
        assert completion.text == tokenizer.decode(completion.token_ids, skip_special_tokens=True)


@pytest.mark.slow
def test_three_ranks():
    with serve("numba", tensor_parallel_size=3) as llm:
        assert_greedy(llm.generate(PROMPTS, GREEDY))


def test_gpt2_gives_transformers_text():
    name = "openai-community/gpt2"
    model, tokenizer = (auto.from_pretrained(name) for auto in (AutoModelForCausalLM, AutoTokenizer))
    with LLM(name, device="cpu") as llm:
        completions = llm.generate(PROMPTS[1:4], SamplingParams(max_tokens=24, temperature=0))
    for prompt, completion in zip(PROMPTS[1:4], completions, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        expected = model.generate(**inputs, max_new_tokens=24, do_sample=False, pad_token_id=0)
        assert prompt + completion.text == tokenizer.decode(expected[0], skip_special_tokens=True)
