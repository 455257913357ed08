"""The engine's end of the socket."""

import select
import socket
from typing import TypeVar

import msgspec

from mortice.engine.messages import HEADER, ToEngine, ToFront, frame

M = TypeVar("M", bound=ToEngine)


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)  # or a compiler would keep it open after this process died
        self._decoder = msgspec.msgpack.Decoder(ToEngine)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)

    def send(self, message: ToFront) -> None:
        self._socket.sendall(frame(message))

    def has_message(self) -> bool:
        return bool(self._poll.poll(0))

    def receive(self, kind: type[M]) -> M:
        message = self._decoder.decode(self._read(HEADER.unpack(self._read(HEADER.size))[0]))
        if not isinstance(message, kind):
            raise TypeError(f"expected {kind.__name__}, got {type(message).__name__}")
        return message

    def _read(self, size: int) -> bytes:
        data = self._socket.recv(size, socket.MSG_WAITALL)
        while len(data) < size:  # a signal cuts a read short
            if not (more := self._socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise ConnectionResetError("the front process is gone")
            data += more
        return data
