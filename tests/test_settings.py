"""A keyword of `load` or `resume`, or an assigned hyperparameter, takes effect or is refused by name."""

import copy
import inspect
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    BOX,
    IMAGE,
    RandomObservationEnv,
    SquareRootRegularizer,
    StepCallback,
    forbid_repeats,
    get_weights,
    make_small_model,
)
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule

from sb3_rac import RAC, Checkpoint
from sb3_rac.buffers import CompactReplayBuffer
from sb3_rac.wrappers import RememberResetState

make_box_env = partial(RandomObservationEnv, BOX)
# Explicit values, so that each change below stays a change whatever the defaults are.
COMMON = dict(n_steps=3, policy_delay=1, pessimism=0)
CONFIGURATIONS = {
    "finite": (RandomObservationEnv, COMMON | dict(quiet_actor_target=True)),
    "fixed": (RandomObservationEnv, COMMON | dict(ent_coef=0.2)),
    "schedule": (RandomObservationEnv, COMMON | dict(learning_rate=LinearSchedule(1e-2, 1e-3, 1))),
    "box": (make_box_env, COMMON),
    "noise": (make_box_env, COMMON | dict(action_noise=NormalActionNoise(np.zeros(2), np.ones(2)))),
    "images": (partial(RandomObservationEnv, None, IMAGE), dict(policy="CnnPolicy")),
    "chain": (partial(RandomObservationEnv, spaces.MultiDiscrete([4] * 2)), dict(policy_kwargs=dict(autoregressive=True))),
    "gsde": (make_box_env, COMMON | dict(use_sde=True)),
    "gsde warm-up": (make_box_env, COMMON | dict(use_sde=True, learning_starts=100)),
}
CHANGES = [
    ("finite", "learning_rate", "1e-2"),
    ("finite", "learning_rate", LinearSchedule(1e-1, 1e-2, 1)),
    ("schedule", "learning_rate", 0.05),
    ("finite", "learning_starts", 35),
    ("finite", "batch_size", 5),
    ("finite", "tau", 0.9),
    ("finite", "gamma", 0.5),
    ("finite", "train_freq", 5),
    ("finite", "train_freq", (1, "episode")),
    ("finite", "gradient_steps", 2),
    ("finite", "n_steps", 1),
    ("finite", "ent_coef", 0.5),
    ("finite", "ent_coef", "auto_2"),
    ("fixed", "ent_coef", 0.5),
    ("fixed", "ent_coef", "auto"),
    ("finite", "target_update_interval", 3),
    ("finite", "target_entropy", 1.05),
    ("finite", "target_entropy", "auto_0.95"),
    ("finite", "regularizer", "shannon"),
    ("finite", "regularizer", SquareRootRegularizer()),
    ("finite", "policy_delay", 3),
    ("finite", "pessimism", 1),
    ("finite", "quiet_actor_target", False),
    ("finite", "actor_widening", 1),
    ("finite", "exploration_eps", 1),
    ("finite", "exploration_decay_steps", 1000),
    ("finite", "precision", "bfloat16"),
    ("images", "image_shift", 0),
    ("chain", "conditional_mask", forbid_repeats),
    ("box", "regularizer", "cos"),
    ("box", "regularizer", "shannon"),
    ("box", "target_entropy", 1.2),
    ("box", "action_resolution", 1),
    ("box", "action_noise", NormalActionNoise(np.zeros(2), np.ones(2))),
    ("noise", "action_noise", None),
    ("gsde", "sde_sample_freq", 1),
    ("gsde warm-up", "use_sde_at_warmup", True),
]
CHANGES_WITHOUT_EFFECT_ON_WEIGHTS = dict(
    stats_window_size=2, verbose=1, fast_update=False, tensorboard_log="events", conservatism=3
)
FIXED_AT_CONSTRUCTION = dict(
    buffer_size=77,
    replay_buffer_class=ReplayBuffer,
    replay_buffer_kwargs=dict(handle_timeout_termination=False),
    optimize_memory_usage=True,
    use_sde=True,
    policy_kwargs=dict(net_arch=[3]),
    device=torch.device("meta"),
)
REPLAY_SETTINGS = ["buffer_size", "replay_buffer_class", "replay_buffer_kwargs"]
INVALID_VALUES = [
    ("learning_rate", -1),
    ("learning_rate", float("nan")),
    ("learning_starts", -1),
    ("batch_size", 0),
    ("batch_size", 2.5),
    ("tau", 2),
    ("gamma", 1.5),
    ("gamma", "high"),
    ("train_freq", 0),
    ("train_freq", (1, "epoch")),
    ("gradient_steps", -2),
    ("n_steps", 0),
    ("ent_coef", -1),
    ("ent_coef", "automatic"),
    ("target_update_interval", 0),
    ("target_entropy", 5),  # above log(3)
    ("sde_sample_freq", -2),
    ("use_sde_at_warmup", "sometimes"),
    ("stats_window_size", -1),
    ("seed", -1),
    ("regularizer", "unknown"),
    ("policy_delay", 0),
    ("pessimism", 2),
    ("quiet_actor_target", "sometimes"),
    ("actor_widening", 0.5),
    ("exploration_eps", 2),
    ("action_resolution", 0),
    ("precision", "float16"),
    ("action_noise", NormalActionNoise(np.zeros(1), np.ones(1))),  # the actions are finite
    ("fast_update", "sometimes"),
    ("image_shift", -1),
    ("conservatism", -1),
    ("exploration_decay_steps", 0.5),
    ("conditional_mask", 3),
]


