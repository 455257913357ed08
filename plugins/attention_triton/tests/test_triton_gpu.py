"""What the interpreter cannot show. `mortice conformance --plugin triton` runs all of the suite."""

import pytest
import torch

from mortice.planning.devices import local_device
from mortice.plugin import AttentionSpec, KernelLimits
from mortice.plugin.trial import Trial, fault
from mortice_attention_triton import CAPABILITIES, mortice_attention_backends
from mortice_conformance.testing import conformance_tests

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SPEC = AttentionSpec(
    num_heads=12, num_kv_heads=2, head_dim=128, dtype="float16", kv_dtype="float16", page_size=16, scale=0.09
)

test_conformance = conformance_tests("triton", "graphs/*/float16", "overlap/*/float16", device="cuda")


@pytest.fixture
def kernel():
    limits = KernelLimits(device=local_device("cuda"), max_sequences=32, max_tokens=512, max_pages=512)
    return mortice_attention_backends()[0].create(SPEC, limits)


def test_merges_never_see_the_parts_of_an_earlier_launch_on_a_gpu(kernel):
    trials = [Trial.draw(SPEC, [(1, 6000), (1, 900), (9, 4000)], seed) for seed in range(2)]
    steps = [trial.paged(CAPABILITIES, local_device("cuda")) for trial in trials]
    outputs = [steps[turn % 2].run(kernel) for turn in range(400)]
    for trial, first in zip(trials, outputs, strict=False):
        assert fault(SPEC.dtype, first, trial.expected()) is None
    assert all(torch.equal(out, outputs[turn % 2][0]) for turn, (out, _) in enumerate(outputs))


def test_nothing_is_compiled_after_create_on_a_gpu(kernel, monkeypatch):
    from triton import knobs

    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **event: compiled.append(event["repr"]))
    for lengths in ([(1, 1)], [(1, 256)] * 16, [(16, 16)], [(1, 33), (130, 700), (2, 5)]):
        Trial.draw(SPEC, lengths).paged(CAPABILITIES, local_device("cuda")).run(kernel)
    assert compiled == []
