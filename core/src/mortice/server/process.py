"""One engine process, as the front sees it."""

import asyncio
import contextlib
import logging
import signal
import socket
import subprocess
import sys

import msgspec
import psutil

from mortice.engine.messages import HEADER, Failed, Stage, ToEngine, ToFront, frame
from mortice.settings import Settings
from mortice.watchdog import Watchdog

log = logging.getLogger("mortice")
WATCH_SECONDS = 0.5
REPORT_SECONDS = 10
STEP_SECONDS = 600.0
"""How long a step may keep a processor busy. A large model's prefill on a small CPU takes minutes."""
_decoder = msgspec.msgpack.Decoder(ToFront)


class EngineLost(Exception):
    """The engine has failed, died or hung, and is gone."""

    def __init__(self, reason: str, stage: Stage, final: bool = False, killed: bool = False) -> None:
        """`killed` means from outside, and so by no fault of a plugin's."""
        super().__init__(reason.rstrip("."))
        self.stage, self.final, self.killed = stage, final, killed


class EngineProcess:
    def __init__(self, settings: Settings) -> None:
        """The process starts at once, and imports torch while the front does its own work."""
        device, hang_timeout = settings.device, settings.hang_timeout
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "mortice.engine", str(theirs.fileno()), device]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=2, pass_fds=[theirs.fileno()]
            )
        self.pid = self._process.pid
        self._watchdog, self._hang_timeout = Watchdog(self.pid, hang_timeout), hang_timeout
        self._watching: asyncio.Task[None] | None = None
        self._stage = Stage("its start", may_work=STEP_SECONDS)
        self._hung = False
        self.expecting = True
        """Whether the engine owes a message. An idle engine is not a hung one."""

    async def connect(self) -> None:
        self._reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self._watching = asyncio.create_task(self._watch())
        self.begin(self._stage)

    def begin(self, stage: Stage) -> None:
        self._stage = stage
        self._watchdog.begin(stage.may_work)

    def send(self, message: ToEngine) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self) -> ToFront:
        """The next message that is neither a `Stage` nor `Failed`."""
        while True:
            try:
                (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
                message: ToFront = _decoder.decode(await self._reader.readexactly(size))
            except (asyncio.IncompleteReadError, ConnectionError):
                cause = self._cause_of_death()
                killed = self._process.returncode == -signal.SIGKILL and not self._hung
                raise EngineLost(cause, self._stage, killed=killed) from None
            if isinstance(message, Failed):
                log.debug("The engine failed:\n%s", message.traceback)
                self.stop()
                raise EngineLost(message.reason, self._stage, message.final)
            self.begin(message if isinstance(message, Stage) else self._stage)
            if not isinstance(message, Stage):
                return message

    def _cause_of_death(self) -> str:
        self.stop()
        if self._hung:
            return f"it hung, with no progress for {self._hang_timeout:g} s"
        if (code := self._process.returncode) >= 0:
            return f"the engine exited with status {code}"
        hint = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
        return f"the engine was ended by {signal.Signals(-code).name}{hint}"

    async def _watch(self) -> None:
        reports = 0
        while self._process.poll() is None:
            await asyncio.sleep(WATCH_SECONDS)
            if not self.expecting:
                self.begin(self._stage)
            elif self._watchdog.hung():
                self._hung = True
                break
            if (due := int(self._watchdog.elapsed // REPORT_SECONDS)) > reports:
                subject = " and ".join(self._stage.suspects) or "the engine"
                log.info(
                    "Waiting for %s: %s has taken %d s.", subject, self._stage.doing, self._watchdog.elapsed
                )
            reports = due
        self._kill()
        # A process that the engine forked may still hold the socket open.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def _kill(self) -> None:
        if self._process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(self.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
            self._process.kill()

    def stop(self) -> None:
        """End the process, and wait until its memory is free."""
        self._kill()
        self._process.communicate()
        if self._watching is None:
            self._socket.close()
        else:
            self._watching.cancel()
            self._writer.close()
