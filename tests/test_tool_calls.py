"""Reasoning and tool calls through each dialect's own client, on a scripted engine."""

import json

import anthropic
import openai
import pytest
import requests
from huggingface_hub import InferenceClient
from huggingface_hub.errors import GenerationError
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from chat_model import FATAL, scripted_server, tokenizer

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Tell it.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ASK = [{"role": "user", "content": "Rain?"}]
THOUGHT = "<think>\nTwo cities.\n</think>"
CITIES = [{"city": "Zürich </tool_call>"}, {"city": "東京"}]
SCRIPT = f"{THOUGHT}\n\nOne moment.\n" + "\n".join(
    f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': city}, ensure_ascii=False)}\n</tool_call>"
    for city in CITIES
)
SECOND_PROMPT = (
    f"<|turn|>tools\n{json.dumps(TOOLS)}<|end|><|turn|>system\nBe brief.<|end|><|turn|>user\nRain?<|end|>"
    "<|turn|>assistant\n<think>Two cities.</think>One moment."
    + "".join(
        f"<tool_call>{json.dumps({'name': 'weather', 'arguments': city}, ensure_ascii=False)}</tool_call>"
        for city in CITIES
    )
    + "<|end|><|turn|>tool\nWet<|end|><|turn|>tool\nWet<|end|><|turn|>assistant\n"
)
"""What every dialect must make of the reply and its results, once the client sends them back."""


def length(text):
    return len(tokenizer().encode(text))


@pytest.fixture(scope="module")
def running():
    with scripted_server() as server:
        server.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0)
        server.anthropic = anthropic.Anthropic(base_url=server.url, api_key="key", max_retries=0)
        yield server


@pytest.fixture
def server(running):
    running.engine.script = SCRIPT
    return running


@pytest.mark.parametrize("streamed", [False, True])
def test_chat_completions(server, streamed):
    completions, request = server.openai.chat.completions, {"model": "tiny", "tools": TOOLS}
    if streamed:
        with completions.stream(messages=ASK, stream_options={"include_usage": True}, **request) as stream:
            chunks = [
                ChatCompletionChunk.model_validate(e.chunk.to_dict()) for e in stream if e.type == "chunk"
            ]
            reply = stream.get_final_completion()
        assert sum(bool(chunk.choices and chunk.choices[0].delta.tool_calls) for chunk in chunks) > 20
    else:
        reply = ChatCompletion.model_validate(completions.create(messages=ASK, **request).to_dict())
    (choice,), message = reply.choices, reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("Two cities.", "One moment.")
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == CITIES
    assert len({call.id for call in message.tool_calls}) == 2
    assert (choice.finish_reason, reply.usage.completion_tokens) == ("tool_calls", length(SCRIPT) + 1)
    assert reply.usage.completion_tokens_details.reasoning_tokens == length(THOUGHT)

    results = [{"role": "tool", "tool_call_id": call.id, "content": "Wet"} for call in message.tool_calls]
    completions.create(
        messages=[{"role": "developer", "content": "Be brief."}, *ASK, message, *results], **request
    )
    assert server.engine.prompt == SECOND_PROMPT


def test_what_limits_calls(server):
    def choice(**request):
        return server.openai.chat.completions.create(
            model="tiny", messages=ASK, tools=TOOLS, **request
        ).choices[0]

    assert len(choice(parallel_tool_calls=False).message.tool_calls) == 1
    unparsed = choice(tool_choice="none")
    assert (unparsed.message.tool_calls, unparsed.finish_reason) == (None, "stop")
    assert "weather" not in server.engine.prompt
    assert choice(max_tokens=length(SCRIPT) - 6).finish_reason == "length"
    server.engine.script = "Hi"
    assert choice(reasoning_effort="none").message.content == "Hi"
    assert server.engine.prompt.endswith("<think></think>")
    assert choice(extra_body={"chat_template_kwargs": {"enable_thinking": True}}).message.reasoning == "Hi"
    with pytest.raises(openai.BadRequestError, match="not in tools"):
        choice(tool_choice={"type": "function", "function": {"name": "other"}})


@pytest.mark.parametrize(
    ("form", "script"),
    [
        ("mistral", '[TOOL_CALLS][{"name": "weather", "arguments": {}}]'),
        ("llama", '<|python_tag|>{"name": "weather", "parameters": {}}'),
    ],
)
def test_markers_that_are_special_tokens(form, script):
    with scripted_server(tool_format=form) as server:
        server.engine.script = script
        message = InferenceClient(base_url=server.url).chat_completion(ASK, tools=TOOLS).choices[0].message
    assert (message.content, [call.function.name for call in message.tool_calls]) == (None, ["weather"])


