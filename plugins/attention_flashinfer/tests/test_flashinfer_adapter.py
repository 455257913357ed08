"""Adapter tests: what the plugin asks of FlashInfer. No kernel runs, so they are not conformance."""

from dataclasses import replace

import pytest

from mortice.plugin import AttentionSpec, Device, KernelLimits
from mortice.plugin.trial import Trial, fault
from mortice_attention_flashinfer import CAPABILITIES, mortice_attention_backends

pytestmark = pytest.mark.usefixtures("stand_ins")

SPEC = AttentionSpec(
    num_heads=4, num_kv_heads=2, head_dim=64, dtype="float16", kv_dtype="float16", page_size=16, scale=0.125
)
DECODE = [(1, 1), (1, 16), (1, 17), (1, 100)]
MIXED = [(1, 70), (1, 32), (33, 33), (1, 48), (5, 130)]
PREFILL = [(20, 64), (1, 9)]


def create(spec=SPEC, capability=90, **options):
    """A kernel that keeps its buffers on the CPU."""
    device = Device("cpu", "a stand-in", 0, capability)
    limits = KernelLimits(device=device, max_sequences=8, max_tokens=64, max_pages=130, options=options)
    return mortice_attention_backends()[0].factory(spec, limits)


def paged(spec, lengths):
    trial = Trial.draw(spec, lengths)
    return trial.paged(CAPABILITIES, Device("cpu", "the host", 0)), trial.expected()


@pytest.mark.parametrize(
    "options", [{"prefill": "fa3", "decode": "fa2"}, {"prefill": "fa2", "decode": "plain"}], ids=str
)
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"page_size": 1},
        {"window": 1},
        {"window": 16},
        {"window": 17, "lse": True},
        {"window": 2**40},
        {"soft_cap": 2, "dtype": "bfloat16", "kv_dtype": "bfloat16"},
        {"causal": False, "lse": True},
        {"scale": 2**-16},
    ],
    ids=str,
)
def test_calls_bind_and_describe_the_references_attention(changes, options):
    spec = replace(SPEC, **changes)
    kernel = create(spec, **options)
    for lengths in (MIXED, DECODE, PREFILL):
        step, expected = paged(spec, lengths)
        assert fault(spec.dtype, step.run(kernel), expected) is None


def test_an_fp8_caches_scales_are_applied():
    spec = replace(SPEC, kv_dtype="float8_e4m3fn", lse=True)
    step, expected = paged(spec, MIXED)
    assert fault(spec.dtype, step.run(create(spec)), expected) is None


def test_leading_single_queries_go_to_the_decode_kernel():
    kernel = create()
    paged(SPEC, MIXED)[0].run(kernel)
    assert [launcher.module.plans[0].batch_size for launcher in (kernel.decode, kernel.prefill)] == [2, 3]


def test_pages_behind_the_window_are_not_listed():
    spec = replace(SPEC, window=17)
    kernel = create(spec)
    paged(spec, [(1, 32), (1, 33), (1, 100)])[0].run(kernel)
    assert kernel.decode.module.plans[0].kv_len_arr.tolist() == [32, 17, 20]


@pytest.mark.parametrize("decode", ["fa2", "plain"])
def test_a_captured_call_serves_later_steps(decode):
    kernel, captured = create(decode=decode), []
    module, name = kernel.decode.module, "paged_run" if decode == "fa2" else "run"
    launch = getattr(module, name)
    later, expected = paged(SPEC, DECODE)
    out, _ = later.outputs()

    kernel.plan(replace(paged(SPEC, [(1, 1)] * 4)[0].batch, graphed=True))
    setattr(module, name, lambda *arguments: captured.extend(arguments))
    kernel.run(later.q, later.k_cache, later.v_cache, later.layer, out)
    kernel.plan(paged(SPEC, MIXED)[0].batch)
    kernel.plan(replace(later.batch, graphed=True))
    launch(*captured)
    assert module.plans[0].enable_cuda_graph
    assert fault(SPEC.dtype, (out, None), expected) is None


@pytest.mark.parametrize(
    ("sequences", "scratch", "split"), [(7, 2**27, True), (8, 0, False), (1, 2**27 + 1, False)]
)
def test_keys_are_split_while_the_card_has_idle_blocks_and_scratch_lasts(sequences, scratch, split):
    kernel = create()
    kernel.decode.module.scratch_needed = scratch
    kernel.plan(replace(paged(SPEC, [(1, 40)] * sequences)[0].batch, graphed=True))
    (plan,) = kernel.decode.module.plans
    assert (plan.disable_split_kv, plan.enable_cuda_graph) == (not split, split)


def test_a_pinned_buffer_is_rewritten_only_after_the_device_has_fetched_it():
    kernel, batch = create(), paged(SPEC, DECODE)[0].batch
    turns = [next(kernel.decode.stager.turns) for _ in range(2)]
    plan, in_flight = kernel.decode.module.plan, []

    def watched(scratch, schedule, pinned, *rest):
        in_flight.append({buffer.schedule is pinned: fetched.pending for buffer, fetched in turns})
        return plan(scratch, schedule, pinned, *rest)

    kernel.decode.module.plan = watched
    for _ in range(4):
        kernel.plan(batch)
    # It waits for the buffer that it writes, and never for the step just before.
    assert in_flight[1:] == [{True: False, False: True}] * 3


def test_only_the_called_kernel_is_compiled():
    kernel = create()
    compiled = [
        [name for name in launcher.module.sources if "kernel" in name]
        for launcher in (kernel.prefill, kernel.decode)
    ]
    assert compiled == [
        ["batch_prefill_paged_sm90_kernel_mask_1.cu"],
        ["batch_prefill_paged_kernel_mask_1.cu"],
    ]


@pytest.mark.parametrize("graphed", [False, True])
@pytest.mark.parametrize("options", [{"prefill": "fa3"}, {"prefill": "fa2", "decode": "plain"}], ids=str)
def test_kernels_of_one_spec_keep_their_own_plans(options, graphed):
    spec = replace(SPEC, window=17, lse=True)
    batches = (DECODE, DECODE[::-1]) if graphed else (MIXED, MIXED[::-1])
    steps = [(create(spec, **options), *paged(spec, lengths)) for lengths in batches]
    for kernel, step, _ in steps:
        kernel.plan(replace(step.batch, graphed=graphed))
    for kernel, step, expected in steps:
        outputs = step.outputs()
        kernel.run(step.q, step.k_cache, step.v_cache, step.layer, *outputs)
        assert fault(spec.dtype, outputs, expected) is None

    # They share compiled modules, whose planners write these two buffers.
    buffers = [
        buffer.data_ptr()
        for module in {launcher.module for launcher in (kernel.decode, kernel.prefill)}
        for plan in module.plans
        for buffer in (plan.int_workspace_buffer, plan.page_locked_int_workspace_buffer)
    ]
    assert len(set(buffers)) == len(buffers) >= 4


@pytest.mark.parametrize("prefill", ["fa2", "fa3"])
def test_non_causal_queries_may_outnumber_keys(prefill):
    spec = replace(SPEC, causal=False, lse=True)
    step, expected = paged(spec, [(1, 32), (40, 16), (2, 1)])
    assert fault(spec.dtype, step.run(create(spec, prefill=prefill)), expected) is None
