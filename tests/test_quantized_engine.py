"""Quantised weights through the whole engine."""

import json

import numpy as np
import pytest
import torch
from transformers.pytorch_utils import Conv1D

import tiny
import tiny_quantized
from inprocess import complete, engine_for, scored
from mortice.engine.messages import Request
from mortice.models.rounding import quantize
from mortice.planning.quantization import ON_LOAD
from tiny_quantized import CHECKPOINTS, NAMES, TOKENS, TOLERANCES


@pytest.mark.parametrize("name", NAMES)
def test_a_tools_checkpoint_gives_that_tools_log_probabilities(name):
    expected = torch.from_numpy(np.load(CHECKPOINTS / name / "logits.npy")).log_softmax(-1)
    engine = engine_for(CHECKPOINTS / name, dtype="float32")
    request = Request(id=0, seed=0, prompt=TOKENS, max_tokens=1, logprobs=32, prompt_logprobs=32)
    (completion,) = complete(engine, [request])
    entries = completion.prompt_logprobs + completion.logprobs
    found = torch.tensor([[logprob for _, logprob in sorted(entry.top)] for entry in entries])
    assert (found - expected).abs().max() < max(TOLERANCES[name], 1e-3)


def assert_matches(model, engine):
    for completion in complete(engine, scored([tiny.prompt(70), tiny.prompt(5, 1)], 8)):
        assert tiny.logprob_errors(model, completion).max() < 1e-3


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"act_order": True, "lm_head": True}),
        ("gemma2", {"bits": 8, "group": -1, "checkpoint_format": "gptq_v2"}),
        ("llama", {"dynamic": {"-:.*0.mlp.up_proj": {}, "+:.*v_proj": {"bits": 8, "group_size": 48}}}),
        ("bloom", {"method": "awq"}),
        ("phi3", {"method": "awq", "group": 8}),
        ("gpt2", {"act_order": True}),
    ],
)
def test_families_match_transformers_on_the_same_weights(family, options, tmp_path):
    model = tiny_quantized.quantize(tmp_path, tiny.make(tmp_path, family), **options)
    assert_matches(model, engine_for(tmp_path))


@pytest.mark.parametrize(("family", "method"), [("llama", "int4"), ("gpt2", "int8")])
def test_on_load_quantises_the_layers_and_not_the_head(family, method, tmp_path):
    model, form = tiny.make(tmp_path, family), ON_LOAD[method]
    for name, layer in model.base_model.named_modules():
        if isinstance(layer, torch.nn.Linear | Conv1D):
            weight = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
            whole = tuple(slice(0, size) for size in weight.shape)
            weight.copy_(quantize(name, weight, whole, form.code_bits, form.group).dense())
    assert_matches(model, engine_for(tmp_path, quantization=method))


def test_a_quantised_config_alone_serves_random_weights(tmp_path):
    config = json.loads((CHECKPOINTS / "gptqmodel-v2-dynamic/config.json").read_text())
    config["quantization_config"]["desc_act"] = True
    (tmp_path / "config.json").write_text(json.dumps(config))
    engine = engine_for(tmp_path, load_format="dummy", dtype="float32")
    (completion,) = complete(engine, scored([TOKENS], 1))
    assert all(-6 < entry.logprob < -1 for entry in completion.prompt_logprobs + completion.logprobs)
    assert len(completion.token_ids) == 1
