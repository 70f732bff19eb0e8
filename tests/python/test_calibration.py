"""`nybble quantize` with text to fit the weights to, its report, and its choices of layers."""

import json
import re

import numpy as np
import pytest
import tiny_models
import torch
from compressed_tensors.transform.utils.hadamard import deterministic_hadamard_matrix
from producers import by_compressed_tensors, logits_by_producer
from program import CHECKPOINTS, EXACT, LONG_IDS, SHORT_IDS, Copy, distances
from safetensors.torch import load_file
from test_prompts import byte_tokenizer
from transformers import AutoModelForCausalLM, GptOssConfig, GptOssForCausalLM, Mxfp4Config

SELF = ["--calibration", "self", "--calibration-tokens", 256]


def with_outliers(model):
    """Trained models have a few large channels, without which no scaling of inputs would be chosen."""
    for name, tensor in model.state_dict().items():
        if name.endswith("layernorm.weight"):
            tensor[3::29] *= 4
        elif name.endswith(("up_proj", "up_proj.weight", "input_linear.weight")):
            tensor[..., -7, :] *= 8
    return model


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def tensors_of(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = AutoModelForCausalLM.from_pretrained(CHECKPOINTS / "llama-bf16", dtype=torch.float32)
    return tiny_models.save(with_outliers(model), tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def ids(tmp_path_factory):
    rows = np.random.default_rng(1).integers(4, 128, (20, 64)).tolist()
    return write_lines(tmp_path_factory.mktemp("text") / "ids.jsonl", [{"input_ids": row} for row in rows])


@pytest.mark.parametrize(
    "recipe",
    [
        *(f"-q {name}" for name in ["int4", "mxfp4", "nvfp4", "mxfp6", "mxfp8", "fp8", "int8"]),
        "-q int4 --group-size 32 --ignore layers.0.mlp.down_proj",
        "-q int8 --group-size 64",
        "-q mxfp4 --activations mxfp8 --rotation 32",
    ],
)
def test_it_is_closer_to_the_floats_and_the_dialects_library_reads_it(nybble, llama, ids, tmp_path, recipe):
    nybble("quantize", llama, plain := tmp_path / "plain", *recipe.split())
    nybble("quantize", llama, fitted := tmp_path / "fitted", *recipe.split(), "--calibration", ids)
    floats, before, after = (nybble.logits(folder, LONG_IDS, *EXACT) for folder in (llama, plain, fitted))
    assert distances(after, floats).mean() < 0.9 * distances(before, floats).mean()
    assert np.median(distances(after[:8], logits_by_producer(fitted, LONG_IDS[:8]))) < 1e-4
    configs = [(folder / "config.json").read_text() for folder in (plain, fitted)]
    if "--rotation" in recipe:
        # Calibration chooses which layers keep it.
        configs = [json.loads(config) for config in configs]
        for config in configs:
            for place in config["quantization_config"]["transform_config"]["config_groups"]["hadamard"]["apply"]:
                del place["ignore"]
    assert configs[0] == configs[1]


@pytest.mark.parametrize("recipe", ["-q int8", "-q mxfp6"])
def test_a_rotation_stays_where_it_helps(nybble, ids, tmp_path, recipe):
    """No scale removes a large weight, which is in another column of each row, but a rotation spreads it out. Weights
    that are all of one size are exact as they are."""
    model = AutoModelForCausalLM.from_pretrained(CHECKPOINTS / "llama-bf16", dtype=torch.float32)
    weights = model.state_dict()
    spiky, even = (weights[f"model.layers.{layer}.mlp.down_proj.weight"] for layer in (1, 0))
    spiky[range(len(spiky)), range(len(spiky))] = 300 * spiky.std()
    even.copy_(even.sign() / 16)
    source = tiny_models.save(model, tmp_path / "floats")
    nybble("quantize", source, out := tmp_path / "out", *recipe.split(), "--rotation", 32, "--calibration", ids)
    rotated = {name for name in tensors_of(out) if name.endswith("input_rotation")}
    config = json.loads((out / "config.json").read_text())["quantization_config"]
    if "int8" in recipe:
        plain = config["transform_config"]["config_groups"]["hadamard"]["apply"][0]["ignore"]
        assert "model.layers.1.mlp.down_proj" not in plain and len(plain) > 1
    else:
        listed = config["algo_config"][0]["online_config"]["online_rotation_layers"]
        assert rotated == {f"{name}.input_rotation" for name in listed} and 0 < len(listed) < 14
    assert (
        np.median(distances(nybble.logits(out, SHORT_IDS[:8], *EXACT), logits_by_producer(out, SHORT_IDS[:8]))) < 1e-4
    )


@pytest.mark.parametrize("family", ["mistral", "qwen3-moe"])
def test_a_rotation_is_folded_into_the_values(nybble, ids, tmp_path, family):
    model = tiny_models.build(family)
    for name, tensor in model.state_dict().items():
        if name.endswith("v_proj.weight"):
            tensor[5] *= 32
        elif name.endswith("o_proj.weight"):
            tensor /= 4
    source = tiny_models.save(model, tmp_path / "floats")
    recipe = ["-q", "int8", "--activations", "int8", "--ignore", "mlp"]
    nybble("quantize", source, out := tmp_path / "out", *recipe, "--calibration", ids)
    name = next(name for name in tensors_of(source) if name.endswith("v_proj.weight"))
    steps = tensors_of(out)[name + "_scale"].float()[:16]
    assert steps.max() < 2 * steps.min()
    assert "transform_config" not in (out / "config.json").read_text()
    floats = nybble.logits(source, LONG_IDS, *EXACT)
    before, after = (nybble.logits(at, LONG_IDS, *EXACT, *flags) for at, flags in [(source, recipe[:4]), (out, [])])
    assert np.median(distances(after, floats)) < 0.7 * np.median(distances(before, floats))


def textbook_gptq(weights, moments):
    """Algorithm 1 of Frantar et al., for rows that are one int4 group each, with the largest inputs first."""
    order = np.argsort(-np.diag(moments))
    rest, moments = weights[:, order], moments[np.ix_(order, order)]
    factor = np.linalg.cholesky(np.linalg.inv(moments + 0.01 * np.diag(moments).mean() * np.eye(len(order)))).T
    step = (rest.max(1) - rest.min(1)) / 15
    zero = np.round(-rest.min(1) / step)
    result = np.empty_like(weights)
    for i, column in enumerate(order):
        result[:, column] = (np.clip(np.round(rest[:, i] / step) + zero, 0, 15) - zero) * step
        rest[:, i:] -= np.outer((rest[:, i] - result[:, column]) / factor[i, i], factor[i, i:])
    return result


def test_on_other_text_a_layer_is_as_good_as_by_the_papers_algorithm(nybble, llama, tmp_path):
    seen, unseen = np.random.default_rng(2).integers(4, 128, (2, 16, 512))
    text = write_lines(tmp_path / "text.jsonl", [{"input_ids": row} for row in seen.tolist()])
    nybble("quantize", llama, out := tmp_path / "out", "-q", "int4", "--calibration", text, "--ignore", "layers.0")
    floats = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32).model
    layer = floats.layers[1]
    fitted = by_compressed_tensors(out, {}).model.layers[1]
    with torch.no_grad():
        first, second = (
            floats(torch.tensor(ids), output_hidden_states=True).hidden_states[1].flatten(0, 1)
            for ids in (seen, unseen)
        )
        x, y = (layer.input_layernorm(states).double().numpy() for states in (first, second))
        ours = fitted.self_attn.q_proj(fitted.input_layernorm(second)).numpy()
        weights = layer.self_attn.q_proj.weight.double().numpy()
    theirs = y @ textbook_gptq(weights.copy(), x.T @ x).T
    assert np.linalg.norm(ours - y @ weights.T) < np.linalg.norm(theirs - y @ weights.T)


@pytest.mark.parametrize("family", sorted(set(tiny_models.EVERY_FAMILY) - {"gpt-oss", "llama4", "qwen3-vl-moe"}))
def test_scales_are_folded_without_changing_a_familys_logits(nybble, tmp_path, family):
    model = with_outliers(tiny_models.build(family))
    source = tiny_models.save(model, tmp_path / "floats", save_original_format=False)
    nybble("quantize", source, out := tmp_path / "out", "-q", "int8", *SELF)
    floats = nybble.logits(source, SHORT_IDS, *EXACT)
    before = distances(nybble.logits(source, SHORT_IDS, *EXACT, "-q", "int8"), floats)
    assert np.median(distances(nybble.logits(out, SHORT_IDS, *EXACT), floats)) < 2 * np.median(before)


def test_norms_that_add_one_are_scaled(nybble, tmp_path):
    source = tiny_models.save(with_outliers(tiny_models.build("qwen3.5")), tmp_path / "floats")
    nybble("quantize", source, tmp_path / "out", "-q", "int8", *SELF)
    name = "model.layers.0.post_attention_layernorm.weight"
    before, after = (tensors_of(folder)[name] for folder in (source, tmp_path / "out"))
    assert after.dtype == before.dtype and not after.equal(before)


def test_experts_gain_and_those_that_no_token_chose_are_written(nybble, ids, tmp_path):
    source = tiny_models.save(with_outliers(tiny_models.build("qwen3-moe")), tmp_path / "floats")
    floats = nybble.logits(source, LONG_IDS, *EXACT)
    one_token = write_lines(tmp_path / "one.jsonl", [{"input_ids": [5] * 16}])
    errors = []
    for index, flags in enumerate([[], ["--calibration", ids], ["--calibration", one_token]]):
        done = nybble("quantize", source, tmp_path / str(index), "-q", "int4", "--ignore", "self_attn", *flags)
        errors.append(np.median(distances(nybble.logits(tmp_path / str(index), LONG_IDS, *EXACT), floats)))
    assert errors[1] < 0.9 * errors[0] and errors[2] < 1.2 * errors[0]
    assert "no token chose" in done.stderr and "has no text to spare" in done.stderr


def test_the_folded_expansion_of_mla_is_calibrated(nybble, ids, tmp_path):
    model = tiny_models.build("deepseek")
    for name, tensor in model.state_dict().items():
        if name.endswith("kv_a_layernorm.weight"):
            tensor[1::7] *= 6
    source = tiny_models.save(model, tmp_path / "floats")
    floats, errors = nybble.logits(source, LONG_IDS, *EXACT), []
    for name, flags in [("plain", []), ("fitted", ["--calibration", ids])]:
        done = nybble("quantize", source, tmp_path / name, "-q", "nvfp4", "--ignore", "re:(?!.*kv_b_proj)", *flags)
        errors.append(np.median(distances(nybble.logits(tmp_path / name, LONG_IDS, *EXACT), floats)))
    assert errors[1] < 0.8 * errors[0] and "without calibration" not in done.stderr
    assert "cache is latent" in nybble.error("quantize", source, tmp_path / "kv", "-q", "int8", "--kv-scales", *SELF)


def test_gpt_oss_is_written_in_its_own_method(nybble, ids, tmp_path):
    # 96 rows of an expert end inside a panel.
    model = tiny_models.from_config(
        GptOssForCausalLM, GptOssConfig(**tiny_models.GPT_OSS | {"hidden_size": 96}, tie_word_embeddings=False)
    )
    source = tiny_models.save(model, tmp_path / "floats")
    floats, errors = nybble.logits(source, LONG_IDS, *EXACT), []
    for name, flags in [("plain", []), ("fitted", ["--calibration", ids])]:
        nybble("quantize", source, out := tmp_path / name, "-q", "mxfp4", *flags)
        errors.append(np.median(distances(ours := nybble.logits(out, LONG_IDS, *EXACT), floats)))
    assert errors[1] < errors[0] < 0.3
    theirs = AutoModelForCausalLM.from_pretrained(out, quantization_config=Mxfp4Config(dequantize=True)).float()
    with torch.no_grad():
        assert distances(ours, theirs(torch.tensor([LONG_IDS])).logits[0].numpy()).max() < 1e-4


def test_threads_do_not_change_the_codes(nybble, llama, tmp_path):
    for threads in (1, 3):
        nybble("quantize", llama, tmp_path / str(threads), "-q", "nvfp4", *SELF, "--threads", threads)
    assert files_of(tmp_path / "1") == files_of(tmp_path / "3")


def test_the_report_is_true(nybble, tmp_path):
    source = tiny_models.save(tiny_models.build("mistral"), tmp_path / "floats")
    text = write_lines(tmp_path / "text.jsonl", [{"input_ids": LONG_IDS}])
    report = nybble("quantize", source, out := tmp_path / "out", "-q", "mxfp4", "--evaluation", text).stdout
    ours, floats = (torch.tensor(nybble.logits(at, LONG_IDS, "--device", "cpu")).log_softmax(1) for at in (out, source))
    weights = sum(tensor.numel() for tensor in tensors_of(source).values())
    expected = [
        4.25,
        8 * sum(tensor.nbytes for tensor in tensors_of(out).values()) / weights,
        len(LONG_IDS),
        (floats.exp() * (floats - ours)).sum(1).mean(),
        100 * (floats.argmax(1) == ours.argmax(1)).float().mean(),
        *((-logs[range(len(LONG_IDS) - 1), LONG_IDS[1:]].mean()).exp() for logs in (ours, floats)),
    ]
    figures = re.findall(r"(?<= )\d[\d.e+-]*", report.split("\n", 1)[1])
    assert list(map(float, figures)) == pytest.approx(list(map(float, expected)), rel=0.006)


def test_held_out_text_is_not_calibrated_on(nybble, llama, tmp_path):
    """Five lines, each there twice. One is held out, even if the file is named for both."""
    lines = [{"input_ids": [token] * 20} for token in range(5, 10)] * 2
    text = write_lines(tmp_path / "text.jsonl", lines)
    done = nybble("quantize", llama, tmp_path / "out", "-q", "int4", "--calibration", text, "--evaluation", text)
    assert "calibrating on 80 tokens" in done.stderr and "over 20 tokens" in done.stdout


@pytest.fixture
def chat_model(tmp_path):
    """With a token for each byte."""
    model = AutoModelForCausalLM.from_pretrained(CHECKPOINTS / "llama-bf16")
    model.resize_token_embeddings(320, mean_resizing=False)
    tokenizer = byte_tokenizer(tiny_models.save(model, tmp_path / "model"))
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    (tmp_path / "model/chat_template.jinja").write_text(tokenizer.chat_template)
    return tmp_path / "model", tokenizer


def test_each_kind_of_file_gives_the_tokens_of_transformers(nybble, chat_model, tmp_path):
    model, tokenizer = chat_model
    chats = [[{"role": "user", "content": f"Is {n} odd?"}, {"role": "assistant", "content": "Né"}] for n in range(6)]
    texts = [tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats]
    files = [
        write_lines(tmp_path / "ids.jsonl", [{"input_ids": tokenizer.encode(text)} for text in texts]),
        write_lines(tmp_path / "texts", [{"text": text, "messages": None} for text in texts]),
        write_lines(tmp_path / "chats.JSONL", [{"messages": chat, "id": 1} for chat in chats]),
    ]
    files[2].write_bytes(b"\xef\xbb\xbf" + files[2].read_bytes().replace(b"\n", b"\r\n\r\n"))
    for index, file in enumerate(files):
        nybble("quantize", model, tmp_path / str(index), "-q", "int4", "--calibration", file)
        assert files_of(tmp_path / str(index)) == files_of(tmp_path / "0")


def test_plain_text_is_cut_between_characters_and_none_is_lost(nybble, chat_model, tmp_path):
    (text := tmp_path / "text.txt").write_text("".join(map(chr, range(0x4E00, 0x4E00 + 301))))
    done = nybble("quantize", chat_model[0], tmp_path / "out", "-q", "int4", "--calibration", text)
    counts = re.findall(r"(?:calibrating on|over) (\d+) tokens", done.stderr + done.stdout)
    assert len(counts) == 2 and sum(map(int, counts)) == 903
    assert "that the model wrote" in nybble("quantize", chat_model[0], tmp_path / "own", "-q", "int4", *SELF).stdout


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "holds too little text"),
        ('\n{"input_ids": [1, 2', "line 2"),
        ('{"conversations": []}', 'line 1: each line must be an object with "messages", "text" or "input_ids"'),
        ('{"input_ids": [1, 128]}', "line 1: token 128 is not among the model's 128"),
        ('{"messages": [{"role": "user", "content": "Hi"}]}', "has no chat template"),
    ],
)
def test_a_bad_file_is_named(nybble, llama, tmp_path, content, words):
    (text := tmp_path / "text.jsonl").write_text(content)
    error = nybble.error("quantize", llama, tmp_path / "out", "-q", "int4", "--calibration", text)
    assert words in error and "text.jsonl" in error
    assert list(tmp_path.iterdir()) == [text]


