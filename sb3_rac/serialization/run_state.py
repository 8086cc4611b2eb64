"""What a checkpoint holds besides the model and its replay: normalization statistics, and the random state of the run."""

from __future__ import annotations

import random
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from sb3_rac.replay.adapters import end_episodes

if TYPE_CHECKING:
    from sb3_rac.rac import RAC

RUN_STATE_ENTRY = "run_state.pkl"
_STATISTICS = ("obs_rms", "ret_rms")
_SDE_MATRICES = ("exploration_mat", "exploration_matrices")


def capture_run_state(model: RAC) -> dict[str, Any]:
    is_offline = model._offline.total_step_count > 0
    if model.env is None and not is_offline:
        raise ValueError("A checkpoint needs the model's env: pass `env` to load(), or use save().")
    return {
        "normalizer": model.get_vec_normalize_env(),  # pickles without its envs
        "env_random_states": None if is_offline else model._collector.get_stepper(model).get_random_states(),
        "sde_matrices": {
            name: getattr(model.actor.action_dist, name).detach().cpu() for name in _SDE_MATRICES * model.use_sde
        },
        # Action noise, gSDE, dropout and SB3's buffers sample from these.
        "global_random_states": (random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()),
        "cuda_random_state": torch.cuda.get_rng_state(model.device).numpy() if model.device.type == "cuda" else None,
    }


def _copy_statistics(source: Any, normalizer: Any) -> None:
    vars(normalizer).update({name: vars(source)[name] for name in _STATISTICS if name in vars(source)})


def _restart_episodes(model: RAC, state: dict[str, Any], restore_random_state: bool) -> None:
    """Start a new episode in each env: the one that was next, if the run stopped at an episode's end."""
    env, normalizer = model.env, model.get_vec_normalize_env()
    assert env is not None
    env.reset()  # consumes the pending seeds, and any that a wrapper sets on its first reset
    for index, random_state in enumerate(state["env_random_states"]):
        if restore_random_state and random_state is not None:
            bit_generator = getattr(np.random, random_state["bit_generator"])()
            bit_generator.state = random_state
            env.set_attr("np_random", np.random.Generator(bit_generator), index)
    end_episodes(model.replay_buffer)
    if normalizer is None:
        model._collector.start_episodes(model, env.reset())
    else:
        _copy_statistics(state["normalizer"], normalizer)
        was_training, normalizer.training = normalizer.training, False  # the statistics already include this reset
        model._collector.start_episodes(model, env.reset())
        normalizer.training = was_training


def restore_run_state(model: RAC, state: dict[str, Any], restore_random_state: bool) -> None:
    normalizer, saved = model.get_vec_normalize_env(), state["normalizer"]
    if (normalizer is None) != (saved is None):
        article = "no " if saved is None else ""
        raise ValueError(f"This checkpoint was trained with {article}VecNormalize: wrap the env the same way to resume.")
    if state["env_random_states"] is not None:
        _restart_episodes(model, state, restore_random_state)
    elif normalizer is not None:
        _copy_statistics(saved, normalizer)
    if restore_random_state:
        for name, matrix in state["sde_matrices"].items():
            setattr(model.actor.action_dist, name, matrix.to(model.device))
        python_state, numpy_state, torch_state = state["global_random_states"]
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch.from_numpy(torch_state.copy()))
        if state.get("cuda_random_state") is not None and model.device.type == "cuda":
            torch.cuda.set_rng_state(torch.from_numpy(state["cuda_random_state"].copy()), model.device)
