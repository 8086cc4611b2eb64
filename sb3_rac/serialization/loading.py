"""Reading models, checkpoints and replay buffers. A keyword takes effect or is refused by name."""

from __future__ import annotations

import base64
import copy
import inspect
import io
import json
import pickle
import re
import zipfile
from typing import TYPE_CHECKING, Any

import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.utils import check_for_correct_spaces, get_system_info
from stable_baselines3.her import HerReplayBuffer

from sb3_rac import settings
from sb3_rac.buffers import CompactReplayBuffer
from sb3_rac.collection.collector import Collector
from sb3_rac.config import HYPERPARAMETERS
from sb3_rac.formats import migrations
from sb3_rac.formats.files import Target, open_to_read, require_known_format
from sb3_rac.formats.pickling import ForeignBytecodeError, Unpickler, load_pickle
from sb3_rac.offline import OfflineProgress
from sb3_rac.parsing import parse_automatic, parse_flag, suggest_choice
from sb3_rac.policies import get_policy_class
from sb3_rac.serialization.run_state import RUN_STATE_ENTRY, restore_run_state
from sb3_rac.serialization.saving import compute_fingerprint
from sb3_rac.training.statistics import ReplayStatistics

if TYPE_CHECKING:
    from sb3_rac.rac import RAC

_TRAINING_ONLY = ("learning_rate", "action_noise", "replay_buffer_class", "replay_buffer_kwargs")
"""A model whose file holds foreign bytecode for one of these still opens and predicts."""
_REPLAY_HYPERPARAMETERS = ("buffer_size", "replay_buffer_class", "replay_buffer_kwargs", "optimize_memory_usage")


def load_model[Model: RAC](
    model_class: type[Model],
    path: Target,
    env: Any,
    device: torch.device | str,
    custom_objects: dict[str, Any],
    print_system_info: bool,
    force_reset: bool,
    kwargs: dict[str, Any],
) -> Model:
    _require_known_keywords(model_class, kwargs)
    with open_to_read(path, ".zip") as file:
        saved, system_info = _read_json(file, str(path))
        if print_system_info:
            print(f"== CURRENT SYSTEM INFO ==\n{get_system_info(False)[1]}\n== SAVED MODEL SYSTEM INFO ==\n{system_info}")
        changes = {key: value for key, value in custom_objects.items() if key in saved or key in HYPERPARAMETERS} | kwargs
        original = _deserialize_attributes(
            saved, system_info, str(path), replaced=changes.keys() - {"policy_kwargs"} | custom_objects.keys()
        )
        data = _apply_changes(original, changes, compare_policy_kwargs="policy_kwargs" not in custom_objects)
        if env is None:
            env = data.get("env")
        else:
            env = model_class._wrap_env(env, data.get("verbose", 0))
            check_for_correct_spaces(env, data["observation_space"], data["action_space"])
            data |= {"n_envs": env.num_envs, "env": env} | ({"_last_obs": None} if force_reset else {})

        data["policy_class"] = get_policy_class(data["policy_class"], model_class.policy_aliases)
        model = model_class(policy=data["policy_class"], env=env, device=device, _init_setup_model=False)
        data["_collector"], statistics = Collector(**data["_collector"]), data.pop("_statistics")
        data["_offline"] = progress = OfflineProgress(**data.get("_offline", {}))
        data.pop("device", None)
        vars(model).update(data)
        model._setup_model()
        model.set_parameters(file, device=device)
        if parse_automatic("ent_coef", model.ent_coef) != parse_automatic("ent_coef", original.get("ent_coef", "auto")):
            model.temperature.configure(model.ent_coef)
        if model.use_sde:
            model.policy.reset_noise()
        is_same_run = model.seed in (None, original.get("seed"))
        if is_same_run:
            vars(model).update({key: data[key] for key in ("_rng", "_noise_key") if key in data})

        with zipfile.ZipFile(file) as archive:
            is_checkpoint = RUN_STATE_ENTRY in archive.namelist()
            if not is_checkpoint:
                progress.step_count = progress.total_step_count = 0
            restores_run = is_checkpoint and (env is not None or progress.total_step_count > 0)
            if is_same_run and (restores_run or not is_checkpoint):
                model._own_checkpoints.add(compute_fingerprint(archive))
            if restores_run:
                state = read_run_state(archive, str(path))
                _require_same_replay_settings(model, original, changes)
                _adopt_replay_buffer(model, state["replay_buffer"], truncate_last_traj=True)
                restore_run_state(model, state, restore_random_state=is_same_run)
            elif "replay_buffer" not in data:
                model._collector.replay_step_count = 0
                statistics = statistics | dict(position=0, slot_count=0, pending_slot_count=0)
        model._statistics = ReplayStatistics(**statistics)
    return model


