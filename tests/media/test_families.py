"""Each family's greedy tokens for images or sounds equal transformers', on tiny random models."""

import io
import time

import msgspec
import numpy as np
import peft
import pytest
import torch
from PIL import Image

from rollserve.bodies.media import image_on_white
from rollserve.errors import InvalidRequestError
from rollserve.handlers.checkpoint.processor import Processor
from rollserve.handlers.huggingface.towers import TOWERS, Tower
from tests.media.families import ask, chat_about, items_for, save_family, tokens_of
from tests.support import media
from tests.support.generating import Generating


def calls_of(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or method(*arguments))
    return calls


@pytest.mark.parametrize("runner", ["native", "torch"])
@pytest.mark.parametrize("family", TOWERS)
def test_greedy_tokens_equal_transformers(tmp_path, monkeypatch, family, runner):
    model, processor = save_family(tmp_path, family)
    generating = Generating(tmp_path, OPTION_RUNNER=runner, OPTION_MAX_ROLLING_BATCH_PREFILL_TOKENS="13")
    first, second, like_first = items_for(family)
    encoded, decoded = calls_of(monkeypatch, Tower, "_encode"), calls_of(monkeypatch, Processor, "decode")
    opening = "This fills a block "
    prompts = [
        [opening, first, "and this fills another"],
        [opening, like_first, "and this fills another"],
        [opening, first, "and this fills another", second, "?"],
    ]
    results = [ask(generating, items) for items in prompts]
    assert [tokens for tokens, _ in results] == [media.generated(model, processor, items, 10) for items in prompts]
    assert results[0][0] != results[1][0]
    assert results[1][1] == 16 < results[2][1]
    assert len(encoded) == len(decoded) == 3


def test_another_worker_resumes_a_reply_about_an_image(tmp_path):
    save_family(tmp_path, "qwen2_5_vl")
    first, second = Generating(tmp_path), Generating(tmp_path)
    (generation,) = first.parse(chat_about([media.picture(0), "?"], temperature=1, seed=1)).generations
    token_ids = [token.id for token in first.run([generation])[0].tokens]
    (rest,) = second.run([msgspec.structs.replace(generation, resumed=token_ids[:4])])
    assert [token.id for token in rest.tokens] == token_ids[4:]


def test_bad_images_fail_alone(tmp_path):
    save_family(tmp_path, "llava")
    generating, image = Generating(tmp_path, OPTION_LIMIT_MM_PER_PROMPT="image=2,video=0"), media.picture(0)
    before = ask(generating, [image])[0]

    def at(url):
        return [{"type": "image_url", "image_url": {"url": url}}]

    cases = {
        "allows 2": [media.part(image)] * 3,
        "not served for sounds": [media.part(np.zeros(9, np.float32))],
        "cannot be read": at(media.part(image)["image_url"]["url"][:-120]),
        "not valid base64": at("data:image/png;base64,a"),
        "are not opened": at("file:///etc/hostname"),
        "allowed_media_domains": at("http://127.0.0.1:9/a.png"),
        "placeholder": [media.part("<image>"), media.part(image)],
        "at most 1023": [media.part("a" * 1000), media.part(image)],
    }
    for message, content in cases.items():
        with pytest.raises(InvalidRequestError, match=message):
            generating({"messages": [{"role": "user", "content": content}]})
    with pytest.raises(InvalidRequestError, match="cannot be truncated"):
        ask(generating, [image], truncate_prompt_tokens=9)
    assert ask(generating, [image])[0] == before


def test_too_many_image_tokens_are_refused_before_the_rest_is_decoded(tmp_path, monkeypatch):
    save_family(tmp_path, "llava")
    generating = Generating(tmp_path, OPTION_MAX_MODEL_LEN="100")
    encoded, decoded = calls_of(monkeypatch, Tower, "_encode"), calls_of(monkeypatch, Processor, "decode")
    with pytest.raises(InvalidRequestError, match=r"at least \d+ tokens, and this model takes at most 99"):
        ask(generating, list(map(media.picture, range(16))))
    assert (len(decoded), len(encoded)) == (2, 0)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
