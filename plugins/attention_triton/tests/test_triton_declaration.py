import subprocess
import sys
from dataclasses import replace

import pytest

from mortice.plugin import AttentionSpec, Device, KernelLimits
from mortice_attention_triton import CAPABILITIES, mortice_attention_backends

SPEC = AttentionSpec(
    num_heads=28, num_kv_heads=4, head_dim=80, dtype="float16", kv_dtype="float16", page_size=16, scale=0.1
)
CPU = Device("cpu", "CPU", 0)


def card(capability):
    return Device("cuda", "card", 0, capability)


def test_the_declaration_loads_without_torch_or_triton():
    script = (
        "import sys; sys.modules.update(torch=None, triton=None)\n"
        "from mortice_attention_triton import mortice_attention_backends as hook; print(hook()[0].name)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "triton\n"


@pytest.mark.parametrize(
    ("capability", "changes", "reasons"),
    [
        (70, {"window": 9, "alibi": True, "sinks": True, "soft_cap": 30.0}, []),
        (61, {}, ["device cuda sm61"]),
        (75, {"dtype": "bfloat16", "kv_dtype": "bfloat16"}, ["dtype bfloat16"]),
        (86, {"kv_dtype": "float8_e4m3fn"}, ["fp8 cache"]),
        (89, {"kv_dtype": "float8_e4m3fn"}, []),
        (120, {"head_dim": 513}, ["head dim 513"]),
    ],
)
def test_refusals(capability, changes, reasons):
    refusals = CAPABILITIES.refusals(replace(SPEC, **changes), card(capability))
    assert [refusal.partition(" (")[0] for refusal in refusals] == reasons


def test_the_cpu_is_declared_only_for_the_interpreter_and_is_never_chosen(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert mortice_attention_backends()[0].capabilities.refusals(SPEC, CPU)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    (backend,) = mortice_attention_backends()
    assert not backend.capabilities.refusals(SPEC, CPU)
    assert [backend.priority(device) for device in (CPU, card(75), card(80))] == [None, 10, 100]


def test_any_option_is_an_error():
    limits = KernelLimits(device=card(80), max_sequences=1, max_tokens=1, max_pages=1, options={"keys": "32"})
    with pytest.raises(ValueError, match="triton has no options, but was given keys"):
        mortice_attention_backends()[0].create(SPEC, limits)
