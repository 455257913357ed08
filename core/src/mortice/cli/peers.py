"""The launch flags of vLLM, SGLang and TGI: those that carry over, and what to use for the rest."""

from collections.abc import Callable, Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Alias:
    flag: str
    setting: str
    peers: str
    switch: bool | str | None = None
    """The setting's value, for a flag that takes none."""
    convert: Callable[[str], str] = str
    caveat: str = ""
    """How the meaning differs from the peer's. The user is told."""


def _plugin_name(backend: str) -> str:
    return backend.lower().removeprefix("torch_").removesuffix("_attn")


ALIASES = (
    Alias("--model", "model", "vLLM, SGLang"),
    Alias("--model-id", "model", "TGI"),
    Alias("--model-path", "model", "SGLang"),
    Alias("-tp", "tensor_parallel_size", "vLLM"),
    Alias("--tp", "tensor_parallel_size", "SGLang"),
    Alias("--tp-size", "tensor_parallel_size", "SGLang"),
    Alias("--num-shard", "tensor_parallel_size", "TGI"),
    Alias("--quantize", "quantization", "TGI"),
    Alias("--attention-backend", "attention_plugin", "vLLM, SGLang", convert=_plugin_name),
    Alias("--enforce-eager", "graphs", "vLLM", switch=False),
    Alias("--disable-cuda-graph", "graphs", "SGLang", switch=False),
    Alias("--context-length", "max_model_len", "SGLang"),
    Alias("--max-total-tokens", "max_model_len", "TGI"),
    Alias("--max-input-length", "max_input_tokens", "TGI"),
    Alias("--max-batch-total-tokens", "kv_cache_tokens", "TGI"),
    Alias(
        "--gpu-memory-utilization",
        "memory_fraction",
        "vLLM",
        caveat="It is a share of free memory, not of the total, so on a shared card it comes to less.",
    ),
    Alias(
        "--mem-fraction-static",
        "memory_fraction",
        "SGLang",
        caveat="It covers activations as well as weights and cache, so the cache is smaller.",
    ),
    Alias("--max-num-seqs", "max_sequences", "vLLM"),
    Alias("--max-running-requests", "max_sequences", "SGLang"),
    Alias("--max-batch-size", "max_sequences", "TGI"),
    Alias("--max-num-batched-tokens", "max_batch_tokens", "vLLM"),
    Alias("--chunked-prefill-size", "max_batch_tokens", "SGLang"),
    Alias("--max-batch-prefill-tokens", "max_batch_tokens", "TGI"),
    Alias("--enable-prefix-caching", "prefix_cache", "vLLM", switch=True),
    Alias("--no-enable-prefix-caching", "prefix_cache", "vLLM", switch=False),
    Alias("--disable-radix-cache", "prefix_cache", "SGLang", switch=False),
    Alias("--hostname", "host", "TGI"),
    Alias("-p", "port", "TGI"),
    Alias("--max-concurrent-requests", "max_queue", "TGI"),
    Alias("--json-output", "log_format", "TGI", switch="json"),
)
SGLANG_TOTAL_TOKENS = Alias(
    "--max-total-tokens",
    "kv_cache_tokens",
    "SGLang",
    caveat="Beside SGLang's flags it is the size of the cache, not TGI's limit on one request.",
)

INSTEAD = {
    "--sharded": "use --tensor-parallel-size N. A model is not split unless you ask",
    "--model-mode --disable-flashinfer": "use --attention-plugin NAME. `mortice plugins` lists them",
    "--disable-custom-kernels": "use --no-tuned-ops",
    "--cuda-graphs --cuda-graph-max-bs": "graphs are sized for you, and --no-graphs turns them off",
    "--cuda-memory-fraction": "use --memory-fraction, a share of free memory that should stay under 1",
    "--num-gpu-blocks-override --kv-cache-memory-bytes": "use --kv-cache-tokens",
    "--block-size --page-size": "leave it out. The page size is chosen to suit the attention plugin",
    "--swap-space": "leave it out. A preempted request is recomputed",
    "--enable-chunked-prefill": "leave it out. Prompts are always split, by --max-batch-tokens",
    "--max-prefill-tokens --max-waiting-tokens --waiting-served-ratio": (
        "use --max-batch-tokens, which prompts and outputs share in each step"
    ),
    "--max-queued-requests": "use --max-queue, which counts running requests too",
    "--schedule-policy --scheduling-policy": "use --scheduler fcfs, priority or longest-prefix",
    "--speculate --speculative-config --speculative-algorithm": (
        "use --speculation, which guesses from a request's own text. There are no draft models"
    ),
    "--dp --dp-size --data-parallel-size": "use --replicas N",
    "--pp-size --pipeline-parallel-size --nnodes": (
        "use --tensor-parallel-size within a machine, and replicas across machines"
    ),
    "--tool-call-parser --enable-auto-tool-choice": (
        "leave it out. Tool calls are always parsed, and --tool-format names their format"
    ),
    "--reasoning-parser": "leave it out. Reasoning is always kept apart from the answer",
    "--enable-metrics --prometheus-port": "leave it out. /metrics is always served, on --port",
    "--cors-allow-origin --allowed-origins": "use --cors-origins A,B",
    "--download-dir --huggingface-hub-cache --weights-cache-override": "set HF_HUB_CACHE",
    "--tokenizer --tokenizer-path --tokenizer-config-path": (
        "put the tokenizer's files in the model's folder, or use --chat-template"
    ),
    "--rope-scaling --rope-factor --hf-overrides --json-model-override-args": (
        "change config.json in a copy of the model's folder"
    ),
    "--enable-lora --lora-modules --lora-paths --lora-adapters": "merge the adapter into the checkpoint",
}


def meaning(alias: Alias, given: Collection[Alias]) -> Alias:
    """TGI and SGLang mean different things by one flag. The flags beside it show whose command this is."""
    peers = {other.peers for other in given if other is not alias}
    if alias.flag == SGLANG_TOTAL_TOKENS.flag and "TGI" not in peers and any("SGLang" in p for p in peers):
        return SGLANG_TOTAL_TOKENS
    return alias


def instead_of(flag: str) -> str | None:
    return next((advice for flags, advice in INSTEAD.items() if flag in flags.split()), None)
