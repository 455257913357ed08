"""What the front and the engine say to each other: length-prefixed MessagePack on a socket pair.

Start-up runs `Hello`, `Start`, `Proved`, `Load`, `Ready`, with `Stage` before each risky part.
Other ranks than 0 send `Proved` once they are loaded, and then only last words.
Then each side sends at most one message a step: `Work` and `Results`.
"""

import struct
from typing import Literal

import msgspec
from msgspec import Struct

from mortice.planning.plan import Plan
from mortice.plugin import Device
from mortice.request import FinishReason, Logprobs

HEADER = struct.Struct("<I")


class Image(Struct):
    digest: bytes
    """Of its content, for the prefix cache."""
    positions: list[int]
    """Its placeholder tokens in the prompt, in rising order."""
    inputs: bytes
    """The image encoder's tensors, in the safetensors format."""


class Vocabulary(Struct):
    """What grammars are compiled against."""

    tokenizer: str
    """As in `tokenizer.json`."""
    size: int
    """The model's, which may exceed the tokenizer's."""
    eos_ids: list[int]
    """What a finished grammar allows."""


class Request(Struct, kw_only=True):
    """A request with every default filled in and every value checked."""

    id: int
    prompt: list[int]
    max_tokens: int
    output: list[int] = []
    """What an earlier engine produced."""
    scored: int = 0
    """Prompt log-probabilities that an earlier engine delivered."""
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    seed: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    stop_token_ids: frozenset[int] = frozenset()
    priority: int = 0
    grammar: str | None = None
    """In llguidance's form. `stop_token_ids` must then hold the vocabulary's `eos_ids`."""
    cache_salt: bytes = b""
    """Requests share cached pages only if this is equal."""
    images: list[Image] = []


class Progress(Struct, array_like=True, gc=False):
    """What one step gave one request."""

    id: int
    token: int | None = None
    finish: Literal[FinishReason, "not finite", "grammar failed"] | None = None
    first: bool = False
    """This engine's first token for the request."""
    cached_tokens: int = 0
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None
    error: str | None = None
    """Why the grammar failed."""


class Start(Struct, tag=True):
    plan: Plan
    allowed_plugins: tuple[str, ...] | None
    plugin_options: dict[str, dict[str, str]]
    scheduler: str
    prefix_cache: bool
    stream_interval: float | None = None
    """Seconds."""
    speculation: bool = False


class Load(Struct, tag=True):
    files: list[str] | None
    """`None` asks for random weights."""


class Work(Struct, tag=True):
    add: list[Request] = []
    abort: list[int] = []
    vocabulary: Vocabulary | None = None
    """Sent to each engine once, with its first request that has a grammar."""
    flush_cache: bool = False
    """Forget every cached prefix."""


class Hello(Struct, tag=True):
    device: Device


class Stage(Struct, tag=True):
    doing: str
    suspects: list[str] = []
    """The parts to do without if this stage fails."""
    may_work: float = 0.0
    """Seconds for which being busy is no sign of a hang."""


class Proved(Struct, tag=True):
    pass


class Ready(Struct, tag=True):
    max_model_len: int
    cache_tokens: int


class Results(Struct, tag=True):
    progress: list[Progress]
    preemptions: int
    """Since this engine started."""
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    """The share of pages that live requests hold. A message is sent whenever the engine falls idle."""


class Failed(Struct, tag=True):
    """The engine's last words."""

    reason: str
    final: bool
    """Another plugin would not help."""
    traceback: str = ""


ToEngine = Start | Load | Work
ToFront = Hello | Stage | Proved | Ready | Results | Failed


def frame(message: ToEngine | ToFront) -> bytes:
    body = msgspec.msgpack.encode(message)
    return HEADER.pack(len(body)) + body