def get_run_state(model):
    actions = model.replay_buffer.actions[: model.replay_buffer.size()]
    return torch.cat([get_weights(model), torch.tensor(actions, dtype=torch.float32).flatten()])


def continue_run(model):
    """One more episode, which shows in the weights and in the stored actions."""
    return get_run_state(model.learn(10, reset_num_timesteps=False))


def save_run(make_env=RandomObservationEnv, **kwargs):
    """Stops at an episode's end, where a resumed run equals an uninterrupted one bit for bit."""
    model = make_small_model(RememberResetState(make_env()), **kwargs).learn(30)
    model.save("model.zip")
    model.save_checkpoint("run.zip")
    return model


def test_every_constructor_keyword_is_covered():
    covered = {name for _, name, _ in CHANGES} | {*CHANGES_WITHOUT_EFFECT_ON_WEIGHTS, *FIXED_AT_CONSTRUCTION, "seed"}
    assert inspect.signature(RAC).parameters.keys() - covered == {"policy", "env", "_init_setup_model"}


@pytest.mark.parametrize(("configuration", "name", "value"), CHANGES)
def test_assignment_and_keyword_have_the_same_effect(configuration, name, value):
    make_env, settings = CONFIGURATIONS[configuration]
    model = save_run(make_env, **settings)
    setattr(model, name, copy.deepcopy(value))
    model.save_checkpoint("assigned.zip")
    assigned = continue_run(model)
    assert not torch.equal(continue_run(RAC.load("run.zip", make_env())), assigned)
    assert torch.equal(continue_run(RAC.load("assigned.zip", make_env())), assigned)
    assert torch.equal(continue_run(RAC.load("run.zip", make_env(), **{name: value})), assigned)
    assert torch.equal(get_run_state(RAC.resume("run.zip", make_env(), 40, **{name: value})), assigned)


def test_assignment_in_a_callback_takes_effect_within_the_run():
    def assign(model):
        if model.num_timesteps == 30:
            model.learning_rate, model.ent_coef, model.gradient_steps = 0.125, 0.5, 3

    model = make_small_model(RandomObservationEnv()).learn(35, StepCallback(assign))
    assert model.actor.optimizer.param_groups[0]["lr"] == model.critic.optimizer.param_groups[0]["lr"] == 0.125
    assert model.ent_coef_tensor == 0.5 and model.log_ent_coef is None and model._n_updates == 9 + 6 * 3


def test_assigned_regularizer_changes_the_policy_at_once():
    model, observations = save_run(regularizer="tsallis"), np.random.default_rng(0).uniform(-1, 1, (20, 3))
    before = model.action_probabilities(observations)
    model.regularizer = "shannon"
    after = model.action_probabilities(observations)
    assert not model.is_sparse and str(model.regularizer) == "shannon" and not np.allclose(before, after)
    model.save("assigned.zip")
    for loaded in (RAC.load("assigned.zip"), RAC.load("model.zip", regularizer="shannon")):
        np.testing.assert_array_equal(loaded.action_probabilities(observations), after)


@pytest.mark.parametrize(("name", "value"), CHANGES_WITHOUT_EFFECT_ON_WEIGHTS.items())
def test_other_settings_survive_save_and_load(name, value):
    model = save_run()
    setattr(model, name, value)
    model.save("assigned.zip")
    assert getattr(RAC.load("assigned.zip"), name) == value
    assert getattr(RAC.load("run.zip", RandomObservationEnv(), **{name: value}), name) == value


