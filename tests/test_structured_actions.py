"""Autoregressive heads, masks that tie dimensions together, and hybrid and binned actions."""

import itertools
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    BOX,
    HYBRID,
    IMAGE,
    MaskedEnv,
    RandomObservationEnv,
    StepCallback,
    forbid_repeats,
    get_weights,
    make_small_model,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_rac import RAC, Checkpoint
from sb3_rac.__main__ import main
from sb3_rac.envs import DispatchEnv
from sb3_rac.export import export_onnx
from sb3_rac.objectives.returns import compute_chain_returns
from sb3_rac.tabular import Mdp
from sb3_rac.wrappers import ObserveActionMask

CONSTANT, ONE = spaces.Box(1, 1, (1,)), np.ones(1, np.float32)
NESTED = spaces.Dict(
    b=spaces.Tuple([spaces.MultiBinary(2), spaces.Box(0, np.float64([[1, 0]]), dtype=np.float64)]),
    a=spaces.Discrete(3, start=-1),
    c=BOX,
)
BINNED = dict(policy_kwargs=dict(distribution="binned"))
MODELS = {
    "autoregressive": (spaces.MultiDiscrete([[7, 8], [5, 1]], start=[[1, 0], [-2, 4]]), {}),
    "conditional mask": (spaces.MultiDiscrete([4] * 3), dict(conditional_mask=forbid_repeats)),
    "hybrid": (HYBRID, {}),
    "nested": (NESTED, dict(regularizer="shannon")),
    "finite tuple": (spaces.Tuple([spaces.Discrete(2), spaces.MultiDiscrete([2, 3])]), {}),
    "box dict": (spaces.Dict(a=BOX, b=spaces.Box(0, 1, ())), {}),
    "binned": (spaces.Box(np.float32([0, 3, -5]), np.float32([1, 3, 5])), BINNED | dict(action_resolution=0.3)),
    "binned hybrid": (HYBRID, BINNED),
}


def make_bandit(space, reward):
    return RandomObservationEnv(space, CONSTANT, length=1, terminates=True, reward=reward)


def flatten_actions(space, actions):
    return np.array([spaces.flatten(space, action) for action in actions])


def test_chain_returns_are_the_monte_carlo_return_where_every_trace_is_one_and_the_values_are_exact():
    last, values = torch.rand(5), torch.rand(5, 4)
    torch.testing.assert_close(compute_chain_returns(last, values, values, torch.ones(5, 4)), last[:, None].expand(5, 4))
    torch.testing.assert_close(compute_chain_returns(last, values, values, torch.zeros(5, 4))[:, :3], values[:, 1:])


class TableEnv(gym.Env):
    observation_space, action_space = spaces.Discrete(3), spaces.MultiDiscrete([3, 3])
    rng = np.random.default_rng(0)
    rewards, next_states = rng.random((3, 3, 3)), rng.integers(3, size=(3, 3, 3))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(3))
        return self.state, {}

    def step(self, action):
        reward, self.state = self.rewards[self.state, *action], int(self.next_states[self.state, *action])
        return self.state, reward, False, False, {}


@pytest.mark.parametrize("n_steps", [1, 3])
def test_an_autoregressive_policy_reaches_the_exact_optimum_of_the_expanded_mdp(n_steps):
    # States 0 to 2 choose the first dimension, and state 3 + 3s + a the second. The solver's discount is nearly 1, and
    # the task's is the probability of avoiding the absorbing state 12.
    gamma, transitions, rewards = 0.7, np.zeros((13, 3, 13)), np.zeros((13, 3))
    for state, first, second in itertools.product(range(3), repeat=3):
        inner = 3 + 3 * state + first
        transitions[state, first, inner], rewards[inner, second] = 1, TableEnv.rewards[state, first, second]
        transitions[inner, second, [TableEnv.next_states[state, first, second], 12]] = gamma, 1 - gamma
    transitions[12, :, 12] = 1
    mask = np.arange(3) < np.where(np.arange(13) < 12, 3, 1)[:, None]
    exact = Mdp(transitions, rewards, np.eye(13)[0], mask).solve(1 - 1e-4, "tsallis", 0.3).policy
    expected = exact[:3, :, None] * exact[3:12].reshape(3, 3, 3)
    assert 0.3 < np.mean(expected == 0) < 0.8

    settings = dict(ent_coef=0.3, gamma=gamma, n_steps=n_steps, learning_rate=lambda remaining: 2e-3 * remaining, seed=0)
    policy_kwargs = dict(autoregressive=True, net_arch=[48, 48])
    model = RAC("MlpPolicy", gym.wrappers.TimeLimit(TableEnv(), 10), policy_kwargs=policy_kwargs, **settings).learn(2000)
    states, actions = np.arange(3).repeat(9), np.tile(list(itertools.product(range(3), repeat=2)), (3, 1))
    by_dimension = model.action_probabilities(states, actions=actions)
    learned = np.take_along_axis(by_dimension, actions + np.array([0, 3]), axis=1).prod(1).reshape(3, 3, 3)
    assert np.abs(learned - expected).sum((1, 2)).mean() / 2 < 0.05


