"""Importing logged transitions, and learning from them."""

import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    HYBRID,
    VECTOR,
    MaskedEnv,
    RandomObservationEnv,
    StepCallback,
    forbid_repeats,
    get_weights,
    make_small_model,
)
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize

from sb3_rac import RAC, Checkpoint, offline
from sb3_rac.envs import SpacesEnv
from sb3_rac.replay.coverage import estimate_coverage
from sb3_rac.spaces.observations import get_parts

FIELDS = (
    "observations",
    "actions",
    "rewards",
    "next_observations",
    "terminated",
    "truncated",
    "action_masks",
    "next_action_masks",
)
NESTED = spaces.Dict(a=spaces.Tuple([VECTOR, spaces.Discrete(3, start=2)]), b=spaces.MultiBinary(2))
ENVS = {
    "box": partial(RandomObservationEnv, spaces.Box(0, np.float32([[1, 0], [5, 9]])), length=7),
    "discrete": partial(RandomObservationEnv, spaces.Discrete(3, start=-1), spaces.Discrete(4), length=7, terminates=True),
    "masked": partial(MaskedEnv, spaces.MultiDiscrete([2, 3]), length=7),
    "nested": partial(MaskedEnv, observation_space=NESTED, length=7),
    "hybrid": partial(RandomObservationEnv, HYBRID, length=7),
    "image": partial(RandomObservationEnv, observation_space=spaces.Box(0, 255, (36, 36, 3), np.uint8), length=7),
}


class Recorder(gym.Wrapper):
    """Logs each step as lists of the env's own objects."""

    def __init__(self, env):
        super().__init__(env)
        self.rows, self.get_mask = [], getattr(env, "action_masks", lambda: None)

    def reset(self, **kwargs):
        self.observation, info = super().reset(**kwargs)
        return self.observation, info

    def step(self, action):
        mask, (observation, reward, *flags, info) = self.get_mask(), super().step(action)
        self.rows.append((self.observation, action, reward, observation, *flags, mask, self.get_mask()))
        self.observation = observation
        return observation, reward, *flags, info

    def get_log(self):
        return {
            name: list(column)
            for name, column in zip(FIELDS, zip(*self.rows, strict=True), strict=True)
            if column[0] is not None
        }


def collect_log(name, step_count=30):
    model = make_small_model(recorder := Recorder(ENVS[name]()), "AutoPolicy", learning_starts=10**6).learn(step_count)
    return model, recorder.get_log()


def stack_rows(rows):
    if isinstance(rows[0], dict):
        return {key: stack_rows([row[key] for row in rows]) for key in rows[0]}
    return tuple(map(stack_rows, zip(*rows, strict=True))) if isinstance(rows[0], tuple) else np.array(rows)


@pytest.mark.parametrize("convert", [list, tuple, stack_rows])
@pytest.mark.parametrize("name", ENVS)
def test_imported_transitions_equal_collected_ones(name, convert):
    collected, log = collect_log(name)
    model = make_small_model(ENVS[name](), "AutoPolicy")
    for rows in (slice(14), slice(14, 30)):
        model.add_transitions(**{key: convert(value[rows]) for key, value in log.items()})
    found, expected = model.replay_buffer, collected.replay_buffer
    for field in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        for key, part in get_parts(getattr(expected, field)).items():
            np.testing.assert_allclose(get_parts(getattr(found, field))[key], part, atol=1e-6, err_msg=field)
    rows = np.arange(30)
    assert found.successors[:30].tolist() == (rows + ((rows % 7 < 6) & (rows < 29))).tolist()
    assert model.learn_offline(2).learn(3)._n_updates == 5


def test_several_envs_share_the_rows_and_a_gap_ends_a_return():
    model = make_small_model(
        make_vec_env(partial(RandomObservationEnv, observation_space=spaces.Box(0, 99, (1,))), 3), gamma=1, buffer_size=21
    )
    steps = np.delete(np.arange(21.0), 9)
    model.add_transitions(steps, np.zeros(20), np.ones(20), steps + 1, np.zeros(20))
    samples = model.replay_buffer.sample(2000)
    assert set(samples.observations.flatten().tolist()) == set(steps)
    assert torch.equal(samples.next_observations - samples.observations, samples.rewards) and samples.rewards.max() == 7
    assert not ((samples.observations < 9) & (samples.next_observations > 9)).any()