# The first two are fitted only after the layer that reads their outputs.
@pytest.mark.parametrize("module", ["self_attn.v_proj", "mlp.up_proj", "mlp.down_proj"])
def test_a_weight_that_is_not_finite_is_named(nybble, ids, tmp_path, module):
    copy = Copy("llama-bf16", tmp_path)
    dtype, shape, data = copy.tensors[name := f"model.layers.1.{module}.weight"]
    copy.tensors[name] = (dtype, shape, data[:-2] + b"\x80\x7f")
    done = nybble("quantize", copy.save(), tmp_path / "out", "-q", "int4", "--calibration", ids, status=1)
    assert done.stderr.endswith(f"error: tensor {name} is not finite\n")


def test_ignored_layers_stay_and_the_others_keep_their_codes(nybble, llama, tmp_path):
    nybble("quantize", llama, tmp_path / "all", "-q", "nvfp4")
    patterns = ["--ignore", "lm_head", "--ignore", "layers.0.mlp", "--ignore", r"re:.*\.1\..*o_proj$"]
    nybble("quantize", llama, out := tmp_path / "some", "-q", "nvfp4", *patterns)
    floats, every, some = map(tensors_of, (llama, tmp_path / "all", out))
    kept = {name for name in some if name.endswith("proj.weight")}
    assert kept == {name for name in floats if ".0.mlp." in name or ".1.self_attn.o_proj" in name}
    for name, tensor in some.items():
        assert tensor.view(torch.uint8).equal((floats if name in kept else every)[name].view(torch.uint8))
    assert distances(nybble.logits(out, SHORT_IDS[:8], *EXACT), logits_by_producer(out, SHORT_IDS[:8])).max() < 1e-4


