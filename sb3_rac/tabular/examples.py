"""Small MDPs on which the paper's claims can be seen, and their Gymnasium envs."""

from typing import Any

import numpy as np
from scipy import sparse

from sb3_rac.tabular.mdp import Mdp, MdpEnv

MOVES = {"left": (0, -1), "down": (1, 0), "right": (0, 1), "up": (-1, 0)}
DEFAULT_GRID = ("S....", ".#.#.", ".....", ".#.#.", "....G")


def random_mdp(
    n_states: int = 50, n_actions: int = 10, n_successors: int = 5, horizon: int | None = None, seed: int = 0
) -> Mdp:
    """Rewards uniform in [0, 1], and each pair leads to a few random states.

    With `horizon`, the states form that many layers, each leading to the next, and the last ends the episode.
    """
    rng, n_pairs = np.random.default_rng(seed), n_states * n_actions
    if horizon is not None and (horizon < 1 or n_states % horizon):
        raise ValueError(f"horizon must divide the {n_states} states into equal layers, but got {horizon}.")
    layer = n_states // (horizon or 1)
    probabilities = rng.dirichlet(np.ones(n_successors), n_pairs)
    successors: np.ndarray = rng.integers(layer, size=probabilities.shape, dtype=np.int32)
    if horizon is not None:
        next_layers = np.arange(n_pairs)[:, None] // (layer * n_actions) + 1
        successors, probabilities = successors + next_layers % horizon * layer, probabilities * (next_layers < horizon)
    starts = np.arange(0, probabilities.size + 1, n_successors, dtype=np.int32)
    transitions = sparse.csr_array((probabilities.ravel(), successors.ravel(), starts), shape=(n_pairs, n_states))
    transitions.sum_duplicates()
    return Mdp(transitions, rng.random((n_states, n_actions)), (np.arange(n_states) < layer) / layer)


def gridworld(grid: tuple[str, ...] = DEFAULT_GRID) -> Mdp:
    """Walk from S to G around the walls (#), at a cost of 1 a step. The default has six shortest routes."""
    height, width, cells = len(grid), len(grid[0]), np.array(list("".join(grid)))
    if any(len(row) != width for row in grid) or "S" not in cells or not set(cells) <= set("SG#."):
        raise ValueError(f"A grid needs equally long rows of S, G, # and '.', with a start S, but got {grid!r}.")
    is_nonterminal = ~np.isin(cells, ["#", "G"])
    transitions = sparse.lil_array((len(cells) * len(MOVES), len(cells)))
    for state in np.flatnonzero(is_nonterminal):
        for action, (down, right) in enumerate(MOVES.values()):
            row, column = state // width + down, state % width + right
            is_open = 0 <= row < height and 0 <= column < width and grid[row][column] != "#"
            transitions[state * len(MOVES) + action, row * width + column if is_open else state] = 1
    mask = np.repeat(is_nonterminal[:, None], len(MOVES), axis=1)
    return Mdp(transitions.tocsr(), -1.0 * mask, (cells == "S") / np.sum(cells == "S"), mask, tuple(MOVES), tuple(grid))


def ruinous_mdp(n_states: int = 12, n_actions: int = 50, n_ruinous: int = 25, penalty: float = 1.0, seed: int = 0) -> Mdp:
    """`random_mdp`, except that in each state `n_ruinous` actions cost `penalty`. They are the negative entries of R."""
    mdp = random_mdp(n_states, n_actions, seed=seed)
    is_ruinous = np.random.default_rng([seed, 1]).random(mdp.R.shape).argsort(1) < n_ruinous
    return Mdp(mdp.P, np.where(is_ruinous, -penalty, mdp.R), mdp.start)


def make_env(example: str, **kwargs: Any) -> MdpEnv:
    examples: dict[str, Any] = {"random": random_mdp, "grid": gridworld, "ruinous": ruinous_mdp}
    return MdpEnv(examples[example](**kwargs))
