import io
import json
import pickle
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import BOX, RandomObservationEnv, SquareRootRegularizer, get_weights, make_small_model
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env

from sb3_rac import RAC, buffers
from sb3_rac.formats import files


def rewrite_data_entry(path, change):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    data = json.loads(entries["data"])
    change(data)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (entries | {"data": json.dumps(data)}).items():
            archive.writestr(name, content)


@pytest.mark.parametrize("fast_update", [True, False])
@pytest.mark.parametrize("space", [spaces.Discrete(3), BOX])
def test_save_load_round_trip(space, fast_update):
    model = make_small_model(
        RandomObservationEnv(space), regularizer="0.3*cos + exp(q=2)", train_freq=(1, "episode"), target_entropy=0.3
    ).learn(50)
    model.save(file := io.BytesIO())
    loaded = RAC.load(file, fast_update=fast_update)
    torch.testing.assert_close(
        *({k: v.get("state", v) for k, v in each.get_parameters().items()} for each in (loaded, model)), atol=0, rtol=0
    )
    assert (loaded.train_freq, loaded.target_entropy, loaded.fast_update) == (model.train_freq, 0.3, fast_update)
    assert json.loads(zipfile.ZipFile(file).read("data"))["regularizer"] == str(loaded.regularizer) == "0.3*cos + exp(q=2)"


@pytest.mark.parametrize("method", ["save", "save_replay_buffer", "save_checkpoint"])
@pytest.mark.parametrize("fault", ["unpicklable", "full disk"])
def test_a_failed_save_leaves_the_earlier_file(method, fault, monkeypatch):
    model = make_small_model(RandomObservationEnv()).learn(30)
    getattr(model, method)("saved.bin")
    earlier = Path("saved.bin").read_bytes()
    model.learn(10)
    if fault == "unpicklable":
        model.lock = model.replay_buffer.lock = threading.Lock()
    else:
        monkeypatch.setattr(
            files.os, "fsync", lambda descriptor: (_ for _ in ()).throw(OSError(28, "No space left on device"))
        )
    with pytest.raises((TypeError, OSError)):
        getattr(model, method)("saved.bin")
    assert Path("saved.bin").read_bytes() == earlier and list(Path().iterdir()) == [Path("saved.bin")]


def test_newer_files_say_so(monkeypatch):
    model = make_small_model(RandomObservationEnv()).learn(30)
    model.save("model")
    rewrite_data_entry("model.zip", lambda data: data.update(format_version=99))
    with pytest.raises(ValueError, match="newer release"):
        RAC.load("model")
    monkeypatch.setattr(buffers, "FORMAT_VERSION", 99)
    model.save_replay_buffer("replay")
    with pytest.raises(ValueError, match="newer release"):
        model.load_replay_buffer("replay")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data[: len(data) // 2] + bytes(64) + data[len(data) // 2 + 64 :],
    ],
)
def test_damaged_files_say_so(damage):
    model = make_small_model(RandomObservationEnv(), buffer_size=200, learning_starts=190).learn(200)
    kept = model.replay_buffer
    for save, load in (
        (model.save, RAC.load),
        (model.save_replay_buffer, model.load_replay_buffer),
        (model.save_checkpoint, lambda path: RAC.load(path, RandomObservationEnv())),
    ):
        save("file.bin")
        Path("file.bin").write_bytes(damage(Path("file.bin").read_bytes()))
        with pytest.raises(ValueError, match="damaged"):
            load("file.bin")
    assert model.replay_buffer is kept


def test_another_algorithms_model_is_refused_but_its_replay_is_usable():
    sac = SAC("MlpPolicy", RandomObservationEnv(BOX), buffer_size=100).learn(50)
    sac.save("sac")
    with pytest.raises(ValueError, match="not saved by sb3_rac"):
        RAC.load("sac")
    sac.save_replay_buffer("replay")
    model = make_small_model(RandomObservationEnv(BOX))
    model.load_replay_buffer("replay")
    assert model.learn(30).replay_buffer.size() == 80


