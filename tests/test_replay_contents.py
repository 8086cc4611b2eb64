"""Replay holds exactly what the env returned at each step."""

import copy
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import VECTOR, MaskedEnv, RandomObservationEnv, make_small_model
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper, VecFrameStack, VecNormalize

from sb3_rac.wrappers import RememberResetState

STEP_COUNT = 13  # per env: three episodes that end at a time limit, and the start of another
DICT = spaces.Dict(position=VECTOR, counts=spaces.Box(0, 200, (2,), np.int32))
parametrize_spaces = pytest.mark.parametrize("space", [VECTOR, DICT], ids=["Box", "Dict"])
DTYPES = [np.uint8, np.int16, np.int64, np.float32, np.float64]


def map_arrays(function, *values):
    if isinstance(values[0], dict):
        return {key: function(*(value[key] for value in values)) for key in values[0]}
    return function(*values)


def copy_into(destination, source):
    """Overwrites the arrays of `destination` if there is one yet, and returns it."""
    if destination is None:
        return copy.deepcopy(source)
    map_arrays(np.copyto, destination, source)
    return destination


class RecordingEnv(gym.Wrapper):
    """Keeps a copy of each (observation, next observation, reward)."""

    def __init__(self, space=VECTOR, reuses_arrays=False, env_class=RandomObservationEnv):
        super().__init__(env_class(observation_space=space, length=4, reward=lambda action: 30.0 * float(action) - 7))
        self.reuses_arrays, self.output, self.transitions = reuses_arrays, None, []

    def make_output(self, observation):
        self.observation = observation
        self.output = copy_into(self.output if self.reuses_arrays else None, observation)
        return self.output

    def reset(self, **kwargs):
        observation, info = self.env.reset(**kwargs)
        return self.make_output(observation), info

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.transitions.append((self.observation, observation, reward))
        return self.make_output(observation), reward, *rest


class ReusingVecEnv(VecEnvWrapper):
    """Returns the same arrays at every step, as simulators with preallocated outputs do."""

    def __init__(self, venv):
        super().__init__(venv)
        self.observations = self.rewards = self.dones = None

    def reset(self):
        self.observations = copy_into(self.observations, self.venv.reset())
        return self.observations

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        self.observations = copy_into(self.observations, observations)
        self.rewards, self.dones = copy_into(self.rewards, rewards), copy_into(self.dones, dones)
        return self.observations, self.rewards, self.dones, infos


class RecordingVecEnv(VecEnvWrapper):
    """Keeps a copy of each (observation, next observation) of a single env, as the agent sees them."""

    def reset(self):
        self.observations, self.transitions = self.venv.reset().copy(), []
        return self.observations.copy()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        final = infos[0]["terminal_observation"] if dones[0] else observations[0]
        self.transitions.append((self.observations[0], final.copy()))
        self.observations = observations.copy()
        return observations, rewards, dones, infos


def make_envs(env_count=2, **kwargs):
    envs = [RecordingEnv(**kwargs) for _ in range(env_count)]
    return envs, DummyVecEnv([lambda env=env: env for env in envs])


def fill_replay(env, **kwargs):
    model = make_small_model(env, "AutoPolicy", learning_starts=10, **kwargs)
    return model.learn(STEP_COUNT * model.n_envs).replay_buffer


def assert_replay_equals(buffer, transitions_by_env):
    for env_index, transitions in enumerate(transitions_by_env):
        assert len(transitions) == buffer.size() == STEP_COUNT
        columns = zip(*transitions, strict=True)
        for name, column in zip(("observations", "next_observations", "rewards"), columns, strict=False):
            map_arrays(
                lambda expected, stored, name=name, env_index=env_index: np.testing.assert_array_equal(
                    stored[:STEP_COUNT, env_index], expected, err_msg=name
                ),
                map_arrays(lambda *values: np.stack(values), *column),
                getattr(buffer, name),
            )
        for flags in (buffer.dones, buffer.timeouts):
            assert np.flatnonzero(flags[:STEP_COUNT, env_index]).tolist() == [3, 7, 11]


