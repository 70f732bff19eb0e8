"""Small random models with towers, each with a tokenizer, a template and a processor. transformers is their oracle."""

import copy
import json
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import tiny_gemmas
import tiny_models as tiny
import torch
import transformers as tf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

NAMES = """<s> </s> <pad> <image> <fake_token_around_image> <global-img> <row_1_col_1> <row_1_col_2> <row_2_col_1>
    <row_2_col_2> <|vision_start|> <|image_pad|> <|vision_end|> <|vision_bos|> <|IMAGE|> <|vision_eos|> <|audio_bos|>
    <|AUDIO|> <|audio_eos|> <|media_begin|> <|media_content|> <|media_pad|> <|media_end|> <start_of_image>
    <image_soft_token> <end_of_image> <|image|> <|image> <image|> ]<]image[>[ <video>"""
SPECIAL = [*NAMES.split(), "]<]start of image[>[", "]<]end of image[>["]
ID = {token: index for index, token in enumerate(SPECIAL)}
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}:{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{% if part.type == 'image' %}IMAGE{% elif part.type == 'audio' %}"
    "<|audio_bos|><|AUDIO|><|audio_eos|>{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}</s>{% endfor %}"
    "<s>assistant:"
)


def tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    plain = Tokenizer(models.BPE({token: index for index, token in enumerate([*SPECIAL, *alphabet])}, []))
    plain.pre_tokenizer, plain.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    plain.add_special_tokens(SPECIAL)
    return plain


def text(config, **changes):
    return config | {"vocab_size": 320, "max_position_embeddings": 2048} | changes


@dataclass
class Family:
    kind: str
    config: dict
    processor: object
    written: str  # by the template
    token: str
    spelled: str = ""  # what a picture becomes, around {} for its tokens, if that is not as it is written
    settings: dict = field(default_factory=dict)  # beside the processor's own
    step_tokens: int = 13


def resize_as_pillow(image, size, **_):
    """For the processors that transformers has only over torchvision, whose filter rounds a little otherwise."""
    planes = [Image.fromarray(one.numpy()).resize(size[::-1], Image.BICUBIC) for one in image.flatten(0, -3)]
    return torch.from_numpy(np.stack(planes)).unflatten(0, image.shape[:-2])


def by_area(**options):
    return tf.Qwen2VLImageProcessorPil(patch_size=2, size={"shortest_edge": 64, "longest_edge": 900}, **options)


