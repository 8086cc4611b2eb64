"""Derivatives of f(x) = x φ(x), by autograd, so that a regularizer only has to state φ."""

from collections.abc import Callable

import torch
from torch import Tensor

Elementwise = Callable[[Tensor], Tensor]


@torch.inference_mode(False)
@torch.enable_grad()
def compute_derivative(function: Elementwise, x: Tensor) -> Tensor:
    """The elementwise derivative, itself differentiable when `x` is."""
    nested = x.requires_grad
    x = x if nested else x.clone().requires_grad_()
    value = function(x)
    if not value.requires_grad:
        return torch.zeros_like(x)
    return torch.autograd.grad(value.sum(), x, create_graph=nested, materialize_grads=True)[0]


def compute_marginal(phi: Elementwise, x: Tensor) -> Tensor:
    """f'(x): what one more unit of probability earns in bonus."""
    return compute_derivative(lambda p: p * phi(p), x)


def compute_marginal_at_zero(phi: Elementwise) -> float:
    """f'(0), which is φ(0+); infinite unless the regularizer is sparse."""
    at_zero, nearest, near = phi(torch.tensor([0.0, 1e-300, 1e-150], dtype=torch.float64)).tolist()
    # φ(0) itself can be NaN (0 log 0) or clamped by the user, so a settled limit comes first.
    if at_zero != float("inf") and abs(nearest - near) <= 1e-12 * abs(near):
        return nearest
    return at_zero if at_zero >= nearest else float("inf")


def continue_past_one(phi: Elementwise, log_x: Tensor) -> Tensor:
    """φ(x) from log x, with f continued beyond 1 as f'(1)(x − 1) + f''(1)(x log x − x + 1)."""
    # Just inside 1, where a user's clamp or minimum has not yet flattened φ.
    one = torch.tensor(1 - 1e-12, dtype=torch.float64)
    slope = compute_marginal(phi, one).item()
    curvature = compute_derivative(lambda p: compute_marginal(phi, p), one).item()
    beyond = log_x.clamp(min=0)
    excess = -torch.expm1(-beyond)
    return torch.where(log_x > 0, slope * excess + curvature * (beyond - excess), phi(log_x.clamp(max=0).exp()))
