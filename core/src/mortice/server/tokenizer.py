"""Text into token ids."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from mortice.errors import MorticeError, RequestError

Messages = Sequence[Mapping[str, Any]]
ROLES = ("system", "user", "assistant", "tool")


class Tokenizer:
    def __init__(self, tokenizer: Any, chat_template: str | None) -> None:
        """`tokenizer` is one of transformers'."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise MorticeError(f"{type(tokenizer).__name__} has no tokenizer.json form, which Mortice needs.")
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        self._byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
        self._tokenizer, self.backend = tokenizer, tokenizer.backend_tokenizer
        self.eos_token_id: int | None = tokenizer.eos_token_id
        # tokenizer.json may hold settings from training, which would cut or pad a prompt unseen.
        self.backend.no_truncation()
        self.backend.no_padding()
        tokenizer.model_max_length = 2**62
        self._anchor = self.backend.encode("a", add_special_tokens=False).ids
        self._anchor_text = self.backend.decode(self._anchor, False)
        self._escapes = (
            "sanitize_control_tokens" in inspect.signature(tokenizer.apply_chat_template).parameters
        )
        if chat_template is not None:
            tokenizer.chat_template = chat_template
            try:
                tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
            except TemplateSyntaxError as error:
                raise MorticeError(
                    f"--chat-template has an error on line {error.lineno}: {error.message}."
                ) from None
            except TemplateError:
                pass  # a template may insist on another kind of conversation

    def encode(self, text: str) -> list[int]:
        _check_unicode(text)
        # The batch call lets other threads run meanwhile.
        ids: list[int] = self.backend.encode_batch_fast([text])[0].ids
        return ids

    def encode_chat(self, messages: Messages, add_generation_prompt: bool = True) -> list[int]:
        """A control token that a message spells out stays text, and cannot open a turn."""
        if self._tokenizer.chat_template is None:
            raise RequestError("This model has no chat template: serve it with --chat-template.", "messages")
        if not messages:
            raise RequestError("messages must not be empty.", "messages")
        for message in messages:
            if message.get("role") not in ROLES or not isinstance(message.get("content"), str):
                raise RequestError(
                    f"Each message needs text content and a role out of {', '.join(ROLES)}.", "messages"
                )
            for text in (value for value in message.values() if isinstance(value, str)):
                _check_unicode(text)
                if not self._escapes:
                    self._refuse_control_tokens(text)
        options = {"sanitize_control_tokens": True} if self._escapes else {}
        try:
            ids: list[int] = self._tokenizer.apply_chat_template(
                [dict(message) for message in messages],
                add_generation_prompt=add_generation_prompt,
                return_dict=False,
                **options,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise RequestError(f"The chat template refuses these messages: {error}", "messages") from None
        return ids

    def leading_additions(self, text: str, ids: Sequence[int]) -> int:
        """How many of `text`'s first ids, such as BOS, stand for none of it."""
        own = self.backend.encode(text[:64], add_special_tokens=False).ids[:1]
        return next((i for i, token in enumerate(ids) if [token] == own), 0)

    def bytes_of(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        piece = self.backend.id_to_token(token) or ""
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        # Decoders drop the space of a text's first token, so another goes before it.
        text: str = self.backend.decode([*self._anchor, token], False)[len(self._anchor_text) :]
        if "\ufffd" in text and all(character in self._byte_of for character in piece):
            return bytes(self._byte_of[character] for character in piece)
        return text.encode()

    def label(self, token: int) -> str:
        """A token's text or, as OpenAI writes it where that is no whole character, its bytes."""
        raw = self.bytes_of(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _refuse_control_tokens(self, text: str) -> None:
        for token in self.backend.get_added_tokens_decoder().values():
            if token.special and token.content in text:
                reason = "which this version of transformers cannot keep as text"
                raise RequestError(
                    f"A message holds the control token {token.content}, {reason}.", "messages"
                )


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"The text has half of a surrogate pair at character {error.start}.") from None
