"""The limits in docs/operations.md, on a real server whose front has a cap on its memory and its time."""

import base64
import json

import PIL.Image
import psutil
import pytest
import requests

import tiny_vision
from live import serving, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not psutil.LINUX, reason="only Linux can cap another process"),
]
SPARE_BYTES, CPU_SECONDS, QUICK_SECONDS = 2**30, 60, 3
COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "a"}]


def with_images(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": [{"role": "user", "content": parts}]}


def with_tools(count, description=""):
    functions = [{"name": f"f{i}", "description": description} for i in range(count)]
    return {"messages": HELLO, "tools": [{"type": "function", "function": one} for one in functions]}


def past_the_limits():
    """A path, a body, the status and some words of the refusal."""
    a, mebibyte = {"prompt": "a"}, "word " * (2**20 // 5)
    yield COMPLETE, {"prompt": mebibyte * 33}, 413, "32 MiB"
    yield COMPLETE, "[" * 2**24, 400, "64 deep"
    yield COMPLETE, {"prompt": [[]] * 2**22}, 400, "65,536 lists"
    yield COMPLETE, dict.fromkeys(range(2**19), 0), 400, "262,144 fields"
    yield COMPLETE, {"prompt": [0] * 2**23}, 400, "2,097,152 values"
    yield COMPLETE, {"prompt": ["a"] * 2**20}, 400, "1024 choices"
    yield COMPLETE, {"prompt": ["a"] * 2, "n": 513}, 400, "1024 choices"
    yield COMPLETE, a | {"n": 1025}, 400, "1024"
    yield COMPLETE, {"prompt": mebibyte * 30}, 400, "more tokens than"
    yield COMPLETE, {"prompt": [5] * 2**20}, 400, "no room"
    yield "/tokenize", {"prompt": mebibyte * 30}, 400, "262144"
    yield "/generate", {"inputs": mebibyte * 30}, 422, "more tokens than"
    yield "/generate", {"text": ["a"] * 2**20}, 400, "1024 choices"
    yield CHAT, {"messages": [{"role": "user", "content": mebibyte * 30}]}, 400, "more tokens than"
    yield "/v1/messages", {"messages": HELLO, "system": mebibyte * 30, "max_tokens": 1}, 400, "more tokens"
    yield CHAT, {"messages": HELLO * 60_000}, 400, "8192"
    yield CHAT, with_tools(513), 400, "512"
    yield CHAT, with_tools(2, mebibyte), 400, "1 MiB"
    yield COMPLETE, a | {"stop": ["a"] * 2**20}, 400, "64"
    yield COMPLETE, a | {"stop": "a" * 1025}, 400, "1024"
    yield COMPLETE, a | {"json_schema": {"description": mebibyte * 30}}, 400, "256 KiB"
    yield COMPLETE, a | {"regex": mebibyte}, 400, "256 KiB"
    yield COMPLETE, a | {"guided_choice": ["a"] * 2**20}, 400, "256 KiB"
    yield COMPLETE, a | {"n": 1024, "max_tokens": 200, "logprobs": 20}, 400, "2,097,152"
    yield CHAT, with_images(*[tiny_vision.data_url(tiny_vision.picture())] * 17), 400, "16 images"
    yield CHAT, with_images("data:;base64," + base64.b64encode(bytes(21 * 2**20)).decode()), 400, "20 MiB"
    yield CHAT, with_images(tiny_vision.data_url(PIL.Image.new("1", (8000, 8000)))), 400, "50,000,000"


def test_each_refusal_is_quick_and_clear_and_the_server_lives_on(tmp_path):
    tiny_vision.make(tmp_path, "llava_next")
    with serving(tmp_path, tmp_path, "--max-queue", 1024) as server:
        front = psutil.Process(server.process.pid)
        front.rlimit(psutil.RLIMIT_DATA, (front.memory_info().data + SPARE_BYTES,) * 2)
        front.rlimit(psutil.RLIMIT_CPU, (int(sum(front.cpu_times()[:2])) + CPU_SECONDS,) * 2)

        def post(path, body, **options):
            data, headers = (
                body if isinstance(body, str) else json.dumps(body),
                {"Content-Type": "application/json"},
            )
            return requests.post(server.url + path, data, headers=headers, timeout=60, **options)

        for path, body, status, words in past_the_limits():
            # The front's own time, which other work on the machine does not lengthen.
            before = sum(front.cpu_times()[:2])
            reply = post(path, body)
            assert (reply.status_code, words in reply.text) == (status, True), reply.text
            assert sum(front.cpu_times()[:2]) - before < QUICK_SECONDS, words

        server.engine.suspend()
        try:
            with post(COMPLETE, {"prompt": "a", "n": 1024, "stream": True}, stream=True):
                reply = post(COMPLETE, {"prompt": "a"})
        finally:
            server.engine.resume()
        assert (reply.status_code, reply.headers["Retry-After"]) == (429, "1")
        wait_until(lambda: post(COMPLETE, {"prompt": "a"}).ok)
        assert "Traceback" not in server.log