@pytest.mark.parametrize("route", ["assignment", "load"])
def test_logging_settings_take_effect(route, capsys):
    model = save_run()
    if route == "load":
        model = RAC.load("run.zip", RandomObservationEnv(), stats_window_size=2, verbose=1)
    else:
        model.stats_window_size, model.verbose = 2, 1
    model.learn(30, log_interval=1, reset_num_timesteps=False)
    assert len(model.ep_info_buffer) == 2 and "ep_rew_mean" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "value"), FIXED_AT_CONSTRUCTION.items())
def test_assignment_that_cannot_take_effect_is_refused(name, value):
    model = make_small_model(make_box_env())
    previous = getattr(model, name)
    with pytest.raises(ValueError, match=name):
        setattr(model, name, value)
    assert getattr(model, name) == previous


@pytest.mark.parametrize(("name", "value"), INVALID_VALUES)
def test_invalid_value_is_refused_and_changes_nothing(name, value):
    model = save_run()
    with pytest.raises(ValueError, match=name):
        setattr(model, name, value)
    assert torch.equal(continue_run(model), continue_run(RAC.load("run.zip", RandomObservationEnv())))
    with pytest.raises(ValueError, match=name):
        RAC.load("model.zip", **{name: value})
    with pytest.raises(ValueError, match=name):
        RAC.resume("run.zip", RandomObservationEnv(), 40, **{name: value})


@pytest.mark.parametrize("name", [*REPLAY_SETTINGS, "use_sde", "policy_kwargs"])
def test_checkpoint_refuses_other_replay_or_networks(name):
    save_run(make_box_env)
    for load in (RAC.load, RAC.resume):
        with pytest.raises(ValueError, match=name):
            load("run.zip", make_box_env(), **{name: FIXED_AT_CONSTRUCTION[name]})


@pytest.mark.parametrize("name", REPLAY_SETTINGS)
def test_checkpoint_refuses_other_replay_in_custom_objects(name):
    save_run()
    with pytest.raises(ValueError, match=name):
        RAC.load("run.zip", RandomObservationEnv(), custom_objects={name: FIXED_AT_CONSTRUCTION[name]})


@pytest.mark.parametrize("buffer_class", [CompactReplayBuffer, ReplayBuffer])
def test_checkpoint_accepts_its_own_settings(buffer_class):
    """The zoo passes every value of its YAML to `load`."""
    settings = dict(
        buffer_size=77,
        replay_buffer_class=buffer_class,
        replay_buffer_kwargs=dict(handle_timeout_termination=False),
        policy_kwargs=dict(net_arch=[3]),
        use_sde=False,
        ent_coef="auto_0.5",
        seed=0,
    )
    expected = continue_run(save_run(**settings))
    assert torch.equal(continue_run(RAC.load("run.zip", RandomObservationEnv(), **settings)), expected)


def test_model_file_takes_other_replay_settings():
    save_run()
    settings = {name: FIXED_AT_CONSTRUCTION[name] for name in REPLAY_SETTINGS}
    model = RAC.load("model.zip", RandomObservationEnv(), optimize_memory_usage=True, **settings)
    model.save("changed.zip")
    for loaded in (model, RAC.load("changed.zip", RandomObservationEnv())):
        buffer = loaded.learn(5).replay_buffer
        assert type(buffer) is ReplayBuffer and buffer.buffer_size == 77
        assert buffer.optimize_memory_usage and not buffer.handle_timeout_termination


# Seeds


@pytest.mark.parametrize("route", ["model", "checkpoint", "resume", "assignment"])
def test_seed_selects_the_continuation(route):
    def run_with_seed(seed):
        if route == "resume":
            return RAC.resume("run.zip", RandomObservationEnv(), 60, seed=seed)
        if route == "assignment":
            model = RAC.load("run.zip", RandomObservationEnv())
            model.seed = seed
        else:
            model = RAC.load("model.zip" if route == "model" else "run.zip", RandomObservationEnv(), seed=seed)
        return model.learn(30, reset_num_timesteps=False)

    save_run(exploration_eps=1)  # the actions then show the agent's random state, and the observations the env's
    first, repeated, second = (run_with_seed(seed) for seed in (1, 1, 2))
    assert (first.seed, second.seed) == (1, 2) and torch.equal(get_run_state(first), get_run_state(repeated))
    for name in ("observations", "actions"):
        assert not np.array_equal(getattr(first.replay_buffer, name), getattr(second.replay_buffer, name)), name


