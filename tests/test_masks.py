import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import BOX, IMAGE, VECTOR, MaskedEnv, RandomObservationEnv, make_small_model
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_maskable
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_rac import RAC
from sb3_rac.wrappers import ObserveActionMask

LAYOUTS = [
    (spaces.Discrete(6, start=3), None),
    (spaces.MultiDiscrete([3, 4]), False),
    (spaces.MultiDiscrete([3, 4], start=[1, -2]), True),
    (spaces.MultiBinary(3), False),
    (spaces.MultiBinary(3), True),
]


@pytest.mark.parametrize(("space", "factored"), LAYOUTS)
def test_an_env_for_maskable_ppo_works_as_it_is(space, factored):
    model = make_small_model(MaskedEnv(space), exploration_eps=0.3, policy_kwargs=dict(factored=factored)).learn(150)
    model.save("model")
    model = RAC.load("model", MaskedEnv(space)).learn(30)
    for deterministic in (True, False):
        assert np.isfinite(evaluate_maskable(model, Monitor(MaskedEnv(space)), deterministic=deterministic)[0])
        assert np.isfinite(
            evaluate_policy(model, Monitor(ObserveActionMask(MaskedEnv(space))), deterministic=deterministic)[0]
        )


@pytest.mark.parametrize(
    ("policy", "space"),
    [("MultiInputPolicy", VECTOR), ("CnnPolicy", IMAGE), ("MultiInputPolicy", spaces.Dict(a=VECTOR, b=IMAGE))],
)
def test_the_mask_is_no_network_input(policy, space):
    model = make_small_model(MaskedEnv(observation_space=space), policy).learn(30)
    obs, _ = ObserveActionMask(MaskedEnv(observation_space=space)).reset(seed=0)
    np.testing.assert_array_equal(model.q_values(obs), model.q_values(obs | {"action_mask": 1 - obs["action_mask"]}))
    assert np.isfinite(evaluate_maskable(model, Monitor(MaskedEnv(observation_space=space)), 1)[0])


@pytest.mark.parametrize(
    "wrap",
    [
        VecNormalize,
        lambda env: VecFrameStack(env, 3),
        lambda env: VecFrameStack(VecNormalize(env), 3),
        lambda env: VecNormalize(VecFrameStack(env, 3)),
    ],
)
def test_masks_survive_vec_wrappers(wrap):
    def env():
        return wrap(make_vec_env(MaskedEnv, 2, wrapper_class=ObserveActionMask))

    model = make_small_model(env(), n_steps=3).learn(300, EvalCallback(env(), eval_freq=50, deterministic=False, verbose=0))
    batch = model.replay_buffer.sample(500)
    legal = model.actor.preprocessor(batch.observations).legal
    assert legal[:, 0].gather(1, batch.actions).all()


def test_an_integer_mask_that_stacking_would_corrupt_is_refused():
    space = spaces.Dict(a=VECTOR, action_mask=spaces.Box(1, 1, (3,), np.int8))
    assert (
        make_small_model(VecNormalize(make_vec_env(lambda: RandomObservationEnv(observation_space=space))), "MultiInputPolicy")
        .learn(30)
        ._n_updates
    )
    with pytest.raises(ValueError, match="corrupts"):
        make_small_model(
            VecFrameStack(VecNormalize(make_vec_env(lambda: RandomObservationEnv(observation_space=space))), 2),
            "MultiInputPolicy",
        )


def test_masks_in_subprocesses():
    env = make_vec_env(
        MaskedEnv, 2, wrapper_class=ObserveActionMask, vec_env_cls=SubprocVecEnv, vec_env_kwargs=dict(start_method="fork")
    )
    assert make_small_model(env).learn(100)._n_updates == 80
    env.close()


class MaskedAtTimeLimitEnv(gym.Env):
    """In state 0, action 1 pays 1; in state 1 it is illegal. Every step leads to state 1 and hits the time limit."""

    observation_space, action_space = spaces.Box(0, 0, (1,)), spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.state = 0
        return np.zeros(1, np.float32), {}

    def action_masks(self):
        return [True, self.state == 0]

    def step(self, action):
        self.state = 1
        return np.zeros(1, np.float32), float(action), False, True, {}


