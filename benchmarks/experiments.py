"""The small studies in the manual: python benchmarks/experiments.py NAME

Each run is cached in runs/experiments under a digest of the code, so a study can be stopped and started again.
"""

import argparse
import itertools

import joblib
import numpy as np
import torch
from gymnasium.wrappers import TimeLimit
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked
from scipy import optimize, stats
from stable_baselines3.common.env_util import make_vec_env
from tasks import OffersEnv

from sb3_rac import RAC
from sb3_rac.tabular import MdpEnv, random_mdp, ruinous_mdp
from sb3_rac.tools.code_digest import compute_code_digest
from sb3_rac.tools.formatting import format_markdown_table

FAMILIES, SEEDS = ("shannon", "tsallis", "cos", "exp"), range(3)
cache = joblib.Memory(f"runs/experiments/{compute_code_digest('experiments', 'tasks')}", verbose=0).cache


def print_table(header, function, *axes):
    combinations = list(itertools.product(*axes))
    rows = joblib.Parallel(ARGS.n_jobs)(joblib.delayed(run_on_one_thread)(function, *each) for each in combinations)
    print(format_markdown_table(header, [[*each, *row] for each, row in zip(combinations, rows, strict=True)]))


def run_on_one_thread(function, *arguments):
    torch.set_num_threads(1)
    return function(*arguments)


@cache
def distance_to_optimum(regularizer, horizon, seed):
    mdp = random_mdp(12, 6, horizon=horizon, seed=seed + 1)
    ent_coef = {"shannon": 0.15, "tsallis": 0.5, "cos": 0.3, "exp": 0.2}[regularizer]
    exact = mdp.solve(0.9, regularizer, ent_coef)
    model = RAC("MlpPolicy", TimeLimit(MdpEnv(mdp), 100), regularizer=regularizer, ent_coef=ent_coef, gamma=0.9, seed=seed)
    learned = model.learn(15_000).action_probabilities(np.arange(12))
    distance, agreement = np.abs(learned - exact.policy).sum(1).mean() / 2, np.mean((learned == 0) == (exact.policy == 0))
    return ent_coef, f"{exact.sparsity:.2f}", f"{distance:.3f}", f"{agreement:.0%}"


def optimum():
    header = ["regularizer", "horizon", "seed", "λ", "exact δ", "total variation", "zeros agree"]
    print_table(header, distance_to_optimum, FAMILIES, [None, 3], [0])


def at_equal_entropy(nats, regularizer):
    """Exact, on the default ruinous MDP: λ is set so that the optimum has this mean Shannon entropy."""
    mdp = ruinous_mdp()

    def excess(log_ent_coef):
        return stats.entropy(mdp.solve(0.9, regularizer, np.exp(log_ent_coef)).policy, axis=1).mean() - nats

    ent_coef = np.exp(optimize.brentq(excess, -8, 10))
    policy = mdp.solve(0.9, regularizer, ent_coef).policy
    return f"{ent_coef:.3g}", f"{mdp.expected_return(policy, 0.9):.3f}", f"{(policy * (mdp.R < 0)).sum(1).mean():.2g}"


@cache
def learned_at_equal_entropy(nats, regularizer, seed):
    mdp = ruinous_mdp()
    model = RAC(
        "MlpPolicy", "sb3_rac/RuinousMDP-v0", regularizer=regularizer, target_entropy=nats, gamma=0.9, n_steps=1, seed=seed
    )
    policy = model.learn(10_000).action_probabilities(np.arange(12))
    entropy = stats.entropy(policy, axis=1).mean()
    return f"{entropy:.2f}", f"{mdp.expected_return(policy, 0.9):.3f}", f"{(policy * (mdp.R < 0)).sum(1).mean():.2g}"


def ruinous():
    print_table(["nats", "regularizer", "λ", "return", "ruinous"], at_equal_entropy, [2.0, 2.8, 3.1], FAMILIES[:3])
    print_table(
        ["nats", "regularizer", "seed", "its nats", "return", "ruinous"], learned_at_equal_entropy, [3.1], FAMILIES[:2], SEEDS
    )


@cache
def train_maskable_ppo(hidden_end, seed):
    model, curve = MaskablePPO("MlpPolicy", OffersEnv(hidden_end), seed=seed), []
    for _ in range(10):
        model.learn(10_240, reset_num_timesteps=False)
        curve.append(f"{evaluate_masked(model, make_vec_env(OffersEnv, 20, seed=999), 400)[0]:.1f}")
    return model.num_timesteps, " ".join(curve)


def masks():
    """The peer for the offers tasks of defaults.py."""
    header = ["hidden end", "seed", "steps", "return at each tenth"]
    print_table(header, train_maskable_ppo, [False], SEEDS)
    print_table(header, train_maskable_ppo, [True], [0])


if __name__ == "__main__":
    studies = {study.__name__: study for study in (optimum, ruinous, masks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=studies)
    parser.add_argument("--n-jobs", type=int, default=-1)
    ARGS = parser.parse_args()
    studies[ARGS.name]()
