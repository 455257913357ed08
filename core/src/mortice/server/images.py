"""A chat's images: out of its messages, through the model's processor and into its prompt."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from threading import Semaphore
from typing import Any

import PIL.Image

from mortice.engine.messages import Image
from mortice.errors import one_line
from mortice.plugin import ImageProcessor
from mortice.server.image_sources import Fetcher, decode, is_data_url, read_data_url, refusal

MAX_IMAGES = 16
DECODED_AT_ONCE = 2
"""A file of a few kilobytes can take a gigabyte to decode and resize."""
Source = str | PIL.Image.Image
"""A URL, or an image from the Python API."""


def split_content(content: Any) -> tuple[list[dict[str, str]], list[Source]]:
    """A message's content as the parts that these models' templates take, and its images in order."""
    parts: list[dict[str, str]] = []
    sources: list[Source] = []
    for part in content if isinstance(content, list) else [{"type": "text", "text": content}]:
        match part:
            case {"type": "text", "text": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "image_url", "image_url": {"url": str(source)} | str(source)} | {
                "type": "image",
                "image": PIL.Image.Image() as source,
            }:
                parts.append({"type": "image"})
                sources.append(source)
            case _:
                raise refusal("A message's content must be text, or parts of type text and image_url.")
    return parts, sources


class Images:
    def __init__(self, processor: ImageProcessor, tokenizer: Any, hosts: Collection[str]) -> None:
        """`tokenizer` is one of transformers'."""
        self._processor, self._fetcher = processor, Fetcher(hosts)
        self._decoding = Semaphore(DECODED_AT_ONCE)
        # These templates leave BOS to the tokenizer, and transformers' processors add it where it is missing.
        bos, opens_with = tokenizer.bos_token_id, tokenizer.backend_tokenizer.encode("a").ids[0]
        self._opening = [bos] if opens_with == bos else []

    def expand(
        self, ids: Sequence[int], sources: Sequence[Source], context: int
    ) -> tuple[list[int], list[Image]]:
        """Complete the ids that the chat template gave. This blocks while it fetches and resizes."""
        if len(sources) > MAX_IMAGES:
            raise refusal(f"A request may have {MAX_IMAGES} images, not {len(sources)}.")
        placeholder = self._processor.placeholder
        places = [index for index, token in enumerate(ids) if token == placeholder]
        if len(places) != len(sources):
            raise refusal(f"The chat template left {len(places)} places for {len(sources)} images.")
        remote = list(dict.fromkeys(url for url in sources if isinstance(url, str) and not is_data_url(url)))
        fetched = dict(zip(remote, self._fetcher.fetch(remote), strict=True))

        prompt = [] if list(ids[:1]) == self._opening else [*self._opening]
        images, done = [], 0
        for place, source in zip(places, sources, strict=True):
            prompt += ids[done:place]
            tokens, inputs = self._process(source, fetched)
            positions = [index for index, token in enumerate(tokens, len(prompt)) if token == placeholder]
            images.append(Image(hashlib.sha256(inputs).digest(), positions, inputs))
            prompt, done = prompt + tokens, place + 1
            if len(prompt) > context:
                raise refusal(f"With its images, the prompt has more tokens than the context of {context}.")
        return [*prompt, *ids[done:]], images

    def _process(self, source: Source, fetched: Mapping[str, bytes]) -> tuple[list[int], bytes]:
        from safetensors.torch import save

        with self._decoding:
            if isinstance(source, str):
                image = decode(read_data_url(source) if is_data_url(source) else fetched[source])
            else:
                image = decode(source)
            try:
                tokens, inputs = self._processor(image)
            except Exception as error:
                size = f"{image.width}×{image.height}"
                raise refusal(f"The model cannot take an image of {size} ({one_line(error)}).") from error
        return tokens, save(inputs)
