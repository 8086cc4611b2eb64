"""Evaluate a saved model, and show its action probabilities and exact zeros."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from stable_baselines3.common.vec_env import VecEnv
from tqdm import tqdm

from sb3_rac.serialization.env_metadata import describe_env
from sb3_rac.spaces.chain_codec import ChainCodec
from sb3_rac.spaces.codecs import FiniteCodec
from sb3_rac.tabular.mdp import get_toy_text_action_names
from sb3_rac.tools.commands.arguments import add_model_arguments, make_integer_parser, resolve_env_id
from sb3_rac.tools.episodes import Episode, Step, compute_mean_zero_share, run_episodes
from sb3_rac.tools.formatting import format_markdown_table, format_probability
from sb3_rac.tools.saved_run import SavedRun

_MAX_ROWS = 32
_DEFAULT_MAX_STEPS = 27_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--env", help="default: the one it was trained in")
    parser.add_argument("--episodes", type=make_integer_parser(1), default=5, help="greedy, and as many sampled; default: 5")
    parser.add_argument("--max-steps", type=make_integer_parser(1), help="per episode; default: the time limit, or 27000")
    parser.add_argument("--seed", type=make_integer_parser(0), default=0, help="default: 0")
    parser.add_argument("--out", type=Path, default=Path("policy.png"), help="the figure; default: policy.png")


def run_command(args: argparse.Namespace) -> None:
    saved = SavedRun.open(args.model, args.vec_normalize)
    model = saved.model
    env_id = None if args.env is None else resolve_env_id(args.env)
    env, name = saved.make_env(env_id, args.seed), env_id or model.trained_on["id"]
    max_steps = args.max_steps or max(describe_env(env)["max_episode_steps"], _DEFAULT_MAX_STEPS)
    model.set_random_seed(args.seed)
    print(f"{name or args.model}, regularizer {model.regularizer}, λ = {model.ent_coef_tensor.item():.3g}\n")
    for label in ("greedy", "sampled"):
        env.seed(args.seed)
        episode_iterator = run_episodes(model, env, args.episodes, label == "greedy", max_steps)
        episodes = list(tqdm(episode_iterator, desc=label, total=args.episodes, delay=1, leave=False))
        returns = [episode.total_reward for episode in episodes]
        print(f"{label} return: {np.mean(returns):.4g} ± {np.std(returns):.3g} over {len(returns)} episodes")

    actions = model.actor.codec
    steps = [step for episode in episodes for step in episode.steps]
    if isinstance(actions, FiniteCodec):
        names = _get_action_names(actions, env)
        print(f"share of legal actions at exactly zero: {compute_mean_zero_share(episodes):.1%}")
        print(_summarize_finite_actions(steps, actions, names, model.is_sparse))
        if actions.continuous_size:
            print(_summarize_box_actions(steps, model.actor.distribution == "bounded"))
        figure = _plot_probabilities(episodes[0], names, model.is_sparse)
    else:
        print(f"share of the action range at exactly zero: {compute_mean_zero_share(episodes):.1%}")
        print(_summarize_box_actions(steps, model.is_sparse))
        figure = _plot_supports(episodes[0], actions.space.low.ravel(), actions.space.high.ravel(), model.is_sparse)
    env.close()
    figure.suptitle(f"{name or ''} {model.regularizer}: one sampled episode")
    output_path = args.out if args.out.suffix else Path(f"{args.out}.png")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_path, dpi=100)
    print(f"\nWrote {output_path}")


def _get_action_names(actions: FiniteCodec, env: VecEnv) -> list[str]:
    if isinstance(actions, ChainCodec):
        names: Any = _name_choices(actions.finite) if actions.finite else []
        if actions.box is not None and actions.bin_count:
            centers = np.linspace(-1, 1, 2 * actions.bin_count + 1)[1::2, None].repeat(actions.box_size, axis=1)
            rows = actions.box.decode_parts(centers)[0].reshape(actions.bin_count, -1)
            names += [f"[{d}] ≈ {center:.3g}" for d in actions.box.free_indices for center in rows[:, d]]
        return names
    if actions.is_joint:
        return [str(tuple(row)) for row in (actions.combinations.numpy() + actions.starts).tolist()]
    if actions.factored:
        return _name_choices(actions)
    names = env.env_method("get_action_meanings")[0] if env.has_attr("get_action_meanings") else None
    names = names or get_toy_text_action_names(env.get_attr("unwrapped")[0]) or []
    return list(names) if len(names) == actions.width else [str(actions.starts[0] + i) for i in range(actions.width)]


def _name_choices(actions: FiniteCodec) -> list[str]:
    return [f"[{d}] = {start + i}" for d, start in enumerate(actions.starts) for i in range(actions.sizes[d])]


def _stack_probabilities(steps: list[Step], is_sparse: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the probabilities, the legal actions and the exact zeros, each (steps, actions)."""
    probabilities, legal = np.array([step.probabilities for step in steps]), np.array([step.legal for step in steps])
    return probabilities, legal, legal & (probabilities == 0) & is_sparse


