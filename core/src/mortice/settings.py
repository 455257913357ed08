"""Every setting, once. A flag wins over a `MORTICE_*` variable, which wins over the TOML file."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SecretStr, ValidationError
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from mortice.errors import MorticeError
from mortice.registry import split_names


def _split_commas(value: Any) -> Any:
    return split_names(value) if isinstance(value, str) else value


def _also(**spellings: str) -> BeforeValidator:
    """Take a choice in any letter case, and by the names that other servers give it."""
    return BeforeValidator(lambda v: spellings.get(v.lower(), v.lower()) if isinstance(v, str) else v)


Names = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split_commas)]
Count = Annotated[int, Field(gt=0, lt=2**31)]
HTTP_SETTINGS = (
    *("host", "port", "served_model_name", "api_key", "cors_origins", "max_queue", "tool_format"),
    *("replicas", "replica_cpus"),
)


def flag(name: str) -> str:
    return "MODEL" if name == "model" else "--" + name.replace("_", "-")


def read_text_file(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise MorticeError(f"Cannot read {path} as UTF-8 text: {error}.") from None


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="MORTICE_",
        env_ignore_empty=True,
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
    )

    model: str
    """A name on the Hugging Face Hub, or a checkpoint's folder."""
    config: Path | None = None
    """A TOML file of these settings."""
    revision: str | None = None
    """The branch, tag or commit on the Hub."""
    chat_template: Path | None = None
    """A Jinja file to use in place of the checkpoint's chat template."""
    trust_remote_code: bool = False
    """Run the Python code that a checkpoint brings."""
    load_format: Literal["auto", "safetensors", "pt", "dummy"] = "auto"
    """`auto` prefers safetensors to `pt` (`.bin` files). `dummy` makes random weights, for benchmarks."""
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"], _also(half="float16", float="float32")
    ] = "auto"
    """`auto` is the checkpoint's own where the device has it."""
    kv_cache_dtype: Annotated[Literal["auto", "fp8"], _also(fp8_e4m3="fp8", fp8_e4m3fn="fp8")] = "auto"
    """`fp8` halves the cache at some cost in accuracy."""
    device: str = "auto"
    """`cpu`, `cuda` or `cuda:N`. `plan` also takes a card, such as `t4` or `sm75:22GiB`."""
    tensor_parallel_size: Count = 1
    """Devices to split the model over, from `--device` on. On a CPU they are processes."""
    quantization: Annotated[
        Literal["int8", "int4", "gptq", "awq", "bitsandbytes"] | None,
        _also(gptq_marlin="gptq", awq_marlin="awq"),
    ] = None
    """`int8` and `int4` quantise weights as they load. The others are checked against the checkpoint."""

    attention_plugin: Annotated[Names, Field(min_length=1)] = ("auto",)
    """A plugin that must serve, or several in order of preference. `auto` tries all by priority."""
    plugins: Names | None = None
    """The entry points that may load. All do if this is unset."""
    plugin_options: Names = ()
    """Options for attention plugins, as `PLUGIN.KEY=VALUE,...`."""
    tuned_ops: bool = True
    """Use the numba or Triton ops. Without them, torch's serve."""
    graphs: bool = True
    """Replay decode steps from CUDA graphs or, on a CPU, every step from recorded launches."""
    hang_timeout: Annotated[float, Field(gt=0)] = 20
    """Seconds without progress after which the engine is taken to hang. Compiling is progress."""

    max_model_len: Count | None = None
    """Most tokens of prompt and output. Unset: the model's own, or the longest that memory holds."""
    max_input_tokens: Count | None = None
    """Most tokens of a prompt. Unset: whatever leaves room in the context."""
    kv_cache_tokens: Count | None = None
    """Size of the KV cache. Unset: from free memory."""
    memory_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """Share of free memory to use. Unset: 0.9 of a GPU; on a CPU the cache gets half of what is left."""
    max_sequences: Annotated[int, Field(gt=0, le=8192)] = 256
    """Most requests in one step."""
    max_batch_tokens: Annotated[int, Field(gt=0, le=2**17)] | None = None
    """Most tokens in one step. Unset: 8192 on a GPU, 512 on a CPU."""
    prefix_cache: bool = True
    """Reuse the keys and values of prompts that begin alike."""
    speculation: bool = True
    """Guess tokens from repeats in a request's own text, and keep those that the model would draw."""
    scheduler: str = "fcfs"
    """The scheduler policy: `fcfs`, `priority`, `longest-prefix`, or a plugin's."""

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """The port to listen on. 0 takes any free one."""
    stream_interval: Annotated[float, Field(ge=0, le=1000)] | None = None
    """Milliseconds to gather tokens for, bar first and last ones. Unset: 25, and up to 100 on a busy CPU."""
    served_model_name: str | None = None
    """The model's name in the API. Unset: MODEL as given."""
    api_key: Annotated[SecretStr, Field(min_length=1)] | None = None
    """Require this bearer token on every route but the health checks."""
    cors_origins: Names = ()
    """Origins whose web pages may call the API, or `*`. None may by default."""
    image_hosts: Names = ()
    """Hosts that image URLs may be fetched from. Unset: only `data:` URLs are taken."""
    max_queue: Count = 4096
    """Most choices that may wait or run at once over HTTP. Past it, requests get a 429."""
    tool_format: Literal["auto", "hermes", "llama", "mistral"] = "auto"
    """How the model writes tool calls. `auto` goes by its chat template."""
    replicas: Annotated[int, Field(gt=0, le=1024)] | None = None
    """Serve this many copies of the model on Ray Serve, behind one port."""
    replica_cpus: Count | None = None
    """Cores for each of the replicas. Unset: one a rank or, for `serve` on a CPU, an equal share."""
    log_format: Literal["text", "json"] = "text"
    """`json` writes one object a line."""
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], _also(trace="debug", warn="warning", critical="error")
    ] = "info"
    """`debug` adds the engine's stack traces."""

    @classmethod
    def load(cls, spelt: Mapping[str, str] = {}, /, **given: Any) -> "Settings":
        """`spelt` holds the flags that the user typed, where those are not the settings' own."""
        if "api_key" not in given and os.environ.get("MORTICE_API_KEY") == "":
            raise MorticeError("MORTICE_API_KEY is empty: give it a key, or unset it to serve without one.")
        try:
            return cls(**given)
        except ValidationError as error:
            first = error.errors()[0]
            name = spelt.get(setting := str(first["loc"][0])) or flag(setting)
            if first["type"] == "missing":
                raise MorticeError("Name a model: a Hugging Face Hub name or a folder.") from None
            if first["type"] == "extra_forbidden":
                raise MorticeError(f"There is no setting {first['loc'][0]!r}.") from None
            shown = "empty" if name == "--api-key" else repr(first["input"])
            raise MorticeError(
                f"{name} cannot be {shown}: {first['msg'][0].lower()}{first['msg'][1:]}."
            ) from None

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        if not (path := init_settings().get("config") or os.environ.get("MORTICE_CONFIG")):
            return init_settings, env_settings
        try:
            table = tomllib.loads(read_text_file(Path(path)))
        except tomllib.TOMLDecodeError as error:
            raise MorticeError(f"{path} is not valid TOML: {error}.") from None
        from_file = {key.lower().replace("-", "_"): value for key, value in table.items()}
        return init_settings, env_settings, InitSettingsSource(settings_cls, from_file)

    @property
    def served_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def allowed_origins(self) -> list[str]:
        """As browsers write them."""
        return [origin.lower().rstrip("/") for origin in self.cors_origins]

    def options_by_plugin(self) -> dict[str, dict[str, str]]:
        options: dict[str, dict[str, str]] = {}
        for option in self.plugin_options:
            target, equals, value = option.partition("=")
            plugin, _, key = target.partition(".")
            if not (equals and key):
                raise MorticeError(f"--plugin-options takes PLUGIN.KEY=VALUE, not {option!r}.")
            options.setdefault(plugin, {})[key] = value
        return options
