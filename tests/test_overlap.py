"""A GPU's way of stepping, run on the CPU: a step in flight, and padding up to a graph's size."""

import pytest
import torch

import tiny
from inprocess import complete, engine_for
from mortice.engine.messages import Request
from mortice.engine.packing import padding_only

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

    def __init__(self, worker, groups):
        self.worker, self.captured, self.count = worker, worker._prepare(padding_only(8, groups)), 0

    def size_for(self, sequences, plain):
        return 8 if sequences <= 8 and plain else None

    def logits(self, batch, sequences):
        self.count += 1
        self.worker.attention.plan(self.captured)
        return self.worker._model.logits(self.worker._run(self.captured)[:sequences])


def run(folder, overlap, graphs):
    engine = engine_for(folder, graphs=False, kv_cache_tokens=192, max_batch_tokens=50, speculation=overlap)
    engine.overlap, worker = overlap, engine.runner.worker
    with torch.inference_mode():
        worker.graphs = Replays(worker, len(engine.plan.context.groups)) if graphs else None
    completions = complete(engine, REQUESTS)
    assert engine.scheduler.preemptions
    assert not graphs or worker.graphs.count > 50
    return [
        [entry.logprob for entry in one.prompt_logprobs + one.logprobs] + one.token_ids for one in completions
    ]


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_overlapped_steps_give_what_plain_ones_do(tmp_path, family):
    tiny.make(tmp_path, family)
    expected = run(tmp_path, overlap=False, graphs=False)
    for graphs in False, True:
        for output, plain in zip(run(tmp_path, overlap=True, graphs=graphs), expected, strict=True):
            assert output == pytest.approx(plain, abs=1e-4)
