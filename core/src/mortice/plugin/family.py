"""Model families. Most only describe their model, and core's one decoder runs the description."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from pathlib import Path

    import torch
    from PIL.Image import Image
    from torch import Tensor

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True, kw_only=True)
class WeightNames:
    """Where a checkpoint keeps each part, less `.weight` or `.bias`. `None` means that there is no such part.

    The defaults are Llama's. Names after `layer` are relative to it.
    """

    embedding: str = "model.embed_tokens"
    position_embedding: str | None = None
    embedding_norm: str | None = None
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layer: str = "model.layers.{}"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    """Three matrices, or one that holds them all."""
    qkv_by_head: bool = True
    """One matrix's rows go head by head: its query, its key, its value. Otherwise all queries come first."""
    query_norm: str | None = None
    key_norm: str | None = None
    attention_out: str = "self_attn.o_proj"
    attention_out_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    gate: str | None = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    """If it is also the gate's name, that matrix has the gate's rows first."""
    down: str = "mlp.down_proj"
    mlp_out_norm: str | None = None
    optional_prefix: str = "model."
    """What checkpoints saved without the output head leave off every name."""
    transposed: bool = False
    """The layers' matrices are stored as [inputs, outputs]."""
    unused: tuple[str, ...] = ("*rotary_emb.inv_freq",)
    """Patterns for whole names of tensors that a checkpoint may hold and the model does not need."""
    renames: tuple[tuple[str, str], ...] = ()
    """Regular expressions and their replacements, which turn other layouts' names into these."""

    def renamed(self, name: str) -> str:
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name


@dataclass(frozen=True)
class Rope:
    """With `n` frequencies, positions turn a head's first `2n` elements, pairing `i` with `i + n`."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0
    long_after: int | None = None
    """A sequence of more tokens than this has `long_frequencies` instead, at all of its positions."""
    long_frequencies: tuple[float, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ModelDescription:
    """All that the planner and the decoder know of a model."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    max_positions: int | None
    """`None` where the architecture sets no bound."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    windows: tuple[int | None, ...]
    """One for each layer."""
    soft_cap: float | None = None
    alibi: bool = False
    sinks: bool = False
    """Only for a family with its own `build`, whose model passes them to the attention."""
    rope: Rope | None = None
    window_rope: Rope | None = None
    """For the layers that have a window, if theirs differs."""

    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-6
    norm_offset: float = 0.0
    """Added to every norm's weight."""
    activation: Activation = "silu"
    biases: tuple[Literal["qkv", "attention_out", "mlp"], ...] = ()
    embedding_scale: float = 1.0
    tied_head: bool = False
    logit_soft_cap: float | None = None
    names: WeightNames = field(default_factory=WeightNames)
    float16_overflows: Literal["no", "sometimes", "yes"] = "no"

    parameters: int | None = None
    """The number of weights in a model that the family builds, if the sizes above do not give it."""
    image_parameters: int = 0
    """The number of weights in the image encoder."""
    config: str = ""
    """Whatever `build` or `build_image_encoder` needs to be told, such as the config as JSON."""

    def __post_init__(self) -> None:
        sizes = "vocab_size", "hidden_size", "mlp_size", "num_heads", "num_kv_heads", "head_dim", "num_layers"
        optional = [("max_positions", self.max_positions), *(("a window", window) for window in self.windows)]
        for name, size in [*((name, getattr(self, name)) for name in sizes), *optional]:
            if size is not None and size < 1:
                raise ValueError(f"{name} is {size}")
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"its {self.num_kv_heads} KV heads do not divide its {self.num_heads} query heads"
            )

    @property
    def num_layers(self) -> int:
        return len(self.windows)


class Weights(Protocol):
    @property
    def folder(self) -> Path | None:
        """The checkpoint, or `None` if the weights are random."""

    def read(self, name: str, *shape: int) -> Tensor:
        """A checkpoint's tensor, which must have this shape, in any dtype and on any device. Copy it."""

    def __contains__(self, name: str) -> bool: ...


class PagedAttention(Protocol):
    def __call__(self, layer: int, qkv: Tensor, sinks: Tensor | None = None) -> Tensor:
        """Apply the description's rotary positions, store the keys and values, and attend.

        qkv is contiguous [tokens, (heads + 2 × KV heads) × head dim], and is overwritten.
        sinks is float32 [heads], given if the description has them.
        The result is [tokens, heads × head dim].
        """


class Model(Protocol):
    def forward(
        self, tokens: Tensor, positions: Tensor, attention: PagedAttention, rows: Tensor | None
    ) -> Tensor:
        """The last hidden states of a step's tokens: of those at `rows`, or of all."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Contiguous float32 [rows, vocabulary]."""


class ImageEncoder(Protocol):
    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """[placeholder tokens, hidden] for one image, from the CPU tensors that its processor made."""


class ImageProcessor(Protocol):
    """The front process's half of a model that takes images. Several threads call it at once."""

    @property
    def placeholder(self) -> int:
        """The token that the chat template writes for an image, and that the encoder's results replace."""

    @property
    def chat_template(self) -> str | None:
        """It takes each message's content as a list of parts. `None` leaves the tokenizer's own."""

    def __call__(self, image: Image) -> tuple[list[int], dict[str, Tensor]]:
        """The tokens that stand in the prompt for an upright image, and the encoder's inputs."""


@dataclass(frozen=True, kw_only=True)
class ModelFamily:
    name: str
    """The `model_type` of the `config.json` that it takes."""
    describe: Callable[[Any], ModelDescription]
    """Reads a transformers config. It raises `ValueError` for a setting that it cannot honour."""
    build: Callable[[ModelDescription, Weights, torch.dtype, str], Model] | None = None
    """Makes the model on the named torch device, for an architecture that the decoder cannot express."""
    build_image_encoder: Callable[[ModelDescription, Weights, torch.dtype, str], ImageEncoder] | None = None
    """For a model that takes images. Its results stand in for the placeholders' embeddings."""
    build_image_processor: Callable[[Path, Any, Any], ImageProcessor] | None = None
    """Goes with the encoder. It is given the checkpoint's folder, and transformers' config and tokenizer."""
