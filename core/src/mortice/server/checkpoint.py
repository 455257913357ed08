"""A model's files, on the Hub or in a folder. Weights are fetched last, once the kernels are proved."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mortice.errors import MorticeError, one_line
from mortice.settings import Settings, read_text_file

SMALL_FILES = ["*config.json", "*.index.json", "*token*.json", "vocab.*", "merges.txt", "*.model", "*.jinja"]
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except MorticeError:
        raise
    except Exception as error:
        # transformers wraps a JSON error, which says where the fault is, in one that does not.
        cause = error.__context__ if isinstance(error.__context__, json.JSONDecodeError) else error
        raise MorticeError(f"Cannot read {what} ({one_line(cause)}).") from error


class Checkpoint:
    def __init__(self, settings: Settings) -> None:
        name, revision = settings.model, settings.revision
        self.name = name
        self._on_hub = not Path(name).expanduser().is_dir()
        self.folder = (
            self._download(SMALL_FILES, revision, quiet=True) if self._on_hub else Path(name).expanduser()
        )
        if not (self.folder / "config.json").is_file():
            raise MorticeError(f"{name} has no config.json, so it is not a transformers checkpoint.")

    def _download(self, patterns: list[str], revision: str | None, quiet: bool) -> Path:
        from huggingface_hub import errors, snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        class Bar(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                # Nothing is drawn for files that are already here.
                super().__init__(*arguments, **options | {"delay": 5 if quiet else 1})  # type: ignore[no-untyped-call]

        name = self.name
        try:
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=Bar))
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
            reason = one_line(error.__cause__ or error).rstrip(".")
            raise MorticeError(
                f"{name!r} is no folder, and fetching it from the Hub failed ({reason})."
            ) from error

    def config(self) -> Any:
        from transformers import AutoConfig

        with _reading(f"the config.json of {self.name}"):
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    def generation_defaults(self) -> dict[str, Any]:
        """What `generation_config.json` itself sets. transformers would add defaults of its own."""
        file = self.folder / "generation_config.json"
        with _reading(f"the {file.name} of {self.name}"):
            listed = json.loads(read_text_file(file)) if file.exists() else {}
            return {key: value for key, value in listed.items() if value is not None}

    def tokenizer(self) -> Any:
        """`None` for a checkpoint with no tokenizer, which can still serve token ids."""
        from transformers import AutoTokenizer

        if not any((self.folder / name).exists() for name in TOKENIZER_FILES):
            return None
        with _reading(f"the tokenizer of {self.name}"):
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)

    def weight_files(self) -> list[str]:
        names = [SINGLE_FILE]
        if (self.folder / INDEX).exists() and not (self.folder / SINGLE_FILE).exists():
            with _reading(f"the {INDEX} of {self.name}"):
                names = sorted(set(json.loads(read_text_file(self.folder / INDEX))["weight_map"].values()))
        if self._on_hub and not all((self.folder / name).exists() for name in names):
            # The folder is named for its commit, so the weights are of the config's own revision.
            self._download(names, self.folder.name, quiet=False)
        for name in names:
            if not (self.folder / name).is_file():
                raise MorticeError(
                    f"{self.name} has no {name}: Mortice loads weights from safetensors files."
                )
        return [str(self.folder / name) for name in names]
