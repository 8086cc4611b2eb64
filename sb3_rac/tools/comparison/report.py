"""The table, statistics and curves of a comparison. Only runs that differ in nothing but the seed are pooled."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from filelock import FileLock
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scipy import stats

from sb3_rac.tools.comparison.jobs import Curve, Job, write_text
from sb3_rac.tools.formatting import format_markdown_table

_COLUMNS = ["env", "label", "algo", "regularizer", "ent_coef", "seed", "step", "seconds", "return", "zero_share"]


def read_results(root: Path) -> pd.DataFrame:
    """Read `root`/results.csv as text, so that existing rows are written back unchanged."""
    path = root / "results.csv"
    results = pd.read_csv(path, dtype=str, keep_default_na=False) if path.exists() else pd.DataFrame(columns=_COLUMNS)
    if missing_columns := [name for name in _COLUMNS if name not in results]:
        raise ValueError(f"{path} was not written by compare: it lacks the columns {missing_columns}. Choose another --out.")
    return results if "settings" in results else results.assign(settings="")


def update_report(root: Path, curves: list[tuple[Job, Curve]]) -> str:
    """Add `curves` to results.csv, rebuild summary.md and the figures from all its rows, and return the summary."""
    with FileLock(root / ".results.lock"):  # several commands may share one --out
        results = read_results(root)
        for job, curve in curves:
            label = _choose_label(results[results["env"] == job.env], job)
            is_same_run = (results["env"] == job.env) & (results["label"] == label) & (results["seed"] == str(job.seed))
            run = dict(env=job.env, label=label, algo=job.algo, regularizer=job.regularizer, ent_coef=job.ent_coef)
            rows = pd.DataFrame(curve).map(lambda value: f"{value:.6g}" if isinstance(value, float) else str(value))
            rows = rows.replace("nan", "").assign(**run, seed=str(job.seed), settings=job.settings)
            results = pd.concat([results[~is_same_run], rows])
        write_text(root / "results.csv", results.to_csv(index=False, lineterminator="\n"))
        results = pd.read_csv(root / "results.csv").fillna({"settings": "-"})
        table = format_markdown_table(*summarize_results(results))
        write_text(root / "summary.md", table + "\n")
        for env in results["env"].unique():
            plot_curves(env, results).savefig(root / f"{env.replace('/', '-')}.png", dpi=90)
    return table


def _choose_label(env_results: pd.DataFrame, job: Job) -> str:
    """Return `job.label`, with a suffix such as " #2" if rows with other settings have that label."""
    settings_by_label = dict(zip(env_results["label"], env_results["settings"], strict=True))
    label, number = job.label, 1
    while settings_by_label.get(label, job.settings) != job.settings:
        number += 1
        label = f"{job.label} #{number}"
    return label


def compute_interquartile_mean(values: np.ndarray, axis: int = 0) -> np.ndarray:
    return stats.trim_mean(values, 0.25, axis=axis)


def compute_bootstrap_interval(values: np.ndarray) -> tuple[float, float]:
    """Return the 95% interval of the interquartile mean, by resampling seeds."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", stats.DegenerateDataWarning)
        result = stats.bootstrap((values,), compute_interquartile_mean, method="percentile", rng=0)
    return result.confidence_interval


def summarize_results(results: pd.DataFrame) -> tuple[list[str], list[list[str]]]:
    """Return a header and one row per env and label, from the last evaluation of each run."""
    rows = []
    for (env, label), runs in results.groupby(["env", "label"], sort=False):
        final = runs.groupby("seed").tail(1).sort_values("seed")
        returns, zero_share = final["return"].to_numpy(), final["zero_share"].mean()
        interval = "{:.4g} to {:.4g}".format(*compute_bootstrap_interval(returns)) if len(returns) > 1 else "-"
        seed_returns = ", ".join(f"{value:.4g}" for value in returns)
        shares = "-" if np.isnan(zero_share) else f"{zero_share:.2f}"
        cost = [f"{final[name].median():.0f}" for name in ("step", "seconds")]
        rows.append(
            [
                env,
                label,
                f"{compute_interquartile_mean(returns):.4g}",
                interval,
                seed_returns,
                shares,
                *cost,
                runs["settings"].iloc[0],
            ]
        )
    return ["env", "agent", "IQM return", "95% interval", "each seed", "zero share", "steps", "seconds", "settings"], rows


def plot_curves(env: str, results: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    panels = figure.subplots(2, 2, sharex="col", sharey="row")
    for index, (label, runs) in enumerate(results[results["env"] == env].groupby("label", sort=False)):
        # By evaluation, not by step: with episodic training, seeds evaluate at different steps.
        by_evaluation = runs.groupby(runs.groupby("seed").cumcount())
        for row, measure in zip(panels, ("return", "zero_share"), strict=True):
            values = by_evaluation[measure]
            means = values.agg(lambda each: compute_interquartile_mean(each.to_numpy()))
            for axes, cost in zip(row, ("step", "seconds"), strict=True):
                x = by_evaluation[cost].median()
                axes.plot(
                    x, means, marker=".", markersize=3, color=f"C{index}", ls=("-", "--", ":")[index // 10 % 3], label=label
                )
                axes.fill_between(x, values.min(), values.max(), color=f"C{index}", alpha=0.15, lw=0)
                axes.grid(alpha=0.25)
    panels[0, 0].set_ylabel("return")
    panels[1, 0].set(ylabel="share at exactly zero", xlabel="env steps", ylim=(-0.03, 1))
    panels[1, 0].xaxis.set_major_formatter(EngFormatter(sep=""))  # six digits would overlap
    panels[1, 1].set_xlabel("seconds of training")
    panels[0, 1].legend()
    figure.suptitle(f"{env}: interquartile mean and range of the seeds")
    return figure
