"""Times features, dialects and speculation over HTTP, on servers that it starts on loopback.

Usage: python tools/time_features.py MODEL features|speculation [CASE...]
"""

import asyncio
import inspect
import random
import re
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import aiohttp

Call = tuple[str, dict[str, Any]]
TURNS = 5
TEXT = "\n".join(topics.values())
CODE = inspect.getsource(textwrap.indent) + inspect.getsource(textwrap.shorten)
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
"""ChatML that shows tools, so that a model with no template for them can be timed too."""
NOTES = {"type": "array", "items": {"type": "string", "maxLength": 40}, "minItems": 64}
SCHEMA = {"type": "object", "properties": {"notes": NOTES}, "required": ["notes"]}
TOOLS = [{"type": "function", "function": {"name": "save", "parameters": SCHEMA}}]
GREEDY = {"temperature": 0, "stream": True}


def complete(prompt: str, max_tokens: int = 64, **more: Any) -> Call:
    return "/v1/completions", GREEDY | {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True} | more


def chat(text: str, max_tokens: int = 64, path: str = "/v1/chat/completions", **more: Any) -> Call:
    return path, GREEDY | {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens} | more


FEATURES: dict[str, Callable[[str], Call]] = {
    "top-p": lambda text: complete(text, temperature=0.8, top_k=40, top_p=0.9),
    "penalties": lambda text: complete(text, repetition_penalty=1.1, presence_penalty=0.3),
    "logprobs": lambda text: complete(text, logprobs=5),
    "schema": lambda text: complete(text, guided_json=SCHEMA, ignore_eos=False),
    "regex": lambda text: complete(text, guided_regex="[a-zA-Z ,.]{2000}", ignore_eos=False),
    "chat": lambda text: chat(text, ignore_eos=True),
    "tool-call": lambda text: chat(text, tools=TOOLS, tool_choice="required"),
    "responses": lambda text: (
        "/v1/responses",
        GREEDY | {"input": text, "max_output_tokens": 64, "ignore_eos": True},
    ),
    "anthropic": lambda text: chat(text, path="/v1/messages", model="default"),
    "tgi": lambda text: ("/generate_stream", {"inputs": text, "parameters": {"max_new_tokens": 64}}),
    "sglang": lambda text: (
        "/generate",
        {"text": text, "stream": True, "sampling_params": {"max_new_tokens": 64, "temperature": 0}},
    ),
}


def _chats(count: int, text: str, temperature: float, max_tokens: int = 200) -> list[Call]:
    settings: dict[str, Any] = {"temperature": temperature, "ignore_eos": True}
    return [chat(text.format(1900 + 3 * i), max_tokens, seed=i, **settings) for i in range(count)]


TASKS = {
    "copy": [complete(f"Text:\n{topics['while'][:900]}\n\nThe same text again:\n", 200)],
    "edit": [
        complete(f"# Before\n{CODE}\n# After, with `text` renamed to `source`\ndef indent(source,", 200)
    ],
    "code": _chats(1, "Write a Python class for a linked list.", 0),
    "explain": _chats(1, "Explain how vaccines work.", 0),
    "story": _chats(1, "Write a story about a lighthouse keeper.", 0.8),
    "poem": _chats(1, "Write a poem.", 1.2),
    "8-chats": _chats(8, "Tell me about the year {}.", 0.7, 100),
    "32-chats": _chats(32, "Tell me about the year {}.", 0.7, 100),
}


@contextmanager
def serving(model: str, *flags: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        command = [sys.executable, "-m", "mortice", "serve", model, "--port", "0", *flags]
        with log.open("w") as errors, subprocess.Popen(command, stderr=errors) as server:
            try:
                while not (found := re.search(r"at (http://\S+)\n", log.read_text())):
                    if server.poll() is not None:
                        sys.exit(log.read_text())
                    time.sleep(0.1)
                yield found[1]
            finally:
                server.kill()


async def _rate(url: str, calls: list[Call]) -> float:
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:

        async def send(path: str, body: dict[str, Any]) -> None:
            async with session.post(path, json=body) as reply:
                await reply.read()

        async def generated() -> float:
            async with session.get("/metrics") as reply:
                return float(
                    re.findall(r"^mortice_generation_tokens_total (.*)", await reply.text(), re.M)[0]
                )

        await send("/flush_cache", {})
        before, start = await generated(), time.perf_counter()
        await asyncio.gather(*(send(*call) for call in calls))
        return (await generated() - before) / (time.perf_counter() - start)


def ratio(ours: tuple[str, list[Call]], base: tuple[str, list[Call]]) -> str:
    """Of output tokens a second, prompts included. They take turns, after one that is not counted."""
    rates = [[asyncio.run(_rate(*side)) for side in (ours, base)] for _ in range(1 + TURNS)][1:]
    speed, times = statistics.median(a for a, _ in rates), statistics.median(a / b for a, b in rates)
    return f"{speed:7.0f} tokens/s {times:5.2f}x"


def features(model: str, names: list[str]) -> None:
    """Each against a greedy completion of the same prompts, for one stream and for 32."""
    texts = [TEXT[start : start + 200] for start in random.Random(0).sample(range(len(TEXT) - 200), 32)]
    with tempfile.NamedTemporaryFile("w") as template:
        print(TEMPLATE, end="", file=template, flush=True)
        with serving(
            model, "--no-speculation", "--chat-template", template.name, "--tool-format", "hermes"
        ) as url:
            for name in names or FEATURES:
                sides = [
                    [(url, [*map(make, texts[:n])]) for make in (FEATURES[name], complete)] for n in (1, 32)
                ]
                print(f"{name:10}", *(ratio(*pair) for pair in sides), flush=True)


def speculation(model: str, names: list[str]) -> None:
    with serving(model) as on, serving(model, "--no-speculation") as off:
        for name in names or TASKS:
            print(f"{name:10}", ratio((on, TASKS[name]), (off, TASKS[name])), flush=True)


if __name__ == "__main__":
    {"features": features, "speculation": speculation}[sys.argv[2]](sys.argv[1], sys.argv[3:])
