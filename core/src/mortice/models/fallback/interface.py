"""Our place in transformers' attention interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

IMPLEMENTATION = "mortice"
_handlers: ContextVar[tuple[Callable[..., Tensor], Callable[..., Tensor | None]]] = ContextVar("handlers")


@contextmanager
def attending(
    attend: Callable[..., Tensor], make_mask: Callable[..., Tensor | None] = lambda **_: None
) -> Iterator[None]:
    """Take the calls of a model that runs in here.

    `attend(module, q, k, v, mask, **arguments)` is given [batch, heads, tokens, head dim], with positions
    applied, and gives [batch, tokens, heads, head dim].
    """
    previous = _handlers.set((attend, make_mask))
    try:
        yield
    finally:
        _handlers.reset(previous)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **arguments: Any
) -> tuple[Tensor, None]:
    return _handlers.get()[0](module, query, key, value, attention_mask, **arguments), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, lambda **arguments: _handlers.get()[1](**arguments))
