"""From proved kernels to a warm engine: load the weights, size the cache, capture graphs and try them."""

from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from mortice.engine.cache import CachedAttention, ProvedKernel
from mortice.engine.loop import Engine
from mortice.engine.messages import Ready, Stage, Start
from mortice.engine.packing import Packer
from mortice.engine.probe import Announce, kernel_limits
from mortice.engine.runner import Runner
from mortice.engine.sampler import Sampler
from mortice.engine.sharing import PrefixFinder
from mortice.engine.speculation import Speculator
from mortice.engine.tower import TowerAttention
from mortice.engine.warmup import WarmUp, make_engine
from mortice.engine.worker import Worker
from mortice.errors import ProbeFailure
from mortice.models.decoder import Decoder
from mortice.models.ranks import Ranks
from mortice.models.reader import LayerReader
from mortice.models.shard import Shard
from mortice.models.weights import RandomWeights, StoredWeights
from mortice.ops.check import ROW_COUNTS
from mortice.ops.reference import TorchOps
from mortice.planning.memory import IMAGE_WORKSPACE
from mortice.planning.plan import GRAPHS, TUNED_OPS, Plan
from mortice.plugin import ImageEncoder
from mortice.registry import Registry
from mortice.watchdog import COMPILE_SECONDS

GRAPH_TOLERANCE = 0.25
"""How far a replay's log-probabilities may lie from an eager step's. Padding changes the rounding."""


def load_worker(
    plan: Plan,
    files: list[str] | None,
    kernels: list[ProvedKernel],
    ops: TorchOps,
    registry: Registry,
    ranks: Ranks,
) -> tuple[Worker, ImageEncoder | None]:
    """This rank's part of the model. Only rank 0 keeps an image encoder."""
    description, family = plan.facts.description, registry.families.choose(plan.facts.family)
    console, shard = Console(stderr=True), Shard.of(description, ranks.index, ranks.count)
    columns = "Loading weights", BarColumn(), DownloadColumn(), TimeRemainingColumn()
    shown = files and console.is_terminal and ranks.index == 0
    with Progress(*columns, console=console, transient=True, disable=not shown) as bar:
        task = bar.add_task("", total=sum(Path(file).stat().st_size for file in files or ()))
        weights = (
            RandomWeights(ops.dtype, ops.device)
            if files is None
            else StoredWeights(files, description.names, lambda size: bar.advance(task, size))
        )
        own = description, weights, ops.dtype, ops.device
        encoder = (
            family.build_image_encoder(*own) if family.build_image_encoder and ranks.index == 0 else None
        )
        reader = LayerReader(plan.facts, plan.quantization, weights, ops, shard)
        model = family.build(*own) if family.build else Decoder(reader, ops, ranks)
        head_norms = [reader.head_norms(layer) for layer in range(description.num_layers)]
    if isinstance(weights, StoredWeights) and ranks.index == 0:
        weights.check_all_read()
    return Worker(plan, model, CachedAttention(plan, kernels, head_norms, ops, shard), ranks), encoder


def build_engine(
    start: Start,
    worker: Worker,
    encoder: ImageEncoder | None,
    ops: TorchOps,
    registry: Registry,
    announce: Announce,
) -> tuple[Engine, Ready]:
    """On rank 0, which the others follow from here on."""
    plan, context, limits = start.plan, start.plan.context, kernel_limits(start.plan)
    if encoder and plan.device.type == "cpu":
        plugin = plan.plugins[0]
        tower = TowerAttention(plan, registry.attention[plugin], start.plugin_options.get(plugin, {}))
        encoder = tower.around(encoder)
    sampler = Sampler(ops, limits.max_sequences, plan.facts.description.vocab_size)
    runner = Runner(worker, Packer(limits, context.page_size, context.groups), sampler, encoder)
    trial = WarmUp(plan, registry.policies.choose("fcfs"), runner)

    if plan.ops == "gpu":  # these compile for each shape, and a failure then is not the attention plugin's
        announce(Stage("compiling for the model's shapes", [TUNED_OPS], COMPILE_SECONDS))
        worker.run_without_attention(ROW_COUNTS)

    announce(Stage("the warm-up", plan.plugins, COMPILE_SECONDS))
    length, cache_tokens = plan.max_model_len, plan.cache_tokens
    if plan.device.type == "cuda":
        # The trial's sequences are short, so a plugin's declared workspace may not show in the peak.
        workspace = max(plan.memory.workspace, trial.peak_workspace() + (IMAGE_WORKSPACE if encoder else 0))
        length, cache_tokens = context.fit(replace(plan.memory, workspace=workspace))
    pages = context.pages(cache_tokens)
    worker.allocate(pages)
    eager = trial.short_run(pages, length)

    if plan.graphs:
        announce(Stage("the capture", [GRAPHS], COMPILE_SECONDS))
        worker.capture()
        gap = max(abs(a - b) for a, b in zip(eager, trial.short_run(pages, length), strict=True))
        if gap > GRAPH_TOLERANCE:
            raise ProbeFailure(f"a replay's log-probabilities differ from the eager step's by {gap:.2g}")
    engine = make_engine(plan, registry.policies.choose(start.scheduler), runner, pages, start.prefix_cache)
    engine.speculator = Speculator.for_plan(plan, ops.flops_per_byte()) if start.speculation else None
    engine.prefixes = PrefixFinder.for_plan(plan) if context.groups[0].shares_prefixes else None
    return engine, Ready(length, cache_tokens)
