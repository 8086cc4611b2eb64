"""The update against SB3's SAC, closed forms and naive recursions."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import BOX, MaskedEnv, RandomObservationEnv, get_gradients, get_weights, make_small_model
from stable_baselines3 import SAC
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from update_cases import BatchNormExtractor

from sb3_rac.formats.migrations import migrate_state_dict
from sb3_rac.objectives import losses, returns
from sb3_rac.regularizers import make_regularizer
from sb3_rac.training.noise import NoiseStream
from sb3_rac.training.trainer import flush_tiny_moments


@pytest.mark.parametrize("spec", ["shannon", "tsallis", "cos"])
def test_fenchel_young_loss_has_the_gradient_of_its_definition(spec):
    regularizer = make_regularizer(spec)
    logits = torch.randn(8, 2, 5, dtype=torch.float64, requires_grad=True)
    policy, target = regularizer.argmax(logits), regularizer.argmax(torch.randn_like(logits))
    definition = ((logits * (policy - target)).sum(-1) + regularizer.entropy(policy) - regularizer.entropy(target)).sum() / 8
    loss = losses.compute_fenchel_young_loss(logits, policy.detach(), target)
    torch.testing.assert_close(*(torch.autograd.grad(each, logits)[0] for each in (loss, definition)), atol=1e-5, rtol=0)


@pytest.mark.parametrize("length", [1, 2, 7])
def test_retrace_equals_its_recursion(length):
    rewards, discounts, values, q_values, traces = torch.rand(5, 20, length, dtype=torch.float64)
    traces[:, -1] = 0
    expected = torch.zeros(20, dtype=torch.float64)
    for t in reversed(range(length)):
        expected = rewards[:, t] + discounts[:, t] * (values[:, t] + traces[:, t] * (expected - q_values[:, t]))
    torch.testing.assert_close(returns.compute_retrace_returns(rewards, discounts, values, q_values, traces), expected)


@pytest.mark.parametrize("gamma", [0, 0.9, 1])
def test_running_returns_equal_their_recursion(gamma):
    rng = np.random.default_rng(0)
    rewards, terminated = rng.normal(size=(3, 300)), rng.random((3, 300)) < 0.02
    expected = rewards.copy()
    for t in range(1, 300):
        expected[:, t] += gamma * expected[:, t - 1] * ~terminated[:, t - 1]
    np.testing.assert_allclose(returns.compute_running_returns(rewards, terminated, gamma), expected, atol=1e-4)


@pytest.mark.parametrize("fast_update", [True, False])
def test_shannon_gives_the_losses_and_gradients_of_sac(fast_update, monkeypatch):
    shared = dict(ent_coef=0.3, learning_rate=1e-3, batch_size=32, tau=0.1, learning_starts=100, seed=0)
    sac = SAC("MlpPolicy", RandomObservationEnv(BOX, terminates=True), policy_kwargs=dict(net_arch=[16, 16]), **shared).learn(
        50
    )
    policy_kwargs = dict(net_arch=[16, 16], layer_norm=False)
    rac = make_small_model(
        RandomObservationEnv(BOX), regularizer="shannon", policy_kwargs=policy_kwargs, fast_update=fast_update, **shared
    )
    assert not rac.policy.load_state_dict(migrate_state_dict(sac.policy.state_dict()), strict=False).unexpected_keys

    batch, noises = sac.replay_buffer.sample(32), torch.randn(2, 32, 2, device=sac.device)
    sac.replay_buffer.sample = rac.replay_buffer.sample = lambda *args, **kwargs: batch
    for_sac, for_rac = iter(noises), ((noise, torch.distributions.Normal(0, 1).log_prob(noise)) for noise in noises)
    monkeypatch.setattr(torch.distributions.Normal, "rsample", lambda self: self.loc + self.scale * next(for_sac))
    monkeypatch.setattr(NoiseStream, "get_noise", lambda self, key, index, spec: next(for_rac) if spec else ())
    # SAC's actor loss adds to the critics' gradients afterwards, so read them at their own step.
    expected = {}
    sac.critic.optimizer.register_step_pre_hook(lambda *args: expected.update(get_gradients(sac)))
    sac.train(1, 32)
    rac.train(1, 32)

    assert (rac.executor == "compiled") == fast_update
    expected |= {name: gradient for name, gradient in get_gradients(sac).items() if name.startswith("actor")}
    torch.testing.assert_close(get_gradients(rac), migrate_state_dict(expected), atol=1e-5, rtol=1e-4)
    for key in ("train/actor_loss", "train/critic_loss"):
        assert rac.logger.name_to_value[key] == pytest.approx(sac.logger.name_to_value[key], rel=1e-5)
    expected = migrate_state_dict(sac.policy.state_dict())
    torch.testing.assert_close(dict(rac.policy.named_parameters()), expected, atol=1e-5, rtol=0)


def test_bfloat16_applies_to_hidden_layers_of_the_update_only():
    single, half = (make_small_model(RandomObservationEnv(BOX), precision=name) for name in ("float32", " BFloat16"))
    dtypes = {"hidden": set(), "output": set()}
    half.critic.latent_q[0].register_forward_hook(lambda module, inputs, output: dtypes["hidden"].add(output.dtype))
    half.critic.output_layer.register_forward_hook(lambda module, inputs, output: dtypes["output"].add(output.dtype))
    expected, found = (
        torch.cat([each.flatten() for each in get_gradients(model.learn(21)).values()]) for model in (single, half)
    )
    assert dtypes == {"hidden": {torch.bfloat16}, "output": {torch.float32}}
    assert 0 < (found - expected).norm() < 0.05 * expected.norm()


def test_tiny_moments_are_flushed_before_they_become_denormal():
    model = make_small_model(RandomObservationEnv(BOX)).learn(30)
    moment = model.critic.optimizer.state[model.critic.output_layer.weight]["exp_avg"].view(-1)
    moment[:2] = torch.tensor([1e-35, 1e-20])
    flush_tiny_moments([model.critic.optimizer])
    assert moment[0] == 0 and moment[1] > 0


@pytest.mark.parametrize("make_env", [lambda: RandomObservationEnv(BOX), lambda: MaskedEnv(spaces.MultiDiscrete([3, 5]))])
def test_train_reads_tensors_on_the_host_only_for_logs(make_env, monkeypatch):
    """Covers the whole of `train`, with a growing value scale. The traces in test_executors cover the update's shapes."""
    model, reads = make_small_model(make_env()).learn(30), []
    model.env.envs[0].unwrapped.reward = lambda action: 1000.0
    model.learning_starts, old_scale = 1000, model.critic.value_scale.clone()
    model.learn(40)

    class RecordReads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            reads.extend(
                [function] * (function in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default))
            )
            return function(*args, **kwargs or {})

    with monkeypatch.context() as patch, RecordReads():
        patch.setattr("sb3_rac.gradient_steps.record_metrics", lambda model: None)
        model.train(3)
        assert not reads
    with RecordReads():
        model.train(1)
    assert reads and model.critic.value_scale > 10 * old_scale


