"""g = (f')⁻¹, which turns a marginal bonus into the probability that earns it."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sb3_rac.regularizers.calculus import Elementwise, compute_marginal, compute_marginal_at_zero

# Float64 marginals → probabilities (zero past f'(0)) and their sensitivities s = −1/f''.
Inverse = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

_BUCKET_COUNT = 2**14
_MIN_SIZE_FOR_BUCKETS, _MIN_SIZE_FOR_FILTERING = 400, 8000  # numbers of marginals


class PowerInverse:
    """The closed form for tsallis(q, k), q ≠ 1."""

    def __init__(self, q: float, k: float) -> None:
        self.q, self.k = q, k

    def __call__(self, marginals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        power = self.q - 1
        offset = (marginals * (-power / self.k)).clip(-1)  # q p^(q−1) − 1
        if abs(power) < 0.1:  # only log1p is accurate enough for the high power to come
            log_probabilities = (np.log1p(offset) - math.log(self.q)) / power
            probabilities = np.exp(log_probabilities)
        else:
            probabilities = ((offset + 1) / self.q) ** (1 / power)
        return probabilities, probabilities / ((offset + 1).clip(1e-30) * self.k)


class TabulatedInverse:
    """Linear interpolation between knots, placed until the error at p is below a tolerance × √p.

    Knots crowd wherever they are needed, so vertical edges, kinks and long tails are not special cases.
    """

    def __init__(self, phi: Elementwise, double: bool) -> None:
        tolerance, decades = (1e-10, 300) if double else (4e-6, 48)  # down to where the result's dtype has only zero
        probabilities, marginals = (knots.numpy() for knots in _place_knots(phi, tolerance, decades))
        self.marginals, self.probabilities = marginals, probabilities
        # Each cell is anchored at its low-probability end; the last one is the flat zero past the edge.
        slopes = -np.diff(probabilities) / np.diff(marginals)
        rows = [np.append(marginals[1:], marginals[-1]), np.append(probabilities[1:], 0), np.append(slopes, 0)]
        self._table = np.stack(rows)
        # A binary search would take half of a solve. Most of these equal buckets hold no knot, and so name a cell.
        reach = 3 * (marginals[probabilities >= 1e-3][-1] - marginals[0])
        self._origin, self._buckets_per_unit = marginals[0], _BUCKET_COUNT / reach
        counts = np.bincount(self._find_buckets(marginals[1:]), minlength=_BUCKET_COUNT)
        self._cell_of_bucket = np.where(counts > 0, -1, counts.cumsum()).astype(np.int32)

    def __call__(self, marginals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if marginals.size < _MIN_SIZE_FOR_FILTERING:
            return self._interpolate(marginals)
        inside = np.flatnonzero(marginals < self._table[0, -1])  # of many actions, most lie past the edge
        probabilities, sensitivities = np.zeros((2, marginals.size))
        probabilities[inside], sensitivities[inside] = self._interpolate(marginals.take(inside))
        return probabilities.reshape(marginals.shape), sensitivities.reshape(marginals.shape)

    @cached_property
    def table_as_lists(self) -> list[list[float]]:
        """Each cell's end knot, probability there, and sensitivity, for scalar code."""
        return self._table.tolist()

    def _interpolate(self, marginals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        knots, probabilities, slopes = self._table
        within = np.minimum(marginals, knots[-1:])  # an illegal action's marginal is infinite
        if marginals.size >= _MIN_SIZE_FOR_BUCKETS:
            cells = self._cell_of_bucket.take(self._find_buckets(marginals), mode="clip").astype(np.intp)
            unknown = np.flatnonzero(cells < 0)
            cells.put(unknown, knots[:-1].searchsorted(marginals.take(unknown), side="right"))
        else:
            cells = knots[:-1].searchsorted(within, side="right")
        sensitivities = slopes[cells]
        return probabilities[cells] + sensitivities * (knots[cells] - within), sensitivities

    def _find_buckets(self, marginals: np.ndarray) -> np.ndarray:
        return np.minimum((marginals - self._origin) * self._buckets_per_unit, _BUCKET_COUNT - 1).astype(np.intp)


def _place_knots(phi: Elementwise, tolerance: float, decades: int) -> tuple[Tensor, Tensor]:
    """Falling probabilities from 1, and their strictly rising marginals."""
    p = torch.logspace(0, -decades, decades * 10 // 3, dtype=torch.float64)
    p[0] = 1 - 1e-15  # inside any clamp at 1
    y = compute_marginal(phi, p)
    p, y = p[y.isfinite()], y[y.isfinite()]
    rounding = 1e-15 * y[0].abs()
    probabilities, marginals = [p], [y]
    cells = torch.stack([p[:-1], p[1:], y[:-1], y[1:]])
    while cells.numel():
        p_high, p_low, y_low, y_high = cells
        p = (p_high + p_low) / 2
        y = compute_marginal(phi, p)
        error = (torch.lerp(p_high, p_low, (y - y_low) / (y_high - y_low)) - p).abs()
        # Where rounding in f' explains the error, more knots would only record the noise.
        noise = 2 * (rounding + 1e-15 * y.abs()) * (p_high - p_low) / (y_high - y_low)
        split = (error > tolerance * p.sqrt() + noise) & (y_high > y_low)
        probabilities.append(p[split])
        marginals.append(y[split])
        halves = torch.stack([p_high, p, y_low, y]), torch.stack([p, p_low, y, y_high])
        cells = torch.cat([half[:, split] for half in halves], dim=1)

    p, order = torch.cat(probabilities).sort(descending=True)
    y = torch.cat(marginals)[order]
    edge = compute_marginal_at_zero(phi)
    if math.isfinite(edge):
        inside = y < edge - 4e-16 * edge
        p, y = torch.cat([p[inside], p.new_zeros(1)]), torch.cat([y[inside], y.new_full((1,), edge)])
    rising = torch.cat([torch.tensor([True]), y.cummax(0).values.diff() > 0])
    return p[rising], y[rising]
