"""The temperature λ, and the entropy target of an automatic one."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from sb3_rac.parsing import parse_automatic
from sb3_rac.spaces.codecs import ActionCodec

DEFAULT_ENTROPY_SHARE = 0.1
_ENTROPY_PER_BOX_DIMENSION, _ENTROPY_PER_BINNED_DIMENSION = -0.5, -1.0
INITIAL_VALUE = 0.01
"""Of plain "auto", in units of the value scale."""
BOUNDS = (1e-6, 1e2)
"""In the same units. Ties can make the entropy target unreachable, and λ must be able to recover."""
_DEFAULT_TARGET_BOUND = 0.5
LEARNING_RATE_FACTOR = 5
"""λ has to cross orders of magnitude while a weight changes by a fraction."""


class Temperature(nn.Module):
    """λ in units of reward. A module, so that `get_parameters` and `set_parameters` include it."""

    fixed_value: Tensor

    def __init__(self, ent_coef: str | float, device: torch.device) -> None:
        super().__init__()
        self.log_value = nn.Parameter(torch.tensor([math.log(INITIAL_VALUE)], device=device))
        self.register_buffer("fixed_value", torch.zeros((), device=device), persistent=False)
        self.optimizer = torch.optim.Adam(self.parameters(), fused=True)
        self.configure(ent_coef)

    def configure(self, ent_coef: str | float) -> None:
        """Apply an `ent_coef`. Plain "auto" continues from the current value."""
        self.is_automatic, value = parse_automatic("ent_coef", ent_coef)
        self.is_relative = value is None
        if value is not None:
            self.fixed_value.fill_(value)
        if value:
            self.log_value.detach().fill_(math.log(value))
        self.optimizer.state.clear()

    def get_value(self) -> Tensor:
        return self.log_value.detach().exp() if self.is_automatic else self.fixed_value

    def clamp_value(self, value_scale: Tensor, limit: Tensor | float) -> Tensor:
        """Returns 1 if λ is at its upper bound, −1 at its lower one, and otherwise 0."""
        low, high = (value_scale * BOUNDS[0]).log(), (value_scale * BOUNDS[1]).clamp(max=limit).log()
        log_value = self.log_value.detach()
        side = (log_value >= high).float() - (log_value <= low).float()
        log_value.clamp_(low, high)
        return side


def compute_default_limit(largest_reward: float, largest_return: float) -> float:
    """The highest λ under the default entropy target. A task with few good actions must not pay for that entropy."""
    return _DEFAULT_TARGET_BOUND * math.sqrt(largest_reward * largest_return) or math.inf


def _get_default_box_entropy(codec: ActionCodec) -> float:
    if codec.continuous_size or not codec.box_size:
        return _ENTROPY_PER_BOX_DIMENSION * codec.box_size
    return max(_ENTROPY_PER_BINNED_DIMENSION * codec.box_size, codec.entropy_range[0] + 0.1 * codec.box_size)


def parse_target_entropy(value: Any, codec: ActionCodec) -> tuple[float, bool]:
    """The Shannon entropy in nats where every action is legal, and whether it shrinks with log(legal actions)."""
    is_automatic, number = parse_automatic("target_entropy", value, low=-math.inf)
    (low, high), is_share = codec.entropy_range, is_automatic and codec.mask_length > 0
    if is_share:
        nats = codec.finite_entropy * (DEFAULT_ENTROPY_SHARE if number is None else number) + _get_default_box_entropy(codec)
    elif is_automatic and number is not None:
        raise ValueError(f"target_entropy={value!r} is a share, for finite actions. Give 'auto' or nats.")
    else:
        nats = _get_default_box_entropy(codec) if number is None else number
    if not (low <= nats < high or nats == low):
        raise ValueError(
            f"target_entropy={value!r} cannot be reached: it asks for {nats:.3g} nats, "
            f"and a policy over {codec.space} has from {low:.3g} to under {high:.3g}."
        )
    return nats, is_share


def compute_masked_target_entropy(nats: Tensor | float, is_share: bool, legal: Tensor, codec: Any) -> Tensor:
    """The mean target of states with the given (batch, heads, width) legal actions."""
    finite_count = codec.finite_count if codec.box_size else codec.head_count
    available = legal[:, :finite_count].sum(-1, dtype=torch.float32).log().sum(-1)
    if is_share:
        box_entropy = _get_default_box_entropy(codec)
        return available.mean() * ((nats - box_entropy) / (codec.finite_entropy or 1)) + box_entropy
    # A target above a state's maximum would make λ grow without bound.
    return (available * 0.98 + (codec.entropy_range[1] - codec.finite_entropy)).clamp(max=nats).mean()
