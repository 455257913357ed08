"""The suite as a pytest test: `test_conformance = conformance_tests("my-plugin")`."""

from collections.abc import Callable, Mapping
from functools import cache

import pytest

from mortice.errors import MorticeError
from mortice.registry import Registry
from mortice_conformance.case import Case
from mortice_conformance.command import HANG_SECONDS
from mortice_conformance.results import Result, Status, Subject
from mortice_conformance.runner import threads_for
from mortice_conformance.triage import choose_cases, device_for, triage
from mortice_conformance.worker import Worker


def conformance_tests(
    plugin: str,
    *patterns: str,
    device: str = "auto",
    options: Mapping[str, str] | None = None,
    timeout: float = HANG_SECONDS,
) -> Callable[..., None]:
    """A test with a parameter for each case, or each that a pattern matches, as with `--case`."""
    backend = Registry().attention.choose(plugin)
    if not (cases := choose_cases(backend, patterns)):
        raise MorticeError(f"No case matches {' or '.join(patterns)}.")

    @cache
    def prepare(config: pytest.Config) -> tuple[Subject, list[str], Worker]:
        subject = Subject(backend, device_for(backend, device), dict(options or {}))
        worker = Worker(subject, timeout, threads_for(1))
        config.add_cleanup(worker.close)
        return subject, backend.capabilities.lacks(), worker

    @pytest.mark.parametrize("case", cases, ids=[case.name for case in cases])
    def test_conformance(case: Case, pytestconfig: pytest.Config) -> None:
        subject, lacks, worker = prepare(pytestconfig)
        verdict = triage(subject, case, lacks)
        result = verdict if isinstance(verdict, Result) else worker.run(verdict)
        if result.status is Status.FAILED:
            pytest.fail(f"{result.reason}\n{subject.repeat_command(case)}", pytrace=False)
        if result.status is Status.UNSUPPORTED:
            pytest.skip(f"unsupported by {plugin}")
        if result.status is Status.NOT_RUN:
            pytest.skip(f"not run: {plugin}: {result.reason}")

    return test_conformance
