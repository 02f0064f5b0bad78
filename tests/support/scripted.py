"""An entrypoint whose engine says the prompt back, a token a step, behind a real tokenizer in a real worker.

It says only what is between SAY: and :END, if the prompt has those, and other words there make it misbehave.
Files in the model's folder steer it from outside:

    block-loading, fail-loading   while they exist, loading waits or fails
    paused                        while it exists, steps produce nothing
    cannot-resume                 if it exists at loading, the engine is like a vendor's in that
    chats                         if it exists at loading, chat, grammars and /tokenize work too
    journal                       is written: a line for each request added or aborted
"""

import ctypes
import json
import os
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from rollserve.engine.interface import Delta, Limits, Score
from rollserve.errors import StartupError
from rollserve.handlers.backend import GenerationBackend

WINDOW = 100_000
EOS = 2
SHAPES = {"SCALAR": lambda ids: ids[0], "NESTED": lambda ids: [ids], "BEAMS": lambda ids: [[ids, [7] * len(ids)]]}


@dataclass
class Script:
    prompt: str
    token_ids: list
    sampling: object
    position: int = 0


class ScriptedEngine:
    def __init__(self, folder, tokenizer):
        can_resume = not (folder / "cannot-resume").exists()
        self.limits = Limits(len(tokenizer), WINDOW - 1, WINDOW - 1, WINDOW, can_resume=can_resume)
        self._folder, self._tokenizer, self._scripts = folder, tokenizer, {}

    def add(self, request):
        rid, prompt_ids, sampling = request.rid, request.prompt_ids, request.sampling
        prompt_ids = prompt_ids[: len(prompt_ids) - sampling.num_resumed]
        prompt = self._tokenizer.decode(prompt_ids)
        if said := re.search("SAY:(.*?):END", prompt, re.DOTALL):
            prompt_ids = self._tokenizer.encode(said[1])
        ids = prompt_ids * sampling.max_new_tokens if "FOREVER" in prompt else [*prompt_ids, EOS]
        self._scripts[rid] = Script(prompt, ids[: sampling.max_new_tokens], sampling, sampling.num_resumed)
        if rid:
            self._record("add", prompt)

    def abort(self, rid):
        if script := self._scripts.pop(rid, None):
            self._record("abort", script.prompt)

    def step(self):
        if any("FOREVER" in script.prompt for script in self._scripts.values()):
            time.sleep(0.005)
        if (self._folder / "paused").exists():
            time.sleep(0.005)
            return []
        deltas = [self._advance(rid, script) for rid, script in self._scripts.items()]
        for delta in deltas:
            if delta.finish:
                del self._scripts[delta.rid]
        return deltas

    def close(self):
        self._record("close", "")

    def _advance(self, rid, script):
        if script.position == 2:
            if "SEGFAULT" in script.prompt:
                ctypes.string_at(0)
            if "RAISE" in script.prompt:
                raise RuntimeError("the engine broke")
            if "HANG" in script.prompt:
                time.sleep(600)
            if "ERROR" in script.prompt:
                return Delta(rid, finish="error", error="the engine gave up on this request")
            if "UNDECODABLE" in script.prompt:
                return Delta(rid, [-5])
        ids = script.token_ids[script.position :][: 3 if "BURST" in script.prompt else 1]
        script.position += len(ids)
        shape = next((shape for word, shape in SHAPES.items() if word in script.prompt), list)
        finish = "eos" if ids[-1] == EOS else "length"
        scores = [Score(-0.5)] * len(ids) if script.sampling.logprobs else ()
        return Delta(rid, shape(ids), scores, finish if script.position == len(script.token_ids) else None)

    def _record(self, action, prompt):
        with (self._folder / "journal").open("a") as file:
            print(json.dumps([action, prompt, os.getpid()]), file=file)


class PlainTokenizer:
    """The real tokenizer, without transformers and without grammars, which would take most of the worker's start."""

    chat_template = None
    all_special_ids = ()

    def __init__(self, folder):
        self._tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        self.added_tokens_decoder = self._tokenizer.get_added_tokens_decoder()
        self.get_vocab = self._tokenizer.get_vocab

    def __len__(self):
        return self._tokenizer.get_vocab_size()

    def __call__(self, text, add_special_tokens, verbose):
        return {"input_ids": self.encode(text, add_special_tokens)}

    def encode(self, text, add_special_tokens=True):
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids, clean_up_tokenization_spaces=False):
        return self._tokenizer.decode(ids, skip_special_tokens=False)


def journal(folder, action):
    """The (prompt, worker's pid) of each line with this action."""
    path = folder / "journal"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [(prompt, pid) for done, prompt, pid in map(json.loads, lines) if done == action]


def load_backend(context):
    folder = Path(context.model.folder)
    if (folder / "block-loading").exists():
        context.report("waiting for the test")
    while (folder / "block-loading").exists():
        time.sleep(0.02)
    if (folder / "fail-loading").exists():
        raise StartupError("the test said to fail")
    print("threads:", context.placement.num_threads, "greeting:", os.environ.get("GREETING"))

    if not (folder / "chats").exists():
        tokenizer = PlainTokenizer(context.model.settings.model_id)
        return GenerationBackend(ScriptedEngine(folder, tokenizer), tokenizer, frozenset({EOS}))
    sys.modules["torch"] = None  # transformers then loads in a second, not five
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(context.model.settings.model_id)
    tokenizer.chat_template = context.model.settings.chat_template or tokenizer.chat_template
    tokenizer.add_special_tokens({"additional_special_tokens": ["[TOOL_CALLS]", "<|python_tag|>"]})
    return GenerationBackend(ScriptedEngine(folder, tokenizer), tokenizer, frozenset({EOS}))
