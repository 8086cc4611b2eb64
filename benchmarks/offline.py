"""Learning from logs, against the logging policy, behavior cloning and CQL: python benchmarks/offline.py [TASK ...]

CQL is d3rlpy's, which pins an old Gymnasium: pip install --no-deps d3rlpy && pip install gym structlog colorama
dataclasses-json scikit-learn narwhals h5py. Every learner gets the same number of updates, except RAC-short, with a third.
"""

import logging
from collections import defaultdict
from functools import partial

import gymnasium as gym
import joblib
import numpy as np
import torch
from runs import format_values, get_processor_time, run_benchmark
from tasks import InventoryEnv, evaluate_inventory_policy

from sb3_rac import RAC
from sb3_rac.tools.code_digest import compute_code_digest
from sb3_rac.tools.formatting import format_markdown_table

ORDER_COUNT, REORDER_POINT, ORDER_UP_TO = 21, 8, 25
# The transitions, the updates, and the share of random actions or the return at which the logging agent stops training.
TASKS = {
    "inventory-rule": (10_000, 6000, 0.0),
    "inventory-noisy": (10_000, 6000, 0.3),
    "LunarLander-rule": (10_000, 4000, 0.0),
    "LunarLander-noisy": (10_000, 4000, 0.3),
    "CartPole-rule": (10_000, 4000, 0.0),
    "CartPole-noisy": (10_000, 4000, 0.7),
    "Pendulum-v1": (10_000, 3000, -800),
    "Hopper-v4": (30_000, 4000, 1400),
}
EPISODE_COUNTS, FINE_TUNING_STEP_COUNT = defaultdict(lambda: 20, {"Pendulum-v1": 50, "Hopper-v4": 10}), 1000
CONTROLLERS = {
    "LunarLander": lambda env, observation: gym.envs.box2d.lunar_lander.heuristic(env, observation),
    "CartPole": lambda env, observation: int(observation @ [0.02, 0.05, 1, 0.5] > 0),
}


def make_env(task):
    name = task.partition("-")[0]
    return InventoryEnv(ORDER_COUNT) if name == "inventory" else gym.make(name if name in CONTROLLERS else task)


def compute_rule_probabilities(random_share, observations, masks):
    """At or below the reorder point, order up to a level."""
    stock = np.rint(observations[:, 0] / 100).astype(int)
    orders = np.where(stock <= REORDER_POINT, np.minimum(ORDER_UP_TO - stock, ORDER_COUNT - 1), 0)
    return (1 - random_share) * np.eye(ORDER_COUNT)[orders] + random_share * masks / masks.sum(1, keepdims=True)


def run_episodes(task, select_action, seed):
    """Yields the rows of each episode, as the arguments of `add_transitions`."""
    env = make_env(task)
    observation, rows = env.reset(seed=seed)[0], []
    get_masks = (lambda: [env.action_masks()]) if task.startswith("inventory") else list
    while True:
        masks = get_masks()
        action = select_action(observation, *masks)
        next_observation, reward, terminated, truncated, _ = env.step(action)
        rows.append((observation, action, reward, next_observation, terminated, truncated, *masks, *get_masks()))
        observation = next_observation
        if terminated or truncated:
            yield rows
            observation, rows = env.reset()[0], []


def compute_mean_return(task, select_action, episode_count):
    episodes = run_episodes(task, select_action, 10**6)
    return np.mean([sum(row[2] for row in next(episodes)) for _ in range(episode_count)])


def evaluate(task, policy):
    """`policy` gives probabilities for the inventory, which is evaluated exactly, and otherwise actions."""
    if task.startswith("inventory"):
        return dict(zip(("return", "costly_share"), evaluate_inventory_policy(policy, ORDER_COUNT), strict=True))
    return {"return": compute_mean_return(task, policy, EPISODE_COUNTS[task])}


def make_rac_policy(task, model, deterministic=True):
    return (
        model.action_probabilities
        if task.startswith("inventory")
        else lambda obs: model.predict(obs, None, None, deterministic)[0]
    )


