"""An engine as the front sees it: a process for each rank, which all start and end together."""

import asyncio
import contextlib
import logging
import signal
import socket
import subprocess
import sys
import tempfile

import msgspec

from mortice.engine.messages import HEADER, Failed, Hello, Stage, ToEngine, ToFront, frame
from mortice.plugin import Device
from mortice.settings import Settings
from mortice.watchdog import Watchdog, kill_descendants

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


class _Rank:
    def __init__(self, settings: Settings, index: int, shared: list[int]) -> None:
        """`shared` has the descriptors through which ranks reach each other."""
        count = settings.tensor_parallel_size
        self.name = "the engine" if count == 1 else f"rank {index}"
        self.socket, theirs = socket.socketpair()
        with theirs:
            descriptors = [theirs.fileno(), *shared]
            arguments = map(str, [settings.device, index, count, *descriptors])
            command = [sys.executable, "-P", "-m", "mortice.engine", *arguments]
            # In a group of its own, so that Ctrl-C reaches only the front, even during the engine's imports.
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=2, pass_fds=descriptors, process_group=0
            )
        self.watchdog = Watchdog(self.process.pid, settings.hang_timeout)
        self.writer: asyncio.StreamWriter | None = None
        self.follows = False
        """It does what rank 0 tells it, and so is in that rank's stage."""
        self.begin(Stage("its start", may_work=STEP_SECONDS))

    def begin(self, stage: Stage) -> None:
        self.stage = stage
        self.watchdog.begin(stage.may_work)

    async def connect(self) -> None:
        self._reader, self.writer = await asyncio.open_connection(sock=self.socket)

    async def receive(self) -> ToFront | None:
        """`None` once the process is gone."""
        try:
            (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            message: ToFront = _decoder.decode(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        return message

    def loss(self, last_words: Failed | None) -> EngineLost:
        if last_words is not None:
            log.debug("The engine failed:\n%s", last_words.traceback)
            return EngineLost(last_words.reason, self.stage, last_words.final)
        self.kill()
        if (code := self.process.wait()) >= 0:
            return EngineLost(f"{self.name} exited with status {code}", self.stage)
        killed = -code == signal.SIGKILL
        hint = ", as happens when memory runs out" if killed else ""
        return EngineLost(
            f"{self.name} was ended by {signal.Signals(-code).name}{hint}", self.stage, killed=killed
        )

    def kill(self) -> None:
        if self.process.poll() is None:
            kill_descendants(self.process.pid)
            self.process.kill()


def _start_ranks(settings: Settings) -> list[_Rank]:
    if settings.tensor_parallel_size == 1:
        return [_Rank(settings, 0, [])]
    with contextlib.ExitStack() as ours:
        store = ours.enter_context(tempfile.TemporaryFile()).fileno()
        links = [
            [ours.enter_context(end).fileno() for end in socket.socketpair()]
            for _ in range(1, settings.tensor_parallel_size)
        ]
        leader = _Rank(settings, 0, [store, *(link[0] for link in links)])
        return [leader, *(_Rank(settings, index, [store, link[1]]) for index, link in enumerate(links, 1))]


class EngineProcess:
    def __init__(self, settings: Settings) -> None:
        """The processes start at once, and import torch while the front does its own work."""
        self._ranks, self._hang_timeout = _start_ranks(settings), settings.hang_timeout
        self._leader = self._ranks[0]
        self.pid = self._leader.process.pid
        self._tasks: list[asyncio.Task[None]] = []
        self._lost: EngineLost | None = None
        """The first failure, from which the other ranks' follow."""
        self.expecting = True
        """Whether the engine owes a message. An idle engine is not a hung one."""

    async def connect(self) -> list[Device]:
        """Gives each rank's device."""
        for rank in self._ranks:
            await rank.connect()
            rank.begin(rank.stage)
        self._tasks.append(asyncio.create_task(self._watch()))
        devices = []
        for rank in self._ranks:
            hello = await self._receive(rank)
            assert isinstance(hello, Hello)
            devices.append(hello.device)
        self._tasks += [asyncio.create_task(self._attend(rank)) for rank in self._ranks[1:]]
        return devices

    def begin(self, stage: Stage) -> None:
        for rank in self._ranks:
            if rank is self._leader or rank.follows:
                rank.begin(stage)

    def send(self, message: ToEngine, every_rank: bool = False) -> None:
        for rank in self._ranks if every_rank else self._ranks[:1]:
            if rank.writer is not None and not rank.writer.is_closing():
                rank.writer.write(frame(message))

    async def receive(self) -> ToFront:
        """Rank 0's next message that is neither a `Stage` nor `Failed`."""
        return await self._receive(self._leader)

    async def _receive(self, rank: _Rank) -> ToFront:
        while (message := await rank.receive()) is not None and not isinstance(message, Failed):
            begin = self.begin if rank is self._leader else rank.begin
            begin(message if isinstance(message, Stage) else rank.stage)
            if not isinstance(message, Stage):
                return message
            log.debug("%s begins %s.", rank.name.capitalize(), message.doing)
        self._lost = self._lost or rank.loss(message)
        self.stop()
        raise self._lost

    async def _attend(self, rank: _Rank) -> None:
        """Another rank says when it is loaded, and after that only its last words."""
        with contextlib.suppress(EngineLost):
            while await self._receive(rank):
                rank.follows = True
                rank.begin(self._leader.stage)

    async def _watch(self) -> None:
        reports, leader = 0, self._leader
        while all(rank.process.poll() is None for rank in self._ranks):
            await asyncio.sleep(WATCH_SECONDS)
            if not self.expecting:
                self.begin(leader.stage)
            elif min([rank.watchdog.hung() for rank in self._ranks]):  # one may be waiting for another
                stage = next((rank.stage for rank in self._ranks if rank.stage.suspects), leader.stage)
                self._lost = EngineLost(f"it hung, with no progress for {self._hang_timeout:g} s", stage)
                self._kill()
                break
            if (due := int(leader.watchdog.elapsed // REPORT_SECONDS)) > reports:
                subject = " and ".join(leader.stage.suspects) or "the engine"
                log.info(
                    "Waiting for %s: %s has taken %d s.", subject, leader.stage.doing, leader.watchdog.elapsed
                )
            reports = due
        for rank in self._ranks:
            if self._lost or rank.process.poll() is not None:
                # A process that the rank forked may still hold the socket open.
                with contextlib.suppress(OSError):
                    rank.socket.shutdown(socket.SHUT_RD)

    def _kill(self) -> None:
        for rank in self._ranks:
            rank.kill()

    def stop(self) -> None:
        """End the processes, and wait until their memory is free."""
        self._kill()
        for rank in self._ranks:
            if rank.process.stdin is not None:
                rank.process.stdin.close()
            rank.process.wait()
            (rank.writer or rank.socket).close()
        for task in self._tasks:
            task.cancel()
