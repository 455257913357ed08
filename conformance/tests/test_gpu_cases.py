"""The GPU cases' own logic, on a CPU with a model of CUDA's graphs, stream and allocator."""

import contextlib
import copy
from dataclasses import replace

import pytest

from mortice_conformance import gpu
from mortice_conformance.catalogue import common_cases
from mortice_conformance.examine import HOST, Examination
from mortice_conformance.stage import Stage

CASES = {case.name: case for case in common_cases()}


@pytest.fixture
def fault(wrong_plugins):
    def run(name, kernel, **declared):
        capabilities = replace(wrong_plugins.EVERYTHING, **declared)
        backend = replace(wrong_plugins.BACKENDS["right"], factory=kernel, capabilities=capabilities)
        examination = Examination(backend, CASES[f"{name}/float16"], HOST, {})
        return examination.fault(examination.create())

    return run


@pytest.fixture
def captures(monkeypatch):
    """A graph keeps the addresses and numbers that it saw, as a shallow copy of the kernel does."""
    kernels = []

    def capture(work):
        kernels.append(frozen := copy.copy(work.args[0]))
        return lambda: work.func(frozen)

    monkeypatch.setattr(gpu, "capture", capture)
    return kernels


@pytest.mark.parametrize("name", [case.title for case in CASES.values() if case.topic == "graphs"][::3])
def test_a_kernel_that_reads_fixed_addresses_survives_replay(wrong_plugins, fault, captures, name):
    assert fault(name, wrong_plugins.Right) is None
    assert [len(kernel.lengths) for kernel in captures] == [4, 2]


@pytest.mark.parametrize("moved", ["lengths", "table"])
def test_a_kernel_that_moves_its_plan_is_caught_at_the_first_replay(wrong_plugins, fault, captures, moved):
    class Moving(wrong_plugins.Right):
        def plan(self, batch):
            super().plan(batch)
            setattr(self, moved, getattr(self, moved).clone())

    assert fault("steps/plain", Moving) is None
    assert fault("graphs/plain", Moving).startswith("step 2, sequence 0")


def test_a_graph_that_recorded_nothing_cannot_live_on_the_warm_up(wrong_plugins, fault, monkeypatch):
    monkeypatch.setattr(gpu, "capture", lambda work: lambda: None)
    assert fault("graphs/plain", wrong_plugins.Right).startswith("step 0")


@pytest.mark.parametrize("reuses_buffer", [False, True])
def test_planning_must_not_disturb_a_queued_step(wrong_plugins, fault, monkeypatch, reuses_buffer):
    stream, busy, results = [], [], Stage.results

    def synchronise(stage):
        while stream:
            stream.pop(0)()
        return results(stage)

    class Queued(wrong_plugins.Right):
        def run(self, *arguments):
            planned = self if reuses_buffer else copy.copy(self)
            stream.append(lambda: wrong_plugins.Right.run(planned, *arguments))
            if not busy:
                stream.pop()()

    monkeypatch.setattr(gpu, "occupy", lambda: busy.append(True))
    monkeypatch.setattr(gpu, "forbid_synchronising", contextlib.nullcontext)
    monkeypatch.setattr(Stage, "results", synchronise)
    if reuses_buffer:
        with pytest.raises(RuntimeError):  # the last step's plan does not even fit the second's queries
            fault("overlap/plain", Queued)
    else:
        assert fault("overlap/plain", Queued) is None


def test_workspace_is_held_to_the_declaration(wrong_plugins, fault, monkeypatch):
    monkeypatch.setattr(gpu, "watch_memory", lambda: lambda: 200 * 2**20)
    name, kernel = "memory/within-declared-workspace", wrong_plugins.Right
    assert fault(name, kernel, workspace_bytes=200 * 2**20) is None
    assert fault(name, kernel, workspace_bytes=2**20) == "it took 200 MiB of workspace, and declares 1 MiB"