@pytest.mark.parametrize("name", ["int4", "mxfp4", "nvfp4"])
def test_a_token_with_massive_activations_does_not_outweigh_the_rest(nybble, tmp_path, name):
    """As granite-4.0-350m's first token, which leaves one MLP 3,000 times larger. One row of weights is all zeros."""
    model = AutoModelForCausalLM.from_pretrained(CHECKPOINTS / "llama-bf16", dtype=torch.float32)
    weights = model.state_dict()
    weights["model.embed_tokens.weight"][:, 0] = weights["model.layers.0.self_attn.o_proj.weight"][0] = 0
    weights["model.embed_tokens.weight"][3, 0] = 100
    weights["model.layers.0.mlp.gate_proj.weight"][::3, 0] = weights["model.layers.0.mlp.up_proj.weight"][::3, 0] = 5
    source = tiny_models.save(model, tmp_path / "floats")
    rows = np.random.default_rng(1).integers(4, 128, (20, 63)).tolist()
    text = write_lines(tmp_path / "ids.jsonl", [{"input_ids": [3, *row]} for row in rows])
    floats, errors = nybble.logits(source, LONG_IDS, *EXACT), []
    # Gate and up stay floats, since those weights would coarsen their own groups.
    recipe = ["-q", name, "--ignore", "layers.0.mlp.gate_proj", "--ignore", "layers.0.mlp.up_proj"]
    for folder, more in {"plain": [], "fitted": ["--calibration", text]}.items():
        nybble("quantize", source, tmp_path / folder, *recipe, *more)
        errors.append(distances(nybble.logits(tmp_path / folder, LONG_IDS, *EXACT), floats).mean())
    assert errors[1] < 0.9 * errors[0]


