"""Spaces, keywords and logs, as a user of SB3 meets them."""

import threading

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from helpers import (
    BOX,
    FAMILIES,
    IMAGE,
    VECTOR,
    MaskedEnv,
    RandomObservationEnv,
    SquareRootRegularizer,
    StepCallback,
    get_weights,
    make_small_model,
)
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.logger import configure
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_rac import RAC
from sb3_rac.networks.extractors import CompactCNN

SPACES = [
    spaces.Discrete(1),
    spaces.Discrete(4, start=-7),
    spaces.Discrete(3000),
    spaces.MultiDiscrete([3]),
    spaces.MultiDiscrete([[2, 3], [1, 4]], start=[[5, -1], [0, 2]], dtype=np.int32),
    spaces.MultiDiscrete([50, 2, 9], start=[1, 1, 1]),
    spaces.MultiBinary(3),
    spaces.MultiBinary([3]),
    spaces.MultiBinary([4, 20]),
    spaces.Box(-0.1, 0.7, (2, 3), np.float64),
    spaces.Box(np.array([0, 2, -3], np.float32), np.array([0.3, 2, 1e30], np.float32)),
    spaces.Box(-1, 1, ()),
]


@pytest.mark.parametrize("space", SPACES, ids=lambda space: str(space)[:30])
def test_every_action_is_in_the_space(space):
    model = make_small_model(make_vec_env(lambda: RandomObservationEnv(space, reward=lambda action: 1.0), 2)).learn(60)
    model.save("model")
    loaded = RAC.load("model")
    loaded.actor.output_layer.bias.data.normal_(0, 50)  # to the very ends
    for deterministic in (True, False):
        assert space.contains(loaded.predict(VECTOR.sample(), deterministic=deterministic)[0])
        batch = loaded.predict(np.zeros((5, 3)), deterministic=deterministic)[0]
        assert batch.shape == (5, *space.shape) and all(space.contains(np.asarray(action)) for action in batch)


@pytest.mark.parametrize(
    ("space", "kwargs", "message"),
    [
        (spaces.Box(0, 5, (2,), np.int64), {}, "MultiDiscrete"),
        (spaces.Box(1, 1, (2,)), {}, "low < high"),
        (spaces.Sequence(BOX), {}, "ActionWrapper"),
        (spaces.MultiDiscrete([11] * 30), dict(policy_kwargs=dict(factored=False)), "factored=True"),
        (spaces.Discrete(3), dict(use_sde=True), "continuous"),
        (spaces.Discrete(3), dict(action_noise=OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))), "exploration_eps"),
        (spaces.Discrete(3), dict(target_entropy=1.2), "cannot be reached"),
        (spaces.Discrete(3), dict(target_entropy=-1), "cannot be reached"),
        (spaces.Discrete(3), dict(target_entropy="auto_1.5"), "cannot be reached"),
        (BOX, dict(target_entropy=2), "cannot be reached"),
        (BOX, dict(use_sde=True, policy_kwargs=dict(distribution="bounded")), "Gaussian"),
        (BOX, dict(policy_kwargs=dict(distribution="gausian")), "Did you mean"),
        (BOX, dict(policy="MlpPolcy"), "Did you mean"),
        (BOX, dict(n_steps=3, replay_buffer_class=ReplayBuffer), "n_steps=3"),
    ],
)
def test_unsupported_spaces_and_options_are_refused_at_construction(space, kwargs, message):
    with pytest.raises(ValueError, match=message):
        make_small_model(RandomObservationEnv(space), **kwargs)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *dict(gamma=1.1, tau=-0.1, batch_size=0, buffer_size=2.5, learning_rate=-1, n_steps=0, policy_delay=0).items(),
        *dict(
            exploration_eps=2, action_resolution=0, ent_coef=-1, pessimism="high", train_freq=0, fast_update="maybe"
        ).items(),
        ("actor_widening", 0.5),
        ("gamma", float("nan")),
        ("ent_coef", "automatic"),
        ("ent_coef", "auto_0"),
    ],
)
def test_a_setting_out_of_range_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        make_small_model(RandomObservationEnv(), **{name: value})


def test_values_as_typed_equal_their_canonical_form():
    clean = make_small_model(
        RandomObservationEnv(),
        learning_rate=1e-2,
        buffer_size=1000,
        tau=0.05,
        ent_coef="auto_0.1",
        train_freq=(2, "step"),
        regularizer="cos",
    )
    typed = make_small_model(
        RandomObservationEnv(),
        " mlppolicy",
        learning_rate="1e-2",
        buffer_size=1e3,
        tau="5e-2",
        ent_coef=" Auto_1e-1",
        train_freq=[2, "Step"],
        regularizer=" COS ",
    )
    assert torch.equal(get_weights(clean.learn(50)), get_weights(typed.learn(5e1)))