@joblib.Memory("runs/offline/agents", verbose=0).cache
def train_logging_agent(task, score):
    """The weights of one agent for all seeds, stopped when its sampled policy first reaches `score`."""
    model = RAC("MlpPolicy", task, seed=100, fast_update=task == "Hopper-v4")
    while compute_mean_return(task, make_rac_policy(task, model, deterministic=False), EPISODE_COUNTS[task] // 3) < score:
        model.learn(200, reset_num_timesteps=False)
    return model.policy.state_dict()


@joblib.Memory(f"runs/offline/{compute_code_digest('tasks', 'offline')}", verbose=0).cache
def collect_log(task, seed):
    """The columns of the log, and the evaluation of the policy that wrote it."""
    row_count, _, setting = TASKS[task]
    env, rng, controller = make_env(task), np.random.default_rng(seed), CONTROLLERS.get(task.partition("-")[0])
    if controller:

        def select_action(observation):
            return rng.integers(env.action_space.n) if rng.random() < setting else controller(env, observation)

        policy = select_action
    elif task.startswith("inventory"):
        policy = partial(compute_rule_probabilities, setting)

        def select_action(observation, mask):
            return rng.choice(ORDER_COUNT, p=policy(observation[None], mask[None])[0])
    else:
        weights, model = train_logging_agent(task, setting), RAC("MlpPolicy", task, seed=seed)
        model.policy.load_state_dict(weights)
        policy = select_action = make_rac_policy(task, model, deterministic=False)
    rows, episodes = [], run_episodes(task, select_action, seed)
    while len(rows) < row_count:
        rows += next(episodes)
    return [np.array(column) for column in zip(*rows, strict=True)], evaluate(task, policy)


def clone_behavior(task, log, update_count):
    observations, actions = (torch.tensor(column, dtype=torch.float32) for column in log[:2])
    mean, std, high = observations.mean(0), observations.std(0), torch.tensor(make_env(task).action_space.high)
    nn = torch.nn
    layers = nn.Sequential(
        nn.Linear(len(mean), 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, len(high)), nn.Tanh()
    )
    optimizer = torch.optim.Adam(layers.parameters(), 1e-3)
    for rows in torch.randint(len(actions), (update_count, 256)):
        optimizer.zero_grad()
        nn.functional.mse_loss(layers((observations[rows] - mean) / std), actions[rows] / high).backward()
        optimizer.step()
    return lambda obs: (high * layers((torch.tensor(obs, dtype=torch.float32) - mean) / std)).detach().numpy()


def train_cql(task, log, update_count, seed):
    """d3rlpy's defaults, with its scalers. It takes no masks, so they are applied to its Q values afterwards."""
    import d3rlpy
    import structlog

    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    d3rlpy.seed(seed)
    observations, actions, rewards, _, terminated, truncated = log[:6]
    scalers, action_count = d3rlpy.preprocessing, int(getattr(make_env(task).action_space, "n", 0))
    options = dict(
        observation_scaler=scalers.StandardObservationScaler(), reward_scaler=scalers.MultiplyRewardScaler(1 / rewards.std())
    )
    if action_count:  # its default interval, meant for Atari, is longer than the run
        model = d3rlpy.algos.DiscreteCQLConfig(target_update_interval=100, learning_rate=1e-3, **options).create()
    else:
        model = d3rlpy.algos.CQLConfig(action_scaler=scalers.MinMaxActionScaler(), **options).create()
    dataset = d3rlpy.dataset.MDPDataset(
        np.float32(observations),
        actions,
        np.float32(rewards),
        terminated,
        truncated & ~terminated,
        action_size=action_count or None,
    )
    model.fit(dataset, update_count, update_count, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)

    def get_probabilities(observations, masks):
        values = [model.predict_value(observations, np.full(len(observations), order)) for order in range(ORDER_COUNT)]
        return np.eye(ORDER_COUNT)[np.where(masks, np.transpose(values), -np.inf).argmax(1)]

    return get_probabilities if task.startswith("inventory") else lambda obs: model.predict(np.float32(obs[None]))[0]


def run_task(task, seed, agent, overrides=None):
    torch.set_num_threads(1)
    if agent == "cloning" and isinstance(make_env(task).action_space, gym.spaces.Discrete):
        return []
    (log, logged), update_count, row = collect_log(task, seed), TASKS[task][1], dict(task=task, agent=agent, seed=seed)
    if agent == "logging":
        return [row | logged]
    torch.manual_seed(seed)
    start = get_processor_time()
    if agent.startswith("RAC"):
        model = RAC("MlpPolicy", make_env(task), seed=seed, **overrides or {})
        model.add_transitions(*log)
        policy = make_rac_policy(task, model.learn_offline(update_count // 3 if agent == "RAC-short" else update_count))
    else:
        policy = clone_behavior(task, log, update_count) if agent == "cloning" else train_cql(task, log, update_count, seed)
    row |= {"seconds": get_processor_time() - start} | evaluate(task, policy)
    if agent == "RAC":
        model.learn(FINE_TUNING_STEP_COUNT)
        row["fine_tuned"] = evaluate(task, policy)["return"]
    return [row]


if __name__ == "__main__":
    results = run_benchmark("offline", __doc__, run_task, TASKS, ["logging", "RAC", "RAC-short", "cloning", "CQL"])
    columns = [column for column in ("return", "costly_share", "fine_tuned", "seconds") if column in results]
    groups = results.sort_values("seed").groupby(["task", "agent"])
    table = [[*key, *(format_values(runs[column].dropna()) for column in columns)] for key, runs in groups]
    print(format_markdown_table(["task", "agent", *columns], table))
