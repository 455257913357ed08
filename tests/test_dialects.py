"""Each dialect, and constrained output, through real clients on a real engine."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import huggingface_hub
import jsonschema
import openai
import pydantic
import pytest
import requests
import text_generation
from prometheus_client.parser import text_string_to_metric_families
from text_generation.types import Grammar

import chat_model
import manual
import tiny
from live import serving, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")  # TGI's client
KEY = {"Authorization": "Bearer key"}
TEXT = "The value of the expression"
ASK = [{"role": "user", "content": "Hello"}]


class Order(pydantic.BaseModel, extra="forbid"):
    size: Literal["small", "large"]
    count: int = pydantic.Field(ge=1, le=99)
    note: str = pydantic.Field(max_length=8)


SCHEMA = Order.model_json_schema()
SCHEMAS = [
    SCHEMA,
    {
        "type": "array",
        "items": {"type": "number", "minimum": -2.5, "maximum": 7, "multipleOf": 0.5},
        "maxItems": 4,
    },
    {"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"},
    {"anyOf": [{"type": "null"}, {"type": "string", "format": "date"}, {"const": {"é": ["日"]}}]},
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dialects")
    model, tokenizer = chat_model.make(folder), chat_model.tokenizer()
    with serving(folder, folder, "--api-key", "key", "--max-input-tokens", 1500) as server:
        server.prompt, server.greedy = tokenizer.encode(TEXT), []
        for _ in range(8):
            server.scores = tiny.logprobs_after(model, server.prompt + server.greedy)
            server.greedy.append(int(server.scores[-1].argmax()))
        server.text = tokenizer.decode(server.greedy, skip_special_tokens=True)
        server.scores = server.scores[range(len(server.scores)), server.prompt[1:] + server.greedy].tolist()
        server.anthropic = anthropic.Anthropic(base_url=server.url, api_key="key", max_retries=0)
        yield server
        assert "Traceback" not in server.log


def post(server, path, **body):
    return requests.post(server.url + path, json=body, headers=KEY, timeout=120)


def get(server, path):
    return requests.get(server.url + path, headers=KEY, timeout=120)


def figures(server):
    families = text_string_to_metric_families(get(server, "/metrics").text)
    return {
        ":".join([sample.name.removeprefix("mortice_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def test_the_key_guards_every_route_but_the_health_checks(server):
    paths = get(server, "/openapi.json").json()["paths"]
    unlocked = {
        path
        for path, methods in paths.items()
        for method in methods
        if requests.request(method, server.url + path).status_code != 401
    }
    assert unlocked == {"/health", "/ping", "/live", "/health_generate"}
    assert {requests.get(server.url + path).status_code for path in unlocked} == {200}
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        server.anthropic.with_options(api_key="kez").messages.count_tokens(model="tiny", messages=ASK)


def test_the_manual_s_examples(server):
    def run(code, **names):
        swaps = {"http://127.0.0.1:8000": server.url, '"unused"': '"key"', manual.MODEL: "tiny"}
        exec(manual.swapped(code, swaps), names)
        return names["reply"]

    assert run(manual.examples("api.md")[0]).usage.completion_tokens
    assert run(*manual.examples("dialects.md")).usage.output_tokens
    names = {"client": server.client, "model": "tiny", "messages": ASK, "SomePydanticModel": Order}
    assert run(*manual.examples("tools.md"), **names).choices[0].text in (" Yes", " No")


def test_tgi_s_client(server):
    client = text_generation.Client(server.url, headers=KEY, timeout=120)
    reply = client.generate(TEXT, max_new_tokens=8, decoder_input_details=True, top_n_tokens=2)
    details, tokens = reply.details, reply.details.prefill + reply.details.tokens
    assert (reply.generated_text, details.finish_reason, details.seed) == (server.text, "length", None)
    assert [token.id for token in tokens] == server.prompt + server.greedy
    assert [token.logprob for token in tokens[1:]] == pytest.approx(server.scores, abs=1e-4)
    assert [top[0].id for top in details.top_tokens] == server.greedy

    reasons = set()
    for seed in range(6):
        request = {"do_sample": True, "seed": seed, "max_new_tokens": 40, "stop_sequences": ["ion", "e t"]}
        whole, events = client.generate(TEXT, **request), list(client.generate_stream(TEXT, **request))
        assert [event.token.text for event in events] == [token.text for token in whole.details.tokens]
        joined = "".join(event.token.text for event in events if not event.token.special)
        assert joined == events[-1].generated_text == whole.generated_text
        assert (whole.details.finish_reason == "stop_sequence") == joined.endswith(("ion", "e t"))
        reasons.add(events[-1].details.finish_reason)
    assert {"stop_sequence", "length"} <= reasons

    best = client.generate(TEXT, do_sample=True, best_of=3, max_new_tokens=4).details
    totals = [sum(t.logprob for t in one.tokens) / len(one.tokens) for one in (best, *best.best_of_sequences)]
    assert totals == sorted(totals, reverse=True) and len(totals) == 3
    cut = client.generate("x " * 5000 + TEXT, truncate=3, decoder_input_details=True, max_new_tokens=1)
    assert [token.id for token in cut.details.prefill] == server.prompt[-3:]
    assert client.generate(TEXT, max_new_tokens=8, return_full_text=True).generated_text == TEXT + server.text
    for bad, words in (
        ({"typical_p": 0.5}, "'typical_p' is not supported"),
        ({"max_new_tokens": 9999}, "exceed"),
    ):
        with pytest.raises(text_generation.errors.ValidationError, match=words):
            client.generate(TEXT, **bad)
    with pytest.raises(text_generation.errors.ValidationError, match="the limit is 1500"):
        client.generate("é" * 800)


def test_huggingface_hub_s_client(server):
    client = huggingface_hub.InferenceClient(f"{server.url}/generate", token="key")
    assert client.text_generation(TEXT, max_new_tokens=8) == server.text
    client = huggingface_hub.InferenceClient(server.url, token="key")
    assert "".join(client.text_generation(TEXT, max_new_tokens=8, stream=True)) == server.text
    reply = client.text_generation(TEXT, max_new_tokens=8, details=True)
    assert (reply.generated_text, reply.details.generated_tokens) == (TEXT + server.text, 8)
    assert (
        huggingface_hub.InferenceClient(server.url, provider="hf-inference", token="key").get_endpoint_info()[
            "max_input_tokens"
        ]
        == 1500
    )
    with pytest.raises(huggingface_hub.errors.ValidationError, match="watermark"):
        client.text_generation(TEXT, watermark=True)
    whole = client.chat_completion(ASK, seed=1, max_tokens=9).choices[0].message.content
    chunks = client.chat_completion(ASK, seed=1, max_tokens=9, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole


def test_sglang_s_routes(server):
    request = {"sampling_params": {"temperature": 0, "max_new_tokens": 8}}
    reply = post(server, "/generate", text=TEXT, return_logprob=True, logprob_start_len=0, **request).json()
    meta = reply["meta_info"]
    assert (reply["text"], reply["output_ids"]) == (server.text, server.greedy)
    assert meta["finish_reason"] == {"type": "length", "length": 8}
    scores, ids, _ = zip(*meta["input_token_logprobs"], *meta["output_token_logprobs"], strict=True)
    assert (list(ids), scores[0]) == (server.prompt + server.greedy, None)
    assert scores[1:] == pytest.approx(server.scores, abs=1e-4)

    batch = post(server, "/generate", input_ids=[server.prompt] * 2, **request).json()
    assert [one["text"] for one in batch] == [server.text] * 2
    *events, done = post(server, "/generate", text=TEXT, stream=True, **request).content.split(b"\n\n")[:-1]
    texts = [json.loads(event.removeprefix(b"data: "))["text"] for event in events]
    assert (texts[-1], done) == (server.text, b"data: [DONE]")
    assert all(map(server.text.startswith, texts))

    stopped = post(
        server,
        "/generate",
        text=TEXT,
        sampling_params={"temperature": 0, "stop_token_ids": server.greedy[:1]},
    )
    assert stopped.json()["meta_info"]["finish_reason"] == {"type": "stop", "matched": server.greedy[0]}
    refused = post(server, "/generate", text=TEXT, sampling_params={"min_new_tokens": 5})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "sampling_params")
    assert get(server, "/get_model_info").json()["is_generation"]


def test_tokens_in_and_out(server):
    assert post(server, "/tokenize", prompt=TEXT).json()["tokens"] == server.prompt
    assert "".join(token["text"] for token in post(server, "/tokenize", inputs=TEXT).json()) == TEXT
    ids = post(server, "/tokenize", messages=ASK).json()["tokens"]
    assert ids == chat_model.tokenizer().apply_chat_template(
        ASK, add_generation_prompt=True, return_dict=False
    )
    assert post(server, "/detokenize", tokens=server.prompt).json() == {"prompt": TEXT}
    assert "outside the vocabulary" in post(server, "/detokenize", tokens=[523]).text


def test_anthropic_s_max_tokens_may_exceed_the_context(server):
    long = [{"role": "user", "content": "é" * 700}]
    reply = server.anthropic.messages.create(
        model="tiny", messages=long, max_tokens=8000, extra_body={"temperature": 0}
    )
    usage = reply.usage
    assert (reply.stop_reason, usage.input_tokens + usage.output_tokens) == (
        "model_context_window_exceeded",
        2048,
    )


def test_salts_keep_prefixes_apart_and_a_flush_forgets_them(server):
    def cached(salt):
        reply = post(server, "/v1/completions", prompt=tiny.prompt(70), max_tokens=1, cache_salt=salt)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in ("a", "b", None, "a", None)] == [0, 0, 0, 64, 64]
    post(server, "/flush_cache").raise_for_status()
    assert cached("a") == 0


def test_metrics_follow_requests_and_a_client_that_leaves_frees_its_pages(server):
    before = figures(server)
    for _ in range(2):
        post(server, "/v1/completions", prompt=tiny.prompt(40, 1), max_tokens=5, ignore_eos=True)
    change = {name: value - before.get(name, 0) for name, value in figures(server).items()}
    expected = {
        "prompt_tokens_total": 80,
        "prefix_cache_hit_tokens_total": 32,
        "generation_tokens_total": 10,
        "requests_finished_total:length": 2,
        "time_to_first_token_seconds_count": 2,
        "http_requests_total:/v1/completions:200": 2,
    }
    assert {name: change[name] for name in expected} == expected
    assert before["attention_plugin_info:tiny:numba"] == before["ready"] == 1

    request = {"model": "tiny", "prompt": "a", "n": 8, "max_tokens": 2000, "extra_body": {"ignore_eos": True}}
    with server.client.completions.create(**request, stream=True):
        wait_until(
            lambda: (now := figures(server))["requests_running"] == 8 and now["kv_cache_usage_ratio"] > 0
        )
    wait_until(lambda: figures(server)["kv_cache_usage_ratio"] == 0)
    assert (
        figures(server)["requests_finished_total:abort"] - before.get("requests_finished_total:abort", 0) == 8
    )


def test_sampled_replies_follow_their_constraints(server):
    def texts(**constraint):
        reply = post(server, "/v1/completions", prompt="a", n=6, seed=0, max_tokens=200, **constraint).json()
        assert {choice["finish_reason"] for choice in reply["choices"]} == {"stop"}
        return [choice["text"] for choice in reply["choices"]]

    with ThreadPoolExecutor() as pool:
        for schema, replies in zip(
            SCHEMAS, pool.map(lambda one: texts(guided_json=one), SCHEMAS), strict=True
        ):
            for reply in replies:
                jsonschema.validate(json.loads(reply), schema)
    assert all(re.fullmatch(r" [a-c/]{3}\n\d", text) for text in texts(regex=r" [a-c/]{3}\n[0-9]"))
    options = ["yes", "yes, but", 'a "b"', "日本"]
    assert set(texts(structured_outputs={"choice": options})) <= set(options)


def test_each_client_gets_its_structured_output(server):
    request = {"model": "tiny", "reasoning_effort": "none", "seed": 1}
    assert (
        server.client.chat.completions.parse(messages=ASK, response_format=Order, **request)
        .choices[0]
        .message.parsed
    )
    assert server.client.responses.parse(
        model="tiny", input="Hi", text_format=Order, reasoning={"effort": "none"}
    ).output_parsed
    reply = server.anthropic.messages.create(
        model="tiny",
        messages=ASK,
        max_tokens=200,
        thinking={"type": "enabled", "budget_tokens": 12},
        output_config={"format": {"type": "json_schema", "schema": SCHEMA}},
        extra_body={"seed": 1},
    )
    assert [block.type for block in reply.content] == ["thinking", "text"]
    assert reply.usage.output_tokens <= 12 + 4 + len(reply.content[1].text.encode())
    Order.model_validate_json(reply.content[1].text)
    tgi = text_generation.Client(server.url, headers=KEY, timeout=120)
    Order.model_validate_json(
        tgi.generate("a", max_new_tokens=200, grammar=Grammar(type="json", value=SCHEMA)).generated_text
    )
    hub, form = huggingface_hub.InferenceClient(server.url, token="key"), {"name": "order", "schema": SCHEMA}
    reply = hub.chat_completion(
        ASK,
        response_format={"type": "json_schema", "json_schema": form},
        extra_body={"reasoning_effort": "none"},
    )
    Order.model_validate_json(reply.choices[0].message.content)


def test_required_and_named_tools_are_called_with_valid_arguments(server):
    tools = [openai.pydantic_function_tool(Order, name=name) for name in ("buy", "sell")]
    request = {
        "model": "tiny",
        "messages": ASK,
        "tools": tools,
        "n": 4,
        "seed": 0,
        "reasoning_effort": "none",
    }
    request["logit_bias"] = {chat_model.EOS: 100}  # or a random model goes on calling
    for choice, names in (
        ("required", {"buy", "sell"}),
        ({"type": "function", "function": {"name": "sell"}}, {"sell"}),
    ):
        for one in server.client.chat.completions.parse(tool_choice=choice, **request).choices:
            assert (one.finish_reason, one.message.content) == ("tool_calls", None)
            assert {call.function.name for call in one.message.tool_calls} <= names
            assert all(call.function.parsed_arguments for call in one.message.tool_calls)


def test_a_constrained_stream_goes_on_in_a_new_engine(server):
    request = {
        "model": "tiny",
        "prompt": "a",
        "seed": 2,
        "max_tokens": 2000,
        "extra_body": {"regex": "([a-z][0-9]){700}"},
    }
    with server.client.completions.create(**request, stream=True) as chunks:
        text = next(chunks).choices[0].text
        server.engine.kill()
        text += "".join(chunk.choices[0].text for chunk in chunks)
    assert re.fullmatch("([a-z][0-9]){700}", text)
    assert figures(server)["engine_restarts_total"] == 1
    assert "Starting another for 1 requests" in server.log
