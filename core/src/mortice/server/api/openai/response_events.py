"""A reply as the events of `/v1/responses`, and as the response that they add up to."""

import time
import uuid
from itertools import count

from mortice.server.api.failures import Failure, Json
from mortice.server.chat import Block, Delta, Reply

PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
STEMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


def _part(block: Block, text: str) -> Json:
    return {"type": STEMS[block.kind], "text": text} | ({"annotations": []} if block.kind == "text" else {})


class ResponseEvents:
    def __init__(self, reply: Reply, fields: Json) -> None:
        self._reply, self._numbers, self._id = reply, count(), uuid.uuid4().hex
        self._fields = fields | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "store": False,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        self._done: list[Json] = []
        self._open: Block | None = None

    def response(self) -> Json:
        return self._fields | {"output": list(self._done)}

    def begin(self) -> list[Json]:
        return [self._event(name, response=self.response()) for name in ("created", "in_progress")]

    def add(self, delta: Delta) -> list[Json]:
        block, events = delta.block, []
        if delta.opens:
            events, self._open = self._close("completed"), block
            events.append(self._item_event("added", self._item(block, "in_progress")))
            if block.kind != "call":
                events.append(self._inner(block, "content_part.added", part=_part(block, "")))
        if delta.text:
            events.append(self._inner(block, f"{STEMS[block.kind]}.delta", delta=delta.text))
        return events

    def end(self) -> list[Json]:
        done = self._reply.completion
        prompt, output, cut = len(done.prompt_token_ids), len(done.token_ids), done.finish_reason == "length"
        status = "incomplete" if cut else "completed"
        events = self._close(status)
        self._fields |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": done.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": output,
                "output_tokens_details": {"reasoning_tokens": self._reply.reasoning_tokens},
                "total_tokens": prompt + output,
            },
        }
        return [*events, self._event(status, response=self.response())]

    def failed(self, failure: Failure) -> Json:
        code = "invalid_prompt" if failure.status < 500 else "server_error"
        self._fields |= {"status": "failed", "error": {"code": code, "message": failure.message}}
        return self._event("failed", response=self.response())

    def _close(self, status: str) -> list[Json]:
        if (block := self._open) is None:
            return []
        name, text, item = f"{STEMS[block.kind]}.done", block.text, self._item(block, status)
        if block.kind == "call":
            events = [self._inner(block, name, name=block.name, arguments=text)]
        else:
            events = [
                self._inner(block, name, text=text),
                self._inner(block, "content_part.done", part=_part(block, text)),
            ]
        events.append(self._item_event("done", item))
        self._done.append(item)
        return events

    def _item_id(self, block: Block) -> str:
        return f"{PREFIXES[block.kind]}_{self._id}{len(self._done)}"

    def _item(self, block: Block, status: str) -> Json:
        item, empty = {"id": self._item_id(block), "status": status}, status == "in_progress"
        if block.kind == "call":
            arguments = "" if empty else block.text
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": arguments,
            }
        own = (
            {"type": "message", "role": "assistant"}
            if block.kind == "text"
            else {"type": "reasoning", "summary": []}
        )
        return {**item, **own, "content": [] if empty else [_part(block, block.text)]}

    def _item_event(self, name: str, item: Json) -> Json:
        return self._event(f"output_item.{name}", output_index=len(self._done), item=item)

    def _inner(self, block: Block, kind: str, /, **fields: object) -> Json:
        fields |= {} if block.kind == "call" else {"content_index": 0}
        fields |= {"logprobs": []} if kind.startswith("output_text") else {}
        return self._event(kind, item_id=self._item_id(block), output_index=len(self._done), **fields)

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
