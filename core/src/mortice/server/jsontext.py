"""JSON from a caller. A parser holds up every thread while it runs, so the shape is measured first."""

from codecs import BOM_UTF8
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from mortice.errors import RequestError

MAX_DEPTH = 64
MAX_CONTAINERS = 2**16
MAX_VALUES = 2**21
MAX_MEMBERS = 2**18
SLICE_BYTES = 2**18
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))


def check_together(texts: Iterable[str], what: str, param: str) -> None:
    """Many texts within one body have the limits of one, or each could take as much as the body."""
    if problem := _excess(",".join(texts).encode(errors="surrogatepass")):
        raise RequestError(f"{what} {problem}.", param)


def read_json(data: bytes | bytearray | str, what: str, param: str | None = None) -> Any:
    """`what` names the text, at the start of a sentence."""
    data = data.encode(errors="surrogatepass") if isinstance(data, str) else data
    if problem := _excess(data):
        raise RequestError(f"{what} {problem}.", param)
    try:
        return msgspec.json.decode(memoryview(data)[len(BOM_UTF8) * data.startswith(BOM_UTF8) :])
    except (msgspec.DecodeError, UnicodeError) as error:
        reason = str(error).removeprefix("JSON is malformed: ")
        raise RequestError(f"{what} is not valid JSON: {reason}.", param) from None


def _excess(data: bytes | bytearray) -> str | None:
    """The limit that `data` is past, if any."""
    if len(data) < SLICE_BYTES and data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return None
    depth = containers = commas = colons = 0
    in_string, escape = False, b""
    for start in range(0, len(data), SLICE_BYTES):
        text = (escape + data[start : start + SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" * text.endswith(b"\\")
        marks = np.frombuffer(text.translate(None, _NOT_STRUCTURE), np.uint8)
        if not marks.size:
            continue
        quoted = np.logical_xor.accumulate(marks == ord('"')) ^ in_string
        in_string, marks = bool(quoted[-1]), marks[~quoted]
        opens, closes = np.isin(marks, list(b"[{")), np.isin(marks, list(b"]}"))
        if depth + np.cumsum(opens.astype(np.int32) - closes).max(initial=0) > MAX_DEPTH:
            return f"is nested more than {MAX_DEPTH} deep"
        depth, containers = depth + int(opens.sum() - closes.sum()), containers + int(opens.sum())
        commas, colons = commas + int((marks == ord(",")).sum()), colons + int((marks == ord(":")).sum())
        for count, most, things in (
            (containers, MAX_CONTAINERS, "lists and objects"),
            (colons, MAX_MEMBERS, "fields"),
            (commas, MAX_VALUES, "values"),
        ):
            if count > most:
                return f"holds more than {most:,} {things}"
    return None