@pytest.mark.parametrize(
    "kwargs",
    [dict(learning_rate=0), dict(ent_coef=0), dict(gamma=1, n_steps=5), dict(gradient_steps=-1, train_freq=(1, "episode"))],
)
@pytest.mark.parametrize("space", [spaces.Discrete(3), BOX])
def test_settings_at_their_limits_train(space, kwargs):
    model = make_small_model(RandomObservationEnv(space), **kwargs).learn(50)
    assert model._n_updates == 30 and get_weights(model).isfinite().all()


@pytest.mark.parametrize("regularizer", [*FAMILIES, "min(cos, 3*tsallis)", SquareRootRegularizer()])
@pytest.mark.parametrize("space", [spaces.Discrete(5), BOX])
def test_logs(regularizer, space):
    model = make_small_model(RandomObservationEnv(space), regularizer=regularizer)
    model.set_logger(configure("log", ["csv"]))
    model.learn(80)
    last = pd.read_csv("log/progress.csv").iloc[-1]
    keys = [
        "actor_loss",
        "critic_loss",
        "ent_coef",
        "ent_coef_loss",
        "entropy",
        "target_entropy",
        "n_updates",
        "learning_rate",
        "zero_share",
    ]
    assert np.isfinite(last[[f"train/{key}" for key in keys]].to_numpy(float)).all()
    assert last["train/target_entropy"] == pytest.approx(model.target_entropy)
    assert model.is_sparse == (regularizer != "shannon")


@pytest.mark.parametrize("regularizer", FAMILIES)
@pytest.mark.parametrize("space", [spaces.Discrete(4), BOX])
def test_the_logged_zero_share_is_that_of_the_policy(regularizer, space):
    model = make_small_model(RandomObservationEnv(space), regularizer=regularizer, learning_rate=0, policy_delay=1).learn(20)
    for parameter in model.actor.parameters():
        parameter.data.zero_()
    if space is BOX:
        model.actor.log_std.bias.data.fill_(-1)
        expected = 1 - np.tanh(np.sqrt(5) / np.e)
    else:
        model.actor.action_net.bias.data[0] = -200  # a softmax underflows here, which is not a zero of the policy
        expected = 0.25
    model.train(1)
    assert model.logger.name_to_value["train/zero_share"] == pytest.approx(expected * (regularizer != "shannon"))


def test_probabilities_and_values_have_their_documented_shapes():
    one, batch = VECTOR.sample(), np.zeros((4, 3))
    for space, factored, width in [
        (spaces.Discrete(5), None, 5),
        (spaces.MultiDiscrete([2, 3]), False, 6),
        (spaces.MultiDiscrete([2, 3]), True, 5),
    ]:
        model = make_small_model(RandomObservationEnv(space), policy_kwargs=dict(factored=factored))
        assert model.action_probabilities(one).shape == model.q_values(one).shape == (width,)
        assert model.action_probabilities(batch).shape == model.q_values(batch).shape == (4, width)
        assert model.action_probabilities(one).sum() == pytest.approx(2 if factored else 1)
    model = make_small_model(RandomObservationEnv(BOX)).learn(40)
    inputs = torch.zeros(4, 3, device=model.device), torch.full((4, 2), 0.5, device=model.device)
    expected = torch.stack(model.critic(*inputs)).mean(0)[:, 0].cpu()
    np.testing.assert_allclose(model.q_values(batch, np.ones((4, 2))), expected.detach())
    with pytest.raises(ValueError, match="finite actions"):
        model.action_probabilities(one)


def test_exploration_happens_in_training_only():
    for eps, taken in [(0, {0}), (0.5, {0, 1, 2})]:
        env = RandomObservationEnv()
        model = make_small_model(env, exploration_eps=eps, learning_starts=0, learning_rate=0)
        model.actor.action_net.bias.data[0] = 50
        model.learn(60)
        assert {int(action) for action in env.actions} == taken
        assert not model.predict(np.zeros((200, 3)))[0].any()


