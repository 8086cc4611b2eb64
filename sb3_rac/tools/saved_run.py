"""Loading a saved model, checkpoint or zoo run directory, and rebuilding its env."""

import contextlib
import importlib
import io
import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import yaml
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize, unwrap_vec_normalize

from sb3_rac.formats.files import open_to_read
from sb3_rac.rac import RAC
from sb3_rac.serialization.loading import read_run_state
from sb3_rac.serialization.run_state import RUN_STATE_ENTRY
from sb3_rac.wrappers import ObserveActionMask


@dataclass
class SavedRun:
    model: RAC
    zoo_config_directory: Path | None
    """The directory with the zoo's config.yml, if the model is in a zoo run directory."""
    normalizer: VecNormalize | None

    @classmethod
    def open(cls, path: str | Path, vec_normalize: str | Path | None = None) -> "SavedRun":
        """Load `path`. The statistics come from `vec_normalize`, else the checkpoint, else the zoo run directory."""
        path = Path(path)
        config_directory = _find_zoo_config_directory(path if path.is_dir() else path.parent)
        if path.is_dir():
            if config_directory is None or not config_directory.parent.samefile(path):
                raise ValueError(f"{path} is not a zoo run directory such as logs/rac/CartPole-v1_1: no <env>/config.yml.")
            final_path = Path(f"{config_directory}.zip")
            path = final_path if final_path.exists() else path / "best_model.zip"
        # Only training needs these, so a schedule or buffer class that cannot be restored is no error here.
        unused: dict[str, Any] = {"learning_rate": 0.0, "replay_buffer_class": None, "replay_buffer_kwargs": {}}
        model = RAC.load(path, device="cpu", custom_objects=unused)
        normalizer = None if vec_normalize is None else read_normalizer(vec_normalize)
        if normalizer is None and model.trained_on["normalized"]:
            normalizer = _read_checkpoint_normalizer(path)
            if normalizer is None and config_directory and (config_directory / "vecnormalize.pkl").exists():
                normalizer = read_normalizer(config_directory / "vecnormalize.pkl")
        return cls(model, config_directory, normalizer)

    def make_env(self, env_id: str | None = None, seed: int = 0) -> VecEnv:
        """Rebuild the training env, with frozen observation statistics and unnormalized rewards."""
        normalizer = self.normalizer
        require_statistics(self.model.trained_on, normalizer)
        if self.zoo_config_directory is not None:
            env, stack_size = _make_zoo_env(self.zoo_config_directory, env_id, seed)
        else:
            env, stack_size = make_vec_env(lambda: self._make_gym_env(env_id), seed=seed), self.model.trained_on["frame_stack"]
        if normalizer is not None:
            if stack_size > 1 and get_obs_shape(normalizer.observation_space) != get_obs_shape(env.observation_space):
                env, stack_size = VecFrameStack(env, stack_size), 1  # the statistics are those of stacked frames
            normalizer.training = normalizer.norm_reward = False
            if (existing := unwrap_vec_normalize(env)) is not None:  # from the zoo's vec_env_wrapper
                vars(existing).update({name: value for name, value in vars(normalizer).items() if name != "venv"}, num_envs=1)
            else:
                normalizer.set_venv(env)
                env = normalizer
        env = RAC._wrap_env(VecFrameStack(env, stack_size) if stack_size > 1 else env)
        check_for_correct_spaces(env, self.model.observation_space, self.model.action_space)
        return env

    def _make_gym_env(self, env_id: str | None) -> gym.Env:
        import rl_zoo3.import_envs  # noqa: F401  (registers Atari and other installed envs)

        metadata, kwargs = self.model.trained_on, {}
        if not (env_id or metadata["id"]):
            raise ValueError("The model does not record the id of its training env: pass --env.")
        if env_id is None or metadata["id"] in (None, env_id):
            kwargs = metadata["kwargs"] | {"max_episode_steps": metadata.get("max_episode_steps")}
        env = gym.make(env_id or metadata["id"], **kwargs)
        needs_mask = (
            self.model.actor.preprocessor.mask_layout.observed and env.observation_space != self.model.observation_space
        )
        return ObserveActionMask(env) if needs_mask else env


def _find_zoo_config_directory(directory: Path) -> Path | None:
    """Find <run>/<env>/, where <run> is `directory` or an ancestor with the zoo's name <env>_<number>."""
    for ancestor in (directory, *directory.resolve().parents):
        for config_path in sorted(ancestor.glob("*/config.yml")):
            is_run_directory = ancestor is directory or ancestor.name.startswith(f"{config_path.parent.name}_")
            if is_run_directory and config_path.with_name("args.yml").exists():
                return config_path.parent
    return None


def _make_zoo_env(config_directory: Path, env_id: str | None, seed: int) -> tuple[VecEnv, int]:
    """Return the run's env without the YAML's `normalize` and `frame_stack`, and the number of frames to stack."""
    from rl_zoo3.utils import create_test_env, get_saved_hyperparams

    # The zoo writes Python tags. The file is as trusted as the pickles in the same directory.
    arguments: Any = yaml.load((config_directory / "args.yml").read_text(), yaml.UnsafeLoader)
    for package in arguments.get("gym_packages") or []:
        importlib.import_module(package)
    with contextlib.redirect_stdout(io.StringIO()):
        hyperparams, _ = get_saved_hyperparams(str(config_directory), test_mode=True)
        env_kwargs = hyperparams.get("env_kwargs", {}) | (arguments.get("env_kwargs") or {})
        env = create_test_env(env_id or arguments["env"], 1, None, seed, None, False, hyperparams, env_kwargs)
    return env, hyperparams.get("frame_stack") or 1


def require_statistics(env_metadata: dict[str, Any], normalizer: VecNormalize | None) -> None:
    if env_metadata["normalized"] and normalizer is None:
        raise ValueError(
            "This model was trained on observations normalized by VecNormalize, and needs its statistics: "
            "pass --vec-normalize with the file from `env.save(...)`."
        )


def read_normalizer(path: str | Path) -> VecNormalize:
    with open_to_read(path, ".pkl") as file:
        try:
            normalizer = pickle.load(file)
        except (pickle.UnpicklingError, EOFError):
            normalizer = None
    if not isinstance(normalizer, VecNormalize):
        raise ValueError(f"{path} does not contain VecNormalize statistics.")
    return normalizer


def _read_checkpoint_normalizer(path: Path) -> VecNormalize | None:
    with open_to_read(path, ".zip") as file, zipfile.ZipFile(file) as archive:
        if RUN_STATE_ENTRY not in archive.namelist():
            return None
        return read_run_state(archive, str(path))["normalizer"]
