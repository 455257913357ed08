"""The device in this machine, or a card that the user names."""

import platform
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from mortice.errors import MorticeError
from mortice.plugin import Device

GIB = 2**30
# Compute capability, and GiB that the driver reports.
CARDS = {
    "t4": (75, 15),
    "v100": (70, 16),
    "rtx2080ti": (75, 11),
    "rtx3090": (86, 24),
    "rtx4090": (89, 24),
    "rtx5090": (120, 32),
    "a10": (86, 22.5),
    "l4": (89, 22.5),
    "a100": (80, 80),
    "h100": (90, 79.6),
}
CUDA_CONTEXT_BYTES = GIB // 2


def named_card(name: str) -> Device | None:
    """The card that `t4`, `a100:40GiB` or `sm75:22GiB` stands for; `None` for a device of this machine."""
    if re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        return None
    card, _, size = name.lower().partition(":")
    gib = re.fullmatch(r"(\d{1,5}(?:\.\d+)?) ?gi?b?", size)
    if card in CARDS and (gib or not size):
        capability, memory = CARDS[card][0], float(gib[1]) if gib else CARDS[card][1]
    elif re.fullmatch(r"sm[1-9]\d{1,2}", card) and gib:
        capability, memory = int(card[2:]), float(gib[1])
    else:
        known = ", ".join(CARDS)
        raise MorticeError(
            f"There is no device {name!r}: use auto, cpu, cuda, cuda:N, {known}, or sm75:22GiB."
        )
    return Device("cuda", card, max(0, int(memory * GIB) - CUDA_CONTEXT_BYTES), capability, present=False)


def local_device(name: str = "auto", rank: int = 0, ranks: int = 1) -> Device:
    """Look at this machine, as one rank sees it. For a GPU this makes a CUDA context."""
    if named_card(name):
        raise MorticeError(
            f"--device {name} is only for `mortice plan`; to run, use auto, cpu, cuda or cuda:N."
        )
    if name != "cpu":
        import torch

        if name != "auto" or torch.cuda.is_available():
            return _cuda_device(int(name.partition(":")[2] or 0) + rank)
    return Device("cpu", f"{platform.machine()} CPU", free_host_memory() // ranks)


def devices_for(name: str, ranks: int) -> list[Device]:
    card = named_card(name)
    return [card or local_device(name, rank, ranks) for rank in range(ranks)]


def weakest(devices: Sequence[Device]) -> Device:
    """The oldest card, with the least memory that any has."""
    oldest = min(devices, key=lambda device: device.compute_capability)
    return replace(oldest, memory=min(device.memory for device in devices))


def _cuda_device(index: int) -> Device:
    import torch

    if index >= (count := torch.cuda.device_count()):
        raise MorticeError(f"There is no cuda:{index}: torch {torch.__version__} sees {count} GPUs here.")
    card = torch.cuda.get_device_properties(index)
    capability, built_for = card.major * 10 + card.minor, torch.cuda.get_arch_list()
    if torch.version.cuda and not has_code_for(capability, built_for):
        raise MorticeError(
            f"torch {torch.__version__} has no code for the {card.name} (sm{capability}), only for "
            f"{', '.join(built_for)}: install a torch build for this card, or use --device cpu."
        )
    return Device("cuda", card.name, torch.cuda.mem_get_info(index)[0], capability, index)


def has_code_for(capability: int, architectures: list[str]) -> bool:
    """Machine code runs on later cards of its own major version, and PTX on every later card."""
    for architecture in architectures:
        kind, _, version = architecture.partition("_")
        built = int(version.rstrip("af"))
        if built <= capability and (kind == "compute" or built // 10 == capability // 10):
            return True
    return False


def _own_cgroups(controller: str, root: Path) -> list[Path]:
    """This process's control groups and their ancestors, in version 1 or 2. Each may set a limit."""
    membership = root / "proc/self/cgroup"
    folders = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            folders += [root / "sys/fs/cgroup" / controllers / folder for folder in (own, *own.parents)]
    return folders


def free_host_memory(root: Path = Path("/")) -> int:
    """What the machine has available, or what a container's limit leaves if that is less."""
    free = [psutil.virtual_memory().available]
    for folder in _own_cgroups("memory", root):
        for limit, usage, page_cache in (
            ("memory.max", "memory.current", "inactive_file|active_file"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file|total_active_file"),
        ):
            if (folder / limit).exists() and (most := (folder / limit).read_text().strip()) != "max":
                statistics = folder / "memory.stat"
                listed = statistics.read_text() if statistics.exists() else ""
                reclaimable = sum(map(int, re.findall(rf"^(?:{page_cache}) (\d+)", listed, re.MULTILINE)))
                free.append(int(most) - int((folder / usage).read_text()) + reclaimable)
    return max(0, min(free))


def cpu_quota(root: Path = Path("/")) -> int | None:
    """The cores that a container's CPU limit pays for. More spinning threads than that get throttled."""
    quotas = []
    for folder in _own_cgroups("cpu", root):
        files = [folder / name for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
        words = [word for file in files if file.exists() for word in file.read_text().split()]
        if words and words[0].isdigit():
            quotas.append(max(1, int(words[0]) // int(words[1])))
    return min(quotas, default=None)
