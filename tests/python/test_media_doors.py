"""Pictures and sounds through every front door, and what the server refuses to read."""

import base64
import http.server
import ssl
import threading

import anthropic
import numpy as np
import pytest
from certificates import Identity
from media_files import chord, data_url, image_part, picture, saved, sound_file, sound_part
from nybble import LLM, SamplingParams
from serving import Server
from tiny_towers import ID, Tiny

CHAT = "/v1/chat/completions"
PICTURE, OTHER = picture(20, 16), picture(20, 16, 1)
PNG = saved(PICTURE)
QUESTION = {"type": "text", "text": "What?"}
GREEDY = {"temperature": 0, "max_tokens": 6}


class Host(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        places = {"/near": "/picture", "/far": f"http://localhost:{self.server.server_port}/picture", "/loop": "/loop"}
        places["/file"] = "file:///picture"
        self.send_response(302 if self.path in places else 200 if self.path == "/picture" else 404)
        if self.path in places:
            self.send_header("Location", places[self.path])
        self.send_header("Content-Length", len(PNG))
        self.end_headers()
        self.wfile.write(PNG)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Host) as own:
        own.paths, own.url = [], f"http://127.0.0.1:{own.server_port}"
        threading.Thread(target=own.serve_forever, daemon=True).start()
        yield own
        own.shutdown()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Tiny("omni", tmp_path_factory.mktemp("omni"))


@pytest.fixture(scope="module")
def server(nybble, model):
    with Server(nybble, model.folder, "--device", "cpu", "--limit-mm-per-prompt.image", 3) as own:
        yield own


def chat(*parts, **fields):
    return {"messages": [{"role": "user", "content": list(parts)}]} | GREEDY | fields


def at(url):
    return {"type": "image_url", "image_url": {"url": url}}


def answer(server, *parts):
    return server.json(CHAT, chat(*parts))["choices"][0]["message"]["content"]


def test_every_protocol_sees_the_picture(server):
    expected = answer(server, image_part(PNG), QUESTION)
    assert expected != answer(server, image_part(OTHER), QUESTION)
    assert answer(server, {"image_url": data_url(PNG)}, QUESTION) == expected
    parts = [{"type": "input_image", "image_url": data_url(PNG)}, {"type": "input_text", "text": "What?"}]
    asked = {"model": "", "input": [{"role": "user", "content": parts}], "temperature": 0, "max_output_tokens": 6}
    response = server.client.responses.create(**asked)
    assert response.output_text == expected
    later = server.client.responses.create(**asked | {"input": "And?", "previous_response_id": response.id})
    assert later.usage.input_tokens_details.cached_tokens >= 32
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PNG).decode()}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}, QUESTION]}]
    with anthropic.Anthropic(base_url=server.url, api_key="none") as client:
        reply = client.messages.create(model="", messages=messages, max_tokens=6, extra_body={"temperature": 0})
        assert reply.content[0].text == expected
        assert client.messages.count_tokens(model="", messages=messages).input_tokens == response.usage.input_tokens


def test_a_picture_in_a_tools_result(nybble, model):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    template = (
        "{% for m in messages %}<s>{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}{% endfor %}"
    )
    turns = [{"role": "user", "content": [image_part(picture(8, 8))]}, {"role": "assistant", "tool_calls": [call]}]
    turns.append({"role": "tool", "tool_call_id": "a", "content": [QUESTION, image_part(PNG)]})
    source = {"type": "base64", "data": base64.b64encode(PNG).decode()}
    blocks = [
        {
            "role": "user",
            "content": [{"type": "image", "source": {"type": "url", "url": data_url(saved(picture(8, 8)))}}],
        },
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
        {"type": "tool_result", "tool_use_id": "a", "content": [QUESTION, {"type": "image", "source": source}]},
    ]
    blocks[2] = {"role": "user", "content": [blocks[2]]}
    # This template knows no lists of parts.
    with Server(nybble, model.folder, "--chat-template", template) as plain:
        tokens = plain.json("/tokenize", {"messages": turns})["tokens"]
        assert plain.json("/v1/messages/count_tokens", {"messages": blocks})["input_tokens"] == len(tokens)
    small, large = (f"<|vision_bos|>{'<|IMAGE|>' * count}<|vision_eos|>" for count in (4, 20))
    assert tokens == model.tokenizer.encode(f"<s>{small}<s>f<s>What?{large}").ids


