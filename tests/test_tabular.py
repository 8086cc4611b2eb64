import dataclasses

import gymnasium as gym
import mdptoolbox.mdp
import numpy as np
import pytest
from helpers import FAMILIES
from scipy import sparse, special

from sb3_rac.regularizers import make_regularizer
from sb3_rac.tabular import MdpEnv, evaluate, gridworld, random_mdp, read_env, solve

SPECS = [*FAMILIES, "tsallis(0.5)", "tsallis(3)", "min(cos, 3*tsallis)", "cos + 0.01*shannon"]


def dense(seed=0, n_states=8, n_actions=4):
    mdp = random_mdp(n_states, n_actions, 3, seed=seed)
    return mdp.P.toarray().reshape(n_states, n_actions, n_states), mdp.R


def test_shannon_equals_soft_value_iteration():
    (P, R), values = dense(), np.zeros(8)
    for _ in range(400):
        values = 0.3 * special.logsumexp((R + 0.9 * P @ values) / 0.3, axis=1)
    solution = solve(P, R, 0.9, "shannon", 0.3)
    assert np.abs(solution.values - values).max() <= solution.value_error <= 1e-8
    np.testing.assert_allclose(solution.policy, special.softmax((R + 0.9 * P @ values) / 0.3, axis=1), atol=1e-7)


@pytest.mark.parametrize("n_states", [30, 300])
def test_without_a_regularizer_it_agrees_with_pymdptoolbox(n_states):
    P, R = dense(n_states=n_states)
    theirs = mdptoolbox.mdp.PolicyIteration(P.transpose(1, 0, 2), R, 0.999)
    theirs.run()
    for transitions in (P, sparse.csr_matrix(P.reshape(-1, n_states))):
        ours = solve(transitions, R, 0.999, ent_coef=0)
        np.testing.assert_allclose(ours.values, theirs.V, atol=1e-6, rtol=0)
        assert tuple(ours.policy.argmax(1)) == theirs.policy and ours.sparsity == 1 / 4 and ours.iterations < 15


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("seed", range(3))
def test_theorem_2_bounds_the_shift_in_value_and_the_loss_in_return(spec, seed):
    (P, R), ent_coef = dense(seed), 10.0 ** (seed - 2)
    plain, solution = solve(P, R, 0.99, ent_coef=0).values, solve(P, R, 0.99, spec, ent_coef)
    for gap in (solution.values - plain, plain - evaluate(P, R, solution.policy, 0.99)):
        assert gap.min() >= -1e-7 and gap.max() <= solution.error_bound
    np.testing.assert_allclose(evaluate(P, R, solution.policy, 0.99, spec, ent_coef), solution.values, atol=1e-6)
    nearby = 0.9 * solution.policy + 0.1 * np.random.default_rng(seed).dirichlet(np.ones(4), 8)
    assert (evaluate(P, R, nearby, 0.99, spec, ent_coef) < solution.values).all()


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("seed", range(3))
def test_theorem_1_and_the_condition_for_sparsity(spec, seed):
    P, R = dense(seed)
    assert solve(P, R, 0.9, spec, 1e-6).sparsity == (1 / 4 if make_regularizer(spec).is_sparse else 1)
    np.testing.assert_allclose(solve(P, R, 0.9, spec, 1e6).policy, 1 / 4, atol=1e-4)


def test_the_bound_is_met_when_all_actions_are_equal():
    solution = solve(np.ones((1, 4, 1)), np.zeros((1, 4)), 0.9, "tsallis", 2)
    assert solution.values[0] == pytest.approx(2 * 0.375 / 0.1) == pytest.approx(solution.error_bound)


def test_masks_equal_removing_the_actions():
    P, R = dense()
    masked, removed = solve(P, R, mask=np.tile([1, 0, 1, 1], (8, 1))), solve(P[:, [0, 2, 3]], R[:, [0, 2, 3]])
    np.testing.assert_allclose(masked.policy[:, [0, 2, 3]], removed.policy, atol=1e-7)
    assert (masked.sparsity, masked.error_bound) == (removed.sparsity, removed.error_bound)


@pytest.mark.parametrize("ent_coef", [0, 0.01])
def test_equally_good_routes_share_the_mass(ent_coef):
    mdp = gridworld()
    solution = mdp.solve(0.99, "tsallis", ent_coef)
    np.testing.assert_allclose(solution.policy[0], [0, 0.5, 0.5, 0], atol=1e-6)
    assert mdp.expected_return(solution.policy) == pytest.approx(-(1 - 0.99**8) / 0.01)


def test_a_large_grid_that_mixes_slowly():
    mdp = gridworld(("S" + "." * 39, *["." * 40] * 38, "." * 39 + "G"))
    assert mdp.solve(0.999, "cos", 0.01).value_error < 1e-8
    assert mdp.solve(0.999, ent_coef=0).values[0] == pytest.approx(-(1 - 0.999**78) / 0.001)


def test_too_large_a_bonus_avoids_the_goal():
    mdp = read_env(gym.make("FrozenLake-v1", is_slippery=False))
    assert mdp.expected_return(mdp.solve(0.99, "tsallis", 0.03).policy) == pytest.approx(0, abs=1e-9)
    assert mdp.expected_return(mdp.solve(0.99, "tsallis", 0.001).policy) == pytest.approx(0.99**5)


@pytest.mark.parametrize("name", ["FrozenLake-v1", "Taxi-v4", "CliffWalking-v1", "sb3_rac/GridWorld-v0", "ending"])
def test_tables_predict_what_the_env_pays(name):
    env = (
        MdpEnv(dataclasses.replace(random_mdp(horizon=5), P=0.8 * random_mdp(horizon=5).P))
        if name == "ending"
        else gym.make(name).unwrapped
    )
    mdp, rng, returns = read_env(env), np.random.default_rng(0), []
    policy = mdp.solve(0.95, "tsallis", 0.002).policy
    for episode in range(400):
        (state, _), total, discount, ended = env.reset(seed=episode), 0, 1, False
        while not ended:
            state, reward, ended, _, _ = env.step(rng.choice(policy.shape[1], p=policy[state]))
            total, discount = total + discount * reward, discount * 0.95
        returns.append(total)
    assert np.mean(returns) == pytest.approx(mdp.expected_return(policy, 0.95), abs=4 * np.std(returns) / 20 + 1e-9)


@pytest.mark.parametrize("as_sparse", [False, True])
@pytest.mark.parametrize(("value", "message"), [(-0.1, "negative"), (1.5, "more than 1"), (np.nan, "NaN")])
def test_a_bad_probability_names_the_state(value, message, as_sparse):
    P, R = dense()
    P[5, 2, 0] = value
    with pytest.raises(ValueError, match=f"{message}.* state 5, action 2"):
        solve(sparse.coo_array(P.reshape(32, 8)) if as_sparse else P, R)


def test_other_bad_input_names_the_cause():
    P, R = dense()
    for call, message in [
        (lambda: solve(P.transpose(1, 0, 2), R), "shape"),
        (lambda: solve(P, np.where(np.arange(8)[:, None] == 3, np.nan, R)), "R is NaN .* state 3"),
        (lambda: solve(P, R, gamma=1), "gamma"),
        (lambda: solve(P, R, ent_coef=-1), "ent_coef"),
        (lambda: solve(P, R, mask=np.tile(np.arange(8)[:, None] != 6, 4)), "state 6 no legal action"),
        (lambda: evaluate(P, R, np.full((8, 4), 0.3)), "sums to 1.2"),
        (lambda: read_env("CartPole-v1"), "no transition table"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
