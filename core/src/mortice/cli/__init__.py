"""The `mortice` command. Each subcommand is imported only when it is used, so that help is quick."""

import io
import sys
from pkgutil import resolve_name
from typing import Any

import click

from mortice.cli.terminal import tell
from mortice.errors import MorticeError

BUILT_IN = {
    "serve": "Serve a model over HTTP.",
    "generate": "Continue one prompt, or every line of a JSON Lines file.",
    "chat": "Talk to a model in the terminal.",
    "plan": "Show how a model would be served on a device, and why.",
    "plugins": "List the installed plugins and what they support.",
    "bench": "Measure a server or the attention plugins.",
}


def _from_plugins() -> dict[str, click.Command]:
    from mortice.registry import Registry, allowed_by_environment

    return dict(Registry(allowed_by_environment()).commands)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*BUILT_IN, *_from_plugins()]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in BUILT_IN:
            return _from_plugins().get(cmd_name)
        command: click.Command = resolve_name(f"mortice.cli.{cmd_name}:{cmd_name}")
        command.help = command.help or BUILT_IN[cmd_name]
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            from mortice.cli.peers import instead_of

            if advice := instead_of(error.option_name):
                raise click.UsageError(f"There is no {error.option_name}: {advice}.") from None
            raise

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        others = {name: command.get_short_help_str(80) for name, command in _from_plugins().items()}
        with formatter.section("Commands"):
            formatter.write_dl([*(BUILT_IN | others).items()])


@click.group(
    cls=_Commands,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 110,
        "token_normalize_func": lambda name: name.replace("_", "-"),  # vLLM takes either
    },
)
@click.version_option(package_name="mortice-core", prog_name="mortice")
def cli() -> None:
    """An LLM inference server whose attention backends are proved before they serve."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the locale cannot
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        cli(prog_name="mortice")
    except MorticeError as error:
        tell(f"Error: {error}")
        sys.exit(1)
