"""Shares a plugin's cases among workers."""

from collections import Counter, deque
from collections.abc import Generator, Iterable
from multiprocessing.connection import wait

import psutil

from mortice.planning.devices import cpu_quota
from mortice.plugin import AttentionSpec
from mortice_conformance.case import Case
from mortice_conformance.results import Result, Status, Subject
from mortice_conformance.triage import triage
from mortice_conformance.worker import POLL_SECONDS, Worker


def threads_for(jobs: int) -> int:
    return max(1, (cpu_quota() or psutil.cpu_count(logical=False) or 1) // jobs)


def run_cases(
    subject: Subject, cases: Iterable[Case], *, jobs: int = 1, timeout: float, stop_after: int | None = None
) -> Generator[Result, None, None]:
    """Yield one result for each case, as they come."""
    lacks = subject.backend.capabilities.lacks()
    runnable = []
    for case in cases:
        if isinstance(verdict := triage(subject, case, lacks), Result):
            yield verdict
        else:
            runnable.append(verdict)

    waiting = deque(errands(runnable) if jobs > 1 else [deque([case]) for case in runnable])
    workers = [Worker(subject, timeout, threads_for(jobs)) for _ in range(min(jobs, len(waiting)))]
    busy: dict[Worker, deque[Case]] = {}
    failures = 0

    def carry_on(worker: Worker, errand: deque[Case]) -> None:
        if errand or waiting:
            busy[worker] = errand or waiting.popleft()
            worker.start(busy[worker][0])

    try:
        for worker in workers:
            carry_on(worker, deque())
        while busy and failures != stop_after:
            wait([worker.connection for worker in busy], POLL_SECONDS)
            for worker in list(busy):
                if failures != stop_after and (result := worker.poll()):
                    yield result
                    failures += result.status is Status.FAILED
                    busy[worker].popleft()
                    if failures != stop_after:
                        carry_on(worker, busy.pop(worker))
    finally:
        for worker in workers:
            worker.close()
    for errand in (*busy.values(), *waiting):
        for case in errand:
            yield Result(case, Status.NOT_RUN, f"the run stopped at failure {stop_after}")


def errands(cases: Iterable[Case]) -> list[deque[Case]]:
    """The cases of each spec, for one worker to take, so that it alone compiles for them.

    Specs that differ only in their numbers often share compiled code. One of each such family goes
    first, so that the workers compile different things and do not queue for the same.
    """
    by_spec: dict[AttentionSpec, deque[Case]] = {}
    for case in cases:
        by_spec.setdefault(case.spec, deque()).append(case)
    seen: Counter[object] = Counter()
    ranks = {}
    for spec in by_spec:
        family = spec.dtype, spec.head_dim, spec.features
        ranks[spec] = seen[family]
        seen[family] += 1
    return [by_spec[spec] for spec in sorted(by_spec, key=ranks.__getitem__)]
