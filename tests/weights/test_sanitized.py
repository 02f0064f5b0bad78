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

from rollserve.engine.precision import Precision
from rollserve.engine.runners import memory, native
from tests.support.native import all_logits, runner_of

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
    return np.array([[all_logits(runner_of(location, **each), TOKENS) for each in options] for location in locations])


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
