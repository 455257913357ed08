"""The conformance suite for attention plugins. Importing this loads neither torch nor NumPy."""

import click

from mortice.plugin import hookimpl
from mortice_conformance.command import conformance


@hookimpl
def mortice_commands() -> list[click.Command]:
    return [conformance]
