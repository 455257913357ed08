"""The hooks. Each is called once at start-up, and must not import a kernel library or torch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

import pluggy

from mortice.plugin.capabilities import AttentionBackend
from mortice.plugin.family import ModelFamily
from mortice.plugin.scheduling import SchedulerPolicy

if TYPE_CHECKING:
    import click

hookspec = pluggy.HookspecMarker("mortice")
hookimpl = pluggy.HookimplMarker("mortice")


class Hooks(Protocol):
    @hookspec
    def mortice_attention_backends(self) -> Iterable[AttentionBackend]:
        """Backends for `--attention-plugin`."""

    @hookspec
    def mortice_model_families(self) -> Iterable[ModelFamily]:
        """Families, which are chosen by a checkpoint's `model_type`."""

    @hookspec
    def mortice_scheduler_policies(self) -> Iterable[SchedulerPolicy]:
        """Policies for `--scheduler`."""

    @hookspec
    def mortice_commands(self) -> Iterable[click.Command]:
        """Subcommands of `mortice`."""
