"""Holds every request's tokens so far, so that a new engine can take over from one that is lost.

After one crash, everything is resubmitted. A request that has seen two crashes without getting
further is a suspect, and suspects run one at a time. If the engine falls under a suspect, the next
plugin is tried: should the request get on there, the plugin was at fault, and otherwise the request.
"""

import asyncio
import contextlib
import hashlib
import logging
import time

import msgspec

from mortice.engine.messages import Progress, Request, Results, Stage, Vocabulary, Work
from mortice.errors import EngineError, MorticeError, RequestError
from mortice.server import metrics
from mortice.server.launcher import MAX_RESTARTS, Launcher, RunningEngine
from mortice.server.process import STEP_SECONDS, EngineLost

log = logging.getLogger("mortice")
SUSPECT_CRASHES = 2
CLEARING_TOKENS = 4
"""Tokens that show a request to be past its crash. Recomputing alone can yield one or two."""
STEADY_SECONDS = 600
"""Restarts are counted anew after an engine has lived this long, or a request has ended."""
BARRED_SECONDS = 600
"""How long a request that stopped the engine is refused, so that a client's retries cost no restarts."""
TOKENS_AT_A_TIME, ENGINE_TOKENS = 2**18, 2**22
"""The engine copies and hashes each choice's prompt between steps: the most in a message, and in all."""


class Job:
    """A request on its way. `wake` is set whenever it becomes `due`."""

    def __init__(self, request: Request, wake: asyncio.Event, wake_each_token: bool) -> None:
        self.request, self.wake_each_token, self._wake = request, wake_each_token, wake
        self.due = False
        self.timing = metrics.Timing()
        self.unread: list[Progress] = []
        self.error: MorticeError | None = None
        self.output: list[int] = []
        self.scored = 0
        self.crashes = 0
        self.abandoned = False
        self.cleared_at = 0
        """The length of output at which its crashes are forgotten."""

    def notify(self) -> None:
        self.due = True
        self._wake.set()

    def take(self) -> list[Progress]:
        if self.error is not None:
            raise self.error
        unread, self.unread, self.due = self.unread, [], False
        return unread


def _fingerprint(request: Request) -> bytes:
    """Equal for a request, its other choices and its retries."""
    return hashlib.sha256(msgspec.msgpack.encode(msgspec.structs.replace(request, id=0, seed=0))).digest()


