"""What a checkpoint's `config.json` says, in the planner's terms."""

from dataclasses import dataclass
from typing import Any

from mortice.errors import MorticeError, one_line
from mortice.planning.memory import Quantization
from mortice.plugin import ModelDescription
from mortice.registry import Registry

ON_LOAD = {"int8": Quantization("int8", 8 + 16 / 128), "int4": Quantization("int4", 4 + 20 / 128)}


@dataclass(frozen=True)
class ModelFacts:
    family: str
    description: ModelDescription
    stored_dtype: str | None
    quantization: Quantization | None

    @classmethod
    def read(cls, config: Any, registry: Registry) -> "ModelFacts":
        """`config` is a transformers config."""
        family = registry.families.choose(config.model_type)
        try:
            description = family.describe(config)
            quantization = _quantization(getattr(config, "quantization_config", None))
        except Exception as error:
            reason = error if isinstance(error, ValueError) else one_line(error)
            raise MorticeError(f"This {family.name} model cannot be served: {reason}.") from error
        dtype = None if config.dtype is None else str(config.dtype).removeprefix("torch.")
        return cls(family.name, description, dtype, quantization)


def _quantization(config: dict[str, Any] | None) -> Quantization | None:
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
