"""The GPU path. What does not need CUDA is tested on the CPU too; `benchmarks/gpu.sh` runs the rest."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import BOX, IMAGE, MaskedEnv, RandomObservationEnv, StepCallback, get_weights, make_small_model
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack
from test_executors import assert_executors_agree, make_model_pair
from update_cases import CASES

from sb3_rac import RAC, Checkpoint
from sb3_rac.replay import device_frames
from sb3_rac.training.cuda_graphs import PackedInputs
from sb3_rac.training.trainer import Trainer, gains_from_gpu

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


def make_stacked_env():
    return VecFrameStack(make_vec_env(partial(RandomObservationEnv, observation_space=IMAGE), 2), 2)


RUNS = {
    "box": (partial(RandomObservationEnv, BOX), {}),
    "gsde": (partial(RandomObservationEnv, BOX), dict(use_sde=True, train_freq=2)),
    "masks": (MaskedEnv, dict(train_freq=4)),
    "images": (make_stacked_env, dict(policy="CnnPolicy", buffer_size=50)),
}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Frames are copied to the device, and updates are queued before the env's step."""
    monkeypatch.setattr(device_frames, "get_free_memory", lambda device: 10**9)
    monkeypatch.setattr(Trainer, "is_asynchronous", True)


@pytest.mark.parametrize("device", DEVICES)
def test_packed_inputs_keep_their_addresses_and_values(device):
    def make_tensors():
        return [torch.rand(3), torch.randint(9, (2, 5)), torch.rand(7) < 0.5, torch.rand(0), torch.rand(4, device=device)]

    packed = PackedInputs(make_tensors(), torch.device(device))
    addresses = [tensor.data_ptr() for tensor in packed.tensors]
    packed.fill(expected := make_tensors())
    torch.testing.assert_close(packed.tensors, expected, check_device=False, atol=0, rtol=0)
    assert addresses == [tensor.data_ptr() for tensor in packed.tensors]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("margin", [1.2, 0.3], ids=["fits", "grows"])
def test_the_devices_frames_equal_the_hosts(device, margin, as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(device_frames, "_CAPACITY_MARGIN", margin)
    model = make_small_model(make_stacked_env(), "CnnPolicy", buffer_size=100, device=device, gradient_steps=0)
    buffer = model.replay_buffer
    for _ in range(12):
        model.learn(14)
        monkeypatch.setattr(buffer, "_sample_row_indices", lambda count: np.arange(2 * buffer.size()))
        batch, expected = buffer.sample_batch(1, None, False), buffer.sample(1)
        assert isinstance(batch.observations, device_frames.FrameReference)
        assert torch.equal(batch.gather_frames().observations, expected.observations)
        assert torch.equal(batch.gather_frames().next_observations, expected.next_observations)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("run", RUNS)
def test_resuming_is_exact(run, device, as_on_a_gpu, without_inductor):
    make_env, settings = RUNS[run]
    settings = settings | dict(device=device, fast_update=True)
    uninterrupted = make_small_model(make_env(), **settings).learn(80)
    stop = StepCallback(lambda model: model.num_timesteps < 40)
    make_small_model(make_env(), **settings).learn(80, [Checkpoint("run.zip"), stop])
    resumed = RAC.resume("run.zip", make_env(), device=device)
    assert resumed._n_updates == uninterrupted._n_updates > 0 and not resumed.executor.startswith("eager")
    assert torch.equal(get_weights(resumed), get_weights(uninterrupted))


@needs_cuda
@pytest.mark.parametrize("case", CASES)
def test_the_captured_update_agrees_with_the_eager_one(case, without_inductor, monkeypatch):
    monkeypatch.setattr(Trainer, "is_asynchronous", True)  # the same order of updates and steps in both
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert_executors_agree(*make_model_pair(case, policy_delay=1, device="cuda"))


@needs_cuda
@pytest.mark.parametrize("case", ["box", "cnn"])
def test_captured_generated_code_agrees_with_the_eager_update(case, monkeypatch):
    monkeypatch.setattr(Trainer, "is_asynchronous", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert_executors_agree(*make_model_pair(case, policy_delay=1, device="cuda"))


@needs_cuda
@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(("source", "destination"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_files_move_between_devices(run, source, destination, without_inductor):
    make_env, settings = RUNS[run]
    model = make_small_model(make_env(), device=source, fast_update=True, **settings).learn(40)
    model.save_checkpoint("run.zip")
    loaded = RAC.load("run.zip", make_env(), device=destination)
    assert torch.equal(get_weights(loaded).cpu(), get_weights(model).cpu()) and loaded.policy.device.type == destination
    np.testing.assert_array_equal(loaded.replay_buffer.actions, model.replay_buffer.actions)
    assert loaded.learn(20, reset_num_timesteps=False)._n_updates > model._n_updates


def test_the_automatic_device_is_the_cpu_for_small_networks():
    envs = [RandomObservationEnv(), RandomObservationEnv(BOX), RandomObservationEnv(spaces.Discrete(2), IMAGE)]
    models = [RAC("AutoPolicy", env) for env in envs]
    assert [gains_from_gpu(model.policy, model.batch_size) for model in models] == [False, True, True]
    assert [model.device.type == "cuda" for model in models] == [False, *[torch.cuda.is_available()] * 2]
