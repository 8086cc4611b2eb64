"""Logged transitions, from the env's own format to replay's. Each error names the field, and the row if it has one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import maybe_transpose

from sb3_rac.buffers import Transitions
from sb3_rac.networks.actors import Actor
from sb3_rac.parsing import to_numeric_array
from sb3_rac.spaces.masks import MASK_KEY, OBSERVATION_KEY, flatten_mask, get_newest_mask
from sb3_rac.spaces.nested_actions import get_choice_ranges
from sb3_rac.spaces.observations import flatten_observation, get_parts, map_parts

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_ROWS_PER_CHUNK = 2**16


def convert_transitions(actor: Actor, space: spaces.Space, fields: dict[str, Any]) -> Transitions:
    """:param fields: the arguments of `RAC.add_transitions`."""
    rewards = _read_numbers("rewards", fields["rewards"], (), None)
    count = len(rewards)
    tree, observation_keys = actor.codec.tree, {str(key).partition("/")[0] for key in get_parts(space)}
    action_arity = len(tree.space) if tree is not None and isinstance(tree.space, spaces.Tuple) else None
    arities = dict.fromkeys(("observations", "next_observations"), sum(map(str.isdigit, observation_keys)))
    for name, arity in (arities | {"actions": action_arity}).items():
        # `zip(*rows)` gives tuples of rows, while a Tuple space has a tuple of batches.
        if isinstance(fields[name], tuple) and len(fields[name]) == count != arity:
            fields = fields | {name: list(fields[name])}
    terminated = _read_flags("terminated", fields["terminated"], count)
    truncated = np.zeros(count, bool) if fields["truncated"] is None else _read_flags("truncated", fields["truncated"], count)
    actions = actor.codec.encode(fields["actions"])
    _require_row_count("actions", len(actions), count)
    observations, next_observations = (_read_observations(actor, space, prefix, fields, count) for prefix in ("", "next_"))
    if actor.preprocessor.mask_layout.observed:
        is_empty = actor.codec.find_empty_rows(get_newest_mask(next_observations[MASK_KEY], actor.codec.mask_length))
        _require_rows("next_action_masks", ~is_empty | terminated, "has no legal action, but is not terminal")
    if actor.preprocessor.mask_layout.observed or getattr(actor, "conditional_mask", None) is not None:
        _require_rows("actions", _find_legal_rows(actor, observations, actions), "is masked")
    return Transitions(observations, actions, rewards, next_observations, terminated, truncated)


def read_minari_dataset(dataset: Any, needs_masks: bool) -> dict[str, Any]:
    """The arguments of `RAC.add_transitions`. Masks come from the episodes' `infos`, unless they are observed."""
    if isinstance(dataset, str):
        try:
            import minari
        except ImportError as error:
            raise ImportError(
                "Reading a dataset needs the `minari` extra: in the checkout, pip install '.[minari]'"
            ) from error
        dataset = minari.load_dataset(dataset.strip())
    if not hasattr(dataset, "iterate_episodes"):
        raise ValueError(f"dataset must be a Minari dataset or its id, but got {dataset!r}.")
    episodes = list(dataset.iterate_episodes())
    if not episodes:
        raise ValueError("The dataset has no episodes.")

    def join(batches: list[Any], rows: slice = slice(None)) -> Any:
        if isinstance(batches[0], Mapping):
            return {key: join([batch[key] for batch in batches], rows) for key in batches[0]}
        if isinstance(batches[0], tuple):
            return tuple(join(list(parts), rows) for parts in zip(*batches, strict=True))
        return np.concatenate([batch[rows] for batch in batches])

    fields = {name: join([getattr(episode, name) for episode in episodes]) for name in ("actions", "rewards")}
    fields["terminated"] = join([episode.terminations for episode in episodes])
    # An episode that was cut short without a flag must not continue into the next.
    fields["truncated"] = join([np.append(episode.truncations[:-1], True) for episode in episodes])
    has_masks = needs_masks and all(MASK_KEY in (episode.infos or {}) for episode in episodes)
    for prefix, rows in (("", slice(-1)), ("next_", slice(1, None))):
        fields[f"{prefix}observations"] = join([episode.observations for episode in episodes], rows)
        fields[f"{prefix}action_masks"] = join([episode.infos[MASK_KEY] for episode in episodes], rows) if has_masks else None
    return fields