@pytest.mark.parametrize("setting", [{}, {"OPTION_SPECULATIVE_MODEL": "[ngram]"}, {"OPTION_KV_CACHE_MB": "0.3"}])
def test_a_batch_of_images_and_texts_gives_what_each_gives_alone(tmp_path, family, setting):
    save_family(tmp_path, family)
    first, second, third = items_for(family)
    prompts = [["Text alone"], [first, "a"], ["b", second, third], ["More text " * 5], ["c" * 30, third, "d"]]
    bodies = [chat_about(items, max_tokens=60) for items in prompts]
    alone = Generating(tmp_path)
    together = Generating(tmp_path, OPTION_MAX_MODEL_LEN="192", **setting).together(bodies)
    assert list(map(tokens_of, together)) == [tokens_of(alone(body)) for body in bodies]


def test_a_running_stream_gets_steps_while_an_image_is_encoded(tmp_path, monkeypatch):
    save_family(tmp_path, "llava")
    monkeypatch.setattr("rollserve.worker.services.media._TURN_S", 0)
    generating, order = Generating(tmp_path), []
    engine, tower = generating.backend.engine, generating.backend.media._model
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda: order.append("s") or step())
    for layer in (each for each in tower.modules() if isinstance(each, torch.nn.Linear)):
        layer.register_forward_hook(lambda *_: order.append("e") or time.sleep(0.005))
    generating.together([chat_about(["Text"], max_tokens=900), chat_about([media.picture(0)])])
    assert "".join(order).strip("s").count("se") > 5


@pytest.mark.parametrize("family", ["llava", "smolvlm", "qwen2_5_vl"])
def test_an_adapter_that_changes_the_tower_is_applied_or_refused(tmp_path, family):
    model, processor = save_family(tmp_path / "base", family)
    items = [items_for(family)[0], "What is it?"]
    unadapted = media.generated(model, processor, items, 10)
    config = peft.LoraConfig(target_modules=["v_proj", "qkv"], lora_alpha=32, init_lora_weights=False)
    model.name_or_path = str(tmp_path / "base")
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(tmp_path / "tuned")
    expected = media.generated(adapted, processor, items, 10)
    assert ask(Generating(tmp_path / "tuned"), items)[0] == expected != unadapted
    assert ask(Generating(tmp_path / "tuned", OPTION_RUNNER="torch"), items)[0] == expected

    shared = Generating(tmp_path / "base", OPTION_ENABLE_LORA="true")
    shared.use_adapter(tmp_path / "tuned")
    assert len(ask(shared, ["Text"])[0]) == 10
    with pytest.raises(InvalidRequestError, match="also changes the encoder"):
        ask(shared, items)


def test_a_model_whose_encoder_cannot_be_used_serves_text(tmp_path, caplog):
    save_family(tmp_path, "llava")
    (tmp_path / "processor_config.json").unlink()
    generating = Generating(tmp_path)
    assert "serving text alone, since the model's image encoder cannot be used" in caplog.text
    assert len(ask(generating, ["Text"])[0]) == 10
    with pytest.raises(InvalidRequestError, match="not served for images"):
        ask(generating, [media.picture(0)])


def test_an_image_is_read_as_a_viewer_shows_it():
    def read(picture, **options):
        picture.save(file := io.BytesIO(), "PNG", **options)
        return np.asarray(image_on_white(file.getvalue())).tolist()

    black_and_white = [[[0] * 3, [255] * 3]]
    assert read(Image.fromarray(np.array([[[0, 0, 0, 255], [0, 0, 0, 0]]], np.uint8))) == black_and_white
    assert read(Image.fromarray(np.array([[0, 9]], np.uint8)).convert("P"), transparency=9) == black_and_white
    assert read(Image.fromarray(np.array([[0x4000, 0xFFFF]], np.uint16))) == [[[64] * 3, [255] * 3]]
    (exif := Image.Exif())[274] = 3  # The camera was upside down.
    assert read(Image.fromarray(np.array([[255, 0]], np.uint8)), exif=exif) == black_and_white
