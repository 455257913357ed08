"""Proves each kernel on this machine, on the model's own geometry, before any weight is fetched."""

from collections.abc import Callable

from mortice.engine.cache import ProvedKernel
from mortice.engine.messages import Stage, Start
from mortice.errors import ProbeFailure
from mortice.ops import create_ops
from mortice.ops.check import ROW_COUNTS, first_fault
from mortice.ops.reference import TorchOps
from mortice.planning.plan import SHARED_PREFIXES, TUNED_OPS, Plan, halves
from mortice.plugin import AttentionBackend, AttentionKernel, AttentionSpec, KernelLimits
from mortice.plugin.memory import allocate_cache
from mortice.plugin.trial import Trial, fault
from mortice.registry import Registry
from mortice.watchdog import COMPILE_SECONDS

Announce = Callable[[Stage], None]
LONGEST_KEYS, MOST_QUERIES, MOST_SEQUENCES = 600, 128, 4


def kernel_limits(plan: Plan, options: dict[str, str] | None = None) -> KernelLimits:
    """The plan's limits, raised where they are too small for the probe."""
    context = plan.context
    return KernelLimits(
        device=plan.device,
        max_sequences=max(context.max_sequences, MOST_SEQUENCES),
        max_tokens=max(context.max_batch_tokens, context.max_sequences, MOST_QUERIES),
        max_pages=-(-max(context.wanted_length, LONGEST_KEYS) // context.page_size),
        options=options or {},
    )


def _steps(spec: AttentionSpec, longest: int) -> dict[str, list[tuple[int, int]]]:
    """Steps to try, as each sequence's numbers of queries and keys."""
    if not spec.causal:
        return {"a shared prefix": [(7, 4 * spec.page_size), (40, spec.page_size)]}
    if spec.lse:
        return {"what follows a shared prefix": [(1, 130), (1, 1), (19, 150)]}
    steps = {
        "prefill": [(75, 75), (3, 3)],
        "a cached prefix": [(1, 130), (19, 150), (1, 2 * spec.page_size), (4, 33)],
        "decode": [(1, LONGEST_KEYS), (1, 1), (1, spec.page_size + 1)],
    }
    if spec.window is not None and spec.window < longest:
        keys = min(spec.window + 2 * spec.page_size + 5, longest)
        steps |= {"prefill past the window": [(min(9, keys), keys)], "decode past the window": [(1, keys)]}
    return steps


def _prove_kernel(
    backend: AttentionBackend, spec: AttentionSpec, start: Start, announce: Announce, suspect: str
) -> AttentionKernel:
    plan = start.plan
    announce(Stage("building its kernel", [suspect], COMPILE_SECONDS))
    kernel = backend.create(spec, kernel_limits(plan, start.plugin_options.get(backend.name)))
    for seed, (what, lengths) in enumerate(_steps(spec, plan.context.wanted_length).items()):
        announce(Stage("preparing the probe", may_work=COMPILE_SECONDS))
        trial = Trial.draw(spec, lengths, seed)
        expected, paged = trial.expected(), trial.paged(backend.capabilities, plan.device)
        announce(Stage(f"the probe of {what}", [suspect]))
        if wrong := fault(spec.dtype, paged.run(kernel), expected):
            raise ProbeFailure(wrong)
    return kernel


def prove_attention(start: Start, registry: Registry, announce: Announce) -> list[ProvedKernel]:
    """A kernel is planned with one page table, so each cache group has its own."""
    plan, proved = start.plan, []
    for number, group in enumerate(plan.context.groups):
        windows = {plan.facts.description.windows[layer] for layer in group.layers}
        for choice in (choice for choice in plan.attention if choice.spec.window in windows):
            backend, spec, both = registry.attention.choose(choice.plugin or ""), choice.spec, None
            kernel = _prove_kernel(backend, spec, start, announce, backend.name)
            if group.shares_prefixes:
                own, shared = (
                    _prove_kernel(backend, half, start, announce, SHARED_PREFIXES) for half in halves(spec)
                )
                both = own, shared
            proved.append(ProvedKernel(backend.name, number, spec, backend.capabilities, kernel, both))
    return proved


def prove_ops(plan: Plan, kernels: list[ProvedKernel], announce: Announce) -> TorchOps:
    """torch's own ops are tried too: on a GPU they can lack code for the card like any other."""
    announce(Stage("the probe of the ops", [] if plan.ops == "torch" else [TUNED_OPS], COMPILE_SECONDS))
    device, pages = plan.device.torch_name, -(-max(ROW_COUNTS) // plan.context.page_size)
    ops = create_ops(plan.ops, plan.dtype, device)
    for proved in {proved.plugin: proved for proved in kernels}.values():
        caches = allocate_cache(proved.spec, proved.capabilities, pages, plan.device)
        if wrong := first_fault(
            ops, plan.facts.description, plan.dtype, caches, plan.quantization is not None
        ):
            raise ProbeFailure(wrong)
    return ops
