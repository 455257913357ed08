"""Mortice: an LLM inference server whose attention backends are proved before they serve."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mortice.errors import EngineError, MorticeError, RequestError
    from mortice.llm import LLM
    from mortice.request import Completion, SamplingParams

__all__ = ["LLM", "Completion", "EngineError", "MorticeError", "RequestError", "SamplingParams"]


def __getattr__(name: str) -> Any:
    # Plugins and the engine process import this package too, and should not pay for the front.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "llm" if name == "LLM" else "errors" if name.endswith("Error") else "request"
    return getattr(import_module(f"mortice.{module}"), name)