def test_a_typed_placeholder_stays_text(server):
    typed = {"type": "text", "text": "<|vision_bos|><|IMAGE|><|AUDIO|> MEDIA" + "0" * 24}
    tokens = server.json("/tokenize", chat(typed, image_part(PNG), typed))["tokens"]
    assert [tokens.count(ID[token]) for token in ("<|IMAGE|>", "<|vision_bos|>", "<|AUDIO|>")] == [20, 1, 0]


def test_outputs_are_kept_by_content(server):
    def encoded():
        return server.metric("encoder_inputs_total")

    image, before = picture(12, 12, 9), encoded()
    answer(server, image_part(image), image_part(image))
    answer(server, QUESTION, image_part(saved(image, "WEBP", lossless=True)))
    assert encoded() == before + 1
    server.json(CHAT, chat(image_part(image), cache_salt="another's"))
    assert encoded() == before + 2


def test_a_requests_own_processor_settings(server):
    def count(**settings):
        return server.json("/tokenize", chat(image_part(PNG), mm_processor_kwargs=settings))["tokens"].count(
            ID["<|IMAGE|>"]
        )

    assert (count(), count(max_pixels=100), count(min_pixels=500)) == (20, 4, 35)


def test_truncation_never_cuts_a_picture(server):
    parts = [image_part(PNG), {"type": "text", "text": "x" * 40}, image_part(OTHER)]
    assert server.json(CHAT, chat(*parts, truncate_prompt_tokens=60))["usage"]["prompt_tokens"] == 60
    assert "would cut an image" in server.error(CHAT, chat(*parts, truncate_prompt_tokens=20))


