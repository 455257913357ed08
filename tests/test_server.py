"""The HTTP API, through OpenAI's own client."""

import json
import signal
import socket
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

import tiny
from live import mortice, serving, wait_until

HELLO = [{"role": "user", "content": "Hello there"}]
ENDLESS = {"ignore_eos": True}
REFERENCES = {"$defs": {f"{i}": {"$ref": f"#/$defs/{i + 1}"} for i in range(7000)}, "$ref": "#/$defs/0"}


def calls(count, value):
    function = {"name": "f", "arguments": json.dumps({"a": value})}
    return {"messages": [{"role": "assistant", "tool_calls": [{"function": function}] * count}]}


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_llama):
    with serving(tmp_path_factory.mktemp("server"), tiny_llama[0], "--api-key", "key") as server:
        yield server
        assert "Traceback" not in server.log


def call(server, path, body=None, key="key"):
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    try:
        with urllib.request.urlopen(urllib.request.Request(server.url + path, data, headers)) as reply:
            return reply.status, json.load(reply)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def test_health_models_and_the_key(server):
    assert server.url.startswith("http://127.0.0.1:")
    assert call(server, "/health", key="") == (200, {"status": "ok", "attention": ["numba"]})
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    assert server.client.models.retrieve("tiny").max_model_len == 512
    assert call(server, "/openapi.json")[0] == 200
    assert {call(server, path, key="kez")[0] for path in ("/v1/models", "/openapi.json", "/nowhere")} == {401}
    with pytest.raises(openai.NotFoundError, match="this server has 'tiny'"):
        server.client.completions.create(model="other", prompt="a")


def test_text_and_token_ids_give_transformers_greedy_text(server, tiny_llama):
    text, tokenizer = "The value of the expression", tiny.tokenizer()
    tokens = tokenizer.encode(text)
    for _ in range(16):
        tokens.append(int(tiny.logprobs_after(tiny_llama[1], tokens)[-1].argmax()))
    for prompt in text, tokens[:-16]:
        reply = server.client.completions.create(
            model="tiny", prompt=prompt, temperature=0, extra_body=ENDLESS
        )
        assert reply.choices[0].text == tokenizer.decode(tokens[-16:], skip_special_tokens=True)
        assert reply.choices[0].finish_reason == "length"
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(tokens) - 16, 16)


@pytest.mark.parametrize("stop", [None, ["e t", "in"]])
def test_a_stream_joins_to_the_whole(server, stop):
    chat, complete = server.client.chat.completions.create, server.client.completions.create
    for seed in range(8):
        request = {"model": "tiny", "max_tokens": 60, "seed": seed, "stop": stop}
        streamed = request | {"stream": True, "stream_options": {"include_usage": True}}
        whole, (*chunks, last) = chat(messages=HELLO, **request), chat(messages=HELLO, **streamed)
        assert chunks[0].choices[0].delta.role == whole.choices[0].message.role == "assistant"
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
        assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [
            whole.choices[0].finish_reason
        ]
        assert (last.choices, last.usage) == ([], whole.usage)

        whole, (*chunks, last) = complete(prompt="a", **request), complete(prompt="a", **streamed)
        assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
        assert last.usage == whole.usage


def test_echo_scores_a_prompt_with_no_output_and_after_a_prefix_hit(server, tiny_llama):
    text = (
        "An assignment statement evaluates the expression list, and assigns the résumé to each target. " * 2
    )
    tokens = tiny.tokenizer().encode(text)
    for _ in range(2):
        cached = server.client.completions.create(
            model="tiny", prompt=text
        ).usage.prompt_tokens_details.cached_tokens
    assert cached == (len(tokens) - 1) // 32 * 32 > 0
    (choice,) = server.client.completions.create(
        model="tiny", prompt=text, echo=True, logprobs=2, max_tokens=0
    ).choices
    scores, expected = (
        choice.logprobs,
        tiny.logprobs_after(tiny_llama[1], tokens)[range(len(tokens) - 1), tokens[1:]],
    )
    assert choice.text == text
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert scores.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-4)
    assert "bytes:\\xc3" in scores.tokens
    for token, offset, top in list(zip(scores.tokens, scores.text_offset, scores.top_logprobs, strict=True))[
        1:
    ]:
        assert token.startswith("bytes:") or text.startswith(token, offset)
        assert token in top
        assert len(top) in (2, 3)

    request = {"model": "tiny", "prompt": text, "echo": True, "logprobs": 1, "seed": 1}
    whole = server.client.completions.create(**request).choices[0]
    parts = [chunk.choices[0] for chunk in server.client.completions.create(**request, stream=True)]
    assert "".join(part.text for part in parts) == whole.text
    assert [offset for part in parts for offset in part.logprobs.text_offset] == whole.logprobs.text_offset


