"""`mortice plan`."""

import json
import sys
from typing import Any

import click

from mortice.cli.options import load_settings, settings_options
from mortice.errors import MorticeError
from mortice.planning.devices import devices_for
from mortice.planning.facts import ModelFacts
from mortice.planning.plan import Plan, check_names, make_plan
from mortice.registry import Registry
from mortice.server.checkpoint import Checkpoint
from mortice.settings import Settings


def plan_for(settings: Settings, registry: Registry) -> Plan:
    check_names(settings, registry)
    facts = ModelFacts.read(Checkpoint(settings).config(), registry, settings.trust_remote_code)
    return make_plan(facts, devices_for(settings.device, settings.tensor_parallel_size), settings, registry)


@click.command()
@settings_options
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON.")
def plan(as_json: bool, **flags: Any) -> None:
    """Show how MODEL would be served on a device, and why. Exits with 1 if it cannot be."""
    from rich.console import Console

    from mortice.planning import report

    settings = load_settings(flags)
    try:
        made = plan_for(settings, Registry(settings.plugins))
    except MorticeError as error:
        if as_json:
            click.echo(
                json.dumps(
                    {
                        "servable": False,
                        "problems": [str(error)],
                        "dtype": None,
                        "memory": None,
                        "attention": [],
                    }
                )
            )
        raise
    if as_json:
        click.echo(json.dumps(report.as_json(made), indent=2))
    else:
        Console().print(report.as_table(made))
    sys.exit(0 if made.servable else 1)
