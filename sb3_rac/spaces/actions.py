"""Selects the codec of an action space."""

import math
from typing import Any

from gymnasium import spaces

from sb3_rac.spaces.chain_codec import ChainCodec
from sb3_rac.spaces.codecs import BoxCodec, FiniteCodec
from sb3_rac.spaces.nested_actions import ActionTree, get_choice_ranges

MAX_JOINT_COMBINATIONS = 256
"""Up to this many combinations, a multi-dimensional action has one joint head by default."""


def split_action_space(space: spaces.Space) -> tuple[Any, Any, ActionTree | None]:
    """The finite part, the Box part, and any nesting. The package's only switch on the kind of an action space."""
    if isinstance(space, (spaces.Tuple, spaces.Dict)):
        tree = ActionTree(space)
        return tree.finite_space, tree.box_space, tree
    return (None, space, None) if isinstance(space, spaces.Box) else (space, None, None)


def make_action_codec(
    space: spaces.Space,
    factored: bool | None = None,
    autoregressive: bool | None = None,
    joint_mask: bool = False,
    bin_count: int = 0,
) -> Any:
    """:param bin_count: the number of cells that each Box dimension is cut into; 0 keeps it continuous."""
    finite_space, box_space, tree = split_action_space(space)
    box = None if box_space is None else BoxCodec(box_space)
    ranges = None if finite_space is None else get_choice_ranges(finite_space)
    if factored and autoregressive:
        raise ValueError("factored=True makes the dimensions independent, which excludes autoregressive and conditional_mask.")
    if joint_mask and (factored or autoregressive or box):
        raise ValueError("A mask with one entry per combination needs a joint head. For another head, use conditional_mask.")
    codec: Any
    if box is None:
        assert ranges is not None
        sizes = ranges[0].tolist()
        is_large = len(sizes) > 1 and math.prod(sizes) > MAX_JOINT_COMBINATIONS and factored is None and not joint_mask
        if is_large and autoregressive is None:
            autoregressive = True
        codec = FiniteCodec(finite_space, *ranges, bool(factored or autoregressive or is_large), joint_mask)
        codec = ChainCodec(space, codec, None, 0) if autoregressive else codec
    elif ranges is None and not bin_count:
        if autoregressive:
            raise ValueError(f"autoregressive=True and conditional_mask do not apply to the action space {space}.")
        codec = box
    elif factored is not None or autoregressive is False:
        raise ValueError(f"Hybrid and binned actions are autoregressive, so {factored=} and {autoregressive=} do not apply.")
    else:
        codec = ChainCodec(space, ranges and FiniteCodec(finite_space, *ranges, True), box, bin_count)
    codec.tree = tree
    return codec


def get_mask_lengths(space: spaces.Space) -> tuple[int, int]:
    """The entries of a mask by dimension and of one by combination; 0 where the space takes none."""
    finite_space, box_space, _ = split_action_space(space)
    sizes = [] if finite_space is None else get_choice_ranges(finite_space)[0].tolist()
    return sum(sizes), math.prod(sizes) if box_space is None and len(sizes) > 1 else 0


def supports_masks(space: spaces.Space) -> bool:
    return get_mask_lengths(space)[0] > 0
