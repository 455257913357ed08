import importlib
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from mortice_conformance import runner
from mortice_conformance.command import conformance


@pytest.fixture
def wrong_plugins(tmp_path, monkeypatch):
    """The module `plugins/wrong_plugins.py`, installed behind an entry point as a stranger's would be."""
    record = tmp_path / "site" / "wrong_plugins-1.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: wrong-plugins\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[mortice]\nwrong = wrong_plugins\nbroken = absent_module\n")
    monkeypatch.syspath_prepend(record.parent)
    monkeypatch.syspath_prepend(Path(__file__).parent / "plugins")
    return importlib.import_module("wrong_plugins")


@pytest.fixture
def invoke(wrong_plugins, monkeypatch):
    monkeypatch.setattr(runner, "threads_for", lambda jobs: 1)  # Threads only slow these kernels down.
    return lambda *words: CliRunner().invoke(conformance, ["--device", "cpu", *map(str, words)])


@pytest.fixture
def examine(invoke):
    """Run the command for one plugin, and return its part of the JSON with the exit code."""

    def run(plugin, *words):
        result = invoke("--json", "--plugin", plugin, *words)
        return json.loads(result.stdout)["plugins"][plugin] | {"exit_code": result.exit_code}

    return run