@pytest.mark.parametrize(
    "kwargs",
    [
        dict(use_sde=True, sde_sample_freq=4, use_sde_at_warmup=True),
        dict(action_noise=OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2))),
        dict(optimize_memory_usage=True),
        dict(replay_buffer_class=ReplayBuffer),
        dict(replay_buffer_class=NStepReplayBuffer, replay_buffer_kwargs=dict(n_steps=2)),
        dict(learning_rate=lambda remaining: 1e-3 * remaining),
    ],
    ids=lambda kwargs: next(iter(kwargs)),
)
def test_sac_options_train_save_and_continue(kwargs):
    model = make_small_model(make_vec_env(lambda: RandomObservationEnv(BOX), 2), **kwargs)
    before = get_weights(model)
    model.learn(60).learn(20).save("model")
    assert not torch.equal(before, get_weights(model))
    assert RAC.load("model", make_vec_env(lambda: RandomObservationEnv(BOX), 2)).learn(40)._n_updates > model._n_updates


@pytest.mark.parametrize("continuous", [True, False])
def test_her(continuous):
    env = BitFlippingEnv(4, continuous=continuous, max_steps=4)
    model = make_small_model(env, "MultiInputPolicy", replay_buffer_class=HerReplayBuffer).learn(60)
    assert model.n_steps == 1 and model._n_updates == 40


@pytest.mark.parametrize(
    ("policy", "space"),
    [("CnnPolicy", IMAGE), ("CompactCnnPolicy", IMAGE), ("MultiInputPolicy", spaces.Dict(image=IMAGE, vector=VECTOR))],
)
@pytest.mark.parametrize("action_space", [spaces.Discrete(3), BOX])
def test_images_train_their_extractor_and_the_policy_saves_alone(policy, space, action_space):
    model = make_small_model(RandomObservationEnv(action_space, space), policy)
    before = torch.nn.utils.parameters_to_vector(model.critic.features_extractor.parameters()).clone()
    model.learn(25)
    assert not torch.equal(before, torch.nn.utils.parameters_to_vector(model.critic.features_extractor.parameters()))
    obs = space.sample()
    for part in (model.policy, model.actor):
        part.save("part.pt")
        np.testing.assert_array_equal(
            type(part).load("part.pt").predict(obs, deterministic=True)[0], model.predict(obs, deterministic=True)[0]
        )


def test_the_compact_extractor_sees_every_pixel_of_an_atari_frame():
    torch.manual_seed(0)
    frame = torch.rand(1, 4, 84, 84, requires_grad=True)
    CompactCNN(spaces.Box(0, 255, (4, 84, 84), np.uint8))(frame).sum().backward()
    assert frame.grad.count_nonzero() == frame.numel()


def test_the_compact_extractor_refuses_a_vector():
    with pytest.raises(ValueError, match="images of at least 23 pixels"):
        make_small_model(RandomObservationEnv(), "CompactCnnPolicy")


@pytest.mark.parametrize(("side", "extractor"), [(7, "FlattenExtractor"), (23, "CompactCNN"), (36, "NatureCNN")])
def test_cnn_policy_reads_images_of_any_size(side, extractor):
    model = RAC("CnnPolicy", RandomObservationEnv(observation_space=spaces.Box(0, 255, (side, side, 3), np.uint8)))
    assert type(model.actor.features_extractor).__name__ == extractor and model.learn(102)._n_updates == 2


@pytest.mark.parametrize(("dueling", "scale"), [(True, 0.05), ("1", 0.05), (0.3, 0.3), (" 3e-1", 0.3)])
def test_dueling_adds_a_shared_value_to_scaled_advantages_and_is_saved(dueling, scale):
    make_small_model(RandomObservationEnv(spaces.Discrete(3)), policy_kwargs=dict(dueling=dueling, advantage_learning=0)).save(
        "model"
    )
    model, obs = RAC.load("model", device="cpu"), VECTOR.sample()
    outputs = (
        model.critic.output_layer(model.critic.latent_q(torch.as_tensor(obs).expand(2, 1, 3))).detach().numpy().mean((0, 1))
    )
    np.testing.assert_allclose(model.q_values(obs), outputs[3] + scale * outputs[:3], atol=1e-6)


@pytest.mark.parametrize("dueling", [-0.1, 1.0, 2, "often"])
def test_a_dueling_scale_out_of_range_is_refused(dueling):
    with pytest.raises(ValueError, match="dueling must be True, False or a scale between 0 and 1"):
        make_small_model(RandomObservationEnv(spaces.Discrete(3)), policy_kwargs=dict(dueling=dueling))


def test_logged_losses_are_in_units_of_reward_even_if_the_critics_unit_has_grown_since():
    model = make_small_model(RandomObservationEnv(BOX), policy_delay=1).learn(30)
    before = model._trainer.get_metrics()
    model.critic.value_scale.mul_(8)
    assert model._trainer.get_metrics() == before and before["critic_loss"] > 0