def test_chat_logprobs_carry_each_token_s_bytes(server):
    request = {"max_completion_tokens": 50, "seed": 3, "logit_bias": dict.fromkeys("012", -100)}
    (choice,) = server.client.chat.completions.create(
        model="tiny", messages=HELLO, logprobs=True, top_logprobs=4, **request
    ).choices
    assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [4] * 50
    assert (
        b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode(errors="replace")
        == choice.message.content
    )


def test_several_prompts_and_choices(server):
    reply = server.client.completions.create(
        model="tiny", prompt=[[5, 6], [7, 8, 9]], n=2, seed=4, extra_body=ENDLESS
    )
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert len({choice.text for choice in reply.choices}) == 4
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 64)


def test_concurrent_requests_get_their_own_answers(server):
    def complete(number):
        prompt = tiny.prompt(5 + 9 * number, number)
        return (
            server.client.completions.create(model="tiny", prompt=prompt, max_tokens=40, temperature=0)
            .choices[0]
            .text
        )

    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(complete, range(24))) == list(map(complete, range(24)))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"prompt": [5] * 512}, "512 tokens leave no room"),
        ({"prompt": "word " * 300_000}, "more tokens than the limit of 512"),
        ({"prompt": [5] * 500, "max_tokens": 13}, "at most 12"),
        ({"prompt": [523]}, "Token id 523 in prompt"),
        ({"prompt": [4, -1]}, "Token id -1"),
        ({"prompt": [10**30]}, "outside the vocabulary"),
        ({"prompt": [1.5]}, "prompt[0]: input should be a valid integer"),
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": None}, "prompt: field required"),
        ({"prompt": "\ud800 is half a pair"}, "surrogate"),
        ({"stop": ["a"] * 65}, "stop must be a collection of at most 64"),
        ({"\ud800": 1}, "not valid JSON"),
        ({"temperature": -1}, "temperature must be a number from 0"),
        ({"temperature": "nan"}, "temperature must be"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": 2**70}, "top_k"),
        ({"seed": 2**70}, "seed"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": "many"}, "max_tokens: input should be a valid integer"),
        ({"logprobs": 21}, "logprobs"),
        ({"n": 0}, "n: input should be greater"),
        ({"prompt": ["a"] * 600, "n": 2}, "1024 choices"),
        ({"logit_bias": {"600": 1}}, "Token id 600 in logit_bias"),
        ({"logit_bias": {"6": 101}}, "logit_bias must be"),
        ({"stop_token_ids": [999]}, "Token id 999 in stop_token_ids"),
        ({"logit_bias": dict.fromkeys(range(5000), 1)}, "logit_bias must be a mapping of at most 4096"),
        ({"logprobs": False}, "logprobs: input should be a valid integer"),
        ({"prompt": [5] * 400, "n": 300, "echo": True, "logprobs": 20}, "log-probabilities, and the limit"),
        ({"messages": HELLO * 9000}, "at most 8192"),
        ({"best_of": 3}, "'best_of' is not supported"),
        ({"messages": []}, "must not be empty"),
        ({"messages": [{"role": "user"}]}, "content must be text"),
        ({"messages": [{"role": "boss", "content": "a"}]}, "messages[0].role: input should be 'system'"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0].image_url: field required",
        ),
        ({"messages": HELLO, "tools": [{"type": "function"}]}, "tools[0].function: field required"),
        (
            {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f"}}]},
            "does not show it tools",
        ),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
                ]
            },
            "takes no images",
        ),
        ({"messages": HELLO, "reasoning_effort": "high"}, "no levels of reasoning effort"),
        (
            {"messages": HELLO, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
            "cannot set 'chat_template'",
        ),
        ({"messages": HELLO, "chat_template_kwargs": {"eos_token": "x"}}, "cannot set 'eos_token'"),
        (calls(2, [[]] * 40_000), "arguments holds more than 65,536 lists"),
        (
            {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f"}}] * 513},
            "at most 512",
        ),
        ({"guided_regex": "(a"}, "unclosed group"),
        ({"guided_regex": "(" * 20_000 + ")" * 20_000}, "cannot be used"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "more than one way"),
        ({"guided_regex": "a", "ignore_eos": True}, "cannot ignore_eos"),
        ({"guided_choice": []}, "one or more strings"),
        ({"guided_json": "{"}, "The schema is not valid JSON"),
        ({"guided_json": {"type": "thing"}}, "Invalid type: thing"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"guided_json": {"enum": ["x" * 100] * 3000}}, "larger than 256 KiB"),
        ({"guided_json": REFERENCES}, "cannot be used"),
        ({"prompt": [[]] * 140_000}, "more than 65,536 lists and objects"),
        ({"prompt": [1] * 2_100_000}, "more than 2,097,152 values"),
        (
            {"messages": HELLO, "response_format": {"type": "json_schema"}},
            "do not suit its type",
        ),
        (b'{"prompt": ', "not valid JSON"),
        (b"[1]", "JSON object"),
        (b"[" * 100_000, "nested more than 64 deep"),
        (b"\xff\xfe\xfd", "body"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_bad_input_gets_a_400_and_the_server_lives_on(server, body, words):
    chat = isinstance(body, dict) and "messages" in body
    body = {"prompt": "a"} | body if isinstance(body, dict) and not chat else body
    status, reply = call(server, "/v1/chat/completions" if chat else "/v1/completions", body)
    assert status == 400
    assert words in reply["error"]["message"]
    assert (
        call(server, "/v1/completions", {"prompt": "a", "max_tokens": 1, "best_of": 1, "user": "me"})[0]
        == 200
    )


def test_many_choices_leave_room_for_another_request(server):
    request = {"model": "tiny", "prompt": "a", "extra_body": ENDLESS}
    with server.client.completions.create(**request, n=600, max_tokens=100, stream=True) as chunks:
        running = set()
        for chunk in chunks:
            if chunk.choices[0].finish_reason:
                break
            running.add(chunk.choices[0].index)
    assert running == set(range(128))


def test_a_body_past_the_limit_is_refused(server):
    with pytest.raises(openai.APIStatusError, match="32 MiB") as refused:
        server.client.completions.create(model="tiny", prompt="a" * 33 * 2**20)
    assert refused.value.status_code == 413


def test_bench_serve_counts_what_it_asked_for(server):
    load = (
        "--requests 6 --concurrency 3 --prompt-tokens 20 --output-tokens 9 --shared-prefix 5 --vocabulary 500"
    )
    done = mortice("bench", "serve", "--url", server.url, "--api-key", "key", "--json", *load.split())
    figures = json.loads(done.stdout)
    assert (figures["requests"], figures["prompt_tokens"], figures["output_tokens"]) == (6, 150, 54)
    assert (
        figures["time_to_first_token_ms"].keys()
        == figures["time_per_output_token_ms"].keys()
        == {"median", "p99"}
    )


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_gives_up_its_place(tmp_path, stream):
    """With one place, the second request could not otherwise start for a million tokens."""
    tiny.make(tmp_path, max_position_embeddings=2**20)
    with serving(tmp_path, tmp_path, "--max-sequences", 1, "--dtype", "bfloat16") as server:
        impatient = server.client.with_options(timeout=1).completions
        request = {"model": "tiny", "prompt": "a", "max_tokens": 10**6, "extra_body": ENDLESS}
        if stream:
            with impatient.create(**request, stream=True) as chunks:
                next(chunks)
        else:
            with pytest.raises(openai.APITimeoutError):
                impatient.create(**request)
        assert (
            server.client.completions.create(
                model="tiny", prompt="a", extra_body=ENDLESS
            ).usage.completion_tokens
            == 16
        )


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_health_is_503_until_warm_and_no_engine_outlives_the_server(tmp_path, tiny_llama, ending):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with serving(tmp_path, tiny_llama[0], "--port", port, wait=False) as server:
        (engine,) = wait_until(psutil.Process(server.process.pid).children)
        engine.suspend()
        server.url = f"http://127.0.0.1:{port}"
        assert call(server, "/health")[0] == call(server, "/v1/completions", {"prompt": "a"})[0] == 503
        assert call(server, "/live")[0] == 200
        engine.resume()
        if ending != signal.SIGINT:  # Ctrl-C comes in the middle of start-up
            assert call(server.wait(), "/health")[0] == 200
        if ending == signal.SIGTERM:
            engine.suspend()
            chunks = server.client.completions.create(
                model="tiny", prompt="a", stream=True, extra_body=ENDLESS
            )
        server.process.send_signal(ending)
        if ending == signal.SIGTERM:  # it stops listening, and finishes what it has
            wait_until(lambda: not listens(port))
            engine.resume()
            assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 15 + ["length"]
        server.process.wait(30)
        wait_until(lambda: not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE)
        assert "Traceback" not in server.log
