"""Action masks inside observations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from sb3_rac.spaces.actions import get_mask_lengths
from sb3_rac.spaces.codecs import ActionCodec, Array
from sb3_rac.spaces.nested_actions import ActionTree, get_leaf

MASK_KEY = "action_mask"
OBSERVATION_KEY = "obs"
WRAPPER_HINT = (
    "Wrap each env in sb3_rac.wrappers.ObserveActionMask: `ObserveActionMask(env)`, or "
    "`make_vec_env(..., wrapper_class=ObserveActionMask)`, or in the zoo's YAML "
    "`env_wrapper: sb3_rac.wrappers.ObserveActionMask`."
)


def has_mask(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and MASK_KEY in space.spaces


def get_newest_mask(stacked: Array, length: int) -> Array:
    """(batch, length) booleans from a batch of masks that may be frame-stacked or normalized.

    VecNormalize subtracts a mean in [0, 1), so a legal action stays positive and an illegal one never is.
    """
    return stacked.reshape(stacked.shape[0], -1)[:, -length:] > 0


def has_joint_mask(observation_space: Any, action_space: spaces.Space, stack_size: int) -> bool:
    """Whether the observed mask has one entry per combination. If both layouts have the same length, it has not."""
    by_dimension, by_combination = get_mask_lengths(action_space)
    if not has_mask(observation_space) or by_combination in (0, by_dimension):
        return False
    shape = observation_space[MASK_KEY].shape or (1,)
    if len(shape) > 1 and shape[-1] in (by_dimension, by_combination):  # stacked along a new axis
        return shape[-1] == by_combination
    return np.prod(shape) == by_combination * stack_size


def flatten_mask(mask: Any, tree: ActionTree | None = None) -> np.ndarray:
    """The entries of a mask in C order. Gymnasium's masks follow the space's structure, with None for a Box."""
    is_sequence = isinstance(mask, (list, tuple)) or (isinstance(mask, np.ndarray) and mask.dtype == object)
    if tree is not None and (isinstance(mask, Mapping) or (is_sequence and any(isinstance(part, Mapping) for part in mask))):
        rows = [mask] if isinstance(mask, (Mapping, tuple)) else mask
        return flatten_mask([get_leaf(row, path) for row in rows for path in tree.finite_paths])
    if is_sequence and len(mask) > 0 and (mask[0] is None or hasattr(mask[0], "__len__")):
        return np.concatenate([np.zeros(0, bool), *(flatten_mask(part) for part in mask if part is not None)])
    return np.ravel(mask).astype(bool)


@dataclass(frozen=True)
class MaskLayout:
    """Where the mask is in an observation, and what remains for the networks."""

    observed: bool = False
    unwrap: bool = False
    """Whether the networks get the `obs` entry itself instead of a Dict."""

    @classmethod
    def from_space(cls, space: spaces.Space, codec: ActionCodec, keep_dict: bool) -> "MaskLayout":
        if not codec.mask_length or not isinstance(space, spaces.Dict) or not has_mask(space):
            return cls()
        size = int(np.prod(space[MASK_KEY].shape or ()))
        if size % codec.mask_length:
            raise ValueError(f"The {MASK_KEY!r} observation has {size} entries; {codec.space} needs {codec.mask_length}.")
        if len(space.spaces) == 1:
            raise ValueError(f"The observation holds only {MASK_KEY!r}, which is never a network input.")
        return cls(observed=True, unwrap=not keep_dict and set(space.spaces) == {MASK_KEY, OBSERVATION_KEY})

    def remove_from_space(self, space: Any) -> spaces.Space:
        if not self.observed:
            return space
        remainder, _ = self.split(space.spaces)
        return remainder if self.unwrap else spaces.Dict(list(remainder.items()))

    def split(self, observation: Any) -> tuple[Any, Any]:
        """The networks' part of an observation, and its mask or None."""
        if not self.observed or not isinstance(observation, Mapping):
            return observation, None
        if self.unwrap:
            return observation[OBSERVATION_KEY], observation.get(MASK_KEY)
        return {key: value for key, value in observation.items() if key != MASK_KEY}, observation.get(MASK_KEY)

    def combine(self, observed: Any, argument: Any, batch_size: int, codec: Any, device: torch.device) -> Tensor | None:
        """The legal actions of a `predict` call: the observed mask AND the `action_masks` argument."""
        if observed is None and argument is None:
            if self.observed:
                raise ValueError(
                    "This model was trained with action masks, but got none. "
                    f"Pass `action_masks=env.unwrapped.action_masks()`. Or, for evaluation: {WRAPPER_HINT}"
                )
            return None
        if not codec.mask_length:
            raise ValueError(f"action_masks needs finite actions, but this model acts in {codec.space}.")
        length, sources = codec.mask_length, []
        if observed is not None:
            observed = observed if isinstance(observed, np.ndarray) else flatten_mask(observed, codec.tree)
            if observed.size % (batch_size * length):
                raise ValueError(f"The observed mask has shape {observed.shape}, but needs {length} entries a row.")
            sources.append((get_newest_mask(observed.reshape(batch_size, -1), length), codec.joint_mask))
        if argument is not None:
            sources.append(_read_argument(argument, batch_size, codec))
        first, last = (codec.get_legal(torch.from_numpy(mask).to(device), is_joint) for mask, is_joint in (sources * 2)[:2])
        legal = (first & last).expand(batch_size, -1, -1)
        if not legal.any(2).all():
            raise ValueError("The action mask leaves no legal action. Only a terminal state may have none.")
        return legal


def _read_argument(argument: Any, batch_size: int, codec: Any) -> tuple[np.ndarray, bool]:
    """The (1 or batch, length) entries of `action_masks`, and whether they are by combination."""
    # A tuple of (batch, n) arrays has one entry per dimension; a tuple of rows would be one-dimensional.
    is_by_dimension = isinstance(argument, tuple) and all(
        isinstance(part, np.ndarray) and part.shape[:-1] == (batch_size,) for part in argument
    )
    argument = np.concatenate(argument, axis=1) if is_by_dimension else argument
    entries = flatten_mask(argument, codec.tree)
    layouts = [(codec.mask_length, codec.joint_mask)]
    if codec.is_joint:
        layouts.append((int(codec.sizes.sum()), False) if codec.joint_mask else (codec.width, True))
    if entries.size > 1 and len(argument) == batch_size:
        fitting = [layout for layout in layouts if entries.size == batch_size * layout[0]]
    else:
        fitting = []
    fitting += [layout for count in (1, batch_size) for layout in layouts if entries.size == count * layout[0]]
    if not fitting:
        shapes = " or ".join(f"({length},) or {batch_size, length}" for length, _ in layouts)
        raise ValueError(f"action_masks has {entries.size} entries, but needs the shape {shapes}.")
    return entries.reshape(-1, fitting[0][0]), fitting[0][1]