def test_the_target_network_follows_its_interval_across_calls():
    model = make_small_model(RandomObservationEnv(), target_update_interval=4, tau=1.0).learn(20)
    is_equal = []
    for _ in range(8):
        model.train(1)
        is_equal.append(torch.equal(model.critic.output_layer.weight, model.critic_target.output_layer.weight))
    assert is_equal == [True, False, False, False] * 2


def test_an_activation_that_is_not_elementwise_acts_within_each_row():
    model = make_small_model(RandomObservationEnv(), policy_kwargs=dict(activation_fn=lambda: nn.Softmax(dim=1)))
    observations = np.random.default_rng(0).normal(size=(5, 3))
    np.testing.assert_allclose(model.q_values(observations)[0], model.q_values(observations[0]), atol=1e-6)


@pytest.mark.parametrize("garbage", [3e38, np.nan])
@pytest.mark.parametrize(("space", "extractor"), [(BOX, None), (BOX, BatchNormExtractor), (spaces.Discrete(3), None)])
def test_a_terminal_observation_never_affects_the_weights(garbage, space, extractor):
    class GarbageAtTerminationEnv(RandomObservationEnv):
        def step(self, action):
            obs, reward, terminated, *rest = super().step(action)
            return np.full_like(obs, garbage) if terminated else obs, reward, terminated, *rest

    models = [
        make_small_model(env_class(space, terminates=True), policy_kwargs=dict(features_extractor_class=extractor)).learn(60)
        for env_class in (RandomObservationEnv, GarbageAtTerminationEnv)
    ]
    assert torch.equal(*map(get_weights, models))
