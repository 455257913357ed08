"""The dtype, plugins and memory for one model on one device. `plan` prints it and `serve` follows it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

from mortice.errors import MorticeError
from mortice.planning import memory
from mortice.planning.devices import named_card, weakest
from mortice.planning.facts import ModelFacts
from mortice.planning.groups import CacheGroup, cache_groups, depth_of
from mortice.planning.memory import Context, Memory
from mortice.planning.quantization import Quantization, resolve
from mortice.planning.selection import AttentionChoice, choose_attention
from mortice.plugin import DTYPE_BYTES, AttentionSpec, Capabilities, Device, DType, Library, ModelDescription
from mortice.registry import Registry

if TYPE_CHECKING:
    from mortice.settings import Settings

# Besides attention plugins, these can fail when they are tried, and be done without.
TUNED_OPS, GRAPHS, SHARED_PREFIXES = "tuned ops", "graphs", "shared-prefix attention"


@dataclass(frozen=True, kw_only=True)
class Plan:
    facts: ModelFacts
    device: Device
    """Where the ranks' devices differ, what they all have."""
    ranks: int
    dtype: DType
    quantization: Quantization | None
    attention: list[AttentionChoice]
    ops: str
    graphs: bool
    memory: Memory
    context: Context
    max_model_len: int = 0
    cache_tokens: int = 0
    notes: list[str]
    """Why each choice is not the obvious one."""
    problems: list[str]
    """What stops the model from being served."""

    @property
    def servable(self) -> bool:
        return not self.problems

    @property
    def plugins(self) -> list[str]:
        return list(dict.fromkeys(choice.plugin for choice in self.attention if choice.plugin))


def check_names(settings: Settings, registry: Registry) -> None:
    """Refuse a misspelt name before anything slow is done."""
    named_card(settings.device)
    registry.policies.choose(settings.scheduler)
    for plugin in {*settings.attention_plugin, *settings.options_by_plugin()} - {"auto"}:
        registry.attention.choose(plugin)


def make_plan(
    facts: ModelFacts,
    devices: Sequence[Device],
    settings: Settings,
    registry: Registry,
    failures: Mapping[str, str] = {},
) -> Plan:
    """`devices` has each rank's. `failures` says what went wrong with each part that has been tried."""
    device = weakest(devices)

    def plan(dtype: DType, *notes: str) -> Plan:
        made = _plan_in(dtype, facts, devices, settings, registry, failures)
        return replace(made, notes=[*notes, *made.notes])

    if settings.dtype != "auto":
        return plan(settings.dtype)
    dtype: DType = "float32" if device.type == "cpu" else "bfloat16"
    if facts.stored_dtype in ("float32", "bfloat16", "float16"):
        dtype = cast(DType, facts.stored_dtype)
    if dtype != "bfloat16" or _has_bfloat16(device):
        return plan(dtype)

    lack, overflows = f"sm{device.compute_capability} has no bfloat16", facts.description.float16_overflows
    if overflows == "no":
        return plan("float16", f"{lack}, so the model runs in float16.")
    wide = plan("float32", f"{lack} and this model can overflow in float16, so it runs in float32.")
    if overflows == "yes" or wide.max_model_len == wide.context.wanted_length:
        return wide
    return plan(
        "float16", f"{lack} and float32 does not fit, so the model runs in float16, in which it can overflow."
    )


def _has_bfloat16(device: Device) -> bool:
    return device.type == "cpu" or device.compute_capability >= 80


