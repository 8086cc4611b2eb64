"""No run destroys another run's checkpoint, or trains towards a checkpoint that it cannot write."""

import io
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import RandomObservationEnv, StepCallback, get_weights, make_small_model
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_rac import RAC, Checkpoint

WRITERS = {
    "Checkpoint": lambda model, path: model.learn(10, Checkpoint(path, save_freq=5), reset_num_timesteps=False),
    "save_checkpoint": lambda model, path: model.save_checkpoint(path),
    "save": lambda model, path: model.save(path),
}
parametrize_writers = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


def make_model(**kwargs):
    return make_small_model(RandomObservationEnv(), **kwargs)


def write_first_run():
    make_model().learn(30, Checkpoint("run.zip", save_freq=10))
    return Path("run.zip").read_bytes()


def list_archives():
    return sorted(path.name for path in Path().glob("*.zip"))


def assert_saved(model, path="run.zip"):
    loaded = RAC.load(path)
    assert loaded.num_timesteps == model.num_timesteps and torch.equal(get_weights(loaded), get_weights(model))


@contextmanager
def forbid_user_warnings():
    with warnings.catch_warnings(action="error", category=UserWarning):
        yield


@pytest.fixture(params=["run.zip", "run", "./directory/../run.zip", "absolute", "link.zip", "directory_link/run.zip"])
def equivalent_path(request):
    """Each spelling of run.zip."""
    Path("directory").mkdir()
    Path("directory_link").symlink_to(".")
    if request.param == "link.zip":
        Path("link.zip").symlink_to("run.zip")
    return Path("run.zip").absolute() if request.param == "absolute" else request.param


# Replacing a file


@parametrize_writers
@pytest.mark.parametrize("seed", [0, 1, None])  # 0 is a rerun of the same script
def test_checkpoint_of_another_run_is_kept(write, seed):
    original = write_first_run()
    model = make_model(seed=seed).learn(5)
    with pytest.warns(UserWarning, match=r"run\.1\.zip"):
        write(model, "run.zip")
    assert list_archives() == ["run.1.zip", "run.zip"] and Path("run.1.zip").read_bytes() == original
    assert_saved(model)


def test_checkpoint_is_kept_under_any_spelling_of_its_path(equivalent_path):
    original = write_first_run()
    with pytest.warns(UserWarning, match=r"\.1\.zip"):
        model = make_model().learn(10, Checkpoint(equivalent_path))
    assert Path("run.1.zip").read_bytes() == original
    assert_saved(model)


def test_backups_are_numbered_and_resumable():
    write_first_run()
    for step_count in (10, 20):
        with pytest.warns(UserWarning):
            make_model().learn(step_count, Checkpoint("run.zip", save_freq=5))
    assert {name: RAC.load(name).num_timesteps for name in list_archives()} == {
        "run.1.zip": 30,
        "run.2.zip": 10,
        "run.zip": 20,
    }
    assert RAC.resume("run.1.zip", RandomObservationEnv(), 40).replay_buffer.size() == 40


@parametrize_writers
def test_version_1_checkpoint_is_kept(write):
    original = (Path(__file__).parent / "formats" / "v1" / "box-checkpoint.zip").read_bytes()
    Path("run.zip").write_bytes(original)
    with pytest.warns(UserWarning, match=r"run\.1\.zip"):
        write(make_model().learn(5), "run.zip")
    assert Path("run.1.zip").read_bytes() == original


@parametrize_writers
def test_model_replaces_its_own_checkpoint(write):
    with forbid_user_warnings():
        model = make_model().learn(30, Checkpoint("run.zip", save_freq=10))
        write(model.learn(5), "run.zip")
    assert list_archives() == ["run.zip"]
    assert_saved(model)


@parametrize_writers
@pytest.mark.parametrize("kwargs", [{}, dict(seed=0), dict(gamma=0.5)], ids=str)
def test_loaded_run_replaces_its_own_checkpoint(write, kwargs):
    write_first_run()
    with forbid_user_warnings():
        model = RAC.load("run.zip", RandomObservationEnv(), **kwargs).learn(5, reset_num_timesteps=False)
        write(model, "run.zip")
    assert list_archives() == ["run.zip"]
    assert_saved(model)


