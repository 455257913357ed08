"""What a checkpoint's config, or `--quantization`, says of how the weights are quantised."""

from dataclasses import dataclass
from typing import Any

from mortice.errors import MorticeError

GROUP_SIZES = (128, 64, 32, 16)
"""Those that kernels read. Other groups are split into these, and padded."""
ON_LOAD_GROUP = 64


@dataclass(frozen=True)
class Quantization:
    method: str
    """`gptq`, `awq`, `bitsandbytes`, or one of `ON_LOAD`."""
    bits: float
    """In memory, for each weight of the layers' matrices, scales and zero points included."""
    group: int = ON_LOAD_GROUP
    """Inputs that share a scale, or -1 for all. A matrix's own tensors may say otherwise."""
    code_bits: int = 4
    zeros_less_one: bool = False
    """GPTQ's first format stores each zero point less one."""


def _packed(method: str, bits: int, group: int = ON_LOAD_GROUP, zeros_less_one: bool = False) -> Quantization:
    length = group if group > 0 else max(GROUP_SIZES)
    cost = min(-(-length // size) * (size * bits + 32) for size in GROUP_SIZES)
    return Quantization(method, cost / length, group, bits, zeros_less_one)


ON_LOAD = {"int8": _packed("int8", 8), "int4": _packed("int4", 4)}


def resolve(stored: Quantization | None, asked: str | None) -> tuple[Quantization | None, list[str]]:
    """The quantisation to use, and notes, from the checkpoint's own and `--quantization`."""
    if asked is None or (stored and stored.method == asked):
        return stored, []
    if stored:
        raise MorticeError(
            f"--quantization {asked} does not apply to a checkpoint that {stored.method} has quantised: "
            "leave it out."
        )
    if asked == "bitsandbytes":
        return ON_LOAD["int8"], [
            "The checkpoint is not a bitsandbytes one, so it is quantised to Mortice's own int8 as it loads."
        ]
    if asked not in ON_LOAD:
        raise MorticeError(
            f"--quantization {asked} needs a checkpoint in that format, and this one is not quantised: "
            "use int8 or int4 to quantise it as it loads."
        )
    return ON_LOAD[asked], []


def read_quantization(config: dict[str, Any] | None) -> Quantization | None:
    """From a `quantization_config`. A `ValueError` names what is not supported."""
    if not config:
        return None
    if config.get("load_in_4bit"):
        return _packed("bitsandbytes", 4)
    if config.get("load_in_8bit"):
        return _packed("bitsandbytes", 8, -1)
    method = str(config.get("quant_method")).lower()
    if method not in ("gptq", "awq"):
        raise ValueError(f"quantisation by {method!r} is not supported")
    layout = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    return _packed(method, config.get("bits", 4), config.get("group_size", 128), layout == "gptq")
