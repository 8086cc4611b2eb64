"""A features extractor for learning from pixels on a CPU."""

import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

MIN_COMPACT_IMAGE_SIZE = 23


class CompactCNN(BaseFeaturesExtractor):
    """Two convolutions with wide strides, after van Hasselt, Hessel and Aslanides (2019).

    Their strides leave the edge of an 84 × 84 frame unseen; these cover all of it.
    """

    def __init__(self, observation_space: spaces.Box, features_dim: int = 256, normalized_image: bool = False) -> None:
        is_image = is_image_space(observation_space, normalized_image=normalized_image)
        if not is_image or min(observation_space.shape[1:]) < MIN_COMPACT_IMAGE_SIZE:
            raise ValueError(
                f"CompactCNN needs images of at least {MIN_COMPACT_IMAGE_SIZE} pixels a side, not {observation_space}."
            )
        super().__init__(observation_space, features_dim)
        self.cnn = nn.Sequential(
            nn.Conv2d(observation_space.shape[0], 32, kernel_size=5, stride=5, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 64, kernel_size=5, stride=4),
            nn.ReLU(),
            nn.Flatten(),
        )
        flat_size = self.cnn(torch.zeros(1, *observation_space.shape)).shape[1]
        self.linear = nn.Sequential(nn.Linear(flat_size, features_dim), nn.ReLU())

    def forward(self, observations: Tensor) -> Tensor:
        return self.linear(self.cnn(observations))
