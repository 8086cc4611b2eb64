"""The unchanged zoo, in subprocesses where the start-up hook is under test, and otherwise in this process."""

import argparse
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import gymnasium as gym
import optuna
import pytest
import rl_zoo3
import yaml
from gymnasium import spaces
from helpers import BOX, HYBRID, VECTOR, MaskedEnv, RandomObservationEnv
from rl_zoo3.enjoy import enjoy
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.train import train

from sb3_rac import RAC, zoo

gym.register("Masked-v0", MaskedEnv)
gym.register("Hybrid-v0", RandomObservationEnv, kwargs={"action_space": HYBRID})
SHORT_RUN_OPTIONS = "-params learning_starts:50 batch_size:16 buffer_size:1000"
STUDY = "--storage study.log --study-name s"
SAC_YAML = Path(rl_zoo3.__file__).parent / "hyperparams" / "sac.yml"


def run_python(arguments, **env):
    result = subprocess.run([sys.executable, *arguments.split()], capture_output=True, text=True, env=os.environ | env)
    assert result.returncode == 0, result.stderr
    return result.stdout


def load_trials():
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("study.log"))
    return optuna.load_study(study_name="s", storage=storage).trials


@pytest.fixture
def run_zoo(monkeypatch):
    def run_zoo(script, arguments):
        monkeypatch.setattr(sys, "argv", ["zoo", "--algo", "rac", *arguments.split()])
        script()

    return run_zoo


def test_train_enjoy_record_and_plot_from_the_command_line():
    run_python(f"-m rl_zoo3.train --algo rac --env CartPole-v1 -n 2600 --eval-freq 1300 {SHORT_RUN_OPTIONS} train_freq:500")
    assert "Episode Reward" in run_python("-m rl_zoo3.enjoy --algo rac --env CartPole-v1 -f logs --no-render -n 501")
    run_python("-m rl_zoo3.record_video --algo rac --env CartPole-v1 -f logs -n 10")
    assert [path.stat().st_size > 0 for path in Path("logs").rglob("*.mp4")] == [True]
    shutil.copytree("logs/rac/CartPole-v1_1", "logs/rac/CartPole-v1_2")  # the zoo's statistics need two runs
    run_python("-m rl_zoo3.cli plot_train -a rac -e CartPole -f logs -w 2")
    assert "CartPole" in run_python("-m rl_zoo3.cli all_plots -a rac -e CartPole -f logs -l ours -o results --no-display")
    assert "CartPole" in run_python("-m rl_zoo3.cli plot_from_file -i results.pkl")


def test_the_hook_starts_without_warnings():
    script = "import sys; print(sum(type(finder).__module__ == '_sb3_rac_hook' for finder in sys.meta_path))"
    result = subprocess.run([sys.executable, "-W", "error", "-c", script], capture_output=True, text=True)
    assert (result.stdout.strip(), result.stderr) == ("1", "")


def test_the_hook_is_lazy_survives_a_probe_and_can_be_turned_off():
    Path("probe.py").write_text(
        "import sys, importlib.util; importlib.util.find_spec('rl_zoo3'); print('torch' in sys.modules);"
        "import rl_zoo3; print('rac' in rl_zoo3.ALGOS);"
        "import sb3_rac.zoo; sb3_rac.zoo.register(); print('rac' in rl_zoo3.ALGOS)"
    )
    assert run_python("probe.py").split() == ["False", "True", "True"]
    assert run_python("probe.py", SB3_RAC_NO_ZOO_HOOK="1").split() == ["False", "False", "True"]


