"""`/v1/messages`."""

import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Response

from mortice.errors import RequestError
from mortice.server.api.anthropic.bodies import CountRequest, MessagesRequest
from mortice.server.api.call import Call
from mortice.server.api.failures import Failure, Json
from mortice.server.api.routing import Dialect
from mortice.server.chat import Block, Delta, Reply
from mortice.server.jsontext import read_json

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def _error(failure: Failure) -> tuple[int, Json]:
    kind = ERROR_TYPES.get(failure.status, "invalid_request_error" if failure.status < 500 else "api_error")
    return failure.status, {"type": "error", "error": {"type": kind, "message": failure.message}}


dialect = Dialect(_error)


@dialect.route("POST", "/v1/messages/count_tokens")
async def count_tokens(call: Call, body: CountRequest) -> Json:
    call.check_model(body.model)
    return {"input_tokens": len(await call.chat_tokens(body.plain_messages, body.options()))}


@dialect.route("POST", "/v1/messages")
async def messages(call: Call, body: MessagesRequest) -> Response:
    call.check_model(body.model)
    form = body.output_config.format
    params = body.sampling(
        stop=body.stop_sequences, json_schema=form.schema_ if form else None, fit_context=True
    )
    (choice,) = await call.chat_choices(body.plain_messages, params, body.options())
    reply = Reply(choice.syntax, choice.request.prompt)
    head = {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": call.service.model_name,
    }

    async def whole() -> Json:
        async with aclosing(call.deltas(choice, reply)) as stream:
            async for _ in stream:
                pass
        return head | {
            "content": [*map(_content, reply.blocks)],
            **_ending(reply, body),
            "usage": _usage(reply),
        }

    async def events() -> AsyncGenerator[list[Json]]:
        writer = _Events()
        async with aclosing(call.deltas(choice, reply)) as stream:
            started = False
            async for deltas in stream:
                if not started:  # by now it is known how much of the prompt was cached
                    empty: Json = {
                        "content": [],
                        "stop_reason": None,
                        "stop_sequence": None,
                        "usage": _usage(reply),
                    }
                    yield [{"type": "message_start", "message": head | empty}]
                    started = True
                yield [event for delta in deltas for event in writer.add(delta)] or [{"type": "ping"}]
        ending = {"type": "message_delta", "delta": _ending(reply, body), "usage": _usage(reply)}
        yield [*writer.close(), ending, {"type": "message_stop"}]

    return call.event_stream(events(), named=True) if body.stream else await call.json_when_done(whole())


def _content(block: Block) -> Json:
    if block.kind != "call":
        return _text(block, block.text)
    try:
        return {
            "type": "tool_use",
            "id": block.call_id,
            "name": block.name,
            "input": read_json(block.text, ""),
        }
    except RequestError:  # `input` is an object, so a call that is cut off or is no JSON can only be text
        return {"type": "text", "text": block.name + block.text}


def _text(block: Block, text: str) -> Json:
    thought = {"type": "thinking", "thinking": text, "signature": ""}
    return thought if block.kind == "reasoning" else {"type": "text", "text": text}


def _ending(reply: Reply, body: MessagesRequest) -> Json:
    done = reply.completion
    if done.finish_reason == "length":
        reason = "max_tokens" if len(done.token_ids) == body.max_tokens else "model_context_window_exceeded"
    elif done.stop_string is not None:
        reason = "stop_sequence"
    else:
        reason = (
            "tool_use" if any(_content(block)["type"] == "tool_use" for block in reply.blocks) else "end_turn"
        )
    return {"stop_reason": reason, "stop_sequence": done.stop_string}


def _usage(reply: Reply) -> Json:
    done = reply.completion
    return {
        "input_tokens": len(done.prompt_token_ids) - done.cached_tokens,
        "cache_read_input_tokens": done.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(done.token_ids),
    }


class _Events:
    """A call is sent once it is complete, since only then is it known to be JSON."""

    def __init__(self) -> None:
        self._index = -1
        self._open: Block | None = None

    def add(self, delta: Delta) -> list[Json]:
        block, events = delta.block, []
        if delta.opens:
            events, self._open, self._index = self.close(), block, self._index + 1
        if block.kind == "call":
            return events
        if delta.opens:
            events.append(self._event("start", content_block=_text(block, "")))
        return [*events, self._delta("thinking" if block.kind == "reasoning" else "text", delta.text)]

    def close(self) -> list[Json]:
        if (block := self._open) is None:
            return []
        if block.kind != "call":
            return [self._event("stop")]
        if (content := _content(block))["type"] == "text":
            empty, delta = content | {"text": ""}, self._delta("text", content["text"])
        else:
            empty = content | {"input": {}}
            delta = self._event("delta", delta={"type": "input_json_delta", "partial_json": block.text})
        return [self._event("start", content_block=empty), delta, self._event("stop")]

    def _delta(self, kind: str, text: str) -> Json:
        return self._event("delta", delta={"type": f"{kind}_delta", kind: text})

    def _event(self, name: str, **fields: Json) -> Json:
        return {"type": f"content_block_{name}", "index": self._index, **fields}
