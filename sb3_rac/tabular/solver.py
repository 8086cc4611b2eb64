"""Regularized policy iteration, which is Newton's method on the Bellman equation."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import linalg

from sb3_rac.parsing import Number, parse_non_negative
from sb3_rac.regularizers import Regularizer, make_regularizer
from sb3_rac.tabular.tables import read_policy, read_tables

_ROUNDING_ERROR = 16 * np.finfo(np.float64).eps
_PAIRS_PER_CHUNK = 2**17  # keeps argmax's temporaries in the cache
_MIN_KRYLOV_STATE_COUNT = 200


@dataclass(frozen=True)
class Solution:
    policy: np.ndarray
    """(S, A), with exact zeros. A terminal state's row is all zero."""
    values: np.ndarray
    """(S,), bonuses included."""
    q_values: np.ndarray
    """(S, A), future bonuses included; −inf where illegal."""
    sparsity: float
    """δ: the share of legal pairs with a probability above zero."""
    error_bound: float
    """Theorem 2: regularization moves values, and the plain return, by at most λ φ(1/|A|)/(1 − γ)."""
    value_error: float
    """A proven bound on how far `values` and `q_values` are from the exact regularized optimum."""
    iterations: int


def solve(
    P: Any,
    R: Any,
    gamma: float = 0.99,
    regularizer: str | Regularizer = "tsallis",
    ent_coef: float = 0.1,
    mask: Any = None,
    tol: float = 1e-8,
) -> Solution:
    """The optimum of E Σ γᵗ (r + λ φ(π(a|s))).

    :param P: (S, A, S), or SciPy sparse (S·A, S). What a row lacks of 1 ends the episode.
    :param R: (S, A) expected rewards.
    :param ent_coef: λ. At 0 this is the plain MDP, and equally good actions share the probability.
    :param mask: (S, A), True where legal.
    :param tol: stop once `value_error` is below this, or as low as float64 allows.
    """
    problem = _Problem(P, R, gamma, regularizer, ent_coef, mask)
    tol = Number(low=1e-300)("tol", tol)
    values, iterations, best = np.zeros(len(problem.rewards)), 0, np.inf
    while True:
        iterations += 1
        q_values = problem.compute_q_values(values)
        policy, improved = problem.improve_policy(q_values, tie_tolerance=0)
        rounding = _ROUNDING_ERROR * np.abs(improved).max()
        residual = np.abs(improved - values).max()
        # The Bellman operator is a γ-contraction, so this bounds the distance to its fixed point.
        value_error = (residual + rounding) / (1 - problem.gamma)
        has_stalled = best <= residual <= 1e4 * rounding
        if value_error <= tol or residual <= rounding or has_stalled:
            break
        if not np.isfinite(value_error):
            raise ValueError("The values overflow float64: R or ent_coef is too large.")
        best = min(best, residual)
        values = values + problem.solve_linear_system(policy, improved - values, rtol=1e-4 * (1 - problem.gamma))

    legal = problem.legal
    if problem.ent_coef == 0:
        policy, _ = problem.improve_policy(q_values, tie_tolerance=min(2 * value_error, 1e-9 * np.abs(improved).max()))
    is_full = problem.ent_coef > 0 and not problem.regularizer.is_sparse  # underflow is not a zero of the policy
    uniform_bonus = problem.regularizer.phi(torch.tensor([1 / max(legal.sum(1).max(), 1)], dtype=torch.float64)).item()
    return Solution(
        policy=policy,
        values=improved,
        q_values=q_values,
        sparsity=1.0 if is_full else float(np.count_nonzero(policy) / max(legal.sum(), 1)),
        error_bound=abs(problem.ent_coef * uniform_bonus / (1 - problem.gamma)),
        value_error=float(value_error),
        iterations=iterations,
    )


