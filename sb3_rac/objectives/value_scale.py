"""Changes of the value scale, the unit in which the critics learn."""

import torch
from torch import Tensor

from sb3_rac.networks.critics import Critic
from sb3_rac.networks.value_heads import SUPPORT_RADIUS
from sb3_rac.objectives.temperature import Temperature

_SHRINK_THRESHOLD = 2
"""The scale shrinks only by more than this factor, so that it does not follow the noise in replay."""
_MAX_OUTPUT_GROWTH = 4
"""Shrinking preserves Q up to this factor. Beyond it, Q still holds an outlier that has left replay, and shrinks too."""
_MAX_BONUS_SHARE = 0.5
_MAX_SCALAR_BONUS_RATIO = 10
"""A coarser unit makes Q noisier, which raises λ, so the bonuses must not enlarge it without limit."""
_SUPPORT_MARGIN = 1.25
"""The support exceeds the largest return in replay by this factor, so that a better policy has a higher Q."""


def compute_value_scale(
    critic: Critic, temperature: Temperature, largest_return: float, horizon: float, largest_value: float
) -> Tensor:
    """The unit that suits the discounted rewards, and the bonuses of `horizon` steps, which can far exceed them.

    :param largest_value: what a scalar critic outputs for the larger of the two. A categorical one's atoms hold their sum.
    """
    bonuses = horizon * temperature.get_value().squeeze() * critic.mean_bonus.abs()
    if not critic.value_head.atom_count:
        return bonuses.clamp(largest_return, largest_return * _MAX_SCALAR_BONUS_RATIO) / largest_value
    if temperature.is_automatic:  # a wider support makes Q noisier, which would raise λ and widen it again
        bonuses = bonuses.clamp(max=largest_return * _MAX_BONUS_SHARE)
    return (largest_return + bonuses) * (_SUPPORT_MARGIN / SUPPORT_RADIUS)


@torch.no_grad()
def adapt_value_scale(
    critics: tuple[Critic, ...],
    temperature: Temperature,
    required_scale: Tensor | float,
    can_shrink: bool,
    is_initialized: bool,
) -> None:
    """Move the critics' unit to `required_scale`, without a host read.

    :param is_initialized: False until the first nonzero reward. Before that, the unit is arbitrary, and Q is not preserved.
    """
    old = critics[0].value_scale.clone()
    is_first = (old == 1) & (not is_initialized)
    must_shrink = (old > required_scale * _SHRINK_THRESHOLD) & can_shrink
    new = torch.where(is_first | must_shrink | (old < required_scale), required_scale, old)
    output_factor = torch.where(is_first, 1, (old / new).clamp(max=_MAX_OUTPUT_GROWTH))
    for critic in critics:
        critic.value_head.multiply_values(critic.output_layer, output_factor)
        critic.value_scale.copy_(new)
    # λ changes by the same factor as Q, unless it is a starting value that the user gave.
    is_proportional = torch.where(is_first, temperature.is_relative, old > new * _MAX_OUTPUT_GROWTH)
    temperature.log_value.add_((output_factor * new / old).log() * is_proportional)