@pytest.fixture(scope="module")
def one_line(tmp_path_factory):
    """Flags under which calibration sees LONG_IDS and nothing else."""
    folder = tmp_path_factory.mktemp("one_line")
    seen = write_lines(folder / "seen.jsonl", [{"input_ids": LONG_IDS}])
    return ["--calibration", seen, "--evaluation", write_lines(folder / "other.jsonl", [{"input_ids": SHORT_IDS}])]


@pytest.mark.parametrize(("name", "top"), [("fp8", 224), ("int8", 127), ("nvfp4", 224 * 6)])
def test_static_scales_span_the_inputs_that_transformers_sees(nybble, llama, one_line, tmp_path, name, top):
    nybble("quantize", llama, out := tmp_path / "out", "-q", name, "--static-activations", *one_line)
    model, written, inputs = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32), tensors_of(out), {}
    # The norms now divide the inputs of q, k, v, gate and up.
    norms = {key: tensor.float() for key, tensor in written.items() if "layernorm" in key}
    factors = {key: tensor / model.state_dict()[key] for key, tensor in norms.items()}
    for key, module in model.named_modules():
        module.register_forward_pre_hook(lambda _, given, key=key: inputs.update({key: given}))
    with torch.no_grad():
        model(torch.tensor([LONG_IDS]))
    layer = "model.layers.1."
    # Each head's values come rotated.
    size = model.config.head_dim
    heads = inputs[layer + "self_attn.o_proj"][0].reshape(-1, size)
    inputs[layer + "self_attn.o_proj"] = [heads @ deterministic_hadamard_matrix(size, torch.float32) / size**0.5]
    for module, factor in [
        ("self_attn.k_proj", factors[layer + "input_layernorm.weight"]),
        ("self_attn.o_proj", 1),
        ("mlp.up_proj", factors[layer + "post_attention_layernorm.weight"]),
    ]:
        key = layer + module
        step = 1 / written[key + ".input_global_scale"] if name == "nvfp4" else written[key + ".input_scale"]
        assert float(step) * top == pytest.approx(float((inputs[key][0] * factor).abs().max()), rel=0.03)
    ours = nybble.logits(out, SHORT_IDS[:8], *EXACT)
    assert np.median(distances(ours, logits_by_producer(out, SHORT_IDS[:8]))) < 1e-4
    assert distances(ours, nybble.logits(out, SHORT_IDS[:8], *EXACT, "--activations", "none")).min() > 1e-3


