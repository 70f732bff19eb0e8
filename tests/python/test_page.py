"""The page at /, in a headless Chromium."""

import json
import random
import re
import shutil

import pytest
from media_files import image_part, picture, saved
from reciters import reciter
from selenium import webdriver
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By
from serving import Server, wait_for

REASONING = "<i>Hmm</i> &amp; hmm."
ANSWER = ["Yes: ", "<img src=x onerror=\"document.title='ran'\">", "\n<b>é</b>"]
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}<think>"
FLAGS = ["--reasoning-parser", "qwen3", "--override-generation-config", '{"temperature":0,"presence_penalty":2}']


class Page:
    def __init__(self, browser, server):
        self.browser, self.log = browser, []
        # A tab keeps its chat, so each test gets a new one.
        old = browser.current_window_handle
        browser.switch_to.new_window("tab")
        new = browser.current_window_handle
        browser.switch_to.window(old)
        browser.close()
        browser.switch_to.window(new)
        for kind in ("performance", "browser"):
            browser.get_log(kind)
        browser.get(server.url)

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def shown(self, selector):
        """The last match, once one is displayed."""
        return wait_for(lambda: [found for found in self.all(selector) if found.is_displayed()])[-1]

    def text(self, selector):
        return self.shown(selector).text

    def draft(self):
        return self.shown("#message").get_property("value")

    def wait_for_the_end(self):
        wait_for(lambda: self.text("#send") == "Send")

    def ask(self, *keys):
        self.shown("#message").send_keys(*keys, Keys.ENTER)
        self.wait_for_the_end()

    def configure(self, settings):
        self.shown("#options summary").click()
        for name, value in settings.items():
            self.shown(f"[name={name}]").send_keys(str(value))

    def markdown(self, text):
        """The HTML that an answer becomes."""
        script = """const [text, done] = arguments;
            import("./page/markdown.js").then(({showMarkdown}) => {
                const answer = document.querySelector("#turns").appendChild(document.createElement("div"));
                showMarkdown(answer, text);
                done(answer.innerHTML.replaceAll(' class=""', "").replaceAll(">\\n<", "><"));
            });"""
        return self.browser.execute_async_script(script, text)

    def requests(self):
        self.log += [json.loads(entry["message"])["message"] for entry in self.browser.get_log("performance")]
        return [event["params"]["request"] for event in self.log if event["method"] == "Network.requestWillBeSent"]

    def last_body(self):
        return json.loads([request for request in self.requests() if request["method"] == "POST"][-1]["postData"])


@pytest.fixture(scope="module")
def browser():
    # With both paths given, Selenium downloads nothing.
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    # Containers run as root, where the sandbox does not start, and have little shared memory.
    for flag in ["--headless", "--no-sandbox", "--disable-dev-shm-usage", "--window-size=1200,800"]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"performance": "ALL", "browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    script = ["<think>", REASONING, "</think>", *ANSWER, "<|im_end|>"]
    folder = reciter(tmp_path_factory.mktemp("reciter"), script, TEMPLATE, ["<|im_end|>"])
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    return folder


@pytest.fixture(scope="module")
def server(nybble, model):
    with Server(nybble, model, *FLAGS, "--served-model-name", "reciter") as server:
        yield server


@pytest.fixture
def page(browser, server):
    return Page(browser, server)


@pytest.fixture
def endless_model(tmp_path):
    """Long enough in the telling that a test always finds it in the middle of a reply."""
    folder = reciter(tmp_path, ["<think>", "On ", "and on ", "On "], TEMPLATE, [])
    settings = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 200_000}
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def test_another_sites_page_cannot_start_a_request(browser, server):
    """localhost and 127.0.0.1 are different sites to a browser. /version has no policy that would stop the call."""
    script = """const [url, done] = arguments;
        const body = JSON.stringify({prompt: [1], max_tokens: 1});
        fetch(url, {method: "POST", mode: "no-cors", body}).then(() => done(true), () => done(false));"""
    for name, tokens in [("localhost", 0), ("127.0.0.1", 1)]:
        before = server.metric("prompt_tokens_total")
        browser.get(f"http://{name}:{server.port}/version")
        assert browser.execute_async_script(script, f"{server.url}/v1/completions")
        assert server.metric("prompt_tokens_total") == before + tokens


