"""Queue limits, clients that misbehave, CORS and the log. The engine is scripted."""

import json
import logging
import socket
from contextlib import ExitStack
from unittest.mock import Mock
from urllib.parse import urlsplit

import pytest
import requests

from chat_model import FATAL, scripted_server
from live import wait_until
from mortice.server import app, frontend, logs
from mortice.server.api import call

BODIES = {
    "/v1/completions": {"prompt": "a"},
    "/v1/messages": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1},
    "/generate": {"inputs": "a"},
}


def send(server, body, length=None):
    """Send a request, and read nothing."""
    data, address = json.dumps(body).encode(), urlsplit(server.url)
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.settimeout(60)
    client.connect((address.hostname, address.port))
    head = "POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
    head += f"Content-Length: {length or len(data)}\r\n\r\n"
    client.sendall(head.encode() + data)
    return client


def test_a_full_queue_refuses_in_each_dialect_and_empties_when_clients_leave():
    with scripted_server(max_queue=4) as server:
        server.engine.script = None
        assert "at most 4" in requests.post(f"{server.url}/v1/completions", json={"prompt": "a", "n": 5}).text
        with send(server, {"prompt": "a", "n": 3}), send(server, {"prompt": "a", "stream": True}):
            wait_until(lambda: len(server.engine.requests) == 4)
            refusals = [requests.post(server.url + path, json=body) for path, body in BODIES.items()]
            assert {(reply.status_code, reply.headers["Retry-After"]) for reply in refusals} == {(429, "1")}
            openai, anthropic, tgi = (reply.json() for reply in refusals)
            assert openai["error"]["type"] == anthropic["error"]["type"] == "rate_limit_error"
            assert tgi["error_type"] == "overloaded"
            assert "mortice_requests_waiting 4.0" in requests.get(f"{server.url}/metrics").text
        wait_until(lambda: len(server.engine.aborted) == 4)
        wait_until(lambda: (server.service.places, server.service.held_bytes) == (0, 0))


def test_bodies_that_are_too_large_too_slow_or_too_many(monkeypatch):
    monkeypatch.setattr(call, "MAX_HELD_BYTES", 2**20)
    large = {"prompt": "a", "user": "x" * 2**19}
    with scripted_server() as server, ExitStack() as stalled:
        with send(server, {}, length=2**30) as client:
            assert b" 413 " in client.recv(99)
        for _ in range(2):
            stalled.enter_context(send(server, large, length=2**20))
        wait_until(lambda: server.service.held_bytes > 2**20)
        url = f"{server.url}/v1/completions"
        assert [requests.post(url, json=body).status_code for body in (large, {"prompt": "a"})] == [429, 200]
        stalled.close()
        wait_until(lambda: server.service.held_bytes == 0)
        assert requests.post(url, json=large).status_code == 200
        assert requests.post(
            url, data=(b" " * 2**20 for _ in range(33)), headers={"Content-Type": "application/json"}
        ).status_code in (413, 429)
        assert "may echo" in requests.post(url, json={"prompt": [5] * 10_000, "n": 1000, "echo": True}).text
        monkeypatch.setattr(call, "UPLOAD_SECONDS", 0.05)
        with send(server, {}, length=99) as client:
            assert b" 408 " in client.recv(99)


def test_a_batch_reads_its_schema_once(monkeypatch):
    read, prompts, schema = Mock(wraps=frontend.constraint_of), ["a"] * 50, {"type": "null"}
    monkeypatch.setattr(frontend, "constraint_of", read)
    with scripted_server() as server:
        requests.post(f"{server.url}/v1/completions", json={"prompt": prompts, "json_schema": schema})
        requests.post(
            f"{server.url}/generate", json={"text": prompts, "sampling_params": {"json_schema": schema}}
        )
        assert (read.call_count, sum(bool(one.grammar) for one in server.engine.requests)) == (2, 100)