def _read_observations(actor: Actor, space: spaces.Space, prefix: str, fields: dict[str, Any], count: int) -> Any:
    name, mask_name, part_spaces = f"{prefix}observations", f"{prefix}action_masks", get_parts(space)
    given, masks, is_masked = fields[name], fields[mask_name], actor.preprocessor.mask_layout.observed
    if masks is not None and not is_masked:
        raise ValueError(
            f"{mask_name} would be ignored, since this model's env has no masks. Give the env an action_masks() method, "
            "or build the model on sb3_rac.envs.SpacesEnv(observation_space, action_space, is_masked=True)."
        )
    parts = _split_observations(given, part_spaces)
    if is_masked and masks is None and MASK_KEY not in parts:
        raise ValueError(f"{mask_name} is required, since this model's env has action masks.")
    if masks is not None:
        masks = _read_masks(mask_name, masks, actor, count)
        if MASK_KEY not in parts and masks.size != count * np.prod(part_spaces[MASK_KEY].shape):
            masks = np.tile(masks, np.prod(part_spaces[MASK_KEY].shape) // masks.shape[1])  # only the newest is read
        observed = parts.get(MASK_KEY, 1)
        parts[MASK_KEY] = masks.reshape(count, *part_spaces[MASK_KEY].shape) & (np.asarray(observed) > 0)
    if parts.keys() != part_spaces.keys():
        raise ValueError(f"{name} has the keys {list(parts)}, but observation_space is {space}.")
    arrays = {
        key: _read_part(name if key is None else f"{name}[{key!r}]", parts[key], part, count)
        for key, part in part_spaces.items()
    }
    return arrays.get(None, arrays)


def _split_observations(given: Any, part_spaces: Mapping[Any, Any]) -> dict[Any, Any]:
    """By flat key, from a structure of batches or from a list of single observations."""
    if None in part_spaces:
        return {None: given}
    if part_spaces.keys() == {OBSERVATION_KEY, MASK_KEY} and not _is_mapping_or_list_of_them(given):
        return {OBSERVATION_KEY: given}
    if isinstance(given, (Mapping, tuple)):
        return flatten_observation(given, part_spaces)
    rows = [flatten_observation(row, part_spaces) for row in given]
    return {key: [row.get(key) for row in rows] for key in (rows[0] if rows else ())}


def _is_mapping_or_list_of_them(value: Any) -> bool:
    return isinstance(value, Mapping) or (
        isinstance(value, (list, np.ndarray)) and len(value) and isinstance(value[0], Mapping)
    )  # type: ignore[return-value]


def _read_part(name: str, value: Any, space: Any, count: int) -> np.ndarray:
    array = to_numeric_array(name, value)
    array = _read_numbers(name, maybe_transpose(array, space) if array.ndim == 4 else array, space.shape, count)
    if not isinstance(space, spaces.Box):
        sizes, starts = get_choice_ranges(space)
        indices = array.reshape(count, -1) - starts
        _require_rows(name, (indices >= 0) & (indices < sizes), f"is outside {space}")
    converted = array.astype(space.dtype, copy=False)
    if converted.dtype.kind != "f" and converted is not array:
        _require_rows(name, converted == array, f"does not fit the dtype of {space}")
    return converted


def _read_masks(name: str, masks: Any, actor: Actor, count: int) -> np.ndarray:
    codec = actor.codec
    if isinstance(masks, tuple) and all(np.ndim(part) == 2 for part in masks):  # one batch per dimension
        masks = np.concatenate(masks, axis=1)
    if not isinstance(masks, np.ndarray) or masks.dtype == object:
        masks = [flatten_mask(mask, codec.tree) for mask in masks]
    array = to_numeric_array(name, masks)
    return _read_numbers(name, array.reshape(len(array), -1) if array.ndim > 2 else array, (codec.mask_length,), count) != 0


def _read_flags(name: str, value: Any, count: int) -> np.ndarray:
    array = _read_numbers(name, value, (), count)
    _require_rows(name, (array == 0) | (array == 1), "is neither true nor false")
    return array.astype(bool)


def _read_numbers(name: str, value: Any, shape: tuple[int, ...], count: int | None) -> np.ndarray:
    array = to_numeric_array(name, value)
    if array.ndim and {array.shape[1:], shape} == {(), (1,)}:  # a column stands for a scalar, and the reverse
        array = array.reshape(len(array), *shape)
    if not array.ndim or array.shape[1:] != shape or not len(array):
        raise ValueError(f"{name} must have one or more rows of the shape {shape}, but has the shape {array.shape}.")
    _require_row_count(name, len(array), count or len(array))
    if array.dtype.kind == "f":
        _require_rows(name, np.abs(array) <= _FLOAT32_MAX, "is NaN or infinite")
    return array


@torch.no_grad()
def _find_legal_rows(actor: Any, observations: Any, actions: np.ndarray) -> np.ndarray:
    codec, results = actor.codec, []
    for start in range(0, len(actions), _ROWS_PER_CHUNK):
        rows = slice(start, start + _ROWS_PER_CHUNK)
        chunk = torch.as_tensor(actions[rows], device=actor.device)
        obs = map_parts(lambda part, rows=rows: torch.tensor(part[rows], device=actor.device), observations)
        legal = actor.get_legal(actor.preprocessor(obs), chunk, is_strict=True).flatten(1).expand(len(chunk), -1)
        results.append(legal.gather(1, codec.to_output_indices(chunk)).all(1).cpu().numpy())
    return np.concatenate(results)


def _require_row_count(name: str, found: int, expected: int) -> None:
    if found != expected:
        raise ValueError(f"{name} has {found} rows, but rewards has {expected}.")


def _require_rows(name: str, is_valid: np.ndarray, problem: str) -> None:
    if not is_valid.all():
        raise ValueError(f"{name}: row {int(is_valid.reshape(len(is_valid), -1).all(1).argmin())} {problem}.")
