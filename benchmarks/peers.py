"""Time to a score, against other libraries: python benchmarks/peers.py [TASK ...]

Each peer gets twice the median processor time that RAC took in results/defaults.csv, on one thread.
"""

from pathlib import Path

import pandas as pd
import torch
import yaml
from defaults import TASKS, evaluate, find_first_scores
from runs import RESULTS_DIRECTORY, format_values, get_processor_time, run_benchmark
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_rac.tools.formatting import format_markdown_table

PEERS = {"HalfCheetah-v4": ("SAC", "CrossQ"), "Hopper-v4": ("SAC", "CrossQ"), "LunarLander-v3": ("PPO", "DQN")}
EVALUATION_COUNT = 10


def get_rac_seconds(task):
    runs = pd.read_csv(RESULTS_DIRECTORY / "defaults.csv").query("task == @task")
    return find_first_scores(runs, TASKS[task][2])["seconds"].median()


def make_peer(task, seed, agent):
    """SBX with its own defaults, or SB3 with the zoo's settings."""
    if agent in ("SAC", "CrossQ"):
        import sbx

        return getattr(sbx, agent)("MlpPolicy", task, seed=seed), 1_000_000
    import rl_zoo3

    settings = yaml.safe_load((Path(rl_zoo3.__file__).parent / "hyperparams" / f"{agent.lower()}.yml").read_text())[task]
    env, step_count = make_vec_env(task, settings.pop("n_envs", 1), seed), settings.pop("n_timesteps")
    if "policy_kwargs" in settings:  # a Python expression in the zoo's file
        assert settings["policy_kwargs"] == "dict(net_arch=[256, 256])"
        settings["policy_kwargs"] = dict(net_arch=[256, 256])
    return rl_zoo3.ALGOS[agent.lower()](env=env, seed=seed, **settings), step_count


def run_task(task, seed, agent):
    if agent not in PEERS[task]:
        return []
    torch.set_num_threads(1)
    (model, step_count), time_limit, rows = make_peer(task, seed, agent), 2 * get_rac_seconds(task), []
    start = get_processor_time()

    def record(*_):
        nonlocal start
        seconds = get_processor_time() - start
        if seconds >= time_limit * (len(rows) + 1) / EVALUATION_COUNT:
            row = dict(task=task, agent=agent, seed=seed, step=model.num_timesteps, seconds=seconds)
            rows.append(row | evaluate(model, task, 10**6 + 1000 * seed + 20 * len(rows)))
            start = get_processor_time() - seconds
        return len(rows) < EVALUATION_COUNT

    model.learn(step_count, ConvertCallback(record))
    return rows


if __name__ == "__main__":
    results, table = run_benchmark("peers", __doc__, run_task, PEERS, ["SAC", "CrossQ", "PPO", "DQN"]), []
    for (task, agent), runs in results.groupby(["task", "agent"]):
        by_seed = runs.groupby("seed")
        cells = [format_values(by_seed[column].max()) for column in ("seconds", "step", "return")]
        table.append([task, TASKS[task][2], f"{get_rac_seconds(task):.0f}", agent, *cells])
    print(format_markdown_table(["task", "score", "RAC, s", "peer", "its seconds", "its steps", "its best return"], table))
