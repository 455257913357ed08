"""The results as JSON, and as one self-contained web page."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib import metadata
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from mortice.plugin import CONTRACT_VERSION, Feature
from mortice.registry import Broken
from mortice_conformance.case import Case
from mortice_conformance.catalogue import slug
from mortice_conformance.results import Report, Result, Status, Subject, reasons, tally

SECTIONS = ("Feature", "Situation", "Dtype", "Head dim", "GQA group", "Page size")
# The topics that have a section of their own.
_NOT_SITUATIONS = {"head-dim", "group", "page-size", *map(slug, Feature)}


def _versions() -> dict[str, str]:
    return {package: metadata.version(package) for package in ("mortice-conformance", "torch")}


def _case_entry(subject: Subject, result: Result) -> dict[str, str]:
    entry = {"status": result.status.name.lower()}
    if result.reason:
        entry["reason"] = result.reason
    if result.status is Status.FAILED:
        entry["repeat"] = subject.repeat_command(result.case)
    return entry


def as_json(reports: Sequence[Report], broken: Sequence[Broken]) -> str:
    plugins: dict[str, Any] = {
        report.subject.backend.name: {
            **{status.name.lower(): count for status, count in tally(report.results).items()},
            "device": report.subject.device.name,
            "seconds": round(report.seconds, 2),
            "cases": {result.case.name: _case_entry(report.subject, result) for result in report.results},
        }
        for report in reports
    }
    document = {"contract_version": CONTRACT_VERSION, "versions": _versions(), "plugins": plugins}
    return json.dumps(document | {"broken": [asdict(one) for one in broken]}, indent=2)


def _rows(case: Case) -> Iterator[tuple[str, str | int]]:
    """The matrix's rows in which a case counts."""
    spec = case.scenario.spec
    for feature in spec.features or ["plain causal"]:
        yield "Feature", str(feature)
    if case.topic not in _NOT_SITUATIONS:
        yield "Situation", case.topic
    yield "Dtype", case.dtype
    if case.topic != "declared":  # Each plugin has edges of its own, which would not line up.
        yield "Head dim", spec.head_dim
        yield "GQA group", spec.group_size
    if case.topic == "page-size":
        yield "Page size", case.spec.page_size


def as_html(reports: Sequence[Report], broken: Sequence[Broken]) -> str:
    matrix: dict[str, dict[str | int, list[list[Result]]]] = {
        section: defaultdict(lambda: [[] for _ in reports]) for section in SECTIONS
    }
    for column, report in enumerate(reports):
        for result in report.results:
            for section, row in _rows(result.case):
                matrix[section][row][column].append(result)
    templates = Environment(
        loader=PackageLoader("mortice_conformance", "data"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("report.html").render(
        reports=reports,
        broken=broken,
        matrix=matrix,
        contract_version=CONTRACT_VERSION,
        versions=_versions(),
        Status=Status,
        tally=tally,
        reasons=reasons,
    )
