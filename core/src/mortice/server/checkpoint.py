"""A model's files, on the Hub or in a folder. Weights are fetched last, once the kernels are proved."""

from __future__ import annotations

import fnmatch
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mortice.errors import MorticeError, one_line
from mortice.planning.facts import has_own_model
from mortice.plugin import ModelFamily
from mortice.settings import Settings, read_text_file

if TYPE_CHECKING:
    from mortice.server.images import Images

SMALL_FILES = [
    *("*config.json", "*.index.json", "*token*.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
    *("*.jinja", "chat_template.json"),
]
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
WEIGHT_FILES = {"safetensors": "model.safetensors", "pt": "pytorch_model.bin"}
"""In order of preference. A sharded checkpoint has this name's `.index.json` instead."""
OTHER_FORMATS = {".gguf": "GGUF", ".onnx": "ONNX", ".h5": "TensorFlow", ".msgpack": "Flax", ".pth": ".pth"}


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except MorticeError:
        raise
    except Exception as error:
        # transformers wraps a JSON error, which says where the fault is, in one that does not.
        cause = error.__context__ if isinstance(error.__context__, json.JSONDecodeError) else error
        if "`trust_remote_code=True`" in str(error):
            raise MorticeError(
                f"Reading {what} would run the checkpoint's own code: allow that with --trust-remote-code."
            ) from None
        raise MorticeError(f"Cannot read {what} ({one_line(cause)}).") from error


class Checkpoint:
    def __init__(self, settings: Settings) -> None:
        self.name, self._settings = settings.model, settings
        self.folder = Path(self.name).expanduser()
        if self.folder.is_file():
            raise MorticeError(f"{self.name} is a file: name the folder of a transformers checkpoint.")
        self._on_hub = not self.folder.is_dir()
        if self._on_hub:
            code = ["*.py"] if settings.trust_remote_code else []
            self.folder = self._download([*SMALL_FILES, *code], settings.revision, quiet=True)
        if not (self.folder / "config.json").is_file():
            raise MorticeError(
                f"{self.name} has no config.json, so it is not a transformers checkpoint{self._why()}."
            )

    def _download(self, patterns: list[str], revision: str | None, quiet: bool) -> Path:
        from huggingface_hub import errors, snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        class Bar(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                # Nothing is drawn for files that are already here.
                super().__init__(*arguments, **options | {"delay": 5 if quiet else 1})  # type: ignore[no-untyped-call]

        name = self.name
        # A star also matches folders, which hold other copies of the model. Only templates belong there.
        nested = [f"*/{pattern}" for pattern in patterns if pattern.startswith("*") and pattern != "*.jinja"]
        try:
            return Path(
                snapshot_download(
                    name, revision=revision, allow_patterns=patterns, ignore_patterns=nested, tqdm_class=Bar
                )
            )
        except errors.GatedRepoError:
            raise MorticeError(
                f"{name} is gated: accept its terms on the Hugging Face Hub and set HF_TOKEN."
            ) from None
        except errors.RevisionNotFoundError:
            raise MorticeError(f"{name} has no revision {revision!r}.") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise MorticeError(
                f"{name!r} is neither a folder nor a model that the Hugging Face Hub shows you."
            ) from None
        except Exception as error:
            if type(error).__name__ == "IncompleteSnapshotError":  # its first sentence names the files
                raise MorticeError(f"{str(error).split('. ')[0]}, and the Hub cannot be reached.") from None
            reason = one_line(error.__cause__ or error).rstrip(".")
            if not quiet:
                raise MorticeError(f"Fetching the weights of {name} failed ({reason}).") from error
            raise MorticeError(
                f"{name!r} is no folder, and fetching it from the Hub failed ({reason})."
            ) from error

    def config(self) -> Any:
        from transformers import AutoConfig, PreTrainedConfig

        with _reading(f"the config.json of {self.name}"):
            written, _ = PreTrainedConfig.get_config_dict(self.folder)
            own_code = has_own_model(written.get("model_type"), written.get("auto_map"))
            trusted = own_code and self._settings.trust_remote_code
            config = AutoConfig.from_pretrained(self.folder, trust_remote_code=trusted)
        beside = self.folder / "quantize_config.json"  # where AutoGPTQ keeps its settings
        if not written.get("quantization_config") and beside.exists():
            with _reading(f"the {beside.name} of {self.name}"):
                config.quantization_config = {"quant_method": "gptq"} | json.loads(read_text_file(beside))
        return config

    def generation_defaults(self) -> dict[str, Any]:
        """What `generation_config.json` itself sets. transformers would add defaults of its own."""
        file = self.folder / "generation_config.json"
        with _reading(f"the {file.name} of {self.name}"):
            listed = json.loads(read_text_file(file)) if file.exists() else {}
            return {key: value for key, value in listed.items() if value is not None}

    def tokenizer(self) -> Any:
        """`None` for a checkpoint with no tokenizer, which can still serve token ids."""
        from transformers import AutoTokenizer

        settings = self.folder / "tokenizer_config.json"
        own_code = settings.exists() and '"auto_map"' in read_text_file(settings)  # with files of any name
        if not own_code and not any((self.folder / name).exists() for name in TOKENIZER_FILES):
            return None
        trusted = self._settings.trust_remote_code
        with _reading(f"the tokenizer of {self.name}"):
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=trusted)

    def images(self, family: ModelFamily, config: Any, tokenizer: Any) -> Images | None:
        """`None` for a model that takes none. This gives transformers' tokenizer the processor's template."""
        if family.build_image_processor is None or tokenizer is None:
            return None
        from mortice.server.images import Images

        with _reading(f"the image processor of {self.name}"):
            processor = family.build_image_processor(self.folder, config, tokenizer)
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
        return Images(processor, tokenizer, self._settings.image_hosts)

    def weight_files(self) -> list[str]:
        asked = self._settings.load_format
        singles = [WEIGHT_FILES[asked]] if asked in WEIGHT_FILES else list(WEIGHT_FILES.values())
        for single in self._candidates(singles):
            index = self.folder / f"{single}.index.json"
            sharded = index.exists() and not (self.folder / single).exists()
            names = self._shards(index) if sharded else [single]
            if self._on_hub and self._lacking(names):
                # The folder is named for its commit, so the weights are of the config's own revision.
                # The Hub's client warns if no name matches, so one that does is added.
                self._download([*names, "config.json"], self.folder.name, quiet=False)
            if not (lacking := self._lacking(names)):
                return [str(self.folder / name) for name in names]
            if sharded:
                raise MorticeError(f"{self.name} lacks {lacking[0]}, which its index names.")
        raise MorticeError(f"{self.name} has no {' or '.join(singles)}{self._why()}.")

    def _candidates(self, singles: list[str]) -> Iterator[str]:
        yield from singles
        names, _ = self._listing()
        for single in singles:  # AutoGPTQ names its one file for its settings
            if len(found := fnmatch.filter(names, f"gptq_model-*{Path(single).suffix}")) == 1:
                yield found[0]

    def _lacking(self, names: list[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).is_file()]

    def _shards(self, index: Path) -> list[str]:
        with _reading(f"the {index.name} of {self.name}"):
            names = sorted(set(json.loads(read_text_file(index))["weight_map"].values()))
            suffix = Path(index.name.removesuffix(".index.json")).suffix
            for name in names:
                if Path(name).is_absolute() or ".." in Path(name).parts:
                    raise MorticeError(f"The {index.name} of {self.name} names {name!r}, outside its folder.")
                if Path(name).suffix != suffix:
                    raise MorticeError(f"The {index.name} of {self.name} names {name!r}, no {suffix} file.")
        if not names:
            raise MorticeError(f"The {index.name} of {self.name} names no files.")
        return names

    def _listing(self) -> tuple[list[str], bool]:
        """The model's files, and whether those are all or only the cached ones."""
        from huggingface_hub import HfApi

        if self._on_hub:
            with suppress(Exception):
                return HfApi().list_repo_files(self.name, revision=self.folder.name), True
        return [file.name for file in self.folder.glob("*")], not self._on_hub

    def _why(self) -> str:
        """The end of a sentence about a missing file, if there is more to say."""
        names, complete = self._listing()
        if not complete:
            return ": only the cache was searched, because the Hub cannot be reached"
        found = [kind for suffix, kind in OTHER_FORMATS.items() if any(n.endswith(suffix) for n in names)]
        return f": Mortice does not load its {found[0]} weights" if found else ""