# Reused arrays


@parametrize_spaces
def test_plain_env_that_reuses_its_arrays(space):
    env = RecordingEnv(space, reuses_arrays=True)
    assert_replay_equals(fill_replay(env), [env.transitions])


def test_masked_env_that_reuses_its_arrays():
    env = RecordingEnv(reuses_arrays=True, env_class=MaskedEnv)
    buffer = fill_replay(env)
    assert_replay_equals(buffer, [[({"obs": first}, {"obs": second}) for first, second, _ in env.transitions]])


@parametrize_spaces
@pytest.mark.parametrize("uses_sb3_buffer", [False, True])
@pytest.mark.parametrize("reused_by", ["env", "VecEnv"])
def test_vec_env_with_reused_arrays(space, reused_by, uses_sb3_buffer):
    envs, vec_env = make_envs(space=space, reuses_arrays=reused_by == "env")
    buffer_class = (DictReplayBuffer if space is DICT else ReplayBuffer) if uses_sb3_buffer else None
    buffer = fill_replay(vec_env if reused_by == "env" else ReusingVecEnv(vec_env), replay_buffer_class=buffer_class)
    assert_replay_equals(buffer, [env.transitions for env in envs])


@parametrize_spaces
@pytest.mark.parametrize("reused_by", ["env", "VecEnv"])
def test_reused_arrays_under_vec_normalize(space, reused_by):
    envs, vec_env = make_envs(space=space, reuses_arrays=reused_by == "env")
    buffer = fill_replay(VecNormalize(vec_env if reused_by == "env" else ReusingVecEnv(vec_env)))
    assert_replay_equals(buffer, [env.transitions for env in envs])


def test_reused_arrays_across_calls_of_learn():
    envs, vec_env = make_envs(1)
    model = make_small_model(ReusingVecEnv(vec_env))
    for _ in range(STEP_COUNT):
        model.learn(1, reset_num_timesteps=False)
    assert_replay_equals(model.replay_buffer, [envs[0].transitions])


# VecNormalize and VecFrameStack


@pytest.mark.parametrize("clip", [10, 0.1])  # unnormalizing cannot recover a clipped value
@pytest.mark.parametrize("dtype", DTYPES)
def test_vec_normalize_stores_exact_raw_values(dtype, clip):
    envs, vec_env = make_envs(space=spaces.Box(0, 200, (3,), dtype))
    buffer = fill_replay(VecNormalize(vec_env, clip_obs=clip, clip_reward=clip))
    assert_replay_equals(buffer, [env.transitions for env in envs])


@pytest.mark.parametrize("keys", [None, ["counts"], ["position"]], ids=str)
def test_vec_normalize_stores_exact_raw_dict_values(keys):
    envs, vec_env = make_envs(space=DICT)
    buffer = fill_replay(VecNormalize(vec_env, clip_obs=0.1, norm_obs_keys=keys))
    assert_replay_equals(buffer, [env.transitions for env in envs])


def stack_frames(transitions):
    """What VecFrameStack(2) makes of episodes of four steps."""
    stacked = []
    for index, (observation, next_observation, reward) in enumerate(transitions):
        previous = transitions[index - 1][0] if index % 4 else np.zeros_like(observation)
        stacked.append((np.concatenate([previous, observation]), np.concatenate([observation, next_observation]), reward))
    return stacked


@pytest.mark.parametrize("reuses_arrays", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32])
def test_frames_stacked_before_vec_normalize_are_raw(dtype, reuses_arrays):
    envs, vec_env = make_envs(space=spaces.Box(0, 200, (3,), dtype), reuses_arrays=reuses_arrays)
    buffer = fill_replay(VecNormalize(VecFrameStack(vec_env, 2), clip_obs=0.1))
    assert_replay_equals(buffer, [stack_frames(env.transitions) for env in envs])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_frames_stacked_after_vec_normalize_are_as_the_agent_saw_them(dtype):
    _, vec_env = make_envs(1, space=spaces.Box(0, 200, (3,), dtype))
    recorder = RecordingVecEnv(VecFrameStack(VecNormalize(vec_env, clip_obs=1), 2))
    assert_replay_equals(fill_replay(recorder), [recorder.transitions])


