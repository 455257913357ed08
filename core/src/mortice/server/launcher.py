"""Starts an engine that works: plan, prove, load, and on any failure plan again without what failed."""

import asyncio
import logging
from dataclasses import dataclass
from typing import TypeVar

from rich.console import Console

from mortice.engine.messages import Hello, Load, Proved, Ready, Start, ToFront
from mortice.errors import MorticeError
from mortice.planning.facts import ModelFacts
from mortice.planning.plan import Plan, make_plan
from mortice.planning.report import as_table
from mortice.registry import Registry
from mortice.server.checkpoint import Checkpoint
from mortice.server.process import EngineLost, EngineProcess
from mortice.settings import Settings

log = logging.getLogger("mortice")
M = TypeVar("M", bound=ToFront)


@dataclass(frozen=True)
class RunningEngine:
    process: EngineProcess
    plan: Plan
    max_model_len: int
    cache_tokens: int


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

    async def launch(self, process: EngineProcess | None = None) -> RunningEngine:
        """Each attempt has a new process, since a CUDA fault poisons its own. `process` is for the first."""
        while True:
            process = process or EngineProcess(self._settings.device, self._settings.hang_timeout)
            try:
                return await self._attempt(process)
            except EngineLost as lost:
                reason = str(lost).rstrip(".")
                if lost.final:
                    raise MorticeError(f"{reason}.") from None
                if not lost.stage.suspects:
                    raise MorticeError(f"The engine failed in {lost.stage.doing}: {reason}.") from None
                for suspect in lost.stage.suspects:
                    self.failures[suspect] = f"failed in {lost.stage.doing}: {reason}"
                    log.warning("%s %s.", suspect, self.failures[suspect])
            except BaseException:
                process.stop()
                raise
            process = None

    async def _attempt(self, process: EngineProcess) -> RunningEngine:
        settings = self._settings
        await process.connect()
        device = (await _expect(process, Hello)).device
        plan = make_plan(self._facts, device, settings, self._registry, self.failures)
        if not plan.servable:
            raise MorticeError(" ".join(plan.problems))
        self._show(plan)
        options, interval = settings.options_by_plugin(), settings.stream_interval / 1000
        process.send(
            Start(plan, settings.plugins, options, settings.scheduler, settings.prefix_cache, interval)
        )
        await _expect(process, Proved)

        process.expecting = False
        files = (
            None
            if settings.load_format == "dummy"
            else await asyncio.to_thread(self._checkpoint.weight_files)
        )
        process.expecting = True
        process.send(Load(files))
        ready = await _expect(process, Ready)
        log.info(
            "Engine %d is warm on %s, with a context of %d tokens and a cache of %d.",
            process.pid, " and ".join(plan.plugins), ready.max_model_len, ready.cache_tokens,
        )  # fmt: skip
        # Requests are accepted against these, so a later engine must match them.
        self._settings = settings.model_copy(
            update={"max_model_len": ready.max_model_len, "dtype": plan.dtype}
        )
        return RunningEngine(process, plan, ready.max_model_len, ready.cache_tokens)

    def _show(self, plan: Plan) -> None:
        if (choices := (plan.plugins, plan.ops, plan.graphs)) != self._shown and log.isEnabledFor(
            logging.INFO
        ):
            console = Console(width=110, color_system=None)
            with console.capture() as captured:
                console.print(as_table(plan))
            log.info("The plan:\n%s", "\n".join(f"  {line.rstrip()}" for line in captured.get().splitlines()))
        self._shown = choices
