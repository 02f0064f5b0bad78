"""The console, in headless Chromium."""

import itertools
import os
import re
import shutil
import signal

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks import chaos
from tests.support import media, models
from tests.support.deploy import handle, write
from tests.support.scripted import journal
from tests.support.server import Server, eventually, scripted_model

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
KEY = "sésame"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
MIRROR = """
    return Output().add(inputs.get_as_bytes()).add_property("Content-Type", inputs.get_property("Content-Type"))
"""

OVERFLOWING = (
    "[...document.querySelectorAll('.card')].filter(e => e.scrollWidth > e.clientWidth).map(e => e.textContent)"
)
CONTRAST = """node => {
    const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    const luminance = (colour) => {
        const [red, green, blue] = colour.match(/\\d+/g).map((value) => linear(value / 255));
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
    };
    const [text, card] = [getComputedStyle(node).color, getComputedStyle(node.closest(".card, body")).backgroundColor];
    return Math.max(luminance(text) / luminance(card), luminance(card) / luminance(text));
}"""

expect.set_options(timeout=60_000)  # only so that a broken test ends


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    # No name resolves, so the browser's own background requests go nowhere.
    options = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=options) as browser:
        yield browser


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Needs the key. `echo` runs one sequence at a time, and `mirror` is a custom handler."""
    folder = tmp_path_factory.mktemp("console")
    scripted_model(folder / "echo", "option.max_rolling_batch_size=1", chats=True)
    write(folder / "mirror", handle(MIRROR, f"option.revision={MARKUP}", "option.api_token=hidden-value"))
    with Server(folder, "-m", "echo=./echo", "mirror:v1=./mirror", env={"SERVING_API_KEY": KEY}) as server:
        server.folder = folder / "echo"
        yield server.wait_until_ready()


@pytest.fixture
def page(browser):
    """Every test also checks that no script failed, and that the page asked for nothing that its policy forbids."""
    problems = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Failed to load resource" in line.text or problems.append(line.text))
        yield page
    assert problems == []


@pytest.fixture
def console(page, server):
    page.goto(f"{server.url}/console")
    unlock(page, KEY)
    expect(page.locator("#connection")).to_have_text("Connected")
    return page


def look(page, name, *parts):
    """Checks on a desktop and on a phone, each light and dark, that these parts show and that nothing overflows.

    If CONSOLE_SCREENSHOTS names a folder, a picture of each goes there.
    """
    for (width, height), scheme in itertools.product([(390, 800), (1280, 720)], ["dark", "light"]):
        page.set_viewport_size({"width": width, "height": height})
        page.emulate_media(color_scheme=scheme)
        if folder := os.environ.get("CONSOLE_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{width}-{scheme}.png", full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(OVERFLOWING) == []
        for part in parts:
            expect(part).to_be_visible()
            assert part.evaluate(CONTRAST) >= 4.5  # WCAG's least for text
        if page.get_by_label("Problems").is_visible():
            page.evaluate("scrollTo(0, 0)")
            expect(page.get_by_label("Problems")).to_be_in_viewport(ratio=1)


def unlock(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Unlock").click()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def say(page, text, max_tokens=512):
    """Returns the reply's text and the line under it."""
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.get_by_label("Max tokens").fill(str(max_tokens))
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    turn = page.locator(".turn.assistant").last
    return turn.locator("p").first, turn.locator("p").last


def reading(page, title):
    return page.get_by_role("figure", name=title).locator(".reading")


def last_prompt(server, action="add"):
    return "".join(prompt for prompt, _ in journal(server.folder, action)[-1:])


def test_the_files_need_no_key_and_carry_the_policy(server):
    for path, content_type in [("/console", "text/html"), ("/console/main.js", "text/javascript")]:
        reply = server.get(path)
        assert (reply.status, reply.headers.get_content_type()) == (200, content_type)
        policy = reply.headers["Content-Security-Policy"]
        assert policy.startswith("default-src 'none';")
        assert set(re.findall(r"'(.*?)'", policy)) == {"none", "self", "script"}
    assert server.get("/console/__init__.py").status == 404
    assert server.get("/console/../status").status in (401, 404)