@pytest.mark.parametrize("name", MODELS)
def test_a_model_acts_in_its_space_and_resumes_exactly(name):
    space, settings = MODELS[name]
    model = make_small_model(RandomObservationEnv(space), **settings).learn(60)
    stop = StepCallback(lambda model: model.num_timesteps < 40)
    make_small_model(RandomObservationEnv(space), **settings).learn(60, [Checkpoint("run.zip"), stop])
    assert torch.equal(get_weights(RAC.resume("run.zip", RandomObservationEnv(space))), get_weights(model))

    observations = np.random.default_rng(0).normal(size=(5, 3))
    assert all(space.contains(action) for action in (*model.predict(observations)[0], model.predict(observations[0])[0]))
    model.save("model.zip")
    model.policy.save("policy.pth")
    model.actor.save("actor.pth")
    expected = model.predict(observations, deterministic=True)[0]
    for loaded in (RAC.load("model.zip"), type(model.policy).load("policy.pth"), type(model.actor).load("actor.pth")):
        actions = loaded.predict(observations, deterministic=True)[0]
        np.testing.assert_array_equal(flatten_actions(space, actions), flatten_actions(space, expected))
    if model.actor.codec.kind != "finite":
        assert model.q_values(observations, expected).shape == (5,)
    if model.actor.codec.kind != "box":
        assert model.q_values(observations).shape == model.action_probabilities(observations).shape


@pytest.mark.parametrize("name", ["conditional mask", "nested", "binned hybrid"])
def test_export_gives_the_greedy_action(name):
    onnxruntime = pytest.importorskip("onnxruntime")
    space, settings = MODELS[name]
    model = make_small_model(RandomObservationEnv(space), **settings).learn(30)
    export_onnx(model, "policy.onnx")
    session, observations = onnxruntime.InferenceSession("policy.onnx"), np.random.default_rng(0).normal(size=(7, 3))
    *leaves, probabilities = session.run(None, {"obs": observations.astype(np.float32)})
    tree, expected = model.actor.codec.tree, model.predict(observations, deterministic=True)[0]
    expected_leaves = list(tree.split_parts(tree.flatten_actions(expected)).values()) if tree else [expected]
    for leaf, expected_leaf in zip(leaves, expected_leaves, strict=True):
        np.testing.assert_allclose(leaf, expected_leaf, atol=1e-5)
    np.testing.assert_allclose(probabilities, model.action_probabilities(observations), atol=2e-3)


@pytest.mark.parametrize("name", ["conditional mask", "nested", "box dict", "binned"])
def test_inspect_describes_each_part(name, capsys, monkeypatch):
    space, settings = MODELS[name]
    monkeypatch.setitem(
        gym.registry, "Structured-v0", gym.envs.registration.EnvSpec("Structured-v0", partial(RandomObservationEnv, space))
    )
    make_small_model("Structured-v0", **settings).learn(30).save("model.zip")
    main(["inspect", "model.zip", "--episodes", "1"])
    output = capsys.readouterr().out
    assert ("mean probability" in output) == (name != "box dict") and ("width" in output) == (name in ("nested", "box dict"))


class MaskedHybridEnv(RandomObservationEnv):
    def __init__(self):
        super().__init__(NESTED)

    def action_masks(self):
        return {"a": np.arange(3) != self.t % 3, "b": (np.array([1, 1, 0, 1]), None), "c": None}

    def step(self, action):
        assert action["a"] + 1 != self.t % 3 and action["b"][0][1] == 1
        return super().step(action)


