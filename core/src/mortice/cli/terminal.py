"""Text from a model or a user, made safe to print."""

import re
import sys

# Control characters but tab and line feed, and those that break or reorder a line.
_MARKUP = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """What a terminal would act on is spelt as a JSON escape, so JSON keeps its meaning."""
    return _MARKUP.sub(lambda match: f"\\u{ord(match[0]):04x}", text.replace("\r", ""))


def show(text: str) -> None:
    print(plain(text), end="", flush=True)


def tell(message: str) -> None:
    print(plain(message), file=sys.stderr, flush=True)
