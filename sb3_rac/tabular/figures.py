"""Pictures of exact solutions across regularizers and values of λ."""

from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_rac.tabular.examples import MOVES
from sb3_rac.tabular.mdp import Mdp
from sb3_rac.tabular.solver import Solution

_CELL_COLOURS = {"#": "0.3", "H": "#9ecae1", "G": "#a1d99b", "S": "#fff3bf"}


@dataclass(frozen=True)
class Sweep:
    """One regularizer's solutions, for rising values of λ."""

    name: str
    ent_coefs: list[float]
    solutions: list[Solution]


def _make_panels(
    rows: int, columns: int, width: float = 3.2, height: float = 2.9, **sharing: bool
) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(width * columns + 0.6, height * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **sharing)  # type: ignore[call-overload]


def _format_lambda_axis(axes: Axes, ent_coefs: list[float]) -> None:
    if min(ent_coefs) > 0:
        axes.set_xscale("log")
    else:
        axes.set_xscale("symlog", linthresh=min(value for value in ent_coefs if value > 0))
    axes.set_xlabel("λ")
    axes.grid(alpha=0.25)


def plot_sparsity(sweeps: list[Sweep]) -> Figure:
    figure, ((axes,),) = _make_panels(1, 1, width=5, height=3.4)
    for sweep in sweeps:
        axes.plot(sweep.ent_coefs, [solution.sparsity for solution in sweep.solutions], ".-", label=sweep.name)
    _format_lambda_axis(axes, sweeps[0].ent_coefs)
    axes.set(ylabel="δ, the share of actions in use", ylim=(0, 1.05))
    axes.legend()
    return figure


def plot_probabilities(sweeps: list[Sweep], mdp: Mdp, state: int) -> Figure:
    """A line ends where its action's probability becomes exactly zero."""
    figure, (row,) = _make_panels(1, len(sweeps), sharey=True)
    for axes, sweep in zip(row, sweeps, strict=True):
        table = np.array([solution.policy[state] for solution in sweep.solutions])
        is_zero = (table == 0) & np.array([[solution.sparsity < 1] for solution in sweep.solutions])
        lines = axes.plot(sweep.ent_coefs, np.where(is_zero, np.nan, table), ".-", markersize=3)
        _format_lambda_axis(axes, sweep.ent_coefs)
        axes.set_title(sweep.name)
    row[0].set_ylabel(f"probability in state {state}")
    if len(lines) <= 10:
        figure.legend(lines, mdp.action_names or map(str, range(len(lines))), loc="outside right center", title="action")
    return figure


def plot_errors(sweeps: list[Sweep], optimal: np.ndarray, plain_values: list[list[np.ndarray]]) -> Figure:
    """Theorem 2: the shift in value, and the loss in plain return, beside their bound."""
    figure, (row,) = _make_panels(1, len(sweeps), sharey=True)
    for axes, sweep, plain in zip(row, sweeps, plain_values, strict=True):
        curves = {
            "bound": [solution.error_bound for solution in sweep.solutions],
            "max V*λ − V*": [(solution.values - optimal).max() for solution in sweep.solutions],
            "max return lost": [(optimal - values).max() for values in plain],
        }
        for (label, curve), style in zip(curves.items(), ("k--", "C0.-", "C3.-"), strict=True):
            axes.plot(sweep.ent_coefs, np.where(np.greater(curve, 1e-7), curve, np.nan), style, label=label)
        _format_lambda_axis(axes, sweep.ent_coefs)
        axes.set(title=sweep.name, yscale="log")
    row[0].legend()
    return figure


def plot_arrows(sweeps: list[Sweep], mdp: Mdp) -> Figure:
    """Arrow length is probability. A red dot is an action that is unlikely but possible; a zero has no mark."""
    assert mdp.grid is not None and mdp.action_names is not None
    shown = np.unique(np.linspace(0, len(sweeps[0].ent_coefs) - 1, 3).round().astype(int))
    height, width = len(mdp.grid), len(mdp.grid[0])
    figure, panels = _make_panels(len(shown), len(sweeps), width=max(2.6, 0.4 * width), height=max(2.8, 0.4 * height))
    down, right = np.array([MOVES[name] for name in mdp.action_names]).T
    for row, index in zip(panels, shown, strict=True):
        for axes, sweep in zip(row, sweeps, strict=True):
            solution = sweep.solutions[index]
            for state, cell in enumerate("".join(mdp.grid)):
                y, x = divmod(state, width)
                axes.fill(
                    x + np.array([-1, 1, 1, -1]) / 2,
                    y + np.array([-1, -1, 1, 1]) / 2,
                    fc=_CELL_COLOURS.get(cell, "w"),
                    ec="0.8",
                )
                policy = solution.policy[state] * (cell not in "#HG")
                for action in np.flatnonzero(policy >= 0.05):
                    length = 0.1 + 0.36 * policy[action]
                    axes.arrow(
                        x,
                        y,
                        right[action] * length,
                        down[action] * length,
                        width=0.025,
                        head_width=0.12,
                        head_length=0.1,
                        length_includes_head=True,
                        color="k",
                        lw=0,
                    )
                faint = (policy < 0.05) & ((policy > 0) | (solution.sparsity == 1 and policy.any()))
                axes.plot(x + 0.3 * right[faint], y + 0.3 * down[faint], ".", color="C3", markersize=4)
            axes.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5), xticks=[], yticks=[], aspect="equal")
            axes.set_title(f"{sweep.name}, λ = {sweep.ent_coefs[index]:.3g}", fontsize=10)
    return figure
