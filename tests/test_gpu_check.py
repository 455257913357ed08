"""What `make gpu-check` does around its parts, which themselves need a GPU."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from mortice.plugin import Device
from mortice_attention_flashinfer import CAPABILITIES, mortice_attention_backends
from mortice_attention_flashinfer.choice import choose
from mortice_conformance.declared import fit
from mortice_conformance.triage import choose_cases

TOOL = runpy.run_path(str(Path(__file__).parents[1] / "tools/gpu_check.py"))


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the command, and gives its exit code, output and report."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a stand-in")
    parts = {"sdpa": lambda: {"ok": True}, "triton": lambda: 1 / 0, "xformers": lambda: {"ok": None}}
    for name, part in parts.items():
        monkeypatch.setitem(TOOL["PARTS"], name, part)

    def run(*names, report=tmp_path / "report.json"):
        done = CliRunner().invoke(TOOL["main"], [*names, "--report", report])
        results = json.loads(report.read_text()) if report.exists() else {}
        return done.exit_code, done.output, {name: result["ok"] for name, result in results.items()}

    return run


def test_a_part_that_breaks_is_reported_and_the_others_still_run(check):
    code, output, results = check("triton", "sdpa")
    assert (code, results) == (1, {"triton": False, "sdpa": True})
    assert "triton: FAILED" in output
    assert "ZeroDivisionError" in output


def test_earlier_results_are_kept_and_a_part_for_other_cards_is_not_a_pass(check):
    check("triton")
    code, output, results = check("xformers")
    assert (code, results) == (0, {"triton": False, "xformers": None})
    assert output.startswith("xformers: not run")


def test_nothing_runs_without_a_gpu_or_a_place_for_the_report(check, tmp_path, monkeypatch):
    code, output, _ = check("sdpa", report=tmp_path / "missing/report.json")
    assert (code, output[:29]) == (1, "Error: Cannot keep the report")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert check("sdpa") == (1, "Error: torch sees no GPU, so nothing was run.\n", {})


@pytest.mark.parametrize(("option", "capability"), [("prefill=fa3", 90), ("decode=plain", 75)])
def test_flashinfer_s_samples_suit_the_kernel_that_they_ask_for(option, capability):
    (backend,), (stage, kind) = mortice_attention_backends(), option.split("=")
    for pattern in TOOL["SAMPLES"][option]:
        card = Device("cuda", "card", 0, capability)
        fitted = [fit(case, CAPABILITIES, card) for case in choose_cases(backend, [pattern])]
        chosen = [choose(case.spec, capability, {stage: kind}) for case, refusals in fitted if not refusals]
        assert chosen
        assert all(kind in (prefill.kind, decode.kind) for prefill, decode in chosen)