def _plan_in(
    dtype: DType,
    facts: ModelFacts,
    devices: Sequence[Device],
    settings: Settings,
    registry: Registry,
    failures: Mapping[str, str],
) -> Plan:
    model, ranks, device, problems = facts.description, settings.tensor_parallel_size, weakest(devices), []
    specs = attention_specs(model, dtype, ranks, fp8_cache=settings.kv_cache_dtype == "fp8")
    attention = choose_attention(specs, devices, registry.attention, settings.attention_plugin, failures)
    spec = attention[0].spec
    chosen = {one.spec: registry.attention[one.plugin].capabilities for one in attention if one.plugin}
    if dtype == "bfloat16" and not _has_bfloat16(device):
        problems.append(f"sm{device.compute_capability} has no bfloat16: leave --dtype at auto.")
    problems += dict.fromkeys(_unserved(choice, settings) for choice in attention if choice.plugin is None)

    quantization, notes = resolve(facts.quantization, settings.quantization)
    tokens = settings.max_batch_tokens or (512 if device.type == "cpu" else 8192)
    asked = settings.max_model_len, settings.kv_cache_tokens, settings.max_sequences
    context = Context(model.max_positions, *asked, tokens, spec.page_size, [])
    groups = _groups(model, chosen, devices, context.wanted_length, SHARED_PREFIXES not in failures)
    context = replace(context, groups=groups)

    weights = memory.weight_bytes(model, spec, ranks, quantization)
    workspace = memory.activation_bytes(model, dtype, ranks, tokens, settings.max_sequences)
    workspace += memory.unpacking_bytes(model, dtype, ranks) if quantization and device.type == "cuda" else 0
    workspace += sum(
        declared.workspace_bytes * (3 if group.shares_prefixes else 1)
        for group in groups
        for kind, declared in chosen.items()
        if any(model.windows[layer] == kind.window for layer in group.layers)
    )
    budget = memory.budget(
        device, settings.memory_fraction, weights + workspace, bool(settings.kv_cache_tokens)
    )
    per_layer = 2 * spec.num_kv_heads * spec.head_dim * DTYPE_BYTES[spec.kv_dtype]
    fit = Memory(device.memory, budget, weights, workspace, len(groups) * depth_of(groups) * per_layer)

    notes = [*facts.notes, *notes]
    optional = TUNED_OPS, GRAPHS, SHARED_PREFIXES
    notes += [f"Running without {part}: {failures[part]}." for part in optional if part in failures]
    length = cache = 0
    try:
        length, cache = context.fit(fit)
    except MorticeError as error:
        problems.append(str(error))
    if 0 < length < context.wanted_length:
        notes.append(
            f"The context is cut from {context.wanted_length} to the {length} tokens that the cache holds."
        )
    own_layers = registry.families[facts.family].build is not None
    if own_layers and ranks > 1:
        problems.append(
            f"The {facts.family} family brings its own layers, which cannot be split over devices."
        )
    if own_layers and quantization:
        problems.append(f"The {facts.family} family brings its own layers, which cannot be quantised.")

    ops = "torch"
    if settings.tuned_ops and TUNED_OPS not in failures:
        ops = "cpu" if device.type == "cpu" else "gpu"
        if ops == "gpu" and device.present and (lack := Library("triton", ">=3.6").lack()):
            ops, notes = "torch", [*notes, f"Running without {TUNED_OPS}: each {lack}."]
    # A CPU can record only its own ops, and a family's own layers may wait for the host.
    recordable = not own_layers and (device.type == "cuda" or ops == "cpu")
    graphs = recordable and settings.graphs and GRAPHS not in failures
    return Plan(
        facts=facts,
        device=device,
        ranks=ranks,
        dtype=dtype,
        quantization=quantization,
        attention=attention,
        ops=ops,
        graphs=graphs and all(declared.has_graphs_on(device) for declared in chosen.values()),
        memory=fit,
        context=context,
        max_model_len=length,
        cache_tokens=cache,
        notes=notes,
        problems=problems,
    )


def halves(spec: AttentionSpec) -> tuple[AttentionSpec, AttentionSpec]:
    """The specs for a sequence's own keys and for a prefix that it shares. A sink counts once."""
    return replace(spec, lse=True), replace(spec, lse=True, causal=False, sinks=False)


def _groups(
    model: ModelDescription,
    chosen: Mapping[AttentionSpec, Capabilities],
    devices: Sequence[Device],
    longest: int,
    may_share: bool,
) -> list[CacheGroup]:
    orders = {(one.key_order, one.value_order) for one in chosen.values()}
    # A page passes from group to group, so it must be the same memory to every plugin.
    passable = len(orders) == 1 or all(order[0] == 0 for pair in orders for order in pair)
    groups = cache_groups([w if passable and w and w < longest else None for w in model.windows])
    may_share &= any(
        not any(declared.refusals(half, device) for half in halves(spec) for device in devices)
        for spec, declared in chosen.items()
        if spec.window is None and not spec.alibi
    )
    return [
        replace(group, shares_prefixes=may_share and not any(model.windows[layer] for layer in group.layers))
        for group in groups
    ]


def attention_specs(
    model: ModelDescription, dtype: DType, ranks: int = 1, fp8_cache: bool = False
) -> list[AttentionSpec]:
    """The distinct kinds of layer on one rank. KV heads are repeated where there are fewer than ranks."""

    def divides(size: int) -> bool:
        kv_heads = model.num_kv_heads
        return not (model.num_heads % size or model.mlp_size % size or (kv_heads % size and size % kv_heads))

    if not divides(ranks):
        sizes = ", ".join(str(size) for size in range(1, model.num_heads + 1) if divides(size))
        raise MorticeError(
            f"--tensor-parallel-size {ranks} does not divide this model; these would: {sizes}."
        )
    return [
        AttentionSpec(
            num_heads=model.num_heads // ranks,
            num_kv_heads=max(1, model.num_kv_heads // ranks),
            head_dim=model.head_dim,
            dtype=dtype,
            kv_dtype="float8_e4m3fn" if fp8_cache else dtype,
            page_size=16,
            scale=model.scale,
            window=window,
            soft_cap=model.soft_cap,
            alibi=model.alibi,
            sinks=model.sinks,
        )
        for window in dict.fromkeys(model.windows)
    ]


def _unserved(choice: AttentionChoice, settings: Settings) -> str:
    asked = choice.rejected if "auto" in settings.attention_plugin else settings.attention_plugin
    reasons = ". ".join(f"{name}: {'; '.join(choice.rejected[name])}" for name in asked)
    return f"No attention plugin that was allowed can serve this model. {reasons or 'None is installed'}."
