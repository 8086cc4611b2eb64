"""RAC("MlpPolicy", env) with nothing set: python benchmarks/defaults.py [TASK ...]

Writes each finished run to benchmarks/results/defaults.csv, and prints the table of docs/results.md.
Finished runs are cached by the package's code, so the command can be stopped and started again.
"""

from functools import partial

import gymnasium as gym
import torch
from runs import format_values, get_processor_time, run_benchmark
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from tasks import InventoryEnv, OffersEnv, evaluate_inventory_policy

from sb3_rac import RAC
from sb3_rac.tools.formatting import format_markdown_table
from sb3_rac.wrappers import observe_mask_if_any

# The env, the training steps, the score, and the episodes of a greedy evaluation.
TASKS = {
    "CliffWalking-v1": (partial(gym.make, "CliffWalking-v1"), 8000, -13, 1),
    "Taxi-v4": (partial(gym.make, "Taxi-v4"), 20_000, 7.5, 300),
    "inventory-20": (partial(InventoryEnv, 20), 10_000, 0.97, None),
    "inventory-21": (partial(InventoryEnv, 21), 10_000, 0.97, None),
    "CartPole-v1": (partial(gym.make, "CartPole-v1"), 6000, 475, 10),
    "Acrobot-v1": (partial(gym.make, "Acrobot-v1"), 6000, -100, 10),
    "Pendulum-v1": (partial(gym.make, "Pendulum-v1"), 3000, -200, 20),
    "LunarLander-v3": (partial(gym.make, "LunarLander-v3"), 30_000, 200, 10),
    "offers": (OffersEnv, 20_000, 23, 400),
    "offers-hidden-end": (partial(OffersEnv, hidden_end=True), 40_000, 22.3, 400),
    "HalfCheetah-v4": (partial(gym.make, "HalfCheetah-v4"), 100_000, 5000, 5),
    "Hopper-v4": (partial(gym.make, "Hopper-v4"), 100_000, 2000, 5),
    "Walker2d-v4": (partial(gym.make, "Walker2d-v4"), 100_000, 3600, 5),
    "Ant-v4": (partial(gym.make, "Ant-v4"), 100_000, 3000, 5),
}
EVALUATION_COUNT, MAX_EVALUATION_INTERVAL = 10, 2500


def evaluate(model, task, seed):
    make_env, _, _, episode_count = TASKS[task]
    if episode_count is None:
        return dict(
            zip(
                ("return", "costly_share"),
                evaluate_inventory_policy(model.action_probabilities, model.action_space.n),
                strict=True,
            )
        )
    env = make_vec_env(lambda: gym.wrappers.TimeLimit(observe_mask_if_any(make_env()), 1000), min(episode_count, 20), seed)
    return {"return": evaluate_policy(model, env, episode_count)[0]}


def run_task(task, seed, overrides=None):
    """The evaluations of one run. `seconds` is the processor time of training and compiling, without evaluation."""
    torch.set_num_threads(1)
    make_env, step_count, _, _ = TASKS[task]
    model, rows, start = (
        RAC("MlpPolicy", observe_mask_if_any(make_env()), seed=seed, **overrides or {}),
        [],
        get_processor_time(),
    )

    def record(*_):
        nonlocal start
        if model.num_timesteps % min(step_count // EVALUATION_COUNT, MAX_EVALUATION_INTERVAL) == 0:
            seconds = get_processor_time() - start
            row = dict(task=task, seed=seed, step=model.num_timesteps, seconds=seconds)
            rows.append(row | evaluate(model, task, 10**6 + 1000 * seed + 20 * len(rows)))
            start = get_processor_time() - seconds
        return True

    model.learn(step_count, ConvertCallback(record))
    return rows


def find_first_scores(runs, score):
    """By seed, the step and the seconds of the first evaluation at `score`. Both are infinite if there is none."""
    first = runs[runs["return"] >= score].groupby("seed")[["step", "seconds"]].first()
    return first.reindex(runs["seed"].unique()).fillna(float("inf"))


def summarize(results):
    rows = []
    for task, runs in results.groupby("task", sort=False):
        _, step_count, score, _ = TASKS[task]
        final, first = runs.groupby("seed").last(), find_first_scores(runs, score)
        returns = format_values(final["return"])
        if "costly_share" in final and final["costly_share"].notna().all():
            returns += "; costly: " + ", ".join(f"{share:.1%}" for share in final["costly_share"])
        reached = f"{first['step'].median() / 1000:g}k, {first['seconds'].median():.0f} s".replace("infk, inf s", "never")
        rows.append(
            [task, f"{step_count // 1000}k", score, f"{(final['return'] >= score).sum()} of {len(final)}", returns, reached]
        )
    return format_markdown_table(["task", "steps", "score", "seeds at the score", "final return", "first reached"], rows)


if __name__ == "__main__":
    print(summarize(run_benchmark("defaults", __doc__, run_task, TASKS, seed_count=5)))
