"""What completions and chat completions share: most of the body, and the reply around its choices."""

import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Protocol

from fastapi import Response
from pydantic import Field, StrictInt

from mortice.errors import RequestError
from mortice.request import Completion, SamplingParams
from mortice.server.api.bodies import Body, Count, Items, TextOr
from mortice.server.api.call import Call
from mortice.server.api.failures import Json
from mortice.server.api.replies import DONE
from mortice.server.chat import PLAIN
from mortice.server.frontend import Choice, Parts

ANY_OBJECT = {"type": "object"}
UNHEEDED = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
)
Schema = dict[str, Any]


class StreamOptions(Body):
    IGNORED = ("include_obfuscation", "continuous_usage_stats")
    include_usage: bool = False


class NamedSchema(Body):
    """A schema is enforced whether or not it is called strict."""

    IGNORED = ("name", "description", "strict")
    schema_: Schema = Field(default=ANY_OBJECT, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: NamedSchema | None = None
    value: Schema | str | None = None
    """TGI's form, which has the last two types."""

    def constraints(self) -> list[tuple[str, Any]]:
        given = self.json_schema.schema_ if self.json_schema else self.value
        has_both = self.json_schema is not None and self.value is not None
        if has_both or ((given is None) != (self.type == "text") and self.type != "json_object"):
            raise RequestError(
                f"response_format's fields do not suit its type, {self.type}.", "response_format"
            )
        if self.type == "regex":
            return [("regex", given)]
        return [] if self.type == "text" else [("json_schema", ANY_OBJECT if given is None else given)]


class StructuredOutputs(Body):
    json_: Schema | str | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: Items[str] | None = None
    json_object: bool = False

    def constraints(self) -> list[tuple[str, Any]]:
        any_object = ANY_OBJECT if self.json_object else None
        return [
            ("json_schema", self.json_),
            ("json_schema", any_object),
            ("regex", self.regex),
            ("choice", self.choice),
        ]


class Sampling(Body):
    """OpenAI's two, and others under the names that other servers use."""

    model: str | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: TextOr[str] = Field(default=[])
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool = False
    priority: int = 0
    cache_salt: str = ""


class Generation(Sampling):
    IGNORED: ClassVar[tuple[str, ...]] = UNHEEDED
    NO_EFFECT: ClassVar[Json] = {"best_of": 1, "min_tokens": 0, "use_beam_search": False}

    n: Count = 1
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    max_tokens: int | None = None
    logit_bias: Annotated[dict[str, float], Field(fail_fast=True)] = Field(default={})
    stop_token_ids: Items[StrictInt] = Field(default=[])
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    json_schema: Schema | str | None = None
    regex: str | None = None

    def sampling(self, **others: Any) -> SamplingParams:
        constraints = [
            *[("json_schema", self.json_schema), ("regex", self.regex)],
            *[
                ("json_schema", self.guided_json),
                ("regex", self.guided_regex),
                ("choice", self.guided_choice),
            ],
            *(self.response_format.constraints() if self.response_format else ()),
            *(self.structured_outputs.constraints() if self.structured_outputs else ()),
        ]
        if len(given := [pair for pair in constraints if pair[1] is not None]) > 1:
            raise RequestError("The request constrains its output in more than one way.", "response_format")
        try:
            bias = {int(token): value for token, value in self.logit_bias.items()}
        except ValueError:
            raise RequestError("logit_bias takes token ids, which are integers.", "logit_bias") from None
        return super().sampling(logit_bias=bias, **dict(given), **others)


class Writer(Protocol):
    """Writes one choice."""

    @property
    def reasoning_tokens(self) -> int: ...

    def add(self, part: Completion) -> Json | None:
        """The choice of a chunk, if there is anything to send."""

    def whole(self, parts: list[Completion]) -> Json: ...


async def answer(
    call: Call, body: Generation, choices: list[Choice], writers: Sequence[Writer], prefix: str, kind: str
) -> Response:
    head = {
        "id": f"{prefix}-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": call.service.model_name,
    }
    cached = [0] * len(choices)

    def usage() -> Json:
        return {
            "prompt_tokens": call.prompt_tokens,
            "completion_tokens": call.output_tokens,
            "total_tokens": call.prompt_tokens + call.output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(cached[:: body.n])},
            "completion_tokens_details": {
                "reasoning_tokens": sum(writer.reasoning_tokens for writer in writers)
            },
        }

    async def whole() -> Json:
        gathered = await call.gather(choices, each_token=choices[0].syntax != PLAIN)
        cached[:] = [parts[-1].cached_tokens for parts in gathered]

        def write() -> list[Json]:
            return [writer.whole(parts) for writer, parts in zip(writers, gathered, strict=True)]

        return head | {"choices": await call.render(write, gathered), "usage": usage()}

    async def events() -> AsyncGenerator[list[Json]]:
        with_usage = body.stream_options.include_usage
        chunk = head | {"usage": None} if with_usage else head
        # With logprobs, a choice's first chunk may go through its whole prompt.
        unopened = set(range(len(choices)) if choices[0].params.logprobs is not None else ())

        def write(parts: Parts) -> list[Json]:
            written = []
            for index, part in parts:
                cached[index] = part.cached_tokens
                if choice := writers[index].add(part):
                    written.append(chunk | {"choices": [choice]})
                    unopened.discard(index)
            return written

        async with aclosing(call.stream(choices)) as stream:
            async for parts in stream:
                opens = any(index in unopened for index, _ in parts)
                yield await call.work(partial(write, parts)) if opens else write(parts)
        if with_usage:
            yield [head | {"choices": [], "usage": usage()}]

    return call.event_stream(events(), last=DONE) if body.stream else await call.json_when_done(whole())
