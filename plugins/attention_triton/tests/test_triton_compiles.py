"""The kernel compiles for every card, and fits its shared memory, at the largest tile of each kind."""

from dataclasses import replace

import pytest

from mortice.plugin import AttentionSpec, Device, KernelLimits
from mortice_attention_triton import CAPABILITIES
from mortice_attention_triton.kernel import Launcher
from mortice_attention_triton.program import attend
from mortice_attention_triton.tiles import Card, decode_tile, prefill_tile
from triton_targets import SHARED_BYTES, compile_for

LIMITS = KernelLimits(device=Device("cpu", "CPU", 0), max_sequences=1, max_tokens=1, max_pages=1)
HALF = AttentionSpec(
    num_heads=32, num_kv_heads=2, head_dim=128, dtype="float16", kv_dtype="float16", page_size=16, scale=0.1
)
SINGLE = replace(HALF, dtype="float32", kv_dtype="float32")
FEATURES = {"window": 100, "soft_cap": 30.0, "alibi": True, "sinks": True, "lse": True}
SPECS = [
    *(replace(HALF, head_dim=head_dim) for head_dim in (64, 128, 256, 512)),
    replace(HALF, dtype="bfloat16", kv_dtype="float8_e4m3fn", **FEATURES),
    replace(SINGLE, head_dim=80, **FEATURES),
    replace(SINGLE, head_dim=512, causal=False),
]


def compiled(spec, capability, choose):
    card = Card(capability, SHARED_BYTES[capability], multiprocessors=1)
    launcher = Launcher(spec, LIMITS, card, choose(spec, card), queries=1)
    return compile_for(capability, attend, *launcher.example_arguments(), **launcher.options)


@pytest.mark.parametrize("choose", [decode_tile, prefill_tile])
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_tile_compiles_and_fits(capability, choose):
    specs = [spec for spec in SPECS if not CAPABILITIES.refusals(spec, Device("cuda", "card", 0, capability))]
    for spec in specs:
        ptx = compiled(spec, capability, choose).asm["ptx"]
        assert "tf32" not in ptx
        assert ("griddepcontrol.wait" in ptx) == (capability >= 90)
        if capability >= 80 and spec.dtype != "float32":
            assert "mma" in ptx
            assert "cp.async.cg" in ptx, "keys and values are not pipelined in 16-byte pieces"
