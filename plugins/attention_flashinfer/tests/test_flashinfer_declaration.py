import subprocess
import sys
from dataclasses import replace

import pytest

from mortice.plugin import AttentionSpec, Device, MorticeError
from mortice_attention_flashinfer import CAPABILITIES
from mortice_attention_flashinfer.choice import choose

SPEC = AttentionSpec(
    num_heads=32, num_kv_heads=8, head_dim=128, dtype="float16", kv_dtype="float16", page_size=16, scale=0.1
)
GROUP_OF_7 = {"num_heads": 28, "num_kv_heads": 4}
FP8 = {"kv_dtype": "float8_e4m3fn"}


def test_the_declaration_loads_without_torch_or_flashinfer():
    hidden = "import sys; sys.modules.update(torch=None, flashinfer=None)"
    listed = (
        "import mortice_attention_flashinfer as plugin; print(plugin.mortice_attention_backends()[0].name)"
    )
    assert subprocess.check_output([sys.executable, "-c", f"{hidden}; {listed}"], text=True) == "flashinfer\n"


@pytest.mark.parametrize(
    ("capability", "changes", "reason"),
    [
        (70, {}, "device cuda sm70"),
        (75, {"dtype": "bfloat16", "kv_dtype": "bfloat16"}, "dtype bfloat16"),
        (75, FP8, "fp8 cache"),
        (90, {"dtype": "float32", "kv_dtype": "float32"}, "dtype float32"),
        (90, {"head_dim": 80}, "head dim 80"),
        (90, {"alibi": True}, "ALiBi"),
        (90, {"sinks": True}, "sinks"),
    ],
)
def test_the_librarys_traps_are_refused(capability, changes, reason):
    (refusal,) = CAPABILITIES.refusals(replace(SPEC, **changes), Device("cuda", "card", 0, capability))
    assert refusal.startswith(reason)


@pytest.mark.parametrize(
    ("capability", "changes", "options", "kinds"),
    [
        (75, {}, {}, ["fa2", "plain"]),
        (75, GROUP_OF_7, {}, ["fa2", "fa2"]),
        (80, {}, {}, ["fa2", "fa2"]),
        (90, {}, {}, ["fa3", "fa2"]),
        (90, FP8, {}, ["fa2", "fa2"]),
        (90, {}, {"prefill": "fa2", "decode": "plain"}, ["fa2", "plain"]),
        (120, {}, {}, ["fa2", "fa2"]),
    ],
)
def test_kernels_for_prefill_and_decode(capability, changes, options, kinds):
    assert [variant.kind for variant in choose(replace(SPEC, **changes), capability, options)] == kinds


@pytest.mark.parametrize(
    ("capability", "changes", "options", "message"),
    [
        (90, {}, {"backend": "fa2"}, "no option backend=fa2; it has prefill=fa2, prefill=fa3, decode=fa2"),
        (90, {}, {"prefill": "auto"}, "no option prefill=auto"),
        (80, {}, {"prefill": "fa3"}, "needs sm90, and this is sm80"),
        (90, FP8, {"prefill": "fa3"}, "needs a 16-bit cache"),
        (90, GROUP_OF_7, {"decode": "plain"}, "needs a GQA group among 1, 2, 3, 4, 6, 8, and this is 7"),
    ],
)
def test_an_option_that_cannot_be_met_says_why(capability, changes, options, message):
    with pytest.raises(MorticeError, match=message):
        choose(replace(SPEC, **changes), capability, options)
