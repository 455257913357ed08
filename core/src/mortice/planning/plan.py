"""The dtype, plugins and memory for one model on one device. `plan` prints it and `serve` follows it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

from mortice.errors import MorticeError
from mortice.planning import memory
from mortice.planning.devices import named_card
from mortice.planning.facts import ModelFacts
from mortice.planning.memory import Context, Memory
from mortice.planning.quantization import ON_LOAD, Quantization
from mortice.planning.selection import AttentionChoice, choose_attention
from mortice.plugin import DTYPE_BYTES, AttentionSpec, Device, DType, Library, ModelDescription
from mortice.registry import Registry

if TYPE_CHECKING:
    from mortice.settings import Settings

# Besides attention plugins, these can fail when they are tried, and be done without.
TUNED_OPS, GRAPHS = "tuned ops", "graphs"


@dataclass(frozen=True, kw_only=True)
class Plan:
    facts: ModelFacts
    device: Device
    ranks: int
    dtype: DType
    quantization: Quantization | None
    attention: list[AttentionChoice]
    ops: str
    graphs: bool
    max_batch_tokens: int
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
    device: Device,
    settings: Settings,
    registry: Registry,
    failures: Mapping[str, str] = {},
) -> Plan:
    """`failures` says what went wrong with each part that has been tried on this machine."""

    def plan(dtype: DType, *notes: str) -> Plan:
        made = _plan_in(dtype, facts, device, settings, registry, failures)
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
    wide = plan("float32", f"{lack} and {facts.family} can overflow in float16, so it runs in float32.")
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
    device: Device,
    settings: Settings,
    registry: Registry,
    failures: Mapping[str, str],
) -> Plan:
    model, ranks, problems = facts.description, settings.tensor_parallel_size, []
    specs = attention_specs(model, dtype, ranks, fp8_cache=settings.kv_cache_dtype == "fp8")
    attention = choose_attention(specs, device, registry.attention, settings.attention_plugin, failures)
    spec = attention[0].spec
    capabilities = [registry.attention[choice.plugin].capabilities for choice in attention if choice.plugin]
    if dtype == "bfloat16" and not _has_bfloat16(device):
        problems.append(f"sm{device.compute_capability} has no bfloat16: leave --dtype at auto.")
    problems += dict.fromkeys(_unserved(choice, settings) for choice in attention if choice.plugin is None)

    quantization = facts.quantization or ON_LOAD.get(settings.quantization or "")
    tokens = settings.max_batch_tokens or (512 if device.type == "cpu" else 8192)
    weights = memory.weight_bytes(model, spec, ranks, quantization)
    workspace = memory.activation_bytes(model, dtype, ranks, tokens, settings.max_sequences)
    workspace += sum(declared.workspace_bytes for declared in capabilities)
    budget = memory.budget(
        device, settings.memory_fraction, weights + workspace, bool(settings.kv_cache_tokens)
    )
    per_token = 2 * model.num_layers * spec.num_kv_heads * spec.head_dim * DTYPE_BYTES[spec.kv_dtype]
    fit = Memory(device.memory, budget, weights, workspace, per_token)
    context = Context(
        model.max_positions,
        settings.max_model_len,
        settings.kv_cache_tokens,
        settings.max_sequences,
        spec.page_size,
    )

    notes = [f"Running without {part}: {failures[part]}." for part in (TUNED_OPS, GRAPHS) if part in failures]
    length = cache = 0
    try:
        length, cache = context.fit(fit)
    except MorticeError as error:
        problems.append(str(error))
    if 0 < length < context.wanted_length:
        notes.append(
            f"The context is cut from {context.wanted_length} to the {length} tokens that the cache holds."
        )
    if ranks > 1:
        problems.append("This version serves on one device: it cannot split a model yet.")
    if quantization:
        problems.append(f"This version cannot load {quantization.method} weights yet.")

    ops = "torch"
    if settings.tuned_ops and TUNED_OPS not in failures:
        ops = "cpu" if device.type == "cpu" else "gpu"
        if ops == "gpu" and device.present and (lack := Library("triton", ">=3.6").lack()):
            ops, notes = "torch", [*notes, f"Running without {TUNED_OPS}: each {lack}."]
    # A CPU can record only its own ops, which a family's own model does not use.
    recordable = device.type == "cuda" or (ops == "cpu" and registry.families[facts.family].build is None)
    graphs = recordable and settings.graphs and GRAPHS not in failures
    return Plan(
        facts=facts,
        device=device,
        ranks=ranks,
        dtype=dtype,
        quantization=quantization,
        attention=attention,
        ops=ops,
        graphs=graphs and all(declared.has_graphs_on(device) for declared in capabilities),
        max_batch_tokens=tokens,
        memory=fit,
        context=context,
        max_model_len=length,
        cache_tokens=cache,
        notes=notes,
        problems=problems,
    )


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
        )
        for window in dict.fromkeys(model.windows)
    ]


def _unserved(choice: AttentionChoice, settings: Settings) -> str:
    asked = choice.rejected if "auto" in settings.attention_plugin else settings.attention_plugin
    reasons = ". ".join(f"{name}: {'; '.join(choice.rejected[name])}" for name in asked)
    return f"No attention plugin that was allowed can serve this model. {reasons or 'None is installed'}."
