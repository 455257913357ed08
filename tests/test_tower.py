"""An image encoder's attention, through a plugin."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from mortice.engine.tower import TowerAttention
from mortice.errors import ProbeFailure
from mortice.planning.devices import local_device
from mortice.plugin.trial import TOLERANCE, relative_error
from mortice.registry import Registry

PLAN = SimpleNamespace(dtype="float32", device=local_device("cpu"), context=SimpleNamespace(page_size=32))


def tower(runs, factor=1.0):
    """Its plugin counts its runs, and multiplies its results."""
    numba = Registry().attention["numba"]

    def create(spec, limits):
        kernel = numba.create(spec, limits)

        def run(q, k_cache, v_cache, layer, out, lse=None):
            runs.append(len(q))
            kernel.run(q, k_cache, v_cache, layer, out, lse)
            out *= factor

        return SimpleNamespace(plan=kernel.plan, run=run)

    return TowerAttention(PLAN, replace(numba, factory=create), {})


@pytest.mark.parametrize(
    ("length", "asked", "taken"),
    [
        (64, {}, True),
        (77, {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": 0.3}, True),
        (77, {"is_causal": True}, False),
        (77, {"attn_mask": torch.arange(77)[None] % 3 > 0}, False),
    ],
)
def test_it_takes_only_unmasked_calls_and_gives_torchs_result(length, asked, taken):
    qkv, runs = (
        torch.randn(3, 2, length, 3, 24, generator=torch.Generator().manual_seed(0)).transpose(2, 3),
        [],
    )
    with tower(runs):
        got = F.scaled_dot_product_attention(*qkv, **asked)
    assert relative_error(got, F.scaled_dot_product_attention(*qkv, **asked)) < TOLERANCE["float32"]
    assert runs.count(length) == 2 * taken


def test_a_wrong_plugin_is_caught_before_it_encodes():
    with pytest.raises(ProbeFailure, match="in the image encoder, its output is off"), tower([], factor=1.01):
        F.scaled_dot_product_attention(*torch.randn(3, 1, 2, 50, 16))