@pytest.mark.parametrize(
    ("space", "dtype_name"),
    [(spaces.Box(0, 200, (3,), np.uint8), "uint8"), (spaces.Box(0, 200, (3,), np.int64), "int64"), (DICT, "int32")],
)
def test_integer_frames_stacked_after_vec_normalize_are_refused(space, dtype_name):
    """VecFrameStack would cast the normalized values to the integer dtype."""
    _, vec_env = make_envs(space=space)
    with pytest.raises(ValueError, match=dtype_name) as error:
        fill_replay(VecFrameStack(VecNormalize(vec_env), 2))
    assert "dtype" in str(error.value)


def test_integer_frames_stacked_after_normalizing_only_rewards_are_raw():
    envs, vec_env = make_envs(space=spaces.Box(0, 200, (3,), np.uint8))
    buffer = fill_replay(VecFrameStack(VecNormalize(vec_env, norm_obs=False), 2))
    assert_replay_equals(buffer, [stack_frames(env.transitions) for env in envs])


def test_integer_key_that_is_not_normalized_can_be_stacked():
    envs, vec_env = make_envs(1, space=DICT)
    buffer = fill_replay(VecFrameStack(VecNormalize(vec_env, norm_obs_keys=["position"]), 2))
    stacked = stack_frames([(first["counts"], second["counts"], reward) for first, second, reward in envs[0].transitions])
    assert_replay_equals(buffer, [[({"counts": first}, {"counts": second}) for first, second, _ in stacked]])


# Rewards

ENV_FACTORIES = {
    "plain": lambda make_env: make_env(),
    "DummyVecEnv": lambda make_env: DummyVecEnv([make_env] * 2),
    "make_vec_env": lambda make_env: make_vec_env(make_env, 2),
}


@pytest.mark.parametrize("factory", ENV_FACTORIES)
@pytest.mark.parametrize("reward", [np.array([3.0]), np.array([3], np.int8), np.array(3.0), 3], ids=repr)
def test_reward_with_one_element_is_stored(reward, factory):
    env = ENV_FACTORIES[factory](partial(RandomObservationEnv, reward=lambda action: reward))
    assert (fill_replay(env).rewards[:STEP_COUNT] == 3).all()


@pytest.mark.parametrize("factory", ENV_FACTORIES)
@pytest.mark.parametrize("shape", [(2,), (1, 3), (0,)], ids=str)
def test_reward_with_another_size_is_refused(shape, factory):
    env = ENV_FACTORIES[factory](partial(RandomObservationEnv, reward=lambda action: np.ones(shape)))
    with pytest.raises(ValueError, match="reward"):
        fill_replay(env)


class RewardColumnsVecEnv(VecEnvWrapper):
    def __init__(self, venv, column_count):
        super().__init__(venv)
        self.column_count = column_count

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, np.tile(rewards[:, None], self.column_count), dones, infos


def test_vec_env_with_a_reward_column():
    envs, vec_env = make_envs()
    assert_replay_equals(fill_replay(RewardColumnsVecEnv(vec_env, 1)), [env.transitions for env in envs])
    with pytest.raises(ValueError, match="reward"):
        fill_replay(RewardColumnsVecEnv(vec_env, 2))


@parametrize_spaces
def test_a_subprocess_that_overwrites_its_final_observation_is_refused_until_wrapped(space):
    def make_subprocess_env(wrapper_class):
        make_env = partial(RecordingEnv, space, reuses_arrays=True)
        return SubprocVecEnv([lambda: wrapper_class(make_env())], start_method="fork")

    with closing(make_subprocess_env(gym.Wrapper)) as env, pytest.raises(ValueError, match="RememberResetState"):
        fill_replay(env)
    with closing(make_subprocess_env(RememberResetState)) as env:
        assert_replay_equals(fill_replay(env), env.get_attr("transitions"))
