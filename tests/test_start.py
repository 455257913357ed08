"""Settings, and what a user is told when the server cannot start."""

import json
import shutil
import socket
import subprocess
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from live import refusal, serving
from mortice import LLM, MorticeError, RequestError, SamplingParams
from mortice.settings import Settings


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--attention-plugin flash", "There is no attention plugin 'flash'; installed: "),
        ("--scheduler lifo", "There is no scheduler 'lifo'; installed: fcfs, longest-prefix, priority."),
        ("--dtype int3", "--dtype cannot be 'int3': input should be 'auto', 'float32'"),
        ("--port 70000", "--port cannot be '70000'"),
        ("--max-model-len 0", "--max-model-len cannot be '0'"),
        ("--max-model-len 513", "longer than the model's 512"),
        ("--device cuda:63", "There is no cuda:63"),
        ("--device t4", "only for `mortice plan`"),
        ("--chat-template absent.jinja", "Cannot read absent.jinja"),
        ("--api-key=", "--api-key cannot be empty"),
        ("--colour", "No such option"),
    ],
)
def test_a_bad_flag_gets_one_sentence(tiny_llama, flags, words):
    assert words in refusal("serve", tiny_llama[0], "--port", 0, *flags.split())


def test_an_unknown_model_and_a_busy_port(tmp_path):
    assert "neither a folder nor a model" in refusal("serve", "./no/such/folder", "--port", 0)
    assert "'nobody/nothing' is no folder" in refusal("plan", "nobody/nothing", env={"HF_HUB_OFFLINE": "1"})
    assert "has no config.json" in refusal("plan", tmp_path)
    assert "Name a model" in refusal("serve")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "address already in use" in refusal("serve", tmp_path, "--port", busy.getsockname()[1])


def _edit_weights(change):
    def edit(folder):
        weights = load_file(folder / "model.safetensors")
        change(weights)
        save_file(weights, folder / "model.safetensors")

    return edit


def _edit_config(**changes):
    return lambda folder: (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (
            _edit_weights(lambda weights: weights.pop("model.norm.weight")),
            "lacks the weight model.norm.weight",
        ),
        (_edit_weights(lambda weights: weights.update(extra=torch.ones(1))), "has the weight extra"),
        (
            _edit_config(intermediate_size=64),
            r"gate_proj.weight is \[136, 96\], but the config implies \[64, 96\]",
        ),
        (
            _edit_config(rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
            "RoPE scaling of type 'dynamic'",
        ),
        (_edit_config(num_key_value_heads=4), "4 KV heads do not divide"),
        (_edit_config(num_hidden_layers=0), "num_layers is 0"),
        (
            lambda folder: (folder / "generation_config.json").write_text('{"eos_token_id": "2"}'),
            "no token id",
        ),
        (_edit_config(model_type="mamba"), "layers of type 'linear_attention'"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"\x40" * 99), "damaged or incomplete"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (folder / "config.json").write_text("{\n,"), "config.json.*line 2"),
    ],
)
def test_a_bad_checkpoint_is_named_and_leaves_no_process(tmp_path, tiny_llama, damage, words):
    shutil.copytree(tiny_llama[0], tmp_path, dirs_exist_ok=True)
    damage(tmp_path)
    before = psutil.Process().children()
    with pytest.raises(MorticeError, match=words):
        LLM(tmp_path)
    assert psutil.Process().children() == before


def test_random_weights_need_only_a_config_and_an_untouched_cache_costs_nothing(tmp_path, tiny_llama):
    shutil.copy(tiny_llama[0] / "config.json", tmp_path)
    with LLM(tmp_path, load_format="dummy", kv_cache_tokens=2**20, device="cpu") as llm:
        assert (
            len(llm.generate(tiny.prompt(9), SamplingParams(max_tokens=4, ignore_eos=True))[0].token_ids) == 4
        )
        with pytest.raises(RequestError, match="no tokenizer"):
            llm.generate("text")
        assert llm.plan.cache_tokens * llm.plan.memory.bytes_per_token == 3 * 2**30
        assert psutil.Process(llm._frontend.supervisor.engine.process.pid).memory_info().rss < 2**30


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    file = tmp_path / "mortice.toml"
    file.write_bytes(
        b'\xef\xbb\xbfmodel = "m"\r\n\r\nPort = 1\r\nhost = "h"\r\nmax-model-len = 7\r\nplugins = ["a"]\r\n'
    )
    monkeypatch.setenv("MORTICE_PORT", "2")
    monkeypatch.setenv("MORTICE_HOST", "from-variable")
    monkeypatch.setenv("MORTICE_ATTENTION_PLUGIN", "a, b")
    settings = Settings.load(config=file, host="from-flag")
    assert (settings.model, settings.max_model_len, settings.port, settings.host) == ("m", 7, 2, "from-flag")
    assert (settings.attention_plugin, settings.plugins) == (("a", "b"), ("a",))
    file.write_text("prot = 1")
    with pytest.raises(MorticeError, match="no setting 'prot'"):
        Settings.load(config=file, model="m")


def test_declarations_and_help_load_no_heavy_library():
    program = (
        "import sys; from mortice.cli import cli\n"
        "for words in ['--help'], ['plugins'], ['serve', '--help']: cli(words, standalone_mode=False)\n"
        "assert not {'torch', 'numpy', 'numba', 'triton', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


def test_the_server_s_front_does_without_torch(tmp_path):
    tiny.make(tmp_path, "llama-biased")  # its scaled RoPE is described by a process that has torch
    with serving(tmp_path, tmp_path) as server:
        chat = [{"role": "user", "content": "a"}]
        assert server.client.chat.completions.create(model="tiny", messages=chat, max_tokens=2).choices
        front = psutil.Process(server.process.pid)
        assert not [one.path for one in front.memory_maps() if "libtorch" in one.path]
        assert front.children() == [server.engine]
    _edit_config(num_key_value_heads=4)(tmp_path)
    assert "4 KV heads do not divide" in refusal("serve", tmp_path, "--port", 0)
