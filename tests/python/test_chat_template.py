"""Chat templates against transformers, which renders them with jinja2."""

import json
import random
import shutil
import subprocess
import unicodedata

import pytest
import template_cases as cases
from chat_requests import WEATHER, chosen_requests, message, random_requests
from llama_cpp_sources import published_models
from transformers import AutoTokenizer
from wheel_sources import published_template

HELLO = {"messages": [message("user", "Hello")]}
REQUESTS = chosen_requests() + random_requests(60)

# These must render whatever transformers renders. Any other may be refused instead.
SUPPORTED = [
    "meta-llama-Llama-3.1-8B-Instruct",
    "meta-llama-Llama-3.2-3B-Instruct",
    "meta-llama-Llama-3.3-70B-Instruct",
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-QwQ-32B",
    "Qwen-Qwen3-0.6B",
    "Qwen3-Coder",
    "Qwen3.5-4B",
    "HuggingFaceTB-SmolLM3-3B",
    "openai-gpt-oss-120b",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "deepseek-ai-DeepSeek-V3.1",
    "deepseek-ai-DeepSeek-V3.2",
    "moonshotai-Kimi-K2",
    "Kimi-K2-Instruct",
    "Kimi-K2-Thinking",
    "MiniMax-M1",
    "MiniMax-M2",
    "MiniMax-M3",
    "google-gemma-4-31B-it",
    "trl/gemma3",
    "deepseek-ai-DeepSeek-V4",
    "trl/deepseekv3",
    "trl/deepseekv4_1_flash",
    "GLM-4.6",
    "GLM-4.7-Flash",
    "trl/glm4moe",
    "trl/glm5",
    "trl/glm5_3_flash",
    "ibm-granite-granite-3.3-2B-Instruct",
    "ibm-granite-granite-4.0",
    "ibm-granite-granite-4.1",
    "llama4",
    "microsoft-Phi-3.5-mini-instruct",
    "trl/phi4",
    "trl/phi4_mini",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "unsloth-mistral-Devstral-Small-2507",
    "trl/mistral_7b_v0_3",
    "trl/mistral_medium_3_5",
    "muse-glimmer",
    "NVIDIA-Nemotron-Nano-v2",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "trl/nemotron_3_super",
    "trl/qwen2_5_vl",
    "trl/qwen3_vl",
    "trl/qwen3_8",
]


class Renderers:
    """Both renderers over one model folder. A refusal is None."""

    def __init__(self, programs, folder):
        self.program = programs / "render_template"
        self.folder = folder
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def results(self, jobs):
        lines = "".join(json.dumps({"model": str(self.folder), **job}) + "\n" for job in jobs)
        done = subprocess.run([self.program], input=lines.encode(), stdout=subprocess.PIPE, check=True)
        return [json.loads(line) for line in done.stdout.splitlines()]

    def ours(self, source, requests):
        (results,) = self.results([{"requests": requests} | ({} if source is None else {"template": source})])
        return results

    def theirs(self, source, request):
        options = {"add_generation_prompt": True, **request}
        messages = options.pop("messages")
        try:
            return self.tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False, **options)
        except Exception:
            return None

    def compare(self, source, requests, may_refuse=False):
        """Asserts that both agree, and returns how many requests were rendered."""
        results = self.ours(source, requests)
        for request, result in zip(requests, results, strict=True):
            if may_refuse and "error" in result:
                continue
            expected = self.theirs(source, request)
            if text_of(result) != expected:
                # Some templates print the time, which has moved on.
                earlier, (result,) = self.theirs(source, request), self.ours(source, [request])
                expected = earlier if text_of(result) == earlier else self.theirs(source, request)
            assert text_of(result) == expected, (result.get("error"), request)
        return sum("spans" in result for result in results)


def text_of(result):
    return "".join(text for text, _ in result["spans"]) if "spans" in result else None


@pytest.fixture(scope="module")
def renderers(programs, smollm):
    return Renderers(programs, smollm)


@pytest.fixture(scope="module")
def published():
    names = [path.stem for path in sorted((published_models() / "templates").glob("*.jinja"))]
    return {name: published_template(name) for name in names + SUPPORTED}


@pytest.mark.parametrize("source", ["{{ " + case + " }}" for case in cases.EXPRESSIONS] + cases.STATEMENTS)
def test_language(renderers, source):
    assert renderers.compare(source, [HELLO | cases.VARIABLES]) == 1


@pytest.mark.parametrize("source", cases.ERRORS)
def test_errors(renderers, source):
    assert renderers.compare(source, [HELLO | cases.VARIABLES]) == 0


@pytest.mark.parametrize("value", cases.KINDS)
def test_kinds(renderers, value):
    source = "".join(f"{{{{ {value} is {test} }}}} " for test in cases.TESTS) + f"{{{{ not {value} }}}}"
    assert renderers.compare(source, [HELLO | cases.VARIABLES]) == 1


