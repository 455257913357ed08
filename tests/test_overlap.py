"""A GPU's way of stepping, run on the CPU: a step in flight, and padding up to a graph's size."""

import pytest
import torch
import transformers

import tiny
from mortice.engine.messages import Request, Start
from mortice.engine.probe import prove_attention, prove_ops
from mortice.engine.startup import build_engine
from mortice.planning.devices import local_device
from mortice.planning.facts import ModelFacts
from mortice.planning.plan import make_plan
from mortice.registry import Registry
from mortice.settings import Settings

REQUESTS = [
    Request(
        id=i,
        prompt=tiny.prompt(3 + 11 * i, seed=i % 3),
        max_tokens=70 - 6 * i,
        temperature=i % 2,
        seed=i,
        frequency_penalty=0.5 * (i % 3),
        logprobs=i % 2 or None,
        prompt_logprobs=0 if i == 5 else None,
        stop_token_ids=frozenset(range(3 * i)),
    )
    for i in range(11)
]


class Replays:
    """Like a graph, it reads only the tensors that it was captured with."""

    def __init__(self, runner):
        self.runner, self.captured, self.count = runner, runner._prepare([], 8), 0

    def size_for(self, sequences):
        return 8 if sequences <= 8 else None

    def forward(self, batch):
        self.count += 1
        self.runner.attention.plan(self.captured)
        return self.runner._forward(self.captured)


@torch.inference_mode()
def run(folder, overlap, graphs):
    registry = Registry()
    facts = ModelFacts.read(transformers.AutoConfig.from_pretrained(folder), registry)
    plan = make_plan(
        facts,
        local_device("cpu"),
        Settings.load(model="any", graphs=False, kv_cache_tokens=384, max_batch_tokens=50),
        registry,
    )
    start, announce = Start(plan, None, {}, "fcfs", True), lambda stage: None
    kernels = prove_attention(start, registry, announce)
    ops = prove_ops(plan, kernels, announce)
    engine, _ = build_engine(start, [str(folder / "model.safetensors")], kernels, ops, registry, announce)
    engine.overlap, engine.runner.graphs = overlap, Replays(engine.runner) if graphs else None
    outputs = {request.id: [] for request in REQUESTS}
    for progress in engine.run(REQUESTS):
        scored = [*(progress.prompt_logprobs or []), *filter(None, [progress.logprobs])]
        outputs[progress.id] += [entry.logprob for entry in scored] + [progress.token] * (
            progress.token is not None
        )
    assert engine.scheduler.preemptions
    assert not graphs or engine.runner.graphs.count > 50
    return outputs


@pytest.mark.parametrize("graphs", [False, True])
def test_overlapped_steps_give_what_plain_ones_do(tiny_llama, graphs):
    expected = run(tiny_llama[0], overlap=False, graphs=False)
    for request_id, output in run(tiny_llama[0], overlap=True, graphs=graphs).items():
        assert output == pytest.approx(expected[request_id], abs=1e-4)