def test_a_client_that_stops_reading_stalls_no_other():
    with scripted_server() as server:
        server.engine.script = "é" * 25_000  # more events than a socket's buffers hold
        with send(server, {"prompt": "a", "max_tokens": 50_000, "stream": True}):
            wait_until(lambda: server.engine.requests)
            server.engine.script = "Hello"
            reply = requests.post(f"{server.url}/v1/completions", json={"prompt": "a"}, timeout=60)
            assert reply.json()["choices"][0]["text"] == "Hello"
            wait_until(lambda: server.service.places == 1)
        wait_until(lambda: server.service.places == 0)


def test_a_request_that_stops_the_engine_costs_restarts_only_once(caplog):
    with scripted_server() as server:
        url, fatal = f"{server.url}/v1/completions", {"prompt": [FATAL], "n": 8}
        replies = [requests.post(url, json=fatal) for _ in range(20)]
        assert {(reply.status_code, reply.headers["X-Should-Retry"]) for reply in replies} == {(500, "false")}
        assert "stopped the engine each time" in replies[-1].text
        with caplog.at_level(logging.INFO, "mortice"):
            assert "stopped the engine" in requests.post(url, json=fatal | {"stream": True}).text
            wait_until(lambda: "POST /v1/completions 500" in caplog.text)
        assert caplog.text.count("The engine is lost") == 3
        assert requests.post(url, json={"prompt": [5]}).status_code == 200


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux can")
def test_a_client_that_stops_reading_is_dropped(monkeypatch):
    monkeypatch.setattr(app, "UNREAD_SECONDS", 1)
    with scripted_server() as server:
        server.engine.script = "é" * 25_000
        with send(server, {"prompt": "a", "max_tokens": 50_000, "stream": True}):
            wait_until(lambda: server.engine.requests)
            wait_until(lambda: server.service.places == 0, 30)


@pytest.mark.parametrize("origins", ["", "https://App.example/"])
def test_cors_is_off_unless_asked_for(origins):
    with scripted_server(cors_origins=origins, api_key="key") as server:

        def allowed(origin):
            headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            return requests.options(f"{server.url}/v1/completions", headers=headers).headers.get(
                "Access-Control-Allow-Origin"
            )

        assert allowed("https://app.example") == ("https://app.example" if origins else None)
        assert allowed("https://other.example") is None
        # What a page may send with no preflight.
        headers = {"Content-Type": "text/plain", "X-Api-Key": "key"}
        assert (
            requests.post(f"{server.url}/v1/completions", '{"prompt": "a"}', headers=headers).status_code
            == 400
        )


@pytest.mark.parametrize("origins", ["", "https://App.example/"])
def test_with_no_key_only_listed_web_pages_are_served(origins):
    with scripted_server(cors_origins=origins) as server:

        def statuses(headers):
            return {
                requests.get(f"{server.url}/flush_cache", headers=headers).status_code,
                requests.post(
                    f"{server.url}/v1/completions", json={"prompt": "a"}, headers=headers
                ).status_code,
            }

        for headers in (
            {},
            {"Sec-Fetch-Site": "none"},
            {"Origin": "app://notes", "Sec-Fetch-Site": "cross-site"},
        ):
            assert statuses(headers) == {200}
        rebound = {"Origin": "http://other.example", "Host": "other.example"}
        for headers in rebound, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}:
            assert statuses(headers) == {403}
        listed = {"Origin": "https://app.example", "Sec-Fetch-Site": "cross-site"}
        assert statuses(listed) == {200 if origins else 403}


def test_the_json_log_has_request_ids_and_none_of_the_client_s_text(caplog):
    caplog.handler.setFormatter(logs.JsonLines())
    with caplog.at_level(logging.INFO, "mortice"), scripted_server() as server:
        server.engine.script = "secret"
        ids = [
            requests.post(
                server.url + path, json={"prompt": "secret"}, headers={"X-Request-Id": given}
            ).headers["X-Request-Id"]
            for path, given in [("/v1/completions", "trace-1"), ("/secret", "a secret")]
        ]
    lines = [json.loads(line) for line in caplog.text.splitlines()]
    assert [(line["request_id"], line["route"], line["status"]) for line in lines] == [
        ("trace-1", "/v1/completions", 200),
        (ids[1], "other", 404),
    ]
    assert lines[0]["output_tokens"] > 0
    assert "secret" not in caplog.text
