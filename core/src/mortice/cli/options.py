"""Flags made from the settings model, so that each setting is defined once."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, get_args, get_origin

import click
from click.core import ParameterSource

from mortice.cli.peers import ALIASES, Alias, meaning
from mortice.errors import MorticeError
from mortice.server import logs
from mortice.settings import HTTP_SETTINGS, Settings, flag

log = logging.getLogger("mortice")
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


def _help(name: str) -> str:
    others = ", ".join(alias.flag for alias in ALIASES if alias.setting == name and alias.switch is None)
    notes = [f"[default: {default}]"] if (default := default_of(name)) else []
    return " ".join([str(Settings.model_fields[name].description), *notes, others and f"[also: {others}]"])


def _parameter(alias: Alias) -> str:
    return "alias" + alias.flag.replace("-", "_")


def _add_options(command: F, names: Sequence[str]) -> F:
    """Values stay text here. The settings model checks them, from whichever source they come."""
    for name in reversed(names):
        if name == "model":
            continue
        if (annotation := Settings.model_fields[name].annotation) is bool:
            command = click.option(f"{flag(name)}/--no-{flag(name)[2:]}", name, help=_help(name))(command)
        else:
            metavar = "|".join(choices_of(annotation)) or "VALUE"
            command = click.option(flag(name), name, metavar=metavar, help=_help(name))(command)
    for alias in ALIASES:
        if alias.setting in names:
            is_flag = alias.switch is not None
            command = click.option(alias.flag, _parameter(alias), is_flag=is_flag, hidden=True)(command)
    return click.argument("model", required=False)(command)


def settings_options(command: F) -> F:
    return _add_options(command, list(Settings.model_fields))


def engine_options(command: F) -> F:
    """The settings of a command that does not serve HTTP."""
    return _add_options(command, [name for name in Settings.model_fields if name not in HTTP_SETTINGS])


def load_settings(flags: dict[str, Any]) -> Settings:
    """Also sets up the log."""
    source = click.get_current_context().get_parameter_source
    given = {name: value for name, value in flags.items() if source(name) != ParameterSource.DEFAULT}
    typed = {alias: given.pop(_parameter(alias)) for alias in ALIASES if _parameter(alias) in given}
    aliases = {meaning(alias, typed): text for alias, text in typed.items()}
    spelt: dict[str, str] = {}
    for alias, text in aliases.items():
        value = alias.convert(text) if alias.switch is None else alias.switch
        if given.setdefault(alias.setting, value) != value:
            other = spelt.get(alias.setting, flag(alias.setting))
            raise MorticeError(f"{other} and {alias.flag} are one setting, and disagree: give one of them.")
        spelt[alias.setting] = alias.flag
    settings = Settings.load(spelt, **given)
    logs.configure(settings)
    for alias in aliases:
        if alias.caveat:
            log.info("%s is taken as %s. %s", alias.flag, flag(alias.setting), alias.caveat)
    return settings
