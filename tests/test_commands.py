import json
import os
import re
import shlex
import shutil
import sys
import time
import zipfile
from functools import partial
from pathlib import Path
from subprocess import Popen, check_output

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from dask import distributed
from gymnasium.wrappers import TimeLimit, TransformReward
from helpers import make_small_model
from onnx.reference import ReferenceEvaluator
from rl_zoo3.train import train
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

import sb3_rac
from sb3_rac import Checkpoint
from sb3_rac.__main__ import main, make_parser
from sb3_rac.tools.code_digest import compute_code_digest
from sb3_rac.tools.comparison import report

SHORT_RUN_OPTIONS = "--eval-episodes 1 --params learning_starts:50 batch_size:16 policy_kwargs:'{net_arch: [8]}'"


def run_command(text):
    try:
        return main(shlex.split(text))
    except SystemExit as error:
        return error.code


@pytest.mark.parametrize("name", ["", "solve", "compare", "inspect", "export"])
def test_help(name, capsys):
    assert run_command(f"{name} --help") == 0 and "usage" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("solve --env FrozenLak-v1", "Did you mean 'FrozenLake-v1'"),
        ("solve --env CartPole-v1", "no transition table"),
        ("solve --env Taxi-v4 --regularizer coss", "Did you mean 'cos'"),
        ("solve --env Taxi-v4 --gamma 1", "gamma"),
        ("solve --env FrozenLake-v1 --env-kwargs slipery:false", "slipery"),
        ("compare --env CartPole-v1 --peer dqm", "Did you mean 'dqn'"),
        ("compare --env CartPole-v1 --seeds 0", "--seeds"),
        ("compare --env CartPole-v1 --conf missing.yml", "missing.yml"),
        ("compare --env CartPole-v1 --params policy_kwargs:exit()", "never evaluates"),
        ("inspect missing.zip", "no file missing.zip"),
        ("inspect .", "not a zoo run directory"),
        ("export missing out.onnx", "no file missing"),
        ("export a.zip b.zip", ".onnx"),
        ("solve --env FrozenLake-v1 --env-kwargs is_slippery:False,map_name:8x8", "is_slippery:False,map_name:8x8"),
        ("solve --env FrozenLake-v1 --env-kwargs 'is_slippery:False map_name:8x8'", "map_name"),
        ("solve --env FrozenLake-v1 --env-kwargs is_slippery:Flase", "is_slippery must be True or False"),
        ("solve --env FrozenLake-v1 --env-kwargs is_slippery:", "is_slippery"),
        ("solve --env FrozenLake-v1 --env-kwargs map_name:9x9", "9x9"),
        (
            "solve --env FrozenLake-v1 --env-kwargs map_name:4x4 --env-kwargs map_name:8x8",
            "'map_name' is given more than once",
        ),
        ("solve --env FrozenLake-v1 --env Taxi-v4", "--env: given more than once"),
        ("compare --env CartPole-v1 --seed 5", "unrecognized arguments: --seed"),
        ("compare --env CartPole-v1 --ent-coef ''", "--ent-coef"),
        ("compare --env CartPole-v1 --params tau:0.1 tau:0.2", "'tau' is given more than once"),
        (
            "compare --env CartPole-v1 --params 'policy_kwargs:{n_critics: 1, n_critics: 2}'",
            "'n_critics' is given more than once",
        ),
        ("compare --env CartPole-v1 --params 'policy_kwargs:{net_arch: [64 64]}'", "net_arch"),
        ("compare --env CartPole-v1 --params 'policy_kwargs:{net_arch: [64'", "net_arch"),
        ("compare --env CartPole-v1 --params 'policy_kwargs:\"exit()\"'", "never evaluates"),
        ("compare --env CartPole-v1 --params buffer_size:1,000", "buffer_size"),
        ("compare --env CartPole-v1 --params batch_size:010", "leading zero"),
        ("compare --env CartPole-v1 --steps 5 --params n_timesteps:6", "n_timesteps"),
        ("compare --env CartPole-v1 --regularizer --peer dqn --params tau:0.1", "only to RAC"),
        ("slove", "invalid choice"),
    ],
)
def test_invalid_arguments_give_one_error_line(text, message, capsys):
    assert run_command(text) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1e-3", 0.001),
        ("-1_000", -1000),
        ("None", None),
        ("null", None),
        ("TRUE", True),
        ("no", False),
        ("'None'", "None"),
        ("'a, b: c'", "a, b: c"),
        ("8x8", "8x8"),
        ("lin_1e-3", "lin_1e-3"),
        ("(1, 'episode')", (1, "episode")),
        ("[[1e-3, None], [],]", [[0.001, None], []]),
        ("{a:1,b: {eps: 1E-8, 2: False}}", {"a": 1, "b": {"eps": 1e-8, 2: False}}),
        ("dict(net_arch=dict(pi=[8], qf=[]))", {"net_arch": {"pi": [8], "qf": []}}),
    ],
)
@pytest.mark.parametrize("separator", [":", "="])
def test_key_value_literals(separator, text, expected):
    args = make_parser().parse_args(["compare", "--env", "E", "--params", f"key{separator}{text}"])
    assert repr(args.params) == repr([("key", expected)])  # repr distinguishes 1, 1.0 and True


