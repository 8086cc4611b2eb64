import multiprocessing
import random
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import BOX, MaskedEnv, RandomObservationEnv, StepCallback, get_weights, make_small_model
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_rac import RAC, Checkpoint
from sb3_rac.wrappers import RememberResetState

CASES = {
    "discrete": (RandomObservationEnv, {}),
    "masked": (MaskedEnv, dict(regularizer="cos")),
    "pendulum": (lambda: gym.make("Pendulum-v1", max_episode_steps=10), dict(train_freq=7, gradient_steps=3)),
    "plain": (lambda: RandomObservationEnv(BOX), dict(fast_update=False, learning_rate=lambda remaining: 1e-3 * remaining)),
    "gsde": (lambda: RandomObservationEnv(BOX), dict(use_sde=True, train_freq=7)),
    "action noise": (
        lambda: RandomObservationEnv(BOX),
        dict(action_noise=OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2))),
    ),
    "normalized": (lambda: VecNormalize(make_vec_env(lambda: RandomObservationEnv(BOX), 2)), {}),
    "stacked": (lambda: VecFrameStack(VecNormalize(make_vec_env(RandomObservationEnv)), 2), {}),
    "subprocess": (
        lambda: make_vec_env(
            RandomObservationEnv,
            2,
            wrapper_class=RememberResetState,
            vec_env_cls=SubprocVecEnv,
            vec_env_kwargs=dict(start_method="fork"),
        ),
        {},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_stopping_at_an_episodes_end_changes_no_bit(case):
    env, kwargs = CASES[case]
    uninterrupted = make_small_model(env(), **kwargs).learn(140)
    make_small_model(env(), **kwargs).learn(
        140, [Checkpoint("run.zip", 10**6), StepCallback(lambda model: model.num_timesteps < 60)]
    )
    torch.rand(3), np.random.rand(3)
    resumed = RAC.resume("run.zip", env())
    assert resumed.num_timesteps == 140 and torch.equal(get_weights(resumed), get_weights(uninterrupted))
    assert RAC.load("run.zip").num_timesteps == 140


def test_no_stored_transition_spans_a_break():
    class CountingEnv(RandomObservationEnv):
        def observe(self, space):
            return np.full(3, self.t / 100, np.float32)

    stop = StepCallback(lambda model: model.num_timesteps not in (25, 33))
    model = (
        make_small_model(CountingEnv(), n_steps=3, gamma=0.5)
        .learn(60, stop)
        .learn(35, [Checkpoint("run.zip"), stop], reset_num_timesteps=False)
    )
    assert model.replay_buffer.size() == 33
    batch = RAC.resume("run.zip", CountingEnv()).replay_buffer.sample(2000)
    steps_taken = (batch.next_observations - batch.observations)[:, :1] * 100
    torch.testing.assert_close(steps_taken, -batch.discounts.log2())


@pytest.mark.parametrize(("with_replay", "updates"), [(True, 30), (False, 14)])
def test_a_loaded_model_repeats_no_warm_up(with_replay, updates):
    model = make_small_model(RandomObservationEnv(), learning_starts=100, exploration_eps=0, learning_rate=0).learn(110)
    model.actor.action_net.bias.data[2] = 50
    model.save("model")
    model.save_replay_buffer("replay")
    loaded = RAC.load("model", env := RandomObservationEnv())
    if with_replay:
        loaded.load_replay_buffer("replay")
    assert loaded.learn(30)._n_updates == 10 + updates and set(map(int, env.actions)) == {2}


def test_a_diverged_model_never_replaces_a_checkpoint():
    def corrupt_target(model):
        if model.num_timesteps == 40:
            model.critic_target.latent_q[0].weight.data.fill_(torch.nan)

    checkpoint = Checkpoint("run.zip", 10)
    with pytest.raises(ValueError, match="diverged"):
        make_small_model(RandomObservationEnv()).learn(100, [checkpoint, StepCallback(corrupt_target)])
    checkpoint.on_training_end()  # as the zoo does
    assert RAC.load("run.zip").num_timesteps == 30


def test_resuming_refuses_what_would_not_be_the_same_run():
    model = make_small_model(VecNormalize(make_vec_env(RandomObservationEnv))).learn(30, Checkpoint("run.zip"))
    with pytest.raises(ValueError, match="VecNormalize"):
        RAC.resume("run.zip", RandomObservationEnv())
    model.save("model")
    with pytest.raises(ValueError, match="not a checkpoint"):
        RAC.resume("model", model.env)


def train_until_killed(started):
    if Path("run.zip").exists():
        RAC.resume("run.zip", RandomObservationEnv(), 10**9, callback=StepCallback(lambda model: started.set()))


def test_killed_at_twenty_random_moments_it_still_matches_an_uninterrupted_run():
    make_small_model(RandomObservationEnv()).learn(30, Checkpoint("run.zip", 10))
    context, rng = multiprocessing.get_context("fork"), random.Random(0)
    for _ in range(20):
        process = context.Process(target=train_until_killed, args=(started := context.Event(),))
        process.start()
        assert started.wait(60)
        time.sleep(rng.uniform(0, 0.15))
        process.kill()
        process.join()
    reached = RAC.load("run.zip").num_timesteps
    resumed = RAC.resume("run.zip", RandomObservationEnv(), reached + 10)
    assert reached > 30 and torch.equal(
        get_weights(resumed), get_weights(make_small_model(RandomObservationEnv()).learn(reached + 10))
    )
    assert list(Path().iterdir()) == [Path("run.zip")]
