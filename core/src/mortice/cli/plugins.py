"""`mortice plugins`."""

import json
from typing import Any

import click

from mortice.plugin import Capabilities, Support
from mortice.plugin.capabilities import describe_values
from mortice.registry import Registry, allowed_by_environment


def _columns(support: Support) -> dict[str, str]:
    return {
        "devices": support.describe_devices(),
        "dtypes": ", ".join(support.dtypes),
        "head dims": describe_values(support.head_dims),
        "GQA groups": describe_values(support.group_sizes),
        "page sizes": describe_values(support.page_sizes),
        "features": ", ".join(support.features) or "none",
    }


def _has_graphs(capabilities: Capabilities) -> bool:
    return capabilities.cuda_graphs or capabilities.cpu_graphs


def support_table(capabilities: Capabilities) -> str:
    """A declaration in Markdown, for a plugin's README."""
    rows = [_columns(support) for support in capabilities.supports]
    lines = [
        [name[0].upper() + name[1:] for name in rows[0]],
        ["---"] * len(rows[0]),
        *(row.values() for row in rows),
    ]
    needs = ", ".join(f"`{needed}`" for needed in capabilities.requires) or "nothing more"
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"{table}\nNeeds {needs}. Graphs: {'yes' if _has_graphs(capabilities) else 'no'}."


def _listing(registry: Registry) -> dict[str, Any]:
    return {
        "attention": {
            name: {
                "package": registry.attention.packages[name],
                "lacks": backend.capabilities.lacks(),
                "graphs": _has_graphs(backend.capabilities),
                "supports": [_columns(support) for support in backend.capabilities.supports],
            }
            for name, backend in registry.attention.items()
        },
        "families": registry.families.packages,
        "schedulers": registry.policies.packages,
        "broken": [vars(broken) for broken in registry.broken],
    }


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")
@click.option("--markdown", metavar="NAME", help="Print one attention plugin's support table for its README.")
def plugins(as_json: bool, markdown: str | None) -> None:
    registry = Registry(allowed_by_environment())
    if markdown:
        click.echo(support_table(registry.attention.choose(markdown).capabilities))
        return
    listing = _listing(registry)
    if as_json:
        click.echo(json.dumps(listing, indent=2))
        return
    click.secho("Attention", bold=True)
    for name, plugin in listing["attention"].items():
        state = click.style("; ".join(plugin["lacks"]), fg="yellow")
        click.echo(f"  {click.style(name, bold=True)} ({plugin['package']}) {state}".rstrip())
        for support in plugin["supports"]:
            click.echo(f"    {support.pop('devices')}: {support.pop('dtypes')}")
            click.echo(click.wrap_text("; ".join(map(": ".join, support.items())), 100, "      ", "      "))
    for title, key in ("Model families", "families"), ("Schedulers", "schedulers"):
        click.secho(title, bold=True)
        for package in dict.fromkeys(listing[key].values()):
            click.echo(
                f"  {', '.join(name for name, owner in listing[key].items() if owner == package)} ({package})"
            )
    if registry.broken:
        click.secho("Not usable", bold=True, fg="red")
    for broken in registry.broken:
        click.echo(f"  {broken.name} ({broken.package}): {broken.reason}")