def read_run_state(archive: zipfile.ZipFile, description: str) -> dict[str, Any]:
    with archive.open(RUN_STATE_ENTRY) as entry:
        return load_pickle(entry, description)


def prepare_parameters(model: RAC, source: Any, device: torch.device | str) -> dict[str, Any]:
    """The argument of `set_parameters`, a dict or a file, in the current format. A file may rebuild the policy."""
    if isinstance(source, dict):
        parameters = copy.deepcopy(source)  # optimizers keep the tensors that they are given, which would link two models
    else:
        with open_to_read(source, ".zip") as file:
            architecture = migrations.migrate_architecture(_read_json(file, str(source))[0]["_architecture"])
            _, parameters, _ = load_from_zip_file(file, load_data=False, device=device)
        if any(
            value != model._architecture[key] and model.policy_kwargs.get(key) is None for key, value in architecture.items()
        ):
            model._architecture = architecture
            settings.build_policy(model)
    return migrations.migrate_parameters(parameters, [name for name, _ in model.critic.named_parameters()])


def load_replay_buffer(model: RAC, path: Target, truncate_last_traj: bool) -> None:
    with open_to_read(path, ".pkl") as file:
        _adopt_replay_buffer(model, load_pickle(file, str(path)), truncate_last_traj)


def _adopt_replay_buffer(model: RAC, buffer: Any, truncate_last_traj: bool) -> None:
    if isinstance(buffer, dict) and "_stores" in buffer:
        state, buffer = buffer, CompactReplayBuffer.__new__(CompactReplayBuffer)
        buffer.__setstate__(state)
    if not isinstance(buffer, ReplayBuffer):
        raise ValueError(f"Expected a replay buffer, but the file holds a {type(buffer).__name__}, or is damaged.")
    if buffer.n_envs != model.n_envs:
        raise ValueError(f"The replay buffer was filled by {buffer.n_envs} envs, but the model has {model.n_envs}.")
    codec = model.actor.codec
    # SAC's buffers name the env's own Box, but hold the same scaled actions as ours.
    is_from_sac = codec.box_size and buffer.action_space == codec.space and buffer.actions.dtype.kind == "f"
    check_for_correct_spaces(buffer, model.observation_space, codec.space if is_from_sac else codec.canonical_space)  # type: ignore[arg-type]
    settings.configure_replay_buffer(model, buffer)
    buffer.device = model.device
    if isinstance(buffer, HerReplayBuffer):
        assert model.env is not None, "You must pass an environment at load time when using `HerReplayBuffer`"
        buffer.set_env(model.env)
        if truncate_last_traj:
            buffer.truncate_last_trajectory()
    model.replay_buffer, model._collector.replay_step_count = buffer, buffer.size() * buffer.n_envs


def _read_json(file: Any, description: str) -> tuple[dict[str, Any], str]:
    """The model's attributes, still serialized, and SB3's description of the system that saved them."""
    try:
        with zipfile.ZipFile(file) as archive:
            entries = {name: archive.read(name) for name in archive.namelist() if name != RUN_STATE_ENTRY}  # checks CRCs
        saved = json.loads(entries["data"])
    except (zipfile.BadZipFile, KeyError, ValueError, OSError, EOFError, RuntimeError) as error:
        raise ValueError(f"{description} is damaged, or is not a saved model: {error}") from error
    require_known_format(saved.get("format_version"), description)
    return saved, entries.get("system_info.txt", b"").decode()


