"""SmolVLM on a running server, with real clients, and the fetching of URLs."""

import base64
import http.server
import io
import threading
import time

import anthropic
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from rollserve.errors import InvalidRequestError
from rollserve.sources.media import fetch_media
from tests.support import media, models
from tests.support.clients import openai_client
from tests.support.server import Server

QUESTION = "What color is the circle?"
CIRCLE = Image.new("RGB", (200, 200), "white")
ImageDraw.Draw(CIRCLE).ellipse((40, 40, 160, 160), "red")


class Files(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        targets = {"/moved": "/circle", "/away": f"http://localhost:{self.server.server_port}/secret", "/loop": "/loop"}
        self.send_response(302 if self.path in targets else 404 if self.path == "/absent" else 200)
        self.send_header("Location", targets.get(self.path, ""))
        self.end_headers()
        for _ in range(100 if self.path == "/slow" else 0):
            time.sleep(0.05)
            self.wfile.write(b"a")
        self.wfile.write(media.saved(CIRCLE))

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def files():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files) as files:
        files.asked, files.host = [], f"127.0.0.1:{files.server_port}"
        files.handle_error = lambda *_: None
        threading.Thread(target=files.serve_forever).start()
        yield files
        files.shutdown()


@pytest.fixture(scope="module")
def server(files, tmp_path_factory):
    env = {"OPTION_MM_PROCESSOR_KWARGS": '{"do_image_splitting": false}', "OPTION_ALLOWED_MEDIA_DOMAINS": files.host}
    with Server(tmp_path_factory.mktemp("smolvlm"), models.download(models.SMOLVLM), env=env) as server:
        yield server.wait_until_ready()


def test_every_dialect_gives_transformers_text(server, files):
    folder = models.download(models.SMOLVLM)
    model, processor = (
        AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32),
        AutoProcessor.from_pretrained(folder),
    )
    processor.tokenizer.chat_template = processor.chat_template
    token_ids = media.generated(model, processor, [CIRCLE, QUESTION], 12, do_image_splitting=False)
    expected = processor.decode(token_ids, skip_special_tokens=True)
    assert "red" in expected.lower()

    def ask(*content):
        return [{"role": "user", "content": list(content)}]

    question, messages = media.part(QUESTION), ask(media.part(CIRCLE), media.part(QUESTION))
    by_url = ask({"type": "input_image", "image_url": f"http://{files.host}/moved"}, question | {"type": "input_text"})
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(media.saved(CIRCLE)).decode()}
    blocks = ask({"type": "image", "source": source}, question)
    with openai_client(server) as client, anthropic.Anthropic(base_url=server.url, api_key="none") as claude:
        chat = client.chat.completions.create(model="any", messages=messages, temperature=0, max_tokens=12)
        response = client.responses.create(model="any", input=by_url, temperature=0, max_output_tokens=12)
        message = claude.messages.create(model="any", messages=blocks, max_tokens=12, extra_body={"temperature": 0})
        assert claude.messages.count_tokens(model="any", messages=blocks).input_tokens == chat.usage.prompt_tokens
    invoked = server.post("/invocations", {"messages": messages, "temperature": 0, "max_tokens": 12}).json
    texts = chat.choices[0].message.content, response.output_text, message.content[0].text
    assert {*texts, invoked["choices"][0]["message"]["content"]} == {expected}
    assert response.usage.input_tokens_details.cached_tokens >= 64


def test_an_image_that_would_decode_to_too_much_is_refused(server):
    Image.new("1", (12_000, 12_000)).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    reply = server.post(
        "/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": url}]}]}
    )
    assert (reply.status, "more pixels than the limit" in reply.json["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("path", "most_bytes", "message"),
    [
        ("/away", 9999, "leads to localhost, which option.allowed_media_domains does not list"),
        ("/loop", 9999, "redirects more than 5 times"),
        ("/absent", 9999, "answers 404"),
        ("/circle", 99, "larger than the limit"),
        ("/slow", 9999, "took over"),
    ],
)
def test_what_is_not_fetched(files, path, most_bytes, message):
    with pytest.raises(InvalidRequestError, match=message):
        fetch_media(f"http://{files.host}{path}", [files.host], most_bytes, timeout_s=1 if path == "/slow" else 60)
    assert "/secret" not in files.asked