@pytest.mark.parametrize(
    "env", [lambda: RandomObservationEnv(spaces.Discrete(4)), lambda: make_vec_env(RandomObservationEnv, 2)]
)
def test_a_replay_buffer_of_another_shape_is_refused(env):
    make_small_model(RandomObservationEnv()).learn(10).save_replay_buffer("replay")
    with pytest.raises(ValueError, match=r"do not match|envs"):
        make_small_model(env()).load_replay_buffer("replay")


def test_a_users_regularizer_is_restored_or_refused_in_a_new_process():
    class Local(SquareRootRegularizer):  # pickled by value, but its base by name
        pass

    make_small_model(RandomObservationEnv(), regularizer=Local()).save("own")
    assert RAC.load("own").regularizer.phi(torch.tensor(0.25)) == 0.5
    make_small_model(RandomObservationEnv(), regularizer="cos").learn(30).save("built_in")
    script = "from sb3_rac import RAC; print(RAC.load('built_in').regularizer, RAC.load('own', regularizer='exp').regularizer); RAC.load('own')"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "cos exp\n" and "Cannot restore 'regularizer'" in result.stderr


def test_keywords_of_load_take_effect():
    model = make_small_model(RandomObservationEnv()).learn(50)
    model.save("model")
    loaded = RAC.load(
        "model",
        RandomObservationEnv(),
        gamma="0.5",
        n_steps=2,
        ent_coef=0.25,
        regularizer="shannon",
        learning_rate=0.125,
        target_entropy=0.5,
    ).learn(30)
    assert (loaded.replay_buffer.gamma, loaded.replay_buffer.n_steps, loaded.target_entropy) == (0.5, 2, 0.5)
    assert (
        loaded.ent_coef_tensor == 0.25
        and loaded.log_ent_coef is None
        and loaded.actor.optimizer.param_groups[0]["lr"] == 0.125
    )
    assert loaded.action_probabilities(np.zeros(3)).all()
    assert RAC.load("model", ent_coef="auto").ent_coef_tensor == model.ent_coef_tensor
    assert RAC.load("model", ent_coef="auto_2").ent_coef_tensor.item() == pytest.approx(2)
    assert RAC.load("model", ent_coef=0.1).n_steps == 1
    loaded.save("model")
    assert RAC.load("model", ent_coef="auto").log_ent_coef.exp().item() == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        (dict(gama=0.5), "Did you mean 'gamma'"),
        (dict(gamma=2), "gamma"),
        (dict(use_sde=True), "use_sde"),
        (dict(policy_kwargs=dict(net_arch=[3])), "policy kwargs"),
    ],
)
def test_keywords_of_load_that_cannot_take_effect_are_refused(kwargs, message):
    make_small_model(RandomObservationEnv(BOX)).save("model")
    with pytest.raises(ValueError, match=message):
        RAC.load("model", **kwargs)


def test_switching_to_an_automatic_temperature_keeps_the_values():
    model = make_small_model(
        RandomObservationEnv(reward=lambda action: 50.0), ent_coef=0.1, policy_kwargs=dict(normalize_observations=False)
    ).learn(50)
    model.save("model")
    loaded = RAC.load("model", model.env, ent_coef="auto", learning_rate=0).learn(30)
    assert loaded.critic.value_scale > 1
    np.testing.assert_allclose(loaded.q_values(np.zeros(3)), model.q_values(np.zeros(3)), rtol=1e-4)


def test_set_parameters_copies_the_temperature_and_shares_nothing():
    source, copy = (
        make_small_model(RandomObservationEnv(), fast_update=False).learn(50),
        make_small_model(RandomObservationEnv(), seed=1, fast_update=False),
    )
    copy.set_parameters(source.get_parameters())
    assert torch.equal(get_weights(copy), get_weights(source))
    before = pickle.dumps([state["exp_avg"].tolist() for state in source.critic.optimizer.state.values()])
    copy.learn(40)
    assert before == pickle.dumps([state["exp_avg"].tolist() for state in source.critic.optimizer.state.values()])
