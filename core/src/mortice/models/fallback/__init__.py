"""Any other transformers decoder: its own layers around our paged attention.

Every token of a step is given to the model as a sequence of its own, so that only our attention can join
two tokens. That is right only for a model that joins them nowhere else. `trace` looks for other ways
from the config alone, and `check` compares the loaded model with its own plain forward pass.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from mortice.planning.facts import FALLBACK
from mortice.plugin import Model, ModelDescription, ModelFamily, Weights

if TYPE_CHECKING:
    import torch


def _describe(config: Any) -> ModelDescription:
    from mortice.models.fallback.trace import describe

    return describe(config)


def _build(description: ModelDescription, weights: Weights, dtype: torch.dtype, device: str) -> Model:
    from mortice.models.fallback.check import checked
    from mortice.models.fallback.loading import load

    return checked(load(description, weights, dtype, device), description, dtype, device)


FAMILY = ModelFamily(name=FALLBACK, describe=_describe, build=_build)
