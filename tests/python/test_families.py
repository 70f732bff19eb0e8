"""Mixtures of experts and their kinds of attention, beside transformers."""

import json
import re
import shlex

import numpy as np
import pytest
import random_gpt_oss
import tiny_models
from program import EMULATION, EXACT, LONG_IDS, Copy, distances

GPT_OSS_120B = {
    "model_type": "gpt_oss",
    "num_hidden_layers": 36,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 201088,
    "max_position_embeddings": 131072,
    "quantization_config": {"quant_method": "mxfp4"},
}
HUGE_LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2000,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "quantization_config": None,
}


class Saved(dict):
    """Each family's folder as it is published, its folder as it stands in memory, and its logits."""

    def __init__(self, make_folder):
        self.make_folder = make_folder

    def __missing__(self, family):
        model = tiny_models.build(family)
        folders = [
            tiny_models.save(model, self.make_folder(family), save_original_format=original)
            for original in (True, False)
        ]
        return self.setdefault(family, (*folders, tiny_models.logits_of(model, LONG_IDS)))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return Saved(tmp_path_factory.mktemp)


@pytest.mark.parametrize("family", tiny_models.EVERY_FAMILY)
def test_float32(nybble, saved, family):
    published, fused, expected = saved[family]
    for folder, flags in [
        (published, []),
        (published, EMULATION),
        (published, ["--max-num-batched-tokens", 7, "-tp", 2]),
        (fused, ["--max-num-batched-tokens", 1]),
    ]:
        assert distances(nybble.logits(folder, LONG_IDS, *EXACT, *flags), expected).max() < 1e-4, flags


@pytest.mark.parametrize("family", tiny_models.RELATIVES)
def test_relatives_on_cuda(nybble, saved, device, family):
    if device != "cuda":
        pytest.skip("their layers are those of other families, and the CPU has run them")
    folder, _, expected = saved[family]
    for rows in [512, 7, 1]:
        ours = nybble.logits(folder, LONG_IDS, "--device", device, "--max-num-batched-tokens", rows)
        assert np.median(distances(ours, expected)) < 0.03, rows


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_default_arithmetic(nybble, saved, device, family):
    folder, _, expected = saved[family]
    for flags in [[], ["--max-num-batched-tokens", 1], EMULATION]:
        assert np.median(distances(nybble.logits(folder, LONG_IDS, "--device", device, *flags), expected)) < 0.03
    report = nybble.json("verify", folder, "--device", device, "--tokens", 200, "-q", "mxfp4", "--activations", "mxfp4")
    assert report["passed"]
    names = [layer["name"] for layer in report["layers"]]
    assert any(name.endswith("activation codes") for name in names) == any(".experts." in name for name in names)


@pytest.mark.parametrize("family", ["gpt-oss", "deepseek", "minimax", "qwen3-next"])
def test_the_same_bits_for_any_threads_and_chunks(nybble, saved, family):
    flags = [saved[family][0], LONG_IDS, "--device", "cpu", "-q", "int4"]
    runs = [
        nybble.logits(*flags, "--threads", threads, "--max-num-batched-tokens", rows)
        for threads, rows in [(1, 512), (3, 7), (2, 1)]
    ]
    assert all(np.array_equal(run, runs[0]) for run in runs)


def test_gpt_oss_as_it_is_published(nybble, tmp_path):
    from transformers import AutoModelForCausalLM, Mxfp4Config

    config = tiny_models.GPT_OSS | {
        "model_type": "gpt_oss",
        "intermediate_size": 96,
        "quantization_config": {"quant_method": "mxfp4"},
    }
    random_gpt_oss.write(config, tmp_path)
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=Mxfp4Config(dequantize=True), attn_implementation="eager"
    )
    assert (
        distances(nybble.logits(tmp_path, LONG_IDS, *EXACT), tiny_models.logits_of(model.float(), LONG_IDS)).max()
        < 1e-4
    )

    copy = Copy(tmp_path, tmp_path / "copy")
    del copy.tensors["model.layers.1.mlp.experts.down_proj_scales"]
    assert "missing tensor model.layers.1.mlp.experts.down_proj_scales\n" in nybble.error("explain", copy.save())
    copy.config["num_local_experts"] = 4
    assert "tensor model.layers.0.mlp." in nybble.error("explain", copy.save())


@pytest.mark.parametrize("recipe", ["-q int4", "-q mxfp6 --activations mxfp6 --rotation 16", "-q fp8 --rotation 16"])
@pytest.mark.parametrize("family", ["qwen3-moe", "deepseek", "minimax", "qwen3.5-moe"])
def test_quantize_writes_experts_and_leaves_routers_and_towers(nybble, saved, tmp_path, family, recipe):
    for index, folder in enumerate(saved[family][:2]):
        written = tmp_path / str(index)
        nybble("quantize", folder, written, *recipe.split())
        assert np.array_equal(
            nybble.logits(written, LONG_IDS, *EXACT), nybble.logits(folder, LONG_IDS, *EXACT, *recipe.split())
        )
        config = json.loads((written / "config.json").read_text())["quantization_config"]
        assert any(name.endswith(".gate") for name in config.get("ignore") or config["exclude"])


def test_quantize_refuses_other_formats_for_the_stacks_of_gpt_oss(nybble, saved, tmp_path):
    assert "stacks all experts" in nybble.error("quantize", saved["gpt-oss"][0], tmp_path, "-q", "int8")


