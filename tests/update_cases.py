"""Envs and settings that between them reach every branch of the update."""

import functools

import numpy as np
import torch
from gymnasium import spaces
from helpers import BOX, HYBRID, IMAGE, VECTOR, MaskedEnv, RandomObservationEnv, SquareRootRegularizer, forbid_repeats
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn


class BatchNormExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 5)
        self.layers = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.BatchNorm1d(5))

    def forward(self, obs):
        return self.layers(obs)


CASES = {
    "box": (RandomObservationEnv, BOX, {}),
    "no hidden layer": (RandomObservationEnv, BOX, dict(policy_kwargs=dict(net_arch=[], n_critics=1))),
    "uneven": (
        RandomObservationEnv,
        BOX,
        dict(pessimism=0.5, policy_kwargs=dict(net_arch=dict(pi=[8], qf=[9, 7]), n_critics=3)),
    ),
    "gsde": (RandomObservationEnv, BOX, dict(use_sde=True, policy_kwargs=dict(log_std_init=-1, clip_mean=0.2))),
    "gsde unclipped": (RandomObservationEnv, BOX, dict(use_sde=True, policy_delay=1, policy_kwargs=dict(clip_mean=0))),
    "discrete": (RandomObservationEnv, spaces.Discrete(5), dict(regularizer="cos", policy_delay=2)),
    "dueling": (RandomObservationEnv, spaces.Discrete(30), {}),
    "dueling scale": (RandomObservationEnv, spaces.Discrete(4), dict(policy_kwargs=dict(dueling=0.3))),
    "masked heads": (MaskedEnv, spaces.MultiDiscrete([3, 5]), dict(policy_kwargs=dict(factored=True))),
    "masked joint": (MaskedEnv, spaces.MultiBinary(3), dict(target_entropy=0.5, quiet_actor_target=False)),
    "scalar box": (RandomObservationEnv, BOX, dict(n_steps=3, policy_kwargs=dict(n_atoms=0, batch_norm=False))),
    "categorical": (RandomObservationEnv, spaces.Discrete(4), dict(policy_kwargs=dict(n_atoms=21))),
    "masked chain": (MaskedEnv, spaces.MultiDiscrete([3, 5]), dict(policy_kwargs=dict(autoregressive=True))),
    "conditional mask": (RandomObservationEnv, spaces.MultiDiscrete([4] * 3), dict(conditional_mask=forbid_repeats)),
    "hybrid": (RandomObservationEnv, HYBRID, {}),
    "binned": (
        RandomObservationEnv,
        BOX,
        dict(n_steps=1, quiet_actor_target=False, policy_kwargs=dict(distribution="binned")),
    ),
    "sb3 buffer": (RandomObservationEnv, spaces.MultiDiscrete([2, 3]), dict(replay_buffer_class=ReplayBuffer, ent_coef=0.1)),
    "flat image": (
        functools.partial(RandomObservationEnv, observation_space=spaces.Box(0, 255, (1, 4, 4), np.uint8)),
        BOX,
        {},
    ),
    "float64 grid": (
        functools.partial(RandomObservationEnv, observation_space=spaces.Box(-1, 1, (2, 3), np.float64)),
        BOX,
        {},
    ),
    "counts": (functools.partial(RandomObservationEnv, observation_space=spaces.MultiDiscrete([2, 3])), BOX, {}),
    "adamw": (RandomObservationEnv, BOX, dict(policy_kwargs=dict(optimizer_class=torch.optim.AdamW))),
    "weight decay": (RandomObservationEnv, BOX, dict(policy_kwargs=dict(optimizer_kwargs=dict(weight_decay=0.1, eps=1e-3)))),
    "target interval": (
        RandomObservationEnv,
        spaces.Discrete(3),
        dict(target_update_interval=2, regularizer=SquareRootRegularizer()),
    ),
    # Before the critics' own BatchNorm, this extractor's last bias would have only rounding errors as its gradient.
    "batch norm": (
        RandomObservationEnv,
        BOX,
        dict(policy_kwargs=dict(batch_norm=False, features_extractor_class=BatchNormExtractor)),
    ),
    "shared": (
        RandomObservationEnv,
        BOX,
        dict(policy_kwargs=dict(batch_norm=False, features_extractor_class=BatchNormExtractor, share_features_extractor=True)),
    ),
    "cnn": (functools.partial(RandomObservationEnv, observation_space=IMAGE), spaces.Discrete(3), dict(policy="CnnPolicy")),
    "compact cnn": (
        functools.partial(RandomObservationEnv, observation_space=spaces.Box(0, 255, (24, 30, 3), np.uint8)),
        BOX,
        dict(policy="CompactCnnPolicy"),
    ),
    "dict": (
        functools.partial(RandomObservationEnv, observation_space=spaces.Dict(a=VECTOR, b=spaces.Discrete(4))),
        BOX,
        dict(policy="MultiInputPolicy"),
    ),
    **{
        kind.__name__: (RandomObservationEnv, BOX, dict(policy_kwargs=dict(activation_fn=kind)))
        for kind in (nn.GELU, nn.PReLU)
    },
}
