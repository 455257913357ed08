"""Models that take images: transformers' processor and vision tower in front of our decoder."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mortice.plugin import ImageEncoder, ModelDescription, ModelFamily, Weights

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class _Architecture:
    text_module: str
    """The language model's attribute in transformers' model."""
    text_prefix: str
    """What the publisher's checkpoints put before the language model's names."""
    head: str
    renames: tuple[tuple[str, str], ...] = ()
    separate_tiles: bool = False
    """A tile's features do not depend on the others."""
    make_processor: Callable[[Any, Any, Any], Any]
    """From the config, the image processor and the tokenizer."""

    def describe(self, config: Any) -> ModelDescription:
        import torch

        from mortice.models.families import describe_text
        from mortice.models.modules import count_parameters

        text = describe_text(config.text_config)
        own = text.names
        moved: dict[str, Any] = {
            part: self.text_prefix + name.removeprefix(own.optional_prefix)
            for part in ("embedding", "position_embedding", "embedding_norm", "final_norm", "layer")
            if (name := getattr(own, part))
        }
        unused = (*own.unused, "*embeddings.position_ids")
        written = config.to_json_string(use_diff=False)
        with torch.device("meta"):
            image_parameters = count_parameters(self._without_text(written, torch.float32))
        return replace(
            text,
            names=replace(own, **moved, head=self.head, unused=unused, renames=self.renames),
            tied_head=text.tied_head or config.tie_word_embeddings,
            image_parameters=image_parameters,
            config=written,
        )

    def _without_text(self, written: str, dtype: torch.dtype) -> Any:
        from transformers import AutoConfig, AutoModel

        model = AutoModel.from_config(AutoConfig.for_model(**json.loads(written)), dtype=dtype)
        delattr(model, self.text_module)
        return model

    def build_image_encoder(
        self, description: ModelDescription, weights: Weights, dtype: torch.dtype, device: str
    ) -> ImageEncoder:
        import torch

        from mortice.models.modules import fill, without_weights

        with without_weights():
            model = self._without_text(description.config, dtype)
        fill(model, weights, device, lambda name: description.names.renamed(f"model.{name}"))

        @torch.inference_mode()
        def encode(inputs: Mapping[str, Tensor]) -> Tensor:
            rest = dict(inputs)
            pixels, levels = rest.pop("pixel_values").to(device), rest.pop("levels").to(device, dtype)
            channels = [levels[c][plane.int()] for c, plane in enumerate(pixels.unbind(-3))]
            tiles = torch.stack(channels, -3)
            # On a CPU, a whole picture's activations would be mapped and faulted in anew in every layer.
            parts = tiles.split(1, dim=1) if self.separate_tiles and device == "cpu" else [tiles]
            found = (model.get_image_features(part, **rest, return_dict=True) for part in parts)
            return torch.cat([features for one in found for features in one.pooler_output])

        return encode

    def build_image_processor(self, folder: Path, config: Any, tokenizer: Any) -> _Processor:
        from transformers import ProcessorMixin
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        images = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
        processor = self.make_processor(config, images, tokenizer)
        if tokenizer.convert_tokens_to_ids(processor.image_token) != config.image_token_id:
            raise ValueError(
                f"{processor.image_token} is not token {config.image_token_id}, as the config says"
            )
        return _Processor(processor, config.image_token_id, ProcessorMixin.get_processor_dict(folder)[0])


class _Processor:
    """Pixels go to the engine as bytes, with a table of what each level becomes: a quarter of the size."""

    def __init__(self, processor: Any, placeholder: int, settings: Mapping[str, Any]) -> None:
        import numpy as np
        import torch

        self.placeholder, self._processor = placeholder, processor
        template = settings.get("chat_template")
        self.chat_template: str | None = template.get("default") if isinstance(template, dict) else template
        images, levels = processor.image_processor, np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
        if images.do_rescale:
            levels = images.rescale(levels, images.rescale_factor)
        if images.do_normalize:
            levels = images.normalize(levels, images.image_mean, images.image_std)
        self._levels = torch.tensor(levels[:, 0], dtype=torch.float32).contiguous()

    def __call__(self, image: Image) -> tuple[list[int], dict[str, Tensor]]:
        processor = self._processor
        raw = {"do_convert_rgb": True, "do_rescale": False, "do_normalize": False, "do_pad": False}
        made = processor.image_processor([image], **raw, return_tensors="pt")
        text = processor.replace_image_token(made, image_idx=0)
        tokens = processor.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids
        inputs = {name: made[name].contiguous() for name in ("pixel_values", "image_sizes") if name in made}
        return tokens, inputs | {"levels": self._levels}


# The processors are told their sizes from the model's config. Older checkpoints leave them out, and a
# count of placeholders that the encoder does not match would be found only inside a step.


def _llava_next_processor(config: Any, images: Any, tokenizer: Any) -> Any:
    from transformers import LlavaNextProcessor

    tower = config.vision_config
    if images.crop_size["height"] != tower.image_size:
        raise ValueError(f"it cuts tiles of {images.crop_size['height']} pixels, not {tower.image_size}")
    images.image_grid_pinpoints = config.image_grid_pinpoints
    return LlavaNextProcessor(
        images,
        tokenizer,
        patch_size=tower.patch_size,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        num_additional_image_tokens=int(tower.model_type == "clip_vision_model"),  # its class token
    )


def _idefics3_processor(config: Any, images: Any, tokenizer: Any) -> Any:
    """SmolVLM's own processor writes the same tokens, but needs the libraries for video."""
    from transformers import Idefics3Processor

    images.return_row_col_info = True
    side = images.max_image_size["longest_edge"] // config.vision_config.patch_size // config.scale_factor
    return Idefics3Processor(images, tokenizer, image_seq_len=side**2)


_LLAVA_NEXT = _Architecture(
    text_module="language_model",
    text_prefix="language_model.model.",
    head="language_model.lm_head",
    renames=(
        (r"^model\.language_model\.", "language_model.model."),
        (r"^lm_head\.", "language_model.lm_head."),
        (r"^model\.", ""),
        (r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model."),
    ),
    make_processor=_llava_next_processor,
)
_IDEFICS3 = _Architecture(
    text_module="text_model",
    text_prefix="model.text_model.",
    head="lm_head",
    separate_tiles=True,
    make_processor=_idefics3_processor,
)

FAMILIES = [
    ModelFamily(
        name=name,
        describe=architecture.describe,
        build_image_encoder=architecture.build_image_encoder,
        build_image_processor=architecture.build_image_processor,
    )
    for name, architecture in {"llava_next": _LLAVA_NEXT, "idefics3": _IDEFICS3, "smolvlm": _IDEFICS3}.items()
]
