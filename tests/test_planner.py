"""Verdicts from a config alone, among them on seven deployments that crashed other servers."""

import json
from dataclasses import replace

import pytest
import transformers

from live import mortice, refusal
from mortice import MorticeError
from mortice.planning import report
from mortice.planning.devices import cpu_quota, free_host_memory, has_code_for, named_card
from mortice.planning.facts import ModelFacts
from mortice.planning.plan import make_plan
from mortice.plugin import AttentionSpec, Capabilities, Feature, Library, Support
from mortice.registry import Registry
from mortice.settings import Settings

GIB = 2**30
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


def model(family, layers, hidden, mlp, heads, kv_heads, vocabulary, positions, **more):
    shape = {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "vocab_size": vocabulary,
    }
    attention = {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": positions,
    }
    return transformers.AutoConfig.for_model(family, **shape, **attention, **{"dtype": "bfloat16"} | more)


R1_DISTILL = model(
    "qwen2", 28, 1536, 8960, 12, 2, 151936, 131072, sliding_window=4096, use_sliding_window=False
)
QWEN_SMALL = model("qwen2", 24, 896, 4864, 14, 2, 151936, 32768, tie_word_embeddings=True)
QWEN_72B = model("qwen2", 80, 8192, 29696, 64, 8, 152064, 32768, dtype="float16", quantization_config=GPTQ)
LLAMA_70B = model("llama", 80, 8192, 28672, 64, 8, 128256, 131072)
LLAVA_TEXT = model("llama", 60, 7168, 20480, 56, 8, 64064, 4096, dtype="float16")
GEMMA_27B = model("gemma2", 46, 4608, 36864, 32, 16, 256000, 8192, head_dim=128, quantization_config=GPTQ)
GEMMA_2B = model("gemma2", 26, 2304, 9216, 8, 4, 256000, 8192, head_dim=256)
BLOOM = transformers.AutoConfig.for_model(
    "bloom", n_embed=1024, num_attention_heads=16, n_layer=24, vocab_size=250880
)


def plan(config, device, failures=None, **settings):
    registry = Registry()
    facts, settings = ModelFacts.read(config, registry), Settings.load(model="any", **settings)
    return report.as_json(
        make_plan(facts, [*map(named_card, device.split())], settings, registry, failures or {})
    )


def test_r1_distill_on_a_t4_leaves_bfloat16_and_has_a_plugin_in_reserve():
    first = plan(R1_DISTILL, "t4")
    assert (first["servable"], first["dtype"], first["max_model_len"]) == (True, "float16", 131072)
    assert "sm75 has no bfloat16" in first["notes"][0]
    (attention,) = first["attention"]
    assert (attention["window"], attention["head_dim"], attention["group"]) == (None, 128, 6)
    assert attention["plugin"] == "flashinfer"
    (second,) = plan(R1_DISTILL, "t4", {"flashinfer": "no kernel image"})["attention"]
    assert (second["plugin"], second["rejected"]["flashinfer"]) == (
        attention["fallbacks"][0],
        ["no kernel image"],
    )
    assert second["rejected"]["numba"] == ["device cuda sm75 (offers cpu)"]


def test_llama_70b_on_four_3090s_fits_only_with_quantisation_counted():
    wide, narrow = (
        plan(LLAMA_70B, "rtx3090", tensor_parallel_size=4, quantization=q) for q in (None, "int8")
    )
    assert wide["memory"]["weights"] == pytest.approx(2 * 70.55e9 / 4, rel=0.001)
    assert not wide["memory"]["fits"]
    assert "quantised weights" in wide["problems"][0]
    assert narrow["memory"]["fits"]
    assert narrow["max_model_len"] == narrow["memory"]["cache_tokens"] == pytest.approx(7400, rel=0.05)
    assert narrow["attention"][0]["window"] is None
    assert narrow["servable"]


def test_qwen_72b_on_four_2080s_is_not_blamed_on_memory():
    verdict = plan(QWEN_72B, "sm75:22GiB", tensor_parallel_size=4)
    assert (verdict["dtype"], verdict["memory"]["fits"], verdict["max_model_len"]) == ("float16", True, 32768)
    assert 9 * GIB < verdict["memory"]["weights"] < 10.5 * GIB
    assert verdict["servable"]


def test_gemma_27b_on_two_2080s_keeps_its_window_soft_cap_and_context():
    verdict = plan(GEMMA_27B, "sm75:22GiB", tensor_parallel_size=2)
    assert (verdict["dtype"], verdict["max_model_len"]) == ("float32", 8192)
    assert [one["window"] for one in verdict["attention"]] == [4096, None]
    for attention in verdict["attention"]:
        assert attention["plugin"] == "triton"
        assert attention["rejected"]["xformers"] == ["soft cap (not offered)"]
        assert attention["rejected"]["flashinfer"] == ["dtype float32 (offers float16)"]


def test_small_qwen_on_a_t4_needs_no_flag_and_also_runs_in_float32():
    assert plan(QWEN_SMALL, "t4")["servable"]
    wide = plan(QWEN_SMALL, "t4", dtype="float32")
    assert (wide["servable"], wide["attention"][0]["plugin"]) == (True, "xformers")
    assert "sm75 has no bfloat16" in plan(QWEN_SMALL, "t4", dtype="bfloat16")["problems"][0]