@pytest.mark.parametrize("settings", [{}, BINNED])
@pytest.mark.parametrize("vec_env_class", [DummyVecEnv, SubprocVecEnv, gym.vector.SyncVectorEnv])
def test_masks_hold_on_the_finite_parts_of_a_hybrid_action(vec_env_class, settings):
    kwargs = dict(start_method="fork") if vec_env_class is SubprocVecEnv else {}
    env = vec_env_class([lambda: ObserveActionMask(MaskedHybridEnv())] * 2, **kwargs)
    model = make_small_model(env, exploration_eps=0.5, device="cpu", **settings).learn(60)
    assert np.isfinite(evaluate_policy(model, model.get_env(), 2, deterministic=False, warn=False)[0])
    env.close()


def test_a_conditional_mask_holds_in_warm_up_exploration_and_predict_beside_an_ordinary_one():
    class Env(RandomObservationEnv):
        def action_masks(self):
            return np.tile(np.arange(4) != self.t % 4, 3)

        def step(self, action):
            assert len({*action.tolist(), self.t % 4}) == 4
            return super().step(action)

    model = make_small_model(
        Env(spaces.MultiDiscrete([4] * 3)), conditional_mask=" helpers.forbid_repeats", exploration_eps=0.5
    )
    actions = model.learn(100).predict(np.zeros((200, 3)), action_masks=np.tile(np.arange(4) > 0, 3))[0]
    assert all(len({0, *action}) == 4 for action in actions.tolist())


def test_the_targets_leave_out_what_a_conditional_mask_forbids():
    env = make_bandit(spaces.MultiDiscrete([2, 2]), lambda action: 1.0)
    model = make_small_model(
        env, conditional_mask=partial(forbid_repeats, choices=(0, 1)), ent_coef=2.0, learning_rate=1e-2
    ).learn(400)
    np.testing.assert_allclose(model.q_values(ONE)[:2], 1, atol=0.1)  # a second legal choice would add a bonus of 0.5


def test_the_envs_own_conditional_mask_is_used_and_keeps_every_job():
    model = make_small_model("sb3_rac/Dispatch-v0").learn(100)
    assert model.conditional_mask is DispatchEnv.conditional_mask
    observations, actions = model.replay_buffer.observations[:100, 0], model.replay_buffer.actions[:100, 0]
    loads = ((actions[:, :, None] == np.arange(1, 5)) * observations[:, 4:9, None]).sum(1) + observations[:, :4]
    assert (loads <= DispatchEnv.CAPACITIES).all() and (loads == DispatchEnv.CAPACITIES).any()


def test_a_prefix_with_no_continuation_is_named():
    model = make_small_model(
        RandomObservationEnv(spaces.MultiDiscrete([2] * 3, start=[5] * 3)),
        conditional_mask=partial(forbid_repeats, choices=(5, 6)),
    )
    for call in (partial(model.learn, 5), partial(model.predict, np.zeros(3))):
        with pytest.raises(ValueError, match=r"dimension 2 after the prefix \[(5, 6|6, 5)\]"):
            call()


class JointMaskEnv(RandomObservationEnv):
    def __init__(self, sizes, shape=-1):
        super().__init__(spaces.MultiDiscrete(sizes))
        self.shape = shape

    def action_masks(self):
        return (np.indices(self.action_space.nvec).sum(0) % 2 == self.t % 2).reshape(self.shape)

    def step(self, action):
        assert action.sum() % 2 == self.t % 2
        return super().step(action)


@pytest.mark.parametrize(
    ("sizes", "shape", "stack_size"), [((4, 4), -1, 1), ((4, 4), (4, 4), 2), ((3, 3), -1, 2), ((20, 20), -1, 1)]
)
def test_a_mask_by_combination_is_honored(sizes, shape, stack_size):
    env = VecFrameStack(make_vec_env(partial(JointMaskEnv, sizes, shape), wrapper_class=ObserveActionMask), stack_size)
    model = make_small_model(env, exploration_eps=0.5).learn(60)
    assert model.actor.codec.is_joint and model.actor.codec.joint_mask


