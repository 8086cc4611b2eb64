"""Files of every released format version open whole. `formats/make.py` writes them, and defines the recorded outputs."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from formats.make import (
    CASES,
    SUFFIXES,
    compute_network_outputs,
    flatten_arrays,
    get_normalization_statistics,
    get_replay_contents,
    get_settings,
    make_bytecode_cases,
    make_model,
    read_observations,
    summarize_optimizers,
)
from helpers import BOX, MaskedEnv, RandomObservationEnv, get_weights, make_small_model
from stable_baselines3.common.noise import NormalActionNoise

from sb3_rac import RAC
from sb3_rac.formats.files import FORMAT_VERSION

DIRECTORIES = sorted((Path(__file__).parent / "formats").glob("v*"))
BYTECODE_CASES = make_bytecode_cases()
# These predate the table of cases, and record fewer outputs.
FIRST_CASES = {"masked": MaskedEnv, "box": lambda: RandomObservationEnv(BOX)}
V1_DIRECTORY = DIRECTORIES[0]


def find_files(names, *kinds):
    """Parameters (path, case name, kind). A name may contain a glob pattern."""
    return [
        pytest.param(path, name.removeprefix("python*-"), kind, id=f"{directory.name}/{path.name}")
        for directory in DIRECTORIES
        for name in names
        for kind in kinds
        for path in sorted(directory.glob(f"{name}{SUFFIXES[kind]}"))
    ]


def parametrize_files(names, *kinds):
    return pytest.mark.parametrize(("path", "name", "kind"), find_files(names, *kinds))


def read_expected(path, kind):
    with np.load(path.with_name(path.name.removesuffix(SUFFIXES[kind]) + ".npz")) as arrays:
        return dict(arrays)


def assert_matches(actual, expected, prefix, rtol=1e-5, atol=0):
    assert actual.keys() == {key for key in expected if key.startswith(prefix)}
    for key, value in actual.items():
        assert np.shape(value) == expected[key].shape, key
        np.testing.assert_allclose(value, expected[key], rtol=rtol, atol=atol, err_msg=key)


def assert_networks_match(model, expected):
    outputs = compute_network_outputs(model, read_observations(expected), expected["input_actions"])
    assert_matches(flatten_arrays("output", outputs), expected, "output/", rtol=1e-4, atol=2e-5)
    assert_matches(summarize_optimizers(model), expected, "optimizer/")


def assert_model_matches(model, expected):
    assert_networks_match(model, expected)
    assert_matches(get_settings(model), expected, "attribute/")


def assert_run_matches(model, expected):
    assert_model_matches(model, expected)
    assert_matches(get_replay_contents(model), expected, "replay/", atol=1e-6)
    assert_matches(get_normalization_statistics(model), expected, "statistics/")


def assert_trains(model):
    weights, update_count, step_count = get_weights(model), model._n_updates, model.num_timesteps
    model.learn(30, reset_num_timesteps=False)
    assert model._n_updates > update_count and model.num_timesteps >= step_count + 30
    assert get_weights(model).isfinite().all() and not torch.equal(get_weights(model), weights)


def test_every_file_is_tested():
    names = [*CASES, *FIRST_CASES, *(f"python*-{name}" for name in BYTECODE_CASES)]
    tested = {parameter.values[0] for parameter in find_files(names, *SUFFIXES)}
    assert tested == {path for directory in DIRECTORIES for path in directory.iterdir() if path.suffix != ".npz"}
    assert {parameter.values[1] for parameter in find_files(CASES, *SUFFIXES)} == CASES.keys()
    assert [directory.name for directory in DIRECTORIES] == [f"v{version + 1}" for version in range(FORMAT_VERSION)]


@parametrize_files(CASES, "model")
def test_model_file(path, name, kind):
    expected = read_expected(path, kind)
    model = RAC.load(path, CASES[name].make_env())
    assert_model_matches(model, expected)
    model.save("model.zip")
    assert_trains(model)
    model = RAC.load("model.zip", CASES[name].make_env())
    assert_model_matches(model, expected)
    assert_trains(model)


@parametrize_files(CASES, "checkpoint")
def test_checkpoint_file(path, name, kind):
    expected = read_expected(path, kind)
    model = RAC.load(path, CASES[name].make_env())
    assert_run_matches(model, expected)
    model.save_checkpoint("run.zip")
    assert_trains(model)
    model = RAC.load("run.zip", CASES[name].make_env())
    assert_run_matches(model, expected)
    assert_trains(model)


@parametrize_files(CASES, "replay")
def test_replay_file(path, name, kind):
    expected = read_expected(path, kind)
    for source in (path, "replay.pkl"):
        model = RAC.load(path.with_suffix(".zip"), CASES[name].make_env())
        model.load_replay_buffer(source)
        assert_matches(get_replay_contents(model), expected, "replay/", atol=1e-6)
        model.save_replay_buffer("replay.pkl")
        assert_trains(model)


@parametrize_files([name for name in CASES if name != "her"], "model", "checkpoint")
def test_load_without_env(path, name, kind):
    assert_model_matches(RAC.load(path), read_expected(path, kind))


@parametrize_files(CASES, "model", "checkpoint")
def test_set_parameters(path, name, kind):
    model = make_model(CASES[name])
    model.set_parameters(path)
    assert_networks_match(model, read_expected(path, kind))
    assert_trains(model)


@parametrize_files(CASES, "policy", "actor")
def test_policy_or_actor_file(path, name, kind):
    expected = read_expected(path, kind)
    network_class = type(getattr(make_model(CASES[name]), kind))
    for source in (path, "network.pth"):
        network = network_class.load(source)
        actions = network.predict(read_observations(expected), deterministic=True)[0]
        np.testing.assert_allclose(actions, expected["output/action"], rtol=1e-4, atol=2e-5)
        network.save("network.pth")


@pytest.mark.parametrize("name", FIRST_CASES)
def test_first_files_of_version_1(name):
    make_env, expected = FIRST_CASES[name], read_expected(V1_DIRECTORY / f"{name}.zip", "model")
    loaded = RAC.load(V1_DIRECTORY / f"{name}.zip", make_env())
    loaded.load_replay_buffer(V1_DIRECTORY / f"{name}.pkl")
    loaded.save_checkpoint("run.zip")
    checkpoints = [RAC.load(path, make_env()) for path in (V1_DIRECTORY / f"{name}-checkpoint.zip", "run.zip")]
    actions = np.ones(2) if name == "box" else None
    for model in (loaded, *checkpoints):
        stored = model.replay_buffer.next_observations
        np.testing.assert_array_equal(stored["obs"] if name == "masked" else stored, expected["next_observations"])
        np.testing.assert_array_equal(model.replay_buffer.rewards, expected["rewards"])
        np.testing.assert_allclose(model.q_values(np.ones(3), actions), expected["q_values"], rtol=1e-4)
        assert model.ent_coef_tensor.item() == pytest.approx(expected["ent_coef"])
        assert model.learn(10, reset_num_timesteps=False)._n_updates == 40
    model = make_small_model(make_env(), regularizer="0.3*cos + exp(q=2)", policy_kwargs=dict(net_arch=[4]))
    model.set_parameters(V1_DIRECTORY / f"{name}.zip")
    np.testing.assert_allclose(model.q_values(np.ones(3), actions), expected["q_values"], rtol=1e-4)


# Running the bytecode of another Python version can crash the interpreter.

TRAINING_SETTINGS = {
    "schedule": ("learning_rate", 0.125),
    "action-noise": ("action_noise", NormalActionNoise(*np.ones((2, 2)))),
}


@parametrize_files(["python*-schedule", "python*-action-noise"], "model", "checkpoint")
def test_foreign_training_code_is_required_only_by_learn(path, name, kind):
    expected, make_env = read_expected(path, kind), BYTECODE_CASES[name].make_env
    keyword, value = TRAINING_SETTINGS[name]
    assert_networks_match(RAC.load(path), expected)
    RAC.load(path).save("model.zip")
    RAC.load(path, make_env()).save_checkpoint("run.zip")
    for source in (path, "model.zip", "run.zip"):  # saving again must neither drop the requirement nor relabel the code
        model = RAC.load(source, make_env())
        assert_networks_match(model, expected)
        with pytest.raises(ValueError, match=keyword):
            model.learn(30, reset_num_timesteps=False)
        assert model.num_timesteps == expected["attribute/num_timesteps"]
        setattr(model, keyword, value)
        assert_trains(model)


@pytest.mark.parametrize("use_custom_objects", [False, True])
@parametrize_files(["python*-schedule", "python*-action-noise"], "model", "checkpoint")
def test_foreign_training_code_is_replaced_at_load(path, name, kind, use_custom_objects):
    keyword, value = TRAINING_SETTINGS[name]
    kwargs = dict(custom_objects={keyword: value}) if use_custom_objects else {keyword: value}
    model = RAC.load(path, BYTECODE_CASES[name].make_env(), **kwargs)
    assert_model_matches(model, read_expected(path, kind))
    assert_trains(model)
    assert name != "schedule" or model.critic.optimizer.param_groups[0]["lr"] == value


@parametrize_files(["python*-schedule"], "checkpoint")
def test_resume_with_foreign_schedule(path, name, kind):
    with pytest.raises(ValueError, match="learning_rate"):
        RAC.resume(io.BytesIO(path.read_bytes()), RandomObservationEnv(), 50)
    assert RAC.resume(io.BytesIO(path.read_bytes()), RandomObservationEnv(), 50, learning_rate=1e-3).num_timesteps == 50


@parametrize_files(["python*-regularizer", "python*-extractor"], "model")
def test_foreign_policy_code_needs_custom_objects(path, name, kind):
    case = BYTECODE_CASES[name]
    custom_objects = case.settings if name == "regularizer" else dict(policy_kwargs=dict(net_arch=[4], **case.policy_kwargs))
    with pytest.raises(ValueError, match="custom_objects") as error:
        RAC.load(path)
    assert all(entry in str(error.value) for entry in custom_objects)
    model = RAC.load(path, case.make_env(), custom_objects=custom_objects)
    assert_model_matches(model, read_expected(path, kind))
    model.save("model.zip")
    assert_trains(model)
    assert_model_matches(RAC.load("model.zip"), read_expected(path, kind))


@parametrize_files([f"python*-{name}" for name in BYTECODE_CASES], "model")
def test_set_parameters_ignores_foreign_code(path, name, kind):
    model = make_model(BYTECODE_CASES[name])
    model.set_parameters(path)
    assert_networks_match(model, read_expected(path, kind))


@pytest.mark.parametrize("name", BYTECODE_CASES)
def test_code_of_this_python_version_is_restored(name):
    case = BYTECODE_CASES[name]
    model = make_model(case).learn(30)
    model.save("model.zip")
    loaded = RAC.load("model.zip", case.make_env())
    assert torch.equal(get_weights(loaded), get_weights(model))
    assert_trains(loaded)