def test_towers_are_skipped_with_a_notice(nybble, saved, tmp_path):
    assert re.search(
        "skipping vision_tower, .*mm_projector, since there is no preproc", nybble("explain", saved["kimi"][0]).stderr
    )
    copy = Copy(saved["deepseek"][0], tmp_path)
    copy.tensors["model.layers.2.enorm.weight"] = ("F32", [1], bytes(4))
    copy.config["num_nextn_predict_layers"] = 0
    assert "unused tensor model.layers.2.enorm.weight" in nybble.error("explain", copy.save())
    copy.config["num_nextn_predict_layers"] = 1
    assert "skipping model.layers.2, since nothing is drafted" in nybble("explain", copy.save()).stderr


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("gpt-oss", {"num_experts_per_tok": 6}, "num_experts_per_tok must be from 1 to 5"),
        ("gpt-oss", {"layer_types": ["full_attention", "linear"]}, "'linear', not one of sliding_attention"),
        ("gpt-oss", {"layer_types": ["full_attention"]}, "layer_types lists too few layers"),
        ("deepseek", {"n_group": 3}, "n_group must divide the 8 experts"),
        ("deepseek", {"topk_group": 1}, "leaves fewer experts than a token chooses"),
        ("deepseek", {"scoring_func": "softmax"}, "only sigmoid is supported"),
        ("minimax", {"text_config": {"index_n_heads": 4}}, "must equal num_key_value_heads"),
    ],
)
def test_settings_that_cannot_be_met(nybble, saved, family, changes, words):
    assert words in nybble.error("explain", saved[family][0], "--hf-overrides", json.dumps(changes))


def test_experts_fall_to_the_emulation_alone_and_with_one_warning(nybble, saved):
    def kernels_and_warnings(*flags, disabled=()):
        common = [saved["deepseek"][0], "--device", "cpu", "-q", "mxfp4", *flags]
        env = {"NYBBLE_DISABLED_KERNELS": ",".join(["cpu_amx", "cpu_amx_moe", *disabled])}
        rows = nybble.json("explain", *common, env=env)["layers"]
        assert {row["kernel"] for row in rows if "shared_experts" in row["name"]} == {"cpu_int8"}
        assert not any(row["emulated"] for row in rows if ".experts." not in row["name"])
        log = nybble("score", *common, "--ids", "/dev/stdin", stdin="[4, 5]", env=env).stderr
        return {row["kernel"] for row in rows if ".experts.*." in row["name"]}, re.findall("warning: .*", log)

    assert kernels_and_warnings() == ({"cpu_int8_moe"}, [])
    assert kernels_and_warnings(disabled=["cpu_int8_moe", "cpu_bf16_moe"]) == ({"cpu_float_moe"}, [])
    assert kernels_and_warnings("--moe-backend", "emulation") == ({"emulation"}, [])
    kernels, (warning,) = kernels_and_warnings(disabled=["cpu_int8_moe", "cpu_bf16_moe", "cpu_float_moe"])
    assert kernels == {"emulation"} and "cpu_float_moe: disabled by NYBBLE_DISABLED_KERNELS" in warning


def explained(nybble, folder, config, *flags):
    (folder / "config.json").write_text(json.dumps(config))
    return nybble("explain", folder, "--load-format", "dummy", *flags).stdout


def test_gpt_oss_120b_fits_one_h100_since_windows_recycle_their_pages(nybble, tmp_path):
    memory = json.loads(explained(nybble, tmp_path, GPT_OSS_120B, "--platform", "h100", "--json"))["memory"]
    assert memory["fits"] and memory["context"] == 131072
    assert memory["weights"] == pytest.approx(65_248_815_744, rel=0.03)
    # Half of the layers keep the whole context, and the others one step of 16,384 tokens.
    assert memory["kv"] == pytest.approx((131072 + 16384) * 36864, rel=0.01)


@pytest.mark.parametrize(
    ("changes", "flags", "remedy"),
    [
        (HUGE_LLAMA, [], "--hf-overrides"),
        ({"num_hidden_layers": 24, "quantization_config": None}, [], "-tp 4"),
        ({"quantization_config": None}, ["--platform", "rtx3090", "-tp", 8], "--quantization int8"),
        ({"num_hidden_layers": 42}, [], "--max-num-batched-tokens"),
        ({"num_hidden_layers": 38}, ["--max-model-len", 131072, "--gpu-memory-utilization", 0.87], "--max-model-len"),
    ],
)
def test_a_model_that_does_not_fit_names_a_setting_that_does(nybble, tmp_path, changes, flags, remedy):
    flags = ["--platform", "h100", *flags]
    text = explained(nybble, tmp_path, GPT_OSS_120B | changes, *flags)
    setting = re.search(r"It does not fit: .* GB.*; (?:it fits with )?(.*?)(?: would)?\n", text)[1]
    assert remedy in setting
    assert "does not fit" not in explained(nybble, tmp_path, GPT_OSS_120B | changes, *flags, *shlex.split(setting))


def test_a_model_that_does_not_fit_fails_at_once(nybble, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GPT_OSS_120B | HUGE_LLAMA))
    assert re.search(r"needs [\d.]+ TB for weights", nybble.error("bench", tmp_path, "--load-format", "dummy"))


def test_bench_kernels_times_a_layer_of_experts(nybble, device):
    flags = ["bench-kernels", "--format", "mxfp4", "--shape", "128,96", "--device", device, "--experts", 8]
    cells = nybble.json(*flags, "--top-k", 2, "--rows", "1,20")
    assert [(cell["n"], cell["k"], cell["m"]) for cell in cells] == [(128, 96, 1), (128, 96, 20)]
    assert all(cell["kernel"].endswith("_moe") and cell["us"] > 0 for cell in cells)
    assert "more than the 8 experts" in nybble.error(*flags, "--top-k", 9)
