"""How costs grow: `python -m benchmarks.parsing` gives CPU time and peak memory at a usual size and ten times it."""

import functools
import gzip
import io
import json
import time
import tracemalloc
from types import SimpleNamespace

import numpy as np
import soundfile
from transformers import AutoTokenizer

from benchmarks.workloads import DEFAULT_MODEL
from djl_python.np_util import from_nd_list, to_nd_list
from rollserve.bodies import media
from rollserve.bodies.compression import Decompressor
from rollserve.bodies.forms import read_fields
from rollserve.bodies.payloads import CSV, JSON_LINES, Payload
from rollserve.config.entries import printable
from rollserve.config.model import ModelConfig, ModelSettings
from rollserve.dialects import invocations
from rollserve.dialects.transcript import Transcript
from rollserve.engine.interface import Delta, Limits
from rollserve.handlers.backend import GenerationBackend
from rollserve.protocol import FrameReader, Generation, Invocation, Invoke, Token, ToWorker, Update, frame, in_parts
from rollserve.sampling import Sampling
from rollserve.worker.text.output import Output
from rollserve.worker.text.prompts import Prompts
from rollserve.worker.text.replies.formats import HERMES
from rollserve.worker.text.replies.parser import Expectation, ReplyParser
from rollserve.worker.text.vocabulary import Vocabulary

MODEL = ModelConfig("model", None, None, ModelSettings())
SENTENCE = 'She said "yes", and [then] the {meeting} went on for another hour. '
SPEECH = SimpleNamespace(task="audio-classification", feature_extractor=SimpleNamespace(sampling_rate=16000))


def request(body):
    return functools.partial(invocations.parse, Payload(json.dumps(body).encode()), None, MODEL)


def tool_call(num_tokens):
    def run():
        parser = ReplyParser(Expectation(calls=HERMES))
        return [*map(parser.feed, ['<tool_call>{"name": "f", "arguments": {"a": [', *['"a",'] * num_tokens, "0]}}"])]

    return run


def frames(megabytes):
    data = b"".join(map(frame, in_parts(Invoke(1, Invocation(bytes(megabytes << 20))))))

    def run():
        reader = FrameReader(ToWorker)
        return [message for at in range(0, len(data), 1 << 16) for message in reader.feed(data[at : at + (1 << 16)])]

    return run


def sound(seconds):
    soundfile.write(file := io.BytesIO(), np.zeros((seconds * 44100, 2), np.int16), 44100, format="WAV")
    return functools.partial(media.prepare, [file.getvalue()], SPEECH)


def gzipped(megabytes):
    data = gzip.compress(SENTENCE.encode() * (megabytes * 15_000))
    return lambda: b"".join(Decompressor("gzip").feed(data))


def form(num_parts):
    part = f'--B\r\nContent-Disposition: form-data; name="a"\r\n\r\n{SENTENCE}\r\n'
    payload = Payload(f"{part * num_parts}--B--".encode(), "multipart/form-data; boundary=B")
    return functools.partial(read_fields, payload)


@functools.cache
def tokenizer():
    return AutoTokenizer.from_pretrained(DEFAULT_MODEL)


def prompt(num_sentences):
    engine = SimpleNamespace(limits=Limits(len(tokenizer()), 131071, 131071, 131072))
    prompts = Prompts(GenerationBackend(engine, tokenizer(), frozenset()), Vocabulary(tokenizer()).longest_token)
    generation = Generation(prompt=SENTENCE * num_sentences, sampling=Sampling(max_new_tokens=1))
    return functools.partial(prompts.token_ids, generation.prompt, generation)


def invalid_bytes(num_tokens):
    vocabulary, delta = Vocabulary(tokenizer()), Delta(1, [tokenizer().convert_tokens_to_ids("Ģ")])  # the byte 0x80
    generation = Generation(prompt="", sampling=Sampling(max_new_tokens=num_tokens), stop=("the end",))

    def run():
        output = Output(1, generation, [], vocabulary, continues_prompt=True)
        return [output.update(delta) for _ in range(num_tokens)]

    return run


def reply(num_tokens):
    call = request({"messages": [{"role": "user", "content": "Hi"}], "top_logprobs": 20})()
    update = Update(1, [Token(9000, " word", -1 / 3, top=(Token(9000, " word", -1 / 3),) * 20)])

    def run():
        transcript = Transcript()
        for _ in range(num_tokens):
            transcript.record(update)
        return call.body([transcript])

    return run


JOBS = {
    "messages in a chat": (200, lambda n: request({"messages": [{"role": "user", "content": SENTENCE * 4}] * n})),
    "prompts, with n=4": (100, lambda n: request({"prompt": [SENTENCE * 4] * n, "n": 4})),
    "rows of 16 numbers in JSON": (10_000, lambda n: Payload(json.dumps([[0.5] * 16] * n).encode()).json),
    "JSON lines": (10_000, lambda n: Payload(b'{"inputs": "a few words"}\n' * n, JSON_LINES).json_lines),
    "CSV rows": (10_000, lambda n: Payload(b"id,inputs\n" + b"1,a few words\n" * n, CSV).csv_inputs),
    "arrays in an NDList": (100, lambda n: functools.partial(from_nd_list, to_nd_list([np.ones(1000)] * n))),
    "MB of gzip": (4, gzipped),
    "parts in a form": (1000, form),
    "sentences in a prompt": (600, prompt),
    "invalid bytes in an output": (8000, invalid_bytes),
    "tokens in a reply, each with 20 alternatives": (1000, reply),
    "seconds of sound": (30, sound),
    "tokens in a tool call": (2000, tool_call),
    "MB sent to a worker": (6, frames),
    "characters in a log line": (100_000, lambda n: functools.partial(printable, "some text\n" * (n // 10))),
}


def measure(run):
    """The least of five CPU times in ms, and the peak of Python's and numpy's allocations in MB."""
    times = []
    for _ in range(5):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    tracemalloc.start()
    run()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return min(times) * 1e3, peak / 1e6


def main():
    print("| Job | ms | ms at 10x | MB | MB at 10x |\n|---|---|---|---|---|")
    for name, (size, prepare) in JOBS.items():
        (ms, megabytes), (more_ms, more_megabytes) = measure(prepare(size)), measure(prepare(10 * size))
        print(f"| {size:,} {name} | {ms:.1f} | {more_ms:.1f} | {megabytes:.2f} | {more_megabytes:.2f} |")


if __name__ == "__main__":
    main()
