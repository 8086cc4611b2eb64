"""The one path from an env's observation to a features extractor's input."""

from collections.abc import Mapping
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, maybe_transpose
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_rac.networks.augmentation import shift_images
from sb3_rac.networks.extractors import CompactCNN
from sb3_rac.networks.normalizer import ObservationNormalizer
from sb3_rac.spaces.masks import MASK_KEY, OBSERVATION_KEY, MaskLayout, get_newest_mask
from sb3_rac.spaces.observations import flatten_observation, get_parts, is_small_image

FLATTENING_EXTRACTORS = (FlattenExtractor, CombinedExtractor)


class NetworkInput(NamedTuple):
    raw: PyTorchObs
    """The observations without their mask."""
    encoded: PyTorchObs
    """What the features extractor gets."""
    legal: Tensor | None


class OneHotEncoder(nn.Module):
    columns: Tensor
    values: Tensor

    def __init__(self, sizes: np.ndarray, starts: np.ndarray) -> None:
        super().__init__()
        self.low, self.high = starts, starts + sizes - 1
        values = [np.arange(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        self.register_buffer("values", torch.tensor(np.concatenate(values)), persistent=False)
        self.register_buffer("columns", torch.tensor(np.repeat(np.arange(len(sizes)), sizes)), persistent=False)

    def forward(self, observations: Tensor) -> Tensor:
        flat = observations.reshape(-1, len(self.low))
        return ((flat if len(self.low) == 1 else flat[:, self.columns]) == self.values).float()


class FloatEncoder(nn.Module):
    def __init__(self, divide_by_255: bool, channels_last: bool) -> None:
        super().__init__()
        self.divide_by_255, self.channels_last = divide_by_255, channels_last

    def forward(self, observations: Tensor) -> Tensor:
        if self.channels_last:  # the memory layout in which convolutions are fastest
            observations = torch.stack(observations.unbind(1), dim=3).permute(0, 3, 1, 2)
        observations = observations.float() if observations.ndim > 1 else observations.float().unsqueeze(1)
        return observations / 255 if self.divide_by_255 else observations


class ObservationPreprocessor(nn.Module):
    """Separates the mask, and encodes the rest. The actor, the critics and their targets share one instance.

    :param space: the observation space without its mask.
    """

    def __init__(
        self,
        space: spaces.Space,
        codec: Any,
        mask_layout: MaskLayout,
        extractor_class: type[nn.Module],
        normalize_images: bool,
        normalize_observations: bool,
    ) -> None:
        super().__init__()
        self.space, self.codec, self.mask_layout = space, codec, mask_layout
        self.normalize_images, self.normalize_observations = normalize_images, normalize_observations
        self._parts, self._is_dict = get_parts(space), isinstance(space, spaces.Dict)
        built = [self._make_encoder(part, extractor_class) for part in self._parts.values()]
        self.encoders = nn.ModuleList(encoder for encoder, _ in built)
        self._one_hot_encoders = [
            (key, encoder)
            for key, encoder in zip(self._parts, self.encoders, strict=True)
            if isinstance(encoder, OneHotEncoder)
        ]
        self._output_keys = list(self._parts)
        if extractor_class is CombinedExtractor and self._is_dict:  # it uses the keys as attribute names
            is_valid = [key and "." not in key and not hasattr(nn.ModuleDict(), key) for key in self._parts]
            self._output_keys = [key if is_valid[index] else f"entry {index}" for index, key in enumerate(self._parts)]
        is_convolved = [extractor_class is not FlattenExtractor and is_image_space(part) for _, part in built]
        self.image_keys = list(compress(self._output_keys, is_convolved))
        encoded_spaces = [(key, part) for key, (_, part) in zip(self._output_keys, built, strict=True)]
        self.encoded_space = spaces.Dict(encoded_spaces) if self._is_dict else built[0][1]

    def _make_encoder(self, space: Any, extractor_class: type[nn.Module]) -> tuple[nn.Module, spaces.Space]:
        """The encoder of one entry, and the space that the extractor is built for."""
        if isinstance(space, spaces.Discrete):
            return OneHotEncoder(np.array([space.n], int), np.array([space.start], int)), space
        if isinstance(space, spaces.MultiDiscrete):
            sizes, starts = space.nvec.ravel().astype(int), space.start.ravel().astype(int)
            return OneHotEncoder(sizes, starts), spaces.MultiDiscrete(sizes)
        is_image = is_image_space(space)
        is_grid = is_small_image(space) and extractor_class in FLATTENING_EXTRACTORS
        encoded_space = spaces.Box(-np.inf, np.inf, space.shape or (1,)) if is_grid or not space.shape else space
        if self.normalize_observations and isinstance(space, spaces.Box) and (is_grid or not is_image):
            return ObservationNormalizer(space), encoded_space
        is_convolved = is_image and not is_grid and extractor_class in (NatureCNN, CompactCNN, CombinedExtractor)
        return FloatEncoder(is_image and self.normalize_images, is_convolved), encoded_space

    def forward(self, observations: PyTorchObs, legal: Tensor | None = None) -> NetworkInput:
        """Encode a batch of tensors. `legal` replaces the observed mask."""
        raw, mask = self.mask_layout.split(observations)
        if legal is None:
            legal = self.codec.get_legal(None if mask is None else get_newest_mask(mask, self.codec.mask_length))
        if not self._is_dict:
            (encoder,) = self.encoders
            return NetworkInput(raw, encoder(raw), legal)
        entries = zip(self._output_keys, self.encoders, self._parts, strict=True)
        return NetworkInput(raw, {name: encoder(raw[key]) for name, encoder, key in entries}, legal)

    def shift_images(self, inputs: NetworkInput, uniform: Tensor, max_shift: int) -> NetworkInput:
        parts = dict(get_parts(inputs.encoded))
        parts |= {key: shift_images(parts[key], uniform, max_shift) for key in self.image_keys}
        return inputs._replace(encoded=parts.get(None, parts))

    def update_statistics(self, observations: Any) -> None:
        parts = get_parts(self.mask_layout.split(observations)[0])
        for key, encoder in zip(self._parts, self.encoders, strict=True):
            if isinstance(encoder, ObservationNormalizer):
                encoder.update(parts[key])

    def require_valid_indices(self, observations: Any) -> None:
        """Raise a ValueError if a discrete entry is outside its space, where its one-hot code would be all zeros."""
        for key, encoder in self._one_hot_encoders:
            indices = np.reshape(get_parts(self.mask_layout.split(observations)[0])[key], (-1, len(encoder.low)))
            if ((indices < encoder.low) | (indices > encoder.high)).any():
                raise ValueError(f"The observation {indices.tolist()} is outside {self._parts[key]}.")

    def to_tensors(self, observation: Any, device: torch.device) -> tuple[PyTorchObs, Any, int | None]:
        """From an observation or a batch in the env's format: tensors, the mask, and the batch size (None for one)."""
        has_info = isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict)
        if has_info and not any(str(key).startswith("1/") for key in self._parts):
            raise ValueError(
                "You have passed a tuple to the predict() function: `obs, info = env.reset()` returns two things."
            )
        if self._is_dict and not isinstance(observation, Mapping) and list(self._parts) == [OBSERVATION_KEY]:
            observation = {OBSERVATION_KEY: observation}
        if self._is_dict and isinstance(observation, (Mapping, tuple, list)):
            observation = flatten_observation(observation, {*self._parts, MASK_KEY})
        observation, mask = self.mask_layout.split(observation)
        parts, tensors, batch_sizes = get_parts(observation), {}, set()
        if parts.keys() != self._parts.keys():
            raise ValueError(f"The observation has the keys {list(parts)}, but observation_space is {self.space}.")
        for key, space in self._parts.items():
            array, batch_size = _to_batch(key, parts[key], space)
            tensors[key] = torch.from_numpy(array) if device.type == "cpu" else torch.tensor(array, device=device)
            batch_sizes.add(batch_size)
        self.require_valid_indices(parts if self._is_dict else observation)
        if len(batch_sizes) > 1:
            if not batch_sizes <= {None, 1}:
                raise ValueError(f"The entries of the observation have different batch sizes: {batch_sizes}.")
            batch_sizes = {1}
        return tensors if self._is_dict else tensors[None], mask, batch_sizes.pop()


def _to_batch(key: str | None, value: Any, space: Any) -> tuple[np.ndarray, int | None]:
    array, shape = np.asarray(value), space.shape
    if array.shape != shape and array.shape[1:] != shape:
        array = maybe_transpose(array, space) if array.ndim > 2 else array
        if array.shape != shape and array.shape[1:] != shape:
            name = "observation" if key is None else f"observation {key!r}"
            raise ValueError(f"Unexpected observation shape: {name} has {array.shape}, but its space has {shape}.")
    batch_size = None if array.shape == shape else len(array)
    dtype = np.float32 if array.dtype.kind == "f" else np.uint8 if array.dtype == np.uint8 else np.int64
    return array.astype(dtype, order="C").reshape(-1, *shape), batch_size