def test_zoo_seed_selects_the_continuation(monkeypatch):
    from rl_zoo3.train import train

    from sb3_rac.zoo import register

    register()
    save_run(partial(gym.make, "CartPole-v1"))
    Path("rac.yml").write_text("CartPole-v1: {policy: MlpPolicy, n_timesteps: 20, buffer_size: 1000}")
    weights = []
    for index, seed in enumerate((1, 1, 2), start=1):
        arguments = f"train --algo rac --env CartPole-v1 -conf rac.yml -i run.zip --eval-freq -1 --seed {seed}"
        monkeypatch.setattr(sys, "argv", arguments.split())
        train()
        weights.append(get_weights(RAC.load(f"logs/rac/CartPole-v1_{index}/CartPole-v1.zip")))
    assert torch.equal(weights[0], weights[1]) and not torch.equal(weights[0], weights[2])


# resume


def test_resume_takes_the_keywords_of_load_and_learn(capsys):
    make_small_model(RandomObservationEnv()).learn(30, Checkpoint("run.zip"))
    steps = []
    model = RAC.resume(
        "run.zip",
        RandomObservationEnv(),
        33,
        device="cpu",
        custom_objects=dict(tau=0.5),
        print_system_info=True,
        gamma=0.25,
        callback=StepCallback(lambda model: steps.append(model.num_timesteps)),
        log_interval=1,
        tb_log_name="resumed",
        progress_bar=False,
        reset_num_timesteps=False,
    )
    assert steps == [31, 32, 33] and "SYSTEM INFO" in capsys.readouterr().out
    for each in (model, RAC.load("run.zip")):
        assert (each.num_timesteps, each.tau, each.gamma) == (33, 0.5, 0.25)


@pytest.mark.parametrize(("name", "value"), [("reset_num_timesteps", True), ("gama", 0.5), ("log_intervall", 1)])
def test_resume_refuses_a_keyword_by_name(name, value):
    save_run()
    with pytest.raises(ValueError, match=name):
        RAC.resume("run.zip", RandomObservationEnv(), 40, **{name: value})


# Values derived from the settings


def get_learning_rates(model):
    optimizers = (model.actor.optimizer, model.critic.optimizer, model.ent_coef_optimizer)
    return [float(group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]


@pytest.mark.parametrize(("env_count", "train_freq"), [(1, 16), (1, (1, "episode")), (4, 1)])
def test_learning_rate_is_not_negative_when_a_rollout_overshoots(env_count, train_freq):
    env = make_vec_env(RandomObservationEnv, env_count)
    model = make_small_model(env, learning_rate=lambda remaining: 1e-3 * remaining, train_freq=train_freq).learn(35)
    assert model.num_timesteps > 35 and set(get_learning_rates(model)) == {0}


def test_negative_value_of_a_schedule_never_reaches_an_optimizer():
    model = make_small_model(RandomObservationEnv(), learning_rate=lambda remaining: 1e-3 * (remaining - 0.3))
    with suppress(ValueError):
        model.learn(40)
    assert model._n_updates > 0 and min(get_learning_rates(model)) >= 0


@pytest.mark.parametrize("noise_class", [NormalActionNoise, OrnsteinUhlenbeckActionNoise])
@pytest.mark.parametrize(("saved_count", "env_count"), [(3, 2), (2, 3), (3, 1), (1, 3)])
def test_action_noise_follows_the_env_count(noise_class, saved_count, env_count):
    noise = noise_class(np.array([1e4, -1e4]), np.ones(2))  # saturates every action
    make_small_model(make_vec_env(make_box_env, saved_count), action_noise=noise).learn(6).save("model.zip")
    model = RAC.load("model.zip", make_vec_env(make_box_env, env_count)).learn(12 * env_count)
    np.testing.assert_array_equal(model.replay_buffer.actions[:12], np.tile([1, -1], (12, env_count, 1)))


def test_assigned_action_noise_is_independent_between_envs():
    model = make_small_model(make_vec_env(make_box_env, 2)).learn(4)
    model.action_noise = NormalActionNoise(np.zeros(2), np.full(2, 1e6))
    actions = model.learn(20, reset_num_timesteps=False).replay_buffer.actions[2:12]
    assert (np.abs(actions) == 1).all() and not np.array_equal(actions[:, 0], actions[:, 1])