def _deserialize_attributes(saved: dict[str, Any], system_info: str, description: str, replaced: Any) -> dict[str, Any]:
    """SB3's `json_to_data` would run foreign bytecode, and only warn about an attribute that it cannot restore."""
    version = re.search(r"Python: (\d+\.\d+)", system_info)
    data, missing = {}, dict(saved.get("_missing_hyperparameters", {}))
    for key, value in saved.items():
        if not (isinstance(value, dict) and ":serialized:" in value):
            data[key] = value
            continue
        unpickler = Unpickler(io.BytesIO(base64.b64decode(value[":serialized:"])))
        unpickler.python_version = version[1] if version else "of an unknown version"
        try:
            # A replaced entry is read only to compare it, since the replacement may be there to avoid its imports.
            if key not in replaced or key in _REPLAY_HYPERPARAMETERS:
                data[key] = unpickler.load()
        except (ImportError, AttributeError, TypeError, RuntimeError, pickle.UnpicklingError) as error:
            if isinstance(error, ForeignBytecodeError) and key in _TRAINING_ONLY:
                missing[key] = str(error)
            elif key not in replaced:
                raise ValueError(
                    f"Cannot restore {key!r} from {description}: {error}. Give it to load(): custom_objects={{{key!r}: ...}}."
                ) from error
    data["_missing_hyperparameters"] = {key: reason for key, reason in missing.items() if key not in replaced}
    return migrations.migrate_attributes(data)


def _apply_changes(original: dict[str, Any], changes: dict[str, Any], compare_policy_kwargs: bool) -> dict[str, Any]:
    """The saved attributes with the caller's changes, and without what those make stale."""
    data = original | changes
    if "use_sde" in changes and parse_flag("use_sde", changes["use_sde"]) != original.get("use_sde"):
        raise ValueError("load() cannot change 'use_sde': the saved actor has other layers.")
    if original["_architecture"]["bin_count"] and data["action_resolution"] != original.get("action_resolution"):
        raise ValueError("load() cannot change 'action_resolution': it sets the cells of a binned policy.")
    if "policy_kwargs" in changes and compare_policy_kwargs:
        given = {"use_sde": original["use_sde"], **(changes["policy_kwargs"] or {})}
        if given != original["policy_kwargs"]:
            raise ValueError(f"load() cannot change policy_kwargs: the stored policy kwargs are {original['policy_kwargs']}.")
    data["_default_names"] = set(original["_default_names"]) - changes.keys()
    if "target_entropy" in changes:
        data["_target_is_share"] = False
    buffer_kwargs = data.get("replay_buffer_kwargs") or {}
    if "gamma" in changes and "replay_buffer_kwargs" not in changes:
        data["replay_buffer_kwargs"] = {key: value for key, value in buffer_kwargs.items() if key != "gamma"}
    is_n_steps_stale = "n_steps" in buffer_kwargs or ("ent_coef" in changes and "n_steps" in data["_default_names"])
    if is_n_steps_stale and "n_steps" not in changes:
        data["n_steps"] = None
    if "stats_window_size" in changes:
        data["ep_info_buffer"] = None
    return data


def _require_known_keywords(model_class: type, kwargs: dict[str, Any]) -> None:
    """A subclass's constructor may add keywords, which become attributes as in SB3."""
    subclasses = [each for each in model_class.__mro__ if hasattr(each, "save_checkpoint") and "__init__" in vars(each)]
    known = {name for each in subclasses for name in inspect.signature(vars(each)["__init__"]).parameters}
    known -= {"self", "args", "kwargs", "policy", "_init_setup_model"}
    for name in kwargs.keys() - known:
        raise ValueError(f"load() cannot change {name!r}. {suggest_choice(name, sorted(known))}")


def _require_same_replay_settings(model: RAC, original: dict[str, Any], changes: dict[str, Any]) -> None:
    def normalize(name: str, value: Any) -> Any:
        if name == "replay_buffer_kwargs":  # these two are read when sampling
            return {key: entry for key, entry in (value or {}).items() if key not in ("gamma", "n_steps")}
        return None if value is CompactReplayBuffer else value

    for name in changes.keys() & original.keys() & set(_REPLAY_HYPERPARAMETERS):
        if normalize(name, getattr(model, name)) != normalize(name, original[name]):
            raise ValueError(
                f"{name} cannot change, since the checkpoint's replay buffer was made with {original[name]!r}. "
                "To start with an empty buffer, load it without `env`, then call set_env()."
            )