def test_white_space_control(renderers):
    generator = random.Random(1)

    def space():
        return "".join(generator.choices([" ", "\t", "\n", "\r\n", "\r", "\u00a0", "a"], k=generator.randrange(4)))

    def tag(opening, inside, closing):
        signs = ["", "", "-", "+"]
        last = generator.choice(signs[:3] if closing == "}}" else signs)
        return f"{space()}{opening}{generator.choice(signs)} {inside} {last}{closing}{space()}"

    def piece():
        pairs = [tag("{%", name, "%}") + tag("{%", end, "%}") for name, end in [("if 1", "endif"), ("raw", "endraw")]]
        return generator.choice([tag("{{", "1", "}}"), tag("{#", "c", "#}"), *pairs])

    sources = ["".join(piece() for _ in range(3)) for _ in range(1000)]
    results = renderers.results({"template": source, "requests": [HELLO]} for source in sources)
    for source, (result,) in zip(sources, results, strict=True):
        assert text_of(result) == renderers.theirs(source, HELLO), source


def test_every_character(renderers):
    # Python and utf8proc may follow different versions of Unicode, so this keeps to what has long been settled.
    settled = [c for c in map(chr, range(0x20000)) if unicodedata.ucd_3_2_0.category(c) not in ("Cn", "Cs")]
    text = "".join(c for c in settled if all(unicodedata.ucd_3_2_0.category(d) != "Cn" for d in c.upper() + c.lower()))
    for expression in [
        "[text]",
        "text | upper",
        "text | lower",
        "text | tojson(true)",
        "text.split()",
        "text | indent",
    ]:
        assert renderers.compare("{{ " + expression + " }}", [HELLO | {"text": text}]) == 1


def test_the_models_own_template(renderers):
    assert renderers.compare(None, REQUESTS) > len(REQUESTS) // 2


@pytest.mark.parametrize("name", SUPPORTED)
def test_supported_template(renderers, published, name):
    assert renderers.compare(published[name], REQUESTS) >= len(REQUESTS) // 2


def test_any_other_template_is_equal_or_refused(renderers, published):
    others = [source for name, source in published.items() if name not in SUPPORTED]
    rendered = [renderers.compare(source, REQUESTS, may_refuse=True) for source in others]
    assert sum(count > 0 for count in rendered) > len(others) * 3 // 4


def test_no_template_takes_the_users_text_for_its_own(renderers, published):
    mark = "\u2603"

    def spoil(value, key=None):
        if isinstance(value, dict):
            return {k + mark * (key in ("arguments", "properties")): spoil(v, k) for k, v in value.items()}
        if isinstance(value, list):
            return [spoil(item) for item in value]
        return mark + value + mark if isinstance(value, str) and key not in ("role", "type") else value

    requests = [spoil(request) for request in chosen_requests()]
    jobs = [{"template": source, "requests": requests} for source in published.values()]
    for name, results in zip(published, renderers.results(jobs), strict=True):
        spans = [span for result in results for span in result.get("spans", [])]
        assert all(is_user for text, is_user in spans if mark in text), name
        assert name not in SUPPORTED or any(mark in text for text, _ in spans)


SHOW = "{{ bos_token, eos_token, pad_token, image_token }}"
NAMED = [{"name": name, "template": name + SHOW} for name in ["rag", "tool_use", "default"]]
TOKEN = {"__type": "AddedToken", "content": "<|endoftext|>"}


@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({"chat_template": SHOW, "bos_token": TOKEN, "pad_token": None}, {}),
        ({"chat_template": SHOW, "extra_special_tokens": {"image_token": "<repo_name>"}}, {}),
        ({"chat_template": NAMED}, {}),
        ({"chat_template": {entry["name"]: entry["template"] for entry in NAMED}}, {}),
        ({"chat_template": SHOW, "bos_token": ..., "eos_token": ...}, {}),
        ({}, {"chat_template.jinja": "file", "additional_chat_templates/default.jinja": "other"}),
        ({"chat_template": NAMED}, {"chat_template.jinja": "file\r\n" + SHOW + "\r\n"}),
        ({}, {"chat_template.jinja": "file", "additional_chat_templates/tool_use.jinja": "tools"}),
        ({"chat_template": SHOW}, {"chat_template.json": '{"chat_template": "json"}'}),
        ({"chat_template": SHOW}, {"special_tokens_map.json": '{"eos_token": "<|endoftext|>"}'}),
        (
            {"chat_template": SHOW, "added_tokens_decoder": ...},
            {"special_tokens_map.json": '{"eos_token": "<reponame>"}'},
        ),
    ],
)
def test_files(programs, smollm, tmp_path, config, files):
    shutil.copy(smollm / "tokenizer.json", tmp_path)
    config = json.loads((smollm / "tokenizer_config.json").read_text()) | config
    files = {"tokenizer_config.json": json.dumps({k: v for k, v in config.items() if v is not ...}), **files}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content.encode())
    requests = [HELLO | {"tools": tools} for tools in (None, [], [WEATHER])]
    assert Renderers(programs, tmp_path).compare(None, requests) == len(requests)
