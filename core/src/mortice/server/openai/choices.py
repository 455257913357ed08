"""Completions, whole or in parts, as OpenAI's choices."""

from typing import Any

from mortice.request import Completion, Logprobs
from mortice.server.detokenizer import Detokenizer
from mortice.server.frontend import Frontend

Json = dict[str, Any]


class TextChoice:
    """A choice of `/v1/completions`. With `echo`, its first part begins with the prompt."""

    def __init__(
        self, frontend: Frontend, index: int, prompt: str | list[int], echo: bool, logprobs: bool
    ) -> None:
        self._index, self._prompt, self._echo = index, prompt, echo
        self._tokenizer = frontend.tokenizer if echo or logprobs else None
        self._logprobs = logprobs
        self._prompt_logprobs: list[Logprobs] = []
        self._pieces: Detokenizer | None = None
        self._offset = 0

    def write(self, part: Completion) -> Json | None:
        self._prompt_logprobs += part.prompt_logprobs
        if not (part.token_ids or part.finish_reason):
            return None
        echoed, self._echo = self._echo, False
        logprobs = self._columns(part, echoed) if self._logprobs else None
        text = self._prompt_text() + part.text if echoed else part.text
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": part.finish_reason}

    def _prompt_text(self) -> str:
        assert self._tokenizer is not None
        return (
            self._prompt
            if isinstance(self._prompt, str)
            else self._tokenizer.backend.decode(self._prompt, False)
        )

    def _columns(self, part: Completion, echoed: bool) -> Json:
        assert self._tokenizer is not None
        tokenizer, prompt = self._tokenizer, part.prompt_token_ids
        if self._pieces is None:
            # Offsets count from the start of the prompt, whether or not it is echoed.
            self._offset = 0 if echoed else len(self._prompt_text())
            self._pieces = Detokenizer(tokenizer.backend, (), () if echoed else prompt)
        entries: list[Logprobs | None] = (
            [None, *self._prompt_logprobs, *part.logprobs] if echoed else [*part.logprobs]
        )
        ids = [prompt[0] if entry is None else entry.token_id for entry in entries]
        added = (
            tokenizer.leading_additions(self._prompt, prompt)
            if echoed and isinstance(self._prompt, str)
            else 0
        )
        offsets = []
        for position, token in enumerate(ids):
            offsets.append(self._offset)
            self._offset += len(self._pieces.add(token)) if position >= added else 0
        return {
            "tokens": [tokenizer.label(token) for token in ids],
            "token_logprobs": [entry and entry.logprob for entry in entries],
            "top_logprobs": [
                entry
                and {
                    tokenizer.label(id): value for id, value in [*entry.top, (entry.token_id, entry.logprob)]
                }
                for entry in entries
            ],
            "text_offset": offsets,
        }


class ChatChoice:
    def __init__(self, frontend: Frontend, index: int, streamed: bool, logprobs: bool) -> None:
        self._tokenizer, self._index, self._streamed, self._logprobs = (
            frontend.tokenizer,
            index,
            streamed,
            logprobs,
        )
        self._role = {"role": "assistant"}

    def write(self, part: Completion) -> Json | None:
        message, self._role = self._role | {"content": part.text}, {}
        return {
            "index": self._index,
            "delta" if self._streamed else "message": message,
            "logprobs": {"content": [*map(self._entry, part.logprobs)]} if self._logprobs else None,
            "finish_reason": part.finish_reason,
        }

    def _entry(self, entry: Logprobs) -> Json:
        def token(id: int, logprob: float) -> Json:
            return {
                "token": self._tokenizer.label(id),
                "logprob": logprob,
                "bytes": list(self._tokenizer.bytes_of(id)),
            }

        return token(entry.token_id, entry.logprob) | {"top_logprobs": [token(*other) for other in entry.top]}
