"""Makes the rotated auto-round checkpoints of tests/checkpoints, with their logits.

    pip install auto-round==0.16.1
    python tests/oracles/auto_round_rotations.py [NAME...]

The logits are those of the model that auto-round holds once it has quantized it, in fp32. Its own loader cannot stand
in for that: it fails on weights that were rotated in place, and misreads rotated heads and layers of floats.
"""

import json
import multiprocessing
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from auto_round import AutoRound
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHECKPOINTS = Path(__file__).resolve().parents[1] / "checkpoints"
VOCABULARY = 128
INT4 = {"scheme": "W4A16", "group_size": 32}
SPIN = {"algorithm": "spinquant", "r4": True}
# For each: what it is, its rotation, auto-round's other arguments, and the sizes that differ from the usual.
CASES = {
    "llama-ar-int4-hadamard": ("INT4, rotated in place in blocks of 64", {"block_size": 64}, INT4, {}),
    "llama-ar-mxfp4-hadamard": ("MXFP4 W4A4, each layer rotated", "default", {"scheme": "MXFP4"}, {}),
    "auto-round/nvfp4": ("NVFP4 W4A4, each layer rotated", "default", {"scheme": "NVFP4"}, {}),
    "auto-round/random": ("MXFP8, with a stored random Hadamard matrix", "random_hadamard", {"scheme": "MXFP8"}, {}),
    "auto-round/head": (
        "MXFP8, with a quantized head and o_proj left as floats",
        "default",
        {"scheme": "MXFP8", "quant_lm_head": True, "ignore_layers": "o_proj"},
        {},
    ),
    "auto-round/unfused": (
        "INT4, rotated in place with nothing fused, and k_proj left as floats",
        {"block_size": 32, "fuse_online_to_weight": False},
        INT4 | {"ignore_layers": "k_proj"},
        {},
    ),
    "auto-round/in-place": (
        "MXFP8, rotated in place, under the same config as if each layer were rotated",
        "inplace_hadamard",
        {"scheme": "MXFP8"},
        {},
    ),
    "auto-round/in-place-unfused": (
        "The same with nothing fused and k_proj left as floats, which no tensor tells from rotating each layer",
        {"hadamard_type": "inplace_hadamard", "fuse_online_to_weight": False},
        {"scheme": "MXFP8", "ignore_layers": "k_proj"},
        {},
    ),
    "auto-round/full-width": ("INT4, rotated in place without blocks", {"block_size": -1}, INT4, {}),
    "auto-round/spinquant": (
        "INT4 with SpinQuant's R1 to R4 at full width, that of R4 not a power of two",
        SPIN | {"r3": True},
        INT4,
        {"intermediate_size": 96},
    ),
    "auto-round/spinquant-random": (
        "INT4 with random R1 and R4 in blocks of 32, and k_proj left as floats",
        SPIN | {"rotation_size": 32, "random_r1": True, "random_r4": True},
        INT4 | {"ignore_layers": "k_proj"},
        {},
    ),
}


def save_source(folder, sizes):
    usual = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.for_model(
        "llama", vocab_size=VOCABULARY, num_hidden_layers=1, max_position_embeddings=512, **usual | sizes
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        noise = torch.randn_like(parameter)
        scale = 1 if "embed" in name else parameter.shape[-1] ** -0.5
        parameter.data = (1 + noise / 4 if "norm" in name else noise * scale).bfloat16().float()
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(i): i for i in range(VOCABULARY)}, unk_token="0"))
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0").save_pretrained(folder)


def quantizer(source, rotation, arguments, **options):
    torch.manual_seed(1)
    samples = list(torch.randint(3, VOCABULARY, (8, 1, 32)))
    return AutoRound(
        source,
        rotation_config=rotation,
        dataset=samples,
        nsamples=8,
        seqlen=32,
        iters=0,
        disable_opt_rtn=True,
        disable_model_free=True,
        amp=False,
        device_map="cpu",
        enable_torch_compile=False,
        **arguments | options,
    )


def make(name):
    about, rotation, arguments, sizes = CASES[name]
    folder = CHECKPOINTS / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    generator = np.random.default_rng(0)
    ids = [generator.integers(0, VOCABULARY, length).tolist() for length in [24] + [3] * 5]
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as output:
        save_source(source, sizes)
        model, _ = quantizer(source, rotation, arguments, low_cpu_mem_usage=False).quantize()
        with torch.no_grad():
            logits = np.concatenate([model.float()(torch.tensor([one])).logits[0].numpy() for one in ids])
        # Only the path that writes layer by layer can save a matrix that the layers share.
        shared = rotation == "random_hadamard"
        quantizer(source, rotation, arguments, low_cpu_mem_usage=shared).quantize_and_save(output)
        for pattern in ["config.json", "model*.safetensors*"]:
            for file in Path(output).rglob(pattern):
                shutil.copyfile(file, folder / file.name)
    rounds = arguments["scheme"] != "W4A16"
    ordinary = 0.2 if arguments["scheme"].endswith("FP4") else 0.04
    expected = {
        "about": f"{about}. Quantized and saved by auto-round.",
        "made_by": [f"{package} {version(package)}" for package in ["auto-round", "transformers"]],
        "oracle": "The model that auto-round held after quantizing, with its own hooks, in fp32.",
        "rounds_activations": rounds,
        "tolerance": {"long": ordinary, "long_float32": ordinary if rounds else 0.003, "short_float32": 0.002},
    }
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    (folder / "ids.json").write_text(json.dumps(ids) + "\n")
    np.save(folder / "logits.npy", logits)


if __name__ == "__main__":
    # auto-round patches its classes for good with the first rotation that it meets, so each case has a process.
    for case in sys.argv[1:] or CASES:
        process = multiprocessing.get_context("fork").Process(target=make, args=(case,))
        process.start()
        process.join()
        print(case, "failed" if process.exitcode else "made", flush=True)
