"""What every regularizer can do, given only its φ."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sb3_rac.regularizers.assumptions import check_assumptions
from sb3_rac.regularizers.calculus import compute_marginal_at_zero, continue_past_one
from sb3_rac.regularizers.inverses import Inverse, PowerInverse, TabulatedInverse
from sb3_rac.regularizers.solvers import Differentiable, RootFinder, Softmax, Solver, Sparsemax
from sb3_rac.regularizers.static import MAX_PAIRWISE_ACTIONS, BracketSearch, solve_pairwise_sparsemax

_MAX_SCALAR_ACTIONS = 48  # up to here, Python arithmetic solves one row faster than array operations


class Regularizer(ABC):
    """A function φ on (0, 1], non-increasing, with φ(1) = 0 and x φ(x) strictly concave.

    To write your own, subclass this and define `phi`. An instance must not change once it is in use.
    """

    @abstractmethod
    def phi(self, p: Tensor) -> Tensor:
        """φ(p), elementwise."""

    def entropy(self, p: Tensor) -> Tensor:
        """H_φ(p) = Σ p φ(p) over the last axis."""
        # The floor keeps φ and its slope finite at p = 0.
        wide, floor = (p, 1e-150) if p.dtype == torch.float64 else (_cast(p, torch.float32), 1e-19)
        return _cast((wide * self.phi(wide.clamp(min=floor))).sum(-1), p.dtype if p.is_floating_point() else wide.dtype)

    @cached_property
    def is_sparse(self) -> bool:
        """Whether f'(0) is finite, so that an action can have probability exactly zero."""
        return math.isfinite(compute_marginal_at_zero(self.phi))

    def argmax(self, scores: Tensor, mask: Tensor | None = None) -> Tensor:
        """The distribution that maximizes ⟨p, scores⟩ + H_φ(p) over the last axis. Differentiable.

        :param mask: True where an action is legal; broadcast against `scores`.
        """
        if not (isinstance(scores, Tensor) and scores.dtype.is_floating_point):
            scores = torch.as_tensor(scores)
            scores = scores if scores.is_floating_point() else scores.float()
        shape = scores.shape
        if not shape or shape[-1] == 0:
            raise ValueError(f"argmax needs at least one action on the last axis, but got shape {tuple(shape)}.")
        if 0 in shape:
            return scores.clone()
        if mask is not None:
            mask = torch.as_tensor(mask, device=scores.device).bool()
            if mask.shape[-1:] != scores.shape[-1:]:
                raise ValueError(f"A mask of shape {tuple(mask.shape)} does not fit scores of {tuple(scores.shape)}.")
            scores = torch.where(mask, scores, -math.inf)
        best = scores.detach().amax(-1)
        if not math.isfinite(best.sum().item()) and not best.isfinite().all():
            raise ValueError("argmax got a row with no legal action, or with a NaN or +inf score.")
        if not scores.requires_grad:
            return self.unchecked_argmax(scores)
        solver, gaps = self._compute_gaps(scores.detach())
        return Differentiable.apply(scores.to(gaps.device), gaps, solver).to(scores.device)

    def unchecked_argmax(self, scores: Tensor, mask: Tensor | None = None) -> Tensor:
        """`argmax` without gradients or input checks. On an accelerator, only float64 scores cause a host read."""
        scores = scores if mask is None else torch.where(mask, scores, -math.inf)
        shape, dtype = scores.shape, scores.dtype
        if not scores.is_cpu and dtype != torch.float64:
            if (key := (shape[-1], scores.device)) not in self._cache:
                self._cache[key] = self.make_static_argmax(*key)
            return _cast(self._cache[key](_cast(scores, torch.float32)), dtype)
        if dtype == torch.float32 and scores.numel() == shape[-1] <= _MAX_SCALAR_ACTIONS and (row := self._solve_row(scores)):
            return torch.from_numpy(np.array(row, np.float32).reshape(shape))
        solver, gaps = self._compute_gaps(scores)
        result = _cast(solver.solve(gaps), dtype)
        return result if scores.is_cpu else result.to(scores.device)

    @torch.inference_mode(False)
    def make_static_argmax(self, action_count: int, device: torch.device | str) -> Callable[[Tensor], Tensor]:
        """`unchecked_argmax` as a traceable function, with fixed shapes and no host read or call of `phi`.

        It takes float32 scores (..., action_count) on `device`, −inf where an action is illegal. Do not differentiate it.
        """
        match self.power_form:
            case (1, k):
                return lambda scores: ((scores - scores.amax(-1, keepdim=True)) / k).softmax(-1)
            case (2, k) if action_count <= MAX_PAIRWISE_ACTIONS:
                return partial(solve_pairwise_sparsemax, k=k)
        table = self._get_table(double=False)
        return BracketSearch(table.marginals, table.probabilities, action_count, torch.device(device))

    def continued_phi(self, log_x: Tensor) -> Tensor:
        """φ(x) from log x, continued smoothly beyond x = 1 for the cells of a continuous action."""
        return continue_past_one(self.phi, log_x)

    def check(self) -> None:
        """Raise a ValueError that names the assumption that φ breaks, if any."""
        if not self.is_built_in:
            check_assumptions(self.phi, type(self).__name__)

    @property
    def is_built_in(self) -> bool:
        """Whether `str(self)` parses back to this regularizer. A user's subclass of a family is not built in."""
        return type(self).__module__.startswith(__package__)

    def to_portable(self) -> "str | Regularizer":
        """What to save: text where that says it all."""
        return str(self) if self.is_built_in else self

    @property
    def power_form(self) -> tuple[float, float] | None:
        """(q, k) if this is known to equal tsallis(q, k), which has closed forms."""
        return self._get_power_form() if self.is_built_in else None

    def _get_power_form(self) -> tuple[float, float] | None:
        return None

    def _solve_row(self, scores: Tensor) -> list[float] | None:
        """The probabilities of a single row, or None if it needs the array solver."""
        solver = self._get_solver(scores.numel(), False)
        if not isinstance(solver, (Sparsemax, RootFinder)):
            return None
        row = scores.numpy().ravel().tolist()
        best = max(row)
        gaps = [best - score for score in row]
        if math.isnan(sum(gaps)):
            return None
        return solver.solve_row(gaps) if isinstance(solver, Sparsemax) else solver.solve_row(gaps, self._get_table(False))

    def _compute_gaps(self, scores: Tensor) -> tuple[Solver, Tensor]:
        """The adaptive solver for `scores`, and max(scores) − scores in the dtype and on the device that it needs."""
        solver = self._get_solver(scores.shape[-1], scores.dtype == torch.float64)
        scores = _cast(scores if scores.is_cpu or isinstance(solver, Softmax) else scores.cpu(), solver.dtype)
        return solver, scores.amax(-1, keepdim=True) - scores

    def _get_solver(self, action_count: int, double: bool) -> Solver:
        if (action_count, double) not in self._cache:
            self._cache[action_count, double] = self._make_solver(action_count, double)
        return self._cache[action_count, double]

    def _get_table(self, double: bool) -> TabulatedInverse:
        if double not in self._cache:
            self.check()
            self._cache[double] = TabulatedInverse(self.phi, double)
        return self._cache[double]

    @torch.inference_mode(False)
    def _make_solver(self, action_count: int, double: bool) -> Solver:
        dtype = torch.float64 if double else torch.float32
        match self.power_form:
            case (1, k):
                return Softmax(k, dtype)
            case (2, k):
                return Sparsemax(k, action_count, dtype)
            case (q, k):
                inverse: Inverse = PowerInverse(q, k)
            case _:
                inverse = self._get_table(double)
        return RootFinder(self.phi, inverse, action_count, dtype)

    @cached_property
    def _cache(self) -> dict[Any, Any]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_cache", "is_sparse")}

    def __repr__(self) -> str:
        return self._format_spec() if self.is_built_in else self._format_label()

    def _format_spec(self) -> str:
        raise NotImplementedError

    def _format_label(self) -> str:
        return f"{type(self).__name__}()"


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # even a `to` that does nothing takes microseconds