def test_the_key_is_asked_for_and_kept_only_by_the_tab(page, server):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(f"{server.url}/console/")
    unlock(page, "wrong")
    expect(page.get_by_role("alert")).to_have_text("The server refused that key.")
    expect(page.locator("main")).to_be_hidden()
    unlock(page, KEY)
    expect(page.locator("main")).to_be_visible()
    page.reload()
    expect(page.locator("main")).to_be_visible()
    assert page.context.storage_state() == {"cookies": [], "origins": []}
    assert [url for url in urls if not re.fullmatch(rf"{server.url}/(status|console[/a-z.]*)", url)] == []


def test_chat_keeps_the_conversation_and_shows_it_as_text(console, server):
    text, footer = say(console, f"SAY:{MARKUP} 世界:END")
    expect(footer).to_contain_text(re.compile(r"^\d+ tokens · first after \d+ ms"))
    expect(text).to_have_text(f"{MARKUP} 世界")
    expect(console.locator("#transcript img, #transcript b")).to_have_count(0)

    expect(say(console, "and then?", max_tokens=2)[1]).to_contain_text("cut off at the token limit")
    assert re.search(f"assistant\n{re.escape(MARKUP)} 世界.*user\nand then", last_prompt(server), re.DOTALL)

    press(console, "New chat")
    expect(console.locator(".turn")).to_have_count(0)
    expect(say(console, "SAY:afresh:END")[0]).to_have_text("afresh")
    assert MARKUP not in last_prompt(server)


def test_a_reply_streams_into_the_plots_until_it_is_stopped(console, server):
    """On a slow computer, where a page that does much for each token never catches up, and freezes."""
    console.context.new_cdp_session(console).send("Emulation.setCPUThrottlingRate", {"rate": 4})
    text, footer = say(console, "FOREVER SAY:again :END", max_tokens=90_000)
    expect(text).to_contain_text("again again again")
    waiting = server.send("/predictions/echo", {"inputs": "next"}, {"Authorization": f"Bearer {KEY}".encode()})
    expect(reading(console, "Queued")).to_have_text("1")
    expect(reading(console, "Running")).to_have_text("1")
    expect(reading(console, "Tokens/s")).to_have_text(re.compile("^[1-9]"))
    lines = console.get_by_role("figure", name="Queued").locator("polyline")  # A slow poll leaves a gap between two.
    points = lines.evaluate_all("lines => lines.map(line => line.getAttribute('points')).join(' ')")
    assert re.search(r",100 .*\b0,0$", points)  # from the floor to the top

    press(console, "Stop")
    expect(footer).to_have_text("Stopped")
    eventually(lambda: "FOREVER" in last_prompt(server, "abort"))
    assert waiting.finish().json["generated_text"] == "next"
    expect(reading(console, "Tokens/s")).to_have_text("0")


def test_a_failure_shows_the_servers_reason(console):
    expect(say(console, "SAY:one two three:END ERROR")[1]).to_contain_text("the engine gave up on this request")
    press(console, "New chat")
    long = "a " * 100_001
    expect(say(console, long)[1]).to_have_class("error")
    expect(console.locator(".turn.assistant")).to_contain_text("tokens")
    expect(console.get_by_label("Latest errors")).to_contain_text(re.compile(r"The prompt has \d+ tokens"))
    assert console.get_by_label("Message").input_value() == long  # handed back, to be mended


def test_raw_requests(console):
    status, reply = console.locator("#raw-status"), console.get_by_label("Reply")
    console.locator("#model").select_option("mirror:v1")
    expect(console.get_by_label("Path")).to_have_value("/predictions/mirror/v1")
    console.get_by_label("Content-Type").fill("text/html")
    console.get_by_label("Body").fill(MARKUP)
    press(console, "Send")
    expect(status).to_contain_text("200 OK · text/html")
    expect(reply).to_have_text(MARKUP)

    data = bytes(range(256))
    console.get_by_label("Or a file").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": data})
    expect(console.get_by_label("Body")).to_be_disabled()
    look(console, "file", console.get_by_role("button", name="Clear the file"))
    press(console, "Send")
    with console.expect_download() as download:
        reply.get_by_role("link", name="Save the reply (256 bytes)").click()
    assert download.value.path().read_bytes() == data
    press(console, "Clear the file")
    press(console, "Send")
    expect(reply).to_have_text(MARKUP)

    console.get_by_label("Method").select_option("GET")
    console.get_by_label("Path").fill("//127.0.0.1/ping")  # still a path on this server
    press(console, "Send")
    expect(status).to_contain_text("404")
    expect(reply).to_contain_text("There is no such route")