def replace_row(row, value):
    return lambda column: [value if index == row else each for index, each in enumerate(column)]


@pytest.mark.parametrize(
    ("name", "field", "change", "message"),
    [
        ("box", "rewards", replace_row(4, np.nan), "rewards: row 4 is NaN"),
        ("box", "rewards", replace_row(4, "high"), "rewards must hold numbers"),
        ("box", "observations", replace_row(5, [0, np.inf, 0]), "observations: row 5 is NaN or infinite"),
        ("box", "next_observations", replace_row(6, [0, 0]), r"next_observations: row 6 has the shape \(2,\)"),
        ("box", "observations", lambda column: np.zeros((30, 4)), r"observations must .* shape \(3,\)"),
        ("box", "actions", replace_row(7, np.full((2, 2), 2)), "actions: row 7 .* outside"),
        ("box", "actions", replace_row(7, np.full((2, 2), np.nan)), "actions: row 7 .* outside"),
        ("box", "actions", replace_row(7, [0]), "actions: row 7 has the shape"),
        ("box", "actions", lambda column: column[1:], "actions has 29 rows, but rewards has 30"),
        ("box", "terminated", replace_row(8, 0.5), "terminated: row 8"),
        ("box", "action_masks", lambda column: np.ones((30, 2)), "action_masks would be ignored"),
        ("discrete", "actions", replace_row(9, 2), "actions: row 9 .* outside"),
        ("discrete", "actions", replace_row(9, 0.5), "actions: row 9 .* outside"),
        ("discrete", "observations", replace_row(10, 4), "observations: row 10 is outside"),
        ("masked", "action_masks", replace_row(11, np.zeros(5)), "actions: row 11 is masked"),
        ("masked", "next_action_masks", replace_row(12, [1, 1, 0, 0, 0]), "next_action_masks: row 12 has no legal action"),
        ("masked", "next_action_masks", lambda column: None, "next_action_masks is required"),
        ("nested", "observations", replace_row(13, {"a": ([0, 0, 0], 9), "b": [0, 1]}), r"observations\['a/1'\]: row 13"),
        ("hybrid", "actions", replace_row(14, (0, [9, 9])), "actions: row 14 .* outside"),
        ("image", "observations", replace_row(15, np.full((36, 36, 3), 0.5)), "observations: row 15 does not fit the dtype"),
    ],
)
def test_bad_data_is_named_and_nothing_is_added(name, field, change, message):
    (_, log), model = collect_log(name), make_small_model(ENVS[name](), "AutoPolicy")
    with pytest.raises(ValueError, match=message):
        model.add_transitions(**log | {field: change(log.get(field))})
    assert model.replay_buffer.size() == 0


def test_an_action_that_a_conditional_mask_forbids_is_named():
    model = make_small_model(SpacesEnv(VECTOR, spaces.MultiDiscrete([4, 4])), conditional_mask=forbid_repeats)
    with pytest.raises(ValueError, match="actions: row 1 is masked"):
        model.add_transitions(np.zeros((2, 3)), [[0, 1], [2, 2]], [0, 0], np.zeros((2, 3)), [True, True])


def test_what_replay_cannot_take_is_refused():
    _, log = collect_log("box")
    model = make_small_model(ENVS["box"](), buffer_size=50)
    with pytest.raises(ValueError, match="needs data"):
        model.learn_offline(1)
    model.add_transitions(**log)
    with pytest.raises(ValueError, match="space for 20 more transitions, but got 30"):
        model.add_transitions(**log)
    with pytest.raises(ValueError, match="default replay buffer"):
        make_small_model(ENVS["box"](), replay_buffer_class=ReplayBuffer).add_transitions(**log)


