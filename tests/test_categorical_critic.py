"""The categorical critic, its BatchNorm and its unit weights, against closed forms and torch's own layers."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import BOX, GoalEnv, RandomObservationEnv, make_small_model
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_rac import RAC
from sb3_rac.networks.layers import EnsembleBatchNorm
from sb3_rac.objectives import losses

ATOMS = torch.linspace(-5, 5, 21)


def test_the_projection_equals_the_triangular_kernel():
    points, masses = 4 * torch.randn(30, 9), torch.rand(30, 9).softmax(1)
    kernel = (1 - (points.clamp(-5, 5)[..., None] - ATOMS).abs() / 0.5).relu()
    torch.testing.assert_close(losses.project_onto_atoms(points, masses, ATOMS), (masses[..., None] * kernel).sum(1))


def test_smoothing_keeps_the_mean_inside_the_support():
    returns = torch.linspace(-3.5, 3.5, 100)
    torch.testing.assert_close(losses.smooth_over_atoms(returns, ATOMS) @ ATOMS, returns, atol=1e-3, rtol=0)


@pytest.mark.parametrize("pessimism", [0, 0.3, 1])
def test_the_combined_distribution_has_the_combined_mean(pessimism):
    distributions = torch.randn(3, 10, 21).softmax(2)
    distributions[1, 0] = distributions[2, 0] = distributions[0, 0]
    combined = losses.combine_distributions(distributions, distributions @ ATOMS, pessimism)
    torch.testing.assert_close(combined @ ATOMS, losses.combine_critics(distributions @ ATOMS, pessimism))
    torch.testing.assert_close(combined.sum(1), torch.ones(10))


def test_batch_norm_equals_torchs_for_each_member():
    ensemble, inputs = EnsembleBatchNorm(2, 4), 3 * torch.randn(2, 500, 4) + 1
    outputs = ensemble(inputs, True), ensemble(inputs)
    for member in range(2):
        layer = nn.BatchNorm1d(4, momentum=ensemble.momentum)
        expected = layer(inputs[member]), layer.eval()(inputs[member])
        torch.testing.assert_close([each[member] for each in outputs], list(expected), atol=1e-4, rtol=1e-3)


def test_hidden_weights_keep_length_one():
    model = make_small_model(RandomObservationEnv(BOX), learning_rate=0.1, policy_kwargs=dict(net_arch=[8, 6])).learn(30)
    for layer in (*model.actor.latent_pi[::3], *model.critic.latent_q[::3]):
        torch.testing.assert_close(lengths := layer.weight.norm(dim=1), torch.ones_like(lengths))


@pytest.mark.parametrize("space", [BOX, spaces.Discrete(3)])
def test_q_is_the_discounted_sum_in_units_of_reward(space):
    env = RandomObservationEnv(space, reward=lambda action: -300.0)
    settings = dict(gamma=0.5, learning_rate=1e-2, batch_size=64, policy_kwargs=dict(n_atoms=51))
    model = make_small_model(env, **settings).learn(600)
    np.testing.assert_allclose(model.q_values(np.zeros(3), np.zeros(2) if space is BOX else None), -600, rtol=0.05)


def test_the_support_holds_the_bonus_of_a_fixed_temperature():
    env = RandomObservationEnv(spaces.Discrete(4), reward=lambda action: 0.01)
    settings = dict(regularizer="shannon", ent_coef=1.0, gamma=0.5, learning_rate=1e-2, policy_kwargs=dict(n_atoms=51))
    np.testing.assert_allclose(make_small_model(env, **settings).learn(800).q_values(np.zeros(3)), 0.02 + np.log(4), rtol=0.1)


def test_the_support_follows_normalized_rewards():
    env = VecNormalize(make_vec_env(lambda: RandomObservationEnv(BOX, reward=lambda action: 1e4 * action[0])))
    assert 0.1 < make_small_model(env).learn(100).critic.value_scale < 10


@pytest.mark.parametrize(
    "settings",
    [
        dict(ent_coef=0.1),
        dict(replay_buffer_class=HerReplayBuffer),
        dict(policy_kwargs=dict(layer_norm=False)),
        dict(policy_kwargs=dict(n_atoms=0)),
    ],
)
def test_what_rules_out_atoms_selects_the_defaults_of_scalar_critics(settings):
    model = RAC("AutoPolicy", GoalEnv(), **settings)
    policy = model.policy
    assert model.tau == 0.01
    assert (policy.n_atoms, policy.batch_norm, policy.normalize_weights) == (0, False, False)


@pytest.mark.parametrize(
    ("space", "policy_kwargs"),
    [
        (BOX, dict(n_atoms=1)),
        (BOX, dict(normalize_weights=True, layer_norm=False)),
        (spaces.Discrete(2), dict(batch_norm=True)),
        (spaces.MultiBinary(2), dict(n_atoms=11, factored=True)),
        (spaces.MultiBinary(9), dict(n_atoms=11)),
        (spaces.Discrete(2), dict(advantage_learning=0.5, n_atoms=11)),
        (spaces.Discrete(2), dict(advantage_learning=1)),
        (BOX, dict(advantage_learning=0.5, n_atoms=0)),
    ],
)
def test_an_option_that_does_not_apply_is_refused_by_name(space, policy_kwargs):
    with pytest.raises(ValueError, match=next(iter(policy_kwargs))):
        make_small_model(RandomObservationEnv(space), policy_kwargs=policy_kwargs)