def test_settings_have_their_sources_and_no_secrets(console):
    def setting(key):
        return console.get_by_role("listitem").filter(has_text=key).locator("> *")

    expect(setting("option.max_rolling_batch_size")).to_contain_text(["_size=1", "serving.properties:3"])
    expect(setting("job_queue_size")).to_have_count(0)
    console.get_by_label("Show defaults").check()
    expect(setting("job_queue_size")).to_have_text(["job_queue_size=1000", "default"])
    console.locator("#model").select_option("mirror:v1")
    expect(setting("option.revision").first).to_have_text(f"option.revision={MARKUP}")
    expect(setting("api_key")).to_have_text(["api_key=<hidden>", "SERVING_API_KEY"])
    assert not re.search(f"{KEY}|hidden-value", console.content())


def test_a_servers_life_from_loading_to_gone(page, start, tmp_path):
    (scripted_model(tmp_path) / "block-loading").touch()
    server = start(tmp_path, wait=False)
    page.goto(f"{server.url}/console")
    listed = page.locator("#models")
    expect(listed).to_contain_text(re.compile("Pending.*Loading.*waiting for the test"))
    (tmp_path / "block-loading").unlink()
    expect(listed).to_contain_text(re.compile(f"Healthy.*Ready{server.wait_until_ready().worker_pids[0]}"))

    (tmp_path / "block-loading").touch()
    psutil.Process(server.worker_pids[0]).kill()
    expect(listed).to_contain_text(re.compile("Unhealthy.*Loading.*Last error: .*SIGKILL"))
    server.process.terminate()
    expect(page.locator("#connection")).to_contain_text("Cannot reach the server")


def test_the_root_leads_a_browser_to_the_console(page, server):
    page.goto(server.url)
    expect(page).to_have_url(f"{server.url}/console")
    assert server.get("/").status == 401
    refusal = server.get("/", {"X-Api-Key": KEY.encode()})
    assert (refusal.status, refusal.headers["Allow"]) == (405, "POST")


def test_the_first_screen_says_what_is_wrong(page, start, tmp_path):
    failing = f"raise ValueError({MARKUP!r} + ' cannot read ' + inputs.get_as_json()['inputs'])"
    write(tmp_path / "failing", handle(failing))
    scripted_model(tmp_path / "broken").joinpath("fail-loading").touch()
    server = start("-m", f"failing={tmp_path}/failing")
    page.goto(f"{server.url}/console")
    problems, listed = page.get_by_label("Problems"), page.locator("#models")

    def fail_until_plotted():
        assert server.post("/invocations", {"inputs": "Zoë Secret 4222"}, {"X-Request-Id": "r-1"}).status == 424
        return reading(page, "Errors").text_content() == "100%"

    eventually(fail_until_plotted)
    expect(problems).to_contain_text(
        re.compile(rf"failing: (\d+) of \1 requests failed.*{re.escape(MARKUP)} cannot read")
    )
    expect(problems).to_be_in_viewport()
    expect(listed.get_by_role("listitem").first).to_contain_text("424 · r-1")
    assert not re.search("Secret|4222|Zo[ë…]", page.content())
    for _ in range(25):
        fail_until_plotted()
    assert len(server.get("/status").json["models"][0]["recent_errors"]) == 20

    registering = {"url": str(tmp_path / "broken"), "model_name": "broken"}
    assert server.post("/models", registering).status == 400
    expect(problems).to_contain_text("broken failed to load")
    expect(listed.locator("section").first).to_contain_text(re.compile("^brokenFailed.+"))
    assert [model["modelName"] for model in server.get("/models").json["models"]] == ["failing"]
    look(page, "failing", problems.locator("p").first, listed.locator("li .error").first, reading(page, "Errors"))
    (tmp_path / "broken/fail-loading").unlink()
    assert server.post("/models", registering).status == 200
    expect(problems).not_to_contain_text("broken")

    assert server.send("/models/failing?min_worker=2", method="PUT").finish().status == 200
    expect(page.get_by_role("listitem").filter(has_text="minWorkers")).to_have_text("minWorkers=2PUT /models")
    look(page, "scaled", page.get_by_role("listitem").filter(has_text="minWorkers"))

    eventually(lambda: len(server.worker_pids) == 3)
    psutil.Process(server.get("/status").json["models"][0]["workers"][0]["pid"]).kill()
    expect(problems).to_contain_text(re.compile(r"failing: worker failing\[0\] was killed by SIGKILL"))

    (tmp_path / "broken/fail-loading").touch()
    assert server.post("/models", registering | {"model_name": "later", "synchronous": "false"}).status == 202
    expect(problems).to_contain_text("later: failed to load: the test said to fail")
    expect(listed.locator("section").first).to_have_text("laterFailedfailed to load: the test said to fail")


