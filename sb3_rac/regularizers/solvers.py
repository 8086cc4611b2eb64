"""Adaptive CPU maximizers of ⟨p, z⟩ + H_φ(p) over the simplex.

Each takes `gaps` = max(z) − z over the last axis, infinite where an action is illegal. The solution is
p = g(μ + gaps), with g = (f')⁻¹ and the μ that makes it sum to 1.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sb3_rac.regularizers.calculus import Elementwise, compute_marginal
from sb3_rac.regularizers.inverses import Inverse, TabulatedInverse

_TOP_SCORE_COUNT = 32  # enough of the best scores to bound μ well


class Solver(ABC):
    dtype: torch.dtype
    """The precision that `gaps` must have."""

    @abstractmethod
    def solve(self, gaps: Tensor) -> Tensor:
        """The probabilities."""

    @abstractmethod
    def solve_with_sensitivities(self, gaps: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities, and s = −1/f''(p) on their support."""


class Softmax(Solver):
    """The closed form for −k log x."""

    def __init__(self, k: float, dtype: torch.dtype) -> None:
        self.k, self.dtype = k, dtype

    def solve(self, gaps: Tensor) -> Tensor:
        return (gaps / -self.k).softmax(-1)

    def solve_with_sensitivities(self, gaps: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = self.solve(gaps)
        return probabilities, probabilities / self.k


class Sparsemax(Solver):
    """The closed form for k (1 − x): one threshold, read off the sorted gaps."""

    def __init__(self, k: float, action_count: int, dtype: torch.dtype) -> None:
        self.k, self.dtype = k, dtype
        self._shares = 1 / torch.arange(1, action_count + 1, dtype=dtype)

    def solve(self, gaps: Tensor) -> Tensor:
        if self.k != 0.5:
            gaps = gaps / (2 * self.k)
        ordered = torch.from_numpy(np.sort(gaps.numpy()))  # NumPy's SIMD sort is ten times faster
        threshold = torch.addcmul(self._shares, ordered.cumsum_(-1), self._shares).amin(-1, keepdim=True)
        return (threshold - gaps).relu_()

    def solve_with_sensitivities(self, gaps: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = self.solve(gaps)
        return probabilities, probabilities.sign() / (2 * self.k)

    def solve_row(self, gaps: list[float]) -> list[float]:
        """`solve` for one row, in scalar arithmetic."""
        scale = 2 * self.k
        threshold = min([(scale + total) / count for count, total in enumerate(accumulate(sorted(gaps)), 1)])
        return [(threshold - gap) / scale if gap < threshold else 0.0 for gap in gaps]


class RootFinder(Solver):
    """Newton's method on μ inside a shrinking bracket, for any regularizer.

    All probabilities move the same way with μ, so |Σp − 1| is the L1 error itself.
    """

    dtype = torch.float64  # a vertical edge turns float32 rounding in μ into percents of probability

    def __init__(self, phi: Elementwise, inverse: Inverse, action_count: int, result_dtype: torch.dtype) -> None:
        self._inverse, self._result_dtype = inverse, np.float64 if result_dtype == torch.float64 else np.float32
        self._tolerance = tolerance = 1e-12 if result_dtype == torch.float64 else 1e-4
        shares = 1 / torch.arange(1, action_count + 1, dtype=torch.float64)
        levels = compute_marginal(phi, shares * (1 - 1e-15))  # f'(1/j), just inside any clamp at 1
        self._shares, self._levels = shares.numpy()[:, None], levels.numpy()[:, None]
        self._level_list, self._ones = levels.tolist(), np.ones(action_count)
        self._rounding = rounding = 1e-14 * levels.abs().max().item()
        self._highest = levels[-1].item() + rounding
        self._negligible = compute_marginal(phi, shares[-1:] * tolerance / 8).item() + rounding

    def solve(self, gaps: Tensor) -> Tensor:
        return self.solve_with_sensitivities(gaps)[0]

    def solve_row(self, gaps: list[float], table: TabulatedInverse) -> list[float] | None:
        """`solve` for one row, in scalar arithmetic; None if a vertical edge prevents convergence."""
        knots, probabilities, slopes = table.table_as_lists
        levels, edge = self._level_list, knots[-1]
        mu = max([levels[index] - total / (index + 1) for index, total in enumerate(accumulate(sorted(gaps)))])
        low, high = levels[0], self._highest
        for _ in range(32):
            row, sensitivity = [0.0] * len(gaps), 1e-30
            for index, gap in enumerate(gaps):
                if (level := mu + gap) < edge:
                    cell = bisect_right(knots, level)
                    row[index] = probabilities[cell] + slopes[cell] * (knots[cell] - level)
                    sensitivity += slopes[cell]
            total = sum(row)
            if abs(total - 1) < 1e-5:
                return [probability / total for probability in row]
            low, high = (mu, high) if total > 1 else (low, mu)
            mu += (total - 1) / sensitivity
            mu = mu if low < mu < high else (low + high) / 2
        return None

    @np.errstate(all="ignore")
    def solve_with_sensitivities(self, gaps: Tensor) -> tuple[Tensor, Tensor]:
        rows = gaps.numpy().reshape(-1, gaps.shape[-1])
        ordered, shares, levels, ones = np.sort(rows), self._shares, self._levels, self._ones
        width = ordered.shape[1]
        top_gaps = ordered[:, :_TOP_SCORE_COUNT].T.copy()  # reducing over a short axis is far faster when it is the first
        # The j-th best action has at most 1/j, which bounds μ from below.
        low = (levels[:_TOP_SCORE_COUNT] - top_gaps).max(0) - self._rounding
        if width > 8:
            width = max(np.count_nonzero((ordered + low[:, None]).min(0) <= self._negligible), 1)
        ordered = top_gaps[:width] if width <= _TOP_SCORE_COUNT else ordered[:, :width].T.copy()
        # Exact for ties and for sparsemax: the best j actions as if they all had their mean score.
        mu = (levels[:width] - ordered.cumsum(0) * shares[:width]).max(0)
        low, high = self._narrow_bracket(ordered, mu, low, np.full_like(low, self._highest), 0)

        probabilities, sensitivities = self._inverse(rows + low[:, None])
        if low is not high:
            # The missing mass goes to the actions that jump across a bracket too narrow to split.
            least, _ = self._inverse(rows + high[:, None])
            jumps = probabilities - least
            share = (1 - least.sum(1)) / jumps.sum(1).clip(1e-30)
            probabilities = least + jumps * share.clip(0, 1)[:, None]
        # One last Newton step, taken on the probabilities themselves, squares the error that the tolerance allowed.
        step = (probabilities @ ones - 1) / (sensitivities @ ones).clip(1e-30)
        probabilities = np.maximum(probabilities - sensitivities * step[:, None], 0)
        probabilities = (probabilities / (probabilities @ ones)[:, None]).astype(self._result_dtype, copy=False)
        return torch.from_numpy(probabilities.reshape(gaps.shape)), torch.from_numpy(sensitivities.reshape(gaps.shape))

    def _narrow_bracket(self, gaps: NDArray, mu: NDArray, low: NDArray, high: NDArray, first: int) -> tuple[NDArray, NDArray]:
        """A bracket around each column's μ. It is one array, twice, if all have met the tolerance."""
        for iteration in range(first, 120):
            probabilities, sensitivities = self._inverse(gaps + mu)
            excess = probabilities.sum(0) - 1
            is_unconverged = abs(excess) > self._tolerance
            remaining = np.count_nonzero(is_unconverged)
            if remaining == 0:
                return mu, mu
            newton = mu + excess / sensitivities.sum(0)
            if iteration < 2:  # usually enough, so the bracket's upkeep can wait
                bounded: Any = np.maximum(newton, low)  # mypy takes seconds to resolve nested NumPy overloads
                mu = np.where(is_unconverged, np.minimum(bounded, high), mu)
                continue
            is_above = excess > 0
            low, high = np.where(is_above, mu, low), np.where(is_above, high, mu)
            step = (low + high) * 0.5
            # Newton can hop across an edge for ever, so past the first few steps it alternates with bisection.
            if iteration < 8 or iteration % 2:
                step = np.where((newton > low) & (newton < high), newton, step)
            mu = np.where(is_unconverged, step, mu)
            if iteration < 119 and gaps.size > 256 and 2 * remaining < len(mu):
                rest = self._narrow_bracket(
                    gaps[:, is_unconverged], mu[is_unconverged], low[is_unconverged], high[is_unconverged], iteration + 1
                )
                low, high = mu, mu if rest[0] is rest[1] else mu.copy()
                low[is_unconverged], high[is_unconverged] = rest
                return low, high
        return np.where(is_unconverged, low, mu), np.where(is_unconverged, high, mu)


class Differentiable(torch.autograd.Function):
    """A solver with its analytic Jacobian in the scores, diag(s) − s sᵀ/Σs."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, gaps: Tensor, solver: Solver) -> Tensor:
        probabilities, sensitivities = solver.solve_with_sensitivities(gaps)
        ctx.save_for_backward(sensitivities)
        return probabilities.to(scores.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (sensitivities,) = ctx.saved_tensors
        largest = torch.finfo(grad.dtype).max
        # Relative to the steepest action, so that its huge s multiplies no rounding error.
        relative = grad.clamp(-largest, largest).to(sensitivities.dtype)
        relative = relative - relative.gather(-1, sensitivities.argmax(-1, keepdim=True))
        # The slope of a bonus at probability zero may be infinite, and must not count.
        pushed = torch.where(sensitivities > 0, sensitivities * relative, 0)
        weights = sensitivities / sensitivities.sum(-1, keepdim=True).clamp(min=torch.finfo(relative.dtype).tiny)
        return (pushed - weights * pushed.sum(-1, keepdim=True)).clamp(-largest, largest).to(grad.dtype), None, None
