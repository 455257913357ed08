"""Adapter tests: what the plugin asks of xFormers. No kernel runs, so they are not conformance.

xFormers' own `apply` runs. Beneath it, a stand-in for torch's CUDA operator holds the call against
the operator's schema, and attends under the mask that xFormers materialises.
"""

from dataclasses import replace

import pytest
import torch

from mortice.plugin import AttentionSpec, Device, KernelLimits
from mortice.plugin.trial import Trial, fault
from mortice_attention_xformers import CAPABILITIES, mortice_attention_backends

HOST = Device("cpu", "the host", 0)
SPEC = AttentionSpec(
    num_heads=6, num_kv_heads=3, head_dim=24, dtype="float32", kv_dtype="float32", page_size=16, scale=0.2
)
MIXED = [(1, 70), (33, 33), (1, 1), (1, 48), (5, 130), (2, 17)]


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The inputs of every launch."""
    fmha = pytest.importorskip("xformers.ops.fmha", reason="not run: needs tests/requirements-no-deps.txt")
    operator, apply, seen = fmha.cutlass.FwOp.OPERATOR, fmha.cutlass.FwOp.apply, []

    def checked_apply(inputs, needs_gradient):
        inputs.validate_inputs()
        for reason in fmha.cutlass.FwOp.not_supported_reasons(inputs):
            assert reason.startswith(("device=cpu", "bf16 is only"))
        seen.append(inputs)
        return apply(inputs, needs_gradient)

    def stand_in(**call):
        # Beyond this many heads on shared keys, the kernel is safe only when it computes log-sum-exp.
        assert call["compute_log_sumexp"] or call["query"].shape[2] <= 32
        on_meta = {name: x.to("meta") if torch.is_tensor(x) else x for name, x in call.items()}
        out, lse, *rest = operator(**on_meta)
        scores = torch.einsum("bqhd,bkhd->bhqk", call["query"].double(), call["key"].double()) * call["scale"]
        scores += seen[-1].attn_bias.materialize(scores.shape)
        out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), call["value"].double()).to(out.dtype)
        lse = torch.full(lse.shape, torch.inf)
        if call["compute_log_sumexp"]:
            for block, totals in enumerate(
                scores[0].logsumexp(-1).split(call["cu_seqlens_q"].diff().tolist(), 1)
            ):
                lse[block, :, : totals.shape[1]] = totals
        return out.contiguous(), lse, *rest

    monkeypatch.setattr(fmha.cutlass.FwOp, "apply", checked_apply)
    monkeypatch.setattr(fmha.cutlass.FwOp, "OPERATOR", stand_in)
    return seen


def create(spec):
    limits = KernelLimits(device=HOST, max_sequences=8, max_tokens=128, max_pages=130)
    return mortice_attention_backends()[0].factory(spec, limits)


def fault_in(spec, lengths):
    trial = Trial.draw(spec, lengths)
    return fault(spec.dtype, trial.paged(CAPABILITIES, HOST).run(create(spec)), trial.expected())


@pytest.mark.parametrize("lse", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"page_size": 1},
        {"num_heads": 3},
        {"num_kv_heads": 1},
        {"num_heads": 71, "num_kv_heads": 1},
        {"window": 1},
        {"window": 16},
        {"window": 17},
        {"window": 2**40},
        {"causal": False},
        {"dtype": "float16", "kv_dtype": "float16", "head_dim": 8},
    ],
    ids=str,
)
def test_calls_bind_and_masks_are_the_references(changes, lse):
    assert fault_in(replace(SPEC, lse=lse, **changes), MIXED) is None


def test_non_causal_queries_may_outnumber_keys():
    assert fault_in(replace(SPEC, causal=False, lse=True), [(40, 3), (2, 1)]) is None


def test_kernels_of_one_spec_keep_their_own_plans():
    spec = replace(SPEC, window=17, lse=True)
    trials = [Trial.draw(spec, lengths) for lengths in (MIXED, MIXED[::-1])]
    steps = [(create(spec), trial.paged(CAPABILITIES, HOST)) for trial in trials]
    for kernel, step in steps:
        kernel.plan(step.batch)
    for (kernel, step), trial in zip(steps, trials, strict=True):
        outputs = step.outputs()
        kernel.run(step.q, step.k_cache, step.v_cache, step.layer, *outputs)
        assert fault(spec.dtype, outputs, trial.expected()) is None


def test_a_decode_step_is_one_launch_that_gathers_only_its_window(calls):
    assert fault_in(replace(SPEC, window=20), [(1, 5), (1, 100)]) is None
    assert [inputs.key.shape for inputs in calls] == [(1, 3 * (5 + 20), 1, 24)]


@pytest.mark.parametrize("keys", [130, 260, 400])
def test_launches_keep_to_the_gather_budget(keys, calls, monkeypatch):
    monkeypatch.setattr("mortice_attention_xformers.launches.GATHER_BYTES", keys * 2 * 24 * 4)
    assert fault_in(replace(SPEC, lse=True), MIXED) is None
    assert max(inputs.key.shape[1] for inputs in calls) <= keys


def test_launches_keep_to_cudas_grid(calls, monkeypatch):
    monkeypatch.setattr("mortice_attention_xformers.launches.MAX_BLOCKS", 7)
    assert fault_in(SPEC, [(1, 9)] * 5) is None
    assert [len(inputs.attn_bias.q_seqinfo.seqstart) - 1 for inputs in calls] == [6, 6, 3]


def test_a_missing_operator_is_reported_at_creation(monkeypatch):
    monkeypatch.setattr("xformers.ops.fmha.cutlass.FwOp.OPERATOR", None)
    with pytest.raises(RuntimeError, match="no CUTLASS operator"):
        create(SPEC)


def test_declared_cards_end_where_the_operators_do():
    from xformers.ops.fmha.cutlass import FwOp

    declared = [
        divmod(card, 10) for support in CAPABILITIES.supports for card in support.compute_capabilities
    ]
    assert min(declared) == FwOp.CUDA_MINIMUM_COMPUTE_CAPABILITY
    assert max(declared) == FwOp.CUDA_MAXIMUM_COMPUTE_CAPABILITY