def test_experts_share_a_static_scale_even_if_no_token_chose_them(nybble, tmp_path):
    source = tiny_models.save(tiny_models.build("qwen3-moe"), tmp_path / "floats")
    text = write_lines(tmp_path / "one.jsonl", [{"input_ids": [5] * 16}])
    done = nybble(
        "quantize", source, out := tmp_path / "out", "-q", "fp8", "--static-activations", "--calibration", text
    )
    scales = [float(t) for key, t in tensors_of(out).items() if re.search(r"\.1\.mlp\.experts.*down_proj.input_s", key)]
    assert "no token chose" in done.stderr and len(scales) > 1 and set(scales) == {scales[0]} and scales[0] < 1
    assert np.median(distances(*(nybble.logits(at, [5] * 4, *EXACT) for at in (out, source)))) < 0.2


def test_kv_scales_span_the_cache_of_transformers(nybble, one_line, tmp_path):
    source = tiny_models.save(tiny_models.build("glm4-moe"), tmp_path / "floats")
    nybble("quantize", source, out := tmp_path / "out", "-q", "int8", "--kv-scales", *one_line)
    with torch.no_grad():
        cache = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(torch.tensor([LONG_IDS]))
    written = tensors_of(out)
    for index, layer in enumerate(cache.past_key_values.layers):
        scales = [224 * float(written[f"model.layers.{index}.self_attn.{part}_scale"]) for part in "kv"]
        assert scales == pytest.approx([float(layer.keys.abs().max()), float(layer.values.abs().max())], rel=0.03)


