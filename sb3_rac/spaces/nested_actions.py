"""A Tuple or Dict action space, as one flat MultiDiscrete and one flat Box."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_rac.parsing import to_numeric_array

Path = tuple[Any, ...]


def get_choice_ranges(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """The number of choices and the first choice of each dimension of a finite space."""
    match space:
        case spaces.Discrete():
            return np.array([space.n]), np.array([space.start])
        case spaces.MultiDiscrete():
            return space.nvec.ravel(), space.start.ravel()
        case spaces.MultiBinary():
            return np.full(math.prod(space.shape), 2), np.zeros(math.prod(space.shape), int)
    raise ValueError(
        f"RAC acts in Discrete, MultiDiscrete, MultiBinary and Box spaces, alone or in a Tuple or Dict, "
        f"not in {type(space).__name__}. Map one of those onto it with a gymnasium.ActionWrapper."
    )


def require_float_box(space: spaces.Box) -> None:
    if not np.issubdtype(space.dtype, np.floating):
        raise ValueError(f"A Box of {space.dtype} would truncate RAC's actions: use MultiDiscrete, or a float Box.")
    if not space.is_bounded():
        raise ValueError(f"A Box action space must have a finite lower and upper bound, got {space}.")


class ActionTree:
    """`parts` are batches in `finite_space` and then `box_space`, leaving out one that is None."""

    def __init__(self, space: Any) -> None:
        self.space, self.leaves = space, dict(_list_leaves(space, ()))
        if not self.leaves:
            raise ValueError(f"action_space must have at least one dimension, got {space}.")
        boxes = {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, spaces.Box)}
        self.finite_paths = [path for path in self.leaves if path not in boxes]
        self._groups = [paths for paths in (self.finite_paths, list(boxes)) if paths]
        self.finite_space = self.box_space = None
        if self.finite_paths:
            ranges = [get_choice_ranges(self.leaves[path]) for path in self.finite_paths]
            sizes, starts = map(np.concatenate, zip(*ranges, strict=True))
            self.finite_space = spaces.MultiDiscrete(sizes.astype(np.int64), start=starts.astype(np.int64))
        if boxes:
            for box in boxes.values():
                require_float_box(box)
            low, high = (np.concatenate([getattr(box, name).ravel() for box in boxes.values()]) for name in ("low", "high"))
            self.box_space = spaces.Box(low, high, dtype=low.dtype.type)

    def split_parts(self, parts: Sequence[Any]) -> dict[Path, Any]:
        """A (batch, *shape) array or tensor for each leaf."""
        batches = {}
        for paths, part in zip(self._groups, parts, strict=True):
            start = 0
            for path in paths:
                shape = self.leaves[path].shape
                batches[path] = part[:, start : start + math.prod(shape)].reshape(-1, *shape)
                start += math.prod(shape)
        return {path: batches[path] for path in self.leaves}

    def build_actions(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """An object array of tuples or dicts, which SB3's VecEnvs hand out one per env."""
        batches = {path: batch.astype(self.leaves[path].dtype) for path, batch in self.split_parts(parts).items()}
        actions = np.empty(len(parts[0]), object)
        for row in range(len(actions)):
            actions[row] = _build_node(self.space, (), batches, row)
        return actions

    def flatten_actions(self, actions: Any) -> list[np.ndarray]:
        """From a list or object array of actions, one action, or a tuple or dict of batches."""
        is_by_row = isinstance(actions, (list, np.ndarray))

        def read_leaf(path: Path) -> np.ndarray:
            batch = to_numeric_array(
                "actions", [get_leaf(action, path) for action in actions] if is_by_row else get_leaf(actions, path)
            )
            shape = self.leaves[path].shape
            if shape not in (batch.shape, batch.shape[1:]):
                raise ValueError(f"actions have the shape {batch.shape} at {list(path)}, but its space has {shape}.")
            return batch.reshape(-1, math.prod(shape))

        return [np.concatenate([read_leaf(path) for path in paths], axis=1) for paths in self._groups]


def get_leaf(node: Any, path: Path) -> Any:
    try:
        return reduce(getitem, path, node)
    except (KeyError, IndexError, TypeError):
        raise ValueError(f"Expected the structure of action_space, but found no entry at {list(path)}.") from None


def _list_leaves(space: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if not isinstance(space, (spaces.Tuple, spaces.Dict)):
        yield path, space
        return
    for key, child in space.items() if isinstance(space, Mapping) else enumerate(space):
        yield from _list_leaves(child, (*path, key))


def _build_node(space: Any, path: Path, batches: dict[Path, np.ndarray], row: int) -> Any:
    if path in batches:
        return batches[path][row]
    if isinstance(space, Mapping):
        return {key: _build_node(child, (*path, key), batches, row) for key, child in space.items()}
    return tuple(_build_node(child, (*path, index), batches, row) for index, child in enumerate(space))
