"""Puts one kernel through one case, in this process."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor

from mortice.plugin import AttentionBackend, AttentionKernel, Device, KernelLimits
from mortice.plugin.trial import fault
from mortice_conformance import gpu
from mortice_conformance.case import Case, Lengths, Twist
from mortice_conformance.goldens import pinned
from mortice_conformance.stage import Stage

HOST = Device("cpu", "the host", 0)
WORKSPACE_SLACK = 64 * 2**20
"""For what the process takes once, such as cuBLAS's buffer, and for the suite's own copies."""


class Examination:
    """The suite's own preparations are made at once; the plugin is reached by `create` and `fault`."""

    def __init__(
        self, backend: AttentionBackend, case: Case, device: Device, options: Mapping[str, str]
    ) -> None:
        self._backend, self._case = backend, case
        self._solved = pinned(case.scenario)
        self._steps = [
            [replace(trial, spec=case.spec).paged(backend.capabilities, HOST) for trial in step]
            for step in self._solved.trials
        ]
        # No slack, so that a buffer sized too small from these shows.
        self._limits = KernelLimits(
            device=device,
            max_sequences=max(len(step[0].batch.kv_lengths) for step in self._steps),
            max_tokens=max(len(step[0].q) for step in self._steps),
            max_pages=max(step[0].batch.page_table.shape[1] for step in self._steps),
            options=options,
        )
        stages = len(self._steps) if case.twist is Twist.BUSY_DEVICE else 1
        self._stages = [Stage(case, backend.capabilities, self._limits, self._steps) for _ in range(stages)]
        self._taken = gpu.watch_memory() if case.twist is Twist.MEASURED_WORKSPACE else None

    def create(self) -> AttentionKernel:
        return self._backend.create(self._case.spec, self._limits)

    def fault(self, kernel: AttentionKernel) -> str | None:
        """The first thing that the kernel gets wrong, and where."""
        scenario = self._case.scenario
        sizes = [len(trial.q) for step in self._steps for trial in step]
        answers = zip(self._solved.out.split(sizes), self._solved.lse.split(sizes), strict=True)
        drive = self._all_at_once if self._case.twist is Twist.BUSY_DEVICE else self._in_turn
        on_a_tape = self._limits.device.type == "cpu" and self._backend.capabilities.cpu_graphs
        if on_a_tape and self._case.twist is Twist.GRAPHS:
            drive = self._from_one_tape
        for step, (lengths, stage) in enumerate(zip(scenario.steps, drive(kernel), strict=True)):
            in_step = f"step {step}, " if len(scenario.steps) > 1 else ""
            for layer, got in enumerate(stage.results()):
                if wrong := self._wrong_sequence(lengths, got, next(answers)):
                    return in_step + (f"layer {layer}, " if scenario.layers > 1 else "") + wrong
            if damage := stage.damage():
                return in_step + damage
        declared = self._backend.capabilities.workspace_bytes
        if self._taken and (taken := self._taken()) > declared + WORKSPACE_SLACK:
            return f"it took {taken / 2**20:.0f} MiB of workspace, and declares {declared / 2**20:.0f} MiB"
        return None

    def _wrong_sequence(
        self, lengths: Lengths, got: tuple[Tensor, Tensor | None], expected: tuple[Tensor, Tensor]
    ) -> str | None:
        start = 0
        for index, (queries, keys) in enumerate(lengths):
            rows = slice(start, start := start + queries)
            own = got[0][rows], None if got[1] is None else got[1][rows]
            if wrong := fault(self._case.dtype, own, (expected[0][rows], expected[1][rows])):
                return f"sequence {index} (queries {queries}, keys {keys}): {wrong}"
        return None

    def _in_turn(self, kernel: AttentionKernel) -> Iterator[Stage]:
        """Run each step, and yield the stage that holds its results."""
        (stage,), twist = self._stages, self._case.twist
        replays: dict[int, Callable[[], None]] = {}
        for step in self._steps:
            sequences = len(step[0].batch.kv_lengths)
            batch = stage.load(step, graphed=twist is Twist.GRAPHS and len(step[0].q) == sequences)
            kernel.plan(batch)
            if twist is Twist.RECYCLED_HOST_ARRAYS:
                for array in (batch.host_query_offsets, batch.host_kv_lengths, batch.host_page_table):
                    array.fill(0)
            if batch.graphed and sequences in replays:
                replays[sequences]()
            else:
                stage.run(kernel)
                if batch.graphed:  # That was the warm-up, in which a library may load its code.
                    replays[sequences] = gpu.capture(partial(stage.run, kernel))
                    stage.poison_outputs()
                    replays[sequences]()
            yield stage

    def _from_one_tape(self, kernel: AttentionKernel) -> Iterator[Stage]:
        """Record the first step, on more rows than any has, and replay that for all."""
        from mortice.plugin.simd.tape import Recorder

        (stage,), replay = self._stages, None
        for step in self._steps:
            kernel.plan(stage.load(step, graphed=True))
            replay = replay or Recorder().record(partial(stage.run, kernel, all_rows=True))[1]
            replay({})
            yield stage

    def _all_at_once(self, kernel: AttentionKernel) -> Iterator[Stage]:
        """Plan and queue every step while the device has yet to start on the first."""
        pairs = list(zip(self._stages, self._steps, strict=True))
        for stage, step in pairs:  # A first launch may compile, and so wait for the device.
            kernel.plan(stage.load(step))
            stage.run(kernel)
        batches = [stage.load(step) for stage, step in pairs]
        gpu.occupy()
        for stage, batch in zip(self._stages, batches, strict=True):
            kernel.plan(batch)
            with gpu.forbid_synchronising():
                stage.run(kernel)
        yield from self._stages