def test_workers_share_a_study_and_a_trial_can_be_trained(run_zoo):
    study = f"--env Pendulum-v1 -n 200 {STUDY}"
    tune = f"-m rl_zoo3.train --algo rac {study} -optimize --n-jobs 2 --n-trials 2 --eval-episodes 1 --no-optim-plots"
    workers = [subprocess.Popen([sys.executable, *tune.split()], stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [worker.wait() for worker in workers] == [0, 0]
    trials = load_trials()
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * 4
    run_zoo(train, f"{study} --trial-id 2 -f selected")
    model = RAC.load("selected/rac/Pendulum-v1_1/Pendulum-v1.zip")
    assert model.tau == trials[2].params["tau"] and str(model.regularizer).startswith(trials[2].params["regularizer"])


@pytest.mark.parametrize(("space", "n_actions"), [(BOX, 2), (spaces.Discrete(1), 0), (spaces.MultiBinary(12), 0)])
def test_the_constructor_accepts_every_sampled_trial(space, n_actions):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    for _ in range(30):
        params = zoo.sample_params(trial := study.ask(), n_actions, 1, {"using_her_replay_buffer": False})
        assert params == zoo.convert_params(trial.params)
        assert RAC("MlpPolicy", RandomObservationEnv(space), **params).tau == params["tau"]


@pytest.mark.parametrize(("space", "n_actions"), [(spaces.Discrete(3), 0), (BOX, 2)])
def test_the_search_space_contains_the_defaults(space, n_actions):
    model = RAC("MlpPolicy", RandomObservationEnv(space))
    values = dict(regularizer="tsallis", tsallis_q=2, temperature="auto", entropy_share=0.1, one_minus_gamma=1 - model.gamma)
    values |= dict(default_learning_rate=True, default_net_arch=True, batch_size_pow=model.batch_size.bit_length() - 1)
    names = ("target_entropy", "exploration_eps", "actor_widening", "pessimism", "n_steps", "tau")
    trial = optuna.trial.FixedTrial(values | {name: getattr(model, name) for name in names})
    with warnings.catch_warnings(action="error"):  # Optuna warns about a value outside its range
        params = zoo.sample_params(trial, n_actions, 1, {"using_her_replay_buffer": False})
    tuned = RAC("MlpPolicy", RandomObservationEnv(space), **params)
    assert tuned.target_entropy == pytest.approx(model.target_entropy)
    assert tuned.policy.get_architecture() == model.policy.get_architecture() and "learning_rate" in tuned._default_names


def test_an_unlisted_masked_env_trains_evaluates_and_continues(run_zoo):
    Path("own.yml").write_text(
        yaml.safe_dump(
            {
                "default": yaml.safe_load(zoo.HYPERPARAMS.read_text())["default"]
                | {"callback": [{"sb3_rac.Checkpoint": {"path": "run.zip"}}]}
            }
        )
    )
    run_zoo(train, f"--env Masked-v0 -n 100 --eval-freq 50 --save-replay-buffer {SHORT_RUN_OPTIONS} regularizer:'cos'")
    run_zoo(enjoy, "--env Masked-v0 -f logs --no-render -n 50 --stochastic")
    run_zoo(train, f"--env Masked-v0 -n 40 -i logs/rac/Masked-v0_1/Masked-v0.zip -conf own.yml {SHORT_RUN_OPTIONS}")
    run_zoo(train, f"--env Masked-v0 -n 40 -i logs/rac/Masked-v0_2/run.zip {SHORT_RUN_OPTIONS}")
    model = RAC.load("logs/rac/Masked-v0_3/Masked-v0.zip")
    assert model._n_updates == 130 and str(model.regularizer) == "cos"


@pytest.mark.parametrize("env_id", ["sb3_rac/Dispatch-v0", "Hybrid-v0"])
def test_structured_actions_train_and_evaluate(env_id, run_zoo, capsys):
    run_zoo(train, f"--env {env_id} -n 60 --eval-freq 30 --eval-episodes 1 {SHORT_RUN_OPTIONS}")
    run_zoo(enjoy, f"--env {env_id} -f logs --no-render -n 60")
    assert "Episode Reward" in capsys.readouterr().out and RAC.load(next(Path("logs").rglob("*-v0.zip")))._n_updates == 10


def test_each_run_has_its_own_checkpoint(run_zoo):
    for seed in (1, 2):
        run_zoo(train, f"--env CartPole-v1 -n 20 --seed {seed} {SHORT_RUN_OPTIONS} callback:'sb3_rac.Checkpoint'")
    assert [RAC.load(f"logs/rac/CartPole-v1_{index}/checkpoint.zip").seed for index in (1, 2)] == [1, 2]
    assert not Path("checkpoint.zip").exists()


def test_each_trial_has_its_own_checkpoint(run_zoo, tmp_path):
    """A Python config file gives all trials the same callback instances."""
    Path("config.py").write_text(
        "from stable_baselines3.common.callbacks import CallbackList\nfrom sb3_rac import Checkpoint\n"
        f"callbacks = [CallbackList([Checkpoint('run.zip')]), {{'sb3_rac.Checkpoint': {{'path': {str(tmp_path / 'absolute.zip')!r}}}}}]\n"
        "hyperparams = {'default': dict(policy='MlpPolicy', n_timesteps=20, callback=callbacks)}"
    )
    run_zoo(
        train,
        f"--env CartPole-v1 -conf config.py {STUDY} -optimize --n-jobs 2 --n-trials 3 --eval-episodes 1 --no-optim-plots",
    )
    for trial in load_trials():
        for path in (f"logs/rac/CartPole-v1_1/trial_{trial.number}/run.zip", f"trial_{trial.number}/absolute.zip"):
            assert RAC.load(path).tau == trial.params["tau"]
    assert len(list(Path().rglob("*.zip"))) == 6


@pytest.mark.parametrize(
    "kwargs", ["dict(n_sampled_goal=9, copy_info_dict=True)", dict(n_sampled_goal=9, copy_info_dict=True)]
)
def test_trial_id_keeps_untuned_her_settings(kwargs, run_zoo):
    entry = dict(policy="MultiInputPolicy", n_timesteps=12, buffer_size=100, replay_buffer_class="HerReplayBuffer")
    Path("her.yml").write_text(yaml.safe_dump({"default": entry | {"replay_buffer_kwargs": kwargs}}))
    run_zoo(train, f"--env Goal-v0 -conf her.yml {STUDY} -optimize --n-trials 1 --eval-episodes 1 --no-optim-plots")
    run_zoo(train, f"--env Goal-v0 -conf her.yml {STUDY} --trial-id 0 -f selected -params tau:0.5")
    model, (trial,) = RAC.load("selected/rac/Goal-v0_1/Goal-v0.zip", GoalEnv()), load_trials()
    assert model.replay_buffer.copy_info_dict and model.replay_buffer.n_sampled_goal == trial.params["n_sampled_goal"]
    assert model.tau == 0.5


def test_trial_id_needs_a_study(run_zoo):
    with pytest.raises(ValueError, match="--study-name"):
        run_zoo(train, "--env CartPole-v1 --storage study.log --trial-id 1")


def test_a_short_atari_run(run_zoo):
    pytest.importorskip("ale_py")
    run_zoo(train, f"--env BoxingNoFrameskip-v4 -n 100 --eval-freq -1 {SHORT_RUN_OPTIONS}")
    assert RAC.load("logs/rac/BoxingNoFrameskip-v4_1/BoxingNoFrameskip-v4.zip")._n_updates > 0


def list_entries(path):
    return [pytest.param(path, name, id=f"{path.stem}-{name}") for name in yaml.safe_load(path.read_text()) if name != "atari"]


@pytest.mark.parametrize(("path", "name"), list_entries(zoo.HYPERPARAMS) + list_entries(SAC_YAML))
def test_every_entry_of_our_yaml_and_of_sacs_trains(path, name):
    """Uses substitute envs, since most of the real ones need other packages."""
    entry = yaml.safe_load(path.read_text())[name]
    for key in ("env_wrapper", "vec_env_wrapper", "callback", "env_kwargs", "monitor_kwargs"):
        entry.pop(key, None)
    is_discrete = path != SAC_YAML and name.startswith(
        ("CartPole", "Acrobot", "LunarLander-", "MountainCar-", "Frozen", "Taxi")
    )
    env = (
        "Goal-v0"
        if entry["policy"] == "MultiInputPolicy"
        else "Pixels-v0"
        if entry["policy"] == "CnnPolicy"
        else "CartPole-v1"
        if is_discrete
        else "Pendulum-v1"
    )
    overrides = dict(learning_starts=8, batch_size=8, buffer_size=100, train_freq=4, gradient_steps=1, n_envs=1)
    Path("entry.yml").write_text(yaml.safe_dump({env: entry | overrides}))
    manager = ExperimentManager(
        argparse.Namespace(), "rac", env, "logs", n_timesteps=16, eval_freq=-1, config="entry.yml", verbose=0
    )
    model, _ = manager.setup_experiment()
    manager.learn(model)
    assert model._n_updates == 2


class GoalEnv(RandomObservationEnv):
    def __init__(self, **kwargs):
        super().__init__(BOX, spaces.Dict(observation=VECTOR, achieved_goal=VECTOR, desired_goal=VECTOR), length=4)

    def compute_reward(self, achieved, desired, info):
        return -abs(achieved - desired).sum(-1)


gym.register("Goal-v0", GoalEnv)
gym.register("Pixels-v0", lambda **kwargs: RandomObservationEnv(BOX, spaces.Box(0, 255, (64, 64, 1), "uint8")))
