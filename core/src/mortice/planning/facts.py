"""What a checkpoint's `config.json` says, in the planner's terms."""

from dataclasses import dataclass
from typing import Any

from mortice.errors import MorticeError, one_line
from mortice.planning.quantization import Quantization, read_quantization
from mortice.plugin import ModelDescription
from mortice.registry import Registry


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
            quantization = read_quantization(getattr(config, "quantization_config", None))
        except Exception as error:
            reason = error if isinstance(error, ValueError) else one_line(error)
            raise MorticeError(f"This {family.name} model cannot be served: {reason}.") from error
        dtype = None if config.dtype is None else str(config.dtype).removeprefix("torch.")
        return cls(family.name, description, dtype, quantization)