def test_resumed_run_replaces_its_own_checkpoint():
    write_first_run()
    with forbid_user_warnings():
        for step_count in (50, 70):
            assert_saved(RAC.resume("run", RandomObservationEnv(), step_count))
    assert list_archives() == ["run.zip"]


@parametrize_writers
def test_checkpoint_loaded_with_another_seed_is_another_run(write):
    original = write_first_run()
    model = RAC.load("run.zip", RandomObservationEnv(), seed=1)
    with pytest.warns(UserWarning, match=r"run\.1\.zip"):
        write(model, "run.zip")
    assert Path("run.1.zip").read_bytes() == original


def test_ownership_follows_the_file_not_the_path():
    first, second = make_model().learn(10), make_model(seed=1).learn(20)
    first.save_checkpoint("run.zip")
    for model in (second, first):
        with pytest.warns(UserWarning):
            model.save_checkpoint("run.zip")
    assert_saved(second, "run.2.zip")


def test_stale_copy_of_a_run_keeps_the_newer_checkpoint():
    write_first_run()
    stale = RAC.load("run.zip", RandomObservationEnv())
    newer = RAC.resume("run.zip", RandomObservationEnv(), 50)
    with pytest.warns(UserWarning, match=r"run\.1\.zip"):
        stale.save_checkpoint("run.zip")
    assert_saved(newer, "run.1.zip")


def test_plain_model_file_is_replaced_as_in_sb3():
    make_model().save("run.zip")
    model = make_model(seed=1)
    with forbid_user_warnings():
        model.save("run.zip")
    assert list_archives() == ["run.zip"]
    assert_saved(model)


# Two live runs


@pytest.mark.parametrize("use_thread", [False, True])
def test_second_live_run_is_refused(equivalent_path, use_thread):
    second = make_model(seed=1)

    def start_second_run():
        with pytest.raises(FileExistsError, match=r"(run|link)\.zip"):
            second.learn(10, Checkpoint(equivalent_path, save_freq=1))

    def interfere(model):
        # Before and after the first save. The repetition also shows that a refused run does not release the lock.
        if model.num_timesteps in (1, 15):
            if use_thread:
                with ThreadPoolExecutor(1) as executor:
                    executor.submit(start_second_run).result()
            else:
                start_second_run()

    first = make_model().learn(20, [Checkpoint("run.zip", save_freq=10), StepCallback(interfere)])
    assert second.num_timesteps == 0 and not Path("run.1.zip").exists()
    assert_saved(first)


def test_live_runs_on_different_paths_are_independent():
    second = make_model(seed=1)
    start_second_run = StepCallback(lambda model: second.learn(5, Checkpoint("other.zip")))
    first = make_model().learn(1, [Checkpoint("run.zip"), start_second_run])
    assert_saved(first)
    assert_saved(second, "other.zip")


BLOCKING_RUN = """
import sys
from stable_baselines3.common.callbacks import ConvertCallback
from sb3_rac import RAC, Checkpoint

def block(local_variables, global_variables):
    if model.num_timesteps == 15:
        print("blocked", flush=True)
        sys.stdin.read()
    return True

model = RAC("MlpPolicy", "CartPole-v1", policy_kwargs=dict(net_arch=[4]))
model.learn(20, [Checkpoint("run.zip", save_freq=10), ConvertCallback(block)])
"""


