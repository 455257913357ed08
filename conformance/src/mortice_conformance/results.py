"""What became of each case."""

import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from mortice.plugin import AttentionBackend, Device
from mortice_conformance.case import Case


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    UNSUPPORTED = "unsupported"
    """Not declared, and duly refused."""
    NOT_RUN = "not run"
    """Declared, but its hardware, library or tool is absent."""


@dataclass(frozen=True)
class Result:
    case: Case
    status: Status
    reason: str = ""


@dataclass(frozen=True)
class Subject:
    """A plugin, as it is examined."""

    backend: AttentionBackend
    device: Device
    options: Mapping[str, str] = field(default_factory=dict)

    def repeat_command(self, case: Case) -> str:
        words = ["--plugin", self.backend.name, "--device", self.device.torch_name, "--case", case.name]
        for key, value in self.options.items():
            words += ["--plugin-option", f"{key}={value}"]
        return shlex.join(["mortice", "conformance", *words])


@dataclass(frozen=True)
class Report:
    subject: Subject
    results: list[Result]
    seconds: float

    def having(self, status: Status) -> list[Result]:
        return [result for result in self.results if result.status is status]

    @property
    def ran(self) -> bool:
        return bool(self.having(Status.PASSED) or self.having(Status.FAILED))


def tally(results: Iterable[Result]) -> dict[Status, int]:
    counts = Counter(result.status for result in results)
    return {status: counts[status] for status in Status}


def reasons(results: Iterable[Result]) -> list[tuple[str, int]]:
    """Each reason with its number of cases, the commonest first."""
    return Counter(result.reason for result in results if result.reason).most_common()
