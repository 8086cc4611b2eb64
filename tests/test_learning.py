"""The agent against answers that are known exactly."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformReward
from helpers import BOX, RandomObservationEnv, make_small_model

from sb3_rac import RAC
from sb3_rac.tabular import MdpEnv, gridworld, random_mdp

CONSTANT = spaces.Box(1, 1, (1,))


def make_bandit(space, reward):
    return RandomObservationEnv(space, CONSTANT, length=1, terminates=True, reward=reward)


@pytest.mark.parametrize("regularizer", ["tsallis", "cos"])
def test_a_best_action_at_probability_zero_recovers(regularizer):
    model = make_small_model(
        make_bandit(spaces.Discrete(4), lambda action: float(action == 3)),
        regularizer=regularizer,
        ent_coef=0.1,
        learning_rate=1e-2,
    )
    model.actor.action_net.bias.data = torch.tensor([5.0, 0, 0, -5], device=model.device)
    assert model.action_probabilities(np.ones(1)).tolist() == [1, 0, 0, 0]
    assert model.learn(600).action_probabilities(np.ones(1))[3] > 0.99


@pytest.mark.parametrize("regularizer", ["tsallis", "exp"])
def test_the_actor_is_as_sparse_as_the_optimum_although_the_critics_are_noisy(regularizer, monkeypatch):
    model = make_small_model(
        make_bandit(spaces.Discrete(4), float), regularizer=regularizer, ent_coef=1.0, batch_size=64, fast_update=False
    )
    values = torch.tensor([0.0, 0.0, -3.0, -3.0], device=model.device).expand(1, 64, 4)
    monkeypatch.setattr(model.critic_target, "compute_values", lambda *args: values + 2 * torch.randn_like(values))
    probabilities = model.learn(800).action_probabilities(np.ones(1))
    assert probabilities[2:].tolist() == [0, 0]
    assert probabilities[:2] == pytest.approx([0.5, 0.5], abs=0.15)


@pytest.mark.parametrize(
    ("regularizer", "horizon", "n_steps", "fast_update"),
    [("tsallis", None, 4, True), ("cos", 3, 4, True), ("tsallis", None, 1, False)],
)
def test_the_agent_reaches_the_exact_optimum(regularizer, horizon, n_steps, fast_update):
    mdp = random_mdp(12, 6, horizon=horizon)
    exact = mdp.solve(0.9, regularizer, 0.5)
    assert 0.3 < exact.sparsity < 0.8
    model = RAC(
        "MlpPolicy",
        TimeLimit(MdpEnv(mdp), 100),
        regularizer=regularizer,
        ent_coef=0.5,
        gamma=0.9,
        n_steps=n_steps,
        learning_rate=lambda remaining: 2e-3 * remaining,
        fast_update=fast_update,
        seed=0,
    )
    learned = model.learn(10_000).action_probabilities(np.arange(12))
    assert np.abs(learned - exact.policy).sum(1).mean() / 2 < 0.05
    assert np.mean((learned == 0) == (exact.policy == 0)) >= 0.9
    assert np.abs(model.q_values(np.arange(12)) - exact.q_values)[exact.policy > 0].mean() < 0.05 * exact.values.mean()


def test_a_joint_head_solves_a_task_whose_dimensions_interact():
    # The best pair is a lone peak in the worst row and the worst column.
    table = np.array([[2, -3, -3], [-3, 1, 1], [-3, 1, 1]])
    model = make_small_model(
        make_bandit(spaces.MultiDiscrete([3, 3]), lambda action: table[tuple(action)]), learning_starts=100, learning_rate=1e-2
    )
    assert model.learn(500).predict(np.ones(1), deterministic=True)[0].tolist() == [0, 0]


def test_factored_heads_solve_twelve_dimensions_of_eleven():
    expected_action = np.arange(12) % 11
    env = make_bandit(spaces.MultiDiscrete([11] * 12), lambda action: np.mean(action == expected_action))
    model = RAC("MlpPolicy", env, learning_starts=500, policy_kwargs=dict(factored=True), seed=0).learn(1500)
    assert model.actor.codec.factored
    assert model.predict(np.ones(1), deterministic=True)[0].tolist() == expected_action.tolist()


@pytest.mark.parametrize("regularizer", ["shannon", "tsallis"])
def test_a_box_policy_finds_the_peak_at_the_target_entropy(regularizer):
    env = make_bandit(BOX, lambda action: -np.square(action - [1, -0.5]).sum())
    model = make_small_model(
        env,
        regularizer=regularizer,
        target_entropy=-2,
        learning_rate=3e-3,
        batch_size=64,
        policy_kwargs=dict(net_arch=[32, 32]),
    ).learn(2000)
    np.testing.assert_allclose(model.predict(np.ones(1), deterministic=True)[0], [1, -0.5], atol=0.2)
    assert -model.actor.action_log_prob(torch.ones(2000, 1, device=model.device))[1].mean().item() == pytest.approx(
        -2, abs=0.5
    )


def test_the_automatic_temperature_finds_a_goal_that_is_the_only_reward():
    mdp = gridworld(("S..", "...", "..G"))
    arrives = mdp.P[:, [8]].toarray().reshape(9, 4)
    mdp = type(mdp)(mdp.P, arrives, mdp.start, mdp.mask)
    model = RAC("MlpPolicy", TimeLimit(MdpEnv(mdp), 30), seed=0).learn(1500)
    assert mdp.expected_return(model.action_probabilities(np.arange(9))) > 0.95


def test_the_temperature_stays_within_bounds_when_ties_put_the_target_out_of_reach():
    model = make_small_model(
        make_bandit(spaces.Discrete(2), lambda action: 1.0), target_entropy=0.0, learning_rate=0.05
    ).learn(600)
    assert 0.9e-6 <= model.ent_coef_tensor.item() / model.critic.value_scale.item() <= 101


@pytest.mark.parametrize("space", [spaces.Discrete(3), BOX])
@pytest.mark.parametrize("factor", [1000, 0.001])
def test_the_size_of_the_rewards_does_not_matter(space, factor):
    usual, scaled = (
        make_small_model(TransformReward(RandomObservationEnv(space), lambda reward, by=by: by * reward)).learn(150)
        for by in (1, factor)
    )
    torch.testing.assert_close(list(scaled.actor.parameters()), list(usual.actor.parameters()), atol=2e-3, rtol=0)
    assert scaled.ent_coef_tensor.item() == pytest.approx(factor * usual.ent_coef_tensor.item(), rel=1e-2)
    arguments = (np.zeros(3), np.zeros(2) if space is BOX else None)
    np.testing.assert_allclose(scaled.q_values(*arguments), factor * usual.q_values(*arguments), rtol=1e-2)
