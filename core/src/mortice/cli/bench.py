"""`mortice bench`."""

import asyncio
import json
import re
from dataclasses import fields
from typing import Any

import click

from mortice.bench.workload import FIRST_ORDINARY_TOKEN, Workload
from mortice.cli.options import F, engine_options, load_settings
from mortice.errors import MorticeError


def _lengths(_: click.Context, __: click.Parameter, text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d{0,6})(?:-(\d{1,7}))?", text)
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise click.BadParameter("give a number of tokens, or a range such as 64-256.")
    return int(match[1]), int(match[2] or match[1])


def _workload_options(command: F) -> F:
    for option in (
        click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON."),
        click.option(
            "--vocabulary",
            type=click.IntRange(FIRST_ORDINARY_TOKEN + 1),
            default=10_000,
            help="Prompts use token ids below this.",
        ),
        click.option("--temperature", type=float, default=0.0),
        click.option(
            "--shared-prefix", type=click.IntRange(0), default=0, help="More tokens, common to all prompts."
        ),
        click.option("--output-tokens", default="64-192", callback=_lengths, help="A number or a range."),
        click.option("--prompt-tokens", default="64-256", callback=_lengths, help="A number or a range."),
        click.option("--requests", type=click.IntRange(1), default=64),
    ):
        command = option(command)
    return command


def _show(figures: dict[str, Any], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(figures, indent=2))
        return
    summary = (
        "{requests} requests in {seconds:.2f} s: {prompt_tokens:,} tokens in, {output_tokens:,} out\n"
        "throughput             {output_tokens_per_second:,.1f} output tokens/s, "
        "{requests_per_second:.2f} requests/s"
    )
    click.echo(summary.format(**figures))
    for label in "time to first token", "time per output token":
        if spread := figures.get(f"{label.replace(' ', '_')}_ms"):
            click.echo(f"{label:23}median {spread['median']:.2f} ms, p99 {spread['p99']:.2f} ms")


@click.group()
def bench() -> None:
    pass


@bench.command(context_settings={"show_default": True})
@click.option("--url", default="http://127.0.0.1:8000", help="An OpenAI-compatible server.")
@click.option("--model", help="The name to ask for. Unset: the server's first.")
@click.option("--api-key", help="Sent as a bearer token.")
@click.option("--concurrency", type=click.IntRange(1), default=32)
@_workload_options
def serve(
    url: str, model: str | None, api_key: str | None, concurrency: int, as_json: bool, **load: Any
) -> None:
    """Measure a server's throughput, time to first token and time per token."""
    from mortice.bench.serve import run

    _show(asyncio.run(run(url, model, api_key, Workload(**load), concurrency)), as_json)


@bench.command()
@_workload_options
@engine_options
def offline(as_json: bool, **flags: Any) -> None:
    """Measure MODEL's throughput through the Python API."""
    from mortice.bench.offline import run
    from mortice.llm import LLM

    load = Workload(**{field.name: flags.pop(field.name) for field in fields(Workload)})
    with LLM(**load_settings(flags).model_dump()) as llm:
        run(llm, load.warm_up())
        _show(run(llm, load), as_json)


@bench.command()
@engine_options
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def attention(as_json: bool, **flags: Any) -> None:
    """Time each attention plugin on MODEL's geometry, against the device's limits."""
    import torch
    from rich.console import Console

    from mortice.bench import attention
    from mortice.bench.limits import measure_limits
    from mortice.cli.plan import plan_for
    from mortice.registry import Registry

    settings = load_settings(flags)
    registry = Registry(settings.plugins)
    plan = plan_for(settings, registry)
    if not plan.device.present:
        raise MorticeError(
            f"--device {settings.device} is not a device of this machine, so it cannot be timed."
        )
    if plan.device.type == "cuda":
        torch.cuda.set_device(plan.device.index)
    limits, layers = measure_limits(plan.device, plan.dtype), []
    for choice in plan.attention:
        names = [choice.plugin, *choice.fallbacks] if choice.plugin else choice.rejected
        results = list(attention.run(choice.spec, [registry.attention[name] for name in names], plan.device))
        layers.append(attention.as_json(choice.spec, limits, results))
        if not as_json:
            Console().print(attention.table(choice.spec, plan.device, limits, results))
    if as_json:
        click.echo(json.dumps({"device": plan.device.name, **vars(limits), "layers": layers}, indent=2))
