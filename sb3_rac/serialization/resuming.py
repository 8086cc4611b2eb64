"""Continues the run that wrote a checkpoint."""

from __future__ import annotations

import inspect
import math
from typing import TYPE_CHECKING, Any

from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback

from sb3_rac import offline
from sb3_rac.formats.files import Target
from sb3_rac.parsing import parse_non_negative
from sb3_rac.serialization.checkpoints import Checkpoint

if TYPE_CHECKING:
    from sb3_rac.rac import RAC


def resume_run[Model: RAC](
    model_class: type[Model], path: Target, env: Any, total_timesteps: int | None, kwargs: dict[str, Any]
) -> Model:
    if kwargs.pop("reset_num_timesteps", False):
        raise ValueError("resume() continues the step count, so reset_num_timesteps cannot be True: use load() and learn().")
    learn_kwargs = {name: kwargs.pop(name) for name in inspect.signature(model_class.learn).parameters.keys() & kwargs.keys()}
    kwargs["force_reset"] = True
    model = model_class.load(path, env, **kwargs)
    progress = model._offline
    if env is None and not progress.total_step_count:
        raise ValueError(f"{path} is not a checkpoint of learn_offline, so resume() needs an env.")
    if model._last_obs is None and not progress.total_step_count:
        raise ValueError(f"{path} is a model without its replay, not a checkpoint: use RAC.load() and learn().")
    given = learn_kwargs.pop("callback", None)
    callbacks = given if isinstance(given, list) else [] if given is None else [given]
    callbacks = [each if isinstance(each, BaseCallback) else ConvertCallback(each) for each in callbacks]
    if model.checkpoint_interval and Checkpoint.is_missing(callbacks, path):
        callbacks.append(Checkpoint(path, model.checkpoint_interval))
    total = progress.total_step_count or model._total_timesteps
    total = total if total_timesteps is None else math.ceil(parse_non_negative("total_timesteps", total_timesteps))
    if not progress.total_step_count:
        return model.learn(max(total - model.num_timesteps, 0), callbacks, reset_num_timesteps=False, **learn_kwargs)
    offline.run_offline_steps(model, progress.step_count, total, callbacks, learn_kwargs.get("progress_bar", False))
    return model
