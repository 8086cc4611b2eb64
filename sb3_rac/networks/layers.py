"""Layers for an ensemble of networks that runs as batched products. Activations are (members, batch, features)."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

HOOK_ATTRIBUTES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class EnsembleLinear(nn.Module):
    """One linear layer per member, initialized like `nn.Linear`. `weight` is (members, in_features, out_features)."""

    def __init__(self, member_count: int, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = nn.Parameter(torch.empty(member_count, in_features, out_features))
        self.bias = nn.Parameter(torch.empty(member_count, 1, out_features)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -1 / math.sqrt(self.in_features), 1 / math.sqrt(self.in_features))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.bmm(inputs, self.weight) if self.bias is None else torch.baddbmm(self.bias, inputs, self.weight)


class EnsembleBatchNorm(nn.Module):
    """BatchNorm for each member. The caller, and not the module's mode, selects the statistics."""

    running_mean: Tensor
    running_var: Tensor
    momentum, eps = 0.05, 1e-5

    def __init__(self, member_count: int, feature_count: int) -> None:
        super().__init__()
        shape = member_count, 1, feature_count
        self.weight, self.bias = nn.Parameter(torch.ones(shape)), nn.Parameter(torch.zeros(shape))
        self.register_buffer("running_mean", torch.zeros(shape))
        self.register_buffer("running_var", torch.ones(shape))

    def forward(self, inputs: Tensor, use_batch_statistics: bool = False) -> Tensor:
        inputs = inputs.float()
        if not use_batch_statistics:
            return torch.addcmul(self.bias, inputs - self.running_mean, self.weight * (self.running_var + self.eps).rsqrt())
        mean = inputs.mean(1, keepdim=True)
        centered = inputs - mean
        variance = (centered * centered).mean(1, keepdim=True)
        if torch.is_grad_enabled():  # a target network copies its running statistics
            self.running_mean.lerp_(mean.detach(), self.momentum)
            self.running_var.lerp_(variance.detach(), self.momentum)
        return torch.addcmul(self.bias, centered, self.weight * (variance + self.eps).rsqrt())


class EnsembleLayers(nn.Sequential):
    """Passes the choice of statistics on to its BatchNorm layers."""

    def forward(self, inputs: Tensor, use_batch_statistics: bool = False) -> Tensor:
        for layer in self:
            inputs = layer(inputs, use_batch_statistics) if isinstance(layer, EnsembleBatchNorm) else layer(inputs)
        return inputs


class MemberWise(nn.ModuleList):
    """One module per member, each applied to a (batch, features) tensor."""

    def forward(self, inputs: Tensor) -> Tensor:
        # A copy, since the module may work in place.
        return torch.stack([module(member.clone()) for module, member in zip(self, inputs, strict=True)])


def make_ensemble_activation(member_count: int, activation_fn: Callable[[], nn.Module]) -> nn.Module:
    activation = activation_fn()
    is_elementwise = type(activation).__module__ == nn.ReLU.__module__ and not hasattr(activation, "dim")
    if is_elementwise and not activation.state_dict():
        return activation
    return MemberWise(activation_fn() for _ in range(member_count))


def run_hidden_layers(layers: nn.Module, inputs: Any, precision: str, *arguments: Any) -> Tensor:
    """`layers(inputs, *arguments)` with products in `precision`. The result is float32, as output layers and losses need."""
    if precision == "float32":
        return layers(inputs, *arguments)
    device = next(iter(inputs.values())).device if isinstance(inputs, dict) else inputs.device
    with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
        return layers(inputs, *arguments).float()


@torch.no_grad()
def normalize_incoming_weights(layers: nn.Module) -> None:
    """Rescale each unit's weights to length 1. Before a normalization, that fixes the effective learning rate."""
    for layer in layers.children():
        if isinstance(layer, (nn.Linear, EnsembleLinear)) and layer.weight.requires_grad:
            weight = layer.weight  # the inputs are along axis 1 in both classes
            weight.mul_((weight * weight).sum(1, keepdim=True).clamp(min=1e-20).rsqrt())


def is_hooked(module: nn.Module) -> bool:
    """Whether calling `module` does more than its class's `forward`."""
    attributes = vars(module)
    return "forward" in attributes or any(map(attributes.get, HOOK_ATTRIBUTES))
