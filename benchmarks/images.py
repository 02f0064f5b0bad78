"""Chats about images: four clients of a server, against transformers' `generate`.

usage: python -m benchmarks.images [--rounds N]

Each request has a new image of one tile, and gets 128 new tokens. The rates count the time of encoding the images.
"""

import argparse
import base64
import io
import json
import statistics
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks import serving
from benchmarks.workloads import checkpoint
from rollserve.host import usable_cpus

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = {"type": "text", "text": "Describe this image."}
ONE_TILE = {"do_image_splitting": False}
NUM_CLIENTS, NEW_TOKENS = 4, 128


def new_images() -> list[Image.Image]:
    pixels = np.random.default_rng().integers(256, size=(NUM_CLIENTS, 16, 16, 3), dtype=np.uint8)
    return [Image.fromarray(each).resize((512, 512)) for each in pixels]


def ask(port: int, image: Image.Image) -> None:
    image.save(file := io.BytesIO(), "JPEG")
    part = {"type": "image_url", "image_url": f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"}
    body = {"messages": [{"role": "user", "content": [part, QUESTION]}], "temperature": 0}
    body |= {"max_tokens": NEW_TOKENS, "ignore_eos": True}
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(body).encode()) as reply:
        if (count := json.load(reply)["usage"]["completion_tokens"]) != NEW_TOKENS:
            raise RuntimeError(f"asked for {NEW_TOKENS} tokens, and the server reported {count}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, folder = parser.parse_args().rounds, checkpoint(MODEL)
    torch.set_num_threads(usable_cpus())
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(folder)
    text = processor.apply_chat_template(
        [{"role": "user", "content": [{"type": "image"}, QUESTION]}], add_generation_prompt=True
    )

    def generate(images: list[Image.Image]) -> None:
        inputs = processor(
            text=[text] * len(images), images=[[each] for each in images], return_tensors="pt", **ONE_TILE
        )
        model.generate(**inputs, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False)

    settings = {"OPTION_MM_PROCESSOR_KWARGS": json.dumps(ONE_TILE)}
    with serving.rollserve(str(folder), settings) as server, ThreadPoolExecutor(NUM_CLIENTS) as clients:
        cases = {
            "rollserve, four clients": lambda images: list(clients.map(ask, [server.port] * len(images), images)),
            "generate, one at a time": lambda images: [generate([each]) for each in images],
            "generate, a batch of four": generate,
        }
        rates: dict[str, list[float]] = {name: [] for name in cases}
        for _ in range(rounds):
            for name, run in cases.items():
                images, start = new_images(), time.perf_counter()
                run(images)
                rates[name].append(NUM_CLIENTS * NEW_TOKENS / (time.perf_counter() - start))
    for name, own in rates.items():
        print(f"{name}: {statistics.median(own):.1f} tokens/s ({min(own):.1f} to {max(own):.1f})")


if __name__ == "__main__":
    main()
