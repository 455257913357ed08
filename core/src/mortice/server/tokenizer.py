"""Text into token ids."""

import inspect
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from mortice.errors import MorticeError, RequestError, one_line

Messages = Sequence[Mapping[str, Any]]
ROLES = ("system", "developer", "user", "assistant", "tool")
SLICE_CHARACTERS = 2**16
TOKENS_ADDED_BY_A_CUT = 32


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
        self.bytes_of, self.label = cache(self._bytes_of), cache(self._label)
        added = self.backend.get_added_tokens_decoder()
        self._control_tokens = {i: token.content for i, token in added.items() if token.special}
        self.special_ids = self._control_tokens.keys()
        if chat_template is not None:
            tokenizer.chat_template = chat_template
            self._try_template()

    def _try_template(self) -> None:
        words = "Is this message shown?"
        try:
            rendered = self._tokenizer.apply_chat_template(
                [{"role": "user", "content": words}], tokenize=False
            )
        except Exception as error:
            if type(error) is TemplateError:
                return  # its own `raise_exception`: it insists on another kind of conversation
            where = f" on line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
            raise MorticeError(f"--chat-template has an error{where} ({one_line(error)}).") from None
        if words not in rendered:
            raise MorticeError("--chat-template leaves the messages' content out of the prompt.")

    def encode(self, text: str, context: int) -> list[int]:
        """`context` is the most tokens that are of any use."""
        self._check_text(text, context)
        return self._encode(text)

    def _encode(self, text: str) -> list[int]:
        # The batch call lets other threads run meanwhile.
        ids: list[int] = self.backend.encode_batch_fast([text])[0].ids
        return ids

    def _check_text(self, text: str, context: int) -> None:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"The text has half of a surrogate pair at character {error.start}.") from None
        # Tokenising takes hundreds of bytes for each character, so a long text is first counted in slices.
        count = 0
        for start in range(0, len(text) - SLICE_CHARACTERS, SLICE_CHARACTERS):
            count += len(self._encode(text[start : start + SLICE_CHARACTERS])) - TOKENS_ADDED_BY_A_CUT
            if count > context:
                raise RequestError(f"The prompt has more tokens than the context of {context}.", "prompt")

    def encode_chat(self, messages: Messages, context: int, add_generation_prompt: bool = True) -> list[int]:
        """A control token that a message spells out stays text, and cannot open a turn."""
        if self._tokenizer.chat_template is None:
            raise RequestError("This model has no chat template: serve it with --chat-template.", "messages")
        if not (isinstance(messages, Sequence) and messages):
            raise RequestError("messages must be a list, and must not be empty.", "messages")
        plain = [_plain_message(message) for message in messages]
        every_text = "\n".join(
            text for message in plain for text in message.values() if isinstance(text, str)
        )
        self._check_text(every_text, context)
        if not self._escapes:
            self._refuse_control_tokens(every_text)
        options = {"sanitize_control_tokens": True} if self._escapes else {}
        try:
            ids: list[int] = self._tokenizer.apply_chat_template(
                plain, add_generation_prompt=add_generation_prompt, return_dict=False, **options
            )
        except Exception as error:
            raise RequestError(f"The chat template refuses these messages: {error}", "messages") from None
        return ids

    def leading_additions(self, text: str, ids: Sequence[int]) -> int:
        """How many of `text`'s first ids, such as BOS, stand for none of it."""
        own = self.backend.encode(text[:64], add_special_tokens=False).ids[:1]
        return next((i for i, token in enumerate(ids) if [token] == own), 0)

    def _bytes_of(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        piece = self.backend.id_to_token(token) or ""
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        # Decoders drop the space of a text's first token, so another goes before it.
        text: str = self.backend.decode([*self._anchor, token], False)[len(self._anchor_text) :]
        if "\ufffd" in text and all(character in self._byte_of for character in piece):
            return bytes(self._byte_of[character] for character in piece)
        return text.encode()

    def _label(self, token: int) -> str:
        """A token's text or, as OpenAI writes it where that is no whole character, its bytes."""
        raw = self.bytes_of(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _refuse_control_tokens(self, text: str) -> None:
        for token in self._control_tokens.values():
            if token in text:
                reason = "which this version of transformers cannot keep as text"
                raise RequestError(f"A message holds the control token {token}, {reason}.", "messages")


def _plain_message(message: Any) -> dict[str, Any]:
    """A message as templates expect it: its text in one string, and `developer` by its older name."""
    if not isinstance(message, Mapping) or message.get("role") not in ROLES:
        raise RequestError(f"Each message needs a role out of {', '.join(ROLES)}.", "messages")
    content = message.get("content")
    parts: list[Any] = content if isinstance(content, list) else [{"type": "text", "text": content}]
    if not all(
        isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in parts
    ):
        raise RequestError(
            "A message's content must be text: images and other parts are not supported.", "messages"
        )
    role = "system" if message["role"] == "developer" else message["role"]
    return {**message, "role": role, "content": "\n".join(part["text"] for part in parts)}
