"""From proved kernels to a warm engine: load the weights, size the cache, capture graphs and try them."""

from dataclasses import replace
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from mortice.engine.batch import BatchBuilder
from mortice.engine.cache import CachedAttention, ProvedKernel
from mortice.engine.loop import Engine
from mortice.engine.messages import Ready, Request, Stage, Start
from mortice.engine.probe import Announce, kernel_limits
from mortice.engine.runner import Runner
from mortice.engine.sampler import Sampler
from mortice.engine.scheduler import Scheduler
from mortice.errors import ProbeFailure
from mortice.models.decoder import Decoder, LayerReader
from mortice.models.weights import RandomWeights, SafetensorsWeights
from mortice.ops.reference import TorchOps
from mortice.planning.plan import GRAPHS, Plan
from mortice.plugin import ModelFamily, SchedulerPolicy
from mortice.registry import Registry
from mortice.watchdog import COMPILE_SECONDS

GRAPH_RESERVE = 512 * 2**20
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
    trial = _Trials(plan, registry.policies.choose("fcfs"), runner)

    announce(Stage("the warm-up", plan.plugins, COMPILE_SECONDS))
    length, cache_tokens = plan.max_model_len, plan.cache_tokens
    if plan.device.type == "cuda":
        length, cache_tokens = plan.context.fit(replace(plan.memory, workspace=trial.peak_workspace()))
    pages = cache_tokens // plan.context.page_size
    runner.attention.allocate(pages)
    eager = trial.short_run(pages, length)

    if plan.graphs:
        announce(Stage("the capture", [GRAPHS], COMPILE_SECONDS))
        runner.capture(plan.device, plan.context.max_sequences)
        gap = max(abs(a - b) for a, b in zip(eager, trial.short_run(pages, length), strict=True))
        if gap > GRAPH_TOLERANCE:
            raise ProbeFailure(f"a replay's log-probabilities differ from the eager step's by {gap:.2g}")
    engine = _engine(plan, registry.policies.choose(start.scheduler), runner, pages, start.prefix_cache)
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
            else SafetensorsWeights(
                files, description.names.optional_prefix, lambda size: bar.advance(task, size)
            )
        )
        build = family.build
        model = (
            build(description, weights, ops.dtype, ops.device)
            if build
            else Decoder(description, weights, ops)
        )
        reader = LayerReader(description, weights, ops)
        head_norms = [reader.head_norms(layer) for layer in range(description.num_layers)]
    if isinstance(weights, SafetensorsWeights):
        weights.check_all_read()
    limits = kernel_limits(plan)
    attention = CachedAttention(
        description, kernels, head_norms, ops, plan.device, plan.context.wanted_length
    )
    sampler = Sampler(ops, limits.max_sequences, description.vocab_size)
    return Runner(model, attention, BatchBuilder(limits, plan.context.page_size), sampler)


def _engine(plan: Plan, policy: SchedulerPolicy, runner: Runner, pages: int, prefix_cache: bool) -> Engine:
    scheduler = Scheduler(
        policy,
        pages=pages,
        page_size=plan.context.page_size,
        max_sequences=plan.context.max_sequences,
        max_tokens=plan.max_batch_tokens,
        prefix_cache=prefix_cache,
        wipe=runner.attention.wipe,
    )
    return Engine(scheduler, runner, overlap=plan.device.type == "cuda")


class _Trials:
    """Real requests through the real loop, on a scheduler of their own so that none is cached."""

    def __init__(self, plan: Plan, policy: SchedulerPolicy, runner: Runner) -> None:
        self._plan, self._policy, self._runner = plan, policy, runner

    def _prompt(self, number: int, length: int) -> list[int]:
        return [(97 * number + 31 * i + 5) % self._plan.facts.description.vocab_size for i in range(length)]

    def _run(self, requests: list[Request], pages: int) -> list[float]:
        progress = _engine(self._plan, self._policy, self._runner, pages, prefix_cache=False).run(requests)
        if any(one.finish == "not finite" for one in progress):
            raise ProbeFailure(
                f"the logits are not finite; if {self._plan.dtype} overflows, use --dtype float32"
            )
        return [one.logprobs.logprob for one in progress if one.logprobs]

    def short_run(self, pages: int, max_length: int) -> list[float]:
        """Log-probabilities over a few steps. The tokens are forced, so that two runs can be compared."""
        requests = []
        for number, (length, steps) in enumerate([(35, 6), (14, 4), (3, 2)]):
            prompt = self._prompt(number, max(1, min(length, max_length - steps)))
            requests.append(
                Request(
                    id=number,
                    prompt=prompt,
                    max_tokens=min(steps, max_length - len(prompt)),
                    temperature=float(number),
                    top_p=0.9,
                    logit_bias={prompt[-1]: 1e4},
                    logprobs=1,
                )
            )
        return [0.0, *self._run(requests, pages)]

    def peak_workspace(self) -> int:
        """What a GPU needs beside the weights and the cache, measured on the largest step."""
        plan, context = self._plan, self._plan.context
        count = min(context.max_sequences, plan.max_batch_tokens)
        length = max(1, min(plan.max_batch_tokens // count, context.wanted_length - 1))
        requests = [
            Request(
                id=number,
                prompt=self._prompt(number, length),
                max_tokens=min(1, context.wanted_length - length),
                temperature=1.0,
                top_p=0.9,
                presence_penalty=1.0,
                logprobs=1,
            )
            for number in range(count)
        ]
        pages = count * (length // context.page_size + 2)
        self._runner.attention.allocate(pages)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        self._run(requests, pages)
        transient = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        self._runner.attention.allocate(0)
        torch.cuda.empty_cache()
        held = plan.memory.free - torch.cuda.mem_get_info()[0]
        return max(0, held - plan.memory.weights) + transient + GRAPH_RESERVE * plan.graphs
