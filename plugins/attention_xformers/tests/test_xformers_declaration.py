import subprocess
import sys
from dataclasses import replace

import pytest

from mortice.plugin import AttentionSpec, Device, KernelLimits, MorticeError
from mortice_attention_xformers import CAPABILITIES, mortice_attention_backends

SPEC = AttentionSpec(
    num_heads=28, num_kv_heads=4, head_dim=80, dtype="float32", kv_dtype="float32", page_size=16, scale=0.1
)


def test_the_declaration_loads_without_torch_or_xformers():
    script = (
        "import sys; sys.modules.update(torch=None, xformers=None)\n"
        "from mortice_attention_xformers import mortice_attention_backends as hook; print(hook()[0].name)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "xformers\n"


@pytest.mark.parametrize(
    ("capability", "changes", "reasons"),
    [
        (50, {"window": 9}, []),
        (90, {"dtype": "bfloat16", "kv_dtype": "bfloat16"}, []),
        (75, {"dtype": "bfloat16", "kv_dtype": "bfloat16"}, ["dtype bfloat16"]),
        (100, {}, ["device cuda sm100"]),
        (80, {"head_dim": 100}, ["head dim 100"]),
        (80, {"alibi": True, "sinks": True, "soft_cap": 30.0}, ["ALiBi", "sinks", "soft cap"]),
    ],
)
def test_refusals(capability, changes, reasons):
    refusals = CAPABILITIES.refusals(replace(SPEC, **changes), Device("cuda", "card", 0, capability))
    assert [refusal.partition(" (")[0] for refusal in refusals] == reasons


def test_any_option_is_an_error():
    card = Device("cuda", "card", 0, 80)
    limits = KernelLimits(device=card, max_sequences=1, max_tokens=1, max_pages=1, options={"op": "flash"})
    with pytest.raises(MorticeError, match="xformers has no options, but was given op"):
        mortice_attention_backends()[0].create(SPEC, limits)
