"""Builds transformers' model and loads it, with transformers' own renaming and merging of weights."""

import json
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.utils.logging import disable_progress_bar

from mortice.models.fallback.interface import IMPLEMENTATION
from mortice.models.modules import fill, without_weights
from mortice.models.weights import StoredWeights, extra_weight, misshapen_weight, missing_weight, wrong_dtype
from mortice.plugin import ModelDescription, MorticeError, Weights


def instantiate(config: Any, dtype: torch.dtype) -> Any:
    """`ModelFacts.read` leaves a config its `auto_map` only if the code that it names may run."""
    own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    if not own_code and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError("transformers has no causal language model of this type")
    for output in "output_router_logits", "output_attentions", "output_hidden_states":
        if getattr(config, output, False):  # left on from training
            setattr(config, output, False)
    config.return_dict = True
    try:
        model = AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=IMPLEMENTATION, trust_remote_code=own_code
        )
    except KeyError as error:
        if error.args != (IMPLEMENTATION,):
            raise
        raise ValueError("its layers do not go through transformers' attention interface") from None
    return model.eval()


def load(description: ModelDescription, weights: Weights, dtype: torch.dtype, device: str) -> Any:
    told = json.loads(description.config)
    config = AutoConfig.from_pretrained(told["folder"], trust_remote_code=told["own_code"])
    if not told["own_code"]:
        vars(config).pop("auto_map", None)
    with without_weights():
        model = instantiate(config, dtype)
    if isinstance(weights, StoredWeights):
        _convert(model, weights, dtype, device)
    else:
        fill(model, weights, device)
    return model.to(device).requires_grad_(False)


@dataclass(frozen=True)
class _Unread:
    """Stands for a tensor until transformers indexes it, as it does a safetensors slice."""

    weights: StoredWeights
    name: str
    dtype: torch.dtype
    device: str

    def __getitem__(self, index: Any) -> Tensor:
        tensor = self.weights.raw(self.name)[index]
        if tensor.dtype == torch.int8 or (tensor.is_floating_point() and tensor.itemsize == 1):
            raise wrong_dtype(self.name, tensor)
        # Any other is copied by its conversion, and none may stay mapped to the file.
        return tensor.to(self.device, copy=tensor.dtype == self.dtype)


def _convert(model: Any, weights: StoredWeights, dtype: torch.dtype, device: str) -> None:
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # or every expert is read before the first is merged
    disable_progress_bar()
    settings = LoadStateDictConfig(
        device_map={"": device},
        dtype=dtype,
        dtype_plan=model._get_dtype_plan(dtype),
        weight_mapping=get_model_conversion_mapping(model),  # type: ignore[arg-type]
    )
    unread = {name: _Unread(weights, name, dtype, device) for name in weights}
    report, _ = convert_and_load_state_dict_in_model(model, unread, settings)
    if report.conversion_errors:
        name = min(report.conversion_errors)
        raise MorticeError(
            f"The parts of the weight {name} do not fit together: one is missing or misshapen."
        )
    if report.mismatched_keys:
        raise misshapen_weight(*min(report.mismatched_keys))
    model.tie_weights(missing_keys=report.missing_keys, recompute_mapping=False)
    model._adjust_missing_and_unexpected_keys(report)
    if missing := {*report.missing_keys, *(name for name, one in model.named_parameters() if one.is_meta)}:
        raise missing_weight(min(missing))
    if report.unexpected_keys:
        raise extra_weight(min(report.unexpected_keys))