def test_reasoning_is_folded_above_the_answer(page):
    page.ask("Why?")
    assert (page.text("#model"), page.text(".question"), page.text(".answer")) == ("reciter", "Why?", "".join(ANSWER))
    assert not page.all(".reasoning")[0].is_displayed()
    page.shown(".turn summary").send_keys(Keys.ENTER)
    assert page.text(".reasoning") == REASONING
    assert page.shown(".reasoning").location["y"] < page.shown(".answer").location["y"]
    # A reply that arrives all at once has no rate.
    assert re.fullmatch(
        r"6 tokens( · [\d.]+ tokens/s)? · first token in [\d.]+ m?s · 0 of 12 prompt tokens cached", page.text(".speed")
    )


def test_markup_stays_text_and_nothing_comes_from_elsewhere(page, server):
    question = "<script>document.title = 'ran'</script><u>Why?</u>"
    page.ask(question)
    assert (page.text(".question"), page.browser.title) == (question, "nybble")
    assert [found.tag_name for found in page.all(".question *, .reasoning *, .answer *")] == ["p", "br"]
    urls = {request["url"] for request in page.requests() if not request["url"].startswith("data:")}
    paths = {url.removeprefix(server.url) for url in urls if not url.startswith(f"{server.url}/page/")}
    assert paths == {"/", "/v1/models", "/explain", "/metrics", "/v1/chat/completions"}
    # The console is where a script's error, or anything that the content security policy blocked, would show.
    assert page.browser.get_log("browser") == []


def test_markdown_and_code(page):
    link = '<a href="{0}" title="{0}" target="_blank" rel="noopener noreferrer">{1}</a>'.format
    for text, html in {
        "# A\n**b** *c* ~~d~~ `<e> &amp;`": "<h3>A</h3><p><strong>b</strong> <em>c</em> <del>d</del> "
        "<code>&lt;e&gt; &amp;amp;</code></p>",
        "3. a\n   - [x] b": '<ol start="3"><li>a<ul><li>☑ b</li></ul></li></ol>',
        "```c\nif (a<b) *p = *q;": '<pre><code>if (a&lt;b) *p = *q;\n</code><button class="copy">Copy</button></pre>',
        "|a|\n|-:|\n|1|": '<table><thead><tr><th align="right">a</th></tr></thead>'
        '<tbody><tr><td align="right">1</td></tr></tbody></table>',
        "[a](https://a.invalid/?b&c)": f"<p>{link('https://a.invalid/?b&amp;c', 'a')}</p>",
        # An image would tell its host what the chat holds, without a click.
        "![a](https://a.invalid/b.png)": f"<p>{link('https://a.invalid/b.png', 'a')}</p>",
        "[a](javascript:alert(1)) [b](JAVA&#x53;CRIPT:c) <data:d> [e](/flush_cache)": "<p>a b data:d e</p>",
        "<script>a</script>\n\n<!-- b --><pre><svg onload=c>": "<p>&lt;script&gt;a&lt;/script&gt;</p>"
        "<p>&lt;!-- b --&gt;&lt;pre&gt;&lt;svg onload=c&gt;</p>",
    }.items():
        assert page.markdown(text) == html
    assert not any("a.invalid" in request["url"] for request in page.requests())
    assert page.browser.get_log("browser") == []


