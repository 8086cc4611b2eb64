"""The compiled executor against the eager one, and the rules that select between them."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import BOX, RandomObservationEnv, StepCallback, get_gradients, get_weights, make_small_model
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from update_cases import CASES

from sb3_rac import RAC, Checkpoint
from sb3_rac.training import trainer


def make_model_pair(case, **kwargs):
    """A compiled and an eager model with the same weights and replay."""
    make_env, space, settings = CASES[case]
    models = [make_env(space, terminates=True, length=7) for _ in range(2)]
    return [
        make_small_model(env, fast_update=flag, **settings | kwargs).learn(20)
        for env, flag in zip(models, (True, False), strict=True)
    ]


def assert_executors_agree(compiled, eager, step_count=4, tolerance=1e-5):
    for model in (compiled, eager):
        np.random.seed(0)  # SB3's buffers and gSDE sample from the global generators
        torch.manual_seed(0)
        model.learn(step_count, reset_num_timesteps=False).train(1)
    assert compiled.executor in ("compiled", "cuda graph") and eager.executor == "eager: fast_update=False"
    np.testing.assert_allclose(compiled.replay_buffer.actions, eager.replay_buffer.actions, atol=1e-3)
    torch.testing.assert_close(get_gradients(compiled), get_gradients(eager), atol=1e-3, rtol=1e-2)
    assert (get_weights(compiled) - get_weights(eager)).abs().mean() < tolerance
    assert compiled.logger.name_to_value == pytest.approx(eager.logger.name_to_value, rel=1e-2, abs=2e-3)


@pytest.mark.parametrize("case", CASES)
def test_the_traced_update_agrees_with_the_eager_one(case, without_inductor):
    """Tracing uses tensors without values, so it also fails at any host read or data-dependent shape."""
    assert_executors_agree(*make_model_pair(case, policy_delay=1))


@pytest.mark.parametrize("case", ["box", "masked heads"])
def test_generated_code_agrees_with_the_eager_update_and_resumes_exactly(case, monkeypatch):
    make_env, space, settings = CASES[case]
    settings = settings | dict(learning_rate=lambda remaining: 1e-3 * (1 + remaining), regularizer="cos")
    assert_executors_agree(*make_model_pair(case, **settings))

    monkeypatch.setattr("sb3_rac.gradient_steps.select_compilation_index", lambda *args: 20)
    uninterrupted = make_small_model(make_env(space), **settings).learn(80)
    assert uninterrupted.executor == "compiled"
    for stop_step in (30, 40, 60):  # before, at and after the switch
        stop = StepCallback(lambda model, stop_step=stop_step: model.num_timesteps < stop_step)
        make_small_model(make_env(space), **settings).learn(80, [Checkpoint(f"{stop_step}.zip"), stop])
        assert torch.equal(get_weights(RAC.resume(f"{stop_step}.zip", make_env(space))), get_weights(uninterrupted))


def reload_checkpoint(model):
    model.save_checkpoint("model.zip")
    return RAC.load("model.zip", RandomObservationEnv(BOX))


def replace_optimizer(model):
    model.critic.optimizer = torch.optim.AdamW(model.critic.parameters(), weight_decay=10)


CHANGES = {
    "reload": reload_checkpoint,
    "deepcopy": copy.deepcopy,
    "set_parameters": lambda model: model.set_parameters(model.get_parameters()),
    "dtype round trip": lambda model: model.policy.to(torch.float64).to(torch.float32),
    "load_from_vector": lambda model: model.policy.load_from_vector(model.policy.parameters_to_vector() * 0.9),
    "zero_grad": lambda model: model.critic.optimizer.zero_grad(),
    "betas": lambda model: model.critic.optimizer.param_groups[0].update(betas=(0.1, 0.5)),
    "cleared state": lambda model: model.critic.optimizer.state.clear(),
    "optimizer": replace_optimizer,
    "frozen weight": lambda model: model.actor.mu.weight.requires_grad_(False),
    "layer": lambda model: model.critic.latent_q.__setitem__(2, nn.Tanh()),
    "layer attribute": lambda model: setattr(model.critic.latent_q[1], "eps", 10.0),
    **{
        name: lambda model, name=name, value=value: setattr(model, name, value)
        for name, value in dict(
            tau=0.9, batch_size=8, pessimism=0.3, target_entropy=1, ent_coef=2.0, regularizer="shannon"
        ).items()
    },
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_compiled_executor_follows_a_change(change, without_inductor):
    models = make_model_pair("box", policy_delay=1, learning_rate=1e-2)
    for model in models:
        model.train(1)
    results = [CHANGES[change](model) for model in models]
    assert_executors_agree(
        *(result if isinstance(result, RAC) else model for result, model in zip(results, models, strict=True)),
        tolerance=5e-5,  # the learning rate is five times the usual one
    )


HOOKS = {
    "forward": lambda model, hook: model.critic.latent_q[0].register_forward_hook(hook),
    "forward pre": lambda model, hook: model.critic_target.register_forward_pre_hook(hook),
    "critic": lambda model, hook: model.critic.register_forward_hook(hook),
    "actor": lambda model, hook: model.actor.register_forward_hook(hook),
    "extractor": lambda model, hook: model.critic.features_extractor.register_forward_hook(hook),
    "backward": lambda model, hook: model.critic.output_layer.register_full_backward_hook(hook),
    "backward pre": lambda model, hook: model.critic.output_layer.register_full_backward_pre_hook(hook),
    "gradient": lambda model, hook: model.actor.output_layer.weight.register_hook(hook),
    "accumulated gradient": lambda model, hook: model.critic.output_layer.bias.register_post_accumulate_grad_hook(hook),
    "temperature": lambda model, hook: model.log_ent_coef.register_hook(hook),
    "optimizer": lambda model, hook: model.actor.optimizer.register_step_pre_hook(hook),
    "every optimizer": lambda model, hook: register_optimizer_step_post_hook(hook),
    "every module": lambda model, hook: nn.modules.module.register_module_forward_hook(hook),
}


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_that_a_callback_adds_runs_at_every_later_step(kind, without_inductor):
    model, steps, handles = make_small_model(RandomObservationEnv(), fast_update=True, n_steps=1), set(), []

    def add_hook(model):
        if model.num_timesteps == 25:
            assert model.executor == "compiled"
            handles.append(HOOKS[kind](model, lambda *args: steps.add(model.num_timesteps)))

    try:
        model.learn(30, StepCallback(add_hook))
    finally:
        handles[0].remove()
    assert steps >= set(range(25, 30)) and "hook" in model.executor


def test_a_hook_can_change_the_critics_output():
    model = make_small_model(RandomObservationEnv(BOX)).learn(20)
    model.critic.register_forward_hook(lambda module, inputs, values: tuple(0 * each for each in values))
    model.train(1)
    assert not any(parameter.grad.any() for parameter in model.critic.parameters())


def test_automatic_compilation_starts_at_a_fixed_update_and_is_printed(without_inductor, monkeypatch, capsys):
    monkeypatch.setitem(trainer.UPDATES_TO_REPAY_COMPILATION, "small", 5)
    model = make_small_model(RandomObservationEnv(), verbose=1).learn(24)
    assert model.executor == "eager: compilation starts at update 5"
    assert model.learn(10).executor == "compiled"
    printed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Executor")]
    assert printed == ["Executor: eager: compilation starts at update 5", "Executor: compiled"]
    stop = StepCallback(lambda model: model.num_timesteps < 22)
    assert make_small_model(RandomObservationEnv()).learn(25, stop).executor == "compiled"  # a long run starts compiled


class HostReadingExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3)

    def forward(self, obs):
        return obs if obs.sum() > 0 else -obs


class CountingExtractor(HostReadingExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.inputs = []

    def forward(self, obs):
        self.inputs.append(obs)
        return obs


@pytest.mark.parametrize("extractor", [HostReadingExtractor, CountingExtractor])
def test_a_module_that_does_not_compile_trains_eagerly_with_one_warning(extractor):
    kwargs = dict(policy_kwargs=dict(features_extractor_class=extractor))
    with pytest.warns(UserWarning, match="trains eagerly") as warnings:
        model = make_small_model(RandomObservationEnv(), fast_update=True, **kwargs).learn(40)
    assert len([each for each in warnings if "eagerly" in str(each.message)]) == 1
    automatic = make_small_model(RandomObservationEnv(), **kwargs).learn(40)
    assert extractor.__name__ in automatic.executor and torch.equal(get_weights(model), get_weights(automatic))
    assert all(obs.isfinite().all() for obs in getattr(model.critic.features_extractor, "inputs", []))


@pytest.mark.parametrize("kwargs", [dict(optimizer_class=torch.optim.RMSprop), dict(optimizer_kwargs=dict(amsgrad=True))])
def test_another_optimizer_selects_the_eager_executor(kwargs):
    assert "optimizer" in make_small_model(RandomObservationEnv(), fast_update=True, policy_kwargs=kwargs).learn(25).executor


def test_continual_changes_end_in_the_eager_executor(without_inductor):
    anneal = StepCallback(lambda model: setattr(model, "actor_widening", 1 + model.num_timesteps))
    with pytest.warns(UserWarning, match="keep changing"):
        model = make_small_model(RandomObservationEnv(), fast_update=True, n_steps=1).learn(30, anneal)
    assert model.executor.startswith("eager") and model._n_updates == 10


def test_without_a_compiler_training_is_eager_with_one_warning(tmp_path):
    script = (
        "from sb3_rac import RAC;"
        "print(RAC('MlpPolicy', 'CartPole-v1', fast_update=True, learning_starts=5, n_steps=1).learn(20).executor)"
    )
    environment = os.environ | {"CXX": str(tmp_path / "missing"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-W", "always", "-c", script], capture_output=True, text=True, env=environment)
    assert result.stdout.startswith("eager") and "compiler" in result.stdout and result.stderr.count("trains eagerly") == 1


class IndexedBuffer(ReplayBuffer):
    def _get_samples(self, indices, env=None):
        return SimpleNamespace(**super()._get_samples(indices, env)._asdict(), indices=indices)


def test_a_users_buffer_may_return_more_than_tensors(without_inductor):
    assert (
        make_small_model(RandomObservationEnv(), replay_buffer_class=IndexedBuffer, fast_update=True).learn(25).executor
        == "compiled"
    )


def test_tracing_in_one_thread_does_not_disturb_training_in_another(without_inductor):
    """The zoo's tuning runs its trials in threads."""

    def make_models():
        return [make_small_model(RandomObservationEnv(BOX), fast_update=flag, policy_delay=1) for flag in (True, False, False)]

    step_counts, models = (25, 300, 300), make_models()
    with ThreadPoolExecutor() as pool:
        list(pool.map(RAC.learn, models, step_counts))
    for model, expected in zip(models, map(RAC.learn, make_models(), step_counts), strict=True):
        assert model.executor == expected.executor and torch.equal(get_weights(model), get_weights(expected))
