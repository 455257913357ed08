"""Text into token ids."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from mortice.errors import MorticeError, RequestError, one_line
from mortice.server.images import Images

Messages = Sequence[Mapping[str, Any]]
SLICE_CHARACTERS = 2**16
TOKENS_ADDED_BY_A_CUT = 32


class Tokenizer:
    def __init__(self, tokenizer: Any, chat_template: str | None, images: Images | None = None) -> None:
        """`tokenizer` is one of transformers'."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise MorticeError(f"{type(tokenizer).__name__} has no tokenizer.json form, which Mortice needs.")
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        self._byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
        self._tokenizer, self.backend = tokenizer, tokenizer.backend_tokenizer
        self.images = images
        self.eos_token_id: int | None = tokenizer.eos_token_id
        # tokenizer.json may hold settings from training, which would cut or pad a prompt unseen.
        self.backend.no_truncation()
        self.backend.no_padding()
        tokenizer.model_max_length = 2**62
        self._anchor = self.backend.encode("a", add_special_tokens=False).ids
        self._anchor_text = self.backend.decode(self._anchor, False)
        options = inspect.signature(tokenizer.apply_chat_template).parameters
        self._escapes = "sanitize_control_tokens" in options
        self._reserved = {*options, *tokenizer.special_tokens_map, "messages", "conversations"}
        self._control_pattern = cache(self._find_control_pattern)
        self.bytes_of, self.label = cache(self._bytes_of), cache(self._label)
        added = self.backend.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: i for i, token in added.items()}
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        if chat_template is not None:
            tokenizer.chat_template = chat_template
            self._try_template()

    def _try_template(self) -> None:
        words = "Is this message shown?"
        content = [{"type": "text", "text": words}] if self.images else words
        try:
            rendered = self._tokenizer.apply_chat_template(
                [{"role": "user", "content": content}], tokenize=False
            )
        except Exception as error:
            if type(error) is TemplateError:
                return  # its own `raise_exception`: it insists on another kind of conversation
            where = f" on line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
            raise MorticeError(f"--chat-template has an error{where} ({one_line(error)}).") from None
        if words not in rendered:
            raise MorticeError("--chat-template leaves the messages' content out of the prompt.")

    def encode(self, text: str, limit: int, add_special_tokens: bool = True) -> list[int]:
        """`limit` is the most tokens that are of any use. A text far past it is refused early."""
        self._check_text(text, limit)
        return self._encode(text, add_special_tokens)

    def encode_end(self, text: str, count: int) -> list[int]:
        """The last `count` tokens of a text of any length, of which BOS stays the first."""
        start, found = len(text), 0
        while start and found <= count:
            start, end = max(0, start - SLICE_CHARACTERS), start
            found += len(self._encode(text[start:end])) - TOKENS_ADDED_BY_A_CUT
        ids = self._encode(text[start:])
        added = min(self.leading_additions(text[start:], ids), count)
        return ids[:added] + ids[max(added, len(ids) - count + added) :]

    def spans(self, text: str, limit: int) -> list[tuple[int, tuple[int, int]]]:
        """Each token, and the characters that it stands for."""
        self._check_text(text, limit)
        encoding = self.backend.encode_batch([text])[0]
        return list(zip(encoding.ids, encoding.offsets, strict=True))

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self.backend.decode_batch([ids], False)[0]
        return text

    def _encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # The batch call lets other threads run meanwhile.
        ids: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def _check_text(self, text: str, limit: int) -> None:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"The text has half of a surrogate pair at character {error.start}.") from None
        # Tokenising takes hundreds of bytes for each character, so a long text is first counted in slices.
        count = 0
        for start in range(0, len(text) - SLICE_CHARACTERS, SLICE_CHARACTERS):
            count += len(self._encode(text[start : start + SLICE_CHARACTERS])) - TOKENS_ADDED_BY_A_CUT
            if count > limit:
                raise RequestError(f"The prompt has more tokens than the limit of {limit}.", "prompt")

    def template(self, tools: Sequence[Any] | None = None) -> str:
        """The chat template's source. A checkpoint may have a second one for tools."""
        if self._tokenizer.chat_template is None:
            raise RequestError("This model has no chat template: serve it with --chat-template.", "messages")
        with _templating():
            source: str = self._tokenizer.get_chat_template(tools=tools)
        return source

    def encode_chat(
        self, messages: Messages, limit: int, variables: Mapping[str, Any] = {}, **options: Any
    ) -> list[int]:
        """A control token that the caller spells out stays text, and cannot open a turn.

        `variables` are for the template, and `options` for transformers' `apply_chat_template`.
        """
        template = self.template(options.get("tools"))
        if taken := sorted(variables.keys() & self._reserved):
            raise RequestError(f"chat_template_kwargs cannot set {taken[0]!r}.", "chat_template_kwargs")
        options = {"add_generation_prompt": True, **options, **variables}
        keys, values = _strings([messages, options])
        # transformers escapes values but not keys, which a template prints as part of a tool or a call.
        self._refuse_control_tokens(keys if self._escapes else keys + values, template)
        apply = partial(self._tokenizer.apply_chat_template, messages, **options)
        with _templating():
            # Only the rendered text shows the length: a template drops old reasoning, and spells out JSON.
            self._check_text(apply(tokenize=False), limit)
            escaping = {"sanitize_control_tokens": True} if self._escapes else {}
            ids: list[int] = apply(return_dict=False, **escaping)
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

    def _refuse_control_tokens(self, text: str, template: str) -> None:
        if token := self._control_pattern(template).search(text):
            where = "the name of a field" if self._escapes else "this version of transformers"
            raise RequestError(f"The control token {token[0]} cannot be kept as text in {where}.", "messages")

    def _find_control_pattern(self, template: str) -> re.Pattern[str]:
        tokens = [
            text
            for text, id in self.added.items()
            if id in self.special_ids or (text in template and not text.isspace())
        ]
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


@contextmanager
def _templating() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except Exception as error:
        raise RequestError(f"The chat template refuses these messages: {error!s:.300}", "messages") from None


def _strings(value: Any) -> tuple[str, str]:
    """All the keys and all the string values within `value`, each on a line."""
    keys: list[str] = []
    values, pending = [], [value]
    while pending:
        if isinstance(item := pending.pop(), str):
            values.append(item)
        elif isinstance(item, dict):
            keys += map(str, item)
            pending += item.values()
        elif isinstance(item, list | tuple):
            pending += item
    return "\n".join([*keys, ""]), "\n".join(values)
