"""A checkpoint's files either load, or one sentence says what is wrong with them."""

import hashlib
import json
import shutil
import threading
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import psutil
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from mortice.errors import MorticeError
from mortice.models.weights import StoredWeights
from mortice.planning.facts import ModelFacts
from mortice.plugin import WeightNames
from mortice.registry import Registry
from mortice.server.checkpoint import Checkpoint
from mortice.settings import Settings

BIN, COMMIT = "pytorch_model.bin", "a" * 40


def checkpoint(model, **settings):
    return Checkpoint(Settings(model=str(model), **settings))


def weights_of(model, **settings):
    return StoredWeights(checkpoint(model, **settings).weight_files(), WeightNames(), lambda size: None)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def tensors(tmp_path, tiny_llama):
    """The tiny model's weights. The rest of it is in `tmp_path`."""
    shutil.copytree(tiny_llama[0], tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model.*"))
    return load_file(tiny_llama[0] / "model.safetensors")


def save_shards(folder, tensors):
    places = {name: f"part-{i % 2}.bin" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        torch.save({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    (folder / f"{BIN}.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize("form", ["single", "sharded", "before torch 1.6"])
def test_bin_files_give_their_tensors(tmp_path, tensors, form):
    if form == "sharded":
        save_shards(tmp_path, tensors)
    else:
        torch.save(tensors, tmp_path / BIN, _use_new_zipfile_serialization=form == "single")
    weights = weights_of(tmp_path)
    for name, tensor in tensors.items():
        assert torch.equal(read := weights.read(name, *tensor.shape), tensor)
    weights.check_all_read()
    mapped = [one for one in psutil.Process().memory_maps() if one.path.startswith(str(tmp_path))]
    assert bool(mapped) == (form != "before torch 1.6"), read


def test_the_load_format_chooses_between_both(tmp_path, tensors, tiny_llama):
    torch.save(tensors, tmp_path / BIN)
    with pytest.raises(MorticeError, match=r"has no model.safetensors\.$"):
        weights_of(tmp_path, load_format="safetensors")
    shutil.copy(tiny_llama[0] / "model.safetensors", tmp_path)
    assert checkpoint(tmp_path).weight_files() == [str(tmp_path / "model.safetensors")]
    assert checkpoint(tmp_path, load_format="pt").weight_files() == [str(tmp_path / BIN)]


def _cut(folder, tensors):
    torch.save(tensors, folder / BIN)
    (folder / BIN).write_bytes((folder / BIN).read_bytes()[:-999])


def _index(*files):
    return lambda folder, _: (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": dict(enumerate(files))})
    )


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda folder, _: torch.save({"a": Fraction(1)}, folder / BIN), "holds more than tensors"),
        (lambda folder, all: torch.save({"model": all}, folder / BIN), "not a table of named tensors"),
        (_cut, f"{BIN} is damaged or incomplete"),
        (lambda folder, _: (folder / BIN).touch(), f"{BIN} is damaged or incomplete"),
        (lambda folder, _: (folder / "q4.gguf").touch(), f"or {BIN}: Mortice does not load its GGUF weights"),
        (_index("two.safetensors"), "lacks two.safetensors, which its index names"),
        (_index("../other.safetensors"), "names '../other.safetensors', outside its folder"),
        (_index("/other.safetensors"), "outside its folder"),
        (_index("one.bin"), "names 'one.bin', no .safetensors file"),
        (_index(), "names no files"),
        (_index(7), "Cannot read the model.safetensors.index.json"),
    ],
)
def test_bad_weight_files_are_named(tmp_path, tensors, make, said):
    make(tmp_path, tensors)
    with pytest.raises(MorticeError, match=said) as raised:
        weights_of(tmp_path)
    assert "\n" not in str(raised.value)


def test_gguf_alone_is_named(tmp_path):
    (tmp_path / "q4.gguf").touch()
    with pytest.raises(MorticeError, match=r"has no config.json.*GGUF"):
        checkpoint(tmp_path)
    with pytest.raises(MorticeError, match=r"q4.gguf is a file"):
        checkpoint(tmp_path / "q4.gguf")


def test_autogptq_names_its_files_its_own_way(tmp_path, tensors):
    (tmp_path / "quantize_config.json").write_text('{"bits": 8, "group_size": 32, "desc_act": false}')
    found = ModelFacts.read(checkpoint(tmp_path).config(), Registry()).quantization
    assert (found.method, found.code_bits, found.group) == ("gptq", 8, 32)
    torch.save(tensors, tmp_path / "gptq_model-8bit-32g.bin")
    assert set(weights_of(tmp_path)) == set(tensors)


OWN_CODE = """
import pathlib
import transformers

pathlib.Path({mark!r}).touch()

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, *arguments, **options):
        output = super().forward(*arguments, **options)
        output.logits = 2 * output.logits
        return output

class OwnTokenizer(transformers.PreTrainedTokenizerFast):
    pass
"""


@pytest.fixture
def ran(tmp_path, tensors, monkeypatch):
    """Gives the checkpoint code of its own, and says whether that has run."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (tmp_path / "own.py").write_text(OWN_CODE.format(mark=str(tmp_path / "ran")))
    return (tmp_path / "ran").exists


def test_a_checkpoints_code_needs_the_flag(tmp_path, ran, tiny_llama):
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(tmp_path / "config.json", auto_map=classes, trust_remote_code=True)
    facts = ModelFacts.read(checkpoint(tmp_path).config(), Registry())
    assert facts.family == "llama" and "only with --trust-remote-code" in facts.notes[0]

    edit_json(tmp_path / "config.json", model_type="own")
    own = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": [None, "own.OwnTokenizer"]}}
    edit_json(tmp_path / "tokenizer_config.json", **own)
    for read in Checkpoint.config, Checkpoint.tokenizer:
        with pytest.raises(MorticeError, match="own code: allow that with --trust-remote-code"):
            read(checkpoint(tmp_path))
    assert not ran()

    trusted = checkpoint(tmp_path, trust_remote_code=True)
    assert type(trusted.tokenizer()).__name__ == "OwnTokenizer"
    with pytest.raises(MorticeError, match="only with --trust-remote-code"):
        ModelFacts.read(trusted.config(), Registry())
    facts = ModelFacts.read(trusted.config(), Registry(), trust_remote_code=True)
    assert facts.family == "transformers" and "brings its own code" in facts.notes[0]
    assert ran()

    # The code's own head doubles the logits.
    family, told = Registry().families[facts.family], facts.description
    weights = StoredWeights([str(tiny_llama[0] / "model.safetensors")], told.names, lambda size: None)
    hidden = torch.ones(1, told.hidden_size)
    logits = family.build(told, weights, torch.float32, "cpu").logits(hidden)
    torch.testing.assert_close(logits, 2 * tiny_llama[1].lm_head(hidden))


def test_code_that_transformers_has_taken_in_is_not_run(tmp_path, ran):
    classes = {"AutoConfig": "own.LlamaConfig", "AutoModelForCausalLM": "own.LlamaForCausalLM"}
    edit_json(tmp_path / "config.json", auto_map=classes)
    facts = ModelFacts.read(checkpoint(tmp_path, trust_remote_code=True).config(), Registry(), True)
    assert (facts.family, facts.notes, ran()) == ("llama", (), False)


@pytest.fixture
def hub(tmp_path, tensors, tmp_path_factory, monkeypatch):
    """A Hub on loopback whose every repository is `tmp_path`, and an empty cache."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, status, headers = unquote(urlsplit(self.path).path), 200, {}
            if "/resolve/" in path and path.startswith("/some/gated"):
                status, headers, body = 401, {"X-Error-Code": "GatedRepo"}, b""
            elif "/resolve/" in path:
                server.fetched.add(name := path.split("/", 5)[5])
                body = (tmp_path / name).read_bytes()
                headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(name.encode()).hexdigest()}
            else:
                names = [str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*.*")]
                tree = [
                    {"type": "file", "path": name, "size": (tmp_path / name).stat().st_size}
                    | {"oid": hashlib.sha1(name.encode()).hexdigest()}
                    for name in names
                ]
                info = {"id": "some/model", "sha": COMMIT, "siblings": [{"rfilename": n} for n in names]}
                body = json.dumps(tree if "/tree/" in path else info).encode()
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.fetched, address = set(), f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def test_the_hub_gives_only_what_is_needed_and_the_cache_serves_offline(tmp_path, tensors, hub, monkeypatch):
    save_shards(tmp_path, tensors)
    (tmp_path / "additional_chat_templates").mkdir()
    for wanted in "quantize_config.json", "chat_template.json", "additional_chat_templates/tool_use.jinja":
        (tmp_path / wanted).write_text("{}")
    needed = {str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*.*")}
    (tmp_path / "onnx").mkdir()
    for other in "onnx/config.json", "onnx/model.onnx", "tf_model.h5", "64.tflite", "own.py":
        (tmp_path / other).write_text("{}")
    files = checkpoint("some/model").weight_files()
    assert hub.fetched == needed

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert checkpoint("some/model").weight_files() == files
    Path(files[1]).resolve().unlink()
    Path(files[1]).unlink()
    with pytest.raises(MorticeError, match=r"part-1.bin|Fetching the weights of some/model failed"):
        checkpoint("some/model").weight_files()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert set(weights_of("some/model")) == set(tensors)


def test_a_gated_repository_and_one_in_another_format_are_named(tmp_path, hub):
    with pytest.raises(MorticeError, match="some/gated is gated: accept its terms"):
        checkpoint("some/gated")
    for file in list(tmp_path.iterdir()):
        file.unlink()
    (tmp_path / "q4.gguf").write_text("weights")
    with pytest.raises(MorticeError, match=r"some/model has no config.json.*GGUF"):
        checkpoint("some/model")
    assert not hub.fetched