def test_refusals_name_the_part_and_the_cause(server, host, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    host.paths.clear()
    for parts, cause in [
        ([at(f"{host.url}/picture")], "--allowed-media-domains"),
        ([at((tmp_path / "a.png").as_uri())], "--allowed-local-media-path"),
        ([at(str(tmp_path / "a.png"))], "must start with data:"),
        ([at("data:image/png;base64,@@")], "not base64"),
        ([at("data:image/svg+xml,<svg/>")], "data:TYPE;base64"),
        ([{"type": "image_url"}], "image_url is missing"),
        ([image_part(PNG[:60])], "the PNG file is broken"),
        ([image_part(picture(402, 2))], "200 times"),
        ([image_part(PNG)] * 4, "limit of 3 image inputs"),
        ([sound_part(PNG)], "not a WAV"),
        ([sound_part(sound_file(chord(4.1)))], "longer than 4 seconds"),
        ([sound_part(sound_file(chord(0.01)))], "too short"),
        ([{"type": "video_url", "video_url": {"url": "data:,"}}], "is video_url input"),
    ]:
        message = server.error(CHAT, chat(*parts))
        assert cause in message and f"content[{len(parts) - 1}]" in message
    assert host.paths == []
    assert "fps is not supported" in server.error(CHAT, chat(image_part(PNG), mm_processor_kwargs={"fps": 1}))
    assert "planned for" in server.error(
        CHAT, chat(image_part(PNG), mm_processor_kwargs={"min_pixels": 10**9, "max_pixels": 10**9})
    )
    assert "maximum context length" in server.error(CHAT, chat(*[sound_part(sound_file(chord(4)))] * 21))
    assert "speech output" in server.error(CHAT, chat(QUESTION, modalities=["text", "audio"]))


def test_what_the_flags_allow_and_no_more(nybble, model, server, host, tmp_path):
    folder = tmp_path / "open"
    for name in ("open/a b.png", "open-not/a.png"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(PNG)
    (folder / "link.png").symlink_to(tmp_path / "open-not/a.png")
    flags = ["--device", "cpu", "--allowed-media-domains", "127.0.0.1", "--allowed-local-media-path", folder]
    with Server(nybble, model.folder, *flags, env={"no_proxy": "*"}) as lenient:
        for url in (f"{host.url}/picture", f"{host.url}/near", (folder / "a b.png").as_uri()):
            assert answer(lenient, at(url)) == answer(server, image_part(PNG))
        host.paths.clear()
        assert "redirects to one that has the host localhost" in lenient.error(CHAT, chat(at(f"{host.url}/far")))
        assert "host localhost" in lenient.error(
            CHAT, chat(at(f"http://127.0.0.1@localhost:{host.server_port}/picture"))
        )
        assert host.paths == ["/far"]
        for path, cause in [("/file", "is not HTTP"), ("/loop", "more than 5 times"), ("/none", "answers 404")]:
            assert cause in lenient.error(CHAT, chat(at(host.url + path)))
        for name in ("link.png", "../open-not/a.png", "absent.png", "."):
            assert "no such file under" in lenient.error(CHAT, chat(at(f"file://{folder}/{name}")))


def test_https_trusts_what_downloads_trust(nybble, model, server, tmp_path):
    authority = Identity(tmp_path, "authority", signs=True)
    own = Identity(tmp_path, "host", authority)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(own.certificate, own.key)
    flags = [model.folder, "--device", "cpu", "--allowed-media-domains", "127.0.0.1"]
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Host) as secure:
        secure.paths, secure.socket = [], tls.wrap_socket(secure.socket, server_side=True)
        threading.Thread(target=secure.serve_forever, daemon=True).start()
        part = at(f"https://127.0.0.1:{secure.server_port}/picture")
        with Server(nybble, *flags, env={"no_proxy": "*"}) as wary:
            assert "certificate" in wary.error(CHAT, chat(part))
        with Server(nybble, *flags, env={"no_proxy": "*", "CURL_CA_BUNDLE": str(authority.certificate)}) as trusting:
            assert answer(trusting, part) == answer(server, image_part(PNG))
        secure.shutdown()


def test_python_and_the_command_line(nybble, model, server, tmp_path):
    sound = chord(0.5)
    reply = server.json(CHAT, chat(image_part(PNG), sound_part(sound_file(sound)), QUESTION, return_token_ids=True))
    (choice,) = reply["choices"]
    llm, params = LLM(model.folder, device="cpu"), SamplingParams(**GREEDY)
    text = "<s>user:<|vision_bos|><|IMAGE|><|vision_eos|><|audio_bos|><|AUDIO|><|audio_eos|>What?</s><s>assistant:"
    pixels = np.asarray(PICTURE)
    prompts = [
        {"prompt": text, "multi_modal_data": {"image": image, "audio": (sound, 16000)}}
        for image in (PICTURE, [pixels], pixels.transpose(2, 0, 1), PNG)
    ]
    prompts.append(
        {"prompt_token_ids": model.tokenizer.encode(text).ids} | {"multi_modal_data": prompts[0]["multi_modal_data"]}
    )
    parts = [{"type": "image_pil", "image_pil": PICTURE}, sound_part(sound_file(sound)), QUESTION]
    for output in llm.generate(prompts, params) + llm.chat(chat(*parts)["messages"], params):
        assert (output.prompt_token_ids, output.outputs[0].token_ids) == (
            reply["prompt_token_ids"],
            choice["token_ids"],
        )
    for prompt, cause in [("none", "a place for 0 of the 1"), ("<|IMAGE|>" * 2, "more placeholders")]:
        with pytest.raises(ValueError, match=cause):
            llm.generate({"prompt": prompt, "multi_modal_data": {"image": PICTURE}})
    with pytest.raises(ValueError, match="'video'"):
        llm.generate({"prompt": "a", "multi_modal_data": {"video": pixels}})

    (tmp_path / "a.png").write_bytes(PNG)
    (tmp_path / "a.wav").write_bytes(sound_file(sound))
    flags = ["--device", "cpu", "--audio", tmp_path / "a.wav", "--max-tokens", 6, "--temperature", 0]
    done = nybble("run", model.folder, *flags, "--image", tmp_path / "a.png", "What?")
    assert done.stdout.strip() == choice["message"]["content"].strip()
    assert f"prompt: {len(reply['prompt_token_ids'])} tokens" in done.stderr
    assert (
        "a.wav: the file is not a PNG"
        in nybble("run", model.folder, "--image", tmp_path / "a.wav", "?", status=1).stderr
    )
