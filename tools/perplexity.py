"""Perplexity of a model with each of Mortice's on-load quantisations, scored as `llama-perplexity` scores.

Usage: python tools/perplexity.py MODEL TEXT_FILE CHUNKS
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mortice.models.rounding import quantize
from mortice.planning.quantization import ON_LOAD

CONTEXT = 512
"""Tokens in a chunk, of which the second half is scored."""


@torch.no_grad()
def main(name: str, text: str, count: int) -> None:
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    chunks = tokens[: count * CONTEXT].view(count, CONTEXT)
    for method in (None, *ON_LOAD):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for key, layer in model.base_model.named_modules():
            if method and isinstance(layer, torch.nn.Linear):
                whole, form = (slice(0, layer.out_features), slice(0, layer.in_features)), ON_LOAD[method]
                layer.weight.data = quantize(
                    key, layer.weight.data, whole, form.code_bits, form.group
                ).dense()
        losses = []
        for chunk in chunks:
            logits = model(chunk[None], logits_to_keep=CONTEXT // 2).logits[0, :-1]
            losses.append(torch.nn.functional.cross_entropy(logits, chunk[CONTEXT // 2 + 1 :]))
        print(f"{method or 'as stored'}: {torch.stack(losses).mean().exp():.4f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).read_text(encoding="utf-8"), int(sys.argv[3]))
