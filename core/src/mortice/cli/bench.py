"""`mortice bench`."""

import asyncio
import json
import re
from typing import Any

import click


def _lengths(_: click.Context, __: click.Parameter, text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d{0,6})(?:-(\d{1,7}))?", text)
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise click.BadParameter("give a number of tokens, or a range such as 64-256.")
    return int(match[1]), int(match[2] or match[1])


@click.group()
def bench() -> None:
    pass


@bench.command(context_settings={"show_default": True})
@click.option("--url", default="http://127.0.0.1:8000", help="An OpenAI-compatible server.")
@click.option("--model", help="The name to ask for. Unset: the server's first.")
@click.option("--api-key", envvar="MORTICE_API_KEY", help="Sent as a bearer token.")
@click.option("--requests", type=click.IntRange(1), default=64)
@click.option("--concurrency", type=click.IntRange(1), default=32)
@click.option("--prompt-tokens", default="64-256", callback=_lengths, help="A number or a range.")
@click.option("--output-tokens", default="64-192", callback=_lengths, help="A number or a range.")
@click.option(
    "--shared-prefix", type=click.IntRange(0), default=0, help="More tokens, common to all prompts."
)
@click.option("--temperature", type=float, default=0.0)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def serve(url: str, model: str | None, api_key: str | None, as_json: bool, **load: Any) -> None:
    """Measure a server's throughput, time to first token and time per token."""
    from mortice.bench.serve import Workload, run

    figures = asyncio.run(run(url, model, api_key, Workload(**load)))
    if as_json:
        click.echo(json.dumps(figures, indent=2))
        return
    click.echo(
        "{requests} requests in {seconds:.2f} s, with {prompt_tokens:,} prompt and {output_tokens:,} output tokens\n"
        "throughput             {output_tokens_per_second:,.1f} output tokens/s, {requests_per_second:.2f} requests/s".format(
            **figures
        )
    )
    for label in "time to first token", "time per output token":
        if spread := figures[f"{label.replace(' ', '_')}_ms"]:
            click.echo(f"{label:23}median {spread['median']:.2f} ms, p99 {spread['p99']:.2f} ms")
