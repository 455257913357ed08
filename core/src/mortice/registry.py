"""Finds the installed plugins. Each entry point is loaded alone, so a broken one disturbs no other."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from typing import TYPE_CHECKING, Any, TypeVar

import pluggy

from mortice.errors import MorticeError, one_line
from mortice.plugin import CONTRACT_VERSION, AttentionBackend, ModelFamily, SchedulerPolicy
from mortice.plugin.hooks import Hooks

if TYPE_CHECKING:
    import click

T = TypeVar("T")
CORE = "mortice-core"


@dataclass(frozen=True)
class Broken:
    name: str
    package: str
    reason: str


class Catalogue(Mapping[str, T]):
    """One hook's results by name. A failed look-up says what there is instead."""

    def __init__(self, kind: str, broken: list[Broken]) -> None:
        self.kind = kind
        self.packages: dict[str, str] = {}
        self._items: dict[str, T] = {}
        self._broken = broken

    def add(self, name: str, item: T, package: str) -> None:
        if name in self._items:
            both = f"{self.packages[name]} and {package}"
            raise MorticeError(f"Both {both} provide the {self.kind} {name!r}: uninstall one of them.")
        self._items[name], self.packages[name] = item, package

    def choose(self, name: str) -> T:
        if name in self._items:
            return self._items[name]
        for broken in self._broken:
            if broken.name == name:
                raise MorticeError(
                    f"The {self.kind} {name!r} of {broken.package} cannot be used: {broken.reason}."
                )
        raise MorticeError(
            f"There is no {self.kind} {name!r}; installed: {', '.join(sorted(self)) or 'none'}."
        )

    def __getitem__(self, name: str) -> T:
        return self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)


class Registry:
    def __init__(self, allowed: Collection[str] | None = None) -> None:
        """`allowed` names the entry points that may load, besides core's own. `None` allows all."""
        self.broken: list[Broken] = []
        self._loaded: list[tuple[str, str, pluggy.PluginManager]] = []
        entries = sorted(metadata.entry_points(group="mortice"), key=lambda entry: entry.name)
        if unknown := sorted(set(allowed or ()) - {entry.name for entry in entries}):
            raise MorticeError(f"--plugins names {unknown[0]!r}, which is not installed.")
        for entry in entries:
            package = entry.dist.name if entry.dist else entry.module
            if allowed is not None and entry.name not in allowed and package != CORE:
                continue
            manager = pluggy.PluginManager("mortice")
            manager.add_hookspecs(Hooks)
            try:
                manager.register(entry.load())
                manager.check_pending()
            except (Exception, SystemExit) as error:
                self.broken.append(Broken(entry.name, package, f"it failed to load ({one_line(error)})"))
            else:
                self._loaded.append((entry.name, package, manager))

    @cached_property
    def attention(self) -> Catalogue[AttentionBackend]:
        return self._collect("attention plugin", "mortice_attention_backends")

    @cached_property
    def families(self) -> Catalogue[ModelFamily]:
        return self._collect("model family", "mortice_model_families")

    @cached_property
    def policies(self) -> Catalogue[SchedulerPolicy]:
        return self._collect("scheduler", "mortice_scheduler_policies")

    @cached_property
    def commands(self) -> Catalogue[click.Command]:
        return self._collect("command", "mortice_commands")

    def _collect(self, kind: str, hook: str) -> Catalogue[Any]:
        catalogue: Catalogue[Any] = Catalogue(kind, self.broken)
        for entry, package, manager in self._loaded:
            try:
                offers = [(item.name, item) for items in getattr(manager.hook, hook)() for item in items]
            except (Exception, SystemExit) as error:
                self.broken.append(Broken(entry, package, f"its hook {hook} failed ({one_line(error)})"))
                continue
            for name, item in offers:
                if (version := getattr(item, "contract_version", CONTRACT_VERSION)) == CONTRACT_VERSION:
                    catalogue.add(name, item, package)
                else:
                    reason = f"it is built for contract version {version}, and this is {CONTRACT_VERSION}"
                    self.broken.append(Broken(name, package, reason))
        return catalogue


def split_names(listed: str) -> list[str]:
    return [name.strip() for name in listed.split(",") if name.strip()]


def allowed_by_environment() -> list[str] | None:
    """`MORTICE_PLUGINS`, for commands that take no settings."""
    listed = os.environ.get("MORTICE_PLUGINS")
    return split_names(listed) if listed else None
