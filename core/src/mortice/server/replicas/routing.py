"""Sends a request to the replica that has seen the most of its beginning, unless that one is too busy."""

from collections import OrderedDict
from hashlib import blake2b
from typing import Any

import msgspec
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

PROMPT_FIELDS = (
    *("cache_salt", "tools", "system", "instructions"),
    *("messages", "prompt", "input", "inputs", "text", "input_ids"),
)
"""Of every dialect, in the order in which they reach the model."""
BLOCK_BYTES = 256
BLOCKS_A_REQUEST = 1024
BLOCKS_A_REPLICA = 2**16
SLACK_REQUESTS, SLACK_RATIO = 8, 1.25
"""How far past the idlest replica's load another is still worth its cache."""

_prompt = msgspec.json.Decoder(
    msgspec.defstruct("Prompt", [(name, msgspec.Raw, msgspec.Raw()) for name in PROMPT_FIELDS])
)


def prefix_blocks(body: bytes) -> list[bytes]:
    """A hash of each longer and longer beginning of the prompt's JSON. Nothing is tokenised."""
    try:
        text = b"".join(msgspec.structs.astuple(_prompt.decode(body)))[: BLOCK_BYTES * BLOCKS_A_REQUEST]
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return []  # any replica can say what is wrong with it
    running, blocks = blake2b(digest_size=8), []
    for end in range(BLOCK_BYTES, len(text) + 1, BLOCK_BYTES):
        running.update(text[end - BLOCK_BYTES : end])
        blocks.append(running.digest())
    return blocks


class Placement:
    """What was last sent to each replica, and so is likely to be in its cache."""

    def __init__(self) -> None:
        self._sent: dict[str, OrderedDict[bytes, None]] = {}

    def rank(self, blocks: list[bytes], loads: dict[str, int]) -> list[str]:
        """The replicas in `loads`, best first. Any others are forgotten."""
        self._sent = {name: self._sent.get(name, OrderedDict()) for name in loads}
        limit = SLACK_REQUESTS + SLACK_RATIO * min(loads.values())

        def cost(name: str) -> tuple[bool, int, int, bytes]:
            sent = self._sent[name]
            shared = next((i for i, block in enumerate(blocks) if block not in sent), len(blocks))
            # A new prefix goes by its hash and not by load, so that every gateway picks the same replica.
            load = 0 if blocks and not shared else loads[name]
            return (
                loads[name] > limit,
                -shared,
                load,
                blake2b(b"".join([*blocks[:1], name.encode()])).digest(),
            )

        return sorted(loads, key=cost)

    def record(self, name: str, blocks: list[bytes]) -> None:
        sent = self._sent.setdefault(name, OrderedDict())
        for block in reversed(blocks):  # a prompt's end is forgotten before its beginning
            sent[block] = None
            sent.move_to_end(block)
        while len(sent) > BLOCKS_A_REPLICA:
            sent.popitem(last=False)


class PrefixRouter(RequestRouter):
    queue_len_response_deadline_s = 2.0
    """With Ray's own tenth of a second, a replica that is busy for a moment loses its prefixes to another."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._placement = Placement()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Ray takes the first rank that has a replica which answers and has room."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        loads = {
            name: self.replica_queue_len_cache.get(one.replica_id) or 0 for name, one in replicas.items()
        }
        return [[replicas[name]] for name in self._placement.rank(pending_request.kwargs["blocks"], loads)]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        self._placement.record(replica_id.unique_id, pending_request.kwargs.get("blocks", []))