def test_the_dialects_library_rounds_its_cache_by_those_scales(nybble, one_line, tmp_path):
    source = tiny_models.save(tiny_models.build("mistral"), tmp_path / "floats")
    nybble("quantize", source, out := tmp_path / "out", "-q", "int8", "--kv-scales", *one_line)
    with torch.no_grad():
        expected = by_compressed_tensors(out, {})(torch.tensor([SHORT_IDS[:8]])).logits[0].numpy()
    assert np.median(distances(nybble.logits(out, SHORT_IDS[:8], *EXACT, "--kv-cache-dtype", "fp8"), expected)) < 1e-4


@pytest.mark.parametrize("name", ["int4", "nvfp4"])
def test_bits_go_to_the_layer_that_matters(nybble, ids, tmp_path, name):
    model = AutoModelForCausalLM.from_pretrained(CHECKPOINTS / "llama-bf16", dtype=torch.float32)
    for key, tensor in model.state_dict().items():
        if key.endswith(("o_proj.weight", "down_proj.weight")) and ".1.mlp" not in key:
            tensor /= 16
    model.model.norm.weight.data /= 64  # or it is so sure of each token that no rounding shows in the KL
    source = tiny_models.save(model, tmp_path / "floats")
    nybble("quantize", source, out := tmp_path / "out", "-q", name, "--bits", 6.3, "--calibration", ids)
    groups = json.loads((out / "config.json").read_text())["quantization_config"]["config_groups"].values()
    (in_int8,) = (group["targets"] for group in groups if group["weights"]["num_bits"] == 8)
    assert {f"model.layers.1.mlp.{part}_proj" for part in ("gate", "up", "down")} <= set(in_int8)
    stored = sum(t.nbytes for key, t in tensors_of(out).items() if re.search("proj.weight_(packed|scale|zero)", key))
    weights = sum(tensor.numel() for key, tensor in tensors_of(source).items() if "proj" in key)
    assert 6 < 8 * stored / weights <= 6.3
    assert distances(nybble.logits(out, SHORT_IDS[:8], *EXACT), logits_by_producer(out, SHORT_IDS[:8])).max() < 1e-4