def evaluate(
    P: Any,
    R: Any,
    policy: Any,
    gamma: float = 0.99,
    regularizer: str | Regularizer = "tsallis",
    ent_coef: float = 0.0,
    mask: Any = None,
) -> np.ndarray:
    """Each state's value under `policy`: the plain return, or with `ent_coef` above 0 the return with its bonus."""
    problem = _Problem(P, R, gamma, regularizer, ent_coef, mask)
    policy = read_policy(policy, problem.legal)
    gains = (policy * problem.rewards).sum(1) + problem.ent_coef * problem.regularizer.entropy(
        torch.from_numpy(policy)
    ).numpy()
    return problem.solve_linear_system(policy, gains, rtol=1e-12)


class _Problem:
    def __init__(self, P: Any, R: Any, gamma: float, regularizer: str | Regularizer, ent_coef: float, mask: Any) -> None:
        self.gamma, self.ent_coef = parse_non_negative("gamma", gamma), parse_non_negative("ent_coef", ent_coef)
        if self.gamma >= 1:
            raise ValueError(f"gamma must be below 1, or the bonus could add up without end, but got {gamma!r}.")
        self.regularizer = make_regularizer(regularizer)
        self.transitions, self.rewards, self.legal = read_tables(P, R, mask)
        self._nonterminal_states = np.flatnonzero(self.legal.any(1))
        self._use_krylov = len(self.rewards) >= _MIN_KRYLOV_STATE_COUNT

    def compute_q_values(self, values: np.ndarray) -> np.ndarray:
        q_values = self.rewards + self.gamma * (self.transitions @ values).reshape(self.rewards.shape)
        return np.where(self.legal, q_values, -np.inf)

    def improve_policy(self, q_values: np.ndarray, tie_tolerance: float) -> tuple[np.ndarray, np.ndarray]:
        """argmax_φ(Q/λ), and the value that it attains."""
        policy, values = np.zeros_like(q_values), np.zeros(len(q_values))
        step = max(_PAIRS_PER_CHUNK // q_values.shape[1], 1)
        for start in range(0, len(self._nonterminal_states), step):
            states = self._nonterminal_states[start : start + step]
            best = q_values[states].max(1)
            advantages = q_values[states] - best[:, None]
            if self.ent_coef == 0:
                is_best = advantages >= -tie_tolerance
                policy[states], values[states] = is_best / is_best.sum(1, keepdims=True), best
                continue
            with np.errstate(over="ignore"):
                chosen = self.regularizer.unchecked_argmax(torch.from_numpy(advantages / self.ent_coef))
            policy[states] = weights = chosen.numpy()
            loss = (weights * np.where(weights > 0, advantages, 0)).sum(1)
            values[states] = best + loss + self.ent_coef * self.regularizer.entropy(chosen).numpy()
        return policy, values

    def solve_linear_system(self, policy: np.ndarray, gains: np.ndarray, rtol: float) -> np.ndarray:
        """(I − γ P_π)⁻¹ gains."""
        n_states = len(policy)
        pairs = np.flatnonzero(policy)
        starts = np.concatenate([[0], np.count_nonzero(policy, axis=1).cumsum()])
        weights = sparse.csr_array((self.gamma * policy.ravel()[pairs], pairs, starts), shape=(n_states, policy.size))
        system = sparse.eye_array(n_states, format="csr") - weights @ self.transitions
        size = np.abs(gains).max()
        # Krylov steps suit chains that mix fast, where LU fills in. Those that mix slowly, like grids, factor well.
        if self._use_krylov and size > 0:
            for method, limit in ((linalg.bicgstab, 300), (linalg.lgmres, 10)):
                solution, _ = method(system, gains / size, rtol=max(rtol, 1e-13), maxiter=limit)
                max_residual = 10 * rtol * np.linalg.norm(gains / size) + 100 * _ROUNDING_ERROR * np.linalg.norm(solution)
                if np.linalg.norm(system @ solution - gains / size) <= max_residual:
                    return solution * size
            self._use_krylov = False
        return linalg.spsolve(system.tocsc(), gains) if sparse.issparse(system) else np.linalg.solve(system, gains)
