"""Solve a tabular env exactly; with several regularizers or values of λ, plot how the solution changes."""

import argparse
import inspect
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator
from tqdm import tqdm

from sb3_rac.parsing import Number
from sb3_rac.regularizers import make_regularizer
from sb3_rac.tabular import Mdp, Solution, evaluate, figures, read_env
from sb3_rac.tools.commands.arguments import build_unique_dict, make_integer_parser, parse_key_value, resolve_env_id
from sb3_rac.tools.formatting import format_markdown_table, format_probability


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--env", required=True, help="FrozenLake-v1, Taxi-v4, sb3_rac/RandomMDP-v0, sb3_rac/GridWorld-v0, ...")
    parser.add_argument("--env-kwargs", nargs="+", type=parse_key_value, default=[], metavar="KEY:VALUE", help="for gym.make")
    parser.add_argument("--regularizer", nargs="+", default=["tsallis"], metavar="SPEC", help="default: tsallis")
    parser.add_argument("--ent-coef", nargs="+", default=[0.01], metavar="λ", help="default: 0.01")
    parser.add_argument("--gamma", default=0.99, help="default: 0.99")
    parser.add_argument(
        "--state", type=make_integer_parser(0), help="the state to plot; default: the most likely initial state"
    )
    parser.add_argument("--out", type=Path, help="directory for the figures; default for a sweep: figures")


def run_command(args: argparse.Namespace) -> None:
    regularizers = [make_regularizer(spec) for spec in args.regularizer]
    ent_coefs = sorted({Number()("--ent-coef", value) for value in args.ent_coef})
    mdp = _read_mdp(resolve_env_id(args.env), build_unique_dict(args.env_kwargs))
    state = int(mdp.start.argmax()) if args.state is None else args.state
    if state >= len(mdp.R):
        raise ValueError(f"--state must be below {len(mdp.R)}, but got {state}.")

    optimal_values = mdp.solve(args.gamma, ent_coef=0).values
    sweeps, unregularized_values, rows = [], [], []
    for regularizer in regularizers:
        progress = tqdm(ent_coefs, desc=str(regularizer), delay=1, leave=False)
        solutions = [mdp.solve(args.gamma, regularizer, ent_coef) for ent_coef in progress]
        sweeps.append(figures.Sweep(str(regularizer), ent_coefs, solutions))
        unregularized_values.append([evaluate(mdp.P, mdp.R, each.policy, args.gamma, mask=mdp.mask) for each in solutions])
        for ent_coef, solution, values in zip(ent_coefs, solutions, unregularized_values[-1], strict=True):
            numbers = ent_coef, solution.sparsity, mdp.start @ values, mdp.start @ solution.values, solution.error_bound
            rows.append([regularizer, *(f"{number:.4g}" for number in numbers)])

    if len(rows) == 1:
        print(_format_policy_table(mdp, solutions[0]), end="\n\n")
    print(format_markdown_table(["regularizer", "λ", "sparsity δ", "return", "with bonus", "error bound"], rows))
    print(f"\nThe best return without a regularizer is {mdp.start @ optimal_values:.4g}. All are discounted by {args.gamma}.")

    if len(rows) == 1 and args.out is None and args.state is None:
        return
    named_figures = {"policy": figures.plot_arrows(sweeps, mdp)} if mdp.grid else {}
    if max(ent_coefs) > 0:
        named_figures["sparsity"] = figures.plot_sparsity(sweeps)
        named_figures["probabilities"] = figures.plot_probabilities(sweeps, mdp, state)
        named_figures["error"] = figures.plot_errors(sweeps, optimal_values, unregularized_values)
    output_directory = args.out or Path("figures")
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, figure in named_figures.items():
        figure.savefig(output_directory / f"{name}.png", dpi=90)
        print(f"Wrote {output_directory / name}.png")


def _read_mdp(env_id: str, kwargs: dict[str, Any]) -> Mdp:
    entry_point: Any = gym.spec(env_id).entry_point
    parameters = inspect.signature(entry_point if callable(entry_point) else load_env_creator(entry_point)).parameters
    for name in kwargs.keys() & parameters.keys():
        # The env would read any text, such as a misspelt "False", as true.
        if isinstance(parameters[name].default, bool) and kwargs[name] not in (True, False):
            raise ValueError(f"--env-kwargs: {name} must be True or False, but got {kwargs[name]!r}.")
    try:
        return read_env(gym.make(env_id, **kwargs))
    except (TypeError, KeyError) as error:
        raise ValueError(f"--env-kwargs {kwargs} are invalid for {env_id}: {error!r}") from error


def _format_policy_table(mdp: Mdp, solution: Solution) -> str:
    is_legal = np.isfinite(solution.q_values)
    rows = [
        [
            state,
            *(
                format_probability(p, solution.sparsity < 1) if legal else "-"
                for p, legal in zip(row, is_legal[state], strict=True)
            ),
        ]
        for state, row in enumerate(solution.policy)
        if is_legal[state].any()
    ]
    return format_markdown_table(["state", *(mdp.action_names or range(is_legal.shape[1]))], rows)
