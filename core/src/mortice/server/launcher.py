"""Starts an engine that works: plan, prove, load, and on any failure plan again without what failed."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from rich.console import Console

from mortice.engine.messages import Load, Proved, Ready, Start, ToFront
from mortice.errors import MorticeError
from mortice.planning.facts import ModelFacts
from mortice.planning.plan import Plan, make_plan
from mortice.planning.report import as_table
from mortice.registry import Registry
from mortice.server.checkpoint import Checkpoint
from mortice.server.process import EngineLost, EngineProcess
from mortice.settings import Settings

log = logging.getLogger("mortice")
MAX_RESTARTS = 8
M = TypeVar("M", bound=ToFront)


@dataclass(frozen=True)
class RunningEngine:
    process: EngineProcess
    plan: Plan
    max_model_len: int


async def _expect(process: EngineProcess, kind: type[M]) -> M:
    message = await process.receive()
    assert isinstance(message, kind)
    return message


class Launcher:
    def __init__(
        self, settings: Settings, registry: Registry, checkpoint: Checkpoint, facts: ModelFacts
    ) -> None:
        self.failures: dict[str, str] = {}
        """What each plugin or other part did wrong. No later engine uses it."""
        self._settings, self._registry, self._checkpoint, self._facts = settings, registry, checkpoint, facts
        self._shown: object = None
        self._has_served = False

    async def launch(
        self, process: EngineProcess | None = None, without: Mapping[str, str] = {}
    ) -> RunningEngine:
        """Each attempt has a new process, since a CUDA fault poisons its own.

        `process` is for the first attempt. `without` leaves out more parts, for this engine only.
        """
        retries = 0
        while True:
            process = process or EngineProcess(self._settings)
            try:
                return await self._attempt(process, self.failures | dict(without))
            except EngineLost as lost:
                failure = f"failed in {lost.stage.doing}: {lost}"
                if lost.final:
                    raise MorticeError(f"{lost}.") from None
                if self._has_served and (lost.killed or not lost.stage.suspects) and retries < MAX_RESTARTS:
                    retries += 1
                    log.warning("The new engine %s. Trying again.", failure)
                elif lost.stage.suspects:
                    self.failures |= dict.fromkeys(lost.stage.suspects, failure)
                    log.warning("%s %s.", " and ".join(lost.stage.suspects), failure)
                else:
                    raise MorticeError(f"The engine {failure}.") from None
            except BaseException:
                process.stop()
                raise
            process = None

    async def _attempt(self, process: EngineProcess, failures: Mapping[str, str]) -> RunningEngine:
        settings = self._settings
        plan = make_plan(self._facts, await process.connect(), settings, self._registry, failures)
        if not plan.servable:
            raise MorticeError(" ".join(plan.problems))
        self._show(plan)
        options, interval = (
            settings.options_by_plugin(),
            settings.stream_interval and settings.stream_interval / 1000,
        )
        scheduling = settings.scheduler, settings.prefix_cache, interval, settings.speculation
        process.send(Start(plan, settings.plugins, options, *scheduling), every_rank=True)
        await _expect(process, Proved)

        process.expecting = False
        files = (
            None
            if settings.load_format == "dummy"
            else await asyncio.to_thread(self._checkpoint.weight_files)
        )
        process.expecting = True
        process.send(Load(files), every_rank=True)
        ready = await _expect(process, Ready)
        log.info(
            "Engine %d is warm on %s, with a context of %d tokens and a cache of %d.",
            process.pid, " and ".join(plan.plugins), ready.max_model_len, ready.cache_tokens,
        )  # fmt: skip
        # Requests are accepted against these, so a later engine must match them.
        pinned: dict[str, object] = {"max_model_len": ready.max_model_len, "dtype": plan.dtype}
        if ready.cache_tokens < 2 * ready.max_model_len:
            # Memory barely holds the context, so another plugin's workspace must come out of the margin.
            pinned |= {"kv_cache_tokens": ready.cache_tokens, "memory_fraction": None}
        self._settings, self._has_served = settings.model_copy(update=pinned), True
        return RunningEngine(process, plan, ready.max_model_len)

    def _show(self, plan: Plan) -> None:
        choices = plan.plugins, plan.ops, plan.graphs
        if choices != self._shown and log.isEnabledFor(logging.INFO):
            console = Console(width=110, color_system=None)
            with console.capture() as captured:
                console.print(as_table(plan))
            log.info("The plan:\n%s", "\n".join(f"  {line.rstrip()}" for line in captured.get().splitlines()))
        self._shown = choices
