"""Interacting dimensions, hybrid and binned actions, and dispatching: python benchmarks/structured.py [TASK ...]"""

import gymnasium as gym
import numpy as np
import torch
from runs import format_values, get_processor_time, run_benchmark
from sb3_contrib import MaskablePPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from tasks import BANDITS, BanditEnv

from sb3_rac import RAC
from sb3_rac.envs import DispatchEnv
from sb3_rac.tools.formatting import format_markdown_table

# The steps and RAC's settings. MaskablePPO takes five times the steps.
TASKS = {
    "assignment": (10_000, dict(target_entropy=6)),
    "hybrid": (5000, {}),
    "two-modes": (4000, dict(policy_kwargs=dict(distribution="binned"))),
    "dispatch": (20_000, {}),
}
EVALUATION_COUNT, SAMPLE_COUNT, DISPATCH_EPISODE_COUNT = 5, 10_000, 200


def evaluate_bandit(model, task):
    observations = np.random.default_rng(0).uniform(-1, 1, (SAMPLE_COUNT, 1)).astype(np.float32)
    greedy, sampled = (model.predict(observations, deterministic=flag)[0] for flag in (True, False))
    greedy_rewards, rewards = (np.array(list(map(BANDITS[task][1], observations[:, 0], each))) for each in (greedy, sampled))
    with torch.no_grad():
        entropy = -model.actor.action_log_prob(torch.from_numpy(observations))[1].mean().item()
    row = {"return": greedy_rewards.mean(), "bad_share": np.mean(rewards == -1), "entropy": entropy}
    return row | ({"positive_share": np.mean(sampled > 0)} if task == "two-modes" else {})


def get_independent_masks(observations):
    """All that a mask by dimension can say: where each job would fit alone."""
    fits = observations[:, None, :4] + observations[:, 4:9, None] <= DispatchEnv.CAPACITIES
    return np.concatenate([np.ones_like(fits[..., :1]), fits], axis=2).reshape(len(observations), -1)


def get_current_masks(env):
    env = env.unwrapped
    return get_independent_masks(np.concatenate([env.queues, env.sizes])[None])[0]


def dispatch_greedily(observation):
    """By falling value per unit of size, each job goes to the cheapest machine where it fits and pays."""
    queues, sizes, values = np.split(observation.astype(float), [4, 9])
    action = np.zeros(len(sizes), int)
    for job in np.argsort(-values / sizes):
        is_useful = (queues + sizes[job] <= DispatchEnv.CAPACITIES) & (values[job] > sizes[job] * np.array(DispatchEnv.PRICES))
        if is_useful.any():
            action[job] = 1 + is_useful.argmax()
            queues[is_useful.argmax()] += sizes[job]
    return action


def evaluate_dispatch(select_actions):
    env = make_vec_env("sb3_rac/Dispatch-v0", DISPATCH_EPISODE_COUNT, seed=10**6)
    observations, total = env.reset(), 0
    for _ in range(20):
        observations, rewards, _, _ = env.step(select_actions(observations))
        total += rewards.mean()
    return {"return": total}


def run_task(task, seed, agent, overrides=None):
    torch.set_num_threads(1)
    (step_count, settings), rows = TASKS[task], []
    if agent != "RAC" and task != "dispatch":
        return []
    if agent == "heuristic":
        result = evaluate_dispatch(lambda observations: np.array(list(map(dispatch_greedily, observations))))
        return [] if seed else [dict(task=task, agent=agent, seed=seed, step=0, seconds=0) | result]
    env = gym.make("sb3_rac/Dispatch-v0") if task == "dispatch" else BanditEnv(*BANDITS[task])
    if agent == "RAC":
        model = RAC("MlpPolicy", env, seed=seed, **settings | (overrides or {}))
    else:
        model, step_count = MaskablePPO("MlpPolicy", ActionMasker(env, get_current_masks), seed=seed), 5 * step_count

    def select_actions(observations):
        masks = None if agent == "RAC" else get_independent_masks(observations)
        return model.predict(observations, deterministic=True, action_masks=masks)[0]

    def record(*_):
        if model.num_timesteps % (step_count // EVALUATION_COUNT) == 0:
            row = dict(task=task, agent=agent, seed=seed, step=model.num_timesteps, seconds=get_processor_time() - start)
            rows.append(row | (evaluate_dispatch(select_actions) if task == "dispatch" else evaluate_bandit(model, task)))
        return True

    start = get_processor_time()
    model.learn(step_count, ConvertCallback(record))
    return rows


if __name__ == "__main__":
    results = run_benchmark("structured", __doc__, run_task, TASKS, ["RAC", "MaskablePPO", "heuristic"])
    columns = ["step", "seconds", "return", "bad_share", "entropy", "positive_share"]
    table = [
        [*key, *(format_values(runs.groupby("seed").last()[column].dropna()) for column in columns)]
        for key, runs in results.groupby(["task", "agent"])
    ]
    print(format_markdown_table(["task", "agent", *columns], table))
