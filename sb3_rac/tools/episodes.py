"""Running evaluation episodes, and measuring the sparsity of the policy at each step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_rac.networks.finite_actors import FiniteActor
from sb3_rac.rac import RAC


@dataclass(frozen=True)
class Step:
    """The policy in one state. Finite choices fill the first three optional fields, and a continuous part the last two."""

    zero_share: float
    """Of the legal choices; for a Box alone, of each dimension's range, averaged."""
    choices: np.ndarray | None = None
    """For each head, the index of its choice in `probabilities`."""
    probabilities: np.ndarray | None = None
    legal: np.ndarray | None = None
    entries: np.ndarray | None = None
    bounds: np.ndarray | None = None
    """(2, entries) in the env's units: the support, or for a Gaussian its central 95%."""


@dataclass(frozen=True)
class Episode:
    total_reward: float
    steps: list[Step]
    """Empty unless the model is a RAC."""


def run_episodes(
    model: BaseAlgorithm, env: VecEnv, episode_count: int, deterministic: bool, max_steps: int = 108_000
) -> Iterator[Episode]:
    """Run one env. Its Monitor defines the returns and episode boundaries, so losing an Atari life does not end an episode."""
    obs: Any = env.reset()
    for _ in range(episode_count):
        steps, total_reward = [], 0.0
        for _ in range(max_steps):
            masks: Any = {"action_masks": get_action_masks(env)} if isinstance(model, MaskablePPO) else {}
            action, _ = model.predict(obs, deterministic=deterministic, **masks)
            if isinstance(model, RAC):
                steps.append(_describe_step(model, obs, action))
            obs, rewards, _, infos = env.step(action)
            total_reward += float(rewards[0])
            if "episode" in infos[0]:
                total_reward = float(infos[0]["episode"]["r"])
                break
        else:
            obs = env.reset()
        yield Episode(total_reward, steps)


def compute_mean_zero_share(episodes: list[Episode]) -> float:
    shares = [step.zero_share for episode in episodes for step in episode.steps]
    return float(np.mean(shares)) if shares else float("nan")


@torch.no_grad()
def _describe_step(model: RAC, observation: Any, action: np.ndarray) -> Step:
    actor, codec, fields = model.actor, model.actor.codec, {}
    obs, legal, _ = actor.prepare_input(observation)
    canonical = torch.as_tensor(codec.encode(action), device=actor.device)
    parameters, legal = actor.evaluate(obs, legal, canonical)
    if codec.continuous_size:
        box, entries = getattr(codec, "box", codec), canonical[:, -codec.continuous_size :]
        rows = box.decode_parts(torch.cat([entries, *actor.get_interval(parameters)]).cpu().numpy())[0].reshape(3, -1)
        fields = {"entries": rows[0], "bounds": rows[1:]}
    if not isinstance(actor, FiniteActor):
        return Step(actor.compute_zero_share(parameters).item(), **fields)
    by_head = actor.compute_probabilities(parameters[0], legal)
    legal = torch.ones_like(by_head, dtype=torch.bool) if legal is None else legal
    probabilities, is_legal = (codec.remove_padding(each)[0].cpu().numpy() for each in (by_head, legal))
    choices = torch.searchsorted(codec.output_indices, codec.to_output_indices(canonical)[0]).cpu().numpy()
    return Step(float(np.mean(probabilities[is_legal] == 0)) * model.is_sparse, choices, probabilities, is_legal, **fields)
