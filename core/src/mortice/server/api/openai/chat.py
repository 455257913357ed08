"""`/v1/chat/completions`."""

from typing import Annotated, Any, ClassVar, Literal

from fastapi import Response
from pydantic import Field, NonNegativeInt

from mortice.errors import RequestError
from mortice.request import MAX_LOGPROBS, Completion, Logprobs
from mortice.server.api.bodies import Body, Items, TextOr
from mortice.server.api.call import Call
from mortice.server.api.failures import Json
from mortice.server.api.openai.generation import UNHEEDED, Generation, Schema, answer
from mortice.server.api.routing import Dialect
from mortice.server.chat import MAX_TOOLS, Block, ChatOptions, Reply, Tool
from mortice.server.frontend import Choice
from mortice.server.tokenizer import Messages, Tokenizer

dialect = Dialect()
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolMode = Literal["none", "auto", "required"]


class TextPart(Body):
    IGNORED = ("cache_control", "prompt_cache_breakpoint")
    type: Literal["text"]
    text: str


class ImageUrl(Body):
    NO_EFFECT: ClassVar[Json] = {"detail": "auto"}
    url: str


class ImagePart(Body):
    IGNORED = TextPart.IGNORED
    type: Literal["image_url"]
    image_url: ImageUrl


class FunctionCall(Body):
    IGNORED = ("parsed_arguments", "description")
    name: str
    arguments: str | Schema = ""


class ToolCall(Body):
    IGNORED = ("index",)
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    NO_EFFECT: ClassVar[Json] = {"annotations": []}
    IGNORED = ("parsed",)

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: TextOr[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None
    name: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    def plain(self) -> Json:
        """A template reads the reasoning under either name, whichever the client uses."""
        thought = self.reasoning_content or self.reasoning
        names = dict.fromkeys(("reasoning_content", "reasoning"), thought) if thought else {}
        return self.model_dump(exclude_none=True) | names


class Function(Body):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class FunctionTool(Body):
    type: Literal["function"]
    function: Function


def reasoning_options(effort: Effort | None) -> dict[str, Any]:
    """`medium` is OpenAI's default, and so asks for nothing."""
    return {"thinking": False} if effort == "none" else {} if effort == "medium" else {"effort": effort}


class Conversation(Body):
    messages: Items[Message]
    tools: Items[FunctionTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: ToolMode | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Schema = Field(default={})

    def plain_messages(self) -> Messages:
        return [message.plain() for message in self.messages]

    def options(self) -> ChatOptions:
        choice = self.tool_choice
        return ChatOptions(
            tools=[tool.function.tool() for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else "required",
            named_tool=None if isinstance(choice, str) else choice.function.name,
            parallel_calls=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            variables=self.chat_template_kwargs,
            **reasoning_options(self.reasoning_effort),
        )


class ChatRequest(Generation, Conversation):
    IGNORED = (*UNHEEDED, "prediction")
    NO_EFFECT: ClassVar[Json] = Generation.NO_EFFECT | {
        "modalities": ["text"],
        "verbosity": "medium",
        "echo": False,
        "add_special_tokens": False,
        "separate_reasoning": True,
        "stream_reasoning": True,
    }

    max_completion_tokens: NonNegativeInt | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0


@dialect.route("POST", "/v1/chat/completions")
async def chat(call: Call, body: ChatRequest) -> Response:
    call.check_model(body.model)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    params = body.sampling(max_tokens=limit, logprobs=body.top_logprobs if body.logprobs else None)
    choices = await call.chat_choices(body.plain_messages, params, body.options(), body.n)
    writers = [ChatChoice(call.frontend.tokenizer, index, choice) for index, choice in enumerate(choices)]
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return await answer(call, body, choices, writers, "chatcmpl", kind)


class ChatChoice:
    def __init__(self, tokenizer: Tokenizer, index: int, choice: Choice) -> None:
        self._tokenizer, self._index, self._scored = tokenizer, index, choice.params.logprobs is not None
        self._reply = Reply(choice.syntax, choice.request.prompt)
        self._role = {"role": "assistant"}

    @property
    def reasoning_tokens(self) -> int:
        return self._reply.reasoning_tokens

    def add(self, part: Completion) -> Json:
        texts = {"text": "", "reasoning": ""}
        calls: dict[int, Json] = {}
        for block, text, opens in self._reply.add(part):
            if block.kind != "call":
                texts[block.kind] += text
                continue
            entry = _call(block, "") if opens else {"function": {"arguments": ""}}
            calls.setdefault(block.number, {"index": block.number} | entry)["function"]["arguments"] += text
        delta, self._role = self._role | _message(texts["reasoning"], texts["text"], [*calls.values()]), {}
        return self._choice("delta", delta, part)

    def whole(self, parts: list[Completion]) -> Json:
        reply = self._reply
        for part in parts:
            reply.add(part)
        calls = [_call(block, block.text) for block in reply.blocks if block.kind == "call"]
        message = self._role | _message(reply.text("reasoning"), reply.text("text"), calls)
        return self._choice("message", message, reply.completion)

    def _choice(self, key: str, message: Json, done: Completion) -> Json:
        return {
            "index": self._index,
            key: message,
            "logprobs": {"content": [*map(self._entry, done.logprobs)]} if self._scored else None,
            "finish_reason": self._reply.finish_reason,
        }

    def _entry(self, entry: Logprobs) -> Json:
        def token(id: int, logprob: float) -> Json:
            return {
                "token": self._tokenizer.label(id),
                "logprob": logprob,
                "bytes": list(self._tokenizer.bytes_of(id)),
            }

        return token(entry.token_id, entry.logprob) | {"top_logprobs": [token(*other) for other in entry.top]}


def _call(block: Block, arguments: str) -> Json:
    return {"id": block.call_id, "type": "function", "function": {"name": block.name, "arguments": arguments}}


def _message(reasoning: str, text: str, calls: list[Json]) -> Json:
    message: Json = {"content": text or None, "tool_calls": calls} if calls else {"content": text}
    # The first is SGLang's and DeepSeek's name, and the second vLLM's.
    return message | {"reasoning_content": reasoning, "reasoning": reasoning} if reasoning else message
