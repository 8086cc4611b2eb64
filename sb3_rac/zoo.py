"""`rac` as an algorithm of rl_zoo3.

Importing the zoo runs `register`, so this module imports the zoo only inside functions.
"""

import contextlib
import copy
import functools
import inspect
import io
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from sb3_rac import RAC, Checkpoint

_PACKAGE = Path(__file__).parent
# A wheel carries the file inside the package; a checkout has it at the top.
HYPERPARAMS = _PACKAGE / "rac.yml" if (_PACKAGE / "rac.yml").exists() else _PACKAGE.parent / "hyperparams" / "rac.yml"


def register() -> None:
    """Add `rac` to the zoo. Call it explicitly only where start-up hooks do not run, as in an already open notebook."""
    from rl_zoo3.exp_manager import ExperimentManager
    from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
    from rl_zoo3.utils import ALGOS

    if ALGOS.get("rac") is RAC:
        return
    ALGOS["rac"] = RAC
    HYPERPARAMS_SAMPLER["rac"] = sample_params
    HYPERPARAMS_CONVERTER["rac"] = convert_params
    initialize = ExperimentManager.__init__

    @functools.wraps(initialize)
    def initialize_with_default_yaml(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        if self.algo == "rac" and not inspect.signature(initialize).bind(self, *args, **kwargs).arguments.get("config"):
            self.config = str(HYPERPARAMS)

    ExperimentManager.__init__ = initialize_with_default_yaml  # type: ignore[method-assign]
    for override in (_read_hyperparameters, _create_callbacks, _objective):
        _override_method(ExperimentManager, override.__name__.removeprefix("_"), override)


def _override_method(cls: type, name: str, override: Callable) -> None:
    """Make the method `name` call `override(original, self, ...)` if the algorithm is `rac`."""
    original = getattr(cls, name)

    @functools.wraps(original)
    def dispatch(self: Any, *args: Any, **kwargs: Any) -> Any:
        return override(original, self, *args, **kwargs) if self.algo == "rac" else original(self, *args, **kwargs)

    setattr(cls, name, dispatch)


def _read_hyperparameters(original: Callable, manager: Any) -> Any:
    """Apply `--trial-id`. The zoo ignores trial 0, and replaces all of `replay_buffer_kwargs` with the tuned keys."""
    if manager.trial_id is None:
        return original(manager)
    if not (manager.storage and manager.study_name):
        raise ValueError(f"--trial-id {manager.trial_id} needs --storage and --study-name.")
    trial_params = manager.load_trial(manager.storage, manager.study_name, manager.trial_id)
    manager.trial_id = None
    if tuned_kwargs := trial_params.get("replay_buffer_kwargs"):
        with contextlib.redirect_stdout(io.StringIO()):
            kwargs = original(manager)[0].get("replay_buffer_kwargs") or {}
        # A string stays a Python expression, which the zoo evaluates later.
        trial_params["replay_buffer_kwargs"] = (
            f"({kwargs}\n) | {tuned_kwargs}" if isinstance(kwargs, str) else kwargs | tuned_kwargs
        )
    manager.custom_hyperparams = trial_params | (manager.custom_hyperparams or {})
    return original(manager)


def _create_callbacks(original: Callable, manager: Any) -> None:
    manager.callbacks = [_relocate_checkpoints(callback, manager.save_path) for callback in manager.callbacks]
    original(manager)


def _objective(original: Callable, manager: Any, trial: Any) -> float:
    from rl_zoo3.utils import get_callback_list

    manager = copy.copy(manager)  # the threads of --n-jobs share the original
    callbacks = get_callback_list({"callback": manager.specified_callbacks})
    manager.specified_callbacks = [
        _relocate_checkpoints(each, manager.save_path, f"trial_{trial.number}") for each in callbacks
    ]
    trial.set_user_attr("has_default_buffer", not manager._hyperparams.get("replay_buffer_class"))
    return original(manager, trial)


def _relocate_checkpoints(callback: BaseCallback, run_directory: str, subdirectory: str = "") -> BaseCallback:
    """Resolve relative `Checkpoint` paths against `run_directory`, and insert `subdirectory` before each file name.

    Changed callbacks are copies, since a Python config file gives every trial the same instances.
    """
    if isinstance(callback, CallbackList):
        callback = copy.copy(callback)
        callback.callbacks = [_relocate_checkpoints(each, run_directory, subdirectory) for each in callback.callbacks]
    elif isinstance(callback, Checkpoint) and isinstance(callback.path, (str, os.PathLike)):
        path = run_directory / Path(callback.path).expanduser()
        callback = copy.copy(callback)
        callback.path = path.parent / subdirectory / path.name
    return callback


def sample_params(trial: Any, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    """Sample a trial. Every sample is valid for every env, since an error in the constructor would end the study."""
    from rl_zoo3.hyperparams_opt import sample_her_params

    family = trial.suggest_categorical("regularizer", ["tsallis", "cos", "exp", "shannon"])
    if family == "tsallis":
        trial.suggest_float("tsallis_q", 1.25, 3.0)
    elif family == "cos":
        trial.suggest_float("cos_theta", 0.5, math.pi / 2)
    elif family == "exp":
        trial.suggest_float("exp_q", 1.5, 5.0)
        trial.suggest_float("exp_k", 0.0, 1.0)

    if trial.suggest_categorical("temperature", ["auto", "fixed"]) == "fixed":
        trial.suggest_float("ent_coef", 1e-3, 3.0, log=True)
    elif n_actions > 0:
        trial.suggest_float("target_entropy", -2.0 * n_actions, 0.0)
    else:
        trial.suggest_float("entropy_share", 0.02, 0.6, log=True)
    if n_actions == 0:
        trial.suggest_float("exploration_eps", 0.005, 0.3, log=True)
        trial.suggest_float("actor_widening", 1, 16, log=True)
    trial.suggest_float("pessimism", 0, 1, step=0.25)
    if trial.user_attrs.get("has_default_buffer", True) and not additional_args["using_her_replay_buffer"]:
        trial.suggest_int("n_steps", 1, 12, log=True)

    trial.suggest_float("one_minus_gamma", 1e-3, 0.05, log=True)
    if not trial.suggest_categorical("default_learning_rate", [True, False]):  # which decays
        trial.suggest_float("learning_rate", 1e-4, 5e-3, log=True)
    trial.suggest_float("tau", 0.005, 0.3, log=True)
    trial.suggest_int("batch_size_pow", 5, 8)
    if not trial.suggest_categorical("default_net_arch", [True, False]):
        trial.suggest_categorical("net_arch", ["small", "medium"])
    params = dict(trial.params)
    if additional_args["using_her_replay_buffer"]:
        params = sample_her_params(trial, params, additional_args["her_kwargs"])
    return convert_params(params)


def convert_params(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """Convert a trial's parameters to RAC's keywords."""
    from rl_zoo3.hyperparams_opt import convert_offpolicy_params

    params = convert_offpolicy_params({"net_arch": "small"} | sampled_params)
    if params.pop("default_net_arch", False):
        del params["policy_kwargs"]
    params.pop("default_learning_rate", None)
    family = params["regularizer"]
    names = [name for name in params if name.startswith(f"{family}_")]
    arguments = ", ".join(f"{name.removeprefix(f'{family}_')}={params.pop(name):.4f}" for name in names)
    params["regularizer"] = f"{family}({arguments})" if arguments else family
    if params.pop("temperature") == "auto":
        params["ent_coef"] = "auto"
    if "entropy_share" in params:
        params["target_entropy"] = f"auto_{params.pop('entropy_share'):.4f}"
    her = {name: params.pop(name) for name in ("n_sampled_goal", "goal_selection_strategy") if name in params}
    return {"replay_buffer_kwargs": her, **params} if her else params
