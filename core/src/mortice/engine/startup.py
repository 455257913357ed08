"""From proved kernels to a warm engine: load the weights, size the cache, capture graphs and try them."""

from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from mortice.engine.batch import BatchBuilder
from mortice.engine.cache import CachedAttention, ProvedKernel
from mortice.engine.loop import Engine
from mortice.engine.messages import Ready, Stage, Start
from mortice.engine.probe import Announce, kernel_limits
from mortice.engine.runner import Runner
from mortice.engine.sampler import Sampler
from mortice.engine.warmup import WarmUp, make_engine
from mortice.errors import ProbeFailure
from mortice.models.decoder import Decoder, LayerReader
from mortice.models.weights import RandomWeights, StoredWeights
from mortice.ops.check import ROW_COUNTS
from mortice.ops.reference import TorchOps
from mortice.planning.plan import GRAPHS, TUNED_OPS, Plan
from mortice.plugin import ModelFamily
from mortice.registry import Registry
from mortice.watchdog import COMPILE_SECONDS

GRAPH_TOLERANCE = 0.25
"""How far a replay's log-probabilities may lie from an eager step's. Padding changes the rounding."""


def build_engine(
    start: Start,
    files: list[str] | None,
    kernels: list[ProvedKernel],
    ops: TorchOps,
    registry: Registry,
    announce: Announce,
) -> tuple[Engine, Ready]:
    plan = start.plan
    announce(Stage("loading the weights", may_work=float("inf")))
    runner = _load(plan, registry.families.choose(plan.facts.family), files, kernels, ops)
    trial = WarmUp(plan, registry.policies.choose("fcfs"), runner)

    if plan.ops == "gpu":  # these compile for each shape, and a failure then is not the attention plugin's
        announce(Stage("compiling for the model's shapes", [TUNED_OPS], COMPILE_SECONDS))
        description = plan.facts.description
        runner.run_without_attention(ROW_COUNTS, description.num_heads * description.head_dim)

    announce(Stage("the warm-up", plan.plugins, COMPILE_SECONDS))
    length, cache_tokens = plan.max_model_len, plan.cache_tokens
    if plan.device.type == "cuda":
        # The trial's sequences are short, so a plugin's declared workspace may not show in the peak.
        workspace = max(plan.memory.workspace, trial.peak_workspace())
        length, cache_tokens = plan.context.fit(replace(plan.memory, workspace=workspace))
    pages = cache_tokens // plan.context.page_size
    runner.attention.allocate(pages)
    eager = trial.short_run(pages, length)

    if plan.graphs:
        announce(Stage("the capture", [GRAPHS], COMPILE_SECONDS))
        runner.capture(plan.device, plan.context.max_sequences)
        gap = max(abs(a - b) for a, b in zip(eager, trial.short_run(pages, length), strict=True))
        if gap > GRAPH_TOLERANCE:
            raise ProbeFailure(f"a replay's log-probabilities differ from the eager step's by {gap:.2g}")
    engine = make_engine(plan, registry.policies.choose(start.scheduler), runner, pages, start.prefix_cache)
    return engine, Ready(length, cache_tokens)


def _load(
    plan: Plan, family: ModelFamily, files: list[str] | None, kernels: list[ProvedKernel], ops: TorchOps
) -> Runner:
    description, console = plan.facts.description, Console(stderr=True)
    columns = "Loading weights", BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not (files and console.is_terminal)
    ) as bar:
        task = bar.add_task("", total=sum(Path(file).stat().st_size for file in files or ()))
        weights = (
            RandomWeights(ops.dtype, ops.device)
            if files is None
            else StoredWeights(files, description.names, lambda size: bar.advance(task, size))
        )
        build = family.build
        model = (
            build(description, weights, ops.dtype, ops.device)
            if build
            else Decoder(description, weights, ops)
        )
        reader = LayerReader(description, weights, ops)
        head_norms = [reader.head_norms(layer) for layer in range(description.num_layers)]
    if isinstance(weights, StoredWeights):
        weights.check_all_read()
    limits = kernel_limits(plan)
    attention = CachedAttention(
        description, kernels, head_norms, ops, plan.device, plan.context.wanted_length
    )
    sampler = Sampler(ops, limits.max_sequences, description.vocab_size)
    return Runner(model, attention, BatchBuilder(limits, plan.context.page_size), sampler)
