"""Computes Llama and its relatives with fused kernels: ten for a layer, where transformers launches about forty."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from rollserve.engine.runners.architecture import Architecture, LayerShape, describe
from rollserve.engine.runners.base import UnsupportedModelError
from rollserve.engine.runners.cuda.adapters import Targets
from rollserve.engine.runners.cuda.step import Step
from rollserve.engine.runners.paged_attention import PagedCache, Variant


class _Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    targets: Targets


class _Mlp(NamedTuple):
    gate_and_up: _Linear
    down: _Linear


@dataclass(frozen=True, kw_only=True)
class _Layer:
    variant: Variant
    rotary: int
    attention_norm: Tensor | None
    qkv: _Linear
    head_norms: tuple[Tensor | None, Tensor | None]
    attention_output: _Linear
    middle_norms: tuple[Tensor | None, Tensor | None]  # after attention, and before the MLP
    mlp: _Mlp | nn.Module  # A mixture of experts stays transformers' own.
    post_mlp_norm: Tensor | None


class FusedDecoder:
    """Shares the weights of transformers' model, which goes on working."""

    def __init__(self, model: PreTrainedModel) -> None:
        """Raises UnsupportedModelError unless the model computes just what its config says."""
        a = self._architecture = describe(model.config)
        _check_plain(model)
        self._embedding = model.get_input_embeddings().weight
        linears: list[nn.Module] = []
        self._layers = [_layer(*pair, a, linears) for pair in zip(model.model.layers, a.layers, strict=True)]
        names = {module: name for name, module in model.named_modules()}
        self.adaptable = [names[module] for module in linears]  # the layers of an adapter's directory
        self._final_norm = _norm(model.model.norm, a) * a.logit_scale
        self._head = model.get_output_embeddings().weight.data.contiguous()
        self._frequencies = torch.tensor(a.frequencies, device=model.device)[:, None, :]  # [table, 1, pair]
        self._rotary_scales = torch.tensor(a.rotary_scales, device=model.device)[:, None, None, None]

    def __call__(self, cache: PagedCache, step: Step, token_ids: Tensor) -> Tensor:
        """Returns the logits at the step's `logit_rows`."""
        from rollserve.engine.runners.cuda import kernels

        def project(inputs: Tensor, linear: _Linear) -> Tensor:
            output = functional.linear(inputs, linear.weight, linear.bias)
            if step.shape.num_groups:
                kernels.expand(output, kernels.shrink(inputs, linear.targets, step), linear.targets, step)
            return output

        a = self._architecture
        angles = step.positions[:, None] * self._frequencies
        rotaries = torch.stack([angles.cos(), angles.sin()], dim=2) * self._rotary_scales
        branch, scale, branch_norm = self._embedding.index_select(0, token_ids), a.embedding_scale, None
        residual, attended = torch.zeros_like(branch), branch.new_zeros(len(branch), a.num_heads, a.head_dim)
        kv_heads = attended[:, : a.num_kv_heads]
        for index, layer in enumerate(self._layers):
            hidden = kernels.normalize(residual, branch, scale, (branch_norm, layer.attention_norm), a)
            stored = cache.layer(index, kv_heads, kv_heads)
            rotary = None if layer.rotary < 0 else rotaries[layer.rotary]
            projected = project(hidden, layer.qkv)
            queries = kernels.rotate(projected, stored, step.slots, rotary, layer.head_norms, a)
            kernels.attend(attended, queries, *stored, step, layer.variant)
            branch, scale = project(attended.flatten(1), layer.attention_output), a.residual_scale
            hidden = kernels.normalize(residual, branch, scale, layer.middle_norms, a)
            if isinstance(layer.mlp, _Mlp):
                branch = project(kernels.activate(project(hidden, layer.mlp.gate_and_up), a), layer.mlp.down)
            else:
                branch = _route(layer.mlp, hidden)
            branch_norm = layer.post_mlp_norm
        hidden = kernels.normalize(residual, branch, scale, (branch_norm, self._final_norm), a)
        logits = functional.linear(hidden.index_select(0, step.logit_rows), self._head)
        return logits.div_(a.logit_cap).tanh_().mul_(a.logit_cap) if a.logit_cap else logits


def _route(experts: nn.Module, hidden: Tensor) -> Tensor:
    output: Tensor | tuple[Tensor, ...] = experts(hidden[None])  # transformers 4 also returns the router's logits.
    return (output[0] if isinstance(output, tuple) else output)[0].contiguous()


def _check_plain(model: PreTrainedModel) -> None:
    if not type(model).__module__.startswith("transformers."):
        raise UnsupportedModelError("the model brings its own code")
    if len({weight.device for weight in model.parameters()}) > 1:
        raise UnsupportedModelError("the model is on several devices")
    if getattr(model, "is_quantized", False):
        raise UnsupportedModelError("the weights are packed")
    if any(each._forward_hooks or each._forward_pre_hooks or "forward" in vars(each) for each in model.modules()):
        raise UnsupportedModelError("the model has hooks")


def _layer(module: Any, shape: LayerShape, a: Architecture, linears: list[nn.Module]) -> _Layer:
    family, attention, join = a.family, module.self_attn, partial(_join, linears)

    def norm(name: str | None) -> Tensor | None:
        return _norm(module.get_submodule(name), a) if name else None

    if shape.is_routed:
        assert family.experts
        mlp = getattr(module, family.experts.mlp.name, None) or module.mlp  # transformers 5 renames Mixtral's.
    else:
        gate, up, down = map(module.get_submodule(family.mlp.name).get_submodule, family.mlp[1:4])
        mlp = _Mlp(join(gate) if gate is up else join(gate, up), join(down))
    return _Layer(
        variant=Variant(a.attention_scale, shape.window, a.attention_cap or None),
        rotary=shape.rotary,
        attention_norm=norm(family.norms.attention),
        qkv=join(*(attention.get_submodule(f"{name}_proj") for name in (["qkv"] if family.fused_qkv else "qkv"))),
        head_norms=(norm("self_attn.q_norm"), norm("self_attn.k_norm")) if family.head_norms else (None, None),
        attention_output=join(attention.o_proj),
        middle_norms=(norm(family.norms.post_attention), norm(family.norms.mlp)),
        mlp=mlp,
        post_mlp_norm=norm(family.norms.post_mlp),
    )


def _norm(module: Any, a: Architecture) -> Tensor:
    gains: Tensor = module.weight.data.float() + a.family.norm_offset
    return gains


def _join(linears: list[nn.Module], *layers: Any) -> _Linear:
    """Stacks layers that have the same input, and adds them to `linears`.

    Each layer then keeps a view of the stack, so no weight is held twice.
    """

    def stack(parameters: list[nn.Parameter]) -> Tensor:
        parts = [each.data for each in parameters]
        whole = torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()
        for parameter, view in zip(parameters, whole.split([len(part) for part in parts]), strict=True):
            parameter.data = view
        return whole

    bias = None if layers[0].bias is None else stack([layer.bias for layer in layers])
    targets = Targets(len(linears), tuple(len(layer.weight) for layer in layers))
    linears += layers
    return _Linear(stack([layer.weight for layer in layers]), bias, targets)