def test_vec_normalize_counts_imported_observations():
    (_, log), model = collect_log("box"), make_small_model(VecNormalize(make_vec_env(ENVS["box"])))
    model.add_transitions(**log)
    np.testing.assert_allclose(model.env.obs_rms.mean, np.mean(log["observations"], axis=0), atol=1e-4)


@pytest.mark.parametrize("name", ["hybrid", "nested"])
def test_a_minari_dataset_is_read_by_id(name, tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    (collected, log), env, episodes = collect_log(name, 17), ENVS[name](), []
    for rows in (slice(7), slice(7, 14), slice(14, 17)):
        episode = {key: value[rows] for key, value in log.items()}
        masks = (
            {"action_mask": np.array([*episode["action_masks"], episode["next_action_masks"][-1]])} if name == "nested" else {}
        )
        observations = stack_rows([*episode["observations"], episode["next_observations"][-1]])
        fields = dict(
            rewards=episode["rewards"], terminations=episode["terminated"], truncations=episode["truncated"], infos=masks
        )
        episodes.append(
            minari.data_collector.EpisodeBuffer(observations=observations, actions=stack_rows(episode["actions"]), **fields)
        )
    with pytest.warns(UserWarning):  # about the missing author and the like
        minari.create_dataset_from_buffers(
            "logs/test-v0", episodes, observation_space=env.observation_space, action_space=env.action_space
        )
    model = make_small_model(env, "AutoPolicy")
    model.add_dataset(" logs/test-v0")
    for field in ("observations", "next_observations", "actions", "rewards", "successors"):
        for key, part in get_parts(getattr(collected.replay_buffer, field)).items():
            if field != "successors" or name == "nested":  # collection cuts the returns of a hybrid action at exploration
                np.testing.assert_allclose(get_parts(getattr(model.replay_buffer, field))[key], part, atol=1e-6)


def test_a_missing_minari_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(ImportError, match="`minari` extra"):
        make_small_model(ENVS["box"]()).add_dataset("logs/test-v0")


def make_offline_model(name, **settings):
    (_, log), env = collect_log(name), ENVS[name]()
    model = make_small_model(
        SpacesEnv(env.observation_space, env.action_space, "action_masks" in log), "AutoPolicy", **settings
    )
    model.add_transitions(**log)
    return model


@pytest.mark.parametrize("name", ["box", "masked", "hybrid"])
def test_offline_training_needs_no_env_and_resumes_exactly(name, capsys):
    expected = make_offline_model(name).learn_offline(20, progress_bar=True)
    assert (expected.num_timesteps, expected._n_updates) == (0, 20) and "20/20" in capsys.readouterr().err
    make_offline_model(name).learn_offline(
        20, [Checkpoint("run.zip", 5), StepCallback(lambda model: model.num_timesteps < 12)]
    )
    resumed = RAC.resume("run.zip")
    assert torch.equal(get_weights(resumed), get_weights(expected)) and resumed.num_timesteps == 0
    assert RAC.load("run.zip", ENVS[name]()).learn(5)._n_updates == 25
    with pytest.raises(ValueError, match="SpacesEnv cannot run"):
        expected.learn(1)


@pytest.mark.parametrize("name", ["box", "masked", "hybrid", "image"])
def test_the_traced_offline_update_agrees_with_the_eager_one(name, without_inductor):
    compiled, eager = (make_offline_model(name, fast_update=flag).learn_offline(3) for flag in (True, False))
    assert compiled.executor == "compiled" and (get_weights(compiled) - get_weights(eager)).abs().mean() < 1e-5


def test_callbacks_and_logs_count_gradient_steps(tmp_path):
    model, callback = (
        make_offline_model("box"),
        EvalCallback(make_vec_env(ENVS["box"]), eval_freq=4, log_path="logs", verbose=0),
    )
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn_offline("1e1", callback)
    assert callback.evaluations_timesteps == [4, 8] and "train/critic_loss" in (tmp_path / "progress.csv").read_text()


@pytest.mark.parametrize("name", ["box", "masked", "hybrid"])
def test_the_unit_of_the_rewards_does_not_matter_offline(name):
    def train(factor):
        (_, log), model = collect_log(name), make_small_model(ENVS[name]())
        model.add_transitions(**log | {"rewards": np.multiply(log["rewards"], factor)})
        return list(model.learn_offline(30).actor.parameters())

    torch.testing.assert_close(train(1), train(1024), atol=1e-3, rtol=0)


@pytest.mark.parametrize("space", [spaces.Discrete(10), spaces.MultiDiscrete([10] * 3), spaces.Box(0, 9, (1,))])
def test_the_policy_takes_the_better_logged_action_and_none_that_was_never_logged(space):
    """Every logged reward is negative, so the initial Q of any other action is higher."""
    choices, observations = np.arange(400) % 2, np.zeros((400, 3))
    actions = (3 + choices)[:, None].repeat(np.prod(space.shape, dtype=int), axis=1)
    model = RAC("MlpPolicy", SpacesEnv(VECTOR, space), batch_size=32, seed=0)
    model.add_transitions(observations, actions, choices - 5.0, observations, np.ones(400))
    action = model.learn_offline(500).predict(observations[0], deterministic=True)[0]
    np.testing.assert_allclose(action, 4.3, atol=0.8)


def test_conservatism_fades_during_online_training(monkeypatch):
    monkeypatch.setattr(offline, "FADE_STEP_COUNT", 10)
    model, weights = make_offline_model("box").learn_offline(1), []
    model.set_env(ENVS["box"]())
    update = model._trainer.update
    monkeypatch.setattr(model._trainer, "update", lambda *args: weights.append(args[6] and args[6].weight) or update(*args))
    model.learn(11)
    assert weights[:9] == pytest.approx(np.arange(9, 0, -1) / 10) and weights[9:] == [None, None]


@pytest.mark.parametrize(("learning_rate", "expected_shares"), [(None, [1, 0.75, 0.5, 0.25, 0.1]), (2e-3, [1] * 5)])
def test_only_the_default_learning_rate_is_annealed_offline(learning_rate, expected_shares):
    model, rates = make_offline_model("box", learning_rate=learning_rate), []
    model.learn_offline(4, StepCallback(lambda model: rates.append(model.actor.optimizer.param_groups[0]["lr"]) or True))
    model.train(1)
    assert [*rates, model.actor.optimizer.param_groups[0]["lr"]] == pytest.approx(np.multiply(expected_shares, 2e-3), rel=1e-3)


class LockEnv(gym.Env):
    """Only eight right actions in a row pay, which random actions do once in 65,536 episodes."""

    observation_space, action_space = spaces.Discrete(9), spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        is_right = action == self.state * 3 % 4
        self.state += int(is_right)
        return self.state, float(self.state == 8), not is_right or self.state == 8, False, {}


def test_demonstrations_speed_up_plain_learning():
    def train(episode_count):
        model, states = RAC("MlpPolicy", LockEnv(), seed=0), np.tile(np.arange(8), episode_count)
        if episode_count:
            model.add_transitions(states, states * 3 % 4, states == 7, states + 1, states == 7)
        return model.learn(700).predict(np.arange(8), deterministic=True)[0].tolist() == (np.arange(8) * 3 % 4).tolist()

    assert train(5) and not train(0)


def make_threshold_model(random_share, action_count=4, **settings):
    """A log whose action is the quantile of the first feature, or with `random_share` a random one."""
    rng, row_count = np.random.default_rng(0), 10_000
    observations = rng.uniform(-1, 1, (row_count, 3))
    actions = np.where(
        rng.random(row_count) < random_share,
        rng.integers(action_count, size=row_count),
        (observations[:, 0] + 1) / 2 * action_count,
    ).astype(int)
    model = RAC("MlpPolicy", SpacesEnv(VECTOR, spaces.Discrete(action_count)), seed=0, **settings)
    model.add_transitions(observations, actions, rng.normal(size=row_count), np.roll(observations, -1, 0), np.zeros(row_count))
    return model, observations, actions


@pytest.mark.parametrize(("random_share", "action_count"), [(0, 2), (0, 10), (0.1, 4), (0.5, 2), (0.5, 10)])
def test_the_coverage_of_an_epsilon_greedy_log_is_epsilon(random_share, action_count):
    model, _, _ = make_threshold_model(random_share, action_count)
    weights = get_weights(model)
    coverage = estimate_coverage(model.actor, lambda: model.replay_buffer.sample_batch(256, None, False))
    assert coverage == pytest.approx(random_share, rel=0.25, abs=0.005) and torch.equal(get_weights(model), weights)


@pytest.mark.parametrize("random_share", [0, 0.4])
@pytest.mark.parametrize("kind", ["autoregressive", "image"])
def test_coverage_is_measured_through_chains_and_convolutions(kind, random_share):
    rng, row_count = np.random.default_rng(0), 3000
    states = rng.integers(4, size=row_count)
    actions = np.where(rng.random((row_count, 2)) < random_share, rng.integers(4, size=(row_count, 2)), states[:, None])
    if kind == "image":
        env, settings = SpacesEnv(spaces.Box(0, 255, (1, 24, 24), np.uint8), spaces.Discrete(4)), {}
        observations, actions = rng.integers(256, size=(4, 1, 24, 24), dtype=np.uint8)[states], actions[:, 0]
    else:
        env, settings = SpacesEnv(spaces.Discrete(4), spaces.MultiDiscrete([4, 4])), dict(autoregressive=True)
        observations = states
    model = RAC("AutoPolicy", env, buffer_size=row_count, policy_kwargs=settings, seed=0)
    model.add_transitions(observations, actions, np.zeros(row_count), np.roll(observations, -1, 0), np.zeros(row_count))
    coverage = estimate_coverage(model.actor, lambda: model.replay_buffer.sample_batch(64, None, False))
    assert coverage == pytest.approx(random_share, rel=0.35, abs=0.005)


def test_a_deterministic_log_is_imitated_despite_noisy_returns():
    model, observations, actions = make_threshold_model(0)
    assert (model.learn_offline(600).predict(observations, deterministic=True)[0] == actions).mean() > 0.95


def test_the_penalty_does_not_erase_the_gaps_between_actions():
    """Without a margin, its minimum on a log that no policy fits exactly has the same Q for all actions."""
    model, observations, actions = make_threshold_model(0.3, conservatism=30)
    q_values = np.sort(model.learn_offline(1500).q_values(observations), axis=1)
    assert np.median(q_values[:, -1] - q_values[:, -2]) > 0.05 * model.critic.value_scale.item()
    assert (model.predict(observations, deterministic=True)[0] == actions).mean() > 0.7


@pytest.mark.parametrize("is_assigned", [False, True], ids=["loaded", "assigned"])
def test_the_penalty_is_measured_again_for_another_log(is_assigned):
    (model, _, _), (noisy, _, _) = make_threshold_model(0), make_threshold_model(0.5)
    deterministic_share = model.learn_offline(1)._offline.penalty_share
    if is_assigned:
        model.replay_buffer = noisy.replay_buffer
    else:
        noisy.save_replay_buffer("noisy")
        model.load_replay_buffer("noisy")
    assert model.learn_offline(1)._offline.penalty_share < deterministic_share / 20


@pytest.mark.parametrize(("settings", "expected"), [({}, (256, 1)), ({"batch_size": 64}, (64, 8)), ({"n_steps": 3}, (64, 3))])
def test_only_the_default_batch_shape_changes_offline(settings, expected, monkeypatch):
    (model, _, _), shapes = make_threshold_model(0, **settings), []
    monkeypatch.setattr(model._trainer, "update", lambda batch, *_: shapes.append(batch.rewards.shape))
    model.learn_offline(1).train(1)
    assert shapes == [expected, (64, model.n_steps)]
