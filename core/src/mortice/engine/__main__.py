"""The engine process: `python -m mortice.engine SOCKET DEVICE`. Only the front starts it."""

import contextlib
import gc
import os
import signal
import sys
import threading
import traceback

from mortice.engine.channel import Channel
from mortice.engine.messages import Failed, Hello, Load, Proved, Start
from mortice.errors import MorticeError, one_line


def _exit_with_front() -> None:
    """The front holds the other end of standard input, so it closes however the front ends."""
    os.read(0, 1)
    os._exit(0)


def _run(channel: Channel, device_name: str) -> None:
    import torch

    from mortice.engine.probe import prove_attention, prove_ops
    from mortice.engine.startup import build_engine
    from mortice.planning.devices import cpu_quota, local_device
    from mortice.registry import Registry

    if (quota := cpu_quota()) and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(quota, torch.get_num_threads()))
    device = local_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device.index)
    channel.send(Hello(device))
    start = channel.receive(Start)
    registry = Registry(start.allowed_plugins)
    with torch.inference_mode():
        kernels = prove_attention(start, registry, channel.send)
        ops = prove_ops(start.plan, kernels, channel.send)
        channel.send(Proved())
        engine, ready = build_engine(start, channel.receive(Load).files, kernels, ops, registry, channel.send)
        gc.freeze()  # a full collection of start-up's objects would stall a step
        gc.enable()
        channel.send(ready)
        engine.serve(channel, start.stream_interval)


def _last_words(error: BaseException) -> Failed:
    if type(error).__name__ in ("OutOfMemoryError", "MemoryError"):
        remedy = "lower --memory-fraction, --max-batch-tokens or --max-sequences"
        return Failed(f"The device ran out of memory: {remedy}.", final=True)
    return Failed(one_line(error), isinstance(error, MorticeError), traceback.format_exc())


def main() -> None:
    for number in signal.SIGINT, signal.SIGTERM:  # these may reach the whole group, and the front must drain
        signal.signal(number, signal.SIG_IGN)
    gc.disable()
    threading.Thread(target=_exit_with_front, daemon=True).start()
    channel = Channel(int(sys.argv[1]))
    try:
        _run(channel, sys.argv[2])
    except BaseException as error:
        with contextlib.suppress(OSError):
            channel.send(_last_words(error))
    os._exit(1)  # after a CUDA fault, an orderly exit can hang


if __name__ == "__main__":
    main()
