"""The engine process: `python -m mortice.engine DEVICE RANK RANKS SOCKET [STORE LINK...]`.

Only the front starts it.
"""

import contextlib
import errno
import gc
import os
import signal
import sys
import threading
import time
import traceback
from dataclasses import replace

from mortice.engine.channel import Channel
from mortice.engine.messages import Failed, Hello, Load, Proved, Stage, Start
from mortice.errors import MorticeError, one_line
from mortice.watchdog import kill_descendants

CULPRIT_SECONDS = 2
"""How long a rank that has lost another keeps quiet, so that the front hears from that one first."""


def _exit_with_front() -> None:
    """The front holds the other end of standard input, so it closes however the front ends."""
    os.read(0, 1)
    kill_descendants(os.getpid())
    os._exit(0)


def _run(channel: Channel, device_name: str, rank: int, count: int, shared: list[int]) -> None:
    import torch

    from mortice.engine.probe import prove_attention, prove_ops
    from mortice.engine.startup import build_engine, load_worker
    from mortice.models.ranks import Ranks
    from mortice.planning.devices import cpu_quota, local_device
    from mortice.registry import Registry

    if "OMP_NUM_THREADS" not in os.environ:
        cores = min(cpu_quota() or sys.maxsize, torch.get_num_threads())
        torch.set_num_threads(max(1, cores // count))
    device = local_device(device_name, rank, count)
    if device.type == "cuda":
        torch.cuda.set_device(device.index)
    channel.send(Hello(device))
    start = channel.receive(Start)
    plan = start.plan = replace(start.plan, device=device)
    registry, ranks = Registry(start.allowed_plugins), Ranks(rank, count, shared[1:], device.torch_name)
    with torch.inference_mode():
        kernels = prove_attention(start, registry, channel.send)
        ops = prove_ops(plan, kernels, channel.send)
        if count > 1:
            channel.send(Stage("the probe of the collectives", may_work=120))
            ranks.connect(shared[0])
            ranks.prove(ops.dtype, plan.facts.description.hidden_size)
        if rank == 0:
            channel.send(Proved())
        files = channel.receive(Load).files
        channel.send(Stage("loading the weights", may_work=float("inf")))
        worker, encoder = load_worker(plan, files, kernels, ops, registry, ranks)
        gc.freeze()  # a full collection of start-up's objects would stall a step
        gc.enable()
        if rank:
            channel.send(Proved())
            worker.follow()
        engine, ready = build_engine(start, worker, encoder, ops, registry, channel.send)
        channel.send(ready)
        engine.serve(channel, start.stream_interval)


def _last_words(error: BaseException) -> Failed:
    # torch on a CPU, and mmap, have no error class for it.
    if "MemoryError" in type(error).__name__ or os.strerror(errno.ENOMEM) in str(error):
        remedy = "quantise the weights, or lower --memory-fraction, --max-batch-tokens or --max-sequences"
        return Failed(f"The device ran out of memory: {remedy}.", final=True)
    if type(error).__name__ == "RankLost":
        time.sleep(CULPRIT_SECONDS)
    return Failed(one_line(error), isinstance(error, MorticeError), traceback.format_exc())


def main() -> None:
    for number in signal.SIGINT, signal.SIGTERM:  # a service manager sends these to all; the front must drain
        signal.signal(number, signal.SIG_IGN)
    gc.disable()
    threading.Thread(target=_exit_with_front, daemon=True).start()
    rank, count, own, *shared = map(int, sys.argv[2:])
    channel = Channel(own)
    try:
        _run(channel, sys.argv[1], rank, count, shared)
    except BaseException as error:
        with contextlib.suppress(OSError):
            channel.send(_last_words(error))
    os._exit(1)  # after a CUDA fault, an orderly exit can hang


if __name__ == "__main__":
    main()
