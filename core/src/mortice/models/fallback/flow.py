"""Follows a forward pass op by op, to find values that are not a function of one token and its position."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

TOKENS = 53
"""A prime, so that the token axis can be told from the others by its length."""
_INDEXING = {"index", "index_select", "gather", "index_add", "index_put", "scatter", "scatter_add"}


def _tensors(tree: Any) -> Iterator[Tensor]:
    return (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))


def _has_tokens(tensor: Tensor) -> bool:
    return any(size % TOKENS == 0 for size in tensor.shape)


def _running_module() -> str:
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), nn.Module):
        frame = frame.f_back
    return type(frame.f_locals["self"]).__name__ if frame else "it"


class Flow(TorchDispatchMode):
    """A fault is carried along with the values that it touches, and counts only if they are used."""

    def __init__(self, *inputs: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._from_inputs, self._counted, self._mixed = (WeakIdKeyDictionary() for _ in range(3))
        for tensor in inputs:
            self._from_inputs[tensor] = True

    def use(self, *tensors: Tensor) -> None:
        for faults in self._mixed, self._counted:
            for tensor in tensors:
                if tensor in faults:
                    raise ValueError(faults[tensor])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = func.overloadpacket.__name__.rstrip("_"), list(_tensors((args, kwargs)))
        if name in ("_local_scalar_dense", "nonzero") and given[0].is_meta:
            raise ValueError(f"what {_running_module()} runs depends on its inputs' values")
        result = func(*args, **kwargs or {})
        own = [tensor for tensor in given if tensor in self._from_inputs]
        # Mixtures of experts count the tokens only to route them.
        values = [one for one in given if name not in _INDEXING or one is given[0] or one.is_floating_point()]
        for made in _tensors(result):
            if own:
                self._from_inputs[made] = True
            if name == "arange" and len(made) == TOKENS:
                self._counted[made] = f"{_running_module()} takes positions from something but position_ids"
            if any(map(_has_tokens, own)) and (name == "convolution" or not _has_tokens(made)):
                self._mixed[made] = f"{_running_module()} mixes tokens outside attention (by {name})"
            if not name.startswith("new_") and not name.endswith("_like"):  # these take only a dtype or shape
                for faults, sources in (self._mixed, given), (self._counted, values):
                    if fault := next((faults[one] for one in sources if one in faults), None):
                        faults[made] = fault
        return result
