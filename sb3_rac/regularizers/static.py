"""Float32 maximizers with fixed shapes, a fixed iteration count and no host read, for compilers and accelerators.

They work with the depth d = anchor − f'(p), in which p = G(d) increases. The anchor is where G is steepest, usually
the edge of the support, because float32 is densest near 0.
"""

import math
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from sb3_rac.regularizers.calculus import Elementwise

MAX_PAIRWISE_ACTIONS = 32
_PROBABILITY_STEP = 1 / 512  # the largest change of a probability across the final bracket
_FIT_TOLERANCE = 1e-4  # relative
_KNOTS_PER_NAT = 1024


def solve_pairwise_sparsemax(scores: Tensor, k: float) -> Tensor:
    """The closed form for k (1 − x), with O(n²) comparisons instead of a sort."""
    columns = _to_columns(scores)
    gaps = ((columns.amax(0) - columns) * (0.5 / k)).clamp(max=2)
    is_ranked_before = (gaps <= gaps[:, None]).float()
    thresholds = (1 + (is_ranked_before * gaps).sum(1)) / is_ranked_before.sum(1)
    return (thresholds.amin(0) - gaps).relu().T.reshape(scores.shape)


def _to_columns(scores: Tensor) -> Tensor:
    """Shape (actions, rows). With few actions the rows are also made contiguous, so that Inductor vectorizes over them."""
    columns = scores.reshape(-1, scores.shape[-1]).T
    # Inductor removes `contiguous()`, but it keeps the layout of a concatenation.
    return torch.cat([columns[:1], columns[1:]]) if 1 < len(columns) <= MAX_PAIRWISE_ACTIONS else columns


class BracketSearch:
    """A multi-point search for one action's depth, then interpolation between the bracket's two solutions.

    :param marginals: Increasing knots f'(p), from p = 1 down to the smallest representable p.
    :param probabilities: p at each knot.
    """

    def __init__(self, marginals: np.ndarray, probabilities: np.ndarray, action_count: int, device: torch.device) -> None:
        probabilities, marginals = probabilities[::-1], marginals[::-1]
        grid = np.arange(0, 1, _PROBABILITY_STEP)
        levels = np.interp(grid, probabilities, marginals)
        self._scale = float(1 / (levels[1] - levels[-1]))
        depths = (marginals[0] - marginals) * self._scale
        inverse = _fit_rational_inverse(depths, probabilities)
        if inverse is None:
            depths = (levels[np.diff(levels).argmax()] - marginals) * self._scale
        grid_depths = np.interp(grid, probabilities, depths)
        step_width: float = np.diff(grid_depths).min().clip(1e-20)
        self._inverse = inverse or _tabulate_inverse(depths, probabilities, step_width / 100, device)

        # The best action's probability is in [1/n, 1]. Few actions allow a pairwise test for the support, and then the
        # unknown is the depth of the worst supported action, in which the problem is smooth even at a vertical edge.
        self._is_pairwise = action_count <= MAX_PAIRWISE_ACTIONS and depths[0] == probabilities[0] == 0
        low, high = np.interp([2e-4 if self._is_pairwise else 1 / action_count, 1 - 1e-6], probabilities, depths).tolist()
        if self._is_pairwise:
            low, unbounded_inverse = min(low, 2e-4 * high), self._inverse
            self._inverse = lambda depth: unbounded_inverse(depth.clamp(max=1.01 * high))  # a fit diverges past p = 1
        is_geometric = low > 0  # positive depths can span decades, and then `span` and `width` are logarithms
        span = math.log(high / low) if is_geometric else high - low
        if self._is_pairwise:
            width = 3e-2 if inverse else 2e-3  # a table may have a kink
        else:
            width = max(min(step_width / (high if is_geometric else 2), 1e-3), 1e-7)
        # More candidates per iteration cost run time, and fewer cost compile time.
        branch_count = 9 if action_count <= MAX_PAIRWISE_ACTIONS else 4
        iteration_count = math.ceil(math.log(max(span / width, 2), branch_count))
        widths = span / float(branch_count) ** np.arange(1, iteration_count + 1)
        rounding = 1.2e-7 * (iteration_count + 1)  # each iteration can move the bracket by float32's ε
        steps = [*np.outer(widths, np.arange(1, branch_count)), np.array([0, widths[-1] + rounding])]
        *self._steps, self._ends = (
            torch.tensor(np.exp(step) if is_geometric else step, dtype=torch.float32, device=device)[:, None] for step in steps
        )
        self._low, self._advance = low, torch.mul if is_geometric else torch.add

    def __call__(self, scores: Tensor) -> Tensor:
        columns = _to_columns(scores)
        if self._is_pairwise:
            is_supported = self._inverse((columns - columns[:, None]) * self._scale).sum(1) < 1
            reference = torch.where(is_supported, columns, math.inf).amin(0)
            gaps = torch.where(columns < reference, math.inf, (reference - columns) * self._scale)
        else:
            gaps = (columns.amax(0) - columns) * self._scale
        low = torch.full_like(gaps[0], self._low)
        for step in self._steps:
            candidates = self._advance(low, step)
            low = torch.where(self._inverse(candidates[:, None] - gaps).sum(1) <= 1, candidates, low).amax(0)
        bracket = self._advance(low, self._ends)
        if self._is_pairwise:
            bracket = torch.where(bracket > self._low, bracket, 0)
        ends = self._inverse(bracket[:, None] - gaps)
        (least, most), (least_total, most_total) = ends.unbind(), ends.sum(1).unbind()
        difference = (most_total - least_total).clamp(min=1e-12)
        weight = ((1 - least_total) / difference).clamp(0, 1)
        return ((least + weight * (most - least)) / (least_total + weight * difference)).T.reshape(scores.shape)


