"""The examples, installed with pip and used as their tutorial says."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import tiny
from live import install, mortice, serving
from mortice import LLM, SamplingParams

EXAMPLES = Path(__file__).parents[1] / "examples"
SCORED = SamplingParams(max_tokens=20, logprobs=0, prompt_logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, offline = tmp_path_factory.mktemp("site"), ["--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            *offline,
            "--target",
            folder,
            *EXAMPLES.glob("*_plugin"),
        ],
        check=True,
    )
    return str(folder)


def test_the_attention_example_passes_conformance(site):
    done = mortice("conformance", "--plugin", "plain", "--json", env={"PYTHONPATH": site})
    counts = json.loads(done.stdout)["plugins"]["plain"]
    assert (done.returncode, counts["failed"]) == (0, 0)
    assert counts["passed"] > 100 < counts["unsupported"]


def test_all_three_serve_together(site, tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.CONFIGS, "seed", ("seed_oss", tiny.CONFIGS["llama"][1]))
    model = tiny.make(tmp_path, "seed")
    flags = "--attention-plugin", "plain", "--scheduler", "shortest-first", "--max-batch-tokens", 1
    with serving(tmp_path, tmp_path, *flags, env={"PYTHONPATH": site}) as server:
        prompts = [tiny.prompt(length) for length in (30, 10, 20)]
        request = {
            "model": "tiny",
            "prompt": prompts,
            "max_tokens": 60,
            "echo": True,
            "logprobs": 0,
            "stream": True,
        }
        first_parts = {}
        for chunk in server.client.completions.create(**request, extra_body={"ignore_eos": True}):
            first_parts.setdefault(chunk.choices[0].index, chunk.choices[0])
    assert "is warm on plain" in server.log
    assert list(first_parts) == [1, 2, 0]
    expected = tiny.logprobs_after(model, prompts[0])[range(29), prompts[0][1:]]
    assert first_parts[0].logprobs.token_logprobs[1:30] == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_family_may_build_its_own_model(tmp_path, monkeypatch):
    install(tmp_path, "own-model", own="own_model")
    (tmp_path / "own_model.py").write_text(
        "from mortice.plugin import ModelFamily, hookimpl\n"
        "from mortice.models.families import _llama\n"
        "def build(description, weights, dtype, device):\n"
        "    from mortice.engine.startup import Decoder, LayerReader, Ranks, Shard, TorchOps\n"
        "    from mortice.planning.facts import ModelFacts\n"
        "    facts, ops = ModelFacts('granite', description, None, None), TorchOps(dtype, device)\n"
        "    class Halved(Decoder):\n"
        "        def logits(self, hidden): return super().logits(hidden) / 2\n"
        "    reader = LayerReader(facts, None, weights, ops, Shard.of(description, 0, 1))\n"
        "    return Halved(reader, ops, Ranks())\n"
        "@hookimpl\n"
        "def mortice_model_families(): return [ModelFamily(name='granite', describe=_llama, build=build)]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    changes = {"logits_scaling": 2.0, "attention_multiplier": 64**-0.5}
    monkeypatch.setitem(tiny.CONFIGS, "granite", ("granite", tiny.CONFIGS["llama"][1] | changes))
    model = tiny.make(tmp_path, "granite")
    with LLM(tmp_path) as llm:
        assert tiny.logprob_errors(model, llm.generate(tiny.prompt(40), SCORED)[0]).max() < 1e-4