class Supervisor:
    def __init__(
        self, launcher: Launcher, engine: RunningEngine, vocabulary: Vocabulary | None = None
    ) -> None:
        self.engine = engine
        self.ready = True
        self._launcher, self._vocabulary = launcher, vocabulary
        self._has_vocabulary = self._flush_cache = False
        self._last = Results([], 0)
        """The present engine's latest figures."""
        self._barred: dict[bytes, tuple[float, str]] = {}
        """By fingerprint: until when, and why."""
        self._jobs: dict[int, Job] = {}
        self._held: dict[int, Job] = {}
        """The jobs that the present engine has not been given."""
        self._given_tokens = 0
        """In the prompts of the others."""
        self._aborts: list[int] = []
        self._flush_due = False
        self._suspect: Job | None = None
        self._accused: dict[str, str] = {}
        """Plugins that are left out until the suspect shows who was at fault."""
        self._restarts = 0
        self._fatal: str | None = None
        self.task = asyncio.create_task(self._supervise())
        """Ends only when it has given up."""

    def submit(self, job: Job) -> None:
        if self._fatal is not None:
            raise EngineError(self._fatal)
        if reason := self._reason_to_bar(job):
            raise EngineError(reason)
        self._jobs[job.request.id] = self._held[job.request.id] = job
        self._flush_soon()

    def abort(self, job: Job, reason: str = "abort") -> None:
        """Every job ends here, if need be before the engine has finished it."""
        job.timing.end("error" if job.error else reason)
        self._withdraw(job)

    def _withdraw(self, job: Job) -> None:
        if job is self._suspect and self._accused:
            job.abandoned = True  # only this request can show whether the plugin was at fault
        elif job.request.id in self._jobs:
            if job.request.id not in self._held:
                self._aborts.append(job.request.id)
            self._forget(job)
            self._flush_soon()

    def flush_cache(self) -> None:
        """Requests that are submitted after this find no cached prefix."""
        self._flush_cache = True
        self._flush_soon()

    @property
    def preemptions(self) -> int:
        return self._last.preemptions

    @property
    def load(self) -> metrics.Load:
        running = min(self._last.running, len(self._jobs))
        return metrics.Load(running, len(self._jobs) - running, self._last.cache_usage)

    async def close(self) -> None:
        self.task.cancel()
        await asyncio.gather(self.task, return_exceptions=True)
        self.give_up("The engine has been shut down.")

    def _flush_soon(self) -> None:
        """Whatever comes in one turn of the event loop reaches the engine together."""
        if not self._flush_due:
            self._flush_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        if not self.ready:
            return
        if self._suspect is None:
            self._suspect = next((job for job in self._held.values() if job.crashes >= SUSPECT_CRASHES), None)
        ids = self._next_ids() if self._suspect is None else self._held.keys() & {self._suspect.request.id}
        jobs = [self._held.pop(request_id) for request_id in ids]
        self._given_tokens += sum(len(job.request.prompt) for job in jobs)
        add = [msgspec.structs.replace(job.request, output=job.output, scored=job.scored) for job in jobs]
        if add or self._aborts or self._flush_cache:
            work = Work(add, self._aborts, flush_cache=self._flush_cache)
            if not self._has_vocabulary and any(request.grammar for request in add):
                work.vocabulary, self._has_vocabulary = self._vocabulary, True
            self.engine.process.send(work)
            self._aborts, self._flush_cache = [], False
        self.engine.process.expecting = len(self._jobs) > len(self._held)

    def _next_ids(self) -> list[int]:
        """Those that the engine has room for. The others wait here, where choices share their prompt."""
        most = max(ENGINE_TOKENS, 4 * self.engine.plan.cache_tokens)
        ids, room = [], min(TOKENS_AT_A_TIME, most - self._given_tokens)
        for request_id, job in self._held.items():
            if room <= 0:
                break
            ids.append(request_id)
            room -= len(job.request.prompt)
        return ids

    async def _supervise(self) -> None:
        try:
            while True:
                started = time.monotonic()
                try:
                    await self._relay()
                except EngineLost as lost:
                    if self._fatal is not None:
                        return
                    self.ready, self._has_vocabulary, self._last = False, False, Results([], 0)
                    metrics.restarts.inc()
                    self._restarts = 1 if time.monotonic() - started > STEADY_SECONDS else self._restarts + 1
                    plugins = self.engine.plan.plugins
                    await self._recover(str(lost))
                    metrics.failovers.inc(self.engine.plan.plugins != plugins)
        except Exception as error:
            self.give_up(str(error))
            raise

    async def _relay(self) -> None:
        process = self.engine.process
        process.begin(Stage("a step", may_work=STEP_SECONDS if self.engine.plan.device.type == "cpu" else 60))
        self._flush()
        while True:
            results = await process.receive()
            assert isinstance(results, Results)
            if results.preemptions and not self.preemptions:
                log.warning(
                    "The cache is full, so requests are being recomputed. A larger one would be faster."
                )
            metrics.preemptions.inc(results.preemptions - self.preemptions)
            metrics.generation_tokens.inc(sum(progress.token is not None for progress in results.progress))
            self._last = results
            for progress in results.progress:
                if (job := self._jobs.get(progress.id)) is not None:
                    self._deliver(job, progress)
            if self._held:
                self._flush_soon()

    def _deliver(self, job: Job, progress: Progress) -> None:
        if progress.finish == "not finite":
            remedy = (
                "" if (dtype := self.engine.plan.dtype) == "float32" else ": serve it with --dtype float32"
            )
            self._fail(
                job, EngineError(f"The model's logits for this request are not finite in {dtype}{remedy}.")
            )
            return
        if progress.finish == "grammar failed":
            self._fail(
                job, RequestError(f"The constraint on the output cannot be followed: {progress.error}")
            )
            return
        job.timing.advance(job.request, progress)
        job.unread.append(progress)
        if progress.token is not None:
            job.output.append(progress.token)
        if progress.prompt_logprobs:
            job.scored += len(progress.prompt_logprobs)
        if job.crashes and (progress.finish or len(job.output) >= job.cleared_at):
            job.crashes = 0
            if job is self._suspect:
                self._launcher.failures |= self._accused
                self._release(job)
        if progress.finish:
            self._restarts = 0
            self._forget(job)
        elif job.abandoned:
            self._withdraw(job)
        if progress.finish or job.wake_each_token:
            job.notify()

    def _release(self, job: Job) -> None:
        if job is self._suspect:
            self._suspect, self._accused = None, {}
            self._flush_soon()

    def _forget(self, job: Job) -> None:
        if self._jobs.pop(job.request.id, None) and not self._held.pop(job.request.id, None):
            self._given_tokens -= len(job.request.prompt)
        self._release(job)
        if not self._jobs:
            self.engine.process.expecting = False

    def _fail(self, job: Job, error: MorticeError) -> None:
        job.error = error
        job.notify()
        self._forget(job)

    def give_up(self, message: str) -> None:
        self.ready, self._fatal = False, message
        self.engine.process.stop()
        for job in list(self._jobs.values()):
            self._fail(job, EngineError(message))

    async def _recover(self, reason: str) -> None:
        if self._restarts > MAX_RESTARTS:
            raise MorticeError(f"Giving up after {MAX_RESTARTS} restarts in a row; the last time, {reason}.")
        log.warning("The engine is lost: %s. Starting another for %d requests.", reason, len(self._jobs))
        for job in self._jobs.values():
            if job.request.id not in self._held:
                job.crashes, job.cleared_at = job.crashes + 1, len(job.output) + CLEARING_TOKENS
        self._held, self._aborts, self._given_tokens = dict(self._jobs), [], 0

        if self._suspect is not None and not await self._try_next_plugin(reason):
            log.warning("A request keeps stopping the engine, and has been failed.")
            self._restarts = 0
            self._bar(self._suspect, f"This request stopped the engine each time that it ran: {reason}.")
        if not self.ready:
            self.engine, self.ready = await self._launcher.launch(), True

    def _bar(self, culprit: Job, reason: str) -> None:
        self._barred[_fingerprint(culprit.request)] = time.monotonic() + BARRED_SECONDS, reason
        for job in list(self._jobs.values()):
            if job is culprit or self._reason_to_bar(job):
                self._fail(job, EngineError(reason))

    def _reason_to_bar(self, job: Job) -> str | None:
        if not self._barred:
            return None
        self._barred = {key: entry for key, entry in self._barred.items() if entry[0] > time.monotonic()}
        return self._barred.get(_fingerprint(job.request), (0, None))[1]

    async def _try_next_plugin(self, reason: str) -> bool:
        """Start an engine without the plugins that the suspect fell on, unless that has been tried."""
        replaceable = [
            choice.plugin for choice in self.engine.plan.attention if choice.plugin and choice.fallbacks
        ]
        if self._accused or not replaceable:
            return False
        self._accused = dict.fromkeys(replaceable, f"failed under load: {reason}")
        log.warning(
            "Leaving %s out, to see whether it or a request is at fault.", " and ".join(self._accused)
        )
        with contextlib.suppress(MorticeError):
            self.engine, self.ready = await self._launcher.launch(without=self._accused), True
        return self.ready
