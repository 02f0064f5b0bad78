"""Runs generated models with the whole extension built for AddressSanitizer, in a process that runs this file."""

import os
import random
import subprocess
import sys
import sysconfig
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path

import numpy as np

from rollserve.engine.adapters.config import LoraConfig
from rollserve.engine.adapters.layers import Kind
from rollserve.engine.adapters.lora import Change, Lora
from rollserve.engine.interface import LoadedAdapter
from rollserve.engine.precision import Precision
from rollserve.engine.runners import memory, native
from rollserve.engine.runners.native.formats import Type, convert
from rollserve.engine.sequence import Chunk
from rollserve.engine.weights.tensor import Plain
from tests.support.native import runner_of, sequence

TOKENS = list(range(3, 10))
MODES = (Precision(), Precision(weights="int8", cache="int8"), Precision(compute="bf16"))
FAMILIES = ("llama", "phi3", "gemma2", "gemma3_text", "olmo2", "smollm3", "granite", "mixtral", "qwen3_moe")


def generate(folder, seed):
    from benchmarks.peers.gguf_file import write_gguf
    from tests.backends.tiny import save_tiny_checkpoint
    from tests.support import quantizers as q

    rng, family = random.Random(seed), FAMILIES[seed % len(FAMILIES)]
    writers = [  # each with the multiple that its writer needs of any size
        (None, 1),
        (q.awq(-1), 8),
        (q.gptq(4, 32, sym=False, order_by=str), 32),
        (q.gptq(8, 64), 32),
        (q.fp8([rng.randint(1, 70), rng.choice([7, 32, 96])]), 1),
        (q.fp8(), 1),
        ("Q5_0", 32),
    ]
    writer, unit = writers[seed % len(writers)]
    num_kv_heads, size = rng.randint(1, 2), lambda: unit * rng.randint(1, 130 // unit)
    num_heads = num_kv_heads * rng.randint(1, 2)
    config = {
        "hidden_size": num_heads * size(),
        "intermediate_size": size(),
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
        "head_dim": 32 * rng.randint(1, 2),
    }
    if family in ("mixtral", "qwen3_moe"):
        count = rng.randint(1, 4)
        config |= {
            "num_local_experts": count,
            "num_experts_per_tok": rng.randint(1, count),
            "moe_intermediate_size": size(),
        }
    source = save_tiny_checkpoint(
        folder / "source", family, dtype=rng.choice(["float32", "float16", "bfloat16"]), **config
    )
    if isinstance(writer, str):
        write_gguf(source, folder / "model.gguf", writer)
        return folder / "model.gguf"
    return q.quantize(source, folder, writer)[0] if writer else source


def results(locations):
    from rollserve.engine.runners.native import _kernels

    options = [{"precision": mode, "instruction_set": name} for mode in MODES for name in _kernels.instruction_sets()]
    return np.array([[mixed_batch(runner_of(each, **option), each) for option in options] for each in locations])


def mixed_batch(runner, location):
    """The logits of the base model, and of two random adapters beside it."""
    layers, pack = runner.prepare_for_adapters()
    chunks = [Chunk(sequence(TOKENS, index), 0, len(TOKENS), len(TOKENS) - index) for index in range(3)]
    for seed, chunk in enumerate(chunks[1:]):
        lora = layers.fit(random_adapter(layers, random.Random(f"{location}{seed}")))
        chunk.sequence.adapter = LoadedAdapter(seed, *pack(lora, lambda floats: floats))
    return runner.forward(chunks).copy()


def random_adapter(base, rng):
    values, changes = np.random.default_rng(rng.getrandbits(32)), {}

    def tensor(*shape, name="", chance=1.0, mean=0.0):
        floats = convert(values.normal(mean, 0.05, shape).astype(np.float32), Type(rng.randrange(3)))
        return Plain(name, "F32", shape, lambda: floats) if rng.random() < chance else None

    for name, layer in rng.sample(sorted(base.layers.items()), len(base.layers) * 2 // 3):
        if layer.kind == Kind.OTHER:
            changes[name] = Change(weight=tensor(*layer.shape, mean=1))
            continue
        (outputs, inputs), rank, is_linear = layer.outputs_and_inputs, rng.randint(1, 40), layer.kind == Kind.LINEAR
        changes[name] = Change(
            a=tensor(rank, inputs, name="" if is_linear else "lora_embedding_A"),
            b=tensor(outputs, rank),
            magnitude=tensor(outputs, chance=0.3, mean=1),
            lora_bias=tensor(outputs, chance=0.3 * is_linear),
            weight=tensor(*layer.shape, chance=0.3),
        )
    return Lora(LoraConfig("LORA"), changes)


def test_generated_models(tmp_path):
    sources = Path(native.__file__).with_name("csrc").glob("*.c")
    flags = ["-std=gnu11", "-O0", "-ffp-contract=off", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    command = ["cc", *flags, "-shared", "-fPIC", "-pthread", "-I", sysconfig.get_path("include"), *sources, "-lm"]
    subprocess.run([*command, "-o", tmp_path / "kernels.so"], check=True)
    locations = [generate(tmp_path / str(seed), seed) for seed in range(int(os.environ.get("FUZZ_EXAMPLES", 14)))]

    names = ("libasan.so", "libstdc++.so")
    libraries = (subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip() for name in names)
    environ = os.environ | {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    script = [sys.executable, "-m", "tests.weights.test_sanitized", tmp_path, *locations]
    done = subprocess.run(script, env=environ, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    np.testing.assert_allclose(np.load(tmp_path / "results.npy"), results(locations), atol=1e-4, equal_nan=False)


if __name__ == "__main__":
    name = f"{native.__name__}._kernels"
    loader = ExtensionFileLoader(name, f"{sys.argv[1]}/kernels.so")
    sys.modules[name] = native._kernels = module_from_spec(spec_from_loader(name, loader))
    # The sanitizer guards the ends of what malloc gives, and not those of an arena's parts.
    memory.Arena.take = lambda _, num_bytes: np.zeros(num_bytes, np.uint8)
    np.save(f"{sys.argv[1]}/results.npy", results(sys.argv[2:]))
