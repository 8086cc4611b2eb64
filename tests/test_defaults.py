"""With nothing set, the learned policy is right on tasks whose optimum is known."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import BOX, MaskedEnv, RandomObservationEnv, StepCallback, make_small_model
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_rac import RAC
from sb3_rac.defaults import get_defaults
from sb3_rac.networks.normalizer import ObservationNormalizer
from sb3_rac.tabular import ruinous_mdp


class CorridorEnv(gym.Env):
    """Five steps of action 0 earn 1. Any other action terminates, and earns 0.6 in the first state."""

    observation_space, action_space = spaces.Discrete(5), spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(5))
        return self.state, {}

    def step(self, action):
        if action == 0 and self.state < 4:
            self.state += 1
            return self.state, 0.0, False, False, {}
        return self.state, 1.0 if action == 0 else 0.6 * (self.state == 0), True, False, {}


class ContextualBanditEnv(gym.Env):
    def __init__(self, action_space, compute_reward, scale=1):
        self.action_space, self.compute_reward, self.scale = action_space, compute_reward, scale
        self.observation_space = spaces.Box(-scale, scale, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.context = self.np_random.uniform(-1, 1)
        return np.float32([self.scale * self.context]), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(self.compute_reward(self.context, action)), True, False, {}


def test_exploration_does_not_bias_multi_step_returns():
    model = RAC("MlpPolicy", CorridorEnv(), exploration_eps=0.4, seed=0).learn(2000)
    assert model.n_steps > 4 and model.q_values(0)[:2] == pytest.approx([0.99**4, 0.6], abs=0.06)


@pytest.mark.parametrize("learning_starts", [400, 50], ids=["before training", "while training"])
def test_an_outlier_that_has_left_replay_has_no_lasting_effect(learning_starts):
    outliers = [-1e6]
    env = ContextualBanditEnv(spaces.Discrete(4), lambda x, action: outliers.pop() if outliers else action == int(2 * x + 2))
    model = RAC("MlpPolicy", env, seed=0, buffer_size=300, learning_starts=learning_starts, n_steps=1).learn(1500)
    contexts = np.float32([[-0.75], [-0.25], [0.25], [0.75]])
    assert model.action_probabilities(contexts).diagonal().mean() > 0.8
    np.testing.assert_allclose(model.q_values(contexts).diagonal(), 1, atol=0.25)


@pytest.mark.parametrize("space", [spaces.Discrete(3), BOX])
def test_the_unit_of_the_observations_does_not_matter(space):
    def train(scale):
        model = make_small_model(ContextualBanditEnv(space, lambda x, action: -np.square(action - x).sum(), scale)).learn(20)
        model.train(1)  # the first statistics
        return model.learn(80)

    torch.testing.assert_close(*(list(train(scale).actor.parameters()) for scale in (2, 2048)), atol=1e-4, rtol=0)


def test_added_transitions_train_like_collected_ones():
    model, obs = RAC("MlpPolicy", RandomObservationEnv(spaces.Discrete(2)), seed=0, n_steps=1), np.zeros((1, 3), np.float32)
    for index in range(200):
        model.replay_buffer.add(obs, obs, np.array([index % 2]), np.array([1000.0 * (index % 2)]), np.array([True]), [{}])
    model.train(gradient_steps=800)
    np.testing.assert_allclose(model.q_values(obs[0]), [0, 1000], atol=100)


def test_advantage_learning_amplifies_small_gaps_of_each_head_and_keeps_the_values():
    rewards, env = np.array([[1, 0.99, 0.5], [0, 0, 0.005]]), RandomObservationEnv(spaces.MultiDiscrete([3, 3]))
    policy_kwargs = dict(factored=True, dueling=False, advantage_learning=0.7, net_arch=[], optimizer_class=torch.optim.SGD)
    model = RAC("MlpPolicy", env, seed=0, n_steps=1, learning_rate=0.5, policy_kwargs=policy_kwargs)
    actions, observations = np.indices((3, 3)).reshape(2, -1).T, np.zeros((9, 3), np.float32)
    model.add_transitions(observations, actions, rewards[[0, 1], actions].sum(1), observations, np.ones(9, bool))
    model.train(400)
    np.testing.assert_allclose(np.diff(model.q_values(observations[0]).reshape(2, 3)), np.diff(rewards), atol=1e-4)
    outputs = (model.critic.output_layer.bias.mean((0, 1)) * model.critic.value_scale).detach().numpy().reshape(2, 3)
    amplified_gaps = [outputs[0, 0] - outputs[0, 1], outputs[1, 2] - outputs[1, 0]]
    np.testing.assert_allclose(amplified_gaps, np.array([0.01, 0.005]) / (1 - 0.7), atol=1e-4)


def test_bonuses_that_exceed_the_rewards_do_not_hide_ruinous_actions():
    mdp, states = ruinous_mdp(), np.arange(12)
    model = RAC(
        "MlpPolicy", "sb3_rac/RuinousMDP-v0", target_entropy=3.1, gamma=0.9, n_steps=1, seed=0, fast_update=False
    ).learn(3000)
    assert model.q_values(states).mean() > 30  # the rewards alone sum to at most 10
    assert (model.action_probabilities(states) * (mdp.R < 0)).sum(1).mean() < 0.08


def test_a_model_loaded_without_replay_keeps_its_value_scale():
    make_small_model(RandomObservationEnv(reward=lambda action: 100.0)).learn(200).save("model")
    loaded = RAC.load("model", RandomObservationEnv(reward=lambda action: 0.01))
    scale = loaded.critic.value_scale.clone()
    assert loaded.learn(100).critic.value_scale == scale > 1


def test_the_normalizer_equals_numpy_and_bounds_rare_and_constant_features():
    rng = np.random.default_rng(0)
    columns = [rng.uniform(900, 1100, 1000), np.full(1000, 7.0), np.arange(1000) == 500, rng.random(1000)]
    data, normalizer = np.stack(columns, axis=1), ObservationNormalizer(spaces.Box(0, np.float32([2000, 9, 9, 1])))
    for chunk in np.split(data, [1, 40, 700]):
        normalizer.update(chunk)
    standardized, constant, rare, indicator = normalizer(torch.tensor(data)).numpy().T
    np.testing.assert_allclose(standardized, (columns[0] - columns[0].mean()) / columns[0].std(), atol=1e-4)
    assert not constant.any() and rare.max() == pytest.approx(5) and np.array_equal(indicator, np.float32(columns[3]))


@pytest.mark.parametrize("outlier_rows", [[3], [500], range(0, 1000, 110)], ids=["first batch", "later", "repeated"])
def test_outliers_among_the_observations_do_not_flatten_their_feature(outlier_rows):
    clean, normalizer = np.random.default_rng(0).normal(5, 2, (1000, 1)), ObservationNormalizer(spaces.Box(-1e6, 1e6, (1,)))
    data = clean.copy()
    data[outlier_rows] = -1e6
    for chunk in np.split(data, [100, 132, 700]):
        normalizer.update(chunk)
    expected = [*(np.array([3, 7]) - clean.mean()) / clean.std(), -10]
    np.testing.assert_allclose(normalizer(torch.tensor([[3.0], [7.0], [-1e6]])).flatten(), expected, atol=0.1)


def test_a_burst_of_large_values_after_faint_noise_sets_the_scale():
    normalizer, noise = ObservationNormalizer(spaces.Box(-9, 9, (1,))), np.random.default_rng(0).normal(0, 1e-7, (300, 1))
    normalizer.update(noise)
    normalizer.update(np.concatenate([noise, np.linspace(0, 4, 10)[:, None]]))
    np.testing.assert_allclose(normalizer(torch.tensor([[0.0], [2.0], [4.0]])).flatten(), [0, 2.5, 5], atol=0.1)


def test_observations_that_are_already_normalized_are_left_as_they_are():
    assert make_small_model(MaskedEnv()).policy.normalize_observations
    assert not make_small_model(VecNormalize(make_vec_env(RandomObservationEnv))).policy.normalize_observations


def test_a_small_grid_gets_the_defaults_of_vectors():
    grid, vector = (
        RAC("AutoPolicy", RandomObservationEnv(observation_space=spaces.Box(0, 255, shape, np.uint8)))
        for shape in ((7, 7, 3), (147,))
    )
    assert (grid.learning_rate, grid.n_steps) == (vector.learning_rate, vector.n_steps)
    assert grid.policy.get_architecture() == vector.policy.get_architecture()


def test_the_defaults_change_gradually_with_the_number_of_actions():
    models = [RAC("MlpPolicy", RandomObservationEnv(spaces.Discrete(count))) for count in range(15, 40)]
    for values in zip(
        *((each.learning_rate, each.tau, each.exploration_eps, each.policy.dueling) for each in models), strict=True
    ):
        assert np.abs(np.diff(np.log(values))).max() < 0.1


def test_a_constant_reward_with_a_time_limit_reaches_its_infinite_horizon_value():
    env = RandomObservationEnv(BOX, spaces.Discrete(4), length=8, reward=lambda action: 1.0)
    policy_kwargs = dict(net_arch=[64], n_critics=1)
    model = RAC("MlpPolicy", env, gamma=0.98, tau=0.5, learning_rate=0.01, policy_kwargs=policy_kwargs, seed=0).learn(500)
    assert model.q_values(0, model.predict(0, deterministic=True)[0]) == pytest.approx(50, abs=1)


@pytest.mark.parametrize(
    ("dimension_count", "given", "total_timesteps", "expected"),
    [
        (1, None, 10**6, 100),
        (3, None, 10**6, 2000),
        (17, None, 10**6, 5000),
        (17, None, 4000, 400),
        (17, None, 50, 100),
        (17, 5000, 4000, 5000),
    ],
)
def test_the_default_warm_up_follows_the_dimensions_and_the_first_run(dimension_count, given, total_timesteps, expected):
    env, stop = RandomObservationEnv(spaces.Box(-1, 1, (dimension_count,))), StepCallback(lambda model: False)
    RAC("MlpPolicy", env, learning_starts=given).save("model")
    model = RAC.load("model", env).learn(total_timesteps, stop)
    assert model.learning_starts == expected == model.learn(10**7, stop).learning_starts


@pytest.mark.parametrize(
    ("observation_space", "given", "total_timesteps", "expected"),
    [
        (spaces.Discrete(50), None, 10**6, 3750),
        (spaces.Discrete(5000), None, 10**6, 50_000),
        (spaces.Discrete(50), None, 500, 300),
        (spaces.Discrete(50), 5000, 500, 5000),
        (spaces.MultiDiscrete([4, 6]), None, 10**6, 750),
        (spaces.Box(-1, 1, (3,)), None, 10**6, 0),
    ],
)
def test_the_default_exploration_decay_follows_the_states_and_the_first_run(
    observation_space, given, total_timesteps, expected
):
    env, stop = RandomObservationEnv(spaces.Discrete(3), observation_space), StepCallback(lambda model: False)
    RAC("MlpPolicy", env, exploration_decay_steps=given).save("model")
    model = RAC.load("model", env).learn(total_timesteps, stop)
    assert model.exploration_decay_steps == expected == model.learn(10**7, stop).exploration_decay_steps


@pytest.mark.parametrize("mask_space", [spaces.MultiBinary(3), spaces.Box(0, 1, (3,))])
def test_the_mask_does_not_affect_the_defaults(mask_space):
    codec, states = make_small_model(RandomObservationEnv(spaces.Discrete(3))).actor.codec, spaces.Discrete(50)
    assert get_defaults(spaces.Dict(obs=states, action_mask=mask_space), codec) == get_defaults(states, codec)


def test_only_the_default_learning_rate_decays():
    def get_rate(model):
        model._n_updates, model.fast_update = 6000, False
        return model.learn(21).critic.optimizer.param_groups[0]["lr"]

    model = make_small_model(RandomObservationEnv())
    assert 3e-4 <= get_rate(model) <= model.learning_rate / 2
    model.save("model")
    assert get_rate(RAC.load("model", RandomObservationEnv())) <= model.learning_rate / 2
    assert get_rate(RAC.load("model", RandomObservationEnv(), learning_rate=2e-3)) == 2e-3
    model.learning_rate = 2e-3
    assert get_rate(model) == get_rate(make_small_model(RandomObservationEnv(), learning_rate=2e-3)) == 2e-3


@pytest.mark.parametrize(("action_count", "expected"), [(4, 0), (5, 100), (20, 1600), (1000, 50_000)])
def test_the_default_exploration_decay_grows_with_the_actions(action_count, expected):
    model = RAC("MlpPolicy", RandomObservationEnv(spaces.Discrete(action_count)))
    assert model.learn(10**6, StepCallback(lambda model: False)).exploration_decay_steps == expected
