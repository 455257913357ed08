"""`mortice conformance`. What does the work is imported late, to keep `mortice --help` quick."""

from pathlib import Path

import click

from mortice.errors import MorticeError

HANG_SECONDS = 60.0


def _options(context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE.")
    return dict(pair.split("=", 1) for pair in pairs)


@click.command(context_settings={"show_default": True})
@click.option("--plugin", "plugins", multiple=True, metavar="NAME", help="Repeatable. [default: all]")
@click.option("--device", default="auto", help="auto, cpu, cuda or cuda:N.")
@click.option("--case", "patterns", multiple=True, metavar="GLOB", help="A name, topic or glob. Repeatable.")
@click.option("--plugin-option", "options", multiple=True, metavar="KEY=VALUE", callback=_options)
@click.option("--jobs", "-j", type=click.IntRange(1, 256), default=1, help="Worker processes.")
@click.option(
    "--timeout",
    type=click.FloatRange(1),
    default=HANG_SECONDS,
    help="Seconds without progress that count as a hang. Compiling is progress.",
)
@click.option("--stop-after", type=click.IntRange(1), metavar="N", help="Leave a plugin after N failures.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Write a report to this file.")
@click.option("--list", "only_list", is_flag=True, help="Print the cases' names and run nothing.")
@click.option(
    "--goldens",
    type=click.Choice(["verify", "regenerate"]),
    help="Check or rewrite the golden outputs, and run no plugin.",
)
def conformance(
    plugins: tuple[str, ...],
    device: str,
    patterns: tuple[str, ...],
    options: dict[str, str],
    jobs: int,
    timeout: float,
    stop_after: int | None,
    as_json: bool,
    html: Path | None,
    only_list: bool,
    goldens: str | None,
) -> None:
    """Hold attention plugins to what they declare."""
    if goldens:
        _check_goldens(regenerate=goldens == "regenerate")
        return

    from mortice.registry import Registry
    from mortice_conformance import documents, terminal
    from mortice_conformance.results import Status, Subject
    from mortice_conformance.runner import run_cases
    from mortice_conformance.triage import choose_cases, device_for, matches

    registry = Registry()
    backends = {name: registry.attention.choose(name) for name in plugins or registry.attention}
    if not backends:
        raise MorticeError("No attention plugin is installed.")
    chosen = {name: choose_cases(backend, patterns) for name, backend in backends.items()}
    for pattern in patterns:
        if not any(matches(case, pattern) for cases in chosen.values() for case in cases):
            raise MorticeError(f"No case matches {pattern!r}: `mortice conformance --list` names them.")
    if only_list:
        click.echo("\n".join(dict.fromkeys(case.name for cases in chosen.values() for case in cases)))
        return
    subjects = [Subject(backend, device_for(backend, device), options) for backend in backends.values()]
    if html:
        _write(html, "")  # A bad path should show now, and not after the run.

    reports = []
    for subject, cases in zip(subjects, chosen.values(), strict=True):
        results = run_cases(subject, cases, jobs=jobs, timeout=timeout, stop_after=stop_after)
        reports.append(terminal.follow(subject, cases, results))
    if html:
        _write(html, documents.as_html(reports, registry.broken))
    if as_json:
        click.echo(documents.as_json(reports, registry.broken))
    else:
        terminal.summarise(reports, registry.broken)

    if plugins and (idle := [report.subject.backend.name for report in reports if not report.ran]):
        raise MorticeError(f"No case ran for {' or '.join(idle)}, so nothing is proved.")
    if any(report.having(Status.FAILED) for report in reports):
        raise SystemExit(1)


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise MorticeError(f"Cannot write {path}: {error.strerror}.") from error


def _check_goldens(regenerate: bool) -> None:
    from mortice_conformance import goldens

    if regenerate:
        goldens.regenerate()
    if faults := goldens.verify():
        others = f", and {len(faults) - 1} more differ" if faults[1:] else ""
        raise MorticeError(f"{faults[0]}{others}.")
    size = goldens.PATH.stat().st_size / 1e6
    click.echo(f"The reference reproduces all {len(goldens.scenarios())} goldens ({size:.1f} MB).")
