"""Prometheus metrics, for the whole process."""

import time
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from mortice.engine.messages import Progress, Request

SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2.5, 5)]
TOKENS = [4**power for power in range(11)]
registry = CollectorRegistry()
ProcessCollector(registry=registry)


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(name, meaning, labels, "mortice", registry=registry)


def _gauge(name: str, meaning: str, *labels: str) -> Gauge:
    return Gauge(name, meaning, labels, "mortice", registry=registry)


def _histogram(name: str, meaning: str, buckets: list[float] | list[int]) -> Histogram:
    return Histogram(name, meaning, (), "mortice", registry=registry, buckets=buckets)


ready = _gauge("ready", "1 while a warm engine serves")
plugin = _gauge("attention_plugin_info", "1 for each plugin in use", "plugin", "model_name")
running = _gauge("requests_running", "Choices in the engine's batch")
waiting = _gauge("requests_waiting", "Choices that wait for a place in the batch")
cache_usage = _gauge("kv_cache_usage_ratio", "The share of pages that live requests hold")
http_requests = _counter("http_requests", "HTTP requests", "route", "status")
finished = _counter("requests_finished", "Choices that have ended", "reason")
prompt_tokens = _counter("prompt_tokens", "Prompt tokens, cached or not")
cached_tokens = _counter("prefix_cache_hit_tokens", "Prompt tokens that came from the prefix cache")
generation_tokens = _counter("generation_tokens", "Output tokens")
preemptions = _counter("preemptions", "Choices set back for want of pages")
restarts = _counter("engine_restarts", "Engines lost under load")
failovers = _counter("failovers", "Restarts that changed the attention plugin")
first_token = _histogram("time_to_first_token_seconds", "From submission, the queue included", SECONDS)
per_token = _histogram("time_per_output_token_seconds", "Each choice's mean after its first token", SECONDS)
duration = _histogram("request_duration_seconds", "From submission to the last token", SECONDS)
prompt_length = _histogram("request_prompt_tokens", "Each choice's prompt", TOKENS)
output_length = _histogram("request_generation_tokens", "Each choice's output", TOKENS)


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0


class Timing:
    """One choice's way through the engine."""

    def __init__(self) -> None:
        self._submitted = self._first = self._latest = time.monotonic()
        self._started, self._tokens = False, 0

    def advance(self, request: Request, progress: Progress) -> None:
        self._latest = time.monotonic()
        if not self._started:
            self._started = True
            prompt_tokens.inc(len(request.prompt))
            prompt_length.observe(len(request.prompt))
            cached_tokens.inc(progress.cached_tokens)
        if progress.token is not None:
            self._tokens += 1
            if self._tokens == 1:
                self._first = self._latest
                first_token.observe(self._first - self._submitted)

    def end(self, reason: str) -> None:
        finished.labels(reason).inc()
        if reason in ("stop", "length"):
            duration.observe(self._latest - self._submitted)
            output_length.observe(self._tokens)
            if self._tokens > 1:
                per_token.observe((self._latest - self._first) / (self._tokens - 1))