@pytest.mark.parametrize("streamed", [False, True])
def test_responses(server, streamed):
    responses, request = (
        server.openai.responses,
        {"model": "tiny", "tools": [{"type": "function", **FUNCTION}]},
    )
    if streamed:
        events = [e.to_dict() for e in responses.create(input="Rain?", stream=True, **request)]
        TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        joined = ["".join(e.get("delta", "") for e in events if e.get("output_index") == i) for i in range(4)]
        assert joined == [
            "Two cities.",
            "One moment.",
            *(json.dumps(one, ensure_ascii=False) for one in CITIES),
        ]
        with responses.stream(input="Rain?", **request) as stream:
            reply = stream.get_final_response()
    else:
        reply = Response.model_validate(responses.create(input="Rain?", **request).to_dict())
    thought, _, *calls = reply.output
    assert (thought.content[0].text, reply.output_text, reply.status) == (
        "Two cities.",
        "One moment.",
        "completed",
    )
    assert [json.loads(call.arguments) for call in calls] == CITIES
    assert reply.usage.output_tokens_details.reasoning_tokens == length(THOUGHT)

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Wet"} for call in calls]
    cut = responses.create(
        input=[*ASK, *reply.output, *results], instructions="Be brief.", max_output_tokens=3, **request
    )
    assert server.engine.prompt == SECOND_PROMPT
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    with pytest.raises(openai.BadRequestError, match="No responses are stored"):
        responses.create(input="And?", previous_response_id=reply.id, **request)


@pytest.mark.parametrize("streamed", [False, True])
def test_anthropic_messages(server, streamed):
    messages = server.anthropic.messages
    request = {
        "model": "tiny",
        "tools": [{"name": "weather", "description": "Tell it.", "input_schema": SCHEMA}],
    }

    def ask(**more):
        more = request | {"messages": ASK, "max_tokens": 500} | more
        if not streamed:
            return anthropic.types.Message.model_validate(messages.create(**more).to_dict())
        with messages.stream(**more) as stream:
            return stream.get_final_message()

    reply = ask()
    thought, text, *calls = reply.content
    assert (thought.thinking, text.text, [call.input for call in calls]) == (
        "Two cities.",
        "One moment.",
        CITIES,
    )
    assert (reply.stop_reason, reply.usage.output_tokens) == ("tool_use", length(SCRIPT) + 1)
    assert reply.usage.input_tokens == messages.count_tokens(messages=ASK, **request).input_tokens

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Wet"} for call in calls]
    history = [*ASK, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    stopped = ask(messages=history, system="Be brief.", stop_sequences=["moment"])
    assert server.engine.prompt == SECOND_PROMPT
    assert (stopped.content[-1].text, stopped.stop_reason, stopped.stop_sequence) == (
        "One ",
        "stop_sequence",
        "moment",
    )

    cut = ask(max_tokens=length(SCRIPT) - 6)
    assert ([block.type for block in cut.content], cut.stop_reason) == (
        ["thinking", "text", "tool_use", "text"],
        "max_tokens",
    )
    ask(messages=[*ASK, *ASK, {"role": "assistant", "content": "It is"}])
    assert server.engine.prompt.endswith("user\nRain?\nRain?<|end|><|turn|>assistant\nIt is")


def test_a_stream_that_fails_says_so_in_its_client_s_way(server):
    server.engine.script, ask = FATAL, {"model": "tiny", "stream": True}
    doomed, words = [{"role": "user", "content": "Doomed"}], "stopped the engine"
    with pytest.raises(openai.APIError, match=words):
        list(server.openai.chat.completions.create(messages=doomed, **ask))
    with pytest.raises(anthropic.APIStatusError, match=words):
        list(server.anthropic.messages.create(messages=doomed, max_tokens=9, **ask))
    with pytest.raises(GenerationError, match=words):
        list(InferenceClient(server.url).text_generation("Doomed", stream=True))
    *_, last = server.openai.responses.create(input="Doomed", **ask)
    assert last.type == "response.failed" and words in last.response.error.message


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_earlier_reasoning_reaches_the_template_under_either_name(server, name):
    server.engine.script = "Yes"
    messages = [{"role": "assistant", "content": "a", name: "Hm."}, {"role": "user", "content": "b"}]
    assert requests.post(f"{server.url}/v1/chat/completions", json={"messages": messages}).ok
    assert "<think>Hm.</think>a" in server.engine.prompt


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("responses", {"text": {"format": {"type": "text", "schema": {}}}}),
        ("responses", {"text": {"format": {"type": "json_object", "schema": {"required": ["a"]}}}}),
        ("completions", {"response_format": {"type": "json_schema", "json_schema": {}, "value": {}}}),
        ("messages", {"tool_choice": {"type": "auto", "name": "f"}}),
        ("messages", {"thinking": {"budget_tokens": 5}}),
    ],
)
def test_a_field_that_its_type_would_leave_unused_is_refused(server, path, fields):
    body = {
        "responses": {"input": "a"},
        "completions": {"prompt": "a"},
        "messages": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 9},
    }[path]
    reply = requests.post(f"{server.url}/v1/{path}", json=body | fields)
    assert reply.status_code == 400
    assert "type" in reply.json()["error"]["message"]
