import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import BOX, VECTOR, MaskedEnv, RandomObservationEnv, StepCallback, make_small_model
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_rac import RAC
from sb3_rac.buffers import CompactReplayBuffer
from sb3_rac.replay import memory

SHAPES = {"stack": (4, 8, 8), "last": (8, 8, 3), "unrelated": (3, 8, 8), "vector": (2,)}
SPACE = spaces.Dict({key: spaces.Box(0, 255, shape, np.uint8) for key, shape in SHAPES.items()})


def assert_equals_naive(buffer, history, gamma):
    """`history` has one list per env of (obs, action, reward, next_obs, terminated, ends the run of steps)."""
    for env, steps in enumerate(history):
        for t in range(max(len(steps) - buffer.buffer_size, 0), len(steps)):
            last = t
            while last + 1 < min(t + buffer.n_steps, len(steps)) and not steps[last][5]:
                last += 1
            found = buffer._get_samples(np.array([t % buffer.buffer_size * buffer.n_envs + env]))
            for ours, naive in ((found.observations, steps[t][0]), (found.next_observations, steps[last][3])):
                for key in naive if isinstance(naive, dict) else [...]:
                    np.testing.assert_array_equal(ours[key][0], naive[key])
            assert found.actions.item() == steps[t][1] and found.dones.item() == steps[last][4]
            assert found.rewards.item() == pytest.approx(
                sum(gamma ** (i - t) * steps[i][2] for i in range(t, last + 1)), abs=1e-5
            )
            assert found.discounts.item() == pytest.approx(gamma ** (last + 1 - t))


@pytest.mark.parametrize("seed", range(12))
def test_returns_exactly_what_a_naive_buffer_would(seed):
    rng = np.random.default_rng(seed)
    n_envs, n_slots, n_steps = rng.integers(1, 4), [1, 2, 7, 20][seed % 4], rng.integers(1, 6)

    def make_frame(shape):
        return np.full(shape, rng.integers(3), np.uint8)  # few values, so that equal frames turn up by chance

    def get_next_observation(obs):
        return {
            "stack": np.concatenate([obs["stack"][1:], make_frame((1, 8, 8))]),
            "last": np.concatenate([obs["last"][..., 1:], make_frame((8, 8, 1))], axis=-1),
            "unrelated": rng.integers(256, size=(3, 8, 8), dtype=np.uint8),
            "vector": make_frame(2),
        }

    def get_first_observation():
        return get_next_observation({key: make_frame(shape) for key, shape in SHAPES.items()})

    def stack_observations(observations):
        return {key: np.stack([obs[key] for obs in observations]) for key in SHAPES}

    buffer = CompactReplayBuffer(n_slots * n_envs, SPACE, spaces.Discrete(9), "cpu", n_envs, n_steps=n_steps, gamma=0.9)
    history, current = [[] for _ in range(n_envs)], [get_first_observation() for _ in range(n_envs)]
    for step in range(90):
        after, actions, rewards = (
            [get_next_observation(obs) for obs in current],
            rng.integers(9, size=n_envs),
            rng.random(n_envs),
        )
        dones, timeouts, restarts = rng.random(n_envs) < 0.2, rng.random(n_envs) < 0.5, rng.random() < 0.05
        buffer.add(
            stack_observations(current),
            stack_observations(after),
            actions,
            rewards,
            dones,
            [{"TimeLimit.truncated": each} for each in dones & timeouts],
        )
        for env in range(n_envs):
            history[env].append(
                (
                    current[env],
                    actions[env],
                    rewards[env],
                    after[env],
                    dones[env] and not timeouts[env],
                    dones[env] or restarts,
                )
            )
            # Some new episodes begin on the very observation that ended the last, as after a lost life.
            current[env] = get_first_observation() if history[env][-1][5] and rng.random() < 0.7 else after[env]
        if restarts:
            buffer.end_episodes()
        if step % 13 == 0:
            buffer = pickle.loads(pickle.dumps(buffer))
            assert_equals_naive(buffer, history, 0.9)


