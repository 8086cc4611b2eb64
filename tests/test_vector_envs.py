"""Training in a `gymnasium.vector.VectorEnv`."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import BOX, MaskedEnv, RandomObservationEnv, StepCallback, make_small_model
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_rac import RAC
from sb3_rac.wrappers import ObserveActionMask


class CounterEnv(gym.Env):
    """Observes (length, step), and pays the step. An even length ends by termination, and an odd one by a time limit."""

    observation_space, action_space = spaces.Box(0, 99, (2,)), spaces.Discrete(3)

    def __init__(self, length, has_mask=False):
        self.length, self.has_mask = length, has_mask

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.step_index = 0
        return self.observe()

    def observe(self):
        info = {"action_mask": np.arange(3) != self.step_index % 3} if self.has_mask else {}
        return np.float32([self.length, self.step_index]), info

    def step(self, action):
        assert not self.has_mask or action != self.step_index % 3
        self.step_index += 1
        (observation, info), is_last = self.observe(), self.step_index == self.length
        return observation, float(self.step_index), is_last and self.length % 2 == 0, is_last and self.length % 2 == 1, info


@pytest.mark.parametrize("lengths", [(1, 2, 5, 8), (3, 3)])
@pytest.mark.parametrize(("has_mask", "buffer_class"), [(False, None), (True, None), (False, ReplayBuffer)])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_no_stored_transition_spans_a_reset(mode, has_mask, buffer_class, lengths):
    env = SyncVectorEnv([partial(CounterEnv, length, has_mask) for length in lengths], autoreset_mode=mode)
    model = make_small_model(env, gamma=1, replay_buffer_class=buffer_class, gradient_steps=1).learn(120)
    samples = model.replay_buffer.sample(2000)
    observations, next_observations = (each["obs"] if has_mask else each for each in samples[:3:2])
    (length, start), (next_length, end) = observations.T, next_observations.T
    assert (length == next_length).all() and (end > start).all() and (end <= length).all()
    assert (samples.rewards[:, 0] == (end * (end + 1) - start * (start + 1)) / 2).all()
    assert (samples.dones[:, 0] == ((end == length) & (length % 2 == 0))).all()
    assert {(info["l"], info["r"]) for info in model.ep_info_buffer} == {(each, each * (each + 1) / 2) for each in lengths}
    if has_mask:
        is_used = samples.dones[:, 0] == 0
        assert (samples.next_observations["action_mask"].int().argmin(1) == end % 3)[is_used].all()


@pytest.mark.parametrize("vector_class", [SyncVectorEnv, AsyncVectorEnv])
def test_the_masks_of_a_method_are_honored(vector_class):
    env = vector_class([partial(MaskedEnv, spaces.MultiDiscrete([2, 3]), length=length) for length in (3, 4)])
    model = make_small_model(env).learn(80)
    assert model.actor.preprocessor.mask_layout.observed and model._n_updates > 0
    model.save_checkpoint("run.zip")
    assert RAC.resume("run.zip", env, 100, device="cpu").num_timesteps == 100
    env.close()


def test_a_method_cannot_give_final_masks_under_same_step():
    with pytest.raises(ValueError, match="ObserveActionMask"):
        make_small_model(SyncVectorEnv([MaskedEnv] * 2, autoreset_mode=AutoresetMode.SAME_STEP))
    env = SyncVectorEnv([lambda: ObserveActionMask(MaskedEnv())] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    assert make_small_model(env).learn(60)._n_updates > 0


@pytest.mark.parametrize("mode", AutoresetMode)
def test_nested_observations_and_infos_reach_callbacks(mode):
    space = spaces.Tuple([spaces.Discrete(3), spaces.Dict(a=BOX)])
    env = gym.wrappers.vector.RecordEpisodeStatistics(
        SyncVectorEnv([partial(RandomObservationEnv, BOX, space, length=4)] * 3, autoreset_mode=mode)
    )
    lengths = []
    callback = StepCallback(
        lambda model: lengths.extend(info["episode"]["l"] for info in callback.locals["infos"] if "episode" in info)
    )
    make_small_model(env).learn(60, callback)
    assert len(lengths) >= 12 and set(lengths) == {4}


def test_the_default_number_of_updates_learns_with_many_envs():
    model = RAC("MlpPolicy", gym.make_vec("CartPole-v1", 64), seed=0)
    assert model.gradient_steps == 8
    assert evaluate_policy(model.learn(24_000), model.get_env(), 64)[0] > 100


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_native_atari_env_is_stored_in_under_8_kb_a_step(mode):
    vector_env = pytest.importorskip("ale_py.vector_env")
    env = vector_env.AtariVectorEnv("breakout", 2, autoreset_mode=mode, max_num_frames_per_episode=400)
    model = make_small_model(env, "CnnPolicy", learning_starts=595, batch_size=4).learn(600)
    buffer = model.replay_buffer
    assert len(model.ep_info_buffer) >= 4 and model._n_updates > 0 and buffer.nbytes / (2 * buffer.size()) < 8000
    np.testing.assert_array_equal(
        buffer.next_observations[: buffer.size(), :, :3], buffer.observations[: buffer.size(), :, 1:]
    )
