"""Times attention plugins on one kind of layer, against the device's measured limits."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from rich.markup import escape
from rich.table import Table

from mortice.bench.limits import LARGER_THAN_CACHES, Limits, median_seconds
from mortice.errors import MorticeError, one_line
from mortice.plugin import (
    DTYPE_BYTES,
    AttentionBackend,
    AttentionKernel,
    AttentionLayer,
    AttentionSpec,
    Capabilities,
    Device,
    KernelLimits,
    reference,
)
from mortice.plugin.memory import allocate_cache, torch_dtype
from mortice.plugin.trial import batch_of, fault

MOST_DECODE_LAYERS = 512
MOST_PREFILL_LAYERS = 4


@dataclass(frozen=True)
class Workload:
    name: str
    lengths: tuple[tuple[int, int], ...]
    """Each sequence's numbers of queries and of keys."""

    @property
    def queries(self) -> int:
        return sum(queries for queries, _ in self.lengths)

    @property
    def decodes_only(self) -> bool:
        return self.queries == len(self.lengths)

    def pages(self, spec: AttentionSpec) -> list[int]:
        return [-(-keys // spec.page_size) for _, keys in self.lengths]

    def moved_bytes(self, spec: AttentionSpec) -> int:
        """Every query, output and visible key and value, once."""
        visible = sum(min(keys, queries - 1 + (spec.window or keys)) for queries, keys in self.lengths)
        cached = visible * spec.num_kv_heads * DTYPE_BYTES[spec.kv_dtype]
        return 2 * spec.head_dim * (cached + self.queries * spec.num_heads * DTYPE_BYTES[spec.dtype])

    def operations(self, spec: AttentionSpec) -> int:
        """Those of both matrix products, for the pairs of query and key that are not masked."""
        pairs = 0
        for queries, keys in self.lengths:
            seen = np.arange(keys - queries, keys) + 1 if spec.causal else np.full(queries, keys)
            pairs += int(seen.clip(max=spec.window or keys).sum())
        return 4 * pairs * spec.num_heads * spec.head_dim


def decode(sequences: int, keys: int, longest: int | None = None) -> Workload:
    """With `longest`, lengths are spread evenly from `keys` up to it, in a fixed random order."""
    lengths = np.random.default_rng(0).permutation(np.linspace(keys, longest or keys, sequences, dtype=int))
    span = f"{keys} to {longest}" if longest else keys
    return Workload(f"decode {sequences} × {span}", tuple((1, length) for length in lengths.tolist()))


def prefill(sequences: int, queries: int, cached: int = 0) -> Workload:
    name = f"prefill {sequences} × {queries}" + (f" after {cached}" if cached else "")
    return Workload(name, ((queries, cached + queries),) * sequences)


def mixed(*parts: Workload) -> Workload:
    lengths = tuple(length for part in parts for length in part.lengths)
    return Workload(" + ".join(part.name for part in parts), lengths)


def default_workloads(device: Device) -> list[Workload]:
    if device.type == "cpu":
        decodes = [decode(1, 256), decode(1, 4096), decode(32, 100, 500)]
        return [*decodes, prefill(1, 512), prefill(1, 128, 2048), mixed(decodes[-1], prefill(1, 128))]
    return [
        *(decode(1, keys) for keys in (128, 1024, 8192, 32768)),
        *(decode(16, keys) for keys in (1024, 8192)),
        *(decode(sequences, 100, 2000) for sequences in (32, 256)),
        prefill(16, 512),
        prefill(1, 8192),
        prefill(1, 64, 16384),
        mixed(decode(128, 100, 2000), prefill(4, 512)),
    ]


@dataclass(frozen=True)
class Timing:
    plugin: str
    workload: Workload
    seconds: float
    """Of `run`, for one layer."""
    graphed: bool

    def rates(self, spec: AttentionSpec, limits: Limits) -> dict[str, Any]:
        moved, operations = self.workload.moved_bytes(spec), self.workload.operations(spec)
        return {
            "microseconds": self.seconds * 1e6,
            "gb_per_second": moved / self.seconds / 1e9,
            "tflop_per_second": operations / self.seconds / 1e12,
            "share_of_limit": limits.floor(moved, operations) / self.seconds,
        }


@dataclass(frozen=True)
class Skipped:
    plugin: str
    workload: Workload | None
    """`None` if the plugin ran none."""
    reason: str


def is_graphed(workload: Workload, capabilities: Capabilities, device: Device) -> bool:
    return workload.decodes_only and device.type == "cuda" and capabilities.cuda_graphs


class Step:
    """A workload on shuffled pages of random numbers, with a cache for each of several layers.

    A decode step has enough layers to push each other out of the processor's caches, as in a model.
    """

    def __init__(
        self, spec: AttentionSpec, capabilities: Capabilities, limits: KernelLimits, workload: Workload
    ) -> None:
        self.spec = spec
        device, target, width = limits.device, limits.device.torch_name, limits.max_pages
        counts = np.array(workload.pages(spec))
        pages = int(counts.sum())
        table = np.zeros((len(counts), width), np.int32)
        table[np.arange(width) < counts[:, None]] = np.random.default_rng(0).permutation(pages)
        self.batch = replace(
            batch_of(workload.lengths, table, device),
            host_page_table=table[:, : counts.max()],
            graphed=is_graphed(workload, capabilities, device),
        )

        def random(*shape: int) -> torch.Tensor:
            return torch.randn(shape, dtype=torch_dtype(spec.dtype), device=target)

        most = MOST_DECODE_LAYERS if workload.decodes_only else MOST_PREFILL_LAYERS
        layers = min(most, -(-LARGER_THAN_CACHES // workload.moved_bytes(spec)))
        keys, values = (
            pool.unflatten(0, (layers, pages)).copy_(random(pages, *pool.shape[1:]))
            for pool in allocate_cache(spec, capabilities, layers * pages, device)
        )
        self.caches = list(zip(keys, values, strict=True))
        self.q = random(workload.queries, spec.num_heads, spec.head_dim)
        self.out = torch.full_like(self.q, torch.nan)
        self.lse = torch.empty(self.q.shape[:2], device=target) if spec.lse else None
        self.layer = AttentionLayer(
            alibi_slopes=reference.alibi_slopes(spec.num_heads).to(target) if spec.alibi else None,
            sinks=random(spec.num_heads).float() if spec.sinks else None,
        )

    def run(self, kernel: AttentionKernel) -> None:
        for k_cache, v_cache in self.caches:
            kernel.run(self.q, k_cache, v_cache, self.layer, self.out, self.lse)

    def fault(self) -> str | None:
        """What is wrong with the answer to the last query. A wrong kernel's speed is of no interest."""
        pages, length = self.batch.page_table[-1], int(self.batch.host_kv_lengths[-1])
        pages = pages[: -(-length // self.spec.page_size)]
        k, v = (cache.index_select(0, pages).flatten(0, 1)[:length] for cache in self.caches[-1])
        expected = reference.attend(self.q[-1:], k, v, self.spec, self.layer)
        return fault(self.spec.dtype, (self.out[-1:], None), expected)


def seconds_per_layer(kernel: AttentionKernel, step: Step, device: Device) -> float:
    kernel.plan(step.batch)
    if step.batch.graphed:
        step.run(kernel)  # whatever is loaded lazily cannot be loaded during capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step.run(kernel)
        seconds = median_seconds(graph.replay, device)
    else:
        seconds = median_seconds(lambda: step.run(kernel), device)
    if wrong := step.fault():
        raise MorticeError(wrong)
    return seconds / len(step.caches)


def run(
    spec: AttentionSpec,
    backends: Iterable[AttentionBackend],
    device: Device,
    workloads: Sequence[Workload] | None = None,
) -> Iterator[Timing | Skipped]:
    """Each backend's time for each workload, or why it has none. A GPU must be torch's current one."""
    workloads = workloads or default_workloads(device)
    limits = KernelLimits(
        device=device,
        max_sequences=max(len(workload.lengths) for workload in workloads),
        max_tokens=max(workload.queries for workload in workloads),
        max_pages=max(max(workload.pages(spec)) for workload in workloads),
    )
    for backend in backends:
        capabilities = backend.capabilities
        if reasons := capabilities.refusals(spec, device):
            yield Skipped(backend.name, None, f"does not support {'; '.join(reasons)}")
            continue
        if lacks := capabilities.lacks():
            yield Skipped(backend.name, None, "; ".join(lacks))
            continue
        try:
            kernel = backend.create(spec, limits)
        except Exception as error:
            yield Skipped(backend.name, None, one_line(error))
            continue
        for workload in workloads:
            try:
                seconds = seconds_per_layer(kernel, Step(spec, capabilities, limits, workload), device)
            except Exception as error:
                yield Skipped(backend.name, workload, one_line(error))
            else:
                yield Timing(backend.name, workload, seconds, is_graphed(workload, capabilities, device))


def as_json(spec: AttentionSpec, limits: Limits, results: Iterable[Timing | Skipped]) -> dict[str, Any]:
    rows = [
        {"plugin": result.plugin, "work": result.workload and result.workload.name}
        | (result.rates(spec, limits) if isinstance(result, Timing) else {"not_run": result.reason})
        for result in results
    ]
    return {"spec": asdict(spec), "results": rows}


def table(spec: AttentionSpec, device: Device, limits: Limits, results: Iterable[Timing | Skipped]) -> Table:
    """A section for each workload, fastest plugin first. What was skipped is in the caption."""
    timings: dict[Workload, list[Timing]] = {}
    notes = [f"Measured limits of the {device.name}: {limits}."]
    for result in results:
        if isinstance(result, Timing):
            timings.setdefault(result.workload, []).append(result)
        else:
            where = f" ({result.workload.name})" if result.workload else ""
            notes.append(f"{result.plugin}{where}: {result.reason}")

    title = (
        f"One layer: {spec.num_heads} heads, {spec.num_kv_heads} KV heads of {spec.head_dim}, {spec.kv_dtype}"
    )
    shown = Table("work", "plugin", title=title, caption=escape("\n".join(notes)), caption_justify="left")
    for heading in ("µs", "GB/s", "TFLOP/s", "of limit"):
        shown.add_column(heading, justify="right")
    for workload, rivals in timings.items():
        for place, timing in enumerate(sorted(rivals, key=lambda timing: timing.seconds)):
            shown.add_row(
                "" if place else workload.name,
                timing.plugin + (" (graph)" if timing.graphed else ""),
                *map(format, timing.rates(spec, limits).values(), (",.1f", ",.1f", ".3g", ".0%")),
            )
        shown.add_section()
    return shown
