"""The processes that share a model, and what passes between them: NCCL on GPUs, and gloo on CPUs."""

import os
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mortice.errors import ProbeFailure

PATIENCE = timedelta(days=7)
"""The front decides when a rank hangs."""


class RankLost(Exception):
    """Another rank no longer answers. That one's failure is the one to report."""


def _between_ranks(operation: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return operation(*arguments)
    except (RuntimeError, OSError, EOFError) as error:
        raise RankLost(str(error) or "a rank has gone") from error


class Ranks:
    """With one rank, everything here does nothing."""

    def __init__(
        self, index: int = 0, count: int = 1, links: Sequence[int] = (), device: str = "cpu"
    ) -> None:
        """`links` are the descriptors of private sockets: rank 0's to each other rank, or theirs to it."""
        self.index, self.count, self._device = index, count, device
        for link in links:
            os.set_inheritable(link, False)
        self._links = [Connection(link) for link in links]

    def connect(self, store_descriptor: int) -> None:
        """Meet through a file that has no name, and listen only on loopback."""
        loopback = socket.if_indextoname(1)
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, NCCL_RAS_ENABLE="0")
        store = dist.FileStore(f"/dev/fd/{store_descriptor}", -1)  # type: ignore[attr-defined]
        store.set_timeout(PATIENCE)
        store.set(f"rank {self.index}", "")
        store.wait([f"rank {rank}" for rank in range(self.count)])  # idly, which NCCL does not
        backend = "gloo" if self._device == "cpu" else "nccl"
        dist.init_process_group(
            backend, store=store, rank=self.index, world_size=self.count, timeout=PATIENCE
        )

    def prove(self, dtype: torch.dtype, width: int) -> None:
        """Try each collective, at the sizes of a decode step and of a prompt."""
        for rows in 1, 70:
            base = (torch.arange(rows * width, device=self._device).view(rows, width) % 3).float()
            self.sum(total := (base + self.index % 2).to(dtype))
            self.broadcast(copy := base + self.index)
            joined = self.join(base + self.index)
            right = {
                "sum": torch.equal(total.float(), base * self.count + self.count // 2),
                "broadcast": torch.equal(copy, base),
                "gather": self.index
                or torch.equal(joined, torch.cat([base + i for i in range(self.count)], 1)),
            }
            if wrong := [name for name, holds in right.items() if not holds]:
                raise ProbeFailure(f"the {wrong[0]} across ranks gave rank {self.index} a wrong result")

    def tell(self, order: object) -> None:
        for link in self._links if self.index == 0 else ():
            _between_ranks(link.send, order)

    def listen(self) -> Any:
        return _between_ranks(self._links[0].recv)

    def sum(self, tensor: Tensor) -> None:
        if self.count > 1:
            _between_ranks(dist.all_reduce, tensor)

    def broadcast(self, tensor: Tensor) -> None:
        if self.count > 1:
            _between_ranks(dist.broadcast, tensor, 0)

    def join(self, columns: Tensor) -> Tensor:
        """On rank 0, every rank's columns side by side."""
        if self.count == 1:
            return columns
        parts = [torch.empty_like(columns) for _ in range(self.count)] if self.index == 0 else None
        _between_ranks(dist.gather, columns, parts, 0)
        return torch.cat(parts, dim=1) if parts else columns

    def largest(self, number: int) -> int:
        return int(self.join(torch.tensor([[number]], device=self._device)).max())
