"""The kernel compiles for every card, and each tile that it can choose fits that card's shared memory."""

import re
from dataclasses import replace
from functools import cache
from itertools import product

import pytest

from mortice.plugin import AttentionSpec, Device, KernelLimits
from mortice_attention_triton import CAPABILITIES
from mortice_attention_triton.kernel import Launcher
from mortice_attention_triton.program import attend
from mortice_attention_triton.tiles import Card, decode_tile, prefill_tile
from triton_targets import FAMILIES, SHARED_BYTES, Launch, cases

LIMITS = KernelLimits(device=Device("cpu", "CPU", 0), max_sequences=1, max_tokens=1, max_pages=1)
HALF = AttentionSpec(
    num_heads=32, num_kv_heads=2, head_dim=128, dtype="float16", kv_dtype="float16", page_size=16, scale=0.1
)
SINGLE = replace(HALF, dtype="float32", kv_dtype="float32")
FEATURES = {"window": 100, "soft_cap": 30.0, "alibi": True, "sinks": True, "lse": True}


def card(capability):
    return Card(capability, SHARED_BYTES[capability], multiprocessors=1)


def launch(spec, capability, tile):
    launcher = Launcher(spec, LIMITS, card(capability), tile, queries=1)
    return Launch(capability, attend, *launcher.example_arguments(), **launcher.options)


@cache
def geometries(base):
    pairs = product(CAPABILITIES.supports[0].head_dims, (*range(1, 17), 128))
    return [replace(base, head_dim=head_dim, num_heads=2 * group) for head_dim, group in pairs]


def choices(family, base):
    """Each tile that any spec gets on any of the cards, with the largest such spec and the smallest card."""
    cards = [card(one) for one in sorted(FAMILIES[family], key=SHARED_BYTES.get, reverse=True)]
    return {
        choose(spec, one): (spec, one.capability)
        for one, spec, choose in product(cards, geometries(base), (decode_tile, prefill_tile))
    }


@pytest.mark.parametrize("base", [HALF, SINGLE], ids=lambda spec: spec.dtype)
@pytest.mark.parametrize("family", cases(FAMILIES))
def test_every_tile_fits(family, base):
    for tile, (spec, capability) in choices(family, base).items():
        code = launch(spec, capability, tile).allocate()
        if capability >= 80 and spec.dtype != "float32":
            assert "nvidia_mma" in code or "tc_gen5_mma" in code
            assert "async_copy_global_to_local" in code, "keys and values are not pipelined"


@pytest.mark.parametrize("family", [family for family, cards in FAMILIES.items() if len(cards) > 1])
def test_a_family_s_cards_get_the_same_layouts(family):
    tile = prefill_tile(HALF, card(family))
    codes = {re.sub(r"cuda:\d+", "", launch(HALF, one, tile).allocate()) for one in FAMILIES[family]}
    assert len(codes) == 1


@pytest.mark.parametrize("capability", cases(SHARED_BYTES))
def test_every_feature_compiles_to_machine_code(capability):
    dtype = "bfloat16" if capability >= 80 else "float16"
    cache = "float8_e4m3fn" if capability >= 89 else dtype
    for spec, choose in (
        (HALF, decode_tile),
        (replace(HALF, dtype=dtype, kv_dtype=cache, **FEATURES), prefill_tile),
        (replace(SINGLE, num_heads=2, head_dim=80, soft_cap=30.0, lse=True, causal=False), decode_tile),
    ):
        ptx = launch(spec, capability, choose(spec, card(capability))).compile().asm["ptx"]
        assert "tf32" not in ptx
        assert ("griddepcontrol.wait" in ptx) == (capability >= 90)
        if capability >= 80 and spec.dtype != "float32":
            assert "mma" in ptx
            assert "cp.async.cg" in ptx, "keys and values are not pipelined in 16-byte pieces"


def test_stopping_early_finds_the_shared_memory_of_the_whole_compilation(monkeypatch):
    one = launch(HALF, 90, decode_tile(HALF, card(90)))
    needed = one.compile().metadata.shared
    monkeypatch.setitem(SHARED_BYTES, 90, needed - 1)
    with pytest.raises(AssertionError, match=f"needs {needed} bytes"):
        one.allocate()
