"""`/v1/responses`, with no stored state: each request brings its whole conversation."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Response
from pydantic import BeforeValidator, Field

from mortice.errors import RequestError
from mortice.server.api.bodies import Body, Items, TextOr
from mortice.server.api.call import Call
from mortice.server.api.failures import Json
from mortice.server.api.openai.chat import Effort, Function, ToolMode, reasoning_options
from mortice.server.api.openai.generation import UNHEEDED, NamedSchema, Sampling, Schema
from mortice.server.api.openai.response_events import ResponseEvents
from mortice.server.api.replies import EventStream
from mortice.server.api.routing import Dialect
from mortice.server.chat import MAX_TOOLS, ChatOptions, Reply
from mortice.server.tokenizer import Messages

dialect = Dialect()


class InputText(Body):
    IGNORED = ("annotations", "logprobs", "parsed", "prompt_cache_breakpoint")
    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str

    def part(self) -> Json:
        return {"type": "text", "text": self.text}


class InputImage(Body):
    NO_EFFECT: ClassVar[Json] = {"detail": "auto"}
    type: Literal["input_image"]
    image_url: str

    def part(self) -> Json:
        return {"type": "image_url", "image_url": {"url": self.image_url}}


Content = TextOr[Annotated[InputText | InputImage, Field(discriminator="type")]]


def _plain(content: Content) -> str | list[Json]:
    return content if isinstance(content, str) else [part.part() for part in content]


class Item(Body):
    IGNORED = ("id", "status", "phase", "summary", "encrypted_content", "parsed_arguments")


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: Items[InputText] = Field(default=[])


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class OutputItem(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


def _typed(item: Any) -> Any:
    return {"type": "message"} | item if isinstance(item, dict) else item


AnyItem = Annotated[
    MessageItem | ReasoningItem | CallItem | OutputItem, Field(discriminator="type"), BeforeValidator(_typed)
]


class FlatTool(Function):
    type: Literal["function"]


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"

    def constraint(self) -> Schema | None:
        if self.type != "json_schema" and "schema_" in self.model_fields_set:
            raise RequestError(f"A format of type {self.type} takes no schema.", "text.format")
        return None if self.type == "text" else self.schema_


class TextConfig(Body):
    NO_EFFECT: ClassVar[Json] = {"verbosity": "medium"}
    format: TextFormat = Field(default_factory=TextFormat)


class Reasoning(Body):
    """The reasoning itself is given, so a summary is not."""

    IGNORED = ("summary", "generate_summary")
    effort: Effort | None = None


class ResponsesRequest(Sampling):
    IGNORED = (*UNHEEDED, "stream_options", "max_tool_calls")
    NO_EFFECT: ClassVar[Json] = {"background": False, "truncation": "disabled", "top_logprobs": 0}

    input: TextOr[AnyItem]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Items[FlatTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: ToolMode | FlatTool = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = Field(default_factory=TextConfig)
    reasoning: Reasoning = Field(default_factory=Reasoning)
    include: Items[Literal["reasoning.encrypted_content"]] = Field(default=[])
    previous_response_id: str | None = None
    chat_template_kwargs: Schema = Field(default={})

    def plain_messages(self) -> Messages:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def own_turn() -> Json:
            """A reply's reasoning, text and calls are items of their own, but one message."""
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": []})
            return messages[-1]

        for item in (
            [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        ):
            if isinstance(item, OutputItem):
                messages.append(
                    {"role": "tool", "tool_call_id": item.call_id, "content": _plain(item.output)}
                )
            elif isinstance(item, CallItem):
                function = {"name": item.name, "arguments": item.arguments}
                own_turn().setdefault("tool_calls", []).append({"id": item.call_id, "function": function})
            elif isinstance(item, ReasoningItem):
                own_turn()["reasoning_content"] = "".join(part.text for part in item.content)
            elif item.role == "assistant":
                content = _plain(item.content)
                own_turn()["content"] += (
                    [{"type": "text", "text": content}] if isinstance(content, str) else content
                )
            else:
                messages.append({"role": item.role, "content": _plain(item.content)})
        return messages

    def options(self) -> ChatOptions:
        choice = self.tool_choice
        return ChatOptions(
            tools=[tool.tool() for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else "required",
            named_tool=None if isinstance(choice, str) else choice.name,
            parallel_calls=self.parallel_tool_calls,
            variables=self.chat_template_kwargs,
            **reasoning_options(self.reasoning.effort),
        )

    def echo(self) -> Json:
        """What a response repeats of its request."""
        choice = self.tool_choice
        return self.model_dump(
            include={
                "instructions",
                "max_output_tokens",
                "parallel_tool_calls",
                "temperature",
                "top_p",
                "tools",
            }
        ) | {"tool_choice": choice if isinstance(choice, str) else {"type": "function", "name": choice.name}}


@dialect.route("POST", "/v1/responses")
async def respond(call: Call, body: ResponsesRequest) -> Response:
    call.check_model(body.model)
    if body.previous_response_id is not None:
        raise RequestError(
            "No responses are stored: send the whole conversation as input.", "previous_response_id"
        )
    params = body.sampling(max_tokens=body.max_output_tokens, json_schema=body.text.format.constraint())
    (choice,) = await call.chat_choices(body.plain_messages, params, body.options())
    reply = Reply(choice.syntax, choice.request.prompt)
    writer = ResponseEvents(reply, body.echo() | {"model": call.service.model_name})

    async def events() -> AsyncGenerator[list[Json]]:
        yield writer.begin()
        async with aclosing(call.deltas(choice, reply)) as stream:
            async for deltas in stream:
                yield [event for delta in deltas for event in writer.add(delta)]
        yield writer.end()

    async def whole() -> Json:
        async with aclosing(events()) as stream:
            async for _ in stream:
                pass
        return writer.response()

    if body.stream:
        return EventStream(events(), lambda error: writer.failed(call.fail(error)), named=True)
    return await call.json_when_done(whole())
