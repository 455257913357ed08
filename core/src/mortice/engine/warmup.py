"""Assembles an engine, and tries it on real requests before it serves."""

import torch

from mortice.engine.loop import Engine
from mortice.engine.messages import Request
from mortice.engine.runner import Runner
from mortice.engine.scheduler import Scheduler
from mortice.errors import ProbeFailure
from mortice.planning.plan import Plan
from mortice.plugin import SchedulerPolicy

GRAPH_RESERVE = 512 * 2**20


def make_engine(
    plan: Plan, policy: SchedulerPolicy, runner: Runner, pages: int, prefix_cache: bool
) -> Engine:
    scheduler = Scheduler(
        policy,
        pages=pages,
        page_size=plan.context.page_size,
        max_sequences=plan.context.max_sequences,
        max_tokens=plan.max_batch_tokens,
        prefix_cache=prefix_cache,
        wipe=runner.attention.wipe,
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
            pages, sum(len(r.prompt) + r.max_tokens for r in requests) // self._plan.context.page_size + 6
        )
        self._runner.attention.wipe(list(range(1, pages + 1)))
        return [0.0, *self._run(requests, pages)]

    def peak_workspace(self) -> int:
        """What a GPU needs beside the weights and the cache, measured on the largest step."""
        plan, context = self._plan, self._plan.context
        count = min(context.max_sequences, plan.max_batch_tokens)
        length = max(1, min(plan.max_batch_tokens // count, plan.max_model_len - 1))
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
        pages = min(count * (length // context.page_size + 2), plan.cache_tokens // context.page_size)
        self._runner.attention.allocate(pages)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        self._run(requests, pages)
        transient = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        self._runner.attention.allocate(0)
        torch.cuda.empty_cache()
        held = plan.memory.free - torch.cuda.mem_get_info()[0]
        return max(0, held - plan.memory.weights) + transient + GRAPH_RESERVE * plan.graphs