def test_no_text_makes_an_element_that_acts(page):
    pieces = [
        *"<>[]()!`*\"'\\&|\n ",
        "```",
        "<img src=x onerror=a>",
        "<a href=",
        "javascript:a",
        "](",
        "http://a.invalid",
    ]
    pieces += ["</code>", "<script>", "<style>", "<form>", "\n\n", "&#60;", "![", "> ", "- ", "[a]: ", "[a]"]
    rng = random.Random(0)
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 16))) for _ in range(1000)]
    script = """const [texts, done] = arguments;
        import("./page/markdown.js").then(({showMarkdown}) => done(texts.flatMap(text => {
            const answer = document.createElement("div");
            showMarkdown(answer, text);
            const facts = node => [node.localName, ...node.getAttributeNames(), node.getAttribute("href")?.slice(0, 7)];
            return [...answer.querySelectorAll("*")].flatMap(facts).filter(Boolean);
        })));"""
    allowed = (
        "a blockquote br button code em h3 hr li p pre strong table thead th tr ul class href rel target title http://"
    )
    assert {"a", "pre"} <= set(page.browser.execute_async_script(script, texts)) <= set(allowed.split())


def test_a_chat_survives_a_reload_and_its_last_reply_can_be_retried(page):
    page.ask("One, with enough words to fill a page of the cache")
    page.ask("Two")
    assert re.search(r"· [1-9]\d* of \d+ prompt tokens cached", page.text(".speed"))
    asked, shown = page.last_body(), page.text("#turns")
    page.shown("#message").send_keys("Thr")
    page.browser.refresh()
    assert (page.text("#turns"), page.draft()) == (shown, "Thr")
    assert [button.is_displayed() for button in page.all(".retry")] == [False, True]

    page.configure({"max_tokens": 1000000})
    page.shown(".retry").send_keys(Keys.ENTER)
    assert "context" in page.text("#error") and page.text("#turns") == shown
    page.shown("[name=max_tokens]").send_keys(Keys.BACKSPACE * 7, "3")
    page.shown(".retry").send_keys(Keys.ENTER)
    page.wait_for_the_end()
    assert page.last_body() == asked | {"max_tokens": 3}
    assert [answer.text for answer in page.all(".answer")] == ["".join(ANSWER), ANSWER[0].strip()]


def test_the_conversation_lasts_until_a_new_chat(page):
    page.ask("One", Keys.SHIFT, Keys.ENTER, Keys.NULL, "line more")
    page.ask("Two")
    history = [(message["role"], message["content"]) for message in page.last_body()["messages"]]
    assert history == [("user", "One\nline more"), ("assistant", "".join(ANSWER)), ("user", "Two")]
    page.shown("#new-chat").click()
    page.ask("Three")
    assert len(page.all(".turn")) == 1
    assert page.last_body()["messages"] == [{"role": "user", "content": "Three"}]
    assert not {"temperature", "max_tokens"} & set(page.last_body())


def test_settings_and_a_reply_cut_by_length(page):
    numbers = {"temperature": 0, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "repetition_penalty": 1.01}
    numbers |= {"presence_penalty": 2, "seed": -7, "max_tokens": 3}
    page.configure({"system": "Be brief."} | numbers)
    page.browser.refresh()
    page.ask("Why?")
    body = page.last_body()
    assert numbers.items() <= body.items() and body["messages"][0] == {"role": "system", "content": "Be brief."}
    assert (page.text(".answer"), page.text(".note")) == (ANSWER[0].strip(), "Cut off at the token limit.")


def test_an_error_is_told_and_gives_the_question_back(page, server):
    page.configure({"max_tokens": 1000000})
    page.ask("Why?")
    assert page.text("#error") == "Error: " + server.error("/v1/chat/completions", page.last_body())
    assert (page.draft(), page.all(".turn")) == ("Why?", [])
    page.shown("[name=max_tokens]").clear()
    page.ask()
    assert (page.text(".answer"), page.all("#error")[0].text) == ("".join(ANSWER), "")


