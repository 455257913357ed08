"""What a captured graph relies on: later plans change the jobs, and neither their address nor the grid."""

from dataclasses import replace

import numpy as np
import pytest

from mortice.plugin import AttentionSpec, Device, KernelLimits
from mortice.plugin.trial import Trial
from mortice_attention_triton import CAPABILITIES
from mortice_attention_triton.kernel import Launcher
from mortice_attention_triton.schedule import Jobs
from mortice_attention_triton.tiles import Card, decode_tile

CPU = Device("cpu", "CPU", 0)
H100 = Card(capability=90, shared_bytes=227 * 1024, multiprocessors=132)


@pytest.mark.parametrize("group", [1, 6, 71])
def test_graphed_steps_keep_their_grid_and_leave_no_earlier_job(group):
    spec = AttentionSpec(
        num_heads=group,
        num_kv_heads=1,
        head_dim=8,
        dtype="float16",
        kv_dtype="float16",
        page_size=16,
        scale=1,
    )
    limits = KernelLimits(device=CPU, max_sequences=3, max_tokens=3, max_pages=1024)
    launcher = Launcher(spec, limits, H100, decode_tile(spec, H100), queries=3)
    launches, job_counts = set(), []
    for keys in ((1, 1, 1), (9000, 1, 700), (1, 1, 1)):
        batch = Trial.draw(spec, [(1, count) for count in keys]).paged(CAPABILITIES, CPU).batch
        launcher.plan(replace(batch, graphed=True), np.arange(3))
        launches.add((launcher.programs, launcher.jobs.data_ptr()))
        job_counts.append(int(Jobs(*launcher.jobs[: launcher.programs].T).parts.count_nonzero()))
    assert len(launches) == 1
    assert job_counts[0] == job_counts[2] < job_counts[1]


def test_launchers_of_one_spec_share_no_memory():
    spec = AttentionSpec(
        num_heads=2, num_kv_heads=1, head_dim=8, dtype="float16", kv_dtype="float16", page_size=16, scale=1
    )
    limits = KernelLimits(device=CPU, max_sequences=1, max_tokens=1, max_pages=64)
    launchers = [Launcher(spec, limits, H100, decode_tile(spec, H100), queries=1) for _ in range(2)]
    for launcher, keys in zip(launchers, (700, 9), strict=True):
        launcher.plan(Trial.draw(spec, [(1, keys)]).paged(CAPABILITIES, CPU).batch, np.arange(1))
    assert [int(Jobs(*launcher.jobs[0]).end_key) for launcher in launchers] == [700, 9]
    buffers = [(one.table, one.jobs, one.partials, one.arrivals) for one in launchers]
    assert all(first.data_ptr() != second.data_ptr() for first, second in zip(*buffers, strict=True))
