"""What a checkpoint's `config.json` says, in the planner's terms."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mortice.errors import MorticeError, one_line
from mortice.planning.quantization import Quantization, read_quantization
from mortice.plugin import ModelDescription
from mortice.registry import Registry

FALLBACK = "transformers"
"""The family that takes what no other does."""


def has_own_model(model_type: str | None, auto_map: Mapping[str, Any] | None) -> bool:
    """Whether a config names model code of its own, other than a class that transformers has taken in."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    named = (auto_map or {}).get("AutoModelForCausalLM")
    built_in = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type or "")
    return named is not None and str(named).rpartition(".")[2] != built_in


@dataclass(frozen=True)
class ModelFacts:
    family: str
    description: ModelDescription
    stored_dtype: str | None
    quantization: Quantization | None
    notes: tuple[str, ...] = ()
    """Why the family is not the obvious one."""

    @classmethod
    def read(cls, config: Any, registry: Registry, trust_remote_code: bool = False) -> "ModelFacts":
        """`config` is a transformers config."""
        own_code = has_own_model(config.model_type, getattr(config, "auto_map", None))
        notes: list[str] = []
        if not (own_code and trust_remote_code):
            config = copy.copy(config)
            vars(config).pop("auto_map", None)
            if own_code:
                notes.append("The checkpoint's own model code runs only with --trust-remote-code.")
        try:
            quantization = read_quantization(getattr(config, "quantization_config", None))
            family, description, why = _describe(config, registry, quantization)
        except Exception as error:
            refusal = f"This {config.model_type} model cannot be served: {_reason(error)}."
            raise MorticeError(" ".join([refusal, *notes])) from error
        if why:
            notes.append(f"The model runs on transformers' own layers, because {why}.")
        dtype = None if config.dtype is None else str(config.dtype).removeprefix("torch.")
        return cls(family, description, dtype, quantization, tuple(notes))


def _reason(error: Exception) -> str:
    return str(error) if type(error) is ValueError and "\n" not in str(error) else one_line(error)


def _describe(
    config: Any, registry: Registry, quantization: Quantization | None
) -> tuple[str, ModelDescription, str | None]:
    """The family, its description, and the reason if it is the fallback."""
    name, families, declined = config.model_type, registry.families, None
    if hasattr(config, "auto_map"):
        why = "the checkpoint brings its own code"
    elif name in families:
        try:
            return name, families[name].describe(config), None
        except ValueError as error:
            declined = _reason(error)
            why = f"the {name} family declines it: {declined}"
    else:
        why = f"no model family takes {name!r}"
    if quantization:
        raise ValueError(f"quantised weights need a native family, and {why}")
    try:
        return FALLBACK, families.choose(FALLBACK).describe(config), why
    except Exception as error:
        if declined in (None, _reason(error)):
            raise
        raise ValueError(f"{declined}, and on transformers' own layers, {_reason(error)}") from error
