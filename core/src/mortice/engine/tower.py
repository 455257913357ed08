"""Gives an image encoder's attention to the plugin. On a CPU, torch's own is several times slower."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mortice.errors import ProbeFailure
from mortice.planning.plan import Plan
from mortice.plugin import (
    AttentionBackend,
    AttentionKernel,
    AttentionLayer,
    AttentionSpec,
    ImageEncoder,
    KernelLimits,
)
from mortice.plugin.memory import allocate_cache, torch_dtype
from mortice.plugin.trial import Trial, batch_of, fault

PROBED_QUERIES = 40
_ASKS_FOR_MORE = "attn_mask", "dropout_p", "is_causal"


class TowerAttention(TorchFunctionMode):
    """Takes the calls in which each query sees every key. A kernel is proved when its shape first comes."""

    def __init__(self, plan: Plan, backend: AttentionBackend, options: Mapping[str, str]) -> None:
        super().__init__()
        self._plan, self._backend, self._options = plan, backend, options
        self._kernel = lru_cache(4)(self._prove)

    def around(self, encoder: ImageEncoder) -> ImageEncoder:
        def encode(inputs: Mapping[str, Tensor]) -> Tensor:
            with self:
                return encoder(inputs)

        return encode

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention and (spec := self._spec(args, kwargs)):
            return torch.stack([self._attend(spec, *one) for one in zip(*args, strict=True)]).transpose(1, 2)
        return function(*args, **kwargs)

    def _spec(self, args: tuple[Tensor, ...], kwargs: Mapping[str, Any]) -> AttentionSpec | None:
        plan, more = self._plan, (kwargs.get(name) for name in _ASKS_FOR_MORE)
        alike = len(args) == 3 and len({(x.shape, x.dtype) for x in args}) == 1 and args[0].ndim == 4
        if (
            not alike
            or args[0].dtype != torch_dtype(plan.dtype)
            or any(torch.is_tensor(x) or x for x in more)
        ):
            return None
        (_, heads, _, head_dim), scale = args[0].shape, kwargs.get("scale")
        spec = AttentionSpec(
            num_heads=heads,
            num_kv_heads=heads,
            head_dim=head_dim,
            dtype=plan.dtype,
            kv_dtype=plan.dtype,
            page_size=plan.context.page_size,
            scale=head_dim**-0.5 if scale is None else scale,
            causal=False,
        )
        return None if self._backend.capabilities.refusals(spec, plan.device) else spec

    def _prove(self, spec: AttentionSpec, length: int) -> tuple[AttentionKernel, tuple[Tensor, Tensor]]:
        """A kernel that is planned for one sequence of this length, and that sequence's cache."""
        device, declared, pages = self._plan.device, self._backend.capabilities, -(-length // spec.page_size)
        limits = KernelLimits(
            device=device, max_sequences=1, max_tokens=length, max_pages=pages, options=self._options
        )
        kernel = self._backend.create(spec, limits)
        trial = Trial.draw(spec, [(min(PROBED_QUERIES, length), length)])
        if wrong := fault(spec.dtype, trial.paged(declared, device).run(kernel), trial.expected()):
            raise ProbeFailure(f"in the image encoder, {wrong}")
        kernel.plan(batch_of([(length, length)], np.arange(pages, dtype=np.int32)[None], device))
        return kernel, allocate_cache(spec, declared, pages, device)

    def _attend(self, spec: AttentionSpec, *qkv: Tensor) -> Tensor:
        """From [heads, length, head dim] to [length, heads, head dim]."""
        q, *contents = (x.transpose(0, 1) for x in qkv)
        kernel, caches = self._kernel(spec, len(q))
        for cache, content in zip(caches, contents, strict=True):
            cache.copy_(F.pad(content, (0, 0, 0, 0, 0, -len(q) % spec.page_size)).view(cache.shape))
        out = q.new_empty(q.shape)
        kernel.run(q.contiguous(), *caches, AttentionLayer(), out)
        return out
