"""The structure of observations. Inside the package, one is an array or a flat dict of arrays."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

MIN_CNN_IMAGE_SIZE = 36
"""Pixels a side that NatureCNN's kernels need."""

_LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def get_parts(observation: Any) -> Mapping[Any, Any]:
    """The entries of a flat observation or space. The key of one that is not a dict is None."""
    if isinstance(observation, np.ndarray):  # first, since a check against an abstract class is slow
        return {None: observation}
    if isinstance(observation, dict):
        return observation
    return observation.spaces if isinstance(observation, spaces.Dict) else {None: observation}


def map_parts(function: Callable[..., Any], observation: Any, *others: Any) -> Any:
    """Apply `function` to the corresponding arrays of flat observations."""
    if isinstance(observation, dict):
        return {key: function(part, *(other[key] for other in others)) for key, part in observation.items()}
    return function(observation, *others)


def copy_observation(observation: Any) -> Any:
    return map_parts(np.array, observation)


def flatten_space(space: spaces.Space) -> spaces.Space:
    """A Tuple or nested Dict as a flat Dict whose keys are paths such as "arm/0". Any other space is returned as it is."""
    leaves = _list_leaves(space, "", ()) if isinstance(space, (spaces.Dict, spaces.Tuple)) else [("", space)]
    for _, leaf in leaves:
        if not isinstance(leaf, _LEAF_SPACES):
            raise ValueError(
                f"observation_space must consist of Box, Discrete, MultiDiscrete and MultiBinary spaces, but contains "
                f"{type(leaf).__name__}. Convert it with a gymnasium.ObservationWrapper."
            )
    keys = [key for key, _ in leaves]
    if len(set(keys)) < len(keys):
        raise ValueError(f"observation_space has two entries with the same path: {keys}. Rename one.")
    return space if isinstance(space, _LEAF_SPACES) or keys == list(get_parts(space)) else spaces.Dict(leaves)


def flatten_observation(observation: Any, keys: Container[str]) -> dict[str, Any]:
    """An observation, or a batch of them, in the form of `flatten_space`, whose `keys` mark where to stop."""
    return dict(_list_leaves(observation, "", keys))


def is_small_image(space: spaces.Space) -> bool:
    """Whether a channels-first image, such as a grid of cell codes, is too small for NatureCNN."""
    return is_image_space(space) and min((space.shape or ())[1:]) < MIN_CNN_IMAGE_SIZE


def _list_leaves(node: Any, prefix: str, leaf_keys: Container[str]) -> list[tuple[str, Any]]:
    leaves = []
    for name, child in node.items() if isinstance(node, Mapping) else enumerate(node):
        key = f"{prefix}{name}"
        is_leaf = key in leaf_keys or not isinstance(child, (Mapping, tuple, list, spaces.Tuple))
        leaves += [(key, child)] if is_leaf else _list_leaves(child, f"{key}/", leaf_keys)
    return leaves
