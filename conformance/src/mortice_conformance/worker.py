"""A process that runs one plugin's cases, so that a crash or a hang costs only the case in hand."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import traceback
from collections.abc import Mapping
from enum import Enum
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from mortice.errors import MorticeError, one_line
from mortice.plugin import AttentionBackend, Device
from mortice.registry import Registry
from mortice.watchdog import Watchdog, kill_descendants
from mortice_conformance.case import Case
from mortice_conformance.results import Result, Status, Subject

POLL_SECONDS = 0.25
EXIT_SECONDS = 0.5


class Phase(Enum):
    CREATE = "create"
    RUN = "plan or run"


class Worker:
    """Starts its process when it is first needed, and a new one after every failure."""

    def __init__(self, subject: Subject, timeout: float, threads: int) -> None:
        self._subject, self._timeout, self._threads = subject, timeout, threads
        self._process: multiprocessing.context.ForkServerProcess | None = None

    def start(self, case: Case) -> None:
        if self._process is None:
            # The fork server imports torch once, so a new process takes milliseconds and not seconds.
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["mortice_conformance.examine"])
            self.connection, theirs = context.Pipe()
            subject = self._subject
            arguments = subject.backend.name, subject.device, subject.options, self._threads, dict(os.environ)
            process = context.Process(target=_serve, args=(theirs, *arguments))
            process.start()
            self._process = process
            theirs.close()
        self._case = case
        self._enter(Phase.CREATE)
        with contextlib.suppress(ConnectionError):  # `poll` reports the death
            self.connection.send(case)

    def _enter(self, phase: Phase) -> None:
        assert self._process is not None and self._process.pid is not None
        self._phase = phase
        # While creating, work by any of the run's processes is progress: this worker may be
        # waiting for a library's lock on the very module that another is compiling.
        watched = os.getpid() if phase is Phase.CREATE else self._process.pid
        with contextlib.suppress(psutil.NoSuchProcess):  # `poll` reports the death
            self._watchdog = Watchdog(watched, self._timeout)

    def poll(self, seconds: float = 0.0) -> Result | None:
        """The result of the case that was started, if there is one yet."""
        assert self._process is not None
        if self.connection.poll(seconds):
            try:
                message: Phase | Result | MorticeError = self.connection.recv()
            except (EOFError, ConnectionError):
                self._process.join(self._timeout)
                return self._fail(f"it {_death(self._process.exitcode)} in {self._phase.value}")
            if isinstance(message, MorticeError):
                raise message
            if isinstance(message, Phase):
                self._enter(message)
                return None
            # A failure may have poisoned the CUDA context, or memory that later cases use.
            return self._fail(message.reason) if message.status is Status.FAILED else message
        if self._watchdog.elapsed > POLL_SECONDS and self._watchdog.hung():
            return self._fail(f"it hung in {self._phase.value}, with no progress for {self._timeout:g} s")
        return None

    def run(self, case: Case) -> Result:
        self.start(case)
        while (result := self.poll(POLL_SECONDS)) is None:
            pass
        return result

    def _fail(self, reason: str) -> Result:
        self.close()
        return Result(self._case, Status.FAILED, reason)

    def close(self) -> None:
        if (process := self._process) is None:
            return
        self._process = None
        self.connection.close()
        process.join(EXIT_SECONDS)  # An idle worker now ends by itself, and frees its libraries' locks.
        if process.is_alive():
            assert process.pid is not None
            kill_descendants(process.pid)
            process.kill()
        process.join()


def _death(code: int | None) -> str:
    if code is not None and code < 0:
        return f"crashed ({signal.strsignal(-code)})"
    return f"ended its process with code {code}"


def _serve(
    connection: Connection,
    plugin: str,
    device: Device,
    options: Mapping[str, str],
    threads: int,
    environment: Mapping[str, str],
) -> None:
    import torch

    # The fork server has the environment of the first run in this program, and not of this one.
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # What a plugin prints must not land in --json.
    faulthandler.enable()
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device.index)
    backend = Registry().attention.choose(plugin)
    with contextlib.suppress(EOFError, ConnectionError), torch.inference_mode():
        while True:
            connection.send(_attempt(connection, backend, connection.recv(), device, options))
            if device.type == "cuda":
                torch.cuda.empty_cache()  # Other workers share the card.


def _attempt(
    connection: Connection, backend: AttentionBackend, case: Case, device: Device, options: Mapping[str, str]
) -> Result | MorticeError:
    from mortice_conformance.examine import Examination
    from mortice_conformance.stage import NoRoom

    try:
        examination = Examination(backend, case, device, options)
    except NoRoom as error:
        return Result(case, Status.NOT_RUN, str(error))
    except MorticeError as error:
        return error
    try:
        kernel = examination.create()
        connection.send(Phase.RUN)
        fault = examination.fault(kernel)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        fault = f"it raised {one_line(error)} ({Path(frame.filename).name}:{frame.lineno})"
    return Result(case, Status.FAILED, fault) if fault else Result(case, Status.PASSED)
