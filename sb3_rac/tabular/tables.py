"""Reading a user's transition, reward and policy tables, with errors that name the state."""

from typing import Any

import numpy as np
from scipy import sparse

_SUM_TOLERANCE = 1e-6  # float32 tables sum to 1 only this well


def read_tables(P: Any, R: Any, mask: Any) -> tuple[Any, np.ndarray, np.ndarray]:
    """Transitions as a dense or CSR (S·A, S) matrix, rewards (S, A), and the legal pairs."""
    rewards = np.asarray(R, dtype=np.float64)
    if rewards.ndim != 2 or rewards.size == 0:
        raise ValueError(f"R must have shape (states, actions), but has {rewards.shape}.")
    n_states, n_actions = rewards.shape
    transitions = sparse.csr_array(P, dtype=np.float64) if sparse.issparse(P) else np.asarray(P, dtype=np.float64)
    if transitions.shape not in ((n_states, n_actions, n_states), (n_states * n_actions, n_states)):
        raise ValueError(
            f"With R of shape {rewards.shape}, P must have shape {(n_states, n_actions, n_states)}, "
            f"or be sparse with shape {(n_states * n_actions, n_states)}, but has {transitions.shape}."
        )
    transitions = transitions.reshape(n_states * n_actions, n_states)
    legal = np.ones(rewards.shape, bool) if mask is None else np.asarray(mask).astype(bool)
    if legal.shape != rewards.shape:
        raise ValueError(f"mask must have the shape of R, {rewards.shape}, but has {legal.shape}.")

    totals = (transitions @ np.ones(n_states)).reshape(rewards.shape)
    _reject_pairs(~np.isfinite(rewards) & legal, "R is NaN or infinite")
    _reject_pairs(~np.isfinite(totals), "P is NaN or infinite")
    if transitions.min() < 0:
        _reject_pairs(np.asarray((transitions < 0).sum(axis=1)).reshape(rewards.shape) > 0, "P has a negative probability")
    _reject_pairs(totals > 1 + _SUM_TOLERANCE, "P sums to more than 1")
    has_no_action = ~legal.any(1) & totals.any(1)
    if has_no_action.any():
        raise ValueError(
            f"The mask leaves state {has_no_action.argmax()} no legal action, but it is not terminal (P is not 0 there)."
        )
    if totals.max() > 1 + 1e-14:  # with γ near 1, even this excess would break the contraction
        transitions = sparse.diags_array(1 / np.maximum(totals.ravel(), 1)) @ transitions
    return transitions, np.where(legal, rewards, 0), legal


def read_policy(policy: Any, legal: np.ndarray) -> np.ndarray:
    """Probabilities (S, A), from those or from one action per state."""
    table = np.asarray(policy)
    if table.shape == legal.shape[:1] and np.issubdtype(table.dtype, np.integer):
        table = (table[:, None] == np.arange(legal.shape[1])).astype(np.float64)
    if table.shape != legal.shape:
        raise ValueError(f"policy must have shape {legal.shape}, or one integer action per state, but has {table.shape}.")
    is_nonterminal = legal.any(1, keepdims=True)
    table = np.where(is_nonterminal, table, 0).astype(np.float64)
    _reject_pairs(~(table >= 0), "policy is negative or NaN")
    _reject_pairs((table > 0) & ~legal, "policy takes an illegal action")
    totals = table.sum(1, keepdims=True)
    is_invalid = is_nonterminal & (np.abs(totals - 1) > 10 * _SUM_TOLERANCE)
    if is_invalid.any():
        raise ValueError(f"policy sums to {totals[is_invalid][0]:g} instead of 1 in state {is_invalid.argmax()}.")
    return table / np.where(is_nonterminal, totals, 1)


def _reject_pairs(is_invalid: np.ndarray, cause: str) -> None:
    if is_invalid.any():
        state, action = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
        raise ValueError(f"{cause} in state {state}, action {action}.")