def _summarize_finite_actions(steps: list[Step], actions: FiniteCodec, names: list[str], is_sparse: bool) -> str:
    probabilities, legal, zeros = _stack_probabilities(steps, is_sparse)
    sizes = np.add.reduceat(legal & ~zeros, np.cumsum(actions.head_sizes) - actions.head_sizes, axis=1, dtype=int).ravel()
    shares = ", ".join(f"{size}: {n / len(sizes):.1%}" for size, n in zip(*np.unique(sizes, return_counts=True), strict=True))
    usage = np.bincount(np.ravel([step.choices for step in steps]), minlength=len(names)) / len(steps)
    shown = np.sort(np.argsort(-usage, kind="stable")[:_MAX_ROWS])
    rows = [
        [
            names[a],
            f"{usage[a]:.1%}",
            format_probability(probabilities[:, a].mean(), is_sparse),
            f"{zeros[:, a].mean():.1%}",
            f"{legal[:, a].mean():.1%}",
        ]
        for a in shown
    ]
    table = format_markdown_table(["action", "taken", "mean probability", "exactly zero", "legal"], rows)
    note = f"\n(the {len(shown)} most used of {len(names)} actions)" if len(shown) < len(names) else ""
    return f"support size{' of a head' * actions.factored}: mean {sizes.mean():.2f} ({shares})\n\n{table}{note}"


def _summarize_box_actions(steps: list[Step], is_bounded: bool) -> str:
    taken = np.array([step.entries for step in steps])
    widths = np.diff(np.array([step.bounds for step in steps]), axis=1)[:, 0]
    rows = [
        [d, *(f"{x:.3g}" for x in (each.mean(), each.min(), each.max(), widths[:, d].mean()))]
        for d, each in enumerate(taken.T)
    ]
    return "\n" + format_markdown_table(
        ["dimension", "mean", "min", "max", "support width" if is_bounded else "95% width"], rows
    )


def _plot_probabilities(episode: Episode, names: list[str], is_sparse: bool) -> Figure:
    probabilities, legal, zeros = _stack_probabilities(episode.steps, is_sparse)
    figure = Figure(figsize=(10, min(2.2 + 0.25 * len(names), 10)), layout="constrained")
    axes = figure.subplots()
    # The colormap has no white, which is reserved for exact zeros.
    colormap = colormaps["viridis"].with_extremes(bad="white", under="0.75")
    shown = np.ma.masked_where(zeros, np.where(legal, probabilities, -1)).T
    image = axes.imshow(shown, cmap=colormap, vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    taken = axes.plot(np.array([step.choices for step in episode.steps]), ".", color="red", markersize=2.5, label="taken")
    axes.set(xlabel="step", ylabel="action")
    if len(names) <= _MAX_ROWS:
        axes.set_yticks(range(len(names)), names)
    figure.colorbar(image, label="probability above zero")
    handles = [Patch(fc="white", ec="k", label="exactly zero"), *[Patch(fc="0.75", label="illegal")] * (not legal.all())]
    figure.legend(handles=[*handles, taken[0]], loc="outside lower center", ncols=3, markerscale=3)
    return figure


def _plot_supports(episode: Episode, low: np.ndarray, high: np.ndarray, is_bounded: bool) -> Figure:
    steps, dimensions = episode.steps[:200], np.flatnonzero(low < high)[:_MAX_ROWS]
    bounds, taken = np.array([step.bounds for step in steps]), np.array([step.entries for step in steps])
    figure = Figure(figsize=(10, 1.6 + 1.1 * len(dimensions)), layout="constrained")
    for (axes,), d in zip(figure.subplots(len(dimensions), 1, sharex=True, squeeze=False), dimensions, strict=True):
        label = "support: zero outside" if is_bounded else "central 95% of a Gaussian: never zero"
        axes.fill_between(range(len(steps)), *bounds[:, :, d].T, step="mid", alpha=0.45, lw=0, label=label)
        axes.plot(taken[:, d], ".", color="red", markersize=2.5, label="taken")
        axes.set(ylabel=f"action[{d}]", ylim=(low[d], high[d]))
    axes.set_xlabel("step")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, markerscale=3)
    return figure
