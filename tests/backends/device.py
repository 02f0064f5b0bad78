"""The accelerator that the doubles pretend to have: a real Llama over KV slots, and a batch that samples from it."""

import copy
import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn import functional

from rollserve.engine.sampler import Sampler, score
from rollserve.sampling import Sampling


class Llama:
    """Writes keys and values wherever it is told to, as a device would. A wrong slot or position changes the text."""

    def __init__(self, folder, weights="model.safetensors", config=None):
        self.config = config = config or json.loads(Path(folder, "config.json").read_text())
        self._weights = {name: tensor.float() for name, tensor in load_file(Path(folder, weights)).items()}
        self._head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        theta = config.get("rope_parameters", config)["rope_theta"]
        self._frequencies = theta ** -(torch.arange(0, self._head_dim, 2) / self._head_dim)

    def with_adapter(self, folder):
        config, adapted = json.loads(Path(folder, "adapter_config.json").read_text()), copy.deepcopy(self)
        scale = config["lora_alpha"] / config["r"] ** (0.5 if config["use_rslora"] else 1)
        tensors = load_file(Path(folder, "adapter_model.safetensors"))
        for name in (name for name in tensors if "lora_A" in name):
            change = scale * tensors[name.replace("lora_A", "lora_B")] @ tensors[name]
            adapted._weights[name.removeprefix("base_model.model.").replace(".lora_A", "")] += change
        return adapted

    def new_slot(self, length):
        """[layer, keys or values, position, head, dim], full of what an earlier tenant might have left."""
        return torch.randn(
            self.config["num_hidden_layers"], 2, length, self.config["num_key_value_heads"], self._head_dim
        )

    def forward(self, slot, token_ids, start):
        """Logits for each token, the first of which is at position `start`."""
        end, embeddings = start + len(token_ids), self._weights["model.embed_tokens.weight"]
        positions = torch.arange(start, end)
        visible = torch.arange(end) <= positions[:, None]
        x = embeddings[token_ids]
        for layer, (keys, values) in enumerate(slot):
            at = f"model.layers.{layer}"
            h = self._norm(x, f"{at}.input_layernorm")
            q, k, v = (self._linear(h, f"{at}.self_attn.{n}_proj").unflatten(1, (-1, self._head_dim)) for n in "qkv")
            keys[positions], values[positions] = self._rotate(k, positions), v
            by_head = (t.transpose(0, 1) for t in (self._rotate(q, positions), keys[:end], values[:end]))
            mixed = functional.scaled_dot_product_attention(*by_head, visible, enable_gqa=True)
            x = x + self._linear(mixed.transpose(0, 1).flatten(1), f"{at}.self_attn.o_proj")
            h = self._norm(x, f"{at}.post_attention_layernorm")
            h = functional.silu(self._linear(h, f"{at}.mlp.gate_proj")) * self._linear(h, f"{at}.mlp.up_proj")
            x = x + self._linear(h, f"{at}.mlp.down_proj")
        return self._norm(x, "model.norm") @ self._weights.get("lm_head.weight", embeddings).T

    def _linear(self, x, name):
        return x @ self._weights[f"{name}.weight"].T

    def _norm(self, x, name):
        return functional.rms_norm(x, x.shape[-1:], self._weights[f"{name}.weight"], self.config["rms_norm_eps"])

    def _rotate(self, x, positions):
        angles = (positions[:, None] * self._frequencies).repeat(1, 2)[:, None]
        first, second = x.chunk(2, -1)
        return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


@dataclass
class Logprob:
    logprob: float
    rank: int


@dataclass
class Decoding:
    """One request inside an engine that samples. `sampling.stop_token_ids` are only what min_new_tokens bans."""

    model: Llama
    prompt: list
    sampling: Sampling
    tokens: list = field(default_factory=list)

    def __post_init__(self):
        self._slot = self.model.new_slot(len(self.prompt) + self.sampling.max_new_tokens)
        self._sampler = Sampler(self.sampling, self.prompt)
        self._logits = None

    def advance(self):
        position = len(self.prompt) + len(self.tokens)
        fed = self.tokens[-1:] or self.prompt
        logits = self.model.forward(self._slot, fed, position - len(fed)).numpy()
        self._logits = logits[-1]
        self.tokens.append(self._sampler.sample(self._logits, position))
        return self.tokens[-1]

    def table(self, num_top):
        return logprob_table(self._logits, self.tokens[-1], num_top)


def logprob_table(logits, token, num_top):
    """The token's own entry first, then the likeliest."""
    own, top = score(logits, token, num_top)
    table = {token: Logprob(own, int((logits > logits[token]).sum()) + 1)}
    return table | {other: Logprob(logprob, rank) for rank, (other, logprob) in enumerate(top, 1)}