@pytest.mark.parametrize("normalized", [False, True])
def test_a_truncated_step_bootstraps_under_the_final_states_mask(normalized):
    env = make_vec_env(MaskedAtTimeLimitEnv, wrapper_class=ObserveActionMask)
    env = VecNormalize(env, norm_reward=False) if normalized else env
    model = make_small_model(env, gamma=0.5, ent_coef=0.01, tau=0.2, learning_rate=5e-3, exploration_eps=0.5).learn(600)
    # Under the reset state's mask these would be 1 and 2.
    np.testing.assert_allclose(model.q_values(np.zeros(1)), [0, 1], atol=0.1)


def test_the_entropy_target_follows_the_legal_actions():
    env = ActionMasker(RandomObservationEnv(spaces.Discrete(50)), lambda env: np.arange(50) < 4)
    model = make_small_model(env, target_entropy="auto_0.5").learn(30)
    model.train(1)
    assert model.logger.name_to_value["train/target_entropy"] == pytest.approx(0.5 * np.log(4))


def test_the_argument_and_the_observed_mask_are_both_honoured():
    model = make_small_model(MaskedEnv(), regularizer="shannon")
    obs = {"obs": np.zeros(3), "action_mask": np.array([1, 1, 1, 0, 0, 0])}
    assert np.flatnonzero(model.action_probabilities(obs, action_masks=[0, 1, 1, 1, 1, 1])).tolist() == [1, 2]
    unmasked = make_small_model(RandomObservationEnv(spaces.Discrete(6)))
    assert unmasked.predict(np.zeros((6, 3)), action_masks=np.eye(6))[0].tolist() == list(range(6))
    assert (
        model.policy({key: torch.tensor(value, device=model.device).expand(50, -1) for key, value in obs.items()}).max() <= 2
    )


@pytest.mark.parametrize("env", [lambda: "Taxi-v4", lambda: ObserveActionMask(gym.make("Taxi-v4"))])
def test_a_mask_in_info(env):
    buffer = make_small_model(env()).learn(100).replay_buffer
    taxi = gym.make("Taxi-v4").unwrapped
    assert all(
        taxi.action_mask(state)[action]
        for state, action in zip(buffer.observations["obs"][:100].ravel(), buffer.actions[:100].ravel(), strict=True)
    )


def test_a_mask_is_never_silently_ignored():
    with pytest.raises(ValueError, match="wrapper_class=ObserveActionMask"):
        make_small_model(make_vec_env(MaskedEnv))
    with pytest.raises(ValueError, match="ObserveActionMask"):
        make_small_model(gym.make("Taxi-v4")).learn(1)
    with pytest.raises(ValueError, match="action_masks="):
        make_small_model(MaskedEnv()).predict(np.zeros(3))
    with pytest.raises(ValueError, match="ObserveActionMask"):
        evaluate_policy(make_small_model(MaskedEnv()), Monitor(MaskedEnv()))
    with pytest.raises(ValueError, match="finite actions"):
        make_small_model(RandomObservationEnv(BOX)).predict(np.zeros(3), action_masks=[1, 0])


@pytest.mark.parametrize(
    ("mask", "message"), [([0, 0, 0], "RandomObservationEnv.* no legal action"), ([1, 1], "RandomObservationEnv.* length 2")]
)
def test_a_bad_mask_names_the_env(mask, message):
    with pytest.raises(ValueError, match=message):
        make_small_model(ActionMasker(RandomObservationEnv(), lambda env: mask)).learn(5)
    with pytest.raises(ValueError, match=r"no legal action|shape"):
        make_small_model(RandomObservationEnv()).predict(np.zeros(3), action_masks=mask)


def test_a_terminal_state_may_have_no_legal_action():
    env = ActionMasker(RandomObservationEnv(terminates=True), lambda env: [env.t < 10] * 3)
    assert all(parameter.isfinite().all() for parameter in make_small_model(env).learn(100).policy.parameters())