def test_lock_of_another_process_lasts_until_it_is_killed():
    model = make_model()
    with subprocess.Popen([sys.executable, "-c", BLOCKING_RUN], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline().strip() == b"blocked"
            with pytest.raises(FileExistsError, match=r"run\.zip"):
                model.learn(10, Checkpoint("run.zip"))
            assert model.num_timesteps == 0
        finally:
            process.kill()
    with pytest.warns(UserWarning, match=r"run\.1\.zip"):
        model.learn(5, Checkpoint("run.zip"))
    assert_saved(model)
    assert RAC.load("run.1.zip").num_timesteps == 10


class RaisingCallback(StepCallback):
    def __init__(self, error_class, method_name):
        super().__init__(lambda model: None)

        def raise_error():
            raise error_class

        setattr(self, method_name, raise_error)


ENDINGS = {
    "completed": lambda: StepCallback(lambda model: True),
    "stopped": lambda: StepCallback(lambda model: False),
    "error at initialization": lambda: RaisingCallback(ZeroDivisionError, "_init_callback"),
    "error at start": lambda: RaisingCallback(ZeroDivisionError, "_on_training_start"),
    "error in step": lambda: RaisingCallback(ZeroDivisionError, "_on_step"),
    "error at end": lambda: RaisingCallback(ZeroDivisionError, "_on_training_end"),
    "interrupt": lambda: RaisingCallback(KeyboardInterrupt, "_on_step"),
}


@pytest.mark.filterwarnings("ignore:.*run.1.zip:UserWarning")
@pytest.mark.parametrize("checkpoint_index", [0, 1])
@pytest.mark.parametrize("ending", ENDINGS)
def test_lock_is_released_when_learn_exits(ending, checkpoint_index):
    first, callbacks = make_model(), [ENDINGS[ending]()]  # both stay referenced, so that no finalizer releases the lock
    callbacks.insert(checkpoint_index, Checkpoint("run.zip"))
    with suppress(ZeroDivisionError, KeyboardInterrupt):
        first.learn(5, callbacks)
    assert_saved(make_model(seed=1).learn(10, Checkpoint("run.zip")))


# Paths and streams


@pytest.mark.parametrize(
    "path",
    ["file/run.zip", "file/directory/run", "directory.zip", "directory/", "x" * 300 + ".zip"],
    ids=lambda path: path[:20],
)
def test_unwritable_path_fails_before_the_first_step(path):
    # Permission bits are no use here, since they do not apply to root.
    Path("file").touch()
    Path("directory").mkdir()
    Path("directory.zip").mkdir()
    model = make_model()
    with pytest.raises(OSError):
        model.learn(20, Checkpoint(path, save_freq=10))
    assert model.num_timesteps == 0


def test_missing_directories_are_created():
    assert_saved(make_model().learn(10, Checkpoint("first/second/run")), "first/second/run.zip")


class UnseekableWriter(io.RawIOBase):
    """Behaves like a pipe: no `read`, `seek` or `tell`."""

    def __init__(self, file):
        self.file = file

    def writable(self):
        return True

    def write(self, data):
        return self.file.write(data)


@pytest.mark.parametrize("method", ["save", "save_checkpoint", "save_replay_buffer"])
@pytest.mark.parametrize(("mode", "is_seekable"), [("wb", True), ("ab", True), ("wb", False)])
def test_write_only_stream_gives_a_valid_file(method, mode, is_seekable):
    model = make_model().learn(30)
    with open("saved.bin", mode) as file:
        stream = file if is_seekable else io.BufferedWriter(UnseekableWriter(file))
        getattr(model, method)(stream)
        assert not stream.closed
        stream.close()
    if method == "save_replay_buffer":
        loaded = make_model()
        loaded.load_replay_buffer("saved.bin")
    else:
        assert_saved(model, "saved.bin")
        loaded = RAC.load("saved.bin", RandomObservationEnv())
    if method != "save":
        np.testing.assert_array_equal(loaded.replay_buffer.observations[:30], model.replay_buffer.observations[:30])


# Access to the env


class CurriculumEnv(RandomObservationEnv):
    level = 0

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(self.level), *rest


@pytest.mark.parametrize("is_resumed", [False, True])
def test_checkpoint_does_not_hide_the_env_from_set_attr(is_resumed):
    vec_env = DummyVecEnv([CurriculumEnv] * 2)
    envs = list(vec_env.envs)
    curriculum = StepCallback(lambda model: model.get_env().set_attr("level", model.num_timesteps, indices=1))
    if is_resumed:
        make_small_model(DummyVecEnv([CurriculumEnv] * 2)).learn(2, Checkpoint("run.zip"))
        model = RAC.resume("run.zip", vec_env, 12, callback=curriculum)
    else:
        model = make_small_model(vec_env).learn(12, [curriculum, Checkpoint("run.zip")])
    assert model.replay_buffer.rewards[2:6].tolist() == [[0, 4], [0, 6], [0, 8], [0, 10]]
    assert vec_env.get_attr("level") == [env.level for env in envs] == [0, 12]
    vec_env.set_attr("level", 3)  # after `learn` too
    envs[0].level = 7
    assert vec_env.get_attr("level") == [env.level for env in envs] == [7, 3]
