"""Flags made from the settings model, so that each setting is defined once."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, get_args, get_origin

import click
from click.core import ParameterSource

from mortice.settings import Settings, flag

F = TypeVar("F", bound=Callable[..., Any])


def choices_of(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in choices_of(part)]


def default_of(name: str) -> str:
    default = Settings.model_fields[name].default
    if isinstance(default, bool):
        return "on" if default else "off"
    return ",".join(default) if isinstance(default, tuple) else "" if default is None else str(default)


def settings_options(command: F) -> F:
    """Values stay text here. The settings model checks them, from whichever source they come."""
    for name, field in reversed(Settings.model_fields.items()):
        if name == "model":
            continue
        text = (
            f"{field.description} [default: {default}]"
            if (default := default_of(name))
            else field.description
        )
        if field.annotation is bool:
            command = click.option(f"{flag(name)}/--no-{flag(name)[2:]}", name, help=text)(command)
        else:
            metavar = "|".join(choices_of(field.annotation)) or "VALUE"
            command = click.option(flag(name), name, metavar=metavar, help=text)(command)
    return click.argument("model", required=False)(command)


def load_settings(flags: dict[str, Any]) -> Settings:
    source = click.get_current_context().get_parameter_source
    return Settings.load(
        **{name: value for name, value in flags.items() if source(name) != ParameterSource.DEFAULT}
    )
