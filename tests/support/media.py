"""Pictures and sounds for chats, and what transformers generates for them."""

import base64
import io

import numpy as np
import soundfile
import torch
from PIL import Image


def picture(seed, size=(64, 48)):
    coarse = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.NEAREST)


def saved(item):
    file = io.BytesIO()
    if isinstance(item, Image.Image):
        item.save(file, "PNG")
    else:
        soundfile.write(file, item, 16_000, format="WAV", subtype="PCM_32")
    return file.getvalue()


def part(item):
    if isinstance(item, str):
        return {"type": "text", "text": item}
    data = base64.b64encode(saved(item)).decode()
    if isinstance(item, Image.Image):
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}


def generated(model, processor, items, length, **options):
    """The greedy tokens for one message of texts, and of either pictures or sounds."""
    media = [item for item in items if not isinstance(item, str)]
    kind = "image" if isinstance(media[0], Image.Image) else "audio"
    content = [part(item) if isinstance(item, str) else {"type": kind} for item in items]
    text = processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
    )
    given = {"images": [media]} if kind == "image" else {"audio": media, "sampling_rate": 16_000}
    inputs = processor(text=[text], **given, **options, add_special_tokens=False, return_tensors="pt")
    with torch.inference_mode():
        output = model.generate(**inputs, max_new_tokens=length, do_sample=False)
    return output[0, inputs["input_ids"].shape[1] :].tolist()
