"""Drives a runner by itself."""

import random

import torch

from rollserve.engine.adapters.lora import read_lora
from rollserve.engine.interface import LoadedAdapter
from rollserve.engine.runners.native.runner import NativeRunner
from rollserve.engine.sequence import Chunk, Sequence
from rollserve.handlers.checkpoint.opening import open_checkpoint
from tests.support import models
from tests.support.loading import context_for


def runner_of(model, num_threads=2, **options):
    runner = NativeRunner(*open_checkpoint(context_for(model)).decoder, num_threads=num_threads, **options)
    runner.allocate(80)
    return runner


def sequence(token_ids, first_block=0):
    blocks = list(range(first_block, first_block + -(-len(token_ids) // 16)))
    return Sequence(0, token_ids, len(token_ids), 0, block_table=random.Random(2).sample(blocks, len(blocks)))


def all_logits(runner, token_ids):
    return runner.forward([Chunk(sequence(token_ids), 0, len(token_ids), len(token_ids))]).copy()


def reference_logits(folder, token_ids, dtype="float32"):
    with torch.no_grad():
        return models.reference_model(folder, dtype)(torch.tensor([token_ids])).logits[0].numpy()


def loaded_on(runner, adapter):
    if not adapter:
        return None
    layers, pack = runner.prepare_for_adapters()
    return LoadedAdapter(1, *pack(layers.fit(read_lora(adapter)), lambda floats: floats))


def logits_with(runner, adapter, token_ids):
    chunk = Chunk(sequence(token_ids), 0, len(token_ids), len(token_ids))
    chunk.sequence.adapter = loaded_on(runner, adapter)
    return runner.forward([chunk]).copy()
