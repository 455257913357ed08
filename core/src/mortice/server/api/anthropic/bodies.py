"""Anthropic's request bodies, and their translation into OpenAI's messages."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveInt

from mortice.errors import RequestError
from mortice.server.api.bodies import Body, Items, TextOr
from mortice.server.api.failures import Json
from mortice.server.chat import MAX_TOOLS, ChatOptions, Tool
from mortice.server.tokenizer import Messages

BY_TYPE = Field(discriminator="type")


class ContentBlock(Body):
    IGNORED = ("cache_control", "citations", "signature", "caller", "parsed_output")


class TextBlock(ContentBlock):
    type: Literal["text"]
    text: str

    def part(self) -> Json:
        return {"type": "text", "text": self.text}


class Base64Source(Body):
    type: Literal["base64"]
    media_type: Literal["image/jpeg", "image/png", "image/gif", "image/webp"]
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlSource(Body):
    type: Literal["url"]
    url: str


class ImageBlock(ContentBlock):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, BY_TYPE]

    def part(self) -> Json:
        return {"type": "image_url", "image_url": {"url": self.source.url}}


class ThinkingBlock(ContentBlock):
    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(ContentBlock):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(ContentBlock):
    type: Literal["tool_result"]
    tool_use_id: str
    content: TextOr[Annotated[TextBlock | ImageBlock, BY_TYPE]] = ""
    is_error: bool = False

    def message(self) -> Json:
        # Chat templates have no field for it.
        error = [{"type": "text", "text": "Error:"}] * self.is_error
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": error + _parts(self.content)}


AnyBlock = TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock


def _parts(content: str | list[Any]) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [block.part() for block in content if isinstance(block, TextBlock | ImageBlock)]


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: TextOr[Annotated[AnyBlock, BY_TYPE]]

    def messages(self) -> list[Json]:
        blocks = [] if isinstance(self.content, str) else self.content
        results = [block.message() for block in blocks if isinstance(block, ToolResultBlock)]
        thoughts = [block.thinking for block in blocks if isinstance(block, ThinkingBlock)]
        calls = [
            {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
            for block in blocks
            if isinstance(block, ToolUseBlock)
        ]
        if (results and self.role != "user") or ((thoughts or calls) and self.role != "assistant"):
            raise RequestError(
                "tool_result blocks are the user's, and tool_use and thinking blocks the assistant's."
            )
        own: Json = {"role": self.role, "content": _parts(self.content), "tool_calls": calls}
        own |= {"reasoning_content": "\n".join(thoughts)} if thoughts else {}
        return results if results and not own["content"] else [*results, own]


class CustomTool(Body):
    IGNORED = ("cache_control", "eager_input_streaming")
    NO_EFFECT: ClassVar[Json] = {"defer_loading": False}
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    NO_EFFECT: ClassVar[Json] = {"display": "summarized"}
    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"
    budget_tokens: Annotated[int, Field(gt=0, lt=2**31)] | None = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] = "high"
    format: OutputFormat | None = None


class CountRequest(Body):
    IGNORED = ("metadata", "cache_control", "service_tier", "inference_geo", "speed")

    model: str | None = None
    messages: Annotated[Items[Turn], Field(min_length=1)]
    system: TextOr[TextBlock] = ""
    tools: Items[CustomTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking = Field(default_factory=Thinking)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    chat_template_kwargs: dict[str, Any] = Field(default={})

    def plain_messages(self) -> Messages:
        messages: list[Json] = [{"role": "system", "content": _parts(self.system)}] if self.system else []
        for message in (message for turn in self.messages for message in turn.messages()):
            # Anthropic joins turns of one role, and many templates insist that roles alternate.
            if messages and messages[-1]["role"] == message["role"] != "tool":
                messages[-1]["content"] += message["content"]
                messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
                messages[-1] = message | messages[-1]
            else:
                messages.append(message)
        return messages

    def options(self) -> ChatOptions:
        choice, effort = self.tool_choice, self.output_config.effort
        if choice.name and choice.type != "tool":
            raise RequestError("tool_choice takes a name only with the type tool.", "tool_choice")
        if self.thinking.budget_tokens and self.thinking.type == "adaptive":
            raise RequestError("thinking takes budget_tokens only with the type enabled.", "thinking")
        return ChatOptions(
            tools=[Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools],
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            named_tool=choice.name if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            thinking={"enabled": True, "disabled": False}.get(self.thinking.type),
            thinking_budget=self.thinking.budget_tokens if self.thinking.type == "enabled" else None,
            effort=None if effort == "high" else effort,  # Anthropic's default, which asks for nothing
            continue_final_message=self.messages[-1].role == "assistant",
            variables=self.chat_template_kwargs,
        )


class MessagesRequest(CountRequest):
    max_tokens: PositiveInt
    stream: bool = False
    stop_sequences: Items[str] = Field(default=[])
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    cache_salt: str = ""
