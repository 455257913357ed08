"""A quantised checkpoint through the whole engine, where the probe or a graph could turn the kernels off."""

import pytest
import torch

import tiny
import tiny_quantized
from mortice import LLM, SamplingParams

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="not run: needs a GPU")


@pytest.mark.parametrize(("dtype", "allowed"), [("float32", 1e-3), ("float16", 0.02)])
@pytest.mark.parametrize("graphs", [True, False])
def test_gptq_on_a_gpu(tmp_path, dtype, allowed, graphs):
    model = tiny_quantized.quantize(tmp_path, tiny.make(tmp_path), method="gptq", group=32, act_order=True)
    scored = SamplingParams(
        max_tokens=24, temperature=1, seed=1, logprobs=0, prompt_logprobs=0, ignore_eos=True
    )
    prompts = [tiny.prompt(length, seed=length) for length in (1, 17, 70)]
    with LLM(tmp_path, dtype=dtype, graphs=graphs, kv_cache_tokens=2048, max_sequences=8) as llm:
        assert not [note for note in llm.plan.notes if "Running without" in note]
        completions = llm.generate(prompts, scored) + llm.generate(prompts[1], scored)
    assert max(tiny.logprob_errors(model, completion).max() for completion in completions) < allowed
