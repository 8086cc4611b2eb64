"""The bonus of a continuous action: φ applied to the probability of a cell around it."""

import math

import torch
from torch import Tensor

from sb3_rac.regularizers.base import Regularizer
from sb3_rac.regularizers.calculus import compute_derivative

# A squashed policy's log density stays within ±35; beyond the table the bonus goes on as a straight line.
_MAX_LOG_DENSITY, _KNOTS_PER_NAT = 40, 256


class CellBonus:
    """φ(h π) − φ(h) as a differentiable function of log π, for cells of width h.

    It is the tangent at the nearest knot of a table, so every φ costs the same few operations and none is traced.
    """

    def __init__(self, regularizer: Regularizer, resolution: float, device: torch.device) -> None:
        def bonus(log_density: Tensor) -> Tensor:
            return regularizer.continued_phi(log_density + math.log(resolution))

        power_form = regularizer.power_form
        self._shannon_slope = -power_form[1] if power_form is not None and power_form[0] == 1 else None
        if self._shannon_slope is not None:
            return
        grid = (
            torch.arange(-_MAX_LOG_DENSITY * _KNOTS_PER_NAT, _MAX_LOG_DENSITY * _KNOTS_PER_NAT + 1, dtype=torch.float64)
            / _KNOTS_PER_NAT
        )
        values, slopes = bonus(grid) - bonus(grid.new_zeros(1)), compute_derivative(bonus, grid)
        self._table = torch.stack([grid, values, slopes], dim=1).clamp(-1e30, 1e30).to(device, torch.float32)

    def __call__(self, log_density: Tensor) -> Tensor:
        if self._shannon_slope is not None:
            return log_density * self._shannon_slope
        position = log_density.detach() * _KNOTS_PER_NAT + (_MAX_LOG_DENSITY * _KNOTS_PER_NAT + 0.5)
        knots, values, slopes = self._table[position.long().clamp(0, len(self._table) - 1)].unbind(-1)
        return torch.addcmul(values, slopes, log_density - knots)
