"""Conversion of format version 1 to the current format. No other module knows the earlier names."""

import re
import zlib
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

MOVED_CLASSES = {
    ("sb3_rac.extractors", "CompactCNN"): ("sb3_rac.networks.extractors", "CompactCNN"),
    ("sb3_rac.masks", "MaskLayout"): ("types", "SimpleNamespace"),
    ("sb3_rac.frames", "FrameStore"): ("types", "SimpleNamespace"),
    ("sb3_rac.value_scale", "ReturnTracker"): ("types", "SimpleNamespace"),
}

_COLLECTOR_NAMES = {
    "_steps_lived": "lifetime_step_count",
    "_steps_in_replay": "replay_step_count",
    "_rollout_steps": "rollout_step_count",
    "_rollout_episodes": "rollout_episode_count",
}
_ACTION_LAYOUT = {"factored": None, "autoregressive": False, "joint_mask": False, "bin_count": 0}
_PLAIN_CRITICS = {"n_atoms": 0, "batch_norm": False, "normalize_weights": False, "advantage_learning": 0}
_MEMBER_KEY = re.compile(r"(critic(?:_target)?)\.qf(\d+)\.(\d+)\.(.+)")


def migrate_attributes(data: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a saved model."""
    data["_architecture"] = migrate_architecture(data["_architecture"])
    data.setdefault("image_shift", 0)
    data.setdefault("exploration_decay_steps", 0)
    data.setdefault("_default_names", ["n_steps"] * data.pop("_n_steps_is_default", False))
    if data.pop("format_version") > 1:
        return data
    data["_collector"] = {new: data.pop(old) for old, new in _COLLECTOR_NAMES.items() if old in data}
    data["_statistics"] = {
        "has_value_scale": data.pop("_has_value_scale", False),
        "scanned_row_count": min(data["_collector"].get("replay_step_count", 0), data.get("buffer_size", 0)),
    }
    data.pop("_returns", None)
    # True was the default, and did not wait for a compiler.
    data["fast_update"] = "auto" if data.get("fast_update", True) else False
    return data


def migrate_architecture(architecture: dict[str, Any]) -> dict[str, Any]:
    return {"normalize_observations": False, **_ACTION_LAYOUT, **_PLAIN_CRITICS} | architecture


def migrate_constructor_parameters(parameters: dict[str, Any]) -> dict[str, Any]:
    """Those of a policy or an actor that was saved alone."""
    layout = parameters.get("mask_layout")
    migrated = migrate_architecture(parameters) | (
        {"mask_layout": vars(layout)} if isinstance(layout, SimpleNamespace) else {}
    )
    if "features_dim" not in parameters:
        return migrated
    migrated.setdefault("action_layout", {name: migrated[name] for name in _ACTION_LAYOUT})
    return {name: value for name, value in migrated.items() if name not in _ACTION_LAYOUT | _PLAIN_CRITICS}


def migrate_state_dict(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Version 1 has one network `qf<i>` per critic, whose layers are now stacked, and no `mean_bonus`."""
    sources = _map_critic_keys(state)
    stacked = {key: _stack_members(key, [state[source] for source in members]) for key, members in sources.items()}
    bonuses = {key.replace("value_scale", "mean_bonus"): torch.zeros(()) for key in state if key.endswith(".value_scale")}
    return bonuses | {key: value for key, value in state.items() if not _MEMBER_KEY.fullmatch(key)} | stacked


def migrate_parameters(parameters: dict[str, Any], critic_parameter_names: list[str]) -> dict[str, Any]:
    """The result of `get_parameters`. `critic_parameter_names` are the current names, in the optimizer's order."""
    state = parameters.get("policy", {})
    sources = _map_critic_keys(state)
    if not sources:
        return parameters
    migrated = parameters | {"policy": migrate_state_dict(state)}
    if "critic.optimizer" in parameters:
        names = [f"critic.{name}" for name in critic_parameter_names]
        members = [sources.get(name, [name]) for name in names]
        used = {source for keys in members for source in keys}
        saved = parameters["critic.optimizer"]
        moments = {key: saved["state"].get(index) for index, key in enumerate(key for key in state if key in used)}
        stacked = {
            index: _stack_moments(name, [moments[key] for key in keys], state[keys[0]]) if name in sources else moments[name]
            for index, (name, keys) in enumerate(zip(names, members, strict=True))
        }
        migrated["critic.optimizer"] = {
            "state": {index: entry for index, entry in stacked.items() if entry},
            "param_groups": [saved["param_groups"][0] | {"params": list(range(len(names)))}],
        }
    for group in (group for entry in migrated.values() for group in entry.get("param_groups", ())):
        if "amsgrad" in group and group["foreach"] is None and group["fused"] is None:
            group["fused"] = not group["differentiable"]
    return migrated


def migrate_replay_state(state: dict[str, Any]) -> dict[str, Any]:
    """The state of a `CompactReplayBuffer`."""
    if state.pop("format_version") > 1:
        return state
    is_dict = hasattr(state["observation_space"], "spaces")
    state["_stores"] = {key if is_dict else None: vars(store) for key, store in state["_stores"].items()}
    for store in state["_stores"].values():
        del store["recent"]
    # With an unknown behavior policy, a probability of 1 turns Retrace into Tree Backup, which is also unbiased.
    state["behavior_probabilities"] = np.ones_like(state["rewards"])
    state["checksum"] = zlib.crc32(state["behavior_probabilities"], state["checksum"])
    return state


def _map_critic_keys(state: dict[str, Tensor]) -> dict[str, list[str]]:
    """For each current key, the version 1 keys that it combines."""
    matches = [match for key in state if (match := _MEMBER_KEY.fullmatch(key))]
    output_index = max((int(match[3]) for match in matches), default=0)
    sources: dict[str, list[str]] = {}
    for match in matches:
        network, member, layer, name = match.groups()
        weight = state.get(f"{network}.qf{member}.{layer}.weight")
        is_linear = weight is not None and weight.ndim == 2
        module = "output_layer" if int(layer) == output_index else f"latent_q.{layer}" + ("" if is_linear else f".{member}")
        sources.setdefault(f"{network}.{module}.{name}", []).append(match[0])
    return sources


def _stack_members(key: str, tensors: list[Tensor]) -> Tensor:
    if re.search(r"\.latent_q\.\d+\.\d+\.", key):  # an activation with parameters stays separate for each member
        return tensors[0]
    stacked = torch.stack(tensors)
    return stacked.mT.contiguous() if stacked.ndim == 3 else stacked.unsqueeze(1)


def _stack_moments(key: str, entries: list[Any], parameter: Tensor) -> dict[str, Any] | None:
    """Returns None, which restarts the optimizer for this parameter, if its state is not elementwise."""
    if not all(entries):
        return None
    shapes = {name: value.shape for name, value in entries[0].items() if isinstance(value, Tensor) and value.ndim > 0}
    if any(shape != parameter.shape for shape in shapes.values()):
        return None
    return entries[0] | {name: _stack_members(key, [entry[name] for entry in entries]) for name in shapes}