def test_an_embedder_gets_a_body_that_works_and_a_gap_for_a_pause(page, start):
    given = {"OPTION_QUANTIZ": "int8", "SERVING_FAIL_FAST": "true", "OPTION_TENSOR_PARALLEL_DEGREE": 2}
    server = start(models.download(models.MINILM), env=given | {"OMP_NUM_THREADS": 1})
    page.goto(f"{server.url}/console")
    expect(page.get_by_label("Problems")).to_contain_text(re.compile("OPTION_QUANTIZ.*option.quantize"))
    expect(marked := page.locator("#settings .marked .warning")).to_have_text(
        [
            re.compile(text)
            for text in ("degree=2 is for GPUs", "did you mean option.quantize", "fast=true has no effect")
        ]
    )
    press(page, "Send")
    expect(page.locator("#raw-status")).to_contain_text("200 OK")
    assert len(page.get_by_label("Reply").text_content().split("],[")) == 2
    expect(page.get_by_role("figure", name="Tokens/s")).to_be_hidden()

    lines = page.get_by_role("figure", name="Queued").locator("polyline")
    before = lines.count()
    server.process.send_signal(signal.SIGSTOP)
    try:
        page.wait_for_timeout(5500)
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(lines).not_to_have_count(before)
    look(page, "embedder", marked.first, page.get_by_label("Reply"), reading(page, "Latency"))


def test_reasoning_and_draining(page, start, tmp_path):
    server = start(scripted_model(tmp_path, "option.reasoning_parser=qwen3", chats=True))
    page.goto(f"{server.url}/console")
    expect(say(page, "SAY:<think>Let me see</think>Yes:END")[0]).to_have_text("Yes")
    expect(page.locator(".turn details")).to_have_text("ReasoningLet me see")

    look(page, "reasoning", page.locator(".turn details"))

    call = server.begin("FOREVER SAY:again :END", stream=True, max_new_tokens=90_000)
    call.first_line()
    (tmp_path / "paused").touch()
    server.process.terminate()
    expect(page.get_by_label("Problems")).to_have_text("Draining: 1 request left to finish")
    expect(page.locator("#connection")).to_have_text("Draining")
    look(page, "draining", page.locator("#connection"))
    call.hang_up()


def test_an_image_an_adapter_and_the_shares_of_cached_and_accepted_tokens(page, start, tmp_path):
    chaos.save_tiny_model(tmp_path)
    server = start(
        tmp_path, env=chaos.SETTINGS | {"SERVING_MIN_WORKERS": 1, "OPTION_TOOL_CALL_PARSER": "x", "OMP_NUM_THREADS": 1}
    )
    page.goto(f"{server.url}/console")
    expect(page.get_by_label("Problems")).to_contain_text("parser=x is not one of")  # Only the worker knows that.
    expect(page.locator("#settings .marked")).to_contain_text("the chat template decides")
    page.locator("select[name=adapter]").select_option("adapter1")
    page.get_by_label("Temperature").fill("0")
    image = {"name": "a.png", "mimeType": "image/png", "buffer": media.saved(media.picture(0))}
    page.get_by_label("Image", exact=True).set_input_files(image)
    text, footer = say(page, "What is it?", max_tokens=8)
    expect(footer).to_contain_text("8 tokens · first after")

    chat = {"messages": [{"role": "user", "content": [media.part(media.picture(0)), media.part("What is it?")]}]}
    reply = server.post("/v1/chat/completions", chat | {"model": "adapter1", "temperature": 0, "max_tokens": 8})
    assert text.text_content() == reply.json["choices"][0]["message"]["content"]
    server.invoke("a b " * 20, max_new_tokens=30, grammar={"type": "regex", "value": "( a b){9}"})
    for name, whole, words in [("cached", "prompt", "prompt tokens cached"), ("accepted", "drafted", "draft tokens")]:
        share = server.metric(f"{name}_tokens_total") / server.metric(f"{whole}_tokens_total")
        assert share > 0
        expect(page.locator("#models")).to_contain_text(f"{int(100 * share + 0.5)}% of {words}")
    look(page, "image", text, page.locator("#adapter-choice"), page.get_by_text("draft tokens accepted"))
