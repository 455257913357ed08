"""Loading takes little more memory than the loaded weights. Also a program, as the peak is a process's."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def peak_over_weights(name, **settings):
    import torch

    from mortice.cli.plan import plan_for
    from mortice.engine.messages import Start
    from mortice.engine.probe import prove_attention, prove_ops
    from mortice.engine.startup import load_worker
    from mortice.models.ranks import Ranks
    from mortice.models.weights import _malloc_trim
    from mortice.registry import Registry
    from mortice.server.checkpoint import Checkpoint
    from mortice.settings import Settings

    settings, registry = Settings.load(model=name, device="cpu", **settings), Registry()
    plan, files = plan_for(settings, registry), Checkpoint(settings).weight_files()
    with torch.inference_mode():
        kernels = prove_attention(Start(plan, None, {}, "fcfs", True), registry, lambda stage: None)
        ops = prove_ops(plan, kernels, lambda stage: None)
        if plan.quantization:  # so that compiling the search does not count
            from mortice.models.rounding import quantize

            quantize("", torch.ones(1, 64), (slice(0, 1), slice(0, 64)), plan.quantization.code_bits, 64)
        _malloc_trim(0)  # or loading would be credited with what the probes have freed
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        load_worker(plan, files, kernels, ops, registry, Ranks())
    held = 12 / 16 if plan.dtype == "bfloat16" and not plan.quantization else 1
    return (resident("VmHWM") - before) / (held * plan.memory.weights)


@pytest.mark.parametrize(
    "arguments",
    [
        ["HuggingFaceTB/SmolLM2-135M-Instruct", "quantization=int4"],
        pytest.param(["HuggingFaceTB/SmolLM2-135M-Instruct"], marks=pytest.mark.slow),
        pytest.param(["openai-community/gpt2"], marks=pytest.mark.slow),
        pytest.param(["openai-community/gpt2", "dtype=bfloat16"], marks=pytest.mark.slow),
    ],
)
def test_the_peak_is_near_the_loaded_weights(arguments):
    done = subprocess.run([sys.executable, __file__, *arguments], capture_output=True, text=True, check=True)
    print(done.stdout)
    assert 0.95 < float(done.stdout) < 1.3


if __name__ == "__main__":
    print(peak_over_weights(sys.argv[1], **dict(one.split("=") for one in sys.argv[2:])))
