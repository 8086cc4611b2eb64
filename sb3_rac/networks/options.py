"""Parses and checks the keywords of a policy."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN

from sb3_rac.networks.extractors import MIN_COMPACT_IMAGE_SIZE, CompactCNN
from sb3_rac.parsing import Number, parse_count, parse_flag, parse_fraction
from sb3_rac.spaces.actions import make_action_codec, supports_masks
from sb3_rac.spaces.observations import is_small_image

_UNSUPPORTED_OPTIONS = {
    "box": ("factored", "dueling", "advantage_learning"),
    "finite": ("distribution", "use_sde", "batch_norm"),
    "chain": ("use_sde", "batch_norm", "n_atoms"),
}


def resolve_action_layout(action_space: spaces.Space, options: dict[str, Any], action_resolution: float = 0.1) -> Any:
    """The codec that the policy's keywords `options` select."""
    names = ("factored", "autoregressive", "joint_mask")
    layout: dict[str, Any] = {name: parse_flag(name, options[name]) for name in names if options.get(name) is not None}
    if options.get("conditional_mask") is not None:
        if not layout.setdefault("autoregressive", True):
            raise ValueError("conditional_mask needs an autoregressive head, but the model has autoregressive=False.")
        if not supports_masks(action_space):
            raise ValueError(f"conditional_mask needs finite actions, but the action space is {action_space}.")
    if str(options.get("distribution")).strip().lower() == "binned":
        layout["bin_count"] = parse_count("bin_count", options.get("bin_count") or math.ceil(2 / action_resolution - 1e-9))
    return make_action_codec(action_space, **layout)


def select_extractor(requested: type[BaseFeaturesExtractor] | None, space: spaces.Space) -> type[BaseFeaturesExtractor]:
    if isinstance(space, spaces.Dict):
        if requested in (NatureCNN, CompactCNN):
            raise ValueError(f"You must use `MultiInputPolicy` with a Dict observation space, not {requested.__name__}.")
        return CombinedExtractor if requested in (None, FlattenExtractor) else requested
    if requested is CombinedExtractor:
        raise ValueError(f"MultiInputPolicy needs a Dict observation space, not {space}.")
    if requested in (None, NatureCNN, CompactCNN) and is_small_image(space):
        fits = min((space.shape or ())[1:]) >= MIN_COMPACT_IMAGE_SIZE
        return CompactCNN if fits and requested else FlattenExtractor
    return requested or (NatureCNN if is_image_space(space) else FlattenExtractor)


def parse_net_arch(name: str, value: Any) -> list[int] | dict[str, list[int]]:
    def parse_widths(layers: Any) -> list[int]:
        if not isinstance(layers, (list, tuple, np.ndarray)):
            raise ValueError(f"net_arch must be a list of widths, or dict(pi=[...], qf=[...]), but got {value!r}.")
        return [parse_count("Each width in net_arch", width) for width in layers]

    return {part: parse_widths(value.get(part)) for part in ("pi", "qf")} if isinstance(value, dict) else parse_widths(value)


def parse_atom_count(name: str, value: Any) -> int:
    count = Number(high=1001, is_integer=True)(name, value)
    if count == 1:
        raise ValueError(f"{name} must be 0 for a scalar critic, or at least 2, but got {value!r}.")
    return count


def parse_dueling(name: str, value: Any) -> bool | float:
    with suppress(ValueError):
        return parse_flag("dueling", value)
    with suppress(ValueError):
        if 0 < (scale := parse_fraction("dueling", value)) < 1:
            return scale
    raise ValueError(f"dueling must be True, False or a scale between 0 and 1, but got {value!r}.")


def require_supported_options(codec: Any, action_space: spaces.Space, **options: Any) -> None:
    """Raise a ValueError for a true option that the codec's head would ignore."""
    for name in filter(options.get, (*_UNSUPPORTED_OPTIONS[codec.kind], *["distribution"] * (not codec.box_size))):
        raise ValueError(f"{name} does not apply to the action space {action_space} with this head.")
