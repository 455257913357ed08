"""Token ids into text as they come, and the cutting of that text at stop strings."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

CONTEXT_TOKENS = 4
REPLACEMENT = "\ufffd"


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool, context: Sequence[int] = ()) -> None:
        """`context` is what the text continues, which decides whether its first token has a space."""
        self._tokenizer, self._skip = tokenizer, skip_special_tokens
        self._held: list[int] = []
        tail = list(context[-CONTEXT_TOKENS:])
        while tail and REPLACEMENT in tokenizer.decode(tail, self._skip):
            del tail[0]
        self._stream = DecodeStream(tail, self._skip)

    def add(self, token: int) -> str:
        """The text that `token` completes. Bytes of an unfinished character are held back."""
        self._held.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:
            # With byte fallback, a stray byte spoils the bytes before it, whose text has been sent.
            self._stream = DecodeStream([], self._skip)
            return self.flush()
        if text:
            self._held.clear()
        return text or ""

    def flush(self) -> str:
        held, self._held = self._held, []
        text: str = self._tokenizer.decode(held, self._skip)
        return text


class StopStrings:
    """Passes text on, holding back only what may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.hit = False

    def add(self, text: str) -> str:
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        # The stop that is complete first wins, so the cut is the same however the text is split.
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.hit = True
            return text[: min(found)[1]]
        cut = next(i for i in range(len(text) + 1) if any(stop.startswith(text[i:]) for stop in self._stops))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
