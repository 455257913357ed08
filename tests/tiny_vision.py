"""Tiny random checkpoints that take images, and what transformers computes from them."""

import base64
import copy
import io
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers.processors import TemplateProcessing

import tiny
from mortice.planning.facts import ModelFacts
from mortice.registry import Registry
from mortice.server.checkpoint import Checkpoint
from mortice.server.images import split_content
from mortice.settings import Settings

FAMILIES = ("llava_next", "idefics3", "smolvlm")
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'image' %}<image>{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 4}
_GRIDS = [[16, 32], [32, 16], [32, 32], [48, 16], [16, 48]]


def _llava_next(tokenizer):
    # As in Llama's, BOS comes from the tokenizer and not from the template.
    tokenizer.add_special_tokens({"bos_token": "<s>", "additional_special_tokens": ["<image>"]})
    opening = TemplateProcessing("<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)])
    tokenizer.backend_tokenizer.post_processor = opening
    images = transformers.LlavaNextImageProcessorPil(
        size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16}, image_grid_pinpoints=_GRIDS
    )
    processor = transformers.LlavaNextProcessor(
        images, tokenizer, 4, "default", TEMPLATE, num_additional_image_tokens=1
    )
    return processor, {
        "vision_config": {"model_type": "clip_vision_model", **_TOWER},
        "image_grid_pinpoints": _GRIDS,
        "image_token_index": processor.image_token_id,
    }


def _idefics3(tokenizer, kind):
    tokenizer.add_special_tokens({"additional_special_tokens": ["<global-img>", "<row_1_col_1>"]})
    images = kind(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE)
    return processor, {
        "vision_config": dict(_TOWER),
        "scale_factor": 2,
        "image_token_id": processor.image_token_id,
    }


def make(folder, family="idefics3", **saving):
    """Save a checkpoint, and give transformers' model and processor. An image is 10 to 90 tokens."""
    tokenizer = copy.deepcopy(tiny.tokenizer())
    if family == "llava_next":
        processor, settings = _llava_next(tokenizer)
    else:
        kind = "SmolVLMImageProcessorPil" if family == "smolvlm" else "Idefics3ImageProcessorPil"
        processor, settings = _idefics3(tokenizer, getattr(transformers, kind))
    text = {"model_type": "llama", "vocab_size": len(tokenizer), "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        family, text_config=text | tiny.CONFIGS["llama"][1], **settings
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    tiny.randomise(model)
    model.save_pretrained(folder, **saving)
    processor.save_pretrained(folder)
    # As the publishers have it: the template is in a file that only the processor reads.
    (Path(folder) / "chat_template.jinja").unlink()
    (Path(folder) / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return model, processor


def picture(width=40, height=30, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    """Of an image, or of a file's bytes."""
    return (
        "data:image/png;base64,"
        + base64.b64encode(image if type(image) is bytes else file_of(image)).decode()
    )


def chat(*content):
    """One user message in OpenAI's form, from texts and images."""
    parts = [
        {"type": "text", "text": one}
        if isinstance(one, str)
        else {"type": "image_url", "image_url": {"url": data_url(one)}}
        for one in content
    ]
    return [{"role": "user", "content": parts}]


def inputs(processor, *content):
    """What transformers makes of the same message."""
    parts = [
        {"type": "text", "text": c} if isinstance(c, str) else {"type": "image", "image": c} for c in content
    ]
    messages = [{"role": "user", "content": parts}]
    return processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


@torch.inference_mode()
def logprobs_after(model, made, output=()):
    """[tokens, vocabulary]: what follows each token of `inputs(...)`, and then of the output."""
    ids = torch.tensor([[*made["input_ids"][0].tolist(), *output]])
    pictures = {name: made[name] for name in ("pixel_values", "image_sizes") if name in made}
    return model(ids, **pictures).logits[0].float().log_softmax(-1)


def front(folder, **settings):
    """What the front process makes of a checkpoint, with no engine."""
    checkpoint, registry = Checkpoint(Settings(model=str(folder), **settings)), Registry()
    config, tokenizer = checkpoint.config(), checkpoint.tokenizer()
    facts = ModelFacts.read(config, registry)
    family = registry.families[facts.family]
    images = checkpoint.images(family, config, tokenizer)

    def expand(content, context=4096):
        parts, sources = split_content(content)
        messages = [{"role": "user", "content": parts}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        return images.expand(ids, sources, context)

    return SimpleNamespace(
        checkpoint=checkpoint,
        description=facts.description,
        family=family,
        expand=expand,
        take=lambda url: expand([{"type": "image_url", "image_url": {"url": url}}])[1][0],
    )
