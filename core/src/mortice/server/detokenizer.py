"""Token ids into text as they come, and the cutting of that text at stop strings."""

from collections.abc import Container, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

CONTEXT_TOKENS = 4
MAX_HELD_TOKENS = 12
REPLACEMENT = "\ufffd"


class Detokenizer:
    def __init__(
        self, tokenizer: Tokenizer, skipped: Container[int] = (), context: Sequence[int] = ()
    ) -> None:
        """`context` is what the text continues, which decides whether its first token has a space."""
        self._tokenizer, self._skipped = tokenizer, skipped
        self._held: list[int] = []
        tail = [token for token in context[-CONTEXT_TOKENS:] if token not in skipped]
        while tail and REPLACEMENT in self._decode(tail):
            del tail[0]
        self._stream = DecodeStream(tail, False)

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(tokens, False)
        return text

    def add(self, token: int) -> str:
        """The text that `token` completes. Bytes of an unfinished character are held back."""
        if token in self._skipped:
            return ""
        self._held.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:
            # With byte fallback, a stray byte spoils the bytes before it, whose text has been sent.
            self._stream = DecodeStream([], False)
            return self.flush()
        if text:
            self._held.clear()
            return text
        return self._let_go() if len(self._held) > MAX_HELD_TOKENS else ""

    def _let_go(self) -> str:
        """Each step decodes all that is held, so a run of stray bytes is passed on, but for its end."""
        held, whole = self._held, self._decode(self._held)
        cuts = range(len(held) - CONTEXT_TOKENS, len(held))
        cut = next((i for i in cuts if self._decode(held[:i]) + self._decode(held[i:]) == whole), len(held))
        self._held, self._stream = [], DecodeStream([], False)
        return self._decode(held[:cut]) + "".join(map(self.add, held[cut:]))

    def flush(self) -> str:
        held, self._held = self._held, []
        return self._decode(held)


def unfinished_start(text: str, markers: Sequence[str]) -> int:
    """Where the end of `text` begins to spell one of the markers. Its length, if it does not."""
    starts = range(max(0, len(text) - max(map(len, markers))), len(text))
    return next((i for i in starts if any(marker.startswith(text[i:]) for marker in markers)), len(text))


class StopStrings:
    """Passes text on, holding back only what may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str], keep: bool = False) -> None:
        """With `keep`, the stop string is part of the text, so nothing is held back."""
        self._stops, self._keep, self._tail = stops, keep, ""
        self.hit: str | None = None

    def add(self, text: str) -> str:
        if not self._stops:
            return text
        passed, text, self._tail = len(self._tail), self._tail + text, ""
        # The stop that is complete first wins, so the cut is the same however the text is split.
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, cut = min(found)
            self.hit = text[cut:end]
        else:
            end, cut = len(text), unfinished_start(text, self._stops)
            self._tail = text[cut:]
        return text[passed:end] if self._keep else text[:cut]

    def flush(self) -> str:
        tail, self._tail = self._tail, ""
        return "" if self._keep else tail
