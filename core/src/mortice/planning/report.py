"""A plan as a table and as JSON."""

from dataclasses import asdict
from typing import Any

from rich.table import Table
from rich.text import Text

from mortice.planning.memory import gib
from mortice.planning.plan import Plan
from mortice.plugin import AttentionSpec, Feature

_OPS = {"cpu": "numba", "gpu": "Triton", "torch": "torch"}


def _longest_context(plan: Plan) -> int:
    room = plan.cache_tokens or plan.memory.cache_room
    return plan.context.longest(room, plan.context.model_limit or room)


def as_json(plan: Plan) -> dict[str, Any]:
    return {
        "servable": plan.servable,
        "problems": plan.problems,
        "notes": plan.notes,
        "family": plan.facts.family,
        "device": asdict(plan.device),
        "tensor_parallel_size": plan.ranks,
        "dtype": plan.dtype,
        "quantization": plan.quantization and plan.quantization.method,
        "ops": _OPS[plan.ops],
        "graphs": plan.graphs,
        "max_model_len": plan.max_model_len,
        "memory": {
            **asdict(plan.memory),
            "fits": plan.cache_tokens > 0,
            "cache_tokens": plan.cache_tokens,
            "longest_context": _longest_context(plan),
        },
        "attention": [
            {
                "window": choice.spec.window,
                "head_dim": choice.spec.head_dim,
                "group": choice.spec.group_size,
                "page_size": choice.spec.page_size,
                "features": sorted(choice.spec.features),
                "plugin": choice.plugin,
                "fallbacks": choice.fallbacks,
                "rejected": choice.rejected,
                "needs": choice.needs,
            }
            for choice in plan.attention
        ],
    }


def describe_spec(spec: AttentionSpec) -> str:
    parts = [f"head dim {spec.head_dim}", f"GQA group {spec.group_size}"]
    parts += [f"window {spec.window}"] if spec.window else []
    return ", ".join([*parts, *sorted(spec.features - {Feature.WINDOW})])


def as_table(plan: Plan) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")

    def row(label: str, text: str, style: str = "") -> None:
        table.add_row(Text(label), Text(text, style))

    model, memory = plan.facts.description, plan.memory
    weights = f", {plan.quantization.method} weights" if plan.quantization else ""
    row("model", f"{plan.facts.family}, {model.num_layers} layers, {plan.dtype}{weights}")
    row("device", f"{plan.ranks} × {plan.device}" if plan.ranks > 1 else str(plan.device))
    for choice in plan.attention:
        row("attention", f"{model.windows.count(choice.spec.window)} layers: {describe_spec(choice.spec)}")
        for name in [choice.plugin, *choice.fallbacks] if choice.plugin else []:
            role = "chosen" if name == choice.plugin else "in reserve"
            row(
                f"  {name}",
                "; ".join([role, *choice.needs.get(name, [])]),
                "green" if name == choice.plugin else "",
            )
        for name, reasons in choice.rejected.items():
            row(f"  {name}", "rejected: " + "; ".join(reasons), "dim")
    replayed = (
        "steps replayed from a tape" if plan.device.type == "cpu" else "decode steps replayed from graphs"
    )
    row("ops", _OPS[plan.ops] + (f", with {replayed}" if plan.graphs else ""))
    cache = f"cache {gib(plan.cache_tokens * memory.bytes_per_token)} ({plan.cache_tokens:,} tokens)"
    row("memory", f"weights {gib(memory.weights)}, workspace {gib(memory.workspace)}, {cache}")
    if plan.max_model_len:
        row("context", f"{plan.max_model_len:,} tokens")
    for note in plan.notes:
        row("note", note, "yellow")
    for problem in plan.problems:
        row("problem", problem, "red")
    return table
