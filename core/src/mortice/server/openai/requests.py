"""OpenAI's request bodies. A parameter that is not listed here is refused, since it may change the output."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeInt,
    StrictInt,
    Tag,
    model_validator,
)

from mortice.errors import RequestError
from mortice.request import MAX_LOGPROBS, SamplingParams

MAX_CHOICES = 1024
MAX_MESSAGES = 8192
FAIL_FAST = Field(fail_fast=True)
"""A long list of wrong items costs one error, not one each."""
TokenIds = Annotated[list[StrictInt], FAIL_FAST]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")
    NO_EFFECT: ClassVar[dict[str, Any]] = {}
    """Unsupported parameters, and the value of each that asks for nothing."""
    IGNORED: ClassVar[tuple[str, ...]] = ()
    """Parameters that do not bear on the output."""

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {
            k: v
            for k, v in body.items()
            if v is not None and v != cls.NO_EFFECT.get(k) and k not in cls.IGNORED
        }


class StreamOptions(_Strict):
    IGNORED = ("include_obfuscation", "continuous_usage_stats")
    include_usage: bool = False


class Generation(_Strict):
    IGNORED = (
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
        "prompt_cache_key",
        "parallel_tool_calls",
    )

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    stop: str | Annotated[list[str], FAIL_FAST] = []
    # Beyond OpenAI's, under the names that other servers use.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    stop_token_ids: TokenIds = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    priority: int = 0

    def _params(self, **own: Any) -> SamplingParams:
        shared = Generation.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
        return SamplingParams(**{name: getattr(self, name) for name in shared} | own)


def _prompt_form(prompt: Any) -> str:
    if not isinstance(prompt, list):
        return "text"
    return (
        "texts"
        if prompt and isinstance(prompt[0], str)
        else "lists"
        if prompt and isinstance(prompt[0], list)
        else "ids"
    )


class CompletionRequest(Generation):
    NO_EFFECT: ClassVar[dict[str, Any]] = {"best_of": 1, "suffix": ""}

    prompt: Annotated[
        Annotated[str, Tag("text")]
        | Annotated[TokenIds, Tag("ids")]
        | Annotated[list[str], FAIL_FAST, Tag("texts")]
        | Annotated[list[TokenIds], FAIL_FAST, Tag("lists")],
        Discriminator(_prompt_form),
    ]
    max_tokens: int | None = 16
    echo: bool = False
    logprobs: StrictInt | None = None

    def prompts(self) -> list[str | list[int]]:
        prompts: Any = [self.prompt] if _prompt_form(self.prompt) in ("text", "ids") else self.prompt
        if len(prompts) * self.n > MAX_CHOICES:
            raise RequestError(f"One request may ask for {MAX_CHOICES} choices in all.", "prompt")
        return list(prompts)

    def params(self) -> SamplingParams:
        return self._params(logprobs=self.logprobs, prompt_logprobs=self.logprobs if self.echo else None)


class Message(_Strict):
    NO_EFFECT: ClassVar[dict[str, Any]] = {"tool_calls": [], "annotations": []}

    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[dict[str, Any]], FAIL_FAST]
    name: str | None = None


class ChatRequest(Generation):
    NO_EFFECT: ClassVar[dict[str, Any]] = {
        "tools": [],
        "response_format": {"type": "text"},
        "modalities": ["text"],
    }

    messages: Annotated[list[Message], Field(fail_fast=True, max_length=MAX_MESSAGES)]
    tool_choice: Literal["none", "auto"] = "none"  # with no tools, neither asks for anything
    max_completion_tokens: NonNegativeInt | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    add_generation_prompt: bool = True

    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return self._params(max_tokens=limit, logprobs=self.top_logprobs if self.logprobs else None)
