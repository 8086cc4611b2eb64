"""Learning from images."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import IMAGE, RandomObservationEnv, make_small_model
from stable_baselines3.common.env_util import make_vec_env

from sb3_rac import RAC
from sb3_rac.networks.augmentation import shift_images


def test_a_shift_equals_a_crop_of_the_padded_image():
    images, uniform = torch.rand(6, 2, 8, 9), torch.tensor([[0, 0.99], [0.5, 0.5], [0.7, 0.3]]).repeat(2, 1)
    padded = torch.nn.functional.pad(images, (2,) * 4, mode="replicate") + 0.25
    padded[..., 2:-2, 2:-2] = images
    expected = [padded[row, :, top : top + 8, left : left + 9] for row, (top, left) in enumerate([(0, 4), (2, 2), (3, 1)])]
    torch.testing.assert_close(shift_images(images, uniform, 2), torch.cat([torch.stack(expected), images[3:]]))


class ColumnEnv(gym.Env):
    """Name which of four adjacent columns is lit. A shift by one pixel looks like another state."""

    observation_space, action_space = spaces.Box(0, 255, (1, 42, 42), np.uint8), spaces.Discrete(4)
    images = np.zeros((4, 1, 42, 42), np.uint8)
    images[np.arange(4), 0, :, np.arange(18, 22)] = 255

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.column = self.np_random.integers(4)
        return self.images[self.column], {}

    def step(self, action):
        return self.images[0], float(action == self.column), True, False, {}


def test_a_task_where_position_matters_is_learned_despite_shifts():
    model = RAC(
        "CompactCnnPolicy", ColumnEnv(), exploration_eps=0.5, learning_rate=1e-3, policy_kwargs=dict(net_arch=[64]), seed=0
    )
    assert model.image_shift == 2 and model.learn(1000).predict(ColumnEnv.images, deterministic=True)[0].tolist() == [
        0,
        1,
        2,
        3,
    ]
    assert model.action_probabilities(ColumnEnv.images).diagonal().min() > 0.8


def test_a_return_ends_before_a_random_action():
    env = RandomObservationEnv(spaces.Discrete(4), IMAGE, length=10**6)
    model = make_small_model(env, "CnnPolicy", exploration_decay_steps=400, gradient_steps=0)
    model.actor.action_net.bias.data[0] = 100
    buffer = model.learn(400).replay_buffer
    is_linked = buffer.successors[:399] != np.arange(399)
    assert not buffer.actions[1:400, 0, 0][is_linked].any()
    assert [part.mean() for part in np.array_split(is_linked, 2)] == pytest.approx([0.25, 0.75], abs=0.1)


def test_the_defaults_follow_the_images_the_envs_and_the_extractor():
    model = RAC("CnnPolicy", make_vec_env(lambda: RandomObservationEnv(None, spaces.Box(0, 255, (4, 84, 84), np.uint8)), 64))
    assert (model.image_shift, model.batch_size * model.gradient_steps) == (4, 8 * 64)
    custom = RAC("CnnPolicy", RandomObservationEnv(None, IMAGE), policy_kwargs=dict(features_extractor_class=FlatExtractor))
    assert custom.image_shift == 0


class FlatExtractor(torch.nn.Flatten):
    features_dim = 36 * 36

    def __init__(self, space):
        super().__init__()
