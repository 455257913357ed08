"""The suite passes a right kernel and catches each wrong one."""

import runpy
from pathlib import Path

import pytest

CATCHES = runpy.run_path(str(Path(__file__).parent / "plugins" / "wrong_plugins.py"))["CATCHES"]


def test_the_kernel_that_the_wrong_ones_are_made_from_passes(examine):
    outcome = examine("right")
    assert (outcome["failed"], outcome["not_run"], outcome["exit_code"]) == (0, 0, 0)
    assert outcome["passed"] > 700


@pytest.mark.parametrize(("plugin", "pattern"), CATCHES.items(), ids=CATCHES)
def test_a_wrong_plugin_is_caught(examine, plugin, pattern):
    outcome = examine(plugin, "--case", pattern, "--stop-after", 1)
    assert outcome["exit_code"] == 1
    reason = next(case["reason"] for case in outcome["cases"].values() if case["status"] == "failed")
    # For its flaw, and not for a slip in its code.
    assert any(words in reason for words in ("is off by", "is not finite", "it wrote", "must be refused"))


def test_a_plugin_that_declares_its_need_for_a_finite_cache_gets_one(examine):
    outcome = examine("reads-past-and-says-so", "--case", "decode", "--case", "fp8-cache")
    assert outcome["passed"] == len(outcome["cases"])