QWEN_IDS = {"image_token_id": ID["<|image_pad|>"], "video_token_id": ID["<video>"]}
QWEN = {"written": "<|vision_start|><|image_pad|><|vision_end|>", "token": "<|image_pad|>"}
TOWER = {"hidden_size": 48, "intermediate_size": 44, "patch_size": 2}
QWEN_TOWER = TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 64}
# Ranks cut at multiples of 32 channels. So two share out these heads, and of the others the second rank gets none.
WINDOWS = QWEN_TOWER | {"hidden_size": 64, "window_size": 12, "fullatt_block_indexes": [1]}
TABLE = QWEN_TOWER | {"num_position_embeddings": 25}
CLIP = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
HYBRID_ROPE = tiny.HYBRID["rope_parameters"] | {"rope_theta": 50.0, "mrope_section": [2, 1, 1]}
MROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [6, 5, 5]}
GEMMA4_TOWER = CLIP | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 64}
GEMMA4 = {
    "kind": "Gemma4ForConditionalGeneration",
    "processor": tf.Gemma4ImageProcessorPil(patch_size=2, max_soft_tokens=70),
    "written": "<|image|>",
    "token": "<|image|>",
    "spelled": "<|image>{}<image|>",
    "step_tokens": 75,
}
FAMILIES = {
    "smolvlm": Family(
        "Idefics3ForConditionalGeneration",
        {
            "text_config": text(tiny.DENSE, model_type="llama"),
            "vision_config": CLIP | {"image_size": 13},
            "image_token_id": ID["<image>"],
        },
        tf.Idefics3ImageProcessorPil(size={"longest_edge": 22}, max_image_size={"longest_edge": 13}),
        "<image>",
        "<image>",
    ),
    "qwen3.5": Family(
        "Qwen3_5ForConditionalGeneration",
        {"text_config": text(tiny.HYBRID, intermediate_size=96, rope_parameters=HYBRID_ROPE), "vision_config": TABLE}
        | QWEN_IDS,
        by_area(image_mean=[0.5] * 3, image_std=[0.5] * 3),
        **QWEN,
    ),
    "qwen3-vl": Family(
        "Qwen3VLForConditionalGeneration",
        {
            "text_config": text(tiny.DENSE, num_hidden_layers=3, rope_parameters=MROPE),
            "vision_config": TABLE | {"deepstack_visual_indexes": [0, 1]},
        }
        | QWEN_IDS,
        by_area(),
        **QWEN,
    ),
    "qwen2.5-vl": Family(
        "Qwen2_5_VLForConditionalGeneration",
        {"text_config": text(tiny.OMNI["text_config"], rope_parameters=MROPE), "vision_config": WINDOWS} | QWEN_IDS,
        by_area(),
        **QWEN,
    ),
    "omni": Family(
        "Qwen2_5OmniThinkerForConditionalGeneration",
        {
            "text_config": text(tiny.OMNI["text_config"], rope_parameters=MROPE),
            "vision_config": WINDOWS,
            "audio_config": tiny.OMNI["audio_config"] | {"encoder_layers": 2, "d_model": 32, "n_window": 5},
            "image_token_index": ID["<|IMAGE|>"],
            "audio_token_index": ID["<|AUDIO|>"],
            "video_token_index": ID["<video>"],
            "vision_start_token_id": ID["<|vision_bos|>"],
            "audio_start_token_id": ID["<|audio_bos|>"],
        },
        by_area(),
        "<|vision_bos|><|IMAGE|><|vision_eos|>",
        "<|IMAGE|>",
        settings={"feature_size": 128, "chunk_length": 4},
    ),
    "kimi": Family(
        "Kimi_K25ForConditionalGeneration",
        {
            "text_config": text(tiny.LATENT, n_group=1, topk_group=1),
            "vision_config": CLIP | {"pos_emb_height": 5, "pos_emb_width": 5},
            "projection_hidden_size": 48,
            "image_token_id": ID["<|media_pad|>"],
            "video_token_id": ID["<video>"],
        },
        tf.Kimi_K25ImageProcessor(patch_size=2, max_patches=100, size={"max_height": 16, "max_width": 16}),
        "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>",
        "<|media_pad|>",
    ),
    "minimax": Family(
        "MiniMaxM3SparseForConditionalGeneration",
        {
            "text_config": text(tiny.MINIMAX),
            "vision_config": CLIP | {"hidden_size": 40},
            "projector_hidden_size": 24,
            "image_token_index": ID["]<]image[>["],
            "video_token_index": ID["<video>"],
        },
        tf.MiniMaxM3VLImageProcessor(patch_size=2, size={"shortest_edge": 64, "longest_edge": 900}),
        "]<]image[>[",
        "]<]image[>[",
        "]<]start of image[>[{}]<]end of image[>[",
    ),
    "gemma3": Family(
        "Gemma3ForConditionalGeneration",
        {
            "text_config": text(tiny_gemmas.GEMMA3),
            "vision_config": CLIP | {"image_size": 20, "vision_use_head": False},
            "mm_tokens_per_image": 25,
            "image_token_index": ID["<image_soft_token>"],
        },
        tf.Gemma3ImageProcessorPil(size={"height": 20, "width": 20}),
        "<start_of_image>",
        "<image_soft_token>",
        "\n\n<start_of_image>{}<end_of_image>\n\n",
        step_tokens=30,
    ),
    "gemma4": Family(
        config={
            "text_config": text(tiny_gemmas.WITHOUT_INPUTS),
            "vision_config": GEMMA4_TOWER | {"standardize": True},
            "image_token_id": ID["<|image|>"],
        },
        **GEMMA4,
    ),
    "gemma4-edge": Family(
        config={
            "text_config": text(tiny_gemmas.EDGE, vocab_size_per_layer_input=320, use_bidirectional_attention=None),
            "vision_config": GEMMA4_TOWER
            | {"use_clipped_linears": True, "num_attention_heads": 4, "num_key_value_heads": 2},
            "image_token_id": ID["<|image|>"],
        },
        **GEMMA4,
    ),
    "gemma4-unified": Family(
        config={
            "text_config": text(tiny_gemmas.GEMMA4),
            "vision_config": {"mm_embed_dim": 40, "output_proj_dims": 40, "patch_size": 2, "mm_posemb_size": 64},
            "image_token_id": ID["<|image|>"],
        },
        **GEMMA4
        | {
            "kind": "Gemma4UnifiedForConditionalGeneration",
            "processor": tf.Gemma4UnifiedImageProcessor(patch_size=2, max_soft_tokens=70),
        },
    ),
}


