"""Standardization of observations inside the policy."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

_MAX_SEEN_DEVIATION = 5
"""The scale grows until every observed value is within this many units, so that a rarely nonzero feature stays small."""
_MAX_DEVIATION = 10
_MAX_OUTLIER_SHARE, _MIN_OUTLIER_DISTANCE = 0.01, 100


class ObservationNormalizer(nn.Module):
    """Standardizes a Box by the statistics of all observations passed to `update`.

    Features whose bounds are exactly [0, 1], such as indicators, keep their values.
    """

    count: Tensor
    mean: Tensor
    std: Tensor
    minimum: Tensor
    maximum: Tensor
    offset: Tensor
    scale: Tensor
    is_standardized: Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.shape = space.shape or (1,)
        self.register_buffer("count", torch.zeros(()))
        for name in ("mean", "std", "minimum", "maximum", "offset", "scale"):
            self.register_buffer(name, torch.full(self.shape, float(name == "scale")))
        is_standardized = np.reshape((space.low != 0) | (space.high != 1), self.shape)
        self.register_buffer("is_standardized", torch.tensor(is_standardized), persistent=False)

    def forward(self, observations: Tensor) -> Tensor:
        observations = observations.float() if observations.ndim > 1 else observations.float().unsqueeze(1)
        return ((observations - self.offset) / self.scale).clamp(-_MAX_DEVIATION, _MAX_DEVIATION)

    @torch.no_grad()
    def update(self, observations: np.ndarray) -> None:
        """Merge a batch into the statistics, without a host read."""
        batch = torch.tensor(observations, dtype=torch.float64, device=self.mean.device).view(-1, *self.shape)
        batch = self._clip_outliers(batch)
        weight, is_first = len(batch) / (self.count.double() + len(batch)), self.count == 0
        shift = batch.mean(0) - self.mean
        variance = torch.lerp(self.std.double().square(), batch.var(0, correction=0), weight)
        self.std.copy_((variance + weight * (1 - weight) * shift.square()).sqrt())
        self.mean.copy_(self.mean + weight * shift)
        self.minimum.copy_(torch.where(is_first, batch.amin(0), batch.amin(0).minimum(self.minimum)))
        self.maximum.copy_(torch.where(is_first, batch.amax(0), batch.amax(0).maximum(self.maximum)))
        self.count.add_(len(batch))

        spread = self.std.maximum((self.maximum - self.mean).maximum(self.mean - self.minimum) / _MAX_SEEN_DEVIATION)
        is_constant = spread <= 1e-7 * self.mean.abs() + 1e-12  # up to rounding
        scale = torch.where(is_constant, self.mean.abs().clamp(min=1), spread)
        self.offset.copy_(self.mean * self.is_standardized)
        self.scale.copy_(torch.where(self.is_standardized, scale, 1))

    def _clip_outliers(self, batch: Tensor) -> Tensor:
        """Clip rare values far from the rest, which would flatten a feature permanently, unless the rest is constant."""
        count = min(math.ceil(len(batch) * _MAX_OUTLIER_SHARE), (len(batch) - 1) // 2)
        low, high = (batch.topk(count + 1, 0, largest).values[-1] for largest in (False, True))
        clipped = batch.clamp(low, high)
        is_far = (batch - clipped).abs() > _MIN_OUTLIER_DISTANCE * (high - low).maximum(self.std)
        return torch.where(is_far & (high > low), clipped, batch)