def test_a_reply_streams_until_it_is_stopped_or_the_server_is(browser, nybble, endless_model):
    with Server(
        nybble, endless_model, "--max-num-seqs", 1, "--override-generation-config", '{"temperature":0}'
    ) as server:
        page = Page(browser, server)
        page.shown("#message").send_keys("Go on.", Keys.ENTER)
        wait_for(lambda: "tokens/s" in page.text(".speed"))
        wait_for(lambda: re.search(r"[1-9]\d* tokens/s · 1 running.* KV cache (?!0%)[\d.]+% used", page.text("#load")))
        assert page.text("#send") == "Stop"
        page.shown("#send").click()
        page.wait_for_the_end()
        assert page.text(".answer").startswith("On and on") and page.text(".note") == "Stopped."
        wait_for(server.is_idle)

        page.shown(".retry").click()
        wait_for(lambda: "tokens/s" in page.text(".speed"))
        browser.refresh()
        assert page.text(".answer").startswith("On and on") and page.text(".note") == "Stopped."
        wait_for(server.is_idle)

        page.shown("#new-chat").click()
        page.shown("#message").send_keys("Again.", Keys.ENTER)
        wait_for(lambda: "tokens/s" in page.text(".speed"))
        # This starts the shutdown, and the signal at the end of the block cuts it short.
        server.process.terminate()
        wait_for(lambda: "shutting down" in server.log())
    assert (page.text("#error"), page.text(".note")) == ("Error: the server has shut down", "Cut off by an error.")
    page.ask("Still there?")
    assert (page.text("#error"), page.draft()) == ("Error: the server cannot be reached", "Still there?")


def test_the_explain_table(page, server):
    plan = server.json("/explain")
    page.shown("a[href='#explain']").click()
    assert page.text("#plan") == f"{plan['architecture']} on {plan['platform']}"
    assert f"{plan['memory']['context']:,} tokens" in page.text("#memory")
    for summary in page.all("#explain summary"):
        summary.send_keys(Keys.ENTER)
    assert any(group["refused"] for group in plan["layers"])
    for table in ("layers", "attention"):
        for row, group in zip(page.all(f"#{table} tbody tr"), plan[table], strict=True):
            facts = [str(group[key]) for key in ("name", "scheme", "kernel", "arithmetic", "count")]
            facts += [f"{refusal['kernel']}: {refusal['reason']}" for refusal in group["refused"]]
            text = row.text
            assert [fact for fact in facts if fact not in text] == []
    assert page.all("#layers tbody td:last-child")[0].text == "16.4 kB"  # 64 x 64 in float32


def test_the_page_asks_for_the_key(browser, nybble, model):
    with Server(nybble, model, *FLAGS, "--api-key", "sesame") as server:
        page = Page(browser, server)
        page.shown("#key").send_keys("wrong", Keys.ENTER)
        assert "did not accept" in page.text("#error")
        page.shown("#key").send_keys("sesame", Keys.ENTER)
        page.ask("Why?")
        assert page.text(".answer") == "".join(ANSWER)
        browser.refresh()
        page.shown("#message")
        assert (browser.execute_script("return localStorage.length"), browser.get_cookies()) == (0, [])
        assert not any("sesame" in request["url"] for request in page.requests())


def test_a_pasted_picture_is_sent_and_goes_back_if_it_is_refused(page):
    script = """const [box, bytes] = arguments;
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File([new Uint8Array(bytes)], "a.png", {type: "image/png"}));
        box.dispatchEvent(new ClipboardEvent("paste", {clipboardData, cancelable: true}));"""
    file = saved(picture(8, 6))
    page.browser.execute_script(script, page.shown("#message"), list(file))
    assert page.shown("#pictures img").get_property("naturalWidth") == 8
    page.ask("What?")
    assert page.last_body()["messages"][0]["content"] == [image_part(file), {"type": "text", "text": "What?"}]
    assert "only text is supported" in page.text("#error") and page.draft() == "What?"
    page.shown("#pictures button").click()
    assert not page.all("#pictures img")