@pytest.mark.parametrize("family", ["qwen3-moe", "qwen3.5", "deepseek"])
def test_more_bits_bring_a_family_closer(nybble, ids, tmp_path, family):
    source = tiny_models.save(tiny_models.build(family), tmp_path / "floats")
    floats, errors = nybble.logits(source, LONG_IDS, *EXACT), []
    for name, flags in [("least", []), ("more", ["--bits", 7.5])]:
        nybble("quantize", source, tmp_path / name, "-q", "nvfp4", "--calibration", ids, *flags)
        errors.append(np.median(distances(nybble.logits(tmp_path / name, LONG_IDS, *EXACT), floats)))
    assert errors[1] < 0.6 * errors[0]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-q int4 --ignore attn", "--ignore attn matches no linear layer"),
        ("-q int4 --ignore re:(", "--ignore"),
        ("-q int4 --ignore *_proj", "leaves no layer to quantize"),
        ("-q mxfp4 --group-size 64", "applies to int4 and int8"),
        ("-q int4 --group-size 128", "does not divide the 192 inputs of model.layers.0.mlp.down_proj"),
        ("-q int4 --quantize-head", "is also the embedding table"),
        ("-q mxfp6 --quantize-embeddings", "is written as Quark"),
        ("-q mxfp6 --kv-scales --calibration self", "is written as Quark"),
        ("-q int4 --static-activations --calibration self", "applies to fp8, int8 and nvfp4"),
        ("-q mxfp4 --bits 4.1 --calibration self", "this format takes 4.25"),
        ("-q int4 --calibration nowhere.txt", "nowhere.txt"),
    ],
)
def test_choices_that_cannot_be_met(nybble, llama, tmp_path, flags, words):
    assert words in nybble.error("quantize", llama, tmp_path / "out", *flags.split())
    assert not list(tmp_path.iterdir())
