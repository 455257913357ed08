"""The step loop. On a GPU the host prepares one step while the device runs the last."""

import time
from concurrent.futures import Future, wait
from dataclasses import replace

from mortice.engine.channel import Channel
from mortice.engine.grammar import Grammar, GrammarCompiler
from mortice.engine.messages import Progress, Request, Results, Vocabulary, Work
from mortice.engine.runner import Launched, Runner
from mortice.engine.scheduler import Scheduler
from mortice.engine.sequence import Sequence
from mortice.engine.sharing import PrefixFinder
from mortice.engine.speculation import Speculator
from mortice.errors import one_line

COMPILE_POLL_SECONDS = 0.002
LEAST_INTERVAL, INTERVAL_PER_STREAM, LONGEST_INTERVAL = 0.025, 0.004, 0.1
"""Seconds. A write to a stream takes about 0.1 ms from a CPU's model; these keep that to a few percent."""


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner, overlap: bool) -> None:
        self.scheduler, self.runner, self.overlap = scheduler, runner, overlap
        self.speculator: Speculator | None = None
        self.prefixes: PrefixFinder | None = None
        self._in_flight: Launched | None = None
        self._compiler: GrammarCompiler | None = None
        self._compiling: dict[int, tuple[Request, Future[Grammar]]] = {}

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not self._compiling

    def serve(self, channel: Channel, interval: float | None) -> None:
        """Waking the front and its clients takes cores from the model, so tokens are gathered for a time."""
        scheduler, due = self.scheduler, 0.0
        gathered: list[Progress] = []
        while True:
            if self.idle:
                backing = self.runner.worker.attention.backing
                while backing and not channel.has_message() and backing.take_ahead():
                    pass
                self._take(channel.receive(Work))
            while channel.has_message():
                self._take(channel.receive(Work))
            gathered += (progress := self.step())
            if (now := time.monotonic()) >= due or self.idle:
                # Sent even when empty, which tells the front that a long prompt is moving.
                sent, gathered, due = gathered, [], now + (self._interval() if interval is None else interval)
            elif urgent := {one.id for one in progress if one.first or one.finish}:
                sent = [one for one in gathered if one.id in urgent]
                gathered = [one for one in gathered if one.id not in urgent]
            else:
                continue
            load = len(scheduler.running), len(scheduler.waiting) + len(self._compiling)
            usage = 1 - scheduler.pool.available / scheduler.pool.size
            channel.send(Results(sent, scheduler.preemptions, *load, usage))

    def _interval(self) -> float:
        shared_cores = self.runner.worker.device == "cpu"
        return min(
            max(LEAST_INTERVAL, INTERVAL_PER_STREAM * len(self.scheduler.running) * shared_cores),
            LONGEST_INTERVAL,
        )

    def run(self, requests: list[Request], vocabulary: Vocabulary | None = None) -> list[Progress]:
        """Run requests to their end, with no front."""
        self._take(Work(requests, vocabulary=vocabulary))
        progress = []
        while not self.idle:
            progress += self.step()
        return progress

    def _take(self, work: Work) -> None:
        if work.vocabulary is not None:
            self._compiler = GrammarCompiler(work.vocabulary)
        if work.flush_cache:
            self.scheduler.pool.forget_prefixes()
        for request in work.add:
            if request.grammar is None:
                self.scheduler.add(request)
            else:
                assert self._compiler is not None
                self._compiling[request.id] = request, self._compiler.submit(request)
        for request_id in work.abort:
            self.scheduler.abort(request_id)
            if request_id in self._compiling:
                self._compiling.pop(request_id)[1].cancel()

    def step(self) -> list[Progress]:
        progress = self._add_compiled() if self._compiling else []
        if (guesses := self._guess()) and self._in_flight:
            progress += self._retire()  # guesses follow the token that it holds
            guesses = self._guess()
        if not (step := self.scheduler.schedule(guesses)):
            return progress + self._retire()
        step, runs = self.prefixes.arrange(step) if self.prefixes else (step, [])
        computed = self.runner.forward(step, runs)
        if computed.constrained:
            progress += (
                self._retire()
            )  # a grammar's mask follows its token, and is made while the device works
        launched = self.runner.sample(computed)
        progress += self._retire()
        self._in_flight = launched
        return progress if self.overlap and not launched.guessed else progress + self._retire()

    def _guess(self) -> dict[Sequence, list[int]]:
        return self.speculator.guess(self.scheduler.running) if self.speculator else {}

    def _add_compiled(self) -> list[Progress]:
        failures = []
        if self.scheduler.idle:
            wait([future for _, future in self._compiling.values()], COMPILE_POLL_SECONDS, "FIRST_COMPLETED")
        for request, future in [pair for pair in self._compiling.values() if pair[1].done()]:
            del self._compiling[request.id]
            if (error := future.exception()) is None:
                self.scheduler.add(request).grammar = future.result()
            else:
                failures.append(Progress(request.id, finish="grammar failed", error=one_line(error)))
        return failures

    def _retire(self) -> list[Progress]:
        """What the step in flight gave, if there is one."""
        if (launched := self._in_flight) is None:
            return []
        self._in_flight, progress = None, self.scheduler.retire(launched.step, launched.wait())
        if launched.guessed:
            for chunk, one in zip(launched.step, progress, strict=True):
                if one and one.token is not None:
                    self.runner.sampler.keep(chunk.sequence, one.token)
        if launched.scores is not None:
            for index, logprobs in zip(launched.scored_chunks, launched.scores.read(), strict=True):
                if one := progress[index]:
                    one.logprobs = replace(
                        logprobs, top=logprobs.top[: launched.step[index].sequence.request.logprobs]
                    )
        for index, scores in launched.prompt_scores:
            if one := progress[index]:
                one.prompt_logprobs = (one.prompt_logprobs or []) + scores.read()
        return [
            one for one in progress if one and (one.token is not None or one.finish or one.prompt_logprobs)
        ]
