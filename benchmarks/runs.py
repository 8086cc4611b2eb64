"""What the learning benchmarks share: their options, the cache of finished runs, and the result files."""

import argparse
import os
import tempfile
from pathlib import Path

import joblib
import pandas as pd
from filelock import FileLock

from sb3_rac.tools.code_digest import compute_code_digest

RESULTS_DIRECTORY = Path(__file__).parent / "results"


def get_processor_time():
    """Of this process and of the compilers that it has waited for."""
    return sum(os.times()[:4])


def save_run(rows, path):
    """Replace any earlier rows of the same task, agent and seed."""
    results = pd.DataFrame(rows)
    with FileLock(Path(tempfile.gettempdir()) / f"sb3_rac-{path.name}.lock"):
        if path.exists():
            keys, earlier = [key for key in ("task", "agent", "seed") if key in results], pd.read_csv(path)
            results = pd.concat([earlier[(earlier[keys] != results[keys].iloc[0]).any(axis=1)], results])
        results.to_csv(path, index=False, float_format="%.6g")


def run_benchmark(name, description, run_task, tasks, agents=(), seed_count=3):
    """Run `run_task(task, seed[, agent])` as the command line selects, and return all rows of results/<name>.csv."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", choices=tasks, metavar="TASK", help=f"default: all of {', '.join(tasks)}")
    if agents:
        parser.add_argument("--agents", nargs="+", choices=agents, default=agents)
    parser.add_argument("--seeds", type=int, default=seed_count, help="0 only prints the table")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--n-jobs", type=int, default=-1)
    args, path = parser.parse_args(), RESULTS_DIRECTORY / f"{name}.csv"
    run_cached = joblib.Memory(f"runs/{name}/{compute_code_digest('tasks', name)}", verbose=0).cache(run_task)
    jobs = [
        joblib.delayed(run_cached)(task, seed, *agent)
        for seed in range(args.first_seed, args.first_seed + args.seeds)
        for task in args.tasks or tasks
        for agent in (zip(args.agents) if agents else [()])
    ]
    for rows in filter(None, joblib.Parallel(args.n_jobs, return_as="generator_unordered")(jobs)):
        save_run(rows, path)
    return pd.read_csv(path)


def format_values(values):
    return ", ".join(f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}" for value in values).replace("-", "−")
