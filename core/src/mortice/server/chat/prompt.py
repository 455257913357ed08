"""Messages, in OpenAI's form, into a prompt."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from mortice.engine.messages import Image
from mortice.errors import RequestError
from mortice.server.chat.options import ChatOptions
from mortice.server.chat.syntax import PLAIN, THINKING_MARKERS, Syntax, tool_format
from mortice.server.images import Source, split_content
from mortice.server.jsontext import check_together, read_json
from mortice.server.tokenizer import Messages, Tokenizer

MAX_MESSAGES = 8192
ROLES = ("system", "developer", "user", "assistant", "tool")
TAIL_TOKENS = 12


@dataclass(frozen=True)
class ChatPrompt:
    ids: list[int]
    images: list[Image]
    syntax: Syntax
    is_continued: bool
    """It ends in the middle of a message."""


def chat_prompt(
    tokenizer: Tokenizer,
    messages: Messages,
    options: ChatOptions | None,
    limit: int,
    constrained: bool = False,
) -> ChatPrompt:
    """With no `options`, the reply is not divided into reasoning, answer and calls."""
    if not (isinstance(messages, Sequence) and 0 < len(messages) <= MAX_MESSAGES):
        raise RequestError(
            f"messages must be a list of at most {MAX_MESSAGES}, and must not be empty.", "messages"
        )
    given = options or ChatOptions()
    tools = [tool.for_template() for tool in given.offered] or None
    template = tokenizer.template(tools)
    sources: list[Source] = []
    plain = [_plain_message(message, sources if tokenizer.images else None) for message in messages]
    _read_arguments(plain)
    ids = tokenizer.encode_chat(
        plain,
        limit,
        _variables(given, template),
        tools=tools,
        add_generation_prompt=given.add_generation_prompt and not given.continue_final_message,
        continue_final_message=given.continue_final_message,
    )
    syntax = PLAIN if options is None else _syntax(tokenizer, template, ids, options, constrained)
    ids, images = tokenizer.images.expand(ids, sources, limit) if tokenizer.images else (ids, [])
    return ChatPrompt(ids, images, syntax, given.continue_final_message)


def _variables(options: ChatOptions, template: str) -> dict[str, Any]:
    variables: dict[str, Any] = {} if options.thinking is None else {"enable_thinking": options.thinking}
    has_levels = "reasoning_effort" in template
    if options.effort and not has_levels:
        raise RequestError(
            "This model's chat template has no levels of reasoning effort.", "reasoning_effort"
        )
    if has_levels and (effort := "none" if options.thinking is False else options.effort):
        variables["reasoning_effort"] = effort
    return variables | dict(options.variables)


def _syntax(
    tokenizer: Tokenizer, template: str, ids: list[int], options: ChatOptions, constrained: bool
) -> Syntax:
    known = (pair for pair in THINKING_MARKERS if pair[1] in template or pair[1] in tokenizer.added)
    thinking, begun = next(known, None), False
    if thinking:
        tail = tokenizer.decode(ids[-TAIL_TOKENS:]).rstrip()
        begun = tail.endswith(thinking[0])
        if tail.endswith(thinking[1]) or (options.continue_final_message and not begun):
            thinking = None
    if options.thinking and not thinking:
        raise RequestError("This model does not reason before it answers here.", "thinking")
    if options.thinking is False and begun:
        raise RequestError("This model's chat template cannot turn its reasoning off.", "thinking")
    # Llama's templates refuse a history that has two calls in one turn.
    one_call = options.named_tool is not None or "only supports single tool-calls" in template
    syntax = Syntax(
        thinking=thinking,
        begins_thinking=begun,
        calls=tool_format(options.tool_format, template) if options.offered else None,
        tool_names=frozenset(tool.name for tool in options.callable),
        parallel_calls=options.parallel_calls and not one_call,
        calls_follow_text=not constrained,
    )
    added = tokenizer.added
    return replace(
        syntax, marker_ids=frozenset(added[marker] for marker in syntax.markers if marker in added)
    )


def _plain_message(message: Any, sources: list[Source] | None) -> dict[str, Any]:
    """A message as templates expect it. Its images join `sources`, which is `None` for a text model."""
    if not isinstance(message, Mapping) or message.get("role") not in ROLES:
        raise RequestError(f"Each message needs a role out of {', '.join(ROLES)}.", "messages")
    role, content = message["role"], message.get("content")
    parts, images = split_content("" if content is None and role == "assistant" else content)
    plain = {**message, "role": "system" if role == "developer" else role}
    if sources is not None:
        plain["content"] = _texts_joined(parts)
        sources += images
    elif images:
        raise RequestError("This model takes no images.", "messages")
    else:
        plain["content"] = _joined(parts)
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = [_plain_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return plain


def _joined(parts: Iterable[dict[str, str]]) -> str:
    return "\n".join(part["text"] for part in parts)


def _texts_joined(parts: list[dict[str, str]]) -> list[dict[str, str]]:
    """A template puts nothing between two texts, which could then spell a control token together."""
    runs = groupby(parts, lambda part: part["type"])
    return [
        part
        for kind, run in runs
        for part in ([{"type": kind, "text": _joined(run)}] if kind == "text" else run)
    ]


def _plain_call(call: Any) -> dict[str, Any]:
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
        raise RequestError("Each of tool_calls needs a function, with a name and arguments.", "messages")
    return {
        **call,
        "type": "function",
        "function": {**function, "arguments": function.get("arguments") or {}},
    }


def _read_arguments(messages: list[dict[str, Any]]) -> None:
    """Templates take a call's arguments as an object, where OpenAI has the text of one."""
    functions = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    unread = [function for function in functions if isinstance(function["arguments"], str)]
    what = "The text of the tool calls' arguments"
    check_together((function["arguments"] for function in unread), what, "messages")
    for function in unread:
        function["arguments"] = read_json(function["arguments"], what, "messages")