def test_repeated_list_options_accumulate(capsys):
    assert run_command("solve --env FrozenLake-v1 --env-kwargs is_slippery:False --env-kwargs map_name:8x8") == 0
    assert f"without a regularizer is {0.99**13:.4g}" in capsys.readouterr().out
    args = make_parser().parse_args(["compare", "--env", "E", "--regularizer", "cos", "--regularizers", "exp"])
    assert args.regularizer == ["cos", "exp"]


def test_solve_prints_a_policy_and_plots_a_sweep(capsys):
    assert run_command("solve --env frozenlake-v1 --env-kwargs is_slippery=False --regularizer COS --ent-coef 1e-4") == 0
    assert "| 14    | 0     | 0     | 1.000 | 0 " in capsys.readouterr().out
    assert run_command("solve --env sb3_rac/GridWorld-v0 --regularizer shannon cos --ent-coef 0 0.1 1") == 0
    assert {path.stem for path in Path("figures").iterdir()} == {"policy", "sparsity", "probabilities", "error"}


@pytest.mark.parametrize(("env", "expected"), [("Taxi-v4", "pickup"), ("Pendulum-v1", "support width")])
def test_inspect_a_saved_model(env, expected, capsys):
    make_small_model(env).learn(30).save("model")
    assert run_command("inspect model --episodes 1") == 0
    output = capsys.readouterr().out
    assert all(text in output for text in ("greedy return", "sampled return", "exactly zero", expected))
    assert Path("policy.png").exists()


def test_inspect_needs_the_statistics_of_a_normalized_model(capsys):
    model = make_small_model(VecNormalize(make_vec_env("CartPole-v1"))).learn(30)
    model.save("model")
    model.env.save("statistics.pkl")
    assert run_command("inspect model") == 1 and "--vec-normalize" in capsys.readouterr().err
    assert run_command("inspect model --vec-normalize statistics.pkl") == 0