def test_atari_is_restored_exactly_in_under_8_kb_a_step():
    pytest.importorskip("ale_py")
    model = RAC(
        "CnnPolicy",
        VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", seed=0), 4),
        buffer_size=600,
        learning_starts=10**6,
        n_steps=1,
        seed=0,
    )
    steps = []

    def record(model):
        seen, info = recorder.locals, recorder.locals["infos"][0]
        after, done = info.get("terminal_observation", seen["new_obs"][0]), seen["dones"][0]
        steps.append([model._last_obs[0].copy(), seen["actions"][0], seen["rewards"][0], after.copy(), done, done])

    recorder = StepCallback(record)
    model.learn(500, recorder)
    steps[-1][5] = True
    model.learn(300, recorder)
    assert sum(step[4] for step in steps) > 10
    assert_equals_naive(model.replay_buffer, [steps], model.gamma)
    assert model.replay_buffer.nbytes / 600 <= 8000


def test_allocates_on_first_use_and_stays_flat_once_full():
    tracemalloc.start()
    buffer = CompactReplayBuffer(10**6, spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(2))
    assert tracemalloc.get_traced_memory()[0] < 1_000_000
    tracemalloc.stop()
    buffer = make_small_model(RandomObservationEnv(), buffer_size=100, learning_starts=10**6).learn(2000).replay_buffer
    frames = len(buffer._stores[None].pool) / VECTOR.sample().nbytes
    assert 110 <= frames <= 113  # each observation once, and each episode's last


def test_a_buffer_larger_than_memory_is_refused_at_the_first_step():
    with pytest.raises(ValueError, match=r"buffer_size=1,000,000,000,000 needs .* GB"):
        make_small_model(RandomObservationEnv(), buffer_size=10**12).learn(1)


@pytest.mark.parametrize("buffer_class", [None, NStepReplayBuffer])
def test_n_step_returns_stop_between_two_calls_to_learn(buffer_class):
    env = RandomObservationEnv(BOX, spaces.Box(0, 0, (1,)), length=100, reward=lambda action: 1.0)
    model = make_small_model(env, n_steps=4, gamma=1, learning_starts=100, replay_buffer_class=buffer_class).learn(3).learn(3)
    assert model.replay_buffer.sample(200).rewards.max() == 3


def test_a_time_limit_is_no_end_even_when_memory_is_optimized():
    model = make_small_model(RandomObservationEnv(), optimize_memory_usage=True).learn(35).learn(5)
    assert model.replay_buffer.sample(500).dones.sum() == 0


def test_a_changed_gamma_reaches_the_buffer():
    model = make_small_model(RandomObservationEnv(), n_steps=2).learn(30)
    model.gamma = 0.5
    model.train(1)
    assert set(model.replay_buffer.sample(200).discounts.flatten().tolist()) == {0.5, 0.25}


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/pod/job", {"pod/memory.max": "1000000", "pod/job/memory.max": "max"}),
        ("0::/", {"memory.max": "1000000"}),
        ("4:memory:/docker/id", {"memory/memory.limit_in_bytes": "1000000"}),
    ],
)
def test_the_memory_check_respects_a_containers_limit(line, files, tmp_path, monkeypatch):
    for name, text in (files | {"cgroup": f"3:cpu:/other\n{line}"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    assert memory.get_memory_limit() == 1_000_000
    with pytest.raises(ValueError, match="buffer_size=100,000 needs"):
        make_small_model(RandomObservationEnv(), buffer_size=100_000).learn(1)


@pytest.mark.parametrize("make_env", [RandomObservationEnv, lambda: MaskedEnv(spaces.MultiDiscrete([2, 3]))])
def test_replay_holds_the_probability_of_each_action_under_the_behavior_policy(make_env):
    policy_kwargs = dict(normalize_observations=False)
    settings = dict(exploration_eps=0.3, exploration_decay_steps=50, learning_rate=0)
    model = make_small_model(make_env(), policy_kwargs=policy_kwargs, **settings).learn(60)
    buffer, codec = model.replay_buffer, model.actor.codec
    observations = buffer.get_observations(np.arange(60))
    indices = codec.to_output_indices(torch.from_numpy(buffer.actions[:60, 0])).numpy().ravel()
    masks = observations["action_mask"] if isinstance(observations, dict) else None
    uniform = 1 / 3 if masks is None else 1 / (masks[:, :2].sum(1) * masks[:, 2:].sum(1))
    epsilon = np.where(np.arange(60) < 20, 1, np.maximum(1 - np.arange(60) / 50, 0.3))
    expected = epsilon * uniform + (1 - epsilon) * model.action_probabilities(observations)[np.arange(60), indices]
    np.testing.assert_allclose(buffer.behavior_probabilities[:60, 0], expected, atol=1e-5)
