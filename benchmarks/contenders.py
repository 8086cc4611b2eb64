"""The models and tasks of the speed benchmark."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

WARM_UP = 300


class NoiseEnv(gym.Env):
    """Random observations and rewards, so that only the algorithm is timed."""

    def __init__(self, action_space, as_dict=False, masked=False):
        self.action_space, self.as_dict, self.steps = action_space, as_dict, 0
        part = spaces.Box(-1, 1, (8,))
        self.observation_space = spaces.Dict(a=part, b=part) if as_dict else spaces.Box(-1, 1, (16,))
        if masked:
            self.action_masks = lambda: np.arange(action_space.n) % 3 == self.steps % 3

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), self.np_random.random(), False, self.steps % 200 == 0, {}

    def observe(self):
        values = self.np_random.random(16, dtype=np.float32)
        return {"a": values[:8], "b": values[8:]} if self.as_dict else values


def make_atari():
    import ale_py

    gym.register_envs(ale_py)
    return VecFrameStack(make_atari_env("PongNoFrameskip-v4"), 4)


def make_native_atari(game="pong"):
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv(game, 32, autoreset_mode="SameStep")


TASKS = {
    "cheetah": lambda: gym.make("HalfCheetah-v5"),
    "cheetah x16": lambda: make_vec_env("HalfCheetah-v5", 16),
    "cartpole": lambda: gym.make("CartPole-v1"),
    "pendulum": lambda: gym.make("Pendulum-v1"),
    "lander": lambda: gym.make("LunarLander-v3"),
    "atari": make_atari,
    "atari x32": make_native_atari,
    "18 actions": lambda: NoiseEnv(spaces.Discrete(18)),
    "18 masked": lambda: NoiseEnv(spaces.Discrete(18), masked=True),
    "18 dict": lambda: NoiseEnv(spaces.Discrete(18), as_dict=True),
    "1000 actions": lambda: NoiseEnv(spaces.Discrete(1000)),
    "132 actions": lambda: NoiseEnv(spaces.Discrete(132)),
    "12 x 11": lambda: NoiseEnv(spaces.MultiDiscrete([11] * 12)),
}


def make_user_regularizer():
    from sb3_rac.regularizers import Regularizer

    class SquareRootRegularizer(Regularizer):
        def phi(self, p):
            return 1 - p.sqrt()

    return SquareRootRegularizer()


def build_model(algorithm, task, width, batch, options):
    """Equal work: the same widths, batch, critics and updates per step. `width=None` keeps the defaults."""
    env, options = TASKS[task](), dict(options)
    policy = "CnnPolicy" if "atari" in task else "MultiInputPolicy" if "dict" in task else "MlpPolicy"
    kwargs = dict(learning_starts=WARM_UP, buffer_size=20_000, seed=0, device="cpu")
    policy_kwargs = {}
    if batch:
        kwargs.update(batch_size=batch, train_freq=4 if task == "atari" else 1)
    if width:
        policy_kwargs["net_arch"] = [width, width]
    if algorithm == "RAC":
        from sb3_rac import RAC as model_class

        if width:
            kwargs.update(policy_delay=1, gradient_steps=1, n_steps=1, learning_rate=3e-4, tau=0.005)
            policy_kwargs.update(layer_norm=False, dueling=False)
        if task != "atari":
            kwargs["fast_update"] = True
    elif algorithm == "SBX SAC":
        from sbx import SAC as model_class
    elif algorithm == "SB3 SAC":
        from stable_baselines3 import SAC as model_class
    else:
        from stable_baselines3 import DQN as model_class

        kwargs.update(exploration_fraction=1e-9)  # or it would skip its network while timed
    return model_class(policy, env, policy_kwargs=policy_kwargs, **kwargs | options)
