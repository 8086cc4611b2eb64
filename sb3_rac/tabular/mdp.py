"""An MDP as tables, and the ways between those and a Gymnasium env."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from sb3_rac.regularizers import Regularizer
from sb3_rac.tabular.solver import Solution, evaluate, solve
from sb3_rac.tabular.tables import read_tables

# The toy-text envs keep these in their documentation only.
_ACTION_NAMES = {
    "FrozenLakeEnv": ("left", "down", "right", "up"),
    "CliffWalkingEnv": ("up", "right", "down", "left"),
    "TaxiEnv": ("south", "north", "east", "west", "pickup", "dropoff"),
}


@dataclass(frozen=True)
class Mdp:
    P: Any
    """(S, A, S), or sparse (S·A, S). What a row lacks of 1 ends the episode."""
    R: np.ndarray
    start: np.ndarray
    """The distribution of the first state."""
    mask: np.ndarray | None = None
    action_names: tuple[str, ...] | None = None
    grid: tuple[str, ...] | None = None
    """If the states are cells in reading order: one string a row, one character a cell."""

    def solve(self, gamma: float = 0.99, regularizer: str | Regularizer = "tsallis", ent_coef: float = 0.1) -> Solution:
        return solve(self.P, self.R, gamma, regularizer, ent_coef, self.mask)

    def expected_return(self, policy: np.ndarray, gamma: float = 0.99) -> float:
        """The discounted return from the start, without the bonus."""
        return float(self.start @ evaluate(self.P, self.R, policy, gamma, mask=self.mask))


class MdpEnv(gym.Env):
    """Samples an `Mdp`. The observation is the state's number, which SB3 turns into a one-hot vector."""

    def __init__(self, mdp: Mdp) -> None:
        self.mdp = mdp
        transitions, self._rewards, legal = read_tables(mdp.P, mdp.R, mdp.mask)
        self._transitions, self._is_terminal = sparse.csr_array(transitions), legal.sum(1) == 0
        self._n_actions = legal.shape[1]
        self.observation_space, self.action_space = map(gym.spaces.Discrete, legal.shape)
        self._state = 0
        if not legal[~self._is_terminal].all():
            self.action_masks = lambda: legal[self._state]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = int(self.np_random.choice(len(self.mdp.start), p=self.mdp.start))
        return self._state, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        reward, pair = self._rewards[self._state, action], self._state * self._n_actions + int(action)
        entries = slice(*self._transitions.indptr[pair : pair + 2])
        successors = self._transitions.indices[entries]
        drawn = np.searchsorted(self._transitions.data[entries].cumsum(), self.np_random.random(), side="right")
        if drawn < len(successors):
            self._state = int(successors[drawn])
        return self._state, float(reward), bool(drawn == len(successors) or self._is_terminal[self._state]), False, {}

    def get_action_meanings(self) -> list[str]:
        return list(self.mdp.action_names or map(str, range(self._n_actions)))


def read_env(env: gym.Env | str) -> Mdp:
    """The tables of a toy-text env (FrozenLake, Taxi, CliffWalking) or an `MdpEnv`.

    As for RAC, nothing is earned after termination, not even a bonus, and a time limit is not an end.
    """
    inner: Any = (gym.make(env) if isinstance(env, str) else env).unwrapped
    if isinstance(inner, MdpEnv):
        return inner.mdp
    if not isinstance(getattr(inner, "P", None), dict):
        raise ValueError(f"{inner} has no transition table `P`, as FrozenLake, Taxi and CliffWalking do.")
    n_states, n_actions = int(inner.observation_space.n), int(inner.action_space.n)
    outcomes = [(s * n_actions + a, *outcome) for s, row in inner.P.items() for a, each in row.items() for outcome in each]
    pairs, probabilities, successors, rewards, ends = map(np.array, zip(*outcomes, strict=True))
    ends = ends.astype(bool)
    start = np.asarray(getattr(inner, "initial_state_distrib", np.full(n_states, 1 / n_states)), dtype=np.float64)

    moves = ~ends & (probabilities > 0)
    graph = sparse.csr_matrix(
        (probabilities[moves], (pairs[moves] // n_actions, successors[moves])), shape=(n_states, n_states)
    )
    is_reached = np.isfinite(dijkstra(graph, indices=np.flatnonzero(start), min_only=True, unweighted=True))
    is_terminal = np.isin(np.arange(n_states), successors[ends]) & ~is_reached
    mask = np.ones((n_states, n_actions), bool)
    if hasattr(inner, "action_mask"):
        mask = np.array([inner.action_mask(state) for state in range(n_states)], dtype=bool)
    mask[is_terminal] = False

    moves &= ~is_terminal[pairs // n_actions]
    return Mdp(
        P=sparse.csr_array((probabilities[moves], (pairs[moves], successors[moves])), shape=(mask.size, n_states)),
        R=np.bincount(pairs, probabilities * rewards, mask.size).reshape(mask.shape) * ~is_terminal[:, None],
        start=start,
        mask=mask,
        action_names=get_toy_text_action_names(inner),
        grid=_read_grid(inner),
    )


def get_toy_text_action_names(inner: gym.Env) -> tuple[str, ...] | None:
    return _ACTION_NAMES.get(type(inner).__name__)


def _read_grid(inner: Any) -> tuple[str, ...] | None:
    if type(inner).__name__ == "FrozenLakeEnv":
        return tuple(row.tobytes().decode().replace("F", ".") for row in inner.desc)
    if type(inner).__name__ == "CliffWalkingEnv":
        height, width = inner.shape
        return (*["." * width] * (height - 1), "S" + "H" * (width - 2) + "G")
    return None
