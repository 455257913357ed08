"""Tiny quantised checkpoints: those that the formats' tools wrote, and writers of the same bytes."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

CHECKPOINTS = Path(__file__).parent / "quantized_checkpoints"
NAMES = sorted(folder.name for folder in CHECKPOINTS.iterdir() if folder.is_dir())
TOKENS = [10, 3, 30, 24, 16, 7, 5, 25, 10, 8, 8, 13]
TOLERANCES = dict.fromkeys(NAMES, 1e-4) | {"autoawq": 1e-2, "bitsandbytes-int8": 0.1}
"""Those two tools round the activations."""
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def _pack(fields, bits, order=slice(None)):
    """Along the last axis, into int32 words."""
    padded = torch.nn.functional.pad(fields.long(), (0, -fields.shape[-1] % (32 // bits)))
    return (padded.unflatten(-1, (-1, 32 // bits))[..., order] << torch.arange(0, 32, bits)).sum(-1).int()


def gptq_tensors(codes, scales, zeros, groups, bits, layout="gptq"):
    """As GPTQModel stores them. Each argument has a row for each output."""
    ones = _pack(torch.ones(32 // bits), bits) if layout == "gptq" else 0
    return {
        "qweight": _pack(codes, bits).T.contiguous(),
        "qzeros": _pack(zeros.T, bits).contiguous() - ones,
        "scales": scales.T.half().contiguous(),
        "g_idx": groups.int(),
    }


def awq_tensors(codes, scales, zeros):
    return {
        "qweight": _pack(codes.T, 4, _AWQ_ORDER).contiguous(),
        "qzeros": _pack(zeros.T, 4, _AWQ_ORDER).contiguous(),
        "scales": scales.T.half().contiguous(),
    }


def round_to_nearest(weight, bits, groups):
    """Codes, scales that float16 holds, and zero points."""
    members, top = [weight[:, groups == group] for group in range(groups.max() + 1)], 2**bits - 1
    low = torch.stack([one.amin(1) for one in members], 1).clamp(max=0)
    high = torch.stack([one.amax(1) for one in members], 1).clamp(min=0)
    scales = ((high - low) / top).clamp(min=1e-4).half().float()
    zeros = (-low / scales).round().clamp(max=top)
    return ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top), scales, zeros


def quantize(folder, model, method="gptq", bits=4, group=32, act_order=False, **config):
    """Rewrite what `tiny.make` saved in `folder`, and give `model` the weights that the result means.

    `config` is added to the quantisation config. Its `checkpoint_format`, `dynamic` and `lm_head` are obeyed.
    """
    files = sorted(folder.glob("*.safetensors"))
    tensors = {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}
    config = {"quant_method": method, "bits": bits, "group_size": group} | config
    config |= (
        {"version": "gemm", "zero_point": True} if method == "awq" else {"desc_act": act_order, "sym": False}
    )
    config["meta"] = {"quantizer": ["gptqmodel:7.6.0"]}
    for name, layer in model.named_modules():
        rules = [(key, more) for key, more in config.get("dynamic", {}).items() if re.match(key[2:], name)]
        key, changes = rules[0] if rules else ("+:", {})
        wanted = config.get("lm_head") if layer is model.get_output_embeddings() else key.startswith("+:")
        if not wanted or not isinstance(layer, torch.nn.Linear | Conv1D):
            continue
        weight = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
        inputs, width, size = weight.shape[1], changes.get("bits", bits), changes.get("group_size", group)
        groups = torch.arange(inputs) // (size if size > 0 else inputs)
        if act_order:  # matrices that share an input share its order
            groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
        codes, scales, zeros = round_to_nearest(weight, width, groups)
        weight.copy_((codes - zeros[:, groups]) * scales[:, groups])
        if method == "awq":
            assert inputs % max(size, 1) == 0, f"AWQ needs groups that divide {name}'s {inputs} inputs"
            stored = awq_tensors(codes, scales, zeros)
        else:
            stored = gptq_tensors(
                codes, scales, zeros, groups, width, config.get("checkpoint_format", "gptq")
            )
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{part}": tensor for part, tensor in stored.items()}

    for file in [*files, *folder.glob("*.safetensors.index.json")]:
        file.unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    saved = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(saved | {"quantization_config": config}))
    return model
