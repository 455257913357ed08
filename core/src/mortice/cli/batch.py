"""Runs a file's lines through the engine, with only a window of them in memory."""

import sys
import threading
from collections import deque
from collections.abc import Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, BinaryIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from mortice.cli import lines
from mortice.cli.terminal import tell
from mortice.errors import MorticeError, RequestError
from mortice.llm import LLM
from mortice.request import Completion

MAX_HELD_BYTES = 64 * 2**20
"""Of results that wait for an earlier line's. Past it, no line is started."""


class Run:
    """Results are written in the lines' order, by a thread that neither Ctrl-C nor a slow input can stop."""

    def __init__(self, out: BinaryIO, total: int | None, done: Collection[int]) -> None:
        self.written = self.failed = 0
        self._out, self._done = out, done
        self._changed = threading.Condition()
        self._running: dict[int, Future[Completion]] = {}
        self._order: deque[int] = deque()
        self._held: dict[int, bytes] = {}
        self._held_bytes = 0
        self._fault: BaseException | None = None
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            disable=out.isatty() or not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("", total=total, completed=len(done))

    @property
    def summary(self) -> str:
        return f"{self.written:,} done, {self.failed:,} failed."

    def complete(
        self, llm: LLM, numbered: Iterable[tuple[int, str]], parser: lines.Parser, at_once: int
    ) -> None:
        with self._bar, ThreadPoolExecutor(1) as writer:
            try:
                for number, line in numbered:
                    if number in self._done:
                        continue
                    self._wait(at_once - 1)
                    try:
                        id, prompt, params = parser.parse(line)
                        future = llm.submit(prompt, params)
                    except RequestError as error:
                        self._report(number, error)
                        continue
                    with self._changed:
                        self._order.append(number)
                        self._running[number] = future
                    future.add_done_callback(partial(writer.submit, partial(self._collect, number, id)))
                self._wait(0)
            finally:
                with self._changed:
                    unfinished = dict(self._running)
                for future in unfinished.values():
                    future.cancel()
                writer.submit(self._write, everything=True).result()

    def _wait(self, most_running: int) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: (
                    self._fault or (len(self._running) <= most_running and self._held_bytes < MAX_HELD_BYTES)
                )
            )
        if self._fault is not None:
            raise self._fault

    def _report(self, number: int, error: BaseException) -> None:
        with self._changed:
            self.failed += 1
            tell(f"Line {number}: {error}")
        self._bar.advance(self._task)

    def _collect(self, number: int, id: Any, future: Future[Completion]) -> None:
        if future.cancelled():
            return
        try:
            try:
                record = lines.result(number, id, future.result())
                self._bar.advance(self._task)
            except (MorticeError, RecursionError) as error:
                record = b""
                self._report(number, error)
            self._held[number] = record
            self._held_bytes += len(record)
            self._write()
        except Exception as error:
            self._fault = error
        with self._changed:
            del self._running[number]
            self._changed.notify()

    def _write(self, everything: bool = False) -> None:
        """`everything` does not wait for the lines in between."""
        try:
            while self._order and (everything or self._order[0] in self._held):
                if record := self._held.pop(self._order.popleft(), b""):
                    self._out.write(record)
                    self._held_bytes -= len(record)
                    self.written += 1
            self._out.flush()
        except BrokenPipeError:
            raise  # click ends quietly, as a command before `| head` should
        except OSError as error:
            raise MorticeError(f"Cannot write the results: {error.strerror}.") from None
