"""The step loop. On a GPU the host prepares one step while the device runs the last."""

import time
from dataclasses import replace

from mortice.engine.channel import Channel
from mortice.engine.messages import Progress, Request, Results, Work
from mortice.engine.runner import Launched, Runner
from mortice.engine.scheduler import Scheduler


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner, overlap: bool) -> None:
        self.scheduler, self.runner, self.overlap = scheduler, runner, overlap
        self._in_flight: Launched | None = None

    def serve(self, channel: Channel, interval: float) -> None:
        """Waking the front and its clients takes cores from the model, so tokens are gathered for a time."""
        gathered: list[Progress] = []
        due = 0.0
        while True:
            while self.scheduler.idle or channel.has_message():
                work = channel.receive(Work)
                for request in work.add:
                    self.scheduler.add(request)
                for request_id in work.abort:
                    self.scheduler.abort(request_id)
            gathered += (progress := self.step())
            # Sent even when empty, which tells the front that a long prompt is moving.
            if (now := time.monotonic()) >= due or any(one.first or one.finish for one in progress):
                channel.send(Results(gathered, self.scheduler.preemptions))
                gathered, due = [], now + interval

    def run(self, requests: list[Request]) -> list[Progress]:
        """Run requests to their end, with no front."""
        for request in requests:
            self.scheduler.add(request)
        progress = []
        while not self.scheduler.idle:
            progress += self.step()
        return progress

    def step(self) -> list[Progress]:
        step = self.scheduler.schedule()
        launched = self.runner.launch(step) if step else None
        if self.overlap:
            launched, self._in_flight = self._in_flight, launched
        return [] if launched is None else self._retire(launched)

    def _retire(self, launched: Launched) -> list[Progress]:
        progress = self.scheduler.retire(launched.step, launched.wait())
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