class Tiny:
    def __init__(self, name, folder):
        self.family = family = FAMILIES[name]
        kind = getattr(tf, family.kind)
        if name.startswith("gemma"):
            names = {"architectures": [family.kind], "model_type": kind.config_class.model_type}
            self.model = tiny_gemmas.build(family.config | names)
        else:
            config = kind.config_class(**copy.deepcopy(family.config), tie_word_embeddings=False)
            self.model = tiny.from_config(kind, config)
        for key, tensor in self.model.state_dict().items():
            if key.endswith(("put_min", "put_max")):
                tensor.fill_(1.5 if key.endswith("max") else -1.25)
            elif ("norm" in key and "vision_tower" in key) or ".ln_" in key or "_ln" in key:
                # Around 1 and 0, whatever the language model's norms add to their weights.
                tensor.copy_((tensor - tensor.mean() + key.endswith("weight")).bfloat16())
            elif "patch_embed" in key and tensor.ndim >= 4:
                tensor.mul_(0.25)  # or the blocks would hardly show
        self.folder = tiny.save(self.model, folder)
        self.tokenizer = tokenizer()
        self.tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(TEMPLATE.replace("IMAGE", family.written, 1))
        own = json.loads(family.processor.to_json_string())
        (folder / "preprocessor_config.json").write_text(json.dumps(own | family.settings))

    def spell(self, inputs, index):
        family = self.family
        if "rows" in inputs:
            tiles = {"rows": inputs["rows"], "cols": inputs["cols"]}
            tokens = {"fake_image_token": SPECIAL[4], "global_image_tag": SPECIAL[5], "image_token": family.token}
            return tf.Idefics3Processor.replace_image_token(type("", (), tokens | {"image_seq_len": 9}), tiles, index)
        if "image_grid_thw" in inputs:
            count = inputs["image_grid_thw"][index].prod() // 4
        else:
            count = inputs["num_soft_tokens_per_image"][index] if "image_position_ids" in inputs else 25
        return (family.spelled or family.written.replace(family.token, "{}")).format(family.token * int(count))

    def inputs(self, parts):
        """The ids of a user's message of texts, pictures and sounds, and the model's other arguments."""
        images = [part for part in parts if isinstance(part, Image.Image)]
        options = {"return_row_col_info": True} if "Idefics" in self.family.kind else {}
        with mock.patch("torchvision.transforms.v2.functional.resize", resize_as_pillow):
            inputs = dict(self.family.processor([images] if options else images, return_tensors="pt", **options))
        prompt, seen = "<s>user:", 0
        for part in parts:
            if isinstance(part, Image.Image):
                prompt, seen = prompt + self.spell(inputs, seen), seen + 1
            elif isinstance(part, str):
                prompt += part
            else:
                heard = tf.WhisperFeatureExtractor(**self.family.settings)(
                    part, sampling_rate=16000, padding="max_length", return_attention_mask=True, return_tensors="pt"
                )
                inputs |= {"input_features": heard.input_features, "feature_attention_mask": heard.attention_mask}
                count = self.model.model.audio_tower._get_feat_extract_output_lengths(heard.attention_mask.sum())[1]
                prompt += f"<|audio_bos|>{'<|AUDIO|>' * int(count)}<|audio_eos|>"
        for key in ("rows", "cols", "num_crops", "num_soft_tokens_per_image"):
            inputs.pop(key, None)
        return self.tokenizer.encode(prompt + "</s><s>assistant:").ids, inputs

    def logprobs(self, ids, inputs):
        tokens = torch.tensor([ids])
        kinds = (tokens == ID[self.family.token]).int()
        if self.family.kind.startswith(("Qwen3", "Qwen2_5_VL", "Gemma")):
            inputs = inputs | {"token_type_ids" if "Gemma3" in self.family.kind else "mm_token_type_ids": kinds}
        mask = torch.ones_like(tokens)
        if "Unified" in self.family.kind:
            # The masks of generate(), which are those of every Gemma 4. Its forward() would make others.
            rows, places = torch.zeros(1, len(ids), 1), torch.arange(len(ids))[None]
            mask = self.model.create_masks_for_generate(self.model.config, rows, mask, None, places, kinds)
        with torch.no_grad():
            output = self.model(input_ids=tokens, attention_mask=mask, use_cache=False, **inputs)
        return output.logits[0].log_softmax(-1).numpy()
