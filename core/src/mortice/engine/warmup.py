"""Assembles an engine, and tries it on real requests before it serves."""

from mortice.engine.loop import Engine
from mortice.engine.messages import Request
from mortice.engine.pages import PagePool
from mortice.engine.runner import Runner
from mortice.engine.scheduler import Scheduler
from mortice.errors import ProbeFailure
from mortice.planning.plan import Plan
from mortice.plugin import SchedulerPolicy


def make_engine(
    plan: Plan, policy: SchedulerPolicy, runner: Runner, pages: int, prefix_cache: bool
) -> Engine:
    context, rope = plan.context, plan.facts.description.rope
    scheduler = Scheduler(
        policy,
        PagePool(pages, context.page_size, [group.window for group in context.groups]),
        max_sequences=context.max_sequences,
        max_tokens=context.max_batch_tokens,
        prefix_cache=prefix_cache,
        wipe=runner.worker.wipe,
        long_after=rope.long_after if rope else None,
    )
    return Engine(scheduler, runner, overlap=plan.device.type == "cuda")


class WarmUp:
    """Real requests through the real loop, on a scheduler of their own so that none is cached."""

    def __init__(self, plan: Plan, policy: SchedulerPolicy, runner: Runner) -> None:
        self._plan, self._policy, self._runner = plan, policy, runner

    def _prompt(self, number: int, length: int) -> list[int]:
        return [(97 * number + 31 * i + 5) % self._plan.facts.description.vocab_size for i in range(length)]

    def _run(self, requests: list[Request], pages: int) -> list[float]:
        progress = make_engine(self._plan, self._policy, self._runner, pages, prefix_cache=False).run(
            requests
        )
        if any(one.finish == "not finite" for one in progress):
            raise ProbeFailure(
                f"the logits are not finite; if {self._plan.dtype} overflows, use --dtype float32"
            )
        return [one.logprobs.logprob for one in progress if one.logprobs]

    def short_run(self, pages: int, max_length: int) -> list[float]:
        """Log-probabilities over a few steps. The tokens are forced, so that two runs can be compared."""
        requests = []
        for number, (length, steps) in enumerate([(35, 6), (14, 4), (3, 2)]):
            prompt = self._prompt(number, max(1, min(length, max_length - steps)))
            requests.append(
                Request(
                    id=number,
                    prompt=prompt,
                    max_tokens=min(steps, max_length - len(prompt)),
                    temperature=float(number),
                    top_p=0.9,
                    logit_bias={prompt[-1]: 1e4},
                    logprobs=1,
                )
            )
        # Or a run that failed to write the cache could read what the last one wrote.
        pages = min(
            pages, sum(self._plan.context.pages_for(len(r.prompt) + r.max_tokens) + 1 for r in requests)
        )
        self._runner.worker.wipe(list(range(1, pages + 1)))
        return [0.0, *self._run(requests, pages)]

    def peak_workspace(self) -> int:
        """What a GPU needs beside the weights and the cache, measured on the largest step."""
        plan, context = self._plan, self._plan.context
        count = min(context.max_sequences, context.max_batch_tokens)
        length = max(1, min(context.max_batch_tokens // count, plan.max_model_len - 1))
        requests = [
            Request(
                id=number,
                prompt=self._prompt(number, length),
                max_tokens=min(1, plan.max_model_len - length),
                temperature=1.0,
                top_p=0.9,
                presence_penalty=1.0,
                logprobs=1,
            )
            for number in range(count)
        ]
        pages = min(
            count * context.pages_for(length + 2 * context.page_size), context.pages(plan.cache_tokens)
        )
        self._runner.worker.allocate(pages)
        self._runner.worker.start_measuring()
        self._run(requests, pages)
        return self._runner.worker.measured_workspace()