@pytest.mark.parametrize(
    ("space", "extractor"), [(VECTOR, "FlattenExtractor"), (IMAGE, "NatureCNN"), (spaces.Dict(a=VECTOR), "CombinedExtractor")]
)
@pytest.mark.parametrize("env", [RandomObservationEnv, MaskedEnv])
def test_the_automatic_policy_suits_the_observations(space, extractor, env):
    model = make_small_model(env(observation_space=space), "AutoPolicy").learn(22)
    assert type(model.actor.features_extractor).__name__ == extractor


def test_replay_holds_raw_observations_unless_frames_are_stacked_after_normalizing():
    def env():
        return VecNormalize(make_vec_env(lambda: RandomObservationEnv(BOX, spaces.Box(100, 101, (3,))), 2))

    raw = make_small_model(env()).learn(100).replay_buffer
    assert raw.observations[:50].min() >= 100 and raw.next_observations[:50].min() >= 99.99
    model = make_small_model(VecFrameStack(env(), 2)).learn(100)
    assert model.replay_buffer.sample(50).observations.abs().max() <= 10


def test_the_callers_dictionaries_are_not_modified():
    policy_kwargs, buffer_kwargs = dict(net_arch=[8], features_extractor_kwargs={}), dict(n_steps=2)
    RAC("MlpPolicy", RandomObservationEnv(), policy_kwargs=policy_kwargs, replay_buffer_kwargs=buffer_kwargs)
    assert (policy_kwargs, buffer_kwargs) == (dict(net_arch=[8], features_extractor_kwargs={}), dict(n_steps=2))


@pytest.mark.parametrize("space", [spaces.Discrete(3), BOX])
def test_a_seed_fixes_the_run_even_with_evaluation_and_other_threads(space):
    alone = get_weights(make_small_model(RandomObservationEnv(space)).learn(200))
    evaluating = EvalCallback(make_vec_env(lambda: RandomObservationEnv(space)), eval_freq=30, deterministic=False, verbose=0)
    models = [make_small_model(RandomObservationEnv(space)), make_small_model(RandomObservationEnv(space))]
    threads = [
        threading.Thread(target=model.learn, args=(200, callback))
        for model, callback in zip(models, (evaluating, None), strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(torch.equal(alone, get_weights(model)) for model in models)
    assert not torch.equal(alone, get_weights(make_small_model(RandomObservationEnv(space), seed=1).learn(200)))


def test_a_run_on_two_threads_is_reproducible_and_restores_the_thread_count():
    torch.set_num_threads(2)
    seen, kwargs = set(), dict(batch_size=128, policy_kwargs=dict(net_arch=[256, 256]))
    runs = [
        make_small_model(RandomObservationEnv(BOX), **kwargs).learn(
            70, StepCallback(lambda model: seen.add(torch.get_num_threads()))
        )
        for _ in range(2)
    ]
    assert seen == {2} and torch.equal(*map(get_weights, runs))


class NonFiniteStepWrapper(gym.Wrapper):
    def __init__(self, env, field, value):
        super().__init__(env)
        self.field, self.value, self.steps = field, value, 0

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        self.steps += 1
        if self.steps == (30 if self.field == "final observation" else 35):
            obs, reward = (obs, self.value) if self.field == "reward" else (obs | {"b": obs["b"] * self.value}, reward)
        return obs, reward, *rest


@pytest.mark.parametrize("field", ["reward", "observation", "final observation"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_step_is_named_and_kept_out(field, value):
    model = make_small_model(
        NonFiniteStepWrapper(RandomObservationEnv(BOX, spaces.Dict(a=VECTOR, b=VECTOR)), field, value), "MultiInputPolicy"
    )
    with pytest.raises(ValueError, match=rf"step 3[05], env 0, .*RandomObservationEnv.* NaN or infinite {field}( 'b')?\."):
        model.learn(100)
    assert get_weights(model).isfinite().all() and model.replay_buffer.size() == model.num_timesteps - 1
    assert get_weights(model.learn(20, reset_num_timesteps=False)).isfinite().all()


@pytest.mark.parametrize("regularizer", ["tsallis", "cos"])
@pytest.mark.parametrize("space", [spaces.Discrete(3), BOX])
def test_divergence_is_a_value_error_and_never_reaches_the_env(space, regularizer):
    model = make_small_model(
        RandomObservationEnv(space),
        regularizer=regularizer,
        learning_rate=1e12,
        policy_kwargs=dict(optimizer_class=torch.optim.SGD, layer_norm=False),
    )
    with pytest.raises(ValueError, match="diverged"):
        model.learn(500)
