"""What a checkpoint's config, or `--quantization`, says of how the weights are quantised."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Quantization:
    method: str
    bits: float
    """For each weight of the layers' matrices, scales and zero points included."""


ON_LOAD = {"int8": Quantization("int8", 8 + 32 / 128), "int4": Quantization("int4", 4 + 32 / 64)}


def read_quantization(config: dict[str, Any] | None) -> Quantization | None:
    if not config:
        return None
    method = str(config.get("quant_method", "bitsandbytes"))
    if method in ("gptq", "awq"):
        bits, group = config.get("bits", 4), config.get("group_size", 128)
        return Quantization(method, bits + ((16 + bits) / group if group > 0 else 0))
    if method == "bitsandbytes" and config.get("load_in_4bit"):
        return Quantization(method, 4 + (8 if config.get("bnb_4bit_use_double_quant") else 32) / 64)
    if method in ("bitsandbytes", "fp8"):
        return Quantization(method, 8)
    raise ValueError(f"quantisation by {method!r} is not supported")
