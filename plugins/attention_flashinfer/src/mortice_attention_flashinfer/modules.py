"""Has FlashInfer compile its modules, side by side, and only the parts that will be called."""

import os
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from flashinfer import jit

from mortice.plugin.memory import torch_dtype
from mortice_attention_flashinfer import SCRIPTS
from mortice_attention_flashinfer.choice import Variant

_loaded: dict[Variant, Any] = {}


def load(variants: Iterable[Variant]) -> dict[Variant, Any]:
    """Each variant's module. FlashInfer keeps them on disk, and locks them against other processes."""
    wanted = list(dict.fromkeys(variants))
    if not shutil.which("ninja"):
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), SCRIPTS])
    # Variants may share generated sources, so all are written before any is compiled.
    recipes = {variant: recipe(variant) for variant in wanted if variant not in _loaded}
    # A module is one long compilation and two short ones, which its ninja runs at once.
    with ThreadPoolExecutor(max(2, len(os.sched_getaffinity(0)) * 2 // 3)) as pool:
        _loaded.update(
            zip(recipes, pool.map(lambda one: one.build_and_load(), recipes.values()), strict=True)
        )
    return {variant: _loaded[variant] for variant in wanted}


def recipe(variant: Variant) -> Any:
    """FlashInfer's `JitSpec` for a variant."""
    arguments = {
        "dtype_q": torch_dtype(variant.dtype),
        "dtype_kv": torch_dtype(variant.kv_dtype),
        "dtype_o": torch_dtype(variant.dtype),
        "dtype_idx": torch.int32,
        "head_dim_qk": variant.head_dim,
        "head_dim_vo": variant.head_dim,
        "pos_encoding_mode": 0,
        "use_sliding_window": variant.window,
        "use_logits_soft_cap": variant.soft_cap,
    }
    if variant.kind == "plain":
        return jit.gen_batch_decode_module(**arguments)
    whole = jit.gen_batch_prefill_module(variant.kind, **arguments, use_fp16_qk_reduction=False)
    if whole.is_aot:
        return whole

    # The whole module has eight kernels: paged and ragged, for four masks. One is ever called,
    # and the lazy binding of symbols lets the other seven stay uncompiled.
    def is_called(source: Path) -> bool:
        kernel, _, mask = source.stem.partition("_kernel_mask_")
        return not mask or ("paged" in kernel and int(mask) == mask_mode(variant))

    return replace(
        whole,
        name=f"{whole.name}_paged_mask_{mask_mode(variant)}",
        sources=list(filter(is_called, whole.sources)),
        extra_cuda_cflags=[*whole.extra_cuda_cflags, *_curand_flags()],
        extra_ldflags=[*(whole.extra_ldflags or ()), "-Wl,-z,lazy"],
    )


def mask_mode(variant: Variant) -> int:
    """FlashInfer's `MaskMode`: 0 is none and 1 is causal."""
    return int(variant.causal)


def _curand_flags() -> list[str]:
    """fa3 includes curand's headers. Small toolkits lack them, but torch's CUDA wheels bring them."""
    headers = Path(torch.__file__).parents[1].glob("nvidia/*/include/curand_kernel.h")
    return [f"-Xcompiler=-idirafter,{header.parent}" for header in sorted(headers)]


@cache
def takes_fixed_uniform_q_len() -> bool:
    """Whether fa2's planner has this last parameter, as in 0.7.8 and not in 0.6.18."""
    binding: Path = jit.env.FLASHINFER_CSRC_DIR / "batch_prefill_jit_binding.cu"
    return "fixed_uniform_q_len" in binding.read_text()