def _fit_rational_inverse(depths: np.ndarray, probabilities: np.ndarray) -> Elementwise | None:
    """G(d) = d P(d)/Q(d) or √d P(d)/Q(d) of the lowest degree that fits, if any. It is far faster than a table lookup."""
    if probabilities[0] > 0 or depths[-1] > 10:
        return None
    samples = np.flatnonzero(probabilities > 1e-4)
    d, p = depths[samples], probabilities[samples]
    for degree, exponent in ((degree, exponent) for degree in range(5) for exponent in (1, 0.5)):
        powers, ratios = np.vander(d, degree + 1), p / d**exponent
        system = np.hstack([powers / ratios[:, None], -powers[:, :-1]])
        solution = np.linalg.pinv(system, rcond=1e-9).sum(1)  # least squares for P/ratios − (Q − 1) = 1
        numerator, denominator = solution[: degree + 1].tolist(), [*solution[degree + 1 :].tolist(), 1.0]
        divisors = powers @ denominator
        errors = powers.dot(numerator) / (divisors * ratios) - 1
        if numerator[-1] > 0 and divisors.min() > 0.01 and abs(errors).max() < _FIT_TOLERANCE:
            break
    else:
        return None

    def evaluate(depth: Tensor) -> Tensor:
        depth = depth.relu()
        top, bottom = (reduce(lambda total, term: total * depth + term, terms) for terms in (numerator, denominator))
        return (depth if exponent == 1 else depth.sqrt()) * (top / bottom)

    return evaluate


def _tabulate_inverse(depths: np.ndarray, probabilities: np.ndarray, unit: float, device: torch.device) -> Elementwise:
    """G interpolated between knots that are uniform in sign(d) log(1 + |d|/unit), so that no search is needed."""
    edge = float(max(depths[0], -1e12))
    below, above = (math.ceil(math.log1p(abs(depth) / unit) * _KNOTS_PER_NAT) for depth in (edge, depths[-1]))
    knots = np.arange(-below, above + 2) / _KNOTS_PER_NAT
    knot_depths = np.sign(knots) * np.expm1(abs(knots))
    table = torch.tensor(np.interp(knot_depths, depths / unit, probabilities), dtype=torch.float32, device=device)

    def interpolate(depth: Tensor) -> Tensor:
        position = depth.sign() * (depth.abs() * float(1 / unit) + 1).log() * _KNOTS_PER_NAT + below
        index = position.clamp(0, below + above).long().clamp(0, below + above)  # the second clamp bounds NaN
        value = table[index]
        return torch.where(depth <= edge, 0, value + (position - index) * (table[1:][index] - value))

    return interpolate