def test_llava_s_decoder_on_eight_a10s_is_planned_by_its_group_of_seven():
    verdict = plan(LLAVA_TEXT, "a10", tensor_parallel_size=8)
    assert (verdict["attention"][0]["group"], verdict["problems"]) == (7, [])
    with pytest.raises(MorticeError, match="these would: 1, 2, 4, 8"):
        plan(LLAVA_TEXT, "a10", tensor_parallel_size=3)
    whole = plan(transformers.LlavaNextConfig(text_config=LLAVA_TEXT), "a10", tensor_parallel_size=8)
    assert whole["servable"]
    assert 0.5 * GIB < whole["memory"]["weights"] - verdict["memory"]["weights"] < 0.8 * GIB


def test_cards_that_differ_get_what_all_of_them_have():
    mixed = plan(QWEN_SMALL, "h100:8GiB v100", tensor_parallel_size=2)
    (attention,) = mixed["attention"]
    assert (mixed["dtype"], mixed["memory"]["free"], attention["plugin"]) == (
        "float16",
        7.5 * GIB,
        "xformers",
    )
    (attention,) = plan(QWEN_SMALL, "v100 rtx5090", tensor_parallel_size=2)["attention"]
    assert (attention["plugin"], *sorted(attention["rejected"])) == (
        "triton",
        "flashinfer",
        "numba",
        "xformers",
    )


def test_bloom_on_a_3090_has_its_geometry_read_rightly():
    verdict = plan(BLOOM, "rtx3090")
    (attention,) = verdict["attention"]
    assert (verdict["servable"], attention["head_dim"], attention["plugin"]) == (True, 64, "triton")
    assert attention["rejected"]["flashinfer"] == ["ALiBi (not offered)"]


def test_gemma_2_takes_float16_only_where_float32_does_not_fit():
    assert plan(GEMMA_2B, "t4:24GiB")["dtype"] == "float32"
    tight = plan(GEMMA_2B, "rtx2080ti")
    assert (tight["dtype"], tight["servable"]) == ("float16", True)
    assert "can overflow" in tight["notes"][0]


def test_a_length_that_the_user_gave_is_never_reduced():
    assert plan(R1_DISTILL, "sm80:8GiB")["max_model_len"] < 131072
    for settings, words in (
        ({"max_model_len": 131072}, "--max-model-len 131072 exceeds the cache"),
        ({"max_model_len": 131073}, "longer than the model's 131072"),
        ({"kv_cache_tokens": 10**6}, "--kv-cache-tokens 1000000 does not fit"),
    ):
        verdict = plan(R1_DISTILL, "sm80:8GiB", **settings)
        assert not verdict["servable"]
        assert words in verdict["problems"][0]


def test_a_missing_library_is_a_need_on_a_named_card_and_a_refusal_here(monkeypatch):
    monkeypatch.setattr(Library, "lack", lambda library: f"needs {library.name}")
    attention = plan(R1_DISTILL, "h100")["attention"][0]
    assert (attention["plugin"], attention["needs"]["triton"]) == ("triton", ["needs triton"])
    registry, here = Registry(), replace(named_card("h100"), present=True)
    made = make_plan(ModelFacts.read(R1_DISTILL, registry), [here], Settings.load(model="any"), registry)
    assert (made.plugins, made.ops, made.attention[0].rejected["triton"]) == (
        ["sdpa"],
        "torch",
        ["needs triton"],
    )


def test_every_reason_is_given_and_features_do_not_mix_across_combinations():
    support = Support(
        device_type="cuda",
        dtypes=("float16",),
        head_dims=(64, 128),
        group_sizes=range(1, 5),
        page_sizes=(16,),
    )
    declared = Capabilities(
        supports=(replace(support, features=[Feature.WINDOW]), replace(support, features=[Feature.ALIBI]))
    )
    spec = AttentionSpec(
        num_heads=7, num_kv_heads=1, head_dim=80, dtype="float32", kv_dtype="float32", page_size=16, scale=1
    )
    assert declared.refusals(replace(spec, window=4, alibi=True), named_card("t4")) == [
        "dtype float32 (offers float16)",
        "head dim 80 (offers 64, 128)",
        "GQA group 7 (offers 1 to 4)",
        "ALiBi (offered only in another combination)",
    ]


def test_the_command_s_json_and_exit_codes(tmp_path):
    QWEN_SMALL.save_pretrained(tmp_path)
    done = mortice("plan", tmp_path, "--device", "t4", "--json")
    assert (done.returncode, json.loads(done.stdout)) == (0, plan(QWEN_SMALL, "t4"))
    done = mortice("plan", tmp_path, "--device", "t4", "--attention-plugin", "numba")
    assert done.returncode == 1
    assert "device cuda sm75 (offers cpu)" in done.stdout
    assert "There is no device 't5'" in refusal("plan", tmp_path, "--device", "t5")


def test_code_for_a_card():
    built = ["sm_75", "sm_80", "sm_90a", "compute_90"]
    assert [has_code_for(card, built) for card in (70, 75, 89, 120)] == [False, True, True, True]
    assert not has_code_for(120, built[:3])


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/box",
            {
                "pod/memory.max": "1000",
                "pod/memory.current": "700",
                "pod/memory.stat": "anon 500\ninactive_file 150\nactive_file 50",
                "pod/box/memory.max": "max",
                "pod/cpu.max": "max 100000",
                "pod/box/cpu.max": "350000 100000",
            },
        ),
        (
            "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
            {
                "memory/memory.limit_in_bytes": "1000",
                "memory/memory.usage_in_bytes": "500",
                "cpu,cpuacct/cpu.cfs_quota_us": "300000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
        ),
    ],
)
def test_container_limits(tmp_path, membership, files):
    for name, text in ({"../../../proc/self/cgroup": membership} | files).items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert (free_host_memory(tmp_path), cpu_quota(tmp_path)) == (500, 3)
