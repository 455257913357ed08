"""Progress and failures on standard error, and the summary on standard output."""

import time
from collections.abc import Generator, Sequence
from contextlib import closing

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from mortice.registry import Broken
from mortice_conformance.case import Case
from mortice_conformance.results import Report, Result, Status, Subject, reasons, tally

REASONS_SHOWN = 3


def follow(subject: Subject, cases: Sequence[Case], results: Generator[Result, None, None]) -> Report:
    """Collect the results, telling of each failure as it comes."""
    console, name, began = Console(stderr=True), subject.backend.name, time.monotonic()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    progress = Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, disable=not console.is_terminal
    )
    by_name = {}
    with closing(results), progress:
        for result in progress.track(results, len(cases), description=name):
            by_name[result.case.name] = result
            if result.status is Status.FAILED:
                line = f" {name} {result.case.name}: {result.reason}\n  {subject.repeat_command(result.case)}"
                console.print(Text.assemble(("FAILED", "bold red"), line), soft_wrap=True)
    return Report(subject, [by_name[case.name] for case in cases], time.monotonic() - began)


def summarise(reports: Sequence[Report], broken: Sequence[Broken]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    table = Table("plugin", "device", box=None, pad_edge=False)
    for heading in (*Status, "seconds"):
        table.add_column(heading, justify="right")
    for report in reports:
        subject, counts = report.subject, tally(report.results)
        style = "red" if counts[Status.FAILED] else "green" if report.ran else "dim"
        numbers = *map(str, counts.values()), f"{report.seconds:.1f}"
        table.add_row(subject.backend.name, subject.device.name, *numbers, style=style)
    console.print(table)
    for report in reports:
        # What is unsupported needs explaining only where it is all that there is.
        skipped = report.having(Status.NOT_RUN) or ([] if report.ran else report.results)
        for reason, count in reasons(skipped)[:REASONS_SHOWN]:
            console.print(
                f"{report.subject.backend.name}: {count} {skipped[0].status}: {reason}", soft_wrap=True
            )
    for one in broken:
        console.print(f"{one.name} of {one.package} was left out: {one.reason}", soft_wrap=True)