class ConstantRewardEnv(gym.Env):
    """The reward is 1 at each step, so the return is the episode's length. Episodes terminate after 50 steps."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.step_count += 1
        return self.observation_space.sample(), 1.0, self.step_count == 50, False, {}


gym.register("ConstantReward-v0", ConstantRewardEnv, max_episode_steps=10)


def get_greedy_return(arguments, capsys):
    assert run_command(f"inspect {arguments} --episodes 1") == 0
    return float(re.search(r"greedy return: (\S+)", capsys.readouterr().out)[1])


@pytest.mark.parametrize("vec_env_class", [DummyVecEnv, partial(SubprocVecEnv, start_method="fork")], ids=["dummy", "subproc"])
@pytest.mark.parametrize(
    ("inner_limit", "outer_limit", "expected"), [(20, None, 20), (-1, None, 50), (None, 5, 5), (None, 30, 10)]
)
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_inspect_keeps_the_time_limit(vec_env_class, inner_limit, outer_limit, expected, capsys):
    def make_env():
        env = TransformReward(gym.make("ConstantReward-v0", max_episode_steps=inner_limit), lambda reward: reward)
        return TimeLimit(env, outer_limit) if outer_limit else env

    model = make_small_model(vec_env_class([make_env]))
    model.save("model")
    model.env.close()
    model.save("saved_after_close")
    assert get_greedy_return("model --env ConstantReward-v0", capsys) == expected


def test_inspect_uses_the_registered_limit_if_the_file_records_none(capsys):
    make_small_model(gym.make("ConstantReward-v0", max_episode_steps=20)).save("model")
    assert get_greedy_return("model", capsys) == 20
    with zipfile.ZipFile("model.zip") as source, zipfile.ZipFile("old.zip", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b'"max_episode_steps"', b'"unused"'))
    assert get_greedy_return("old", capsys) == 10


@pytest.mark.parametrize(
    "params", [["normalize:True", "frame_stack:2"], ["vec_env_wrapper:'stable_baselines3.common.vec_env.VecNormalize'"]]
)
def test_statistics_precedence_in_a_zoo_run(params, monkeypatch, capsys):
    def get_outputs(arguments):
        assert run_command(f"inspect {arguments} --episodes 1") == 0
        return capsys.readouterr().out

    params = [*params, "callback:[{'sb3_rac.Checkpoint': {'path': 'checkpoints/run.zip'}}]"]
    monkeypatch.setattr(sys, "argv", ["zoo", "--algo", "rac", "--env", "CartPole-v1", "-n", "60", "-params", *params])
    train()
    capsys.readouterr()
    run_directory = Path("logs/rac/CartPole-v1_1")
    checkpoint, zoo_statistics = run_directory / "checkpoints/run.zip", run_directory / "CartPole-v1/vecnormalize.pkl"
    expected = get_outputs(checkpoint)

    other_normalizer = VecNormalize(make_vec_env("CartPole-v1"))
    other_normalizer.obs_rms.mean += 5
    for path in ("other.pkl", zoo_statistics):
        other_normalizer.save(path)
    assert get_outputs(checkpoint) == expected
    other_expected = get_outputs(f"{checkpoint} --vec-normalize other.pkl")
    assert expected != other_expected == get_outputs(run_directory)
    VecNormalize(make_vec_env("CartPole-v1")).save(zoo_statistics)
    assert get_outputs(f"{run_directory} --vec-normalize other.pkl") == other_expected != get_outputs(run_directory)


def test_export_prefers_the_statistics_of_the_checkpoint(monkeypatch):
    def export_output(arguments):
        assert run_command(f"export {arguments} model") == 0
        return ReferenceEvaluator("model.onnx").run(None, {"obs": np.ones((1, 3), np.float32)})[0]

    monkeypatch.setattr(sys, "argv", ["zoo", "--algo", "rac", "--env", "Pendulum-v1", "-n", "10", "-params", "normalize:True"])
    train()
    env = VecNormalize(make_vec_env("Pendulum-v1"))
    model = make_small_model(env).learn(30, Checkpoint("logs/rac/Pendulum-v1_1/run.zip"))
    expected = model.predict(env.normalize_obs(np.ones((1, 3), np.float32)), deterministic=True)[0]
    np.testing.assert_allclose(export_output("logs/rac/Pendulum-v1_1/run.zip"), expected, atol=1e-5)
    env.obs_rms.mean += 1
    env.save("other.pkl")
    expected = model.predict(env.normalize_obs(np.ones((1, 3), np.float32)), deterministic=True)[0]
    np.testing.assert_allclose(export_output("logs/rac/Pendulum-v1_1/run.zip --vec-normalize other.pkl"), expected, atol=1e-5)


def test_compare_continues_after_a_failure_and_skips_finished_runs(capsys):
    text = f"compare --env CartPole-v1 --regularizer cos --ent-coef 0.1 auto --peer sac dqn --seeds 1 --steps 100 --eval-freq 50 {SHORT_RUN_OPTIONS}"
    assert run_command(text) == 1 and "sac, seed 0 failed" in capsys.readouterr().err
    results = pd.read_csv("runs/results.csv")
    assert results.groupby("label")["step"].min().to_dict() == {"cos λ=0.1": 50, "cos λ=auto": 50, "dqn": 50}
    logs = {log: log.read_text() for log in Path("runs").rglob("log.txt")}
    assert run_command(text.replace("sac ", "")) == 0 and Path("runs/CartPole-v1.png").exists()
    assert logs == {log: log.read_text() for log in Path("runs").rglob("log.txt")}


def test_compare_runs_only_maskable_ppo_on_a_masked_env(capsys):
    text = "compare --env Taxi-v4 --regularizer --seeds 1 --steps 100 --eval-freq 9999 --eval-episodes 1 --device CPU --peer"
    assert run_command(f"{text} dqn") == 1 and "dqn would ignore" in capsys.readouterr().err and not Path("runs").exists()
    assert run_command(f"{text} MaskablePPO") == 0
    (row,) = pd.read_csv("runs/results.csv").to_dict("records")
    assert row["label"] == "maskable_ppo" and "device:cpu" in row["settings"]
    assert row["return"] >= -200  # each illegal pick-up or drop-off would cost 10


def test_compare_keeps_earlier_rows_and_separates_settings(monkeypatch):
    def read_lines():
        return set(Path("runs/results.csv").read_text().splitlines())

    Path("runs").mkdir()
    header = "env,label,algo,regularizer,ent_coef,seed,step,seconds,return,zero_share"
    Path("runs/results.csv").write_text(f"{header}\nAcrobot-v1,dqn,dqn,,,0,10,1.5,-500,\n")  # has no settings column
    Path("user_envs.py").write_text("")
    monkeypatch.syspath_prepend(".")
    monkeypatch.setenv("PYTHONPATH", ".", prepend=os.pathsep)
    text = f"compare --env CartPole-v1 --gym-packages user_envs --seeds 1 --steps 20 --eval-freq 10 {SHORT_RUN_OPTIONS}"
    assert run_command(text) == 0
    first_lines = read_lines()
    (first_directory,) = Path("runs/CartPole-v1").iterdir()
    assert run_command(text) == 0 and read_lines() == first_lines
    shutil.rmtree(first_directory)
    assert run_command(f"{text} --first-seed 1") == 0
    assert run_command(f"{text} learning_rate:1e-3") == 0
    Path("user_envs.py").write_text("VERSION = 2")
    assert run_command(text) == 0
    assert first_lines < read_lines()
    seeds = pd.read_csv("runs/results.csv").groupby("label")["seed"].agg(list).to_dict()
    assert seeds == {"dqn": [0], "tsallis": [0, 0, 1, 1], "tsallis #2": [0, 0], "tsallis #3": [0, 0]}
    rows = Path("runs/summary.md").read_text().splitlines()[2:]
    assert ["learning_rate:0.001" in row for row in rows] == [False, False, True, False]
    assert {path.name for path in Path("runs").glob("*.png")} == {"Acrobot-v1.png", "CartPole-v1.png"}


def test_compare_refuses_an_unrelated_results_file(capsys):
    Path("results.csv").write_text("a,b\n1,2\n")
    assert run_command("compare --env CartPole-v1 --out .") == 1 and "results.csv" in capsys.readouterr().err
    assert Path("results.csv").read_text() == "a,b\n1,2\n"


def test_code_digest_depends_on_source_and_library_versions():
    shutil.copytree(Path(sb3_rac.__file__).parent, "sb3_rac", ignore=shutil.ignore_patterns("__pycache__"))

    def compute_digest_of_copy():  # run_path avoids importing torch
        script = "import runpy; print(runpy.run_path('sb3_rac/tools/code_digest.py')['compute_code_digest']())"
        return check_output([sys.executable, "-c", script], text=True).strip()

    digests = [compute_digest_of_copy()]
    assert digests == [compute_code_digest()]
    with open("sb3_rac/rac.py", "a") as file:
        file.write("DEFAULT = 1\n")
    digests.append(compute_digest_of_copy())
    Path("torch-99.dist-info").mkdir()
    Path("torch-99.dist-info/METADATA").write_text("Name: torch\nVersion: 99\n")
    assert len({*digests, compute_digest_of_copy()}) == 3


def test_compare_resumes_a_killed_run():
    text = f"compare --env CartPole-v1 --seeds 1 --steps 1000 --eval-freq 200 {SHORT_RUN_OPTIONS}"
    with Popen([sys.executable, "-m", "sb3_rac", *shlex.split(text)]) as process:
        while not list(Path().rglob("checkpoint.zip")):
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    assert run_command(text) == 0
    (directory,) = Path("runs/CartPole-v1").iterdir()
    assert "Resuming from step" in (directory / "log.txt").read_text()
    assert [row["step"] for row in json.loads((directory / "curve.json").read_text())] == list(range(200, 1001, 200))


def test_compare_on_a_dask_cluster():
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None, host="127.0.0.1") as cluster:
        assert (
            run_command(
                f"compare --env CartPole-v1 --seeds 2 --steps 60 --dask {cluster.scheduler_address} {SHORT_RUN_OPTIONS}"
            )
            == 0
        )
        assert sum(cluster.get_client().run(lambda dask_worker: dask_worker.state.executed_count).values()) >= 2
    assert set(pd.read_csv("runs/results.csv")["seed"]) == {0, 1}


def test_summary_pools_only_seeds():
    returns = {"cos": [0, 1, 2, 3, 4, 5, 6, 1000], "exp": [7] * 8}
    rows = [
        dict(env="E", label=label, seed=seed, step=9, seconds=1, zero_share=np.nan, settings="") | {"return": value}
        for label in returns
        for seed, value in enumerate(returns[label])
    ]
    _, (cos, exp) = report.summarize_results(pd.DataFrame(rows))
    low, high = map(float, cos[3].split(" to "))
    assert cos[2] == "3.5" and low < 3.5 < high and exp[2:4] == ["7", "7 to 7"]