def test_a_length_that_fits_both_layouts_is_read_by_dimension():
    stacked = VecFrameStack(make_vec_env(partial(MaskedEnv, spaces.MultiDiscrete([4, 4])), wrapper_class=ObserveActionMask), 2)
    for env in (stacked, MaskedEnv(spaces.MultiDiscrete([2, 2]))):
        assert not make_small_model(env).learn(40).actor.codec.joint_mask
    assert make_small_model(JointMaskEnv((2, 2)), policy_kwargs=dict(joint_mask=True)).learn(40).actor.codec.joint_mask


def test_predict_tells_one_joint_mask_from_a_batch_of_masks_by_dimension():
    model, observations = make_small_model(RandomObservationEnv(spaces.MultiDiscrete([4, 4]))), np.zeros((2, 3))
    mask = np.isin(np.arange(16), [1, 6, 11, 12])
    assert model.predict(observations, action_masks=mask.reshape(2, 8))[0].tolist() == [[1, 2], [3, 0]]
    for joint in (mask, mask.reshape(4, 4), np.stack([mask] * 2)):
        assert not model.action_probabilities(observations, joint)[:, ~mask].any()


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        (spaces.MultiBinary(129), {}, "limit of 128 dimensions.*factored=True"),
        (spaces.Box(-1, 1, (10**5,)), BINNED, "limit of 128 dimensions"),
        (spaces.MultiBinary(3), dict(conditional_mask=forbid_repeats, policy_kwargs=dict(factored=True)), "excludes"),
        (spaces.MultiBinary(3), dict(conditional_mask="helpers.missing"), "import path"),
        (
            spaces.MultiBinary(3),
            dict(conditional_mask=lambda obs, prefix: torch.ones(1, 5)),
            r"a \(1, 2\) tensor for dimension 0",
        ),
        (BOX, dict(conditional_mask=forbid_repeats), "needs finite actions"),
        (spaces.Discrete(3), BINNED, "distribution does not apply"),
        (HYBRID, dict(use_sde=True), "gSDE"),
        (HYBRID, dict(policy_kwargs=dict(factored=True)), "autoregressive"),
        (spaces.Tuple([spaces.Box(0, np.inf)]), {}, "finite lower and upper bound"),
        (spaces.Tuple([spaces.Text(3)]), {}, "not in Text"),
    ],
)
def test_an_unsupported_combination_is_refused(space, settings, message):
    with pytest.raises(ValueError, match=message):
        make_small_model(RandomObservationEnv(space), **settings).learn(1)


def test_a_conditional_mask_refuses_normalized_observations():
    with pytest.raises(ValueError, match="raw observations"):
        make_small_model(VecNormalize(make_vec_env("sb3_rac/Dispatch-v0")))


def test_an_autoregressive_head_learns_from_images():
    assert make_small_model(RandomObservationEnv(HYBRID, IMAGE), "CnnPolicy").learn(24)._n_updates == 4


def compute_two_mode_reward(action):
    return 1 if 0.5 < abs(action[0]) < 0.7 else -1


def test_a_binned_policy_keeps_both_modes_and_nothing_between():
    env = make_bandit(spaces.Box(-1, 1, (1,)), compute_two_mode_reward)
    actions = (
        make_small_model(env, learning_starts=200, learning_rate=5e-3, **BINNED).learn(900).predict(np.ones((5000, 1)))[0]
    )
    assert all(compute_two_mode_reward(action) == 1 for action in actions) and 0.2 < np.mean(actions > 0) < 0.8


def test_the_default_entropy_target_is_not_met_with_bad_actions():
    model = make_small_model(make_bandit(spaces.Discrete(20), lambda action: float(action == 3)), learning_rate=2e-2)
    with pytest.warns(UserWarning, match="upper bound of 0.5,") as caught:
        model.learn(1200, log_interval=None)
    assert len(caught) == 1 and model.action_probabilities(ONE)[3] == 1
    model.target_entropy = 1.0
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert model.learn(300).ent_coef_tensor > 1


def test_a_hybrid_policy_finds_the_choice_and_its_parameter():
    def compute_reward(action):
        return (action[0] == 1) - abs(action[1][0] - (action[0] - 0.5))

    env = make_bandit(spaces.Tuple([spaces.Discrete(3), spaces.Box(-2, 2, (1,))]), compute_reward)
    choice, parameter = make_small_model(env, learning_rate=5e-3, batch_size=64).learn(800).predict(ONE, deterministic=True)[0]
    assert choice == 1 and parameter[0] == pytest.approx(0.5, abs=0.2)
