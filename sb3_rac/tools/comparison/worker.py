"""Trains one job through the zoo: python -m sb3_rac.tools.comparison.worker DIRECTORY"""

import argparse
import importlib
import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

import yaml
from sb3_contrib import MaskablePPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization

from sb3_rac import RAC, Checkpoint, zoo
from sb3_rac.tools.code_digest import compute_code_digest
from sb3_rac.tools.comparison.jobs import CURVE_FILE, JOB_FILE, PARTIAL_CURVE_FILE, Curve, Job, write_text
from sb3_rac.tools.comparison.masked_peers import MASKABLE_PPO
from sb3_rac.tools.episodes import compute_mean_zero_share, run_episodes

_EVALUATION_COUNT = 20
_EVALUATION_SEED_OFFSET = 1_000_000  # added to the run's seed, so that evaluation never repeats a training episode


class EvaluationRecorder(BaseCallback):
    """Evaluates at intervals. `seconds` is the processor time of training alone, over all restarts."""

    def __init__(self, job: Job, directory: Path, env: VecEnv, interval: int, deterministic: bool, curve: Curve) -> None:
        super().__init__()
        self._job, self._directory, self._env, self._interval, self._deterministic = (
            job,
            directory,
            env,
            interval,
            deterministic,
        )
        self.curve = curve

    def _on_training_start(self) -> None:
        self._start_time = time.process_time()

    def _on_step(self) -> bool:
        if self.num_timesteps // self._interval > self._last_row["step"] // self._interval:
            self._evaluate()
        return True

    def _on_training_end(self) -> None:
        if self.model.num_timesteps > self._last_row["step"]:
            self._evaluate()

    @property
    def _last_row(self) -> dict[str, float]:
        return self.curve[-1] if self.curve else {"step": 0, "seconds": 0}

    def _evaluate(self) -> None:
        step, seconds = self.model.num_timesteps, self._last_row["seconds"] + time.process_time() - self._start_time
        if self.model.get_vec_normalize_env() is not None:
            sync_envs_normalization(self.training_env, self._env)
        self._env.seed(_EVALUATION_SEED_OFFSET + 1000 * self._job.seed + len(self.curve))
        episodes = list(run_episodes(self.model, self._env, self._job.eval_episodes, self._deterministic))
        mean_return = sum(episode.total_reward for episode in episodes) / len(episodes)
        self.curve.append(
            {"step": step, "seconds": seconds, "return": mean_return, "zero_share": compute_mean_zero_share(episodes)}
        )
        write_text(self._directory / PARTIAL_CURVE_FILE, json.dumps(self.curve))
        self._start_time = time.process_time()


def train_job(directory: Path) -> None:
    from rl_zoo3.exp_manager import ExperimentManager
    from rl_zoo3.utils import ALGOS

    job = Job(**yaml.full_load((directory / JOB_FILE).read_text()))
    for package in ("rl_zoo3.import_envs", *job.gym_packages):
        importlib.import_module(package)
    if (code_digest := compute_code_digest(*job.gym_packages)) != job.code_digest:
        raise ValueError(f"The worker's source or library versions ({code_digest}) differ from the job's ({job.code_digest}).")
    zoo.register()
    ALGOS[MASKABLE_PPO] = MaskablePPO
    set_random_seed(job.seed)
    config, checkpoint = directory / "hyperparams.yml", directory / "checkpoint.zip"
    if job.yaml_text is not None:
        config.write_text(job.yaml_text)
    overrides = {"regularizer": job.regularizer, "ent_coef": job.ent_coef}
    manager = ExperimentManager(
        argparse.Namespace(env=job.env, env_kwargs=None, gym_packages=job.gym_packages, seed=job.seed),
        job.algo,
        job.env,
        str(directory),
        n_timesteps=job.steps or 0,
        eval_freq=-1,
        hyperparams=job.params | {name: value for name, value in overrides.items() if value},
        seed=job.seed,
        verbose=0,
        device=job.device,
        config=None if job.yaml_text is None else str(config),
    )
    model: Any = manager.setup_experiment()[0]  # type: ignore[index]
    interval, curve = job.eval_freq or max(manager.n_timesteps // _EVALUATION_COUNT, 1), []
    callbacks = list(manager.callbacks)
    if isinstance(model, RAC):  # the peers have no checkpoint, and start over
        callbacks.append(Checkpoint(checkpoint, interval))
        if checkpoint.exists():
            model = RAC.load(checkpoint, model.env, job.device)
            recorded = json.loads((directory / PARTIAL_CURVE_FILE).read_text())
            curve = [row for row in recorded if row["step"] <= model.num_timesteps]
            print(f"Resuming from step {model.num_timesteps}")
    recorder = EvaluationRecorder(
        job, directory, manager.create_envs(1, eval_env=True), interval, manager.deterministic_eval, curve
    )
    remaining_steps = max(manager.n_timesteps - model.num_timesteps, 0)
    model.learn(remaining_steps, [recorder, *callbacks], reset_num_timesteps=False)
    manager.save_trained_model(model)
    write_text(directory / CURVE_FILE, json.dumps(recorder.curve))
    for path in (checkpoint, directory / PARTIAL_CURVE_FILE):
        path.unlink(missing_ok=True)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    train_job(Path(sys.argv[1]))
